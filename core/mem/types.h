/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The core's objects.
 *
 * An allocation, which is one file's memory, is an array of pieces. A piece is the unit of swap. It
 * has a place on the device (an extent, or a block of a region), a stage on the host, or both. With
 * both, the stage is a clean copy. It has neither only if a restart has lost its memory.
 *
 * gm_core.lock guards every field whose comment names no other lock; common/lock.h has the order.
 * Longer exclusion uses gates. A gate is a flag under gm_core.lock, so a request that waits for one
 * can be parked and interrupted. They are taken in this order, and before any lock:
 *   gm_alloc.gate   one thread that writes, resizes or pins; several are taken by handle
 *   gm_device.gate  one thread that makes room or swaps in
 */
#ifndef GM_CORE_MEM_TYPES_H
#define GM_CORE_MEM_TYPES_H

#include <bsd/sys/tree.h>
#include <stdatomic.h>
#include <sys/queue.h>

#include "common/lock.h"
#include "core/core.h"
#include "core/mem/range.h"
#include "core/mem/records.h"
#include "core/restart.h"

#define GM_MIB ((uint64_t)1 << 20)
#define GM_BYTES_MAX ((uint64_t)1 << 56) /* more than any machine has; sums cannot overflow */
#define GM_EXTENT_MAX (256 * GM_MIB)
#define GM_REGION_MAX (8 * GM_MIB)
#define GM_IDLE_MS 1000 /* how long unused memory is kept for reuse */
#define GM_RECALL_MS 5000 /* the default of gm_config.recall_ms */
#define GM_SKIPS_MOST 1024 /* pieces passed over for a victim that fits what is left of staging */
#define GM_READAHEADS 32
#define GM_HANDLE_BITS 52

/* A device's time passes as data is used on it. See policy.c. */
#define GM_TIME_OF_LIMIT ((uint64_t)1 << 32) /* for as many bytes as the device's limit */
#define GM_GAP_UNIT (GM_TIME_OF_LIMIT / 1024)
#define GM_GAP_BITS 14
#define GM_GAP_MOST ((1 << GM_GAP_BITS) - 1)
#define GM_SAMPLES_MOST 512

/** struct gm_saved - an object's record in the journal. All zeros without one. See save.c. */
struct gm_saved {
	gm_slot slot : 30;
	gm_slot counted : 1; /* in gm_saving.objects */
	gm_slot marked : 1;
};

/** struct gm_saving - the records to write, and to remove, when the lock is next dropped. */
struct gm_saving {
	struct gm_mark {
		struct gm_saved *saved; /* or NULL, to remove the record in @slot */
		gm_slot slot;
		enum gm_core_record type;
	} * marks;
	size_t count, room;
	size_t objects; /* that could be among @marks */
	bool reading; /* the objects are being made from their records, so nothing is marked */
};

/** struct gm_slide - the packer's latest copy. @to and @from are set if a crash interrupted it. */
struct gm_slide {
	struct gm_record_slide record;
	struct gm_saved saved;
	char *to, *from;
};

/**
 * struct gm_leftovers - what a restored core has until it resumes.
 * @kept: gm_lasting.kept. Those that found a use have an fd of -1.
 * @allocs: a hash table of the restored allocations, each with a reference
 */
struct gm_leftovers {
	struct gm_kept *kept;
	size_t count;
	struct gm_alloc **allocs;
	size_t buckets;
};

/** struct gm_extent - one driver handle: a piece's, a region's, or spare. */
struct gm_extent {
	struct gm_memory memory;
	TAILQ_ENTRY(gm_extent) link; /* while spare */
	uint64_t last_use, freed_at; /* while spare */
	struct gm_saved saved;
	unsigned int device;
	int fd; /* that it was imported from, or -1 */
	bool kept; /* the keeper has a descriptor for it */
	bool no_reuse; /* exported, or half released: only the driver may have it */
};

/** struct gm_region - an extent that small allocations share. */
struct gm_region {
	struct gm_span span; /* first, so that a block leads to its region */
	struct gm_extent *extent;
	TAILQ_ENTRY(gm_region) link;
	uint64_t retired_bytes; /* freed blocks that copy @last_use may still touch */
	uint64_t last_use;
	uint64_t pass; /* the latest compaction pass that tried it */
};

