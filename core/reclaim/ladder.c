// SPDX-License-Identifier: Apache-2.0
/*
 * The reclaim ladder: what a request does when our limit, the headroom or the driver leaves it too
 * little room. The steps go from the cheapest to the dearest:
 *
 *   1. discard finalized allocations, release spare extents, and trim tails
 *   2. compact regions
 *   3. swap out, only as much as is still missing, after recalling leases (recall.c)
 *   4. wait for someone to free or unpin memory
 *   5. fail with ENOSPC
 *
 * A request runs inside gm_claim_run(), and opens a claim, which sets room aside so that others
 * cannot take it. If the room is free, that is all. If not, the claim takes the device's gate and
 * does a dry run. Then make_room() climbs steps 1 to 3 for each extent or block in turn. It starts
 * evictions ahead for the whole claim, and returns as soon as the next place is free, so that one
 * extent's swap-in overlaps the next one's swap-out.
 *
 * The gate is for making room, not for the link: a claim leaves it once it has its places, before
 * its last swap-ins end, and a much smaller claim may make its own room beside the gate's holder.
 *
 * Steps 4 and 5 (queue.c) come after the request has left every gate, so a waiter blocks nobody.
 * An attempt that ends in -EAGAIN found the device smaller than it seemed, and is repeated at once.
 */
#include "core/reclaim/leased.h"

#define REFUSALS_MOST 8
#define AWAIT_OTHERS_MS 1000
#define POLL_MS 100

/** struct need - the place that is wanted next. A size of 0 only gets back under the cap. */
struct need {
	uint64_t size;
	uint64_t most; /* a spare extent up to this size will do too */
	bool small;
};

void gm_claim_init(struct gm_claim *claim, struct gm_op *op, struct gm_device *device)
{
	*claim = (struct gm_claim){ .op = op, .device = device };
	gm_moves_init(&claim->out);
	gm_moves_init(&claim->in);
}

void gm_claim_set(struct gm_claim *claim, int64_t bytes)
{
	struct gm_device *device = claim->device;

	gm_assert_locked(device->core);
	device->claims += !claim->open;
	claim->open = true;
	device->claimed += bytes - claim->bytes;
	claim->bytes = bytes;
}

static bool hole_fits(const struct gm_device *device, uint64_t size)
{
	return gm_range_fits(device->blocks, size) && !gm_device_overfull(device);
}

/* Steps 1 to 3: making room */

/* If other threads' work may soon leave room or victims, sleep a moment and return true. */
static bool await_others(struct gm_claim *claim)
{
	struct gm_device *device = claim->device;
	bool sure = device->tally.leaving[false] || device->tally.leaving[true] ||
		    device->releases.running || device->draining;

	if (!sure && !device->tally.moving && !device->scratch_bytes && device->claims == 1)
		return false;
	if (!claim->await_until || sure)
		claim->await_until = gm_now_ms() + AWAIT_OTHERS_MS;
	if (gm_now_ms() > claim->await_until)
		return false;
	if (!gm_op_park(claim->op, device->core))
		gm_wait_ms_unlocks(device->core, &device->core->changed, POLL_MS);
	return true;
}

/*
 * The same after a dry run has failed. Waiting here for another claim's swap-ins would keep the
 * gate from smaller requests that do fit, so the first time the attempt ends instead.
 */
bool gm_reclaim_await_others(struct gm_claim *claim)
{
	claim->stepping_aside = claim->overtaking || (claim->device->draining && !claim->insistent);
	return !claim->stepping_aside && await_others(claim);
}

static bool satisfied(const struct gm_claim *claim, struct need need)
{
	struct gm_device *device = claim->device;
	uint64_t extent = need.small ? device->granule : need.size;
	int64_t room = gm_claim_room(claim);

	if (need.small && hole_fits(device, need.size))
		return true;
	return room >= (int64_t)extent ||
	       (room >= 0 && gm_spare_find(device, extent, MAX(extent, need.most)));
}

/* Room in whole granules that the claim will have with no further eviction. */
static int64_t room_to_come(const struct gm_claim *claim)
{
	const struct gm_device *device = claim->device;
	int64_t holes = gm_round_down(gm_reclaim_holes(claim), device->granule);
	int64_t whole = gm_reclaim_whole(claim);

	/* It would have to wait for the larger claim's swap-outs, so it counts only its own. */
	if (claim->overtaking)
		whole -= MAX(0, device->tally.leaving[false] - (int64_t)claim->out.bytes);
	return whole + holes;
}

