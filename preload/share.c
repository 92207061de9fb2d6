// SPDX-License-Identifier: Apache-2.0
/*
 * Memory that something outside the process is about to reach. The gate cannot see those accesses,
 * so it is held firmly from then on.
 *
 * The driver's legacy IPC does not work on mappings. Our handle names the file instead, and a
 * program under `gpumem run` opens it by attaching that.
 */
#include <stdlib.h>
#include <string.h>

#include "preload/heap.h"

#define MAGIC "gpumem\0\1"

struct ipc_handle {
	char magic[8];
	uint64_t handle, generation, offset, size;
	uint64_t address, serial; /* in the exporter */
};

_Static_assert(sizeof(struct ipc_handle) <= sizeof(CUipcMemHandle), "it must fit");

CUresult cuIpcGetMemHandle(CUipcMemHandle *result, CUdeviceptr address)
{
	struct ipc_handle ours;
	struct gm_range block;
	CUresult code;

	if (!gm_range_find(address, &block))
		return GM_REAL(cuIpcGetMemHandle, result, address);
	if (!result || block.kind != GM_RANGE_BLOCK || !block.heap->context)
		return CUDA_ERROR_INVALID_VALUE;
	code = gm_file_hold(block.file, "shared by cuIpcGetMemHandle");
	if (code)
		return code;
	ours = (struct ipc_handle){
		.handle = block.file->handle,
		.generation = block.file->generation,
		.offset = block.address - gpumem_buffer_pointer(block.file->buffer),
		.size = block.asked,
		.address = block.address,
		.serial = block.serial,
	};
	memcpy(ours.magic, MAGIC, sizeof(ours.magic));
	memset(result, 0, sizeof(*result));
	memcpy(result, &ours, sizeof(ours));
	return CUDA_SUCCESS;
}

/* Return: the address at which @context has it open already, with one more reference; or 0. */
static CUdeviceptr reopen(const struct ipc_handle *wanted, CUcontext context)
{
	CUdeviceptr address = 0;
	const struct gm_file *file;

	gm_lock();
	gm_for_each_file(file)
	{
		struct gm_range *range;

		if (file->handle != wanted->handle)
			continue;
		range = gm_range_at(gpumem_buffer_pointer(file->buffer) + wanted->offset);
		if (range && range->kind == GM_RANGE_IMPORT && range->file == file &&
		    range->context == context && range->size == wanted->size &&
		    range->address == gpumem_buffer_pointer(file->buffer) + wanted->offset) {
			range->opens++;
			address = range->address;
			break;
		}
	}
	gm_unlock();
	return address;
}

static CUresult import(CUdeviceptr *address, const struct ipc_handle *wanted, CUcontext context)
{
	struct gm_range *range;
	struct gpumem_stat stat;
	struct gm_file *file;
	CUresult code;
	uint64_t used;
	int err;

	/* Only a program can find a file that has been deleted under another. */
	gm_room_announce(GPUMEM_IOC_HANDLE_DEVICE(wanted->handle), &used);
	err = gpumem_lookup(gm_session_mount(), wanted->handle, wanted->generation, &stat);
	if (err || !wanted->size || wanted->offset > stat.size ||
	    wanted->size > stat.size - wanted->offset)
		return CUDA_ERROR_INVALID_VALUE;
	err = gm_file_map(wanted->handle, -1, 0, true, &file);
	if (err)
		return gm_file_report(err, "cuIpcOpenMemHandle fails");
	range = malloc(sizeof(*range));
	code = range ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
	if (!code && gpumem_grant(file->buffer, gm_current_gpu()))
		code = CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
	if (code) {
		gm_file_free(file);
		free(range);
		return code;
	}
	*range = (struct gm_range){
		.address = gpumem_buffer_pointer(file->buffer) + wanted->offset,
		.size = wanted->size,
		.asked = wanted->size,
		.kind = GM_RANGE_IMPORT,
		.ordinal = gpumem_buffer_ordinal(file->buffer),
		.file = file,
		.context = context,
		.opens = 1,
	};
	*address = range->address;
	gm_lock();
	gm_range_add(range);
	gm_unlock();
	return CUDA_SUCCESS;
}

static CUresult open_ours(CUdeviceptr *address, const CUipcMemHandle *handle, unsigned int flags)
{
	struct ipc_handle wanted;
	struct gm_range own;
	CUcontext context;
	CUresult code = GM_REAL(cuCtxGetCurrent, &context);

	memcpy(&wanted, handle, sizeof(wanted));
	if (code)
		return code;
	if (!address || flags > 1 || !gm_session_mount())
		return CUDA_ERROR_INVALID_VALUE;
	/* The driver refuses a process its own handles too. */
	if (!context || (gm_range_find(wanted.address, &own) && own.kind == GM_RANGE_BLOCK &&
			 own.file->handle == wanted.handle))
		return CUDA_ERROR_INVALID_CONTEXT;
	*address = reopen(&wanted, context);
	return *address ? CUDA_SUCCESS : import(address, &wanted, context);
}

static bool is_ours(const CUipcMemHandle *handle)
{
	return !memcmp(handle, MAGIC, sizeof(MAGIC) - 1);
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned int flags)
{
	return is_ours(&handle) ? open_ours(address, &handle, flags) :
				  GM_REAL(cuIpcOpenMemHandle, address, handle, flags);
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcMemHandle handle, unsigned int flags)
{
	return is_ours(&handle) ? open_ours(address, &handle, flags) :
				  GM_REAL(cuIpcOpenMemHandle_v2, address, handle, flags);
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address)
{
	struct gm_range *range;
	bool stays;

	gm_real();
	gm_lock();
	range = gm_range_at(address);
	stays = range && range->kind == GM_RANGE_IMPORT && range->address == address &&
		--range->opens;
	gm_unlock();
	if (!range)
		return GM_REAL(cuIpcCloseMemHandle, address);
	return stays ? CUDA_SUCCESS : gm_free_now(address, GM_RANGE_IMPORT);
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr address, size_t size,
				       CUmemRangeHandleType type, unsigned long long flags)
{
	return gm_range_hold(address, size, "exported by cuMemGetHandleForAddressRange") ?:
		       GM_REAL(cuMemGetHandleForAddressRange, handle, address, size, type, flags);
}

CUresult cuMulticastBindAddr(CUmemGenericAllocationHandle group, size_t at, CUdeviceptr address,
			     size_t size, unsigned long long flags)
{
	return gm_range_hold(address, size, GM_MULTICAST) ?:
		       GM_REAL(cuMulticastBindAddr, group, at, address, size, flags);
}

CUresult cuMulticastBindAddr_v2(CUmemGenericAllocationHandle group, CUdevice device, size_t at,
				CUdeviceptr address, size_t size, unsigned long long flags)
{
	return gm_range_hold(address, size, GM_MULTICAST) ?:
		       GM_REAL(cuMulticastBindAddr_v2, group, device, at, address, size, flags);
}

CUresult cuLogicalEndpointBindAddr(CUlogicalEndpointId endpoint, CUdevice device, cuuint64_t at,
				   void *address, cuuint64_t size, unsigned long long flags)
{
	return gm_range_hold((uintptr_t)address, size, GM_MULTICAST) ?:
		       GM_REAL(cuLogicalEndpointBindAddr, endpoint, device, at, address, size,
			       flags);
}
