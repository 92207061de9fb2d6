// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/ops.h"

#include <errno.h>

#include "fs/daemon/process.h"
#include "fs/daemon/refusal.h"
#include "fs/sys/sys.h"
#include "fs/tree/temp.h"

/* Apart from temporaries and attaches, every change comes through the kernel, which then updates
 * its own cache. */
#define CACHE_SECONDS 86400.0

/* A change that comes through one version of a directory leaves the other's cache as it is. */
static bool may_cache(const struct gm_node *node)
{
	return !gm_temp_may_vanish(node) && !gm_alias_is_shared(node) &&
	       !(node->names && gm_alias_is_shared(node->names->parent));
}

void gm_ops_describe(const struct gm_node *node, struct fuse_entry_param *entry)
{
	double seconds = may_cache(node) ? CACHE_SECONDS : 0;

	entry->ino = gm_alias_id(node);
	entry->generation = node->ino;
	entry->entry_timeout = seconds;
	entry->attr_timeout = gm_node_stat(node, &entry->attr) ? seconds : 0;
}

static bool has_gpu_writer(const struct gm_file *file)
{
	struct gm_alloc_stat stat;

	gm_alloc_stat(file->node->alloc, &stat);
	return stat.writers;
}

/*
 * With direct I/O a read sees what the GPU wrote, and no second copy sits in the page cache. But
 * old kernels then refuse MAP_SHARED, so there the cache is used, and dropped at each open. The
 * kernel itself goes around it for O_DIRECT, and keeps the two coherent.
 */
static void prepare_open(const struct gm_fs *fs, struct gm_file *file, struct fuse_file_info *info)
{
	info->fh = file->number;
	info->direct_io = fs->direct_io || file->sys || has_gpu_writer(file);
	info->noflush = file->sys || (file->flags & O_ACCMODE) == O_RDONLY;
}

void gm_ops_open(fuse_req_t req, struct gm_node *node, struct fuse_file_info *info)
{
	struct gm_caller caller = gm_req_caller(req);
	struct gm_fs *fs = gm_req_fs(req);
	struct gm_file *file;
	int err = gm_fs_open(fs, node, &caller, info->flags, &file);

	if (err) {
		gm_reply_status(req, err);
		return;
	}
	prepare_open(fs, file, info);
	if (fs->supervision.journal) {
		gm_tree_lock(&fs->tree);
		gm_file_save(fs, file);
		if (file->sys)
			gm_sys_save(fs, file);
		gm_save_entry(&fs->tree, NULL, info);
		gm_tree_unlock(&fs->tree);
	}
	if (info->direct_io && !gm_replies_from_chardev())
		gm_compat_parallel_writes(info);
	if (fuse_reply_open(req, info))
		gm_fs_close(fs, file);
}

int gm_ops_create(fuse_req_t req, fuse_ino_t parent, const char *name, struct gm_node_spec spec,
		  struct fuse_entry_param *entry, struct fuse_file_info *info)
{
	struct gm_node *dir = gm_req_node(req, parent), *node;
	struct gm_caller caller = gm_req_caller(req);
	struct gm_fs *fs = gm_req_fs(req);
	struct gm_file *file = NULL;
	int err;

	spec.uid = caller.uid;
	spec.gid = caller.gid;
	spec.provisional = true;
	if (dir->fixed)
		return -EPERM;
	if (info && !gm_quota_has_room(&fs->quotas, spec.uid, GM_QUOTA_FILES))
		return -ENFILE;
	err = gm_node_create(gm_worker_begin_brief(req), &fs->tree, dir, name, &spec, &node);
	gm_worker_end();
	if (err)
		return err;
	if (info)
		err = gm_fs_open(fs, node, &caller, info->flags, &file);
	if (file)
		prepare_open(fs, file, info);

	gm_tree_lock(&fs->tree);
	GM_NODE_SET(&fs->tree, node, provisional, false);
	gm_alias_place(node, parent);
	if (file)
		gm_file_save(fs, file);
	if (err) {
		gm_save_reply(&fs->tree, err, NULL, 0);
	} else {
		gm_node_look_up(&fs->tree, node);
		gm_ops_describe(node, entry);
		gm_save_entry(&fs->tree, entry, info);
	}
	gm_node_close(&fs->tree, node);
	gm_node_put(&fs->tree, node, 1);
	gm_tree_unlock(&fs->tree);
	return err;
}

/* Add 1, since 0 marks a free slot and is also the id of any thread in another PID namespace. */
static unsigned int thread_key(fuse_req_t req)
{
	return (unsigned int)fuse_req_ctx(req)->pid + 1;
}

void gm_reply_status(fuse_req_t req, int err)
{
	gm_assert_none_from(GM_RANK_SYS_FILE);
	if (err == -ESTALE)
		gm_req_fs(req)->retrying[thread_key(req) % GM_RETRY_SLOTS] = thread_key(req);
	gm_refusal_record(gm_req_fs(req), gm_req_caller(req), false, err, gm_worker_op());
	fuse_reply_err(req, -err);
}

bool gm_req_is_retry(fuse_req_t req)
{
	unsigned int key = thread_key(req);

	return atomic_compare_exchange_strong(&gm_req_fs(req)->retrying[key % GM_RETRY_SLOTS], &key,
					      0);
}

bool gm_req_drop_setgid(fuse_req_t req, struct gm_node *node)
{
	struct gm_caller caller = gm_req_caller(req);
	struct gm_tree *tree = gm_req_tree(req);
	bool is_set;
	gid_t gid;

	gm_tree_lock(tree);
	is_set = S_ISREG(node->type) && node->permissions & S_ISGID;
	gid = node->gid;
	gm_tree_unlock(tree);
	if (!is_set || caller.gid == gid || gm_process_in_group(caller.thread, gid))
		return false;
	gm_tree_lock(tree);
	GM_NODE_SET(tree, node, permissions, node->permissions & ~S_ISGID);
	gm_tree_unlock(tree);
	return true;
}
