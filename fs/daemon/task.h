/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A background task: a thread that does work which is requested under a lock but cannot run there.
 */
#ifndef GM_FS_DAEMON_TASK_H
#define GM_FS_DAEMON_TASK_H

#include "common/lock.h"

/** struct gm_task - @due: it has been scheduled since it last began to run. */
struct gm_task {
	void (*run)(void *context);
	void *context;
	pthread_t thread;
	struct gm_mutex lock; /* guards the flags */
	pthread_cond_t wake;
	bool running, due;
};

/* Every task begins as this. It can be scheduled or stopped before it has been started. */
#define GM_TASK_INITIALIZER                                \
	{                                                  \
		.lock = GM_MUTEX_INITIALIZER(GM_RANK_TASK) \
	}

int gm_task_start(struct gm_task *task, void (*run)(void *context), void *context);

/** gm_task_schedule() - run it soon. Several requests may be served by one run. */
void gm_task_schedule(struct gm_task *task);

/** gm_task_sleep() - in the task, wait until gm_now_ns() is @ns. Return: false if stopped. */
bool gm_task_sleep(struct gm_task *task, uint64_t ns);

/** gm_task_stop() - end the thread, if there is one. Scheduling does nothing from then on. */
void gm_task_stop(struct gm_task *task);

#endif
