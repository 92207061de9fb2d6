// SPDX-License-Identifier: Apache-2.0
/*
 * A model is the outermost folder below devN that has a model's description in it, or else one file
 * of weights. A program is its directory of temporaries. Anything else is summed by its entry in
 * devN. All of that is told from the listed names, so deleted files are grouped too.
 */
#include "tools/cmd/summary.h"

#include <fnmatch.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "tools/ui/text.h"

#define DESCRIPTION "@(config.json|model_index.json|adapter_config.json|*.index.json)"
#define HUB_FOLDER "models--*" /* of a Hugging Face cache, whose names are only links */

/** struct group - @sum: as a file's row. @kind: "model", "program", "folder" or "file". */
struct group {
	struct gm_file_row sum;
	const char *kind;
	uint64_t files;
	char *label;
};

struct groups {
	void *models, *by_path; /* for tsearch() */
	const void **rows;
	size_t count;
};

static int by_text(const void *left, const void *right)
{
	return strcmp(left, right);
}

static int by_path(const void *left, const void *right)
{
	const struct gm_file_row *a = left, *b = right;

	return strverscmp(a->path, b->path) ?: a->deleted - b->deleted;
}

static bool is_named(const char *path, const char *pattern)
{
	return !fnmatch(pattern, strrchr(path, '/') + 1, FNM_EXTMATCH);
}

static void note_model(struct groups *groups, const struct gm_file_row *file)
{
	char *folder;

	if (!is_named(file->path, DESCRIPTION))
		return;
	folder = gm_need(strndup(file->path, (size_t)(strrchr(file->path, '/') - file->path)));
	if (*(char **)gm_need(tsearch(folder, &groups->models, by_text)) != folder)
		free(folder);
}

/* Cut @path, a copy of @file's, down to its group's. Return: the kind of that group. */
static const char *cut_to_group(const struct groups *groups, const struct gm_file_row *file,
				char *path)
{
	char *below_device = strchr(path + (file->name - file->path), '/') + 1;
	char *first = strchr(below_device, '/');

	for (char *slash = first; slash; slash = strchr(slash + 1, '/')) {
		*slash = '\0';
		if (file->temporary)
			return "program";
		if (tfind(path, &groups->models, by_text) || is_named(path, HUB_FOLDER))
			return "model";
		*slash = '/';
	}
	if (is_named(path, GM_WEIGHTS))
		return "model";
	if (first)
		*first = '\0';
	return first ? "folder" : "file";
}

static struct group *group_of(struct groups *groups, const struct gm_file_row *file)
{
	struct group *group = gm_need(calloc(1, sizeof(*group))), *found;

	group->sum = (struct gm_file_row){ .path = gm_need(strdup(file->path)),
					   .idle_ms = UINT64_MAX,
					   .deleted = file->deleted,
					   .device = file->device,
					   .uid = file->uid };
	group->kind = cut_to_group(groups, file, group->sum.path);
	found = *(struct group **)gm_need(tsearch(group, &groups->by_path, by_path));
	if (found != group) {
		free(group->sum.path);
		free(group);
		return found;
	}
	group->sum.name = group->sum.path + (file->name - file->path);
	group->label = gm_format("%s%s", group->sum.name, file->deleted ? GM_DELETED_MARK : "");
	group->sum.label = group->label;
	groups->rows = gm_grow(groups->rows, groups->count, sizeof(*groups->rows));
	groups->rows[groups->count++] = group;
	return group;
}

static void add_file(struct group *group, const struct gm_file_row *file)
{
	struct gm_file_row *sum = &group->sum;

	group->files++;
	sum->size += file->size;
	sum->resident_bytes += file->resident_bytes;
	sum->idle_ms = MIN(sum->idle_ms, file->idle_ms);
	sum->pin |= file->pin;
	sum->state = sum->resident_bytes == sum->size ? GPUMEM_RESIDENT :
		     sum->resident_bytes	      ? GPUMEM_PARTIAL :
							GPUMEM_SWAPPED;
	for (size_t i = 0; file->holds && i < file->holds->count; i++)
		gm_holds_add(&sum->holds, file->holds->list[i]);
}

