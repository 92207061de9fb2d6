// SPDX-License-Identifier: Apache-2.0
/* The copy and fill calls: what they accept, and how much has happened when they return. */
#include <stdlib.h>
#include <string.h>

#include "cuda/emu/emu.h"

static CUresult check_device_side(const struct emu_device *device, uint64_t address, size_t size,
				  bool write, struct emu_device **home)
{
	const struct emu_mapping *mapping = emu_mapping_find(address);
	const uint64_t end = address + size;

	if (!mapping)
		return emu_invalid("a copy's device address is not mapped");
	if (!emu_span_holds(&mapping->reservation->span, address, size) ||
	    (mapping->reservation->owner &&
	     end - mapping->span.start > mapping->reservation->requested))
		return emu_invalid("a copy runs past its reservation or allocation");
	*home = mapping->memory->device;
	while (mapping && emu_mapping_allows(mapping, device, write)) {
		address = mapping->span.start + mapping->span.size;
		if (address >= end)
			return emu_device_check(mapping->memory->device);
		mapping = emu_mapping_find(address);
	}
	return emu_invalid(mapping ? "the stream's device was not granted that access" :
				     "a copy crosses a gap between mappings");
}

static CUresult check_host_side(const struct emu_device *device, uint64_t address,
				struct emu_copy *copy)
{
	const struct emu_registration *registration = emu_host_find(address, copy->size);

	if (!address || (emu.strict && emu_mapping_find(address)))
		return emu_invalid("a copy's host address is not host memory");
	if (registration && !emu_span_holds(&registration->span, address, copy->size))
		return emu_invalid("a copy is only partly inside a registration");
	copy->pinned = registration && (registration->portable || registration->owner == device);
	return CUDA_SUCCESS;
}

/* Validate a copy, and record whether its host side is registered and whether it spans devices. */
static CUresult check(struct emu_device *device, struct emu_copy *copy)
{
	struct emu_device *target = NULL, *source = NULL;
	CUresult err;

	if (copy->direction == GM_EMU_DOWNLOAD)
		err = check_host_side(device, copy->to, copy);
	else
		err = check_device_side(device, copy->to, copy->size, true, &target);
	if (err || copy->direction == GM_EMU_FILL)
		return err;
	if (copy->direction == GM_EMU_UPLOAD)
		return check_host_side(device, copy->from, copy);
	err = check_device_side(device, copy->from, copy->size, false, &source);
	if (err || copy->direction == GM_EMU_DOWNLOAD)
		return err;
	if (copy->to < copy->from + copy->size && copy->from < copy->to + copy->size)
		return emu_invalid("a copy's source and target overlap");
	if (source != target)
		copy->direction = GM_EMU_PEER;
	return CUDA_SUCCESS;
}

/* Copy a pageable source aside now, as the driver does, so that the upload can run later. */
static CUresult stage(struct emu_copy *copy)
{
	copy->staged = malloc(copy->size);
	if (!copy->staged)
		return CUDA_ERROR_OUT_OF_MEMORY;
	emu_unlock();
	memcpy(copy->staged, emu_pointer(copy->from), copy->size);
	emu_lock();
	copy->from = (uintptr_t)copy->staged;
	return CUDA_SUCCESS;
}

static bool must_wait(const struct emu_copy *copy, bool blocking)
{
	bool on_host = copy->direction == GM_EMU_UPLOAD || copy->direction == GM_EMU_DOWNLOAD;

	if (copy->staged)
		return false;
	if (on_host)
		return blocking || !copy->pinned;
	return blocking && !emu.strict;
}

static CUresult enqueue(struct emu_stream *stream, struct emu_work *work)
{
	CUresult err = emu_stream_join(stream), failure;

	if (err)
		return err;
	emu_cost_add(EMU_COST_SUBMIT);
	emu_engine_book(stream, &work->copy);
	failure = emu_count(GM_EMU_COPY);
	if (failure) {
		work->copy.size = 0;
		if (emu_error_is_sticky(failure))
			work->copy.fault = failure;
		else
			stream->error = failure;
	}
	return emu_queue_add(stream, work);
}

