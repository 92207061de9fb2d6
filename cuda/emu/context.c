// SPDX-License-Identifier: Apache-2.0
/*
 * Contexts, and each thread's stack of them. One that a program creates has streams and allocations
 * of its own, but retains the primary one and shares all else with it.
 */
#include "cuda/emu/emu.h"

#define MAX_DEPTH 64

static __thread struct {
	unsigned int depth;
	CUcontext contexts[MAX_DEPTH];
} stack;

CUcontext emu_context_top(void)
{
	return stack.depth ? stack.contexts[stack.depth - 1] : NULL;
}

static struct emu_stream *further(CUcontext context)
{
	return emu_id_find(EMU_ID_CONTEXT, (uintptr_t)context);
}

static struct emu_device *device_of(CUcontext context)
{
	return further(context) ? further(context)->device : (struct emu_device *)context;
}

struct emu_stream *emu_context_legacy(CUcontext context)
{
	return further(context) ?: device_of(context)->legacy;
}

static CUresult check_handle(CUcontext context)
{
	uintptr_t offset = (uintptr_t)context - (uintptr_t)emu.devices;

	if (further(context))
		return CUDA_SUCCESS;
	if (offset >= emu.device_count * sizeof(emu.devices[0]) || offset % sizeof(emu.devices[0]))
		return emu_refuse(CUDA_ERROR_INVALID_CONTEXT, "the call has no context");
	return CUDA_SUCCESS;
}

CUresult emu_context_find(CUcontext context, struct emu_device **device)
{
	CUresult err = check_handle(context);

	if (err)
		return err;
	*device = device_of(context);
	if (!(*device)->active)
		return emu_refuse(CUDA_ERROR_CONTEXT_IS_DESTROYED,
				  "the context was released or reset");
	return emu_device_check(*device);
}

CUresult emu_context_current(struct emu_device **device)
{
	return emu_context_find(emu_context_top(), device);
}

