// SPDX-License-Identifier: Apache-2.0
/*
 * The search decides first where it is likeliest to fail, so that it fails early. It tries first
 * the items that are hardest to place later: long ones, large ones, and those that dead ends have
 * shown to be left too late. No one mix of these suits every problem, so each attempt draws its
 * own, each weight from 0 up to the figure below.
 */
#include "plan/guide.h"

#include <errno.h>
#include <stdlib.h>

#include "plan/util.h"

#define FOR_LENGTH 2.0F /* for each doubling of the item's length or size */
#define FOR_SIZE 0.6F
#define FOR_EDGE 2.0F /* for each side of the valley that the item touches */
#define FOR_FLUSH 8.0F /* for each wall, or fixed item above, that it ends level with */
#define FOR_LUCK 1.0F

#define FOR_BLAME 3.0F /* for an item that was stranded in every dead end of an attempt */
#define BLAME_KEPT 0.9F /* the share of blame that carries over to the next attempt */
#define TROUBLE_KEPT 0.9F

#define FOR_HABIT 1000.0F /* for the same level as in the attempt that got furthest */
#define FOLLOW_HABIT 0.6F /* the share of attempts that use FOR_HABIT */
#define DEPTH_KEPT 0.97F

#define COUNT_CHOICES 0.7F /* the share of attempts that prefer sections with few candidates */
#define PER_SLACK 30.0F
#define PER_LEVEL 5.0F

struct gm_plan_record {
	uint64_t habit; /* its level in the attempt that got furthest, or GM_PLAN_NONE */
	float merit, blame;
	uint32_t stranded; /* in how many of this attempt's dead ends */
};

int gm_plan_guide_init(struct gm_plan_guide *guide, struct gm_plan_skyline *skyline, uint64_t seed)
{
	*guide = (struct gm_plan_guide){ .skyline = skyline, .random = mix64(seed) };
	if (!GM_PLAN_ALLOC(guide->trouble, skyline->section_count) ||
	    !GM_PLAN_ALLOC(guide->records, skyline->item_count))
		return -ENOMEM;
	for (uint32_t i = 0; i < skyline->item_count; i++)
		guide->records[i].habit = GM_PLAN_NONE;
	return 0;
}

void gm_plan_guide_destroy(struct gm_plan_guide *guide)
{
	free(guide->trouble);
	free(guide->records);
}

float gm_plan_guide_random(struct gm_plan_guide *guide)
{
	return (float)(mix64(guide->random++) >> 40) * 0x1p-24F;
}

/* Linear between powers of two, which is close enough and needs no libm. */
static float rough_log2(uint64_t value)
{
	int whole = 63 - __builtin_clzll(value);

	return (float)(whole - 1) + (float)value / (float)(UINT64_C(1) << whole);
}

void gm_plan_guide_restart(struct gm_plan_guide *guide)
{
	struct gm_plan_skyline *skyline = guide->skyline;
	float for_length = FOR_LENGTH * gm_plan_guide_random(guide);
	float for_size = FOR_SIZE * gm_plan_guide_random(guide);
	float for_luck = FOR_LUCK * gm_plan_guide_random(guide);
	float capacity = (float)skyline->capacity;

	guide->for_edge = FOR_EDGE * gm_plan_guide_random(guide);
	guide->for_flush = FOR_FLUSH * gm_plan_guide_random(guide);
	guide->for_habit = gm_plan_guide_random(guide) < FOLLOW_HABIT ? FOR_HABIT : 0;
	guide->per_choice = gm_plan_guide_random(guide) < COUNT_CHOICES ? 1 : 0;
	guide->per_slack = gm_plan_guide_random(guide) < 0.5F ? PER_SLACK / capacity : 0;
	guide->per_level = gm_plan_guide_random(guide) < 0.5F ? PER_LEVEL / capacity : 0;

	for (uint32_t i = 0; i < skyline->item_count; i++) {
		const struct gm_plan_item *item = &skyline->items[i];
		struct gm_plan_record *record = &guide->records[i];

		record->blame = record->blame * BLAME_KEPT +
				(float)record->stranded / (float)(guide->dead_ends ?: 1);
		record->stranded = 0;
		record->merit = for_length * rough_log2(item->span.end - item->span.first) +
				for_size * rough_log2(item->size) +
				for_luck * gm_plan_guide_random(guide) + FOR_BLAME * record->blame;
	}
	for (uint32_t i = 0; i < skyline->section_count; i++)
		guide->trouble[i] *= TROUBLE_KEPT;
	guide->deepest *= DEPTH_KEPT;
	guide->dead_ends = 0;
	skyline->work += 4 * (uint64_t)skyline->item_count;
}

