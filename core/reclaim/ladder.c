// SPDX-License-Identifier: Apache-2.0
/*
 * The reclaim ladder, climbed whether our limit, the headroom or the driver said no:
 *
 *   1. finalized allocations (as the claim takes the gate), spare extents and tails
 *   2. compaction
 *   3. swapping out, only as much as the first two leave wanting
 *   4. waiting for someone to let go
 *   5. ENOSPC
 *
 * gm_reclaim() climbs the first three. It starts evictions ahead, for all that the claim still
 * needs, and returns as soon as the next place is free: so the caller's swap-in of one extent
 * overlaps the swap-out of the next. The last two are gm_reclaim_retry(), which a request calls
 * once it has let go of every gate, so that a waiter blocks nobody.
 */
#include "core/mem/mem.h"

#define REFUSALS_MOST 8
#define PATIENCE_MS 1000
#define POLL_MS 100 /* other programs free memory without telling us */

/* Room in whole extents that is free, or will be with no further eviction. */
int64_t gm_reclaim_whole(const struct gm_claim *claim)
{
	const struct gm_device *device = claim->device;

	return gm_claim_room(claim) + device->spare_bytes + device->scratch_bytes +
	       device->tally.leaving[false] + (claim->cannot_trim ? 0 : device->tally.tails[false]);
}

/* The same in regions. */
int64_t gm_reclaim_holes(const struct gm_claim *claim)
{
	const struct gm_device *device = claim->device;

	return MAX(0, gm_device_holes(device) - claim->stuck_bytes) + device->tally.leaving[true] +
	       device->tally.tails[true];
}

/* Sleep a moment if other threads are doing something that may leave room or victims. */
bool gm_reclaim_await_others(struct gm_claim *claim)
{
	struct gm_device *device = claim->device;
	bool sure =
		device->tally.leaving[false] || device->tally.leaving[true] || device->releasing;

	if (!sure && !device->tally.moving && !device->scratch_bytes && device->claims == 1)
		return false;
	if (!claim->patience || sure)
		claim->patience = gm_now_ms() + PATIENCE_MS;
	if (gm_now_ms() > claim->patience)
		return false;
	if (!gm_op_park(claim->op, device->core))
		gm_wait_ms(device->core, &device->core->changed, POLL_MS);
	return true;
}

static bool satisfied(const struct gm_claim *claim, struct gm_need need)
{
	struct gm_device *device = claim->device;
	uint64_t extent = need.small ? device->granule : need.size;
	int64_t room = gm_claim_room(claim);

	if (need.small && gm_range_fits(device->blocks, need.size) && !gm_device_overfull(device))
		return true;
	return room >= (int64_t)extent ||
	       (room >= 0 && gm_spare_find(device, extent, MAX(extent, need.most)));
}

static bool wants_eviction(const struct gm_claim *claim, struct gm_need need)
{
	const struct gm_device *device = claim->device;
	int64_t holes = gm_round_down(gm_reclaim_holes(claim), device->granule);

	if (gm_moves_full(&claim->out))
		return false;
	if (!need.small)
		return gm_reclaim_whole(claim) + holes < claim->bytes;
	/* A hole will do for a block, so see what each few evictions bring. */
	return !satisfied(claim, need) && claim->out.bytes < need.size && !device->retired_bytes &&
	       !device->tally.tails[true] &&
	       gm_reclaim_whole(claim) + holes < (int64_t)device->granule;
}

static int evict_step(struct gm_claim *claim)
{
	struct gm_piece *victim = gm_lru_victim(claim->device);
	int err;

	if (!victim)
		return 0;
	err = gm_move_start(claim->op, &claim->out, victim, NULL);
	/* A full disk may have room again once our swap-ins have become clean copies. */
	if (err == -ENOSPC && claim->in.count)
		return gm_moves_step(claim->op, &claim->in, true);
	return err ? err : 1;
}

static int trim_step(struct gm_claim *claim)
{
	struct gm_piece *piece;
	int step;

	TAILQ_FOREACH(piece, &claim->device->tails, tail_link)
		if (piece->motion == GM_STILL && (piece->small || !claim->cannot_trim))
			break;
	step = piece ? gm_piece_trim(claim->op, piece) : 0;
	if (step != -ENOSPC)
		return step;
	claim->cannot_trim = true;
	return 1;
}

