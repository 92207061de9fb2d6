/* SPDX-License-Identifier: Apache-2.0 */
/* A thread for work that is asked for under a lock, and cannot be done there. */
#ifndef GM_FS_DAEMON_TASK_H
#define GM_FS_DAEMON_TASK_H

#include "common/lock.h"

/** struct gm_task - all zeros is one that has not started. */
struct gm_task {
	void (*run)(void *context);
	void *context;
	pthread_t thread;
	struct gm_mutex lock; /* taken last of all; guards the flags */
	pthread_cond_t wake;
	bool running, due;
};

/* Every task begins as this. It can be scheduled or stopped before it has been started. */
#define GM_TASK_INITIALIZER                                \
	{                                                  \
		.lock = GM_MUTEX_INITIALIZER(GM_RANK_TASK) \
	}

int gm_task_start(struct gm_task *task, void (*run)(void *context), void *context);

/** gm_task_schedule() - have it run soon, once for however many have asked. */
void gm_task_schedule(struct gm_task *task);

/** gm_task_stop() - end the thread, if there is one. Asking does nothing from then on. */
void gm_task_stop(struct gm_task *task);

#endif
