/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The stamp: an extended attribute that "gpumem load" puts on what it makes. Archives keep stamps,
 * so their format must stay as it is.
 *
 * On a folder it names the source. On a file it begins with "SIZE MTIME HASH": the size and the
 * modification time that the load gave the file, and a hash of its path within the loaded folder,
 * such as "/unet/config.json". The hash tells a loaded file from one that was moved or copied there
 * with its attributes.
 */
#ifndef GM_COMMON_STAMP_H
#define GM_COMMON_STAMP_H

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define GM_STAMP "user.gpumem-load"
#define GM_STAMP_SIZE 160 /* enough for any file's */

/** gm_stamp_begin() - write the first three fields of a file's stamp. Return: their length. */
static inline size_t gm_stamp_begin(char stamp[GM_STAMP_SIZE], const struct stat *st, uint64_t hash)
{
	return (size_t)snprintf(stamp, GM_STAMP_SIZE, "%jd %jd.%09ld %016" PRIx64,
				(intmax_t)st->st_size, (intmax_t)st->st_mtim.tv_sec,
				st->st_mtim.tv_nsec, hash);
}

/** gm_stamp_holds() - whether a load wrote this file at this path, and nobody has since. */
static inline bool gm_stamp_holds(const char *stamp, size_t size, const struct stat *st,
				  uint64_t hash)
{
	char expected[GM_STAMP_SIZE];
	size_t length = gm_stamp_begin(expected, st, hash);

	return size >= length && !memcmp(stamp, expected, length);
}

#endif
