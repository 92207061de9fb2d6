// SPDX-License-Identifier: Apache-2.0
/*
 * The calls that free the pool's memory.
 *
 * A free has to wait for the whole context, and that would invalidate any graph capture, even in a
 * mode that allows the driver's own cuMemFree(). The driver cannot be asked whether any stream is
 * capturing, so captures are counted here, and a free is put off until the last has ended.
 */
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "preload/preload.h"

struct postponed {
	CUdeviceptr address;
	SLIST_ENTRY(postponed) link;
};

static pthread_rwlock_t freeing = PTHREAD_RWLOCK_INITIALIZER; /* read-locked while a free waits */
/* Taken after freeing; guards the two variables below. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned int captures;
static SLIST_HEAD(, postponed) postponed;
static _Atomic uint64_t async_frees, async_flushed;

static CUresult free_now(CUdeviceptr address)
{
	struct gpumem_block block;
	CUresult queued;
	int err;

	if (gpumem_pool_find(address, &block))
		return CUDA_ERROR_INVALID_VALUE;
	/* The library waits for the primary context only, and the program may have its own. */
	queued = GM_REAL(cuCtxPushCurrent_v2, block.context);
	if (!queued) {
		queued = gm_real()->cuCtxSynchronize();
		GM_REAL(cuCtxPopCurrent_v2, &(CUcontext){ NULL });
	}
	err = gpumem_pool_free(address);
	if (!err)
		return CUDA_SUCCESS;
	if (err == -ENOENT)
		return CUDA_ERROR_INVALID_VALUE;
	return queued ? queued : CUDA_ERROR_UNKNOWN;
}

/* Call with the lock held. */
static bool is_postponed(CUdeviceptr address)
{
	const struct postponed *entry;

	SLIST_FOREACH(entry, &postponed, link)
		if (entry->address == address)
			return true;
	return false;
}

/* Call with the lock held. */
static CUresult postpone(CUdeviceptr address)
{
	struct postponed *entry = malloc(sizeof(*entry));

	if (!entry)
		return CUDA_ERROR_OUT_OF_MEMORY;
	entry->address = address;
	SLIST_INSERT_HEAD(&postponed, entry, link);
	return CUDA_SUCCESS;
}

static CUresult free_or_postpone(CUdeviceptr address)
{
	CUresult code = CUDA_SUCCESS;
	bool later;

	pthread_rwlock_rdlock(&freeing);
	pthread_mutex_lock(&lock);
	later = captures;
	if (later)
		code = postpone(address);
	pthread_mutex_unlock(&lock);
	if (!later)
		code = free_now(address);
	pthread_rwlock_unlock(&freeing);
	return code;
}

/* Whether a program may free @address, which lies in @block. */
static bool is_live_start(const struct gpumem_block *block, CUdeviceptr address)
{
	bool live;

	pthread_mutex_lock(&lock);
	live = address == block->pointer && !is_postponed(address);
	pthread_mutex_unlock(&lock);
	return live;
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
	struct gpumem_block block;

	if (gpumem_pool_find(address, &block))
		return GM_REAL(cuMemFree_v2, address);
	return is_live_start(&block, address) ? free_or_postpone(address) :
						CUDA_ERROR_INVALID_VALUE;
}

/* Freeing in stream order */

/* Return: the primary context of a GPU if it is active, or NULL. */
static CUcontext primary_context(CUdevice device)
{
	CUcontext context = NULL;
	unsigned int flags;
	int active;

	if (!GM_REAL(cuDevicePrimaryCtxGetState, device, &flags, &active) && active &&
	    !GM_REAL(cuDevicePrimaryCtxRetain, &context, device))
		GM_REAL(cuDevicePrimaryCtxRelease_v2, device);
	return context;
}

static CUresult free_in_order(const struct gpumem_block *block, CUdeviceptr address,
			      CUstream stream)
{
	CUstreamCaptureStatus status;
	CUcontext context;
	CUresult code = GM_REAL(cuStreamIsCapturing, stream, &status);

	if (!code)
		code = GM_REAL(cuStreamGetCtx, stream, &context);
	if (code)
		return code;
	/* During a capture, only memory that the graph itself allocated may be freed. */
	if (status != CU_STREAM_CAPTURE_STATUS_NONE || !is_live_start(block, address))
		return CUDA_ERROR_INVALID_VALUE;
	if (context == primary_context(block->ordinal) &&
	    !gpumem_pool_free_async(address, stream)) {
		async_frees++;
		return CUDA_SUCCESS;
	}
	return GM_REAL(cuStreamSynchronize, stream) ?: free_or_postpone(address);
}

