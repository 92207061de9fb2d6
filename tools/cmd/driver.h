/* SPDX-License-Identifier: Apache-2.0 */
/* Using the same driver as a mount's daemon, in this process or in one that it becomes. */
#ifndef GM_TOOLS_CMD_DRIVER_H
#define GM_TOOLS_CMD_DRIVER_H

#include <limits.h>
#include <stdbool.h>

#include "include/gpumem.h"

/**
 * gm_driver_adopt() - name the driver's library in @path, and put its settings in the environment.
 * An emulated GPU exists only by those.
 *
 * Return: false, with the cause in gpumem_error(), if the mount does not say.
 */
bool gm_driver_adopt(struct gpumem *mount, char path[PATH_MAX]);

#endif
