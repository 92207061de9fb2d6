// SPDX-License-Identifier: Apache-2.0
/*
 * Depth-first search over the skyline.
 *
 * Any plan can be pushed down until every buffer rests on another or on the bottom, so only such
 * plans are tried. Each step takes one section of a valley, and branches on which candidate
 * starts there, or none. A valley with no candidates left is raised to its lower wall.
 *
 * Every dead end comes with a reason: a span of sections whose state alone proves it. Undoing a
 * move outside that span cannot help, so the search jumps straight back over such moves. When all
 * the branches of a step have failed, their reasons together are the step's own, and are
 * remembered for later attempts.
 */
#include "plan/search.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

#include "plan/guide.h"
#include "plan/nogoods.h"

#define STOP_INTERVAL 200000 /* in units of work; about a millisecond */
#define SETUP_WORK 100 /* for each buffer of a new search */
#define BRIEF_ATTEMPTS 4
#define NO_SECTION UINT32_MAX
#define NO_SPAN ((struct gm_plan_span){ UINT32_MAX, 0 })

/* Moves other than placing the item with that index. */
#define LEAVE_EMPTY UINT32_MAX
#define RAISE (UINT32_MAX - 1)

/* Scores lower than any that gm_plan_guide_ease() returns. */
#define EASE_HOPELESS (-2.0F)
#define EASE_RAISE (-1.0F)

/*
 * Gaps split a buffer into pieces that must share one offset ("linked" items), so such a piece need
 * not rest on anything in its own valley. These modes handle that ever more completely. Only LOCAL
 * is quick, and it is complete if no items are linked.
 */
enum mode {
	LOCAL, /* any valley next; may miss plans if items are linked */
	LEVEL, /* the lowest valley next; may miss plans if a gap's window starts above 0 */
	CREEP, /* the same, with linked items tried at every level; misses nothing */
};

struct choice {
	uint32_t move;
	float merit;
};

struct step {
	struct gm_plan_span valley, walled;
	struct gm_plan_span changed; /* by the move being tried */
	struct gm_plan_span reason; /* why the moves so far have failed */
	uint32_t section;
	uint32_t first, next, end; /* in the stack of choices */
	uint64_t floor;
	uint64_t level; /* to raise the valley to, or the section's earlier closed_at */
};

struct gm_plan_search {
	struct gm_plan_skyline skyline;
	struct gm_plan_guide guide;
	struct gm_plan_nogoods nogoods;
	struct gm_plan_valley valley;
	enum mode mode;
	uint64_t level_failed; /* the largest capacity at which LEVEL has nothing left to try */

	float *ease; /* by section; infinite where there is nothing to decide */
	struct gm_plan_span stale; /* where @ease is out of date */
	struct step *steps;
	struct choice *choices;
	uint32_t depth, choice_count;
};

struct gm_plan_search *gm_plan_search_new(const struct gm_plan_timeline *timeline, uint64_t seed)
{
	struct gm_plan_search *search = calloc(1, sizeof(*search));

	if (!search)
		return NULL;
	if (gm_plan_skyline_init(&search->skyline, timeline) ||
	    gm_plan_guide_init(&search->guide, &search->skyline, seed) ||
	    !GM_PLAN_ALLOC(search->valley.candidates, search->skyline.item_count) ||
	    !GM_PLAN_ALLOC(search->valley.cells, search->skyline.section_count + 1) ||
	    !GM_PLAN_ALLOC(search->ease, search->skyline.section_count)) {
		gm_plan_search_free(search);
		return NULL;
	}
	return search;
}

void gm_plan_search_free(struct gm_plan_search *search)
{
	if (!search)
		return;
	gm_plan_skyline_destroy(&search->skyline);
	gm_plan_guide_destroy(&search->guide);
	gm_plan_nogoods_destroy(&search->nogoods);
	free(search->valley.candidates);
	free(search->valley.cells);
	free(search->ease);
	free(search->steps);
	free(search->choices);
	free(search);
}

static struct gm_plan_span everywhere(const struct gm_plan_search *search)
{
	return (struct gm_plan_span){ 0, search->skyline.section_count };
}

static void mark_stale(struct gm_plan_search *search, struct gm_plan_span span)
{
	search->stale = gm_plan_spans_join(search->stale, span);
}

