/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A problem as the solvers see it. Gaps cut each buffer into rectangular pieces, and times give
 * way to ranks: each beginning and end of a piece has its own, ends first where times are equal.
 * Two pieces overlap in ranks exactly when they do in time.
 */
#ifndef GM_PLAN_TIMELINE_H
#define GM_PLAN_TIMELINE_H

#include "plan/plan.h"

struct gm_plan_piece {
	uint64_t from, to; /* which of its buffer's bytes; never none */
	uint32_t begin, end;
	uint32_t buffer;
};

struct gm_plan_timeline {
	const struct gm_plan_problem *problem;
	struct gm_plan_piece *pieces; /* by buffer, then by time */
	uint32_t piece_count;
	uint32_t *first_piece; /* of each buffer, and one more entry that ends the last */
	uint32_t *piece_at; /* the piece that begins or ends at each rank */
	uint64_t unit; /* every piece starts at a multiple, so its end may be rounded up to one */
	uint64_t grain; /* a plan with nothing left to push down has only multiples as offsets */
	uint64_t lower_bound;
};

/**
 * gm_plan_timeline_init() - cut and rank a problem, and find its lower bound
 * @timeline: to fill in, and to destroy afterwards even on failure
 * @problem: must outlive @timeline
 *
 * Return: 0 or -ENOMEM.
 */
int gm_plan_timeline_init(struct gm_plan_timeline *timeline, const struct gm_plan_problem *problem);
void gm_plan_timeline_destroy(struct gm_plan_timeline *timeline);

#endif
