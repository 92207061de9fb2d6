/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The core allocator: every decision about device memory and staging.
 *
 * Every function is thread-safe and returns a negative errno on failure. Those that take a
 * struct gm_op may call the driver and sleep, so call them with no lock that others need. The rest
 * take one short lock, and may be called under any of the caller's.
 */
#ifndef GM_CORE_CORE_H
#define GM_CORE_CORE_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <sys/uio.h>

#include "common/align.h"
#include "core/backend.h"

#define GM_MAX_DEVICES 4096u /* a handle has 12 bits for the device */
#define GM_IO_MAX (1u << 20) /* the longest read */
#define GM_BUFFER_SIZE (GM_IO_MAX + 8192u) /* room for a request's header too */
#define GM_SIZE_CLASSES 21 /* 256 bytes to 256 MiB, by powers of two */

struct gm_core;
struct gm_device;
struct gm_alloc;
struct gm_buffer;

enum gm_cause {
	GM_CAUSE_NONE,
	GM_CAUSE_ROOM, /* -ENOSPC: no room could be made on the device */
	GM_CAUSE_STAGING, /* -ENOSPC: the allocation could not be swapped out */
	GM_CAUSE_FILE_SIZE, /* -EFBIG */
	GM_CAUSE_USER_SIZE, /* -EDQUOT */
	GM_CAUSE_USER_HOLD, /* -EDQUOT */
	GM_CAUSE_LEASE, /* -EBUSY: an eviction's recall was not answered */
	GM_CAUSE_DEADLOCK, /* -EDEADLK: nested uses wait for each other */
};

/**
 * struct gm_refusal - the figures, in bytes, at the moment that a request was refused.
 * @asked: what it wanted, beyond what it had
 * @used: of @limit. Both are the device's, or for -EDQUOT those of @uid, and the rest is then zero.
 * @own: the part of @used that is the request's own allocations, and not @held
 * @reserve_cap: the most that the device may have while room is kept for another program
 * @ceiling: the most that it can have, given other programs and the headroom
 * @grows: it wanted new memory, and not to swap in, which can exchange when staging is full
 * @staging_tight: staging was overdrawn, or had too little room for some of the victims
 * @disk_full: the file system of swap_dir had no room
 * @could_not_wait: gm_op.park refused
 * @paused: the client is paused
 * @leased: the part of @used that only others' mapped leases hold; it is not part of @held
 * @lease: if @lease.handle is not 0, the one most in the way: an overdue one, or else the largest
 */
struct gm_refusal {
	enum gm_cause cause;
	unsigned int device;
	uid_t uid;
	uint64_t asked, used, limit;
	uint64_t held, own, reserve_cap, ceiling, staging_room, swap_limit;
	bool grows, staging_tight, disk_full, could_not_wait, paused;
	uint64_t leased;
	struct {
		uint64_t handle, recalled_ms;
		pid_t pid;
		bool overdue, acknowledged;
	} lease;
};

/**
 * struct gm_op - one request. Zero it, then fill in what applies.
 * @park: if set, called at most once, with no lock held, before the request first sleeps for
 *	room, a swap or another request. A server starts another worker here. If it returns false
 *	the request will not wait for room.
 * @wait_ms: how long to wait for room, if @own_wait; otherwise the core's setting holds
 * @priority: among requests that wait for room, a higher one goes first
 * @swap_dir_full: set by the core. After -ENOSPC: it was swap_dir's disk that had no room.
 * @uid: who asks, and is charged for a pin
 * @refusal: out: why it failed, if for lack of room or at a limit
 */
struct gm_op {
	bool (*park)(struct gm_op *op);
	uint64_t wait_ms;
	uid_t uid;
	struct gm_refusal refusal;
	bool own_wait;
	int priority;
	bool parked, cannot_wait, cancelled; /* set by the core */
	uint64_t arrival; /* likewise: its number in the order of arrival */
	bool swap_dir_full;
	int64_t off_disk_most; /* the core's: staging allowed in memory while that disk is full */
};

