// SPDX-License-Identifier: Apache-2.0
/* Making and ending a core. */
#include <unistd.h>

#include "core/reclaim/leased.h"
#include "core/restore.h"

static bool config_valid(const struct gm_config *config)
{
	if (!config->device_count || config->device_count > GM_MAX_DEVICES)
		return false;
	for (unsigned int i = 0; i < config->device_count; i++) {
		uint64_t granule = config->devices[i].granularity;

		if (granule < 4096 || granule > GM_EXTENT_MAX || !powerof2(granule))
			return false;
	}
	return true;
}

static void core_init(struct gm_core *core, const struct gm_config *config)
{
	core->config = *config;
	core->config.devices = NULL;
	core->config.lasting = NULL;
	core->config.swap_limit = core->config.swap_warm = 0;
	core->page_size = (size_t)sysconf(_SC_PAGESIZE);
	core->shared_chunk_size =
		MIN(GM_REGION_MAX, MAX(4 * config->devices[0].granularity, 32 * core->page_size));
	core->config.recall_ms = MIN(config->recall_ms ?: GM_RECALL_MS, UINT32_MAX);
	core->turn_ms = GM_TURN_AUTO;
	gm_mutex_init(&core->lock, GM_RANK_CORE);
	gm_mutex_init(&core->buffer_lock, GM_RANK_BUFFERS);
	pthread_cond_init(&core->changed, NULL);
	pthread_cond_init(&core->room, NULL);
	pthread_cond_init(&core->tick, NULL);
	TAILQ_INIT(&core->queue);
	TAILQ_INIT(&core->clean);
	TAILQ_INIT(&core->chunks);
	TAILQ_INIT(&core->warm.chunks);
	TAILQ_INIT(&core->idle_buffers);

	/*
	 * Generations start at the time in microseconds. That is above any that an earlier daemon
	 * gave out, and still fits a JSON number.
	 */
	core->generation = gm_clock_ns(CLOCK_REALTIME) / 1000;
}

static void device_init(struct gm_core *core, unsigned int index,
			const struct gm_device_config *config)
{
	struct gm_device *device = &core->devices[index];

	device->core = core;
	device->index = index;
	device->given = *config;
	device->gpu = config->gpu;
	device->granule = config->granularity;
	device->headroom = MIN(config->headroom, GM_BYTES_MAX);
	device->limit = (int64_t)MIN(config->limit, GM_BYTES_MAX);
	device->user_limits[GM_USER_SIZE] = device->user_limits[GM_USER_HOLD] = GM_LIMIT_NONE;
	device->reach = GM_BYTES_MAX;
	device->reserve_cap = GM_BYTES_MAX;
	gm_mutex_init(&device->open_lock, GM_RANK_OPEN);
	for (int i = 0; i < GM_LRU_NONE; i++)
		TAILQ_INIT(&device->lru[i]);
	TAILQ_INIT(&device->tails);
	TAILQ_INIT(&device->finalized);
	TAILQ_INIT(&device->spare);
	TAILQ_INIT(&device->regions);
	TAILQ_INIT(&device->idle_chunks);
	TAILQ_INIT(&device->copies);
}

static int device_start(struct gm_device *device)
{
	device->blocks = gm_ranges_new();
	return device->blocks ? gm_idle_start(device) : -ENOMEM;
}

static void close_kept(const struct gm_kept *kept, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (kept[i].fd >= 0)
			close(kept[i].fd);
}

/* A core that has taken over the kept descriptors, or NULL. */
static struct gm_core *core_blank(const struct gm_config *config)
{
	struct gm_core *core =
		calloc(1, sizeof(*core) + config->device_count * sizeof(core->devices[0]));
	const struct gm_lasting *lasting = config->lasting;

	if (!core || !lasting)
		return core;
	core->leftovers.kept = calloc(lasting->kept_count + 1, sizeof(*lasting->kept));
	if (!core->leftovers.kept) {
		free(core);
		return NULL;
	}
	for (; core->leftovers.count < lasting->kept_count; core->leftovers.count++)
		core->leftovers.kept[core->leftovers.count] = lasting->kept[core->leftovers.count];
	core->lasting = *lasting;
	core->restoring = core->resting = core->on_trial = true;
	return core;
}

void gm_core_set_times(struct gm_core *core, uint64_t wait_ms, uint64_t linger_ms)
{
	gm_lock(core);
	core->config.wait_ms = wait_ms;
	core->config.linger_ms = linger_ms;
	gm_unlock(core);
}

void gm_core_set_lease_times(struct gm_core *core, uint64_t recall_ms, uint64_t turn_ms)
{
	gm_lock(core);
	core->config.recall_ms = MIN(recall_ms ?: GM_RECALL_MS, UINT32_MAX);
	core->turn_ms = turn_ms == GM_TURN_AUTO ? turn_ms : MIN(turn_ms, UINT32_MAX);
	gm_queue_nudge(core);
	gm_unlock(core);
}

