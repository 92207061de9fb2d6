// SPDX-License-Identifier: Apache-2.0
/* The files in sys/ that are read as JSON Lines: allocations, events and ctl. */
#include <inttypes.h>
#include <limits.h>

#include "fs/control.h"
#include "fs/json.h"
#include "fs/process.h"
#include "fs/sys.h"

#define MAX_HOLDERS 1024 /* that one line names */

struct row {
	struct gm_alloc_stat stat;
	const char *path;
	size_t holders;
	pid_t pids[MAX_HOLDERS];
	char buffer[PATH_MAX];
};

/* Return: whether the reader may see it. */
static bool describe(struct gm_fs *fs, const struct gm_file *file, struct gm_alloc *alloc,
		     struct row *row)
{
	struct gm_node *node = gm_alloc_owner(alloc);

	gm_alloc_stat(alloc, &row->stat);
	if (!node || !node->names || !gm_fs_owns(fs, file->uid, node))
		return false;
	row->path = gm_node_path(node, row->buffer, sizeof(row->buffer));
	row->holders = gm_holder_list(&fs->tree, node, row->pids, MAX_HOLDERS);
	return true;
}

static const char *boolean(bool value)
{
	return value ? "true" : "false";
}

static void print_row(const struct row *row, FILE *out)
{
	const struct gm_alloc_stat *stat = &row->stat;
	const char *comma = "";

	fputc('{', out);
	gm_json_path(out, row->path);
	fprintf(out,
		",\"handle\":\"%016" PRIx64 "\",\"generation\":%" PRIu64 ",\"size\":%" PRIu64
		",\"resident_bytes\":%" PRIu64 ",\"state\":\"%s\",\"pin\":%s,\"pins\":%u"
		",\"attaches\":%u,\"idle_ms\":%" PRIu64 ",\"uid\":%u,\"deleted\":%s,\"holders\":[",
		stat->handle, stat->generation, stat->size, stat->resident_bytes,
		gm_state_name(stat->state), boolean(stat->pin), stat->pins, stat->attaches,
		stat->idle_ms, stat->uid, boolean(stat->deleted));
	/* A descriptor can outlive the process that opened it. */
	for (size_t i = 0; i < row->holders; i++) {
		if (!gm_process_exists(row->pids[i]))
			continue;
		fprintf(out, "%s%d", comma, row->pids[i]);
		comma = ",";
	}
	fputs("]}\n", out);
}

/* In order of handle, so a file that exists throughout is listed once, whatever else happens. */
static bool next_allocation(struct gm_fs *fs, const struct gm_file *file, FILE *out)
{
	struct gm_device *device = fs->devices[file->node->device].core;
	struct gm_alloc *alloc;
	bool visible = false;
	struct row row;

	while (!visible && (alloc = gm_alloc_next(device, file->sys->last_handle))) {
		gm_tree_lock(&fs->tree);
		visible = describe(fs, file, alloc, &row);
		gm_tree_unlock(&fs->tree);
		gm_alloc_put(alloc);
		file->sys->last_handle = row.stat.handle;
	}
	if (visible)
		print_row(&row, out);
	return visible;
}

static void rewind_allocations(struct gm_fs *fs, const struct gm_file *file)
{
	file->sys->last_handle = 0;
}

const struct gm_sys_file gm_sys_allocations = {
	"allocations",
	.per_device = true,
	.rewind = rewind_allocations,
	.next = next_allocation,
};

static bool next_event(struct gm_fs *fs, const struct gm_file *file, FILE *out)
{
	return gm_events_print(fs->events, &file->sys->reader, out);
}

static void rewind_events(struct gm_fs *fs, const struct gm_file *file)
{
	gm_events_seek(fs->events, &file->sys->reader, true);
}

const struct gm_sys_file gm_sys_events = {
	"events",
	.rewind = rewind_events,
	.next = next_event,
	.has_events = true,
};

const struct gm_sys_file gm_sys_ctl = { "ctl", .next = next_event, .has_events = true };
