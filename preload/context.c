// SPDX-License-Identifier: Apache-2.0
/* The calls that make and end contexts, which wait.c must know of. */
#include "preload/heap.h"

static CUresult created(CUresult code, CUcontext *context, CUdevice device)
{
	if (code || gm_wait_add(*context, device))
		return code;
	GM_REAL(cuCtxDestroy_v2, *context);
	return CUDA_ERROR_OUT_OF_MEMORY;
}

#define CREATE(name, ...) \
	created(GM_WITH_ROOM(device, 0, GM_REAL(name, context, __VA_ARGS__)), context, device)

CUresult cuCtxCreate(CUcontext *context, unsigned int flags, CUdevice device)
{
	return CREATE(cuCtxCreate, flags, device);
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned int flags, CUdevice device)
{
	return CREATE(cuCtxCreate_v2, flags, device);
}

CUresult cuCtxCreate_v3(CUcontext *context, CUexecAffinityParam *affinities, int count,
			unsigned int flags, CUdevice device)
{
	return CREATE(cuCtxCreate_v3, affinities, count, flags, device);
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned int flags,
			CUdevice device)
{
	return CREATE(cuCtxCreate_v4, parameters, flags, device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
	return GM_WITH_ROOM(device, 0, GM_REAL(cuDevicePrimaryCtxRetain, context, device));
}

/* A context takes its cuMemAlloc() memory with it, and the events that pending frees wait on. */
static void empty(CUcontext context)
{
	if (!context || GM_REAL(cuCtxPushCurrent_v2, context))
		return;
	gm_real()->cuCtxSynchronize();
	GM_REAL(cuCtxPopCurrent_v2, &(CUcontext){ NULL });
	gm_free_collect(true);
	gm_free_context(context);
}

static void bar_waits(void)
{
	gm_lock();
	gm_wait_bar(gm_run.forked ? 0 : GM_NEVER);
	gm_unlock();
}

static CUresult unbar_waits(CUresult code)
{
	gm_lock();
	gm_wait_unbar();
	gm_unlock();
	gm_free_postponed();
	return code;
}

static CUresult destroy(CUresult (*real)(CUcontext context), CUcontext context)
{
	CUresult code;

	if (!real)
		return CUDA_ERROR_NOT_INITIALIZED;
	if (!gm_wait_has(context))
		return real(context);
	empty(context);
	bar_waits();
	gm_capture_doom(context);
	code = real(context);
	if (!code)
		gm_wait_remove(context);
	gm_capture_settle(!code);
	return unbar_waits(code);
}

CUresult cuCtxDestroy(CUcontext context)
{
	return destroy(gm_real()->cuCtxDestroy, context);
}

CUresult cuCtxDestroy_v2(CUcontext context)
{
	return destroy(gm_real()->cuCtxDestroy_v2, context);
}

static CUresult reset(CUresult (*real)(CUdevice device), CUdevice device)
{
	CUcontext context;
	CUresult code;

	if (!real)
		return CUDA_ERROR_NOT_INITIALIZED;
	context = gm_primary_context(device);
	empty(context);
	bar_waits();
	gm_capture_doom(context);
	code = real(device);
	gm_capture_settle(!code);
	return unbar_waits(code);
}

CUresult cuDevicePrimaryCtxReset(CUdevice device)
{
	return reset(gm_real()->cuDevicePrimaryCtxReset, device);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device)
{
	return reset(gm_real()->cuDevicePrimaryCtxReset_v2, device);
}
