// SPDX-License-Identifier: Apache-2.0
/*
 * Writing. A resident piece is uploaded to straight from the caller's buffer, and the write
 * returns once that has started. A swapped piece is written in staging.
 *
 * Fresh memory holds other files' old bytes, but zeroing it all would double the cost of a new
 * file. So each piece knows how far it has been written, the rest reads as zeros, and only a gap
 * that a write leaves behind it is really zeroed.
 */
#include "core/io/io.h"

#define UPLOADS_MOST 8 /* in flight on a device, each holding a buffer */

/* Start zeroing a resident piece from what is written up to @to. No write may overlap that. */
static int write_zeros_unlocks(struct gm_piece *piece, uint32_t to)
{
	struct gm_copy *copy = gm_copy_new_write(piece, piece->valid, to);

	if (!copy)
		return -ENOMEM;
	copy->transfer.kind = GM_ZERO;
	return gm_copy_submit_async_unlocks(copy);
}

/* A step that prepares [@from, @to) of a resident piece for an upload. It must not be moving. */
int gm_write_prepare(struct gm_op *op, struct gm_piece *piece, uint32_t from, uint32_t to)
{
	int step;

	if (piece->alloc->device->lost)
		return -EIO;
	step = gm_writes_step(op, gm_writes_find(piece, MIN(from, piece->valid), to));
	if (step)
		return step;
	gm_piece_drop_clean(piece);
	if (from <= piece->valid)
		return 0;
	step = write_zeros_unlocks(piece, from);
	return step ? step : 1;
}

/* Write into a stage. It is listed like an upload, so that a swap-in or a new reader waits. */
static int write_staged_unlocks(struct gm_piece *piece, uint32_t from, size_t size,
				const char *data)
{
	struct gm_core *core = piece->alloc->device->core;
	uint32_t gap = MIN(from, piece->valid);
	struct gm_copy *copy = gm_copy_new_write(piece, gap, from + (uint32_t)size);
	struct gm_stage *stage = piece->stage;
	char *base;

	if (!copy)
		return -ENOMEM;
	base = gm_stage_get(stage);
	while (stage->users > 1)
		gm_cond_wait(&core->changed, &core->lock);
	gm_unlock(core);
	memset(base + gap, 0, from - gap);
	memcpy(base + from, data, size);
	gm_lock(core);
	gm_stage_put(stage);
	gm_copy_end(copy, 0);
	gm_copy_put(copy);
	return 0;
}

static int upload(struct gm_op *op, struct gm_piece *piece, uint32_t from, size_t size,
		  struct gm_buffer *buffer, const char *data)
{
	struct gm_device *device = piece->alloc->device;
	struct gm_copy *copy = gm_copy_new_write(piece, from, from + (uint32_t)size);
	int err;

	if (!copy)
		return -ENOMEM;
	copy->transfer.kind = GM_UPLOAD;
	gm_copy_set_buffer(copy, buffer, data);
	err = gm_copy_submit_async_unlocks(copy);
	gm_copies_reap(op, device, UPLOADS_MOST);
	return err;
}

/* Write bytes from @buffer to a piece that is not moving. Return as gm_source.fill does. */
ssize_t gm_write_piece(struct gm_op *op, struct gm_piece *piece, uint32_t from, size_t size,
		       struct gm_buffer *buffer, const char *data)
{
	int err;

	if (gm_piece_lost(piece))
		return -EIO;
	if (!gm_piece_resident(piece)) {
		if (piece->stage->sealed) {
			gm_op_sleep(op, piece->alloc->device->core);
			return 0;
		}
		err = write_staged_unlocks(piece, from, size, data);
	} else {
		err = gm_write_prepare(op, piece, from, from + (uint32_t)size);
		if (err > 0)
			return 0;
		if (!err)
			err = upload(op, piece, from, size, buffer, data);
	}
	return err ? err : (ssize_t)size;
}

/* Wait for the writes that were made before now. */
static int write_flush(struct gm_op *op, struct gm_alloc *alloc)
{
	uint64_t issued = alloc->device->issued;

	for (uint32_t i = 0; i < alloc->count;) {
		struct gm_copy *write;
		int step;

		LIST_FOREACH(write, &alloc->pieces[i]->writes, pending)
			if (write->number <= issued || write->error)
				break;
		step = gm_writes_step(op, write);
		if (step < 0)
			return step;
		i += !step;
	}
	return 0;
}

