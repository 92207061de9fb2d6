// SPDX-License-Identifier: Apache-2.0
/* gpumem load: finding what there is to read, before anything is changed. */
#include <errno.h>
#include <fnmatch.h>
#include <fts.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>

#include "tools/load/load.h"
#include "tools/ui/text.h"

#define CACHE_PREFIX "models--"

/* The last component of @path. A symbolic link gives its own name, not its target's. */
static bool name_of(const char *path, char name[NAME_MAX + 1])
{
	char real[PATH_MAX];
	const char *base = basename(path);

	if (!*base || !strcmp(base, ".") || !strcmp(base, "..")) {
		if (!realpath(path, real))
			return gm_load_fail(path, "%m");
		base = basename(real);
	}
	if (!*base || strlen(base) > NAME_MAX)
		return gm_load_fail(path, "has no name that a copy could take");
	memcpy(name, base, strlen(base) + 1);
	return true;
}

/* models--OWNER--NAME/refs/main holds the name of a folder under snapshots/. */
static bool enter_snapshot(char source[PATH_MAX], char name[NAME_MAX + 1])
{
	char path[PATH_MAX], snapshot[80] = "/snapshots/";
	const char *dashes;
	FILE *ref;
	int fields;

	if (!gm_load_join(path, source, "/refs/main"))
		return false;
	ref = fopen(path, "re");
	if (!ref)
		return gm_load_fail(path, "%m; name one of the folders under snapshots/");
	fields = fscanf(ref, "%64[0-9a-zA-Z]", snapshot + strlen(snapshot));
	fclose(ref);
	if (fields != 1)
		return gm_load_fail(path, "names no snapshot; name one of those under snapshots/");

	while ((dashes = strstr(name, "--")) && dashes[2])
		memmove(name, dashes + 2, strlen(dashes + 2) + 1);
	return gm_load_join(path, source, snapshot) && gm_load_join(source, path, "");
}

bool gm_load_resolve(const char *given, char source[PATH_MAX], char name[NAME_MAX + 1])
{
	char snapshots[PATH_MAX];
	struct stat found;

	if (gm_load_is_hub_name(given)) {
		snprintf(source, PATH_MAX, "%.*s", (int)strcspn(given, "@"), given);
		return name_of(source + strlen("hf:"), name);
	}
	if (stat(given, &found))
		return gm_load_fail(given, "%m");
	if (!gm_load_join(source, given, ""))
		return false;
	for (size_t end = strlen(source); end > 1 && source[end - 1] == '/'; end--)
		source[end - 1] = '\0';
	if (!name_of(source, name) || !gm_load_join(snapshots, source, "/snapshots"))
		return false;
	if (!strncmp(name, CACHE_PREFIX, strlen(CACHE_PREFIX)) && !stat(snapshots, &found))
		return enter_snapshot(source, name);
	return true;
}

static void add(struct gm_load_list *list, const FTSENT *entry, size_t top_length)
{
	char *source = gm_need(strdup(entry->fts_path));

	list->items = gm_grow(list->items, list->count, sizeof(*list->items));
	list->items[list->count++] = (struct gm_load_item){ .source = source,
							    .name = source + top_length,
							    .stat = *entry->fts_statp };
}

/* A pattern that matches a folder matches all that is in it. */
static bool matches(const struct gm_load_patterns *patterns, const char *path)
{
	bool found = false;

	for (size_t i = 0; !found && i < patterns->count; i++) {
		const char *pattern = patterns->list[i];
		char *below = gm_format("%s*", pattern);

		found = !fnmatch(pattern[strlen(pattern) - 1] == '/' ? below : pattern, path,
				 FNM_LEADING_DIR);
		free(below);
	}
	return found;
}

/* Whether the daemon deletes the file @path with its sources. */
static bool follows_sources(const char *path)
{
	char count[8];

	return getxattr(path, "user.gpumem.sources", count, sizeof(count)) > 0 && *count != '0';
}

/*
 * The Python package keeps aligned and converted copies beside a model on the mount. A converted
 * folder may itself be the source, so only the path below the top counts.
 */
