/* SPDX-License-Identifier: Apache-2.0 */
/*
 * More of the CUDA Driver API and of NVML, in the manner of abi.h: what programs use to allocate
 * and compute. The daemon and libgpumem call none of it.
 */
#ifndef GM_CUDA_ABI_PROGRAMS_H
#define GM_CUDA_ABI_PROGRAMS_H

#include "cuda/abi.h"

typedef struct CUfunc_st *CUfunction;
typedef struct CUgraphExec_st *CUgraphExec;
typedef struct CUmemPoolHandle_st *CUmemoryPool;
typedef struct CUlaunchAttribute_st CUlaunchAttribute;
typedef struct CUctxCreateParams_st CUctxCreateParams;

typedef struct {
	unsigned int gridDimX;
	unsigned int gridDimY;
	unsigned int gridDimZ;
	unsigned int blockDimX;
	unsigned int blockDimY;
	unsigned int blockDimZ;
	unsigned int sharedMemBytes;
	CUstream hStream;
	CUlaunchAttribute *attrs;
	unsigned int numAttrs;
} CUlaunchConfig;

typedef struct {
	CUmemAllocationType allocType;
	CUmemAllocationHandleType handleTypes;
	CUmemLocation location;
	void *win32SecurityAttributes;
	size_t maxSize;
	unsigned short usage;
	unsigned char reserved[54];
} CUmemPoolProps;

typedef enum {
	CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4,
	CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT = 5,
	CU_MEMPOOL_ATTR_USED_MEM_CURRENT = 7,
} CUmemPool_attribute;

typedef struct {
	char reserved[64];
} CUipcMemHandle;

/* clang-format off */

#define GM_CUDA_COMPUTE_FUNCTIONS(X) \
	X(cuCtxCreate_v2, (CUcontext *context, unsigned int flags, CUdevice device)) \
	X(cuCtxCreate_v4, (CUcontext *context, CUctxCreateParams *parameters, unsigned int flags, \
			   CUdevice device)) \
	X(cuCtxDestroy_v2, (CUcontext context)) \
	X(cuCtxGetDevice_v2, (CUdevice *device, CUcontext context)) \
	X(cuCtxSynchronize_v2, (CUcontext context)) \
	X(cuMemAllocPitch_v2, (CUdeviceptr *address, size_t *pitch, size_t width, size_t height, \
			       unsigned int element)) \
	X(cuMemAllocAsync, (CUdeviceptr *address, size_t size, CUstream stream)) \
	X(cuMemAllocFromPoolAsync, (CUdeviceptr *address, size_t size, CUmemoryPool pool, \
				    CUstream stream)) \
	X(cuDeviceGetDefaultMemPool, (CUmemoryPool *pool, CUdevice device)) \
	X(cuDeviceGetMemPool, (CUmemoryPool *pool, CUdevice device)) \
	X(cuDeviceSetMemPool, (CUdevice device, CUmemoryPool pool)) \
	X(cuMemPoolCreate, (CUmemoryPool *pool, const CUmemPoolProps *properties)) \
	X(cuMemPoolDestroy, (CUmemoryPool pool)) \
	X(cuMemPoolGetAttribute, (CUmemoryPool pool, CUmemPool_attribute attribute, void *value)) \
	X(cuMemPoolSetAttribute, (CUmemoryPool pool, CUmemPool_attribute attribute, void *value)) \
	X(cuMemPoolSetAccess, (CUmemoryPool pool, const CUmemAccessDesc *grants, size_t count)) \
	X(cuMemPoolTrimTo, (CUmemoryPool pool, size_t keep)) \
	X(cuMemRetainAllocationHandle, (CUmemGenericAllocationHandle *handle, void *address)) \
	X(cuMemGetAllocationPropertiesFromHandle, (CUmemAllocationProp *prop, \
						   CUmemGenericAllocationHandle handle)) \
	X(cuMemGetAccess, (unsigned long long *flags, const CUmemLocation *location, \
			   CUdeviceptr address)) \
	X(cuIpcGetMemHandle, (CUipcMemHandle *handle, CUdeviceptr address)) \
	X(cuIpcOpenMemHandle_v2, (CUdeviceptr *address, CUipcMemHandle handle, \
				  unsigned int flags)) \
	X(cuIpcCloseMemHandle, (CUdeviceptr address)) \
	X(cuMemcpy, (CUdeviceptr to, CUdeviceptr from, size_t size)) \
	X(cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)) \
	X(cuLaunchKernel, (CUfunction kernel, unsigned int grid_x, unsigned int grid_y, \
			   unsigned int grid_z, unsigned int block_x, unsigned int block_y, \
			   unsigned int block_z, unsigned int shared, CUstream stream, \
			   void **arguments, void **extra)) \
	X(cuLaunchKernelEx, (const CUlaunchConfig *config, CUfunction kernel, void **arguments, \
			     void **extra)) \
	X(cuGraphCreate, (CUgraph *graph, unsigned int flags)) \
	X(cuGraphDestroy, (CUgraph graph)) \
	X(cuGraphInstantiateWithFlags, (CUgraphExec *instance, CUgraph graph, \
					unsigned long long flags)) \
	X(cuGraphExecDestroy, (CUgraphExec instance)) \
	X(cuGraphLaunch, (CUgraphExec instance, CUstream stream))

