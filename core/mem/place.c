// SPDX-License-Identifier: Apache-2.0
/*
 * Places on the device: whole extents, and blocks of regions.
 *
 * A block's owner is its piece, nobody while a move into it runs, or its region once it is freed
 * and waits for the frontier.
 */
#include "core/mem/mem.h"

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
		gm_extent_free(device, extent, 0);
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

/* A closed region stays until whoever is emptying it opens it again. */
void gm_region_drop_if_empty(struct gm_device *device, struct gm_region *region)
{
	if (!region->span.used && !region->span.closed)
		gm_extent_free(device, region_dissolve(device, region), 0);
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

/* A block from the end of @region, or from any if that is NULL. */
int gm_place_block(struct gm_device *device, struct gm_region *region, uint64_t size,
		   struct gm_place *place)
{
	int err;

	*place = (struct gm_place){ 0 };
	if (region)
		err = gm_range_alloc_last(device->blocks, &region->span, size, &place->block);
	else
		err = gm_range_alloc(device->blocks, size, &place->block);
	if (err)
		return err;
	device->block_bytes += (int64_t)place->block->size;
	device->classes[gm_size_class(size)].allocated++;
	return 0;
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
bool gm_place_annex_region(struct gm_device *device, struct gm_place *place)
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
	if (!place->extent && !place->block)
		return;
	device->classes[gm_size_class(gm_place_size(place))].freed++;
	if (place->block)
		block_retire(device, place->block, last_use);
	else
		gm_extent_free(device, place->extent, last_use);
	*place = (struct gm_place){ 0 };
}
