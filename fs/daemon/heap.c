// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/heap.h"

#include <malloc.h>

#define ARENAS 4
#define TOP_BYTES (128 << 10)
#define TOP_PAD_BYTES (32 << 10)

void gm_heap_configure(void)
{
#ifdef __GLIBC__
	/* Each arena keeps a free top, which no trim takes and which would grow to megabytes. */
	mallopt(M_ARENA_MAX, ARENAS);
	mallopt(M_TRIM_THRESHOLD, TOP_BYTES);
	mallopt(M_TOP_PAD, TOP_PAD_BYTES);
	/* Or what libfuse frees after each request is cut up for files' records, with waste. */
	mallopt(M_MXFAST, 20 * sizeof(size_t));
#endif
}

/* A trim visits every free chunk, so it is done only once half of the names have gone. */
void gm_heap_trim(struct gm_tree *tree, bool *due)
{
	bool trim = *due;

	gm_tree_lock(tree);
	*due = tree->entries <= tree->peak_entries / 2;
	if (*due)
		tree->peak_entries = tree->entries;
	gm_tree_unlock(tree);
#ifdef __GLIBC__
	if (trim)
		malloc_trim(0);
#endif
}
