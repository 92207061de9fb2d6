// SPDX-License-Identifier: Apache-2.0
/*
 * Device memory: extents from the driver, and the regions and blocks that are cut from them.
 *
 * A freed extent is kept as spare for a moment. That way freeing makes no driver call, the extent's
 * last copy can finish, and the next allocation of that size need not ask the driver.
 *
 * A block's gm_range.owner is its piece. It is NULL while a piece is moving into the block, and it
 * is the region while the block is retired: freed, but perhaps still in use by a copy.
 */
#include <unistd.h>

#include "core/mem/mem.h"

/* Return -EAGAIN if it would eat into the headroom. */
static int driver_create_unlocks(struct gm_device *device, uint64_t size, bool scratch,
				 struct gm_memory *memory)
{
	uint64_t free_bytes;
	int err = gm_device_ask_free_unlocks(device, &free_bytes);

	if (device->lost)
		return -EIO;
	if (!err && !scratch && device->bytes + device->creating_bytes > gm_device_ceiling(device))
		return -EAGAIN;
	device->creates.running += (int64_t)size;
	device->creates.begun += (int64_t)size;
	gm_unlock(device->core);
	err = gm_backend(device->core)->create(device->gpu, size, memory);
	gm_lock(device->core);
	device->creates.running -= (int64_t)size;
	return gm_device_check(device, err);
}

static void extent_free(struct gm_device *device, struct gm_extent *extent, uint64_t last_use)
{
	gm_assert_locked(device->core);
	extent->last_use = last_use;
	extent->freed_at = gm_now_ms();
	TAILQ_INSERT_TAIL(&device->spare, extent, link);
	device->spare_bytes += (int64_t)extent->memory.size;
}

static struct gm_extent *extent_new(struct gm_device *device)
{
	struct gm_extent *extent = calloc(1, sizeof(*extent));

	if (!extent || gm_save_enter(device->core, &extent->saved, GM_RECORD_EXTENT)) {
		free(extent);
		return NULL;
	}
	extent->device = device->index;
	extent->fd = -1;
	return extent;
}

static void extent_delete(struct gm_device *device, struct gm_extent *extent)
{
	gm_save_leave(device->core, &extent->saved);
	free(extent);
}

/* Record a new extent, and have the keeper hold it, so that it outlives the process. */
static int extent_keep_unlocks(struct gm_device *device, struct gm_extent *extent)
{
	struct gm_core *core = device->core;
	gm_slot slot = extent->saved.slot;
	int fd, err;

	gm_changed(core, &extent->saved, GM_RECORD_EXTENT);
	if (!slot || core->lasting.memory_dies)
		return 0;
	gm_unlock(core);
	err = gm_backend(core)->export(device->gpu, &extent->memory, &fd);
	if (!err) {
		err = gm_save_keep(core, slot, fd);
		close(fd);
	}
	gm_lock(core);
	extent->kept = !err;
	return gm_device_check(device, err);
}

/**
 * gm_extent_create() - ask the driver. The caller has seen to the limit.
 * @scratch: it replaces a larger one in a moment, so it may borrow from the headroom; follow
 *	with gm_scratch_end()
 *
 * Return: 0, -EAGAIN if other programs have left less than we thought, -ENOSPC if the driver
 * refuses though it seems to have room, or another error.
 */
int gm_extent_create(struct gm_op *op, struct gm_device *device, uint64_t size, bool scratch,
		     struct gm_extent **result)
{
	struct gm_extent *extent = extent_new(device);
	int64_t claimed = scratch ? 0 : (int64_t)size;
	int err;

	if (!extent)
		return -ENOMEM;
	device->creating_bytes += claimed;
	err = gm_device_use(op, device);
	if (err)
		goto free_extent;

	err = driver_create_unlocks(device, size, scratch, &extent->memory);
	if (err)
		goto unuse;
	/* It is the driver's already, and not in gm_device.bytes yet. */
	device->creates.running += (int64_t)size;
	err = extent_keep_unlocks(device, extent);
	device->creates.running -= (int64_t)size;
	if (err)
		goto unkept;

	device->creating_bytes -= claimed;
	device->bytes += (int64_t)size;
	device->scratch_bytes += scratch ? (int64_t)size : 0;
	device->extents++;
	*result = extent;
	return 0;

unkept:
	device->creating_bytes -= claimed;
	device->bytes += (int64_t)size;
	device->extents++;
	gm_extent_forbid_reuse(device, extent);
	extent_free(device, extent, 0);
	return err;

unuse:
	gm_device_unuse(device);
free_extent:
	device->creating_bytes -= claimed;
	extent_delete(device, extent);
	return err;
}

/* Map the memory that an earlier daemon exported as @fd. On success the extent owns @fd. */
int gm_extent_import_unlocks(struct gm_device *device, int fd, uint64_t size, gm_slot slot,
			     struct gm_extent **result)
{
	struct gm_extent *extent = extent_new(device);
	int err;

