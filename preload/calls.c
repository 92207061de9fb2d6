// SPDX-License-Identifier: Apache-2.0
/*
 * cuMemAlloc() implemented on libgpumem's pool, and the queries that must agree with it. A call
 * that is not about the pool's memory goes to the driver, which also reports any misuse.
 */
#include <errno.h>
#include <sys/param.h>

#include "preload/preload.h"

/* Errors that mean a limit of the mount. Falling back to the driver would bypass the limit. */
static const int limits[] = { -ENOSPC, -EDQUOT, -EFBIG, -EOVERFLOW, -ENOMEM };

/* Return: whether @err is in limits[]. The first error of each kind is explained on stderr. */
static bool report_limit(int err)
{
	static atomic_flag said[sizeof(limits) / sizeof(*limits)];

	for (size_t i = 0; i < sizeof(limits) / sizeof(*limits); i++) {
		if (err == limits[i]) {
			gm_warn_once(&said[i], gpumem_error(), "the program is told out of memory");
			return true;
		}
	}
	return false;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size)
{
	static atomic_flag said = ATOMIC_FLAG_INIT;
	uint64_t pointer;
	CUdevice ordinal;
	int err;

	if (!address || !size || size < gm_session_min_size() ||
	    GM_REAL(cuCtxGetDevice, &ordinal) || !gm_session_mount())
		return GM_REAL(cuMemAlloc_v2, address, size);
	do
		err = gpumem_pool_alloc(ordinal, size, &pointer);
	while (err == -EINTR || ((err == -ENOSPC || err == -EDQUOT) && gm_free_flush()));
	if (!err) {
		*address = pointer;
		return CUDA_SUCCESS;
	}
	if (report_limit(err))
		return CUDA_ERROR_OUT_OF_MEMORY;
	/* A daemon that has died, or a GPU that it does not serve, should not stop the program. */
	gm_warn_once(&said, gpumem_error(), "such allocations go to the driver instead");
	return GM_REAL(cuMemAlloc_v2, address, size);
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *size, CUdeviceptr address)
{
	struct gpumem_block block;

	if (gpumem_pool_find(address, &block))
		return GM_REAL(cuMemGetAddressRange_v2, base, size, address);
	if (base)
		*base = block.pointer;
	if (size)
		*size = block.size;
	return CUDA_SUCCESS;
}

/* To the driver, a pool block is just a mapping, with a rounded size and no context. */
static bool answer(const struct gpumem_block *block, CUpointer_attribute attribute, void *value)
{
	if (!value)
		return false;
	if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT)
		*(CUcontext *)value = block->context;
	else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
		*(CUdeviceptr *)value = block->pointer;
	else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
		*(size_t *)value = block->size;
	else
		return false;
	return true;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address)
{
	struct gpumem_block block;

	if (!gpumem_pool_find(address, &block) && answer(&block, attribute, value))
		return CUDA_SUCCESS;
	return GM_REAL(cuPointerGetAttribute, value, attribute, address);
}

CUresult cuPointerGetAttributes(unsigned int count, CUpointer_attribute *attributes, void **values,
				CUdeviceptr address)
{
	CUresult err = GM_REAL(cuPointerGetAttributes, count, attributes, values, address);
	struct gpumem_block block;

	if (err || gpumem_pool_find(address, &block))
		return err;
	for (unsigned int i = 0; i < count; i++)
		answer(&block, attributes[i], values[i]);
	return CUDA_SUCCESS;
}

static int64_t figure(const struct gpumem_device *device, const char *key)
{
	uint64_t value = 0;

	gpumem_device_number(device, key, &value);
	return (int64_t)value;
}

/* The most that one allocation could get. Programs size their caches from cuMemGetInfo(). */
static size_t obtainable(const struct gpumem_device *device, size_t driver_free)
{
	int64_t untaken = MIN(figure(device, "limit_bytes") - figure(device, "device_bytes"),
			      (int64_t)driver_free - figure(device, "headroom_bytes"));
	int64_t cold = MIN(figure(device, "used_bytes") - figure(device, "pinned_bytes"),
			   figure(device, "swap_limit_bytes") - figure(device, "swapped_bytes"));
	int64_t bytes = MAX(0, untaken + figure(device, "spare_bytes") + cold);

	if (gpumem_device_text(device, "user_available_bytes"))
		bytes = MIN(bytes, figure(device, "user_available_bytes") &
					   -figure(device, "granularity"));
	return (size_t)bytes;
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
	CUresult err = GM_REAL(cuMemGetInfo_v2, free_bytes, total_bytes);
	struct gpumem_device *snapshot;
	struct gpumem *mount;
	CUdevice ordinal;
	int device;

	if (err || !free_bytes || GM_REAL(cuCtxGetDevice, &ordinal))
		return err;
	mount = gm_session_mount();
	device = mount ? gpumem_device_of_ordinal(mount, ordinal) : -ENODEV;
	if (device >= 0 && !gpumem_device_read(mount, (unsigned int)device, &snapshot)) {
		*free_bytes = obtainable(snapshot, *free_bytes);
		gpumem_device_free(snapshot);
	}
	return CUDA_SUCCESS;
}

static CUresult grant_pool_of(CUcontext peer)
{
	static atomic_flag said = ATOMIC_FLAG_INIT;
	CUdevice user, owner;
	CUresult err = GM_REAL(cuCtxGetDevice, &user);

	if (!err)
		err = GM_REAL(cuCtxPushCurrent_v2, peer);
	if (err)
		return err;
	err = GM_REAL(cuCtxGetDevice, &owner);
	GM_REAL(cuCtxPopCurrent_v2, &peer);
	if (err || !gpumem_pool_grant(owner, user))
		return err;
	gm_warn_once(&said, gpumem_error(), "peer access is refused as out of memory");
	return CUDA_ERROR_OUT_OF_MEMORY;
}

/*
 * The driver's call covers all of the peer's cuMemAlloc() memory, but each pool block needs its own
 * grant. Grant on "already enabled" too: programs treat that as success, and the grants of the
 * earlier call may have failed.
 */
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned int flags)
{
	CUresult err = GM_REAL(cuCtxEnablePeerAccess, peer, flags);

	if (err && err != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
		return err;
	return grant_pool_of(peer) ?: err;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
		     const CUmemAllocationProp *prop, unsigned long long flags)
{
	static atomic_flag said = ATOMIC_FLAG_INIT;

	gm_warn_once(&said, "the program calls cuMemCreate, as PyTorch's expandable segments do",
		     "that memory will not be files");
	return GM_REAL(cuMemCreate, handle, size, prop, flags);
}
