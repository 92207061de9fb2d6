// SPDX-License-Identifier: Apache-2.0
/* cuMemAlloc(), implemented as a reservation with one mapping, and the pointer queries. */
#include "cuda/emu/emu.h"

#define PITCH 512

static CUresult map_allocation(struct emu_memory *memory, size_t requested, CUdeviceptr *address)
{
	size_t alignment = memory->size < EMU_HUGE_PAGE ? emu.page : EMU_HUGE_PAGE;
	struct emu_reservation *allocation = emu_reservation_create(memory->size, alignment, 0);
	struct emu_mapping *mapping;
	CUresult err;

	if (!allocation)
		return CUDA_ERROR_OUT_OF_MEMORY;
	err = emu_mapping_create(allocation, allocation->span.start, memory, &mapping);
	if (err)
		goto unreserve;
	/* Grant every device: the driver can copy this memory between any two, via the host. */
	err = emu_mapping_grant(mapping, UINT64_MAX, UINT64_MAX);
	if (err)
		goto unmap;
	emu_cost_add(EMU_COST_SET_ACCESS);
	allocation->owner = memory->device;
	allocation->context = emu_context_top();
	allocation->requested = requested;
	LIST_INSERT_HEAD(&memory->device->allocations, allocation, link);
	*address = allocation->span.start;
	return CUDA_SUCCESS;

unmap:
	emu_mapping_destroy(mapping);
unreserve:
	emu_reservation_destroy(allocation);
	return err;
}

CUresult emu_alloc_map(struct emu_memory *memory, size_t requested, CUdeviceptr *address)
{
	CUresult err = map_allocation(memory, requested, address);

	emu_memory_put(memory);
	return err;
}

CUresult emu_alloc_create(struct emu_device *device, size_t size, CUdeviceptr *address)
{
	struct emu_memory *memory;

	if (!address || !size)
		return emu_invalid("cuMemAlloc needs a size and a result pointer");
	if (size > (size_t)device->memory)
		return CUDA_ERROR_OUT_OF_MEMORY;
	return emu_memory_create(device, emu_round_up(size, emu.page), false, &memory) ?:
		       emu_alloc_map(memory, size, address);
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size)
{
	EMU_ENTER(cuMemAlloc_v2);
	struct emu_device *device;

	return emu_context_current(&device) ?: emu_alloc_create(device, size, address);
}

CUresult cuMemAllocPitch_v2(CUdeviceptr *address, size_t *pitch, size_t width, size_t height,
			    unsigned int element)
{
	EMU_ENTER(cuMemAllocPitch_v2);
	struct emu_device *device;
	size_t size;

	if (!pitch || (element != 4 && element != 8 && element != 16))
		return emu_invalid("cuMemAllocPitch has a bad argument");
	*pitch = emu_round_up(width, PITCH);
	if (__builtin_mul_overflow(*pitch, height, &size))
		return CUDA_ERROR_OUT_OF_MEMORY;
	return emu_context_current(&device) ?: emu_alloc_create(device, size, address);
}

void emu_alloc_free(struct emu_reservation *allocation)
{
	LIST_REMOVE(allocation, link);
	emu_cost_add(EMU_COST_RELEASE);
	emu_mapping_destroy(emu_mapping_find(allocation->span.start));
	emu_reservation_destroy(allocation);
}

CUresult emu_alloc_drain_and_free(CUdeviceptr address)
{
	struct emu_mapping *mapping = emu_mapping_find(address);

	if (!address)
		return CUDA_SUCCESS;
	if (mapping && mapping->reservation->owner) {
		/* Unlike cuMemUnmap(), cuMemFree() waits for queued work. */
		emu_queue_drain(mapping->reservation->owner, NULL);
		mapping = emu_mapping_find(address);
	}
	if (!mapping || !mapping->reservation->owner || mapping->span.start != address)
		return emu_invalid("the address is not from cuMemAlloc");
	emu_alloc_free(mapping->reservation);
	return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address)
{
	EMU_ENTER(cuMemFree_v2);
	struct emu_device *device;

	return emu_context_current(&device) ?: emu_alloc_drain_and_free(address);
}

