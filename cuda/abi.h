/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The part of the CUDA Driver API and of NVML that we use, declared here so that nothing needs a
 * toolkit to build. Types and constants have NVIDIA's names. Functions have their exact symbol
 * names, because the plain ones often resolve to 32-bit ABIs.
 *
 * No function is declared: each list calls X(name, parameters), from which a loader makes a table
 * of pointers and the emulator its prototypes. tests/emu/abi.py compares all of it with NVIDIA's
 * headers.
 */
#ifndef GM_CUDA_ABI_H
#define GM_CUDA_ABI_H

#include <stddef.h>
#include <stdint.h>

typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef unsigned long long CUmemGenericAllocationHandle;
typedef uint64_t cuuint64_t;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct CUgraph_st *CUgraph;
typedef struct CUgraphNode_st *CUgraphNode;
typedef struct CUgraphEdgeData_st CUgraphEdgeData;
typedef void (*CUhostFn)(void *data);

typedef enum {
	CUDA_SUCCESS = 0,
	CUDA_ERROR_INVALID_VALUE = 1,
	CUDA_ERROR_OUT_OF_MEMORY = 2,
	CUDA_ERROR_NOT_INITIALIZED = 3,
	CUDA_ERROR_DEINITIALIZED = 4,
	CUDA_ERROR_STUB_LIBRARY = 34,
	CUDA_ERROR_DEVICE_UNAVAILABLE = 46,
	CUDA_ERROR_NO_DEVICE = 100,
	CUDA_ERROR_INVALID_DEVICE = 101,
	CUDA_ERROR_INVALID_CONTEXT = 201,
	CUDA_ERROR_ECC_UNCORRECTABLE = 214,
	CUDA_ERROR_PEER_ACCESS_UNSUPPORTED = 217,
	CUDA_ERROR_NVLINK_UNCORRECTABLE = 220,
	CUDA_ERROR_CONTAINED = 226,
	CUDA_ERROR_OPERATING_SYSTEM = 304,
	CUDA_ERROR_INVALID_HANDLE = 400,
	CUDA_ERROR_ILLEGAL_STATE = 401,
	CUDA_ERROR_NOT_FOUND = 500,
	CUDA_ERROR_NOT_READY = 600,
	CUDA_ERROR_ILLEGAL_ADDRESS = 700,
	CUDA_ERROR_LAUNCH_TIMEOUT = 702,
	CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED = 704,
	CUDA_ERROR_CONTEXT_IS_DESTROYED = 709,
	CUDA_ERROR_ASSERT = 710,
	CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED = 712,
	CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED = 713,
	CUDA_ERROR_HARDWARE_STACK_ERROR = 714,
	CUDA_ERROR_ILLEGAL_INSTRUCTION = 715,
	CUDA_ERROR_MISALIGNED_ADDRESS = 716,
	CUDA_ERROR_INVALID_ADDRESS_SPACE = 717,
	CUDA_ERROR_INVALID_PC = 718,
	CUDA_ERROR_LAUNCH_FAILED = 719,
	CUDA_ERROR_TENSOR_MEMORY_LEAK = 721,
	CUDA_ERROR_NOT_PERMITTED = 800,
	CUDA_ERROR_NOT_SUPPORTED = 801,
	CUDA_ERROR_SYSTEM_NOT_READY = 802,
	CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803,
	CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE = 804,
	CUDA_ERROR_MPS_CLIENT_TERMINATED = 810,
	CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED = 900,
	CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901,
	CUDA_ERROR_STREAM_CAPTURE_IMPLICIT = 906,
	CUDA_ERROR_CAPTURED_EVENT = 907,
	CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD = 908,
	CUDA_ERROR_EXTERNAL_DEVICE = 911,
	CUDA_ERROR_UNKNOWN = 999,
} CUresult;

typedef struct {
	char bytes[16];
} CUuuid;

