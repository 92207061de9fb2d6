/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Deciding which interrupts end a request.
 *
 * The kernel interrupts a request for anything that wakes its caller, a stop signal or a debugger
 * too, and FUSE has no way to have a call restarted. So a request goes on waiting unless the caller
 * has a signal to handle or to die of. The kernel interrupts only once, so from then on a thread
 * looks for such a signal ten times a second.
 */
#ifndef GM_FS_FUSE_SIGNALS_H
#define GM_FS_FUSE_SIGNALS_H

#include <sys/queue.h>

#include "core/core.h"
#include "fs/daemon/task.h"

/** struct gm_interrupted - a request of @thread that has been interrupted. */
struct gm_interrupted {
	struct gm_op *op;
	pid_t thread;
	bool watched;
	LIST_ENTRY(gm_interrupted) link;
};

struct gm_signals {
	struct gm_core *core;
	struct gm_mutex lock;
	LIST_HEAD(, gm_interrupted) watched;
	struct gm_task watcher;
	bool started; /* which it is when it is first needed */
};

void gm_signals_init(struct gm_signals *signals, struct gm_core *core);

/** gm_signals_stop() - once no request runs. */
void gm_signals_stop(struct gm_signals *signals);

/** gm_signals_watch() - cancel @request now, or once its caller has a signal that calls for it. */
void gm_signals_watch(struct gm_signals *signals, struct gm_interrupted *request);

/** gm_signals_unwatch() - before the request's op ends, whether it was interrupted or not. */
void gm_signals_unwatch(struct gm_signals *signals, struct gm_interrupted *request);

#endif
