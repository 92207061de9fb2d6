/* SPDX-License-Identifier: Apache-2.0 */
/* Searches a smaller problem, in which buffers that fit together neatly move as one. */
#ifndef GM_PLAN_MERGE_H
#define GM_PLAN_MERGE_H

#include "plan/search.h"

/**
 * gm_plan_merge() - merge buffers at random, and search for a plan of what is left
 * @timeline: the problem
 * @attempt: what to try
 * @seed: the same seed gives the same result
 *
 * Return: GM_PLAN_FOUND, GM_PLAN_UNDECIDED, or -ENOMEM.
 */
int gm_plan_merge(const struct gm_plan_timeline *timeline, struct gm_plan_attempt *attempt,
		  uint64_t seed);

#endif
