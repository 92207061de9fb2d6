/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Swappable buffers. From the bottom up:
 *
 *   use.c     the table of uses, and what it says about a thread or a GPU
 *   gate.c    which recalls are pending, and which new uses they hold back
 *   recall.c  the two threads that answer recalls and offers
 *   lease.c   a lease's requests to the daemon
 *   begin.c   beginning a use, which may have to bring buffers in
 *   rebind.c  putting another file at a buffer's addresses
 *
 * Two rules keep the GPU safe. A buffer is unmapped only if it has no use, and the GPU has been
 * waited for since its last use began. And the GPU is waited for only while no use is open on it,
 * because any of them may be capturing a graph.
 *
 * Everything here is under the process's lock. A function marked "locked" is called with it held.
 */
#ifndef GM_LIB_LEASE_H
#define GM_LIB_LEASE_H

#include <pthread.h>

#include "common/clock.h"
#include "lib/internal.h"

#pragma GCC visibility push(hidden)

#define GM_LEASE_BUCKETS 1024
/* How often a thread looks again at a condition that the passing of time can change. */
#define GM_TICK_NS (10 * GM_NS_PER_MS)
/* See gm_use_pause(). */
#define GM_PAUSE_AFTER_NS (250 * GM_NS_PER_MS)

enum gm_work {
	GM_WORK_NONE,
	GM_WORK_QUEUED, /* the GPU may have work that touches the buffer */
	GM_WORK_DRAINING, /* the same, but the wait that is under way covers all of it */
};

/**
 * struct gm_lease - the client's side of a lease.
 * @serial: as in protocol.h
 * @released: the serial when it was last released, so it is acquired while @serial is greater
 * @recall: the serial of the pending recall, or 0
 * @recalled_ns: when that came
 * @retry_ns: after a failure to answer it, when to try again
 * @bypassed: nested uses have begun in spite of it, so their outer uses have to be held back
 * @offered: it is among its subscription's @offers
 * @taking: the drainer is accepting its offer, and mapping it
 */
struct gm_lease {
	struct gpumem_buffer *buffer;
	struct gm_subscription *subscription;
	struct gm_wire_record *record;
	uint64_t id, serial, released;
	uint64_t recall, recalled_ns, patience_ns, retry_ns;
	enum gm_work work;
	bool bypassed, listed, offered, taking;
	LIST_ENTRY(gm_lease) bucket;
	TAILQ_ENTRY(gm_lease) pending, offer;
};

/** struct gm_drain - a wait for the @gpus that is under way. No use begins before @until_ns. */
struct gm_drain {
	uint64_t gpus, until_ns;
	LIST_ENTRY(gm_drain) link;
};

/** struct gm_subscription - what a session has once it has asked for recalls. */
struct gm_subscription {
	struct gm_session *session;
	struct gm_cuda_state *cuda;
	struct gm_fd socket;
	struct gm_wire_record *records;
	pthread_t listener, drainer;
	bool stopping;
	struct gm_drain drain;
	TAILQ_HEAD(, gm_lease) offers;
	uint64_t taken[GM_WIRE_MAX_LEASES / 64]; /* a bit for each record */
	LIST_HEAD(, gm_lease) leases[GM_LEASE_BUCKETS]; /* by id */
};

/* use.c */

/**
 * struct gm_use - a use, from the start of gpumem_use_begin().
 * @buffers: @count of them, of which the first @wanted do not count this use yet. One that has been
 *	detached is NULL.
 * @number: what the caller knows it by
 * @open: gpumem_use_begin() has returned it
 * @asking: it has asked the daemon for its buffers, and is not nested
 * @paused_ns: from when it does not count as open, because its thread waits in the library
 */
struct gm_use {
	struct gpumem_buffer **buffers;
	size_t count, wanted, capacity;
	uint64_t thread, paused_ns;
	int number;
	bool open, asking;
	LIST_ENTRY(gm_use) link;
};

/** gm_use_new() - locked: a use by this thread that counts nowhere yet. Silent. */
int gm_use_new(struct gpumem_buffer *const *buffers, size_t count, struct gm_use **use);

/** gm_use_count() - locked: make all but the first @wanted buffers count the use. */
void gm_use_count(struct gm_use *use, size_t wanted);

/** gm_use_drop() - locked: undo gm_use_count(), and publish @now as the time of last use. */
void gm_use_drop(struct gm_use *use, uint64_t now);
void gm_use_free(struct gm_use *use);

