// SPDX-License-Identifier: Apache-2.0
/*
 * The pool: temporaries that are known by their address, as malloc()'s blocks are. There is one for
 * the process, because PyTorch's hooks take no argument that could say which.
 */
#include <inttypes.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/internal.h"

#define PEERS_MOST 64

struct lot {
	struct gpumem_block block;
	struct gpumem_buffer *buffer;
	LIST_ENTRY(lot) link;
};

/** struct source - where allocations come from. */
struct source {
	struct gpumem *mount; /* holds a reference */
	int device, ordinal; /* the device to use for the GPU @ordinal, or both -1 */
	unsigned int flags;
};

/* All under the lock. */
static struct {
	struct source source;
	void *by_address;
	LIST_HEAD(, lot) lots;
	/* Threads that are walking the list without the lock. No block may be removed meanwhile. */
	unsigned int granting;
	unsigned int epoch; /* gm_process_epoch() when @granting was counted */
	uint64_t peers[PEERS_MOST]; /* for each GPU, a bit for each that may use its memory */
} pool;

/* Overlapping blocks compare equal, so looking up one byte finds the block that contains it. */
static int compare(const void *left, const void *right)
{
	const struct gpumem_block *a = left, *b = right;

	if (a->pointer < b->pointer)
		return b->pointer - a->pointer >= a->size ? -1 : 0;
	return a->pointer - b->pointer >= b->size;
}

static struct lot *find(uint64_t address)
{
	struct gpumem_block key = { .pointer = address, .size = 1 };
	struct lot **found = tfind(&key, &pool.by_address, compare);

	return found ? *found : NULL;
}

static int refuse(int err, uint64_t address, const char *why)
{
	char name[32];

	snprintf(name, sizeof(name), "%#" PRIx64, address);
	return gm_error_say(err, name, "%s", why);
}

/* Unless @replace is set, an existing source is kept. */
static void set_source(struct source source, bool replace)
{
	struct gpumem *unused = source.mount;

	gm_mount_get(source.mount);
	gm_process_lock();
	if (replace || !pool.source.mount) {
		unused = pool.source.mount;
		pool.source = source;
	}
	gm_process_unlock();
	if (unused)
		gm_mount_put(unused);
}

int gpumem_pool_use(struct gpumem *mount, int device, unsigned int flags)
{
	int err = gm_error_flags(flags, GPUMEM_KEEP, mount->root), ordinal = -1;

	if (!err && device != GPUMEM_ANY_DEVICE) {
		ordinal = gpumem_device_ordinal(mount, (unsigned int)device);
		err = ordinal < 0 ? ordinal : 0;
	}
	if (!err)
		set_source((struct source){ mount, device, ordinal, flags }, true);
	return err;
}

static int get_source(struct source *source)
{
	for (;;) {
		struct gpumem *mount;
		int err;

		gm_process_lock();
		*source = pool.source;
		if (source->mount)
			source->mount->refs++;
		gm_process_unlock();
		if (source->mount)
			return 0;
		err = gpumem_open_primary(NULL, &mount);
		if (err)
			return err;
		set_source((struct source){ mount, GPUMEM_ANY_DEVICE, -1, 0 }, false);
		gpumem_close(mount);
	}
}

static int make_buffer(int ordinal, uint64_t size, struct gpumem_buffer **buffer)
{
	struct source source;
	int device, err = get_source(&source);

	if (err)
		return err;
	device = ordinal >= 0 && ordinal == source.ordinal ?
			 source.device :
			 gpumem_device_of_ordinal(source.mount, ordinal);
	err = device < 0 ? device : 0;
	if (!err && source.flags & GPUMEM_KEEP)
		err = gpumem_temp_keep(source.mount, (unsigned int)device);
	if (!err)
		err = gpumem_alloc(source.mount, (unsigned int)device, size, 0, buffer);
	gm_mount_put(source.mount);
	return err;
}

static void describe(struct lot *lot)
{
	const struct gm_card *card = lot->buffer->card;
	CUcontext current = NULL;
	CUdevice device;

	lot->block.pointer = gpumem_buffer_pointer(lot->buffer);
	lot->block.size = lot->buffer->size;
	lot->block.handle = lot->buffer->handle;
	lot->block.ordinal = card->ordinal;
	if (card->driver->cuCtxGetCurrent(&current) || !current ||
	    card->driver->cuCtxGetDevice(&device) || device != card->device)
		current = card->context;
	lot->block.context = current;
}

/* Add the block and read its peers under one lock, so that a concurrent grant cannot miss it. */
static int enlist(struct lot *lot, uint64_t *peers)
{
	bool listed;

	gm_process_lock();
	listed = tsearch(lot, &pool.by_address, compare);
	if (listed)
		LIST_INSERT_HEAD(&pool.lots, lot, link);
	*peers = lot->block.ordinal < PEERS_MOST ? pool.peers[lot->block.ordinal] : 0;
	gm_process_unlock();
	return listed ? 0 : gm_error(-ENOMEM, lot->buffer->name);
}

/* A forked child has none of the threads that were granting. */
static void lock_lots(void)
{
	gm_process_lock();
	if (pool.epoch != gm_process_epoch())
		pool.granting = 0;
	pool.epoch = gm_process_epoch();
}

