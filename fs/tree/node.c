// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/node.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <time.h>

#include "fs/tree/save.h"

#define DIRENT_SIZE 20 /* what each name adds to a directory's size, as in tmpfs */

struct gm_event_record gm_node_event(const struct gm_node *node)
{
	struct gm_alloc_stat stat;

	gm_alloc_stat(node->alloc, &stat);
	return (struct gm_event_record){
		.handle = stat.handle,
		.generation = stat.generation,
		.size = stat.size,
		.uid = node->uid,
		.device = node->device,
	};
}

void gm_node_record_event(struct gm_tree *tree, enum gm_act act, const struct gm_node *node,
			  pid_t pid)
{
	struct gm_event_record record;
	char path[PATH_MAX];

	gm_assert_held(&tree->lock);
	if (!gm_node_is_file(node))
		return;
	record = gm_node_event(node);
	record.act = act;
	record.pid = pid;
	gm_events_push(tree->events, &record, gm_node_path(node, path, sizeof(path)));
}

int gm_tree_charge(struct gm_tree *tree, uid_t payer, size_t bytes)
{
	int err;

	gm_assert_held(&tree->lock);
	if (bytes > GM_MAX_TEXT_BYTES - tree->text_bytes)
		return -ENOSPC;
	err = gm_quota_take(tree->quotas, payer, GM_QUOTA_TEXT, bytes);
	if (!err)
		tree->text_bytes += bytes;
	return err;
}

static void refund(struct gm_tree *tree, uid_t payer, size_t bytes)
{
	gm_quota_give(tree->quotas, payer, GM_QUOTA_TEXT, bytes);
	tree->text_bytes -= bytes;
}

void gm_tree_drop_xattr(struct gm_tree *tree, struct gm_xattr **link)
{
	struct gm_xattr *xattr = *link;

	gm_assert_held(&tree->lock);
	*link = xattr->next;
	refund(tree, xattr->payer, sizeof(*xattr) + xattr->name_size + xattr->value_size);
	gm_batch_drop(&tree->batch, xattr->slot);
	free(xattr);
}

int gm_node_set_target(struct gm_tree *tree, struct gm_node *node, const char *target, uid_t payer)
{
	size_t length = strlen(target);
	struct gm_symlink *symlink = malloc(sizeof(*symlink) + length + 1);
	int err = symlink ? gm_tree_charge(tree, payer, length) : -ENOMEM;

	if (err) {
		free(symlink);
		return err;
	}
	symlink->payer = payer;
	memcpy(symlink->target, target, length + 1);
	node->symlink = symlink;
	return 0;
}

static int init_contents(struct gm_tree *tree, struct gm_node *node,
			 const struct gm_node_spec *spec)
{
	if (gm_node_is_file(node))
		return gm_alloc_new(gm_core_device(tree->core, node->device), node, node->uid,
				    &node->alloc);

	switch (node->type) {
	case S_IFREG:
		node->sys = spec->sys;
		return 0;
	case S_IFDIR:
		node->dir = calloc(1, sizeof(*node->dir));
		return node->dir ? 0 : -ENOMEM;
	case S_IFLNK:
		return gm_node_set_target(tree, node, spec->target, node->uid);
	default:
		node->rdev = spec->rdev;
		return 0;
	}
}

static void inherit(struct gm_node *node, const struct gm_node *parent)
{
	node->device = parent->device;
	node->pin = parent->pin && !node->temp_root; /* a sweep skips pinned files */
	node->temporary = parent->temporary || node->temp_root;
	node->share_readers = parent->share_readers;
	node->priority = parent->priority;
	if (parent->permissions & S_ISGID) {
		node->gid = parent->gid;
		if (S_ISDIR(node->type))
			node->permissions |= S_ISGID;
	}
}

int gm_node_new(struct gm_tree *tree, const struct gm_node *parent, const struct gm_node_spec *spec,
		struct gm_node **out)
{
	struct gm_node *node = malloc(gm_node_bytes(tree));
	int err;

