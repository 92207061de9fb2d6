// SPDX-License-Identifier: Apache-2.0
/* Requests that find, make, move, remove and list names. */
#include <errno.h>
#include <stdlib.h>

#include "fs/fuse/ops.h"
#include "fs/tree/delete.h"
#include "fs/tree/merge.h"
#include "fs/tree/temp.h"

/* Send an entry whose node has gained a lookup, unless there was an error. */
static void reply_entry(fuse_req_t req, int err, const struct fuse_entry_param *entry)
{
	struct gm_tree *tree = gm_req_tree(req);
	struct gm_node *node;

	if (err) {
		gm_reply_status(req, err);
		return;
	}
	node = gm_req_node(req, entry->ino);
	if (!fuse_reply_entry(req, entry))
		return;
	gm_tree_lock(tree);
	gm_node_forget(tree, node, 1);
	gm_tree_unlock(tree);
}

/* Through a directory that has been replaced, the new version's loaded files are out of reach. */
static int find(struct gm_node *dir, const char *name, struct gm_entry **entry)
{
	struct gm_node *current = gm_dir_current(dir);
	int err = gm_dir_find(current, name, entry);

	if (!err && current != dir && !S_ISDIR((*entry)->node->type) &&
	    (*entry)->cookie < current->dir->versions->first_unloaded)
		return -ESTALE;
	return err;
}

static void op_lookup(fuse_req_t req, fuse_ino_t parent, const char *name)
{
	struct gm_tree *tree = gm_req_tree(req);
	struct fuse_entry_param reply;
	struct gm_entry *entry;
	int err;

	gm_tree_lock(tree);
	err = find(gm_req_node(req, parent), name, &entry);
	if (!err) {
		const bool moves = gm_alias_look_up(tree, entry->node, parent);

		gm_node_look_up(tree, entry->node);
		/* Not a temporary: the kernel might never forget it, and its data would stay. */
		if (gm_node_is_file(entry->node) && gm_req_is_retry(req) &&
		    !gm_temp_may_vanish(entry->node))
			GM_NODE_SET(tree, entry->node, keep_data, true);
		gm_ops_describe(entry->node, &reply);
		if (moves)
			reply.entry_timeout = GM_ALIAS_RETRY_SECONDS;
		gm_save_entry(tree, &reply, NULL);
	}
	gm_tree_unlock(tree);
	reply_entry(req, err, &reply);
}

static void op_forget_multi(fuse_req_t req, size_t count, struct fuse_forget_data *forgets)
{
	struct gm_tree *tree = gm_req_tree(req);

	/* A batch may be huge, so drop the lock after each node. */
	for (size_t i = 0; i < count; i++) {
		struct gm_node *node;

		gm_tree_lock(tree);
		node = gm_req_node(req, forgets[i].ino);
		if (node) /* a restart may have found out first */
			gm_node_forget(tree, node, forgets[i].nlookup);
		gm_tree_unlock(tree);
	}
	fuse_reply_none(req);
}

static void op_forget(fuse_req_t req, fuse_ino_t id, uint64_t count)
{
	op_forget_multi(req, 1, &(struct fuse_forget_data){ id, count });
}

static void make(fuse_req_t req, fuse_ino_t parent, const char *name, struct gm_node_spec spec)
{
	struct fuse_entry_param entry;

	reply_entry(req, gm_ops_create(req, parent, name, spec, &entry, NULL), &entry);
}

static void op_mknod(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode, dev_t rdev)
{
	make(req, parent, name, (struct gm_node_spec){ mode, .rdev = rdev });
}

static void op_mkdir(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode)
{
	make(req, parent, name, (struct gm_node_spec){ .mode = S_IFDIR | mode });
}

static void op_symlink(fuse_req_t req, const char *target, fuse_ino_t parent, const char *name)
{
	make(req, parent, name, (struct gm_node_spec){ S_IFLNK | 0777, .target = target });
}

static void op_readlink(fuse_req_t req, fuse_ino_t id)
{
	fuse_reply_readlink(req, gm_req_node(req, id)->symlink->target);
}

static void op_link(fuse_req_t req, fuse_ino_t id, fuse_ino_t parent, const char *name)
{
	struct gm_node *node = gm_req_node(req, id), *dir = gm_req_node(req, parent);
	struct gm_tree *tree = gm_req_tree(req);
	struct fuse_entry_param entry;
	int err;

	gm_tree_lock(tree);
	err = dir->fixed ?
		      -EPERM :
		      gm_temp_link(tree, gm_dir_current(dir), name, node, fuse_req_ctx(req)->uid);
	if (!err) {
		gm_node_look_up(tree, node);
		gm_ops_describe(node, &entry);
		gm_save_entry(tree, &entry, NULL);
	}
	gm_tree_unlock(tree);
	reply_entry(req, err, &entry);
}

/* This serves rmdir too: the kernel has checked that the call suits the node's type. */
static void op_unlink(fuse_req_t req, fuse_ino_t parent, const char *name)
{
	const struct gm_caller caller = gm_req_caller(req);
	struct gm_node *dir = gm_req_node(req, parent);
	struct gm_tree *tree = gm_req_tree(req);
	struct gm_entry *entry;
	int err;

	gm_tree_lock(tree);
	err = dir->fixed ? -EPERM : find(dir, name, &entry);
	if (!err)
		err = gm_delete(gm_req_fs(req), &caller, entry);
	gm_save_reply(tree, err, NULL, 0);
	gm_tree_unlock(tree);
	gm_reply_status(req, err);
}