static void rate_valley(struct gm_plan_search *search)
{
	struct gm_plan_valley *valley = &search->valley;

	gm_plan_valley_survey(valley, &search->skyline);
	if (valley->hopeless || !valley->candidate_count) {
		search->ease[valley->span.first] = valley->hopeless ? EASE_HOPELESS : EASE_RAISE;
		return;
	}
	for (uint32_t at = valley->span.first; at < valley->span.end; at++)
		if (valley->cells[at].candidates)
			search->ease[at] = gm_plan_guide_ease(&search->guide, valley, at);
}

/* A change also affects the neighbouring valleys, because it is their wall. */
static void refresh_ease(struct gm_plan_search *search)
{
	struct gm_plan_span stale = search->stale;
	uint32_t at = gm_plan_valley_start(&search->skyline, stale.first ? stale.first - 1 : 0);

	while (at <= stale.end && at < search->skyline.section_count) {
		bool is_valley = gm_plan_valley_find(&search->valley, &search->skyline, at);

		search->skyline.work += search->valley.span.end - at;
		while (at < search->valley.span.end)
			search->ease[at++] = INFINITY;
		if (is_valley)
			rate_valley(search);
	}
	search->stale = NO_SPAN;
}

/* At each level, raise a valley last: how far depends on everything placed at that level. */
static uint32_t lowest_section(const struct gm_plan_search *search)
{
	uint64_t lowest = GM_PLAN_NONE;
	uint32_t best = NO_SECTION;

	for (uint32_t at = 0; at < search->skyline.section_count; at++) {
		float ease = search->ease[at];
		uint64_t key = 2 * search->skyline.sections[at].floor + (ease == EASE_RAISE);

		if (ease != INFINITY &&
		    (key < lowest || (key == lowest && ease < search->ease[best]))) {
			lowest = key;
			best = at;
		}
	}
	return best;
}

/* Return: where to decide next, or NO_SECTION if every item is placed. */
static uint32_t pick_section(struct gm_plan_search *search)
{
	uint32_t best = NO_SECTION;
	float least = INFINITY;

	refresh_ease(search);
	search->skyline.work += search->skyline.section_count / 4;
	if (search->mode != LOCAL)
		return lowest_section(search);
	for (uint32_t at = 0; at < search->skyline.section_count; at++) {
		if (search->ease[at] < least) {
			least = search->ease[at];
			best = at;
		}
	}
	return best;
}

static int push_choice(struct gm_plan_search *search, uint32_t move, float merit)
{
	if (GM_PLAN_GROW(search->choices, search->choice_count))
		return -ENOMEM;
	search->choices[search->choice_count++] = (struct choice){ move, merit };
	return 0;
}

/* An item that spans its whole group of connected sections can go at the bottom of any plan. */
static bool goes_first(const struct gm_plan_search *search, const struct gm_plan_item *item)
{
	const struct gm_plan_skyline *skyline = &search->skyline;
	const struct gm_plan_valley *valley = &search->valley;

	return skyline->plain && valley->wall == GM_PLAN_NONE &&
	       item->span.first == valley->span.first && item->span.end == valley->span.end &&
	       (item->size == item->reach || skyline->ceiling == skyline->capacity);
}

static int push_moves(struct gm_plan_search *search, const struct step *step)
{
	const struct gm_plan_valley *valley = &search->valley;

	for (uint32_t i = 0; i < valley->candidate_count; i++) {
		uint32_t index = valley->candidates[i];
		const struct gm_plan_item *item = &search->skyline.items[index];

		if (item->span.first > step->section || item->span.end <= step->section)
			continue;
		if (goes_first(search, item)) {
			search->choice_count = step->first;
			return push_choice(search, index, 0);
		}
		if (push_choice(search, index, gm_plan_guide_merit(&search->guide, valley, index)))
			return -ENOMEM;
	}
	if (!valley->cells[step->section].may_stay_empty)
		return 0;
	return push_choice(search, LEAVE_EMPTY, -INFINITY);
}