	if (!extent)
		return -ENOMEM;
	err = gm_device_use(&(struct gm_op){ 0 }, device);
	if (err)
		goto free_extent;
	gm_unlock(device->core);
	err = gm_backend(device->core)->import(device->gpu, fd, size, &extent->memory);
	gm_lock(device->core);
	if (err)
		goto unuse;

	extent->saved.slot = slot;
	extent->fd = fd;
	extent->kept = true;
	device->bytes += (int64_t)size;
	device->extents++;
	*result = extent;
	return 0;

unuse:
	gm_device_unuse(device);
free_extent:
	extent_delete(device, extent);
	return gm_device_check(device, err);
}

void gm_extent_forbid_reuse(struct gm_device *device, struct gm_extent *extent)
{
	extent->no_reuse = true;
	gm_changed(device->core, &extent->saved, GM_RECORD_EXTENT);
}

/* The largest spare extent of @least to @most bytes that can be used now, or NULL. */
struct gm_extent *gm_spare_find(struct gm_device *device, uint64_t least, uint64_t most)
{
	struct gm_extent *extent, *best = NULL;
	uint64_t frontier = gm_frontier(device);

	TAILQ_FOREACH(extent, &device->spare, link) {
		uint64_t size = extent->memory.size;

		if (size < least || size > most || extent->no_reuse || extent->last_use > frontier)
			continue;
		if (size == most)
			return extent;
		best = extent;
		least = size + 1;
	}
	return best;
}

void gm_spare_take(struct gm_device *device, struct gm_extent *extent)
{
	TAILQ_REMOVE(&device->spare, extent, link);
	device->spare_bytes -= (int64_t)extent->memory.size;
}

static int spare_release_unlocks(struct gm_device *device, struct gm_extent *extent)
{
	uint64_t size = extent->memory.size;
	gm_slot key = extent->kept ? extent->saved.slot : 0;
	int err;

	TAILQ_REMOVE(&device->spare, extent, link);
	device->releases.running += (int64_t)size;
	device->releases.begun += (int64_t)size;
	extent->kept = false;
	gm_unlock(device->core);
	if (key)
		gm_save_drop(device->core, key);
	if (extent->fd >= 0)
		close(extent->fd);
	extent->fd = -1;
	err = gm_backend(device->core)->release(device->gpu, &extent->memory);
	gm_lock(device->core);
	device->releases.running -= (int64_t)size;
	pthread_cond_broadcast(&device->core->changed);

	gm_device_check(device, err);
	if (err && err != -ENODEV) {
		gm_extent_forbid_reuse(device, extent);
		TAILQ_INSERT_TAIL(&device->spare, extent, link);
		return -EIO;
	}
	device->bytes -= (int64_t)size;
	device->spare_bytes -= (int64_t)size;
	device->extents--;
	gm_device_unuse(device);
	extent_delete(device, extent);
	return 1;
}

/* A step that gives the oldest spare extent back, if it has been spare since @freed_by. */
int gm_spare_step(struct gm_op *op, struct gm_device *device, uint64_t freed_by)
{
	struct gm_extent *extent = TAILQ_FIRST(&device->spare);

	if (!extent || extent->freed_at > freed_by)
		return 0;
	if (gm_frontier_step(op, device, extent->last_use))
		return 1;
	return spare_release_unlocks(device, extent);
}

unsigned int gm_size_class(uint64_t size)
{
	unsigned int bits = 64 - (unsigned int)__builtin_clzll((size - 1) | (GM_RANGE_ALIGN - 1));

	return MIN(bits - 8, GM_SIZE_CLASSES - 1);
}

/* It takes over @extent, even when it fails. */
int gm_region_add(struct gm_device *device, struct gm_extent *extent, struct gm_region **result)
{
	struct gm_region *region = calloc(1, sizeof(*region));

	if (!region || gm_span_add(device->blocks, &region->span, extent->memory.size)) {
		free(region);
		extent_free(device, extent, 0);
		return -ENOMEM;
	}
	region->extent = extent;
	TAILQ_INSERT_TAIL(&device->regions, region, link);
	device->region_bytes += (int64_t)region->span.size;
	device->region_count++;
	*result = region;
	return 0;
}

/* End an empty region. Return its extent. */
static struct gm_extent *region_dissolve(struct gm_device *device, struct gm_region *region)
{
	struct gm_extent *extent = region->extent;

	device->region_bytes -= (int64_t)region->span.size;
	device->region_count--;
	gm_span_remove(device->blocks, &region->span);
	TAILQ_REMOVE(&device->regions, region, link);
	free(region);
	return extent;
}

/* Free a region that has no blocks. A closed one is left to the thread that is emptying it. */
void gm_region_drop_if_empty(struct gm_device *device, struct gm_region *region)
{
	if (!region->span.used && !region->span.closed)
		extent_free(device, region_dissolve(device, region), 0);
}

static void block_free(struct gm_device *device, struct gm_range *block)
{
	device->block_bytes -= (int64_t)block->size;
	device->block_freed_at = gm_now_ms();
	gm_range_free(device->blocks, block);
}

