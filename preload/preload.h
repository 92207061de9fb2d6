/* SPDX-License-Identifier: Apache-2.0 */
/* The library that `gpumem run` preloads. It stands between a program and its CUDA driver. */
#ifndef GM_TOOLS_PRELOAD_H
#define GM_TOOLS_PRELOAD_H

#include <stdatomic.h>
#include <stdbool.h>

#include "cuda/abi.h"
#include "include/gpumem.h"

#define GM_EXPORT __attribute__((visibility("default")))

/* clang-format off */

#define GM_PER_THREAD CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM

/*
 * X(exact name, name without a suffix, first CUDA version in which cuGetProcAddress() resolves that
 * name to this function, flags that it needs to do so). The first matching entry is used.
 */
#define GM_HOOKS(X) \
	X(cuGetProcAddress_v2, cuGetProcAddress, 12000, 0) \
	X(cuGetProcAddress, cuGetProcAddress, 0, 0) \
	X(cuMemAlloc_v2, cuMemAlloc, 3020, 0) \
	X(cuMemFree_v2, cuMemFree, 3020, 0) \
	X(cuMemFreeAsync_ptsz, cuMemFreeAsync, 0, GM_PER_THREAD) \
	X(cuMemFreeAsync, cuMemFreeAsync, 0, 0) \
	X(cuStreamBeginCapture_v2_ptsz, cuStreamBeginCapture, 10010, GM_PER_THREAD) \
	X(cuStreamBeginCapture_v2, cuStreamBeginCapture, 10010, 0) \
	X(cuStreamBeginCaptureToGraph_ptsz, cuStreamBeginCaptureToGraph, 0, GM_PER_THREAD) \
	X(cuStreamBeginCaptureToGraph, cuStreamBeginCaptureToGraph, 0, 0) \
	X(cuStreamEndCapture_ptsz, cuStreamEndCapture, 0, GM_PER_THREAD) \
	X(cuStreamEndCapture, cuStreamEndCapture, 0, 0) \
	X(cuDevicePrimaryCtxReset_v2, cuDevicePrimaryCtxReset, 11000, 0) \
	X(cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset, 0, 0) \
	X(cuMemGetInfo_v2, cuMemGetInfo, 3020, 0) \
	X(cuMemGetAddressRange_v2, cuMemGetAddressRange, 3020, 0) \
	X(cuPointerGetAttribute, cuPointerGetAttribute, 0, 0) \
	X(cuPointerGetAttributes, cuPointerGetAttributes, 0, 0) \
	X(cuCtxEnablePeerAccess, cuCtxEnablePeerAccess, 0, 0) \
	X(cuMemCreate, cuMemCreate, 0, 0)

#define GM_REAL_FUNCTIONS(X) \
	GM_CUDA_FUNCTIONS(X) GM_CUDA_LOOKUP_FUNCTIONS(X) GM_CUDA_PROGRAM_FUNCTIONS(X)

/* Every driver function is declared, but only those in GM_HOOKS are defined. */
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

/* Call the driver's function. */
#define GM_REAL(name, ...) \
	(gm_real()->name ? gm_real()->name(__VA_ARGS__) : CUDA_ERROR_NOT_INITIALIZED)

/* free.c */

/**
 * gm_free_flush() - wait for pending cuMemFreeAsync() calls.
 *
 * Return: whether there may have been any.
 */
bool gm_free_flush(void);

/* lookup.c */
void *gm_real_dlsym(void *library, const char *name);

/* session.c */
const struct gm_real *gm_real(void);

/** gm_session_mount() - the mount that the pool uses, or NULL after printing a warning. */
struct gpumem *gm_session_mount(void);
uint64_t gm_session_min_size(void);
void gm_warn_once(atomic_flag *said, const char *cause, const char *effect);

#endif
