// SPDX-License-Identifier: Apache-2.0
/* The files in sys/devN. Scripts read their keys: add to them, but never change one. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

#include "common/size.h"
#include "fs/sys/sys.h"

static const struct gm_fs_device *device_of(const struct gm_fs *fs, const struct gm_file *file)
{
	return &fs->devices[file->node->device];
}

/* Return: how many devices other than @self lie on that GPU. */
static unsigned int show_devices_on(const struct gm_fs *fs, const struct gm_fs_device *self,
				    unsigned int ordinal, FILE *out)
{
	unsigned int count = 0;

	for (unsigned int i = 0; i < fs->device_count; i++) {
		if (&fs->devices[i] == self || fs->devices[i].gpu->ordinal != ordinal)
			continue;
		fprintf(out, " dev%u", i);
		count++;
	}
	return count;
}

static void show_peers(const struct gm_fs *fs, const struct gm_fs_device *device, FILE *out)
{
	unsigned int count;

	fputs("peers", out);
	count = show_devices_on(fs, device, device->gpu->ordinal, out);
	for (unsigned int i = 0; i < device->gpu->peer_count; i++)
		count += show_devices_on(fs, device, device->gpu->peers[i], out);
	fputs(count ? "\n" : " none\n", out);
}

static void show_health(const struct gm_fs_device *device, FILE *out)
{
	struct gm_stats stats;
	char error[256];

	gm_device_stats(device->core, &stats);
	fprintf(out, "context %d\n", gm_gpu_has_context(device->config.gpu));
	fprintf(out, "context_us %" PRIu64 "\n", gm_gpu_context_us(device->config.gpu));
	fprintf(out, "status %s\n", stats.lost ? "lost" : "ok");
	if (gm_gpu_last_error(device->config.gpu, error, sizeof(error)))
		fprintf(out, "error %s\n", error);
}

/* Only a reader who has a limit gets these lines. */
static void show_user_room(const struct gm_fs_device *device, uid_t uid, FILE *out)
{
	uint64_t room = GM_LIMIT_NONE, size;
	struct gm_user_stats user;

	gm_device_user(device->core, uid, &user);
	for (enum gm_user_limit kind = 0; kind < GM_USER_LIMITS; kind++)
		if (user.limits[kind] != GM_LIMIT_NONE)
			room = MIN(room,
				   user.limits[kind] - MIN(user.limits[kind], user.charged[kind]));
	if (room != GM_LIMIT_NONE)
		fprintf(out, "user_available_bytes %" PRIu64 "\n", room);
	size = user.limits[GM_USER_SIZE];
	if (size != GM_LIMIT_NONE)
		fprintf(out, "user_size_available_bytes %" PRIu64 "\n",
			size - MIN(size, user.charged[GM_USER_SIZE]));
}

static void show_info(struct gm_fs *fs, const struct gm_file *file, FILE *out)
{
	const struct gm_cuda_info *driver = gm_cuda_describe(fs->cuda);
	const struct gm_fs_device *device = device_of(fs, file);
	const struct gm_gpu_info *gpu = device->gpu;

	fprintf(out, "name %s\n", gpu->name);
	fprintf(out, "uuid %s\n", gpu->uuid);
	fprintf(out, "driver %s\n", driver->kind);
	fprintf(out, "driver_version %d.%d\n", driver->version / 1000, driver->version % 1000 / 10);
	fprintf(out, "ordinal %u\n", gpu->ordinal);
	fprintf(out, "pci %s\n", gpu->pci);
	fprintf(out, "numa_node %d\n", gpu->numa_node);
	fprintf(out, "compute_capability %d.%d\n", gpu->major, gpu->minor);
	fprintf(out, "sms %u\n", gpu->sms);
	fprintf(out, "memory_bytes %" PRIu64 "\n", gpu->memory);
	fprintf(out, "granularity %" PRIu64 "\n", gpu->granularity);
	fprintf(out, "integrated %d\n", gpu->integrated);
	fprintf(out, "rdma %d\n", gm_gpu_uses_rdma(device->config.gpu));
	fprintf(out, "survives %s\n", gm_sys_survives(fs));
	show_peers(fs, device, out);
	if (device->is_virtual)
		fprintf(out, "physical %u\n", gpu->ordinal);
	show_user_room(device, file->uid, out);
	show_health(device, out);
}

const struct gm_sys_file gm_sys_info = { "info", .per_device = true, .show = show_info };

static void show_stats(struct gm_fs *fs, const struct gm_file *file, FILE *out)
{
	struct gm_stats stats;

	gm_device_stats(device_of(fs, file)->core, &stats);
#define SHOW(key) fprintf(out, #key " %" PRIu64 "\n", stats.key)
	SHOW(limit_bytes);
	SHOW(device_bytes);
	SHOW(used_bytes);
	SHOW(spare_bytes);
	SHOW(requested_bytes);
	SHOW(pinned_bytes);
	SHOW(swapped_bytes);
	SHOW(staging_bytes);
	SHOW(deleted_bytes);
	SHOW(excess_bytes);
	SHOW(headroom_bytes);
	SHOW(reserved_bytes);
	SHOW(swap_limit_bytes);
	SHOW(files);
	SHOW(extents);
	SHOW(regions);
	SHOW(swap_in_bytes);
	SHOW(swap_out_bytes);
	SHOW(compactions);
	SHOW(compacted_bytes);
	SHOW(alloc_failures);
	SHOW(copy_failures);
	SHOW(waiters);
	SHOW(swap_warm_bytes);
	SHOW(warm_bytes);
	SHOW(host_bytes);
	SHOW(leased_bytes);
	SHOW(overdue_bytes);
	SHOW(recalls);
	SHOW(overdue_recalls);
#undef SHOW
}

