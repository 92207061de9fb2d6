/* SPDX-License-Identifier: Apache-2.0 */
/* How each process holds a file, as sys/ shows it. It needs the tree's lock. */
#ifndef GM_FS_SYS_HOLDERS_H
#define GM_FS_SYS_HOLDERS_H

#include "common/hold.h"
#include "fs/tree/holder.h"

/** struct gm_holder_view - all of one process's holds on a file. @ending: see gm_peer.endings. */
struct gm_holder_view {
	pid_t pid;
	enum gm_hold_state state;
	bool recalled, ending;
};

/** gm_holder_view() - as gm_holder_list(), with the sleeping ones, and how each holds it. */
size_t gm_holder_view(struct gm_tree *tree, const struct gm_node *node,
		      struct gm_holder_view *views, size_t room);

#endif