/** struct gm_place - device memory for one piece. At most one member is set. */
struct gm_place {
	struct gm_extent *extent;
	struct gm_range *block;
};

/** struct gm_chunk - a host mapping that stages are cut from. See chunk.c. */
struct gm_chunk {
	struct gm_span span; /* first, so that a range leads to its chunk */
	struct gm_host host;
	struct gm_device *device; /* that it was made for; NULL if warm */
	TAILQ_ENTRY(gm_chunk) link;
	int64_t staged; /* the sizes of the stages in it that a piece or a move owns */
	uint64_t freed_at; /* when that last fell */
	struct gm_saved saved;
	bool registered; /* if warm */
};

TAILQ_HEAD(gm_chunk_list, gm_chunk);

/** struct gm_stage - a piece's bytes on the host. pack.c may move them while it has no user. */
struct gm_stage {
	struct gm_device *device;
	struct gm_range *range; /* at least @size */
	struct gm_copy *swap; /* of the move into or out of it, or NULL; no reference */
	struct gm_piece *piece; /* that has it, or NULL */
	struct gm_piece *clean; /* the piece, while this is a copy that may be dropped */
	TAILQ_ENTRY(gm_stage) link; /* likewise */
	uint32_t size;
	uint32_t users; /* reads and writes that have pointers into it */
	bool owned; /* by a piece or a move */
	bool sealed; /* the packer is moving it, so it takes no new user */
};

struct gm_buffer {
	struct gm_host host;
	struct gm_core *core;
	TAILQ_ENTRY(gm_buffer) link; /* while idle; buffer_lock */
	uint64_t freed_at; /* buffer_lock */
	atomic_uint refs;
	bool huge; /* it lies in one huge page, if the kernel has any */
};

enum gm_copy_state {
	GM_COPY_OWNED, /* a thread is submitting it or asking the driver about it */
	GM_COPY_RUNNING,
	GM_COPY_DONE,
};

/** struct gm_copy - one transfer that uses device memory. See copies.c. */
struct gm_copy {
	struct gm_device *device;
	TAILQ_ENTRY(gm_copy) order; /* until done */
	uint64_t number;
	struct gm_transfer transfer;
	struct gm_fence *fence;
	struct gm_buffer *buffer; /* kept alive for the transfer */
	struct gm_piece *piece; /* while it is a pending write of [from, to) */
	LIST_ENTRY(gm_copy) pending;
	uint32_t from, to;
	uint32_t valid_before; /* the piece's mark when the write began */
	unsigned int refs;
	int error;
	enum gm_copy_state state;
	bool acknowledged; /* the writer was told that it succeeded */
};

enum gm_motion {
	GM_STILL,
	GM_LEAVING, /* device to host */
	GM_ARRIVING, /* host to device */
	GM_SHIFTING, /* device to device */
};

enum gm_lru {
	GM_LRU_DELETED,
	GM_LRU_NAMED, /* the first of the lists of named files, one for each class of gap */
	GM_LRU_NONE = GM_LRU_NAMED + 2 * GM_GAP_BITS,
};

/** enum gm_order - what to swap out first. Of two that do equally well, the earlier is followed. */
enum gm_order {
	GM_ORDER_LRU, /* the least recently used */
	GM_ORDER_CYCLE, /* what is furthest from its expected use, be that ahead or overdue */
	GM_ORDER_RARE, /* what is used least often and least recently */
	GM_ORDERS,
};

/** struct gm_piece - the unit of swap. Change it between gm_piece_begin() and gm_piece_end(). */
struct gm_piece {
	struct gm_alloc *alloc;
	uint64_t offset; /* of its first byte; the file's first byte is at alloc->start */
	struct gm_place place;
	struct gm_stage *stage;
	uint64_t last_use; /* the last copy that touches the place */
	uint64_t touched_at; /* in the device's time */
	LIST_HEAD(, gm_copy) writes; /* unfinished or failed; they never overlap */
	TAILQ_ENTRY(gm_piece) lru_link;
	TAILQ_ENTRY(gm_piece) tail_link;
	uint32_t size;
	uint32_t granted; /* what the file needs of @size; the rest is its spare tail */
	uint32_t valid; /* bytes past this were never written, and read as zeros */
	struct gm_saved saved;
	unsigned int motion : 2; /* while it moves it can be read, but not written or freed */
	unsigned int lru : 5;
	unsigned int has_tail : 1;
	unsigned int small : 1; /* its place is, or will be, a block */
	unsigned int fetched : 1; /* the request that is loading its allocation brought it in */
	unsigned int zeroed : 1; /* the place really holds zeros past @valid */
	unsigned int gap : GM_GAP_BITS; /* its file's mean time between uses; 0 before the first */

