/* SPDX-License-Identifier: Apache-2.0 */
/* gpumem top: top.c keeps this up to date and takes the keys, and top_draw.c shows it. */
#ifndef GM_TOOLS_CMD_TOP_H
#define GM_TOOLS_CMD_TOP_H

#include "tools/cmd/files.h"

/** struct gm_top_device - the rates are in bytes a second. */
struct gm_top_device {
	struct gm_usage usage;
	uint64_t in_rate, out_rate;
};

/**
 * struct gm_top - what is on the screen.
 * @rows: the files, in the listing's order
 * @first: the row at the top of the screen
 * @page: how many rows fit
 * @message: if not NULL, it takes the place of the keys' help
 */
struct gm_top {
	struct gm_target *target;
	struct gm_listing listing;
	struct gm_top_device *devices;
	struct gm_files files;
	const void **rows;
	size_t selected, first, page;
	uint64_t delay_ms, read_at_ms;
	char *message;
};

/** gm_top_colours() - set the colours up, once curses has started. */
void gm_top_colours(void);

/** gm_top_draw() - also scrolls so that the selected row is in view. */
void gm_top_draw(struct gm_top *top);

/** gm_top_sort_next() - sort by the shown column that is @step places to the right. */
void gm_top_sort_next(struct gm_top *top, int step);

#endif
