// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/task.h"

static void *work(void *context)
{
	struct gm_task *task = context;

	gm_mutex_lock(&task->lock);
	while (task->running) {
		if (!task->due) {
			gm_cond_wait(&task->wake, &task->lock);
			continue;
		}
		task->due = false;
		gm_mutex_unlock(&task->lock);
		task->run(task->context);
		gm_mutex_lock(&task->lock);
	}
	gm_mutex_unlock(&task->lock);
	return NULL;
}

int gm_task_start(struct gm_task *task, void (*run)(void *context), void *context)
{
	int err;

	task->run = run;
	task->context = context;
	task->running = true;
	err = -pthread_create(&task->thread, NULL, work, task);
	if (err)
		task->running = false;
	return err;
}

void gm_task_schedule(struct gm_task *task)
{
	gm_mutex_lock(&task->lock);
	task->due = true;
	pthread_cond_signal(&task->wake);
	gm_mutex_unlock(&task->lock);
}

bool gm_task_sleep(struct gm_task *task, uint64_t ns)
{
	bool running;

	gm_mutex_lock(&task->lock);
	while (task->running && gm_cond_wait_until(&task->wake, &task->lock, ns))
		continue;
	running = task->running;
	gm_mutex_unlock(&task->lock);
	return running;
}

void gm_task_stop(struct gm_task *task)
{
	bool running;

	gm_mutex_lock(&task->lock);
	running = task->running;
	task->running = false;
	pthread_cond_signal(&task->wake);
	gm_mutex_unlock(&task->lock);
	if (running)
		pthread_join(task->thread, NULL);
}
