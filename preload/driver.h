/* SPDX-License-Identifier: Apache-2.0 */
/* The driver's functions as the preload library declares, defines and calls them. */
#ifndef GM_PRELOAD_DRIVER_H
#define GM_PRELOAD_DRIVER_H

#include "cuda/abi_programs.h"

#define GM_EXPORT __attribute__((visibility("default")))

/* Constants that the emulator has no use for. */
enum {
	CU_POINTER_ATTRIBUTE_P2P_TOKENS = 5,
	CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
	CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES = 14,
	CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE = 17,
	CU_POINTER_ATTRIBUTE_MAPPING_SIZE = 18,
	CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR = 19,
	CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH = 6,
	CU_MEMPOOL_ATTR_USED_MEM_HIGH = 8,
	CU_GET_PROC_ADDRESS_LEGACY_STREAM = 1,
};

typedef struct CUexecAffinityParam_st CUexecAffinityParam;
typedef uint32_t CUlogicalEndpointId;

typedef enum {
	CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
} CUmemRangeHandleType;

/* clang-format off */

#define GM_CUDA_HOOKED_FUNCTIONS(X) \
	X(cuCtxCreate, (CUcontext *context, unsigned int flags, CUdevice device)) \
	X(cuCtxCreate_v3, (CUcontext *context, CUexecAffinityParam *affinities, int count, \
			   unsigned int flags, CUdevice device)) \
	X(cuCtxDestroy, (CUcontext context)) \
	X(cuStreamDestroy, (CUstream stream)) \
	X(cuIpcOpenMemHandle, (CUdeviceptr *address, CUipcMemHandle handle, unsigned int flags)) \
	X(cuPointerSetAttribute, (const void *value, CUpointer_attribute attribute, \
				  CUdeviceptr address)) \
	X(cuMemGetHandleForAddressRange, (void *handle, CUdeviceptr address, size_t size, \
					  CUmemRangeHandleType type, unsigned long long flags)) \
	X(cuMulticastBindAddr, (CUmemGenericAllocationHandle group, size_t at, \
				CUdeviceptr address, size_t size, unsigned long long flags)) \
	X(cuMulticastBindAddr_v2, (CUmemGenericAllocationHandle group, CUdevice device, size_t at, \
				   CUdeviceptr address, size_t size, unsigned long long flags)) \
	X(cuMulticastBindMem, (CUmemGenericAllocationHandle group, size_t at, \
			       CUmemGenericAllocationHandle handle, size_t offset, size_t size, \
			       unsigned long long flags)) \
	X(cuMulticastBindMem_v2, (CUmemGenericAllocationHandle group, CUdevice device, size_t at, \
				  CUmemGenericAllocationHandle handle, size_t offset, size_t size, \
				  unsigned long long flags)) \
	X(cuLogicalEndpointBindAddr, (CUlogicalEndpointId endpoint, CUdevice device, \
				      cuuint64_t at, void *address, cuuint64_t size, \
				      unsigned long long flags)) \
	X(cuLogicalEndpointBindMem, (CUlogicalEndpointId endpoint, CUdevice device, cuuint64_t at, \
				     CUmemGenericAllocationHandle handle, cuuint64_t offset, \
				     cuuint64_t size, unsigned long long flags))

#define GM_REAL_FUNCTIONS(X) \
	GM_CUDA_FUNCTIONS(X) GM_CUDA_LOOKUP_FUNCTIONS(X) GM_CUDA_PROGRAM_FUNCTIONS(X) \
	GM_CUDA_COMPUTE_FUNCTIONS(X) GM_CUDA_PER_THREAD_FUNCTIONS(X) GM_CUDA_HOOKED_FUNCTIONS(X)

/* Every driver function is declared, but only those in GM_OURS are defined under these names. */
#define GM_DECLARE(name, parameters) GM_EXPORT CUresult name parameters;
GM_REAL_FUNCTIONS(GM_DECLARE)
#undef GM_DECLARE

/** struct gm_real - the driver's own functions. Any that it lacks is NULL. */
struct gm_real {
	void *library;
#define GM_POINTER(name, parameters) CUresult (*name) parameters;
	GM_REAL_FUNCTIONS(GM_POINTER)
#undef GM_POINTER
};

/* clang-format on */

/*
 * A hook that only passes its arguments on declares them as words. No function has more than 16,
 * and on x86-64 and AArch64 each integer or pointer takes one register or one slot of the stack.
 * Copying more slots than the caller filled reads its frame, and does no harm.
 */
#define GM_EIGHT(type, p) \
	type p##0, type p##1, type p##2, type p##3, type p##4, type p##5, type p##6, type p##7
#define GM_WORDS GM_EIGHT(uintptr_t, a), GM_EIGHT(uintptr_t, b)
#define GM_PASS_WORDS GM_EIGHT(, a), GM_EIGHT(, b)
/* For a signature that is unknown, or has a struct by value. */
#define GM_ANY GM_WORDS, GM_EIGHT(uintptr_t, c), GM_EIGHT(double, f)
#define GM_PASS_ANY GM_PASS_WORDS, GM_EIGHT(, c), GM_EIGHT(, f)

/** gm_real() - load the driver if need be. Every hook calls this before it looks at gm_run. */
const struct gm_real *gm_real(void);

/* Call the driver's function. */
#define GM_REAL(name, ...) \
	(gm_real()->name ? gm_real()->name(__VA_ARGS__) : CUDA_ERROR_NOT_INITIALIZED)

#endif
