/* SPDX-License-Identifier: Apache-2.0 */
/* Threads that work in the background. */
#ifndef GM_COMMON_THREAD_H
#define GM_COMMON_THREAD_H

#include <pthread.h>
#include <signal.h>

/** gm_thread_start() - start a thread with all signals blocked. Return: 0 or -errno. */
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

/** gm_thread_start_lean() - start a thread with a 1 MiB stack. Return: 0 or -errno. */
static inline int gm_thread_start_lean(pthread_t *thread, void *(*run)(void *), void *argument)
{
	pthread_attr_t attr;
	int err;

	pthread_attr_init(&attr);
	pthread_attr_setstacksize(&attr, 1u << 20); /* the CUDA driver uses this stack too */
	err = pthread_create(thread, &attr, run, argument);
	pthread_attr_destroy(&attr);
	return -err;
}

#endif