static void region_collect(struct gm_device *device, struct gm_region *region)
{
	struct gm_range *range, *next;

	for (range = region->span.first; range; range = next) {
		/* Freeing a block may swallow the hole behind it, but never the next block. */
		next = range->next && range->next->hole ? range->next->next : range->next;
		if (!range->hole && range->owner == region)
			block_free(device, range);
	}
	device->retired_bytes -= (int64_t)region->retired_bytes;
	region->retired_bytes = 0;
	gm_region_drop_if_empty(device, region);
}

/* A step that turns retired blocks into holes. */
int gm_regions_step(struct gm_op *op, struct gm_device *device)
{
	struct gm_region *region = TAILQ_FIRST(&device->regions);

	if (!device->retired_bytes)
		return 0;
	while (!region->retired_bytes)
		region = TAILQ_NEXT(region, link);
	if (!gm_frontier_step(op, device, region->last_use))
		region_collect(device, region);
	return 1;
}

static void block_count(struct gm_device *device, const struct gm_range *block)
{
	device->block_bytes += (int64_t)block->size;
	device->classes[gm_size_class(block->size)].allocated++;
}

/* Allocate a block at the end of @region, or with NULL in any region. */
int gm_place_block(struct gm_device *device, struct gm_region *region, uint64_t size,
		   struct gm_place *place)
{
	int err;

	gm_assert_locked(device->core);
	*place = (struct gm_place){ 0 };
	if (region)
		err = gm_range_alloc_last(device->blocks, &region->span, size, &place->block);
	else
		err = gm_range_alloc(device->blocks, size, &place->block);
	if (!err)
		block_count(device, place->block);
	return err;
}

/* Allocate the block at @offset, past all others of @region. Return: 0, -ENOSPC or -ENOMEM. */
int gm_place_block_at(struct gm_device *device, struct gm_region *region, uint64_t offset,
		      uint64_t size, struct gm_place *place)
{
	int err = gm_range_alloc_at(device->blocks, &region->span, offset, size, &place->block);

	if (!err)
		block_count(device, place->block);
	return err;
}

void gm_place_extent(struct gm_device *device, struct gm_extent *extent, struct gm_place *place)
{
	*place = (struct gm_place){ .extent = extent };
	device->classes[gm_size_class(extent->memory.size)].allocated++;
}

/* Resize a block where it lies. No copy may still use what it gives up. */
int gm_place_resize(struct gm_device *device, struct gm_place *place, uint64_t size)
{
	uint64_t old = place->block->size;
	int err = gm_range_resize(device->blocks, place->block, size);

	if (err)
		return err;
	device->block_bytes += (int64_t)size - (int64_t)old;
	device->classes[gm_size_class(old)].freed++;
	device->classes[gm_size_class(size)].allocated++;
	return 0;
}

/* If a block is alone in its region, and at its start, make the whole region its extent. */
bool gm_place_take_over_region(struct gm_device *device, struct gm_place *place)
{
	struct gm_range *block = place->block;
	struct gm_region *region = gm_block_region(block);

	if (block->offset || region->span.used != block->size || region->span.closed)
		return false;
	device->classes[gm_size_class(block->size)].freed++;
	block_free(device, block);
	gm_place_extent(device, region_dissolve(device, region), place);
	return true;
}

static void block_retire(struct gm_device *device, struct gm_range *block, uint64_t last_use)
{
	struct gm_region *region = gm_block_region(block);

	if (last_use <= gm_frontier(device)) {
		block_free(device, block);
		gm_region_drop_if_empty(device, region);
		return;
	}
	block->owner = region;
	region->last_use = MAX(region->last_use, last_use);
	region->retired_bytes += block->size;
	device->retired_bytes += (int64_t)block->size;
}

/* Empty @place, which may be empty already. */
void gm_place_free(struct gm_device *device, struct gm_place *place, uint64_t last_use)
{
	gm_assert_locked(device->core);
	if (!place->extent && !place->block)
		return;
	device->classes[gm_size_class(gm_place_size(place))].freed++;
	if (place->block)
		block_retire(device, place->block, last_use);
	else
		extent_free(device, place->extent, last_use);
	*place = (struct gm_place){ 0 };
}

/* Wait for another thread's release, which may bring the device back under its cap. */
static bool await_release_unlocks(struct gm_device *device)
{
	if (!device->releases.running)
		return false;
	gm_cond_wait(&device->core->changed, &device->core->lock);
	return true;
}

/* The extent that a scratch extent replaced is free now. Release enough to get under the cap. */
void gm_scratch_end(struct gm_op *op, struct gm_device *device, uint64_t size)
{
	while (device->bytes + device->creating_bytes > gm_device_cap(device) &&
	       (gm_regions_step(op, device) || gm_spare_step(op, device, UINT64_MAX) > 0 ||
		await_release_unlocks(device)))
		;
	device->scratch_bytes -= (int64_t)size;
	pthread_cond_broadcast(&device->core->changed);
}