/* For a block, less than a granule of holes is worth joining, but only when all else has failed. */
static int compact_step(struct gm_claim *claim, int64_t worthwhile)
{
	struct gm_device *device = claim->device;
	int step;

	if (gm_device_holes(device) - claim->stuck_bytes < worthwhile)
		return 0;
	/* Blocks that are arriving would hold their regions in place. */
	if (claim->in.count)
		return gm_moves_step(claim->op, &claim->in, true);
	if (!claim->pass)
		claim->pass = ++device->passes;
	step = gm_compact_step(claim->op, device, claim->pass);
	if (step)
		return step;
	claim->pass = 0;
	claim->stuck_bytes = gm_device_holes(device);
	return 1;
}

/* One step towards a need that is not satisfied, cheapest first. */
static int free_step(struct gm_claim *claim, struct gm_need need)
{
	struct gm_device *device = claim->device;
	int step = gm_regions_step(claim->op, device);

	if (!step)
		step = gm_spare_step(claim->op, device, UINT64_MAX);
	if (!step)
		step = trim_step(claim);
	if (!step)
		step = gm_moves_step(claim->op, &claim->out, true);
	if (!step)
		step = compact_step(claim, (int64_t)device->granule);
	if (!step)
		step = gm_moves_step(claim->op, &claim->in, true);
	if (!step)
		step = gm_reclaim_await_others(claim);
	if (!step)
		step = evict_step(claim);
	if (!step && need.small)
		step = compact_step(claim, (int64_t)need.size);
	return step ? step : -ENOSPC;
}

/* With the gate: make room for one extent or block. On success, it is there. */
int gm_reclaim(struct gm_claim *claim, struct gm_need need)
{
	int step;

	do {
		if (claim->device->lost)
			return -EIO;
		step = gm_moves_step(claim->op, &claim->in, false);
		if (!step)
			step = gm_moves_step(claim->op, &claim->out, false);
		if (!step && wants_eviction(claim, need))
			step = evict_step(claim);
		if (!step && !satisfied(claim, need))
			step = free_step(claim, need);
	} while (step > 0);
	return step;
}

static void set_waiting(struct gm_claim *claim, struct gm_device *device)
{
	if (claim->waiting)
		claim->waiting->totals.waiters--;
	if (device)
		device->totals.waiters++;
	claim->waiting = device;
}

static int await_room(struct gm_claim *claim)
{
	struct gm_device *device = claim->device;
	struct gm_core *core = device->core;
	struct gm_op *op = claim->op;
	uint64_t wait_ms = op->own_wait ? op->wait_ms : core->config.wait_ms, now = gm_now_ms();

	if (!claim->deadline)
		claim->deadline = now + MIN(wait_ms, UINT64_MAX / 2);
	if (now >= claim->deadline)
		return -ENOSPC;
	if (gm_op_park(op, core) && !op->impatient)
		return 0;
	if (op->impatient)
		return -ENOSPC;
	if (!op->cancelled && !core->stopping) {
		set_waiting(claim, device);
		gm_wait_ms(core, &core->room, MIN(POLL_MS, claim->deadline - now));
	}
	if (op->cancelled)
		return -EINTR;
	return core->stopping ? -ESHUTDOWN : 0;
}

static bool worth_retrying(struct gm_claim *claim, int *err)
{
	if (*err == -EAGAIN && ++claim->refusals < REFUSALS_MOST)
		return true;
	if (*err != -EAGAIN && *err != -ENOSPC)
		return false;
	*err = await_room(claim);
	claim->refused_by = NULL;
	claim->refusals = 0;
	if (*err == -ENOSPC) {
		claim->device->totals.alloc_failures++;
		gm_device_notify(claim->device, GM_EVENT_NO_ROOM, claim->asked);
	}
	return !*err;
}

/* After every attempt, which ended with *@err, and with no gate: whether to make another. */
bool gm_reclaim_retry(struct gm_claim *claim, int *err)
{
	if (worth_retrying(claim, err))
		return true;
	set_waiting(claim, NULL);
	return false;
}

/* Get back within the limit and the headroom, as far as pins and staging allow. */
void gm_reclaim_shed(struct gm_op *op, struct gm_device *device)
{
	struct gm_claim claim;
	int err;

	if (device->bytes <= gm_device_cap(device))
		return;
	gm_claim_init(&claim, op, device);
	err = gm_claim_gate(&claim, 0);
	gm_claim_close(&claim, err ? err : gm_reclaim(&claim, (struct gm_need){ 0 }));
}
