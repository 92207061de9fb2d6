// SPDX-License-Identifier: Apache-2.0
/*
 * Greedy placement in a given order.
 *
 * Listing a buffer's placed neighbours would cost as much as there are overlapping pairs, which is
 * hundreds of millions in a large model. Instead time (the ranks of timeline.h) is cut into blocks,
 * and each block keeps the union of the bytes used in it. Neighbours mostly touch, so the unions
 * are short. A buffer starts with every offset open, and each block that it crosses closes some;
 * only in its first and last block are pieces looked at one by one.
 */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "plan/chunks.h"
#include "plan/heuristics.h"

#define MIN_BLOCK_SHIFT 5
#define LOOKAHEAD 4
#define CACHE_LINE 64
#define STOP_INTERVAL 256

/* Disjoint ranges in rising order. */
struct ranges {
	struct gm_plan_range *at;
	uint32_t count, capacity;
};

/* A placed piece that begins or ends in a block. */
struct edge {
	struct gm_plan_range bytes;
	uint32_t begin, end;
};

struct block {
	struct ranges ever; /* used at some rank of the block */
	struct ranges always; /* used by pieces that cross the whole block */
	uint32_t edge_count;
};

struct greedy {
	const struct gm_plan_timeline *timeline;
	unsigned int shift; /* from a rank to its block */
	struct block *blocks;
	struct edge *edges; /* a block's start at its first rank */
	struct ranges open, spare; /* the offsets that the current buffer may still take */
	struct ranges used; /* scratch for avoid_edges() */
};

static int reserve(struct ranges *ranges, uint32_t count)
{
	struct gm_plan_range *at;

	if (count <= ranges->capacity)
		return 0;
	at = reallocarray(ranges->at, 2 * (size_t)count, sizeof(*at));
	if (!at)
		return -ENOMEM;
	ranges->at = at;
	ranges->capacity = 2 * count;
	return 0;
}