/* Remove the block that starts at @pointer from the lists. Silent. */
static int delist(uint64_t pointer, struct lot **lot)
{
	int err = 0;

	lock_lots();
	while (pool.granting)
		gm_process_wait();
	*lot = find(pointer);
	if (!*lot || (*lot)->block.pointer != pointer) {
		err = *lot ? -EINVAL : -ENOENT;
	} else {
		tdelete(*lot, &pool.by_address, compare);
		LIST_REMOVE(*lot, link);
	}
	gm_process_unlock();
	return err;
}

int gpumem_pool_alloc(int ordinal, uint64_t size, uint64_t *pointer)
{
	struct lot *lot, *listed;
	uint64_t peers;
	int err;

	if (!size)
		return gm_error_say(-EINVAL, "pool", "an allocation cannot be empty");
	lot = calloc(1, sizeof(*lot));
	if (!lot)
		return gm_error(-ENOMEM, "pool");
	err = make_buffer(ordinal, size, &lot->buffer);
	if (err)
		goto free_lot;
	describe(lot);
	err = enlist(lot, &peers);
	if (err)
		goto end_buffer;
	for (; peers && !err; peers &= peers - 1)
		err = gpumem_grant(lot->buffer, __builtin_ctzll(peers));
	if (!err) {
		*pointer = lot->block.pointer;
		return 0;
	}

	delist(lot->block.pointer, &listed);
end_buffer:
	gm_attachment_end(lot->buffer, GPUMEM_IOC_RELEASE);
free_lot:
	free(lot);
	return err;
}

static int refuse_free(int err, uint64_t pointer)
{
	return refuse(err, pointer, "not the start of an allocation of the pool");
}

int gpumem_pool_free(uint64_t pointer)
{
	struct lot *lot;
	int err = delist(pointer, &lot);

	if (err)
		return refuse_free(err, pointer);
	err = gpumem_detach(lot->buffer);
	free(lot);
	return err;
}

/* Remove the block from the lists first: once freed, its address may be reused at any time. */
int gpumem_pool_free_async(uint64_t pointer, void *stream)
{
	struct lot *lot;
	uint64_t peers;
	int err = delist(pointer, &lot);

	if (err)
		return refuse_free(err, pointer);
	err = gm_free_async(lot->buffer, stream, GPUMEM_IOC_RELEASE);
	if (!err || enlist(lot, &peers))
		free(lot);
	return err;
}

/* Return: a block of @context, or 0. */
static uint64_t any_of(const void *context)
{
	const struct lot *lot;
	uint64_t pointer;

	gm_process_lock();
	for (lot = LIST_FIRST(&pool.lots); lot && lot->block.context != context;)
		lot = LIST_NEXT(lot, link);
	pointer = lot ? lot->block.pointer : 0;
	gm_process_unlock();
	return pointer;
}

int gpumem_pool_clear(void *context)
{
	uint64_t pointer;
	int err = 0;

	while ((pointer = any_of(context)))
		err = gpumem_pool_free(pointer) ?: err;
	return err;
}

int gpumem_pool_find(uint64_t address, struct gpumem_block *block)
{
	const struct lot *lot;

	gm_process_lock();
	lot = find(address);
	if (lot)
		*block = lot->block;
	gm_process_unlock();
	return lot ? 0 : refuse(-ENOENT, address, "not in an allocation of the pool");
}

int gpumem_pool_grant(int ordinal, int peer)
{
	struct lot *lot;
	uint64_t before;
	int err = 0;

	if (ordinal < 0 || ordinal >= PEERS_MOST || peer < 0 || peer >= PEERS_MOST)
		return gm_error_say(-EINVAL, "pool", "peers need ordinals below %d", PEERS_MOST);
	lock_lots();
	before = pool.peers[ordinal];
	pool.peers[ordinal] |= (uint64_t)1 << peer;
	pool.granting++;
	for (lot = LIST_FIRST(&pool.lots); lot && !err; lot = LIST_NEXT(lot, link)) {
		if (lot->block.ordinal != ordinal)
			continue;
		gm_process_unlock();
		err = gpumem_grant(lot->buffer, peer);
		gm_process_lock();
	}
	if (err)
		pool.peers[ordinal] &= before | ~((uint64_t)1 << peer);
	pool.granting--;
	gm_process_wake();
	gm_process_unlock();
	return err;
}

void *gpumem_torch_alloc(size_t size, int ordinal, void *stream)
{
	uint64_t pointer = 0;

	(void)stream;
	/* Retry, because a framework would treat an interrupted wait as out of memory. */
	while (gpumem_pool_alloc(ordinal, size, &pointer) == -EINTR)
		;
	return (void *)(uintptr_t)pointer;
}

void gpumem_torch_free(void *pointer, size_t size, int ordinal, void *stream)
{
	(void)size;
	(void)ordinal;
	(void)stream;
	if (pointer)
		gpumem_pool_free((uintptr_t)pointer);
}

void *gpumem_cupy_malloc(void *unused, size_t size, int ordinal)
{
	(void)unused;
	return gpumem_torch_alloc(size, ordinal, NULL);
}

void gpumem_cupy_free(void *unused, void *pointer, int ordinal)
{
	(void)unused;
	gpumem_torch_free(pointer, 0, ordinal, NULL);
}
