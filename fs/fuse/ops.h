/* SPDX-License-Identifier: Apache-2.0 */
/* FUSE's requests, and what their handlers share. No reply is sent under the tree's lock. */
#ifndef GM_FS_FUSE_OPS_H
#define GM_FS_FUSE_OPS_H

#include "fs/fuse/alias.h"
#include "fs/fuse/replies.h"
#include "fs/fuse/workers.h"
#include "fs/tree/file.h"

/* Fill in the handlers of each ops_*.c. The session's user data must be the struct gm_fs. */
void gm_ops_init_names(struct fuse_lowlevel_ops *ops);
void gm_ops_init_attrs(struct fuse_lowlevel_ops *ops);
void gm_ops_init_files(struct fuse_lowlevel_ops *ops);

static inline struct gm_fs *gm_req_fs(fuse_req_t req)
{
	return fuse_req_userdata(req);
}

static inline struct gm_tree *gm_req_tree(fuse_req_t req)
{
	return &gm_req_fs(req)->tree;
}

static inline struct gm_caller gm_req_caller(fuse_req_t req)
{
	const struct fuse_ctx *context = fuse_req_ctx(req);

	return (struct gm_caller){ context->uid, context->gid, context->pid };
}

static inline struct gm_node *gm_req_node(fuse_req_t req, fuse_ino_t id)
{
	return gm_node_get(gm_req_tree(req), id);
}

static inline struct gm_file *gm_req_file(fuse_req_t req, const struct fuse_file_info *info)
{
	return gm_file_get(gm_req_fs(req), (uint32_t)info->fh);
}

/** gm_ops_describe() - all that the kernel is told of a node. It needs the tree's lock. */
void gm_ops_describe(const struct gm_node *node, struct fuse_entry_param *entry);

/**
 * gm_ops_create() - make a node for the caller, as gm_node_create(), and describe it.
 * @info: NULL, or how to open it, and then what was opened
 *
 * The node has one lookup, which is the kernel's if the reply reaches it.
 */
int gm_ops_create(fuse_req_t req, fuse_ino_t parent, const char *name, struct gm_node_spec spec,
		  struct fuse_entry_param *entry, struct fuse_file_info *info);

/** gm_ops_open() - open @node as @info says, and reply. */
void gm_ops_open(fuse_req_t req, struct gm_node *node, struct fuse_file_info *info);

/**
 * gm_reply_status() - reply with 0 or a negative errno.
 *
 * A file may be replaced, and its data freed, between the kernel's lookup and the request that
 * follows. That request gets ESTALE, and the kernel walks the path again, but only once. So we
 * remember the thread, and the file that it looks up next keeps its data (gm_node.keep_data) until
 * the kernel forgets the node.
 */
void gm_reply_status(fuse_req_t req, int err);

/**
 * gm_req_drop_setgid() - for an unprivileged change to a file: clear its set-group-ID bit unless
 * the caller is in its group. FUSE in the kernel sees to that only if the group may execute the
 * file.
 *
 * Return: whether the mode has changed.
 */
bool gm_req_drop_setgid(fuse_req_t req, struct gm_node *node);

/** gm_req_is_retry() - whether the thread has had ESTALE since this was last asked. */
bool gm_req_is_retry(fuse_req_t req);

#endif