static void free_group(void *context)
{
	struct group *group = context;

	gm_holds_free(group->sum.holds);
	free(group->sum.path);
	free(group->label);
	free(group);
}

void gm_summary_print(struct gm_listing *listing, const struct gm_files *files)
{
	struct groups groups = { 0 };

	for (size_t i = 0; i < files->count; i++)
		note_model(&groups, &files->rows[i]);
	for (size_t i = 0; i < files->count; i++)
		add_file(group_of(&groups, &files->rows[i]), &files->rows[i]);
	for (size_t i = 0; i < groups.count; i++)
		gm_holds_describe(((const struct group *)groups.rows[i])->sum.holds);
	listing->tie = by_path;
	if (groups.count)
		qsort_r(groups.rows, groups.count, sizeof(*groups.rows), gm_listing_compare,
			listing);
	gm_listing_print(listing, groups.rows, groups.count);
	free(groups.rows);
	tdestroy(groups.by_path, free_group);
	tdestroy(groups.models, free);
}

/* clang-format off */
#define SHARED_COLUMNS(COLUMN) \
	COLUMN(NAME, "NAME", "name", TEXT, "the path within the mount") \
	COLUMN(PATH, "PATH", "path", TEXT, "the absolute path") \
	COLUMN(DEVICE, "DEVICE", "device", NUMBER, "the N of devN") \
	COLUMN(SIZE, "SIZE", "size", BYTES, "the size of its files") \
	COLUMN(RESIDENT, "RESIDENT", "resident_bytes", BYTES, "how much of that is on the device") \
	COLUMN(SHARE, "RES%", "resident_percent", PERCENT, "RESIDENT as a percentage") \
	COLUMN(STATE, "STATE", "state", TEXT, "resident, partial or swapped") \
	COLUMN(PIN, "PIN", "pin", FLAG, "whether any of its files is pinned") \
	COLUMN(DELETED, "DELETED", "deleted", FLAG, "whether the files have been deleted") \
	COLUMN(OWNER, "OWNER", "owner", TEXT, "the owner of its first file") \
	COLUMN(UID, "UID", "uid", NUMBER, "that user's ID") \
	COLUMN(IDLE, "IDLE", "idle_ms", MS, "the time since any of its files was used") \
	COLUMN(HOLD, "HOLD", "hold", TEXT, "the ways in which processes hold it") \
	COLUMN(HOLDERS, "HOLDERS", "holders", NUMBERS, "the processes that hold any of its files") \
	COLUMN(SLEEPERS, "SLEEPERS", "sleepers", NUMBERS, "those that have only released them")

#define SOURCE(column, heading, key, type, help) GM_FILE_##column,
#define HEADING(column, heading, key, type, help) { heading, key, GM_CELL_##type, help },

static const enum gm_file_column sources[] = { SHARED_COLUMNS(SOURCE) };

static const struct gm_column columns[] = {
	SHARED_COLUMNS(HEADING)
	{ "KIND", "kind", GM_CELL_TEXT, "model, program, folder or file" },
	{ "FILES", "files", GM_CELL_NUMBER, "how many files it has" },
	{ 0 },
};
/* clang-format on */

static struct gm_cell group_cell(const void *row, unsigned int column)
{
	const size_t shared = sizeof(sources) / sizeof(sources[0]);
	const struct group *group = row;

	if (column < shared)
		return gm_file_table.cell(&group->sum, sources[column]);
	return column == shared ? (struct gm_cell){ .text = group->kind } :
				  (struct gm_cell){ .number = group->files };
}

const struct gm_table gm_summary_table = {
	"summary", columns, "KIND,FILES,SIZE,RES%,OWNER,IDLE,SLEEPERS,HOLD,HOLDERS,NAME", group_cell
};
