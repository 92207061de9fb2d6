/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The offline planner: given when each buffer is live, choose offsets in one heap so that buffers
 * which are live together never overlap and the heap is small.
 *
 * Everything here is plain data and needs only libc. The gm_plan_problem_*() functions keep the
 * sum of all sizes, alignments and the highest fixed offset within GM_PLAN_MAX_BYTES, which is
 * why no solver checks for overflow.
 */
#ifndef GM_PLAN_H
#define GM_PLAN_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GM_PLAN_NONE UINT64_MAX
#define GM_PLAN_MAX_BYTES ((uint64_t)INT64_MAX)
#define GM_PLAN_MAX_ENTRIES 16000000 /* buffers and gaps together */
#define GM_PLAN_MAX_GAPS 10000 /* of one buffer */
#define GM_PLAN_MAX_THREADS 256

/* During [lower, upper) the buffer needs only its bytes [from, to), which may be none. */
struct gm_plan_gap {
	int64_t lower, upper;
	uint64_t from, to;
};

struct gm_plan_buffer {
	int64_t lower, upper;
	uint64_t size;
	uint64_t alignment;
	uint64_t fixed; /* the offset that it must have, or GM_PLAN_NONE */
	struct gm_plan_gap *gaps; /* disjoint, in time order */
	uint32_t gap_count;
};

/* Starts zeroed. */
struct gm_plan_problem {
	struct gm_plan_buffer *buffers;
	uint32_t count;
	uint32_t entries;
	uint64_t total; /* of sizes and the most padding that alignment can cost */
	uint64_t highest_fixed;
};

/* Why a call failed. */
struct gm_plan_error {
	char text[512];
	uint32_t buffers[2]; /* the buffers at fault, where the caller cannot know them */
	uint32_t buffer_count;
};

enum gm_plan_outcome {
	GM_PLAN_FITS,
	GM_PLAN_INFEASIBLE,
	GM_PLAN_TIMED_OUT,
	GM_PLAN_CANCELLED,
	GM_PLAN_MISSED,
};

struct gm_plan_algorithm;

struct gm_plan_options {
	const struct gm_plan_algorithm *algorithm;
	uint64_t capacity; /* or GM_PLAN_NONE, to make the heap as small as possible */
	double timeout; /* in seconds */
	unsigned int threads;
	atomic_bool cancel;
	void (*progress)(void *data, uint64_t heap_size, uint64_t lower_bound);
	void *progress_data;
};

struct gm_plan_result {
	uint64_t *offsets; /* one for each buffer; the caller frees it */
	uint64_t heap_size;
	uint64_t lower_bound;
	bool optimal;
	enum gm_plan_outcome outcome;
};

/**
 * gm_plan_fail() - describe a failure that blames no buffer
 * @error: receives the text
 * @code: a negative errno
 * @format: as for printf()
 *
 * Return: @code.
 */
int gm_plan_fail(struct gm_plan_error *error, int code, const char *format, ...)
	__attribute__((format(printf, 3, 4)));

/*
 * Building a problem. Each returns 0, or leaves the problem as it was, fills in @error and
 * returns -EINVAL, -EOVERFLOW, -E2BIG or -ENOMEM. include/gpumem_plan.h has the contracts.
 */
int gm_plan_problem_add(struct gm_plan_problem *problem, int64_t lower, int64_t upper,
			uint64_t size, struct gm_plan_error *error);
int gm_plan_problem_align(struct gm_plan_problem *problem, uint32_t index, uint64_t alignment,
			  struct gm_plan_error *error);
int gm_plan_problem_fix(struct gm_plan_problem *problem, uint32_t index, uint64_t offset,
			struct gm_plan_error *error);
int gm_plan_problem_add_gap(struct gm_plan_problem *problem, uint32_t index,
			    const struct gm_plan_gap *gap, struct gm_plan_error *error);
void gm_plan_problem_destroy(struct gm_plan_problem *problem);

/**
 * gm_plan_algorithm_find() - look an algorithm up
 * @name: its name on the command line
 *
 * Return: the algorithm, or NULL.
 */
const struct gm_plan_algorithm *gm_plan_algorithm_find(const char *name);

/**
 * gm_plan_solve() - choose offsets
 * @problem: the buffers
 * @options: how, and for how long
 * @result: receives a valid plan, whether or not it meets the capacity
 * @error: receives the cause of a failure
 *
 * Return: 0, -EINVAL if fixed offsets conflict, or -ENOMEM.
 */
int gm_plan_solve(const struct gm_plan_problem *problem, const struct gm_plan_options *options,
		  struct gm_plan_result *result, struct gm_plan_error *error);

/**
 * gm_plan_validate() - check a plan, with code that no solver shares
 * @problem: the buffers
 * @offsets: one for each buffer, or NULL to check only the fixed buffers against each other
 * @capacity: where the heap must end, or GM_PLAN_NONE
 * @error: receives the first fault
 *
 * Return: 0, -EINVAL for a fault, or -ENOMEM.
 */
int gm_plan_validate(const struct gm_plan_problem *problem, const uint64_t *offsets,
		     uint64_t capacity, struct gm_plan_error *error);

#endif
