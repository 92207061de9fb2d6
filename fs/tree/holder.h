/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Which processes keep which files alive. The records lie in one search tree beside the nodes, so a
 * file that nobody holds costs nothing. Every function needs the tree's lock.
 */
#ifndef GM_FS_TREE_HOLDER_H
#define GM_FS_TREE_HOLDER_H

#include "fs/tree/node.h"

/** struct gm_holder - an open file, an attach, or a member of a working set. */
struct gm_holder {
	RB_ENTRY(gm_holder) link;
	struct gm_node *node;
	pid_t pid;
};

/** gm_holder_add() - gm_node_open() in a process's name. Return: 0 or -ESTALE. */
int gm_holder_add(struct gm_tree *tree, struct gm_holder *holder, struct gm_node *node, pid_t pid);
void gm_holder_remove(struct gm_tree *tree, struct gm_holder *holder);

/** gm_holder_list() - up to @room of the node's holders, each once. Return: how many. */
size_t gm_holder_list(struct gm_tree *tree, struct gm_node *node, pid_t *pids, size_t room);

#endif