CUresult emu_copy_submit(struct emu_copy copy, CUstream handle, bool blocking)
{
	struct emu_work work = { .kind = EMU_WORK_COPY, .copy = copy };
	struct emu_stream *stream;
	struct emu_point end;
	CUresult err = emu_stream_use(handle, &stream);

	if (err || !copy.size)
		return err;
	err = check(stream->device, &work.copy);
	if (!err && emu.strict && copy.direction == GM_EMU_UPLOAD && !work.copy.pinned &&
	    !stream->capture.status) {
		err = stage(&work.copy);
		if (!err)
			err = emu_stream_find(handle, &stream);
	}
	if (!err)
		err = enqueue(stream, &work);
	if (err) {
		free(work.copy.staged);
		return err;
	}
	if (!must_wait(&work.copy, blocking))
		return CUDA_SUCCESS;
	end = emu_point_get(stream);
	return emu_stream_wait(&end);
}

static struct emu_copy upload(CUdeviceptr to, const void *from, size_t size)
{
	return (struct emu_copy){
		.direction = GM_EMU_UPLOAD, .to = to, .from = (uintptr_t)from, .size = size
	};
}

static struct emu_copy download(void *to, CUdeviceptr from, size_t size)
{
	return (struct emu_copy){
		.direction = GM_EMU_DOWNLOAD, .to = (uintptr_t)to, .from = from, .size = size
	};
}

static struct emu_copy move(CUdeviceptr to, CUdeviceptr from, size_t size)
{
	return (struct emu_copy){ .direction = GM_EMU_LOCAL, .to = to, .from = from, .size = size };
}

static struct emu_copy fill(CUdeviceptr to, unsigned char value, size_t size)
{
	return (struct emu_copy){
		.direction = GM_EMU_FILL, .to = to, .value = value, .size = size
	};
}

CUresult cuMemcpyHtoD_v2(CUdeviceptr to, const void *from, size_t size)
{
	EMU_ENTER_WORK(cuMemcpyHtoD_v2);
	return emu_copy_submit(upload(to, from, size), NULL, true);
}

CUresult cuMemcpyDtoH_v2(void *to, CUdeviceptr from, size_t size)
{
	EMU_ENTER_WORK(cuMemcpyDtoH_v2);
	return emu_copy_submit(download(to, from, size), NULL, true);
}

CUresult cuMemcpyDtoD_v2(CUdeviceptr to, CUdeviceptr from, size_t size)
{
	EMU_ENTER_WORK(cuMemcpyDtoD_v2);
	return emu_copy_submit(move(to, from, size), NULL, true);
}

CUresult cuMemsetD8_v2(CUdeviceptr to, unsigned char value, size_t size)
{
	EMU_ENTER_WORK(cuMemsetD8_v2);
	return emu_copy_submit(fill(to, value, size), NULL, true);
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
	EMU_ENTER_WORK(cuMemcpyHtoDAsync_v2);
	return emu_copy_submit(upload(to, from, size), stream, false);
}

CUresult cuMemcpyDtoHAsync_v2(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
	EMU_ENTER_WORK(cuMemcpyDtoHAsync_v2);
	return emu_copy_submit(download(to, from, size), stream, false);
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
	EMU_ENTER_WORK(cuMemcpyDtoDAsync_v2);
	return emu_copy_submit(move(to, from, size), stream, false);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream)
{
	EMU_ENTER_WORK(cuMemsetD8Async);
	return emu_copy_submit(fill(to, value, size), stream, false);
}

/* With unified addresses, the addresses say which way a copy goes. */
static struct emu_copy inferred(CUdeviceptr to, CUdeviceptr from, size_t size)
{
	if (!emu_mapping_find(to))
		return download(emu_pointer(to), from, size);
	return emu_mapping_find(from) ? move(to, from, size) : upload(to, emu_pointer(from), size);
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size)
{
	EMU_ENTER_WORK(cuMemcpy);
	return emu_copy_submit(inferred(to, from, size), NULL, true);
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
	EMU_ENTER_WORK(cuMemcpyAsync);
	return emu_copy_submit(inferred(to, from, size), stream, false);
}

static CUresult check_owner(CUdeviceptr address, CUcontext context)
{
	const struct emu_mapping *mapping = emu_mapping_find(address);
	struct emu_device *device;
	CUresult err = emu_context_find(context, &device);

	if (!err && mapping && mapping->memory->device != device)
		return emu_invalid("a peer copy names the wrong context for an address");
	return err;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
			   CUcontext from_context, size_t size, CUstream stream)
{
	EMU_ENTER_WORK(cuMemcpyPeerAsync);
	CUresult err = check_owner(to, to_context);

	if (!err)
		err = check_owner(from, from_context);
	return err ? err : emu_copy_submit(move(to, from, size), stream, false);
}