/** gm_op_cancel() - from another thread: end the request with -EINTR at its next safe point. */
void gm_op_cancel(struct gm_core *core, struct gm_op *op);

/* The core and its devices */

enum gm_event_kind {
	GM_EVENT_RESIZE, /* bytes: the new size */
	GM_EVENT_PIN, /* the first pin or hold */
	GM_EVENT_UNPIN, /* the last has gone */
	GM_EVENT_SWAP_IN, /* bytes: the size of one extent or block */
	GM_EVENT_SWAP_OUT,
	GM_EVENT_DISCARD, /* a finalized allocation lost its memory: remove its names */
	GM_EVENT_FREE, /* the last reference has gone */
	GM_EVENT_RECALL, /* of one lease */
	GM_EVENT_OVERDUE, /* it is still mapped after recall_ms */
	GM_EVENT_COMPACT, /* no allocation; bytes: moved */
	GM_EVENT_NO_ROOM, /* no allocation; bytes: asked for */
	GM_EVENT_LOST, /* no allocation; the GPU has failed for good */
};

struct gm_event {
	enum gm_event_kind kind;
	unsigned int device;
	uint64_t handle, generation, size; /* 0 where there is no allocation */
	uint64_t bytes;
	void *owner;
	uid_t uid;
	pid_t pid; /* of a lease's client; otherwise 0 */
};

struct gm_device_config {
	struct gm_gpu *gpu;
	uint64_t granularity; /* a power of two */
	uint64_t limit;
	uint64_t headroom;
};

/**
 * struct gm_config - how to make a core.
 * @swap_warm: unused staging to keep registered, within @swap_limit; 0 if there is a @swap_dir
 * @recall_ms: how long a recall may take, and a waiter holds others back in vain; 0 for 5 seconds
 * @linger_ms: how long a GPU that holds nothing stays open
 * @swap_dir: a directory to keep staging files in, or -1; it stays the caller's
 * @admin: who, besides root, is free of the users' limits
 * @lasting: NULL, or where the state outlives the process; see core/restart.h
 * @notify: if set, called under the core's lock: it must neither sleep nor call the core
 */
struct gm_config {
	const struct gm_backend *backend;
	const struct gm_device_config *devices;
	unsigned int device_count;
	uint64_t swap_limit, swap_warm;
	int swap_dir;
	uint64_t wait_ms, recall_ms, linger_ms;
	uid_t admin;
	struct gm_lasting *lasting;
	void (*notify)(void *context, const struct gm_event *event);
	void *context;
};

int gm_core_new(const struct gm_config *config, struct gm_core **core);

/** enum gm_policy - how to choose what to swap out. A new core has the first. */
enum gm_policy {
	GM_POLICY_ADAPTIVE, /* LRU, until another order would have swapped in less */
	GM_POLICY_LRU,
};

/** gm_core_set_policy() - change it at any time. The adaptive one keeps learning under either. */
void gm_core_set_policy(struct gm_core *core, enum gm_policy policy);

/**
 * gm_core_set_swap() - change swap_limit and swap_warm.
 *
 * A lower limit drops clean copies and unmaps what it can before this returns. It may be below the
 * data that is only in staging: that stays, and no more is staged until it is within the limit.
 *
 * Return: 0; or with no change -EINVAL if @warm exceeds @limit or there is a swap_dir, or -EAGAIN.
 */
int gm_core_set_swap(struct gm_op *op, struct gm_core *core, uint64_t limit, uint64_t warm);

/** gm_core_set_times() - change gm_config's two. Requests that wait keep their deadlines. */
void gm_core_set_times(struct gm_core *core, uint64_t wait_ms, uint64_t linger_ms);

/** gm_core_stop() - fail every request that waits for room, now or later, with -ESHUTDOWN. */
void gm_core_stop(struct gm_core *core);

/**
 * gm_core_free() - drain the copies and free everything, once no request runs.
 *
 * Return: NULL, or what was leaked or miscounted.
 */
const char *gm_core_free(struct gm_core *core);

