// SPDX-License-Identifier: Apache-2.0
/* A device's standing with its GPU: open or closed, lost, and how much the driver could give. */
#include "core/mem/mem.h"

void gm_device_notify(struct gm_device *device, enum gm_event_kind kind, uint64_t bytes)
{
	const struct gm_config *config = &device->core->config;
	struct gm_event event = { .kind = kind, .device = device->index, .bytes = bytes };

	if (config->notify)
		config->notify(config->context, &event);
}

static void device_lose(struct gm_device *device)
{
	struct gm_stage *stage, *next;

	device->lost = true;
	gm_warm_leave(device);
	/* Its clean copies are now the only ones, so they leave the list of what may be dropped. */
	for (stage = TAILQ_FIRST(&device->core->clean); stage; stage = next) {
		next = TAILQ_NEXT(stage, link);
		if (stage->device == device)
			gm_stage_set_clean(stage, NULL);
	}
	pthread_cond_broadcast(&device->core->room);
	gm_device_notify(device, GM_EVENT_LOST, 0);
}

/* Every result of the back end passes through here. */
int gm_device_check(struct gm_device *device, int err)
{
	if (err != -ENODEV)
		return err;
	if (!device->lost)
		device_lose(device);
	return -EIO;
}

/* With the driver's lock alone. @cost receives what the context took. */
static int driver_open(struct gm_device *device, int64_t *cost)
{
	const struct gm_backend *backend = device->core->config.backend;
	uint64_t before, after;
	bool measured = !backend->free_bytes(device->gpu, &before);
	int err = backend->open(device->gpu);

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
	gm_unlock(core);
	pthread_mutex_lock(&device->driver_lock);
	if (!device->open)
		err = driver_open(device, &cost);
	gm_lock(core);
	device->open = !err;
	if (cost > 0) {
		gm_reserves_charge_context(device, cost);
		gm_for_each_sibling(sibling, device)
			sibling->context_bytes = cost;
	}
	pthread_mutex_unlock(&device->driver_lock);
	pthread_cond_broadcast(&core->tick);
	if (err)
		gm_device_unuse(device);
	return gm_device_check(device, err);
}

void gm_device_unuse(struct gm_device *device)
{
	if (!--device->users)
		device->unused_since = gm_now_ms();
}

/* Close the GPU, unless something uses it. */
void gm_device_close(struct gm_device *device)
{
	struct gm_core *core = device->core;
	bool close;

	gm_unlock(core);
	pthread_mutex_lock(&device->driver_lock);
	gm_lock(core);
	close = device->open && !device->users && TAILQ_EMPTY(&device->copies);
	if (close) {
		device->open = false;
		gm_warm_leave(device);
	}
	gm_unlock(core);
	if (close)
		core->config.backend->close(device->gpu);
	pthread_mutex_unlock(&device->driver_lock);
	gm_lock(core);
}

/* Whether no allocation has memory on the device's GPU. */
bool gm_gpu_vacant(const struct gm_device *device)
{
	const struct gm_device *sibling;

	gm_for_each_sibling(sibling, device)
		if (sibling->tally.used)
			return false;
	return true;
}

/* Close a vacant GPU now, with no gate held. Its staging is registered again when next copied. */
void gm_gpu_give_up(struct gm_op *op, struct gm_device *device)
{
	struct gm_core *core = device->core;
	struct gm_device *sibling;

	gm_for_each_sibling(sibling, device) {
		if (!gm_gpu_vacant(device))
			return;
		gm_warm_leave(sibling);
		while (gm_frontier_step(op, sibling, sibling->issued) && gm_gpu_vacant(device))
			;
		gm_keeper_release(op, sibling, gm_now_ms());
		/* Another thread may be releasing the last extent, or registering warm staging. */
		while (sibling->users && gm_gpu_vacant(device) &&
		       (sibling->keeping || sibling->releasing || core->warm.busy))
			gm_op_sleep(op, core);
		gm_device_close(sibling);
	}
}

/* The sum of what we hold and what is free changes only when other programs act. */
int gm_device_measure(struct gm_device *device, int64_t *ceiling)
{
	uint64_t free_bytes;
	int err = device->core->config.backend->free_bytes(device->gpu, &free_bytes);

	if (!err)
		*ceiling = MAX(0, (int64_t)(device->driver_bytes + free_bytes - device->headroom));
	return err;
}

/* The figure is a hint, so when the driver gives none the last one stands. */
void gm_device_refresh(struct gm_device *device)
{
	int64_t ceiling = 0;
	int err;

	gm_unlock(device->core);
	pthread_mutex_lock(&device->driver_lock);
	err = gm_device_measure(device, &ceiling);
	gm_lock(device->core);
	pthread_mutex_unlock(&device->driver_lock);
	if (!gm_device_check(device, err))
		device->ceiling = ceiling;
	gm_reserves_expire(device, gm_now_ms());
}

/* A closed GPU's figure may be old. One that says "full" would keep it closed, and so stay. */
void gm_device_probe(struct gm_op *op, struct gm_device *device)
{
	uint64_t bytes;

	if (device->open)
		return;
	gm_op_park(op, device->core);
	gm_unlock(device->core);
	device->core->config.backend->probe(device->gpu, &bytes);
	gm_lock(device->core);
	gm_device_refresh(device);
}

int gm_device_ask_free(struct gm_device *device, uint64_t *bytes)
{
	int err;

	gm_unlock(device->core);
	pthread_mutex_lock(&device->driver_lock);
	err = device->core->config.backend->free_bytes(device->gpu, bytes);
	gm_lock(device->core);
	pthread_mutex_unlock(&device->driver_lock);
	return gm_device_check(device, err);
}

int gm_device_gpu_memory(struct gm_device *device, struct gm_gpu_memory *memory)
{
	struct gm_device *sibling;
	int err;

	*memory = (struct gm_gpu_memory){ 0 };
	gm_lock(device->core);
	err = gm_device_ask_free(device, &memory->free_bytes);
	gm_for_each_sibling(sibling, device)
		memory->file_bytes += (uint64_t)sibling->bytes;
	gm_unlock(device->core);
	return err;
}

uint64_t gm_device_available(struct gm_op *op, struct gm_device *device)
{
	int64_t available;

	gm_lock(device->core);
	/* Opening a GPU holds the driver's lock for a good part of a second. */
	if (device->users && !device->open)
		gm_op_park(op, device->core);
	gm_device_refresh(device);
	/* The driver deals in granules, so no file can have the last part of one. */
	available = gm_round_down(gm_device_cap(device), device->granule) - device->tally.used;
	if (device->lost)
		available = 0;
	gm_unlock(device->core);
	return (uint64_t)MAX(0, available);
}

void gm_device_set_limit(struct gm_op *op, struct gm_device *device, uint64_t limit)
{
	gm_lock(device->core);
	device->limit = (int64_t)MIN(limit, GM_BYTES_MAX);
	pthread_cond_broadcast(&device->core->room);
	gm_reclaim_shed(op, device);
	gm_unlock(device->core);
}