/* In these, the default stream is CU_STREAM_PER_THREAD. */
#define GM_CUDA_PER_THREAD_FUNCTIONS(X) \
	X(cuMemAllocAsync_ptsz, (CUdeviceptr *address, size_t size, CUstream stream)) \
	X(cuMemAllocFromPoolAsync_ptsz, (CUdeviceptr *address, size_t size, CUmemoryPool pool, \
					 CUstream stream)) \
	X(cuMemcpy_ptds, (CUdeviceptr to, CUdeviceptr from, size_t size)) \
	X(cuMemcpyHtoD_v2_ptds, (CUdeviceptr to, const void *from, size_t size)) \
	X(cuMemcpyDtoH_v2_ptds, (void *to, CUdeviceptr from, size_t size)) \
	X(cuMemcpyDtoD_v2_ptds, (CUdeviceptr to, CUdeviceptr from, size_t size)) \
	X(cuMemsetD8_v2_ptds, (CUdeviceptr to, unsigned char value, size_t size)) \
	X(cuMemcpyAsync_ptsz, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)) \
	X(cuMemcpyHtoDAsync_v2_ptsz, (CUdeviceptr to, const void *from, size_t size, \
				      CUstream stream)) \
	X(cuMemcpyDtoHAsync_v2_ptsz, (void *to, CUdeviceptr from, size_t size, CUstream stream)) \
	X(cuMemcpyDtoDAsync_v2_ptsz, (CUdeviceptr to, CUdeviceptr from, size_t size, \
				      CUstream stream)) \
	X(cuMemsetD8Async_ptsz, (CUdeviceptr to, unsigned char value, size_t size, \
				 CUstream stream)) \
	X(cuLaunchKernel_ptsz, (CUfunction kernel, unsigned int grid_x, unsigned int grid_y, \
				unsigned int grid_z, unsigned int block_x, unsigned int block_y, \
				unsigned int block_z, unsigned int shared, CUstream stream, \
				void **arguments, void **extra)) \
	X(cuLaunchKernelEx_ptsz, (const CUlaunchConfig *config, CUfunction kernel, \
				  void **arguments, void **extra)) \
	X(cuLaunchHostFunc_ptsz, (CUstream stream, CUhostFn function, void *data)) \
	X(cuGraphLaunch_ptsz, (CUgraphExec instance, CUstream stream)) \
	X(cuEventRecord_ptsz, (CUevent event, CUstream stream)) \
	X(cuStreamIsCapturing_ptsz, (CUstream stream, CUstreamCaptureStatus *status)) \
	X(cuStreamQuery_ptsz, (CUstream stream)) \
	X(cuStreamSynchronize_ptsz, (CUstream stream)) \
	X(cuStreamWaitEvent_ptsz, (CUstream stream, CUevent event, unsigned int flags))

/* clang-format on */

typedef struct {
	unsigned int version;
	unsigned long long total;
	unsigned long long reserved;
	unsigned long long free;
	unsigned long long used;
} nvmlMemory_v2_t;

/* clang-format off */

#define GM_NVML_PROGRAM_FUNCTIONS(X) \
	X(nvmlDeviceGetCount_v2, (unsigned int *count)) \
	X(nvmlDeviceGetHandleByIndex_v2, (unsigned int index, nvmlDevice_t *device)) \
	X(nvmlDeviceGetUUID, (nvmlDevice_t device, char *uuid, unsigned int size)) \
	X(nvmlDeviceGetMemoryInfo_v2, (nvmlDevice_t device, nvmlMemory_v2_t *memory))

/* clang-format on */

#endif
