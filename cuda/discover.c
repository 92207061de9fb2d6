// SPDX-License-Identifier: Apache-2.0
/* What each GPU is and can do. Nothing here needs a context. */
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/internal.h"

static int read_attribute(struct gm_gpu *gpu, CUdevice_attribute attribute, int *value)
{
	return gm_call(gpu, cuDeviceGetAttribute, value, attribute, gpu->device);
}

static int read_identity(struct gm_gpu *gpu)
{
	struct gm_gpu_info *info = &gpu->info;
	size_t memory;
	int ret;

	ret = gm_call(gpu, cuDeviceGet, &gpu->device, (int)info->ordinal);
	ret = ret ?: gm_call(gpu, cuDeviceGetName, info->name, sizeof(info->name) - 1, gpu->device);
	ret = ret   ?:
		      gm_gpu_check(gpu, "cuDeviceGetUuid",
				   gm_driver_uuid(gpu->driver, gpu->device, info->uuid));
	ret = ret ?: gm_call(gpu, cuDeviceGetPCIBusId, info->pci, sizeof(info->pci), gpu->device);
	ret = ret ?: gm_call(gpu, cuDeviceTotalMem_v2, &memory, gpu->device);
	if (ret)
		return ret;

	/* The driver writes capitals, and sysfs does not. */
	for (char *c = info->pci; *c; c++)
		*c = (char)tolower((unsigned char)*c);
	info->memory = memory;
	gpu->last_free = memory;
	return 0;
}

static int read_features(struct gm_gpu *gpu)
{
	struct gm_gpu_info *info = &gpu->info;
	int sms, mode, vmm, exports, rdma, integrated;
	const struct {
		CUdevice_attribute attribute;
		int *value;
	} wanted[] = {
		{ CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &info->major },
		{ CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &info->minor },
		{ CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &sms },
		{ CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, &mode },
		{ CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, &vmm },
		{ CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, &exports },
		{ CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, &rdma },
		{ CU_DEVICE_ATTRIBUTE_INTEGRATED, &integrated },
	};

	for (size_t i = 0; i < sizeof(wanted) / sizeof(*wanted); i++) {
		int ret = read_attribute(gpu, wanted[i].attribute, wanted[i].value);

		if (ret)
			return ret;
	}

	info->sms = sms;
	info->integrated = integrated;
	info->exclusive = mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS;
	if (!vmm)
		info->unusable = "virtual memory management";
	else if (!exports)
		info->unusable = "export of memory as file descriptors";
	else if (mode == CU_COMPUTEMODE_PROHIBITED)
		info->unusable = "a compute mode that allows contexts";

	gpu->allocation = (CUmemAllocationProp){
		.type = CU_MEM_ALLOCATION_TYPE_PINNED,
		.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
		.location = { CU_MEM_LOCATION_TYPE_DEVICE, (int)info->ordinal },
	};
	gpu->rdma = rdma ? GM_RDMA_UNTRIED : GM_RDMA_OFF;
	return 0;
}

static int read_granularity(struct gm_gpu *gpu)
{
	size_t granularity = 0;
	int ret = 0;

	if (!gpu->info.unusable)
		ret = gm_call(gpu, cuMemGetAllocationGranularity, &granularity, &gpu->allocation,
			      CU_MEM_ALLOC_GRANULARITY_MINIMUM);
	gpu->info.granularity = granularity;
	return ret;
}

/* Peers are kept sorted by the driver's rank, and then by ordinal. */
static int read_peers(struct gm_gpu *gpu, int *ranks)
{
	for (unsigned int i = 0; i < gpu->cuda->info.gpu_count; i++) {
		CUdevice peer = gpu->cuda->gpus[i].device;
		unsigned int at = gpu->info.peer_count;
		int reachable, rank, ret;

		if (i == gpu->info.ordinal)
			continue;
		ret = gm_call(gpu, cuDeviceCanAccessPeer, &reachable, gpu->device, peer);
		if (!ret && reachable)
			ret = gm_call(gpu, cuDeviceGetP2PAttribute, &rank,
				      CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK, gpu->device, peer);
		if (ret)
			return ret;
		if (!reachable)
			continue;

		for (; at && ranks[at - 1] > rank; at--) {
			ranks[at] = ranks[at - 1];
			gpu->peers[at] = gpu->peers[at - 1];
		}
		ranks[at] = rank;
		gpu->peers[at] = i;
		gpu->info.peer_count++;
	}
	return 0;
}

static int find_peers(struct gm_gpu *gpu)
{
	unsigned int count = gpu->cuda->info.gpu_count;
	int *ranks = calloc(count, sizeof(*ranks));
	int ret;

	gpu->peers = calloc(count, sizeof(*gpu->peers));
	gpu->info.peers = gpu->peers;
	ret = ranks && gpu->peers ? read_peers(gpu, ranks) : -ENOMEM;
	free(ranks);
	return ret;
}

static int examine(struct gm_gpu *gpu)
{
	int ret = read_identity(gpu) ?: read_features(gpu) ?: read_granularity(gpu);

	if (!ret)
		gm_numa_discover(gpu);
	return ret;
}

static int for_each_gpu(struct gm_cuda *cuda, int (*step)(struct gm_gpu *gpu), char *why,
			size_t why_size)
{
	for (unsigned int i = 0; i < cuda->info.gpu_count; i++) {
		struct gm_gpu *gpu = &cuda->gpus[i];
		int ret = step(gpu);

		if (ret) {
			snprintf(
				why, why_size,
				"GPU %u: %s: see what nvidia-smi says, or hide it with CUDA_VISIBLE_DEVICES",
				i, gpu->error[0] ? gpu->error : strerror(-ret));
			return ret;
		}
	}
	return 0;
}

int gm_gpus_discover(struct gm_cuda *cuda, unsigned int count, char *why, size_t why_size)
{
	cuda->gpus = calloc(count, sizeof(*cuda->gpus));
	if (!cuda->gpus) {
		snprintf(why, why_size, "%s", strerror(ENOMEM));
		return -ENOMEM;
	}
	cuda->info.gpu_count = count;
	for (unsigned int i = 0; i < count; i++) {
		cuda->gpus[i] = (struct gm_gpu){
			.cuda = cuda,
			.driver = &cuda->driver,
			.info.ordinal = i,
			.lock = GM_MUTEX_INITIALIZER(GM_RANK_GPU),
			.pool_lock = GM_ADAPTIVE_MUTEX(GM_RANK_FENCES),
			.pool = TAILQ_HEAD_INITIALIZER(cuda->gpus[i].pool),
			.pins_lock = GM_MUTEX_INITIALIZER(GM_RANK_PINS),
			.error_lock = GM_MUTEX_INITIALIZER(GM_RANK_ERROR),
		};
	}
	return for_each_gpu(cuda, examine, why, why_size) ?:
		       for_each_gpu(cuda, find_peers, why, why_size);
}

void gm_gpus_free(struct gm_cuda *cuda)
{
	for (unsigned int i = 0; i < cuda->info.gpu_count; i++)
		free(cuda->gpus[i].peers);
	free(cuda->gpus);
}

bool gm_gpu_reaches(struct gm_gpu *gpu, struct gm_gpu *source)
{
	for (unsigned int i = 0; i < gpu->info.peer_count; i++)
		if (gpu->peers[i] == source->info.ordinal)
			return true;
	return gpu == source;
}
