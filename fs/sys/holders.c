// SPDX-License-Identifier: Apache-2.0
#include "fs/sys/holders.h"

#include <sys/param.h>

#include "fs/attach/lease.h"
#include "fs/daemon/peer.h"

#define VIEWED_MOST 64 /* holders of one process, which bounds how long a listing has the lock */

static enum gm_hold_state lease_state(const struct gm_lease_stat *stat)
{
	static const enum gm_hold_state states[] = {
		[GM_LEASE_UNMAPPED] = GM_HELD_SWAPPED,
		[GM_LEASE_WAITING] = GM_HELD_WAITING,
		[GM_LEASE_IDLE] = GM_HELD_IDLE,
		[GM_LEASE_IN_USE] = GM_HELD_IN_USE,
	};

	if (stat->paused && !stat->mapped)
		return GM_HELD_PAUSED;
	return stat->overdue ? GM_HELD_OVERDUE : states[stat->state];
}

static void add_to_view(const struct gm_holder *holder, struct gm_holder_view *view)
{
	static const enum gm_hold_state states[] = {
		[GM_HOLD_OPEN] = GM_HELD_OPEN,
		[GM_HOLD_SET] = GM_HELD_SET,
		[GM_HOLD_ATTACH] = GM_HELD_ATTACHED,
		[GM_HOLD_LEASE] = GM_HELD_SWAPPED,
	};
	enum gm_hold_state state = holder->asleep ? GM_HELD_SLEEPING : states[holder->kind];
	struct gm_lease *lease = gm_holder_lease(holder);

	if (lease) {
		struct gm_lease_stat stat;

		gm_lease_stat(lease, &stat);
		state = lease_state(&stat);
		view->recalled |= stat.mapped && stat.recalled;
	}
	view->state = MIN(view->state, state);
	view->ending |= holder->peer && holder->peer->endings;
}

size_t gm_holder_view(struct gm_tree *tree, const struct gm_node *node,
		      struct gm_holder_view *views, size_t room)
{
	struct gm_holder *holder;
	size_t count = 0;

	for (pid_t pid = 0; count < room && (holder = gm_holder_first(tree, node->ino, pid + 1));
	     count++) {
		pid = holder->pid;
		views[count] = (struct gm_holder_view){ pid, .state = GM_HELD_SLEEPING };
		for (int i = 0; i < VIEWED_MOST && holder && holder->pid == pid; i++) {
			add_to_view(holder, &views[count]);
			holder = gm_holder_next(holder);
		}
	}
	return count;
}