static bool is_derived(const FTSENT *entry, const char *path)
{
	return entry->fts_info == FTS_F &&
	       (!fnmatch("*.aligned", path, 0) || strstr(path, "converted-")) &&
	       follows_sources(entry->fts_path);
}

/* @path is relative to the source folder. */
static bool is_left_out(const struct gm_load *load, const FTSENT *entry, const char *path)
{
	/* Git LFS keeps a second copy of the weights in .git. The rest are huggingface_hub's. */
	static char *folders[] = { ".git", ".cache/huggingface", ".huggingface" };
	const struct gm_load_patterns clutter = { folders, sizeof(folders) / sizeof(*folders) };

	if (matches(&load->exclude, path) || is_derived(entry, path))
		return true;
	if (entry->fts_info == FTS_D)
		return matches(&clutter, path);
	if (!fnmatch("*.incomplete", path, 0))
		return true;
	return load->include.count && !matches(&load->include, path);
}

/* A folder's fts_number says that something in it was left out. If all was, so is the folder. */
static void end_folder(struct gm_load_list *list, const FTSENT *entry)
{
	char *last = list->items[list->count - 1].source;

	if (!entry->fts_level || !entry->fts_number || strcmp(last, entry->fts_path) != 0)
		return;
	free(last);
	list->count--;
	entry->fts_parent->fts_number = true;
}

static bool visit(const struct gm_load *load, struct gm_load_list *list, FTS *walk, FTSENT *entry,
		  size_t top_length)
{
	if (entry->fts_info == FTS_DP) {
		if (list->count)
			end_folder(list, entry);
		return true;
	}
	if (entry->fts_level && is_left_out(load, entry, entry->fts_path + top_length + 1)) {
		entry->fts_parent->fts_number = true;
		return !fts_set(walk, entry, FTS_SKIP);
	}
	switch (entry->fts_info) {
	case FTS_D:
	case FTS_F:
		add(list, entry, top_length);
		return true;
	case FTS_SLNONE:
		return gm_load_fail(entry->fts_path, "is a link to nothing; download it again");
	case FTS_DC:
		return gm_load_fail(entry->fts_path, "is a link to a folder that contains it");
	case FTS_DEFAULT:
		return gm_load_fail(entry->fts_path, "is not a regular file; use cp for it");
	default:
		return gm_load_fail(entry->fts_path, "%s", strerror(entry->fts_errno));
	}
}

static int by_name(const void *a, const void *b)
{
	return strcmp(((const struct gm_load_item *)a)->name,
		      ((const struct gm_load_item *)b)->name);
}

static void sort(struct gm_load_list *list)
{
	if (list->count)
		qsort(list->items, list->count, sizeof(*list->items), by_name);
}

bool gm_load_list(const struct gm_load *load, const char *source, struct gm_load_list *list)
{
	FTS *walk = fts_open((char *[]){ (char *)source, NULL }, FTS_LOGICAL, NULL);
	bool ok = true;
	FTSENT *entry;

	*list = (struct gm_load_list){ 0 };
	if (!walk)
		return gm_load_fail(source, "%m");
	while (ok && (entry = fts_read(walk)))
		ok = !gm_load_signal && visit(load, list, walk, entry, strlen(source));
	if (ok && errno)
		ok = gm_load_fail(source, "%m");
	fts_close(walk);
	sort(list);
	return ok;
}

void gm_load_list_target(const char *target, struct gm_load_list *list)
{
	FTS *walk = gm_need(
		fts_open((char *[]){ (char *)target, NULL }, FTS_PHYSICAL | FTS_NOCHDIR, NULL));

	*list = (struct gm_load_list){ 0 };
	for (FTSENT *entry; (entry = fts_read(walk));)
		if (entry->fts_info == FTS_F || entry->fts_info == FTS_D)
			add(list, entry, strlen(target));
	fts_close(walk);
	sort(list);
}

const struct gm_load_item *gm_load_find(const struct gm_load_list *list, const char *name)
{
	const struct gm_load_item key = { .name = name };

	return list->count ? bsearch(&key, list->items, list->count, sizeof(key), by_name) : NULL;
}

void gm_load_list_free(struct gm_load_list *list)
{
	for (size_t i = 0; i < list->count; i++)
		free(list->items[i].source);
	free(list->items);
}
