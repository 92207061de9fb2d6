// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/safetensors.h"
#include "fs/daemon/process.h"
#include "fs/fuse/invalidate.h"
#include "fs/fuse/cache.h"
#include "fs/tree/priority.h"

#define MAX_COPY (1u << 30) /* in one request, whose reply has 32 bits for the count */

static int enlist(struct gm_fs *fs, struct gm_file *file, pid_t pid)
{
	int err = gm_quota_take(&fs->quotas, file->uid, GM_QUOTA_FILES, 1);

	if (err)
		return err == -EDQUOT ? -ENFILE : err;
	err = gm_holder_add(&fs->tree, &file->holder, file->node, pid);
	if (err)
		gm_quota_give(&fs->quotas, file->uid, GM_QUOTA_FILES, 1);
	else
		LIST_INSERT_HEAD(&fs->files, file, link);
	return err;
}

static void delist(struct gm_fs *fs, struct gm_file *file)
{
	LIST_REMOVE(file, link);
	gm_holder_remove(&fs->tree, &file->holder);
	gm_quota_give(&fs->quotas, file->uid, GM_QUOTA_FILES, 1);
}

int gm_file_open(struct gm_fs *fs, struct gm_node *node, const struct gm_caller *caller, int flags,
		 struct gm_file **out)
{
	pid_t pid = gm_process_of(caller->thread);
	struct gm_file *file = malloc(sizeof(*file));
	int err;

	if (!file)
		return -ENOMEM;
	*file = (struct gm_file){ .node = node, .uid = caller->uid, .flags = flags };

	gm_tree_lock(&fs->tree);
	err = enlist(fs, file, pid);
	gm_tree_unlock(&fs->tree);
	if (err) {
		free(file);
		return err;
	}

	if (gm_node_is_file(node)) {
		gm_cursor_init(&file->cursor, node->alloc);
		file->cache = gm_cache_open(&fs->caches, node, flags);
		if (!file->cache) {
			gm_file_close(fs, file);
			return -ENOMEM;
		}
	}
	*out = file;
	return 0;
}

void gm_file_close(struct gm_fs *fs, struct gm_file *file)
{
	if (file->cache)
		gm_cache_close(file->cache, file->flags);
	gm_tree_lock(&fs->tree);
	delist(fs, file);
	gm_tree_unlock(&fs->tree);
	free(file);
}

static void touch(struct gm_fs *fs, struct gm_node *node, unsigned int times)
{
	gm_tree_lock(&fs->tree);
	gm_node_touch(node, times);
	if (times & GM_MODIFIED)
		gm_watch_data_changed(&fs->tree.watches, node);
	gm_tree_unlock(&fs->tree);
}

static void note_read(struct gm_fs *fs, const struct gm_file *file)
{
	if (!fs->options->noatime && !(file->flags & O_NOATIME))
		touch(fs, file->node, GM_ACCESSED);
}

ssize_t gm_file_read(struct gm_op *op, struct gm_fs *fs, struct gm_file *file, uint64_t offset,
		     size_t size, struct gm_view *view)
{
	note_read(fs, file);
	return gm_alloc_read(op, file->node->alloc, &file->cursor, offset, size, view);
}

/*
 * The kernel splits a long write() into requests, and turns an error from any but the first into a
 * short count. So a request that may continue a write() gets no cursor, and the error of a failed
 * upload is kept for another write, or for fsync or close.
 */
static struct gm_cursor *cursor_for_errors(struct gm_file *file, uint64_t offset, size_t size)
{
	uint64_t before =
		atomic_exchange(&file->unfinished, size > GM_IO_MAX / 2 ? offset + size : 0);

	return before && before == offset ? NULL : &file->cursor;
}

ssize_t gm_file_write(struct gm_op *op, struct gm_fs *fs, struct gm_file *file, uint64_t offset,
		      const char *data, size_t size, struct gm_buffer *buffer)
{
	struct gm_cursor *cursor = cursor_for_errors(file, offset, size);
	uint32_t start = offset ? 0 : gm_safetensors_start(data, size);
	ssize_t written;

	file->wrote = true;
	op->priority = gm_node_priority(file->node);
	if (start)
		gm_alloc_suggest_start(op, file->node->alloc, start);
	written = gm_alloc_write(op, file->node->alloc, cursor, offset, data, size, buffer);
	if (written == -EIO)
		file->failed = true;
	if (written > 0)
		touch(fs, file->node, GM_MODIFIED);
	return written;
}

