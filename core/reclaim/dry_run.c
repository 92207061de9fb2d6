// SPDX-License-Identifier: Apache-2.0
/*
 * How much room there is, and the dry run: how much there would be after evictions.
 *
 * A request does a dry run before it evicts, so one that cannot succeed evicts nothing. The dry run
 * takes victims in the same order as the ladder. Holes in regions count towards an extent only in
 * whole granules, since that is all that compaction can give back to the driver.
 */
#include "core/reclaim/leased.h"

int64_t gm_claim_cap(const struct gm_claim *claim)
{
	const struct gm_device *device = claim->device;
	int64_t ceiling = claim->refused_by == device ? claim->ceiling : INT64_MAX;

	return gm_round_down(MIN(gm_device_cap(device), ceiling), device->granule);
}

/* What the gate's holder has claimed and not yet taken. An overtaking claim goes ahead of that. */
static int64_t overtaken_bytes(const struct gm_claim *claim)
{
	const struct gm_claim *holder = claim->device->gate_claim;

	return claim->overtaking && holder ? holder->bytes - holder->creating : 0;
}

/* The bytes that the claim could get from the driver now. Negative if over the cap. */
int64_t gm_claim_room(const struct gm_claim *claim)
{
	const struct gm_device *device = claim->device;

	return gm_claim_cap(claim) - device->bytes -
	       (device->claimed - claim->bytes - overtaken_bytes(claim));
}

/* Room in whole extents that is free, or will be with no further eviction. */
int64_t gm_reclaim_whole(const struct gm_claim *claim)
{
	const struct gm_device *device = claim->device;

	return gm_claim_room(claim) + device->spare_bytes + device->scratch_bytes +
	       device->tally.leaving[false] + (claim->cannot_trim ? 0 : device->tally.tails[false]);
}

/* The same for room inside regions. */
int64_t gm_reclaim_holes(const struct gm_claim *claim)
{
	const struct gm_device *device = claim->device;

	return MAX(0, gm_device_holes(device) - claim->stuck_bytes) + device->tally.leaving[true] +
	       device->tally.tails[true];
}

void gm_dry_run_begin(struct gm_dry_run *dry_run, const struct gm_claim *claim)
{
	dry_run->device = claim->device;
	dry_run->whole = gm_reclaim_whole(claim) - overtaken_bytes(claim);
	dry_run->holes = gm_reclaim_holes(claim);
	dry_run->staging = gm_staging_room(claim->device->core);
	gm_victims_begin(&dry_run->victims, claim->device);
	dry_run->plan = NULL;
	dry_run->skips = 0;
	if (gm_exchange_possible(claim, dry_run->whole + dry_run->holes))
		dry_run->staging = GM_BYTES_MAX;
}

/* Imagine @piece swapped out. Return false if staging would have no room for it. */
bool gm_dry_run_evict_piece(struct gm_dry_run *dry_run, const struct gm_piece *piece)
{
	if (gm_piece_stage_size(piece) > dry_run->staging)
		return false;
	dry_run->staging -= gm_piece_stage_size(piece);
	/* Its tail was counted at the start, as room that trimming frees. */
	*(piece->small ? &dry_run->holes : &dry_run->whole) += piece->granted;
	return true;
}

static bool evict_next(struct gm_dry_run *dry_run)
{
	const struct gm_piece *piece;

	while (dry_run->staging && dry_run->skips < GM_SKIPS_MOST &&
	       (piece = dry_run->plan ? gm_recall_plan_next(dry_run->plan, &dry_run->victims) :
					gm_victims_next(&dry_run->victims))) {
		if (gm_dry_run_evict_piece(dry_run, piece))
			return true;
		dry_run->skips++;
	}
	return false;
}

int64_t gm_dry_run_room(const struct gm_dry_run *dry_run)
{
	return dry_run->whole + gm_round_down(dry_run->holes, dry_run->device->granule);
}

/* Imagine taking up to @bytes in extents, evicting as needed. Return how many there are. */
int64_t gm_dry_run_take_some(struct gm_dry_run *dry_run, int64_t bytes)
{
	while (gm_dry_run_room(dry_run) < bytes && evict_next(dry_run))
		;
	bytes = MAX(0, MIN(bytes, gm_dry_run_room(dry_run)));
	dry_run->whole -= bytes;
	return bytes;
}

bool gm_dry_run_take(struct gm_dry_run *dry_run, int64_t bytes, bool small)
{
	if (!small)
		return gm_dry_run_take_some(dry_run, bytes) == bytes;
	while (dry_run->whole + dry_run->holes < bytes)
		if (!evict_next(dry_run))
			return false;
	dry_run->holes -= bytes;
	return true;
}

/* Note in @op that @asked bytes were refused, with the figures that can explain it. */
void gm_op_refuse(struct gm_op *op, struct gm_device *device, enum gm_cause cause, uint64_t asked)
{
	const struct gm_core *core = device->core;
	int64_t victim_most = MIN((int64_t)gm_device_extent_max(device),
				  device->tally.used - device->tally.pinned);

	op->refusal = (struct gm_refusal){
		.cause = cause,
		.device = device->index,
		.asked = asked,
		.used = (uint64_t)device->tally.used,
		.limit = (uint64_t)device->limit,
		.held = (uint64_t)gm_device_firm_bytes(device),
		.leased = (uint64_t)device->tally.leased,
		.reserve_cap = (uint64_t)device->reserve_cap,
		.ceiling = (uint64_t)gm_device_ceiling(device),
		.staging_room = (uint64_t)MAX(0, gm_staging_room(core)),
		.swap_limit = core->config.swap_limit,
		.staging_tight = device->overdraft || gm_staging_room(core) < victim_most,
		.disk_full = op->swap_dir_full,
		.could_not_wait = op->cannot_wait,
	};
	gm_leases_blame(op, device, NULL);
}
