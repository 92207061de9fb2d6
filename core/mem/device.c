// SPDX-License-Identifier: Apache-2.0
/*
 * A device and its GPU: opening and closing the context, noticing that the GPU is lost, and working
 * out how much memory the device may hold.
 *
 * A reserve keeps room free for a program that is about to start. It lowers the cap of each device
 * on the GPU for a while. Raising the headroom instead would not do: the headroom follows the
 * driver's free memory, so we would evict a second time once the program had allocated.
 */
#include "core/mem/mem.h"

static void reserves_changed(struct gm_device *device)
{
	const struct gm_reserve *reserve;

	gm_assert_locked(device->core);
	device->reserve_cap = GM_BYTES_MAX;
	LIST_FOREACH(reserve, &device->reserves, link)
		device->reserve_cap = MIN(device->reserve_cap, reserve->cap);
	pthread_cond_broadcast(&device->core->room);
}

/* Return a reserve with no cap and no expiry yet, or NULL. */
struct gm_reserve *gm_reserve_new(struct gm_device *device, uint64_t bytes, const void *owner,
				  uint64_t owner_id)
{
	struct gm_reserve *reserve = malloc(sizeof(*reserve));

	if (!reserve)
		return NULL;
	*reserve = (struct gm_reserve){
		.owner = owner,
		.owner_id = owner_id,
		.device = device->index,
		.bytes = bytes,
		.cap = GM_BYTES_MAX,
	};
	if (gm_save_enter(device->core, &reserve->saved, GM_RECORD_RESERVE)) {
		free(reserve);
		return NULL;
	}
	LIST_INSERT_HEAD(&device->reserves, reserve, link);
	return reserve;
}

void gm_reserve_set_cap(struct gm_device *device, struct gm_reserve *reserve, int64_t cap)
{
	reserve->cap = MAX(0, cap);
	reserve->has_context = device->open;
	gm_changed(device->core, &reserve->saved, GM_RECORD_RESERVE);
	reserves_changed(device);
}

void gm_reserve_end(struct gm_device *device, struct gm_reserve *reserve)
{
	LIST_REMOVE(reserve, link);
	gm_save_leave(device->core, &reserve->saved);
	free(reserve);
	reserves_changed(device);
}

/* End the reserves that expire by @now: those of @owner, or with NULL anyone's. */
static void end_some(struct gm_device *device, uint64_t now, const void *owner)
{
	struct gm_reserve *reserve, *next;

	for (reserve = LIST_FIRST(&device->reserves); reserve; reserve = next) {
		next = LIST_NEXT(reserve, link);
		if (reserve->until && reserve->until <= now && (!owner || reserve->owner == owner))
			gm_reserve_end(device, reserve);
	}
}

void gm_reserves_expire(struct gm_device *device, uint64_t now)
{
	end_some(device, now, NULL);
}

/* The new context took @bytes. Lower the caps that were worked out without it. */
static void reserves_charge_context(struct gm_device *device, int64_t bytes)
{
	struct gm_reserve *reserve;

	LIST_FOREACH(reserve, &device->reserves, link)
		if (!reserve->has_context)
			gm_reserve_set_cap(device, reserve, reserve->cap - bytes);
}

void gm_device_end_reserves(struct gm_device *device, const void *owner)
{
	struct gm_device *sibling;

	gm_lock(device->core);
	gm_for_each_sibling(sibling, device)
		end_some(sibling, UINT64_MAX, owner);
	gm_unlock(device->core);
}

void gm_device_notify(struct gm_device *device, enum gm_event_kind kind, uint64_t bytes)
{
	const struct gm_config *config = &device->core->config;
	struct gm_event event = { .kind = kind, .device = device->index, .bytes = bytes };

	gm_assert_locked(device->core);
	if (config->notify && !device->core->restoring)
		config->notify(config->context, &event);
}

/* The device is closing, or cannot be opened: it no longer holds warm staging's registrations. */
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