typedef enum {
	CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
	CU_DEVICE_ATTRIBUTE_INTEGRATED = 18,
	CU_DEVICE_ATTRIBUTE_COMPUTE_MODE = 20,
	CU_DEVICE_ATTRIBUTE_PCI_BUS_ID = 33,
	CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID = 34,
	CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT = 40,
	CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING = 41,
	CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID = 50,
	CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
	CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
	CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED = 99,
	CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102,
	CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED = 103,
	CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED = 110,
	CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID = 134, /* drivers before 12.2 refuse it */
} CUdevice_attribute;

typedef enum {
	CU_COMPUTEMODE_DEFAULT = 0,
	CU_COMPUTEMODE_PROHIBITED = 2,
	CU_COMPUTEMODE_EXCLUSIVE_PROCESS = 3,
} CUcomputemode;

typedef enum {
	CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK = 1, /* lower is closer */
	CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED = 2,
} CUdevice_P2PAttribute;

typedef enum {
	CU_MEM_ALLOCATION_TYPE_PINNED = 1,
} CUmemAllocationType;

typedef enum {
	CU_MEM_HANDLE_TYPE_NONE = 0,
	CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1,
} CUmemAllocationHandleType;

typedef enum {
	CU_MEM_LOCATION_TYPE_DEVICE = 1,
} CUmemLocationType;

typedef enum {
	CU_MEM_ACCESS_FLAGS_PROT_NONE = 0,
	CU_MEM_ACCESS_FLAGS_PROT_READ = 1,
	CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3,
} CUmemAccess_flags;

typedef enum {
	CU_MEM_ALLOC_GRANULARITY_MINIMUM = 0,
	CU_MEM_ALLOC_GRANULARITY_RECOMMENDED = 1,
} CUmemAllocationGranularity_flags;

typedef struct {
	CUmemLocationType type;
	int id;
} CUmemLocation;

typedef struct {
	CUmemAllocationType type;
	CUmemAllocationHandleType requestedHandleTypes;
	CUmemLocation location;
	void *win32HandleMetaData;
	struct {
		unsigned char compressionType;
		unsigned char gpuDirectRDMACapable;
		unsigned short usage;
		unsigned char reserved[4];
	} allocFlags;
} CUmemAllocationProp;

typedef struct {
	CUmemLocation location;
	CUmemAccess_flags flags;
} CUmemAccessDesc;

typedef enum {
	CU_MEMORYTYPE_HOST = 1,
	CU_MEMORYTYPE_DEVICE = 2,
} CUmemorytype;

typedef enum {
	CU_POINTER_ATTRIBUTE_CONTEXT = 1,
	CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
	CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3,
	CU_POINTER_ATTRIBUTE_HOST_POINTER = 4,
	CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
	CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
	CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10,
	CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
	CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,
	CU_POINTER_ATTRIBUTE_MAPPED = 13,
} CUpointer_attribute;

enum {
	CU_STREAM_DEFAULT = 0,
	CU_STREAM_NON_BLOCKING = 1,
};

enum {
	CU_EVENT_DEFAULT = 0,
	CU_EVENT_BLOCKING_SYNC = 1,
	CU_EVENT_DISABLE_TIMING = 2,
};

typedef enum {
	CU_STREAM_CAPTURE_STATUS_NONE = 0,
	CU_STREAM_CAPTURE_STATUS_ACTIVE = 1,
	CU_STREAM_CAPTURE_STATUS_INVALIDATED = 2,
} CUstreamCaptureStatus;

typedef enum {
	CU_STREAM_CAPTURE_MODE_GLOBAL = 0,
	CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1,
	CU_STREAM_CAPTURE_MODE_RELAXED = 2,
} CUstreamCaptureMode;

#define CU_STREAM_LEGACY ((CUstream)0x1)
#define CU_STREAM_PER_THREAD ((CUstream)0x2)
#define CU_MEMHOSTALLOC_PORTABLE 0x01
#define CU_MEMHOSTREGISTER_PORTABLE 0x01