/**
 * gm_core_audit() - recompute every counter and list, while no request runs.
 *
 * Return: NULL, or the condition that does not hold.
 */
const char *gm_core_audit(struct gm_core *core);

struct gm_device *gm_core_device(struct gm_core *core, unsigned int index);

struct gm_stats {
	uint64_t limit_bytes;
	uint64_t device_bytes; /* held from the driver, spare memory included */
	uint64_t used_bytes; /* granted to allocations, on the device */
	uint64_t spare_bytes; /* the difference */
	uint64_t requested_bytes; /* the allocations' sizes, wherever they are */
	uint64_t pinned_bytes; /* firmly held */
	uint64_t leased_bytes; /* held by mapped leases alone */
	uint64_t overdue_bytes; /* the part of that with an overdue lease */
	uint64_t swapped_bytes; /* only on the host */
	uint64_t staging_bytes; /* clean copies too */
	uint64_t deleted_bytes;
	uint64_t excess_bytes; /* device_bytes above the limit */
	uint64_t headroom_bytes;
	uint64_t reserved_bytes; /* the most that a reserve keeps free for other programs */
	uint64_t swap_limit_bytes; /* of the whole core */
	uint64_t swap_warm_bytes; /* the setting, for the whole core */
	uint64_t warm_bytes; /* registered and unused staging, of the whole core */
	uint64_t host_bytes; /* likewise: all that is mapped for staging, gaps included */
	uint64_t files, extents, regions;
	uint64_t swap_in_bytes, swap_out_bytes; /* really copied */
	uint64_t compactions, compacted_bytes;
	uint64_t alloc_failures, copy_failures;
	uint64_t recalls, overdue_recalls;
	uint64_t waiters; /* requests that wait for room */
	bool lost;
};

void gm_device_stats(struct gm_device *device, struct gm_stats *stats);

/** gm_device_available() - the bytes that could be granted with no eviction. */
uint64_t gm_device_available(struct gm_op *op, struct gm_device *device);

/** gm_device_set_limit() - change the limit, and swap out as much of any excess as can be. */
void gm_device_set_limit(struct gm_op *op, struct gm_device *device, uint64_t limit);

/** gm_device_set_headroom() - change the headroom, and swap out as far as it needs and can. */
void gm_device_set_headroom(struct gm_op *op, struct gm_device *device, uint64_t headroom);

/**
 * gm_device_compact() - pack the regions and give all spare memory back to the driver. If that
 * leaves no device memory on the GPU, close it.
 */
int gm_device_compact(struct gm_op *op, struct gm_device *device);

/**
 * gm_device_evict() - swap out everything that is not firmly held and that staging has room for.
 * Return: -EBUSY, with the rest swapped out, if a lease is overdue.
 */
int gm_device_evict(struct gm_op *op, struct gm_device *device);

/** struct gm_size_class - blocks and extents of more than half of @size, up to @size. */
struct gm_size_class {
	uint64_t size;
	uint64_t in_use, free, allocated, freed;
};

/** struct gm_report - why there is no room. Unused @largest entries have a handle of 0. */
struct gm_report {
	struct gm_stats stats;
	uint64_t free_bytes; /* not yet taken from the driver, within the limit and the headroom */
	struct {
		uint64_t handle, resident_bytes;
		unsigned int pins;
		bool deleted;
	} largest[5];
	struct gm_size_class classes[GM_SIZE_CLASSES];
};

/** gm_device_report() - fill in @report. It visits every allocation, so limit how often it runs. */
void gm_device_report(struct gm_device *device, struct gm_report *report);

enum gm_latency {
	GM_LATENCY_ALLOCATE, /* finding memory for growth, with any eviction but no wait for room */
	GM_LATENCY_SWAP_IN, /* of one extent or block */
	GM_LATENCY_SWAP_OUT, /* likewise; dropping a piece that has a clean copy is not timed */
	GM_LATENCY_ATTACH,
	GM_LATENCY_RECALL, /* from a recall to the release */
	GM_LATENCY_WAIT, /* in the queue for room, whatever the outcome */
	GM_LATENCIES
};

