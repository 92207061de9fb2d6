/* SPDX-License-Identifier: Apache-2.0 */
/* The character device, served by CUSE. Opening it is the same as opening sys/ctl. */
#ifndef GM_FS_FUSE_CHARDEV_H
#define GM_FS_FUSE_CHARDEV_H

#include "fs/daemon/fs.h"

struct gm_chardev;

/**
 * gm_chardev_open() - create the device and set @fs->chardev. Failing to is an error only if
 * chardev= asked for one. Otherwise @chardev is NULL, which the other functions accept.
 */
int gm_chardev_open(struct gm_fs *fs, struct gm_chardev **chardev);

/** gm_chardev_serve() - start its workers, once the file system is mounted. */
int gm_chardev_serve(struct gm_chardev *chardev);

/** gm_chardev_door() - Return: NULL if there is no device. */
struct gm_door *gm_chardev_door(struct gm_chardev *chardev);

/** gm_chardev_pause() - as gm_workers_pause(). */
void gm_chardev_pause(struct gm_chardev *chardev, bool paused);

/** gm_chardev_close() - wait for its requests and remove it. Call gm_core_stop() first. */
void gm_chardev_close(struct gm_chardev *chardev);

#endif
