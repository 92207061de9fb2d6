// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/report.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <time.h>

#include "common/size.h"
#include "fs/daemon/log.h"
#include "fs/daemon/task.h"

#define QUIET_SECONDS 5 /* after a device's report, its failures are only counted */
#define SIZE(bytes) gm_size_format(bytes).text

struct pending {
	uint64_t request; /* the bytes that were refused, if @no_room */
	uint64_t unreported; /* failures since the last report */
	bool no_room, lost;
};

struct gm_reporter {
	struct gm_fs *fs;
	struct gm_task task;
	struct gm_mutex lock; /* guards @devices */
	struct {
		struct pending pending;
		uint64_t unreported;
		time_t quiet_until;
	} devices[];
};

static void log_holder(struct gm_fs *fs, unsigned int device, const struct gm_report *report,
		       size_t index)
{
	__auto_type holder = &report->largest[index];
	const struct gm_node *node;
	const char *path = "(no name)";
	char buffer[1024];

	gm_tree_lock(&fs->tree);
	node = gm_node_find(&fs->tree, holder->handle);
	if (node)
		path = gm_node_path(node, buffer, sizeof(buffer));
	gm_tree_unlock(&fs->tree);
	gm_log(LOG_NOTICE, "dev%u: %12s  %-8s %s%s", device, SIZE(holder->resident_bytes),
	       holder->pins ? "held" : "not held", holder->deleted ? "(deleted) " : "", path);
}

static void log_classes(unsigned int device, const struct gm_report *report)
{
	gm_log(LOG_NOTICE, "dev%u: %12s %10s %10s %15s %12s", device, "blocks up to", "in use",
	       "free", "ever allocated", "ever freed");
	for (size_t i = 0; i < GM_SIZE_CLASSES; i++) {
		const struct gm_size_class *class = &report->classes[i];

		if (class->in_use || class->free || class->allocated)
			gm_log(LOG_NOTICE,
			       "dev%u: %12s %10" PRIu64 " %10" PRIu64 " %15" PRIu64 " %12" PRIu64,
			       device, SIZE(class->size), class->in_use, class->free,
			       class->allocated, class->freed);
	}
}

static void log_no_room(struct gm_fs *fs, unsigned int device, const struct pending *pending)
{
	struct gm_report report;
	const struct gm_stats *stats = &report.stats;
	const size_t holders = sizeof(report.largest) / sizeof(report.largest[0]);

	gm_device_report(fs->devices[device].core, &report);
	if (pending->unreported)
		gm_log(LOG_NOTICE, "dev%u: %" PRIu64 " more requests failed since the last report",
		       device, pending->unreported);
	gm_log(LOG_WARNING,
	       "dev%u: no room (ENOSPC) for a request of %s (%" PRIu64 " bytes): %s free, %s spare",
	       device, SIZE(pending->request), pending->request, SIZE(report.free_bytes),
	       SIZE(stats->spare_bytes));
	gm_log(LOG_NOTICE,
	       "dev%u: limit %s, used %s, held %s, deleted %s, headroom %s, staging %s of %s",
	       device, SIZE(stats->limit_bytes), SIZE(stats->used_bytes), SIZE(stats->pinned_bytes),
	       SIZE(stats->deleted_bytes), SIZE(stats->headroom_bytes), SIZE(stats->staging_bytes),
	       SIZE(stats->swap_limit_bytes));
	if (report.largest[0].handle)
		gm_log(LOG_NOTICE, "dev%u: largest holders:", device);
	for (size_t i = 0; i < holders && report.largest[i].handle; i++)
		log_holder(fs, device, &report, i);
	log_classes(device, &report);
}

static void log_lost(struct gm_fs *fs, unsigned int device)
{
	char error[256];

	gm_gpu_last_error(fs->devices[device].config.gpu, error, sizeof(error));
	gm_log(LOG_ERR,
	       "dev%u: the GPU is lost (%s); copy out what is in staging, then mount again", device,
	       error);
}

static void log_pending(void *context)
{
	struct gm_reporter *reporter = context;

	for (unsigned int i = 0; i < reporter->fs->device_count; i++) {
		struct pending pending;

		gm_mutex_lock(&reporter->lock);
		pending = reporter->devices[i].pending;
		reporter->devices[i].pending = (struct pending){ 0 };
		gm_mutex_unlock(&reporter->lock);
		if (pending.lost)
			log_lost(reporter->fs, i);
		if (pending.no_room)
			log_no_room(reporter->fs, i, &pending);
	}
}

/* Return: whether there is something to log. */
static bool note_no_room(struct gm_reporter *reporter, const struct gm_event *event)
{
	__auto_type device = &reporter->devices[event->device];
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	if (now.tv_sec < device->quiet_until) {
		device->unreported++;
		return false;
	}
	device->quiet_until = now.tv_sec + QUIET_SECONDS;
	device->pending.no_room = true;
	device->pending.request = event->bytes;
	device->pending.unreported = device->unreported;
	device->unreported = 0;
	return true;
}

void gm_reporter_note(struct gm_reporter *reporter, const struct gm_event *event)
{
	if (event->kind != GM_EVENT_NO_ROOM && event->kind != GM_EVENT_LOST)
		return;

	gm_mutex_lock(&reporter->lock);
	if (event->kind == GM_EVENT_LOST)
		reporter->devices[event->device].pending.lost = true;
	if (event->kind == GM_EVENT_LOST || note_no_room(reporter, event))
		gm_task_schedule(&reporter->task);
	gm_mutex_unlock(&reporter->lock);
}

int gm_reporter_new(struct gm_fs *fs, struct gm_reporter **out)
{
	struct gm_reporter *reporter;
	int err;

	reporter = calloc(1, sizeof(*reporter) + fs->device_count * sizeof(reporter->devices[0]));
	if (!reporter)
		return -ENOMEM;
	reporter->fs = fs;
	gm_mutex_init(&reporter->lock, GM_RANK_REPORTER);
	reporter->task = (struct gm_task)GM_TASK_INITIALIZER;
	err = gm_task_start(&reporter->task, log_pending, reporter);
	if (err)
		free(reporter);
	else
		*out = reporter;
	return err;
}

void gm_reporter_stop(struct gm_reporter *reporter)
{
	gm_task_stop(&reporter->task);
	log_pending(reporter);
}
