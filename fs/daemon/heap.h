/* SPDX-License-Identifier: Apache-2.0 */
/* Giving the daemon's heap back to the system, which malloc() does only at its very end. */
#ifndef GM_FS_DAEMON_HEAP_H
#define GM_FS_DAEMON_HEAP_H

#include "fs/tree/node.h"

/* Longer than the core keeps idle memory, and its records of that. */
#define GM_HEAP_TRIM_MS 2000

/** gm_heap_configure() - call it before there are threads. */
void gm_heap_configure(void);

/** gm_heap_trim() - call it every GM_HEAP_TRIM_MS. @due: false at first; its own from then on. */
void gm_heap_trim(struct gm_tree *tree, bool *due);

#endif
