// SPDX-License-Identifier: Apache-2.0
#include "tools/cmd/holds.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#include "tools/cmd/record.h"
#include "tools/ui/heap.h"

#define NAMED_MOST 8

void gm_holds_add(struct gm_holds **link, struct gm_hold hold)
{
	struct gm_holds *holds = *link = *link ?: gm_need(calloc(1, sizeof(*holds)));
	size_t at = holds->count;

	while (at && holds->list[at - 1].pid > hold.pid)
		at--;
	if (at && holds->list[at - 1].pid == hold.pid) {
		holds->list[at - 1].state = MIN(holds->list[at - 1].state, hold.state);
		return;
	}
	holds->list = gm_grow(holds->list, holds->count, sizeof(hold));
	memmove(holds->list + at + 1, holds->list + at, (holds->count++ - at) * sizeof(hold));
	holds->list[at] = hold;
}

static char *list_pids(const struct gm_holds *holds, bool sleeping)
{
	char *text = gm_need(calloc(holds->count + 1, sizeof("-2147483648"))), *end = text;

	for (size_t i = 0; i < holds->count; i++)
		if ((holds->list[i].state == GM_HELD_SLEEPING) == sleeping)
			end += sprintf(end, "%s%d", end == text ? "" : ",", holds->list[i].pid);
	return text;
}

void gm_holds_describe(struct gm_holds *holds)
{
	bool seen[GM_HELD_STATES] = { 0 };
	char text[GM_HELD_STATES * 16] = "", *end = text;

	if (!holds)
		return;
	for (size_t i = 0; i < holds->count; i++)
		seen[holds->list[i].state] = true;
	for (enum gm_hold_state state = 0; state < GM_HELD_STATES; state++)
		if (seen[state])
			end = stpcpy(stpcpy(end, end == text ? "" : ","), gm_hold_name(state));
	holds->states = gm_need(strdup(text));
	holds->holders = list_pids(holds, false);
	holds->sleepers = list_pids(holds, true);
}

void gm_holds_free(struct gm_holds *holds)
{
	if (!holds)
		return;
	free(holds->list);
	free(holds->states);
	free(holds->holders);
	free(holds->sleepers);
	free(holds);
}

/* A newer daemon may have states that we do not know. */
static enum gm_hold_state parse_state(const char *name)
{
	for (enum gm_hold_state state = 0; state < GM_HELD_STATES; state++)
		if (!strcmp(name, gm_hold_name(state)))
			return state;
	return GM_HELD_ATTACHED;
}

struct gm_holds *gm_holds_parse(char *objects, const char *pids, enum gm_hold_state state)
{
	struct gm_holds *holds = NULL;
	struct gm_hold hold = { 0 };
	const char *key;
	char *value;

	/* Each object ends with its pid. */
	while (objects && gm_record_next(&objects, &key, &value)) {
		GM_RECORD_NUMBER(&hold, recalled, key, value);
		GM_RECORD_NUMBER(&hold, ending, key, value);
		if (!strcmp(key, "hold"))
			hold.state = parse_state(value);
		if (!strcmp(key, "pid") && (hold.pid = (pid_t)gm_record_number(value)) > 0)
			gm_holds_add(&holds, hold);
	}
	if (!holds)
		for (hold.state = state; (hold.pid = (pid_t)strtol(pids, &value, 10)) > 0;
		     pids = value + (*value == ','))
			gm_holds_add(&holds, hold);
	gm_holds_describe(holds);
	return holds;
}

char *gm_holds_sentence(const struct gm_holds *holds)
{
	size_t size, named = 0;
	char *text = NULL;
	FILE *out = gm_need(open_memstream(&text, &size));

	for (size_t i = 0; holds && i < holds->count; i++)
		if (holds->list[i].state != GM_HELD_SLEEPING && named++ < NAMED_MOST)
			fprintf(out, "%sprocess %d (%s)", named > 1 ? ", " : "", holds->list[i].pid,
				gm_hold_name(holds->list[i].state));
	if (named > NAMED_MOST)
		fprintf(out, " and %zu more", named - NAMED_MOST);
	if (!named)
		fputs("a process that the daemon cannot see", out);
	fclose(out);
	return gm_need(text);
}
