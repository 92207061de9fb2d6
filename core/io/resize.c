// SPDX-License-Identifier: Apache-2.0
/*
 * Changing an allocation's size.
 *
 * Growth has two halves, both under the allocation's gate. gm_alloc_grow() finds the memory, which
 * no reader can see yet; gm_alloc_commit() sets the size, and drops whatever lies beyond it. So a
 * write that fails half way leaves a file as long as what was acknowledged.
 */
#include "core/io/io.h"

static uint64_t capacity(const struct gm_alloc *alloc)
{
	const struct gm_piece *last = gm_piece_last(alloc);

	return last ? last->offset + last->size : 0;
}

static bool fits_block(const struct gm_alloc *alloc)
{
	return gm_round_up(gm_alloc_end(alloc), GM_RANGE_ALIGN) < alloc->device->granule;
}

static bool in_block(const struct gm_alloc *alloc)
{
	return alloc->count && alloc->pieces[0]->small;
}

/* Fit the pieces to the allocation's end. The last, and any to be dropped, must not be moving. */
static void refit(struct gm_alloc *alloc)
{
	uint64_t end = gm_alloc_end(alloc);
	struct gm_piece *last;

	while ((last = gm_piece_last(alloc)) && last->offset >= end)
		gm_piece_drop_last(alloc);
	if (!last)
		return;
	gm_piece_begin(last);
	if (last->valid > end - last->offset) {
		last->valid = (uint32_t)(end - last->offset);
		last->zeroed = false;
	}
	gm_piece_end(last);
}

/* Make @place the first piece, in exchange for the block, or add it at the end. */
static int install_place(struct gm_claim *claim, struct gm_alloc *alloc, struct gm_place *place)
{
	int err;

	if (!in_block(alloc))
		return gm_piece_append(alloc, place, NULL);
	/* The block itself may be on its way out, to make this very room. */
	err = gm_claim_drain(claim);
	if (err) {
		gm_place_free(alloc->device, place, 0);
		return err;
	}
	gm_pieces_await(claim->op, alloc, 0);
	return gm_move_now(claim->op, alloc->pieces[0], place);
}

static bool grow_in_place(struct gm_piece *piece, uint64_t size)
{
	struct gm_device *device = piece->alloc->device;
	int err;

	/* A closed region is being emptied, into blocks of the old sizes. */
	if (!piece->place.block || piece->place.block->span->closed || gm_device_overfull(device))
		return false;
	gm_piece_begin(piece);
	err = gm_place_resize(device, &piece->place, size);
	gm_piece_end(piece);
	return !err;
}

/* Turn a block's region into its extent if it can be, which needs no copy and no more room. */
static void take_over_region(struct gm_alloc *alloc)
{
	struct gm_piece *piece = gm_piece_last(alloc);

	if (!piece || !piece->place.block || piece->motion != GM_STILL ||
	    gm_device_overfull(alloc->device))
		return;
	gm_piece_begin(piece);
	if (gm_place_take_over_region(alloc->device, &piece->place))
		piece->small = piece->zeroed = false;
	gm_piece_end(piece);
}

/* A block is about to need @end bytes. If there is no room for a copy, let it grow in place. */
static int ready_region(struct gm_claim *claim, struct gm_alloc *alloc, uint64_t end)
{
	struct gm_device *device = alloc->device;
	int64_t room = gm_claim_room(claim) + device->spare_bytes;

	if (!in_block(alloc) || end <= capacity(alloc) || gm_device_overfull(device) ||
	    room >= (int64_t)gm_round_up(end, device->granule))
		return 0;
	return gm_compact_lone(claim->op, alloc);
}

static int grow_block(struct gm_claim *claim, struct gm_alloc *alloc)
{
	struct gm_device *device = alloc->device;
	uint64_t size = gm_round_up(gm_alloc_end(alloc), GM_RANGE_ALIGN);
	uint64_t ample = MAX(size, MIN(2 * capacity(alloc), device->granule - GM_RANGE_ALIGN));
	struct gm_piece *piece = gm_piece_last(alloc);
	struct gm_place place;
	int err;

	if (piece && grow_in_place(piece, size))
		return 0;
	/* Double it, so that appends do not copy it each time; but not if that would evict. */
	if (gm_range_fits(device->blocks, ample) ||
	    gm_claim_room(claim) >= (int64_t)device->granule)
		size = ample;
	err = gm_claim_open_block(claim, size);
	if (!err)
		err = gm_claim_block(claim, size, &place);
	return err ? err : install_place(claim, alloc, &place);
}

