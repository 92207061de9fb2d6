// SPDX-License-Identifier: Apache-2.0
/* Requests on open files: I/O, ioctl and poll. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "fs/fuse/invalidate.h"
#include "fs/fuse/ops.h"
#include "fs/ioctl/ioctl.h"
#include "fs/sys/sys.h"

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
	info->fh = (uintptr_t)file;
	info->direct_io = fs->direct_io || file->sys || has_gpu_writer(file);
	info->noflush = file->sys || (file->flags & O_ACCMODE) == O_RDONLY;
	if (info->direct_io)
		gm_compat_parallel_writes(info);
}

static void op_open(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info)
{
	struct gm_caller caller = gm_req_caller(req);
	struct gm_fs *fs = gm_req_fs(req);
	struct gm_file *file;
	int err;

	err = gm_fs_open(fs, gm_req_node(req, id), &caller, info->flags, &file);
	if (err) {
		gm_reply_status(req, err);
		return;
	}
	prepare_open(fs, file, info);
	if (fuse_reply_open(req, info))
		gm_fs_close(fs, file);
}

static void op_create(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode,
		      struct fuse_file_info *info)
{
	struct gm_node_spec spec = { .mode = S_IFREG | (mode & ALLPERMS) };
	struct gm_fs *fs = gm_req_fs(req);
	struct fuse_entry_param entry;
	struct gm_file *file;
	int err = gm_ops_create(req, parent, name, spec, &entry, info->flags, &file);

	if (err) {
		gm_reply_status(req, err);
		return;
	}
	prepare_open(fs, file, info);
	if (!fuse_reply_create(req, &entry, info))
		return;
	gm_tree_lock(&fs->tree);
	gm_node_put(&fs->tree, file->node, 1);
	gm_tree_unlock(&fs->tree);
	gm_fs_close(fs, file);
}

/* Other requests wait until a release ends or parks; see receive_and_handle(). */
static void op_release(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info)
{
	struct gm_file *file = gm_req_file(info);

	/* A control descriptor may have any number of temporaries to delete. */
	if (file->sys && file->sys->client)
		gm_worker_park(file->uid);
	gm_fs_close(gm_req_fs(req), file);
	gm_reply_status(req, 0);
}

static void read_sys(fuse_req_t req, struct gm_file *file, uint64_t offset, size_t size)
{
	const struct gm_sys_file *kind = file->node->sys;
	char *data = malloc(size);
	ssize_t got = -ENOMEM;

	/* A listing may have to pass over any number of other users' files. */
	if ((kind->next || kind->estimate) && gm_worker_park(file->uid) == -EDQUOT)
		got = -EDQUOT;
	else if (data)
		got = gm_sys_read(gm_req_fs(req), file, offset, data, size);
	if (got < 0)
		gm_reply_status(req, (int)got);
	else
		fuse_reply_buf(req, data, (size_t)got);
	free(data);
}

static void op_read(fuse_req_t req, fuse_ino_t id, size_t size, off_t offset,
		    struct fuse_file_info *info)
{
	struct gm_file *file = gm_req_file(info);
	struct gm_view view;
	ssize_t got;

	if (file->sys) {
		read_sys(req, file, (uint64_t)offset, size);
		return;
	}
	got = gm_file_read(gm_worker_begin(req), gm_req_fs(req), file, (uint64_t)offset,
			   MIN(size, GM_IO_MAX), &view);
	gm_worker_end();
	if (got < 0) {
		gm_reply_status(req, (int)got);
		return;
	}
	fuse_reply_iov(req, view.iov, view.count);
	gm_view_release(&view);
}

static void reply_count(fuse_req_t req, ssize_t count)
{
	if (count < 0)
		gm_reply_status(req, (int)count);
	else
		fuse_reply_write(req, (size_t)count);
}

/* For a direct write, the kernel leaves it to us to clear the set-ID bits. */
static void drop_setid(struct gm_fs *fs, struct gm_node *node)
{
	bool changed;

	gm_tree_lock(&fs->tree);
	changed = gm_node_drop_setid(node);
	gm_tree_unlock(&fs->tree);
	if (changed)
		gm_fs_invalidate(fs, node, false);
}

/* For O_APPEND the kernel has locked the inode and chosen the offset. */
static void op_write(fuse_req_t req, fuse_ino_t id, const char *data, size_t size, off_t offset,
		     struct fuse_file_info *info)
{
	struct gm_file *file = gm_req_file(info);
	struct gm_op *op = gm_worker_begin(req);
	struct gm_fs *fs = gm_req_fs(req);
	ssize_t count;

