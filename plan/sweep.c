// SPDX-License-Identifier: Apache-2.0
/*
 * Lazy best fit. An allocation that finds no free chunk does not grow the heap at once: its
 * offset stays open until it is freed, when it takes new space on top. The buffers that come
 * and go meanwhile are then not split up by it.
 */
#include <errno.h>
#include <stdlib.h>

#include "plan/chunks.h"
#include "plan/heuristics.h"

/* An event's value is twice its buffer's index, plus this for an allocation. */
#define ALLOCATION 1

struct heap {
	struct gm_plan_chunks chunks;
	uint64_t top;
};

static int allocate(struct heap *heap, const struct gm_plan_buffer *buffer, uint64_t *offset)
{
	struct gm_plan_range chunk, below, above;

	if (!gm_plan_chunks_take_best(&heap->chunks, buffer->size, buffer->alignment, &chunk) &&
	    !gm_plan_chunks_take_ending(&heap->chunks, heap->top, &chunk)) {
		*offset = GM_PLAN_NONE;
		return 0;
	}
	*offset = align_up(chunk.start, buffer->alignment);
	below = (struct gm_plan_range){ chunk.start, *offset };
	above.start = *offset + buffer->size;
	above.end = max64(chunk.end, above.start);
	heap->top = max64(heap->top, above.end);
	return gm_plan_chunks_put(&heap->chunks, below) ?: gm_plan_chunks_put(&heap->chunks, above);
}

static int release(struct heap *heap, const struct gm_plan_buffer *buffer, uint64_t *offset)
{
	uint64_t start = *offset;

	if (start == GM_PLAN_NONE) {
		start = heap->top;
		*offset = align_up(start, buffer->alignment);
		heap->top = *offset + buffer->size;
	}
	return gm_plan_chunks_put(&heap->chunks,
				  (struct gm_plan_range){ start, *offset + buffer->size });
}

static bool has_events(const struct gm_plan_buffer *buffer)
{
	return buffer->fixed == GM_PLAN_NONE && buffer->lower < buffer->upper;
}

/* Frees are listed first, so that they stay first among the events of one time. */
static size_t list_events(const struct gm_plan_problem *problem, struct gm_plan_keyed *events)
{
	const struct gm_plan_buffer *buffers = problem->buffers;
	size_t count = 0;

	for (uint32_t i = 0; i < problem->count; i++)
		if (has_events(&buffers[i]))
			events[count++] =
				(struct gm_plan_keyed){ time_key(buffers[i].upper), 2 * i };
	for (uint32_t i = 0; i < problem->count; i++)
		if (has_events(&buffers[i]))
			events[count++] = (struct gm_plan_keyed){ time_key(buffers[i].lower),
								  2 * i + ALLOCATION };
	return count;
}

static int sort_run(const struct gm_plan_problem *problem, struct gm_plan_keyed *run, size_t count)
{
	for (size_t i = 0; i < count; i++)
		run[i].key = run[i].value;
	if (gm_plan_sort(run, count))
		return -ENOMEM;
	for (size_t i = 0; i < count; i++)
		run[i].key = ~problem->buffers[run[i].value / 2].size;
	return gm_plan_sort(run, count);
}

static int sort_each_run(const struct gm_plan_problem *problem, struct gm_plan_keyed *events,
			 size_t count)
{
	for (size_t start = 0, end = 1; end <= count; end++) {
		if (end < count && !((events[end].value ^ events[start].value) & ALLOCATION))
			continue;
		if (sort_run(problem, events + start, end - start))
			return -ENOMEM;
		start = end;
	}
	return 0;
}

/* Places the buffers that need no search, and returns where the fixed ones end. */
static uint64_t place_settled(const struct gm_plan_problem *problem, uint64_t *offsets)
{
	uint64_t top = 0;

	for (uint32_t i = 0; i < problem->count; i++) {
		const struct gm_plan_buffer *buffer = &problem->buffers[i];

		offsets[i] = 0;
		if (buffer->fixed != GM_PLAN_NONE) {
			offsets[i] = buffer->fixed;
			top = max64(top, buffer->fixed + buffer->size);
		}
	}
	return top;
}

int gm_plan_sweep(const struct gm_plan_timeline *timeline, bool sort_runs, uint64_t *offsets)
{
	const struct gm_plan_problem *problem = timeline->problem;
	struct heap heap = { .chunks.unit = timeline->unit };
	struct gm_plan_keyed *events;
	size_t count;
	int ret;

	if (!GM_PLAN_ALLOC(events, 2 * problem->count))
		return -ENOMEM;
	heap.top = place_settled(problem, offsets);
	count = list_events(problem, events);
	ret = gm_plan_sort(events, count);
	if (!ret && sort_runs)
		ret = sort_each_run(problem, events, count);
	for (size_t i = 0; i < count && !ret; i++) {
		uint32_t index = events[i].value / 2;

		if (timeline->first_piece[index] == timeline->first_piece[index + 1])
			continue;
		if (events[i].value & ALLOCATION)
			ret = allocate(&heap, &problem->buffers[index], &offsets[index]);
		else
			ret = release(&heap, &problem->buffers[index], &offsets[index]);
	}
	gm_plan_chunks_destroy(&heap.chunks);
	free(events);
	return ret;
}
