// SPDX-License-Identifier: Apache-2.0
/* What the program is told about memory. Programs size their caches by it, from CUDA or NVML. */
#include "preload/heap.h"

#define UUID_SIZE 96

GM_EXPORT nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory);
GM_EXPORT nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory);

static uint64_t capped(uint64_t bytes)
{
	return gm_run.limit ? MIN(bytes, gm_run.limit) : bytes;
}

/* Memory that the program has freed in stream order should show as free. */
static void settle(void)
{
	gm_free_collect(false);
	gm_heap_trim_all(false);
}

CUresult cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes)
{
	CUresult code = GM_REAL(cuMemGetInfo_v2, free_bytes, total_bytes);
	struct gm_budget budget;

	if (code)
		return code;
	settle();
	if (free_bytes)
		*free_bytes = gm_budget_of_gpu(gm_current_gpu(), &budget) < 0 ?
				      capped(*free_bytes) :
				      budget.free;
	if (total_bytes)
		*total_bytes = capped(*total_bytes);
	return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *bytes, CUdevice device)
{
	CUresult code = GM_REAL(cuDeviceTotalMem_v2, bytes, device);

	if (!code)
		*bytes = capped(*bytes);
	return code;
}

/* This must not start CUDA: programs ask NVML so that they can still fork. */
static uint64_t obtainable(const void *query, nvmlDevice_t gpu, uint64_t driver_free)
{
	nvmlReturn_t (*get_uuid)(nvmlDevice_t device, char *uuid, unsigned int size) =
		gm_lookup_beside(query, "nvmlDeviceGetUUID");
	struct gpumem *mount = gm_session_open();
	struct gm_budget budget;
	char uuid[UUID_SIZE];
	int device;

	if (!mount || !get_uuid || get_uuid(gpu, uuid, sizeof(uuid)))
		return capped(driver_free);
	device = gpumem_device_of_uuid(mount, uuid);
	if (device < 0 || gm_budget_read((unsigned int)device, &budget))
		return capped(driver_free);
	return budget.free;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory)
{
	typeof(&nvmlDeviceGetMemoryInfo) real =
		gm_lookup_foreign(__func__, __builtin_return_address(0));
	nvmlReturn_t code = real ? real(device, memory) : NVML_ERROR_UNINITIALIZED;

	if (code)
		return code;
	memory->free = obtainable(real, device, memory->free);
	memory->total = capped(memory->total);
	memory->used = memory->total - MIN(memory->free, memory->total);
	return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory)
{
	typeof(&nvmlDeviceGetMemoryInfo_v2) real =
		gm_lookup_foreign(__func__, __builtin_return_address(0));
	nvmlReturn_t code = real ? real(device, memory) : NVML_ERROR_UNINITIALIZED;

	if (code)
		return code;
	memory->free = obtainable(real, device, memory->free);
	if (capped(memory->total) < memory->total)
		memory->reserved = 0;
	memory->total = capped(memory->total);
	memory->used = memory->total - MIN(memory->free + memory->reserved, memory->total);
	return NVML_SUCCESS;
}