/* The first range from @low on that ends at or after @offset. */
static uint32_t seek(const struct ranges *ranges, uint32_t low, uint64_t offset)
{
	uint32_t high = ranges->count;

	while (low < high) {
		uint32_t middle = (low + high) / 2;

		if (ranges->at[middle].end < offset)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

static int unite(struct ranges *ranges, struct gm_plan_range new)
{
	uint32_t first = seek(ranges, 0, new.start), last = first;

	for (; last < ranges->count && ranges->at[last].start <= new.end; last++) {
		new.start = min64(new.start, ranges->at[last].start);
		new.end = max64(new.end, ranges->at[last].end);
	}
	if (reserve(ranges, ranges->count + 1))
		return -ENOMEM;
	if (last != first + 1)
		memmove(&ranges->at[first + 1], &ranges->at[last],
			(ranges->count - last) * sizeof(new));
	ranges->at[first] = new;
	ranges->count += first + 1 - last;
	return 0;
}

/* Remove from the open offsets those at which @piece would overlap any of @used. */
static int avoid(struct greedy *greedy, const struct gm_plan_piece *piece,
		 const struct ranges *used)
{
	struct ranges kept;
	uint32_t next = 0;

	if (reserve(&greedy->spare, greedy->open.count + used->count))
		return -ENOMEM;
	kept = greedy->spare;
	kept.count = 0;
	for (uint32_t i = 0; i < greedy->open.count; i++) {
		struct gm_plan_range open = greedy->open.at[i];

		next = seek(used, next, open.start + piece->from + 1);
		for (uint32_t j = next; j < used->count && open.start < open.end; j++) {
			uint64_t start = used->at[j].start + 1;
			uint64_t closed = start - min64(start, piece->to);

			if (closed >= open.end)
				break;
			if (closed > open.start)
				kept.at[kept.count++] =
					(struct gm_plan_range){ open.start, closed };
			open.start = used->at[j].end - piece->from;
		}
		if (open.start < open.end)
			kept.at[kept.count++] = open;
	}
	greedy->spare = greedy->open;
	greedy->open = kept;
	return 0;
}

/* avoid() for the first or last block of @piece, where only some pieces overlap it in time. */
static int avoid_edges(struct greedy *greedy, const struct gm_plan_piece *piece, uint32_t index)
{
	const struct edge *edges = &greedy->edges[index << greedy->shift];
	const struct block *block = &greedy->blocks[index];
	struct ranges *used = &greedy->used;

	if (reserve(used, block->edge_count))
		return -ENOMEM;
	used->count = 0;
	for (uint32_t i = 0; i < block->edge_count; i++) {
		struct gm_plan_range *last = used->count ? &used->at[used->count - 1] : NULL;

		if (edges[i].begin > piece->end || edges[i].end < piece->begin)
			continue;
		if (last && last->end >= edges[i].bytes.start)
			last->end = max64(last->end, edges[i].bytes.end);
		else
			used->at[used->count++] = edges[i].bytes;
	}
	return avoid(greedy, piece, &block->always) ?: avoid(greedy, piece, used);
}

static int avoid_neighbours(struct greedy *greedy, const struct gm_plan_piece *piece)
{
	uint32_t first = piece->begin >> greedy->shift, last = piece->end >> greedy->shift;
	int ret = 0;

	for (uint32_t i = first + 1; i < last && !ret; i++)
		ret = avoid(greedy, piece, &greedy->blocks[i].ever);
	if (!ret && last != first)
		ret = avoid_edges(greedy, piece, last);
	return ret ?: avoid_edges(greedy, piece, first);
}

/* A block's edges are kept in order of offset. */
static void add_edge(struct greedy *greedy, uint32_t index, struct edge edge)
{
	struct edge *edges = &greedy->edges[index << greedy->shift];
	uint32_t at = greedy->blocks[index].edge_count++;

	for (; at && edges[at - 1].bytes.start > edge.bytes.start; at--)
		edges[at] = edges[at - 1];
	edges[at] = edge;
}

static int occupy(struct greedy *greedy, const struct gm_plan_piece *piece, uint64_t offset)
{
	uint32_t first = piece->begin >> greedy->shift, last = piece->end >> greedy->shift;
	struct gm_plan_range bytes = { offset + piece->from,
				       offset + align_up(piece->to, greedy->timeline->unit) };

	for (uint32_t i = first; i <= last; i++) {
		if (unite(&greedy->blocks[i].ever, bytes))
			return -ENOMEM;
		if (i == first || i == last)
			add_edge(greedy, i, (struct edge){ bytes, piece->begin, piece->end });
		else if (unite(&greedy->blocks[i].always, bytes))
			return -ENOMEM;
	}
	return 0;
}

/* The last open range is the top of the heap, so it is chosen only when no hole fits. */
static uint64_t choose(const struct ranges *open, uint64_t alignment, enum gm_plan_fit fit)
{
	uint64_t best = 0, best_size = UINT64_MAX;

	for (uint32_t i = 0; i < open->count; i++) {
		struct gm_plan_range hole = open->at[i];
		uint64_t offset = align_up(hole.start, alignment);

		if (offset >= hole.end || hole.end - hole.start >= best_size)
			continue;
		if (fit == GM_PLAN_LOWEST_HOLE)
			return offset;
		best = offset;
		best_size = hole.end - hole.start;
	}
	return best;
}

static int place(struct greedy *greedy, uint32_t index, enum gm_plan_fit fit, uint64_t *offset)
{
	const struct gm_plan_timeline *timeline = greedy->timeline;
	const struct gm_plan_buffer *buffer = &timeline->problem->buffers[index];
	const struct gm_plan_piece *first = &timeline->pieces[timeline->first_piece[index]];
	const struct gm_plan_piece *end = &timeline->pieces[timeline->first_piece[index + 1]];

	*offset = buffer->fixed;
	if (*offset == GM_PLAN_NONE) {
		greedy->open.count = 0;
		if (unite(&greedy->open, (struct gm_plan_range){ 0, UINT64_MAX - 1 }))
			return -ENOMEM;
		for (const struct gm_plan_piece *piece = first; piece < end; piece++)
			if (avoid_neighbours(greedy, piece))
				return -ENOMEM;
		*offset = choose(&greedy->open, buffer->alignment, fit);
	}
	for (const struct gm_plan_piece *piece = first; piece < end; piece++)
		if (occupy(greedy, piece, *offset))
			return -ENOMEM;
	return 0;
}

static uint64_t measure(const struct gm_plan_timeline *timeline, uint32_t buffer,
			enum gm_plan_order order)
{
	uint64_t size = timeline->problem->buffers[buffer].size, ranks = 0, area;

	if (order == GM_PLAN_BY_SIZE)
		return size;
	for (uint32_t i = timeline->first_piece[buffer]; i < timeline->first_piece[buffer + 1]; i++)
		ranks += timeline->pieces[i].end - timeline->pieces[i].begin;
	if (order == GM_PLAN_BY_LIFETIME)
		return ranks;
	return __builtin_mul_overflow(size, ranks, &area) ? GM_PLAN_MAX_BYTES :
							    min64(area, GM_PLAN_MAX_BYTES);
}

/*
 * The placement order jumps about in time, so in a long problem each pointer from a buffer to its
 * block is a cache miss. Prefetch each of those pointers for a later buffer, one step ahead of its
 * use.
 */
static inline __attribute__((always_inline)) void prefetch(const struct greedy *greedy,
							   const struct gm_plan_keyed *queue)
{
	const struct gm_plan_timeline *timeline = greedy->timeline;
	const uint32_t *first_piece = timeline->first_piece;
	uint32_t near = timeline->pieces[first_piece[queue[1].value]].begin >> greedy->shift;
	const struct gm_plan_piece *piece = &timeline->pieces[first_piece[queue[2].value]];
	uint32_t blocks[] = { piece->begin >> greedy->shift, piece->end >> greedy->shift };

	__builtin_prefetch(&timeline->problem->buffers[queue[LOOKAHEAD].value].size);
	__builtin_prefetch(&first_piece[queue[LOOKAHEAD].value]);
	__builtin_prefetch(&timeline->pieces[first_piece[queue[LOOKAHEAD - 1].value]]);
	__builtin_prefetch(greedy->blocks[near].ever.at);
	for (int i = 0; i < 2; i++) {
		const char *edges = (const char *)&greedy->edges[blocks[i] << greedy->shift];

		__builtin_prefetch(&greedy->blocks[blocks[i]]);
		for (size_t at = 0; at < sizeof(struct edge) << MIN_BLOCK_SHIFT; at += CACHE_LINE)
			__builtin_prefetch(edges + at);
	}
}

static int place_all(struct greedy *greedy, enum gm_plan_order order, enum gm_plan_fit fit,
		     const struct gm_plan_stop *stop, uint64_t *offsets)
{
	const struct gm_plan_problem *problem = greedy->timeline->problem;
	struct gm_plan_keyed *queue;
	int ret;

	if (!GM_PLAN_ALLOC(queue, problem->count + LOOKAHEAD))
		return -ENOMEM;
	for (uint32_t i = 0; i < problem->count; i++) {
		queue[i].value = i;
		if (problem->buffers[i].fixed == GM_PLAN_NONE)
			queue[i].key = ~measure(greedy->timeline, i, order);
	}
	ret = gm_plan_sort(queue, problem->count);
	for (uint32_t i = 0; i < problem->count && !ret; i++) {
		prefetch(greedy, &queue[i]);
		if (i % STOP_INTERVAL == STOP_INTERVAL - 1 && stop->requested(stop->data))
			ret = -ECANCELED;
		else
			ret = place(greedy, queue[i].value, fit, &offsets[queue[i].value]);
	}
	free(queue);
	return ret;
}

/* Large blocks are quick to cross and slow to scan. A few times sqrt(mean lifetime) is best. */
static unsigned int block_shift(const struct gm_plan_timeline *timeline)
{
	unsigned int shift = MIN_BLOCK_SHIFT;
	uint64_t ranks = 0;

	for (uint32_t i = 0; i < timeline->piece_count; i++)
		ranks += timeline->pieces[i].end - timeline->pieces[i].begin;
	while (((uint64_t)timeline->piece_count << (2 * shift)) < 16 * ranks)
		shift++;
	return shift;
}

int gm_plan_greedy(const struct gm_plan_timeline *timeline, enum gm_plan_order order,
		   enum gm_plan_fit fit, const struct gm_plan_stop *stop, uint64_t *offsets)
{
	struct greedy greedy = { .timeline = timeline, .shift = block_shift(timeline) };
	uint32_t block_count = (2 * timeline->piece_count >> greedy.shift) + 1;
	int ret = -ENOMEM;

	if (!GM_PLAN_ALLOC(greedy.blocks, block_count))
		return -ENOMEM;
	if (GM_PLAN_ALLOC(greedy.edges, block_count << greedy.shift))
		ret = place_all(&greedy, order, fit, stop, offsets);
	for (uint32_t i = 0; i < block_count; i++) {
		free(greedy.blocks[i].ever.at);
		free(greedy.blocks[i].always.at);
	}
	free(greedy.blocks);
	free(greedy.edges);
	free(greedy.open.at);
	free(greedy.spare.at);
	free(greedy.used.at);
	return ret;
}