/** gm_use_next() - locked: the use after @use, or the first for NULL. */
struct gm_use *gm_use_next(const struct gm_use *use);

#define gm_for_each_use(use) for ((use) = gm_use_next(NULL); (use); (use) = gm_use_next(use))

/** gm_use_is_outer() - locked: whether the calling thread is inside @use. */
bool gm_use_is_outer(const struct gm_use *use);

/** gm_use_inside() - locked: whether this thread is inside a use of @buffer, or of any if NULL. */
bool gm_use_inside(const struct gpumem_buffer *buffer);

/** gm_use_open_on() - locked: whether a use is open on any of the @gpus. */
bool gm_use_open_on(uint64_t gpus, uint64_t now);

uint64_t gm_use_gpus(const struct gm_use *use);
bool gm_use_has(const struct gm_use *use, const struct gpumem_buffer *buffer);

/** gm_use_forget() - locked: take a buffer that is being detached out of the uses under way. */
void gm_use_forget(struct gpumem_buffer *buffer);

/** gm_use_watch() - locked: add @change to how many reasons there are to wake at a use's end. */
void gm_use_watch(int change);
bool gm_use_is_watched(void);

/** gm_drain_begin() - locked: keep uses from beginning on @drain's GPUs until gm_drain_end(). */
void gm_drain_begin(struct gm_drain *drain);
void gm_drain_end(struct gm_drain *drain);
bool gm_drain_blocks(uint64_t gpus, uint64_t now);

/** gm_use_pause_locked() - gm_use_pause(), from @delay_ns on. */
void gm_use_pause_locked(uint64_t delay_ns);
void gm_use_resume_locked(void);

/* gate.c */

enum gm_gate {
	GM_GATE_OPEN,
	GM_GATE_PAUSED, /* another buffer on the GPU is being recalled */
	GM_GATE_RECALLED, /* one of the use's buffers is being recalled or released */
	GM_GATE_BUSY, /* a driver call or a change of mapping must finish first */
};

/** gm_gate_check() - locked: what keeps @use from beginning now, if anything. */
enum gm_gate gm_gate_check(const struct gm_use *use, bool nested, uint64_t now);

/** gm_gate_recall() - locked: make @serial the lease's pending recall, or have none for 0. */
void gm_gate_recall(struct gm_lease *lease, uint64_t serial);

/** gm_gate_next() - locked: the recalled lease after @lease, or the oldest for NULL. */
struct gm_lease *gm_gate_next(const struct gm_lease *lease);

/** gm_gate_is_ready() - locked: whether the next step of @lease's recall can be taken now. */
bool gm_gate_is_ready(const struct gm_lease *lease, uint64_t now);

/** gm_gate_abandon() - locked: hold nothing back from now on, since the process is exiting. */
void gm_gate_abandon(void);

/* recall.c */

/** gm_recall_subscribe() - the subscription of @buffer's session, which is made if need be. */
int gm_recall_subscribe(const struct gpumem_buffer *buffer, struct gm_subscription **subscription);

/** gm_recall_release() - unmap a claimed lease that the GPU is done with, and release it. */
int gm_recall_release(struct gm_lease *lease, uint64_t serial);

/** gm_recall_drop_offer() - locked: forget that the lease was offered, if it was. */
void gm_recall_drop_offer(struct gm_lease *lease);

/* lease.c */

/**
 * gm_lease_make() - make the attachment of a claimed or new buffer a lease
 * @acquired: whether the attachment is
 * @call: a zeroed call, or one with GM_WIRE_START and its @count; it receives the reply
 */
int gm_lease_make(struct gpumem_buffer *buffer, bool acquired, struct gm_call *call);

/** gm_lease_end() - make a claimed buffer's lease a plain attachment. */
int gm_lease_end(struct gpumem_buffer *buffer);

/**
 * gm_lease_acquire() - ACQUIRE the first @wanted @buffers, which are of one session
 * @items: @count of them. The first @wanted are filled in here, and the rest name outer uses.
 * @deadline: from gm_deadline(@timeout_ms)
 *
 * After a success the caller adds 1 to each serial, in one step with keeping recalls off them.
 */
int gm_lease_acquire(struct gpumem_buffer *const *buffers, size_t wanted,
		     struct gm_wire_wish *items, size_t count, int timeout_ms, uint64_t deadline);

/** gm_lease_map() - map a claimed lease that is acquired, unless it is mapped. */
int gm_lease_map(struct gpumem_buffer *buffer);

int gm_error_deleted(const struct gpumem_buffer *buffer);

#pragma GCC visibility pop

#endif
