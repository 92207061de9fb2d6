/* SPDX-License-Identifier: Apache-2.0 */
/* Threads that work in the background. */
#ifndef GM_COMMON_THREAD_H
#define GM_COMMON_THREAD_H

#include <pthread.h>
#include <signal.h>

/** gm_thread_start() - start one that none of the program's signals reach. Return: 0 or -errno. */
static inline int gm_thread_start(pthread_t *thread, void *(*run)(void *), void *argument)
{
	sigset_t all, usual;
	int err;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &usual);
	err = pthread_create(thread, NULL, run, argument);
	pthread_sigmask(SIG_SETMASK, &usual, NULL);
	return -err;
}

#endif
