// SPDX-License-Identifier: Apache-2.0
/*
 * Reading. Bytes that are on the host, swapped or as a clean copy, are lent where they lie; the
 * rest are downloaded into a buffer, which is lent in turn. A reader takes no gate and holds no
 * piece, so it looks each up again whenever the lock was dropped.
 *
 * A write to a stage waits until it is no longer lent, and meanwhile it is lent to nobody new. So a
 * reader must not wait for anything while it has one on loan.
 */
#include "core/mem/mem.h"

void gm_cursor_init(struct gm_cursor *cursor, struct gm_alloc *alloc)
{
	gm_lock(alloc->device->core);
	*cursor = (struct gm_cursor){ .version = alloc->version, .errors = alloc->errors };
	gm_unlock(alloc->device->core);
}

/* Copy from the host, or with no @source write zeros, outside the lock. */
static size_t host_copy(struct gm_core *core, char *target, const char *source, size_t size)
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
static ssize_t read_failed_write(struct gm_copy *write, uint32_t from, size_t size, char *data)
{
	if (write->from > from)
		return -EIO;
	size = MIN(size, write->to - from);
	write->refs++;
	host_copy(write->device->core, data,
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
		return read_failed_write(copy, from, size, data);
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
	err = gm_copy_submit(copy);
	if (err) {
		gm_copy_put(copy);
		return err;
	}
	*result = copy;
	return (ssize_t)size;
}

/* Fetch some of the bytes at @position. Return how many, or 0 to be called again. */
static ssize_t gather_some(struct gm_op *op, struct gm_alloc *alloc, uint64_t position, size_t size,
			   struct gm_buffer *buffer, char *data, struct gm_copy **copy)
{
	struct gm_piece *piece = gm_piece_at(alloc, position);
	struct gm_core *core = alloc->device->core;
	struct gm_stage *stage;
	uint32_t from;

	if (!piece) /* truncated meanwhile */
		return (ssize_t)host_copy(core, data, NULL, size);
	from = (uint32_t)(position - piece->offset);
	size = MIN(size, piece->size - from);
	gm_piece_touch(piece);
	if (from >= piece->valid)
		return (ssize_t)host_copy(core, data, NULL, size);
	size = MIN(size, piece->valid - from);
	stage = piece->stage;
	if (!stage)
		return download(op, piece, from, size, buffer, data, copy);
	if (!LIST_EMPTY(&piece->writes)) {
		int step = gm_writes_step(op, LIST_FIRST(&piece->writes));

		return MIN(step, 0);
	}
	stage->refs++;
	host_copy(core, data, stage->data + from, size);
	gm_stage_put(stage);
	return (ssize_t)size;
}

/* Fill @buffer from its beginning. The last download, if any, is left running in *@last. */
int gm_read_gather(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size,
		   struct gm_buffer *buffer, struct gm_copy **last)
{
	*last = NULL;
	for (size_t done = 0; done < size;) {
		ssize_t got = gm_copy_finish(op, *last);

		*last = NULL;
		if (!got)
			got = gather_some(op, alloc, alloc->start + offset + done, size - done,
					  buffer, buffer->host.base + done, last);
		if (got < 0)
			return (int)got;
		done += (size_t)got;
	}
	return 0;
}

/* Read up to GM_IO_MAX bytes into a new buffer. */
int gm_read_into(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size,
		 struct gm_buffer **buffer)
{
	struct gm_copy *copy;
	int err;

	*buffer = gm_buffer_take(alloc->device->core, size);
	if (!*buffer)
		return -ENOMEM;
	err = gm_read_gather(op, alloc, offset, size, *buffer, &copy);
	if (!err)
		err = gm_copy_finish(op, copy);
	if (err) {
		gm_buffer_put(*buffer);
		*buffer = NULL;
	}
	return err;
}

/* The piece whose stage has all of these bytes and can be lent now, or NULL. */
static struct gm_piece *lender(const struct gm_alloc *alloc, uint64_t offset, size_t size)
{
	struct gm_piece *piece = gm_piece_at(alloc, alloc->start + offset);

	if (!piece || !piece->stage || !LIST_EMPTY(&piece->writes))
		return NULL;
	return alloc->start + offset + size <= piece->offset + piece->valid ? piece : NULL;
}

/* Lend the bytes at @offset where they lie on the host, if that can be done. */
static struct gm_stage *lend_stage(struct gm_alloc *alloc, uint64_t offset, struct iovec *iov)
{
	struct gm_piece *piece = lender(alloc, offset, iov->iov_len);

	if (!piece)
		return NULL;
	gm_piece_touch(piece);
	iov->iov_base = piece->stage->data + (alloc->start + offset - piece->offset);
	piece->stage->refs++;
	return piece->stage;
}

static int view_add(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size,
		    bool may_lend, struct gm_view *view)
{
	int at = view->count++, err = 0;
	struct iovec *iov = &view->iov[at];

	iov->iov_len = size;
	view->stages[at] = may_lend ? lend_stage(alloc, offset, iov) : NULL;
	if (view->stages[at])
		return 0;
	view->buffers[at] = gm_windows_read(op, alloc, offset, iov);
	if (view->buffers[at])
		return 0;
	err = gm_read_into(op, alloc, offset, size, &view->buffers[at]);
	if (!err)
		iov->iov_base = view->buffers[at]->host.base;
	return err;
}

static void view_drop(struct gm_view *view)
{
	for (int i = 0; i < view->count; i++) {
		if (view->stages[i])
			gm_stage_put(view->stages[i]);
		gm_buffer_put(view->buffers[i]);
	}
	*view = (struct gm_view){ .core = view->core };
}

static ssize_t view_fill(struct gm_op *op, struct gm_alloc *alloc, struct gm_cursor *cursor,
			 uint64_t offset, size_t size, struct gm_view *view)
{
	/* Windows end at multiples of GM_IO_MAX, so a read has at most two parts. */
	size_t first = MIN(size, GM_IO_MAX - offset % GM_IO_MAX);
	int err;

	if (cursor && gm_cursor_advance(cursor, alloc, offset, size))
		gm_windows_fill(op, alloc, offset);
	err = view_add(op, alloc, offset, first,
		       first == size || lender(alloc, offset + first, size - first), view);
	if (!err && first < size)
		err = view_add(op, alloc, offset + first, size - first, true, view);
	return err ? err : (ssize_t)size;
}

ssize_t gm_alloc_read(struct gm_op *op, struct gm_alloc *alloc, struct gm_cursor *cursor,
		      uint64_t offset, size_t size, struct gm_view *view)
{
	struct gm_core *core = alloc->device->core;
	ssize_t got;

	*view = (struct gm_view){ .core = core };
	gm_lock(core);
	do {
		view_drop(view);
		size = offset < alloc->size ? MIN(MIN(size, GM_IO_MAX), alloc->size - offset) : 0;
		got = gm_alloc_check(alloc, 0);
		if (!got && size)
			got = view_fill(op, alloc, cursor, offset, size, view);
		/* A read that met a truncation must not pass zeros off as the file's bytes. */
	} while (got > 0 && offset + size > alloc->size);
	if (got < 0)
		view_drop(view);
	gm_unlock(core);
	return got;
}

void gm_view_release(struct gm_view *view)
{
	bool staged = view->stages[0] || view->stages[1];

	if (staged)
		gm_lock(view->core);
	view_drop(view);
	if (staged)
		gm_unlock(view->core);
}
