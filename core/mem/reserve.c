// SPDX-License-Identifier: Apache-2.0
/*
 * Reserves: a headroom that is raised for a while, for a program that is about to start.
 *
 * The real headroom follows the driver's figure, and would be made free anew as soon as the program
 * had taken it. So a reserve is turned, once, into a cap on what each device of the GPU may hold.
 */
#include "core/mem/mem.h"

static void reserves_changed(struct gm_device *device)
{
	const struct gm_reserve *reserve;

	device->reserve_cap = GM_BYTES_MAX;
	LIST_FOREACH(reserve, &device->reserves, link)
		device->reserve_cap = MIN(device->reserve_cap, reserve->cap);
	pthread_cond_broadcast(&device->core->room);
}

/* One with no cap yet, which lasts until it is ended or given a time; or NULL. */
struct gm_reserve *gm_reserve_new(struct gm_device *device, uint64_t bytes, const void *owner)
{
	struct gm_reserve *reserve = malloc(sizeof(*reserve));

	if (!reserve)
		return NULL;
	*reserve = (struct gm_reserve){ .owner = owner, .bytes = bytes, .cap = GM_BYTES_MAX };
	LIST_INSERT_HEAD(&device->reserves, reserve, link);
	return reserve;
}

void gm_reserve_set_cap(struct gm_device *device, struct gm_reserve *reserve, int64_t cap)
{
	reserve->cap = MAX(0, cap);
	reserve->has_context = device->open;
	reserves_changed(device);
}

void gm_reserve_end(struct gm_device *device, struct gm_reserve *reserve)
{
	LIST_REMOVE(reserve, link);
	free(reserve);
	reserves_changed(device);
}

/* End the finished reserves whose time is up by @now, of @owner or with NULL of anyone. */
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

/* The GPU has just been opened, which took @bytes that the caps did not allow for. */
void gm_reserves_charge_context(struct gm_device *device, int64_t bytes)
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
