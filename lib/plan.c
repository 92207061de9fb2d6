// SPDX-License-Identifier: Apache-2.0
/* The public API of the planner. It owns a plan's data and validates the caller's arguments. */
#include "lib/plan.h"

#include <errno.h>
#include <stdlib.h>

#include "plan/plan.h"
#include "plan/schedule.h"

#define DEFAULT_TIMEOUT 10

#define SAME(name) ((int)GPUMEM_PLAN_##name == (int)GM_PLAN_##name)
_Static_assert(SAME(FITS) && SAME(INFEASIBLE) && SAME(TIMED_OUT) && SAME(CANCELLED) &&
		       SAME(MISSED) && SAME(READS) && SAME(MAY_REUSE) && SAME(DEFINES) &&
		       SAME(RUNS_ONCE) && SAME(REPEATS),
	       "the public enums are passed through unchanged");

struct gpumem_plan {
	struct gm_plan_problem problem;
	struct gm_plan_options options;
	struct gm_plan_result result;
	struct gm_plan_error error;
	struct gm_plan_instance *instances;
	uint32_t instance_count;
};

static void discard_result(struct gpumem_plan *plan)
{
	free(plan->result.offsets);
	plan->result = (struct gm_plan_result){ 0 };
}

static int begin_change(struct gpumem_plan *plan, int buffer)
{
	if (!below(buffer, plan->problem.count))
		return gm_plan_fail(&plan->error, -EINVAL, "there is no buffer %d", buffer);
	discard_result(plan);
	return 0;
}

struct gpumem_plan *gpumem_plan_new(void)
{
	struct gpumem_plan *plan = calloc(1, sizeof(*plan));

	if (!plan)
		return NULL;
	plan->options.algorithm = gm_plan_algorithm_find("best");
	plan->options.capacity = GM_PLAN_NONE;
	plan->options.timeout = DEFAULT_TIMEOUT;
	plan->options.threads = 1;
	return plan;
}

void gpumem_plan_free(struct gpumem_plan *plan)
{
	if (!plan)
		return;
	discard_result(plan);
	gm_plan_problem_destroy(&plan->problem);
	free(plan->instances);
	free(plan);
}

const char *gpumem_plan_error(const struct gpumem_plan *plan)
{
	return plan->error.text;
}

int gpumem_plan_error_buffer(const struct gpumem_plan *plan, int n)
{
	return below(n, plan->error.buffer_count) ? (int)plan->error.buffers[n] : -ENOENT;
}

int gpumem_plan_add_buffer(struct gpumem_plan *plan, int64_t lower, int64_t upper, uint64_t size)
{
	int buffer = (int)plan->problem.count;

	discard_result(plan);
	return gm_plan_problem_add(&plan->problem, lower, upper, size, &plan->error) ?: buffer;
}

int gpumem_plan_align_buffer(struct gpumem_plan *plan, int buffer, uint64_t alignment)
{
	return begin_change(plan, buffer) ?:
		       gm_plan_problem_align(&plan->problem, buffer, alignment, &plan->error);
}

int gpumem_plan_fix_buffer(struct gpumem_plan *plan, int buffer, uint64_t offset)
{
	return begin_change(plan, buffer) ?:
		       gm_plan_problem_fix(&plan->problem, buffer, offset, &plan->error);
}

int gpumem_plan_add_gap(struct gpumem_plan *plan, int buffer, int64_t lower, int64_t upper,
			uint64_t from, uint64_t to)
{
	struct gm_plan_gap gap = { lower, upper, from, to };

	return begin_change(plan, buffer) ?:
		       gm_plan_problem_add_gap(&plan->problem, buffer, &gap, &plan->error);
}

int gpumem_plan_buffer_count(const struct gpumem_plan *plan)
{
	return (int)plan->problem.count;
}

int gpumem_plan_get_buffer(const struct gpumem_plan *plan, int buffer, int64_t *lower,
			   int64_t *upper, uint64_t *size)
{
	if (!below(buffer, plan->problem.count))
		return -ENOENT;
	*lower = plan->problem.buffers[buffer].lower;
	*upper = plan->problem.buffers[buffer].upper;
	*size = plan->problem.buffers[buffer].size;
	return 0;
}

