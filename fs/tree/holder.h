/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Which processes hold which files. The records lie in one search tree beside the nodes, so a file
 * that nobody holds costs nothing. Every function needs the tree's lock.
 */
#ifndef GM_FS_TREE_HOLDER_H
#define GM_FS_TREE_HOLDER_H

#include "fs/tree/node.h"

enum gm_hold {
	GM_HOLD_OPEN,
	GM_HOLD_SET, /* a member of a working set */
	GM_HOLD_ATTACH,
	GM_HOLD_LEASE,
};

/**
 * struct gm_holder - one hold. Zero it, and set @kind and @peer, before adding it.
 * @node: valid unless @asleep
 * @peer: of an attachment: the process that deleting may end, or NULL
 * @asleep: a released attachment. It is listed, but does not keep its file alive.
 */
struct gm_holder {
	RB_ENTRY(gm_holder) link;
	struct gm_node *node;
	struct gm_peer *peer;
	uint64_t ino;
	pid_t pid;
	enum gm_hold kind;
	bool asleep;
};

/** gm_holder_add() - gm_node_open() in a process's name; it may be asleep. Return: 0 or -ESTALE. */
int gm_holder_add(struct gm_tree *tree, struct gm_holder *holder, struct gm_node *node, pid_t pid);
void gm_holder_remove(struct gm_tree *tree, struct gm_holder *holder);

/** gm_holder_sleep() - let go of the file, but stay listed until gm_holder_forget(). */
void gm_holder_sleep(struct gm_tree *tree, struct gm_holder *holder);

/** gm_holder_forget() - unlist it if it is asleep. */
void gm_holder_forget(struct gm_tree *tree, struct gm_holder *holder);

/** gm_holder_first() - the first of the holders of the node @ino, by pid, from @pid on; or NULL. */
struct gm_holder *gm_holder_first(struct gm_tree *tree, uint64_t ino, pid_t pid);
struct gm_holder *gm_holder_next(struct gm_holder *holder);

/** gm_holder_list() - up to @room of the processes that keep @node alive. Return: how many. */
size_t gm_holder_list(struct gm_tree *tree, struct gm_node *node, pid_t *pids, size_t room);

#endif
