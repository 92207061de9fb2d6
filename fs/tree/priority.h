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

/* The rest need the tree's lock. */

/** gm_priority_set() - of @node, and of the copies that were derived from it. */
void gm_priority_set(struct gm_tree *tree, struct gm_node *node, int priority);

/** gm_priority_follow() - give a derived @copy that of @source, since it is leased in its place. */
void gm_priority_follow(struct gm_tree *tree, struct gm_node *copy, const struct gm_node *source);

/**
 * gm_priority_publish() - @node, a temporary, has moved to @dir, in the place of @old or NULL.
 *
 * Whatever in it has priority 0 gets that of what it replaces, or else that of its directory. Its
 * maker could not set one above 0.
 */
void gm_priority_publish(struct gm_tree *tree, struct gm_node *node, const struct gm_node *old,
			 const struct gm_node *dir);

#endif
