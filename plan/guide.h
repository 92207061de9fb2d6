/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The exact search's heuristics: where to decide next, and which item to try first. It learns from
 * dead ends and varies from one attempt to the next. It affects only speed, never the answer.
 */
#ifndef GM_PLAN_GUIDE_H
#define GM_PLAN_GUIDE_H

#include "plan/valley.h"

struct gm_plan_guide {
	struct gm_plan_skyline *skyline;
	uint64_t random;
	float *trouble; /* by section: how often it was part of a dead end */
	struct gm_plan_record *records; /* by item */
	uint64_t dead_ends; /* in this attempt */
	float deepest; /* the most items placed lately */

	/* Drawn afresh for each attempt. */
	float for_edge, for_flush, for_habit;
	float per_choice, per_slack, per_level;
};

/** gm_plan_guide_init() - Return: 0 or -ENOMEM. Destroy @guide afterwards in either case. */
int gm_plan_guide_init(struct gm_plan_guide *guide, struct gm_plan_skyline *skyline, uint64_t seed);
void gm_plan_guide_destroy(struct gm_plan_guide *guide);

/** gm_plan_guide_random() - a number from 0 up to 1 */
float gm_plan_guide_random(struct gm_plan_guide *guide);

/** gm_plan_guide_restart() - prepare for a new attempt */
void gm_plan_guide_restart(struct gm_plan_guide *guide);

/** gm_plan_guide_learn() - note a dead end that the state of @reason proves */
void gm_plan_guide_learn(struct gm_plan_guide *guide, struct gm_plan_span reason);

/** gm_plan_guide_ease() - a section's score, 0 or more. The search branches at the lowest. */
float gm_plan_guide_ease(const struct gm_plan_guide *guide, const struct gm_plan_valley *valley,
			 uint32_t section);

/** gm_plan_guide_merit() - a candidate's score. The search tries the highest first. */
float gm_plan_guide_merit(const struct gm_plan_guide *guide, const struct gm_plan_valley *valley,
			  uint32_t index);

#endif
