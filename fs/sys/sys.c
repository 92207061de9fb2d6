// SPDX-License-Identifier: Apache-2.0
#include "fs/sys/sys.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/size.h"
#include "fs/daemon/log.h"
#include "fs/ioctl/ioctl.h"

/* Bytes kept after a read, since shells read a block and then seek back into it. */
#define LOOK_BACK 8192
#define QUOTA_PAGE 4096
#define PART_BYTES (512u << 10) /* of text, in one record of the journal */
#define LARGE_SNAPSHOTS 4 /* one user may always have this many, however large */

static int handle_new(struct gm_fs *fs, struct gm_file *file)
{
	const struct gm_sys_file *kind = file->node->sys;
	struct gm_sys_handle *handle;

	/* The kernel lets root open anything. */
	if ((file->flags & O_ACCMODE) != O_RDONLY && !kind->store && kind != &gm_sys_ctl)
		return -EACCES;
	handle = calloc(1, sizeof(*handle));
	if (!handle)
		return -ENOMEM;
	if (kind->next && gm_quota_take(&fs->quotas, file->uid, GM_QUOTA_STREAMS, 1)) {
		free(handle);
		return -ENFILE;
	}
	file->sys = handle;
	gm_mutex_init(&handle->lock, GM_RANK_SYS_FILE);
	handle->reader.uid = file->uid;
	handle->reader.sees_all = gm_fs_is_admin(fs, file->uid);
	if (kind->rewind)
		kind->rewind(fs, file);
	if (kind != &gm_sys_ctl)
		return 0;
	gm_events_seek(fs->events, &handle->reader, false);
	file->client = gm_client_new(fs, file);
	return file->client ? 0 : -ENOMEM;
}

int gm_sys_open(struct gm_fs *fs, struct gm_file *file)
{
	return handle_new(fs, file) ?:
		       gm_journal_reserve(fs->supervision.journal, sizeof(struct gm_sys_record),
					  &file->sys->slot);
}

/* Charge the reader's quota for a snapshot of @size bytes, in place of the file's current one. */
static int charge(struct gm_fs *fs, const struct gm_file *file, size_t size)
{
	unsigned int most =
		(unsigned int)fs->quotas.limits[GM_QUOTA_SNAPSHOTS].each / LARGE_SNAPSHOTS;
	unsigned int pages = (unsigned int)MIN(howmany(size, QUOTA_PAGE), most),
		     had = file->sys->pages;
	int err = 0;

	if (pages > had)
		err = gm_quota_take(&fs->quotas, file->uid, GM_QUOTA_SNAPSHOTS, pages - had);
	else if (pages < had)
		gm_quota_give(&fs->quotas, file->uid, GM_QUOTA_SNAPSHOTS, had - pages);
	if (!err)
		file->sys->pages = pages;
	return err;
}

/* The journal */

void gm_sys_save(struct gm_fs *fs, const struct gm_file *file)
{
	const struct gm_sys_handle *handle = file->sys;
	const struct gm_sys_record record = {
		.base = handle->base,
		.size = handle->size,
		.position = handle->position,
		.last_handle = handle->last_handle,
		.event_position = handle->reader.position,
		.event_seq = handle->reader.seq,
		.poll = handle->poll.handle,
		.file = file->number,
		.flags = (handle->text ? GM_SYS_HAS_TEXT : 0) |
			 (handle->poll.chardev ? GM_SYS_CHARDEV : 0),
	};

	gm_batch_put(&fs->tree.batch, handle->slot, GM_RECORD_SYS, &record, sizeof(record), 0);
}

static void drop_parts(struct gm_fs *fs, struct gm_sys_handle *handle, size_t kept)
{
	while (handle->part_count > kept)
		gm_batch_drop(&fs->tree.batch, handle->parts[--handle->part_count].slot);
}

static void add_parts(struct gm_sys_handle *handle, size_t count)
{
	if (count > handle->part_count)
		handle->parts = gm_lasting_realloc(handle->parts, count * sizeof(*handle->parts));
	while (handle->part_count < count)
		handle->parts[handle->part_count++] = (struct gm_place){ 0 };
}

/* With the journal full it saves no text, and a restart then goes on without that. */
static void save_text(struct gm_fs *fs, const struct gm_file *file)
{
	struct gm_sys_handle *handle = file->sys;
	size_t count = howmany(handle->size, PART_BYTES);

	drop_parts(fs, handle, count);
	add_parts(handle, count);
	for (size_t i = 0; i < handle->part_count; i++) {
		const struct gm_sys_text_record part = { i * PART_BYTES, file->number, 0 };
		size_t size = MIN(PART_BYTES, handle->size - part.offset);

		if (gm_batch_fit(&fs->tree.batch, &handle->parts[i], sizeof(part) + size))
			drop_parts(fs, handle, 0);
		else
			memcpy(gm_batch_put(&fs->tree.batch, handle->parts[i].slot,
					    GM_RECORD_SYS_TEXT, &part, sizeof(part), size),
			       handle->text + part.offset, size);
	}
	handle->text_is_new = false;
}

