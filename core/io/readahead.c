// SPDX-License-Identifier: Apache-2.0
/*
 * Read-ahead. A reader in sequence gets the next few windows of its file downloaded while it is
 * busy with this one. A window ends at a multiple of GM_IO_MAX, and is good for as long as its
 * allocation's version stands. The table is small and shared, which bounds the memory.
 */
#include "core/mem/mem.h"

#define AHEAD 2 /* windows beyond the one being read */
#define RUN_BYTES (32u << 10) /* read in sequence before it is believed */

/* Note a read. Return whether to fetch ahead of it. */
bool gm_cursor_advance(struct gm_cursor *cursor, const struct gm_alloc *alloc, uint64_t offset,
		       size_t size)
{
	bool believed;

	/* Between writes, whatever was fetched would be thrown away. */
	if (offset != cursor->next || alloc->version != cursor->version)
		cursor->run = 0;
	believed = cursor->run >= RUN_BYTES;
	cursor->run = (uint32_t)MIN(cursor->run + size, RUN_BYTES);
	cursor->next = offset + size;
	cursor->version = alloc->version;
	return believed && !alloc->writers && !alloc->device->lost;
}

/* A download that still runs keeps the buffer by itself. */
static void window_drop(struct gm_core *core, struct gm_window *window)
{
	gm_copy_put(window->copy);
	gm_buffer_put(window->buffer);
	*window = (struct gm_window){ 0 };
	core->window_count--;
}

/* Drop the windows of @alloc, and any that was made by @made_by. */
void gm_windows_drop(struct gm_core *core, const struct gm_alloc *alloc, uint64_t made_by)
{
	for (unsigned int i = 0; i < GM_WINDOWS && core->window_count; i++) {
		struct gm_window *window = &core->windows[i];

		if (window->alloc && (window->alloc == alloc || window->made_at <= made_by))
			window_drop(core, window);
	}
}

static struct gm_window *window_find(const struct gm_alloc *alloc, uint64_t offset, size_t size)
{
	struct gm_core *core = alloc->device->core;

	for (unsigned int i = 0; i < GM_WINDOWS && core->window_count; i++) {
		struct gm_window *window = &core->windows[i];

		if (window->alloc != alloc)
			continue;
		if (window->version != alloc->version)
			window_drop(core, window);
		else if (window->offset <= offset && offset + size <= window->offset + window->size)
			return window;
	}
	return NULL;
}

/* With more readers than the table can serve, taking a window from one would only waste it. */
static struct gm_window *window_vacancy(struct gm_core *core)
{
	for (unsigned int i = 0; i < GM_WINDOWS; i++)
		if (!core->windows[i].alloc)
			return &core->windows[i];
	return NULL;
}

static bool window_fetch(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size)
{
	struct gm_core *core = alloc->device->core;
	struct gm_window made = {
		.alloc = alloc,
		.offset = offset,
		.size = size,
		.version = alloc->version,
		.made_at = gm_now_ms(),
	};
	struct gm_window *window;
	int err;

	if (core->window_count >= GM_WINDOWS)
		return false;
	core->window_count++;
	made.buffer = gm_buffer_take(core, size);
	err = made.buffer ? gm_read_gather(op, alloc, offset, size, made.buffer, &made.copy) :
			    -ENOMEM;
	window = err ? NULL : window_vacancy(core);
	if (window)
		*window = made;
	else
		window_drop(core, &made);
	return window;
}

/* Start what a reader at @offset will want. An error is left for the read itself to meet. */
void gm_windows_fill(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset)
{
	for (int i = 0; i <= AHEAD && offset < alloc->size; i++) {
		size_t size = MIN(GM_IO_MAX - offset % GM_IO_MAX, alloc->size - offset);
		const struct gm_piece *piece = gm_piece_at(alloc, alloc->start + offset);

		if (!piece->stage && !window_find(alloc, offset, size) &&
		    !window_fetch(op, alloc, offset, size))
			break;
		offset += size;
	}
}

/* Point @iov at its bytes in a window, and return a reference to that buffer; or NULL. */
struct gm_buffer *gm_windows_read(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset,
				  struct iovec *iov)
{
	struct gm_window *window = window_find(alloc, offset, iov->iov_len);
	struct gm_buffer *buffer;
	struct gm_copy *copy;

	if (!window)
		return NULL;
	buffer = gm_buffer_get(window->buffer);
	iov->iov_base = buffer->host.base + (offset - window->offset);
	copy = window->copy;
	if (copy)
		copy->refs++;
	if (offset + iov->iov_len == window->offset + window->size)
		window_drop(alloc->device->core, window);
	if (!gm_copy_finish(op, copy))
		return buffer;
	gm_buffer_put(buffer);
	return NULL;
}
