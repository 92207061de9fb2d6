/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Derived files, such as a model's aligned or converted copy, which go when a source changes or
 * goes. Clients make them and name the sources; the daemon never reads their contents.
 */
#ifndef GM_FS_TREE_DERIVED_H
#define GM_FS_TREE_DERIVED_H

#include "fs/daemon/fs.h"

#define GM_MAX_SOURCES 1024

/**
 * gm_derived_set() - take the value of user.gpumem.sources: handles, with a space between.
 * Call it without the tree's lock.
 *
 * Return: 0; -EINVAL; -E2BIG for too many; -EPERM unless the caller owns the file; -ESTALE if a
 * source is deleted or is another user's private file; -EDQUOT or -ENOMEM.
 */
int gm_derived_set(struct gm_fs *fs, struct gm_node *file, uid_t caller, const char *value,
		   size_t size);

/**
 * gm_derived_keep() - a user has renamed @node. If it is a copy, or a marked folder of
 * copies, they want to keep it, so it no longer goes with its sources. This needs the tree's lock.
 */
void gm_derived_keep(struct gm_tree *tree, struct gm_node *node);

/** gm_derived_start() - start the task that removes outdated files; gm_task_stop() ends it. */
int gm_derived_start(struct gm_fs *fs);

#endif