	if (!node)
		return -ENOMEM;
	*node = (struct gm_node){
		.ino = ++tree->last.ino,
		.uid = spec->uid,
		.gid = spec->gid,
		.type = spec->mode & S_IFMT,
		.permissions = spec->mode & ALLPERMS,
		.device = GM_NO_DEVICE,
		.fixed = spec->fixed,
		.temp_root = spec->temp_root,
		.provisional = spec->provisional,
	};
	if (parent)
		inherit(node, parent);
	gm_node_touch(tree, node, GM_ACCESSED | GM_MODIFIED);

	err = gm_table_add(&tree->nodes, node, &node->index);
	if (!err)
		err = init_contents(tree, node, spec);
	if (err) {
		if (node->index)
			gm_table_remove(&tree->nodes, node->index);
		free(node);
		return err;
	}
	err = gm_save_prepare_node(tree, node);
	if (err) {
		gm_node_free(tree, node);
		return err;
	}
	*out = node;
	return 0;
}

void gm_entry_free(struct gm_tree *tree, struct gm_entry *entry)
{
	gm_quota_give(tree->quotas, entry->payer, GM_QUOTA_NAMES, 1);
	tree->entries--;
	gm_save_drop_name(tree, entry);
	free(entry);
}

void gm_node_free_data(struct gm_tree *tree, struct gm_node *node)
{
	struct gm_alloc *alloc = node->alloc;

	if (node->names)
		gm_node_record_event(tree, GM_ACT_FREE, node, 0);
	if (tree->groups)
		tree->refund(tree, node);
	node->last_size = gm_alloc_size(alloc);
	node->freed = true;
	/* Others may still refer to the allocation, and must not find the node through it. */
	gm_alloc_set_owner(alloc, NULL, node->uid);
	gm_alloc_put(alloc);
}

void gm_node_leave_versions(struct gm_node *dir)
{
	struct gm_versions *versions = dir->dir->versions;

	if (versions && versions->current == dir)
		versions->current = NULL;
	if (versions && !--versions->count)
		free(versions);
}

void gm_node_free(struct gm_tree *tree, struct gm_node *node)
{
	if (gm_node_is_file(node) && !node->freed) {
		gm_node_free_data(tree, node);
	} else if (S_ISDIR(node->type)) {
		gm_node_leave_versions(node);
		free(node->dir);
	} else if (S_ISLNK(node->type)) {
		refund(tree, node->symlink->payer, strlen(node->symlink->target));
		free(node->symlink);
	}
	if (node->names) {
		LIST_REMOVE(node->names, orphans);
		gm_entry_free(tree, node->names);
	}
	gm_watch_forget(&tree->watches, node);
	while (node->xattrs)
		gm_tree_drop_xattr(tree, &node->xattrs);
	gm_save_drop_node(tree, node);
	gm_table_remove(&tree->nodes, node->index);
	free(node);
}

/* Free the node or its allocation if unused, and then any orphaned parents that it kept alive. */
static void collect(struct gm_tree *tree, struct gm_node *node)
{
	gm_assert_held(&tree->lock);
	while (!node->nlink && !node->opens && !node->changed) {
		struct gm_node *parent = node->names->parent;

		if (node->refs || node->lookups) {
			if (gm_node_is_file(node) && !node->freed && !node->keep_data)
				gm_node_free_data(tree, node);
			return;
		}
		gm_node_free(tree, node);
		node = parent;
		node->refs--;
	}
}

void gm_node_changed(struct gm_tree *tree, struct gm_node *node)
{
	gm_assert_held(&tree->lock);
	/* A new node is recorded together with its first name. */
	if (!tree->batch.journal || node->changed || (!node->names && !node->nlink))
		return;
	if (tree->changed_count == tree->changed_room) {
		tree->changed_room = 2 * tree->changed_room + 64;
		tree->changed = gm_lasting_realloc(tree->changed,
						   tree->changed_room * sizeof(struct gm_node *));
	}
	tree->changed[tree->changed_count++] = node;
	node->changed = true;
}

