/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A cache of dead ends. Each is the state of one span of sections, known by a 64-bit hash, and
 * stays a dead end whatever the rest of the skyline is, and at any smaller capacity.
 */
#ifndef GM_PLAN_NOGOODS_H
#define GM_PLAN_NOGOODS_H

#include "plan/skyline.h"

/* Starts zeroed. */
struct gm_plan_nogoods {
	struct gm_plan_nogood *states;
	struct gm_plan_clue *clues;
	uint32_t size, added;
};

/**
 * gm_plan_nogoods_add() - remember a dead end, if there is memory for it
 * @nogoods: the cache
 * @skyline: in the state that has no solution
 * @valley: the sections at which the search was deciding
 * @reason: the sections whose state proves it
 */
void gm_plan_nogoods_add(struct gm_plan_nogoods *nogoods, struct gm_plan_skyline *skyline,
			 struct gm_plan_span valley, struct gm_plan_span reason);

/** gm_plan_nogoods_find() - whether this is a known dead end; if so, store its @reason */
bool gm_plan_nogoods_find(const struct gm_plan_nogoods *nogoods, struct gm_plan_skyline *skyline,
			  struct gm_plan_span valley, struct gm_plan_span *reason);

void gm_plan_nogoods_destroy(struct gm_plan_nogoods *nogoods);

#endif
