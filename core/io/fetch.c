// SPDX-License-Identifier: Apache-2.0
/*
 * Filling a host buffer with an allocation's bytes: from the device, from staging, or with zeros
 * where nothing was written. It takes no gate and holds no piece, so it looks the piece up again
 * whenever the lock was dropped.
 */
#include "core/io/io.h"

/* Copy from the host, or with no @source write zeros, outside the lock. */
static size_t host_copy_unlocks(struct gm_core *core, char *target, const char *source, size_t size)
{
	gm_unlock(core);
	if (source)
		memcpy(target, source, size);
	else
		memset(target, 0, size);
	gm_lock(core);
	return size;
}

/* On a lost GPU, what a failed upload was to write is still in its buffer. */
static ssize_t read_failed_write_unlocks(struct gm_copy *write, uint32_t from, size_t size,
					 char *data)
{
	if (write->from > from)
		return -EIO;
	size = MIN(size, write->to - from);
	write->refs++;
	host_copy_unlocks(write->device->core, data,
			  write->buffer ? write->transfer.data + (from - write->from) : NULL, size);
	gm_copy_put(write);
	return (ssize_t)size;
}

static ssize_t download(struct gm_op *op, struct gm_piece *piece, uint32_t from, size_t size,
			struct gm_buffer *buffer, char *data, struct gm_copy **result)
{
	bool lost = piece->alloc->device->lost;
	struct gm_copy *copy = gm_writes_find(piece, from, from + (lost ? 1 : (uint32_t)size));
	int err;

	if (copy && lost && copy->state == GM_COPY_DONE)
		return read_failed_write_unlocks(copy, from, size, data);
	if (copy) {
		err = gm_writes_step(op, copy);
		return MIN(err, 0);
	}
	copy = gm_copy_new(piece);
	if (!copy)
		return -ENOMEM;
	copy->transfer.kind = GM_DOWNLOAD;
	copy->transfer.address = gm_place_address(&piece->place) + from;
	copy->transfer.size = size;
	gm_copy_set_buffer(copy, buffer, data);
	err = gm_copy_submit_unlocks(copy);
	if (err) {
		gm_copy_put(copy);
		return err;
	}
	*result = copy;
	return (ssize_t)size;
}

/* Fetch some of the bytes at @position. Return how many, or 0 to be called again. */
static ssize_t fetch_some(struct gm_op *op, struct gm_alloc *alloc, uint64_t position, size_t size,
			  struct gm_buffer *buffer, char *data, struct gm_copy **copy)
{
	struct gm_piece *piece = gm_piece_at(alloc, position);
	struct gm_core *core = alloc->device->core;
	struct gm_stage *stage;
	uint32_t from;

	/* The file may have grown again by the time that the caller looks, so tell it now. */
	if (position + size > alloc->start + alloc->size)
		return -ENODATA;
	if (gm_piece_lost(piece))
		return -EIO;
	from = (uint32_t)(position - piece->offset);
	size = MIN(size, piece->size - from);
	gm_piece_touch(piece);
	if (from >= piece->valid)
		return (ssize_t)host_copy_unlocks(core, data, NULL, size);
	size = MIN(size, piece->valid - from);
	stage = piece->stage;
	if (!stage)
		return download(op, piece, from, size, buffer, data, copy);
	if (!LIST_EMPTY(&piece->writes)) {
		int step = gm_writes_step(op, LIST_FIRST(&piece->writes));

		return MIN(step, 0);
	}
	if (stage->sealed) {
		gm_op_sleep(op, core);
		return 0;
	}
	host_copy_unlocks(core, data, gm_stage_get(stage) + from, size);
	gm_stage_put(stage);
	return (ssize_t)size;
}

/* Fill @buffer from its beginning. The last download, if any, is left running in *@last. */
int gm_fetch_start(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size,
		   struct gm_buffer *buffer, struct gm_copy **last)
{
	*last = NULL;
	for (size_t done = 0; done < size;) {
		ssize_t got = gm_copy_finish(op, *last);

		*last = NULL;
		if (!got)
			got = fetch_some(op, alloc, alloc->start + offset + done, size - done,
					 buffer, buffer->host.base + done, last);
		if (got < 0)
			return (int)got;
		done += (size_t)got;
	}
	return 0;
}

/* Read up to GM_IO_MAX bytes into a new buffer. Return -ENODATA if some were truncated away. */
int gm_fetch(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size,
	     struct gm_buffer **buffer)
{
	struct gm_copy *copy;
	int err;

	*buffer = gm_buffer_take_unlocks(alloc->device->core, size);
	if (!*buffer)
		return -ENOMEM;
	err = gm_fetch_start(op, alloc, offset, size, *buffer, &copy);
	if (!err)
		err = gm_copy_finish(op, copy);
	if (err) {
		gm_buffer_put(*buffer);
		*buffer = NULL;
	}
	return err;
}
