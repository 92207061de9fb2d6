// SPDX-License-Identifier: Apache-2.0
/*
 * Idle work: a thread for each device does what no request is waiting for. It gives unused memory
 * back, keeps the headroom free, and closes a GPU that has held nothing for a while.
 */
#include "common/thread.h"
#include "core/reclaim/leased.h"

#define TICK_MS 100
#define CLOSED_TICK_MS 1000
#define TRIMS_MOST 4096 /* in one tick */

/* Finish the copies up to @number that nobody waits for. A long one is left to its own thread. */
static void finish_copies(struct gm_op *op, struct gm_device *device, uint64_t number)
{
	const struct gm_copy *oldest;

	while ((oldest = TAILQ_FIRST(&device->copies)) && oldest->state == GM_COPY_RUNNING &&
	       oldest->transfer.size <= GM_IO_MAX && gm_frontier_step(op, device, number))
		;
}

static void trim_idle(struct gm_op *op, struct gm_device *device, uint64_t idle_by)
{
	for (int i = 0; i < TRIMS_MOST; i++) {
		struct gm_piece *piece;

		TAILQ_FOREACH(piece, &device->tails, tail_link)
			if (piece->motion == GM_STILL && !piece->alloc->gate &&
			    piece->alloc->touched <= idle_by)
				break;
		if (!piece || gm_piece_trim(op, piece) < 0)
			return;
	}
}

/* Deleting small files frees holes, not handles, so regions that have thinned out are packed. */
static void compact_idle(struct gm_op *op, struct gm_device *device, uint64_t idle_by)
{
	int64_t holes = gm_device_holes(device);

	device->stuck_bytes = MIN(device->stuck_bytes, holes);
	holes -= device->stuck_bytes;
	if (device->gate || device->block_freed_at > idle_by || holes < (int64_t)GM_REGION_MAX ||
	    holes < device->region_bytes / 4)
		return;
	device->gate = true;
	gm_compact_all(op, device);
	device->stuck_bytes = gm_device_holes(device);
	gm_gate_leave(device->core, &device->gate);
	gm_device_release_unused(op, device, gm_now_ms());
}

/* A GPU with swapped data stays open: registering its staging again costs more than a swap. */
static void close_if_unused_unlocks(struct gm_device *device)
{
	const struct gm_core *core = device->core;

	if (device->staging_bytes || core->warm.home == device)
		device->unused_since = gm_now_ms();
	else if (device->lost || gm_now_ms() - device->unused_since >= core->config.linger_ms)
		gm_device_close_unlocks(device);
}

/* Swap out the expelled files that have been unmapped. */
static void swap_out_expelled(struct gm_op *op, struct gm_device *device)
{
	struct gm_leased *file = gm_leased_next(device, NULL), *next;
	bool any = false;

	for (; file; file = next) {
		struct gm_alloc *alloc = file->alloc;

		file->users++;
		if (file->expelled && !file->recalled && !alloc->gate) {
			alloc->gate = true;
			any |= !gm_alloc_swap_out(op, alloc);
			file->expelled = false;
			gm_gate_leave(device->core, &alloc->gate);
			gm_queue_nudge(device->core);
		}
		next = gm_leased_next(device, file);
		gm_leased_put(file);
	}
	if (any)
		gm_device_give_back(op, device, false);
}

static void idle_work_unlocks(struct gm_device *device, uint64_t idle_by, uint64_t old_copies)
{
	struct gm_op op = { 0 };

	gm_leases_refresh(device);
	swap_out_expelled(&op, device);
	finish_copies(&op, device, old_copies);
	gm_readaheads_drop(device->core, NULL, idle_by);
	gm_device_release_unused(&op, device, idle_by);
	if (!device->users || !device->open) {
		if (device->open)
			close_if_unused_unlocks(device);
		return;
	}
	gm_device_refresh_unlocks(device);
	if (device->lost)
		return;
	if (!device->gate)
		gm_reclaim_shed(&op, device);
	trim_idle(&op, device, idle_by);
	compact_idle(&op, device, idle_by);
}

/* Staging belongs to no one device, so the first one's thread packs it. */
static void pack_idle_unlocks(struct gm_device *device, uint64_t idle_by)
{
	struct gm_core *core = device->core;
	uint64_t until = gm_now_ms() + TICK_MS;
	struct gm_op op = { 0 };

	device->idle_busy = true;
	if (core->mapped_most > gm_staging_bound(core, gm_staging_limit(core)))
		gm_pack_to_bound(&op, core);
	while (gm_now_ms() < until && gm_pack_idle_step(&op, core, idle_by) > 0)
		;
	gm_gate_leave(core, &device->idle_busy);
}

static void *idle_main(void *argument)
{
	struct gm_device *device = argument;
	struct gm_core *core = device->core;

	pthread_setname_np(pthread_self(), "gpumem-idle");
	gm_backend(core)->bind_thread(device->gpu);
	gm_lock(core);
	while (!core->ending) {
		uint64_t old_copies = device->issued, idle_by;

		gm_wait_ms_unlocks(core, &core->tick, device->open ? TICK_MS : CLOSED_TICK_MS);
		if (core->resting)
			continue;
		idle_by = MAX(gm_now_ms(), GM_IDLE_MS) - GM_IDLE_MS;
		gm_reserves_expire(device, gm_now_ms());
		if ((device->open || device->leased_files || !TAILQ_EMPTY(&device->idle_chunks)) &&
		    !core->ending) {
			device->idle_busy = true;
			idle_work_unlocks(device, idle_by, old_copies);
			gm_gate_leave(core, &device->idle_busy);
		}
		if (!device->index) {
			if (core->mapped_bytes && !core->resting)
				pack_idle_unlocks(device, idle_by);
			gm_unlock(core);
			gm_buffers_release(core, idle_by);
			gm_lock(core);
		}
	}
	gm_reserves_expire(device, UINT64_MAX);
	gm_unlock(core);
	return NULL;
}

int gm_idle_start(struct gm_device *device)
{
	int err = gm_thread_start(&device->idle_thread, idle_main, device);

	device->has_idle_thread = !err;
	return err;
}
