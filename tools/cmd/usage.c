// SPDX-License-Identifier: Apache-2.0
/* A device's figures, from sys/devN. */
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

#include "tools/cmd/record.h"
#include "tools/cmd/target.h"
#include "tools/ui/heap.h"

static void take_figure(char *line, void *context)
{
	struct gm_usage *usage = context;
	const char *key = strsep(&line, " ");

	if (!line)
		return;
	line[strcspn(line, "\n")] = '\0';
#define TEXT(name)               \
	if (!strcmp(key, #name)) \
	snprintf(usage->name, sizeof(usage->name), "%s", line)
	TEXT(name);
	TEXT(uuid);
	TEXT(status);
	GM_RECORD_NUMBER(usage, limit_bytes, key, line);
	GM_RECORD_NUMBER(usage, device_bytes, key, line);
	GM_RECORD_NUMBER(usage, used_bytes, key, line);
	GM_RECORD_NUMBER(usage, pinned_bytes, key, line);
	GM_RECORD_NUMBER(usage, swapped_bytes, key, line);
	GM_RECORD_NUMBER(usage, deleted_bytes, key, line);
	GM_RECORD_NUMBER(usage, spare_bytes, key, line);
	GM_RECORD_NUMBER(usage, staging_bytes, key, line);
	GM_RECORD_NUMBER(usage, swap_limit_bytes, key, line);
	GM_RECORD_NUMBER(usage, reserved_bytes, key, line);
	GM_RECORD_NUMBER(usage, files, key, line);
	GM_RECORD_NUMBER(usage, waiters, key, line);
	GM_RECORD_NUMBER(usage, swap_in_bytes, key, line);
	GM_RECORD_NUMBER(usage, swap_out_bytes, key, line);
	GM_RECORD_NUMBER(usage, compacted_bytes, key, line);
	GM_RECORD_NUMBER(usage, total_bytes, key, line);
	GM_RECORD_NUMBER(usage, free_bytes, key, line);
	GM_RECORD_NUMBER(usage, other_bytes, key, line);
#undef TEXT
}

bool gm_usage_read(const struct gm_target *target, unsigned int device, struct gm_usage *usage)
{
	char *path = gm_format("%s/dev%u", gpumem_root(target->mount), device);
	struct statvfs space;
	bool good = !statvfs(path, &space) || gm_target_fail(path);

	free(path);
	if (!good)
		return false;
	*usage = (struct gm_usage){ device, .available_bytes = space.f_bavail * space.f_frsize };
	snprintf(usage->device, sizeof(usage->device), "dev%u", device);
	return gm_target_read(target, device, "info", take_figure, usage) &&
	       gm_target_read(target, device, "stats", take_figure, usage) &&
	       gm_target_read(target, device, "memory", take_figure, usage);
}
