/* SPDX-License-Identifier: Apache-2.0 */
/* Taking over the file system that a predecessor has left in the journal. */
#ifndef GM_FS_DAEMON_RESTORE_H
#define GM_FS_DAEMON_RESTORE_H

#include "fs/daemon/fs.h"

/**
 * gm_fs_restore() - gm_fs_start()'s part: restore the names, the open files and what they own.
 * It changes nothing that lasts, and logs why it fails. The process must then exit.
 */
int gm_fs_restore(struct gm_fs *fs);

/**
 * gm_fs_answer_saved() - once the journal is started and the core resumed, but before any request
 * is read or asked for again: undo what was half done, and answer what was done. It does nothing
 * for a new mount.
 * @chardev: the character device's descriptor, or -1
 *
 * Return: 0, or an error that it has logged.
 */
int gm_fs_answer_saved(struct gm_fs *fs, int mount, int chardev);

#endif
