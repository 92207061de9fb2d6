// SPDX-License-Identifier: Apache-2.0
/* Builds a problem, and refuses input that the solvers cannot handle. */
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plan/plan.h"
#include "plan/util.h"

int gm_plan_fail(struct gm_plan_error *error, int code, const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(error->text, sizeof(error->text), format, args);
	va_end(args);
	error->buffer_count = 0;
	return code;
}

static int check_bytes(const struct gm_plan_problem *problem, uint64_t more,
		       struct gm_plan_error *error)
{
	if (more <= GM_PLAN_MAX_BYTES - problem->total - problem->highest_fixed)
		return 0;
	return gm_plan_fail(error, -EOVERFLOW,
			    "overflow: sizes, alignments and offsets add up to more than 2^63 - 1");
}

static int check_entries(const struct gm_plan_problem *problem, struct gm_plan_error *error)
{
	if (problem->entries < GM_PLAN_MAX_ENTRIES)
		return 0;
	return gm_plan_fail(error, -E2BIG, "more than the limit of %d buffers and gaps",
			    GM_PLAN_MAX_ENTRIES);
}

static int check_aligned(uint64_t offset, uint64_t alignment, struct gm_plan_error *error)
{
	if (offset == GM_PLAN_NONE || offset % alignment == 0)
		return 0;
	return gm_plan_fail(error, -EINVAL,
			    "offset %" PRIu64 " is not a multiple of the alignment, %" PRIu64,
			    offset, alignment);
}

int gm_plan_problem_add(struct gm_plan_problem *problem, int64_t lower, int64_t upper,
			uint64_t size, struct gm_plan_error *error)
{
	int ret;

	if (upper < lower)
		return gm_plan_fail(error, -EINVAL,
				    "upper (%" PRId64 ") is below lower (%" PRId64 ")", upper,
				    lower);
	ret = check_entries(problem, error) ?: check_bytes(problem, size, error);
	if (ret)
		return ret;
	if (GM_PLAN_GROW(problem->buffers, problem->count))
		return gm_plan_fail(error, -ENOMEM, "out of memory");
	problem->buffers[problem->count++] = (struct gm_plan_buffer){
		.lower = lower,
		.upper = upper,
		.size = size,
		.alignment = 1,
		.fixed = GM_PLAN_NONE,
	};
	problem->entries++;
	problem->total += size;
	return 0;
}

int gm_plan_problem_align(struct gm_plan_problem *problem, uint32_t index, uint64_t alignment,
			  struct gm_plan_error *error)
{
	struct gm_plan_buffer *buffer = &problem->buffers[index];
	uint64_t both;
	int ret;

	if (!alignment)
		return gm_plan_fail(error, -EINVAL, "the alignment must be at least 1");
	if (__builtin_mul_overflow(alignment / gcd64(buffer->alignment, alignment),
				   buffer->alignment, &both))
		return gm_plan_fail(error, -EOVERFLOW,
				    "overflow: no offset satisfies both alignments");
	ret = check_bytes(problem, both - buffer->alignment, error) ?:
		      check_aligned(buffer->fixed, both, error);
	if (ret)
		return ret;
	problem->total += both - buffer->alignment;
	buffer->alignment = both;
	return 0;
}

int gm_plan_problem_fix(struct gm_plan_problem *problem, uint32_t index, uint64_t offset,
			struct gm_plan_error *error)
{
	struct gm_plan_buffer *buffer = &problem->buffers[index];
	uint64_t highest = max64(problem->highest_fixed, offset);
	int ret;

	ret = check_bytes(problem, highest - problem->highest_fixed, error) ?:
		      check_aligned(offset, buffer->alignment, error);
	if (ret)
		return ret;
	problem->highest_fixed = highest;
	buffer->fixed = offset;
	return 0;
}

static int bad_gap(const struct gm_plan_gap *gap, const char *why, struct gm_plan_error *error)
{
	return gm_plan_fail(error, -EINVAL, "the gap [%" PRId64 ", %" PRId64 ") %s", gap->lower,
			    gap->upper, why);
}

int gm_plan_problem_add_gap(struct gm_plan_problem *problem, uint32_t index,
			    const struct gm_plan_gap *gap, struct gm_plan_error *error)
{
	struct gm_plan_buffer *buffer = &problem->buffers[index];
	uint32_t at = buffer->gap_count;

	if (gap->upper < gap->lower)
		return bad_gap(gap, "ends before it starts", error);
	if (gap->lower < buffer->lower || gap->upper > buffer->upper)
		return bad_gap(gap, "is outside the buffer's lifetime", error);
	if (gap->to < gap->from || gap->to > buffer->size)
		return bad_gap(gap, "has a window that is not a range of the buffer's bytes",
			       error);
	if (gap->lower == gap->upper)
		return 0;

	while (at && buffer->gaps[at - 1].lower >= gap->upper)
		at--;
	if (at && buffer->gaps[at - 1].upper > gap->lower)
		return bad_gap(gap, "overlaps another gap", error);
	if (buffer->gap_count == GM_PLAN_MAX_GAPS)
		return gm_plan_fail(error, -E2BIG, "more than the limit of %d gaps in one buffer",
				    GM_PLAN_MAX_GAPS);
	if (check_entries(problem, error))
		return -E2BIG;
	if (GM_PLAN_GROW(buffer->gaps, buffer->gap_count))
		return gm_plan_fail(error, -ENOMEM, "out of memory");
	memmove(&buffer->gaps[at + 1], &buffer->gaps[at], (buffer->gap_count - at) * sizeof(*gap));
	buffer->gaps[at] = *gap;
	buffer->gap_count++;
	problem->entries++;
	return 0;
}

void gm_plan_problem_destroy(struct gm_plan_problem *problem)
{
	for (uint32_t i = 0; i < problem->count; i++)
		free(problem->buffers[i].gaps);
	free(problem->buffers);
	*problem = (struct gm_plan_problem){ 0 };
}
