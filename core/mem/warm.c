// SPDX-License-Identifier: Apache-2.0
/*
 * Warm staging: host memory that is registered with the driver before any swap needs it, because
 * registering takes longer than the copy.
 *
 * It is a list of large mappings that all devices share, and staging.c cuts stages of any size from
 * them. The thread here adds a mapping whenever less than gm_config.swap_warm is unused, within the
 * swap limit. It adds none during a swap, since the driver may hold up copies meanwhile.
 *
 * A registration ends with its context, so one device, the "home", is kept open. At first that is
 * device 0. If it is told to close, the mappings keep their pages, and are registered again as soon
 * as some device holds data.
 */
#include "common/thread.h"
#include "core/mem/mem.h"

#define TICK_MS 100
#define RETRY_MS 1000

static struct gm_device *find_home(struct gm_core *core)
{
	for (unsigned int i = 0; i < core->config.device_count; i++)
		if (core->devices[i].tally.used && !core->devices[i].lost)
			return &core->devices[i];
	return NULL;
}

static bool swapping(const struct gm_core *core)
{
	for (unsigned int i = 0; i < core->config.device_count; i++)
		if (core->devices[i].tally.moving)
			return true;
	return false;
}

/* The size of the mapping to add, or 0. A stage cannot span two, so each takes whole extents. */
static uint64_t next_size(const struct gm_device *home)
{
	const struct gm_core *core = home->core;
	uint64_t wanted = core->config.swap_warm, extent = gm_device_extent_max(home);
	int64_t room = (int64_t)core->config.swap_limit - core->mapped_bytes;
	const struct gm_chunk *chunk;
	uint64_t size, mapped = 0;

	if (gm_warm_unused(&core->warm, false) >= wanted || room <= 0)
		return 0;
	TAILQ_FOREACH(chunk, &core->warm.chunks, link)
		mapped += chunk->span.size;
	/* Replacing only what was taken would leave mappings too small for an extent. */
	size = MIN(mapped < wanted ? wanted - mapped : wanted, GM_EXTENT_MAX / extent * extent);
	return MIN(gm_round_up(size, GM_RANGE_ALIGN),
		   (uint64_t)gm_round_down(room, GM_RANGE_ALIGN));
}

static int add_chunk_unlocks(struct gm_core *core, uint64_t size)
{
	struct gm_chunk *chunk;
	int err = gm_chunk_create_unlocks(core, size, false, &chunk);

	if (err)
		return err;
	chunk->host.populate = true;
	err = gm_chunk_open(core, chunk);
	if (err) {
		gm_chunk_destroy_unlocks(core, chunk);
		return err;
	}
	/* Nothing may be copied into it before it has been placed on the GPU's node. */
	gm_span_set_closed(core->warm.ranges, &chunk->span, true);
	return 1;
}

static int register_chunk_unlocks(struct gm_device *home, struct gm_chunk *chunk)
{
	struct gm_warm *warm = &home->core->warm;
	int err;

	warm->registering = chunk;
	err = gm_chunk_prepare(&(struct gm_op){ 0 }, home, chunk);
	warm->registering = NULL;
	if (err < 0)
		gm_warm_leave(home);
	chunk->registered = err > 0 && warm->home == home;
	gm_span_set_closed(warm->ranges, &chunk->span, false);
	return err > 0 ? 1 : -EIO;
}

static int warm_step_unlocks(struct gm_core *core)
{
	uint64_t idle_by = MAX(gm_now_ms(), GM_IDLE_MS) - GM_IDLE_MS, size;
	bool over = (uint64_t)core->mapped_bytes > core->config.swap_limit;
	struct gm_warm *warm = &core->warm;
	struct gm_chunk *chunk;

	if (swapping(core) || core->packing || core->resting)
		return 0;
	if (gm_warm_release_step_unlocks(core, over ? 0 : core->config.swap_warm, idle_by))
		return 1;
	if (!core->config.swap_warm)
		return 0;
	if (!warm->home)
		warm->home = find_home(core);
	if (!warm->home)
		return 0;
	TAILQ_FOREACH(chunk, &warm->chunks, link)
		if (!chunk->registered)
			return register_chunk_unlocks(warm->home, chunk);
	size = next_size(warm->home);
	return size ? add_chunk_unlocks(core, size) : 0;
}

static void *warmer_main(void *argument)
{
	struct gm_core *core = argument;

	pthread_setname_np(pthread_self(), "gpumem-warmer");
	gm_lock(core);
	while (!core->ending) {
		int step;

		core->warm.busy = true;
		step = warm_step_unlocks(core);
		gm_gate_leave(core, &core->warm.busy);
		if (step <= 0 && !core->ending)
			gm_wait_ms_unlocks(core, &core->tick, step ? RETRY_MS : TICK_MS);
	}
	gm_unlock(core);
	return NULL;
}

/* Keep @bytes warm from now on. The thread starts when it is first needed. */
static int set_warm(struct gm_core *core, uint64_t bytes)
{
	struct gm_warm *warm = &core->warm;

	if (bytes && !warm->has_thread) {
		int err = gm_thread_start(&warm->thread, warmer_main, core);

		if (err)
			return err;
		warm->has_thread = true;
	}
	if (bytes && !core->config.swap_warm)
		warm->home = find_home(core) ?: &core->devices[0];
	else if (!bytes && warm->home)
		gm_warm_leave(warm->home);
	core->config.swap_warm = bytes;
	pthread_cond_broadcast(&core->tick);
	return 0;
}

int gm_core_set_swap(struct gm_op *op, struct gm_core *core, uint64_t limit, uint64_t warm)
{
	bool lowered;
	int err;

	if (warm && (warm > limit || core->config.swap_dir >= 0))
		return -EINVAL;
	gm_lock(core);
	lowered = warm < core->config.swap_warm;
	err = set_warm(core, warm);
	if (!err)
		gm_staging_set_limit(op, core, limit);
	/* If that takes too much away, the thread adds a smaller mapping. */
	while (!err && lowered && gm_warm_unused(&core->warm, false) > warm &&
	       gm_warm_release_step_unlocks(core, 0, UINT64_MAX))
		;
	gm_unlock(core);
	return err;
}
