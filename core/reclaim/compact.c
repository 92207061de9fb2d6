// SPDX-License-Identifier: Apache-2.0
/*
 * Getting memory back without swapping: trimming tails, emptying regions, and closing an empty GPU.
 *
 * The driver cannot shrink a handle, so trimming and emptying copy what is in use into a smaller
 * one. On a full device, that "scratch" extent is borrowed from the headroom until the larger one
 * has been released.
 */
#include "core/reclaim/reclaim.h"

/* Regions are tried emptiest first, so after this many failures the rest will be no better. */
#define REGION_TRIES_MOST 16
#define SETTLE_MS 1000

static int trim_block(struct gm_op *op, struct gm_piece *piece)
{
	struct gm_device *device = piece->alloc->device;
	int step = gm_writes_step(op, LIST_FIRST(&piece->writes));

	if (!step)
		step = gm_frontier_step(op, device, piece->last_use);
	if (step)
		return step;
	gm_piece_begin(piece);
	step = gm_place_resize(device, &piece->place, piece->granted);
	gm_piece_end(piece);
	return step ? step : 1;
}

static int trim_extent(struct gm_op *op, struct gm_piece *piece)
{
	struct gm_alloc *alloc = piece->alloc;
	struct gm_device *device = alloc->device;
	uint64_t offset = piece->offset, size = piece->granted;
	struct gm_extent *extent;
	struct gm_place place;
	int err;

	alloc->refs++;
	err = gm_extent_create(op, device, size, true, &extent);
	if (err)
		goto unref;
	gm_place_extent(device, extent, &place);
	/* The lock was dropped, so it may have grown, moved or gone. */
	piece = gm_piece_at(alloc, offset);
	if (piece && piece->has_tail && piece->motion == GM_STILL && !piece->small &&
	    piece->granted == size)
		err = gm_move_now(op, piece, &place);
	else
		gm_place_free(device, &place, 0);
	gm_scratch_end(op, device, size);
unref:
	gm_alloc_unref(alloc);
	return err ? err : 1;
}

/* A step that trims a piece that is not moving. Return -ENOSPC if no scratch extent can be had. */
int gm_piece_trim(struct gm_op *op, struct gm_piece *piece)
{
	return piece->small ? trim_block(op, piece) : trim_extent(op, piece);
}

/* The region with the most room, of those that this pass has not tried. */
static struct gm_region *emptiest_region(struct gm_device *device, uint64_t pass)
{
	struct gm_region *region, *best = NULL;
	uint64_t most = 0;

	TAILQ_FOREACH(region, &device->regions, link) {
		uint64_t room = region->span.size - region->span.used + region->retired_bytes;

		if (region->pass != pass && room > most) {
			best = region;
			most = room;
		}
	}
	return best;
}

/* The piece in a range, if it has one. */
static struct gm_piece *range_piece(const struct gm_range *range)
{
	return range->hole || range->owner == range->span ? NULL : range->owner;
}

/* Whether another thread is moving a piece out of the region, or has set a block aside in it. */
static bool region_in_flux(const struct gm_region *region)
{
	for (const struct gm_range *range = region->span.first; range; range = range->next) {
		const struct gm_piece *piece = range_piece(range);

		if (piece ? piece->motion != GM_STILL : !range->hole && !range->owner)
			return true;
	}
	return false;
}

/*
 * Wait for the moves in a closed region to end; return false if they take too long. Until they
 * have, the region cannot come free, and borrowing a scratch extent for it would gain nothing.
 */
static bool region_settles_unlocks(struct gm_device *device, const struct gm_region *region)
{
	uint64_t deadline = gm_now_ms() + SETTLE_MS;

	while (region_in_flux(region)) {
		if (gm_now_ms() > deadline)
			return false;
		gm_wait_ms_unlocks(device->core, &device->core->changed, SETTLE_MS / 100);
	}
	return true;
}

/** struct evacuation - the blocks that leave a region, and where each goes. */
struct evacuation {
	struct gm_device *device;
	struct relocation {
		struct gm_alloc *alloc; /* referenced */
		struct gm_place place;
		uint32_t size;
	} * blocks;
	size_t count;
	uint64_t unplaced; /* bytes that no other region's holes can take */
	bool worthwhile;
};

