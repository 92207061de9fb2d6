// SPDX-License-Identifier: Apache-2.0
/* Allocations: handles, generations, references, and the facts that can change without a copy. */
#include <sys/random.h>

#include "core/mem/mem.h"

#define WALK_BATCH 512 /* allocations visited without letting others have the lock */

static int alloc_compare(const struct gm_alloc *a, const struct gm_alloc *b)
{
	return (a->handle > b->handle) - (a->handle < b->handle);
}

/* NOLINTNEXTLINE */
RB_GENERATE_INTERNAL(gm_alloc_tree, gm_alloc, node, alloc_compare, __attribute__((unused)) static)

/* The allocation with the lowest handle above @handle, on any device, or NULL. */
struct gm_alloc *gm_alloc_after(struct gm_core *core, uint64_t handle)
{
	struct gm_alloc key = { .handle = handle + 1 };

	return key.handle ? RB_NFIND(gm_alloc_tree, &core->allocs, &key) : NULL;
}

struct gm_alloc *gm_alloc_following(struct gm_alloc *alloc)
{
	return RB_NEXT(gm_alloc_tree, NULL, alloc);
}

/* gm_alloc_after() among @device's. Its first comes after 0. */
struct gm_alloc *gm_device_alloc_after(struct gm_device *device, uint64_t handle)
{
	uint64_t first = (uint64_t)device->index << GM_HANDLE_BITS;
	struct gm_alloc *alloc = gm_alloc_after(device->core, MAX(handle, first));

	return alloc && alloc->device == device ? alloc : NULL;
}

/* The next allocation, or NULL. It drops the lock between batches, so that others can go on. */
struct gm_alloc *gm_walk_next_unlocks(struct gm_walk *walk)
{
	struct gm_alloc *alloc;

	if (++walk->visited % WALK_BATCH == 0) {
		gm_unlock(walk->device->core);
		sched_yield();
		gm_lock(walk->device->core);
	}
	alloc = gm_device_alloc_after(walk->device, walk->handle);
	if (alloc)
		walk->handle = alloc->handle;
	return alloc;
}

void gm_alloc_notify_by(struct gm_alloc *alloc, enum gm_event_kind kind, uint64_t bytes, pid_t pid)
{
	const struct gm_config *config = &alloc->device->core->config;
	struct gm_event event = {
		.kind = kind,
		.device = alloc->device->index,
		.handle = alloc->handle,
		.generation = alloc->generation,
		.size = alloc->size,
		.bytes = bytes,
		.owner = alloc->owner,
		.uid = alloc->uid,
		.pid = pid,
	};

	gm_assert_locked(alloc->device->core);
	if (config->notify && !alloc->device->core->restoring)
		config->notify(config->context, &event);
}

static void next_generation(struct gm_alloc *alloc)
{
	struct gm_core *core = alloc->device->core;

	alloc->generation = ++core->generation;
	gm_changed(core, &core->saved, GM_RECORD_CORE);
	gm_alloc_changed(alloc);
}

/* List it, with one reference. Return: 0, -EEXIST if its handle is taken, or -ENOMEM. */
int gm_alloc_enter(struct gm_core *core, struct gm_alloc *alloc)
{
	if (RB_INSERT(gm_alloc_tree, &core->allocs, alloc))
		return -EEXIST;
	if (gm_save_enter(core, &alloc->saved, GM_RECORD_ALLOC) || gm_account_enter(alloc)) {
		gm_save_leave(core, &alloc->saved);
		RB_REMOVE(gm_alloc_tree, &core->allocs, alloc);
		return -ENOMEM;
	}
	alloc->refs = 1;
	alloc->device->totals.files++;
	return 0;
}

static int alloc_name(struct gm_core *core, struct gm_alloc *alloc)
{
	uint64_t bits;
	int err;

	do {
		if (!core->random_left) {
			if (getrandom(core->random, sizeof(core->random), 0) < 0)
				return -errno;
			core->random_left = sizeof(core->random) / sizeof(core->random[0]);
		}
		bits = core->random[--core->random_left] >> (64 - GM_HANDLE_BITS);
		alloc->handle = (uint64_t)alloc->device->index << GM_HANDLE_BITS | bits;
		err = bits ? gm_alloc_enter(core, alloc) : -EEXIST;
	} while (err == -EEXIST);
	if (!err)
		next_generation(alloc);
	return err;
}

