// SPDX-License-Identifier: Apache-2.0
#include "plan/skyline.h"

#include <errno.h>
#include <stdlib.h>

/* How many sections a check looks at on each side. A lower value only prunes less. */
#define MAX_BASIN 256

static struct gm_plan_item make_item(const struct gm_plan_timeline *timeline, uint32_t index)
{
	const struct gm_plan_piece *piece = &timeline->pieces[index];
	const struct gm_plan_buffer *buffer = &timeline->problem->buffers[piece->buffer];
	const uint32_t *pieces = &timeline->first_piece[piece->buffer];
	bool linked = buffer->fixed == GM_PLAN_NONE && (pieces[1] - pieces[0] > 1 || piece->from);

	return (struct gm_plan_item){
		.size = align_up(piece->to, timeline->unit) - piece->from,
		.from = piece->from,
		.reach = buffer->size - piece->from,
		.buffer = piece->buffer,
		.linked = linked,
		.plain = !linked && buffer->fixed == GM_PLAN_NONE && piece->to == buffer->size &&
			 timeline->grain % buffer->alignment == 0,
	};
}

/* A new section starts wherever a piece begins after another has ended. */
static void cut_sections(struct gm_plan_skyline *skyline)
{
	const struct gm_plan_timeline *timeline = skyline->timeline;
	uint32_t begun = 0, ended = 0, count = 0;
	bool falling = true;

	for (uint32_t rank = 0; rank < 2 * timeline->piece_count; rank++) {
		uint32_t piece = timeline->piece_at[rank];
		bool begins = timeline->pieces[piece].begin == rank;

		if (begins && falling) {
			skyline->starting[count] = begun;
			skyline->ending[count++] = ended;
		}
		falling = !begins;
		if (begins) {
			skyline->item_of[piece] = begun;
			skyline->items[begun] = make_item(timeline, piece);
			skyline->items[begun++].span.first = count - 1;
		} else {
			skyline->by_end[ended++] = skyline->item_of[piece];
			skyline->items[skyline->item_of[piece]].span.end = count;
		}
	}
	skyline->starting[count] = skyline->ending[count] = skyline->item_count;
	skyline->section_count = count;
}

static uint64_t hash_item(const struct gm_plan_item *item, uint32_t index)
{
	if (!item->plain)
		return mix64(index);
	return mix64(mix64(item->reach) ^ ((uint64_t)item->span.first << 32 | item->span.end));
}

/* Notes each item where it starts and ends, then takes running sums. */
static void load_sections(struct gm_plan_skyline *skyline)
{
	struct gm_plan_section *sections = skyline->sections;

	for (uint32_t i = 0; i < skyline->item_count; i++) {
		struct gm_plan_item *item = &skyline->items[i];

		item->hash = hash_item(item, i);
		sections[item->span.first].load += item->size;
		sections[item->span.end].load -= item->size;
		sections[item->span.first].items_hash += item->hash;
		sections[item->span.end].items_hash -= item->hash;
		sections[item->span.first + 1].crossing++;
		sections[item->span.end].crossing--;
	}
	for (uint32_t i = 0; i < skyline->section_count; i++) {
		sections[i].closed_at = GM_PLAN_NONE;
		sections[i + 1].load += sections[i].load;
		sections[i + 1].items_hash += sections[i].items_hash;
		sections[i + 1].crossing += sections[i].crossing;
	}
}

static int classify_items(struct gm_plan_skyline *skyline)
{
	skyline->plain = true;
	for (uint32_t i = 0; i < skyline->item_count; i++) {
		const struct gm_plan_item *item = &skyline->items[i];
		uint64_t offset = skyline->offsets[item->buffer];

		skyline->plain &= item->plain;
		skyline->raised |= item->linked && item->from;
		if (item->linked)
			skyline->linked[skyline->linked_count++] = i;
		if (offset != GM_PLAN_NONE)
			skyline->fixed[skyline->fixed_count++] =
				(struct gm_plan_keyed){ offset + item->from, i };
	}
	return gm_plan_sort(skyline->fixed, skyline->fixed_count);
}

int gm_plan_skyline_init(struct gm_plan_skyline *skyline, const struct gm_plan_timeline *timeline)
{
	const struct gm_plan_problem *problem = timeline->problem;
	uint32_t count = timeline->piece_count;

	*skyline = (struct gm_plan_skyline){ .timeline = timeline, .item_count = count };
	if (!GM_PLAN_ALLOC(skyline->items, count) || !GM_PLAN_ALLOC(skyline->by_end, count) ||
	    !GM_PLAN_ALLOC(skyline->starting, count + 1) ||
	    !GM_PLAN_ALLOC(skyline->ending, count + 1) || !GM_PLAN_ALLOC(skyline->item_of, count) ||
	    !GM_PLAN_ALLOC(skyline->fixed, count) || !GM_PLAN_ALLOC(skyline->linked, count) ||
	    !GM_PLAN_ALLOC(skyline->offsets, problem->count) ||
	    !GM_PLAN_ALLOC(skyline->scratch, MAX_BASIN + 1))
		return -ENOMEM;
	cut_sections(skyline);
	if (!GM_PLAN_ALLOC(skyline->sections, skyline->section_count + 1))
		return -ENOMEM;
	load_sections(skyline);

	for (uint32_t i = 0; i < problem->count; i++)
		skyline->offsets[i] = problem->buffers[i].fixed;
	return classify_items(skyline);
}

