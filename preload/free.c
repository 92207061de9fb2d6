// SPDX-License-Identifier: Apache-2.0
/*
 * Freeing memory once the GPU has finished with it.
 *
 * A plain free waits for the whole context. That would invalidate any graph capture, even in a mode
 * that allows the driver's own cuMemFree(), so it is put off until the last has ended. A free in
 * stream order records an event, which a thread polls.
 */
#include "preload/heap.h"

#define POLL_NS (10 * GM_NS_PER_MS)
/* How many of the latest frees an allocation looks through. */
#define REUSE_DEPTH 64
/* Other threads may free for ever, and an allocation that cannot fit must still fail. */
#define MAX_RETRIES 8

struct gm_frees gm_frees;

static struct gm_ranges postponed = TAILQ_HEAD_INITIALIZER(postponed);
static struct gm_ranges pending = TAILQ_HEAD_INITIALIZER(pending);
static bool collecting, has_thread, untrimmed;

void gm_free_end(void)
{
	if (!--gm_frees.running)
		gm_wake();
}

/* Locked. */
static struct gm_range *retire(CUdeviceptr address, enum gm_range_kind kind)
{
	struct gm_range *range = gm_range_at(address);

	if (!range || range->address != address || range->kind != kind)
		return NULL;
	gm_heap_retire(range);
	return range;
}

/* Locked. */
static CUresult finish(struct gm_range *range)
{
	struct gm_heap *heap = range->heap;
	const uint64_t gpus = heap ? gm_gpu_bit(heap->ordinal) | heap->peers : GM_ALL_GPUS;
	CUresult code;

	gm_frees.running++;
	gm_unlock();
	code = gm_wait(gpus);
	if (gm_wait_is_done(code)) {
		gm_range_release(range);
		gm_heap_trim_all(false);
	}
	gm_lock();
	if (!gm_wait_is_done(code))
		TAILQ_INSERT_TAIL(&postponed, range, link);
	gm_free_end();
	return code == GM_WAIT_BARRED ? CUDA_SUCCESS : code;
}

void gm_free_postponed(void)
{
	struct gm_ranges due = TAILQ_HEAD_INITIALIZER(due);
	struct gm_range *range;

	gm_lock();
	if (!gm_wait_is_barred() && !gm_run.forked)
		TAILQ_CONCAT(&due, &postponed, link);
	while ((range = TAILQ_FIRST(&due))) {
		TAILQ_REMOVE(&due, range, link);
		finish(range);
	}
	gm_unlock();
}

CUresult gm_free_now(CUdeviceptr address, enum gm_range_kind kind)
{
	struct gm_range *range;
	CUresult code;

	gm_lock();
	range = retire(address, kind);
	code = range ? finish(range) : CUDA_ERROR_INVALID_VALUE;
	gm_unlock();
	/* The capture that put it off may have ended just before it was listed. */
	gm_free_postponed();
	return code;
}

/* In stream order */

/* Return: whether the GPU has finished with it. Its event is then destroyed. */
static bool is_due(const struct gm_range *range, bool wait)
{
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
	bool due;

	if (GM_REAL(cuCtxPushCurrent_v2, range->context))
		return false;
	/* In the usual mode, these calls would invalidate another thread's capture. */
	GM_REAL(cuThreadExchangeStreamCaptureMode, &mode);
	due = gm_wait_is_done(wait ? GM_REAL(cuEventSynchronize, range->event) :
				     GM_REAL(cuEventQuery, range->event));
	if (due)
		GM_REAL(cuEventDestroy_v2, range->event);
	GM_REAL(cuThreadExchangeStreamCaptureMode, &mode);
	GM_REAL(cuCtxPopCurrent_v2, &(CUcontext){ NULL });
	return due;
}

void gm_free_collect(bool all)
{
	struct gm_ranges polled = TAILQ_HEAD_INITIALIZER(polled);
	struct gm_ranges later = TAILQ_HEAD_INITIALIZER(later);
	struct gm_range *range;
	bool any = false;

	if (gm_run.forked)
		return;
	gm_lock();
	while (collecting)
		gm_sleep(GM_NEVER);
	collecting = true;
	TAILQ_CONCAT(&polled, &pending, link);
	while ((range = TAILQ_FIRST(&polled))) {
		bool due;

		TAILQ_REMOVE(&polled, range, link);
		gm_unlock();
		due = is_due(range, all);
		if (due)
			gm_range_release(range);
		gm_lock();
		if (!due)
			TAILQ_INSERT_TAIL(&later, range, link);
		any |= due;
	}
	TAILQ_CONCAT(&later, &pending, link);
	TAILQ_CONCAT(&pending, &later, link);
	collecting = false;
	untrimmed |= any;
	gm_wake();
	gm_unlock();
}

