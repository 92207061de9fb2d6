/* SPDX-License-Identifier: Apache-2.0 */
/* Turning swap=, swap_warm= and swap_dir= into the size and the place of staging. */
#ifndef GM_FS_DAEMON_SWAP_H
#define GM_FS_DAEMON_SWAP_H

#include "fs/daemon/fs.h"

/** gm_swap_configure() - once the devices are chosen, set the swap_ members, or log why not. */
int gm_swap_configure(struct gm_fs *fs, const char *mountpoint);

void gm_swap_announce(const struct gm_fs *fs);

#endif
