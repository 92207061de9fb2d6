// SPDX-License-Identifier: Apache-2.0
/* cuGetProcAddress(): from a plain name and a CUDA version to the function with that signature. */
#include <string.h>

#include "cuda/emu/emu.h"

/* When most of the _v2 functions appeared. */
#define V2_SINCE 3020

/* clang-format off */
#define SYMBOL(name, parameters) { #name, (void *)(name) },
static const struct symbol {
	const char *name;
	void *function;
} symbols[] = {
	GM_CUDA_FUNCTIONS(SYMBOL)
	GM_CUDA_PROGRAM_FUNCTIONS(SYMBOL)
	GM_CUDA_LOOKUP_FUNCTIONS(SYMBOL)
};
/* clang-format on */

/*
 * The CUDA versions in which a name without a suffix means one of our functions; @until is the
 * first version in which it no longer does.
 */
static const struct era {
	const char *name;
	int since, until;
} eras[] = {
	{ "cuCtxGetDevice", 0, 13000 },
	{ "cuCtxPopCurrent_v2", 4000, 0 },
	{ "cuCtxPushCurrent_v2", 4000, 0 },
	{ "cuCtxSynchronize", 0, 13000 },
	{ "cuDeviceGetUuid", 0, 11040 },
	{ "cuDeviceGetUuid_v2", 11040, 0 },
	{ "cuDevicePrimaryCtxRelease_v2", 11000, 0 },
	{ "cuDevicePrimaryCtxReset", 0, 11000 },
	{ "cuDevicePrimaryCtxReset_v2", 11000, 0 },
	{ "cuEventDestroy_v2", 4000, 0 },
	{ "cuGetProcAddress", 0, 12000 },
	{ "cuGetProcAddress_v2", 12000, 0 },
	{ "cuMemHostRegister_v2", 6050, 0 },
	{ "cuStreamBeginCapture_v2", 10010, 0 },
	{ "cuStreamBeginCapture_v2_ptsz", 10010, 0 },
	{ "cuStreamDestroy_v2", 4000, 0 },
	{ "cuStreamGetCtx", 0, 12050 },
};

static struct era era_of(const char *name)
{
	for (size_t i = 0; i < EMU_COUNT(eras); i++)
		if (!strcmp(eras[i].name, name))
			return eras[i];
	return (struct era){ .since = strstr(name, "_v2") ? V2_SINCE : 0 };
}

/* The last matching entry wins, so the per-thread-stream variants are listed last. */
static CUdriverProcAddressQueryResult resolve(const char *plain, int version, bool per_thread,
					      void **function)
{
	CUdriverProcAddressQueryResult status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
	size_t length = strlen(plain);

	*function = NULL;
	for (size_t i = 0; i < EMU_COUNT(symbols); i++) {
		const char *name = symbols[i].name;
		struct era era;

		if (strcspn(name, "_") != length || strncmp(name, plain, length) != 0 ||
		    (!per_thread && strstr(name, "_ptsz")))
			continue;
		era = era_of(name);
		if (version < era.since)
			status = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
		else if (!era.until || version < era.until)
			*function = symbols[i].function;
	}
	return *function ? CU_GET_PROC_ADDRESS_SUCCESS : status;
}

CUresult cuGetProcAddress_v2(const char *symbol, void **function, int version, cuuint64_t flags,
			     CUdriverProcAddressQueryResult *status)
{
	CUdriverProcAddressQueryResult result;

	if (!symbol || !function || version > EMU_VERSION || flags > 2)
		return CUDA_ERROR_INVALID_VALUE;
	result = resolve(symbol, version, flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM,
			 function);
	if (status)
		*status = result;
	return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *symbol, void **function, int version, cuuint64_t flags)
{
	CUresult err = cuGetProcAddress_v2(symbol, function, version, flags, NULL);

	return err || *function ? err : CUDA_ERROR_NOT_FOUND;
}
