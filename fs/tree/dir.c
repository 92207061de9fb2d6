// SPDX-License-Identifier: Apache-2.0
/* Each directory keeps its entries in two trees: by name for lookup, by cookie for listing. */
#include "fs/tree/dir.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "fs/tree/save.h"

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

	gm_assert_rank_held(GM_RANK_TREE);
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

	gm_assert_rank_held(GM_RANK_TREE);
	return RB_NFIND(gm_cookies, &dir->dir->cookies, &key);
}

struct gm_entry *gm_dir_next(struct gm_entry *entry)
{
	return RB_NEXT(gm_cookies, NULL, entry);
}

/* Entries */

static struct gm_entry *entry_alloc(struct gm_tree *tree, struct gm_node *dir, const char *name,
				    uid_t payer)
{
	size_t size = strlen(name) + 1;
	struct gm_entry *entry =
		malloc(sizeof(*entry) + size + (tree->batch.journal ? sizeof(gm_slot) : 0));

	if (!entry)
		return NULL;
	entry->parent = dir;
	entry->payer = payer;
	memcpy(entry->name, name, size);
	return entry;
}

static int entry_new(struct gm_tree *tree, struct gm_node *dir, const char *name, uid_t payer,
		     struct gm_entry **entry)
{
	int err;

	*entry = entry_alloc(tree, dir, name, payer);
	if (!*entry)
		return -ENOMEM;
	(*entry)->cookie = ++tree->last.cookie;
	err = gm_save_prepare_name(tree, *entry);
	if (err)
		free(*entry);
	return err;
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

/* Make @entry a name of @node, at @link in its list, with all that follows for counts and times. */
static void entry_bind_at(struct gm_tree *tree, struct gm_entry *entry, struct gm_node *node,
			  struct gm_entry **link)
{
	struct gm_node *up = entry->parent;

	gm_assert_rank_held(GM_RANK_PATHS);
	entry->node = node;
	entry->next = *link;
	*link = entry;
	gm_save_name(tree, entry);
	gm_node_touch(tree, node, GM_CHANGED);
	gm_node_touch(tree, up, GM_MODIFIED);
	if (!S_ISDIR(node->type)) {
		node->nlink++;
		return;
	}

	if (!node->nlink)
		node->nlink = 2;
	up->nlink++;
	for (; up && up->dir->height <= node->dir->height; node = up, up = gm_dir_parent(up))
		GM_NODE_SET(tree, up, dir->height, node->dir->height + 1);
}

static void entry_bind(struct gm_tree *tree, struct gm_entry *entry, struct gm_node *node)
{
	entry_bind_at(tree, entry, node, &node->names);
}

/* The reverse, except that a directory keeps its own link count, since it may only be moving. */
static struct gm_node *entry_unbind(struct gm_tree *tree, struct gm_entry *entry)
{
	struct gm_node *node = entry->node;
	struct gm_entry **link = &node->names;

