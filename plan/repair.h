/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Lowers the heap of a problem that is too long to search whole, one period of time after another.
 */
#ifndef GM_PLAN_REPAIR_H
#define GM_PLAN_REPAIR_H

#include "plan/search.h"

/**
 * gm_plan_repair() - plan again around each buffer that ends above the capacity
 * @timeline: the problem
 * @attempt: its offsets hold a valid plan, before and after; its patience is for each stretch
 * @seed: the same seed gives the same result
 *
 * Return: GM_PLAN_FOUND if the plan now fits, GM_PLAN_UNDECIDED, or -ENOMEM.
 */
int gm_plan_repair(const struct gm_plan_timeline *timeline, struct gm_plan_attempt *attempt,
		   uint64_t seed);

#endif