static CUresult open_context(struct emu_device *device)
{
	if (device->compute_mode == CU_COMPUTEMODE_PROHIBITED)
		return CUDA_ERROR_UNKNOWN;
	if (device->compute_mode && device->control->foreign_pid)
		return CUDA_ERROR_DEVICE_UNAVAILABLE;
	device->context_charge = (struct emu_charge){ .device = device,
						      .bytes = device->context_memory,
						      .context = true };
	if (!emu_device_charge(&device->context_charge))
		return CUDA_ERROR_OUT_OF_MEMORY;
	device->legacy = emu_queue_create(device, (CUcontext)device, false);
	if (!device->legacy) {
		emu_device_refund(&device->context_charge);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	device->active = true;
	device->control->contexts++;
	emu_cost_add(EMU_COST_CONTEXT);
	return CUDA_SUCCESS;
}

static void close_streams(CUcontext context)
{
	struct emu_stream *stream, *next;

	for (stream = LIST_FIRST(&emu.streams); stream; stream = next) {
		next = LIST_NEXT(stream, link);
		if (stream->context == context && !stream->closed)
			emu_queue_close(stream);
	}
}

/* Freeing may unlock, so each search starts again. */
static void free_allocations(struct emu_device *device, CUcontext context)
{
	struct emu_reservation *allocation;

	do {
		LIST_FOREACH(allocation, &device->allocations, link)
			if (allocation->context == context)
				break;
		if (allocation)
			emu_alloc_free(allocation);
	} while (allocation);
}

/* Destroys all that was made in the context. Handles and mappings are the process's, and stay. */
static void close_context(struct emu_device *device)
{
	if (!device->active)
		return;
	device->active = false;
	device->closing = true;
	device->peers_enabled = 0;
	for (int i = 0; i < emu.device_count; i++)
		emu.devices[i].peers_enabled &= ~((uint64_t)1 << device->index);
	emu_queue_drain(device, NULL);
	while (!LIST_EMPTY(&device->events))
		emu_event_destroy(LIST_FIRST(&device->events));
	close_streams((CUcontext)device);
	device->legacy = NULL;
	while (!LIST_EMPTY(&device->registrations))
		emu_host_forget(LIST_FIRST(&device->registrations));
	while (!LIST_EMPTY(&device->allocations))
		emu_alloc_free(LIST_FIRST(&device->allocations));
	emu_memory_reap();
	emu_device_refund(&device->context_charge);
	device->control->contexts--;
	emu_cost_add(EMU_COST_CONTEXT_RELEASE);
	device->closing = false;
	pthread_cond_broadcast(&emu.quiet);
}

static CUresult retain(CUcontext *context, CUdevice device)
{
	struct emu_device *found;
	CUresult err = emu_device_find(device, &found);

	if (err)
		return err;
	if (!context)
		return emu_invalid("a result pointer is NULL");
	while (found->closing)
		pthread_cond_wait(&emu.quiet, &emu.lock);
	err = emu_device_check(found);
	if (!err && !found->active)
		err = open_context(found);
	if (err)
		return err;
	found->retains++;
	*context = (CUcontext)found;
	return CUDA_SUCCESS;
}

static void release(struct emu_device *device)
{
	if (!--device->retains)
		close_context(device);
}

static CUresult push(CUcontext context)
{
	if (stack.depth == MAX_DEPTH)
		return emu_refuse(CUDA_ERROR_OUT_OF_MEMORY, "64 contexts are pushed already");
	stack.contexts[stack.depth++] = context;
	return CUDA_SUCCESS;
}

static CUresult create(CUcontext *context, CUdevice ordinal)
{
	CUresult err = retain(context, ordinal);
	struct emu_device *device;
	struct emu_stream *legacy;
	uint64_t id;

	if (err)
		return err;
	device = device_of(*context);
	legacy = emu_queue_create(device, NULL, false);
	id = legacy ? emu_id_add(EMU_ID_CONTEXT, legacy) : 0;
	if (!id) {
		if (legacy)
			emu_queue_close(legacy);
		release(device);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	*context = legacy->context = (CUcontext)emu_pointer(id);
	return push(*context);
}

CUresult cuCtxCreate_v2(CUcontext *context, unsigned int flags, CUdevice device)
{
	EMU_ENTER(cuCtxCreate_v2);
	(void)flags;
	return create(context, device);
}

CUresult cuCtxCreate_v4(CUcontext *context, CUctxCreateParams *parameters, unsigned int flags,
			CUdevice device)
{
	EMU_ENTER(cuCtxCreate_v4);
	(void)flags;
	return parameters ? CUDA_ERROR_NOT_SUPPORTED : create(context, device);
}

CUresult cuCtxDestroy_v2(CUcontext context)
{
	EMU_ENTER(cuCtxDestroy_v2);
	const struct emu_stream *legacy = further(context);
	struct emu_device *device;

	if (!legacy)
		return emu_refuse(CUDA_ERROR_INVALID_CONTEXT,
				  "the context is not from cuCtxCreate");
	device = legacy->device;
	close_streams(context);
	emu_id_remove((uintptr_t)context);
	emu_queue_drain(device, context);
	free_allocations(device, context);
	stack.depth -= emu_context_top() == context;
	release(device);
	return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device)
{
	EMU_ENTER(cuDevicePrimaryCtxRetain);
	return retain(context, device);
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device)
{
	EMU_ENTER(cuDevicePrimaryCtxRelease_v2);
	struct emu_device *found;
	CUresult err = emu_device_find(device, &found);

	if (err)
		return err;
	if (!found->retains)
		return emu_refuse(CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
	release(found);
	return CUDA_SUCCESS;
}

/* A reset keeps the retain count. The context works again after the next retain. */
static CUresult reset(CUdevice device)
{
	struct emu_device *found;
	CUresult err = emu_device_find(device, &found);

	if (!err)
		close_context(found);
	return err;
}

CUresult cuDevicePrimaryCtxReset(CUdevice device)
{
	EMU_ENTER(cuDevicePrimaryCtxReset);
	return reset(device);
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device)
{
	EMU_ENTER(cuDevicePrimaryCtxReset_v2);
	return reset(device);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned int *flags, int *active)
{
	EMU_ENTER(cuDevicePrimaryCtxGetState);
	struct emu_device *found;
	CUresult err = emu_device_find(device, &found);

	if (err)
		return err;
	if (!flags || !active)
		return emu_invalid("a result pointer is NULL");
	*flags = 0;
	*active = found->active;
	return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context)
{
	EMU_ENTER(cuCtxGetCurrent);

	if (!context)
		return emu_invalid("a result pointer is NULL");
	*context = emu_context_top();
	return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context)
{
	EMU_ENTER(cuCtxSetCurrent);
	CUresult err = context ? check_handle(context) : CUDA_SUCCESS;

	if (err)
		return err;
	if (stack.depth)
		stack.depth--;
	if (context)
		stack.contexts[stack.depth++] = context;
	return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context)
{
	EMU_ENTER(cuCtxPushCurrent_v2);
	return check_handle(context) ?: push(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext *context)
{
	EMU_ENTER(cuCtxPopCurrent_v2);

	if (!stack.depth)
		return emu_refuse(CUDA_ERROR_INVALID_CONTEXT, "there is no context to pop");
	if (context)
		*context = emu_context_top();
	stack.depth--;
	return CUDA_SUCCESS;
}

/* This does not cover memory from cuMemMap(), which needs cuMemSetAccess() for each peer. */
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned int flags)
{
	EMU_ENTER(cuCtxEnablePeerAccess);
	struct emu_device *found, *other = device_of(peer);
	CUresult err = emu_context_current(&found);

	if (!err)
		err = check_handle(peer);
	if (err)
		return err;
	if (flags)
		return emu_invalid("the flags must be 0");
	if (other == found)
		return emu_refuse(CUDA_ERROR_INVALID_CONTEXT, "a context is not its own peer");
	if (!emu_device_reaches(found, other))
		return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
	if (found->peers_enabled >> other->index & 1)
		return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
	found->peers_enabled |= (uint64_t)1 << other->index;
	return CUDA_SUCCESS;
}

static CUresult get_device(CUdevice *device, CUcontext context)
{
	struct emu_device *found;
	/* Programs use this call to test for a context, so having none is not a violation. */
	CUresult err = context ? emu_context_find(context, &found) : CUDA_ERROR_INVALID_CONTEXT;

	if (err)
		return err;
	if (!device)
		return emu_invalid("a result pointer is NULL");
	*device = found->ordinal;
	return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device)
{
	EMU_ENTER(cuCtxGetDevice);
	return get_device(device, emu_context_top());
}

CUresult cuCtxGetDevice_v2(CUdevice *device, CUcontext context)
{
	EMU_ENTER(cuCtxGetDevice_v2);
	return get_device(device, context ?: emu_context_top());
}

static CUresult synchronize(CUcontext context)
{
	struct emu_device *device;
	struct emu_stream *stream;
	CUresult err = emu_context_find(context, &device);

	if (!err)
		err = emu_capture_check_device(device);
	if (err)
		return err;
	LIST_FOREACH(stream, &emu.streams, link) {
		if (stream->context == context && stream->error) {
			err = stream->error;
			stream->error = CUDA_SUCCESS;
		}
	}
	emu_queue_drain(device, context);
	return emu_device_check(device) ? device->sticky : err;
}

CUresult cuCtxSynchronize(void)
{
	EMU_ENTER(cuCtxSynchronize);
	return synchronize(emu_context_top());
}

CUresult cuCtxSynchronize_v2(CUcontext context)
{
	EMU_ENTER(cuCtxSynchronize_v2);
	return synchronize(context ?: emu_context_top());
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
	EMU_ENTER(cuMemGetInfo_v2);
	struct emu_device *device;
	CUresult err = emu_context_current(&device);

	if (err)
		return err;
	if (free_bytes)
		*free_bytes = emu_device_free(device);
	if (total_bytes)
		*total_bytes = device->memory;
	return CUDA_SUCCESS;
}
