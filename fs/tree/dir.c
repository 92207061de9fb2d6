// SPDX-License-Identifier: Apache-2.0
/*
 * Directories. Each keeps its entries in two trees: by name to find them, by cookie to list them.
 */
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/tree/node.h"

static int compare_names(const struct gm_entry *a, const struct gm_entry *b)
{
	return strcmp(a->name, b->name);
}

static int newest_first(const struct gm_entry *a, const struct gm_entry *b)
{
	return (a->cookie < b->cookie) - (a->cookie > b->cookie);
}

RB_GENERATE_INTERNAL(gm_names, gm_entry, by_name, compare_names, __attribute__((unused)) static)
RB_GENERATE_INTERNAL(gm_cookies, gm_entry, by_cookie, newest_first, __attribute__((unused)) static)

int gm_dir_find(const struct gm_node *dir, const char *name, struct gm_entry **found)
{
	struct gm_entry *entry;

	*found = NULL;
	if (!S_ISDIR(dir->type))
		return -ENOTDIR;
	if (strlen(name) > NAME_MAX)
		return -ENAMETOOLONG;

	for (entry = RB_ROOT(&dir->dir->names); entry;) {
		int order = strcmp(name, entry->name);

		if (!order) {
			*found = entry;
			return 0;
		}
		entry = order < 0 ? RB_LEFT(entry, by_name) : RB_RIGHT(entry, by_name);
	}
	return -ENOENT;
}

struct gm_entry *gm_dir_seek(const struct gm_node *dir, uint64_t cookie)
{
	struct gm_entry key = { .cookie = cookie - 1 };

	return RB_NFIND(gm_cookies, &dir->dir->cookies, &key);
}

struct gm_entry *gm_dir_next(struct gm_entry *entry)
{
	return RB_NEXT(gm_cookies, NULL, entry);
}

/* Entries */

static struct gm_entry *entry_new(struct gm_node *dir, const char *name, uid_t payer)
{
	size_t size = strlen(name) + 1;
	struct gm_entry *entry = malloc(sizeof(*entry) + size);

	if (!entry)
		return NULL;
	entry->parent = dir;
	entry->cookie = GM_FIRST_COOKIE + dir->dir->last_cookie++;
	entry->payer = payer;
	memcpy(entry->name, name, size);
	return entry;
}

void gm_entry_free(struct gm_tree *tree, struct gm_entry *entry)
{
	gm_quota_give(tree->quotas, entry->payer, GM_QUOTA_NAMES, 1);
	tree->entries--;
	free(entry);
}

static void entry_show(struct gm_entry *entry)
{
	struct gm_dir *dir = entry->parent->dir;

	RB_INSERT(gm_names, &dir->names, entry);
	RB_INSERT(gm_cookies, &dir->cookies, entry);
	dir->count++;
}

static void entry_hide(struct gm_entry *entry)
{
	struct gm_dir *dir = entry->parent->dir;

	RB_REMOVE(gm_names, &dir->names, entry);
	RB_REMOVE(gm_cookies, &dir->cookies, entry);
	dir->count--;
}

/* Make @entry a name of @node, with all that follows for link counts and times. */
static void entry_bind(struct gm_entry *entry, struct gm_node *node)
{
	struct gm_node *up = entry->parent;

	entry->node = node;
	entry->next = node->names;
	node->names = entry;
	gm_node_touch(node, GM_CHANGED);
	gm_node_touch(up, GM_MODIFIED);
	if (!S_ISDIR(node->type)) {
		node->nlink++;
		return;
	}

	if (!node->nlink)
		node->nlink = 2;
	up->nlink++;
	for (; up && up->dir->height <= node->dir->height; node = up, up = gm_dir_parent(up))
		up->dir->height = node->dir->height + 1;
}

/* The reverse, except that a directory keeps its own link count, since it may only be moving. */
static struct gm_node *entry_unbind(struct gm_entry *entry)
{
	struct gm_node *node = entry->node;
	struct gm_entry **link = &node->names;

	while (*link != entry) /* NOLINT(clang-analyzer-core.NullDereference): it is on the list */
		link = &(*link)->next;
	*link = entry->next;
	gm_node_touch(node, GM_CHANGED);
	gm_node_touch(entry->parent, GM_MODIFIED);
	if (!S_ISDIR(node->type))
		node->nlink--;
	else if (--entry->parent->nlink == 2)
		entry->parent->dir->height = 0;
	return node;
}

