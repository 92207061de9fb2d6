// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/invalidate.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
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

	if (node->nlink > 1)
		gm_invalidate_name(tree, entry);
	node->refs++;
	err = gm_dir_unlink(tree, entry);
	if (!err && !node->nlink && (node->lookups || node->refs > 1))
		gm_invalidate_orphan(tree, node);
	gm_node_put(tree, node, 1);
	return err;
}

void gm_invalidate_name(struct gm_tree *tree, const struct gm_entry *entry)
{
	size_t size = strlen(entry->name) + 1;
	struct gm_stale_name *stale;

	/* The kernel moves a directory's entry itself, under a lock that this would hold. */
	if (!entry->node->lookups || S_ISDIR(entry->node->type))
		return;
	stale = malloc(sizeof(*stale) + size);
	if (!stale)
		return;
	stale->dir = gm_node_id(entry->parent);
	memcpy(stale->name, entry->name, size);
	SLIST_INSERT_HEAD(&tree->stale_names, stale, link);
	gm_task_schedule(&tree->invalidator);
}

/* These two drop the tree's lock while they wait for the kernel. */
static void invalidate_name_relock(struct gm_fs *fs)
{
	struct gm_stale_name *stale = SLIST_FIRST(&fs->tree.stale_names);

	SLIST_REMOVE_HEAD(&fs->tree.stale_names, link);
	gm_tree_unlock(&fs->tree);
	fuse_lowlevel_notify_inval_entry(fs->session, stale->dir, stale->name, strlen(stale->name));
	free(stale);
	gm_tree_lock(&fs->tree);
}

static void invalidate_orphan_relock(struct gm_fs *fs, struct gm_entry *entry)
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
	while (!SLIST_EMPTY(&fs->tree.stale_names) || !LIST_EMPTY(&fs->tree.still_cached))
		if (SLIST_EMPTY(&fs->tree.stale_names))
			invalidate_orphan_relock(fs, LIST_FIRST(&fs->tree.still_cached));
		else
			invalidate_name_relock(fs);
	gm_tree_unlock(&fs->tree);
	gm_caches_refresh(&fs->caches);
}

int gm_invalidator_start(struct gm_fs *fs)
{
	return gm_task_start(&fs->tree.invalidator, invalidate_names, fs);
}