/* List the region's blocks, and find holes for them elsewhere. The region is closed. */
static int evacuation_plan(struct evacuation *evacuation, const struct gm_region *region)
{
	struct gm_device *device = evacuation->device;
	const struct gm_range *range;
	size_t ranges = 0, holes = 0;
	uint64_t bytes = 0;

	for (range = region->span.first; range; range = range->next)
		ranges++;
	evacuation->blocks = calloc(ranges + 1, sizeof(*evacuation->blocks));
	if (!evacuation->blocks)
		return -ENOMEM;
	for (range = region->span.first; range; range = range->next) {
		struct relocation *block = &evacuation->blocks[evacuation->count];
		struct gm_piece *piece = range_piece(range);

		holes += !piece;
		if (!piece)
			continue;
		block->alloc = piece->alloc;
		block->alloc->refs++;
		block->size = piece->size;
		evacuation->count++;
		bytes += piece->size;
		if (gm_place_block(device, NULL, piece->size, &block->place))
			evacuation->unplaced += piece->size;
	}
	/* Even when no memory comes free, joining holes lets the next region's blocks in. */
	evacuation->worthwhile =
		gm_round_up(evacuation->unplaced, device->granule) < region->span.size ||
		evacuation->unplaced < bytes || holes > 1;
	/* A lone block that begins its region can grow in place, or take the region over. */
	evacuation->worthwhile |= evacuation->count == 1 && !range_piece(region->span.first);
	return 0;
}

/* Make a region for the blocks that found no hole. Return its size, or an error. */
static int64_t evacuation_add_region(struct gm_op *op, struct evacuation *evacuation, uint64_t pass)
{
	struct gm_device *device = evacuation->device;
	uint64_t size = gm_round_up(evacuation->unplaced, device->granule);
	struct gm_extent *extent;
	struct gm_region *region;
	int err;

	if (!size)
		return 0;
	err = gm_extent_create(op, device, size, true, &extent);
	if (err)
		return err;
	err = gm_region_add(device, extent, &region);
	if (!err) {
		region->pass = pass;
		for (size_t i = 0; i < evacuation->count && !err; i++)
			if (!evacuation->blocks[i].place.block)
				err = gm_place_block(device, region, evacuation->blocks[i].size,
						     &evacuation->blocks[i].place);
		gm_region_drop_if_empty(device, region);
	}
	if (err)
		gm_scratch_end(op, device, size);
	return err ? err : (int64_t)size;
}

/* The piece that was planned for, if it is not moving and has neither left nor grown. */
static struct gm_piece *planned_piece(const struct relocation *block,
				      const struct gm_region *region)
{
	struct gm_piece *piece = block->alloc->count ? block->alloc->pieces[0] : NULL;

	if (!piece || !piece->place.block || gm_block_region(piece->place.block) != region)
		return NULL;
	return piece->motion == GM_STILL && piece->granted <= block->size ? piece : NULL;
}

static int evacuation_move(struct gm_op *op, struct evacuation *evacuation,
			   const struct gm_region *region)
{
	struct gm_device *device = evacuation->device;
	struct gm_moves moves;
	uint64_t moved = 0;
	int err = 0, late;

	gm_moves_init(&moves);
	for (size_t i = 0; i < evacuation->count && err >= 0; i++) {
		struct relocation *block = &evacuation->blocks[i];
		struct gm_piece *piece = planned_piece(block, region);

		if (!piece)
			continue;
		moved += piece->valid;
		err = gm_move_start(op, &moves, piece, &block->place);
		block->place.block = NULL;
		if (!err && gm_moves_full(&moves))
			err = gm_moves_step(op, &moves, true);
	}
	late = gm_moves_drain(op, &moves);
	if (err < 0 || late)
		return err < 0 ? err : late;
	device->totals.compactions++;
	device->totals.compacted_bytes += moved;
	gm_device_notify(device, GM_EVENT_COMPACT, moved);
	return 1;
}

static void evacuation_end(struct evacuation *evacuation)
{
	for (size_t i = 0; i < evacuation->count; i++) {
		gm_place_free(evacuation->device, &evacuation->blocks[i].place, 0);
		gm_alloc_unref(evacuation->blocks[i].alloc);
	}
	free(evacuation->blocks);
}

static int empty_region(struct gm_op *op, struct gm_device *device, struct gm_region *region,
			uint64_t pass)
{
	struct evacuation evacuation = { .device = device };
	int64_t scratch = 0;
	int step;

	region->pass = pass;
	gm_span_set_closed(device->blocks, &region->span, true);
	step = region_settles_unlocks(device, region) ? evacuation_plan(&evacuation, region) : 0;
	if (!step && evacuation.worthwhile) {
		scratch = evacuation_add_region(op, &evacuation, pass);
		step = scratch < 0 ? (int)scratch : evacuation_move(op, &evacuation, region);
	}
	evacuation_end(&evacuation);
	if (scratch > 0)
		region_settles_unlocks(device, region);
	/* Keep it closed until the old blocks are holes, or new ones would move into it. */
	while (region->retired_bytes && gm_regions_step(op, device))
		;
	gm_span_set_closed(device->blocks, &region->span, false);
	gm_region_drop_if_empty(device, region);
	if (scratch > 0)
		gm_scratch_end(op, device, (uint64_t)scratch);
	return step == -ENOSPC ? 0 : step;
}