	gm_assert_rank_held(GM_RANK_PATHS);
	while (*link != entry) /* NOLINT(clang-analyzer-core.NullDereference): it is on the list */
		link = &(*link)->next;
	*link = entry->next;
	gm_node_touch(tree, node, GM_CHANGED);
	gm_node_touch(tree, entry->parent, GM_MODIFIED);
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
	gm_mutex_lock(&tree->paths);
	node = entry_unbind(tree, entry);
	if (!node->names)
		node->names = entry;
	gm_mutex_unlock(&tree->paths);
	if (node->names != entry) {
		/* A derived file that loses its first name stays, under its other ones. */
		if (!entry->next)
			gm_watch_forget(&tree->watches, node);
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

	gm_assert_held(&tree->lock);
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

	err = entry_new(tree, dir, name, payer, &entry);
	if (err) {
		gm_quota_give(tree->quotas, payer, GM_QUOTA_NAMES, 1);
		return err;
	}
	if (++tree->entries > tree->peak_entries)
		tree->peak_entries = tree->entries;
	entry_show(entry);
	gm_mutex_lock(&tree->paths);
	entry_bind(tree, entry, node);
	gm_mutex_unlock(&tree->paths);
	return 0;
}

int gm_dir_unlink(struct gm_tree *tree, struct gm_entry *entry)
{
	gm_assert_held(&tree->lock);
	if (has_entries(entry->node))
		return -ENOTEMPTY;
	entry_delete(tree, entry);
	return 0;
}

void gm_dir_transfer(struct gm_tree *tree, struct gm_entry *entry, struct gm_node *dir)
{
	const bool oldest = !entry->next;
	struct gm_entry **link;
	struct gm_node *node;

	gm_assert_held(&tree->lock);
	entry_hide(entry);
	gm_mutex_lock(&tree->paths);
	node = entry_unbind(tree, entry);
	entry->parent = dir;
	entry->cookie = ++tree->last.cookie;
	/* The oldest name stays so, since it is the one that an outdated derived file loses. */
	for (link = &node->names; oldest && *link;)
		link = &(*link)->next;
	entry_bind_at(tree, entry, node, link);
	gm_mutex_unlock(&tree->paths);
	entry_show(entry);
}

int gm_dir_prepare_succession(struct gm_tree *tree, struct gm_node *old)
{
	if (old->dir->versions)
		return 0;
	old->dir->versions = malloc(sizeof(*old->dir->versions));
	if (!old->dir->versions)
		return -ENOMEM;
	*old->dir->versions =
		(struct gm_versions){ .current = old, .count = 1, .id = ++tree->last.order };
	gm_node_changed(tree, old);
	return 0;
}

void gm_dir_succeed(struct gm_tree *tree, struct gm_node *dir, struct gm_node *old)
{
	struct gm_versions *versions = old->dir->versions;

	gm_node_leave_versions(dir);
	dir->dir->versions = versions;
	versions->count++;
	if (versions->current)
		gm_node_changed(tree, versions->current);
	gm_node_changed(tree, dir);
	versions->current = dir;
	versions->first_unloaded = tree->last.cookie + 1;
	dir->uid = old->uid;
	dir->gid = old->gid;
	dir->permissions = old->permissions;
}

struct gm_node *gm_dir_current(struct gm_node *dir)
{
	struct gm_node *current = gm_dir_has_versions(dir) ? dir->dir->versions->current : NULL;