static void retire(struct gm_tree *tree, struct gm_node *node)
{
	struct gm_alloc_stat stat = { .deleted = true };

	if (gm_node_is_file(node) && !node->nlink && !node->freed)
		gm_alloc_stat(node->alloc, &stat);
	if (!stat.deleted)
		gm_alloc_set_deleted(node->alloc, true);
	collect(tree, node);
}

/* The node has lost a user. */
static void review(struct gm_tree *tree, struct gm_node *node)
{
	if (!node->nlink)
		gm_node_changed(tree, node);
	collect(tree, node);
}

void gm_tree_commit(struct gm_tree *tree)
{
	gm_assert_held(&tree->lock);
	for (size_t i = 0; i < tree->changed_count; i++)
		gm_save_node(tree, tree->changed[i]);
	gm_save_numbers(tree);
	gm_batch_commit(&tree->batch);

	for (size_t i = 0; i < tree->changed_count; i++) {
		tree->changed[i]->changed = false;
		retire(tree, tree->changed[i]);
	}
	tree->changed_count = 0;
	gm_batch_commit(&tree->batch);
}

void gm_node_look_up(struct gm_tree *tree, struct gm_node *node)
{
	GM_NODE_SET(tree, node, lookups, node->lookups + (node->lookups < UINT32_MAX));
}

void gm_node_forget(struct gm_tree *tree, struct gm_node *node, uint64_t count)
{
	GM_NODE_SET(tree, node, lookups, node->lookups - (uint32_t)MIN(count, node->lookups));
	collect(tree, node);
}

struct gm_node *gm_node_find(struct gm_tree *tree, uint64_t handle)
{
	struct gm_alloc *alloc = gm_alloc_find(tree->core, handle);
	struct gm_node *node;

	gm_assert_held(&tree->lock);
	if (!alloc)
		return NULL;
	node = gm_alloc_owner(alloc);
	gm_alloc_put(alloc);
	return node && node->names ? node : NULL;
}

void gm_node_put(struct gm_tree *tree, struct gm_node *node, uint64_t count)
{
	node->refs -= count;
	review(tree, node);
}

int gm_node_open(struct gm_node *node)
{
	gm_assert_rank_held(GM_RANK_TREE);
	if (node->freed)
		return -ESTALE;
	node->opens++;
	return 0;
}

void gm_node_close(struct gm_tree *tree, struct gm_node *node)
{
	node->opens--;
	review(tree, node);
}

void gm_node_orphan(struct gm_tree *tree, struct gm_node *node)
{
	LIST_INSERT_HEAD(&tree->orphans, node->names, orphans);
	node->names->parent->refs++;
	gm_node_record_event(tree, GM_ACT_DELETE, node, 0);
	gm_watch_deleted(&tree->watches, node);
	gm_node_changed(tree, node);
	if (!node->changed)
		retire(tree, node);
}

void gm_node_set_time(struct gm_tree *tree, struct gm_node *node, enum gm_time which,
		      struct timespec time)
{
	node->seconds[which] = time.tv_sec;
	GM_NODE_SET(tree, node, nanoseconds[which], (uint32_t)time.tv_nsec);
}

void gm_node_touch(struct gm_tree *tree, struct gm_node *node, unsigned int times)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	for (enum gm_time which = 0; which < GM_TIMES; which++)
		if (times & 1u << which)
			gm_node_set_time(tree, node, which, now);
}

bool gm_node_drop_setid(struct gm_tree *tree, struct gm_node *node)
{
	unsigned int bits =
		node->permissions & (node->permissions & S_IXGRP ? S_ISUID | S_ISGID : S_ISUID);

	if (bits)
		GM_NODE_SET(tree, node, permissions, node->permissions & ~bits);
	return bits;
}