/*
 * Empty one more region, with the device's gate. A pass tries each region once. Return 1, 0 when
 * the pass can do no more, or an error; it may have dropped the lock in every case.
 */
int gm_compact_step(struct gm_op *op, struct gm_device *device, uint64_t pass)
{
	int step = 0;

	gm_op_park(op, device->core);
	for (int tries = 0; !step && tries < REGION_TRIES_MOST; tries++) {
		struct gm_region *region = emptiest_region(device, pass);

		if (!region)
			break;
		step = empty_region(op, device, region, pass);
	}
	return step;
}

/* One whole pass, with the device's gate. */
int gm_compact_all(struct gm_op *op, struct gm_device *device)
{
	uint64_t pass = ++device->passes;
	int step = 1;

	while (step > 0 && gm_device_holes(device) >= (int64_t)device->granule)
		step = op->cancelled ? -EINTR : gm_compact_step(op, device, pass);
	return MIN(step, 0);
}

/* The region of a block that is alone there, but cannot yet take the region over; or NULL. */
static struct gm_region *lone_region(const struct gm_alloc *alloc)
{
	const struct gm_range *block = alloc->count ? alloc->pieces[0]->place.block : NULL;
	struct gm_region *region = block ? gm_block_region(block) : NULL;

	if (!region || region->span.used - region->retired_bytes != block->size)
		return NULL;
	return block->offset || region->retired_bytes ? region : NULL;
}

/* Move such a block to the start of a region, where it can grow without a second copy. */
int gm_compact_lone(struct gm_op *op, struct gm_alloc *alloc)
{
	struct gm_device *device = alloc->device;
	struct gm_region *region;
	int step;

	if (!lone_region(alloc))
		return 0;
	step = gm_gate_enter(op, device->core, &device->gate);
	if (step)
		return step;
	region = lone_region(alloc);
	if (region)
		step = empty_region(op, device, region, ++device->passes);
	gm_gate_leave(device->core, &device->gate);
	return MIN(step, 0);
}

/* Give back the extents and staging that have been unused since @freed_by. */
void gm_device_release_unused(struct gm_op *op, struct gm_device *device, uint64_t freed_by)
{
	while (gm_regions_step(op, device))
		;
	while (gm_spare_step(op, device, freed_by) > 0)
		;
	while (gm_chunks_step_unlocks(device, freed_by))
		;
}

/* Whether no allocation has memory on the device's GPU. */
bool gm_gpu_empty(const struct gm_device *device)
{
	const struct gm_device *sibling;

	gm_for_each_sibling(sibling, device)
		if (sibling->tally.used)
			return false;
	return true;
}

/* Close the GPU now if no file has memory on it. The caller holds no gate. */
void gm_gpu_close_if_empty(struct gm_op *op, struct gm_device *device)
{
	struct gm_core *core = device->core;
	struct gm_device *sibling;

	gm_for_each_sibling(sibling, device) {
		if (!gm_gpu_empty(device))
			return;
		gm_warm_leave(sibling);
		while (gm_frontier_step(op, sibling, sibling->issued) && gm_gpu_empty(device))
			;
		gm_device_release_unused(op, sibling, gm_now_ms());
		/* Another thread may be releasing the last extent, or registering warm staging. */
		while (sibling->users && gm_gpu_empty(device) &&
		       (sibling->idle_busy || sibling->releases.running || core->warm.busy))
			gm_op_sleep(op, core);
		gm_device_close_unlocks(sibling);
	}
}

static int trim_all(struct gm_op *op, struct gm_device *device)
{
	struct gm_piece *piece;
	size_t steps = 0;
	int step = 0;

	/* Writers make new tails all the time, so stop after those that there are now. */
	TAILQ_FOREACH(piece, &device->tails, tail_link)
		steps += 4;
	while (step >= 0 && steps-- && (piece = TAILQ_FIRST(&device->tails))) {
		if (piece->motion == GM_STILL)
			step = gm_piece_trim(op, piece);
		else
			gm_op_sleep(op, device->core);
	}
	return step == -ENOSPC ? 0 : MIN(step, 0);
}

int gm_device_compact(struct gm_op *op, struct gm_device *device)
{
	struct gm_core *core = device->core;
	int err;

	gm_lock(core);
	gm_op_park(op, core);
	err = gm_gate_enter(op, core, &device->gate);
	if (!err) {
		err = trim_all(op, device);
		if (!err)
			err = gm_compact_all(op, device);
		gm_device_release_unused(op, device, gm_now_ms());
		gm_gate_leave(core, &device->gate);
		gm_gpu_close_if_empty(op, device);
	}
	gm_unlock(core);
	return err;
}