/* An empty allocation with no handle, or NULL. Until gm_alloc_enter(), free() ends it. */
struct gm_alloc *gm_alloc_blank(struct gm_device *device, uid_t uid)
{
	struct gm_alloc *alloc = calloc(1, sizeof(*alloc));

	if (!alloc)
		return NULL;
	alloc->device = device;
	alloc->uid = uid;
	alloc->pieces = &alloc->only;
	alloc->touched = gm_now_ms();
	return alloc;
}

int gm_alloc_new(struct gm_device *device, void *owner, uid_t uid, struct gm_alloc **result)
{
	struct gm_alloc *alloc = gm_alloc_blank(device, uid);
	int err;

	if (!alloc)
		return -ENOMEM;
	alloc->owner = owner;
	gm_lock(device->core);
	err = alloc_name(device->core, alloc);
	gm_unlock(device->core);
	if (err)
		free(alloc);
	else
		*result = alloc;
	return err;
}

/* Set the size alone. The caller adds or drops the pieces. */
void gm_alloc_set_size(struct gm_alloc *alloc, uint64_t size)
{
	if (size == alloc->size)
		return;
	alloc->device->totals.requested_bytes += size - alloc->size;
	alloc->size = size;
	next_generation(alloc);
	alloc->version++;
	if (!size) {
		alloc->start = 0;
		alloc->exported = false;
	}
	gm_alloc_notify(alloc, GM_EVENT_RESIZE, size);
}

void gm_alloc_set_finalized(struct gm_alloc *alloc, bool finalized)
{
	if (finalized && !alloc->finalized)
		TAILQ_INSERT_TAIL(&alloc->device->finalized, alloc, final_link);
	else if (!finalized && alloc->finalized)
		TAILQ_REMOVE(&alloc->device->finalized, alloc, final_link);
	alloc->finalized = finalized;
	gm_alloc_changed(alloc);
}

/* A download that is still running has its own reference to the buffer. */
void gm_readahead_drop(struct gm_core *core, struct gm_readahead *entry)
{
	gm_copy_put(entry->copy);
	gm_buffer_put(entry->buffer);
	*entry = (struct gm_readahead){ 0 };
	core->readahead_count--;
}

/* Drop the read-ahead of @alloc, and any that was fetched at or before @made_by. */
void gm_readaheads_drop(struct gm_core *core, const struct gm_alloc *alloc, uint64_t made_by)
{
	for (unsigned int i = 0; i < GM_READAHEADS && core->readahead_count; i++) {
		struct gm_readahead *entry = &core->readaheads[i];

		if (entry->alloc && (entry->alloc == alloc || entry->made_at <= made_by))
			gm_readahead_drop(core, entry);
	}
}

static void alloc_drop_memory(struct gm_alloc *alloc)
{
	gm_readaheads_drop(alloc->device->core, alloc, 0);
	while (alloc->count)
		gm_piece_drop_last(alloc);
	gm_account_settle(alloc);
	gm_alloc_set_finalized(alloc, false);
}

void gm_alloc_unref(struct gm_alloc *alloc)
{
	struct gm_device *device = alloc->device;

	gm_assert_locked(alloc->device->core);
	if (--alloc->refs)
		return;
	alloc_drop_memory(alloc);
	gm_account_leave(alloc);
	gm_save_leave(device->core, &alloc->saved);
	RB_REMOVE(gm_alloc_tree, &device->core->allocs, alloc);
	device->totals.files--;
	device->totals.requested_bytes -= alloc->size;
	gm_alloc_notify(alloc, GM_EVENT_FREE, alloc->size);
	free(alloc);
}

void gm_alloc_put(struct gm_alloc *alloc)
{
	struct gm_core *core = alloc->device->core;

	gm_lock(core);
	gm_alloc_unref(alloc);
	gm_unlock(core);
}

struct gm_alloc *gm_alloc_find(struct gm_core *core, uint64_t handle)
{
	struct gm_alloc key = { .handle = handle }, *alloc;

	gm_lock(core);
	alloc = RB_FIND(gm_alloc_tree, &core->allocs, &key);
	if (alloc)
		alloc->refs++;
	gm_unlock(core);
	return alloc;
}

struct gm_alloc *gm_alloc_next(struct gm_device *device, uint64_t after)
{
	struct gm_alloc *alloc;

