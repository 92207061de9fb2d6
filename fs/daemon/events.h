/* SPDX-License-Identifier: Apache-2.0 */
/* Recent events, for sys/events: one ring of fixed size, in which each reader has a position. */
#ifndef GM_FS_DAEMON_EVENTS_H
#define GM_FS_DAEMON_EVENTS_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/queue.h>
#include <sys/types.h>

struct fuse_pollhandle;
struct gm_events;
struct gm_journal;

/* The journal keeps these numbers: add to the end of either group. */
enum gm_act {
	GM_ACT_CREATE,
	GM_ACT_RESIZE,
	GM_ACT_PIN,
	GM_ACT_UNPIN,
	GM_ACT_SWAP_IN,
	GM_ACT_SWAP_OUT,
	GM_ACT_ATTACH,
	GM_ACT_DETACH,
	GM_ACT_RENAME,
	GM_ACT_DELETE,
	GM_ACT_FREE,
	GM_ACT_TERMINATE,
	GM_ACT_KILL,
	GM_ACT_RECALL,
	GM_ACT_OVERDUE,
	/* These concern a device, and everyone sees them. */
	GM_ACT_COMPACT = 32,
	GM_ACT_OUT_OF_MEMORY,
	GM_ACT_LOST,
};

/** struct gm_event_record - one event. In the ring, which the journal keeps, its path follows. */
struct gm_event_record {
	uint64_t time;
	uint64_t handle, generation, size, bytes;
	uid_t uid;
	pid_t pid;
	uint16_t device, path_length;
	uint8_t act, reserved[3];
};

/**
 * struct gm_event_reader - zero it, then set @uid and @sees_all. The ring's lock guards the rest.
 */
struct gm_event_reader {
	uid_t uid;
	bool sees_all;
	uint64_t position, seq; /* of the next event */
	struct fuse_pollhandle *waiter;
	TAILQ_ENTRY(gm_event_reader) link; /* while it has a @waiter */
};

/** gm_events_new() - free() it once it is stopped and the core has gone. */
int gm_events_new(struct gm_events **events);

/** gm_events_restore() - read the ring back, and ignore new events until gm_events_keep(). */
int gm_events_restore(struct gm_events *events, struct gm_journal *journal);

/** gm_events_keep() - keep the ring in @journal from now on, unless that is NULL. */
void gm_events_keep(struct gm_events *events, struct gm_journal *journal);

/** gm_events_stop() - wake no more readers. Call it before their FUSE session ends. */
void gm_events_stop(struct gm_events *events);

/** gm_events_push() - add an event, filling in its time and path length. Any lock may be held. */
void gm_events_push(struct gm_events *events, struct gm_event_record *record, const char *path);

/** gm_events_seek() - go to the oldest event that is kept, or past the newest. */
void gm_events_seek(struct gm_events *events, struct gm_event_reader *reader, bool oldest);

/** gm_events_print() - print the reader's next event as a line. Return: whether there was one. */
bool gm_events_print(struct gm_events *events, struct gm_event_reader *reader, FILE *out);

/**
 * gm_events_poll() - Return: whether there is an event for the reader.
 * @waiter: NULL, or a handle to notify at the next event and then destroy
 */
bool gm_events_poll(struct gm_events *events, struct gm_event_reader *reader,
		    struct fuse_pollhandle *waiter);

/** gm_events_leave() - before the reader is freed. */
void gm_events_leave(struct gm_events *events, struct gm_event_reader *reader);

#endif
