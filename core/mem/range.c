// SPDX-License-Identifier: Apache-2.0
/*
 * Two-level segregated fit. The holes of open spans hang in bins by size: a row for each power of
 * two, cut into COLUMNS equal steps. One bitmap tells which rows hold a hole and one in each row
 * tells which bins do, so two bit scans find the first bin whose holes are all large enough.
 *
 * Above the first two rows a bin mixes sizes, so the request's own bin may or may not satisfy it.
 * It is worth a look all the same: programs ask again for the sizes that they have just freed, and
 * the look is what lets a block fill a span of exactly its size. PROBES bounds it.
 *
 * Records are carved from slabs and recycled. The slabs go back to the host with the last span.
 */
#include <errno.h>
#include <stdlib.h>

#include "core/mem/range.h"

#define ALIGN_BITS 8
#define COLUMN_BITS 6
#define COLUMNS (1u << COLUMN_BITS)
#define ROWS (63 - ALIGN_BITS - COLUMN_BITS + 1)
#define MAX_SIZE ((UINT64_C(1) << 63) - GM_RANGE_ALIGN)
#define PROBES 32
#define SLAB_RECORDS 256

_Static_assert(GM_RANGE_ALIGN == 1u << ALIGN_BITS, "ALIGN_BITS follows GM_RANGE_ALIGN");

struct slab {
	struct slab *next;
	struct gm_range records[SLAB_RECORDS];
};

struct gm_ranges {
	struct gm_range *spare; /* unused records: no span, linked through next */
	struct slab *slabs;
	size_t nr_spans;
	uint64_t rows; /* bit r: columns[r] is not 0 */
	uint64_t columns[ROWS]; /* bit c: bins[r * COLUMNS + c] is not empty */
	struct gm_range *bins[ROWS * COLUMNS];
};

static inline void record_put(struct gm_ranges *ranges, struct gm_range *record)
{
	record->span = NULL;
	record->next = ranges->spare;
	ranges->spare = record;
}

static bool slab_add(struct gm_ranges *ranges)
{
	struct slab *slab = malloc(sizeof(*slab));

	if (!slab)
		return false;
	slab->next = ranges->slabs;
	ranges->slabs = slab;
	for (int i = SLAB_RECORDS - 1; i >= 0; i--)
		record_put(ranges, &slab->records[i]);
	return true;
}

static inline struct gm_range *record_get(struct gm_ranges *ranges)
{
	struct gm_range *record;

	if (!ranges->spare && !slab_add(ranges))
		return NULL;
	record = ranges->spare;
	ranges->spare = record->next;
	return record;
}

static void slabs_free(struct gm_ranges *ranges)
{
	while (ranges->slabs) {
		struct slab *slab = ranges->slabs;

		ranges->slabs = slab->next;
		free(slab);
	}
	ranges->spare = NULL;
}

/* Return: @size rounded up, or 0 if no range can be that size. */
static inline uint64_t round_size(uint64_t size)
{
	return size > MAX_SIZE ? 0 : (size + GM_RANGE_ALIGN - 1) & MAX_SIZE;
}

static inline unsigned int bin_of(uint64_t size)
{
	uint64_t units = size >> ALIGN_BITS;
	unsigned int shift = 63 - __builtin_clzll(units | COLUMNS) - COLUMN_BITS;

	/* What remains of units keeps its leading one, which counts as one more row. */
	return shift * COLUMNS + (units >> shift);
}

static inline void bin_insert(struct gm_ranges *ranges, struct gm_range *hole)
{
	unsigned int bin = bin_of(hole->size);
	struct gm_range *head = ranges->bins[bin];

	/* Whether the bin is empty is a coin toss, so the stores are ordered to need no branch. */
	(head ?: hole)->bin.prev = hole;
	hole->bin.prev = NULL;
	hole->bin.next = head;
	ranges->bins[bin] = hole;
	ranges->columns[bin / COLUMNS] |= UINT64_C(1) << (bin % COLUMNS);
	ranges->rows |= UINT64_C(1) << (bin / COLUMNS);
}

static inline void bin_remove(struct gm_ranges *ranges, struct gm_range *hole)
{
	struct gm_range *prev = hole->bin.prev, *next = hole->bin.next;
	unsigned int bin = bin_of(hole->size), row = bin / COLUMNS;

	(next ?: hole)->bin.prev = prev;
	*(prev ? &prev->bin.next : &ranges->bins[bin]) = next;
	ranges->columns[row] &= ~((uint64_t)!ranges->bins[bin] << (bin % COLUMNS));
	ranges->rows &= ~((uint64_t)!ranges->columns[row] << row);
}

static inline void hole_list(struct gm_ranges *ranges, struct gm_range *hole)
{
	if (!hole->span->closed)
		bin_insert(ranges, hole);
}

static inline void hole_unlist(struct gm_ranges *ranges, struct gm_range *hole)
{
	if (!hole->span->closed)
		bin_remove(ranges, hole);
}

