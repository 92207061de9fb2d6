// SPDX-License-Identifier: Apache-2.0
/*
 * Claims: how a request gets places on a device.
 *
 * Opening a claim sets room aside, so that others cannot take it meanwhile. If the room is free,
 * that is all. If not, the claim takes the device's gate, checks on paper that the room can be
 * made, and makes it a piece at a time, as its places are asked for.
 *
 * -EAGAIN from here means that the device turned out smaller than it seemed. The request undoes
 * what it did, and gm_reclaim_retry() has it start over.
 */
#include "core/mem/mem.h"

void gm_claim_init(struct gm_claim *claim, struct gm_op *op, struct gm_device *device)
{
	*claim = (struct gm_claim){ .op = op, .device = device };
	gm_moves_init(&claim->out);
	gm_moves_init(&claim->in);
}

static int64_t claim_cap(const struct gm_claim *claim)
{
	const struct gm_device *device = claim->device;
	int64_t ceiling = claim->refused_by == device ? claim->ceiling : INT64_MAX;

	return gm_round_down(MIN(gm_device_cap(device), ceiling), device->granule);
}

/* What it could take from the driver now. Negative when the device holds too much. */
int64_t gm_claim_room(const struct gm_claim *claim)
{
	const struct gm_device *device = claim->device;

	return claim_cap(claim) - device->bytes - (device->claimed - claim->bytes);
}

void gm_claim_set(struct gm_claim *claim, int64_t bytes)
{
	struct gm_device *device = claim->device;

	device->claims += !claim->open;
	claim->open = true;
	device->claimed += bytes - claim->bytes;
	claim->bytes = bytes;
}

/* Take the gate for @bytes, and climb the rung that costs nobody anything. */
int gm_claim_gate(struct gm_claim *claim, uint64_t bytes)
{
	struct gm_device *device = claim->device;
	int err = gm_gate_enter(claim->op, device->core, &device->gate);

	if (err)
		return err;
	claim->gated = true;
	claim->cannot_trim = false;
	claim->stuck_bytes = 0;
	claim->pass = 0;
	claim->patience = 0;
	gm_claim_set(claim, (int64_t)bytes);
	gm_device_refresh(device);
	if (device->ceiling < (int64_t)bytes)
		gm_device_probe(claim->op, device);
	while (gm_claim_room(claim) + device->spare_bytes < (int64_t)bytes &&
	       gm_device_discard_one(device))
		;
	return device->lost ? -EIO : 0;
}

/*
 * Claim @bytes, a multiple of the granule. With @may_spill it may get less, as claim->bytes then
 * says, and staging has room for the rest.
 */
int gm_claim_open(struct gm_claim *claim, uint64_t bytes, bool may_spill)
{
	struct gm_paper paper;
	int64_t got;
	int err;

	claim->asked = bytes;
	if (gm_claim_room(claim) >= (int64_t)bytes) {
		gm_claim_set(claim, (int64_t)bytes);
		return 0;
	}
	err = gm_claim_gate(claim, bytes);
	if (err)
		return err;
	do {
		gm_paper_begin(&paper, claim);
		got = gm_paper_take_some(&paper, (int64_t)bytes);
		if (got == (int64_t)bytes ||
		    (may_spill && got > 0 && (int64_t)bytes - got <= paper.staging)) {
			gm_claim_set(claim, got);
			return 0;
		}
	} while (gm_reclaim_await_others(claim));
	return -ENOSPC;
}

static bool hole_fits(const struct gm_device *device, uint64_t size)
{
	return gm_range_fits(device->blocks, size) && !gm_device_overfull(device);
}

int gm_claim_open_block(struct gm_claim *claim, uint64_t size)
{
	struct gm_device *device = claim->device;
	struct gm_paper paper;
	int err;

	claim->asked = size;
	if (hole_fits(device, size) || gm_claim_room(claim) >= (int64_t)device->granule) {
		gm_claim_set(claim, hole_fits(device, size) ? 0 : (int64_t)device->granule);
		return 0;
	}
	err = gm_claim_gate(claim, device->granule);
	if (err)
		return err;
	do {
		gm_paper_begin(&paper, claim);
		if (gm_paper_take(&paper, (int64_t)size, true))
			return 0;
	} while (gm_reclaim_await_others(claim));
	return -ENOSPC;
}

/* What the cap leaves, promises aside. */
static int64_t room_left(const struct gm_claim *claim)
{
	return claim_cap(claim) - claim->device->bytes - claim->device->creating_bytes;
}

