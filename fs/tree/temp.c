// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/temp.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>

#include "fs/daemon/process.h"
#include "fs/fuse/invalidate.h"
#include "fs/tree/derived.h"
#include "fs/tree/priority.h"

/* After this many clashes someone is taking the names on purpose, so use random suffixes. */
#define COUNTED_SUFFIXES 16

static const struct gm_node *root_above(const struct gm_node *dir)
{
	if (!dir->nlink)
		return NULL;
	while (dir->temporary && !dir->temp_root)
		dir = gm_dir_parent(dir);
	return dir->temporary ? dir : NULL;
}

const struct gm_node *gm_temp_root(const struct gm_node *node)
{
	const struct gm_node *root = NULL;

	gm_assert_rank_held(GM_RANK_TREE);
	if (!node->temporary || !node->nlink)
		return NULL;
	if (S_ISDIR(node->type))
		return root_above(node);
	for (const struct gm_entry *entry = node->names; entry && !root; entry = entry->next)
		root = root_above(entry->parent);
	return root;
}

bool gm_temp_is_or_was(const struct gm_node *node)
{
	if (node->nlink)
		return gm_temp_root(node);
	while (node->temporary && !node->temp_root)
		node = node->names->parent;
	return node->temporary;
}

static bool is_finalized(const struct gm_node *node)
{
	struct gm_alloc_stat stat;

	if (!node->temporary || !gm_node_is_file(node) || node->freed)
		return false;
	gm_alloc_stat(node->alloc, &stat);
	return stat.finalized;
}

bool gm_temp_may_vanish(const struct gm_node *node)
{
	return gm_temp_root(node) || is_finalized(node);
}

/* Renaming and linking */

/* A node that is about to get a name in another place. */
struct mover {
	struct gm_node *node;
	bool unmark, was_finalized, was_temporary;
};

/* Return: 0, or -ENOENT if its contents are already discarded: it must not replace a good file. */
static int unfinalize(struct mover *mover)
{
	if (!is_finalized(mover->node))
		return 0;
	if (gm_alloc_finalize(mover->node->alloc, 0, false))
		return -ENOENT;
	mover->was_finalized = true;
	return 0;
}

static int move_begin(struct mover *mover, const struct gm_entry *entry, const struct gm_node *dir)
{
	struct gm_node *node = entry->node;
	const struct gm_node *new_root;

	mover->node = node;
	mover->was_temporary = gm_temp_root(node);
	if (!node->temporary)
		return 0;
	new_root = root_above(dir);
	if (new_root && new_root == root_above(entry->parent))
		return 0;
	/* It may have another name that is still a temporary's. */
	mover->unmark = new_root || S_ISDIR(node->type) || node->nlink == 1;
	return unfinalize(mover);
}

static void unmark(struct gm_tree *tree, struct gm_node *node)
{
	GM_NODE_SET(tree, node, temporary, false);
	GM_NODE_SET(tree, node, temp_root, false);
}

static void move_end(struct gm_tree *tree, const struct mover *mover, int err)
{
	if (err && mover->was_finalized)
		gm_alloc_finalize(mover->node->alloc, 0, true);
	if (!err && mover->unmark)
		unmark(tree, mover->node);
}

int gm_temp_rename(struct gm_tree *tree, struct gm_entry *from, struct gm_node *dir,
		   const char *name, unsigned int flags)
{
	const bool elsewhere = from->parent != dir;
	struct mover movers[2] = { 0 };
	struct gm_entry *other;
	struct gm_node *old = gm_dir_find(dir, name, &other) ? NULL : other->node;
	int err = move_begin(&movers[0], from, dir);

	if (old)
		old->refs++;
	if (!err && flags == RENAME_EXCHANGE && old)
		err = move_begin(&movers[1], other, from->parent);
	if (!err)
		err = gm_dir_rename(tree, from, dir, name, flags);
	if (!err && movers[0].was_temporary && movers[0].unmark)
		gm_priority_publish(tree, movers[0].node, old, dir);
	if (old)
		gm_node_put(tree, old, 1);
	for (size_t i = 0; i < 2 && movers[i].node; i++) {
		move_end(tree, &movers[i], err);
		if (err)
			continue;
		gm_node_record_event(tree, GM_ACT_RENAME, movers[i].node, 0);
		/* A copy's maker builds it as a temporary, and then gives it its name. */
		if (!movers[i].was_temporary)
			gm_derived_keep(tree, movers[i].node);
		/* Copies would stay behind, where nobody finds them and more people may read them.
		 */
		if (elsewhere)
			gm_watch_access_changed(&tree->watches, movers[i].node);
	}
	return err;
}

