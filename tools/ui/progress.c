// SPDX-License-Identifier: Apache-2.0
#include "tools/ui/progress.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/clock.h"
#include "include/gpumem_ioctl.h"
#include "tools/ui/text.h"

#define TICKS_PER_SECOND 4

static struct {
	const struct gm_target *target;
	uint64_t moved_before;
	pthread_t thread;
	bool running;
	pthread_mutex_t lock; /* guards the rest */
	pthread_cond_t wake;
	bool stopping;
	char task[512];
} progress = { .lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER };

/* Failures are left to the work itself to report. */
static uint64_t bytes_moved(void)
{
	uint64_t bytes = 0;

	for (unsigned int i = progress.target->first; i < progress.target->end; i++) {
		struct gpumem_ioc_device device = { .device = i };

		if (!gm_target_ioctl(progress.target, GPUMEM_IOC_DEVICE, &device))
			bytes += device.swap_in_bytes + device.swap_out_bytes;
	}
	return bytes;
}

static void draw(uint64_t ticks)
{
	uint64_t moved = bytes_moved();
	char *line;

	moved = moved > progress.moved_before ? moved - progress.moved_before : 0;
	line = gm_format("%s: %s moved in %s, %s/s", progress.task, gm_brief_size(moved).text,
			 gm_brief_time(ticks * 1000 / TICKS_PER_SECOND).text,
			 gm_brief_size(moved * TICKS_PER_SECOND / ticks).text);
	gm_text_status(line);
	free(line);
}

static void *watch(void *unused)
{
	uint64_t began = gm_now_ns();

	pthread_mutex_lock(&progress.lock);
	for (uint64_t ticks = 1; !progress.stopping; ticks++) {
		struct timespec due =
			gm_timespec(began + ticks * GM_NS_PER_SECOND / TICKS_PER_SECOND);

		while (!progress.stopping && !pthread_cond_clockwait(&progress.wake, &progress.lock,
								     CLOCK_MONOTONIC, &due))
			;
		if (!progress.stopping)
			draw(ticks);
	}
	pthread_mutex_unlock(&progress.lock);
	return unused;
}

void gm_progress_start(const struct gm_target *target)
{
	if (!isatty(STDERR_FILENO))
		return;
	progress.target = target;
	progress.moved_before = bytes_moved();
	progress.stopping = false;
	progress.running = !pthread_create(&progress.thread, NULL, watch, NULL);
}

void gm_progress_say(const char *format, ...)
{
	va_list args;

	va_start(args, format);
	pthread_mutex_lock(&progress.lock);
	vsnprintf(progress.task, sizeof(progress.task), format, args);
	pthread_mutex_unlock(&progress.lock);
	va_end(args);
}

void gm_progress_stop(void)
{
	if (!progress.running)
		return;
	pthread_mutex_lock(&progress.lock);
	progress.stopping = true;
	pthread_cond_signal(&progress.wake);
	pthread_mutex_unlock(&progress.lock);
	pthread_join(progress.thread, NULL);
	progress.running = false;
	gm_text_status(NULL);
}