void gm_core_stop(struct gm_core *core)
{
	gm_lock(core);
	core->stopping = true;
	pthread_cond_broadcast(&core->changed);
	pthread_cond_broadcast(&core->room);
	gm_unlock(core);
}

static void stop_threads(struct gm_core *core)
{
	gm_lock(core);
	core->ending = true;
	pthread_cond_broadcast(&core->tick);
	gm_unlock(core);
	for (unsigned int i = 0; i < core->config.device_count; i++)
		if (core->devices[i].has_idle_thread)
			pthread_join(core->devices[i].idle_thread, NULL);
	if (core->warm.has_thread)
		pthread_join(core->warm.thread, NULL);
}

/* Return whether everything went back. */
static bool device_empty_unlocks(struct gm_device *device)
{
	struct gm_op op = { 0 };

	while (gm_frontier_step(&op, device, device->issued))
		;
	/* A failed release resumes where it stopped, so try a few times. */
	for (int tries = 0; tries < 3; tries++)
		gm_device_release_unused(&op, device, UINT64_MAX);
	gm_device_close_unlocks(device);
	return !device->users && !device->bytes && !device->staging_bytes;
}

static const char *core_empty(struct gm_core *core)
{
	const char *problem = NULL;
	struct gm_alloc *alloc;

	gm_lock(core);
	while ((alloc = gm_alloc_after(core, 0))) {
		problem = "an allocation was still referenced";
		alloc->refs = 1;
		gm_alloc_unref(alloc);
	}
	for (unsigned int i = 0; i < core->config.device_count; i++)
		if (!device_empty_unlocks(&core->devices[i]) && !problem)
			problem = "device memory or staging was not given back";
	while (gm_warm_release_step_unlocks(core, 0, UINT64_MAX))
		;
	if (core->mapped_bytes && !problem)
		problem = "staging was still mapped";
	gm_unlock(core);
	gm_buffers_release(core, UINT64_MAX);
	return !problem && core->buffers ? "a buffer was still referenced" : problem;
}

/* Return what was leaked. The threads have ended. */
static const char *core_destroy(struct gm_core *core)
{
	const char *leak = core_empty(core);

	for (unsigned int i = 0; i < core->config.device_count; i++) {
		gm_accounts_free(&core->devices[i]);
		gm_ranges_free(core->devices[i].blocks);
	}
	gm_ranges_free(core->stage_ranges);
	gm_ranges_free(core->warm.ranges);
	pthread_cond_destroy(&core->changed);
	pthread_cond_destroy(&core->room);
	pthread_cond_destroy(&core->tick);
	close_kept(core->leftovers.kept, core->leftovers.count);
	free(core->leftovers.kept);
	free(core->leftovers.allocs);
	free(core->saving.marks);
	free(core);
	return leak;
}

/* Free a core in which no request runs, and leave all that lasts as it is. */
static void abandon(struct gm_core *core)
{
	gm_lock(core);
	core->resting = true;
	while (gm_background_busy(core))
		gm_cond_wait(&core->changed, &core->lock);
	/* The marks go to no journal from here on, and nobody hears of the files' end. */
	core->lasting = (struct gm_lasting){ 0 };
	core->on_trial = false;
	core->restoring = true;
	gm_unlock(core);
	stop_threads(core);
	core_destroy(core);
}

int gm_core_new(const struct gm_config *config, struct gm_core **result)
{
	struct gm_core *core = config_valid(config) ? core_blank(config) : NULL;
	int err = 0;

	if (!core) {
		if (config->lasting)
			close_kept(config->lasting->kept, config->lasting->kept_count);
		return config_valid(config) ? -ENOMEM : -EINVAL;
	}
	core_init(core, config);
	for (unsigned int i = 0; i < config->device_count; i++)
		device_init(core, i, &config->devices[i]);
	core->stage_ranges = gm_ranges_new();
	core->warm.ranges = gm_ranges_new();
	if (!core->stage_ranges || !core->warm.ranges)
		err = -ENOMEM;
	for (unsigned int i = 0; i < config->device_count && !err; i++)
		err = device_start(&core->devices[i]);
	if (!err)
		err = gm_core_set_swap(&(struct gm_op){ 0 }, core, config->swap_limit,
				       config->swap_warm);
	if (!err && config->lasting)
		err = gm_core_restore(core, &config->lasting->why);
	if (err)
		abandon(core);
	else
		*result = core;
	return err;
}

const char *gm_core_free(struct gm_core *core)
{
	const char *miscount, *leak;

	if (core->on_trial) {
		abandon(core);
		return NULL;
	}
	stop_threads(core);
	miscount = gm_core_audit(core);
	leak = core_destroy(core);
	return miscount ? miscount : leak;
}