void gm_plan_skyline_destroy(struct gm_plan_skyline *skyline)
{
	free(skyline->items);
	free(skyline->sections);
	free(skyline->starting);
	free(skyline->by_end);
	free(skyline->ending);
	free(skyline->item_of);
	free(skyline->fixed);
	free(skyline->linked);
	free(skyline->offsets);
	free(skyline->scratch);
}

/* Piece @n of @item's buffer, or NULL past the last. */
static const struct gm_plan_item *sibling_of(const struct gm_plan_skyline *skyline,
					     const struct gm_plan_item *item, uint32_t n)
{
	const uint32_t *pieces = &skyline->timeline->first_piece[item->buffer];

	return pieces[0] + n < pieces[1] ? &skyline->items[skyline->item_of[pieces[0] + n]] : NULL;
}

uint64_t gm_plan_skyline_earliest(const struct gm_plan_skyline *skyline,
				  const struct gm_plan_item *item, uint64_t floor)
{
	uint64_t offset = skyline->offsets[item->buffer];
	const struct gm_plan_item *sibling;

	if (offset != GM_PLAN_NONE)
		return offset + item->from;
	offset = floor - min64(floor, item->from);
	for (uint32_t n = 0; item->linked && (sibling = sibling_of(skyline, item, n)); n++) {
		for (uint32_t i = sibling->span.first; i < sibling->span.end; i++) {
			floor = skyline->sections[i].floor;
			offset = max64(offset, floor - min64(floor, sibling->from));
		}
	}
	return align_up(offset, skyline->timeline->problem->buffers[item->buffer].alignment) +
	       item->from;
}

uint64_t gm_plan_skyline_lid(struct gm_plan_skyline *skyline, const struct gm_plan_item *item)
{
	const struct gm_plan_keyed *fixed = skyline->fixed;
	uint64_t floor = skyline->sections[item->span.first].floor;
	uint32_t at = 0;

	for (uint32_t high = skyline->fixed_count; at < high;) {
		uint32_t middle = (at + high) / 2;

		if (fixed[middle].key < floor)
			at = middle + 1;
		else
			high = middle;
	}
	for (; at < skyline->fixed_count && fixed[at].key <= floor + item->size; at++) {
		const struct gm_plan_item *other = &skyline->items[fixed[at].value];

		skyline->work++;
		if (other != item && gm_plan_spans_meet(other->span, item->span))
			return fixed[at].key;
	}
	return GM_PLAN_NONE;
}

uint64_t gm_plan_skyline_next_level(struct gm_plan_skyline *skyline, uint64_t floor)
{
	uint64_t next = GM_PLAN_NONE;

	skyline->work += skyline->section_count + skyline->item_count;
	for (uint32_t i = 0; i < skyline->section_count; i++)
		if (skyline->sections[i].floor > floor)
			next = min64(next, skyline->sections[i].floor);
	for (uint32_t i = 0; i < skyline->item_count; i++) {
		const struct gm_plan_item *item = &skyline->items[i];
		uint64_t level = item->placed ? 0 : gm_plan_skyline_earliest(skyline, item, floor);

		if (level > floor)
			next = min64(next, level);
	}
	return next;
}

/* @sign is 1 to take the item off the load, and -1 to put it back. */
static void move_item(struct gm_plan_skyline *skyline, struct gm_plan_item *item, int sign)
{
	struct gm_plan_section *section = &skyline->sections[item->span.first];
	struct gm_plan_section *end = &skyline->sections[item->span.end];
	uint64_t size = sign * item->size, hash = sign * item->hash;

	item->placed = sign > 0;
	skyline->placed_count += sign;
	skyline->work += end - section;
	for (section->crossing += sign; section < end; section++) {
		section->floor += size;
		section->load -= size;
		section->items_hash -= hash;
		section->crossing -= sign;
	}
}

/* The first piece to be placed settles where its buffer's other pieces must go. */
void gm_plan_skyline_place(struct gm_plan_skyline *skyline, struct gm_plan_item *item)
{
	skyline->offsets[item->buffer] = skyline->sections[item->span.first].floor - item->from;
	move_item(skyline, item, 1);
}

