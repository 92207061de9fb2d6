// SPDX-License-Identifier: Apache-2.0
#include "tools/cmd/lifetimes.h"

#include <csv.h>
#include <inttypes.h>
#include <string.h>
#include <sys/param.h>
#include <uthash.h>

#include "tools/ui/text.h"

/** struct gm_life - a buffer that is alive. Time is counted in events. */
struct gm_life {
	UT_hash_handle hh;
	uint64_t handle, lower, size;
	char *name;
};

/* An id begins with "dev", so no spreadsheet takes it for a formula; its handle makes it unique. */
static void end_life(struct gm_lifetimes *record, struct gm_life *life, uint64_t upper)
{
	char *name = gm_format("%s#%016" PRIx64, life->name, life->handle);
	char *id = gm_text_escape(name);

	if (strpbrk(id, "\",;| "))
		csv_fwrite(stdout, id, strlen(id));
	else
		fputs(id, stdout);
	printf(",%" PRIu64 ",%" PRIu64 ",%" PRIu64 "\n", life->lower, MAX(upper, life->lower + 1),
	       life->size);
	HASH_DEL(record->lives, life);
	free(life->name);
	free(life);
	free(name);
	free(id);
}

static struct gm_life *find_life(const struct gm_lifetimes *record, uint64_t handle)
{
	struct gm_life *life;

	HASH_FIND(hh, record->lives, &handle, sizeof(handle), life);
	return life;
}

/* A buffer lives from its first byte until it is freed, at its largest size throughout. */
void gm_lifetimes_note(struct gm_lifetimes *record, const struct gm_event_line *event, bool wanted)
{
	struct gm_life *life = find_life(record, event->handle);
	uint64_t now;

	record->first_seq = record->first_seq ?: event->seq;
	record->last_seq = event->seq;
	now = event->seq - record->first_seq;
	if (!event->path || (!life && (!wanted || !event->size)))
		return;
	if (!life) {
		life = gm_need(calloc(1, sizeof(*life)));
		life->handle = event->handle;
		/*
		 * A buffer that is first seen in any other event existed before the record began.
		 */
		life->lower =
			!strcmp(event->kind, "resize") || !strcmp(event->kind, "create") ? now : 0;
		HASH_ADD(hh, record->lives, handle, sizeof(life->handle), life);
	}
	life->size = MAX(life->size, event->size);
	free(life->name);
	life->name = gm_format("dev%" PRIu64 "/%s", event->device, event->path);
	if (!strcmp(event->kind, "free"))
		end_life(record, life, now);
}

void gm_lifetimes_end(struct gm_lifetimes *record)
{
	while (record->lives)
		end_life(record, record->lives, record->last_seq - record->first_seq + 1);
}