/* @data: NULL, or the @size bytes of a read that cannot be made again. */
static void save(struct gm_fs *fs, const struct gm_file *file, const char *data, size_t size)
{
	if (!fs->supervision.journal)
		return;
	gm_tree_lock(&fs->tree);
	if (file->sys->text_is_new)
		save_text(fs, file);
	gm_sys_save(fs, file);
	if (data)
		gm_save_reply(&fs->tree, 0, data, size);
	gm_tree_unlock(&fs->tree);
}

static int restore_reader(void *context, struct gm_record record)
{
	const struct gm_sys_record saved = GM_RECORD_HEAD(gm_sys_record, record);
	struct gm_file *file = gm_file_get(context, saved.file);
	struct gm_sys_handle *handle = file ? file->sys : NULL;

	if (!handle || handle->slot || saved.size > GM_JOURNAL_LIMIT ||
	    (saved.size && !(saved.flags & GM_SYS_HAS_TEXT)))
		return -EUCLEAN;
	handle->slot = record.slot;
	handle->base = saved.base;
	handle->size = saved.size;
	handle->position = saved.position;
	handle->last_handle = saved.last_handle;
	handle->reader.position = saved.event_position;
	handle->reader.seq = saved.event_seq;
	handle->poll = (struct gm_poll){ saved.poll, saved.flags & GM_SYS_CHARDEV };
	if (saved.flags & GM_SYS_HAS_TEXT && !(handle->text = calloc(1, saved.size + 1)))
		return -ENOMEM;
	return file->node->sys->show ? charge(context, file, handle->size) : 0;
}

static int restore_text(void *context, struct gm_record record)
{
	const struct gm_sys_text_record part = GM_RECORD_HEAD(gm_sys_text_record, record);
	const struct gm_file *file = gm_file_get(context, part.file);
	struct gm_sys_handle *handle = file ? file->sys : NULL;
	size_t size;
	const char *text = gm_record_tail(record, sizeof(part), &size);

	if (!handle || part.offset % PART_BYTES || part.offset >= handle->size ||
	    size != MIN(PART_BYTES, handle->size - part.offset))
		return -EUCLEAN;
	add_parts(handle, howmany(handle->size, PART_BYTES));
	handle->parts[part.offset / PART_BYTES] =
		(struct gm_place){ record.slot, (uint32_t)record.size };
	memcpy(handle->text + part.offset, text, size);
	return 0;
}

int gm_sys_restore(struct gm_fs *fs)
{
	struct gm_journal *journal = fs->supervision.journal;
	struct gm_file *file;
	int err = 0;

	LIST_FOREACH(file, &fs->files, link)
		if (!err && file->node->fixed)
			err = handle_new(fs, file);
	if (err)
		return gm_fail(err, "cannot restore an open file of sys/: %s", strerror(-err));
	err = gm_records_each(journal, GM_RECORD_SYS, restore_reader, fs) ?:
		      gm_records_each(journal, GM_RECORD_SYS_TEXT, restore_text, fs);
	LIST_FOREACH(file, &fs->files, link) {
		if (!file->sys || !file->sys->size || file->sys->part_count)
			continue;
		free(file->sys->text);
		file->sys->text = NULL;
		file->sys->base += file->node->sys->next ? file->sys->size : 0;
		file->sys->position = MAX(file->sys->position, file->sys->base);
		file->sys->size = 0;
	}
	return err;
}

/* Reading and writing */

void gm_sys_close(struct gm_fs *fs, struct gm_file *file)
{
	charge(fs, file, 0);
	gm_events_leave(fs->events, &file->sys->reader);
	if (file->client)
		gm_client_free(fs, file->client);
	if (file->node->sys->next)
		gm_quota_give(&fs->quotas, file->uid, GM_QUOTA_STREAMS, 1);
	gm_tree_lock(&fs->tree);
	drop_parts(fs, file->sys, 0);
	gm_batch_drop(&fs->tree.batch, file->sys->slot);
	gm_tree_unlock(&fs->tree);
	free(file->sys->parts);
	free(file->sys->text);
	free(file->sys);
}

static uint64_t end_of(const struct gm_sys_handle *handle)
{
	return handle->base + handle->size;
}

