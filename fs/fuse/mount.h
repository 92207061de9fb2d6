/* SPDX-License-Identifier: Apache-2.0 */
/* The mount point and the FUSE session on it. Each function logs why it failed. */
#ifndef GM_FS_FUSE_MOUNT_H
#define GM_FS_FUSE_MOUNT_H

#include <limits.h>

#include "fs/daemon/fs.h"

/** gm_mount_prepare() - resolve the directory, and clear away what a dead daemon left on it. */
int gm_mount_prepare(const char *dir, char mountpoint[PATH_MAX]);

/** gm_mount() - make @fs->session and mount it. Requests then queue until the workers start. */
int gm_mount(struct gm_fs *fs, const char *mountpoint);

/** gm_unmount() - detach the mount if it is still there, and free the session. */
void gm_unmount(struct gm_fs *fs);

#endif