int gm_temp_link(struct gm_tree *tree, struct gm_node *dir, const char *name, struct gm_node *node,
		 uid_t payer)
{
	struct mover mover = { .node = node, .unmark = !gm_temp_root(node) };
	int err = !mover.unmark && node->nlink >= GM_MAX_TEMP_LINKS ? -EMLINK : unfinalize(&mover);

	if (!err)
		err = gm_dir_link(tree, dir, name, node, payer);
	move_end(tree, &mover, err);
	return err;
}

/* Making and deleting */

int gm_temp_release(struct gm_tree *tree, const struct gm_node *root, struct gm_node *node)
{
	struct gm_entry *entry = node->nlink && node->temporary && root ? node->names : NULL, *next;
	int err = -EPERM;

	for (; entry; entry = next) {
		next = entry->next;
		if (root_above(entry->parent) == root)
			err = gm_unlink_and_invalidate(tree, entry);
	}
	return err;
}

int gm_temp_make_root(struct gm_fs *fs, unsigned int device, const struct gm_caller *owner,
		      struct gm_node **root)
{
	const struct gm_node_spec spec = { S_IFDIR | 0700, owner->uid, owner->gid,
					   .temp_root = true, .provisional = true };
	struct gm_node *top = fs->devices[device].dir;
	pid_t pid = gm_process_of(owner->thread);
	char comm[GM_COMM_SIZE], name[64];
	int length, err = -EEXIST;

	gm_process_name(pid, comm);
	length = snprintf(name, sizeof(name), "%s-%d", comm, pid);
	for (uint32_t tries = 0; err == -EEXIST; tries++) {
		if (tries)
			snprintf(name + length, sizeof(name) - (size_t)length, ".%" PRIu32,
				 tries < COUNTED_SUFFIXES ? tries : (uint32_t)gm_random());
		err = gm_node_create(NULL, &fs->tree, top, name, &spec, root);
	}
	if (err)
		return err;
	gm_tree_lock(&fs->tree);
	GM_NODE_SET(&fs->tree, *root, dir->maker, pid);
	gm_node_close(&fs->tree, *root);
	gm_tree_unlock(&fs->tree);
	gm_fs_invalidate(fs, top);
	return 0;
}

/* A walk that drops the tree's lock between steps. It has a reference to @dir. */
struct walk {
	struct gm_tree *tree;
	struct gm_node *root, *dir;
	uint64_t cookie, files;
};

static void walk_to(struct walk *walk, struct gm_node *dir, uint64_t cookie)
{
	dir->refs++;
	gm_node_put(walk->tree, walk->dir, 1);
	walk->dir = dir;
	walk->cookie = cookie;
}

/* Return: whether there is more to do. */
static bool empty_step(struct walk *walk)
{
	struct gm_node *dir = walk->dir;
	struct gm_entry *entry = gm_dir_seek(dir, walk->cookie);
	bool moved = root_above(dir) != walk->root;

	if (dir == walk->root && (moved || !entry))
		return false;
	if (moved) {
		walk_to(walk, walk->root, UINT64_MAX);
	} else if (!entry) {
		entry = dir->names;
		walk_to(walk, entry->parent, entry->cookie);
		gm_unlink_and_invalidate(walk->tree,
					 entry); /* unless something was moved into it */
	} else if (entry->node->temporary && S_ISDIR(entry->node->type)) {
		walk_to(walk, entry->node, UINT64_MAX);
	} else {
		walk->cookie = entry->cookie;
		if (entry->node->temporary) {
			walk->files += gm_node_is_file(entry->node);
			gm_unlink_and_invalidate(walk->tree, entry);
		}
	}
	return true;
}

uint64_t gm_temp_empty(struct gm_tree *tree, struct gm_node *root)
{
	struct walk walk = { tree, root, root, .cookie = UINT64_MAX };

	gm_tree_lock(tree);
	root->refs++;
	while (empty_step(&walk)) {
		gm_tree_unlock(tree);
		gm_tree_lock(tree);
	}
	gm_node_put(tree, root, 1);
	gm_tree_unlock(tree);
	return walk.files;
}

void gm_temp_put_root(struct gm_fs *fs, struct gm_node *root, bool keep)
{
	struct gm_node *top = fs->devices[root->device].dir;

	if (!keep)
		gm_temp_empty(&fs->tree, root);
	gm_tree_lock(&fs->tree);
	if (!keep && root_above(root) == root)
		gm_unlink_and_invalidate(&fs->tree, root->names);
	unmark(&fs->tree, root);
	gm_node_put(&fs->tree, root, 1);
	gm_tree_unlock(&fs->tree);
	gm_fs_invalidate(fs, top);
}
