/* SPDX-License-Identifier: Apache-2.0 */
/* A thread for work that is asked for under a lock, and cannot be done there. */
#ifndef GM_FS_DAEMON_TASK_H
#define GM_FS_DAEMON_TASK_H

#include <pthread.h>
#include <stdbool.h>

/** struct gm_chore - all zeros is one that has not started. */
struct gm_chore {
	void (*run)(void *context);
	void *context;
	pthread_t thread;
	pthread_mutex_t lock; /* taken last of all; guards the flags */
	pthread_cond_t wake;
	bool running, due;
};

int gm_chore_start(struct gm_chore *chore, void (*run)(void *context), void *context);

/** gm_chore_ask() - have it run soon, once for however many have asked. */
void gm_chore_ask(struct gm_chore *chore);

/** gm_chore_stop() - end the thread, if there is one. Asking does nothing from then on. */
void gm_chore_stop(struct gm_chore *chore);

#endif
