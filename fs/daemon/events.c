// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/events.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/json.h"
#include "fs/daemon/records.h"
#include "fs/daemon/task.h"
#include "fs/fuse/compat.h"

#define RING_BYTES (1u << 20)
#define BLOCK_BYTES 256u /* of the ring, in one record of the journal */
#define WAKE_GAP_MICROSECONDS 2000 /* so that a flood of events reaches readers in batches */

/* A position counts every byte ever written, and so never wraps. */
struct gm_events {
	struct gm_mutex lock;
	uint64_t oldest, end;
	uint64_t oldest_seq, end_seq;
	TAILQ_HEAD(, gm_event_reader) waiting;
	size_t waiters;
	struct gm_task waker;
	bool muted;
	struct gm_journal *journal;
	gm_slot slot, blocks[RING_BYTES / BLOCK_BYTES];
	char ring[RING_BYTES];
};

static const char *const act_names[] = {
	[GM_ACT_CREATE] = "create",
	[GM_ACT_RESIZE] = "resize",
	[GM_ACT_PIN] = "pin",
	[GM_ACT_UNPIN] = "unpin",
	[GM_ACT_SWAP_IN] = "swap_in",
	[GM_ACT_SWAP_OUT] = "swap_out",
	[GM_ACT_ATTACH] = "attach",
	[GM_ACT_DETACH] = "detach",
	[GM_ACT_RENAME] = "rename",
	[GM_ACT_DELETE] = "delete",
	[GM_ACT_FREE] = "free",
	[GM_ACT_TERMINATE] = "terminate",
	[GM_ACT_KILL] = "kill",
	[GM_ACT_RECALL] = "recall",
	[GM_ACT_OVERDUE] = "overdue",
	[GM_ACT_COMPACT] = "compact",
	[GM_ACT_OUT_OF_MEMORY] = "out_of_memory",
	[GM_ACT_LOST] = "lost",
};

/* The ring */

static void ring_append(struct gm_events *events, const void *data, size_t size)
{
	size_t at = events->end % RING_BYTES, first = MIN(size, RING_BYTES - at);

	memcpy(events->ring + at, data, first);
	memcpy(events->ring, (const char *)data + first, size - first);
	events->end += size;
}

static void ring_read(const struct gm_events *events, uint64_t position, void *data, size_t size)
{
	size_t at = position % RING_BYTES, first = MIN(size, RING_BYTES - at);

	memcpy(data, events->ring + at, first);
	memcpy((char *)data + first, events->ring, size - first);
}

static void step(const struct gm_event_record *record, uint64_t *position, uint64_t *seq)
{
	*position += sizeof(*record) + record->path_length;
	++*seq;
}

/* Save the ring from position @from on. With the journal full, a restart loses the old events. */
static void save(struct gm_events *events, uint64_t from)
{
	struct gm_events_record head = { events->oldest, events->end, events->oldest_seq,
					 events->end_seq };
	struct gm_journal *journal = events->journal;

	if (!journal)
		return;
	gm_journal_begin(journal);
	for (from -= from % BLOCK_BYTES; from < events->end; from += BLOCK_BYTES) {
		const struct gm_event_block_record block = { from % RING_BYTES };
		gm_slot *slot = &events->blocks[block.offset / BLOCK_BYTES];

		if (!gm_journal_fit(journal, sizeof(block) + BLOCK_BYTES, slot))
			gm_journal_put(journal, *slot, GM_RECORD_EVENT_BLOCK, &block, sizeof(block),
				       events->ring + block.offset, BLOCK_BYTES);
	}
	if (!gm_journal_fit(journal, sizeof(head), &events->slot))
		gm_journal_put(journal, events->slot, GM_RECORD_EVENTS, &head, sizeof(head), NULL,
			       0);
	gm_journal_commit(journal);
}

static int restore_block(void *context, struct gm_record record)
{
	uint64_t offset = GM_RECORD_HEAD(gm_event_block_record, record).offset;
	struct gm_events *events = context;
	size_t size;
	const char *bytes = gm_record_tail(record, sizeof(struct gm_event_block_record), &size);

	if (size != BLOCK_BYTES || offset % BLOCK_BYTES || offset >= RING_BYTES)
		return -EUCLEAN;
	events->blocks[offset / BLOCK_BYTES] = record.slot;
	memcpy(events->ring + offset, bytes, size);
	return 0;
}

