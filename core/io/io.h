/* SPDX-License-Identifier: Apache-2.0 */
/* Reading, writing, resizing and sharing an allocation. The rules of mem/mem.h hold here too. */
#ifndef GM_CORE_IO_IO_H
#define GM_CORE_IO_IO_H

#include "core/reclaim/reclaim.h"

/* resize.c: with the allocation's gate */
int gm_alloc_grow(struct gm_claim *claim, struct gm_alloc *alloc, uint64_t size);
void gm_alloc_commit(struct gm_op *op, struct gm_alloc *alloc, uint64_t size);
int gm_alloc_leave_region(struct gm_claim *claim, struct gm_alloc *alloc);

/* start.c */
int gm_alloc_restage(struct gm_op *op, struct gm_alloc *alloc, uint32_t start);

/* share.c: the first two with the allocation's gate, once it is resident */
int gm_alloc_trim(struct gm_op *op, struct gm_alloc *alloc);
int gm_alloc_expose(struct gm_op *op, struct gm_alloc *alloc);
void gm_alloc_set_attaches(struct gm_alloc *alloc, int change);
void gm_alloc_count_writer(struct gm_alloc *alloc);
void gm_alloc_drop_writer(struct gm_alloc *alloc);

/* fetch.c */
int gm_fetch_start(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size,
		   struct gm_buffer *buffer, struct gm_copy **last);
int gm_fetch(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size,
	     struct gm_buffer **buffer);

/* readahead.c */
bool gm_cursor_advance(struct gm_cursor *cursor, const struct gm_alloc *alloc, uint64_t offset,
		       size_t size);
void gm_readahead_start(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset);
struct gm_buffer *gm_readahead_read(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset,
				    struct iovec *iov);

/* write.c */

/**
 * struct gm_source - where a write's bytes come from.
 * @fill: store up to @size bytes, from @done on, at @from in a piece that is still. Return how
 *	many, or 0 to be called again after the lock was dropped.
 */
struct gm_source {
	ssize_t (*fill)(struct gm_op *op, const struct gm_source *source, uint64_t done,
			struct gm_piece *piece, uint32_t from, size_t size);
	struct gm_buffer *buffer;
	const char *data;
	struct gm_alloc *alloc;
	uint64_t offset;
};

ssize_t gm_write_from(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size,
		      const struct gm_source *source);
ssize_t gm_write_piece(struct gm_op *op, struct gm_piece *piece, uint32_t from, size_t size,
		       struct gm_buffer *buffer, const char *data);
int gm_write_prepare(struct gm_op *op, struct gm_piece *piece, uint32_t from, uint32_t to);

/* What an allocation is granted if its bytes end there. */
static inline uint64_t gm_grant_for(const struct gm_device *device, uint64_t end)
{
	end = gm_round_up(end, GM_RANGE_ALIGN);
	return end < device->granule ? end : gm_round_up(end, device->granule);
}

#endif
