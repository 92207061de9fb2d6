/* SPDX-License-Identifier: Apache-2.0 */
/* The one-pass planners. Each fills in one offset for each buffer. */
#ifndef GM_PLAN_HEURISTICS_H
#define GM_PLAN_HEURISTICS_H

#include "plan/timeline.h"
#include "plan/util.h"

/* A callback that long-running work polls. If it returns true, the work fails with -ECANCELED. */
struct gm_plan_stop {
	bool (*requested)(void *data);
	void *data;
};

/**
 * gm_plan_sweep() - replay the allocations and frees through a lazy best-fit allocator
 * @timeline: the problem
 * @sort_runs: take each unbroken run of allocations, or of frees, largest first
 * @offsets: receives the plan
 *
 * An allocator cannot look ahead, so gaps go unused and the heap starts above the fixed buffers.
 *
 * Return: 0 or -ENOMEM.
 */
int gm_plan_sweep(const struct gm_plan_timeline *timeline, bool sort_runs, uint64_t *offsets);

/* Largest first, and then by index. */
enum gm_plan_order {
	GM_PLAN_BY_SIZE,
	GM_PLAN_BY_LIFETIME,
	GM_PLAN_BY_AREA,
};

enum gm_plan_fit {
	GM_PLAN_SMALLEST_HOLE,
	GM_PLAN_LOWEST_HOLE,
};

/**
 * gm_plan_greedy() - place buffers one by one, each in a hole left by those before it
 * @timeline: the problem
 * @order: which go first, after the fixed ones
 * @fit: which hole to take
 * @stop: when to give up
 * @offsets: receives the plan
 *
 * Return: 0, -ECANCELED or -ENOMEM.
 */
int gm_plan_greedy(const struct gm_plan_timeline *timeline, enum gm_plan_order order,
		   enum gm_plan_fit fit, const struct gm_plan_stop *stop, uint64_t *offsets);

#endif
