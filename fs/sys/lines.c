// SPDX-License-Identifier: Apache-2.0
/* The files in sys/ that are read as JSON Lines: allocations, events and ctl. */
#include <inttypes.h>
#include <limits.h>
#include <string.h>

#include "common/json.h"
#include "fs/sys/holders.h"
#include "fs/daemon/process.h"
#include "fs/sys/sys.h"
#include "fs/tree/control.h"
#include "fs/tree/derived.h"
#include "fs/tree/label.h"
#include "fs/tree/temp.h"

#define MAX_HOLDERS 1024 /* that one line names */

struct row {
	struct gm_alloc_stat stat;
	const char *path;
	size_t holders, source_count;
	bool temporary, labelled, swappable, derived;
	uint64_t sources[GM_MAX_SOURCES];
	struct gm_label label;
	struct gm_holder_view views[MAX_HOLDERS];
	char buffer[PATH_MAX];
};

static void describe_sources(struct gm_watches *watches, struct gm_node *node, struct row *row)
{
	const int count = gm_watch_count(watches, node);

	row->derived = count && gm_watch_is_replaceable(watches, node);
	row->source_count = 0;
	for (int i = 0; i < count && i < GM_MAX_SOURCES; i++) {
		const struct gm_node *source = gm_watch_source(watches, node, i);
		struct gm_alloc_stat stat;

		if (!source || !gm_node_is_file(source))
			continue;
		gm_alloc_stat(source->alloc, &stat);
		row->sources[row->source_count++] = stat.handle;
	}
}

/* Return: whether the reader may see it. */
static bool describe(struct gm_fs *fs, const struct gm_file *file, struct gm_alloc *alloc,
		     struct row *row)
{
	struct gm_node *node = gm_alloc_owner(alloc);

	gm_alloc_stat(alloc, &row->stat);
	if (!node || !node->names || !gm_fs_owns(fs, file->uid, node))
		return false;
	row->path = gm_node_path(node, row->buffer, sizeof(row->buffer));
	row->holders = gm_holder_view(&fs->tree, node, row->views, MAX_HOLDERS);
	row->temporary = gm_temp_is_or_was(node);
	row->labelled = gm_label_get(node, &row->label);
	row->swappable = gm_label_is_swappable(&fs->tree, node);
	describe_sources(&fs->tree.watches, node, row);
	return true;
}

static char *put_flag(char *at, const char *before, bool value)
{
	return stpcpy(stpcpy(at, before), value ? "true" : "false");
}

static char *put_number(char *at, const char *before, uint64_t value)
{
	char digits[20], *first = digits + sizeof(digits);

	do {
		*--first = (char)('0' + value % 10);
	} while (value /= 10);
	return mempcpy(stpcpy(at, before), first, (size_t)(digits + sizeof(digits) - first));
}

/* gpumem top reads every row each second, and printf() would be most of that cost. */
static void print_figures(const struct row *row, FILE *out)
{
	const struct gm_alloc_stat *stat = &row->stat;
	char text[512], *at = stpcpy(text, ",\"handle\":\"");

	for (int shift = 60; shift >= 0; shift -= 4)
		*at++ = "0123456789abcdef"[stat->handle >> shift & 15];
	at = put_number(at, "\",\"generation\":", stat->generation);
	at = put_number(at, ",\"size\":", stat->size);
	at = put_number(at, ",\"resident_bytes\":", stat->resident_bytes);
	at = stpcpy(stpcpy(at, ",\"state\":\""), gm_state_name(stat->state));
	at = put_flag(at, "\",\"pin\":", stat->pin);
	at = put_number(at, ",\"pins\":", stat->pins);
	at = put_number(at, ",\"attaches\":", stat->attaches);
	at = put_number(at, ",\"leases\":", stat->leases);
	at = put_number(at, ",\"idle_ms\":", stat->idle_ms);
	at = put_number(at, ",\"uid\":", stat->uid);
	at = put_flag(at, ",\"temporary\":", row->temporary);
	fwrite_unlocked(text, 1, (size_t)(at - text), out);
}

static void print_label(const struct row *row, FILE *out)
{
	const struct gm_label *label = &row->label;

	fprintf(out,
		",\"program\":%d,\"swappable\":%s,\"address\":%" PRIu64 ",\"sequence\":%" PRIu64
		",\"allocator\":",
		label->pid, row->swappable ? "true" : "false", label->address, label->sequence);
	gm_json_text(out, "allocator", label->allocator, "");
	fputs_unlocked(",\"reason\":", out);
	gm_json_text(out, "reason", label->reason, "");
}

static void print_sources(const struct row *row, FILE *out)
{
	fputs_unlocked(",\"sources\":\"", out);
	for (size_t i = 0; i < row->source_count; i++)
		fprintf(out, "%s%016" PRIx64, i ? " " : "", row->sources[i]);
	fputc_unlocked('"', out);
}

/* A descriptor can outlive the process that opened it. */
static void drop_dead(struct row *row)
{
	size_t kept = 0;

	for (size_t i = 0; i < row->holders; i++)
		if (gm_process_exists(row->views[i].pid))
			row->views[kept++] = row->views[i];
	row->holders = kept;
}

/* Older readers take an array to end at the first ']', so no text from a user may go in one. */
static void print_holds(const struct row *row, FILE *out)
{
	fputs_unlocked(",\"holds\":[", out);
	for (size_t i = 0; i < row->holders; i++) {
		const struct gm_holder_view *view = &row->views[i];

		fprintf(out, "%s{\"hold\":\"%s\",\"recalled\":%s,\"ending\":%s,\"pid\":%d}",
			i ? "," : "", gm_hold_name(view->state), view->recalled ? "true" : "false",
			view->ending ? "true" : "false", view->pid);
	}
	fputc_unlocked(']', out);
}

static void print_row(struct row *row, FILE *out)
{
	const char *comma = "";

	drop_dead(row);
	fputs_unlocked("{\"path\":", out);
	gm_json_text(out, "path", row->path, "");
	print_figures(row, out);
	if (row->labelled)
		print_label(row, out);
	if (row->derived)
		print_sources(row, out);
	print_holds(row, out);
	fputs_unlocked(row->stat.deleted ? ",\"deleted\":true" : ",\"deleted\":false", out);
	fputs_unlocked(",\"holders\":[", out);
	for (size_t i = 0; i < row->holders; i++) {
		if (row->views[i].state == GM_HELD_SLEEPING)
			continue;
		fprintf(out, "%s%d", comma, row->views[i].pid);
		comma = ",";
	}
	fputs_unlocked("]}\n", out);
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