static bool is_sound(const struct gm_events *events)
{
	uint64_t position = events->oldest, seq = events->oldest_seq;
	struct gm_event_record record;

	while (position < events->end) {
		ring_read(events, position, &record, sizeof(record));
		if (!record.time || record.path_length >= PATH_MAX ||
		    record.act >= sizeof(act_names) / sizeof(act_names[0]) ||
		    !act_names[record.act])
			return false;
		step(&record, &position, &seq);
	}
	return position == events->end && seq == events->end_seq;
}

static int restore_head(void *context, struct gm_record record)
{
	const struct gm_events_record head = GM_RECORD_HEAD(gm_events_record, record);
	struct gm_events *events = context;

	events->slot = record.slot;
	events->oldest = head.oldest;
	events->end = head.end;
	events->oldest_seq = head.oldest_seq;
	events->end_seq = head.end_seq;
	if (head.end - head.oldest > RING_BYTES)
		return -EUCLEAN;
	if (!is_sound(events)) { /* readers are then told how many they have missed */
		events->oldest = head.end;
		events->oldest_seq = head.end_seq;
	}
	return 0;
}

int gm_events_restore(struct gm_events *events, struct gm_journal *journal)
{
	events->muted = true;
	return gm_records_each(journal, GM_RECORD_EVENT_BLOCK, restore_block, events) ?:
		       gm_records_each(journal, GM_RECORD_EVENTS, restore_head, events);
}

void gm_events_keep(struct gm_events *events, struct gm_journal *journal)
{
	gm_mutex_lock(&events->lock);
	events->journal = journal;
	events->muted = false;
	gm_mutex_unlock(&events->lock);
}

void gm_events_push(struct gm_events *events, struct gm_event_record *record, const char *path)
{
	struct gm_event_record old;

	record->path_length = (uint16_t)strlen(path);
	gm_mutex_lock(&events->lock);
	if (events->muted) {
		gm_mutex_unlock(&events->lock);
		return;
	}
	record->time = gm_clock_ns(CLOCK_REALTIME);
	while (events->end - events->oldest + sizeof(*record) + record->path_length > RING_BYTES) {
		ring_read(events, events->oldest, &old, sizeof(old));
		step(&old, &events->oldest, &events->oldest_seq);
	}
	ring_append(events, record, sizeof(*record));
	ring_append(events, path, record->path_length);
	events->end_seq++;
	save(events, events->end - record->path_length - sizeof(*record));
	if (events->waiters)
		gm_task_schedule(&events->waker);
	gm_mutex_unlock(&events->lock);
}

/* Reading */

static bool is_of_device(const struct gm_event_record *record)
{
	return record->act >= GM_ACT_COMPACT;
}

/* Pass over what the reader may not see. Return: whether @record is now its next. */
static bool peek(const struct gm_events *events, struct gm_event_reader *reader,
		 struct gm_event_record *record)
{
	while (reader->position < events->end) {
		ring_read(events, reader->position, record, sizeof(*record));
		if (reader->sees_all || record->uid == reader->uid || is_of_device(record))
			return true;
		step(record, &reader->position, &reader->seq);
	}
	return false;
}

static void print(const struct gm_event_record *record, uint64_t seq, const char *path, FILE *out)
{
	enum gm_act act = record->act;

	fprintf(out, "{\"seq\":%" PRIu64 ",\"time\":%" PRIu64 ".%09" PRIu64, seq,
		record->time / GM_NS_PER_SECOND, record->time % GM_NS_PER_SECOND);
	fprintf(out, ",\"event\":\"%s\",\"device\":%u", act_names[act], record->device);
	if (!is_of_device(record)) {
		fputs(",\"path\":", out);
		gm_json_text(out, "path", path, "");
		fprintf(out,
			",\"handle\":\"%016" PRIx64 "\",\"generation\":%" PRIu64
			",\"size\":%" PRIu64 ",\"uid\":%u",
			record->handle, record->generation, record->size, record->uid);
	}
	if (act == GM_ACT_SWAP_IN || act == GM_ACT_SWAP_OUT || is_of_device(record))
		fprintf(out, ",\"bytes\":%" PRIu64, record->bytes);
	if (record->pid)
		fprintf(out, ",\"pid\":%d", record->pid);
	fputs("}\n", out);
}