static void entry_delete(struct gm_tree *tree, struct gm_entry *entry)
{
	struct gm_node *node;

	entry_hide(entry);
	pthread_mutex_lock(&tree->paths);
	node = entry_unbind(entry);
	if (!node->names)
		node->names = entry;
	pthread_mutex_unlock(&tree->paths);
	if (node->names != entry) {
		gm_entry_free(tree, entry);
		return;
	}
	node->nlink = 0;
	gm_node_orphan(tree, node);
}

/* Operations */

static bool has_entries(const struct gm_node *node)
{
	return S_ISDIR(node->type) && node->dir->count;
}

/* Whether @node may have a name in @dir. */
static int check_place(const struct gm_node *dir, const struct gm_node *node)
{
	uint32_t depth;

	if (!dir->nlink)
		return -ENOENT;
	if (node->names && (node->device != dir->device || node->fixed))
		return -EXDEV;
	if (!S_ISDIR(node->type))
		return 0;

	for (depth = node->dir->height; dir; dir = gm_dir_parent(dir), depth++)
		if (dir == node)
			return -EINVAL;
	return depth > GM_MAX_DEPTH ? -ENAMETOOLONG : 0;
}

int gm_dir_link(struct gm_tree *tree, struct gm_node *dir, const char *name, struct gm_node *node,
		uid_t payer)
{
	struct gm_entry *entry;
	int err = gm_dir_find(dir, name, &entry);

	if (err != -ENOENT)
		return err ? err : -EEXIST;
	if (node->names && !node->nlink)
		return -ENOENT;
	err = check_place(dir, node);
	if (err)
		return err;
	if (node->nlink >= GM_MAX_LINKS)
		return -EMLINK;
	if (tree->entries >= tree->max_entries)
		return -ENOSPC;
	err = gm_quota_take(tree->quotas, payer, GM_QUOTA_NAMES, 1);
	if (err)
		return err;

	entry = entry_new(dir, name, payer);
	if (!entry) {
		gm_quota_give(tree->quotas, payer, GM_QUOTA_NAMES, 1);
		return -ENOMEM;
	}
	if (++tree->entries > tree->peak_entries)
		tree->peak_entries = tree->entries;
	entry_show(entry);
	pthread_mutex_lock(&tree->paths);
	entry_bind(entry, node);
	pthread_mutex_unlock(&tree->paths);
	return 0;
}

int gm_dir_unlink(struct gm_tree *tree, struct gm_entry *entry)
{
	if (has_entries(entry->node))
		return -ENOTEMPTY;
	entry_delete(tree, entry);
	return 0;
}

static int exchange(struct gm_tree *tree, struct gm_entry *a, struct gm_entry *b)
{
	struct gm_node *node;
	int err = check_place(a->parent, b->node);

	if (err)
		return err;
	pthread_mutex_lock(&tree->paths);
	node = entry_unbind(a);
	entry_bind(a, entry_unbind(b));
	entry_bind(b, node);
	pthread_mutex_unlock(&tree->paths);
	return 0;
}

static int check_replace(const struct gm_node *node, const struct gm_node *victim)
{
	if (S_ISDIR(node->type) != S_ISDIR(victim->type))
		return S_ISDIR(node->type) ? -ENOTDIR : -EISDIR;
	return has_entries(victim) ? -ENOTEMPTY : 0;
}

static int move(struct gm_tree *tree, struct gm_entry *from, struct gm_node *dir, const char *name,
		struct gm_entry *victim)
{
	struct gm_entry *entry;
	int err = victim ? check_replace(from->node, victim->node) : 0;

	if (err)
		return err;
	entry = entry_new(dir, name, from->payer);
	if (!entry)
		return -ENOMEM;

	if (victim) {
		/* The name exists throughout, so a listing under way must still meet it once. */
		entry->cookie = victim->cookie;
		entry_delete(tree, victim);
	}
	entry_hide(from);
	entry_show(entry);
	pthread_mutex_lock(&tree->paths);
	entry_bind(entry, entry_unbind(from));
	pthread_mutex_unlock(&tree->paths);
	free(from); /* the new entry is counted in its place */
	return 0;
}

int gm_dir_rename(struct gm_tree *tree, struct gm_entry *from, struct gm_node *dir,
		  const char *name, unsigned int flags)
{
	struct gm_entry *to;
	int err = gm_dir_find(dir, name, &to);

	if (flags && flags != RENAME_NOREPLACE && flags != RENAME_EXCHANGE)
		return -EINVAL;
	if (err && (err != -ENOENT || flags == RENAME_EXCHANGE))
		return err;
	if (to && flags == RENAME_NOREPLACE)
		return -EEXIST;
	if (to && to->node == from->node)
		return 0;
	err = check_place(dir, from->node);
	if (err)
		return err;
	return flags == RENAME_EXCHANGE ? exchange(tree, from, to) :
					  move(tree, from, dir, name, to);
}
