/* SPDX-License-Identifier: Apache-2.0 */
/*
 * libgpumem's offline planner. Given when each buffer is live, it chooses offsets in one arena
 * so that buffers which are live together never overlap. It needs no mount and no GPU.
 *
 *	struct gpumem_plan *plan = gpumem_plan_new();
 *	int input = gpumem_plan_add_buffer(plan, 0, 2, 4096);
 *	int output = gpumem_plan_add_buffer(plan, 1, 3, 1024);
 *
 *	if (gpumem_plan_solve(plan) == GPUMEM_PLAN_FITS)
 *		use(gpumem_plan_heap_size(plan), gpumem_plan_offset(plan, input), ...);
 *	gpumem_plan_free(plan);
 *
 * A function that returns int fails with a negative errno. If it takes a plan, then
 * gpumem_plan_error() says why. One thread at a time may use a plan or a schedule, except through
 * gpumem_plan_cancel().
 *
 * Limits: 16,000,000 buffers and gaps together, and 10,000 gaps in one buffer (-E2BIG); all sizes,
 * all alignments and the highest fixed offset must add up to less than 2^63 (-EOVERFLOW).
 */
#ifndef GPUMEM_PLAN_H
#define GPUMEM_PLAN_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* No offset, or no capacity. */
#define GPUMEM_PLAN_NONE UINT64_MAX

struct gpumem_plan;
struct gpumem_plan_schedule;

/** gpumem_plan_new() - make a plan with no buffers. Return: the plan, or NULL without memory. */
struct gpumem_plan *gpumem_plan_new(void);

/** gpumem_plan_free() - free @plan, which may be NULL */
void gpumem_plan_free(struct gpumem_plan *plan);

/** gpumem_plan_error() - why the last failed call on @plan failed; valid until the next call */
const char *gpumem_plan_error(const struct gpumem_plan *plan);

/**
 * gpumem_plan_error_buffer() - a buffer that caused a solve or a validation to fail
 * @plan: the plan
 * @n: 0, or 1 for the second of two that overlap
 *
 * Return: the buffer, or -ENOENT.
 */
int gpumem_plan_error_buffer(const struct gpumem_plan *plan, int n);

/**
 * DOC: Buffers
 *
 * Buffers are numbered from 0 in the order that they are added. Adding or changing one discards
 * the result of the last solve.
 */

/**
 * gpumem_plan_add_buffer() - add a buffer
 * @plan: the plan
 * @lower: the first time at which it is live, in any unit
 * @upper: the first time at which it no longer is; may equal @lower
 * @size: in bytes; may be 0
 *
 * Return: the buffer's number.
 */
int gpumem_plan_add_buffer(struct gpumem_plan *plan, int64_t lower, int64_t upper, uint64_t size);

/**
 * gpumem_plan_align_buffer() - require a buffer's offset to be a multiple of @alignment
 * @plan: the plan
 * @buffer: the buffer
 * @alignment: any positive number; earlier alignments of the buffer apply as well
 */
int gpumem_plan_align_buffer(struct gpumem_plan *plan, int buffer, uint64_t alignment);

/** gpumem_plan_fix_buffer() - require @buffer to be at @offset, which must be aligned */
int gpumem_plan_fix_buffer(struct gpumem_plan *plan, int buffer, uint64_t offset);

/**
 * gpumem_plan_add_gap() - let others use a buffer's space for a while
 * @plan: the plan
 * @buffer: the buffer
 * @lower: when the gap starts, within the buffer's lifetime and outside its other gaps
 * @upper: when it ends
 * @from: the first of the buffer's bytes that it still needs meanwhile
 * @to: the end of those bytes; equal to @from if it needs none
 */
int gpumem_plan_add_gap(struct gpumem_plan *plan, int buffer, int64_t lower, int64_t upper,
			uint64_t from, uint64_t to);

/** gpumem_plan_buffer_count() - how many buffers @plan has */
int gpumem_plan_buffer_count(const struct gpumem_plan *plan);

/** gpumem_plan_get_buffer() - read @buffer back. Return: 0, or -ENOENT past the last one. */
int gpumem_plan_get_buffer(const struct gpumem_plan *plan, int buffer, int64_t *lower,
			   int64_t *upper, uint64_t *size);

/** gpumem_plan_get_gap() - read @buffer's gap @n, in time order. Return: 0 or -ENOENT. */
int gpumem_plan_get_gap(const struct gpumem_plan *plan, int buffer, int n, int64_t *lower,
			int64_t *upper, uint64_t *from, uint64_t *to);

/**
 * gpumem_plan_set_algorithm() - choose how to plan
 * @plan: the plan
 * @name: "best" (the default), "lazy-best-fit", "decreasing-runs" or "greedy-by-size"
 */
