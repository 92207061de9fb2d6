// SPDX-License-Identifier: Apache-2.0
#include "tools/cmd/driver.h"

#include <err.h>
#include <stdlib.h>
#include <string.h>

bool gm_driver_adopt(struct gpumem *mount, char path[PATH_MAX])
{
	char settings[4096], *rest = settings, *value;

	if (gpumem_driver_path(mount, path, PATH_MAX) < 0 ||
	    gpumem_driver_settings(mount, settings, sizeof(settings)))
		return false;
	while ((value = strsep(&rest, " "))) {
		const char *name = strsep(&value, "=");

		if (value && setenv(name, value, true))
			err(EXIT_FAILURE, "cannot set %s", name);
	}
	return true;
}
