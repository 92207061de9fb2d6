// SPDX-License-Identifier: Apache-2.0
/* A merge has two passes. The first finds every reason to refuse, so the second cannot fail. */
#include "fs/tree/merge.h"

#include <errno.h>

#include "common/fnv.h"
#include "common/stamp.h"
#include "fs/daemon/process.h"
#include "fs/fuse/invalidate.h"
#include "fs/tree/temp.h"
#include "fs/tree/xattr.h"

/* The loop's body may remove @entry. */
#define FOR_EACH_ENTRY(entry, dir)                                         \
	for (struct gm_entry *entry = gm_dir_seek(dir, UINT64_MAX), *next; \
	     (entry) && (next = gm_dir_next(entry), true); (entry) = next)

struct merge {
	struct gm_tree *tree;
	const struct gm_caller *caller;
	bool delete_all; /* other programs' files too */
};

/* A path below the folder that is being replaced. */
struct place {
	uint64_t hash;
	unsigned int depth;
};

static struct place below(struct place place, const struct gm_entry *entry)
{
	return (struct place){ gm_fnv_append(gm_fnv_append(place.hash, "/"), entry->name),
			       place.depth + 1 };
}

static struct gm_entry *namesake(const struct gm_node *dir, const struct gm_entry *entry)
{
	struct gm_entry *found = NULL;

	if (dir)
		gm_dir_find(dir, entry->name, &found);
	return found;
}

static bool is_dir(const struct gm_entry *entry)
{
	return S_ISDIR(entry->node->type);
}

/* Permissions. The kernel has checked only the exchange of the two top directories. */

static bool owns(const struct merge *merge, const struct gm_node *node)
{
	return !merge->caller->uid || merge->caller->uid == node->uid;
}

static bool may_change(const struct merge *merge, const struct gm_node *dir)
{
	const struct gm_caller *caller = merge->caller;
	bool as_group = !(~dir->permissions & (S_IWGRP | S_IXGRP));
	bool as_other = !(~dir->permissions & (S_IWOTH | S_IXOTH));

	if (owns(merge, dir))
		return true;
	if (as_group == as_other)
		return as_other;
	return caller->gid == dir->gid || gm_process_in_group(caller->thread, dir->gid) ? as_group :
											  as_other;
}

/* Given that the caller may change its directory. */
static bool may_remove(const struct merge *merge, const struct gm_entry *entry)
{
	return !(entry->parent->permissions & S_ISVTX) || owns(merge, entry->parent) ||
	       owns(merge, entry->node);
}

/* Stamps */

/* If @expected is not NULL, the whole stamp must be that. */
static bool is_loaded(struct gm_node *node, struct place place, const char *expected)
{
	const char *stamp;
	ssize_t size = gm_node_is_file(node) ? gm_xattr_get(node, GM_STAMP, &stamp) : -1;
	struct stat st;

	if (size < 0)
		return false;
	if (expected && (strlen(expected) != (size_t)size || memcmp(stamp, expected, size) != 0))
		return false;
	gm_node_stat(node, &st);
	return gm_stamp_holds(stamp, (size_t)size, &st, place.hash);
}

/* The first pass */

/* Whether sweep() would leave nothing in or of @entry, but for empty directories. */
static int check_removal(const struct merge *merge, const struct gm_entry *entry,
			 struct place place)
{
	int err = 0;

	if (!may_remove(merge, entry))
		return -EACCES;
	if (!is_dir(entry))
		return merge->delete_all || is_loaded(entry->node, place, NULL) ? 0 : -ENOTEMPTY;
	if (place.depth > GM_MAX_MERGE_DEPTH)
		return -ENAMETOOLONG;
	if (entry->node->dir->count && !may_change(merge, entry->node))
		return -EACCES;
	FOR_EACH_ENTRY(child, entry->node)
		err = err ?: check_removal(merge, child, below(place, child));
	return err;
}

static int check_dir(const struct merge *merge, struct gm_node *new, struct gm_node *old,
		     struct place place);