enum {
	CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM = 2,
};

typedef enum {
	CU_GET_PROC_ADDRESS_SUCCESS = 0,
	CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND = 1,
	CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT = 2,
} CUdriverProcAddressQueryResult;

/* clang-format off */

/* Every driver since 11.4 has these. Each returns a CUresult. */
#define GM_CUDA_FUNCTIONS(X) \
	X(cuInit, (unsigned int flags)) \
	X(cuDriverGetVersion, (int *version)) \
	X(cuGetErrorName, (CUresult error, const char **name)) \
	X(cuGetErrorString, (CUresult error, const char **text)) \
	X(cuDeviceGetCount, (int *count)) \
	X(cuDeviceGet, (CUdevice *device, int ordinal)) \
	X(cuDeviceGetName, (char *name, int size, CUdevice device)) \
	X(cuDeviceGetUuid, (CUuuid *uuid, CUdevice device)) \
	X(cuDeviceGetUuid_v2, (CUuuid *uuid, CUdevice device)) \
	X(cuDeviceGetPCIBusId, (char *id, int size, CUdevice device)) \
	X(cuDeviceTotalMem_v2, (size_t *bytes, CUdevice device)) \
	X(cuDeviceGetAttribute, (int *value, CUdevice_attribute attribute, CUdevice device)) \
	X(cuDeviceCanAccessPeer, (int *can, CUdevice device, CUdevice peer)) \
	X(cuDeviceGetP2PAttribute, (int *value, CUdevice_P2PAttribute attribute, CUdevice device, \
				    CUdevice peer)) \
	X(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device)) \
	X(cuDevicePrimaryCtxRelease_v2, (CUdevice device)) \
	X(cuDevicePrimaryCtxReset_v2, (CUdevice device)) \
	X(cuDevicePrimaryCtxGetState, (CUdevice device, unsigned int *flags, int *active)) \
	X(cuCtxGetCurrent, (CUcontext *context)) \
	X(cuCtxSetCurrent, (CUcontext context)) \
	X(cuCtxPushCurrent_v2, (CUcontext context)) \
	X(cuCtxPopCurrent_v2, (CUcontext *context)) \
	X(cuCtxGetDevice, (CUdevice *device)) \
	X(cuCtxSynchronize, (void)) \
	X(cuCtxEnablePeerAccess, (CUcontext peer, unsigned int flags)) \
	X(cuMemGetInfo_v2, (size_t *free_bytes, size_t *total_bytes)) \
	X(cuMemAlloc_v2, (CUdeviceptr *address, size_t size)) \
	X(cuMemFree_v2, (CUdeviceptr address)) \
	X(cuMemGetAddressRange_v2, (CUdeviceptr *base, size_t *size, CUdeviceptr address)) \
	X(cuPointerGetAttribute, (void *value, CUpointer_attribute attribute, \
				  CUdeviceptr address)) \
	X(cuPointerGetAttributes, (unsigned int count, CUpointer_attribute *attributes, \
				   void **values, CUdeviceptr address)) \
	X(cuMemHostAlloc, (void **host, size_t size, unsigned int flags)) \
	X(cuMemFreeHost, (void *host)) \
	X(cuMemHostRegister_v2, (void *host, size_t size, unsigned int flags)) \
	X(cuMemHostUnregister, (void *host)) \
	X(cuMemGetAllocationGranularity, (size_t *granularity, const CUmemAllocationProp *prop, \
					  CUmemAllocationGranularity_flags option)) \
	X(cuMemCreate, (CUmemGenericAllocationHandle *handle, size_t size, \
			const CUmemAllocationProp *prop, unsigned long long flags)) \
	X(cuMemRelease, (CUmemGenericAllocationHandle handle)) \
	X(cuMemExportToShareableHandle, (void *fd, CUmemGenericAllocationHandle handle, \
					 CUmemAllocationHandleType type, \
					 unsigned long long flags)) \
	X(cuMemImportFromShareableHandle, (CUmemGenericAllocationHandle *handle, void *fd, \
					   CUmemAllocationHandleType type)) \
	X(cuMemAddressReserve, (CUdeviceptr *address, size_t size, size_t alignment, \
				CUdeviceptr hint, unsigned long long flags)) \
	X(cuMemAddressFree, (CUdeviceptr address, size_t size)) \
	X(cuMemMap, (CUdeviceptr address, size_t size, size_t offset, \
		     CUmemGenericAllocationHandle handle, unsigned long long flags)) \
	X(cuMemUnmap, (CUdeviceptr address, size_t size)) \
	X(cuMemSetAccess, (CUdeviceptr address, size_t size, const CUmemAccessDesc *grants, \
			   size_t count)) \
	X(cuMemcpyHtoD_v2, (CUdeviceptr to, const void *from, size_t size)) \
	X(cuMemcpyDtoH_v2, (void *to, CUdeviceptr from, size_t size)) \
	X(cuMemcpyDtoD_v2, (CUdeviceptr to, CUdeviceptr from, size_t size)) \
	X(cuMemsetD8_v2, (CUdeviceptr to, unsigned char value, size_t size)) \
	X(cuMemcpyHtoDAsync_v2, (CUdeviceptr to, const void *from, size_t size, CUstream stream)) \
	X(cuMemcpyDtoHAsync_v2, (void *to, CUdeviceptr from, size_t size, CUstream stream)) \
	X(cuMemcpyDtoDAsync_v2, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)) \
	X(cuMemcpyPeerAsync, (CUdeviceptr to, CUcontext to_context, CUdeviceptr from, \
			      CUcontext from_context, size_t size, CUstream stream)) \
	X(cuMemsetD8Async, (CUdeviceptr to, unsigned char value, size_t size, CUstream stream)) \
	X(cuStreamCreate, (CUstream *stream, unsigned int flags)) \
	X(cuStreamDestroy_v2, (CUstream stream)) \
	X(cuStreamGetCtx, (CUstream stream, CUcontext *context)) \
	X(cuStreamQuery, (CUstream stream)) \
	X(cuStreamSynchronize, (CUstream stream)) \
	X(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned int flags)) \
	X(cuStreamBeginCapture_v2, (CUstream stream, CUstreamCaptureMode mode)) \
	X(cuStreamEndCapture, (CUstream stream, CUgraph *graph)) \
	X(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status)) \
	X(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *mode)) \
	X(cuLaunchHostFunc, (CUstream stream, CUhostFn function, void *data)) \
	X(cuEventCreate, (CUevent *event, unsigned int flags)) \
	X(cuEventDestroy_v2, (CUevent event)) \
	X(cuEventRecord, (CUevent event, CUstream stream)) \
	X(cuEventQuery, (CUevent event)) \
	X(cuEventSynchronize, (CUevent event))