static struct timespec get_time(const struct gm_node *node, enum gm_time which)
{
	return (struct timespec){ node->seconds[which], node->nanoseconds[which] };
}

static bool stat_file(const struct gm_node *node, struct stat *st)
{
	struct gm_alloc_stat alloc = { 0 };

	if (node->freed)
		alloc.size = node->last_size;
	else
		gm_alloc_stat(node->alloc, &alloc);
	st->st_size = (off_t)alloc.size;
	st->st_blocks = (st->st_size + S_BLKSIZE - 1) / S_BLKSIZE;
	st->st_blksize = GM_IO_MAX;

	/* We cannot see what the GPU does, so a file that is attached is in use right now. */
	if (alloc.attaches || alloc.leases_mapped)
		clock_gettime(CLOCK_REALTIME, &st->st_atim);
	if (alloc.writers)
		st->st_mtim = st->st_atim;
	return !alloc.attaches && !alloc.leases_mapped;
}

bool gm_node_stat(const struct gm_node *node, struct stat *st)
{
	gm_assert_rank_held(GM_RANK_TREE);
	*st = (struct stat){
		.st_ino = node->ino,
		.st_mode = node->type | node->permissions,
		.st_nlink = node->nlink,
		.st_uid = node->uid,
		.st_gid = node->gid,
		.st_blksize = 4096,
		.st_atim = get_time(node, GM_ATIME),
		.st_mtim = get_time(node, GM_MTIME),
		.st_ctim = get_time(node, GM_CTIME),
	};
	if (gm_node_is_file(node))
		return stat_file(node, st);

	if (S_ISDIR(node->type))
		st->st_size = ((off_t)node->dir->count + 2) * DIRENT_SIZE;
	else if (S_ISLNK(node->type))
		st->st_size = (off_t)strlen(node->symlink->target);
	else if (!S_ISREG(node->type))
		st->st_rdev = node->rdev;
	return true;
}

const char *gm_node_path(const struct gm_node *node, char *buffer, size_t size)
{
	static const char cut[] = { '.', '.', '.' };
	char *end = buffer + size - 1, *path = end;

	*end = '\0';
	for (; node->names && !node->names->parent->fixed; node = node->names->parent) {
		size_t length = strlen(node->names->name);

		if ((size_t)(path - buffer) < sizeof(cut) + 1 + length)
			return memcpy(path - sizeof(cut), cut, sizeof(cut));
		path = memcpy(path - length, node->names->name, length);
		*--path = '/';
	}
	return path == end ? path : path + 1;
}

void gm_tree_init(struct gm_tree *tree, struct gm_core *core, struct gm_events *events,
		  struct gm_quotas *quotas, struct gm_journal *journal)
{
	*tree = (struct gm_tree){
		.lock = { PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP, GM_RANK_TREE },
		.paths = GM_MUTEX_INITIALIZER(GM_RANK_PATHS),
		.invalidator = GM_TASK_INITIALIZER,
		.core = core,
		.events = events,
		.quotas = quotas,
		.batch.journal = journal,
		.last.cookie = GM_FIRST_COOKIE - 1,
		.max_entries = UINT64_MAX,
	};
	gm_watches_init(&tree->watches, quotas, &tree->batch);
}

int gm_tree_make_root(struct gm_tree *tree, uid_t uid, gid_t gid)
{
	struct gm_node_spec root = { S_IFDIR | 0755, uid, gid, .fixed = true };
	int err = gm_journal_reserve(tree->batch.journal, sizeof(tree->last), &tree->slot);

	gm_tree_lock(tree);
	if (!err)
		err = gm_node_new(tree, NULL, &root, &tree->root);
	if (!err)
		GM_NODE_SET(tree, tree->root, nlink, 2);
	gm_tree_unlock(tree);
	return err;
}
