/* SPDX-License-Identifier: Apache-2.0 */
/* Options across restarts. A list is text as it follows -o. These functions log why they fail. */
#ifndef GM_FS_SUPERVISE_CHANGES_H
#define GM_FS_SUPERVISE_CHANGES_H

#include "fs/daemon/options.h"

/**
 * gm_changes_list() - a command line's options, with paths that need no working directory.
 * @is_takeover: leave out what only tells how to find the mount
 *
 * Return: a list for the caller to free, or NULL.
 */
char *gm_changes_list(const struct gm_options *options, bool is_takeover);

/**
 * struct gm_merged - a daemon's options: its predecessor's, with the changes asked of this restart.
 * @list: the same as a list, which names no option twice
 * @live: those of the changes that sys/options could make, as it would be told; or NULL
 * @resizes: size= is among the changes
 */
struct gm_merged {
	struct gm_options options;
	char *list, *live;
	bool resizes;
};

/** gm_changes_merge() - @before is NULL for a new mount. Free @merged whatever this returns. */
int gm_changes_merge(struct gm_merged *merged, const char *before, const char *changes,
		     const char *mountpoint);
void gm_changes_free(struct gm_merged *merged);

#endif
