// SPDX-License-Identifier: Apache-2.0
#include "plan/valley.h"

#include "plan/util.h"

static bool continues(const struct gm_plan_section *section)
{
	return section->crossing && section->floor == section[-1].floor;
}

uint32_t gm_plan_valley_start(const struct gm_plan_skyline *skyline, uint32_t section)
{
	while (continues(&skyline->sections[section]))
		section--;
	return section;
}

bool gm_plan_valley_find(struct gm_plan_valley *valley, const struct gm_plan_skyline *skyline,
			 uint32_t first)
{
	const struct gm_plan_section *sections = skyline->sections;
	uint32_t end = first + 1;

	while (continues(&sections[end]))
		end++;
	valley->span = valley->walled = (struct gm_plan_span){ first, end };
	valley->floor = sections[first].floor;
	valley->wall = GM_PLAN_NONE;
	if (sections[first].crossing)
		valley->wall = sections[--valley->walled.first].floor;
	if (sections[end].crossing)
		valley->wall = min64(valley->wall, sections[valley->walled.end++].floor);
	return valley->wall > valley->floor && sections[first].load;
}

static bool lies_in(const struct gm_plan_item *item, const struct gm_plan_valley *valley)
{
	return !item->placed && item->span.end <= valley->span.end;
}

static uint64_t lowest_level(const struct gm_plan_valley *valley, struct gm_plan_skyline *skyline,
			     const struct gm_plan_item *item)
{
	return item->plain ? valley->floor : gm_plan_skyline_earliest(skyline, item, valley->floor);
}

/* Return: a level that nothing starts below in a section whose floor stays empty. */
static uint64_t list_candidates(struct gm_plan_valley *valley, struct gm_plan_skyline *skyline)
{
	uint32_t first = skyline->starting[valley->span.first];
	uint32_t end = skyline->starting[valley->span.end];
	uint64_t next = valley->wall;

	skyline->work += end - first;
	for (uint32_t i = first; i < end; i++) {
		const struct gm_plan_item *item = &skyline->items[i];
		uint64_t level;

		if (!lies_in(item, valley))
			continue;
		level = lowest_level(valley, skyline, item);
		if (level < valley->floor || level + item->reach > skyline->capacity)
			valley->hopeless = true;
		if (item->linked)
			next = min64(next, max64(level, valley->floor + 1));
		if (level > valley->floor) {
			next = min64(next, level);
		} else if (valley->cells[item->span.first].next_closed >= item->span.end &&
			   (!skyline->fixed_count ||
			    gm_plan_skyline_lid(skyline, item) >= level + item->size)) {
			next = min64(next, level + item->size);
			valley->candidates[valley->candidate_count++] = i;
		}
	}
	return next;
}

/*
 * The floor must be covered from wall to wall, by candidates side by side and by sections that
 * can afford to stay empty. This finds the points that such a cover can reach from either wall.
 */
static void trace_covers(struct gm_plan_valley *valley, const struct gm_plan_item *items)
{
	struct gm_plan_cell *cells = valley->cells;
	uint32_t next = 0;

	cells[valley->span.first].from_left = true;
	for (uint32_t at = valley->span.first; at < valley->span.end; at++) {
		cells[at + 1].from_left |= cells[at].from_left && cells[at].may_stay_empty;
		for (; next < valley->candidate_count &&
		       items[valley->candidates[next]].span.first == at;
		     next++)
			cells[items[valley->candidates[next]].span.end].from_left |=
				cells[at].from_left;
	}
	cells[valley->span.end].from_right = true;
	for (uint32_t at = valley->span.end; at-- > valley->span.first;) {
		cells[at].from_right = cells[at + 1].from_right && cells[at].may_stay_empty;
		for (; next && items[valley->candidates[next - 1]].span.first == at; next--)
			cells[at].from_right |=
				cells[items[valley->candidates[next - 1]].span.end].from_right;
	}
}

/* Keeps only the choices that are part of some cover, and counts them. */
static void keep_covers(struct gm_plan_valley *valley, const struct gm_plan_item *items)
{
	struct gm_plan_cell *cells = valley->cells;
	uint32_t kept = 0;

	for (uint32_t i = 0; i < valley->candidate_count; i++) {
		struct gm_plan_span span = items[valley->candidates[i]].span;

		if (!cells[span.first].from_left || !cells[span.end].from_right)
			continue;
		valley->candidates[kept++] = valley->candidates[i];
		cells[span.first].candidates++;
		cells[span.end].candidates--;
	}
	valley->candidate_count = kept;
	for (uint32_t at = valley->span.first; at < valley->span.end; at++) {
		cells[at + 1].candidates += cells[at].candidates;
		cells[at].may_stay_empty &= cells[at].from_left && cells[at + 1].from_right;
	}
	valley->hopeless |= !cells[valley->span.end].from_left;
}

void gm_plan_valley_survey(struct gm_plan_valley *valley, struct gm_plan_skyline *skyline)
{
	const struct gm_plan_section *sections = skyline->sections;
	uint32_t closed = valley->span.end;
	uint64_t next;

	valley->hopeless = false;
	valley->candidate_count = 0;
	valley->cells[closed] = (struct gm_plan_cell){ 0 };
	for (uint32_t at = valley->span.end; at-- > valley->span.first;) {
		if (sections[at].closed_at == valley->floor)
			closed = at;
		valley->cells[at] = (struct gm_plan_cell){ .next_closed = closed };
	}
	next = min64(list_candidates(valley, skyline), skyline->ceiling);
	for (uint32_t at = valley->span.first; at < valley->span.end; at++)
		valley->cells[at].may_stay_empty = sections[at].load <= skyline->ceiling - next;
	trace_covers(valley, skyline->items);
	keep_covers(valley, skyline->items);
	skyline->work += 3 * (valley->span.end - valley->span.first + valley->candidate_count);
}

uint64_t gm_plan_valley_next_floor(const struct gm_plan_valley *valley,
				   struct gm_plan_skyline *skyline, uint64_t limit)
{
	uint64_t next = valley->wall, first_top = GM_PLAN_NONE;
	uint32_t end = skyline->starting[valley->span.end];

	for (uint32_t i = skyline->starting[valley->span.first]; i < end; i++) {
		const struct gm_plan_item *item = &skyline->items[i];
		uint64_t level;

		if (!lies_in(item, valley))
			continue;
		level = lowest_level(valley, skyline, item);
		if (level > valley->floor)
			next = min64(next, level);
		else if (skyline->offsets[item->buffer] != GM_PLAN_NONE)
			return GM_PLAN_NONE;
		if (item->linked)
			next = min64(next, limit);
		else
			first_top = min64(first_top, level + item->size);
	}
	/* If an item fits in the space to be wasted, a plan with it there is at least as good. */
	if (first_top <= next)
		return GM_PLAN_NONE;
	for (uint32_t at = valley->span.first; at < valley->span.end; at++)
		if (next + skyline->sections[at].load > skyline->ceiling)
			return GM_PLAN_NONE;
	return next;
}
