// SPDX-License-Identifier: Apache-2.0
/* gpumem load: the stamp, an extended attribute that records where a copy came from. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>

#include "common/fnv.h"
#include "tools/load/load.h"

/*
 * On a folder, the real path that it came from. On a file, "SIZE MTIME" as we left it, a hash of
 * its name within what was loaded, and the inode and ctime of its source. Size and mtime alone
 * would confuse two checkpoints of one model from a store that resets times. The name tells our
 * file from one that was moved or copied here with its attributes, or that came with another
 * folder.
 */
#define STAMP "user.gpumem-load"
#define STAMP_SIZE 160

static int stamp_contents(char stamp[STAMP_SIZE], const struct stat *stat, const char *name)
{
	return snprintf(stamp, STAMP_SIZE, "%jd %jd.%09ld %016" PRIx64, (intmax_t)stat->st_size,
			(intmax_t)stat->st_mtim.tv_sec, stat->st_mtim.tv_nsec, gm_fnv(name));
}

static size_t stamp_item(char stamp[STAMP_SIZE], const struct gm_load_item *item)
{
	int used = stamp_contents(stamp, &item->stat, item->name);

	snprintf(stamp + used, STAMP_SIZE - (size_t)used, " %ju %jd.%09ld",
		 (uintmax_t)item->stat.st_ino, (intmax_t)item->stat.st_ctim.tv_sec,
		 item->stat.st_ctim.tv_nsec);
	return strlen(stamp);
}

/* Whether we made this file and nobody has written it since. If so, @stamp is its stamp. */
static bool is_untouched(const char *path, const struct stat *stat, const char *name,
			 char stamp[STAMP_SIZE])
{
	ssize_t size = S_ISREG(stat->st_mode) ? getxattr(path, STAMP, stamp, STAMP_SIZE - 1) : -1;
	char expected[STAMP_SIZE];

	if (size < 0)
		return false;
	stamp[size] = '\0';
	return !strncmp(stamp, expected, (size_t)stamp_contents(expected, stat, name));
}

bool gm_load_is_leftover(const char *path, const struct stat *stat, const char *name)
{
	char stamp[STAMP_SIZE];

	return is_untouched(path, stat, name, stamp);
}

bool gm_load_is_unchanged(const struct gm_load_item *item, const char *path)
{
	char stamp[STAMP_SIZE], wanted[STAMP_SIZE];
	struct stat old;

	if (lstat(path, &old))
		return false;
	if (S_ISDIR(item->stat.st_mode))
		return S_ISDIR(old.st_mode);
	stamp_item(wanted, item);
	return is_untouched(path, &old, item->name, stamp) && !strcmp(stamp, wanted);
}

bool gm_load_came_from(const char *target, const char *given)
{
	char real[PATH_MAX], stamp[PATH_MAX] = "";

	return realpath(given, real) && getxattr(target, STAMP, stamp, sizeof(stamp) - 1) > 0 &&
	       !strcmp(stamp, real);
}

int gm_load_stamp_file(int fd, const struct gm_load_item *item)
{
	const struct timespec times[] = { { .tv_nsec = UTIME_OMIT }, item->stat.st_mtim };
	char stamp[STAMP_SIZE];

	return fsetxattr(fd, STAMP, stamp, stamp_item(stamp, item), 0) ?: futimens(fd, times);
}

int gm_load_stamp_folder(const char *path, const char *given)
{
	char real[PATH_MAX];

	return realpath(given, real) ? setxattr(path, STAMP, real, strlen(real), 0) : 0;
}
