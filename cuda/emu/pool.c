// SPDX-License-Identifier: Apache-2.0
/*
 * The stream-ordered allocator. A pool caches nothing: allocating is immediate, and freeing waits
 * for the device. What a capture allocates belongs to its graph, and lasts as long as the context.
 */
#include <stdlib.h>

#include "cuda/emu/emu.h"

struct pool {
	struct emu_device *device;
	uint64_t threshold;
};

static CUresult create(struct emu_device *device, uint64_t *id)
{
	struct pool *pool = calloc(1, sizeof(*pool));

	*id = pool ? emu_id_add(EMU_ID_POOL, pool) : 0;
	if (!*id) {
		free(pool);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	pool->device = device;
	return CUDA_SUCCESS;
}

static CUresult find(CUmemoryPool handle, struct pool **pool)
{
	*pool = emu_id_find(EMU_ID_POOL, (uintptr_t)handle);
	return *pool ? CUDA_SUCCESS : emu_invalid("no such pool");
}

static CUresult pool_of(struct emu_device *device, bool current, CUmemoryPool *pool)
{
	CUresult err = device->default_pool ? CUDA_SUCCESS : create(device, &device->default_pool);

	if (!pool)
		return emu_invalid("a result pointer is NULL");
	current = current && emu_id_find(EMU_ID_POOL, device->pool);
	*pool = (CUmemoryPool)emu_pointer(current ? device->pool : device->default_pool);
	return err;
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device)
{
	EMU_ENTER(cuDeviceGetDefaultMemPool);
	struct emu_device *found;

	return emu_device_find(device, &found) ?: pool_of(found, false, pool);
}

CUresult cuDeviceGetMemPool(CUmemoryPool *pool, CUdevice device)
{
	EMU_ENTER(cuDeviceGetMemPool);
	struct emu_device *found;

	return emu_device_find(device, &found) ?: pool_of(found, true, pool);
}

CUresult cuDeviceSetMemPool(CUdevice device, CUmemoryPool pool)
{
	EMU_ENTER(cuDeviceSetMemPool);
	struct pool *found;
	CUresult err = find(pool, &found);

	if (err)
		return err;
	if (found->device->ordinal != device)
		return emu_invalid("the pool is another device's");
	found->device->pool = (uintptr_t)pool;
	return CUDA_SUCCESS;
}

CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties)
{
	EMU_ENTER(cuMemPoolCreate);
	struct emu_device *device;
	uint64_t id;
	CUresult err;

	if (!pool || !properties || properties->allocType != CU_MEM_ALLOCATION_TYPE_PINNED ||
	    properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
		return emu_invalid("the properties do not describe pinned device memory");
	err = emu_device_find(properties->location.id, &device) ?: create(device, &id);
	if (!err)
		*pool = (CUmemoryPool)emu_pointer(id);
	return err;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool)
{
	EMU_ENTER(cuMemPoolDestroy);
	struct pool *found;
	CUresult err = find(pool, &found);

	if (err)
		return err;
	if (found->device->default_pool == (uintptr_t)pool)
		return emu_invalid("the default pool is for good");
	emu_id_remove((uintptr_t)pool);
	free(found);
	return CUDA_SUCCESS;
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value)
{
	EMU_ENTER(cuMemPoolGetAttribute);
	const struct emu_reservation *allocation;
	struct pool *found;
	uint64_t used = 0;
	CUresult err = value ? find(pool, &found) : emu_invalid("a result pointer is NULL");

	if (err)
		return err;
	LIST_FOREACH(allocation, &found->device->allocations, link)
		used += allocation->pool == pool ? allocation->requested : 0;
	if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
		*(cuuint64_t *)value = found->threshold;
	else if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT ||
		 attribute == CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
		*(cuuint64_t *)value = used;
	else
		return CUDA_ERROR_NOT_SUPPORTED;
	return CUDA_SUCCESS;
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void *value)
{
	EMU_ENTER(cuMemPoolSetAttribute);
	struct pool *found;
	CUresult err = value ? find(pool, &found) : emu_invalid("a value is NULL");

	if (err || attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
		return err ?: CUDA_ERROR_NOT_SUPPORTED;
	found->threshold = *(cuuint64_t *)value;
	return CUDA_SUCCESS;
}

/* Every device can reach a pool's memory already, as it can that of cuMemAlloc(). */
CUresult cuMemPoolSetAccess(CUmemoryPool pool, const CUmemAccessDesc *grants, size_t count)
{
	EMU_ENTER(cuMemPoolSetAccess);
	struct pool *found;

	return grants && count ? find(pool, &found) : emu_invalid("no grant");
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t keep)
{
	EMU_ENTER(cuMemPoolTrimTo);
	struct pool *found;

	(void)keep;
	return find(pool, &found);
}

static CUresult allocate(CUdeviceptr *address, size_t size, CUmemoryPool pool,
			 const struct emu_stream *stream)
{
	const bool captured = stream->capture.status;
	struct emu_reservation *allocation;
	struct pool *found;
	CUresult err = find(pool, &found) ?: emu_alloc_create(found->device, size, address);

	if (err)
		return err;
	allocation = emu_mapping_find(*address)->reservation;
	allocation->context = NULL;
	allocation->pool = pool;
	allocation->captured = captured;
	return CUDA_SUCCESS;
}

CUresult cuMemAllocAsync(CUdeviceptr *address, size_t size, CUstream stream)
{
	EMU_ENTER(cuMemAllocAsync);
	struct emu_stream *queue;
	CUmemoryPool pool;
	CUresult err = emu_stream_use(stream, &queue) ?: pool_of(queue->device, true, &pool);

	return err ?: allocate(address, size, pool, queue);
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr *address, size_t size, CUmemoryPool pool,
				 CUstream stream)
{
	EMU_ENTER(cuMemAllocFromPoolAsync);
	struct emu_stream *queue;

	return emu_stream_use(stream, &queue) ?: allocate(address, size, pool, queue);
}

static CUresult free_in_order(CUdeviceptr address, CUstream handle)
{
	const struct emu_mapping *mapping;
	struct emu_stream *stream;
	CUresult err = emu_stream_use(handle, &stream);

	if (err)
		return err;
	if (!stream->capture.status) {
		emu_queue_drain(stream->device, NULL);
		return emu_alloc_drain_and_free(address);
	}
	mapping = emu_mapping_find(address);
	if (!mapping || !mapping->reservation->captured)
		return emu_invalid("a capture can free only what its graph allocates");
	return CUDA_SUCCESS;
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream)
{
	EMU_ENTER(cuMemFreeAsync);
	return free_in_order(address, stream);
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream)
{
	EMU_ENTER(cuMemFreeAsync_ptsz);
	return free_in_order(address, emu_stream_of_thread(stream));
}
