/* SPDX-License-Identifier: Apache-2.0 */
/* The options in force, and changing them while the file system is mounted. */
#ifndef GM_FS_DAEMON_SETTINGS_H
#define GM_FS_DAEMON_SETTINGS_H

#include "fs/daemon/fs.h"

/** gm_settings_start() - give the new core the options that it was not made with. It logs errors.
 */
int gm_settings_start(struct gm_fs *fs);

/**
 * gm_settings_restore() - before the devices are chosen: make gm_fs.options those that were in
 * force in the last daemon. It logs errors. free() gm_fs.changes afterwards.
 */
int gm_settings_restore(struct gm_fs *fs);

/** gm_settings_get() - the options in force; for sizes, ask the core. Any lock may be held. */
struct gm_options gm_settings_get(struct gm_fs *fs);

/**
 * gm_settings_change() - apply a write to sys/options, and log it.
 *
 * Return: 0; -EINVAL, after logging why, with nothing changed; -ENOMEM or -EAGAIN.
 */
int gm_settings_change(struct gm_op *op, struct gm_fs *fs, const char *text);

/** gm_settings_print() - the text of sys/options. */
void gm_settings_print(struct gm_fs *fs, FILE *out);

#endif
