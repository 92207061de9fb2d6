/* SPDX-License-Identifier: Apache-2.0 */
/* How a process holds a file, in the words of sys/devN/allocations and of the listings. */
#ifndef GM_COMMON_HOLD_H
#define GM_COMMON_HOLD_H

/* A process that holds a file in several ways is shown with the one that comes first here. */
enum gm_hold_state {
	GM_HELD_OVERDUE, /* a lease that is still mapped recall= after its recall */
	GM_HELD_ATTACHED,
	GM_HELD_SET,
	GM_HELD_IN_USE, /* this and the next four are leases */
	GM_HELD_PAUSED, /* not mapped, and kept so by gpumem pause */
	GM_HELD_WAITING,
	GM_HELD_IDLE,
	GM_HELD_SWAPPED,
	GM_HELD_OPEN,
	GM_HELD_SLEEPING, /* a released attachment, which does not keep the file alive */
	GM_HELD_STATES
};

static inline const char *gm_hold_name(enum gm_hold_state state)
{
	static const char *const names[GM_HELD_STATES] = {
		[GM_HELD_OVERDUE] = "overdue",	 [GM_HELD_ATTACHED] = "attached",
		[GM_HELD_SET] = "working-set",	 [GM_HELD_IN_USE] = "in-use",
		[GM_HELD_WAITING] = "waiting",	 [GM_HELD_IDLE] = "idle",
		[GM_HELD_SWAPPED] = "swapped",	 [GM_HELD_OPEN] = "open",
		[GM_HELD_SLEEPING] = "sleeping", [GM_HELD_PAUSED] = "paused",
	};

	return names[state];
}

#endif
