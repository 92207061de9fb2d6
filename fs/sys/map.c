// SPDX-License-Identifier: Apache-2.0
/* sys/devN/map: JSON Lines, one for each extent, region, block, hole and spare extent. */
#include <inttypes.h>
#include <stdlib.h>

#include "fs/sys/sys.h"

#define LINE_BYTES 128 /* about */

/** struct region - the one being listed. Device addresses are the daemon's secret. */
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
	ssize_t count = gm_device_map(fs->devices[file->node->device].core, &entries);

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

	gm_device_stats(fs->devices[file->node->device].core, &stats);
	return (stats.files + stats.extents) * LINE_BYTES;
}

const struct gm_sys_file gm_sys_map = {
	"map",
	.per_device = true,
	.show = show_map,
	.estimate = estimate_map,
};
