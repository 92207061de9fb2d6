// SPDX-License-Identifier: Apache-2.0
/* Improves on the heuristics by trying more greedy orders. */
#include <errno.h>
#include <stdlib.h>

#include "core/plan/solver.h"

int gm_plan_improve(struct gm_plan_solver *solver)
{
	const struct gm_plan_problem *problem = solver->timeline.problem;
	const struct gm_plan_stop stop = { gm_plan_solver_done, solver };
	struct gm_plan_keyed *order;
	uint64_t *offsets;
	int ret = -ENOMEM;

	if (!GM_PLAN_ALLOC(order, problem->count))
		return ret;
	if (!GM_PLAN_ALLOC(offsets, problem->count))
		goto free_order;
	for (uint32_t i = 0; i < problem->count; i++)
		order[i] = (struct gm_plan_keyed){ ~problem->buffers[i].size, i };
	ret = gm_plan_sort(order, problem->count) ?:
		      gm_plan_greedy(&solver->timeline, order, GM_PLAN_LOWEST_HOLE, &stop, offsets);
	if (!ret)
		gm_plan_solver_offer(solver, offsets);
	free(offsets);
free_order:
	free(order);
	return ret == -ECANCELED ? 0 : ret;
}
