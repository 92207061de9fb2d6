/* SPDX-License-Identifier: Apache-2.0 */
/*
 * user.gpumem.priority: who gets room first. A node starts with its directory's. A request for
 * several files has the lowest of theirs, so that a shared file cannot lift a user's own.
 */
#ifndef GM_FS_TREE_PRIORITY_H
#define GM_FS_TREE_PRIORITY_H

#include "fs/tree/node.h"

#define GM_PRIORITY_MOST 100 /* and its negative is the least */

/** gm_node_priority() - it needs no lock. */
static inline int gm_node_priority(const struct gm_node *node)
{
	return node->priority;
}

#endif
