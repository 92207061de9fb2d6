/* SPDX-License-Identifier: Apache-2.0 */
/* uthash, set to report a failed allocation instead of exiting. Include this in its place. */
#ifndef GM_FS_DAEMON_HASH_H
#define GM_FS_DAEMON_HASH_H

#define HASH_NONFATAL_OOM 1
#include <uthash.h>

/** GM_HASH_ADD() - add @item, whose handle is called hh, under its member @key. Return: success. */
#define GM_HASH_ADD(table, key, item)                                \
	({                                                           \
		HASH_ADD(hh, table, key, sizeof((item)->key), item); \
		(item)->hh.tbl != NULL;                              \
	})

#endif