	/* The kernel has checked the caller's rights on @dir, so those must be the same. */
	if (current && current->uid == dir->uid && current->gid == dir->gid &&
	    current->permissions == dir->permissions)
		return current;
	return dir;
}

static int exchange(struct gm_tree *tree, struct gm_entry *a, struct gm_entry *b)
{
	struct gm_node *node;
	int err = check_place(a->parent, b->node);

	if (err)
		return err;
	gm_mutex_lock(&tree->paths);
	node = entry_unbind(tree, a);
	entry_bind(tree, a, entry_unbind(tree, b));
	entry_bind(tree, b, node);
	gm_mutex_unlock(&tree->paths);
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

	if (!err)
		err = entry_new(tree, dir, name, from->payer, &entry);
	if (err)
		return err;

	if (victim) {
		/* Keep the name's place, so that a listing under way meets it exactly once. */
		entry->cookie = victim->cookie;
		entry_delete(tree, victim);
	}
	entry_hide(from);
	entry_show(entry);
	gm_mutex_lock(&tree->paths);
	entry_bind(tree, entry, entry_unbind(tree, from));
	gm_mutex_unlock(&tree->paths);
	gm_save_drop_name(tree, from);
	free(from); /* the new entry takes over its quota */
	return 0;
}

int gm_dir_rename(struct gm_tree *tree, struct gm_entry *from, struct gm_node *dir,
		  const char *name, unsigned int flags)
{
	struct gm_entry *to;
	int err = gm_dir_find(dir, name, &to);

	gm_assert_held(&tree->lock);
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

int gm_dir_restore(struct gm_tree *tree, struct gm_node *dir, struct gm_node *node,
		   struct gm_record record)
{
	const struct gm_name_record saved = GM_RECORD_HEAD(gm_name_record, record);
	struct gm_entry *entry =
		entry_alloc(tree, dir, gm_record_text(record, sizeof(saved)), saved.payer);

	if (!entry)
		return -ENOMEM;
	gm_entry_set_slot(entry, record.slot);
	entry->cookie = saved.cookie;
	entry->node = node;
	entry->next = node->names;
	node->names = entry;
	tree->peak_entries = ++tree->entries;
	if (!node->nlink) {
		LIST_INSERT_HEAD(&tree->orphans, entry, orphans);
		dir->refs++;
	} else if (RB_INSERT(gm_names, &dir->dir->names, entry) ||
		   RB_INSERT(gm_cookies, &dir->dir->cookies, entry)) {
		return -EUCLEAN;
	} else {
		dir->dir->count++;
	}
	return gm_quota_take(tree->quotas, saved.payer, GM_QUOTA_NAMES, 1);
}

/* Making and destroying */

static int link_new(struct gm_tree *tree, struct gm_node *parent, const char *name,
		    struct gm_node *node)
{
	char handle[sizeof("0123456789abcdef")];
	struct gm_alloc_stat stat;
	int err;

	if (!name) {
		gm_alloc_stat(node->alloc, &stat);
		snprintf(handle, sizeof(handle), "%016" PRIx64, stat.handle);
	}
	err = gm_dir_link(tree, parent, name ? name : handle, node, node->uid);
	if (!err)
		gm_node_record_event(tree, GM_ACT_CREATE, node, 0);
	return err;
}

int gm_node_create(struct gm_op *op, struct gm_tree *tree, struct gm_node *parent, const char *name,
		   const struct gm_node_spec *spec, struct gm_node **out)
{
	struct gm_node *node;
	int err;

	gm_tree_lock(tree);
	err = gm_node_new(tree, gm_dir_current(parent), spec, &node);
	if (err)
		goto unlock;

	if (gm_node_is_file(node) && node->pin) {
		gm_tree_unlock(tree);
		err = gm_alloc_pin(op, node->alloc);
		gm_tree_lock(tree);
	}
	if (!err)
		err = link_new(tree, gm_dir_current(parent), name, node);
	if (err) {
		gm_node_free(tree, node);
		goto unlock;
	}
	node->refs++;
	node->opens++;
	*out = node;
unlock:
	gm_tree_unlock(tree);
	return err;
}

void gm_tree_destroy(struct gm_tree *tree)
{
	struct gm_entry *entry, *next;

	gm_tree_lock(tree);
	tree->batch.journal = NULL;
	/* Without recursion: go down into what is not empty, and up again once it is. */
	for (struct gm_node *dir = tree->root; tree->root->dir->count;) {
		entry = gm_dir_seek(dir, UINT64_MAX);
		if (!entry)
			dir = gm_dir_parent(dir);
		else if (gm_dir_unlink(tree, entry) == -ENOTEMPTY)
			dir = entry->node;
	}
	while ((entry = LIST_FIRST(&tree->still_cached))) {
		LIST_REMOVE(entry, orphans);
		LIST_INSERT_HEAD(&tree->orphans, entry, orphans);
	}
	for (struct gm_stale_name *stale; (stale = SLIST_FIRST(&tree->stale_names)); free(stale))
		SLIST_REMOVE_HEAD(&tree->stale_names, link);
	/* A free event includes the file's path, so allocations go before any directory does. */
	LIST_FOREACH(entry, &tree->orphans, orphans)
		if (gm_node_is_file(entry->node) && !entry->node->freed)
			gm_node_free_data(tree, entry->node);
	for (entry = LIST_FIRST(&tree->orphans); entry; entry = next) {
		next = LIST_NEXT(entry, orphans);
		gm_node_free(tree, entry->node);
	}
	gm_node_free(tree, tree->root);
	gm_table_destroy(&tree->nodes);
	free(tree->changed);
	free(tree->batch.writes);
	gm_tree_unlock(tree);
}
