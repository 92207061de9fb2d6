// SPDX-License-Identifier: Apache-2.0
/*
 * Liveness takes three passes. The first measures the program with its bodies expanded, to refuse
 * recursion and oversized programs before any work is done. The second runs it, one tick for each
 * operation and one more after an operation's bodies, and notes when each instance is last read.
 * Only then is it known which operands die where, so the third pass grants reuse and makes the
 * buffers.
 */
#include "plan/schedule.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "plan/util.h"

#define FOREVER INT64_MAX

struct extent {
	uint64_t steps;
	uint32_t ticks, depth;
	enum {
		UNSEEN,
		ENTERED,
		MEASURED
	} state;
};

/* What the passes know of an instance, beyond what the caller gets. */
struct life {
	uint32_t storage; /* itself, or for an alias the instance that has the bytes */
	int64_t defined_until; /* the end of the operation that defines it */
	int64_t read_plainly_at; /* the last operation that read it without allowing reuse */
	uint32_t first_offer, end_offer; /* the operands that it may reuse */
	bool reused;
};

struct span {
	int64_t lower, upper;
};

struct run {
	const struct gm_plan_schedule *schedule;
	struct gm_plan_error *error;
	struct extent *extents; /* by body */
	uint32_t *visible; /* each value's instance in the current scope, or GM_PLAN_NO_INDEX */
	struct gm_plan_instance *instances;
	struct life *lives;
	uint32_t *offers;
	uint32_t count, offer_count;
	struct span loops[GM_PLAN_MAX_DEPTH]; /* those that are running, outermost first */
	uint32_t loop_count;
	int64_t now;
};

static bool runs_body(const struct gm_plan_operand *operand)
{
	return operand->role == GM_PLAN_RUNS_ONCE || operand->role == GM_PLAN_REPEATS;
}

static int no_memory(struct run *run)
{
	return gm_plan_fail(run->error, -ENOMEM, "out of memory");
}

static uint32_t count_ticks(const struct run *run, const struct gm_plan_operation *operation)
{
	uint32_t ticks = 0, closing = 0;

	for (uint32_t i = 0; i < operation->operand_count; i++) {
		if (runs_body(&operation->operands[i])) {
			ticks += run->extents[operation->operands[i].index].ticks;
			closing = 1;
		}
	}
	return 1 + ticks + closing;
}

static int measure(struct run *run, uint32_t index, uint32_t depth);

static int measure_operation(struct run *run, const struct gm_plan_operation *operation,
			     uint32_t depth, struct extent *extent)
{
	extent->steps += 1 + operation->operand_count;
	for (uint32_t i = 0; i < operation->operand_count; i++) {
		uint32_t inner = operation->operands[i].index;
		int ret;

		if (!runs_body(&operation->operands[i]))
			continue;
		if (run->extents[inner].state == ENTERED)
			return gm_plan_fail(run->error, -ELOOP,
					    "operation '%s' makes a recursive call to '%s'",
					    operation->name, run->schedule->bodies[inner].name);
		ret = measure(run, inner, depth + 1);
		if (ret)
			return ret;
		extent->steps += run->extents[inner].steps;
		extent->depth = (uint32_t)max64(extent->depth, run->extents[inner].depth + 1);
	}
	if (extent->steps > GM_PLAN_MAX_STEPS)
		return gm_plan_fail(run->error, -E2BIG,
				    "at operation '%s' the expanded schedule passes the limit of "
				    "%d operations and operands",
				    operation->name, GM_PLAN_MAX_STEPS);
	extent->ticks += count_ticks(run, operation);
	return 0;
}

static int measure(struct run *run, uint32_t index, uint32_t depth)
{
	const struct gm_plan_body *body = &run->schedule->bodies[index];
	struct extent *extent = &run->extents[index];
	int ret = 0;

	if (depth + extent->depth > GM_PLAN_MAX_DEPTH)
		return gm_plan_fail(run->error, -E2BIG,
				    "at '%s' bodies nest deeper than the limit of %d", body->name,
				    GM_PLAN_MAX_DEPTH);
	if (extent->state == MEASURED)
		return 0;
	extent->state = ENTERED;
	for (uint32_t i = 0; i < body->operation_count && !ret; i++)
		ret = measure_operation(run, &body->operations[i], depth, extent);
	extent->state = MEASURED;
	return ret;
}

/* A loop repeats, so a value that it reads from outside must stay live until the loop ends. */
static void keep_alive(struct run *run, uint32_t index, int64_t until)
{
	struct gm_plan_instance *storage = &run->instances[run->lives[index].storage];

	for (uint32_t i = 0; i < run->loop_count; i++) {
		if (storage->lower < run->loops[i].lower) {
			until = run->loops[i].upper > until ? run->loops[i].upper : until;
			break;
		}
	}
	if (storage->upper < until)
		storage->upper = until;
	if (run->instances[index].upper < until)
		run->instances[index].upper = until;
}

