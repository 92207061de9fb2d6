// SPDX-License-Identifier: Apache-2.0
/* gpumem load: running one function on several worker threads. */
#include <pthread.h>

#include "tools/load/load.h"

struct worker {
	void (*work)(void *context, unsigned int thread);
	void *context;
	unsigned int number;
	pthread_t thread;
};

static void *run(void *data)
{
	const struct worker *worker = data;

	worker->work(worker->context, worker->number);
	return NULL;
}

bool gm_load_run_workers(unsigned int count, void (*work)(void *context, unsigned int thread),
			 void *context)
{
	struct worker workers[GM_LOAD_MAX_JOBS];
	unsigned int started = 1;

	/* This thread works too, so a thread that cannot be started costs only speed. */
	for (; started < count; started++) {
		workers[started] = (struct worker){ work, context, .number = started };
		if (pthread_create(&workers[started].thread, NULL, run, &workers[started]))
			break;
	}
	work(context, 0);
	while (--started)
		pthread_join(workers[started].thread, NULL);
	return !gm_load_failed && !gm_load_signal;
}
