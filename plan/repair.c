// SPDX-License-Identifier: Apache-2.0
/*
 * A window of time (in the ranks of timeline.h) becomes a small problem of its own for the exact
 * search. The buffers that lie wholly in it may move; those that reach in from outside are fixed
 * where they are. If the search fails, the window widens.
 */
#include "plan/repair.h"

#include <errno.h>
#include <stdlib.h>

#define BLOCK 256
#define FIRST_MARGIN 32
#define LAST_MARGIN 2048

struct repair {
	const struct gm_plan_timeline *timeline;
	struct gm_plan_attempt *attempt;
	uint64_t seed;
	uint32_t ranks;
	uint32_t *last_end; /* of the pieces that begin in each block of ranks */
};

struct window {
	uint32_t begin, end;
	struct gm_plan_problem problem; /* its times are the timeline's ranks */
	uint32_t *origin; /* each buffer's index in the whole problem */
};

static bool movable(const struct gm_plan_buffer *buffer)
{
	return buffer->fixed == GM_PLAN_NONE && !buffer->gap_count;
}

static int add_piece(const struct repair *repair, struct window *window,
		     const struct gm_plan_piece *piece)
{
	const struct gm_plan_buffer *whole = &repair->timeline->problem->buffers[piece->buffer];
	uint64_t offset = repair->attempt->offsets[piece->buffer];
	uint64_t capacity = repair->attempt->capacity;
	struct gm_plan_problem *problem = &window->problem;
	struct gm_plan_buffer buffer = *whole;

	if (!movable(whole) || piece->begin < window->begin || piece->end > window->end) {
		/*
		 * A piece above the capacity blocks nothing here, and is repaired in its own
		 * window.
		 */
		if (offset + piece->from >= capacity)
			return 0;
		buffer = (struct gm_plan_buffer){
			.size = min64(offset + piece->to, capacity) - (offset + piece->from),
			.alignment = repair->timeline->unit,
			.fixed = offset + piece->from,
		};
	}
	buffer.lower = piece->begin;
	buffer.upper = piece->end;
	if (GM_PLAN_GROW(problem->buffers, problem->count) ||
	    GM_PLAN_GROW(window->origin, problem->count))
		return -ENOMEM;
	window->origin[problem->count] = piece->buffer;
	problem->buffers[problem->count++] = buffer;
	return 0;
}

static int fill_window(const struct repair *repair, struct window *window)
{
	const struct gm_plan_timeline *timeline = repair->timeline;

	for (uint32_t block = 0; block <= window->end / BLOCK; block++) {
		uint32_t end = (uint32_t)min64((block + 1) * BLOCK, window->end);

		if (repair->last_end[block] <= window->begin)
			continue;
		for (uint32_t rank = block * BLOCK; rank < end; rank++) {
			const struct gm_plan_piece *piece =
				&timeline->pieces[timeline->piece_at[rank]];

			if (piece->begin == rank && piece->end > window->begin &&
			    add_piece(repair, window, piece))
				return -ENOMEM;
		}
	}
	repair->attempt->work += window->end / BLOCK;
	return 0;
}

static int search_window(struct repair *repair, const struct window *window)
{
	struct gm_plan_attempt attempt = *repair->attempt;
	int verdict;

	if (!GM_PLAN_ALLOC(attempt.offsets, window->problem.count))
		return -ENOMEM;
	verdict = gm_plan_search_briefly(&window->problem, &attempt, repair->seed++);
	for (uint32_t i = 0; i < window->problem.count && verdict == GM_PLAN_FOUND; i++)
		if (movable(&window->problem.buffers[i]))
			repair->attempt->offsets[window->origin[i]] = attempt.offsets[i];
	repair->attempt->work = attempt.work;
	free(attempt.offsets);
	return verdict;
}

static int try_window(struct repair *repair, const struct gm_plan_piece *piece, uint32_t margin)
{
	struct window window = {
		.begin = piece->begin > margin ? piece->begin - margin : 0,
		.end = (uint32_t)min64(piece->end + margin, repair->ranks - 1),
	};
	int verdict = fill_window(repair, &window) ?: search_window(repair, &window);

	gm_plan_problem_destroy(&window.problem);
	free(window.origin);
	return verdict;
}

static int lower_piece(struct repair *repair, const struct gm_plan_piece *piece)
{
	const struct gm_plan_buffer *buffer = &repair->timeline->problem->buffers[piece->buffer];
	const struct gm_plan_attempt *attempt = repair->attempt;
	int verdict = GM_PLAN_UNDECIDED;

	if (attempt->offsets[piece->buffer] + buffer->size <= attempt->capacity)
		return GM_PLAN_FOUND;
	for (uint32_t margin = FIRST_MARGIN; margin <= LAST_MARGIN && !verdict; margin *= 4) {
		if (!movable(buffer) || attempt->stop->requested(attempt->stop->data))
			break;
		verdict = try_window(repair, piece, margin);
	}
	return verdict;
}

int gm_plan_repair(const struct gm_plan_timeline *timeline, struct gm_plan_attempt *attempt,
		   uint64_t seed)
{
	struct repair repair = { timeline, attempt, seed, 2 * timeline->piece_count, NULL };
	int verdict = GM_PLAN_FOUND;

	if (!GM_PLAN_ALLOC(repair.last_end, repair.ranks / BLOCK + 1))
		return -ENOMEM;
	for (uint32_t i = 0; i < timeline->piece_count; i++) {
		uint32_t *last_end = &repair.last_end[timeline->pieces[i].begin / BLOCK];

		*last_end = (uint32_t)max64(*last_end, timeline->pieces[i].end);
	}
	attempt->work += repair.ranks;
	for (uint32_t i = 0; i < timeline->piece_count && verdict == GM_PLAN_FOUND; i++)
		verdict = lower_piece(&repair, &timeline->pieces[i]);
	free(repair.last_end);
	return verdict;
}
