// SPDX-License-Identifier: Apache-2.0
/*
 * Questions about a pointer. To the driver a file is some mappings side by side, with no context,
 * and while it is swapped out it is nothing. The program must see the allocation that it made.
 */
#include "preload/heap.h"

/* Far from the numbers that the driver gives. */
#define FIRST_BUFFER_ID (UINT64_C(1) << 62)

static bool is_live(const struct gm_range *range)
{
	return range->kind != GM_RANGE_FREE && range->kind != GM_RANGE_FREEING;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
	struct gm_range range;

	if (!gm_range_find(address, &range))
		return GM_REAL(cuMemGetAddressRange_v2, base, size, address);
	if (!is_live(&range))
		return CUDA_ERROR_NOT_FOUND;
	if (base)
		*base = range.address;
	if (size)
		*size = range.asked;
	return CUDA_SUCCESS;
}

static bool answer_for_allocation(const struct gm_range *range, int attribute, void *value)
{
	CUcontext context = range->heap ? range->heap->context : range->context;

	if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT)
		*(CUcontext *)value = context;
	else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
		*(CUdeviceptr *)value = range->address;
	else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
		*(size_t *)value = range->asked;
	else if (attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
		*(int *)value = range->heap && context;
	else if (attribute == CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE)
		*(CUmemoryPool *)value = range->heap ? range->heap->pool : NULL;
	else
		return false;
	return true;
}

/* Return: false if the driver's answer is right. */
static bool answer(const struct gm_range *range, int attribute, void *value)
{
	const bool view = range->kind == GM_RANGE_VIEW;

	if (!value)
		return false;
	if (attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID)
		*(unsigned long long *)value = FIRST_BUFFER_ID + range->serial;
	else if (attribute == CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR)
		*(CUdeviceptr *)value = range->address;
	else if (attribute == CU_POINTER_ATTRIBUTE_MAPPING_SIZE)
		*(size_t *)value = range->size;
	else if (attribute == CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES)
		*(CUmemAllocationHandleType *)value = view ? gm_virtual_handle_types(range) : 0;
	else
		return !view && answer_for_allocation(range, attribute, value);
	return true;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
	struct gm_range range;
	CUresult code = CUDA_SUCCESS;

	if (!gm_range_find(address, &range))
		return GM_REAL(cuPointerGetAttribute, value, attribute, address);
	if (!is_live(&range))
		return CUDA_ERROR_INVALID_VALUE;
	if (answer(&range, attribute, value))
		return CUDA_SUCCESS;
	if ((int)attribute == CU_POINTER_ATTRIBUTE_P2P_TOKENS)
		code = gm_range_hold(address, 1, GM_RDMA);
	return code ?: GM_REAL_GATED(cuPointerGetAttribute, value, attribute, address);
}

CUresult cuPointerGetAttributes(unsigned int count, CUpointer_attribute *attributes, void **values,
				CUdeviceptr address)
{
	struct gm_range range;
	CUresult code;

	if (!gm_range_find(address, &range))
		return GM_REAL(cuPointerGetAttributes, count, attributes, values, address);
	code = GM_REAL_GATED(cuPointerGetAttributes, count, attributes, values, address);
	for (unsigned int i = 0; !code && is_live(&range) && i < count; i++)
		answer(&range, attributes[i], values[i]);
	return code;
}

/* Its one attribute is set by programs that are about to hand the memory to another device. */
CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute,
			       CUdeviceptr address)
{
	return gm_range_hold(address, 1, GM_RDMA) ?:
		       GM_REAL(cuPointerSetAttribute, value, attribute, address);
}