static inline struct gm_range *first_hole_above(const struct gm_ranges *ranges, unsigned int bin)
{
	unsigned int row = bin / COLUMNS;
	uint64_t columns = ranges->columns[row] & (~UINT64_C(1) << (bin % COLUMNS));

	if (!columns) {
		uint64_t rows = ranges->rows & (~UINT64_C(1) << row);

		if (!rows)
			return NULL;
		row = __builtin_ctzll(rows);
		columns = ranges->columns[row];
	}
	return ranges->bins[row * COLUMNS + __builtin_ctzll(columns)];
}

static inline struct gm_range *find_hole(const struct gm_ranges *ranges, uint64_t size)
{
	unsigned int bin = bin_of(size);
	struct gm_range *hole = ranges->bins[bin], *larger;

	if (hole && hole->size >= size)
		return hole;
	larger = first_hole_above(ranges, bin);
	if (larger)
		return larger;
	for (int probes = PROBES; hole && probes; hole = hole->bin.next, probes--)
		if (hole->size >= size)
			return hole;
	return NULL;
}

/* The pointer that leads to @range from above. */
static inline struct gm_range **back_link(const struct gm_range *range)
{
	return range->next ? &range->next->prev : &range->span->last;
}

/* Cut @range at @size. The record @rest, which must be unused, becomes an unlisted hole. */
static inline void split(struct gm_range *range, uint64_t size, struct gm_range *rest)
{
	*rest = (struct gm_range){
		.span = range->span,
		.prev = range,
		.next = range->next,
		.offset = range->offset + size,
		.size = range->size - size,
		.hole = true,
	};
	*back_link(rest) = rest;
	range->next = rest;
	range->size = size;
}

/* Extend @range over the next one. Neither may be listed. */
static inline void absorb_next(struct gm_ranges *ranges, struct gm_range *range)
{
	struct gm_range *next = range->next;

	range->size += next->size;
	range->next = next->next;
	*back_link(range) = range;
	record_put(ranges, next);
}

static inline int take(struct gm_ranges *ranges, struct gm_range *hole, uint64_t size,
		       struct gm_range **block)
{
	struct gm_range *rest = NULL;

	if (hole->size > size) {
		rest = record_get(ranges);
		if (!rest)
			return -ENOMEM;
	}
	hole_unlist(ranges, hole);
	if (rest) {
		split(hole, size, rest);
		hole_list(ranges, rest);
	}
	hole->hole = false;
	hole->owner = NULL;
	hole->span->used += size;
	*block = hole;
	return 0;
}

struct gm_ranges *gm_ranges_new(void)
{
	return calloc(1, sizeof(struct gm_ranges));
}

void gm_ranges_free(struct gm_ranges *ranges)
{
	free(ranges);
}

int gm_span_add(struct gm_ranges *ranges, struct gm_span *span, uint64_t size)
{
	struct gm_range *hole = record_get(ranges);

	if (!hole)
		return -ENOMEM;
	*span = (struct gm_span){ .first = hole, .last = hole, .size = size & MAX_SIZE };
	*hole = (struct gm_range){ .span = span, .size = span->size, .hole = true };
	hole_list(ranges, hole);
	ranges->nr_spans++;
	return 0;
}

void gm_span_remove(struct gm_ranges *ranges, struct gm_span *span)
{
	hole_unlist(ranges, span->first);
	record_put(ranges, span->first);
	span->first = span->last = NULL;
	if (!--ranges->nr_spans)
		slabs_free(ranges);
}

void gm_span_set_closed(struct gm_ranges *ranges, struct gm_span *span, bool closed)
{
	if (span->closed == closed)
		return;
	span->closed = closed;
	for (struct gm_range *range = span->first; range; range = range->next) {
		if (range->hole && closed)
			bin_remove(ranges, range);
		else if (range->hole)
			bin_insert(ranges, range);
	}
}

bool gm_range_fits(const struct gm_ranges *ranges, uint64_t size)
{
	size = round_size(size);
	return size && find_hole(ranges, size);
}

int gm_range_alloc(struct gm_ranges *ranges, uint64_t size, struct gm_range **block)
{
	struct gm_range *hole;

	size = round_size(size);
	hole = size ? find_hole(ranges, size) : NULL;
	return hole ? take(ranges, hole, size, block) : -ENOSPC;
}

int gm_range_alloc_last(struct gm_ranges *ranges, struct gm_span *span, uint64_t size,
			struct gm_range **block)
{
	struct gm_range *last = span->last;

	size = round_size(size);
	if (!size || !last->hole || last->size < size)
		return -ENOSPC;
	return take(ranges, last, size, block);
}

int gm_range_alloc_at(struct gm_ranges *ranges, struct gm_span *span, uint64_t offset,
		      uint64_t size, struct gm_range **block)
{
	struct gm_range *gap = NULL;
	int err = offset < span->last->offset ? -ENOSPC : 0;

	if (offset > span->last->offset)
		err = gm_range_alloc_last(ranges, span, offset - span->last->offset, &gap);
	if (!err)
		err = gm_range_alloc_last(ranges, span, size, block);
	if (gap)
		gm_range_free(ranges, gap);
	return err;
}