struct pointer {
	CUmemorytype type; /* 0 for an unknown pointer */
	CUcontext context;
	int ordinal;
	struct emu_span range, mapped;
};

static struct pointer inspect(uint64_t address)
{
	const struct emu_registration *host = emu_host_find(address, 1);
	const struct emu_mapping *mapping = emu_mapping_find(address);
	struct pointer pointer = { .ordinal = -2 };

	if (mapping) {
		pointer.type = CU_MEMORYTYPE_DEVICE;
		pointer.context = mapping->reservation->context;
		pointer.ordinal = mapping->memory->device->ordinal;
		pointer.range = mapping->reservation->span;
		pointer.mapped = mapping->span;
		if (mapping->reservation->owner)
			pointer.range.size = pointer.mapped.size = mapping->reservation->requested;
	} else if (host) {
		pointer.type = CU_MEMORYTYPE_HOST;
		pointer.context = (CUcontext)host->owner;
		pointer.ordinal = host->owner->ordinal;
		pointer.range = pointer.mapped = host->span;
	}
	return pointer;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
	EMU_ENTER(cuMemGetAddressRange_v2);
	struct pointer pointer = inspect(address);
	struct emu_device *device;
	CUresult err = emu_context_current(&device);

	if (err)
		return err;
	if (!emu_span_holds(&pointer.mapped, address, 1))
		return CUDA_ERROR_NOT_FOUND;
	if (base)
		*base = pointer.mapped.start;
	if (size)
		*size = pointer.mapped.size;
	return CUDA_SUCCESS;
}

/* Boolean attributes are written as one byte, which also works for a zeroed int. */
static CUresult describe(const struct pointer *pointer, uint64_t address,
			 CUpointer_attribute attribute, void *value)
{
	switch (value ? (int)attribute : 0) {
	case CU_POINTER_ATTRIBUTE_CONTEXT:
		*(CUcontext *)value = pointer->context;
		break;
	case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
		*(unsigned int *)value = pointer->type;
		break;
	case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
		*(CUdeviceptr *)value = pointer->type ? address : 0;
		break;
	case CU_POINTER_ATTRIBUTE_HOST_POINTER:
		*(char **)value = pointer->type == CU_MEMORYTYPE_HOST ? emu_pointer(address) : NULL;
		break;
	case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
		*(int *)value = pointer->ordinal;
		break;
	case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
		*(CUdeviceptr *)value = pointer->range.start;
		break;
	case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
		*(size_t *)value = pointer->range.size;
		break;
	case CU_POINTER_ATTRIBUTE_IS_MANAGED:
		*(bool *)value = false;
		break;
	case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
		*(bool *)value = pointer->type == CU_MEMORYTYPE_DEVICE && pointer->context;
		break;
	case CU_POINTER_ATTRIBUTE_MAPPED:
		*(bool *)value = pointer->type != 0;
		break;
	default:
		return CUDA_ERROR_INVALID_VALUE;
	}
	return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
	EMU_ENTER(cuPointerGetAttribute);
	struct pointer pointer = inspect(address);

	if (!pointer.type ||
	    (attribute == CU_POINTER_ATTRIBUTE_HOST_POINTER && pointer.type != CU_MEMORYTYPE_HOST))
		return CUDA_ERROR_INVALID_VALUE;
	return describe(&pointer, address, attribute, value);
}

/* Unlike cuPointerGetAttribute(), this succeeds for an unknown pointer, and gives empty values. */
CUresult cuPointerGetAttributes(unsigned int count, CUpointer_attribute *attributes, void **values,
				CUdeviceptr address)
{
	EMU_ENTER(cuPointerGetAttributes);
	struct pointer pointer = inspect(address);
	CUresult err = attributes && values ? CUDA_SUCCESS : emu_invalid("a list is NULL");
	struct emu_device *device;

	/* NVIDIA documents that this call can fail for lack of a context. */
	if (!err && emu.strict)
		err = emu_context_current(&device);
	for (unsigned int i = 0; !err && i < count; i++)
		err = describe(&pointer, address, attributes[i], values[i]);
	return err;
}
