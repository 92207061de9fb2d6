// SPDX-License-Identifier: Apache-2.0
/*
 * Extents: getting them from the driver, and giving them back.
 *
 * A freed extent is spare for a moment first. That keeps driver calls out of freeing, lets its
 * last copy end, and saves the next allocation of that size from asking the driver.
 */
#include "core/mem/mem.h"

/* With the driver's lock alone. Return -EAGAIN if the headroom forbids it. */
static int driver_create(struct gm_device *device, uint64_t size, bool scratch,
			 struct gm_memory *memory, int64_t *ceiling)
{
	int err = gm_device_measure(device, ceiling);

	if (err == -ENODEV)
		return err;
	if (!err && !scratch && (int64_t)(device->driver_bytes + size) > *ceiling)
		return -EAGAIN;
	err = device->core->config.backend->create(device->gpu, size, memory);
	if (!err)
		device->driver_bytes += size;
	return err;
}

/**
 * gm_extent_create() - ask the driver. The caller has seen to the limit.
 * @scratch: it replaces a larger one in a moment, so it may borrow from the headroom; follow
 *	with gm_scratch_end()
 *
 * Return: 0, -EAGAIN if other programs have left less than we thought, -ENOSPC if the driver
 * refuses though it seems to have room, or another error.
 */
int gm_extent_create(struct gm_op *op, struct gm_device *device, uint64_t size, bool scratch,
		     struct gm_extent **result)
{
	struct gm_extent *extent = calloc(1, sizeof(*extent));
	int64_t claimed = scratch ? 0 : (int64_t)size, ceiling = -1;
	int err;

	if (!extent)
		return -ENOMEM;
	device->creating_bytes += claimed;
	err = gm_device_use(op, device);
	if (err)
		goto free_extent;

	gm_unlock(device->core);
	pthread_mutex_lock(&device->driver_lock);
	err = driver_create(device, size, scratch, &extent->memory, &ceiling);
	gm_lock(device->core);
	pthread_mutex_unlock(&device->driver_lock);
	if (ceiling >= 0)
		device->ceiling = ceiling;
	err = gm_device_check(device, err);
	if (err)
		goto unuse;

	device->creating_bytes -= claimed;
	device->bytes += (int64_t)size;
	device->scratch_bytes += scratch ? (int64_t)size : 0;
	device->extents++;
	*result = extent;
	return 0;

unuse:
	gm_device_unuse(device);
free_extent:
	device->creating_bytes -= claimed;
	free(extent);
	return err;
}

void gm_extent_free(struct gm_device *device, struct gm_extent *extent, uint64_t last_use)
{
	extent->last_use = last_use;
	extent->freed_at = gm_now_ms();
	TAILQ_INSERT_TAIL(&device->spare, extent, link);
	device->spare_bytes += (int64_t)extent->memory.size;
}

/* The largest spare extent of @least to @most bytes that can be used now, or NULL. */
struct gm_extent *gm_spare_find(struct gm_device *device, uint64_t least, uint64_t most)
{
	struct gm_extent *extent, *best = NULL;
	uint64_t frontier = gm_frontier(device);

	TAILQ_FOREACH(extent, &device->spare, link) {
		uint64_t size = extent->memory.size;

		if (size < least || size > most || extent->doomed || extent->last_use > frontier)
			continue;
		if (size == most)
			return extent;
		best = extent;
		least = size + 1;
	}
	return best;
}

void gm_spare_take(struct gm_device *device, struct gm_extent *extent)
{
	TAILQ_REMOVE(&device->spare, extent, link);
	device->spare_bytes -= (int64_t)extent->memory.size;
}

static int spare_release(struct gm_device *device, struct gm_extent *extent)
{
	uint64_t size = extent->memory.size;
	int err;

	TAILQ_REMOVE(&device->spare, extent, link);
	device->releasing++;
	gm_unlock(device->core);
	pthread_mutex_lock(&device->driver_lock);
	err = device->core->config.backend->release(device->gpu, &extent->memory);
	if (!err || err == -ENODEV)
		device->driver_bytes -= size;
	gm_lock(device->core);
	pthread_mutex_unlock(&device->driver_lock);
	device->releasing--;
	pthread_cond_broadcast(&device->core->changed);

	gm_device_check(device, err);
	if (err && err != -ENODEV) {
		extent->doomed = true;
		TAILQ_INSERT_TAIL(&device->spare, extent, link);
		return -EIO;
	}
	device->bytes -= (int64_t)size;
	device->spare_bytes -= (int64_t)size;
	device->extents--;
	gm_device_unuse(device);
	free(extent);
	return 1;
}

/* A step that gives the oldest spare extent back, if it has been spare since @freed_by. */
int gm_spare_step(struct gm_op *op, struct gm_device *device, uint64_t freed_by)
{
	struct gm_extent *extent = TAILQ_FIRST(&device->spare);

	if (!extent || extent->freed_at > freed_by)
		return 0;
	if (gm_frontier_step(op, device, extent->last_use))
		return 1;
	return spare_release(device, extent);
}

/* Another thread may be giving back the very extent that repays a loan. */
static bool await_release(struct gm_device *device)
{
	if (!device->releasing)
		return false;
	pthread_cond_wait(&device->core->changed, &device->core->lock);
	return true;
}

/* What a scratch extent replaced has been freed: get back under the limit. */
void gm_scratch_end(struct gm_op *op, struct gm_device *device, uint64_t size)
{
	while (device->bytes + device->creating_bytes > gm_device_cap(device) &&
	       (gm_regions_step(op, device) || gm_spare_step(op, device, UINT64_MAX) > 0 ||
		await_release(device)))
		;
	device->scratch_bytes -= (int64_t)size;
	pthread_cond_broadcast(&device->core->changed);
}
