// SPDX-License-Identifier: Apache-2.0
/* gpumem load: the stamp, an extended attribute that records where a copy came from. */
#include <fnmatch.h>
#include <stdlib.h>
#include <sys/xattr.h>

#include "common/fnv.h"
#include "tools/load/load.h"

/*
 * After the fields of common/stamp.h come the source's inode and ctime. Size and mtime alone would
 * confuse two checkpoints of one model from a store that resets times. A source that was open for
 * writing can change without a trace, so its copy gets a stamp that no later load will match.
 */
void gm_load_stamp_text(char stamp[GM_STAMP_SIZE], const struct gm_load_item *item)
{
	size_t used = gm_stamp_begin(stamp, &item->stat, gm_fnv(item->name));

	snprintf(stamp + used, GM_STAMP_SIZE - used, " %ju %jd.%09ld%s",
		 (uintmax_t)item->stat.st_ino, (intmax_t)item->stat.st_ctim.tv_sec,
		 item->stat.st_ctim.tv_nsec, item->has_writer ? " open" : "");
}

/* Whether a load wrote this file and nobody has since. If so, @stamp is its stamp. */
static bool read_stamp(const struct gm_load_item *old, char stamp[GM_STAMP_SIZE])
{
	ssize_t size = S_ISREG(old->stat.st_mode) ?
			       getxattr(old->source, GM_STAMP, stamp, GM_STAMP_SIZE - 1) :
			       -1;

	if (size < 0)
		return false;
	stamp[size] = '\0';
	return gm_stamp_holds(stamp, (size_t)size, &old->stat, gm_fnv(old->name));
}

bool gm_load_is_loaded(const struct gm_load_item *old)
{
	char stamp[GM_STAMP_SIZE];

	return read_stamp(old, stamp);
}

bool gm_load_is_copy(const struct gm_load_item *old, const struct gm_load_item *item)
{
	char stamp[GM_STAMP_SIZE], wanted[GM_STAMP_SIZE];

	if (S_ISDIR(item->stat.st_mode))
		return S_ISDIR(old->stat.st_mode);
	gm_load_stamp_text(wanted, item);
	return !item->has_writer && read_stamp(old, stamp) && !strcmp(stamp, wanted);
}

void gm_load_origin(const char *target, char origin[PATH_MAX])
{
	ssize_t size = getxattr(target, GM_STAMP, origin, PATH_MAX - 1);

	origin[size > 0 ? size : 0] = '\0';
}

bool gm_load_came_from(const char *target, const char *given)
{
	char real[PATH_MAX], origin[PATH_MAX];
	size_t length = strcspn(given, "@");
	const char *rest;

	gm_load_origin(target, origin);
	if (gm_load_is_hub_name(given)) /* a revision may follow the name */
		return !strncmp(origin, given, length) && strchr("@", origin[length]);
	if (!realpath(given, real) || strncmp(origin, real, strlen(real)) != 0)
		return false;
	/* For a model in a Hugging Face cache, the Python package records the snapshot's path. */
	rest = origin + strlen(real);
	return !*rest || (!fnmatch("models--*", basename(real), 0) &&
			  !fnmatch("/snapshots/*", rest, FNM_PATHNAME));
}

int gm_load_stamp_file(int fd, const struct gm_load_item *item)
{
	const struct timespec times[] = { { .tv_nsec = UTIME_OMIT }, item->stat.st_mtim };
	char stamp[GM_STAMP_SIZE];

	gm_load_stamp_text(stamp, item);
	return fsetxattr(fd, GM_STAMP, stamp, strlen(stamp), 0) ?: futimens(fd, times);
}

int gm_load_stamp_folder(const char *path, const char *given)
{
	char real[PATH_MAX];

	return realpath(given, real) ? setxattr(path, GM_STAMP, real, strlen(real), 0) : 0;
}