int gpumem_plan_get_gap(const struct gpumem_plan *plan, int buffer, int n, int64_t *lower,
			int64_t *upper, uint64_t *from, uint64_t *to)
{
	const struct gm_plan_gap *gap;

	if (!below(buffer, plan->problem.count) ||
	    !below(n, plan->problem.buffers[buffer].gap_count))
		return -ENOENT;
	gap = &plan->problem.buffers[buffer].gaps[n];
	*lower = gap->lower;
	*upper = gap->upper;
	*from = gap->from;
	*to = gap->to;
	return 0;
}

int gpumem_plan_set_algorithm(struct gpumem_plan *plan, const char *name)
{
	const struct gm_plan_algorithm *algorithm = gm_plan_algorithm_find(name);

	if (!algorithm)
		return gm_plan_fail(&plan->error, -EINVAL,
				    "the algorithm must be best, lazy-best-fit, decreasing-runs "
				    "or greedy-by-size");
	plan->options.algorithm = algorithm;
	return 0;
}

void gpumem_plan_set_capacity(struct gpumem_plan *plan, uint64_t bytes)
{
	plan->options.capacity = bytes;
}

int gpumem_plan_set_timeout(struct gpumem_plan *plan, double seconds)
{
	if (!(seconds >= 0))
		return gm_plan_fail(&plan->error, -EINVAL, "the timeout must be 0 or more");
	plan->options.timeout = seconds;
	return 0;
}

int gpumem_plan_set_threads(struct gpumem_plan *plan, unsigned int threads)
{
	if (!threads || threads > GM_PLAN_MAX_THREADS)
		return gm_plan_fail(&plan->error, -EINVAL, "there must be 1 to %d threads",
				    GM_PLAN_MAX_THREADS);
	plan->options.threads = threads;
	return 0;
}

void gpumem_plan_set_progress(struct gpumem_plan *plan,
			      void (*report)(void *data, uint64_t heap_size, uint64_t lower_bound),
			      void *data)
{
	plan->options.progress = report;
	plan->options.progress_data = data;
}

int gpumem_plan_solve(struct gpumem_plan *plan)
{
	int ret;

	discard_result(plan);
	ret = gm_plan_solve(&plan->problem, &plan->options, &plan->result, &plan->error);
	atomic_store(&plan->options.cancel, false);
	return ret ?: (int)plan->result.outcome;
}

void gpumem_plan_cancel(struct gpumem_plan *plan)
{
	atomic_store(&plan->options.cancel, true);
}

uint64_t gpumem_plan_offset(const struct gpumem_plan *plan, int buffer)
{
	if (!plan->result.offsets || !below(buffer, plan->problem.count))
		return GPUMEM_PLAN_NONE;
	return plan->result.offsets[buffer];
}

uint64_t gpumem_plan_heap_size(const struct gpumem_plan *plan)
{
	return plan->result.heap_size;
}

uint64_t gpumem_plan_lower_bound(const struct gpumem_plan *plan)
{
	return plan->result.lower_bound;
}

int gpumem_plan_is_optimal(const struct gpumem_plan *plan)
{
	return plan->result.optimal;
}

int gpumem_plan_validate(struct gpumem_plan *plan, const uint64_t *offsets)
{
	offsets = offsets ?: plan->result.offsets;
	if (!offsets)
		return gm_plan_fail(&plan->error, -EINVAL, "the plan has not been solved");
	return gm_plan_validate(&plan->problem, offsets, plan->options.capacity, &plan->error);
}

int gpumem_plan_add_schedule(struct gpumem_plan *plan, const struct gpumem_plan_schedule *schedule)
{
	int ret;

	if (plan->problem.count || plan->instances)
		return gm_plan_fail(&plan->error, -EINVAL, "a schedule needs an empty plan");
	discard_result(plan);
	ret = gm_plan_schedule_derive(&schedule->core, &plan->problem, &plan->instances,
				      &plan->error);
	if (ret < 0)
		gm_plan_problem_destroy(&plan->problem);
	else
		plan->instance_count = ret;
	return ret;
}

static int public_index(uint32_t index)
{
	return index == GM_PLAN_NO_INDEX ? -1 : (int)index;
}

int gpumem_plan_get_instance(const struct gpumem_plan *plan, int instance, int *value, int *buffer,
			     int *shares, int64_t *lower, int64_t *upper)
{
	if (!below(instance, plan->instance_count))
		return -ENOENT;
	*value = (int)plan->instances[instance].value;
	*buffer = public_index(plan->instances[instance].buffer);
	*shares = public_index(plan->instances[instance].shares);
	*lower = plan->instances[instance].lower;
	*upper = plan->instances[instance].upper;
	return 0;
}