/* Rebuild the handle's text to begin at offset @from, with @wanted bytes if the file has them. */
static int refill(struct gm_fs *fs, const struct gm_file *file, uint64_t from, size_t wanted)
{
	const struct gm_sys_file *kind = file->node->sys;
	struct gm_sys_handle *handle = file->sys;
	char *text = NULL;
	size_t size;
	int failed, err;
	FILE *out;

	/* Charge first, or a user could have any number of snapshots being built at once. */
	err = kind->estimate ? charge(fs, file, MAX(kind->estimate(fs, file), handle->size)) : 0;
	if (err)
		return err;
	out = open_memstream(&text, &size);
	if (!out)
		return -ENOMEM;
	if (kind->show)
		kind->show(fs, file, out);
	else if (from < end_of(handle))
		fwrite(handle->text + (from - handle->base), 1, end_of(handle) - from, out);
	while (kind->next && (size_t)ftell(out) < wanted && kind->next(fs, file, out))
		continue;
	failed = ferror(out);
	err = fclose(out) || failed || !text ? -ENOMEM : 0;
	if (!err && kind->show)
		err = charge(fs, file, size);
	if (err) {
		free(text);
		return err;
	}
	free(handle->text);
	handle->text = text;
	handle->size = size;
	handle->base = from;
	handle->text_is_new = true;
	return 0;
}

/* For a file that is read line by line: generate lines until the text covers this range. */
static int advance(struct gm_fs *fs, const struct gm_file *file, uint64_t offset, size_t size)
{
	struct gm_sys_handle *handle = file->sys;
	uint64_t end;
	int err = 0;

	do {
		end = end_of(handle);
		if (end < offset + size)
			err = refill(fs, file, MIN(offset, end), size);
	} while (!err && end < offset && end_of(handle) > end);
	return err;
}

static size_t take(const struct gm_file *file, uint64_t offset, char *data, size_t size)
{
	struct gm_sys_handle *handle = file->sys;
	const char *newline;

	if (offset >= end_of(handle))
		return 0;
	size = MIN(size, end_of(handle) - offset);
	memcpy(data, handle->text + (offset - handle->base), size);
	newline = file->node->sys->has_events ? memrchr(data, '\n', size) : NULL;
	if (newline)
		size = (size_t)(newline - data) + 1;
	handle->position = offset + size;
	return size;
}

ssize_t gm_sys_read(struct gm_fs *fs, struct gm_file *file, uint64_t offset, char *data,
		    size_t size)
{
	const struct gm_sys_file *kind = file->node->sys;
	struct gm_sys_handle *handle = file->sys;
	ssize_t result = 0;

	gm_mutex_lock(&handle->lock);
	if (kind->next && fs->supervision.journal)
		size = MIN(size, PART_BYTES); /* so that the reply can be saved */
	if (kind->next && !kind->rewind)
		offset = handle->position;
	if (kind->rewind && (offset < handle->base || (!offset && handle->position))) {
		kind->rewind(fs, file);
		handle->base = handle->size = handle->position = 0;
		handle->text_is_new = true;
	}
	if (kind->next)
		result = advance(fs, file, offset, size);
	else if (!offset || !handle->text)
		result = refill(fs, file, 0, 0);
	if (!result)
		result = (ssize_t)take(file, offset, data, size);
	if (kind->next && handle->position > handle->base + LOOK_BACK)
		refill(fs, file, handle->position - LOOK_BACK, 0);
	save(fs, file, kind->next && result > 0 ? data : NULL, (size_t)result);
	gm_mutex_unlock(&handle->lock);
	return result;
}

bool gm_sys_poll(struct gm_fs *fs, struct gm_file *file, struct fuse_pollhandle *waiter)
{
	struct gm_sys_handle *handle = file->sys;
	bool ready;

	gm_mutex_lock(&handle->lock);
	if (waiter && !handle->poll.handle) {
		handle->poll = gm_replies_poll();
		save(fs, file, NULL, 0);
	}
	ready = gm_events_poll(fs->events, &handle->reader, waiter) ||
		handle->position < end_of(handle);
	gm_mutex_unlock(&handle->lock);
	return ready;
}

ssize_t gm_sys_write(struct gm_op *op, struct gm_fs *fs, struct gm_file *file, const char *data,
		     size_t size)
{
	char text[GM_MAX_STORE];
	int err = gm_value_to_text(text, file->node->sys->max_store ?: GM_MAX_FIELD, data, size);

	if (!err)
		err = file->node->sys->store ? file->node->sys->store(op, fs, file, text) : -EINVAL;
	return err ? err : (ssize_t)size;
}
