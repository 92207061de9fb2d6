/* SPDX-License-Identifier: Apache-2.0 */
/* The mount point and the FUSE session on it. Each function logs why it failed. */
#ifndef GM_FS_FUSE_MOUNT_H
#define GM_FS_FUSE_MOUNT_H

#include <limits.h>

#include "fs/daemon/fs.h"

/**
 * gm_mount_prepare() - resolve the directory, and clear away what a dead daemon left on it.
 *
 * Return: 0 or an error. With @takeover, a live gpumemfs there is no error, and gives 1.
 */
int gm_mount_prepare(const char *dir, char mountpoint[PATH_MAX], bool takeover);

/** gm_mount_device() - the number of the topmost mount at @path, or 0. It sends no FUSE request. */
dev_t gm_mount_device(const char *path);

/** gm_mount_remove() - detach the mount at @mountpoint, if its number is @device. */
void gm_mount_remove(const char *mountpoint, dev_t device);

/** gm_mount_adopt() - in place of gm_mount(): make @fs->session for a predecessor's @fs->door. */
int gm_mount_adopt(struct gm_fs *fs);

/** gm_mount() - make @fs->session and mount it. Requests then queue until the workers start. */
int gm_mount(struct gm_fs *fs, const char *mountpoint);

/** gm_unmount() - detach the mount if it is still there, and free the session. */
void gm_unmount(struct gm_fs *fs);

#endif