static void seek(const struct gm_events *events, struct gm_event_reader *reader, bool oldest)
{
	reader->position = oldest ? events->oldest : events->end;
	reader->seq = oldest ? events->oldest_seq : events->end_seq;
}

void gm_events_seek(struct gm_events *events, struct gm_event_reader *reader, bool oldest)
{
	gm_mutex_lock(&events->lock);
	seek(events, reader, oldest);
	gm_mutex_unlock(&events->lock);
}

bool gm_events_print(struct gm_events *events, struct gm_event_reader *reader, FILE *out)
{
	uint64_t missed = 0, seq = 0;
	struct gm_event_record record;
	char path[PATH_MAX];

	gm_mutex_lock(&events->lock);
	if (reader->position < events->oldest) {
		missed = events->oldest_seq - reader->seq;
		seek(events, reader, true);
	} else if (peek(events, reader, &record)) {
		ring_read(events, reader->position + sizeof(record), path, record.path_length);
		path[record.path_length] = '\0';
		seq = reader->seq;
		step(&record, &reader->position, &reader->seq);
	}
	gm_mutex_unlock(&events->lock);

	if (missed)
		fprintf(out, "{\"event\":\"missed\",\"count\":%" PRIu64 "}\n", missed);
	else if (seq)
		print(&record, seq, path, out);
	return missed || seq;
}

/* Waiting */

/* Return: the reader's poll handle, which the caller must destroy, or NULL. */
static struct fuse_pollhandle *take_waiter(struct gm_events *events, struct gm_event_reader *reader)
{
	struct fuse_pollhandle *waiter = reader ? reader->waiter : NULL;

	if (waiter) {
		TAILQ_REMOVE(&events->waiting, reader, link);
		events->waiters--;
		reader->waiter = NULL;
	}
	return waiter;
}

static void drop_waiter(struct gm_events *events, struct gm_event_reader *reader)
{
	struct fuse_pollhandle *waiter = take_waiter(events, reader);

	if (waiter)
		fuse_pollhandle_destroy(waiter);
}

bool gm_events_poll(struct gm_events *events, struct gm_event_reader *reader,
		    struct fuse_pollhandle *waiter)
{
	struct gm_event_record record;
	bool ready;

	gm_mutex_lock(&events->lock);
	ready = reader->position < events->oldest || peek(events, reader, &record);
	if (waiter) {
		drop_waiter(events, reader);
		reader->waiter = waiter;
		TAILQ_INSERT_TAIL(&events->waiting, reader, link);
		events->waiters++;
	}
	gm_mutex_unlock(&events->lock);
	return ready;
}

void gm_events_leave(struct gm_events *events, struct gm_event_reader *reader)
{
	gm_mutex_lock(&events->lock);
	drop_waiter(events, reader);
	gm_mutex_unlock(&events->lock);
}

/* The kernel polls again before it wakes a program, so another user's event wakes no program. */
static void wake(void *context)
{
	struct gm_events *events = context;

	gm_mutex_lock(&events->lock);
	for (size_t left = events->waiters; left; left--) {
		struct fuse_pollhandle *waiter = take_waiter(events, TAILQ_FIRST(&events->waiting));

		if (!waiter)
			break;
		gm_mutex_unlock(&events->lock);
		fuse_lowlevel_notify_poll(waiter);
		fuse_pollhandle_destroy(waiter);
		gm_mutex_lock(&events->lock);
	}
	gm_mutex_unlock(&events->lock);
	usleep(WAKE_GAP_MICROSECONDS);
}

int gm_events_new(struct gm_events **out)
{
	struct gm_events *events = calloc(1, sizeof(*events));
	int err;

	if (!events)
		return -ENOMEM;
	gm_mutex_init(&events->lock, GM_RANK_EVENTS);
	events->oldest_seq = events->end_seq = 1;
	TAILQ_INIT(&events->waiting);
	events->waker = (struct gm_task)GM_TASK_INITIALIZER;
	err = gm_task_start(&events->waker, wake, events);
	if (err)
		free(events);
	else
		*out = events;
	return err;
}

void gm_events_stop(struct gm_events *events)
{
	gm_task_stop(&events->waker);
}
