/* SPDX-License-Identifier: Apache-2.0 */
/* A daemon, as a child process of the supervisor. */
#ifndef GM_FS_SUPERVISE_CHILD_H
#define GM_FS_SUPERVISE_CHILD_H

#include <stdbool.h>
#include <sys/types.h>

/**
 * struct gm_child - there is none while @pid is 0.
 * @dying: its channel has closed, or its guard has said so
 * @exited: it has been reaped, and @status is that of wait()
 */
struct gm_child {
	pid_t pid;
	int channel, status;
	bool dying, exited;
};

/**
 * gm_child_start() - run the executable that is open as @program, or failing that the one at @path.
 * The child dies with us. If it cannot be run, it says so with GM_SV_FAILED.
 */
int gm_child_start(struct gm_child *child, int program, const char *path, const char *mountpoint);

/** gm_child_signal() - send SIGSTOP, SIGKILL or 0, and wait until its threads do no more. */
void gm_child_signal(struct gm_child *child, int signal);

/** gm_child_forget() - after SIGKILL: dismiss its guard, and close its channel. */
void gm_child_forget(struct gm_child *child);

/** gm_child_fate() - how it ended, as in "the daemon ...". The text lasts until the next call. */
const char *gm_child_fate(const struct gm_child *child);

#endif