static int add_instance(struct run *run, uint32_t value, struct span span, uint32_t first_offer)
{
	uint32_t alias_of = run->schedule->values[value].alias_of, index = run->count;
	uint32_t shares = alias_of == GM_PLAN_NO_INDEX ? alias_of : run->visible[alias_of];

	if (GM_PLAN_GROW(run->instances, index) || GM_PLAN_GROW(run->lives, index))
		return no_memory(run);
	run->instances[index] = (struct gm_plan_instance){ value, shares, GM_PLAN_NO_INDEX,
							   span.lower, span.upper };
	run->lives[index] = (struct life){
		.storage = shares == GM_PLAN_NO_INDEX ? index : run->lives[shares].storage,
		.defined_until = span.upper,
		.read_plainly_at = -1,
		.first_offer = first_offer,
		.end_offer = run->offer_count,
	};
	run->visible[value] = run->count++;
	keep_alive(run, index, span.upper);
	return 0;
}

static int read_values(struct run *run, const struct gm_plan_operation *operation,
		       enum gm_plan_role role, struct span span)
{
	for (uint32_t i = 0; i < operation->operand_count; i++) {
		uint32_t value = operation->operands[i].index, storage;

		if (operation->operands[i].role != role)
			continue;
		if (run->visible[value] == GM_PLAN_NO_INDEX)
			return gm_plan_fail(run->error, -EINVAL,
					    "operation '%s' reads '%s' before it is defined",
					    operation->name, run->schedule->values[value].name);
		keep_alive(run, run->visible[value], span.upper);
		storage = run->lives[run->visible[value]].storage;
		if (role == GM_PLAN_READS) {
			run->lives[storage].read_plainly_at = span.lower;
		} else if (run->lives[storage].read_plainly_at != span.lower) {
			if (GM_PLAN_GROW(run->offers, run->offer_count))
				return no_memory(run);
			run->offers[run->offer_count++] = storage;
		}
	}
	return 0;
}

static int define_value(struct run *run, const struct gm_plan_operation *operation, uint32_t index,
			struct span span, uint32_t first_offer)
{
	const struct gm_plan_value *values = run->schedule->values, *value = &values[index];
	uint32_t old = run->visible[index];

	if (old != GM_PLAN_NO_INDEX) {
		/* A body delivers a result by defining what its caller defines. */
		if (!value->parameter && run->lives[old].defined_until > span.upper)
			return 0;
		return gm_plan_fail(run->error, -EINVAL,
				    "operation '%s' defines '%s', which is already defined",
				    operation->name, value->name);
	}
	if (value->alias_of != GM_PLAN_NO_INDEX &&
	    run->visible[value->alias_of] == GM_PLAN_NO_INDEX)
		return gm_plan_fail(
			run->error, -EINVAL,
			"operation '%s' makes '%s' an alias of '%s' before that is defined",
			operation->name, value->name, values[value->alias_of].name);
	return add_instance(run, index, span, first_offer);
}

static int run_body(struct run *run, uint32_t index);

/* Values that a body defines are local, and go out of scope when it ends. */
static int run_inner_body(struct run *run, const struct gm_plan_operand *operand, struct span span)
{
	uint32_t first = run->count, loop_count = run->loop_count;
	int ret;

	if (operand->role == GM_PLAN_REPEATS)
		run->loops[run->loop_count++] = (struct span){ run->now, span.upper };
	ret = run_body(run, operand->index);
	run->loop_count = loop_count;
	for (uint32_t i = first; i < run->count; i++)
		run->visible[run->instances[i].value] = GM_PLAN_NO_INDEX;
	return ret;
}

static int run_operation(struct run *run, const struct gm_plan_operation *operation)
{
	struct span span = { run->now, run->now + count_ticks(run, operation) };
	const struct gm_plan_operand *operands = operation->operands;
	uint32_t first_offer = run->offer_count;
	int ret;

	ret = read_values(run, operation, GM_PLAN_READS, span) ?:
		      read_values(run, operation, GM_PLAN_MAY_REUSE, span);
	for (uint32_t i = 0; i < operation->operand_count && !ret; i++)
		if (operands[i].role == GM_PLAN_DEFINES)
			ret = define_value(run, operation, operands[i].index, span, first_offer);
	run->now++;
	for (uint32_t i = 0; i < operation->operand_count && !ret; i++)
		if (runs_body(&operands[i]))
			ret = run_inner_body(run, &operands[i], span);
	run->now = span.upper;
	return ret;
}