/* Remember each item's level, so that a restart can rebuild the parts that were going well. */
static void form_habits(struct gm_plan_guide *guide)
{
	struct gm_plan_skyline *skyline = guide->skyline;

	guide->deepest = (float)skyline->placed_count;
	for (uint32_t i = 0; i < skyline->item_count; i++) {
		const struct gm_plan_item *item = &skyline->items[i];

		guide->records[i].habit =
			item->placed ? skyline->offsets[item->buffer] + item->from : GM_PLAN_NONE;
	}
	skyline->work += skyline->item_count;
}

/* Blame the items that reach a wall of the dead end ("stranded"): they were placed too late. */
void gm_plan_guide_learn(struct gm_plan_guide *guide, struct gm_plan_span reason)
{
	struct gm_plan_skyline *skyline = guide->skyline;

	guide->dead_ends++;
	if ((float)skyline->placed_count > guide->deepest)
		form_habits(guide);
	for (uint32_t i = reason.first; i < reason.end; i++)
		guide->trouble[i] += 1 / (float)(reason.end - reason.first);
	for (uint32_t i = 0; i < skyline->starting[reason.end]; i++) {
		const struct gm_plan_item *item = &skyline->items[i];

		if (!item->placed && item->span.end > reason.first &&
		    (item->span.first <= reason.first || item->span.end >= reason.end))
			guide->records[i].stranded++;
	}
	skyline->work += skyline->starting[reason.end] / 2;
}

float gm_plan_guide_ease(const struct gm_plan_guide *guide, const struct gm_plan_valley *valley,
			 uint32_t section)
{
	const struct gm_plan_skyline *skyline = guide->skyline;
	const struct gm_plan_cell *cell = &valley->cells[section];
	uint32_t more_choices = cell->candidates + cell->may_stay_empty - 1;
	uint64_t slack = skyline->ceiling - valley->floor - skyline->sections[section].load;

	if (!more_choices)
		return 0;
	return (1 + guide->per_choice * (float)more_choices) *
	       (1 + guide->per_slack * (float)(int64_t)slack) *
	       (1 + guide->per_level * (float)(int64_t)valley->floor) /
	       (1 + guide->trouble[section]);
}

float gm_plan_guide_merit(const struct gm_plan_guide *guide, const struct gm_plan_valley *valley,
			  uint32_t index)
{
	const struct gm_plan_item *item = &guide->skyline->items[index];
	const struct gm_plan_section *sections = guide->skyline->sections;
	uint64_t top = valley->floor + item->size;
	float merit = guide->records[index].merit;

	if (guide->records[index].habit == valley->floor)
		merit += guide->for_habit;
	if (gm_plan_skyline_lid(guide->skyline, item) == top)
		merit += guide->for_flush;
	if (item->span.first == valley->span.first)
		merit += guide->for_edge +
			 (sections[valley->walled.first].floor == top ? guide->for_flush : 0);
	if (item->span.end == valley->span.end)
		merit += guide->for_edge +
			 (sections[valley->walled.end - 1].floor == top ? guide->for_flush : 0);
	return merit;
}
