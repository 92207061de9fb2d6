// SPDX-License-Identifier: Apache-2.0
/*
 * Allocation in stream order. The driver's pools remain, as handles and for their attributes, and
 * each has a heap that holds its memory. Pools that can be exported, or are not of device memory,
 * have none. Nor does a graph's own memory, which is what a capturing stream allocates.
 */
#include "preload/heap.h"

static CUstream per_thread(CUstream stream)
{
	return stream ?: CU_STREAM_PER_THREAD; /* NOLINT(performance-no-int-to-ptr) */
}

static CUresult examine(CUstream stream, CUcontext *context, bool *capturing)
{
	CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
	CUresult code = GM_REAL(cuStreamIsCapturing, stream, &status);

	*capturing = status != CU_STREAM_CAPTURE_STATUS_NONE;
	return code ?: GM_REAL(cuStreamGetCtx, stream, context);
}

static int gpu_of(CUstream stream)
{
	CUcontext context;
	CUdevice device;

	return GM_REAL(cuStreamGetCtx, stream, &context) || gm_context_device(context, &device) ?
		       -1 :
		       device;
}

/* A device's default pool is not created by the program, so it gets its heap when first seen. */
static struct gm_heap *heap_of(CUmemoryPool pool)
{
	struct gm_heap *heap = gm_heap_of_pool(pool);
	int count = 0;

	if (heap || !pool || !gm_run.all || GM_REAL(cuDeviceGetCount, &count))
		return heap;
	for (CUdevice device = 0; device < count; device++) {
		CUmemoryPool usual;

		if (!GM_REAL(cuDeviceGetDefaultMemPool, &usual, device) && usual == pool)
			return gm_heap_get(NULL, pool, device);
	}
	return NULL;
}

/* Return: as gm_alloc(). A @pool of NULL is the current one of the stream's GPU. */
static bool alloc_in_order(CUdeviceptr *address, size_t size, CUmemoryPool pool, CUstream stream,
			   CUresult *code)
{
	const char *allocator = pool ? "cuMemAllocFromPoolAsync" : "cuMemAllocAsync";
	struct gm_heap *heap;
	CUdeviceptr reused;
	CUcontext context;
	bool capturing;

	gm_real();
	if (!gm_run.all || !address || !size || examine(stream, &context, &capturing) ||
	    capturing || (!pool && GM_REAL(cuDeviceGetMemPool, &pool, gpu_of(stream))))
		return false;
	heap = heap_of(pool);
	reused = heap ? gm_free_reuse(heap, size, stream) : 0;
	if (!reused)
		return gm_alloc(heap, size, allocator, address, code);
	*address = reused;
	*code = CUDA_SUCCESS;
	return true;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream)
{
	CUresult code;

	if (alloc_in_order(address, size, NULL, stream, &code))
		return code;
	return GM_WITH_ROOM(gpu_of(stream), size, GM_REAL(cuMemAllocAsync, address, size, stream));
}

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *address, size_t size, CUstream stream)
{
	return cuMemAllocAsync(address, size, per_thread(stream));
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool,
				 CUstream stream)
{
	CUresult code;

	if (pool && alloc_in_order(address, size, pool, stream, &code))
		return code;
	return GM_WITH_ROOM(gpu_of(stream), size,
			    GM_REAL(cuMemAllocFromPoolAsync, address, size, pool, stream));
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *address, size_t size, CUmemoryPool pool,
				      CUstream stream)
{
	return cuMemAllocFromPoolAsync(address, size, pool, per_thread(stream));
}

/* Programs may pass this memory from cuMemAlloc() too. */
CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream)
{
	struct gm_range range;
	CUcontext context;
	bool capturing;
	CUresult code;

	if (!gm_range_find(address, &range))
		return GM_REAL(cuMemFreeAsync, address, stream);
	code = examine(stream, &context, &capturing);
	if (code)
		return code;
	/* During a capture, only memory that the graph itself allocated may be freed. */
	if (capturing || range.kind != GM_RANGE_BLOCK || range.address != address)
		return CUDA_ERROR_INVALID_VALUE;
	if (!range.heap->context || range.heap->context == context)
		return gm_free_in_order(address, stream, context);
	return GM_REAL(cuStreamSynchronize, stream) ?: gm_free_now(address, GM_RANGE_BLOCK);
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream)
{
	return cuMemFreeAsync(address, per_thread(stream));
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties)
{
	CUresult code = GM_REAL(cuMemPoolCreate, pool, properties);

	if (!code && gm_run.all && properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
	    properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE && !properties->handleTypes &&
	    !properties->usage) {
		struct gm_heap *heap = gm_heap_get(NULL, *pool, properties->location.id);

		gm_lock();
		if (heap)
			heap->most = properties->maxSize;
		gm_unlock();
	}
	return code;
}

/* Its allocations stay good until they are freed. */
CUresult cuMemPoolDestroy(CUmemoryPool pool)
{
	struct gm_heap *heap = gm_heap_of_pool(pool);
	CUresult code = GM_REAL(cuMemPoolDestroy, pool);

	if (code || !heap)
		return code;
	gm_lock();
	heap->pool = NULL;
	heap->threshold = 0;
	gm_unlock();
	gm_heap_trim(heap, 0);
	return CUDA_SUCCESS;
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep)
{
	struct gm_heap *heap = gm_heap_of_pool(pool);
	CUresult code = GM_REAL(cuMemPoolTrimTo, pool, keep);

	if (!code && heap) {
		gm_free_collect(false);
		gm_heap_trim(heap, keep);
	}
	return code;
}

static uint64_t *figure(struct gm_heap *heap, int attribute)
{
	switch (attribute) {
	case CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT:
		return &heap->reserved;
	case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH:
		return &heap->reserved_peak;
	case CU_MEMPOOL_ATTR_USED_MEM_CURRENT:
		return &heap->used;
	case CU_MEMPOOL_ATTR_USED_MEM_HIGH:
		return &heap->used_peak;
	default:
		return NULL;
	}
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value)
{
	struct gm_heap *heap = gm_heap_of_pool(pool);

	if (!heap || !value || !figure(heap, attribute))
		return GM_REAL(cuMemPoolGetAttribute, pool, attribute, value);
	gm_free_collect(false);
	gm_heap_trim_all(false);
	gm_lock();
	*(cuuint64_t *)value = *figure(heap, attribute);
	gm_unlock();
	return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value)
{
	CUresult code = GM_REAL(cuMemPoolSetAttribute, pool, attribute, value);
	struct gm_heap *heap = code ? NULL : heap_of(pool);

	if (!heap)
		return code;
	gm_lock();
	if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
		heap->threshold = *(const cuuint64_t *)value;
	else if (figure(heap, attribute) == &heap->used_peak)
		heap->used_peak = heap->used;
	else if (figure(heap, attribute) == &heap->reserved_peak)
		heap->reserved_peak = heap->reserved;
	gm_unlock();
	return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc *grants, size_t count)
{
	CUresult code = GM_REAL(cuMemPoolSetAccess, pool, grants, count);
	struct gm_heap *heap = code ? NULL : heap_of(pool);

	for (size_t i = 0; heap && !code && i < count; i++)
		if (grants[i].location.type == CU_MEM_LOCATION_TYPE_DEVICE && grants[i].flags)
			code = gm_file_grant(&heap->peers, grants[i].location.id);
	return code;
}
