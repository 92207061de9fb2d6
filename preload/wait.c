// SPDX-License-Identifier: Apache-2.0
/*
 * Waiting for the GPU. Only a whole context can be waited for, and that invalidates any graph
 * capture in it. The driver cannot be asked whether a stream is capturing, or for a list of the
 * contexts, so both are tracked here. Waiting for a primary context covers its green contexts.
 */
#include <stdlib.h>

#include "cuda/driver.h"
#include "preload/preload.h"

struct created {
	CUcontext context;
	CUdevice device;
	LIST_ENTRY(created) link;
};

static LIST_HEAD(, created) contexts;
static unsigned int waits, bars;

CUcontext gm_primary_context(CUdevice device)
{
	CUcontext context = NULL;
	unsigned int flags;
	int active;

	if (!GM_REAL(cuDevicePrimaryCtxGetState, device, &flags, &active) && active &&
	    !GM_REAL(cuDevicePrimaryCtxRetain, &context, device))
		GM_REAL(cuDevicePrimaryCtxRelease_v2, device);
	return context;
}

CUresult gm_context_device(CUcontext context, CUdevice *device)
{
	CUresult code = GM_REAL(cuCtxPushCurrent_v2, context);

	if (code)
		return code;
	code = GM_REAL(cuCtxGetDevice, device);
	GM_REAL(cuCtxPopCurrent_v2, &context);
	return code;
}

/* A context with a sticky error skips its queued work. */
bool gm_wait_is_done(CUresult code)
{
	return !code || gm_driver_sticky(code);
}

/* Locked. @so_far is the result for the earlier contexts. */
static CUresult wait_for(CUcontext context, CUresult so_far)
{
	CUresult code;

	if (!context || !gm_wait_is_done(so_far))
		return so_far;
	if (bars)
		return GM_WAIT_BARRED;
	gm_unlock();
	code = GM_REAL(cuCtxPushCurrent_v2, context);
	if (!code) {
		code = gm_real()->cuCtxSynchronize();
		GM_REAL(cuCtxPopCurrent_v2, &context);
	}
	gm_lock();
	/* The program may have released the last reference to a primary context meanwhile. */
	return !code || code == CUDA_ERROR_CONTEXT_IS_DESTROYED ? so_far : code;
}

CUresult gm_wait(uint64_t gpus)
{
	const struct created *created;
	int count = 0;
	CUresult code = GM_REAL(cuDeviceGetCount, &count);

	gm_lock();
	if (bars) {
		gm_unlock();
		return GM_WAIT_BARRED;
	}
	waits++;
	for (int i = 0; i < count; i++) {
		CUcontext primary;

		gm_unlock();
		primary = gpus & gm_gpu_bit(i) ? gm_primary_context(i) : NULL;
		gm_lock();
		code = wait_for(primary, code);
	}
	LIST_FOREACH(created, &contexts, link)
		if (gpus & gm_gpu_bit(created->device))
			code = wait_for(created->context, code);
	if (!--waits && bars)
		gm_wake();
	gm_unlock();
	return code;
}

void gm_wait_bar(uint64_t until_ns)
{
	bars++;
	while (waits && gm_sleep(until_ns))
		;
}

void gm_wait_unbar(void)
{
	bars--;
}

bool gm_wait_is_barred(void)
{
	return bars;
}

bool gm_wait_add(CUcontext context, CUdevice device)
{
	struct created *created = malloc(sizeof(*created));

	if (!created)
		return false;
	created->context = context;
	created->device = device;
	gm_lock();
	LIST_INSERT_HEAD(&contexts, created, link);
	gm_unlock();
	return true;
}

/* Locked. The oldest, since the driver may have given the same address to a new one already. */
static struct created *find(CUcontext context)
{
	struct created *created, *last = NULL;

	LIST_FOREACH(created, &contexts, link)
		if (created->context == context)
			last = created;
	return last;
}

bool gm_wait_has(CUcontext context)
{
	bool found;

	gm_lock();
	found = !gm_run.forked && find(context);
	gm_unlock();
	return found;
}

void gm_wait_remove(CUcontext context)
{
	struct created *created;

	gm_lock();
	created = find(context);
	if (created)
		LIST_REMOVE(created, link);
	gm_unlock();
	free(created);
}
