// SPDX-License-Identifier: Apache-2.0
/*
 * Freeing in stream order. An event marks each buffer's place in its stream, and a thread that
 * lives only while something waits polls them all. To sleep on one event would let a slow stream
 * hold up the rest, and a host function is skipped after an error and may not call the driver.
 */
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "lib/internal.h"

#define FIRST_PAUSE_US 50
#define LAST_PAUSE_US 4000

/* A forked child has neither the thread nor a driver that works, so it starts with none waiting. */
static void lock_list(struct gpumem *mount)
{
	gm_process_lock();
	if (mount->deferred.epoch == gm_process_epoch())
		return;
	TAILQ_INIT(&mount->deferred.buffers);
	mount->deferred.epoch = gm_process_epoch();
	mount->deferred.bytes = 0;
	mount->deferred.running = false;
}

/* After an error the stream's work is skipped, so that too is the end of the wait. */
static bool is_due(const struct gpumem_buffer *buffer)
{
	return buffer->card->driver->cuEventQuery(buffer->event) != CUDA_ERROR_NOT_READY;
}

static void destroy_event(struct gpumem_buffer *buffer)
{
	const struct gm_card *card = buffer->card;

	if (card->driver->cuCtxPushCurrent_v2(card->context))
		return;
	card->driver->cuEventDestroy_v2(buffer->event);
	gm_card_leave(card);
}

/* With the lock, which it drops meanwhile: others only append. Return: whether it freed any. */
static bool free_due(struct gpumem *mount)
{
	struct gpumem_buffer *buffer = TAILQ_FIRST(&mount->deferred.buffers), *next;
	bool progress = false;

	for (; buffer; buffer = next) {
		uint64_t bytes = buffer->mapped;
		bool due;

		gm_process_unlock();
		due = is_due(buffer);
		gm_process_lock();
		next = TAILQ_NEXT(buffer, deferred);
		if (!due)
			continue;
		TAILQ_REMOVE(&mount->deferred.buffers, buffer, deferred);
		gm_process_unlock();
		destroy_event(buffer);
		gm_attachment_end(buffer, GPUMEM_IOC_FINALIZE);
		gm_process_lock();
		mount->deferred.bytes -= bytes;
		gm_process_wake();
		progress = true;
	}
	return progress;
}

static void *work(void *data)
{
	struct gpumem *mount = data;
	unsigned int pause = FIRST_PAUSE_US;
	bool last;

	pthread_setname_np(pthread_self(), "gpumem-free");
	gm_process_lock();
	while (!TAILQ_EMPTY(&mount->deferred.buffers)) {
		if (free_due(mount)) {
			pause = FIRST_PAUSE_US;
			continue;
		}
		gm_process_unlock();
		usleep(pause);
		pause = pause < LAST_PAUSE_US / 2 ? pause * 2 : LAST_PAUSE_US;
		gm_process_lock();
	}
	/* The reference goes before the news, so that gpumem_close() has the last one. */
	last = mount->refs == 1;
	mount->refs -= !last;
	mount->deferred.running = false;
	gm_process_wake();
	gm_process_unlock();
	if (last)
		gm_mount_put(mount);
	return NULL;
}

/* With the lock. The program's signals are not for our thread. */
static int start_thread(struct gpumem *mount)
{
	sigset_t all, usual;
	pthread_t thread;
	int err;

	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &usual);
	err = -pthread_create(&thread, NULL, work, mount);
	pthread_sigmask(SIG_SETMASK, &usual, NULL);
	if (err)
		return err;
	pthread_detach(thread);
	mount->refs++;
	mount->deferred.running = true;
	return 0;
}

static int enqueue(struct gpumem_buffer *buffer)
{
	struct gpumem *mount = buffer->mount;
	int err = 0;

	lock_list(mount);
	while (mount->deferred.bytes &&
	       mount->deferred.bytes + buffer->mapped > mount->deferred.limit)
		gm_process_wait();
	if (!mount->deferred.running)
		err = gm_error(start_thread(mount), buffer->name);
	if (!err) {
		mount->deferred.bytes += buffer->mapped;
		TAILQ_INSERT_TAIL(&mount->deferred.buffers, buffer, deferred);
	}
	gm_process_unlock();
	return err;
}

static int mark(struct gpumem_buffer *buffer, CUstream stream)
{
	const struct gm_driver *driver = buffer->card->driver;
	int err = gm_card_enter(buffer->card, buffer->name);

	if (err)
		return err;
	err = GM_CUDA(driver, buffer->name, cuEventCreate, &buffer->event, CU_EVENT_DISABLE_TIMING);
	if (err)
		goto leave;
	err = GM_CUDA(driver, buffer->name, cuEventRecord, buffer->event, stream);
	if (err)
		driver->cuEventDestroy_v2(buffer->event);
leave:
	gm_card_leave(buffer->card);
	return err;
}

int gpumem_free_async(struct gpumem_buffer *buffer, void *stream)
{
	int err = gm_process_check(buffer->session->epoch, buffer->name) ?: mark(buffer, stream);

	if (err)
		return err;
	err = enqueue(buffer);
	if (err)
		destroy_event(buffer);
	return err;
}

void gpumem_set_free_limit(struct gpumem *mount, uint64_t bytes)
{
	gm_process_lock();
	mount->deferred.limit = bytes;
	gm_process_wake();
	gm_process_unlock();
}

void gpumem_flush(struct gpumem *mount)
{
	lock_list(mount);
	while (mount->deferred.running)
		gm_process_wait();
	gm_process_unlock();
}
