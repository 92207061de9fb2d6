// SPDX-License-Identifier: Apache-2.0
/* Nodes, the tree that holds them, and directories. */
#include "fs/tree/node.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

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
	free(xattr);
}

static int set_target(struct gm_tree *tree, struct gm_node *node, const char *target)
{
	size_t length = strlen(target);
	struct gm_symlink *symlink = malloc(sizeof(*symlink) + length + 1);
	int err = symlink ? gm_tree_charge(tree, node->uid, length) : -ENOMEM;

	if (err) {
		free(symlink);
		return err;
	}
	symlink->payer = node->uid;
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
		return set_target(tree, node, spec->target);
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

static int node_new(struct gm_tree *tree, const struct gm_node *parent,
		    const struct gm_node_spec *spec, struct gm_node **out)
{
	struct gm_node *node = malloc(sizeof(*node));
	int err;

	if (!node)
		return -ENOMEM;
	*node = (struct gm_node){
		.ino = ++tree->last_ino,
		.uid = spec->uid,
		.gid = spec->gid,
		.type = spec->mode & S_IFMT,
		.permissions = spec->mode & ALLPERMS,
		.device = GM_NO_DEVICE,
		.fixed = spec->fixed,
		.temp_root = spec->temp_root,
	};
	if (parent)
		inherit(node, parent);
	gm_node_touch(node, GM_ACCESSED | GM_MODIFIED);

	err = init_contents(tree, node, spec);
	if (err) {
		free(node);
		return err;
	}
	*out = node;
	return 0;
}

static void entry_free(struct gm_tree *tree, struct gm_entry *entry)
{
	gm_quota_give(tree->quotas, entry->payer, GM_QUOTA_NAMES, 1);
	tree->entries--;
	free(entry);
}

static void free_alloc(struct gm_tree *tree, struct gm_node *node)
{
	struct gm_alloc *alloc = node->alloc;

	if (node->names)
		gm_node_record_event(tree, GM_ACT_FREE, node, 0);
	node->last_size = gm_alloc_size(alloc);
	node->freed = true;
	/* Others may still refer to the allocation, and must not find the node through it. */
	gm_alloc_set_owner(alloc, NULL, node->uid);
	gm_alloc_put(alloc);
}

static void leave_versions(struct gm_node *dir)
{
	struct gm_versions *versions = dir->dir->versions;

	if (versions && versions->current == dir)
		versions->current = NULL;
	if (versions && !--versions->count)
		free(versions);
}

/* The node has no entry, or only an orphan's last one. */
static void node_free(struct gm_tree *tree, struct gm_node *node)
{
	if (gm_node_is_file(node) && !node->freed) {
		free_alloc(tree, node);
	} else if (S_ISDIR(node->type)) {
		leave_versions(node);
		free(node->dir);
	} else if (S_ISLNK(node->type)) {
		refund(tree, node->symlink->payer, strlen(node->symlink->target));
		free(node->symlink);
	}
	if (node->names) {
		LIST_REMOVE(node->names, orphans);
		entry_free(tree, node->names);
	}
	while (node->xattrs)
		gm_tree_drop_xattr(tree, &node->xattrs);
	free(node);
}

/* Free the node or its allocation if unused, and then any orphaned parents that it kept alive. */
static void collect(struct gm_tree *tree, struct gm_node *node)
{
	gm_assert_held(&tree->lock);
	while (!node->nlink && !node->opens) {
		struct gm_node *parent = node->names->parent;

		if (node->refs) {
			if (gm_node_is_file(node) && !node->freed && !node->keep_data)
				free_alloc(tree, node);
			return;
		}
		node_free(tree, node);
		node = parent;
		node->refs--;
	}
}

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
	err = node_new(tree, gm_dir_current(parent), spec, &node);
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
		node_free(tree, node);
		goto unlock;
	}
	node->refs++;
	node->opens++;
	*out = node;
unlock:
	gm_tree_unlock(tree);
	return err;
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
	collect(tree, node);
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
	collect(tree, node);
}

/* The node has lost its last link, and may be freed here. */
static void orphan(struct gm_tree *tree, struct gm_node *node)
{
	LIST_INSERT_HEAD(&tree->orphans, node->names, orphans);
	node->names->parent->refs++;
	gm_node_record_event(tree, GM_ACT_DELETE, node, 0);
	gm_watch_data_changed(&tree->watches, node);
	if (gm_node_is_file(node))
		gm_alloc_set_deleted(node->alloc, true);
	collect(tree, node);
}

void gm_node_set_time(struct gm_node *node, enum gm_time which, struct timespec time)
{
	gm_assert_rank_held(GM_RANK_TREE);
	node->seconds[which] = time.tv_sec;
	node->nanoseconds[which] = (uint32_t)time.tv_nsec;
}

