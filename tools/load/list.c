// SPDX-License-Identifier: Apache-2.0
/* gpumem load: finding what there is to read, before anything is changed. */
#include <errno.h>
#include <fts.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

static bool visit(struct gm_load_list *list, FTS *walk, FTSENT *entry, size_t top_length)
{
	switch (entry->fts_info) {
	case FTS_D:
		/* A clone made with Git LFS has a second copy of the weights there. */
		if (entry->fts_level == 1 && !strcmp(entry->fts_name, ".git"))
			return !fts_set(walk, entry, FTS_SKIP);
		add(list, entry, top_length);
		return true;
	case FTS_F:
		add(list, entry, top_length);
		return true;
	case FTS_DP:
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

static int by_name(const FTSENT **a, const FTSENT **b)
{
	return strcmp((*a)->fts_name, (*b)->fts_name);
}

bool gm_load_list(const char *source, struct gm_load_list *list)
{
	FTS *walk = fts_open((char *[]){ (char *)source, NULL }, FTS_LOGICAL, by_name);
	bool ok = true;
	FTSENT *entry;

	*list = (struct gm_load_list){ 0 };
	if (!walk)
		return gm_load_fail(source, "%m");
	while (ok && (entry = fts_read(walk)))
		ok = !gm_load_signal && visit(list, walk, entry, strlen(source));
	if (ok && errno)
		ok = gm_load_fail(source, "%m");
	fts_close(walk);
	return ok;
}

void gm_load_list_free(struct gm_load_list *list)
{
	for (size_t i = 0; i < list->count; i++)
		free(list->items[i].source);
	free(list->items);
}
