// SPDX-License-Identifier: Apache-2.0
/* gpumem load: threads that share one job. */
#include <pthread.h>

#include "tools/load/load.h"

struct member {
	void (*work)(void *context, unsigned int thread);
	void *context;
	unsigned int number;
	pthread_t thread;
};

static void *run(void *data)
{
	const struct member *member = data;

	member->work(member->context, member->number);
	return NULL;
}

bool gm_load_crew(unsigned int count, void (*work)(void *context, unsigned int thread),
		  void *context)
{
	struct member members[GM_LOAD_MAX_JOBS];
	unsigned int started = 1;

	/* This thread works too, so a thread that cannot be started costs only speed. */
	for (; started < count; started++) {
		members[started] = (struct member){ work, context, .number = started };
		if (pthread_create(&members[started].thread, NULL, run, &members[started]))
			break;
	}
	work(context, 0);
	while (--started)
		pthread_join(members[started].thread, NULL);
	return !gm_load_failed && !gm_load_signal;
}
