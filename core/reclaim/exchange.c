// SPDX-License-Identifier: Apache-2.0
/*
 * Exchanging pieces, so that full staging does not lock swapped data out.
 *
 * Bringing a piece in frees as much staging as its victims need, but only afterwards. So as the
 * ladder's last resort, a request that brings data in may overdraw staging for one victim at a
 * time. Its own swap-ins pay that back, and give_back.c sees to a last victim that was too large.
 *
 * The driver cannot shrink a handle, so a victim has to leave whole, and the overdraft can reach
 * the size of the piece that comes in plus that of a victim. It never exceeds the device's free
 * room by more than lasting_most(). No file may grow into that room, or the next exchange would be
 * stuck. If swap_dir's disk is what is full, the victim waits in memory until the disk has room,
 * and counts as an overdraft meanwhile.
 */
#include "core/reclaim/reclaim.h"

#define LASTING_SHARE 32

/* Attaching rounds a small file up to a granule. So much of that may stay as an overdraft. */
static int64_t lasting_most(const struct gm_core *core)
{
	return (int64_t)(core->config.swap_limit / LASTING_SHARE + core->shared_chunk_size);
}

/* The device's data that waits in memory for room on swap_dir's disk. */
static int64_t off_disk(const struct gm_device *device)
{
	const struct gm_core *core = device->core;
	const struct gm_chunk *chunk;
	int64_t bytes = 0;

	if (!core->off_disk_bytes)
		return 0;
	TAILQ_FOREACH(chunk, &core->chunks, link)
		if (chunk->device == device && gm_chunk_off_disk(core, chunk))
			bytes += chunk->staged;
	return bytes;
}

/* What the device has staged beyond the limit or the disk. */
static int64_t owed(const struct gm_device *device)
{
	return MAX(device->overdraft, off_disk(device));
}

/* Let the claim exchange. Its request adds @growth bytes to what the files take in all. */
void gm_exchange_begin(struct gm_claim *claim, uint64_t growth)
{
	claim->exchange = (struct gm_exchange){
		.allowed = gm_staging_limit(claim->device->core) > 0,
		.growth = (int64_t)growth,
	};
}

/* Whether a dry run, which found @room free on the device, may count on unlimited staging. */
bool gm_exchange_possible(const struct gm_claim *claim, int64_t room)
{
	const struct gm_device *device = claim->device;

	room += gm_staging_room(device->core) - device->overdraft + lasting_most(device->core);
	return claim->gated && claim->exchange.allowed && room >= claim->exchange.growth;
}

static int64_t free_room(const struct gm_device *device)
{
	return gm_round_down(gm_device_cap(device), device->granule) - device->tally.used;
}

/* Some of the free room is holes that fit no block, so none of it is to be given away. */
void gm_exchange_keep_room(struct gm_device *device)
{
	if (owed(device))
		device->overdraft_room = free_room(device);
}

static bool is_needed(const struct gm_device *device, uint64_t bytes)
{
	int64_t debt = bytes ? owed(device) : 0;

	return debt && free_room(device) - MAX(debt, device->overdraft_room) < (int64_t)bytes;
}

/* Return: 0, or -ENOSPC if growing by @bytes would take room that the overdraft needs. */
int gm_exchange_admit(struct gm_claim *claim, uint64_t bytes)
{
	struct gm_device *device = claim->device;

	/* The disk may have room by now. */
	if (is_needed(device, bytes) && device->core->off_disk_bytes)
		gm_staging_settle(claim->op, device->core);
	while (is_needed(device, bytes)) {
		claim->op->swap_dir_full = off_disk(device) > 0;
		claim->asked = bytes;
		claim->wait.growth = (int64_t)bytes;
		if (!gm_device_discard_one(device))
			return -ENOSPC;
	}
	return 0;
}

/* The first victim that is no larger than @missing, or else the smallest. */
static struct gm_piece *pick_victim(struct gm_device *device, int64_t missing)
{
	struct gm_piece *piece, *best = NULL;
	struct gm_victims victims;

	gm_victims_begin(&victims, device);
	for (int i = 0; i < GM_SKIPS_MOST && (piece = gm_victims_next(&victims)); i++) {
		if (piece->motion != GM_STILL)
			continue;
		if (piece->granted <= missing)
			return piece;
		if (!best || piece->granted < best->granted)
			best = piece;
	}
	return best;
}

/* A step that starts a victim out though staging is full. A place of @size lacks @missing. */
int gm_exchange_step(struct gm_claim *claim, uint64_t size, int64_t missing)
{
	struct gm_device *device = claim->device;
	struct gm_exchange *exchange = &claim->exchange;
	struct gm_piece *victim =
		exchange->allowed && claim->gated ? pick_victim(device, missing) : NULL;
	int64_t lacking, most;
	int err;

	if (!victim)
		return 0;
	/* A dry run cannot foresee a full disk, so rounding up meets its limit only here. */
	if (exchange->growth && !exchange->victim &&
	    off_disk(device) + exchange->growth > free_room(device) + lasting_most(device->core))
		return 0;
	most = (int64_t)MAX(gm_device_extent_max(device), MAX(size, victim->granted));
	most = 2 * most + lasting_most(device->core);
	lacking = MAX(0, gm_piece_stage_size(victim) - gm_staging_room(device->core));
	if (device->overdraft + lacking > most)
		return 0;

	victim->alloc->refs++;
	if (exchange->victim)
		gm_alloc_unref(exchange->victim);
	exchange->victim = victim->alloc;
	exchange->offset = victim->offset;

	gm_staging_overdraw(device, lacking);
	claim->op->off_disk_most = most;
	err = gm_move_start(claim->op, &claim->out, victim, NULL);
	claim->op->off_disk_most = 0;
	gm_staging_repay(device);
	return err ? err : 1;
}