static void device_lose(struct gm_device *device)
{
	struct gm_stage *stage, *next;

	device->lost = true;
	gm_warm_leave(device);
	/* Its clean copies are now the only copies, so they must not be dropped. */
	for (stage = TAILQ_FIRST(&device->core->clean); stage; stage = next) {
		next = TAILQ_NEXT(stage, link);
		if (stage->device == device)
			gm_stage_set_clean(stage, NULL);
	}
	pthread_cond_broadcast(&device->core->room);
	gm_device_notify(device, GM_EVENT_LOST, 0);
}

/* Every result of the back end passes through here, to notice a lost GPU. */
int gm_device_check(struct gm_device *device, int err)
{
	gm_assert_locked(device->core);
	if (err != -ENODEV)
		return err;
	if (!device->lost)
		device_lose(device);
	return -EIO;
}

/*
 * Ask the driver what is free, and update gm_device.reach, which changes only when other programs
 * act. Our own creates and releases may overlap the question. Then we know only bounds on what we
 * held at that moment, and the last figure stands as far as they allow.
 */
int gm_device_ask_free_unlocks(struct gm_device *device, uint64_t *bytes)
{
	int64_t least = device->bytes - device->releases.running + device->releases.begun;
	int64_t most = device->bytes + device->creates.running - device->creates.begun;
	uint64_t number = ++device->measures_begun;
	int64_t before = device->reach;
	int err;

	gm_unlock(device->core);
	err = gm_backend(device->core)->free_bytes(device->gpu, bytes);
	gm_lock(device->core);
	if (err || number < device->measure_used)
		return gm_device_check(device, err);
	least += (int64_t)*bytes - device->releases.begun;
	most += (int64_t)*bytes + device->creates.begun;
	device->reach = MIN(MAX(device->reach, least), most);
	device->measure_used = number;
	if (device->reach > before)
		pthread_cond_broadcast(&device->core->room);
	return 0;
}

/* @cost receives the device memory that the context took. */
static int driver_open(struct gm_device *device, int64_t *cost)
{
	const struct gm_backend *backend = gm_backend(device->core);
	uint64_t before, after;
	bool measured = !backend->free_bytes(device->gpu, &before);
	int err = backend->open(device->gpu);

	gm_assert_held(&device->open_lock);
	if (!err && measured && !backend->free_bytes(device->gpu, &after))
		*cost = (int64_t)(before - after);
	return err;
}

/* Keep the GPU open until gm_device_unuse(). */
int gm_device_use(struct gm_op *op, struct gm_device *device)
{
	struct gm_core *core = device->core;
	struct gm_device *sibling;
	int64_t cost = 0;
	int err = 0;

	if (device->lost)
		return -EIO;
	device->users++;
	if (device->open)
		return 0;

	gm_op_park(op, core);
	/* Every device of the GPU needs a figure to report while it opens. */
	gm_for_each_sibling(sibling, device)
		if (sibling->reach == GM_BYTES_MAX)
			gm_device_refresh_unlocks(sibling);
	device->opening++;
	gm_unlock(core);
	gm_mutex_lock(&device->open_lock);
	if (!device->open)
		err = driver_open(device, &cost);
	gm_lock(core);
	device->opening--;
	device->open = !err;
	if (cost > 0) {
		reserves_charge_context(device, cost);
		gm_for_each_sibling(sibling, device)
			sibling->context_bytes = cost;
	}
	gm_mutex_unlock(&device->open_lock);
	pthread_cond_broadcast(&core->tick);
	if (err)
		gm_device_unuse(device);
	return gm_device_check(device, err);
}

void gm_device_unuse(struct gm_device *device)
{
	gm_assert_locked(device->core);
	if (!--device->users)
		device->unused_since = gm_now_ms();
}