	if (gm_compat_write_drops_setid(data))
		drop_setid(fs, file->node);
	if (file->sys)
		count = gm_sys_write(op, fs, file, data, size);
	else if (info->writepage)
		count = gm_file_write_back(op, fs, file, (uint64_t)offset, data, size,
					   gm_worker_buffer());
	else
		count = gm_file_write(op, fs, file, (uint64_t)offset, data, size,
				      gm_worker_buffer());
	gm_worker_end();
	reply_count(req, count);
}

static void op_fsync(fuse_req_t req, fuse_ino_t id, int data_only, struct fuse_file_info *info)
{
	struct gm_file *file = gm_req_file(info);
	int err = 0;

	if (!file->sys) {
		err = gm_alloc_sync(gm_worker_begin(req), file->node->alloc, &file->cursor);
		gm_worker_end();
	}
	gm_reply_status(req, err);
}

static void op_flush(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info)
{
	if (gm_req_file(info)->wrote)
		op_fsync(req, id, 0, info);
	else
		gm_reply_status(req, 0);
}

static void op_fallocate(fuse_req_t req, fuse_ino_t id, int mode, off_t offset, off_t length,
			 struct fuse_file_info *info)
{
	struct gm_file *file = gm_req_file(info);
	int err = -EOPNOTSUPP;

	if (!file->sys) {
		err = gm_file_allocate(gm_worker_begin(req), gm_req_fs(req), file, mode,
				       (uint64_t)offset, (uint64_t)length);
		gm_worker_end();
	}
	gm_reply_status(req, err);
}

static void op_copy_file_range(fuse_req_t req, fuse_ino_t source_id, off_t source_offset,
			       struct fuse_file_info *source_info, fuse_ino_t target_id,
			       off_t target_offset, struct fuse_file_info *target_info, size_t size,
			       int flags)
{
	struct gm_file *source = gm_req_file(source_info), *target = gm_req_file(target_info);
	ssize_t count = -EOPNOTSUPP; /* the kernel then falls back to reads and writes */

	if (!source->sys && !target->sys) {
		count = gm_file_copy(gm_worker_begin(req), gm_req_fs(req), target,
				     (uint64_t)target_offset, source, (uint64_t)source_offset,
				     size);
		gm_worker_end();
	}
	reply_count(req, count);
}

/* These may visit thousands of files without sleeping in the core, which would park them. */
static bool may_take_long(unsigned int command)
{
	return command == GPUMEM_IOC_RELEASE_ALL || command == GPUMEM_IOC_SWEEP ||
	       command == GPUMEM_IOC_PIN_SET || command == GPUMEM_IOC_UNPIN_SET;
}

/* The kernel copies as many bytes as the command says, in and out, and follows no pointer. */
static void op_ioctl(fuse_req_t req, fuse_ino_t id, unsigned int command, void *address,
		     struct fuse_file_info *info, unsigned int flags, const void *in,
		     size_t in_size, size_t out_size)
{
	uint64_t arg[GM_IOCTL_MAX / sizeof(uint64_t) + 1];
	struct gm_ioctl_call call = { .fs = gm_req_fs(req),
				      .caller = gm_req_caller(req),
				      .arg = arg };
	int err;

	if (!in_size || in_size != _IOC_SIZE(command) || out_size != in_size) {
		gm_reply_status(req, -ENOTTY);
		return;
	}
	if (!(flags & FUSE_IOCTL_DIR)) {
		call.file = gm_req_file(info);
		call.client = call.file->sys ? call.file->sys->client : NULL;
		call.caller.uid = call.file->uid;
	}
	memcpy(arg, in, in_size);
	if (may_take_long(command))
		gm_worker_park(call.caller.uid);
	call.op = gm_worker_begin(req);
	err = gm_ioctl(&call, command);
	gm_worker_end();
	fuse_reply_ioctl(req, err, arg, out_size);
}

static void op_poll(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info,
		    struct fuse_pollhandle *waiter)
{
	struct gm_file *file = gm_req_file(info);
	unsigned int ready = POLLIN | POLLRDNORM;

	if (file->sys && file->node->sys->has_events) {
		fuse_reply_poll(req, gm_sys_poll(gm_req_fs(req), file, waiter) ? ready : 0);
		return;
	}
	if (waiter)
		fuse_pollhandle_destroy(waiter);
	fuse_reply_poll(req, ready | POLLOUT | POLLWRNORM);
}

void gm_ops_init_files(struct fuse_lowlevel_ops *ops)
{
	ops->open = op_open;
	ops->create = op_create;
	ops->release = op_release;
	ops->read = op_read;
	ops->write = op_write;
	ops->flush = op_flush;
	ops->fsync = op_fsync;
	ops->fallocate = op_fallocate;
	ops->copy_file_range = op_copy_file_range;
	ops->ioctl = op_ioctl;
	ops->poll = op_poll;
}
