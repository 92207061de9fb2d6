// SPDX-License-Identifier: Apache-2.0
/* Device memory: one exportable handle, mapped in an address range of its own. */
#include <fcntl.h>

#include "cuda/internal.h"

/* gm_memory.progress */
enum {
	MAPPED,
	UNMAPPED,
	HANDLE_RELEASED,
	GONE,
};

static CUresult set_access(struct gm_gpu *gpu, CUdeviceptr address, size_t size,
			   CUmemAccess_flags flags)
{
	const CUmemAccessDesc grant = { gpu->allocation.location, flags };

	return gpu->driver->cuMemSetAccess(address, size, &grant, 1);
}

static int check_access(struct gm_gpu *gpu, CUresult code)
{
	return gm_on_device(gm_gpu_check(gpu, "cuMemSetAccess", code));
}

/* It takes over @handle, even when it fails. Return: -EOPNOTSUPP if the RDMA flag fails its trial.
 */
static int map(struct gm_gpu *gpu, CUmemGenericAllocationHandle handle, uint64_t size,
	       enum gm_rdma rdma, struct gm_memory *memory)
{
	CUdeviceptr address;
	CUresult code;
	int ret;

	ret = gm_call(gpu, cuMemAddressReserve, &address, size, gpu->info.granularity, 0, 0);
	if (ret)
		goto release;
	ret = gm_on_device(gm_call(gpu, cuMemMap, address, size, 0, handle, 0));
	if (ret)
		goto unreserve;
	code = set_access(gpu, address, size, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
	if (code == CUDA_ERROR_UNKNOWN && rdma == GM_RDMA_UNTRIED)
		ret = -EOPNOTSUPP;
	else
		ret = check_access(gpu, code);
	if (ret)
		goto unmap;

	*memory = (struct gm_memory){ .address = address, .size = size, .handle = handle };
	return 0;

unmap:
	gm_undo(gpu, cuMemUnmap, address, size);
unreserve:
	gm_undo(gpu, cuMemAddressFree, address, size);
release:
	gm_undo(gpu, cuMemRelease, handle);
	return ret;
}

static int create(struct gm_gpu *gpu, uint64_t size, enum gm_rdma rdma, struct gm_memory *memory)
{
	CUmemAllocationProp allocation = gpu->allocation;
	CUmemGenericAllocationHandle handle;

	allocation.allocFlags.gpuDirectRDMACapable = rdma != GM_RDMA_OFF;
	return gm_on_device(gm_call(gpu, cuMemCreate, &handle, size, &allocation, 0)) ?:
		       map(gpu, handle, size, rdma, memory);
}

int gm_memory_import(struct gm_gpu *gpu, int fd, uint64_t size, struct gm_memory *memory)
{
	void *shared = (void *)(intptr_t)fd; /* NOLINT(performance-no-int-to-ptr) */
	CUmemGenericAllocationHandle handle;
	int ret = gm_gpu_enter(gpu);

	if (!ret)
		ret = gm_call(gpu, cuMemImportFromShareableHandle, &handle, shared,
			      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
	return ret ?: map(gpu, handle, size, GM_RDMA_OFF, memory);
}

/*
 * Under WSL2 some GPUs offer the RDMA flag, but cuMemSetAccess() then fails with CUDA_ERROR_UNKNOWN
 * on memory that has it. So the first allocation is a trial, and is repeated without the flag. A
 * GPU that is really lost fails both times.
 */
int gm_memory_create(struct gm_gpu *gpu, uint64_t size, struct gm_memory *memory)
{
	enum gm_rdma rdma = gpu->rdma;
	int ret = gm_gpu_enter(gpu) ?: create(gpu, size, rdma, memory);

	if (ret == -EOPNOTSUPP) {
		gpu->rdma = GM_RDMA_OFF;
		return create(gpu, size, GM_RDMA_OFF, memory);
	}
	if (!ret && rdma == GM_RDMA_UNTRIED)
		gpu->rdma = GM_RDMA_WORKS;
	return ret;
}

bool gm_gpu_uses_rdma(struct gm_gpu *gpu)
{
	return gpu->rdma != GM_RDMA_OFF;
}

static int release_step(struct gm_gpu *gpu, const struct gm_memory *memory)
{
	switch (memory->progress) {
	case MAPPED:
		return gm_call(gpu, cuMemUnmap, memory->address, memory->size);
	case UNMAPPED:
		return gm_call(gpu, cuMemRelease, memory->handle);
	case HANDLE_RELEASED:
	default:
		return gm_call(gpu, cuMemAddressFree, memory->address, memory->size);
	}
}

/* Other memory may get the same address, and will need a grant of its own. */
static void forget_grants(struct gm_cuda *cuda, uint64_t address)
{
	for (unsigned int i = 0; i < cuda->info.gpu_count; i++) {
		uint64_t expected = address;

		atomic_compare_exchange_strong(&cuda->gpus[i].granted, &expected, 0);
	}
}

int gm_memory_release(struct gm_gpu *gpu, struct gm_memory *memory)
{
	gm_gpu_enter_to_undo(gpu);
	if (memory->progress == MAPPED)
		forget_grants(gpu->cuda, memory->address);

	/* For a lost GPU this is not called again, so try every step despite errors. */
	for (; memory->progress < GONE; memory->progress++) {
		int ret = release_step(gpu, memory);

		if (ret && ret != -ENODEV)
			return ret;
	}
	return gpu->lost ? -ENODEV : 0;
}

int gm_memory_export(struct gm_gpu *gpu, const struct gm_memory *memory, int *fd)
{
	int exported, ret;

	ret = gm_gpu_enter(gpu);
	if (ret)
		return ret;
	ret = gm_call(gpu, cuMemExportToShareableHandle, &exported, memory->handle,
		      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
	if (ret)
		return ret;
	fcntl(exported, F_SETFD, FD_CLOEXEC);
	*fd = exported;
	return 0;
}

/* Remember the last grant: each extent is copied in many moves, and a grant costs more than one. */
int gm_memory_grant(struct gm_gpu *reader, const struct gm_memory *memory)
{
	int ret;

	if (reader->granted == memory->address)
		return 0;
	ret = check_access(reader, set_access(reader, memory->address, memory->size,
					      CU_MEM_ACCESS_FLAGS_PROT_READ));
	if (!ret)
		reader->granted = memory->address;
	return ret;
}
