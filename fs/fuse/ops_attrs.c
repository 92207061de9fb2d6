// SPDX-License-Identifier: Apache-2.0
/* Requests for attributes, plain and extended. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>

#include "fs/fuse/ops.h"
#include "fs/sys/sys.h"
#include "fs/tree/control.h"
#include "fs/tree/xattr.h"

#define SET_OWNERSHIP (FUSE_SET_ATTR_MODE | FUSE_SET_ATTR_UID | FUSE_SET_ATTR_GID)

static void op_getattr(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info)
{
	struct fuse_entry_param entry;

	gm_tree_lock(gm_req_tree(req));
	gm_ops_describe(gm_req_node(req, id), &entry);
	gm_tree_unlock(gm_req_tree(req));
	fuse_reply_attr(req, &entry.attr, entry.attr_timeout);
}

static int change(struct gm_tree *tree, struct gm_node *node, const struct stat *st, int what)
{
	unsigned int now = GM_CHANGED;

	if (what & FUSE_SET_ATTR_UID) {
		if (gm_node_is_file(node) && !node->freed &&
		    gm_alloc_set_owner(node->alloc, node, st->st_uid))
			return -ENOMEM;
		GM_NODE_SET(tree, node, uid, st->st_uid);
	}
	if (what & FUSE_SET_ATTR_MODE)
		GM_NODE_SET(tree, node, permissions, st->st_mode & ALLPERMS);
	if (what & FUSE_SET_ATTR_GID)
		GM_NODE_SET(tree, node, gid, st->st_gid);

	if (what & FUSE_SET_ATTR_ATIME_NOW)
		now |= GM_ACCESSED;
	else if (what & FUSE_SET_ATTR_ATIME)
		gm_node_set_time(tree, node, GM_ATIME, st->st_atim);
	if (what & FUSE_SET_ATTR_MTIME_NOW)
		now |= GM_MODIFIED;
	else if (what & FUSE_SET_ATTR_MTIME)
		gm_node_set_time(tree, node, GM_MTIME, st->st_mtim);
	gm_node_touch(tree, node, now);
	return 0;
}

static int resize(fuse_req_t req, struct gm_node *node, uint64_t size)
{
	int err;

	/* Accept truncation of a writable file in sys/, since the shell's > does that first. */
	if (node->fixed)
		return node->sys->store ? 0 : -EACCES;
	err = gm_file_truncate(gm_worker_begin(req), gm_req_fs(req), node, size);
	gm_worker_end();
	return err;
}

/*
 * Before a change to the contents, the kernel sends a request that sets nothing, or sets the mode
 * without set-user-ID. So only a request that just sets times leaves the bit alone.
 */
static bool drops_setgid(fuse_req_t req, int what)
{
	return fuse_req_ctx(req)->uid && (what & (FUSE_SET_ATTR_SIZE | SET_OWNERSHIP) ||
					  !(what & (FUSE_SET_ATTR_ATIME | FUSE_SET_ATTR_MTIME)));
}

static void op_setattr(fuse_req_t req, fuse_ino_t id, struct stat *st, int what,
		       struct fuse_file_info *info)
{
	struct gm_node *node = gm_req_node(req, id);
	int err = 0;

	if (node->fixed && id != FUSE_ROOT_ID && what & SET_OWNERSHIP)
		err = -EPERM;
	else if (what & FUSE_SET_ATTR_SIZE)
		err = resize(req, node, (uint64_t)st->st_size);
	if (!err) {
		if (drops_setgid(req, what) && gm_req_drop_setgid(req, node))
			st->st_mode &= ~S_ISGID;
		gm_tree_lock(gm_req_tree(req));
		err = change(gm_req_tree(req), node, st, what);
		if (what & (SET_OWNERSHIP | FUSE_SET_ATTR_MTIME))
			gm_watch_access_changed(&gm_req_tree(req)->watches, node);
		gm_tree_unlock(gm_req_tree(req));
	}
	if (err)
		gm_reply_status(req, err);
	else
		op_getattr(req, id, info);
}

/* Return: what follows @prefix in @name, or NULL. */
static const char *after(const char *prefix, const char *name)
{
	return strncmp(name, prefix, strlen(prefix)) != 0 ? NULL : name + strlen(prefix);
}

/* EOPNOTSUPP, unlike ENODATA, stops ls from asking each file for its ACL and security label. */
static int check_name(const char *name)
{
	const char *rest = after("user.", name);

	if (!rest)
		return -EOPNOTSUPP;
	return *rest ? 0 : -EINVAL;
}