/*
 * Only programs make these calls, which the preload library must see. In those that end in _ptsz,
 * a stream of NULL is CU_STREAM_PER_THREAD. Capture to a graph came with driver 12.3.
 */
#define GM_CUDA_PROGRAM_FUNCTIONS(X) \
	X(cuDevicePrimaryCtxReset, (CUdevice device)) \
	X(cuMemFreeAsync, (CUdeviceptr address, CUstream stream)) \
	X(cuMemFreeAsync_ptsz, (CUdeviceptr address, CUstream stream)) \
	X(cuStreamBeginCapture_v2_ptsz, (CUstream stream, CUstreamCaptureMode mode)) \
	X(cuStreamBeginCaptureToGraph, (CUstream stream, CUgraph graph, const CUgraphNode *after, \
					const CUgraphEdgeData *edges, size_t count, \
					CUstreamCaptureMode mode)) \
	X(cuStreamBeginCaptureToGraph_ptsz, (CUstream stream, CUgraph graph, \
					     const CUgraphNode *after, \
					     const CUgraphEdgeData *edges, size_t count, \
					     CUstreamCaptureMode mode)) \
	X(cuStreamEndCapture_ptsz, (CUstream stream, CUgraph *graph))

/* How the CUDA runtime finds all the others. The second came with driver 12.0. */
#define GM_CUDA_LOOKUP_FUNCTIONS(X) \
	X(cuGetProcAddress, (const char *symbol, void **function, int version, cuuint64_t flags)) \
	X(cuGetProcAddress_v2, (const char *symbol, void **function, int version, \
				cuuint64_t flags, CUdriverProcAddressQueryResult *status))

