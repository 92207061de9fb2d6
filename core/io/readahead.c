// SPDX-License-Identifier: Apache-2.0
/*
 * Read-ahead. While a sequential reader is busy with one part of its file, the next parts are
 * downloaded. Each part is an entry in one small table that all files share, which bounds the
 * memory. An entry ends at a multiple of GM_IO_MAX, and is valid until its file's version changes.
 */
#include "core/io/io.h"

#define AHEAD 2 /* entries beyond the one being read */
#define RUN_BYTES (32u << 10) /* read in sequence before read-ahead starts */

/* Note a read. Return whether to fetch ahead of it. */
bool gm_cursor_advance(struct gm_cursor *cursor, const struct gm_alloc *alloc, uint64_t offset,
		       size_t size)
{
	bool sequential;

	/* Between writes, whatever was fetched would be thrown away. */
	if (offset != cursor->next || alloc->version != cursor->version)
		cursor->run = 0;
	sequential = cursor->run >= RUN_BYTES;
	cursor->run = (uint32_t)MIN(cursor->run + size, RUN_BYTES);
	cursor->next = offset + size;
	cursor->version = alloc->version;
	return sequential;
}

static struct gm_readahead *find_entry(const struct gm_alloc *alloc, uint64_t offset, size_t size)
{
	struct gm_core *core = alloc->device->core;

	for (unsigned int i = 0; i < GM_READAHEADS && core->readahead_count; i++) {
		struct gm_readahead *entry = &core->readaheads[i];

		if (entry->alloc != alloc)
			continue;
		if (entry->version != alloc->version)
			gm_readahead_drop(core, entry);
		else if (entry->offset <= offset && offset + size <= entry->offset + entry->size)
			return entry;
	}
	return NULL;
}

/* An unused entry, or NULL. Taking one from another reader would only waste its download. */
static struct gm_readahead *free_entry(struct gm_core *core)
{
	for (unsigned int i = 0; i < GM_READAHEADS; i++)
		if (!core->readaheads[i].alloc)
			return &core->readaheads[i];
	return NULL;
}

static bool fetch_entry(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size)
{
	struct gm_core *core = alloc->device->core;
	struct gm_readahead made = {
		.alloc = alloc,
		.offset = offset,
		.size = size,
		.version = alloc->version,
		.made_at = gm_now_ms(),
	};
	struct gm_readahead *entry;
	int err;

	if (core->readahead_count >= GM_READAHEADS)
		return false;
	core->readahead_count++;
	made.buffer = gm_buffer_take_unlocks(core, size);
	err = made.buffer ? gm_fetch_start(op, alloc, offset, size, made.buffer, &made.copy) :
			    -ENOMEM;
	entry = err ? NULL : free_entry(core);
	if (entry)
		*entry = made;
	else
		gm_readahead_drop(core, &made);
	return entry;
}

/*
 * A GPU's writes do not change the version; only its attach and detach do. Each fetch drops the
 * lock, so ask again before every entry.
 */
static bool may_fetch(const struct gm_alloc *alloc, uint64_t offset)
{
	return offset < alloc->size && !alloc->writers && !alloc->device->lost;
}

/* Start what a reader at @offset will want. An error is left for the read itself to meet. */
void gm_readahead_start(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset)
{
	for (int i = 0; i <= AHEAD && may_fetch(alloc, offset); i++) {
		size_t size = MIN(GM_IO_MAX - offset % GM_IO_MAX, alloc->size - offset);
		const struct gm_piece *piece = gm_piece_at(alloc, alloc->start + offset);

		if (!piece->stage && !find_entry(alloc, offset, size) &&
		    !fetch_entry(op, alloc, offset, size))
			break;
		offset += size;
	}
}

/* If an entry has these bytes, point @iov at them and return a reference to its buffer. */
struct gm_buffer *gm_readahead_read(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset,
				    struct iovec *iov)
{
	struct gm_readahead *entry = find_entry(alloc, offset, iov->iov_len);
	struct gm_buffer *buffer;
	struct gm_copy *copy;

	if (!entry)
		return NULL;
	buffer = gm_buffer_get(entry->buffer);
	iov->iov_base = buffer->host.base + (offset - entry->offset);
	copy = entry->copy;
	if (copy)
		copy->refs++;
	if (offset + iov->iov_len == entry->offset + entry->size)
		gm_readahead_drop(alloc->device->core, entry);
	if (!gm_copy_finish(op, copy))
		return buffer;
	gm_buffer_put(buffer);
	return NULL;
}