/* What has no room on the device starts out in staging, with nothing to copy. */
static int spill(struct gm_op *op, struct gm_alloc *alloc, uint64_t end)
{
	int err = 0;

	while (!err && capacity(alloc) < end) {
		uint64_t size = MIN(end - capacity(alloc), gm_device_extent_max(alloc->device));
		struct gm_place nowhere = { 0 };
		struct gm_stage *stage;

		err = gm_stage_new(op, alloc->device, (uint32_t)size, &stage);
		if (!err)
			err = gm_piece_append(alloc, &nowhere, stage);
	}
	return err;
}

static int grow_extents(struct gm_claim *claim, struct gm_alloc *alloc)
{
	struct gm_device *device = alloc->device;
	uint64_t end = gm_round_up(gm_alloc_end(alloc), device->granule);
	uint64_t had = in_block(alloc) ? 0 : capacity(alloc);
	int err = gm_claim_open(claim, end - had, !gm_alloc_pinned(alloc));
	uint64_t resident_end = had + (uint64_t)claim->bytes;

	for (uint64_t at = had; !err && at < resident_end; at = capacity(alloc)) {
		uint64_t most = gm_device_extent_max(device);
		uint64_t least = MIN(resident_end - at, most);
		struct gm_place place;

		/* The driver's cost follows the number of handles, so a growing file doubles. */
		most = resident_end == end ? MAX(least, MIN(had, most)) : least;
		err = gm_claim_extent(claim, least, most, &place);
		if (!err)
			err = install_place(claim, alloc, &place);
	}
	if (!err)
		err = gm_claim_drain(claim);
	return err ? err : spill(claim->op, alloc, end);
}

/* Find memory for @size bytes, more than it has now. On success, follow with gm_alloc_commit(). */
int gm_alloc_grow(struct gm_claim *claim, struct gm_alloc *alloc, uint64_t size)
{
	uint64_t began_ns;
	int err;

	if (gm_alloc_size_fixed(alloc))
		return -EBUSY;
	if (alloc->device->lost || gm_alloc_damaged(alloc))
		return -EIO;
	err = gm_exchange_admit(claim, gm_grant_for(alloc->device, alloc->start + size) -
					       gm_grant_for(alloc->device, gm_alloc_end(alloc)));
	if (!err)
		err = gm_account_charge(claim->op, alloc,
					gm_grant_for(alloc->device, alloc->start + size));
	if (!err)
		err = ready_region(claim, alloc, alloc->start + size);
	if (err) {
		gm_account_settle(alloc);
		return err;
	}
	gm_pieces_await(claim->op, alloc, UINT64_MAX);
	alloc->growing = size;
	refit(alloc);
	if (!fits_block(alloc))
		take_over_region(alloc);
	if (gm_alloc_end(alloc) <= capacity(alloc))
		return 0;

	began_ns = gm_now_ns();
	err = fits_block(alloc) ? grow_block(claim, alloc) : grow_extents(claim, alloc);
	err = gm_claim_close(claim, err);
	if (err == -ENOSPC && (in_block(alloc) || !alloc->count) && gm_claim_may_spill(claim))
		err = gm_alloc_restage(claim->op, alloc, alloc->start);
	if (err)
		gm_alloc_commit(claim->op, alloc, alloc->size);
	else
		gm_latency_record(alloc->device, GM_LATENCY_ALLOCATE, began_ns);
	return err;
}

/* A file that has shrunk to a block's size gives up its extent, if that needs no eviction. */
static void return_to_region(struct gm_op *op, struct gm_alloc *alloc)
{
	struct gm_piece *piece = gm_piece_last(alloc);
	struct gm_device *device = alloc->device;
	uint64_t size = gm_round_up(gm_alloc_end(alloc), GM_RANGE_ALIGN);
	struct gm_claim claim;
	struct gm_place place;
	int err;

	if (!piece || !piece->place.extent || !fits_block(alloc))
		return;
	gm_claim_init(&claim, op, device);
	if (!gm_range_fits(device->blocks, size) &&
	    gm_claim_room(&claim) < (int64_t)device->granule)
		return;
	err = gm_claim_open_block(&claim, size);
	if (!err)
		err = gm_claim_block(&claim, size, &place);
	if (!err && piece->place.extent && piece->motion == GM_STILL)
		gm_move_now(op, piece, &place);
	else if (!err)
		gm_place_free(device, &place, 0);
	gm_claim_close(&claim, 0);
}

static void shrink(struct gm_op *op, struct gm_alloc *alloc)
{
	refit(alloc);
	pthread_cond_broadcast(&alloc->device->core->room);
	return_to_region(op, alloc);
}