static int grow(struct gm_ranges *ranges, struct gm_range *block, uint64_t more)
{
	struct gm_range *hole = block->next;

	if (block->span->closed || !hole || !hole->hole || hole->size < more)
		return -ENOSPC;
	bin_remove(ranges, hole);
	if (hole->size == more) {
		absorb_next(ranges, block);
	} else {
		block->size += more;
		hole->offset += more;
		hole->size -= more;
		bin_insert(ranges, hole);
	}
	block->span->used += more;
	return 0;
}

static int shrink(struct gm_ranges *ranges, struct gm_range *block, uint64_t size)
{
	struct gm_range *rest = record_get(ranges);

	if (!rest)
		return -ENOMEM;
	split(block, size, rest);
	gm_range_free(ranges, rest);
	return 0;
}

int gm_range_resize(struct gm_ranges *ranges, struct gm_range *block, uint64_t size)
{
	size = round_size(size);
	if (!size)
		return -ENOSPC;
	if (size > block->size)
		return grow(ranges, block, size - block->size);
	return size < block->size ? shrink(ranges, block, size) : 0;
}

void gm_range_slide(struct gm_ranges *ranges, struct gm_range *block)
{
	struct gm_range *hole = block->prev;

	if (!hole || !hole->hole)
		return;
	block->offset = hole->offset;
	hole->offset += block->size;
	*(hole->prev ? &hole->prev->next : &block->span->first) = block;
	block->prev = hole->prev;
	hole->next = block->next;
	*back_link(hole) = hole;
	block->next = hole;
	hole->prev = block;
	if (hole->next && hole->next->hole)
		absorb_next(ranges, hole);
}

void gm_span_cut(struct gm_ranges *ranges, struct gm_span *span, uint64_t size)
{
	struct gm_range *hole = span->last;

	span->size = size;
	hole->size = size - hole->offset;
	if (hole->size)
		return;
	span->last = hole->prev;
	span->last->next = NULL;
	record_put(ranges, hole);
}

void gm_range_free(struct gm_ranges *ranges, struct gm_range *block)
{
	struct gm_range *prev = block->prev, *next = block->next;

	block->span->used -= block->size;
	block->hole = true;
	if (next && next->hole) {
		hole_unlist(ranges, next);
		absorb_next(ranges, block);
	}
	if (prev && prev->hole) {
		hole_unlist(ranges, prev);
		absorb_next(ranges, prev);
		block = prev;
	}
	hole_list(ranges, block);
}

struct census {
	size_t spans, records, open_holes;
};

static const char *audit_span(const struct gm_span *span, struct census *census)
{
	const struct gm_range *prev = NULL;
	uint64_t end = 0, used = 0;

	for (const struct gm_range *range = span->first; range; range = range->next) {
		if (range->span != span || range->prev != prev)
			return "a range is linked wrongly";
		if (range->offset != end || range->size % GM_RANGE_ALIGN)
			return "ranges do not tile their span";
		if (prev && prev->hole && range->hole)
			return "two holes touch";
		end += range->size;
		used += range->hole ? 0 : range->size;
		census->records++;
		census->open_holes += range->hole && !span->closed;
		prev = range;
	}
	census->spans++;
	if (end != span->size || prev != span->last)
		return "ranges do not end where their span does";
	return used == span->used ? NULL : "a span's used bytes are miscounted";
}

static const char *audit_bins(const struct gm_ranges *ranges, size_t open_holes)
{
	size_t listed = 0;

	for (unsigned int row = 0; row < ROWS; row++) {
		uint64_t columns = 0;

		for (unsigned int bin = row * COLUMNS; bin < (row + 1) * COLUMNS; bin++) {
			const struct gm_range *hole = ranges->bins[bin], *prev = NULL;

			for (; hole; prev = hole, hole = hole->bin.next) {
				if (!hole->span || !hole->hole || hole->span->closed)
					return "a bin holds what is not an open hole";
				if (bin_of(hole->size) != bin || hole->bin.prev != prev)
					return "a hole is binned wrongly";
				columns |= UINT64_C(1) << (bin % COLUMNS);
				listed++;
			}
		}
		if (columns != ranges->columns[row] || !columns != !(ranges->rows >> row & 1))
			return "the bitmaps disagree with the bins";
	}
	return listed == open_holes ? NULL : "a hole is in no bin";
}

const char *gm_ranges_audit(const struct gm_ranges *ranges)
{
	struct census census = { 0 };
	size_t in_use = 0;

	for (const struct slab *slab = ranges->slabs; slab; slab = slab->next) {
		for (int i = 0; i < SLAB_RECORDS; i++) {
			const struct gm_range *range = &slab->records[i];
			const char *fault;

			if (!range->span)
				continue;
			in_use++;
			fault = range->prev ? NULL : audit_span(range->span, &census);
			if (fault)
				return fault;
		}
	}
	if (census.spans != ranges->nr_spans || census.records != in_use)
		return "a record belongs to no span";
	return audit_bins(ranges, census.open_holes);
}