#define GM_BUCKETS 15

/**
 * struct gm_histogram - how long successful operations took.
 * @counts: entry i counts times above bound i - 1 and up to bound i; the last has the rest
 */
struct gm_histogram {
	uint64_t counts[GM_BUCKETS + 1];
	uint64_t sum_ns;
};

extern const uint64_t gm_bucket_ns[GM_BUCKETS];

void gm_device_latency(struct gm_device *device, enum gm_latency kind,
		       struct gm_histogram *histogram);

enum gm_map_kind {
	GM_MAP_EXTENT, /* an allocation's own */
	GM_MAP_REGION,
	GM_MAP_BLOCK,
	GM_MAP_SPARE,
};

/** struct gm_map_entry - some device memory. From @handle on, only for an extent or a block. */
struct gm_map_entry {
	enum gm_map_kind kind;
	uint32_t size;
	uint64_t address;
	uint64_t handle;
	uint32_t used; /* of @size; the rest is a spare tail */
	uid_t uid;
	bool pinned, deleted;
};

/**
 * gm_device_map() - list the extents by allocation, then each region followed by its blocks in
 * order, then the spare extents. Others go on meanwhile, so what moves may be left out.
 *
 * Return: the number of @entries, which the caller frees; or -ENOMEM.
 */
ssize_t gm_device_map(struct gm_device *device, struct gm_map_entry **entries);

/* Users */

enum gm_user_limit {
	GM_USER_SIZE, /* on what a user owns, wherever it is */
	GM_USER_HOLD, /* on what a user holds, whoever owns it */
	GM_USER_LIMITS
};

#define GM_EVERY_USER ((uid_t)-1)
#define GM_LIMIT_NONE UINT64_MAX
#define GM_LIMIT_DEFAULT (UINT64_MAX - 1) /* for one user: whatever GM_EVERY_USER's is */

/** gm_device_set_user_limit() - a user who is over it keeps everything. Return: 0 or -ENOMEM. */
int gm_device_set_user_limit(struct gm_device *device, uid_t uid, enum gm_user_limit kind,
			     uint64_t bytes);

/** struct gm_user_stats - one user on one device. @charged: what counts against each limit. */
struct gm_user_stats {
	uid_t uid;
	uint64_t files, resident_bytes, swapped_bytes;
	uint64_t charged[GM_USER_LIMITS], limits[GM_USER_LIMITS];
	bool has_own_limit[GM_USER_LIMITS];
};

void gm_device_user(struct gm_device *device, uid_t uid, struct gm_user_stats *stats);

/** gm_device_next_user() - the lowest uid, @from or above, with a file, a hold or an own limit. */
bool gm_device_next_user(struct gm_device *device, uint64_t from, struct gm_user_stats *stats);

/**
 * gm_alloc_charge_hold() - count an allocation against @op->uid's GM_USER_HOLD, until
 * gm_alloc_refund_hold(). Call it before gm_alloc_hold() or gm_alloc_attach(), which charge
 * nothing; gm_alloc_pin() does its own. It never sleeps.
 *
 * Return: 0, -EDQUOT or -ENOMEM.
 */
int gm_alloc_charge_hold(struct gm_op *op, struct gm_alloc *alloc);
void gm_alloc_refund_hold(struct gm_alloc *alloc, uid_t uid);

#define GM_LARGEST_HELD 3

/**
 * gm_device_largest_held() - the largest held allocations, in order. So that it is quick, it looks
 * at no more than 16,384. Return: how many @handles it has filled in.
 */
size_t gm_device_largest_held(struct gm_device *device, uint64_t handles[GM_LARGEST_HELD]);

/* Room for other programs */

/**
 * struct gm_gpu_memory - a GPU's memory, as one of its devices sees it.
 * @file_bytes: held for all the devices that lie on the GPU
 * @reachable_bytes: what is free or this device's. Unlike a sum, it stays steady during a swap.
 */
struct gm_gpu_memory {
	uint64_t free_bytes, file_bytes, reachable_bytes;
};

