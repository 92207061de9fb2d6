// SPDX-License-Identifier: Apache-2.0
#include "tools/cmd/room.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/size.h"
#include "include/gpumem_ioctl.h"
#include "tools/cmd/files.h"
#include "tools/ui/progress.h"
#include "tools/ui/text.h"

#define OBSTACLES_SHOWN 10

static bool refuse(const struct gm_target *target, int err)
{
	if (err == -EPERM)
		return gm_warn("%s: only root and the mounting user may do this; try sudo",
			       target->path);
	errno = -err;
	return gm_target_fail(target->path);
}

/* Read the files of every device on the GPU, in order of handle. */
static void read_gpu(const struct gm_target *target, const char *uuid, struct gm_files *files)
{
	int count = gpumem_device_count(target->mount);
	struct gm_target sibling = *target;

	for (sibling.first = 0; (int)sibling.first < count; sibling.first++) {
		struct gpumem_ioc_device device = { .device = sibling.first };

		sibling.end = sibling.first + 1;
		if (!gm_target_ioctl(target, GPUMEM_IOC_DEVICE, &device) &&
		    !strcmp(device.uuid, uuid))
			gm_files_read(&sibling, files);
	}
}

static void list_victims(const struct gm_evict_request *request, const struct gpumem_ioc_room *room,
			 const struct gm_files *files)
{
	uint64_t unlisted = room->evicted_bytes;
	bool all = request->dry_run || request->verbose;

	for (uint32_t i = 0; i < room->count && i < GPUMEM_IOC_MAX_VICTIMS; i++) {
		const struct gpumem_ioc_victim *victim = &room->victims[i];
		const char *const verbs[2][2] = { { "evicted", "unpinned and evicted" },
						  { "would evict", "would unpin and evict" } };
		const struct gm_file_row *file;
		char handle[17];

		unlisted -= victim->bytes;
		if (!all && !victim->unpinned)
			continue;
		snprintf(handle, sizeof(handle), "%016" PRIx64, (uint64_t)victim->handle);
		file = gm_files_find(files, handle);
		printf("%s %s of ", verbs[request->dry_run][!!victim->unpinned],
		       GM_SIZE(victim->bytes));
		gm_text_put(file ? file->label : handle, stdout);
		putchar('\n');
	}
	if (unlisted && (all || room->unpinned))
		printf("and %s of other files\n", GM_SIZE(unlisted));
}

static void summarize(const struct gm_evict_request *request, const struct gpumem_ioc_room *room)
{
	printf("dev%u: %s free", room->device, GM_SIZE(room->free_bytes));
	if (room->free_bytes < room->bytes)
		printf("; %s can be, by swapping out %s", GM_SIZE(room->bytes),
		       GM_SIZE(room->evicted_bytes));
	else if (room->evicted_bytes)
		printf(" after swapping out %s", GM_SIZE(room->evicted_bytes));
	if (request->hold_ms && !request->dry_run)
		printf("; holding %s for %s", GM_SIZE(room->bytes),
		       gm_brief_time(request->hold_ms).text);
	putchar('\n');
}

static int by_resident_bytes(const void *left, const void *right)
{
	const struct gm_file_row *a = left, *b = right;

	return (a->resident_bytes < b->resident_bytes) - (a->resident_bytes > b->resident_bytes);
}

static bool is_overdue(const struct gm_file_row *file)
{
	return file->holds && strstr(file->holds->states, gm_hold_name(GM_HELD_OVERDUE));
}

static void name_obstacle(const struct gm_file_row *file)
{
	char *holders = gm_holds_sentence(file->holds);

	if (is_overdue(file))
		gm_warn("%7s  %s: recalled in vain from %s", GM_SIZE(file->resident_bytes),
			file->label, holders);
	else if (file->pins == file->pin)
		gm_warn("%7s  %s: pinned", GM_SIZE(file->resident_bytes), file->label);
	else
		gm_warn("%7s  %s: %s by process %s", GM_SIZE(file->resident_bytes), file->label,
			file->attaches ? "attached" : "held",
			file->holds ? file->holds->holders : "?");
	free(holders);
}

