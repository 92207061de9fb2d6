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
	GM_CUDA_COMPUTE_FUNCTIONS(SYMBOL)
	GM_CUDA_PER_THREAD_FUNCTIONS(SYMBOL)
	EMU_STAND_INS(SYMBOL)
};
/* clang-format on */

/*
 * The CUDA version from which a name without a suffix means one of our functions, or its per-thread
 * spelling. @until is the version of a successor that we lack.
 */
static const struct era {
	const char *name;
	int since, until;
} eras[] = {
	{ "cuCtxCreate_v2", V2_SINCE, 11040 },
	{ "cuCtxCreate_v4", 12050, 0 },
	{ "cuCtxDestroy_v2", 4000, 0 },
	{ "cuCtxGetDevice_v2", 13000, 0 },
	{ "cuCtxPopCurrent_v2", 4000, 0 },
	{ "cuCtxPushCurrent_v2", 4000, 0 },
	{ "cuCtxSynchronize_v2", 13000, 0 },
	{ "cuDeviceGetUuid_v2", 11040, 0 },
	{ "cuDevicePrimaryCtxRelease_v2", 11000, 0 },
	{ "cuDevicePrimaryCtxReset_v2", 11000, 0 },
	{ "cuEventDestroy_v2", 4000, 0 },
	{ "cuGetProcAddress_v2", 12000, 0 },
	{ "cuIpcOpenMemHandle_v2", 11000, 0 },
	{ "cuMemHostRegister_v2", 6050, 0 },
	{ "cuMemcpy3DBatchAsync_v2", 13000, 0 },
	{ "cuMemcpyBatchAsync_v2", 13000, 0 },
	{ "cuStreamBatchMemOp_v2", 11070, 0 },
	{ "cuStreamBeginCapture_v2", 10010, 0 },
	{ "cuStreamDestroy_v2", 4000, 0 },
	{ "cuStreamGetCtx", 0, 12050 },
	{ "cuStreamWaitValue32_v2", 11070, 0 },
	{ "cuStreamWaitValue64_v2", 11070, 0 },
	{ "cuStreamWriteValue32_v2", 11070, 0 },
	{ "cuStreamWriteValue64_v2", 11070, 0 },
};

static struct era era_of(const char *name)
{
	const size_t length = (strstr(name, "_pt") ?: strchr(name, '\0')) - name;

	for (size_t i = 0; i < EMU_COUNT(eras); i++)
		if (!strncmp(eras[i].name, name, length) && !eras[i].name[length])
			return eras[i];
	return (struct era){ .since = strstr(name, "_v2") ? V2_SINCE : 0 };
}

/* The latest function that the version has wins, and then its per-thread spelling. */
static CUdriverProcAddressQueryResult resolve(const char *plain, int version, bool per_thread,
					      void **function)
{
	CUdriverProcAddressQueryResult status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
	size_t length = strlen(plain);
	int best = -1;

	*function = NULL;
	for (size_t i = 0; i < EMU_COUNT(symbols); i++) {
		const char *name = symbols[i].name;
		struct era era;
		int rank;

		if (strncmp(name, plain, length) != 0 || strcspn(name, "_") != length ||
		    (!per_thread && strstr(name, "_pt")))
			continue;
		era = era_of(name);
		rank = 2 * era.since + !!strstr(name, "_pt");
		if (version < era.since) {
			status = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
		} else if (rank > best && (!era.until || version < era.until)) {
			*function = symbols[i].function;
			best = rank;
		}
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
