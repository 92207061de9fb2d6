// SPDX-License-Identifier: Apache-2.0
/* The ioctls about the mount and its devices. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "fs/daemon/refusal.h"
#include "fs/ioctl/ioctl.h"

#define SETTING_PREFIX "GPUMEM_EMU_"
#define COPY_TEXT(field, text) snprintf(field, sizeof(field), "%s", text)

static bool starts_with(const char *text, const char *prefix)
{
	return !strncmp(text, prefix, strlen(prefix));
}

/*
 * Settings that clients do not inherit: three name files, and the driver reports the other three.
 */
static bool is_withheld(const char *setting)
{
	static const char *const names[] = { "LIBRARY=", "CONTROL=",  "COSTS=",
					     "MACHINE=", "SLOWDOWN=", "COST_LIST=" };

	for (size_t i = 0; i < sizeof(names) / sizeof(names[0]); i++)
		if (starts_with(setting + strlen(SETTING_PREFIX), names[i]))
			return true;
	return false;
}

/* The emulator's settings, for clients. The emu_ options are in the environment too. */
static void list_emu_settings(const char *shared, char *text, size_t room)
{
	size_t used = snprintf(text, room, "%s", shared ?: "");

	for (char **setting = environ; *setting; setting++)
		if (starts_with(*setting, SETTING_PREFIX) && !is_withheld(*setting) &&
		    used + strlen(*setting) + 1 < room)
			used += snprintf(text + used, room - used, "%s\n", *setting);
}

static struct gm_stats stats_of(struct gm_device *device)
{
	struct gm_stats stats;

	gm_device_stats(device, &stats);
	return stats;
}

int gm_ioctl_info(struct gm_ioctl_call *call)
{
	const struct gm_fs *fs = call->fs;
	const struct gm_cuda_info *driver = gm_cuda_describe(fs->cuda);
	struct gpumem_ioc_info *info = call->info;
	struct stat ns;

	*info = (struct gpumem_ioc_info){
		.version = GPUMEM_IOC_VERSION,
		.features =
			(stats_of(fs->devices[0].core).swap_limit_bytes ? GPUMEM_IOC_FEATURE_SWAP :
									  0) |
			(fs->chardev ? GPUMEM_IOC_FEATURE_CHARDEV : 0) |
			(fs->direct_io ? GPUMEM_IOC_FEATURE_DIRECT_MMAP : 0) |
			(driver->host_pointers ? GPUMEM_IOC_FEATURE_HOST_POINTERS : 0),
		.instance = fs->instance,
		.devices = fs->device_count,
		.pid = (uint32_t)getpid(),
		.uid = fs->uid,
		.driver_version = (uint32_t)driver->version,
		.pid_namespace = stat("/proc/self/ns/pid", &ns) ? 0 : ns.st_ino,
	};
	COPY_TEXT(info->driver, driver->kind);
	COPY_TEXT(info->chardev, fs->chardev ? fs->chardev : "");
	COPY_TEXT(info->socket, fs->socket);
	COPY_TEXT(info->mountpoint, fs->mountpoint);
	COPY_TEXT(info->driver_path, driver->path);
	list_emu_settings(driver->emu_shared, info->emu_settings, sizeof(info->emu_settings));
	return 0;
}

int gm_ioctl_explain(struct gm_ioctl_call *call)
{
	struct gpumem_ioc_explain *request = call->explain;
	bool known;
	FILE *out;

	if (!request->error || request->error > INT32_MAX)
		return -EINVAL;
	memset(request->text, 0, sizeof(request->text));
	out = fmemopen(request->text, sizeof(request->text) - 1, "w");
	if (!out)
		return -ENOMEM;
	known = gm_refusal_explain(call->fs, &call->caller, -(int)request->error, out);
	fclose(out);
	return known ? 0 : -ENOENT;
}

int gm_ioctl_device(struct gm_ioctl_call *call)
{
	uint32_t index = call->device->device;
	const struct gm_fs_device *device = &call->fs->devices[index];
	struct gm_stats stats = stats_of(device->core);

	*call->device = (struct gpumem_ioc_device){
		.device = index,
		.ordinal = device->gpu->ordinal,
		.lost = stats.lost,
		.granularity = device->gpu->granularity,
		.memory_bytes = device->gpu->memory,
		.limit_bytes = stats.limit_bytes,
		.device_bytes = stats.device_bytes,
		.used_bytes = stats.used_bytes,
		.pinned_bytes = stats.pinned_bytes,
		.swapped_bytes = stats.swapped_bytes,
		.staging_bytes = stats.staging_bytes,
		.deleted_bytes = stats.deleted_bytes,
		.files = stats.files,
		.swap_in_bytes = stats.swap_in_bytes,
		.swap_out_bytes = stats.swap_out_bytes,
		.compactions = stats.compactions,
		.alloc_failures = stats.alloc_failures,
	};
	COPY_TEXT(call->device->name, device->gpu->name);
	COPY_TEXT(call->device->uuid, device->gpu->uuid);
	return 0;
}

int gm_ioctl_evict_device(struct gm_ioctl_call *call)
{
	struct gm_device *device = call->fs->devices[call->scope->device].core;
	int err = gm_device_evict(call->op, device);

	call->scope->count = stats_of(device).used_bytes;
	return err;
}

int gm_ioctl_compact(struct gm_ioctl_call *call)
{
	struct gm_device *device = call->fs->devices[call->scope->device].core;
	uint64_t before = stats_of(device).device_bytes, after;
	int err = gm_device_compact(call->op, device);

	after = stats_of(device).device_bytes;
	call->scope->count = before > after ? before - after : 0;
	return err;
}

int gm_ioctl_make_room(struct gm_ioctl_call *call)
{
	struct gpumem_ioc_room *request = call->room;
	const struct gm_fs_device *device = &call->fs->devices[request->device];
	struct gm_room room = {
		.bytes = request->bytes,
		.hold_ms = request->hold_ms,
		.owner = request->flags & GPUMEM_IOC_KEEP ? NULL : call->client,
		.owner_id = request->flags & GPUMEM_IOC_KEEP ? 0 : call->file->number,
		.dry_run = request->flags & GPUMEM_IOC_DRY_RUN,
		.unpin = request->flags & GPUMEM_IOC_CLEAR_PINS,
	};
	int err;

	_Static_assert(GM_ROOM_VICTIMS <= GPUMEM_IOC_MAX_VICTIMS, "the victims must fit");
	if (room.owner)
		call->client->has_reserves = true;
	err = gm_device_make_room(call->op, device->core, &room);
	request->free_bytes = room.free_bytes;
	request->possible_bytes = room.possible_bytes;
	request->evicted_bytes = room.evicted_bytes;
	request->unpinned = room.unpinned;
	request->count = room.victim_count;
	for (uint32_t i = 0; i < room.victim_count; i++)
		request->victims[i] =
			(struct gpumem_ioc_victim){ room.victims[i].handle, room.victims[i].bytes,
						    .unpinned = room.victims[i].unpinned };
	return err;
}

int gm_ioctl_end_holds(struct gm_ioctl_call *call)
{
	gm_device_end_reserves(call->fs->devices[call->scope->device].core, NULL);
	return 0;
}
