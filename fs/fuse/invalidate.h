/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Invalidating what the kernel has cached.
 *
 * The kernel keeps a name that it has looked up until it is short of memory, even if the daemon has
 * removed the name by itself. The node would count against nr_inodes= until then, so we invalidate
 * the kernel's entry. That takes the kernel's lock on the directory, which a caller may hold while
 * it waits for us, so a background task does it: the invalidator.
 */
#ifndef GM_FS_FUSE_INVALIDATE_H
#define GM_FS_FUSE_INVALIDATE_H

#include "fs/daemon/fs.h"

/** gm_fs_invalidate() - have the kernel forget the attributes of a node other than the root. */
void gm_fs_invalidate(struct gm_fs *fs, const struct gm_node *node);

/** gm_invalidator_start() - stop it with gm_task_stop(), while the workers still run. */
int gm_invalidator_start(struct gm_fs *fs);

/** gm_unlink_and_invalidate() - gm_dir_unlink(), for a removal that the kernel did not ask for. */
int gm_unlink_and_invalidate(struct gm_tree *tree, struct gm_entry *entry);

/** gm_invalidate_orphan() - have the kernel drop an orphan's last name. It needs the tree's lock.
 */
void gm_invalidate_orphan(struct gm_tree *tree, struct gm_node *node);

/**
 * gm_invalidate_name() - have the kernel drop a name of a file that lives on. The name is about to
 * go, or changes to it will come through another version or number of its directory. It needs the
 * tree's lock.
 *
 * The kernel keeps the entry of an open file even when it drops the directory's. Whoever has that
 * directory open would go on reaching the file by that name, after it has been replaced.
 */
void gm_invalidate_name(struct gm_tree *tree, const struct gm_entry *entry);

#endif
