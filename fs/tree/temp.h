/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Temporaries. A control descriptor has a directory on each device that it uses, and whatever is
 * created below that is marked. A marked node is a temporary for as long as an unbroken line of
 * marked directories leads to it, so one rename publishes a file, a folder or all of them.
 *
 * These are the only names that the daemon removes by itself, and the kernel caches none of them.
 */
#ifndef GM_FS_TREE_TEMP_H
#define GM_FS_TREE_TEMP_H

#include "fs/daemon/fs.h"

/* To one temporary. Telling whether it still is one may take a walk up from each name. */
#define GM_MAX_TEMP_LINKS 256u

/* These need the tree's lock. */

/** gm_temp_root() - the descriptor's directory, if @node is one or is a temporary in one. */
const struct gm_node *gm_temp_root(const struct gm_node *node);

/** gm_temp_may_vanish() - whether its name may go without the kernel's knowledge. */
bool gm_temp_may_vanish(const struct gm_node *node);

/** gm_temp_rename() - gm_dir_rename(), after which what has left its directory is there to stay. */
int gm_temp_rename(struct gm_tree *tree, struct gm_entry *from, struct gm_node *dir,
		   const char *name, unsigned int flags);

/** gm_temp_link() - gm_dir_link() for another name, which no sweep may take the contents of. */
int gm_temp_link(struct gm_tree *tree, struct gm_node *dir, const char *name, struct gm_node *node,
		 uid_t payer);

/** gm_temp_release() - remove the names that an open file has below @root. Return: 0 or -EPERM. */
int gm_temp_release(struct gm_tree *tree, const struct gm_node *root, struct gm_node *node);

/* These need it not to be held. */

/** gm_temp_make_root() - make COMM-PID in a devN, under a name that is free, with a reference. */
int gm_temp_make_root(struct gm_fs *fs, unsigned int device, const struct gm_caller *owner,
		      struct gm_node **root);

/** gm_temp_empty() - delete the temporaries below @root. Return: how many of them were files. */
uint64_t gm_temp_empty(struct gm_tree *tree, struct gm_node *root);

/** gm_temp_put_root() - drop the reference. Unless @keep, delete it with its temporaries first. */
void gm_temp_put_root(struct gm_fs *fs, struct gm_node *root, bool keep);

#endif