/* Room that was promised stays this claim's, whatever the gate's holder has claimed since. */
static int64_t usable_room(const struct gm_claim *claim)
{
	return MAX(gm_claim_room(claim), claim->gated ? 0 : MIN(claim->bytes, room_left(claim)));
}

static int create(struct gm_claim *claim, uint64_t size, struct gm_extent **extent)
{
	int64_t promised = claim->bytes;
	int err;

	gm_claim_set(claim, MAX(promised, (int64_t)size));
	err = gm_extent_create(claim->op, claim->device, size, false, extent);
	gm_claim_set(claim, promised);
	return err;
}

/*
 * The driver knows better than its own figure: try with a granule less. It may be far off, so each
 * refusal doubles the step, as far as eviction can follow.
 */
static void note_refusal(struct gm_claim *claim, uint64_t size)
{
	struct gm_device *device = claim->device;
	uint64_t step = MIN(size, MAX(device->granule, size / 16) << claim->refusals);
	struct gm_paper paper;

	claim->refused_by = device;
	claim->ceiling = device->bytes + (int64_t)(size - device->granule);
	gm_paper_begin(&paper, claim);
	if (gm_paper_take(&paper, claim->bytes, false))
		claim->ceiling -= gm_paper_take_some(
			&paper, gm_round_down((int64_t)(step - device->granule), device->granule));
}

/* An extent of @least to @most bytes. Only @least is worth an eviction. */
static int take_extent(struct gm_claim *claim, uint64_t least, uint64_t most,
		       struct gm_extent **extent)
{
	struct gm_device *device = claim->device;
	uint64_t size = (uint64_t)MIN(MAX(usable_room(claim), 0), (int64_t)most);
	int err = 0;

	/* Past the cap, spare memory is owed: it repays what a trim or a compaction borrowed. */
	*extent = room_left(claim) < 0 ? NULL : gm_spare_find(device, MAX(least, size / 2), most);
	if (*extent) {
		gm_spare_take(device, *extent);
	} else if (size < least) {
		return -EAGAIN;
	} else {
		err = create(claim, size, extent);
		if ((err == -EAGAIN || err == -ENOSPC) && size > least)
			err = create(claim, least, extent);
	}
	if (err == -ENOSPC) {
		note_refusal(claim, least);
		return -EAGAIN;
	}
	if (!err)
		gm_claim_set(claim, MAX(0, claim->bytes - (int64_t)(*extent)->memory.size));
	return err;
}

int gm_claim_extent(struct gm_claim *claim, uint64_t least, uint64_t most, struct gm_place *place)
{
	struct gm_extent *extent;
	int err = claim->gated ? gm_reclaim(claim, (struct gm_need){ least, most, false }) : 0;

	if (!err)
		err = take_extent(claim, least, most, &extent);
	if (!err)
		gm_place_extent(claim->device, extent, place);
	return err;
}

static int block_in_new_region(struct gm_claim *claim, uint64_t size, struct gm_place *place)
{
	struct gm_device *device = claim->device;
	uint64_t most = MIN(GM_REGION_MAX, gm_device_extent_max(device));
	struct gm_extent *extent;
	struct gm_region *region;
	int err;

	/* Regions double too; but under pressure the room is wanted for the claim's extents. */
	most = claim->gated ? 0 : MIN(most, (uint64_t)device->region_bytes);
	err = take_extent(claim, device->granule, MAX(most, device->granule), &extent);
	if (!err)
		err = gm_region_add(device, extent, &region);
	if (err)
		return err;
	err = gm_place_block(device, region, size, place);
	gm_region_drop_if_empty(device, region);
	return err;
}

int gm_claim_block(struct gm_claim *claim, uint64_t size, struct gm_place *place)
{
	int err = claim->gated ? gm_reclaim(claim, (struct gm_need){ size, size, true }) : 0;

	if (err)
		return err;
	if (hole_fits(claim->device, size))
		return gm_place_block(claim->device, NULL, size, place);
	return block_in_new_region(claim, size, place);
}

/* Finish the claim's moves. */
int gm_claim_drain(struct gm_claim *claim)
{
	int out = gm_moves_drain(claim->op, &claim->out);
	int in = gm_moves_drain(claim->op, &claim->in);

	return out ? out : in;
}

/* End it, open or not. Return @err, or else the first error of its moves. */
int gm_claim_close(struct gm_claim *claim, int err)
{
	struct gm_device *device = claim->device;
	int late = gm_claim_drain(claim);

	if (!claim->open)
		return err;
	gm_claim_set(claim, 0);
	device->claims--;
	claim->open = false;
	if (claim->gated)
		device->gate = false;
	claim->gated = false;
	pthread_cond_broadcast(&device->core->changed);
	return err ? err : late;
}