/* Set the size, for which there is memory. */
void gm_alloc_commit(struct gm_op *op, struct gm_alloc *alloc, uint64_t size)
{
	bool shrinks = size < MAX(alloc->size, alloc->growing);

	if (shrinks)
		gm_pieces_await(op, alloc, size ? alloc->start + size : 0);
	alloc->growing = 0;
	gm_alloc_set_size(alloc, size);
	if (shrinks)
		shrink(op, alloc);
	gm_account_settle(alloc);
}

static int leave_region(struct gm_claim *claim, struct gm_alloc *alloc)
{
	uint64_t granule = alloc->device->granule;
	struct gm_place place;
	int err = gm_alloc_damaged(alloc) ? -EIO : ready_region(claim, alloc, granule);

	if (err)
		return err;
	take_over_region(alloc);
	if (!in_block(alloc))
		return 0;
	gm_exchange_begin(claim, granule - alloc->pieces[0]->granted);
	err = gm_claim_open(claim, granule, false);
	if (!err)
		err = gm_claim_extent(claim, granule, granule, &place);
	if (!err)
		err = install_place(claim, alloc, &place);
	err = gm_exchange_close(claim, err);
	if (err && err != -ENOSPC && err != -EAGAIN)
		gm_device_give_back(claim->op, claim->device, false);
	return err;
}

/* Give a small allocation an extent of its own. */
int gm_alloc_leave_region(struct gm_claim *claim, struct gm_alloc *alloc)
{
	int err = in_block(alloc) ? gm_account_charge(claim->op, alloc, alloc->device->granule) : 0;

	if (!err)
		err = leave_region(claim, alloc);
	gm_account_settle(alloc);
	return err;
}

struct resize {
	uint64_t size;
	bool grow_only;
};

static ssize_t try_resize(struct gm_claim *claim, struct gm_alloc *alloc, const void *request)
{
	const struct resize *resize = request;
	uint64_t size = resize->size;
	int err = gm_alloc_check(alloc, 0);

	if (err || size == alloc->size || (size < alloc->size && resize->grow_only))
		return err;
	if (gm_alloc_size_fixed(alloc))
		return -EBUSY;
	if (size > alloc->size && size > (uint64_t)alloc->device->limit) {
		gm_op_refuse(claim->op, alloc->device, GM_CAUSE_FILE_SIZE, size);
		return -EFBIG;
	}
	if (size > alloc->size)
		err = gm_alloc_grow(claim, alloc, size);
	if (!err) {
		alloc->touched = gm_now_ms();
		gm_alloc_commit(claim->op, alloc, size);
	}
	return err;
}

int gm_alloc_resize(struct gm_op *op, struct gm_alloc *alloc, uint64_t size, bool grow_only)
{
	return gm_alloc_request(op, alloc, try_resize, &(struct resize){ size, grow_only });
}

static bool is_blank(const struct gm_alloc *alloc)
{
	struct gm_piece *piece;

	gm_for_each_piece(piece, alloc)
		if (piece->valid)
			return false;
	return !alloc->exported && !gm_alloc_size_fixed(alloc);
}

static ssize_t try_start(struct gm_claim *claim, struct gm_alloc *alloc, const void *request)
{
	uint32_t start = *(const uint32_t *)request;
	int err = 0;

	if (start >= alloc->device->granule)
		return -EINVAL;
	if (start == alloc->start)
		return 0;
	if (!is_blank(alloc))
		return -EBUSY;
	if (alloc->size && start > alloc->start) {
		if (alloc->size + start > (uint64_t)alloc->device->limit)
			return gm_claim_refuse(claim, alloc->size + start);
		err = gm_alloc_grow(claim, alloc, alloc->size + start - alloc->start);
	}
	if (err)
		return err;
	gm_pieces_await(claim->op, alloc, alloc->size);
	alloc->growing = 0;
	alloc->start = start;
	alloc->version++;
	gm_alloc_changed(alloc);
	refit(alloc);
	gm_account_settle(alloc);
	return 0;
}

int gm_alloc_set_start(struct gm_op *op, struct gm_alloc *alloc, uint32_t start)
{
	return gm_alloc_request(op, alloc, try_start, &start);
}

static ssize_t try_optional_start(struct gm_claim *claim, struct gm_alloc *alloc, const void *start)
{
	claim->optional = true;
	return alloc->start ? 0 : try_start(claim, alloc, start);
}

void gm_alloc_suggest_start(struct gm_op *op, struct gm_alloc *alloc, uint32_t start)
{
	gm_alloc_request(op, alloc, try_optional_start, &start);
}