/* Return: 1 if there is a new step, 0 at a dead end with its @reason, or -ENOMEM. */
static int push_step(struct gm_plan_search *search, uint32_t section, struct gm_plan_span *reason)
{
	struct gm_plan_skyline *skyline = &search->skyline;
	struct gm_plan_valley *valley = &search->valley;
	struct step step = { .section = section, .first = search->choice_count };
	int ret;

	gm_plan_valley_find(valley, skyline, gm_plan_valley_start(skyline, section));
	*reason = valley->walled;
	if (search->ease[section] == EASE_HOPELESS ||
	    gm_plan_nogoods_find(&search->nogoods, skyline, valley->walled, reason))
		return 0;
	if (search->ease[section] == EASE_RAISE) {
		uint64_t limit = GM_PLAN_NONE;

		if (search->mode == LEVEL)
			limit = gm_plan_skyline_next_level(skyline, valley->floor);
		else if (search->mode == CREEP)
			limit = valley->floor + skyline->timeline->grain;
		step.level = gm_plan_valley_next_floor(valley, skyline, limit);
		if (step.level == GM_PLAN_NONE)
			return 0;
		ret = push_choice(search, RAISE, 0);
	} else {
		gm_plan_valley_survey(valley, skyline);
		ret = push_moves(search, &step);
	}
	if (ret || GM_PLAN_GROW(search->steps, search->depth))
		return -ENOMEM;
	step.valley = valley->span;
	step.walled = step.reason = valley->walled;
	step.floor = valley->floor;
	step.next = step.first;
	step.end = search->choice_count;
	search->steps[search->depth++] = step;
	return 1;
}

static void pop_step(struct gm_plan_search *search)
{
	search->choice_count = search->steps[--search->depth].first;
}

/* Most steps try only one move, so the choices are not sorted: the best is picked each time. */
static uint32_t take_choice(struct gm_plan_search *search, struct step *step)
{
	const struct gm_plan_item *items = search->skyline.items;
	struct choice *choices = search->choices, taken;
	uint32_t best = step->next;

	for (uint32_t i = step->next; i < step->end; i++)
		if (choices[i].merit > choices[best].merit)
			best = i;
	taken = choices[best];
	choices[best] = choices[step->next];
	choices[step->next++] = taken;

	/* Drop the identical items too, because they would fail in the same way. */
	for (uint32_t i = step->end; taken.move < RAISE && i-- > step->next;)
		if (choices[i].move < RAISE &&
		    items[choices[i].move].hash == items[taken.move].hash)
			choices[i] = choices[--step->end];
	return taken.move;
}

static void note_change(struct gm_plan_search *search, const struct step *step)
{
	mark_stale(search, search->skyline.linked_count ? everywhere(search) : step->changed);
}

/* Makes the last step's next move. Return: false at a dead end, with its @reason. */
static bool make_move(struct gm_plan_search *search, struct gm_plan_span *reason)
{
	struct step *step = &search->steps[search->depth - 1];
	struct gm_plan_skyline *skyline = &search->skyline;
	uint32_t move = take_choice(search, step);

	if (move == LEAVE_EMPTY) {
		step->level = skyline->sections[step->section].closed_at;
		skyline->sections[step->section].closed_at = step->floor;
		step->changed = (struct gm_plan_span){ step->section, step->section + 1 };
	} else if (move == RAISE) {
		gm_plan_skyline_set_floor(skyline, step->valley, step->level);
		step->changed = step->valley;
	} else {
		gm_plan_skyline_place(skyline, &skyline->items[move]);
		step->changed = skyline->items[move].span;
	}
	note_change(search, step);
	return move == LEAVE_EMPTY || gm_plan_skyline_check(skyline, step->changed, reason);
}

/* Return: whether the move could have a bearing on a dead end with this @reason. */
static bool undo_move(struct gm_plan_search *search, struct gm_plan_span reason)
{
	const struct step *step = &search->steps[search->depth - 1];
	struct gm_plan_skyline *skyline = &search->skyline;
	uint32_t move = search->choices[step->next - 1].move;

	if (move == LEAVE_EMPTY)
		skyline->sections[step->section].closed_at = step->level;
	else if (move == RAISE)
		gm_plan_skyline_set_floor(skyline, step->valley, step->floor);
	else
		gm_plan_skyline_unplace(skyline, &skyline->items[move]);
	note_change(search, step);
	return search->mode != LOCAL || gm_plan_spans_meet(step->changed, reason) ||
	       (move < RAISE && skyline->items[move].linked);
}