static void op_rename(fuse_req_t req, fuse_ino_t parent, const char *name, fuse_ino_t new_parent,
		      const char *new_name, unsigned int flags)
{
	struct gm_node *from = gm_req_node(req, parent), *to = gm_req_node(req, new_parent), *node;
	const struct gm_caller caller = gm_req_caller(req);
	struct gm_tree *tree = gm_req_tree(req);
	struct gm_entry *entry;
	int err;

	gm_tree_lock(tree);
	err = from->fixed || to->fixed ? -EPERM : find(from, name, &entry);
	node = err ? NULL : entry->node;
	to = gm_dir_current(to);
	if (!err && flags == RENAME_EXCHANGE && S_ISDIR(entry->node->type) &&
	    entry->node->dir->merge && gm_temp_root(entry->node))
		err = gm_merge(tree, &caller, entry, to, new_name);
	else if (!err)
		err = gm_temp_rename(tree, entry, to, new_name, flags);
	if (!err)
		gm_alias_place(node, new_parent);
	gm_save_reply(tree, err, NULL, 0);
	gm_tree_unlock(tree);
	gm_reply_status(req, err);
}

#define MAX_LISTING (32u << 10) /* in one reply, which bounds how long the lock is held */
#define MIN_ENTRY_PLUS 160u /* the bytes of an entry with attributes and a short name */

struct listing {
	fuse_req_t req;
	fuse_ino_t id;
	bool plus;
	size_t size, used, count;
	/* the first @count gained a lookup */
	struct gm_node *nodes[MAX_LISTING / MIN_ENTRY_PLUS];
	char data[MAX_LISTING];
};

/* Return: whether it fitted. */
static bool list(struct listing *listing, const char *name, struct gm_node *node, uint64_t cookie)
{
	struct fuse_entry_param entry = { .attr = { .st_ino = node->ino, .st_mode = node->type } };
	size_t room = listing->size - listing->used, size;
	char *end = listing->data + listing->used;

	if (listing->plus && cookie >= GM_FIRST_COOKIE) {
		gm_alias_list(gm_req_tree(listing->req), node, listing->id);
		gm_ops_describe(node, &entry);
	}
	if (listing->plus)
		size = fuse_add_direntry_plus(listing->req, end, room, name, &entry, (off_t)cookie);
	else
		size = fuse_add_direntry(listing->req, end, room, name, &entry.attr, (off_t)cookie);
	if (size > room)
		return false;
	listing->used += size;
	return true;
}

static void list_from(struct listing *listing, struct gm_node *dir, uint64_t cookie)
{
	struct gm_node *parent = gm_dir_parent(dir);
	struct gm_entry *entry;

	if (cookie < 1 && !list(listing, ".", dir, 1))
		return;
	if (cookie < 2 && !list(listing, "..", parent ? parent : dir, 2))
		return;
	entry = gm_dir_seek(dir, cookie < GM_FIRST_COOKIE ? UINT64_MAX : cookie);
	for (; entry && list(listing, entry->name, entry->node, entry->cookie);
	     entry = gm_dir_next(entry)) {
		if (listing->plus) {
			gm_node_look_up(gm_req_tree(listing->req), entry->node);
			listing->nodes[listing->count++] = entry->node;
		}
	}
}

static void read_dir(fuse_req_t req, fuse_ino_t id, size_t size, off_t cookie, bool plus)
{
	struct gm_node *dir = gm_req_node(req, id);
	struct gm_fs *fs = gm_req_fs(req);
	struct listing listing;

	listing.req = req;
	listing.id = id;
	listing.plus = plus;
	listing.size = size < MAX_LISTING ? size : MAX_LISTING;
	listing.used = listing.count = 0;

	gm_tree_lock(&fs->tree);
	list_from(&listing, gm_dir_current(dir), (uint64_t)cookie);
	if (!cookie && !fs->options->noatime)
		gm_node_touch(&fs->tree, dir, GM_ACCESSED);
	if (listing.count)
		gm_save_listing(&fs->tree, listing.data, listing.used);
	gm_tree_unlock(&fs->tree);
	if (!fuse_reply_buf(req, listing.data, listing.used))
		return;
	gm_tree_lock(&fs->tree);
	while (listing.count)
		gm_node_forget(&fs->tree, listing.nodes[--listing.count], 1);
	gm_tree_unlock(&fs->tree);
}

static void op_readdir(fuse_req_t req, fuse_ino_t id, size_t size, off_t cookie,
		       struct fuse_file_info *info)
{
	read_dir(req, id, size, cookie, false);
}

static void op_readdirplus(fuse_req_t req, fuse_ino_t id, size_t size, off_t cookie,
			   struct fuse_file_info *info)
{
	read_dir(req, id, size, cookie, true);
}

void gm_ops_init_names(struct fuse_lowlevel_ops *ops)
{
	ops->lookup = op_lookup;
	ops->forget = op_forget;
	ops->forget_multi = op_forget_multi;
	ops->mknod = op_mknod;
	ops->mkdir = op_mkdir;
	ops->symlink = op_symlink;
	ops->readlink = op_readlink;
	ops->link = op_link;
	ops->unlink = op_unlink;
	ops->rmdir = op_unlink;
	ops->rename = op_rename;
	ops->readdir = op_readdir;
	ops->readdirplus = op_readdirplus;
}
