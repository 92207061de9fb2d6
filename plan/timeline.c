// SPDX-License-Identifier: Apache-2.0
#include "plan/timeline.h"

#include <errno.h>
#include <stdlib.h>

#include "plan/util.h"

/* The ends come first in the array, so the stable sort leaves them first at each time. */
struct events {
	struct gm_plan_keyed *ends, *begins;
};

static void add_piece(struct gm_plan_timeline *timeline, struct events *events, uint32_t buffer,
		      struct gm_plan_gap part)
{
	uint32_t index = timeline->piece_count;

	if (part.lower == part.upper || part.from == part.to)
		return;
	timeline->piece_count++;
	if (!events)
		return;
	timeline->pieces[index] =
		(struct gm_plan_piece){ .from = part.from, .to = part.to, .buffer = buffer };
	events->ends[index] = (struct gm_plan_keyed){ time_key(part.upper), 2 * index };
	events->begins[index] = (struct gm_plan_keyed){ time_key(part.lower), 2 * index + 1 };
}

/* Without @events, only counts the pieces. */
static void cut_buffers(struct gm_plan_timeline *timeline, struct events *events)
{
	const struct gm_plan_problem *problem = timeline->problem;

	timeline->piece_count = 0;
	for (uint32_t i = 0; i < problem->count; i++) {
		const struct gm_plan_buffer *buffer = &problem->buffers[i];
		struct gm_plan_gap whole = { .lower = buffer->lower, .to = buffer->size };

		for (uint32_t gap = 0; gap < buffer->gap_count; gap++) {
			whole.upper = buffer->gaps[gap].lower;
			add_piece(timeline, events, i, whole);
			add_piece(timeline, events, i, buffer->gaps[gap]);
			whole.lower = buffer->gaps[gap].upper;
		}
		whole.upper = buffer->upper;
		add_piece(timeline, events, i, whole);
		timeline->first_piece[i + 1] = timeline->piece_count;
	}
}

static int rank_pieces(struct gm_plan_timeline *timeline)
{
	uint32_t ranks = 2 * timeline->piece_count;
	struct events events;
	int ret;

	if (!GM_PLAN_ALLOC(events.ends, ranks))
		return -ENOMEM;
	events.begins = events.ends + timeline->piece_count;
	cut_buffers(timeline, &events);
	ret = gm_plan_sort(events.ends, ranks);
	for (uint32_t rank = 0; rank < ranks && !ret; rank++) {
		uint32_t event = events.ends[rank].value;
		struct gm_plan_piece *piece = &timeline->pieces[event / 2];

		*(event % 2 ? &piece->begin : &piece->end) = rank;
		timeline->piece_at[rank] = event / 2;
	}
	free(events.ends);
	return ret;
}

static uint64_t find_unit(const struct gm_plan_timeline *timeline)
{
	uint64_t unit = 0;

	for (uint32_t i = 0; i < timeline->piece_count && unit != 1; i++) {
		const struct gm_plan_piece *piece = &timeline->pieces[i];

		unit = gcd64(unit, timeline->problem->buffers[piece->buffer].alignment);
		unit = gcd64(piece->from, unit);
	}
	return unit ?: 1;
}

static uint64_t find_grain(const struct gm_plan_timeline *timeline)
{
	const struct gm_plan_buffer *buffers = timeline->problem->buffers;
	uint64_t grain = 0, before;

	for (uint32_t i = 0; i < timeline->piece_count && grain != 1; i++) {
		const struct gm_plan_piece *piece = &timeline->pieces[i];

		grain = gcd64(grain, gcd64(piece->from, align_up(piece->to, timeline->unit)));
		if (buffers[piece->buffer].fixed != GM_PLAN_NONE)
			grain = gcd64(grain, buffers[piece->buffer].fixed);
	}
	/* An alignment that divides the grain adds no padding; any other shrinks the grain. */
	do {
		before = grain;
		for (uint32_t i = 0; i < timeline->piece_count && grain != 1; i++) {
			uint64_t alignment = buffers[timeline->pieces[i].buffer].alignment;

			if (grain % alignment)
				grain = gcd64(grain, alignment);
		}
	} while (grain != before);
	return grain ?: 1;
}

/* The most bytes live at once, if pieces are padded to @unit but the topmost need not be. */
static uint64_t peak_load(const struct gm_plan_timeline *timeline, uint64_t unit)
{
	uint64_t load = 0, peak = 0, padding = 0;
	uint32_t peak_rank = 0;

	for (uint32_t rank = 0; rank < 2 * timeline->piece_count; rank++) {
		const struct gm_plan_piece *piece = &timeline->pieces[timeline->piece_at[rank]];
		uint64_t size = align_up(piece->to, unit) - piece->from;

		load += piece->begin == rank ? size : -size;
		if (load > peak) {
			peak = load;
			peak_rank = rank;
		}
	}
	for (uint32_t i = 0; i < timeline->piece_count; i++) {
		const struct gm_plan_piece *piece = &timeline->pieces[i];

		if (piece->begin <= peak_rank && peak_rank < piece->end)
			padding = max64(padding, align_up(piece->to, unit) - piece->to);
	}
	return peak - padding;
}

static uint64_t find_lower_bound(const struct gm_plan_timeline *timeline)
{
	uint64_t bound = peak_load(timeline, timeline->unit);

	/* The heap holds the whole of every buffer, even of one that is never live. */
	for (uint32_t i = 0; i < timeline->problem->count; i++) {
		const struct gm_plan_buffer *buffer = &timeline->problem->buffers[i];
		uint64_t offset = buffer->fixed == GM_PLAN_NONE ? 0 : buffer->fixed;

		bound = max64(bound, offset + buffer->size);
	}
	return timeline->unit == 1 ? bound : max64(bound, peak_load(timeline, 1));
}

int gm_plan_timeline_init(struct gm_plan_timeline *timeline, const struct gm_plan_problem *problem)
{
	*timeline = (struct gm_plan_timeline){ .problem = problem };
	if (!GM_PLAN_ALLOC(timeline->first_piece, problem->count + 1))
		return -ENOMEM;
	cut_buffers(timeline, NULL);
	if (!GM_PLAN_ALLOC(timeline->pieces, timeline->piece_count) ||
	    !GM_PLAN_ALLOC(timeline->piece_at, 2 * timeline->piece_count) || rank_pieces(timeline))
		return -ENOMEM;
	timeline->unit = find_unit(timeline);
	timeline->grain = find_grain(timeline);
	timeline->lower_bound = find_lower_bound(timeline);
	return 0;
}

void gm_plan_timeline_destroy(struct gm_plan_timeline *timeline)
{
	free(timeline->pieces);
	free(timeline->first_piece);
	free(timeline->piece_at);
}
