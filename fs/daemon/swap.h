/* SPDX-License-Identifier: Apache-2.0 */
/* Turning swap=, swap_warm= and swap_dir= into the size and the place of staging. */
#ifndef GM_FS_DAEMON_SWAP_H
#define GM_FS_DAEMON_SWAP_H

#include "fs/daemon/fs.h"

/** gm_swap_configure() - once the devices are chosen, set the swap_ members, or log why not. */
int gm_swap_configure(struct gm_fs *fs, const char *mountpoint);

/** gm_swap_sizes() - update the two sizes where @options gives them. Return: 0 or a logged -EINVAL.
 */
int gm_swap_sizes(const struct gm_options *options, uint64_t *limit, uint64_t *warm);

void gm_swap_announce(const struct gm_fs *fs);

#endif
