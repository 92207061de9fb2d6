/* SPDX-License-Identifier: Apache-2.0 */
/* One solve in progress: the best plan so far, what is proven, and the clock. */
#ifndef GM_PLAN_SOLVER_H
#define GM_PLAN_SOLVER_H

#include <pthread.h>

#include "plan/heuristics.h"

struct gm_plan_solver {
	struct gm_plan_timeline timeline;
	const struct gm_plan_options *options;
	double deadline;
	pthread_t caller;
	double next_report; /* the caller's thread only */

	pthread_mutex_t lock;
	uint64_t *offsets; /* guarded by the lock */
	_Atomic uint64_t heap_size; /* of @offsets, or GM_PLAN_NONE; written under lock */
	_Atomic uint64_t proven; /* no heap is smaller; written under lock */
};

/** gm_plan_solver_offer() - keep a copy of @offsets unless there is a better plan */
void gm_plan_solver_offer(struct gm_plan_solver *solver, const uint64_t *offsets);

/** gm_plan_solver_copy() - copy the best plan yet to @offsets */
void gm_plan_solver_copy(struct gm_plan_solver *solver, uint64_t *offsets);

/** gm_plan_solver_rule_out() - record that no plan fits in @capacity, the lower bound or more */
void gm_plan_solver_rule_out(struct gm_plan_solver *solver, uint64_t capacity);

/**
 * gm_plan_solver_done() - report progress, and say whether to stop
 * @solver: a struct gm_plan_solver; untyped to suit struct gm_plan_stop
 *
 * Return: true once the best plan fits or is proven optimal, time is up or the solve is cancelled.
 */
bool gm_plan_solver_done(void *solver);

/**
 * gm_plan_improve() - improve the plan in @solver until gm_plan_solver_done()
 * @solver: has a plan already
 * @scratch: has room for one
 *
 * Return: 0 or -ENOMEM.
 */
int gm_plan_improve(struct gm_plan_solver *solver, uint64_t *scratch);

#endif
