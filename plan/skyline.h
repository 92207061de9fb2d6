/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The state of the exact search: a heap that is filled from the bottom up.
 *
 * Time is cut into sections, one for each maximal set of pieces that are live together. Each
 * section has a floor, below which everything is decided, and a load: the bytes still to be placed
 * above it. An item's level is the offset at which it is placed. Every move changes one range of
 * sections and can be undone.
 */
#ifndef GM_PLAN_SKYLINE_H
#define GM_PLAN_SKYLINE_H

#include "plan/timeline.h"
#include "plan/util.h"

/* The sections [first, end). */
struct gm_plan_span {
	uint32_t first, end;
};

/* A piece of a buffer. */
struct gm_plan_item {
	struct gm_plan_span span;
	uint64_t size; /* padded to the timeline's unit */
	uint64_t from; /* its level less its buffer's offset */
	uint64_t reach; /* from its level to the end of its buffer */
	uint64_t hash; /* equal for items that could trade places */
	uint32_t buffer;
	bool placed;
	bool plain; /* may rest on any floor: it is not fixed, linked or specially aligned */
	bool linked; /* its buffer is not fixed, and has other pieces or starts lower than it */
};

struct gm_plan_section {
	uint64_t floor;
	uint64_t load;
	uint64_t closed_at; /* no item may start here at this level */
	uint64_t items_hash; /* of those not yet placed */
	uint32_t crossing; /* how many of those are in the section before as well */
};

struct gm_plan_skyline {
	const struct gm_plan_timeline *timeline;
	uint64_t capacity;
	uint64_t ceiling; /* the capacity, padded as the items are */

	struct gm_plan_item *items; /* in order of first section */
	struct gm_plan_section *sections; /* with an empty one after the last */
	uint32_t item_count, placed_count, section_count;
	uint32_t *starting; /* the first item that starts in each section or later */
	uint32_t *by_end, *ending; /* the items in order of last section, and the same index */
	uint32_t *item_of; /* by piece */
	struct gm_plan_keyed *fixed; /* the items of fixed buffers, by level */
	uint32_t *linked; /* the items that are linked */
	uint32_t fixed_count, linked_count;
	bool raised; /* some linked item does not start at its buffer's first byte */
	bool plain; /* every item is plain */

	uint64_t *offsets; /* by buffer, or GM_PLAN_NONE while undecided */
	uint64_t *scratch; /* by section */
	uint64_t work; /* a measure of time spent that is the same on every run */
};

/** gm_plan_skyline_init() - Return: 0 or -ENOMEM. Destroy @skyline afterwards in either case. */
int gm_plan_skyline_init(struct gm_plan_skyline *skyline, const struct gm_plan_timeline *timeline);
void gm_plan_skyline_destroy(struct gm_plan_skyline *skyline);

/** gm_plan_skyline_earliest() - the lowest level from @floor up that @item's own rules allow */
uint64_t gm_plan_skyline_earliest(const struct gm_plan_skyline *skyline,
				  const struct gm_plan_item *item, uint64_t floor);

/**
 * gm_plan_skyline_lid() - look for a fixed item that is in the way
 * @skyline: the state
 * @item: a candidate, on a level floor
 *
 * Return: the level of the lowest other fixed item that @item would run into or just touch, or
 * GM_PLAN_NONE.
 */
uint64_t gm_plan_skyline_lid(struct gm_plan_skyline *skyline, const struct gm_plan_item *item);

/**
 * gm_plan_skyline_next_level() - the least floor or earliest level anywhere that is above @floor
 */
uint64_t gm_plan_skyline_next_level(struct gm_plan_skyline *skyline, uint64_t floor);

/** gm_plan_skyline_place() - put @item on its floor, which is level */
void gm_plan_skyline_place(struct gm_plan_skyline *skyline, struct gm_plan_item *item);
void gm_plan_skyline_unplace(struct gm_plan_skyline *skyline, struct gm_plan_item *item);

/** gm_plan_skyline_set_floor() - raise the floor of @span, wasting the space, or lower it again */
void gm_plan_skyline_set_floor(struct gm_plan_skyline *skyline, struct gm_plan_span span,
			       uint64_t floor);

/**
 * gm_plan_skyline_check() - look for a dead end that raising the floor of @span has made
 * @skyline: the state
 * @span: has just been raised, by an item or by waste
 * @reason: receives the sections whose state proves it
 *
 * Return: false at a dead end.
 */
bool gm_plan_skyline_check(struct gm_plan_skyline *skyline, struct gm_plan_span span,
			   struct gm_plan_span *reason);

/** gm_plan_skyline_hash() - a hash of all that the search can see in @span */
uint64_t gm_plan_skyline_hash(struct gm_plan_skyline *skyline, struct gm_plan_span span);

static inline bool gm_plan_spans_meet(struct gm_plan_span a, struct gm_plan_span b)
{
	return a.first < b.end && b.first < a.end;
}

static inline struct gm_plan_span gm_plan_spans_join(struct gm_plan_span a, struct gm_plan_span b)
{
	return (struct gm_plan_span){ a.first < b.first ? a.first : b.first,
				      a.end > b.end ? a.end : b.end };
}

#endif
