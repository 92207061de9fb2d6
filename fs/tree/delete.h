/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What a user's unlink of a file's last name does to those who hold it:
 *
 *   holder                     delete=keep                        delete=kill
 *   open, or a working set     keeps the file                     the same
 *   attached                   keeps the file                     is ended
 *   lessee                     is recalled, and loses the file    and is ended if it never answers
 *   a swappable program        is swapped out, and queues last    is ended
 *
 * Every other way of losing a name is replacing, which leaves the holders alone. Those go straight
 * to gm_dir_unlink(). So does a process's unlink in its own temporary directory, where loaders put
 * what they have replaced, and the unlink of a derived file. But a derived file is deleted
 * once a user has unlinked both it and a source, in either order, as `rm -r` of a model does.
 */
#ifndef GM_FS_TREE_DELETE_H
#define GM_FS_TREE_DELETE_H

#include "fs/daemon/fs.h"

/**
 * gm_delete() - gm_dir_unlink() for @caller, who waits for the reply. It needs the tree's lock, and
 * may drop it for a while after the name has gone.
 *
 * Return: 0, -ENOTEMPTY, or with no change -ENOMEM.
 */
int gm_delete(struct gm_fs *fs, const struct gm_caller *caller, struct gm_entry *entry);

#endif