	/* In a file's first piece only, the file's history */
	unsigned int uses : 3; /* as far as they count in the mean */
	unsigned int prefetched : 1; /* the latest use was a prefetch */
	unsigned int followed : 1; /* a hold followed the prefetch before it */
	unsigned int sampled : 1; /* the simulations see it, however small it is */
	unsigned int simulated : 1; /* it has a gm_sample */
};

struct gm_alloc {
	RB_ENTRY(gm_alloc) node;
	TAILQ_ENTRY(gm_alloc) final_link;
	struct gm_device *device;
	void *owner;
	uint64_t handle, generation, version;
	uint64_t size;
	uint64_t growing; /* the size being grown to, once there is memory for it; or 0 */
	uint64_t touched;
	struct gm_piece **pieces; /* by offset; &only, until there are two */
	struct gm_piece *only;
	struct gm_piece first; /* pieces[0], which saves a small file a malloc() */
	uint32_t count;
	uint32_t start;
	uint32_t refs : 30;
	bool leased : 1; /* it has a struct gm_leased, so its size is fixed */
	bool mapped : 1; /* by a lease, which counts in none of @holds and @attaches */
	uint32_t holds; /* working sets and attaches */
	uint32_t attaches, writers;
	uint32_t errors; /* uploads that failed after their write had returned */
	uid_t uid;
	uid_t pin_uid; /* who set the pin */
	struct gm_saved saved;
	uint32_t charge; /* on the owner's account, in units of GM_RANGE_ALIGN */
	uint16_t used_at; /* the device's time at its latest use, in GM_GAP_UNIT; it wraps */
	bool gate;
	bool pin : 1, deleted : 1, finalized : 1, discarded : 1;
	bool loading : 1; /* being swapped in, so not to be swapped out */
	bool exported : 1; /* a client has mapped it, so @start cannot change */
	bool lost_writes : 1; /* uploads were unfinished when the previous daemon died */
	bool displaced : 1; /* a restart may have left it swapped or lost, though it is held */
};

/** struct gm_tally - sums over pieces. Arrays are indexed by gm_piece.small. */
struct gm_tally {
	int64_t used, pinned, swapped, deleted;
	int64_t leased; /* of @pinned: by leases alone */
	int64_t tails[2]; /* spare that trimming would free */
	int64_t leaving[2];
	int64_t moving; /* pieces */
};

/** struct gm_account - one user on one device. See account.c. */
struct gm_account {
	RB_ENTRY(gm_account) node;
	uid_t uid;
	unsigned int device;
	struct gm_saved saved; /* once it has had a limit of its own */
	int64_t files, holds; /* allocations that the user owns, and that the user holds */
	struct gm_tally tally; /* of the owned ones */
	int64_t bytes[GM_USER_LIMITS]; /* what counts against each limit */
	uint64_t limits[GM_USER_LIMITS];
};

/** struct gm_reserve - room that a device must leave to other programs. See device.c. */
struct gm_reserve {
	LIST_ENTRY(gm_reserve) link;
	const void *owner;
	uint64_t owner_id;
	unsigned int device;
	struct gm_saved saved;
	uint64_t bytes; /* to keep free on the whole GPU */
	int64_t cap; /* what the device may hold meanwhile */
	uint64_t until; /* or 0 while the room is being made */
	bool has_context; /* the cap allows for the cost of an open GPU */
};

/** struct gm_traffic - the bytes in driver calls of one kind: those under way, and all so far. */
struct gm_traffic {
	int64_t running, begun;
};

/** struct gm_link - recent swaps in one direction. @ns counts overlapping ones once. */
struct gm_link {
	double bytes, ns;
	uint64_t ended_ns;
};