ssize_t gm_file_write_back(struct gm_op *op, struct gm_fs *fs, struct gm_file *file,
			   uint64_t offset, const char *data, size_t size, struct gm_buffer *buffer)
{
	ssize_t written;

	file->wrote = true;
	written = gm_alloc_write(op, file->node->alloc, NULL, offset, data, size, buffer);
	if (written > 0)
		touch(fs, file->node, GM_MODIFIED);
	return written >= 0 && (size_t)written < size ? -EIO : written;
}

int gm_file_sync(struct gm_op *op, struct gm_file *file)
{
	int err = gm_alloc_sync(op, file->node->alloc, &file->cursor);

	if (err && err != -EIO)
		return err;
	return atomic_exchange(&file->failed, false) ? -EIO : err;
}

static int write_zeros(struct gm_op *op, struct gm_file *file, uint64_t offset, uint64_t end)
{
	static char zeros[GM_IO_MAX]; /* not const, which would put a megabyte in the binary */

	while (offset < end) {
		ssize_t written = gm_alloc_write(op, file->node->alloc, &file->cursor, offset,
						 zeros, MIN(end - offset, sizeof(zeros)), NULL);

		if (written < 0)
			return (int)written;
		offset += (uint64_t)written;
	}
	return 0;
}

int gm_file_allocate(struct gm_op *op, struct gm_fs *fs, struct gm_file *file, int mode,
		     uint64_t offset, uint64_t length)
{
	const int zeroing = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_ZERO_RANGE;
	uint64_t size = gm_alloc_size(file->node->alloc), end = offset + length;
	int err = 0;

	/* Memory cannot be set aside beyond the end, and success would promise that it was. */
	if (mode & ~(zeroing | FALLOC_FL_KEEP_SIZE) || (mode == FALLOC_FL_KEEP_SIZE && end > size))
		return -EOPNOTSUPP;

	file->wrote = true;
	op->priority = gm_node_priority(file->node);
	if (!(mode & FALLOC_FL_KEEP_SIZE) && end > size)
		err = gm_alloc_resize(op, file->node->alloc, end, true);
	if (!err && mode & zeroing)
		err = write_zeros(op, file, offset, MIN(end, size));
	if (!err)
		touch(fs, file->node, GM_MODIFIED);
	else /* The size may have changed, and the kernel has cached the old one. */
		gm_fs_invalidate(fs, file->node);
	return err;
}

ssize_t gm_file_copy(struct gm_op *op, struct gm_fs *fs, struct gm_file *target,
		     uint64_t target_offset, struct gm_file *source, uint64_t source_offset,
		     size_t size)
{
	ssize_t copied;
	size_t done = 0;

	target->wrote = true;
	op->priority = gm_node_priority(target->node);
	size = MIN(size, MAX_COPY);
	do {
		copied = gm_alloc_copy(op, target->node->alloc, target_offset + done,
				       source->node->alloc, source_offset + done, size - done);
		done += (size_t)MAX(copied, 0);
	} while (copied > 0 && done < size);
	if (!done)
		return copied;

	note_read(fs, source);
	touch(fs, target->node, GM_MODIFIED);
	return (ssize_t)done;
}

int gm_file_truncate(struct gm_op *op, struct gm_fs *fs, struct gm_node *node, uint64_t size)
{
	int err;

	gm_tree_lock(&fs->tree);
	err = gm_node_open(node);
	gm_tree_unlock(&fs->tree);
	if (err)
		return err;

	op->priority = gm_node_priority(node);
	err = gm_alloc_resize(op, node->alloc, size, false);
	if (!err)
		gm_cache_truncated(&fs->caches, node, size);

	gm_tree_lock(&fs->tree);
	if (!err) {
		gm_node_touch(node, GM_MODIFIED);
		gm_watch_data_changed(&fs->tree.watches, node);
	}
	gm_node_close(&fs->tree, node);
	gm_tree_unlock(&fs->tree);
	return err;
}