/* clang-format on */

typedef struct nvmlDevice_st *nvmlDevice_t;

typedef enum {
	NVML_SUCCESS = 0,
	NVML_ERROR_UNINITIALIZED = 1,
	NVML_ERROR_INVALID_ARGUMENT = 2,
	NVML_ERROR_NOT_SUPPORTED = 3,
	NVML_ERROR_NO_PERMISSION = 4,
	NVML_ERROR_NOT_FOUND = 6,
	NVML_ERROR_INSUFFICIENT_SIZE = 7,
	NVML_ERROR_DRIVER_NOT_LOADED = 9,
	NVML_ERROR_GPU_IS_LOST = 15,
	NVML_ERROR_UNKNOWN = 999,
} nvmlReturn_t;

typedef struct {
	unsigned long long total;
	unsigned long long free;
	unsigned long long used;
} nvmlMemory_t;

typedef struct {
	unsigned int pid;
	unsigned long long usedGpuMemory; /* all ones where NVML cannot tell */
	unsigned int gpuInstanceId;
	unsigned int computeInstanceId;
} nvmlProcessInfo_t;

/* clang-format off */

/* From libnvidia-ml.so.1, or from the emulator itself. Each returns an nvmlReturn_t. */
#define GM_NVML_FUNCTIONS(X) \
	X(nvmlInit_v2, (void)) \
	X(nvmlShutdown, (void)) \
	X(nvmlDeviceGetHandleByUUID, (const char *uuid, nvmlDevice_t *device)) \
	X(nvmlDeviceGetMemoryInfo, (nvmlDevice_t device, nvmlMemory_t *memory)) \
	X(nvmlDeviceGetComputeRunningProcesses_v2, (nvmlDevice_t device, unsigned int *count, \
						    nvmlProcessInfo_t *processes)) \
	X(nvmlDeviceGetMPSComputeRunningProcesses_v2, (nvmlDevice_t device, unsigned int *count, \
						       nvmlProcessInfo_t *processes))

/* clang-format on */

/*
 * Only the emulator exports `int gpumem_emu_host_pointers(void)`. After cuInit() it returns 1 if
 * the CPU can use device pointers, and 0 in strict mode.
 */
#define GM_EMU_MARKER "gpumem_emu_host_pointers"

/*
 * And `void gpumem_emu_preset(const char *settings)`. Before cuInit() it takes words of the form
 * GPUMEM_EMU_NAME=VALUE, with spaces between, for the variables that the environment lacks. Later
 * it takes only those that gpumem_emu_share() gives.
 */
#define GM_EMU_PRESET "gpumem_emu_preset"

/*
 * And `const char *gpumem_emu_share(void)`. After cuInit() it lets other processes share this one's
 * GPUs. It returns the settings that they need for that, as lines of GPUMEM_EMU_NAME=VALUE.
 */
#define GM_EMU_SHARE "gpumem_emu_share"

/*
 * And `void gpumem_emu_catch_errors(char *text, size_t size)`. Until it is called with NULL, a bad
 * setting that this thread meets is described in @text, and not on standard error.
 */
#define GM_EMU_CATCH_ERRORS "gpumem_emu_catch_errors"

#endif