TAILQ_HEAD(gm_piece_list, gm_piece);

/** struct gm_victims - a walk in the order of eviction: what is left of each list. */
struct gm_victims {
	enum gm_order order;
	struct gm_piece *oldest[GM_LRU_NONE], *newest[GM_LRU_NONE];
};

/** struct gm_sample - a file as the simulations see it. */
struct gm_sample {
	struct gm_alloc *alloc; /* no reference; it has pieces */
	int64_t weight; /* the bytes that it stands for */
	int64_t held[GM_ORDERS +
		     1]; /* of @weight: under each order, and when following the leader */
};

/** struct gm_policy_state - what a device has learnt about the orders. See policy.c. */
struct gm_policy_state {
	uint64_t clock, now; /* the device's time: at the latest touch, and at the latest use */
	enum gm_order leader;
	double costs[GM_ORDERS]; /* bytes lately swapped in, where another order swapped in fewer */
	double debt; /* bytes that following the leader has cost beyond its allowance */
	int64_t unsampled_bytes; /* by which files have grown since one was sampled */
	unsigned int count;
	struct gm_sample samples[GM_SAMPLES_MOST];
};

struct gm_device {
	struct gm_core *core;
	struct gm_gpu *gpu;
	unsigned int index;
	struct gm_device_config given;
	struct gm_saved saved;
	uint64_t granule, headroom;
	uint64_t user_limits[GM_USER_LIMITS]; /* for users with none of their own */
	RB_HEAD(gm_accounts, gm_account) accounts;
	RB_HEAD(gm_holds, gm_hold) holds;
	int64_t limit;
	int64_t reach; /* what we hold plus the driver's free bytes; GM_BYTES_MAX until measured */
	uint64_t measures_begun, measure_used; /* so that an older answer never replaces a newer */
	LIST_HEAD(, gm_reserve) reserves;
	int64_t reserve_cap; /* the lowest of their caps */
	bool lost;

	struct gm_mutex open_lock; /* held while the GPU is opened or closed */
	unsigned int opening; /* threads that are opening, closing or probing the GPU */
	struct gm_traffic creates, releases;
	bool open; /* written under both locks */
	uint64_t users; /* extents, and threads that need the GPU open */
	uint64_t unused_since;
	int64_t context_bytes; /* what opening the GPU took, if the driver showed it */

	struct gm_tally tally;
	struct gm_piece_list lru[GM_LRU_NONE], tails;
	struct gm_policy_state policy;
	TAILQ_HEAD(, gm_alloc) finalized;

	int64_t bytes; /* in extents */
	int64_t spare_bytes; /* in spare extents, those being released included */
	int64_t creating_bytes; /* of @claimed: asked of the driver, and not in @bytes yet */
	int64_t scratch_bytes; /* borrowed past the limit, to free more */
	uint64_t extents;
	TAILQ_HEAD(, gm_extent) spare;

	struct gm_ranges *blocks;
	TAILQ_HEAD(, gm_region) regions;
	int64_t region_bytes, block_bytes, retired_bytes; /* blocks include the retired */
	uint64_t region_count, passes, block_freed_at;
	int64_t stuck_bytes; /* holes that the last idle compaction could not free */

	struct gm_chunk_list idle_chunks;
	int64_t staging_bytes;
	int64_t overdraft; /* its part of gm_core.overdraft */
	int64_t overdraft_room; /* what the last exchange left free, which goes with that */

	TAILQ_HEAD(, gm_copy) copies;
	uint64_t issued;
	unsigned int uploads;

	bool gate;
	int64_t claimed; /* room set aside for open claims */
	unsigned int claims;
	struct gm_claim *gate_claim; /* the claim that holds @gate, if one does */
	uint64_t draining, drained; /* claims that only wait for their swap-ins: now, and so far */

	RB_HEAD(gm_leased_tree, gm_leased) leased; /* see reclaim/leased.h */
	size_t leased_files;
	int64_t unmapped_bytes; /* that leases have given up so far */
	unsigned int bars; /* evictions under way, which keep every lease from being mapped anew */
	struct gm_link links[2]; /* in and out */