/**
 * gm_device_gpu_memory() - ask the driver about the device's GPU, with no lock held. While the
 * driver is busy with another call, this and gm_device_available() go by its last answer.
 */
int gm_device_gpu_memory(struct gm_device *device, struct gm_gpu_memory *memory);

/** gm_gpu_memory_other() - what other programs and our own context have, out of @total. */
static inline uint64_t gm_gpu_memory_other(const struct gm_gpu_memory *memory, uint64_t total)
{
	uint64_t known = memory->free_bytes + memory->file_bytes;

	return total > known ? total - known : 0;
}

#define GM_ROOM_VICTIMS 512

/**
 * struct gm_room - a request that the driver have @bytes free. Zero what follows @unpin.
 * @hold_ms: how long afterwards no device on the GPU may grow into that room
 * @owner: identifies that reserve to gm_device_end_reserves()
 * @owner_id: stands for @owner across a restart, or 0 if the reserve needs no owner then
 * @dry_run: only work out what would be done
 * @unpin: if all else is too little, clear pins, least recently used first
 * @free_bytes: what the driver last reported as free
 * @possible_bytes: after -ENOSPC, the most that could be free
 * @evicted_bytes: all that was chosen for swapping out, even if @victims is too short to list it
 */
struct gm_room {
	uint64_t bytes, hold_ms;
	const void *owner;
	uint64_t owner_id;
	bool dry_run, unpin;
	uint64_t free_bytes, possible_bytes, evicted_bytes;
	uint32_t unpinned, victim_count;
	struct gm_victim {
		uint64_t handle, bytes;
		bool unpinned;
	} victims[GM_ROOM_VICTIMS];
};

/**
 * gm_device_make_room() - reclaim from @device, then from the others on its GPU. If that leaves no
 * device memory on the GPU, close it.
 *
 * Return: 0; -ENOSPC, with nothing evicted if that could be foreseen; -EINTR, -EIO or -ENOMEM.
 */
int gm_device_make_room(struct gm_op *op, struct gm_device *device, struct gm_room *room);

/** gm_device_end_reserves() - on the device's GPU, end @owner's reserves, or with NULL all. */
void gm_device_end_reserves(struct gm_device *device, const void *owner);

/* Allocations */

enum gm_state {
	GM_RESIDENT, /* an empty allocation too */
	GM_PARTIAL,
	GM_SWAPPED,
};

struct gm_alloc_stat {
	uint64_t handle, generation;
	uint64_t size; /* requested */
	uint64_t granted; /* start + size, rounded up to a block or a granule */
	uint64_t resident_bytes; /* of @size */
	uint64_t version; /* rises whenever the contents may have changed */
	uint64_t idle_ms; /* since the last read, write or hold */
	uint32_t start; /* where the first byte lies in the first piece */
	unsigned int device;
	unsigned int pins; /* the pin, holds and attaches, but not leases */
	unsigned int attaches; /* likewise */
	unsigned int writers; /* mapped leases too */
	unsigned int leases; /* in any state. The next four count some of them. */
	unsigned int leases_mapped, leases_in_use, leases_waiting, leases_overdue;
	uid_t uid;
	enum gm_state state;
	bool pin, deleted, finalized, discarded;
};

/** gm_alloc_new() - an empty allocation with one reference. @owner and @uid come back in events. */
int gm_alloc_new(struct gm_device *device, void *owner, uid_t uid, struct gm_alloc **alloc);

/** gm_alloc_put() - drop a reference; the last one frees the memory. */
void gm_alloc_put(struct gm_alloc *alloc);

/** gm_alloc_find() - a new reference to the allocation with this handle, or NULL. */
struct gm_alloc *gm_alloc_find(struct gm_core *core, uint64_t handle);

/** gm_alloc_next() - a new reference to the device's lowest handle above @after, or NULL. */
struct gm_alloc *gm_alloc_next(struct gm_device *device, uint64_t after);

/** gm_alloc_owner() - what gm_alloc_new() or gm_alloc_set_owner() was given. */
void *gm_alloc_owner(struct gm_alloc *alloc);