	gm_lock(device->core);
	alloc = gm_device_alloc_after(device, after);
	if (alloc)
		alloc->refs++;
	gm_unlock(device->core);
	return alloc;
}

void *gm_alloc_owner(struct gm_alloc *alloc)
{
	void *owner;

	gm_lock(alloc->device->core);
	owner = alloc->owner;
	gm_unlock(alloc->device->core);
	return owner;
}

int gm_alloc_set_owner(struct gm_alloc *alloc, void *owner, uid_t uid)
{
	int err;

	gm_lock(alloc->device->core);
	err = gm_account_transfer(alloc, uid);
	if (!err)
		alloc->owner = owner;
	gm_unlock(alloc->device->core);
	return err;
}

uint64_t gm_alloc_size(struct gm_alloc *alloc)
{
	uint64_t size;

	gm_lock(alloc->device->core);
	size = alloc->size;
	gm_unlock(alloc->device->core);
	return size;
}

/* The one place where pins change. To gain the first, the allocation must be resident. */
void gm_alloc_set_pins(struct gm_alloc *alloc, bool pin, uint32_t holds)
{
	bool pinned = pin || holds, changes = pinned != gm_alloc_firm(alloc);

	gm_assert_locked(alloc->device->core);
	if (changes)
		gm_pieces_begin(alloc);
	if (alloc->pin && !pin)
		gm_account_unpin(alloc);
	alloc->pin = pin;
	alloc->holds = holds;
	gm_alloc_changed(alloc);
	if (!changes)
		return;
	gm_pieces_end(alloc);
	alloc->touched = gm_now_ms();
	gm_alloc_notify(alloc, pinned ? GM_EVENT_PIN : GM_EVENT_UNPIN, alloc->size);
	if (!pinned)
		pthread_cond_broadcast(&alloc->device->core->room);
}

void gm_alloc_set_loading(struct gm_alloc *alloc, bool loading)
{
	if (alloc->loading == loading)
		return;
	gm_pieces_begin(alloc);
	alloc->loading = loading;
	gm_pieces_end(alloc);
	alloc->touched = gm_now_ms();
}

void gm_alloc_set_deleted(struct gm_alloc *alloc, bool deleted)
{
	gm_lock(alloc->device->core);
	gm_pieces_begin(alloc);
	alloc->deleted = deleted;
	gm_pieces_end(alloc);
	gm_alloc_set_pins(alloc, alloc->pin && !deleted, alloc->holds);
	gm_unlock(alloc->device->core);
}

/* Return -ESTALE if it was discarded, or resized since @generation. 0 matches any generation. */
int gm_alloc_check(const struct gm_alloc *alloc, uint64_t generation)
{
	return alloc->discarded || (generation && generation != alloc->generation) ? -ESTALE : 0;
}

int gm_alloc_finalize(struct gm_alloc *alloc, uint64_t generation, bool finalized)
{
	int err;

	gm_lock(alloc->device->core);
	err = gm_alloc_check(alloc, generation);
	if (!err) {
		gm_alloc_set_finalized(alloc, finalized);
		pthread_cond_broadcast(&alloc->device->core->room);
	}
	gm_unlock(alloc->device->core);
	return err;
}

/*
 * Discard the earliest finalized allocation that is not in use. Those in use move to the end of the
 * list, so that the next call does not pass over them all again.
 */
bool gm_device_discard_one(struct gm_device *device)
{
	struct gm_alloc *alloc, *busy;
	uint64_t size;

	TAILQ_FOREACH(alloc, &device->finalized, final_link)
		if (!gm_alloc_firm(alloc) && !alloc->leased && !alloc->gate &&
		    !gm_pieces_moving(alloc, 0))
			break;
	if (!alloc)
		return false;
	while ((busy = TAILQ_FIRST(&device->finalized)) != alloc) {
		TAILQ_REMOVE(&device->finalized, busy, final_link);
		TAILQ_INSERT_TAIL(&device->finalized, busy, final_link);
	}
	size = alloc->size;
	alloc_drop_memory(alloc);
	alloc->discarded = true;
	gm_alloc_set_size(alloc, 0);
	gm_alloc_notify(alloc, GM_EVENT_DISCARD, size);
	return true;
}

size_t gm_device_sweep(struct gm_device *device)
{
	size_t count = 0;

	for (bool more = true; more; count += more) {
		gm_lock(device->core);
		more = gm_device_discard_one(device);
		gm_unlock(device->core);
	}
	return count;
}
