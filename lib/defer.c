// SPDX-License-Identifier: Apache-2.0
/*
 * Detaching a buffer once the GPU has finished with it. Unmapping memory that is still in use is
 * fatal to the program's context. So if the wait for the GPU fails, the buffer is "stranded": it
 * stays mapped until a later wait succeeds.
 *
 * gpumem_free_async() records an event in the buffer's stream. One thread, which runs only while
 * frees are pending, polls all of those events. Blocking on one event would let a slow stream delay
 * the others. A host function would not do either: it is skipped after an error, and may not call
 * the driver.
 */
#include <pthread.h>
#include <unistd.h>

#include "common/thread.h"
#include "lib/internal.h"

#define FIRST_PAUSE_US 50
#define LAST_PAUSE_US 4000

/* A forked child has no polling thread and no working driver, so it drops the pending frees. */
static void lock_list(struct gpumem *mount)
{
	gm_process_lock();
	if (mount->deferred.epoch == gm_process_epoch())
		return;
	TAILQ_INIT(&mount->deferred.buffers);
	SLIST_INIT(&mount->deferred.stranded);
	mount->deferred.epoch = gm_process_epoch();
	mount->deferred.bytes = 0;
	mount->deferred.running = false;
}

static CUresult wait_for_gpus(const struct gpumem_buffer *buffer)
{
	const struct gm_card *synced = NULL;

	if (!buffer->mapped || buffer->session->epoch != gm_process_epoch())
		return CUDA_SUCCESS;
	return gm_mapping_wait(buffer, &synced);
}

/* After a sticky error the driver skips all queued work, so there is nothing left to wait for. */
static bool is_over(CUresult waited)
{
	return !waited || gm_driver_sticky(waited);
}

static void end_or_strand(struct gpumem_buffer *buffer, CUresult waited)
{
	if (is_over(waited)) {
		gm_attachment_end(buffer, buffer->disposal);
		return;
	}
	lock_list(buffer->mount);
	SLIST_INSERT_HEAD(&buffer->mount->deferred.stranded, buffer, stranded);
	gm_process_unlock();
}

static void retry_stranded(struct gpumem *mount)
{
	struct gpumem_buffer *buffer, *next;

	lock_list(mount);
	buffer = SLIST_FIRST(&mount->deferred.stranded);
	SLIST_INIT(&mount->deferred.stranded);
	gm_process_unlock();
	for (; buffer; buffer = next) {
		next = SLIST_NEXT(buffer, stranded);
		end_or_strand(buffer, wait_for_gpus(buffer));
	}
}

int gpumem_detach(struct gpumem_buffer *buffer)
{
	CUresult waited;
	int err;

	if (!buffer)
		return 0;
	gm_process_lock();
	gm_lease_withdraw(buffer);
	gm_process_unlock();
	waited = wait_for_gpus(buffer);
	if (!waited && buffer->mapped)
		retry_stranded(buffer->mount);
	err = gm_cuda_check(buffer->card->driver, buffer->name, "cuCtxSynchronize", waited);
	buffer->disposal = GPUMEM_IOC_RELEASE;
	end_or_strand(buffer, waited);
	return err;
}

static CUresult query_event(const struct gpumem_buffer *buffer)
{
	CUresult code = gm_card_push(buffer->card);

	if (code)
		return code;
	code = buffer->card->driver->cuEventQuery(buffer->event);
	gm_card_leave(buffer->card);
	return code;
}

static void destroy_event(struct gpumem_buffer *buffer)
{
	const struct gm_card *card = buffer->card;

	if (gm_card_push(card))
		return;
	card->driver->cuEventDestroy_v2(buffer->event);
	gm_card_leave(card);
}

/*
 * Call with the lock held. It is dropped meanwhile, which is safe because other threads only append
 * to the list. Return: whether any buffer was freed.
 */
static bool free_due(struct gpumem *mount)
{
	struct gpumem_buffer *buffer = TAILQ_FIRST(&mount->deferred.buffers), *next;
	bool progress = false;

	for (; buffer; buffer = next) {
		uint64_t bytes = buffer->mapped;
		CUresult code;

		gm_process_unlock();
		code = query_event(buffer);
		gm_process_lock();
		next = TAILQ_NEXT(buffer, deferred);
		if (code == CUDA_ERROR_NOT_READY)
			continue;
		TAILQ_REMOVE(&mount->deferred.buffers, buffer, deferred);
		gm_process_unlock();
		destroy_event(buffer);
		end_or_strand(buffer, is_over(code) ? code : wait_for_gpus(buffer));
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
	/* Drop our reference before waking gpumem_close(), so that it holds the last one. */
	last = mount->refs == 1;
	mount->refs -= !last;
	mount->deferred.running = false;
	gm_process_wake();
	gm_process_unlock();
	if (last)
		gm_mount_put(mount);
	return NULL;
}

/* Call with the lock held. */
static int start_thread(struct gpumem *mount)
{
	pthread_t thread;
	int err = gm_thread_start(&thread, work, mount);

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
	while (buffer->claimed || (mount->deferred.bytes &&
				   mount->deferred.bytes + buffer->mapped > mount->deferred.limit))
		gm_process_wait();
	if (!mount->deferred.running)
		err = gm_error(start_thread(mount), buffer->name);
	if (!err) {
		gm_lease_withdraw(buffer);
		mount->deferred.bytes += buffer->mapped;
		TAILQ_INSERT_TAIL(&mount->deferred.buffers, buffer, deferred);
	}
	gm_process_unlock();
	return err;
}

/* A captured graph would use the freed memory again each time that it ran. */
static int refuse_capture(const struct gpumem_buffer *buffer, CUstream stream)
{
	CUstreamCaptureStatus status;
	int err = GM_CUDA(buffer->card->driver, buffer->name, cuStreamIsCapturing, stream, &status);

	if (err || status == CU_STREAM_CAPTURE_STATUS_NONE)
		return err;
	return gm_error_say(-EBUSY, buffer->name,
			    "a free cannot be captured in a graph; use another stream");
}

static int mark(struct gpumem_buffer *buffer, CUstream stream)
{
	const struct gm_driver *driver = buffer->card->driver;
	int err = gm_card_enter(buffer->card, buffer->name);

	if (err)
		return err;
	err = refuse_capture(buffer, stream) ?:
		      GM_CUDA(driver, buffer->name, cuEventCreate, &buffer->event,
			      CU_EVENT_DISABLE_TIMING);
	if (err)
		goto leave;
	err = GM_CUDA(driver, buffer->name, cuEventRecord, buffer->event, stream);
	if (err)
		driver->cuEventDestroy_v2(buffer->event);
leave:
	gm_card_leave(buffer->card);
	return err;
}

int gm_free_async(struct gpumem_buffer *buffer, CUstream stream, unsigned long disposal)
{
	int err = gm_process_check(buffer->session->epoch, buffer->name) ?: mark(buffer, stream);

	if (err)
		return err;
	buffer->disposal = disposal;
	err = enqueue(buffer);
	if (err)
		destroy_event(buffer);
	return err;
}

int gpumem_free_async(struct gpumem_buffer *buffer, void *stream)
{
	return gm_free_async(buffer, stream, GPUMEM_IOC_FINALIZE);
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
	retry_stranded(mount);
}
