// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/signals.h"

#include <unistd.h>

#include "fs/daemon/process.h"

#define INTERVAL_MICROSECONDS 100000

static void cancel_signalled(struct gm_signals *signals)
{
	struct gm_interrupted *request;

	LIST_FOREACH(request, &signals->watched, link)
		if (gm_process_is_signalled(request->thread))
			gm_op_cancel(signals->core, request->op);
}

static void watch(void *context)
{
	struct gm_signals *signals = context;

	for (bool more = true; more;) {
		usleep(INTERVAL_MICROSECONDS);
		gm_mutex_lock(&signals->lock);
		cancel_signalled(signals);
		more = !LIST_EMPTY(&signals->watched);
		gm_mutex_unlock(&signals->lock);
	}
}

void gm_signals_init(struct gm_signals *signals, struct gm_core *core)
{
	*signals = (struct gm_signals){ .core = core,
					.lock = GM_MUTEX_INITIALIZER(GM_RANK_SIGNALS),
					.watcher = GM_TASK_INITIALIZER };
}

void gm_signals_stop(struct gm_signals *signals)
{
	gm_task_stop(&signals->watcher);
}

void gm_signals_watch(struct gm_signals *signals, struct gm_interrupted *request)
{
	bool signalled = gm_process_is_signalled(request->thread);

	gm_mutex_lock(&signals->lock);
	if (!signalled && !signals->started)
		signals->started = !gm_task_start(&signals->watcher, watch, signals);
	if (signalled || !signals->started) {
		gm_op_cancel(signals->core, request->op);
	} else if (!request->watched) {
		request->watched = true;
		LIST_INSERT_HEAD(&signals->watched, request, link);
		gm_task_schedule(&signals->watcher);
	}
	gm_mutex_unlock(&signals->lock);
}

void gm_signals_unwatch(struct gm_signals *signals, struct gm_interrupted *request)
{
	if (!request->watched)
		return;
	gm_mutex_lock(&signals->lock);
	LIST_REMOVE(request, link);
	request->watched = false;
	gm_mutex_unlock(&signals->lock);
}