void gm_plan_skyline_unplace(struct gm_plan_skyline *skyline, struct gm_plan_item *item)
{
	const struct gm_plan_item *sibling;

	move_item(skyline, item, -1);
	for (uint32_t n = 0; item->linked && (sibling = sibling_of(skyline, item, n)); n++)
		if (sibling->placed)
			return;
	skyline->offsets[item->buffer] =
		item->plain ? GM_PLAN_NONE :
			      skyline->timeline->problem->buffers[item->buffer].fixed;
}

void gm_plan_skyline_set_floor(struct gm_plan_skyline *skyline, struct gm_plan_span span,
			       uint64_t floor)
{
	skyline->work += span.end - span.first;
	for (uint32_t i = span.first; i < span.end; i++)
		skyline->sections[i].floor = floor;
}

/* A dip in the skyline beside a raised span. Its sections are numbered outwards from the span. */
struct basin {
	uint32_t origin;
	int step;
	uint32_t width;
	uint64_t *inside; /* the change, from each section to the next, in load that stays within */
};

/* Extend the basin by one section, and add the items that now lie wholly within it. */
static void widen(struct gm_plan_skyline *skyline, struct basin *basin)
{
	uint32_t section = basin->origin + basin->step * basin->width++;
	const uint32_t *index = basin->step > 0 ? skyline->ending : skyline->starting;
	uint64_t total = 0;

	for (uint32_t i = index[section]; i < index[section + 1]; i++) {
		const struct gm_plan_item *item =
			&skyline->items[basin->step > 0 ? skyline->by_end[i] : i];
		uint32_t near = basin->step > 0 ? item->span.first - basin->origin :
						  basin->origin - (item->span.end - 1);

		if (!item->placed && near < basin->width) {
			basin->inside[near] += item->size;
			total += item->size;
		}
	}
	basin->inside[basin->width] = -total;
	skyline->work += 1 + index[section + 1] - index[section];
}

/* Whatever does not lie wholly within a basin must go above its rim. */
static bool fits_above(struct gm_plan_skyline *skyline, const struct basin *basin, uint64_t rim)
{
	const struct gm_plan_section *section = &skyline->sections[basin->origin];
	uint64_t inside = 0;

	skyline->work += basin->width / 2;
	for (uint32_t i = 0; i < basin->width; i++) {
		inside += basin->inside[i];
		if (rim + section[basin->step * (int)i].load - inside > skyline->ceiling)
			return false;
	}
	return true;
}

/* Scan outwards from a wall of @height at @from, checking a basin at each new high point. */
static bool check_side(struct gm_plan_skyline *skyline, uint32_t from, int step, uint64_t height,
		       struct gm_plan_span *reason)
{
	struct basin basin = { .origin = from + step, .step = step, .inside = skyline->scratch };
	const struct gm_plan_section *sections = skyline->sections;
	uint64_t highest = 0, heaviest = 0;

	basin.inside[0] = 0;
	for (uint32_t at = from; basin.width < MAX_BASIN; at += step) {
		bool joined = sections[at + (step > 0)].crossing;
		uint64_t rim = joined ? min64(sections[at + step].floor, height) : height;

		if (rim > highest && rim + heaviest > skyline->ceiling &&
		    !fits_above(skyline, &basin, rim)) {
			at += joined ? step : 0;
			*reason = (struct gm_plan_span){ min64(from, at), max64(from, at) + 1 };
			return false;
		}
		if (rim == height)
			break;
		highest = max64(highest, rim);
		heaviest = max64(heaviest, sections[at + step].load);
		widen(skyline, &basin);
	}
	return true;
}

bool gm_plan_skyline_check(struct gm_plan_skyline *skyline, struct gm_plan_span span,
			   struct gm_plan_span *reason)
{
	uint64_t height = skyline->sections[span.first].floor;

	skyline->work += skyline->linked_count;
	for (uint32_t i = 0; i < skyline->linked_count; i++) {
		const struct gm_plan_item *item = &skyline->items[skyline->linked[i]];

		if (!item->placed && gm_plan_spans_meet(item->span, span) &&
		    skyline->offsets[item->buffer] != GM_PLAN_NONE &&
		    skyline->offsets[item->buffer] + item->from < height) {
			*reason = span;
			return false;
		}
	}
	return check_side(skyline, span.first, -1, height, reason) &&
	       check_side(skyline, span.end - 1, 1, height, reason);
}

uint64_t gm_plan_skyline_hash(struct gm_plan_skyline *skyline, struct gm_plan_span span)
{
	uint64_t hash = mix64((uint64_t)span.first << 32 | span.end);

	skyline->work += span.end - span.first;
	for (uint32_t i = span.first; i < span.end; i++) {
		const struct gm_plan_section *section = &skyline->sections[i];
		uint64_t floor = 2 * section->floor + (section->closed_at == section->floor);

		hash += mix64(section->items_hash + floor + i * UINT64_C(0x9fb21c651e98df25));
	}
	return hash;
}
