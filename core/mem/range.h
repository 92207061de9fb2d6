/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The range allocator hands out pieces of spans in constant time. It deals only in offsets,
 * keeps its records in host memory and takes no lock. Holes coalesce within a span, never
 * across two.
 */
#ifndef GM_CORE_RANGE_H
#define GM_CORE_RANGE_H

#include <stdbool.h>
#include <stdint.h>

/* Every offset and size is a multiple of this; requested sizes are rounded up to it. */
#define GM_RANGE_ALIGN 256u

struct gm_ranges;

/** struct gm_span - a stretch to allocate from. The caller embeds it, and only reads it. */
struct gm_span {
	struct gm_range *first; /* the range at offset 0 */
	struct gm_range *last;
	uint64_t size;
	uint64_t used;
	bool closed;
};

/** struct gm_range - a block or a hole. The caller writes nothing but @owner. */
struct gm_range {
	struct gm_span *span;
	struct gm_range *prev, *next; /* neighbours by offset; NULL at the span's ends */
	uint64_t offset;
	uint64_t size : 63;
	uint64_t hole : 1;
	union {
		void *owner; /* of a block: NULL until the caller sets it */
		struct {
			struct gm_range *prev, *next;
		} bin; /* of a hole */
	};
};

/** gm_ranges_new() - an allocator with no spans, or NULL. */
struct gm_ranges *gm_ranges_new(void);

/** gm_ranges_free() - free an allocator whose spans have all been removed. NULL is fine. */
void gm_ranges_free(struct gm_ranges *ranges);

/** gm_ranges_audit() - check the bins against the holes. Return: NULL, or what is wrong. */
const char *gm_ranges_audit(const struct gm_ranges *ranges);

/** gm_span_add() - offer @size bytes. Return: 0 or -ENOMEM. */
int gm_span_add(struct gm_ranges *ranges, struct gm_span *span, uint64_t size);

/** gm_span_remove() - withdraw a span, open or closed, that has no blocks. */
void gm_span_remove(struct gm_ranges *ranges, struct gm_span *span);

/** gm_span_set_closed() - a closed span gives out nothing; its blocks can still be freed. */
void gm_span_set_closed(struct gm_ranges *ranges, struct gm_span *span, bool closed);

/** gm_range_fits() - whether gm_range_alloc() would find a hole. */
bool gm_range_fits(const struct gm_ranges *ranges, uint64_t size);

/**
 * gm_range_alloc() - take @size > 0 bytes from the low end of a hole that fits well.
 *
 * A hole that is larger by 1/64 or more is always found, and so is any that fits a request of up
 * to 32 KiB. A tighter one is found if it is among the 32 newest of about its size.
 *
 * Return: 0, -ENOSPC if no hole was found, or -ENOMEM. An error changes nothing.
 */
int gm_range_alloc(struct gm_ranges *ranges, uint64_t size, struct gm_range **block);

/** gm_range_alloc_last() - the same, from the hole that ends @span, which may be closed. */
int gm_range_alloc_last(struct gm_ranges *ranges, struct gm_span *span, uint64_t size,
			struct gm_range **block);

/** gm_range_alloc_at() - the same, at an aligned @offset in that hole. */
int gm_range_alloc_at(struct gm_ranges *ranges, struct gm_span *span, uint64_t offset,
		      uint64_t size, struct gm_range **block);

/**
 * gm_range_resize() - grow or shrink a block to @size > 0 where it lies.
 *
 * Return: 0, -ENOSPC if the hole behind it is too small or its span closed, or -ENOMEM.
 */
int gm_range_resize(struct gm_ranges *ranges, struct gm_range *block, uint64_t size);

/** gm_range_slide() - move a block of a closed span down over the hole before it, if any. */
void gm_range_slide(struct gm_ranges *ranges, struct gm_range *block);

/** gm_span_cut() - shorten a closed span to @size > 0. Only a hole may lie beyond that. */
void gm_span_cut(struct gm_ranges *ranges, struct gm_span *span, uint64_t size);

/** gm_range_free() - give a block back. It cannot fail. */
void gm_range_free(struct gm_ranges *ranges, struct gm_range *block);

#endif
