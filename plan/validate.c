// SPDX-License-Identifier: Apache-2.0
/*
 * Checks a finished plan. So that a solver's bug cannot hide here too, this file uses nothing of
 * theirs: it cuts the buffers into rectangles by itself, and sweeps over them with libc's qsort()
 * and tsearch().
 */
#include <errno.h>
#include <inttypes.h>
#include <search.h>
#include <stdlib.h>

#include "plan/plan.h"

struct rectangle {
	int64_t lower, upper;
	uint64_t bottom, top;
	uint32_t buffer;
};

struct drawing {
	struct rectangle *rectangles;
	size_t count;
};

static int blame(struct gm_plan_error *error, uint32_t buffer)
{
	error->buffers[error->buffer_count++] = buffer;
	return -EINVAL;
}

static int check_buffer(const struct gm_plan_buffer *buffer, uint64_t offset, uint64_t capacity,
			struct gm_plan_error *error)
{
	if (offset == GM_PLAN_NONE)
		return gm_plan_fail(error, -EINVAL, "it has no offset");
	if (offset > GM_PLAN_MAX_BYTES - buffer->size)
		return gm_plan_fail(error, -EINVAL, "overflow: it ends past 2^63 - 1");
	if (buffer->fixed != GM_PLAN_NONE && offset != buffer->fixed)
		return gm_plan_fail(error, -EINVAL, "it is at %" PRIu64 " but is fixed at %" PRIu64,
				    offset, buffer->fixed);
	if (offset % buffer->alignment)
		return gm_plan_fail(error, -EINVAL,
				    "offset %" PRIu64 " breaks its alignment of %" PRIu64, offset,
				    buffer->alignment);
	if (offset + buffer->size > capacity)
		return gm_plan_fail(error, -EINVAL,
				    "it ends at %" PRIu64 ", past the capacity of %" PRIu64,
				    offset + buffer->size, capacity);
	return 0;
}

static void draw(struct drawing *drawing, struct rectangle rectangle)
{
	if (rectangle.lower < rectangle.upper && rectangle.bottom < rectangle.top)
		drawing->rectangles[drawing->count++] = rectangle;
}

static void draw_buffer(struct drawing *drawing, const struct gm_plan_buffer *buffer,
			uint32_t index, uint64_t offset)
{
	struct rectangle whole = { buffer->lower, 0, offset, offset + buffer->size, index };

	for (uint32_t i = 0; i < buffer->gap_count; i++) {
		const struct gm_plan_gap *gap = &buffer->gaps[i];

		whole.upper = gap->lower;
		draw(drawing, whole);
		draw(drawing, (struct rectangle){ gap->lower, gap->upper, offset + gap->from,
						  offset + gap->to, index });
		whole.lower = gap->upper;
	}
	whole.upper = buffer->upper;
	draw(drawing, whole);
}

static int compare_starts(const void *left, const void *right)
{
	const struct rectangle *a = left, *b = right;

	if (a->lower != b->lower)
		return a->lower < b->lower ? -1 : 1;
	return (a->buffer > b->buffer) - (a->buffer < b->buffer);
}

/* Ranges that share a byte compare equal, so a lookup finds whatever is in the way. */
static int compare_bytes(const void *left, const void *right)
{
	const struct rectangle *a = left, *b = right;

	return (a->bottom >= b->top) - (a->top <= b->bottom);
}

static int overlap(const struct rectangle *old, const struct rectangle *new,
		   struct gm_plan_error *error)
{
	gm_plan_fail(error, -EINVAL, "they overlap: both use offset %" PRIu64 " at time %" PRId64,
		     old->bottom > new->bottom ? old->bottom : new->bottom, new->lower);
	blame(error, old->buffer);
	return blame(error, new->buffer);
}

/* A rectangle that has ended stays in @tree until a later one needs its place. */
static int occupy(void **tree, const struct rectangle *new, struct gm_plan_error *error)
{
	for (;;) {
		const struct rectangle **node = tsearch(new, tree, compare_bytes);

		if (!node)
			return gm_plan_fail(error, -ENOMEM, "out of memory");
		if (*node == new)
			return 0;
		if ((*node)->upper > new->lower)
			return overlap(*node, new, error);
		tdelete(*node, tree, compare_bytes);
	}
}

static void keep(void *rectangle)
{
	(void)rectangle;
}

static int check_overlaps(struct drawing *drawing, struct gm_plan_error *error)
{
	void *tree = NULL;
	int ret = 0;

	qsort(drawing->rectangles, drawing->count, sizeof(*drawing->rectangles), compare_starts);
	for (size_t i = 0; i < drawing->count && !ret; i++)
		ret = occupy(&tree, &drawing->rectangles[i], error);
	tdestroy(tree, keep);
	return ret;
}

int gm_plan_validate(const struct gm_plan_problem *problem, const uint64_t *offsets,
		     uint64_t capacity, struct gm_plan_error *error)
{
	struct drawing drawing = { 0 };
	int ret;

	drawing.rectangles = calloc(2 * (size_t)problem->entries + 1, sizeof(*drawing.rectangles));
	if (!drawing.rectangles)
		return gm_plan_fail(error, -ENOMEM, "out of memory");
	for (uint32_t i = 0; i < problem->count; i++) {
		const struct gm_plan_buffer *buffer = &problem->buffers[i];
		uint64_t offset = offsets ? offsets[i] : buffer->fixed;

		if (!offsets && offset == GM_PLAN_NONE)
			continue;
		if (check_buffer(buffer, offset, capacity, error)) {
			ret = blame(error, i);
			goto free_drawing;
		}
		draw_buffer(&drawing, buffer, i, offset);
	}
	ret = check_overlaps(&drawing, error);
free_drawing:
	free(drawing.rectangles);
	return ret;
}
