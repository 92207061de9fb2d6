// SPDX-License-Identifier: Apache-2.0
/*
 * Reading. A read returns a view: pointers to the bytes, and references that keep them there. Bytes
 * that are on the host, swapped or as a clean copy, are lent from their stage without a copy. The
 * rest come from read-ahead, or are fetched into a buffer. A reader takes no gate.
 *
 * A write to a stage waits until no view points into it, and meanwhile no new view may. So a reader
 * must not wait for anything while its view holds a stage.
 */
#include "core/io/io.h"

void gm_cursor_init(struct gm_cursor *cursor, struct gm_alloc *alloc)
{
	gm_lock(alloc->device->core);
	*cursor = (struct gm_cursor){ .version = alloc->version, .errors = alloc->errors };
	gm_unlock(alloc->device->core);
}

/* The piece whose stage has all of these bytes and can be lent now, or NULL. */
static struct gm_piece *staged_piece(const struct gm_alloc *alloc, uint64_t offset, size_t size)
{
	struct gm_piece *piece = gm_piece_at(alloc, alloc->start + offset);

	if (!piece || !piece->stage || piece->stage->sealed || !LIST_EMPTY(&piece->writes))
		return NULL;
	return alloc->start + offset + size <= piece->offset + piece->valid ? piece : NULL;
}

/* Lend the bytes at @offset where they lie on the host, if that can be done. */
static struct gm_stage *lend_stage(struct gm_alloc *alloc, uint64_t offset, struct iovec *iov)
{
	struct gm_piece *piece = staged_piece(alloc, offset, iov->iov_len);

	if (!piece)
		return NULL;
	gm_piece_touch(piece);
	iov->iov_base = gm_stage_get(piece->stage) + (alloc->start + offset - piece->offset);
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
	view->buffers[at] = gm_readahead_read(op, alloc, offset, iov);
	if (view->buffers[at])
		return 0;
	err = gm_fetch(op, alloc, offset, size, &view->buffers[at]);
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
	/* Read-ahead entries end at multiples of GM_IO_MAX, so a read has at most two parts. */
	size_t first = MIN(size, GM_IO_MAX - offset % GM_IO_MAX);
	int err;

	if (cursor && gm_cursor_advance(cursor, alloc, offset, size))
		gm_readahead_start(op, alloc, offset);
	err = view_add(op, alloc, offset, first,
		       first == size || staged_piece(alloc, offset + first, size - first), view);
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
	} while (got == -ENODATA);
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
