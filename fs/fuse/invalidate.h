/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The invalidator. The kernel keeps a name that it has looked up until it is short of memory, even
 * one that the daemon has since removed by itself. Until then that name's node would count against
 * the limit on names, so the kernel is told. That takes the directory's lock, and so needs a
 * thread.
 */
#ifndef GM_FS_FUSE_INVALIDATE_H
#define GM_FS_FUSE_INVALIDATE_H

#include "fs/daemon/fs.h"

/**
 * gm_fs_invalidate() - have the kernel forget the attributes of a node other than the root.
 * @pages: write back and drop its cached pages too. That waits for FUSE's workers, and so would
 *	deadlock in one of them.
 */
void gm_fs_invalidate(struct gm_fs *fs, const struct gm_node *node, bool pages);

/** gm_invalidator_start() - end it with gm_task_stop() of the tree's @invalidator, while workers
 * serve. */
int gm_invalidator_start(struct gm_fs *fs);

/** gm_unlink_and_invalidate() - gm_dir_unlink(), for a removal that the kernel has no part in. */
int gm_unlink_and_invalidate(struct gm_tree *tree, struct gm_entry *entry);

#endif
