// SPDX-License-Identifier: Apache-2.0
#include "fs/supervise/setup.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include "fs/daemon/log.h"
#include "include/supervisor.h"

int gm_setup_take(struct gm_keeper *keeper, struct gm_setup *setup, char **list)
{
	int fd = gm_keeper_take(keeper, GM_KEPT_MOUNT, GM_KEY_SETUP);
	char text[GM_SV_TEXT_MAX + 1] = "";
	const struct iovec parts[] = { { setup, sizeof(*setup) }, { text, GM_SV_TEXT_MAX } };
	ssize_t size;

	if (fd < 0)
		return fd;
	size = preadv(fd, parts, 2, 0);
	close(fd);
	if (size < (ssize_t)sizeof(*setup) || setup->version != GM_SETUP_VERSION)
		return gm_fail(-EUCLEAN, "the mount's setup is damaged, or a later release's");
	*list = strdup(text);
	return *list ? 0 : gm_fail(-ENOMEM, "cannot start: %s", strerror(ENOMEM));
}

int gm_setup_keep(struct gm_keeper *keeper, const struct gm_setup *setup, const char *list)
{
	const struct iovec parts[] = { { (void *)setup, sizeof(*setup) },
				       { (void *)list, strlen(list) } };
	int fd = memfd_create("gpumemfs-setup", MFD_CLOEXEC), err = -ENOMEM;

	if (fd < 0)
		return -errno;
	if (writev(fd, parts, 2) == (ssize_t)(sizeof(*setup) + strlen(list)))
		err = gm_keeper_keep(keeper, GM_KEPT_MOUNT, GM_KEY_SETUP, fd);
	close(fd);
	return err;
}
