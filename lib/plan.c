// SPDX-License-Identifier: Apache-2.0
/* The public face of core/plan: it owns the data and checks the caller's numbers. */
#include "lib/gpumem_plan.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "core/plan/plan.h"
#include "core/plan/schedule.h"
#include "core/plan/util.h"

#define DEFAULT_TIMEOUT 10
#define VALUE_FLAGS (GPUMEM_PLAN_PARAMETER | GPUMEM_PLAN_OUTPUT | GPUMEM_PLAN_EXCLUDED)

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

struct gpumem_plan_schedule {
	struct gm_plan_schedule core;
	uint32_t parts;
};

static bool below(int index, uint32_t count)
{
	return index >= 0 && (uint32_t)index < count;
}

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

struct gpumem_plan_schedule *gpumem_plan_schedule_new(void)
{
	struct gpumem_plan_schedule *schedule = calloc(1, sizeof(*schedule));

	if (schedule && gpumem_plan_schedule_add_body(schedule, "the program") < 0) {
		gpumem_plan_schedule_free(schedule);
		return NULL;
	}
	return schedule;
}

static void destroy_body(struct gm_plan_body *body)
{
	for (uint32_t i = 0; i < body->operation_count; i++) {
		free(body->operations[i].name);
		free(body->operations[i].operands);
	}
	free(body->operations);
	free(body->name);
}

void gpumem_plan_schedule_free(struct gpumem_plan_schedule *schedule)
{
	if (!schedule)
		return;
	for (uint32_t i = 0; i < schedule->core.body_count; i++)
		destroy_body(&schedule->core.bodies[i]);
	for (uint32_t i = 0; i < schedule->core.value_count; i++)
		free(schedule->core.values[i].name);
	free(schedule->core.bodies);
	free(schedule->core.values);
	free(schedule);
}

/* Makes room at the end of one of @schedule's arrays, and copies @name if there is one. */
static int prepare_part(struct gpumem_plan_schedule *schedule, void *array, uint32_t count,
			size_t size, char **name)
{
	if (schedule->parts == 2 * GM_PLAN_MAX_STEPS)
		return -E2BIG;
	if (gm_plan_grow(array, count, size))
		return -ENOMEM;
	if (name) {
		*name = strdup(*name);
		if (!*name)
			return -ENOMEM;
	}
	schedule->parts++;
	return 0;
}

/* Appends @part, and yields its index or a negative errno. */
#define APPEND(schedule, array, count, part, name)                          \
	(prepare_part(schedule, &(array), count, sizeof(*(array)), name) ?: \
		 ((array)[count] = (part), (int)(count)++))

int gpumem_plan_schedule_add_value(struct gpumem_plan_schedule *schedule, const char *name,
				   uint64_t size, uint64_t alignment, unsigned int flags)
{
	struct gm_plan_schedule *core = &schedule->core;
	struct gm_plan_value value = {
		.name = (char *)name,
		.size = size,
		.alignment = alignment,
		.alias_of = GM_PLAN_NO_INDEX,
		.parameter = flags & GPUMEM_PLAN_PARAMETER,
		.output = flags & GPUMEM_PLAN_OUTPUT,
		.excluded = flags & GPUMEM_PLAN_EXCLUDED,
	};

	if (!alignment || (flags & ~VALUE_FLAGS))
		return -EINVAL;
	return APPEND(schedule, core->values, core->value_count, value, &value.name);
}

int gpumem_plan_schedule_set_alias(struct gpumem_plan_schedule *schedule, int value, int target)
{
	struct gm_plan_schedule *core = &schedule->core;

	if (!below(value, core->value_count) || !below(target, core->value_count) ||
	    core->values[value].parameter)
		return -EINVAL;
	core->values[value].alias_of = target;
	return 0;
}

int gpumem_plan_schedule_add_body(struct gpumem_plan_schedule *schedule, const char *name)
{
	struct gm_plan_schedule *core = &schedule->core;
	struct gm_plan_body body = { .name = (char *)name };

	return APPEND(schedule, core->bodies, core->body_count, body, &body.name);
}

int gpumem_plan_schedule_add_operation(struct gpumem_plan_schedule *schedule, int body,
				       const char *name)
{
	struct gm_plan_operation operation = { .name = (char *)name };
	struct gm_plan_body *list;
	int ret;

	if (!below(body, schedule->core.body_count))
		return -EINVAL;
	list = &schedule->core.bodies[body];
	ret = APPEND(schedule, list->operations, list->operation_count, operation, &operation.name);
	return ret < 0 ? ret : 0;
}

int gpumem_plan_schedule_add_operand(struct gpumem_plan_schedule *schedule, int body,
				     enum gpumem_plan_role role, int operand)
{
	struct gm_plan_schedule *core = &schedule->core;
	struct gm_plan_operand new = { (enum gm_plan_role)role, operand };
	struct gm_plan_operation *last;
	int ret;

	if (!below(body, core->body_count) || !core->bodies[body].operation_count ||
	    !below(role, GPUMEM_PLAN_REPEATS + 1) ||
	    !below(operand, role > GPUMEM_PLAN_DEFINES ? core->body_count : core->value_count))
		return -EINVAL;
	last = &core->bodies[body].operations[core->bodies[body].operation_count - 1];
	ret = APPEND(schedule, last->operands, last->operand_count, new, NULL);
	return ret < 0 ? ret : 0;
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
