// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/invalidate.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "fs/fuse/cache.h"
#include "fs/fuse/compat.h"

void gm_fs_invalidate(struct gm_fs *fs, const struct gm_node *node)
{
	gm_assert_not_held(&fs->tree.lock);
	if (fs->session)
		fuse_lowlevel_notify_inval_inode(fs->session, gm_node_id(node), -1, 0);
}

void gm_invalidate_orphan(struct gm_tree *tree, struct gm_node *node)
{
	LIST_REMOVE(node->names, orphans);
	LIST_INSERT_HEAD(&tree->still_cached, node->names, orphans);
	gm_task_schedule(&tree->invalidator);
}

int gm_unlink_and_invalidate(struct gm_tree *tree, struct gm_entry *entry)
{
	struct gm_node *node = entry->node;
	int err;

	node->refs++;
	err = gm_dir_unlink(tree, entry);
	if (!err && !node->nlink && (node->lookups || node->refs > 1))
		gm_invalidate_orphan(tree, node);
	gm_node_put(tree, node, 1);
	return err;
}

/* This drops the tree's lock while it waits for the kernel. */
static void invalidate_name_relock(struct gm_fs *fs, struct gm_entry *entry)
{
	struct gm_node *dir = entry->parent;
	struct gm_tree *tree = &fs->tree;
	struct gm_entry *successor;
	char name[NAME_MAX + 1];

	LIST_REMOVE(entry, orphans);
	LIST_INSERT_HEAD(&tree->orphans, entry, orphans);
	/* If the name has been reused, the kernel has already dropped the old entry. */
	if (!gm_dir_find(dir, entry->name, &successor) && !successor->node->temporary)
		return;
	snprintf(name, sizeof(name), "%s", entry->name);
	dir->refs++;
	gm_tree_unlock(tree);
	fuse_lowlevel_notify_inval_entry(fs->session, gm_node_id(dir), name, strlen(name));
	gm_tree_lock(tree);
	gm_node_put(tree, dir, 1);
}

/* Newest first: a directory is removed after its contents, and invalidating it covers them all. */
static void invalidate_names(void *context)
{
	struct gm_fs *fs = context;

	gm_tree_lock(&fs->tree);
	while (!LIST_EMPTY(&fs->tree.still_cached))
		invalidate_name_relock(fs, LIST_FIRST(&fs->tree.still_cached));
	gm_tree_unlock(&fs->tree);
	gm_caches_refresh(&fs->caches);
}

int gm_invalidator_start(struct gm_fs *fs)
{
	return gm_task_start(&fs->tree.invalidator, invalidate_names, fs);
}
