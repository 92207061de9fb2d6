/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A valley is a level stretch of floor whose neighbours are higher, or share no item with it.
 * Nothing can go under what is placed there, so valleys are where the search decides: for one
 * section, which item starts on its floor, if any.
 */
#ifndef GM_PLAN_VALLEY_H
#define GM_PLAN_VALLEY_H

#include "plan/skyline.h"

/* What gm_plan_valley_survey() finds for one section. */
struct gm_plan_cell {
	uint32_t candidates; /* how many candidates cover it */
	bool may_stay_empty;
	uint32_t next_closed;
	bool from_left, from_right; /* the floor can be covered up to its start, and from it on */
};

struct gm_plan_valley {
	struct gm_plan_span span;
	struct gm_plan_span walled; /* including its walls: all that the survey reads */
	uint64_t floor;
	uint64_t wall; /* the height of the lower wall, or GM_PLAN_NONE */

	/* From the survey. The arrays are the caller's, long enough for every item and section. */
	bool hopeless;
	uint32_t *candidates; /* the items that may be placed now */
	uint32_t candidate_count;
	struct gm_plan_cell *cells; /* by section */
};

/**
 * gm_plan_valley_find() - take the level stretch that starts at a section
 * @valley: receives its extent
 * @skyline: the state
 * @first: a section that is not part of the stretch before it
 *
 * Return: whether it is a valley with items left.
 */
bool gm_plan_valley_find(struct gm_plan_valley *valley, const struct gm_plan_skyline *skyline,
			 uint32_t first);

/** gm_plan_valley_start() - where the level stretch that holds @section starts */
uint32_t gm_plan_valley_start(const struct gm_plan_skyline *skyline, uint32_t section);

/** gm_plan_valley_survey() - work out what can cover each part of @valley's floor */
void gm_plan_valley_survey(struct gm_plan_valley *valley, struct gm_plan_skyline *skyline);

/**
 * gm_plan_valley_next_floor() - how far to raise a valley in which nothing can be placed
 * @valley: the valley
 * @skyline: the state
 * @limit: the most to raise it to if it holds a linked item, which may rest elsewhere
 *
 * Return: the level, or GM_PLAN_NONE if that is hopeless or would waste space to no purpose.
 */
uint64_t gm_plan_valley_next_floor(const struct gm_plan_valley *valley,
				   struct gm_plan_skyline *skyline, uint64_t limit);

#endif