int gpumem_plan_set_algorithm(struct gpumem_plan *plan, const char *name);

/**
 * gpumem_plan_set_capacity() - say how large the heap may be
 * @plan: the plan
 * @bytes: the search stops at the first plan that fits; with GPUMEM_PLAN_NONE, the default, it
 *	goes on towards the smallest
 */
void gpumem_plan_set_capacity(struct gpumem_plan *plan, uint64_t bytes);

/**
 * gpumem_plan_set_timeout() - limit the search
 * @plan: the plan
 * @seconds: from the start of the solve; 10 by default, and may be 0 or infinite. The three
 *   heuristics always run to completion.
 */
int gpumem_plan_set_timeout(struct gpumem_plan *plan, double seconds);

/**
 * gpumem_plan_set_threads() - search on several threads
 * @plan: the plan
 * @threads: 1 to 256. With 1, the default, a solve that ends before its timeout is deterministic.
 */
int gpumem_plan_set_threads(struct gpumem_plan *plan, unsigned int threads);

/**
 * gpumem_plan_set_progress() - follow a solve
 * @plan: the plan
 * @report: NULL, or called on the solving thread about ten times a second once there is a plan.
 *	The only call that it may make on @plan is gpumem_plan_cancel().
 * @data: passed to @report
 */
void gpumem_plan_set_progress(struct gpumem_plan *plan,
			      void (*report)(void *data, uint64_t heap_size, uint64_t lower_bound),
			      void *data);

/**
 * enum gpumem_plan_outcome - whether the plan that was found fits the capacity
 * @GPUMEM_PLAN_FITS: it fits, or no capacity was set
 * @GPUMEM_PLAN_INFEASIBLE: it does not, and it is proven that none does
 * @GPUMEM_PLAN_TIMED_OUT: it does not, and time ran out
 * @GPUMEM_PLAN_CANCELLED: it does not, and the search was cancelled
 * @GPUMEM_PLAN_MISSED: it does not, and the algorithm is a heuristic that looks no further
 */
enum gpumem_plan_outcome {
	GPUMEM_PLAN_FITS,
	GPUMEM_PLAN_INFEASIBLE,
	GPUMEM_PLAN_TIMED_OUT,
	GPUMEM_PLAN_CANCELLED,
	GPUMEM_PLAN_MISSED,
};

/**
 * gpumem_plan_solve() - choose every buffer's offset
 * @plan: the plan
 *
 * Return: an &enum gpumem_plan_outcome, in which case the plan is valid even if it does not fit; or
 * -EINVAL if fixed offsets conflict; or -ENOMEM.
 */
int gpumem_plan_solve(struct gpumem_plan *plan);

/**
 * gpumem_plan_cancel() - make the running solve, or else the next, return its best plan so far
 * @plan: the plan
 *
 * Safe from any thread and from a signal handler.
 */
void gpumem_plan_cancel(struct gpumem_plan *plan);

/** gpumem_plan_offset() - where the last solve put @buffer, or GPUMEM_PLAN_NONE */
uint64_t gpumem_plan_offset(const struct gpumem_plan *plan, int buffer);

/** gpumem_plan_heap_size() - where the highest buffer ends, or 0 before a solve */
uint64_t gpumem_plan_heap_size(const struct gpumem_plan *plan);

/** gpumem_plan_lower_bound() - a lower bound on the size of any plan, or 0 before a solve */
uint64_t gpumem_plan_lower_bound(const struct gpumem_plan *plan);

/** gpumem_plan_is_optimal() - 1 if the last solve proved that no heap is smaller, else 0 */
int gpumem_plan_is_optimal(const struct gpumem_plan *plan);

/**
 * gpumem_plan_validate() - check offsets, with code that the solvers do not share
 * @plan: the buffers, and the capacity if there is one
 * @offsets: one for each buffer, or NULL for those of the last solve
 *
 * Return: 0 if they are a valid plan, -EINVAL if not, or -ENOMEM.
 */
int gpumem_plan_validate(struct gpumem_plan *plan, const uint64_t *offsets);

/**
 * DOC: Schedules
 *
 * A schedule is a program from which lifetimes are derived. It has values, which are the
 * program's buffers, and bodies, which are lists of operations. Body 0 is the program itself, and
 * the others are run by its calls, loops and branches. What a body defines is local to it; it
 * delivers a result by defining a value that the calling operation defines too.
 *
 * Names appear only in messages. Bodies may nest 100 deep, and with all of them expanded there
 * may be 16,000,000 operations and operands. The functions that build a schedule fail with
 * -EINVAL for a number or flag that does not exist, -E2BIG or -ENOMEM.
 */

