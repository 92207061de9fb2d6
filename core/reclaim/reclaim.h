/* SPDX-License-Identifier: Apache-2.0 */
/* Who gets room on a device, and what leaves to make it. The rules of mem/mem.h hold here too. */
#ifndef GM_CORE_RECLAIM_RECLAIM_H
#define GM_CORE_RECLAIM_RECLAIM_H

#include "core/mem/mem.h"

#define GM_CLOCK_SLACK_MS 10 /* by which gm_now_ms() may lag */

/** struct gm_exchange - a claim's right to overdraw staging. See exchange.c. */
struct gm_exchange {
	bool allowed;
	bool disk_full; /* so only gm_exchange_step() can copy anything out */
	int64_t growth;
	struct gm_alloc *victim; /* the last, with a reference; or NULL */
	uint64_t offset; /* of its piece */
};

/** struct gm_recall_wait - the leases that an attempt found in its way. See recall.c. */
struct gm_recall_wait {
	int64_t counted; /* the bytes that it expects to get from them */
	int64_t unmapped_bytes; /* the device's, at the time */
	uint64_t look_at; /* when to try again, or 0 */
	bool awaiting; /* they have been recalled */
	bool brief; /* it waits until @look_at even if its own time is up */
	bool stalled; /* it depends on a client that does not answer, so it reserves nothing */
};

/** struct gm_waiter - a request's standing in the queue for room. See queue.c. */
struct gm_waiter {
	TAILQ_ENTRY(gm_claim) link;
	struct gm_device *counted_by; /* whose waiters include it; NULL unless it is queued */
	uint64_t deadline; /* 0 until it first lacks room */
	pthread_cond_t wake;
	bool asleep, polled; /* @polled: it is to try again, though nothing seems to have changed */

	/* Of its latest attempt */
	int64_t growth; /* the new bytes that it wants, or 0 if it wants its set resident */
	bool holds; /* what it gets will be pinned or held */
	bool held_back; /* it had to yield to an earlier waiter */
	int64_t prospects; /* how much room there was when it failed */
	uint64_t poll_from, rest_ms; /* if the driver refused it, polls leave it out for a while */
	const struct gm_device *placed; /* it has its memory here, and on all earlier devices */
	struct gm_recall_wait recall;
	uint64_t lessee_changes;

	uint64_t began_ns, planned_at; /* when it joined the queue, and first looked at leases */
	uint64_t late_ms; /* how long it last held back a client that had answered late */
	bool has_recalled;
	bool stuck; /* for nested.c */
	bool paused; /* it does not reserve for now */
	uint64_t switch_at, pause_ms; /* when @paused next changes; the length of the last pause */
};

/** struct gm_claim - the room that is set aside for one request. See ladder.c. */
struct gm_claim {
	struct gm_op *op;
	struct gm_device *device;
	struct gm_alloc *const *set; /* what the request is about; NULL for housekeeping */
	size_t count;
	struct gm_lessee *lessee; /* if it is for leases. The next three are gm_lease_request's. */
	struct gm_alloc *const *outer;
	size_t outer_count;
	bool nested;
	struct gm_alloc *const *order; /* NULL, or @set in the order of swap-in */
	void (*progress)(struct gm_claim *claim); /* NULL, or called as swap-ins end */
	size_t offered; /* how far in @order that has got */
	int64_t bytes; /* set aside, and not yet turned into extents */
	int64_t creating; /* of @bytes: being asked of the driver */
	uint64_t asked; /* what to report if there is no room */
	bool open, gated; /* it counts in gm_device.claims; it holds gm_device.gate */
	bool overtaking; /* it makes room without the gate, beside a larger claim that has it */
	int64_t may_pass; /* the bytes that overtaking claims may still take ahead of this one */
	struct gm_moves out, in; /* its swap-outs and swap-ins that are under way */
	struct gm_exchange exchange;

	/* What the ladder has learnt in this attempt */
	bool cannot_trim; /* the driver had no memory for the smaller copy */
	int64_t stuck_bytes; /* holes that compaction could not free */
	uint64_t pass; /* the compaction pass under way, or 0 */
	uint64_t await_until; /* when to stop waiting for other threads' work, or 0 */

	/* What lasts from one attempt to the next */
	struct gm_device *refused_by; /* where the driver last refused memory, or NULL */
	int64_t ceiling; /* what that device may hold, judging by the refusal */
	unsigned int refusals;
	bool stepping_aside; /* the attempt failed only because of others' swaps */
	bool insistent; /* it has stepped aside once, so now it keeps the gate while it waits */
	struct gm_waiter wait;
	bool hopeless; /* no room that comes free could help, so it does not wait */
	bool optional; /* without room it neither waits nor counts as a failure */
};

/* dry_run.c */

/** struct gm_dry_run - the room there would be after the evictions imagined so far. */
struct gm_dry_run {
	struct gm_device *device;
	int64_t whole, holes, staging; /* room for extents, room in regions, and room on the host */
	struct gm_victims victims;
	struct gm_recall_plan *plan; /* leased files to take too, or NULL */
	unsigned int skips; /* victims that were too large for @staging */
};

