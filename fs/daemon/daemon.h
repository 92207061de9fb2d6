/* SPDX-License-Identifier: Apache-2.0 */
/* The process: going into the background, its limits and its signals. */
#ifndef GM_FS_DAEMON_DAEMON_H
#define GM_FS_DAEMON_DAEMON_H

#include <stdbool.h>

struct gm_daemon {
	int parent; /* a pipe to the process that waits for the mount, or -1 */
	int signals; /* readable once we are asked to stop */
	bool foreground;
};

/**
 * gm_daemon_start() - call it before any thread starts and before the driver is loaded, which does
 * not survive a fork. Unless in the @foreground, only a child returns: the parent exits, with 0
 * after gm_daemon_ready(), and with 1 if the child ends first.
 */
int gm_daemon_start(struct gm_daemon *daemon, bool foreground);

/**
 * gm_daemon_ready() - the mount works, served by @version. In the foreground, tell the service
 * manager. In the background, detach, the first time.
 */
void gm_daemon_ready(struct gm_daemon *daemon, const char *version);

/** gm_daemon_detach() - leave the terminal and the working directory, and use syslog. */
void gm_daemon_detach(void);

#endif