/**
 * enum gpumem_plan_value_flags - what is special about a value
 * @GPUMEM_PLAN_PARAMETER: it exists from start to end, and no operation defines it
 * @GPUMEM_PLAN_OUTPUT: it lasts to the end
 * @GPUMEM_PLAN_EXCLUDED: it lives elsewhere and gets no space. A constant is an excluded parameter.
 */
enum gpumem_plan_value_flags {
	GPUMEM_PLAN_PARAMETER = 1 << 0,
	GPUMEM_PLAN_OUTPUT = 1 << 1,
	GPUMEM_PLAN_EXCLUDED = 1 << 2,
};

/**
 * enum gpumem_plan_role - what an operation does with a value or a body
 * @GPUMEM_PLAN_READS: it reads the value
 * @GPUMEM_PLAN_MAY_REUSE: it reads the value, and a result that is no larger may take its place
 *	if it dies here
 * @GPUMEM_PLAN_DEFINES: it defines the value
 * @GPUMEM_PLAN_RUNS_ONCE: it runs the body at most once, as a call or as one arm of a branch
 * @GPUMEM_PLAN_REPEATS: it runs the body as part of a loop
 */
enum gpumem_plan_role {
	GPUMEM_PLAN_READS,
	GPUMEM_PLAN_MAY_REUSE,
	GPUMEM_PLAN_DEFINES,
	GPUMEM_PLAN_RUNS_ONCE,
	GPUMEM_PLAN_REPEATS,
};

/** gpumem_plan_schedule_new() - make a schedule with an empty body 0. Return: it, or NULL. */
struct gpumem_plan_schedule *gpumem_plan_schedule_new(void);

/** gpumem_plan_schedule_free() - free @schedule, which may be NULL */
void gpumem_plan_schedule_free(struct gpumem_plan_schedule *schedule);

/**
 * gpumem_plan_schedule_add_value() - declare a value
 * @schedule: the schedule
 * @name: for messages; the function copies it
 * @size: in bytes
 * @alignment: at least 1
 * @flags: any of &enum gpumem_plan_value_flags
 *
 * Return: the value's number, counting from 0.
 */
int gpumem_plan_schedule_add_value(struct gpumem_plan_schedule *schedule, const char *name,
				   uint64_t size, uint64_t alignment, unsigned int flags);

/**
 * gpumem_plan_schedule_set_alias() - make a value another name for the bytes of @target
 * @schedule: the schedule
 * @value: not a parameter. Its own size is ignored, and it is excluded if @target is.
 * @target: must be defined before @value is, and lives as long as either is read
 */
int gpumem_plan_schedule_set_alias(struct gpumem_plan_schedule *schedule, int value, int target);

/** gpumem_plan_schedule_add_body() - add an empty body. Return: its number, counting from 1. */
int gpumem_plan_schedule_add_body(struct gpumem_plan_schedule *schedule, const char *name);

/** gpumem_plan_schedule_add_operation() - append an operation to @body. Return: 0. */
int gpumem_plan_schedule_add_operation(struct gpumem_plan_schedule *schedule, int body,
				       const char *name);

/**
 * gpumem_plan_schedule_add_operand() - say what the last operation of @body does
 * @schedule: the schedule
 * @body: a body with at least one operation
 * @role: what it does
 * @operand: the value or the body that it does it to
 */
int gpumem_plan_schedule_add_operand(struct gpumem_plan_schedule *schedule, int body,
				     enum gpumem_plan_role role, int operand);

/**
 * gpumem_plan_add_schedule() - derive lifetimes from a schedule and add the buffers that it needs
 * @plan: a plan with no buffers yet, which stays so on failure
 * @schedule: may be freed afterwards
 *
 * Each definition of a value becomes an instance, so a value in a body that is run from two places
 * has two. Instances that share space are one buffer. Time counts operations from 0.
 *
 * Return: the number of instances; -ELOOP for recursion; -EINVAL for a use before definition or a
 * second definition; -E2BIG, -EOVERFLOW or -ENOMEM.
 */
int gpumem_plan_add_schedule(struct gpumem_plan *plan, const struct gpumem_plan_schedule *schedule);

/**
 * gpumem_plan_get_instance() - describe one definition of a value
 * @plan: the plan
 * @instance: counting from 0, in order of definition
 * @value: receives the value
 * @buffer: receives the buffer whose offset it has, or -1 if it is excluded
 * @shares: receives the instance that it is an alias of or whose place it takes, or -1
 * @lower: receives when it is defined
 * @upper: receives when it is freed or gives up its place
 *
 * Return: 0, or -ENOENT past the last one.
 */
int gpumem_plan_get_instance(const struct gpumem_plan *plan, int instance, int *value, int *buffer,
			     int *shares, int64_t *lower, int64_t *upper);

#ifdef __cplusplus
}
#endif

#endif