/* Write into memory that the file already has. Return the bytes stored, or if none the error. */
static ssize_t store(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size,
		     const struct gm_source *source)
{
	size_t done = 0;
	ssize_t got = 0;

	alloc->version++;
	gm_alloc_changed(alloc);
	while (got >= 0 && done < size) {
		uint64_t position = alloc->start + offset + done;
		struct gm_piece *piece = gm_piece_at(alloc, position);
		uint32_t from = (uint32_t)(position - piece->offset);

		if (piece->motion != GM_STILL) {
			gm_op_sleep(op, alloc->device->core);
			continue;
		}
		gm_piece_touch(piece);
		got = source->fill(op, source, done, piece, from,
				   MIN(size - done, piece->size - from));
		done += (size_t)MAX(got, 0);
	}
	/* Again, to invalidate any read-ahead that was fetched meanwhile. */
	alloc->version++;
	gm_alloc_changed(alloc);
	/* Whoever has it mapped must see the bytes as soon as the write returns. */
	if (done && alloc->attaches && (got = write_flush(op, alloc)))
		return got;
	return done ? (ssize_t)done : got;
}

struct write {
	uint64_t offset;
	size_t size;
	const struct gm_source *source;
};

static ssize_t try_write(struct gm_claim *claim, struct gm_alloc *alloc, const void *request)
{
	const struct write *write = request;
	uint64_t offset = write->offset, size = write->size;
	uint64_t most = MAX(alloc->size, (uint64_t)alloc->device->limit);
	ssize_t got = gm_alloc_check(alloc, 0);

	if (got)
		return got;
	if (offset >= most)
		return gm_claim_refuse(claim, size);
	size = MIN(size, most - offset);
	if (offset + size > alloc->size)
		got = gm_alloc_grow(claim, alloc, offset + size);
	if (got)
		return got;
	got = store(claim->op, alloc, offset, size, write->source);
	gm_alloc_commit(claim->op, alloc, MAX(alloc->size, got > 0 ? offset + (uint64_t)got : 0));
	return got;
}

/* Write @size > 0 bytes from any source. */
ssize_t gm_write_from(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size,
		      const struct gm_source *source)
{
	return gm_claim_run(op, &alloc, 1, try_write, &(struct write){ offset, size, source });
}

static int cursor_tell(struct gm_cursor *cursor, const struct gm_alloc *alloc)
{
	if (!cursor || cursor->errors == alloc->errors)
		return 0;
	cursor->errors = alloc->errors;
	return -EIO;
}

static ssize_t fill_from_buffer(struct gm_op *op, const struct gm_source *source, uint64_t done,
				struct gm_piece *piece, uint32_t from, size_t size)
{
	return gm_write_piece(op, piece, from, size, source->buffer, source->data + done);
}

ssize_t gm_alloc_write(struct gm_op *op, struct gm_alloc *alloc, struct gm_cursor *cursor,
		       uint64_t offset, const void *data, size_t size, struct gm_buffer *buffer)
{
	struct gm_source source = { .fill = fill_from_buffer, .buffer = buffer, .data = data };
	struct gm_core *core = alloc->device->core;
	ssize_t got;

	if (!size)
		return 0;
	if (!buffer) {
		source.buffer = gm_buffer_new(core, size);
		if (!source.buffer)
			return -ENOMEM;
		size = MIN(size, GM_IO_MAX);
		source.data = memcpy(source.buffer->host.base, data, size);
	}
	gm_lock(core);
	gm_copies_reap(op, alloc->device, UPLOADS_MOST);
	got = cursor_tell(cursor, alloc);
	if (!got)
		got = gm_write_from(op, alloc, offset, size, &source);
	gm_unlock(core);
	if (!buffer)
		gm_buffer_put(source.buffer);
	return got;
}

int gm_alloc_sync(struct gm_op *op, struct gm_alloc *alloc, struct gm_cursor *cursor)
{
	int err, told;

	gm_lock(alloc->device->core);
	err = write_flush(op, alloc);
	told = cursor_tell(cursor, alloc);
	gm_unlock(alloc->device->core);
	return err ? err : told;
}

int gm_alloc_flush(struct gm_op *op, struct gm_alloc *alloc, const struct gm_cursor *cursor)
{
	int err;

	gm_lock(alloc->device->core);
	err = write_flush(op, alloc);
	if (!err && cursor->errors != alloc->errors)
		err = -EIO;
	gm_unlock(alloc->device->core);
	return err;
}
