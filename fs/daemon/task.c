// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/task.h"

static void *work(void *context)
{
	struct gm_chore *chore = context;

	pthread_mutex_lock(&chore->lock);
	while (chore->running) {
		if (!chore->due) {
			pthread_cond_wait(&chore->wake, &chore->lock);
			continue;
		}
		chore->due = false;
		pthread_mutex_unlock(&chore->lock);
		chore->run(chore->context);
		pthread_mutex_lock(&chore->lock);
	}
	pthread_mutex_unlock(&chore->lock);
	return NULL;
}

int gm_chore_start(struct gm_chore *chore, void (*run)(void *context), void *context)
{
	int err;

	chore->run = run;
	chore->context = context;
	chore->running = true;
	err = -pthread_create(&chore->thread, NULL, work, chore);
	if (err)
		chore->running = false;
	return err;
}

void gm_chore_ask(struct gm_chore *chore)
{
	pthread_mutex_lock(&chore->lock);
	chore->due = true;
	pthread_cond_signal(&chore->wake);
	pthread_mutex_unlock(&chore->lock);
}

void gm_chore_stop(struct gm_chore *chore)
{
	bool running;

	pthread_mutex_lock(&chore->lock);
	running = chore->running;
	chore->running = false;
	pthread_cond_signal(&chore->wake);
	pthread_mutex_unlock(&chore->lock);
	if (running)
		pthread_join(chore->thread, NULL);
}