static void explain(const struct gm_evict_request *request, const struct gpumem_ioc_room *room,
		    const struct gm_usage *usage, struct gm_files *files)
{
	uint64_t pinned = 0, held = 0, movable = 0;
	size_t obstacles = 0;

	gm_warn("%s: cannot free %s: %s is free, and at most %s could be", usage->device,
		GM_SIZE(room->bytes), GM_SIZE(room->free_bytes), GM_SIZE(room->possible_bytes));
	if (files->count)
		qsort(files->rows, files->count, sizeof(*files->rows), by_resident_bytes);
	for (size_t i = 0; i < files->count && files->rows[i].resident_bytes; i++) {
		const struct gm_file_row *file = &files->rows[i];
		uint64_t *sum = file->pins > file->pin || is_overdue(file) ? &held :
				file->pin && !request->unpin		   ? &pinned :
									     &movable;

		*sum += file->resident_bytes;
		if (sum != &movable && obstacles++ < OBSTACLES_SHOWN)
			name_obstacle(file);
	}
	if (obstacles > OBSTACLES_SHOWN)
		gm_warn("%7s  and %zu smaller files", "", obstacles - OBSTACLES_SHOWN);
	if (pinned)
		gm_warn("%s is pinned; --unpin may take it", GM_SIZE(pinned));
	if (held)
		gm_warn("%s is in use; 'gpumem who %s' names the processes", GM_SIZE(held),
			usage->device);
	if (movable > room->possible_bytes - room->free_bytes)
		gm_warn("staging has too little room (swap=%s); delete files, or mount with more",
			GM_SIZE(usage->swap_limit_bytes));
	if (usage->other_bytes)
		gm_warn("other programs and the daemon's context have %s of the GPU's %s",
			GM_SIZE(usage->other_bytes), GM_SIZE(usage->total_bytes));
}

static int ask(const struct gm_target *target, struct gpumem_ioc_room *room)
{
	int err;

	gm_progress_say("freeing %s on dev%u", GM_SIZE(room->bytes), room->device);
	gm_progress_start(target);
	err = gm_target_ioctl(target, GPUMEM_IOC_MAKE_ROOM, room);
	gm_progress_stop();
	return err;
}

bool gm_room_make(struct gm_target *target, void *context)
{
	const struct gm_evict_request *request = context;
	struct gpumem_ioc_room room = {
		.flags = GPUMEM_IOC_KEEP | (request->dry_run ? GPUMEM_IOC_DRY_RUN : 0) |
			 (request->unpin ? GPUMEM_IOC_CLEAR_PINS : 0),
		.device = target->first,
		.hold_ms = request->hold_ms,
	};
	struct gm_files files = { 0 };
	struct gm_usage usage;
	uint64_t bytes;
	int err;

	if (*target->within || target->end - target->first > 1)
		return gm_warn("%s: --free takes one device, such as dev0", target->path);
	if (!gm_usage_read(target, target->first, &usage))
		return false;
	if (gm_size_parse(request->size, usage.total_bytes, &bytes) || bytes > usage.total_bytes)
		return gm_warn("%s: cannot free %s: the GPU has only %s", usage.device,
			       request->size, GM_SIZE(usage.total_bytes));
	room.bytes = bytes;
	err = ask(target, &room);
	if (err && err != -ENOSPC && err != -EBUSY)
		return refuse(target, err);

	if (err || room.unpinned || request->dry_run || request->verbose)
		read_gpu(target, usage.uuid, &files);
	list_victims(request, &room, &files);
	if (err)
		explain(request, &room, &usage, &files);
	else
		summarize(request, &room);
	gm_files_free(&files);
	return !err;
}

bool gm_room_release(struct gm_target *target, void *unused)
{
	(void)unused;
	for (unsigned int i = target->first; i < target->end; i++) {
		struct gpumem_ioc_scope scope = { .device = i };
		int err = gm_target_ioctl(target, GPUMEM_IOC_END_HOLDS, &scope);

		if (err)
			return refuse(target, err);
	}
	return true;
}
