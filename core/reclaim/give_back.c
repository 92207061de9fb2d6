// SPDX-License-Identifier: Apache-2.0
/*
 * What a request gives back before it returns: device memory after an eviction or a failed swap-in,
 * and staging after an exchange. The idle thread would get to most of it a second later, which is
 * too late for a program that starts as soon as the request has returned.
 */
#include "core/reclaim/reclaim.h"

/* Compaction can give back only whole granules of holes. */
static int compact_holes(struct gm_op *op, struct gm_device *device)
{
	int64_t granule = (int64_t)device->granule, holes = gm_device_holes(device);
	int err;

	device->stuck_bytes = MIN(device->stuck_bytes, holes);
	if (holes - gm_round_down(device->stuck_bytes, device->granule) < granule)
		return 0;
	err = gm_gate_enter(op, device->core, &device->gate);
	if (err)
		return err;
	err = gm_compact_all(op, device);
	if (!err)
		device->stuck_bytes = gm_device_holes(device);
	gm_gate_leave(device->core, &device->gate);
	return err;
}

/*
 * Return once the driver has every extent that is free by now. With @blocks, pack the regions
 * first, for which the caller must not hold the device's gate.
 */
int gm_device_give_back(struct gm_op *op, struct gm_device *device, bool blocks)
{
	uint64_t now;
	int step;

	if (device->lost)
		return 0;
	while (gm_regions_step(op, device))
		;
	step = blocks ? compact_holes(op, device) : 0;
	now = gm_now_ms();
	while (step >= 0 && device->spare_bytes) {
		step = gm_op_park(op, device->core) ? 1 : gm_spare_step(op, device, now);
		if (!step && !device->releases.running)
			break;
		/* Another thread has taken over a release. */
		if (!step)
			gm_op_sleep(op, device->core);
	}
	return MIN(step, 0);
}

/* After a failed attempt, with the set's gates: swap out again what it had brought in, unless a
 * client has mapped that. */
void gm_set_unload(struct gm_op *op, struct gm_alloc *const *set, size_t count)
{
	bool any = false, blocks = false;

	for (size_t i = 0; i < count; i++) {
		struct gm_alloc *alloc = set[i];
		struct gm_piece *piece;

		gm_for_each_piece(piece, alloc) {
			if (!piece->fetched || alloc->mapped || alloc->device->lost)
				continue;
			any = true;
			blocks |= piece->small;
			while (piece->motion != GM_STILL)
				gm_op_sleep(op, alloc->device->core);
			/* Most still have their clean copy. The rest stay if staging is full. */
			if (gm_piece_resident(piece))
				gm_move_now(op, piece, NULL);
		}
		if (any && (i + 1 == count || set[i + 1]->device != alloc->device)) {
			gm_device_give_back(op, alloc->device, blocks);
			any = blocks = false;
		}
	}
}

/* Pay the overdraft with as much of the last victim as the device has room for after all. */
static void return_victim(struct gm_claim *claim, struct gm_alloc *alloc, uint64_t offset)
{
	struct gm_device *device = claim->device;
	struct gm_piece *piece = gm_piece_at(alloc, offset);
	int64_t size = gm_round_down(gm_reclaim_whole(claim), device->granule);
	struct gm_place place;

	/* Its gate comes before the device's, so it cannot be waited for. */
	if (!piece || gm_piece_resident(piece) || piece->small || alloc->gate)
		return;
	size = MIN(size, (int64_t)gm_round_up((uint64_t)device->overdraft, device->granule));
	size = MIN(size, piece->size);
	if (size <= 0)
		return;
	alloc->gate = true;
	gm_claim_set(claim, size);
	if (!gm_claim_extent(claim, (uint64_t)size, (uint64_t)size, &place))
		gm_move_end_in(claim->op, piece, &place);
	gm_gate_leave(device->core, &alloc->gate);
}

/* gm_claim_close() for a claim that gm_exchange_begin() was called on. */
int gm_exchange_close(struct gm_claim *claim, int err)
{
	struct gm_exchange exchange = claim->exchange;
	struct gm_device *device = claim->device;

	claim->exchange = (struct gm_exchange){ 0 };
	if (exchange.victim) {
		int late = gm_claim_drain(claim);

		err = err ? err : late;
		return_victim(claim, exchange.victim, exchange.offset);
		gm_alloc_unref(exchange.victim);
	}
	err = gm_claim_close(claim, err);
	gm_exchange_keep_room(device);
	if (exchange.victim || device->core->off_disk_bytes)
		gm_staging_settle(claim->op, device->core);
	return err;
}
