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
#include "fs/fuse/replies.h"
#include "fs/tree/priority.h"

#define MAX_COPY (1u << 30) /* in one request, whose reply has 32 bits for the count */

/* A restored file has its number and its slot. */
static int enlist(struct gm_fs *fs, struct gm_file *file, pid_t pid)
{
	int err = gm_quota_take(&fs->quotas, file->uid, GM_QUOTA_FILES, 1);

	if (err)
		return err == -EDQUOT ? -ENFILE : err;
	err = file->number ? gm_table_set(&fs->file_numbers, file, file->number) :
			     gm_table_add(&fs->file_numbers, file, &file->number);
	if (!err && (err = gm_holder_add(&fs->tree, &file->holder, file->node, pid)))
		gm_table_remove(&fs->file_numbers, file->number);
	if (err)
		gm_quota_give(&fs->quotas, file->uid, GM_QUOTA_FILES, 1);
	else
		LIST_INSERT_HEAD(&fs->files, file, link);
	return err;
}

static void delist(struct gm_fs *fs, struct gm_file *file)
{
	LIST_REMOVE(file, link);
	gm_table_remove(&fs->file_numbers, file->number);
	gm_batch_drop(&fs->tree.batch, file->slot);
	if (file->released)
		gm_save_reply(&fs->tree, 0, NULL, 0);
	gm_holder_remove(&fs->tree, &file->holder);
	gm_quota_give(&fs->quotas, file->uid, GM_QUOTA_FILES, 1);
}

static int file_new(struct gm_fs *fs, const struct gm_file *model, pid_t pid, struct gm_file **out)
{
	struct gm_file *file = malloc(sizeof(*file));
	int err;

	if (!file)
		return -ENOMEM;
	memcpy(file, model, sizeof(*file));
	gm_tree_lock(&fs->tree);
	err = enlist(fs, file, pid);
	gm_tree_unlock(&fs->tree);
	if (err) {
		free(file);
		return err;
	}
	*out = file;
	if (!gm_node_is_file(file->node))
		return 0;
	gm_cursor_init(&file->cursor, file->node->alloc);
	file->errors_told = file->cursor.errors;
	file->cache = gm_cache_open(&fs->caches, file->node, file->flags);
	return file->cache ? 0 : -ENOMEM;
}

int gm_file_open(struct gm_fs *fs, struct gm_node *node, const struct gm_caller *caller, int flags,
		 struct gm_file **out)
{
	const struct gm_file model = { .node = node, .uid = caller->uid, .flags = flags };
	struct gm_file *file = NULL;
	int err = file_new(fs, &model, gm_process_of(caller->thread), &file);

	if (!err)
		err = gm_journal_reserve(fs->supervision.journal, sizeof(struct gm_file_record),
					 &file->slot);
	if (!err)
		*out = file;
	else if (file)
		gm_file_close(fs, file);
	return err;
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

void gm_file_save(struct gm_fs *fs, const struct gm_file *file)
{
	const struct gm_file_record record = {
		.node = gm_node_id(file->node),
		.number = file->number,
		.uid = file->uid,
		.pid = (uint32_t)file->holder.pid,
		.flags = (uint32_t)file->flags,
		.errors = file->errors_told,
		.failed = file->failed,
	};

	gm_batch_put(&fs->tree.batch, file->slot, GM_RECORD_FILE, &record, sizeof(record), 0);
}

void gm_file_save_told(struct gm_fs *fs, struct gm_file *file)
{
	struct gm_cursor now;

	gm_cursor_init(&now, file->node->alloc);
	file->errors_told = now.errors;
	gm_file_save(fs, file);
}

int gm_file_restore(struct gm_fs *fs, struct gm_record record, struct gm_file **file)
{
	const struct gm_file_record saved = GM_RECORD_HEAD(gm_file_record, record);
	const struct gm_file model = {
		.node = gm_node_get(&fs->tree, saved.node),
		.number = saved.number,
		.slot = record.slot,
		.uid = saved.uid,
		.flags = (int)saved.flags,
		.wrote = (saved.flags & O_ACCMODE) != O_RDONLY,
		.failed = saved.failed,
	};
	int err;

	if (!model.node || !S_ISREG(model.node->type) || !model.number)
		return -EUCLEAN;
	err = file_new(fs, &model, (pid_t)saved.pid, file);
	if (!err)
		(*file)->errors_told = (*file)->cursor.errors = saved.errors;
	return err;
}

static void touch(struct gm_fs *fs, struct gm_node *node, unsigned int times)
{
	gm_tree_lock(&fs->tree);
	gm_node_touch(&fs->tree, node, times);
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

int gm_file_flush(struct gm_op *op, struct gm_file *file)
{
	return gm_alloc_flush(op, file->node->alloc, &file->cursor) ?: file->failed ? -EIO : 0;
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
		gm_node_touch(&fs->tree, node, GM_MODIFIED);
		gm_watch_data_changed(&fs->tree.watches, node);
	}
	gm_node_close(&fs->tree, node);
	gm_tree_unlock(&fs->tree);
	return err;
}