/* Programs may pass this memory from cuMemAlloc(), and so one of the pool's blocks. */
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream)
{
	struct gpumem_block block;

	if (gpumem_pool_find(address, &block))
		return GM_REAL(cuMemFreeAsync, address, stream);
	return free_in_order(&block, address, stream);
}

static CUstream per_thread(CUstream stream)
{
	return stream ?: CU_STREAM_PER_THREAD; /* NOLINT(performance-no-int-to-ptr) */
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream)
{
	struct gpumem_block block;

	if (gpumem_pool_find(address, &block))
		return GM_REAL(cuMemFreeAsync_ptsz, address, stream);
	return free_in_order(&block, address, per_thread(stream));
}

bool gm_free_flush(void)
{
	uint64_t count = async_frees;

	if (count == async_flushed)
		return false;
	gpumem_flush(gm_session_mount());
	async_flushed = count;
	return true;
}

/* Captures */

/* Do the frees that were put off. With @regardless, do them even if a capture is under way. */
static void free_postponed(bool regardless)
{
	pthread_rwlock_rdlock(&freeing);
	pthread_mutex_lock(&lock);
	while (!SLIST_EMPTY(&postponed) && (regardless || !captures)) {
		struct postponed *entry = SLIST_FIRST(&postponed);

		SLIST_REMOVE_HEAD(&postponed, link);
		pthread_mutex_unlock(&lock);
		free_now(entry->address);
		free(entry);
		pthread_mutex_lock(&lock);
	}
	pthread_mutex_unlock(&lock);
	pthread_rwlock_unlock(&freeing);
}

static void count_capture(void)
{
	pthread_mutex_lock(&lock);
	captures++;
	pthread_mutex_unlock(&lock);
	/* Wait for frees that are already synchronizing the context. */
	pthread_rwlock_wrlock(&freeing);
	pthread_rwlock_unlock(&freeing);
}

static void uncount_capture(void)
{
	pthread_mutex_lock(&lock);
	captures -= captures > 0;
	pthread_mutex_unlock(&lock);
	free_postponed(false);
}

static CUresult begun(CUresult code)
{
	if (code)
		uncount_capture();
	return code;
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode)
{
	count_capture();
	return begun(GM_REAL(cuStreamBeginCapture_v2, stream, mode));
}

CUresult cuStreamBeginCapture_v2_ptsz(CUstream stream, CUstreamCaptureMode mode)
{
	count_capture();
	return begun(GM_REAL(cuStreamBeginCapture_v2_ptsz, stream, mode));
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode *after,
				     const CUgraphEdgeData *edges, size_t count,
				     CUstreamCaptureMode mode)
{
	count_capture();
	return begun(
		GM_REAL(cuStreamBeginCaptureToGraph, stream, graph, after, edges, count, mode));
}

CUresult cuStreamBeginCaptureToGraph_ptsz(CUstream stream, CUgraph graph, const CUgraphNode *after,
					  const CUgraphEdgeData *edges, size_t count,
					  CUstreamCaptureMode mode)
{
	count_capture();
	return begun(GM_REAL(cuStreamBeginCaptureToGraph_ptsz, stream, graph, after, edges, count,
			     mode));
}

static bool is_capturing(CUstream stream)
{
	CUstreamCaptureStatus status;

	return !GM_REAL(cuStreamIsCapturing, stream, &status) &&
	       status != CU_STREAM_CAPTURE_STATUS_NONE;
}

/* Only some of this call's errors end the capture, so ask the stream whether it has ended. */
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
{
	bool was = is_capturing(stream);
	CUresult code = GM_REAL(cuStreamEndCapture, stream, graph);

	if (!code || (was && !is_capturing(stream)))
		uncount_capture();
	return code;
}

CUresult cuStreamEndCapture_ptsz(CUstream stream, CUgraph *graph)
{
	return cuStreamEndCapture(per_thread(stream), graph);
}

/* Resets */

/* A reset destroys the events that pending frees wait on, and all cuMemAlloc() memory. */
static void before_reset(CUdevice device)
{
	CUcontext context = primary_context(device);

	if (!context)
		return;
	gm_free_flush();
	free_postponed(true);
	gpumem_pool_clear(context);
}

CUresult cuDevicePrimaryCtxReset(CUdevice device)
{
	before_reset(device);
	return GM_REAL(cuDevicePrimaryCtxReset, device);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device)
{
	before_reset(device);
	return GM_REAL(cuDevicePrimaryCtxReset_v2, device);
}
