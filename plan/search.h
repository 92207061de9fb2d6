/* SPDX-License-Identifier: Apache-2.0 */
/* The exact search: is there a plan within a given capacity? */
#ifndef GM_PLAN_SEARCH_H
#define GM_PLAN_SEARCH_H

#include "plan/heuristics.h"

struct gm_plan_search;

enum gm_plan_verdict {
	GM_PLAN_UNDECIDED,
	GM_PLAN_FOUND,
	GM_PLAN_IMPOSSIBLE,
};

/* One try, from an empty heap. */
struct gm_plan_attempt {
	uint64_t capacity; /* at least the timeline's lower bound */
	uint64_t fallback; /* how far a derived problem may raise it to reach its own lower bound */
	uint64_t patience; /* how many dead ends to meet before giving up; at least 1 */
	const struct gm_plan_stop *stop;
	uint64_t *offsets; /* receives the plan, if one is found */
	uint64_t
		work; /* is increased by the effort spent, in units that do not vary between runs */
};

/**
 * gm_plan_search_new() - prepare to search
 * @timeline: the problem; must outlive the search
 * @seed: the same seed gives the same search
 *
 * Return: the search, or NULL without memory.
 */
struct gm_plan_search *gm_plan_search_new(const struct gm_plan_timeline *timeline, uint64_t seed);

/**
 * gm_plan_search_try() - make one attempt, using what earlier ones have learnt
 * @search: the search
 * @attempt: what to try
 *
 * Given patience enough, an attempt is never undecided.
 *
 * Return: an &enum gm_plan_verdict, or -ENOMEM.
 */
int gm_plan_search_try(struct gm_plan_search *search, struct gm_plan_attempt *attempt);

void gm_plan_search_free(struct gm_plan_search *search);

/**
 * gm_plan_search_briefly() - make a few attempts at a problem that stands in for the real one
 * @problem: the stand-in
 * @attempt: what to try; its capacity may be below the lower bound
 * @seed: the same seed gives the same result
 *
 * Return: GM_PLAN_FOUND, GM_PLAN_UNDECIDED even if the stand-in is impossible, or -ENOMEM.
 */
int gm_plan_search_briefly(const struct gm_plan_problem *problem, struct gm_plan_attempt *attempt,
			   uint64_t seed);

#endif