int64_t gm_claim_cap(const struct gm_claim *claim);
int64_t gm_claim_room(const struct gm_claim *claim);
int64_t gm_reclaim_whole(const struct gm_claim *claim);
int64_t gm_reclaim_holes(const struct gm_claim *claim);
void gm_dry_run_begin(struct gm_dry_run *dry_run, const struct gm_claim *claim);
bool gm_dry_run_evict_piece(struct gm_dry_run *dry_run, const struct gm_piece *piece);
int64_t gm_dry_run_room(const struct gm_dry_run *dry_run);
int64_t gm_dry_run_take_some(struct gm_dry_run *dry_run, int64_t bytes);
bool gm_dry_run_take(struct gm_dry_run *dry_run, int64_t bytes, bool small);
void gm_op_refuse(struct gm_op *op, struct gm_device *device, enum gm_cause cause, uint64_t asked);

/* exchange.c */
void gm_exchange_begin(struct gm_claim *claim, uint64_t growth);
bool gm_exchange_possible(const struct gm_claim *claim, int64_t room);
void gm_exchange_keep_room(struct gm_device *device);
int gm_exchange_admit(struct gm_claim *claim, uint64_t bytes);
int gm_exchange_step(struct gm_claim *claim, uint64_t size, int64_t missing);

/* compact.c */
int gm_piece_trim(struct gm_op *op, struct gm_piece *piece);
int gm_compact_step(struct gm_op *op, struct gm_device *device, uint64_t pass);
int gm_compact_all(struct gm_op *op, struct gm_device *device);
int gm_compact_lone(struct gm_op *op, struct gm_alloc *alloc);
void gm_device_release_unused(struct gm_op *op, struct gm_device *device, uint64_t freed_by);
bool gm_gpu_empty(const struct gm_device *device);
void gm_gpu_close_if_empty(struct gm_op *op, struct gm_device *device);

/* queue.c */

/**
 * gm_queue_admit() - ask whether it is the claim's turn on its device. Return: 0 or -ENOSPC.
 * @growth: the new bytes that it wants, or 0 to make its set resident
 * @holds: whether they will be pinned or held
 */
int gm_queue_admit(struct gm_claim *claim, uint64_t growth, bool holds);

/** gm_queue_placed() - the claim has its memory on its device, and reserves no more there. */
void gm_queue_placed(struct gm_claim *claim);

/** gm_queue_wait() - after a failed attempt, with no gate. Return: 0 to try again, or an error. */
int gm_queue_wait(struct gm_claim *claim);
void gm_queue_leave(struct gm_claim *claim, bool served);
bool gm_queue_may_wait(const struct gm_claim *claim);

/** gm_queue_nudge() - leases have changed in a way that frees no room yet: let waiters try. */
void gm_queue_nudge(struct gm_core *core);

/** gm_queue_reorder() - put the lessee's waiters where they now belong. */
void gm_queue_reorder(struct gm_core *core, const struct gm_lessee *lessee);

/* ladder.c */
void gm_claim_init(struct gm_claim *claim, struct gm_op *op, struct gm_device *device);
void gm_claim_set(struct gm_claim *claim, int64_t bytes);
int gm_claim_gate(struct gm_claim *claim, uint64_t bytes);
int gm_claim_open(struct gm_claim *claim, uint64_t bytes, bool may_spill);
bool gm_claim_may_spill(const struct gm_claim *claim);
int gm_claim_open_block(struct gm_claim *claim, uint64_t size);
int gm_claim_extent(struct gm_claim *claim, uint64_t least, uint64_t most, struct gm_place *place);
int gm_claim_block(struct gm_claim *claim, uint64_t size, struct gm_place *place);
int gm_claim_drain(struct gm_claim *claim);
int gm_claim_close(struct gm_claim *claim, int err);
bool gm_reclaim_await_others(struct gm_claim *claim);
bool gm_reclaim_shed(struct gm_op *op, struct gm_device *device);
void gm_reclaim_shed_and_wait(struct gm_op *op, struct gm_device *device);

/* One try at a request. If it returns -ENOSPC or -EAGAIN, it must have undone its changes. */
typedef ssize_t gm_attempt_fn(struct gm_claim *claim, struct gm_alloc *first, const void *request);

/**
 * gm_claim_run() - call @attempt with the gates of @set, which is sorted by handle. Call it again
 * for as long as it lacks room and @op may wait.
 */
ssize_t gm_claim_run(struct gm_op *op, struct gm_alloc *const *set, size_t count,
		     gm_attempt_fn *attempt, const void *request);

/** gm_alloc_request() - the same for one allocation, called without the lock. */
int gm_alloc_request(struct gm_op *op, struct gm_alloc *alloc, gm_attempt_fn *attempt,
		     const void *request);

/** gm_claim_refuse() - end an attempt at @bytes that exceed the device, with no wait. */
static inline int gm_claim_refuse(struct gm_claim *claim, uint64_t bytes)
{
	claim->asked = bytes;
	claim->hopeless = true;
	return -ENOSPC;
}

/* give_back.c */
int gm_device_give_back(struct gm_op *op, struct gm_device *device, bool blocks);
void gm_set_unload(struct gm_op *op, struct gm_alloc *const *set, size_t count);
int gm_exchange_close(struct gm_claim *claim, int err);

/* residency.c */
int gm_set_load(struct gm_claim *claim, struct gm_alloc *const *set, size_t count, bool to_pin);
int gm_set_load_all(struct gm_claim *claim, bool to_pin);
size_t gm_set_sort(struct gm_alloc **set, size_t count);
int gm_alloc_swap_out(struct gm_op *op, struct gm_alloc *alloc);

/* idle.c */
int gm_idle_start(struct gm_device *device); /* with no lock */

#endif