bool gm_free_flush(int err, struct gm_retry *retry)
{
	const uint64_t before = retry->done;

	if ((err != -ENOSPC && err != -EDQUOT) || gm_run.forked || retry->count++ == MAX_RETRIES)
		return false;
	gm_free_collect(true);
	gm_heap_trim_all(true);
	retry->until_ns = retry->until_ns ?: gm_now_ns() + GM_OTHER_THREAD_WAIT_NS;
	gm_lock();
	while ((gm_frees.running || (!TAILQ_EMPTY(&postponed) && !gm_capture_is_own())) &&
	       gm_sleep(retry->until_ns))
		;
	retry->done = gm_frees.done;
	gm_unlock();
	return retry->done != before;
}

/* Files that have become empty stay for one more round, since a loop will want them again. */
static void *poll_events(void *unused)
{
	pthread_setname_np(pthread_self(), "gpumem-free");
	gm_lock();
	for (;;) {
		uint64_t until;

		while (TAILQ_EMPTY(&pending) && !untrimmed)
			gm_sleep(GM_NEVER);
		until = gm_now_ns() + POLL_NS;
		while (gm_sleep(until))
			;
		untrimmed = false;
		gm_background_begin();
		gm_unlock();
		gm_heap_trim_all(false);
		gm_free_collect(false);
		gm_lock();
		gm_background_end();
	}
	return unused;
}

static CUresult record(CUevent *event, CUstream stream, CUcontext context)
{
	CUresult code = GM_REAL(cuCtxPushCurrent_v2, context);

	if (code)
		return code;
	code = GM_REAL(cuEventCreate, event, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC);
	if (!code) {
		code = GM_REAL(cuEventRecord, *event, stream);
		if (code)
			GM_REAL(cuEventDestroy_v2, *event);
	}
	GM_REAL(cuCtxPopCurrent_v2, &context);
	return code;
}

CUresult gm_free_in_order(CUdeviceptr address, CUstream stream, CUcontext context)
{
	struct gm_range *range = NULL;
	CUevent event;
	CUresult code = record(&event, stream, context);

	if (code)
		return code;
	gm_lock();
	has_thread = has_thread || !gm_background_start(poll_events);
	range = retire(address, GM_RANGE_BLOCK);
	if (range) {
		range->event = event;
		range->stream = stream;
		range->context = context;
		if (TAILQ_EMPTY(&pending))
			gm_wake();
		TAILQ_INSERT_TAIL(&pending, range, link);
	}
	gm_unlock();
	if (!range)
		GM_REAL(cuEventDestroy_v2, event);
	return range ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUdeviceptr gm_free_reuse(const struct gm_heap *heap, uint64_t size, CUstream stream)
{
	unsigned int depth = 0;
	struct gm_range *range;
	CUdeviceptr address = 0;
	CUevent event = NULL;

	gm_lock();
	TAILQ_FOREACH_REVERSE(range, &pending, gm_ranges, link)
	{
		if (depth++ == REUSE_DEPTH)
			break;
		if (range->heap == heap && range->stream == stream && gm_heap_reuse(range, size)) {
			TAILQ_REMOVE(&pending, range, link);
			address = range->address;
			event = range->event;
			break;
		}
	}
	gm_unlock();
	if (!address)
		return 0;
	/* The same handle can name another stream: each thread's own, or a new one. */
	if (GM_REAL(cuStreamWaitEvent, stream, event, 0))
		GM_REAL(cuEventSynchronize, event);
	GM_REAL(cuEventDestroy_v2, event);
	return address;
}

static CUcontext context_of(const struct gm_range *range)
{
	return range->heap ? range->heap->context : range->context;
}

/* Locked: any block or import of @context, which is then being freed. */
static struct gm_range *retire_any(CUcontext context)
{
	CUdeviceptr address = 0;
	struct gm_range *range;

	TAILQ_FOREACH(range, &postponed, link) {
		if (context_of(range) == context) {
			TAILQ_REMOVE(&postponed, range, link);
			return range;
		}
	}
	for (; (range = gm_range_from(address)); address = range->address + range->size) {
		if (context_of(range) == context &&
		    (range->kind == GM_RANGE_BLOCK || range->kind == GM_RANGE_IMPORT)) {
			gm_heap_retire(range);
			break;
		}
	}
	return range;
}

void gm_free_context(CUcontext context)
{
	while (!gm_run.forked) {
		struct gm_range *range;

		gm_lock();
		range = retire_any(context);
		gm_unlock();
		if (!range)
			return;
		gm_range_release(range);
	}
}