static bool wants_eviction(const struct gm_claim *claim, struct need need)
{
	const struct gm_device *device = claim->device;

	if (gm_moves_full(&claim->out))
		return false;
	if (!need.small)
		return room_to_come(claim) < claim->bytes;
	/* Any large enough hole will do for a block, so evict a little and look again. */
	return !satisfied(claim, need) && claim->out.bytes < need.size && !device->retired_bytes &&
	       !device->tally.tails[true] && room_to_come(claim) < (int64_t)device->granule;
}

static int evict_step(struct gm_claim *claim)
{
	/* With no bytes claimed it sheds, and must take the very victims that room.c has listed. */
	int64_t missing = claim->bytes ? claim->bytes - room_to_come(claim) : 0;
	struct gm_piece *victim = gm_victim_fit(claim->device, missing);
	int err;

	if (!victim || (claim->exchange.disk_full && !victim->stage))
		return 0;
	err = gm_move_start(claim->op, &claim->out, victim, NULL);
	/* A full disk may have room again once our swap-ins have become clean copies. */
	if (err == -ENOSPC && claim->in.count)
		return gm_moves_step(claim->op, &claim->in, true);
	if (err != -ENOSPC || !claim->exchange.allowed)
		return err ? err : 1;
	claim->exchange.disk_full = true;
	return 1;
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

/* A step of compaction, if the regions have at least @worthwhile bytes of holes. */
static int compact_step(struct gm_claim *claim, int64_t worthwhile)
{
	struct gm_device *device = claim->device;
	int step;

	if (!claim->gated || gm_device_holes(device) - claim->stuck_bytes < worthwhile)
		return 0;
	/* A region cannot be emptied while blocks are being swapped into it. */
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

/* Do the cheapest thing that brings @need closer. */
static int free_step(struct gm_claim *claim, struct need need)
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
		step = await_others(claim);
	if (!step)
		step = evict_step(claim);
	if (!step && need.small)
		step = compact_step(claim, (int64_t)need.size);
	if (!step)
		step = gm_exchange_step(claim, need.size,
					(int64_t)need.size -
						(need.small ? 0 : gm_reclaim_whole(claim)));
	return step ? step : -ENOSPC;
}

/* Make room for one extent or block. */
static int make_room(struct gm_claim *claim, struct need need)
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

/* Claiming room, and taking places from it */

static bool reclaims(const struct gm_claim *claim)
{
	return claim->gated || claim->overtaking;
}

/*
 * A claim need not wait for the gate's holder if it is at most half as large, and there are victims
 * for both. All that overtake one holder may together be as large as it, so it is not starved.
 */
static bool overtake(struct gm_claim *claim, int64_t bytes)
{
	struct gm_claim *holder = claim->device->gate_claim;
	struct gm_dry_run dry_run;

	if (!holder || !claim->set || claim->insistent || 2 * bytes > holder->bytes ||
	    bytes > holder->may_pass)
		return false;
	claim->stuck_bytes = gm_device_holes(claim->device); /* compaction needs the gate */
	gm_dry_run_begin(&dry_run, claim);
	if (!gm_dry_run_take(&dry_run, bytes, false))
		return false;
	holder->may_pass -= bytes;
	claim->overtaking = true;
	gm_claim_set(claim, bytes);
	return true;
}

/* Take the device's gate, set @bytes aside, and discard finalized allocations if room is short. */
int gm_claim_gate(struct gm_claim *claim, uint64_t bytes)
{
	struct gm_device *device = claim->device;
	int err;

	claim->cannot_trim = false;
	claim->pass = 0;
	claim->await_until = 0;
	if (overtake(claim, (int64_t)bytes))
		return 0;
	err = gm_gate_enter(claim->op, device->core, &device->gate);
	if (err)
		return err;
	device->gate_claim = claim;
	claim->gated = true;
	claim->may_pass = (int64_t)bytes;
	claim->stuck_bytes = 0;
	gm_claim_set(claim, (int64_t)bytes);
	gm_device_refresh_unlocks(device);
	if (gm_device_ceiling(device) < (int64_t)bytes)
		gm_device_probe(claim->op, device);
	while (gm_claim_room(claim) + device->spare_bytes < (int64_t)bytes &&
	       gm_device_discard_one(device))
		;
	return device->lost ? -EIO : 0;
}

static int admit_growth(struct gm_claim *claim, uint64_t bytes)
{
	claim->asked = bytes;
	return claim->set ? gm_queue_admit(claim, bytes, gm_alloc_pinned(claim->set[0])) : 0;
}

static bool need_fits(struct gm_dry_run *dry_run, const void *context)
{
	const struct need *need = context;

	return gm_dry_run_take(dry_run, (int64_t)need->size, need->small);
}

/* After a failed attempt to grow: whether only leases are in the way, so that staging has to do. */
bool gm_claim_may_spill(const struct gm_claim *claim)
{
	return claim->device->tally.leased && !gm_alloc_pinned(claim->set[0]) && !claim->optional &&
	       !claim->wait.recall.awaiting && !claim->wait.held_back && !claim->stepping_aside;
}

/* A file that is not in a block can have all its new pieces in staging. */
static int64_t spill_least(const struct gm_claim *claim)
{
	return !claim->device->tally.leased || (claim->set[0]->count && claim->set[0]->first.small);
}

/*
 * Claim @bytes, a multiple of the granule. With @may_spill the claim may get less, provided that
 * staging has room for the rest; claim->bytes then says how much.
 */
int gm_claim_open(struct gm_claim *claim, uint64_t bytes, bool may_spill)
{
	struct gm_dry_run dry_run;
	int64_t got;
	int err;

	err = admit_growth(claim, bytes);
	if (err)
		return err;
	if (gm_claim_room(claim) >= (int64_t)bytes) {
		gm_claim_set(claim, (int64_t)bytes);
		return 0;
	}
	err = gm_claim_gate(claim, bytes);
	if (!err)
		err = gm_recall_for(claim, may_spill ? GM_URGE_SPILL : GM_URGE_NEED, need_fits,
				    &(struct need){ .size = bytes });
	if (err)
		return err;
	do {
		gm_dry_run_begin(&dry_run, claim);
		got = gm_dry_run_take_some(&dry_run, (int64_t)bytes);
		if (got == (int64_t)bytes || (may_spill && got >= spill_least(claim) &&
					      (int64_t)bytes - got <= dry_run.staging)) {
			gm_claim_set(claim, got);
			return 0;
		}
	} while (gm_reclaim_await_others(claim));
	return -ENOSPC;
}

int gm_claim_open_block(struct gm_claim *claim, uint64_t size)
{
	struct gm_device *device = claim->device;
	struct gm_dry_run dry_run;
	int err;

	err = admit_growth(claim, size);
	if (err)
		return err;
	if (hole_fits(device, size) || gm_claim_room(claim) >= (int64_t)device->granule) {
		gm_claim_set(claim, hole_fits(device, size) ? 0 : (int64_t)device->granule);
		return 0;
	}
	err = gm_claim_gate(claim, device->granule);
	if (!err)
		err = gm_recall_for(claim,
				    claim->set && gm_alloc_pinned(claim->set[0]) ? GM_URGE_NEED :
										   GM_URGE_SPILL,
				    need_fits, &(struct need){ .size = size, .small = true });
	if (err)
		return err;
	do {
		gm_dry_run_begin(&dry_run, claim);
		if (gm_dry_run_take(&dry_run, (int64_t)size, true))
			return 0;
	} while (gm_reclaim_await_others(claim));
	return -ENOSPC;
}

/* The room under the cap, ignoring what claims have set aside. */
static int64_t room_left(const struct gm_claim *claim)
{
	return gm_claim_cap(claim) - claim->device->bytes - claim->device->creating_bytes;
}

/* Room that this claim set aside stays its own, whatever the gate's holder has claimed since. */
static int64_t usable_room(const struct gm_claim *claim)
{
	return MAX(gm_claim_room(claim), reclaims(claim) ? 0 : MIN(claim->bytes, room_left(claim)));
}

static int create(struct gm_claim *claim, uint64_t size, struct gm_extent **extent)
{
	int64_t promised = claim->bytes;
	int err;

	gm_claim_set(claim, MAX(promised, (int64_t)size));
	claim->creating = (int64_t)size;
	err = gm_extent_create(claim->op, claim->device, size, false, extent);
	claim->creating = 0;
	gm_claim_set(claim, promised);
	return err;
}

/*
 * The driver refused memory that it reported as free. Lower this request's ceiling, so that the
 * next attempt evicts more. The report may be far off, so the step doubles with each refusal, but
 * never past what eviction could free.
 */
static void note_refusal(struct gm_claim *claim, uint64_t size)
{
	struct gm_device *device = claim->device;
	uint64_t step = MIN(size, MAX(device->granule, size / 16) << claim->refusals);
	struct gm_dry_run dry_run;

	claim->refused_by = device;
	claim->ceiling = device->bytes + (int64_t)(size - device->granule);
	gm_dry_run_begin(&dry_run, claim);
	if (gm_dry_run_take(&dry_run, claim->bytes, false))
		claim->ceiling -= gm_dry_run_take_some(
			&dry_run,
			gm_round_down((int64_t)(step - device->granule), device->granule));
}

/* Get an extent of @least to @most bytes. Only @least is worth an eviction. */
static int take_extent(struct gm_claim *claim, uint64_t least, uint64_t most,
		       struct gm_extent **extent)
{
	struct gm_device *device = claim->device;
	uint64_t size = (uint64_t)MIN(MAX(usable_room(claim), 0), (int64_t)most);
	int err = 0;

	/* Over the cap, spare extents must go back to the driver, and are not reused. */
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
	int err;

	most = claim->overtaking ? least : most;
	err = reclaims(claim) ? make_room(claim, (struct need){ least, most, false }) : 0;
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

	/* Each new region doubles their total size, unless room is short. */
	most = reclaims(claim) ? 0 : MIN(most, (uint64_t)device->region_bytes);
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
	int err = reclaims(claim) ? make_room(claim, (struct need){ size, size, true }) : 0;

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

/* Finish the claim's swap-ins one by one, up to the first error, and report each. */
static int report_arrivals(struct gm_claim *claim)
{
	int step;

	while ((step = gm_moves_step(claim->op, &claim->in, true)) > 0)
		if (!claim->op->cancelled)
			claim->progress(claim);
	return step;
}

/* End the claim, open or not. Return @err, or else the first error of its moves. */
int gm_claim_close(struct gm_claim *claim, int err)
{
	struct gm_device *device = claim->device;
	bool draining = claim->in.count;
	int late;

	if (!claim->open)
		return err;
	gm_claim_set(claim, 0);
	if (claim->gated) {
		device->gate_claim = NULL;
		gm_gate_leave(device->core, &device->gate);
	}
	claim->stepping_aside |= claim->overtaking;
	claim->gated = claim->overtaking = false;
	if (!err)
		gm_queue_placed(claim);

	device->draining += draining;
	if (!err && claim->progress)
		err = report_arrivals(claim);
	late = gm_claim_drain(claim);
	device->draining -= draining;
	device->drained += draining;
	device->claims--;
	claim->open = false;
	pthread_cond_broadcast(&device->core->changed);
	return err ? err : late;
}

static bool any_relief(struct gm_dry_run *dry_run, const void *unused)
{
	(void)unused;
	gm_dry_run_take_some(dry_run, 0);
	return true;
}

/*
 * Get back within the limit and the headroom, as far as pins and staging allow. What nobody holds
 * goes first, since that needs no answer. Return whether it has had to recall leases for the rest.
 */
bool gm_reclaim_shed(struct gm_op *op, struct gm_device *device)
{
	struct gm_claim claim;
	int err;

	if (device->bytes <= gm_device_cap(device) || device->core->on_trial)
		return false;
	gm_claim_init(&claim, op, device);
	err = gm_claim_gate(&claim, 0) ?: make_room(&claim, (struct need){ 0 });
	if (err == -ENOSPC)
		gm_recall_for(&claim, GM_URGE_SHED, any_relief, NULL);
	gm_claim_close(&claim, err);
	return claim.wait.recall.awaiting;
}

/* The same, and go on as the answers come, until the rest are overdue. */
void gm_reclaim_shed_and_wait(struct gm_op *op, struct gm_device *device)
{
	uint64_t until = gm_now_ms() + 3 * device->core->config.recall_ms + GM_CLOCK_SLACK_MS;

	while (gm_reclaim_shed(op, device) && gm_now_ms() < until && !op->cancelled &&
	       !op->cannot_wait && !device->core->stopping)
		gm_wait_ms_unlocks(device->core, &device->core->changed,
				   MIN(POLL_MS, device->core->config.recall_ms));
}

void gm_device_set_headroom(struct gm_op *op, struct gm_device *device, uint64_t headroom)
{
	gm_lock(device->core);
	device->headroom = MIN(headroom, GM_BYTES_MAX);
	gm_device_changed(device);
	gm_device_refresh_unlocks(device);
	pthread_cond_broadcast(&device->core->room);
	gm_reclaim_shed_and_wait(op, device);
	gm_unlock(device->core);
}

void gm_device_set_limit(struct gm_op *op, struct gm_device *device, uint64_t limit)
{
	gm_lock(device->core);
	device->limit = (int64_t)MIN(limit, GM_BYTES_MAX);
	gm_device_changed(device);
	pthread_cond_broadcast(&device->core->room);
	gm_reclaim_shed_and_wait(op, device);
	gm_unlock(device->core);
}

/* Steps 4 and 5: waiting, and giving up */

/* With no gate, wait for as many claims to finish their swap-ins as are doing so now. */
static int step_aside(struct gm_claim *claim)
{
	struct gm_device *device = claim->device;
	uint64_t until = device->drained + device->draining;

	claim->insistent = true;
	while (device->drained < until && !claim->op->cancelled)
		gm_op_sleep(claim->op, device->core);
	return claim->op->cancelled ? -EINTR : 0;
}

static bool worth_retrying(struct gm_claim *claim, ssize_t *err)
{
	if (*err == -ENOSPC && claim->stepping_aside) {
		*err = step_aside(claim);
		return !*err;
	}
	if (*err == -EAGAIN && ++claim->refusals < REFUSALS_MOST)
		return true;
	if (claim->optional || (*err != -EAGAIN && *err != -ENOSPC))
		return false;
	*err = gm_queue_wait(claim);
	claim->insistent = false;
	claim->refused_by = NULL;
	claim->refusals = 0;
	if (*err == -ENOSPC) {
		claim->device->totals.alloc_failures++;
		gm_device_notify(claim->device, GM_EVENT_NO_ROOM, claim->asked);
	}
	return !*err;
}

static ssize_t attempt_once(struct gm_claim *claim, struct gm_alloc *const *set, size_t count,
			    gm_attempt_fn *attempt, const void *request)
{
	struct gm_core *core = claim->device->core;
	size_t entered = 0;
	ssize_t result = 0;

	while (core->resting && !core->stopping)
		gm_op_sleep(claim->op, core);
	core->attempts++;
	claim->wait.held_back = claim->stepping_aside = false;
	claim->wait.recall = (struct gm_recall_wait){ 0 };
	while (!result && entered < count) {
		result = gm_gate_enter(claim->op, core, &set[entered]->gate);
		entered += !result;
	}
	if (!result)
		result = attempt(claim, set[0], request);
	for (size_t i = 0; i < entered; i++) {
		gm_alloc_set_loading(set[i], false);
		gm_gate_leave(core, &set[i]->gate);
	}
	if (!--core->attempts && core->resting)
		pthread_cond_broadcast(&core->changed);
	return result;
}

static void note_no_room(const struct gm_claim *claim, struct gm_alloc *const *set, size_t count)
{
	struct gm_refusal *refusal = &claim->op->refusal;
	const struct gm_piece *piece;

	gm_op_refuse(claim->op, claim->device, GM_CAUSE_ROOM, claim->asked);
	refusal->grows = claim->wait.growth;
	refusal->paused = claim->lessee && claim->lessee->paused;
	/* Leases that could never fit have asked for their whole size. */
	for (size_t i = 0; i < count && !(claim->lessee && claim->hopeless); i++) {
		if (set[i]->device != claim->device || gm_alloc_firm(set[i]))
			continue;
		gm_for_each_piece(piece, set[i])
			refusal->own += gm_piece_resident(piece) ? piece->granted : 0;
		refusal->leased -= set[i]->mapped ? (uint64_t)gm_alloc_granted(set[i]) : 0;
	}
}

ssize_t gm_claim_run(struct gm_op *op, struct gm_alloc *const *set, size_t count,
		     gm_attempt_fn *attempt, const void *request)
{
	struct gm_claim claim;
	ssize_t result;

	gm_claim_init(&claim, op, set[0]->device);
	claim.set = set;
	claim.count = count;
	if (!op->arrival)
		op->arrival = ++claim.device->core->arrivals;
	do
		result = attempt_once(&claim, set, count, attempt, request);
	while (worth_retrying(&claim, &result));
	if (result == -ENOSPC && !claim.optional)
		note_no_room(&claim, set, count);
	gm_queue_leave(&claim, result >= 0);
	return result;
}

int gm_alloc_request(struct gm_op *op, struct gm_alloc *alloc, gm_attempt_fn *attempt,
		     const void *request)
{
	int result;

	gm_lock(alloc->device->core);
	result = (int)gm_claim_run(op, &alloc, 1, attempt, request);
	gm_unlock(alloc->device->core);
	return result;
}