static int run_body(struct run *run, uint32_t index)
{
	const struct gm_plan_body *body = &run->schedule->bodies[index];
	int ret = 0;

	for (uint32_t i = 0; i < body->operation_count && !ret; i++)
		ret = run_operation(run, &body->operations[i]);
	return ret;
}

static int run_program(struct run *run)
{
	const struct gm_plan_value *values = run->schedule->values;
	uint32_t count = run->schedule->value_count;
	int ret = 0;

	memset(run->visible, 0xff, count * sizeof(*run->visible));
	for (uint32_t i = 0; i < count && !ret; i++)
		if (values[i].parameter)
			ret = add_instance(run, i, (struct span){ 0, FOREVER }, 0);
	ret = ret ?: run_body(run, 0);
	for (uint32_t i = 0; i < count && !ret; i++) {
		if (!values[i].output)
			continue;
		if (run->visible[i] == GM_PLAN_NO_INDEX)
			return gm_plan_fail(run->error, -EINVAL,
					    "no top-level operation defines the output '%s'",
					    values[i].name);
		keep_alive(run, run->visible[i], FOREVER);
	}
	return ret;
}

static const struct gm_plan_value *value_of(const struct run *run, uint32_t instance)
{
	return &run->schedule->values[run->instances[instance].value];
}

/* The first reusable operand that dies where @index is defined and is large enough. */
static uint32_t find_donor(const struct run *run, uint32_t index)
{
	const struct life *life = &run->lives[index];

	for (uint32_t i = life->first_offer; i < life->end_offer; i++) {
		uint32_t donor = run->offers[i];

		if (!run->lives[donor].reused && !value_of(run, donor)->excluded &&
		    run->instances[donor].upper == life->defined_until &&
		    value_of(run, donor)->size >= value_of(run, index)->size)
			return donor;
	}
	return GM_PLAN_NO_INDEX;
}

static int assign_buffer(struct run *run, uint32_t index, struct gm_plan_problem *problem)
{
	struct gm_plan_instance *instance = &run->instances[index];
	const struct gm_plan_value *value = value_of(run, index);
	int64_t end = run->now ?: 1, upper = instance->upper == FOREVER ? end : instance->upper;
	int ret;

	if (value->alias_of != GM_PLAN_NO_INDEX) {
		instance->buffer = run->instances[instance->shares].buffer;
	} else if (!value->excluded) {
		instance->shares = find_donor(run, index);
		if (instance->shares != GM_PLAN_NO_INDEX) {
			struct gm_plan_instance *donor = &run->instances[instance->shares];

			run->lives[instance->shares].reused = true;
			donor->upper = instance->lower;
			instance->buffer = donor->buffer;
			problem->buffers[instance->buffer].upper = upper;
		} else {
			instance->buffer = problem->count;
			ret = gm_plan_problem_add(problem, instance->lower, upper, value->size,
						  run->error);
			if (ret)
				return ret;
		}
	}
	if (instance->buffer == GM_PLAN_NO_INDEX)
		return 0;
	return gm_plan_problem_align(problem, instance->buffer, value->alignment, run->error);
}

static int assign_buffers(struct run *run, struct gm_plan_problem *problem)
{
	for (uint32_t i = 0; i < run->count; i++) {
		int ret = assign_buffer(run, i, problem);

		if (ret) {
			struct gm_plan_error cause = *run->error;

			return gm_plan_fail(run->error, ret, "'%s': %s", value_of(run, i)->name,
					    cause.text);
		}
	}
	for (uint32_t i = 0; i < run->count; i++)
		if (run->instances[i].upper == FOREVER)
			run->instances[i].upper = run->now ?: 1;
	return 0;
}

int gm_plan_schedule_derive(const struct gm_plan_schedule *schedule,
			    struct gm_plan_problem *problem, struct gm_plan_instance **instances,
			    struct gm_plan_error *error)
{
	struct run run = { .schedule = schedule, .error = error };
	int ret;

	if (GM_PLAN_ALLOC(run.extents, schedule->body_count) &&
	    GM_PLAN_ALLOC(run.visible, schedule->value_count) && !GM_PLAN_GROW(run.instances, 0) &&
	    !GM_PLAN_GROW(run.lives, 0))
		ret = measure(&run, 0, 0) ?: run_program(&run) ?: assign_buffers(&run, problem);
	else
		ret = no_memory(&run);
	free(run.extents);
	free(run.visible);
	free(run.lives);
	free(run.offers);
	if (ret) {
		free(run.instances);
		return ret;
	}
	*instances = run.instances;
	return (int)run.count;
}
