// SPDX-License-Identifier: Apache-2.0
/* The algorithms behind their one interface. */
#include "plan/solver.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"

#define REPORT_INTERVAL 0.1

struct gm_plan_algorithm {
	const char *name;
	/* Offers at least one plan to the solver; @scratch has room for one. */
	int (*run)(struct gm_plan_solver *solver, uint64_t *scratch);
	bool searches;
};

void gm_plan_solver_offer(struct gm_plan_solver *solver, const uint64_t *offsets)
{
	const struct gm_plan_problem *problem = solver->timeline.problem;
	uint64_t size = 0;

	for (uint32_t i = 0; i < problem->count; i++)
		size = max64(size, offsets[i] + problem->buffers[i].size);
	pthread_mutex_lock(&solver->lock);
	if (size <= solver->heap_size) {
		memcpy(solver->offsets, offsets, problem->count * sizeof(*offsets));
		solver->heap_size = size;
	}
	pthread_mutex_unlock(&solver->lock);
}

void gm_plan_solver_copy(struct gm_plan_solver *solver, uint64_t *offsets)
{
	pthread_mutex_lock(&solver->lock);
	memcpy(offsets, solver->offsets, solver->timeline.problem->count * sizeof(*offsets));
	pthread_mutex_unlock(&solver->lock);
}

/* Offsets are multiples of the grain, so only some heap sizes are possible: skip to the next. */
void gm_plan_solver_rule_out(struct gm_plan_solver *solver, uint64_t capacity)
{
	const struct gm_plan_problem *problem = solver->timeline.problem;
	uint64_t next = GM_PLAN_NONE;

	for (uint32_t i = 0; i < problem->count; i++) {
		uint64_t size = problem->buffers[i].size;

		next = min64(next, size + align_up(capacity + 1 - size, solver->timeline.grain));
	}
	pthread_mutex_lock(&solver->lock);
	solver->proven = max64(solver->proven, next);
	pthread_mutex_unlock(&solver->lock);
}

static bool cancelled(void *data)
{
	struct gm_plan_solver *solver = data;
	const struct gm_plan_options *options = solver->options;

	if (options->progress && pthread_equal(pthread_self(), solver->caller) &&
	    solver->heap_size != GM_PLAN_NONE && gm_now() >= solver->next_report) {
		options->progress(options->progress_data, solver->heap_size,
				  solver->timeline.lower_bound);
		solver->next_report = gm_now() + REPORT_INTERVAL;
	}
	return options->cancel;
}

static bool settled(const struct gm_plan_solver *solver)
{
	uint64_t capacity = solver->options->capacity;

	if (capacity == GM_PLAN_NONE)
		return solver->heap_size <= solver->proven;
	return solver->heap_size <= capacity || solver->proven > capacity;
}

bool gm_plan_solver_done(void *data)
{
	struct gm_plan_solver *solver = data;

	return settled(solver) || cancelled(solver) || gm_now() >= solver->deadline;
}

static int sweep(struct gm_plan_solver *solver, bool sort_runs, uint64_t *scratch)
{
	int ret = gm_plan_sweep(&solver->timeline, sort_runs, scratch);

	if (!ret)
		gm_plan_solver_offer(solver, scratch);
	return ret;
}

static int lazy_best_fit(struct gm_plan_solver *solver, uint64_t *scratch)
{
	return sweep(solver, false, scratch);
}

static int decreasing_runs(struct gm_plan_solver *solver, uint64_t *scratch)
{
	return sweep(solver, true, scratch);
}

static int greedy_by_size(struct gm_plan_solver *solver, uint64_t *scratch)
{
	const struct gm_plan_stop stop = { cancelled, solver };
	int ret = gm_plan_greedy(&solver->timeline, GM_PLAN_BY_SIZE, GM_PLAN_SMALLEST_HOLE, &stop,
				 scratch);

	if (!ret)
		gm_plan_solver_offer(solver, scratch);
	if (ret != -ECANCELED)
		return ret;
	/* If stopped before any plan was complete, get one from a sweep, which is quick. */
	return solver->heap_size == GM_PLAN_NONE ? lazy_best_fit(solver, scratch) : 0;
}

static int best(struct gm_plan_solver *solver, uint64_t *scratch)
{
	int ret = lazy_best_fit(solver, scratch) ?: decreasing_runs(solver, scratch);

	if (!ret && solver->heap_size > solver->proven)
		ret = greedy_by_size(solver, scratch);
	return ret ?: gm_plan_improve(solver, scratch);
}

static const struct gm_plan_algorithm algorithms[] = {
	{ "best", best, true },
	{ "lazy-best-fit", lazy_best_fit, false },
	{ "decreasing-runs", decreasing_runs, false },
	{ "greedy-by-size", greedy_by_size, false },
};

const struct gm_plan_algorithm *gm_plan_algorithm_find(const char *name)
{
	for (size_t i = 0; i < sizeof(algorithms) / sizeof(*algorithms); i++)
		if (!strcmp(name, algorithms[i].name))
			return &algorithms[i];
	return NULL;
}

static enum gm_plan_outcome outcome(const struct gm_plan_solver *solver)
{
	const struct gm_plan_options *options = solver->options;

	if (solver->heap_size <= options->capacity)
		return GM_PLAN_FITS;
	if (solver->proven > options->capacity)
		return GM_PLAN_INFEASIBLE;
	if (options->cancel)
		return GM_PLAN_CANCELLED;
	return options->algorithm->searches ? GM_PLAN_TIMED_OUT : GM_PLAN_MISSED;
}

static int run(struct gm_plan_solver *solver, const struct gm_plan_problem *problem)
{
	uint64_t *scratch;
	int ret;

	if (gm_plan_timeline_init(&solver->timeline, problem) ||
	    !GM_PLAN_ALLOC(solver->offsets, problem->count) ||
	    !GM_PLAN_ALLOC(scratch, problem->count))
		return -ENOMEM;
	solver->proven = solver->timeline.lower_bound;
	ret = solver->options->algorithm->run(solver, scratch);
	free(scratch);
	return ret;
}

int gm_plan_solve(const struct gm_plan_problem *problem, const struct gm_plan_options *options,
		  struct gm_plan_result *result, struct gm_plan_error *error)
{
	struct gm_plan_solver solver = {
		.options = options,
		.deadline = gm_now() + options->timeout,
		.caller = pthread_self(),
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.heap_size = GM_PLAN_NONE,
	};
	int ret = gm_plan_validate(problem, NULL, GM_PLAN_NONE, error);

	if (ret)
		return ret;
	if (run(&solver, problem)) {
		ret = gm_plan_fail(error, -ENOMEM, "out of memory");
		free(solver.offsets);
	} else {
		*result = (struct gm_plan_result){
			.offsets = solver.offsets,
			.heap_size = solver.heap_size,
			.lower_bound = solver.timeline.lower_bound,
			.optimal = solver.heap_size <= solver.proven,
			.outcome = outcome(&solver),
		};
	}
	gm_plan_timeline_destroy(&solver.timeline);
	return ret;
}
