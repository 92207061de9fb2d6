// SPDX-License-Identifier: Apache-2.0
/*
 * Warm staging: host memory that is registered with the driver before any swap needs it, because
 * registering takes longer than the copy.
 *
 * It is a list of large mappings that all devices share, and stages of any size are cut from them.
 * A thread adds a mapping whenever less than gm_config.swap_warm is unused, as far as the swap
 * limit allows. It does not start one during a swap, since the driver may hold up copies meanwhile.
 *
 * A registration ends with its context, so one device, the home, is kept open. That is the first
 * device from the start. Once it has been told to close, the mappings keep their pages, and are
 * registered again when some device next holds data.
 */
#include "common/thread.h"
#include "core/mem/mem.h"

#define TICK_MS 100
#define RETRY_MS 1000

/* Bytes that no stage has, in all mappings or only in the registered ones. */
static uint64_t unused_bytes(const struct gm_warm *warm, bool registered)
{
	const struct gm_chunk *chunk;
	uint64_t bytes = 0;

	TAILQ_FOREACH(chunk, &warm->chunks, link)
		if (chunk->registered || !registered)
			bytes += chunk->span.size - chunk->span.used;
	return bytes;
}

uint64_t gm_warm_bytes(const struct gm_core *core)
{
	return unused_bytes(&core->warm, true);
}

/* Give the stage a range. Return: 0, -ENOSPC if no mapping has room for it, or -ENOMEM. */
int gm_warm_take(struct gm_core *core, struct gm_stage *stage)
{
	return gm_range_alloc(core->warm.ranges, stage->size, &stage->range);
}

void gm_warm_put(struct gm_core *core, struct gm_stage *stage)
{
	stage->chunk->freed_at = gm_now_ms();
	gm_range_free(core->warm.ranges, stage->range);
}

/* A step that unmaps the newest empty mapping that leaves @keep bytes unused. */
int gm_warm_release_step(struct gm_core *core, uint64_t keep, uint64_t freed_by)
{
	struct gm_warm *warm = &core->warm;
	uint64_t unused = unused_bytes(warm, false);
	struct gm_chunk *chunk;

	TAILQ_FOREACH(chunk, &warm->chunks, link)
		if (!chunk->span.used && chunk != warm->registering &&
		    chunk->freed_at <= freed_by && unused - chunk->span.size >= keep)
			break;
	if (!chunk)
		return 0;
	TAILQ_REMOVE(&warm->chunks, chunk, link);
	gm_span_remove(warm->ranges, &chunk->span);
	gm_chunk_destroy(core, chunk);
	return 1;
}

/* The device is about to close, or cannot be opened. */
void gm_warm_leave(struct gm_device *device)
{
	struct gm_warm *warm = &device->core->warm;
	struct gm_chunk *chunk;

	if (warm->home != device)
		return;
	warm->home = NULL;
	TAILQ_FOREACH(chunk, &warm->chunks, link)
		chunk->registered = false;
}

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

	if (unused_bytes(&core->warm, false) >= wanted || room <= 0)
		return 0;
	TAILQ_FOREACH(chunk, &core->warm.chunks, link)
		mapped += chunk->span.size;
	/* Replacing only what was taken would leave mappings too small for an extent. */
	size = MIN(mapped < wanted ? wanted - mapped : wanted, GM_EXTENT_MAX / extent * extent);
	return MIN(gm_round_up(size, GM_RANGE_ALIGN),
		   (uint64_t)gm_round_down(room, GM_RANGE_ALIGN));
}

static int add_chunk(struct gm_core *core, uint64_t size)
{
	struct gm_chunk *chunk;
	int err = gm_chunk_create(core, size, &chunk);

	if (err)
		return err;
	chunk->host.populate = true;
	err = gm_span_add(core->warm.ranges, &chunk->span, size);
	if (err) {
		gm_chunk_destroy(core, chunk);
		return err;
	}
	/* Nothing may be copied into it before it has been placed on the GPU's node. */
	gm_span_set_closed(core->warm.ranges, &chunk->span, true);
	TAILQ_INSERT_HEAD(&core->warm.chunks, chunk, link);
	return 1;
}

static int register_chunk(struct gm_device *home, struct gm_chunk *chunk)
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

static int warm_step(struct gm_core *core)
{
	uint64_t idle_by = MAX(gm_now_ms(), GM_IDLE_MS) - GM_IDLE_MS, size;
	bool over = (uint64_t)core->mapped_bytes > core->config.swap_limit;
	struct gm_warm *warm = &core->warm;
	struct gm_chunk *chunk;

	if (swapping(core))
		return 0;
	if (gm_warm_release_step(core, over ? 0 : core->config.swap_warm, idle_by))
		return 1;
	if (!warm->home)
		warm->home = find_home(core);
	if (!warm->home)
		return 0;
	TAILQ_FOREACH(chunk, &warm->chunks, link)
		if (!chunk->registered)
			return register_chunk(warm->home, chunk);
	size = next_size(warm->home);
	return size ? add_chunk(core, size) : 0;
}

static void *warmer_main(void *argument)
{
	struct gm_core *core = argument;

	pthread_setname_np(pthread_self(), "gpumem-warmer");
	gm_lock(core);
	while (!core->ending) {
		int step;

		core->warm.busy = true;
		step = warm_step(core);
		gm_gate_leave(core, &core->warm.busy);
		if (step <= 0 && !core->ending)
			gm_wait_ms(core, &core->tick, step ? RETRY_MS : TICK_MS);
	}
	gm_unlock(core);
	return NULL;
}

int gm_warm_start(struct gm_core *core)
{
	struct gm_warm *warm = &core->warm;
	int err;

	warm->ranges = gm_ranges_new();
	if (!warm->ranges)
		return -ENOMEM;
	if (!core->config.swap_warm)
		return 0;
	gm_lock(core);
	warm->home = &core->devices[0];
	gm_unlock(core);
	err = gm_thread_start(&warm->thread, warmer_main, core);
	warm->has_thread = !err;
	return err;
}
