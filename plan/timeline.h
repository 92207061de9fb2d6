/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A problem as the solvers see it. Gaps cut each buffer into rectangular pieces, and times are
 * replaced by ranks: the positions of all the pieces' beginnings and ends in time order, with ends
 * first where times are equal. Two pieces overlap in ranks exactly when they do in time.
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
	uint64_t unit; /* every piece starts at a multiple of this, so sizes can round up to it */
	uint64_t grain; /* in a plan where nothing can move down, every offset is a multiple */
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