/* Close the GPU, unless something uses it. */
void gm_device_close_unlocks(struct gm_device *device)
{
	struct gm_core *core = device->core;
	bool close;

	gm_unlock(core);
	gm_mutex_lock(&device->open_lock);
	gm_lock(core);
	close = device->open && !device->users && TAILQ_EMPTY(&device->copies);
	if (close) {
		device->open = false;
		device->opening++;
		gm_warm_leave(device);
	}
	gm_unlock(core);
	if (close)
		gm_backend(core)->close(device->gpu);
	gm_mutex_unlock(&device->open_lock);
	gm_lock(core);
	device->opening -= close;
}

/* The figure is only a hint, so if the driver fails the last one stands. */
void gm_device_refresh_unlocks(struct gm_device *device)
{
	uint64_t bytes;

	gm_device_ask_free_unlocks(device, &bytes);
	gm_reserves_expire(device, gm_now_ms());
}

/*
 * Ask again what a closed GPU has free. An old figure that says "full" would stop us from opening
 * the GPU, and so would never be corrected.
 */
void gm_device_probe(struct gm_op *op, struct gm_device *device)
{
	uint64_t bytes;

	if (device->open)
		return;
	gm_op_park(op, device->core);
	device->opening++;
	gm_unlock(device->core);
	gm_backend(device->core)->probe(device->gpu, &bytes);
	gm_lock(device->core);
	device->opening--;
	gm_device_refresh_unlocks(device);
}

/* Whether a question to the driver might have to wait for another thread's slow call. */
static bool driver_busy(const struct gm_device *device)
{
	const struct gm_device *sibling;

	gm_for_each_sibling(sibling, device)
		if (sibling->opening || sibling->creates.running || sibling->releases.running)
			return device->reach != GM_BYTES_MAX;
	return false;
}

int gm_device_gpu_memory(struct gm_device *device, struct gm_gpu_memory *memory)
{
	struct gm_device *sibling;
	int err = 0;

	*memory = (struct gm_gpu_memory){ 0 };
	gm_lock(device->core);
	if (driver_busy(device) && !device->lost)
		memory->free_bytes = (uint64_t)MAX(0, device->reach - device->bytes);
	else
		err = gm_device_ask_free_unlocks(device, &memory->free_bytes);
	gm_for_each_sibling(sibling, device)
		memory->file_bytes += (uint64_t)sibling->bytes;
	memory->reachable_bytes = (uint64_t)MAX(0, device->reach);
	gm_unlock(device->core);
	return err;
}

uint64_t gm_device_available(struct gm_op *op, struct gm_device *device)
{
	int64_t available;

	gm_lock(device->core);
	/* With no earlier answer to go by, it has to wait for the GPU to open. */
	if (device->opening && !driver_busy(device))
		gm_op_park(op, device->core);
	if (!driver_busy(device))
		gm_device_refresh_unlocks(device);
	/* The driver allocates whole granules, so a last partial one is of no use. */
	available = gm_round_down(gm_device_cap(device), device->granule) - device->tally.used;
	if (device->lost)
		available = 0;
	gm_unlock(device->core);
	return (uint64_t)MAX(0, available);
}

const uint64_t gm_bucket_ns[GM_BUCKETS] = {
	3000,	  10000,     30000,	100000,	    300000,	1000000,     3000000,	  10000000,
	30000000, 100000000, 300000000, 1000000000, 3000000000, 10000000000, 30000000000,
};

void gm_latency_record(struct gm_device *device, enum gm_latency kind, uint64_t began_ns)
{
	uint64_t ns = gm_now_ns() - began_ns;
	unsigned int bucket = 0;

	while (bucket < GM_BUCKETS && ns > gm_bucket_ns[bucket])
		bucket++;
	device->latencies[kind].counts[bucket]++;
	device->latencies[kind].sum_ns += ns;
}

void gm_device_latency(struct gm_device *device, enum gm_latency kind,
		       struct gm_histogram *histogram)
{
	gm_lock(device->core);
	*histogram = device->latencies[kind];
	gm_unlock(device->core);
}

struct gm_device *gm_core_device(struct gm_core *core, unsigned int index)
{
	return index < core->config.device_count ? &core->devices[index] : NULL;
}
