// SPDX-License-Identifier: Apache-2.0
/*
 * cuMemAlloc() and its kin. Here and in the other hooks, a call that is not about our memory goes
 * to the driver, which also reports any misuse.
 */
#include "preload/heap.h"

#define PITCH_ALIGNMENT 512

bool gm_alloc(struct gm_heap *heap, uint64_t size, const char *allocator, CUdeviceptr *address,
	      CUresult *code)
{
	struct gm_retry retry = { .done = gm_frees.done };
	int err;

	if (!heap)
		return false;
	do
		err = gm_heap_alloc(heap, size, allocator, address);
	while (gm_free_flush(err, &retry));
	*code = err ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
	return !err || gm_file_refuses(err);
}

static struct gm_heap *heap_of(CUcontext context)
{
	CUdevice device;

	return context && !gm_context_device(context, &device) ?
		       gm_heap_get(context, NULL, device) :
		       NULL;
}

static struct gm_heap *current_heap(void)
{
	CUcontext context;

	return GM_REAL(cuCtxGetCurrent, &context) ? NULL : heap_of(context);
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size)
{
	CUresult code;

	gm_real();
	if (address && size && (gm_run.all || size >= gm_run.min_size) &&
	    gm_alloc(current_heap(), size, "cuMemAlloc", address, &code))
		return code;
	return GM_WITH_ROOM(gm_current_gpu(), size, GM_REAL(cuMemAlloc_v2, address, size));
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
			    unsigned int element)
{
	const size_t row = roundup(width, PITCH_ALIGNMENT);
	CUresult code;
	size_t size;

	gm_real();
	if (row < width || __builtin_mul_overflow(row, height, &size))
		return GM_REAL(cuMemAllocPitch_v2, address, pitch, width, height, element);
	if (gm_run.all && address && pitch && size &&
	    (element == 4 || element == 8 || element == 16) &&
	    gm_alloc(current_heap(), size, "cuMemAllocPitch", address, &code)) {
		if (!code)
			*pitch = row;
		return code;
	}
	return GM_WITH_ROOM(gm_current_gpu(), size,
			    GM_REAL(cuMemAllocPitch_v2, address, pitch, width, height, element));
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
	struct gm_range range;

	if (!gm_range_find(address, &range))
		return GM_REAL(cuMemFree_v2, address);
	return gm_free_now(address, GM_RANGE_BLOCK);
}

/*
 * The driver's call covers all of the peer's cuMemAlloc() memory, but each file needs its own
 * grant. Grant on "already enabled" too: programs treat that as success, and the grants of the
 * earlier call may have failed.
 */
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned int flags)
{
	CUresult code = GM_REAL(cuCtxEnablePeerAccess, peer, flags);
	struct gm_heap *heap;

	if (code && code != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
		return code;
	heap = heap_of(peer);
	return heap ? gm_file_grant(&heap->peers, gm_current_gpu()) ?: code : code;
}
