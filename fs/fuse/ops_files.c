// SPDX-License-Identifier: Apache-2.0
/* Requests on open files: I/O, ioctl and poll. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "fs/daemon/refusal.h"
#include "fs/fuse/invalidate.h"
#include "fs/fuse/ops.h"
#include "fs/ioctl/ioctl.h"
#include "fs/sys/sys.h"
#include "fs/fuse/cache.h"

static void op_open(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info)
{
	gm_ops_open(req, gm_req_node(req, id), info);
}

static void op_create(fuse_req_t req, fuse_ino_t parent, const char *name, mode_t mode,
		      struct fuse_file_info *info)
{
	struct gm_node_spec spec = { .mode = S_IFREG | (mode & ALLPERMS) };
	struct gm_fs *fs = gm_req_fs(req);
	struct fuse_entry_param entry;
	struct gm_file *file;
	int err = gm_ops_create(req, parent, name, spec, &entry, info);

	if (err) {
		gm_reply_status(req, err);
		return;
	}
	file = gm_req_file(req, info);
	if (info->direct_io)
		gm_compat_parallel_writes(info);
	if (!fuse_reply_create(req, &entry, info))
		return;
	gm_tree_lock(&fs->tree);
	gm_node_forget(&fs->tree, file->node, 1);
	gm_tree_unlock(&fs->tree);
	gm_fs_close(fs, file);
}

/* Other requests wait until a release ends or parks; see receive_and_handle(). */
static void op_release(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info)
{
	struct gm_file *file = gm_req_file(req, info);

	if (file->client) {
		/* An unlink that follows the close must end nobody. */
		gm_client_stop_killing(gm_req_fs(req), file->client);
		/* A control descriptor may have any number of temporaries to delete. */
		gm_worker_park(file->uid);
	}
	file->released = true;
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

/* A read or write of the caller's own memory names a lock owner, and one of the cache does not. */
static bool uses_cache(const struct fuse_file_info *info)
{
	return !info->lock_owner;
}

static void enter(struct gm_cache_io *io, const struct gm_file *file, enum gm_cache_io_kind kind,
		  off_t offset, uint64_t size)
{
	*io = (struct gm_cache_io){ file->cache, kind, file->uid, (uint64_t)offset,
				    .to = (uint64_t)offset + size };
	gm_cache_enter(io);
}

/* The kernel fails a request if we are killed while it faults in the pages of the reply. */
static void fault_in(const struct gm_view *view)
{
	const size_t page = (size_t)getpagesize();

	for (int i = 0; i < view->count; i++) {
		const volatile char *at = view->iov[i].iov_base, *end = at + view->iov[i].iov_len;

		for (; at < end; at += page - (uintptr_t)at % page)
			(void)*at;
	}
}

/* @fill: NULL, unless the bytes are for the page cache. */
static void read_file(fuse_req_t req, struct gm_file *file, uint64_t offset, size_t size,
		      struct gm_cache_io *fill)
{
	struct gm_op *op = gm_worker_begin(req);
	ssize_t got = fill ? gm_cache_prepare_fill(fill) : 0;
	struct gm_view view;

	if (got >= 0)
		got = gm_file_read(op, gm_req_fs(req), file, offset, size, &view);
	gm_worker_end();
	if (got < 0) {
		gm_reply_status(req, (int)got);
		return;
	}
	if (fill)
		gm_cache_filled(fill, view.iov, view.count);
	if (gm_req_fs(req)->supervision.keeper)
		fault_in(&view);
	fuse_reply_iov(req, view.iov, view.count);
	gm_view_release(&view);
}

static void op_read(fuse_req_t req, fuse_ino_t id, size_t size, off_t offset,
		    struct fuse_file_info *info)
{
	struct gm_file *file = gm_req_file(req, info);
	struct gm_cache_io fill;

	size = MIN(size, GM_IO_MAX);
	if (file->sys) {
		read_sys(req, file, (uint64_t)offset, size);
	} else if (uses_cache(info)) {
		enter(&fill, file, GM_CACHE_FILL, offset, size);
		read_file(req, file, (uint64_t)offset, size, &fill);
		gm_cache_leave(&fill);
	} else {
		read_file(req, file, (uint64_t)offset, size, NULL);
	}
}

static void reply_count(fuse_req_t req, ssize_t count)
{
	if (count < 0)
		gm_reply_status(req, (int)count);
	else
		fuse_reply_write(req, (size_t)count);
}

/* For a direct write, the kernel leaves it to us to clear the set-ID bits. */
static void drop_setid(fuse_req_t req, struct gm_node *node)
{
	struct gm_fs *fs = gm_req_fs(req);
	bool changed;

	gm_tree_lock(&fs->tree);
	changed = gm_node_drop_setid(&fs->tree, node);
	gm_tree_unlock(&fs->tree);
	if (gm_req_drop_setgid(req, node) || changed)
		gm_fs_invalidate(fs, node);
}

/* Begin a request that changes a range of @file. Return: its op, or NULL after refusing it. */
static struct gm_op *begin_change(fuse_req_t req, struct gm_cache_io *io,
				  const struct gm_file *file, enum gm_cache_io_kind kind,
				  off_t offset, uint64_t size)
{
	struct gm_op *op;
	int err;

	enter(io, file, kind, offset, size);
	op = gm_worker_begin(req);
	err = gm_cache_wait(io);
	if (!err)
		return op;
	gm_reply_status(req, err);
	gm_cache_leave(io);
	return NULL;
}

/* @count: the bytes changed, or an error. Return: the same, or another error. */
static ssize_t end_change(struct gm_cache_io *io, const char *data, ssize_t count)
{
	gm_worker_end();
	return gm_cache_written(io, data, (uint64_t)MAX(count, 0)) ?: count;
}

static void write_back(fuse_req_t req, struct gm_file *file, const char *data, size_t size,
		       off_t offset)
{
	struct gm_cache_io io;
	struct gm_op *op = begin_change(req, &io, file, GM_CACHE_WRITE_BACK, offset, size);
	ssize_t count = 0;

	if (!op)
		return;
	for (size_t at = 0, run; count >= 0 && (run = gm_cache_next_dirty(&io, data, &at));
	     at += run)
		count = gm_file_write_back(op, gm_req_fs(req), file, (uint64_t)offset + at,
					   data + at, run, gm_worker_buffer());
	gm_worker_end();
	if (count >= 0)
		gm_cache_written_back(&io, data);
	reply_count(req, count < 0 ? count : (ssize_t)size);
	gm_cache_leave(&io);
}

/* A failed upload is reported once, so the journal must know that it has been. */
static void save_failure(fuse_req_t req, struct gm_file *file, ssize_t result)
{
	struct gm_fs *fs = gm_req_fs(req);

	if (result != -EIO)
		return;
	gm_tree_lock(&fs->tree);
	gm_file_save_told(fs, file);
	gm_save_reply(&fs->tree, -EIO, NULL, 0);
	gm_tree_unlock(&fs->tree);
}

static void write_sys(fuse_req_t req, struct gm_file *file, const char *data, size_t size)
{
	ssize_t count = gm_sys_write(gm_worker_begin(req), gm_req_fs(req), file, data, size);

	gm_worker_end();
	reply_count(req, count);
}

/* For O_APPEND the kernel has locked the inode and chosen the offset. */
static void op_write(fuse_req_t req, fuse_ino_t id, const char *data, size_t size, off_t offset,
		     struct fuse_file_info *info)
{
	struct gm_file *file = gm_req_file(req, info);
	struct gm_fs *fs = gm_req_fs(req);
	struct gm_cache_io io;
	struct gm_op *op;
	ssize_t count;

	if (file->sys) {
		write_sys(req, file, data, size);
		return;
	}
	if (info->writepage) {
		write_back(req, file, data, size, offset);
		return;
	}
	if (gm_compat_write_drops_setid(data))
		drop_setid(req, file->node);
	op = begin_change(req, &io, file,
			  uses_cache(info) ? GM_CACHE_WRITE_THROUGH : GM_CACHE_WRITE, offset, size);
	if (!op)
		return;
	count = gm_file_write(op, fs, file, (uint64_t)offset, data, size, gm_worker_buffer());
	save_failure(req, file, count);
	reply_count(req, end_change(&io, data, count));
	gm_cache_leave(&io);
}

static void op_fsync(fuse_req_t req, fuse_ino_t id, int data_only, struct fuse_file_info *info)
{
	struct gm_file *file = gm_req_file(req, info);
	int err = 0;

	if (!file->sys) {
		err = gm_file_sync(gm_worker_begin(req), file);
		gm_worker_end();
		save_failure(req, file, err);
	}
	gm_reply_status(req, err);
}

static void op_flush(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info)
{
	struct gm_file *file = gm_req_file(req, info);
	int err = 0;

	if (file->wrote && !file->sys) {
		err = gm_file_flush(gm_worker_begin(req), file);
		gm_worker_end();
	}
	gm_reply_status(req, err);
}

static void op_fallocate(fuse_req_t req, fuse_ino_t id, int mode, off_t offset, off_t length,
			 struct fuse_file_info *info)
{
	struct gm_file *file = gm_req_file(req, info);
	bool zeroes = mode & (FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE);
	struct gm_cache_io io;
	struct gm_op *op;
	ssize_t count;

	if (file->sys) {
		gm_reply_status(req, -EOPNOTSUPP);
		return;
	}
	op = begin_change(req, &io, file, GM_CACHE_WRITE, offset, zeroes ? (uint64_t)length : 0);
	if (!op)
		return;
	count = gm_file_allocate(op, gm_req_fs(req), file, mode, (uint64_t)offset,
				 (uint64_t)length);
	count = end_change(&io, NULL, count ?: (ssize_t)(io.to - io.from));
	gm_reply_status(req, (int)MIN(count, 0));
	gm_cache_leave(&io);
}

/*
 * After a copy the kernel discards every page that it touched, and with the first and the last any
 * stores that a mapping has made beside the range. A mapping can appear at any moment.
 */
static bool shares_a_page(uint64_t offset, uint64_t size, uint64_t file_size)
{
	uint64_t page = (uint64_t)getpagesize(), end = offset + size;

	return (offset % page && offset - offset % page < file_size) ||
	       (end % page && end < file_size);
}

/* After EOPNOTSUPP the kernel makes the copy itself, by reading and writing. */
static void op_copy_file_range(fuse_req_t req, fuse_ino_t source_id, off_t source_offset,
			       struct fuse_file_info *source_info, fuse_ino_t target_id,
			       off_t target_offset, struct fuse_file_info *target_info, size_t size,
			       int flags)
{
	struct gm_file *source = gm_req_file(req, source_info),
		       *target = gm_req_file(req, target_info);
	uint64_t offset = (uint64_t)target_offset;
	uint64_t old_size = target->sys ? 0 : gm_alloc_size(target->node->alloc);
	struct gm_cache_io io;
	struct gm_op *op;
	ssize_t count;

	if (source->sys || target->sys || shares_a_page(offset, size, old_size)) {
		gm_reply_status(req, -EOPNOTSUPP);
		return;
	}
	op = begin_change(req, &io, target, GM_CACHE_WRITE, target_offset, size);
	if (!op)
		return;
	count = gm_file_copy(op, gm_req_fs(req), target, offset, source, (uint64_t)source_offset,
			     size);
	count = end_change(&io, NULL, count);
	if (count > 0 && shares_a_page(offset, (uint64_t)count, old_size))
		count = -EOPNOTSUPP;
	reply_count(req, count);
	gm_cache_leave(&io);
}

static void op_retrieve_reply(fuse_req_t req, void *cookie, fuse_ino_t id, off_t offset,
			      struct fuse_bufvec *pages)
{
	gm_caches_retrieved(&gm_req_fs(req)->caches, cookie, pages->buf->mem, pages->buf->size);
	fuse_reply_none(req);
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
	struct gm_ioctl_call call = {
		.fs = gm_req_fs(req), .caller = gm_req_caller(req), .arg = arg, .size = in_size
	};
	int err;

	if (!in_size || in_size != _IOC_SIZE(command) || out_size != in_size) {
		gm_reply_status(req, -ENOTTY);
		return;
	}
	if (!(flags & FUSE_IOCTL_DIR)) {
		call.file = gm_req_file(req, info);
		call.client = call.file->client;
		call.caller.uid = call.file->uid;
	}
	memcpy(arg, in, in_size);
	if (may_take_long(command))
		gm_worker_park(call.caller.uid);
	call.op = gm_worker_begin(req);
	err = gm_ioctl(&call, command);
	gm_worker_end();
	gm_refusal_record(call.fs, call.caller, false, err, call.op);
	fuse_reply_ioctl(req, err, arg, out_size);
}

static void op_poll(fuse_req_t req, fuse_ino_t id, struct fuse_file_info *info,
		    struct fuse_pollhandle *waiter)
{
	struct gm_file *file = gm_req_file(req, info);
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
	ops->retrieve_reply = op_retrieve_reply;
	ops->ioctl = op_ioctl;
	ops->poll = op_poll;
}