static int check_change(const struct gm_node *node, const char *name)
{
	int err = check_name(name);

	return !err && node->fixed ? -EPERM : err;
}

/* A caller with no @room is asking for the length. */
static void reply_value(fuse_req_t req, const char *value, ssize_t length, size_t room)
{
	if (length < 0)
		gm_reply_status(req, (int)length);
	else if (!room)
		fuse_reply_xattr(req, (size_t)length);
	else if ((size_t)length > room)
		gm_reply_status(req, -ERANGE);
	else
		fuse_reply_buf(req, value, (size_t)length);
}

static void get_stored(fuse_req_t req, struct gm_node *node, const char *name, size_t room)
{
	const char *value;
	char *copy = NULL;
	ssize_t length;

	gm_tree_lock(gm_req_tree(req));
	length = gm_xattr_get(node, name, &value);
	if (length > 0 && (size_t)length <= room) {
		copy = malloc((size_t)length);
		if (copy)
			memcpy(copy, value, (size_t)length);
		else
			length = -ENOMEM;
	}
	gm_tree_unlock(gm_req_tree(req));
	reply_value(req, copy, length, room);
	free(copy);
}

static void op_getxattr(fuse_req_t req, fuse_ino_t id, const char *name, size_t room)
{
	const char *control = after(GM_CONTROL_PREFIX, name);
	struct gm_node *node = gm_req_node(req, id);
	char value[GM_CONTROL_MAX];
	int err = check_name(name);

	if (err)
		gm_reply_status(req, err);
	else if (control)
		reply_value(req, value, gm_control_get(gm_req_fs(req), node, control, value), room);
	else
		get_stored(req, node, name, room);
}

static void op_listxattr(fuse_req_t req, fuse_ino_t id, size_t room)
{
	struct gm_node *node = gm_req_node(req, id);
	char *list = NULL;
	ssize_t length;

	gm_tree_lock(gm_req_tree(req));
	length = (ssize_t)(gm_control_list(node, NULL) + gm_xattr_list(node, NULL));
	if (length && (size_t)length <= room) {
		list = malloc((size_t)length);
		if (list)
			gm_xattr_list(node, list + gm_control_list(node, list));
		else
			length = -ENOMEM;
	}
	gm_tree_unlock(gm_req_tree(req));
	reply_value(req, list, length, room);
	free(list);
}

static void op_setxattr(fuse_req_t req, fuse_ino_t id, const char *name, const char *value,
			size_t size, int flags)
{
	const char *control = after(GM_CONTROL_PREFIX, name);
	struct gm_node *node = gm_req_node(req, id);
	struct gm_fs *fs = gm_req_fs(req);
	char old[GM_CONTROL_MAX];
	int err = check_change(node, name);

	if (!err && !control) {
		gm_tree_lock(&fs->tree);
		err = gm_xattr_set(&fs->tree, node, name, value, size, flags,
				   fuse_req_ctx(req)->uid);
		gm_save_reply(&fs->tree, err, NULL, 0);
		gm_tree_unlock(&fs->tree);
	} else if (!err && flags & XATTR_CREATE && gm_control_get(fs, node, control, old) >= 0) {
		err = -EEXIST;
	} else if (!err) {
		err = gm_control_set(gm_worker_begin(req), fs, node, fuse_req_ctx(req)->uid,
				     control, value, size);
		gm_worker_end();
	}
	gm_reply_status(req, err);
}

static void op_removexattr(fuse_req_t req, fuse_ino_t id, const char *name)
{
	const char *control = after(GM_CONTROL_PREFIX, name);
	struct gm_node *node = gm_req_node(req, id);
	struct gm_fs *fs = gm_req_fs(req);
	int err = check_change(node, name);

	if (!err && control) {
		err = gm_control_remove(fs, node, fuse_req_ctx(req)->uid, control);
	} else if (!err) {
		gm_tree_lock(&fs->tree);
		err = gm_xattr_remove(&fs->tree, node, name);
		gm_save_reply(&fs->tree, err, NULL, 0);
		gm_tree_unlock(&fs->tree);
	}
	gm_reply_status(req, err);
}

void gm_ops_init_attrs(struct fuse_lowlevel_ops *ops)
{
	ops->getattr = op_getattr;
	ops->setattr = op_setattr;
	ops->getxattr = op_getxattr;
	ops->listxattr = op_listxattr;
	ops->setxattr = op_setxattr;
	ops->removexattr = op_removexattr;
}