/* @old is NULL if the old version has no such name. */
static int check_entry(const struct merge *merge, const struct gm_entry *new,
		       const struct gm_entry *old, struct place place)
{
	int err = 0;

	if (S_ISLNK(new->node->type))
		return old && is_loaded(old->node, place, new->node->symlink->target) ? 0 : -EAGAIN;
	if (old && is_dir(old) != is_dir(new))
		err = check_removal(merge, old, place);
	else if (old && !is_dir(old) && !may_remove(merge, old))
		err = -EACCES;
	if (err || !is_dir(new))
		return err;
	return check_dir(merge, new->node, old && is_dir(old) ? old->node : NULL, place);
}

static int check_dir(const struct merge *merge, struct gm_node *new, struct gm_node *old,
		     struct place place)
{
	int err = 0;

	if (place.depth > GM_MAX_MERGE_DEPTH)
		return -ENAMETOOLONG;
	if (!owns(merge, new))
		return -EPERM;
	if (old && !may_change(merge, old))
		return -EACCES;
	FOR_EACH_ENTRY(entry, new)
		err = err ?: check_entry(merge, entry, namesake(old, entry), below(place, entry));
	if (err || !old)
		return err;
	FOR_EACH_ENTRY(entry, old)
		if (!err && !namesake(new, entry) &&
		    is_loaded(entry->node, below(place, entry), NULL))
			err = may_remove(merge, entry) ? 0 : -EACCES;
		else if (!err && merge->delete_all && !namesake(new, entry))
			err = check_removal(merge, entry, below(place, entry));
	return err ?: gm_dir_prepare_succession(merge->tree, old);
}

/* The second pass */

static void remove_tree(const struct merge *merge, struct gm_entry *entry)
{
	if (is_dir(entry))
		FOR_EACH_ENTRY(child, entry->node)
			remove_tree(merge, child);
	gm_unlink_and_invalidate(merge->tree, entry);
}

/* Delete loaded files, and directories that held nothing else. Return: whether @entry has gone. */
static bool sweep(const struct merge *merge, struct gm_entry *entry, struct place place)
{
	bool goes = is_loaded(entry->node, place, NULL);

	if (is_dir(entry) && place.depth <= GM_MAX_MERGE_DEPTH && may_change(merge, entry->node))
		FOR_EACH_ENTRY(child, entry->node)
			goes |= sweep(merge, child, below(place, child));
	return goes && may_remove(merge, entry) && !gm_unlink_and_invalidate(merge->tree, entry);
}

static void transfer(const struct merge *merge, struct gm_entry *entry, struct gm_node *dir)
{
	gm_invalidate_name(merge->tree, entry);
	gm_dir_transfer(merge->tree, entry, dir);
}

/* This leaves @old empty. */
static void merge_dir(const struct merge *merge, struct gm_node *new, struct gm_node *old,
		      struct place place)
{
	FOR_EACH_ENTRY(entry, new) {
		struct gm_entry *former = namesake(old, entry);

		if (!former)
			continue;
		if (S_ISLNK(entry->node->type)) {
			gm_unlink_and_invalidate(merge->tree, entry);
			transfer(merge, former, new);
			continue;
		}
		if (is_dir(entry) && is_dir(former))
			merge_dir(merge, entry->node, former->node, below(place, entry));
		remove_tree(merge, former);
	}
	gm_dir_succeed(merge->tree, new, old);
	FOR_EACH_ENTRY(entry, old)
		if (merge->delete_all)
			remove_tree(merge, entry);
		else if (!sweep(merge, entry, below(place, entry)))
			transfer(merge, entry, new);
}

int gm_merge(struct gm_tree *tree, const struct gm_caller *caller, struct gm_entry *staged,
	     struct gm_node *dir, const char *name)
{
	struct gm_node *new = staged->node;
	const struct merge merge = { tree, caller, new->dir->merge == GM_MERGE_DELETE };
	const struct place top = { .hash = gm_fnv("") };
	struct gm_entry *target;
	int err = gm_dir_find(dir, name, &target);

	if (err || target->node == new)
		return err;
	if (!is_dir(target))
		return -ENOTDIR;
	err = check_dir(&merge, new, target->node, top);
	if (!err)
		err = gm_temp_rename(tree, staged, dir, name, RENAME_EXCHANGE);
	if (err)
		return err;
	/* After the exchange, @staged names the old version. */
	GM_NODE_SET(tree, new, dir->merge, GM_MERGE_NONE);
	merge_dir(&merge, new, staged->node, top);
	gm_unlink_and_invalidate(tree, staged);
	return 0;
}