/** gm_alloc_set_owner() - Return: 0, or with another @uid perhaps -ENOMEM. */
int gm_alloc_set_owner(struct gm_alloc *alloc, void *owner, uid_t uid);

/** gm_alloc_size() - the size alone, in constant time. */
uint64_t gm_alloc_size(struct gm_alloc *alloc);
void gm_alloc_stat(struct gm_alloc *alloc, struct gm_alloc_stat *stat);

/** gm_alloc_set_deleted() - a deleted allocation loses its pin, and is swapped out first. */
void gm_alloc_set_deleted(struct gm_alloc *alloc, bool deleted);

/**
 * gm_alloc_resize() - set the size, all or nothing. New bytes read as zeros.
 * @grow_only: leave a larger allocation as it is
 *
 * Return: 0, -EFBIG past the device's limit, -ENOSPC, -EBUSY while attached, or -EINTR. This and
 * all else that makes an allocation take more can also give -EDQUOT, past a user's limit.
 */
int gm_alloc_resize(struct gm_op *op, struct gm_alloc *alloc, uint64_t size, bool grow_only);

/**
 * gm_alloc_set_start() - put the first byte @start bytes into the first piece. Shrinking to
 * nothing sets it back to 0.
 *
 * Return: 0, -EINVAL from one granule on, -EBUSY once a byte is stored, or -ENOSPC.
 */
int gm_alloc_set_start(struct gm_op *op, struct gm_alloc *alloc, uint32_t start);

/** gm_alloc_suggest_start() - the same, if it has no start yet and there is room without waiting.
 */
void gm_alloc_suggest_start(struct gm_op *op, struct gm_alloc *alloc, uint32_t start);

/* Residency */

/** gm_alloc_pin() - make it resident and set its own pin, or fail (-ENOSPC) and do neither. */
int gm_alloc_pin(struct gm_op *op, struct gm_alloc *alloc);
void gm_alloc_unpin(struct gm_alloc *alloc);

/** gm_alloc_prefetch() - make it resident, without pinning it. */
int gm_alloc_prefetch(struct gm_op *op, struct gm_alloc *alloc);

/**
 * gm_alloc_evict() - recall its leases, and swap it out.
 * Return: 0; -EBUSY if it is firmly held or a lease is overdue; -ENOSPC if staging is short.
 */
int gm_alloc_evict(struct gm_op *op, struct gm_alloc *alloc);

/**
 * gm_alloc_hold() - pin a working set, all or none. Each entry gains a hold and a reference.
 * @generations: NULL, or for each entry the generation expected (0 for any), else -ESTALE
 */
int gm_alloc_hold(struct gm_op *op, struct gm_alloc *const *set, const uint64_t *generations,
		  size_t count);

/** gm_alloc_unhold() - drop one hold and its reference. */
void gm_alloc_unhold(struct gm_alloc *alloc);

/* Reading and writing */

/**
 * gm_buffer_new() - GM_BUFFER_SIZE page-aligned bytes that the GPU can copy from, or NULL.
 * @likely_size: how much of it will be used; only speed depends on it
 */
struct gm_buffer *gm_buffer_new(struct gm_core *core, size_t likely_size);
char *gm_buffer_data(struct gm_buffer *buffer);

/** gm_buffer_busy() - whether a write still needs it. If so, put it and take a new one. */
bool gm_buffer_busy(struct gm_buffer *buffer);
void gm_buffer_put(struct gm_buffer *buffer);

/** struct gm_cursor - what the core remembers for each open file, under its own lock. */
struct gm_cursor {
	uint64_t next; /* where a read in sequence would begin */
	uint64_t version; /* of the contents, at the last read */
	uint32_t run; /* bytes read in sequence so far */
	uint32_t errors; /* failed copies that it has been told of */
};

void gm_cursor_init(struct gm_cursor *cursor, struct gm_alloc *alloc);