void gm_node_touch(struct gm_node *node, unsigned int times)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	for (enum gm_time which = 0; which < GM_TIMES; which++)
		if (times & 1u << which)
			gm_node_set_time(node, which, now);
}

bool gm_node_drop_setid(struct gm_node *node)
{
	unsigned int bits =
		node->permissions & (node->permissions & S_IXGRP ? S_ISUID | S_ISGID : S_ISUID);

	gm_assert_rank_held(GM_RANK_TREE);
	node->permissions &= ~bits;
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

int gm_tree_init(struct gm_tree *tree, struct gm_core *core, struct gm_events *events,
		 struct gm_quotas *quotas, uid_t uid, gid_t gid)
{
	struct gm_node_spec root = { S_IFDIR | 0755, uid, gid, .fixed = true };
	int err;

	*tree = (struct gm_tree){
		.lock = { PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP, GM_RANK_TREE },
		.paths = GM_MUTEX_INITIALIZER(GM_RANK_PATHS),
		.invalidator = GM_TASK_INITIALIZER,
		.core = core,
		.events = events,
		.quotas = quotas,
		.max_entries = UINT64_MAX,
	};
	gm_watches_init(&tree->watches, quotas);
	gm_tree_lock(tree);
	err = node_new(tree, NULL, &root, &tree->root);
	gm_tree_unlock(tree);
	if (!err)
		tree->root->nlink = 2;
	return err;
}

void gm_tree_destroy(struct gm_tree *tree)
{
	struct gm_entry *entry, *next;

	gm_tree_lock(tree);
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
	/* A free event includes the file's path, so allocations go before any directory does. */
	LIST_FOREACH(entry, &tree->orphans, orphans)
		if (gm_node_is_file(entry->node) && !entry->node->freed)
			free_alloc(tree, entry->node);
	for (entry = LIST_FIRST(&tree->orphans); entry; entry = next) {
		next = LIST_NEXT(entry, orphans);
		node_free(tree, entry->node);
	}
	node_free(tree, tree->root);
	gm_tree_unlock(tree);
}

/* Directories. Each keeps its entries in two trees: by name for lookup, by cookie for listing. */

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

	gm_assert_rank_held(GM_RANK_PATHS);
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

	gm_assert_rank_held(GM_RANK_PATHS);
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
	gm_mutex_lock(&tree->paths);
	node = entry_unbind(entry);
	if (!node->names)
		node->names = entry;
	gm_mutex_unlock(&tree->paths);
	if (node->names != entry) {
		/* A derived file that loses its first name stays, under its other ones. */
		if (!entry->next)
			gm_watch_forget(&tree->watches, node);
		entry_free(tree, entry);
		return;
	}
	node->nlink = 0;
	orphan(tree, node);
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

	entry = entry_new(dir, name, payer);
	if (!entry) {
		gm_quota_give(tree->quotas, payer, GM_QUOTA_NAMES, 1);
		return -ENOMEM;
	}
	if (++tree->entries > tree->peak_entries)
		tree->peak_entries = tree->entries;
	entry_show(entry);
	gm_mutex_lock(&tree->paths);
	entry_bind(entry, node);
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
	struct gm_node *node;

	gm_assert_held(&tree->lock);
	entry_hide(entry);
	gm_mutex_lock(&tree->paths);
	node = entry_unbind(entry);
	entry->parent = dir;
	entry_bind(entry, node);
	gm_mutex_unlock(&tree->paths);
	entry->cookie = GM_FIRST_COOKIE + dir->dir->last_cookie++;
	entry_show(entry);
}

int gm_dir_prepare_succession(struct gm_node *old)
{
	if (old->dir->versions)
		return 0;
	old->dir->versions = malloc(sizeof(*old->dir->versions));
	if (!old->dir->versions)
		return -ENOMEM;
	*old->dir->versions = (struct gm_versions){ .current = old, .count = 1 };
	return 0;
}

void gm_dir_succeed(struct gm_node *dir, struct gm_node *old)
{
	struct gm_versions *versions = old->dir->versions;

	leave_versions(dir);
	dir->dir->versions = versions;
	versions->count++;
	versions->current = dir;
	versions->first_unloaded = GM_FIRST_COOKIE + dir->dir->last_cookie;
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
	node = entry_unbind(a);
	entry_bind(a, entry_unbind(b));
	entry_bind(b, node);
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

	if (err)
		return err;
	entry = entry_new(dir, name, from->payer);
	if (!entry)
		return -ENOMEM;

	if (victim) {
		/* Keep the name's place, so that a listing under way meets it exactly once. */
		entry->cookie = victim->cookie;
		entry_delete(tree, victim);
	}
	entry_hide(from);
	entry_show(entry);
	gm_mutex_lock(&tree->paths);
	entry_bind(entry, entry_unbind(from));
	gm_mutex_unlock(&tree->paths);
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