const struct gm_sys_file gm_sys_stats = { "stats", .per_device = true, .show = show_stats };

/* Unlike the others, this asks the driver. A GPU that gives no answer has only a total. */
static void show_memory(struct gm_fs *fs, const struct gm_file *file, FILE *out)
{
	const struct gm_fs_device *device = device_of(fs, file);
	uint64_t total = device->gpu->memory;
	struct gm_gpu_memory memory;

	fprintf(out, "total_bytes %" PRIu64 "\n", total);
	if (gm_device_gpu_memory(device->core, &memory))
		return;
	fprintf(out, "free_bytes %" PRIu64 "\n", memory.free_bytes);
	fprintf(out, "file_bytes %" PRIu64 "\n", memory.file_bytes);
	fprintf(out, "other_bytes %" PRIu64 "\n", gm_gpu_memory_other(&memory, total));
	fprintf(out, "reachable_bytes %" PRIu64 "\n", memory.reachable_bytes);
}

const struct gm_sys_file gm_sys_memory = { "memory", .per_device = true, .show = show_memory };

static void show_limit(struct gm_fs *fs, const struct gm_file *file, FILE *out)
{
	struct gm_stats stats;

	gm_device_stats(device_of(fs, file)->core, &stats);
	fprintf(out, "%" PRIu64 "\n", stats.limit_bytes);
}

static int store_limit(struct gm_op *op, struct gm_fs *fs, const struct gm_file *file,
		       const char *text)
{
	const struct gm_fs_device *device = device_of(fs, file);
	uint64_t limit;

	if (gm_size_parse(text, device->gpu->memory, &limit) || limit > device->gpu->memory)
		return -EINVAL;
	gm_device_set_limit(op, device->core, limit);
	return 0;
}

const struct gm_sys_file gm_sys_limit = {
	"limit",
	.per_device = true,
	.show = show_limit,
	.store = store_limit,
};

/* sys/devN/map: a JSON line for each extent, region, block, hole and spare extent */

#define LINE_BYTES 128 /* about */

/** struct region - the region being listed. Users see offsets in it, never device addresses. */
struct region {
	uint64_t start, listed, end;
};

static void show_hole_before(struct region *region, uint64_t address, FILE *out)
{
	if (region->listed < address)
		fprintf(out, "{\"kind\":\"hole\",\"size\":%" PRIu64 ",\"offset\":%" PRIu64 "}\n",
			address - region->listed, region->listed - region->start);
	region->listed = address;
}

static void show_entry(const struct gm_map_entry *entry, struct region *region, bool named,
		       FILE *out)
{
	static const char *const kinds[] = {
		[GM_MAP_EXTENT] = "extent",
		[GM_MAP_REGION] = "region",
		[GM_MAP_BLOCK] = "block",
		[GM_MAP_SPARE] = "spare",
	};

	show_hole_before(region, entry->kind == GM_MAP_BLOCK ? entry->address : region->end, out);
	fprintf(out, "{\"kind\":\"%s\",\"size\":%" PRIu32, kinds[entry->kind], entry->size);
	if (entry->kind == GM_MAP_REGION) {
		*region = (struct region){ entry->address, entry->address,
					   entry->address + entry->size };
	} else if (entry->kind == GM_MAP_BLOCK) {
		fprintf(out, ",\"offset\":%" PRIu64, entry->address - region->start);
		region->listed += entry->size;
	}
	if (entry->handle)
		fprintf(out, ",\"used\":%" PRIu32 ",\"pinned\":%s,\"deleted\":%s", entry->used,
			entry->pinned ? "true" : "false", entry->deleted ? "true" : "false");
	if (entry->handle && named)
		fprintf(out, ",\"handle\":\"%016" PRIx64 "\"", entry->handle);
	fputs("}\n", out);
}

static void show_map(struct gm_fs *fs, const struct gm_file *file, FILE *out)
{
	struct gm_map_entry *entries;
	struct region region = { 0 };
	ssize_t count = gm_device_map(device_of(fs, file)->core, &entries);

	if (count < 0) {
		fputs("{\"kind\":\"error\"}\n", out);
		return;
	}
	for (ssize_t i = 0; i < count; i++)
		show_entry(&entries[i], &region,
			   entries[i].uid == file->uid || gm_fs_is_admin(fs, file->uid), out);
	show_hole_before(&region, region.end, out);
	free(entries);
}

static size_t estimate_map(struct gm_fs *fs, const struct gm_file *file)
{
	struct gm_stats stats;

	gm_device_stats(device_of(fs, file)->core, &stats);
	return (stats.files + stats.extents) * LINE_BYTES;
}

const struct gm_sys_file gm_sys_map = {
	"map",
	.per_device = true,
	.show = show_map,
	.estimate = estimate_map,
};
