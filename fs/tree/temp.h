/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Temporaries: files that are deleted when their control descriptor (an open sys/ctl) is closed.
 *
 * A control descriptor has a root directory on each device that it uses, and whatever is created
 * below that is marked as temporary. A marked node stays a temporary only while every directory
 * between it and the root is marked, so one rename publishes a file, a folder or the whole root.
 *
 * These are the only names that the daemon removes by itself, so the kernel may not cache them.
 */
#ifndef GM_FS_TREE_TEMP_H
#define GM_FS_TREE_TEMP_H

#include "fs/daemon/fs.h"

/* Links to one temporary. To tell whether it still is one, we may walk up from each. */
#define GM_MAX_TEMP_LINKS 256u

/* These need the tree's lock. */

/** gm_temp_root() - the descriptor's directory, if @node is one or is a temporary in one. */
const struct gm_node *gm_temp_root(const struct gm_node *node);

/** gm_temp_is_or_was() - whether a file is a temporary, or was deleted as one. */
bool gm_temp_is_or_was(const struct gm_node *node);

/** gm_temp_may_vanish() - whether the daemon may remove its name without a request to unlink it. */
bool gm_temp_may_vanish(const struct gm_node *node);

/** gm_temp_rename() - gm_dir_rename(). What moves out of its root stops being a temporary. */
int gm_temp_rename(struct gm_tree *tree, struct gm_entry *from, struct gm_node *dir,
		   const char *name, unsigned int flags);

/** gm_temp_link() - gm_dir_link(). A finalized file that gains a name is no longer finalized. */
int gm_temp_link(struct gm_tree *tree, struct gm_node *dir, const char *name, struct gm_node *node,
		 uid_t payer);

/** gm_temp_release() - remove the names that an open file has below @root. Return: 0 or -EPERM. */
int gm_temp_release(struct gm_tree *tree, const struct gm_node *root, struct gm_node *node);

/* Call these without the tree's lock. */

/**
 * gm_temp_make_root() - make devN/COMM-PID, with a suffix if that is taken. It is provisional,
 * and has a reference.
 */
int gm_temp_make_root(struct gm_fs *fs, unsigned int device, const struct gm_caller *owner,
		      struct gm_node **root);

/** gm_temp_empty() - delete the temporaries below @root. Return: how many of them were files. */
uint64_t gm_temp_empty(struct gm_tree *tree, struct gm_node *root);

/** gm_temp_put_root() - drop the reference. Unless @keep, delete it with its temporaries first. */
void gm_temp_put_root(struct gm_fs *fs, struct gm_node *root, bool keep);

#endif