/** struct gm_view - bytes that were read, lent until gm_view_release(). */
struct gm_view {
	struct iovec iov[2];
	int count;
	struct gm_core *core; /* this and the rest are the core's */
	struct gm_buffer *buffers[2];
	struct gm_stage *stages[2];
};

/**
 * gm_alloc_read() - read up to GM_IO_MAX bytes. It never needs room. @cursor may be NULL.
 *
 * Return: the bytes in @view, fewer than @size only at the end; or -EIO or -ENOMEM, and no view.
 */
ssize_t gm_alloc_read(struct gm_op *op, struct gm_alloc *alloc, struct gm_cursor *cursor,
		      uint64_t offset, size_t size, struct gm_view *view);
void gm_view_release(struct gm_view *view);

/**
 * gm_alloc_write() - write at @offset, growing as needed, and return once staged.
 * @buffer: the buffer that @data lies in, which the upload then reads in place; or NULL, and up
 *	to GM_IO_MAX bytes are copied into one
 *
 * Return: the bytes written; -ENOSPC, -EBUSY, -EINTR; or -EIO, also once for each @cursor after
 * an earlier write's upload has failed.
 */
ssize_t gm_alloc_write(struct gm_op *op, struct gm_alloc *alloc, struct gm_cursor *cursor,
		       uint64_t offset, const void *data, size_t size, struct gm_buffer *buffer);

/** gm_alloc_sync() - wait for the uploads. Return: 0, or -EIO as gm_alloc_write() would. */
int gm_alloc_sync(struct gm_op *op, struct gm_alloc *alloc, struct gm_cursor *cursor);

/** gm_alloc_flush() - as gm_alloc_sync(), but @cursor will be told of the failure again. */
int gm_alloc_flush(struct gm_op *op, struct gm_alloc *alloc, const struct gm_cursor *cursor);

/**
 * gm_alloc_copy() - copy between allocations, on the GPUs where possible. An empty target
 * inherits the source's start. Return: the bytes copied, which may be fewer than @size.
 */
ssize_t gm_alloc_copy(struct gm_op *op, struct gm_alloc *target, uint64_t target_offset,
		      struct gm_alloc *source, uint64_t source_offset, size_t size);

/* Sharing with other processes */

/**
 * gm_alloc_attach() - hold it, in extents of its own that contain nothing but its bytes and zeros.
 * Until gm_alloc_detach() they do not move, and the size cannot change. It gains a reference.
 *
 * Return: the number of extents (0 if it is empty), -ESTALE unless @generation is 0 or current,
 * or an error of gm_alloc_pin().
 */
int gm_alloc_attach(struct gm_op *op, struct gm_alloc *alloc, uint64_t generation);

/** gm_alloc_add_writer() - make one of its attaches writable, which raises the version. */
int gm_alloc_add_writer(struct gm_op *op, struct gm_alloc *alloc);

/** gm_alloc_isolate() - move a small allocation to an extent of its own, as an attach would. */
int gm_alloc_isolate(struct gm_op *op, struct gm_alloc *alloc, uint64_t generation);

/** gm_alloc_span() - the total size of an attached allocation's extents. */
uint64_t gm_alloc_span(struct gm_alloc *alloc);

/** gm_alloc_export() - export one extent of an attached allocation. The caller closes @fd. */
int gm_alloc_export(struct gm_alloc *alloc, unsigned int index, int *fd, uint64_t *size);

/** gm_alloc_detach() - end one attach and drop its reference. Return: the version afterwards. */
uint64_t gm_alloc_detach(struct gm_alloc *alloc, bool writable);

/**
 * gm_alloc_finalize() - say that the contents are no longer needed, or take that back. A sweep or
 * a shortage then discards it unless it is pinned: it becomes empty, and can no longer be read,
 * written or held (-ESTALE).
 *
 * Return: 0, or -ESTALE, with no change, unless @generation is 0 or current.
 */
int gm_alloc_finalize(struct gm_alloc *alloc, uint64_t generation, bool finalized);

/** gm_device_sweep() - discard what is finalized and not pinned. Return: how many. */
size_t gm_device_sweep(struct gm_device *device);

#endif