	struct gm_stats totals; /* only the running totals, files, waiters and requested_bytes */
	struct gm_histogram latencies[GM_LATENCIES];
	struct {
		uint64_t allocated, freed;
	} classes[GM_SIZE_CLASSES];

	pthread_t idle_thread;
	bool has_idle_thread, idle_busy;
};

/** struct gm_readahead - bytes fetched ahead of a reader. Unused while @alloc is NULL. */
struct gm_readahead {
	struct gm_alloc *alloc; /* no reference */
	struct gm_buffer *buffer;
	struct gm_copy *copy; /* or NULL */
	uint64_t offset, version, made_at;
	size_t size;
};

/** struct gm_warm - staging that is registered ahead of need. See warm.c. */
struct gm_warm {
	struct gm_ranges *ranges;
	struct gm_chunk_list chunks; /* the newest first */
	struct gm_chunk *registering;
	struct gm_device *home; /* whose context holds the registrations, or NULL */
	pthread_t thread;
	bool has_thread, busy;
};

struct gm_core {
	struct gm_config config; /* without its devices; the setters of core.h change some of it */
	struct gm_mutex lock;
	pthread_cond_t changed; /* a gate, copy, move, claim or release ended */
	pthread_cond_t room; /* room may have come; only the queue's dispatcher waits for it */
	pthread_cond_t tick; /* wakes the idle threads and the warm-staging thread */
	bool stopping, ending;
	enum gm_policy policy;

	struct gm_lasting lasting; /* constant; all zeros if nothing outlives the process */
	struct gm_saving saving;
	struct gm_saved saved;
	struct gm_slide slide;
	struct gm_leftovers leftovers; /* for the thread that makes and resumes the core */
	struct gm_restored restored; /* constant */
	bool restoring; /* it has not resumed yet, and tells of no events */
	bool displaced; /* some allocation may be */
	bool on_trial; /* the journal, the keeper and staging may still be another process's */
	bool resting; /* no attempt begins, and no background work */
	unsigned int attempts; /* of gm_claim_run(), under way */

	TAILQ_HEAD(gm_queue, gm_claim) queue; /* see reclaim/queue.c */
	struct gm_claim *dispatcher;
	uint64_t arrivals, polls, poll_at;
	uint64_t turn_ms, marks;

	RB_HEAD(gm_alloc_tree, gm_alloc) allocs;
	uint64_t generation;
	uint64_t random[32];
	unsigned int random_left;

	int64_t staging_bytes, clean_bytes;
	int64_t overdraft; /* staged beyond swap_limit; see staging.c */
	TAILQ_HEAD(gm_stage_list, gm_stage) clean;
	size_t page_size, shared_chunk_size; /* constant */
	struct gm_ranges *stage_ranges;
	struct gm_chunk_list chunks; /* neither idle nor warm */
	unsigned int unlisted_chunks; /* being mapped or unmapped */
	int64_t mapped_bytes;
	int64_t mapped_most; /* the highest bound since packing last got within the bound */
	int64_t off_disk_bytes; /* of @mapped_bytes: in memory, though there is a swap_dir */
	struct gm_chunk *filling; /* the newest that small stages share, or NULL */
	struct gm_chunk *packing; /* or NULL */
	struct gm_stage *packing_stage; /* where the packer is in it; it is not freed meanwhile */
	struct gm_warm warm;

	struct gm_readahead readaheads[GM_READAHEADS];
	unsigned int readahead_count;

	struct gm_mutex buffer_lock;
	TAILQ_HEAD(gm_buffer_list, gm_buffer) idle_buffers; /* buffer_lock */
	atomic_uint buffers;

	struct gm_device devices[];
};

/** struct gm_move - a piece on its way to another place, or to a stage. */
struct gm_move {
	STAILQ_ENTRY(gm_move) link;
	struct gm_piece *piece;
	struct gm_place place;
	struct gm_stage *stage;
	struct gm_copy *copy; /* or NULL, with nothing to copy */
	uint64_t began_ns, submitted_ns;
};

/** struct gm_moves - the moves that one thread has started, and must finish. */
struct gm_moves {
	STAILQ_HEAD(, gm_move) list;
	size_t count;
	uint64_t bytes;
};

#endif
