/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The free chunks of a simulated heap. Unlike the range allocator, which rounds to size classes
 * to run in constant time, this finds the exact best fit and breaks ties by offset.
 */
#ifndef GM_PLAN_CHUNKS_H
#define GM_PLAN_CHUNKS_H

#include <stdbool.h>
#include <stdint.h>

/* To initialize, zero it and set @unit. */
struct gm_plan_chunks {
	uint64_t unit; /* divides every alignment that will be asked for */
	struct gm_plan_chunk *nodes; /* index 0 stands for no node */
	uint32_t count;
	uint32_t unused;
	uint32_t roots[2];
};

struct gm_plan_range {
	uint64_t start, end;
};

/**
 * gm_plan_chunks_put() - free a range, merging it with its neighbours
 * @chunks: the set
 * @range: may be empty
 *
 * Return: 0 or -ENOMEM.
 */
int gm_plan_chunks_put(struct gm_plan_chunks *chunks, struct gm_plan_range range);

/* Each removes a whole chunk and stores it in @range, or returns false if none qualifies. */
bool gm_plan_chunks_take_best(struct gm_plan_chunks *chunks, uint64_t size, uint64_t alignment,
			      struct gm_plan_range *range);
bool gm_plan_chunks_take_ending(struct gm_plan_chunks *chunks, uint64_t end,
				struct gm_plan_range *range);

void gm_plan_chunks_destroy(struct gm_plan_chunks *chunks);

#endif
