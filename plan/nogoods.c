// SPDX-License-Identifier: Apache-2.0
/*
 * To look a state up, one must know which span to hash. So a second table remembers, for the
 * state of a valley, the last few spans that were the reason for a dead end there.
 */
#include "plan/nogoods.h"

#include <stdlib.h>
#include <string.h>

#include "plan/util.h"

#define FIRST_SIZE (1 << 12)
#define MAX_SIZE (1 << 20)
#define SPANS 3
#define STATES_PER_CLUE 4

struct gm_plan_nogood {
	uint64_t hash;
	uint64_t capacity;
};

struct gm_plan_clue {
	uint64_t valley_hash;
	struct gm_plan_span spans[SPANS]; /* the latest first */
};

/* The tables start small, as most searches are short. Doubling copies each entry to both halves. */
static void grow(struct gm_plan_nogoods *nogoods)
{
	struct gm_plan_nogoods old = *nogoods, new = { .size = 2 * old.size ?: FIRST_SIZE };
	uint32_t clues = old.size / STATES_PER_CLUE;

	if (!GM_PLAN_ALLOC(new.states, new.size) ||
	    !GM_PLAN_ALLOC(new.clues, new.size / STATES_PER_CLUE)) {
		gm_plan_nogoods_destroy(&new);
		return;
	}
	for (size_t half = 0; half < 2 && old.size; half++) {
		memcpy(new.states + half *old.size, old.states, old.size * sizeof(*old.states));
		memcpy(new.clues + half *clues, old.clues, clues * sizeof(*old.clues));
	}
	gm_plan_nogoods_destroy(&old);
	*nogoods = new;
}

static struct gm_plan_clue *clue_for(const struct gm_plan_nogoods *nogoods, uint64_t hash)
{
	return &nogoods->clues[hash & (nogoods->size / STATES_PER_CLUE - 1)];
}

void gm_plan_nogoods_add(struct gm_plan_nogoods *nogoods, struct gm_plan_skyline *skyline,
			 struct gm_plan_span valley, struct gm_plan_span reason)
{
	uint64_t hash = gm_plan_skyline_hash(skyline, valley);
	struct gm_plan_clue *clue;
	int at = 0;

	if (nogoods->size < MAX_SIZE && nogoods->added++ >= nogoods->size / 8)
		grow(nogoods);
	if (!nogoods->size)
		return;
	clue = clue_for(nogoods, hash);
	if (clue->valley_hash != hash)
		*clue = (struct gm_plan_clue){ .valley_hash = hash };
	while (at < SPANS - 1 && memcmp(&clue->spans[at], &reason, sizeof(reason)) != 0)
		at++;
	memmove(&clue->spans[1], &clue->spans[0], at * sizeof(reason));
	clue->spans[0] = reason;

	hash = gm_plan_skyline_hash(skyline, reason);
	nogoods->states[hash & (nogoods->size - 1)] =
		(struct gm_plan_nogood){ hash, skyline->capacity };
}

bool gm_plan_nogoods_find(const struct gm_plan_nogoods *nogoods, struct gm_plan_skyline *skyline,
			  struct gm_plan_span valley, struct gm_plan_span *reason)
{
	const struct gm_plan_clue *clue;
	uint64_t hash;

	if (!nogoods->size)
		return false;
	hash = gm_plan_skyline_hash(skyline, valley);
	clue = clue_for(nogoods, hash);
	if (clue->valley_hash != hash)
		return false;
	for (int i = 0; i < SPANS && clue->spans[i].end; i++) {
		const struct gm_plan_nogood *state;

		hash = gm_plan_skyline_hash(skyline, clue->spans[i]);
		state = &nogoods->states[hash & (nogoods->size - 1)];
		if (state->hash == hash && state->capacity >= skyline->capacity) {
			*reason = clue->spans[i];
			return true;
		}
	}
	return false;
}

void gm_plan_nogoods_destroy(struct gm_plan_nogoods *nogoods)
{
	free(nogoods->states);
	free(nogoods->clues);
}