/* Goes back to the last step that bears on @reason and has a move left. Return: if there is one. */
static bool jump_back(struct gm_plan_search *search, struct gm_plan_span reason)
{
	for (; search->depth; pop_step(search)) {
		struct step *step = &search->steps[search->depth - 1];

		if (!undo_move(search, reason))
			continue;
		reason = step->reason = gm_plan_spans_join(step->reason, reason);
		if (step->next < step->end)
			return true;
		if (step->end - step->first > 1 && !search->skyline.linked_count)
			gm_plan_nogoods_add(&search->nogoods, &search->skyline, step->walled,
					    reason);
	}
	return false;
}

static int descend(struct gm_plan_search *search, const struct gm_plan_attempt *attempt)
{
	uint64_t next_poll = 0;
	struct gm_plan_span reason;
	uint32_t section;

	while ((section = pick_section(search)) != NO_SECTION) {
		int ret = push_step(search, section, &reason);

		if (ret < 0)
			return ret;
		for (; !ret || !make_move(search, &reason); ret = 1) {
			gm_plan_guide_learn(&search->guide, reason);
			mark_stale(search, reason);
			if (!jump_back(search, reason))
				return GM_PLAN_IMPOSSIBLE;
			if (search->guide.dead_ends >= attempt->patience) {
				pop_step(search);
				return GM_PLAN_UNDECIDED;
			}
		}
		if (search->skyline.work >= next_poll) {
			next_poll = search->skyline.work + STOP_INTERVAL;
			if (attempt->stop->requested(attempt->stop->data))
				return GM_PLAN_UNDECIDED;
		}
	}
	return GM_PLAN_FOUND;
}

static enum mode pick_mode(struct gm_plan_search *search, uint64_t capacity)
{
	if (!search->skyline.linked_count || gm_plan_guide_random(&search->guide) < 0.5F)
		return LOCAL;
	return capacity <= search->level_failed ? CREEP : LEVEL;
}

static bool misses_nothing(const struct gm_plan_search *search)
{
	return !search->skyline.linked_count || search->mode == CREEP ||
	       (search->mode == LEVEL && !search->skyline.raised);
}

int gm_plan_search_try(struct gm_plan_search *search, struct gm_plan_attempt *attempt)
{
	struct gm_plan_skyline *skyline = &search->skyline;
	int verdict;

	skyline->capacity = attempt->capacity;
	skyline->ceiling = align_up(attempt->capacity, skyline->timeline->unit);
	skyline->work = 0;
	search->mode = pick_mode(search, attempt->capacity);
	search->stale = everywhere(search);
	gm_plan_guide_restart(&search->guide);

	verdict = descend(search, attempt);
	for (uint32_t i = 0; verdict == GM_PLAN_FOUND && i < skyline->timeline->problem->count; i++)
		attempt->offsets[i] = skyline->offsets[i] == GM_PLAN_NONE ? 0 : skyline->offsets[i];
	for (; search->depth; pop_step(search))
		undo_move(search, NO_SPAN);
	attempt->work += skyline->work;

	if (verdict != GM_PLAN_IMPOSSIBLE || misses_nothing(search))
		return verdict;
	if (search->mode == LEVEL)
		search->level_failed = attempt->capacity;
	return GM_PLAN_UNDECIDED;
}

int gm_plan_search_briefly(const struct gm_plan_problem *problem, struct gm_plan_attempt *attempt,
			   uint64_t seed)
{
	struct gm_plan_search *search = NULL;
	struct gm_plan_timeline timeline;
	int ret = gm_plan_timeline_init(&timeline, problem);

	attempt->work += SETUP_WORK * (uint64_t)problem->count;
	if (timeline.lower_bound <= attempt->fallback)
		attempt->capacity = max64(attempt->capacity, timeline.lower_bound);
	if (!ret && timeline.lower_bound <= attempt->capacity) {
		search = gm_plan_search_new(&timeline, seed);
		ret = search ? GM_PLAN_UNDECIDED : -ENOMEM;
		for (int i = 0; i < BRIEF_ATTEMPTS && ret == GM_PLAN_UNDECIDED; i++)
			ret = gm_plan_search_try(search, attempt);
	}
	gm_plan_search_free(search);
	gm_plan_timeline_destroy(&timeline);
	return ret == GM_PLAN_IMPOSSIBLE ? GM_PLAN_UNDECIDED : ret;
}
