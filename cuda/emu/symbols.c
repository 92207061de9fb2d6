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
	GM_CUDA_LOOKUP_FUNCTIONS(SYMBOL)
};
/* clang-format on */

/* The versions in which a plain name means one of ours; @until is the first in which it does not.
 */
static const struct era {
	const char *name;
	int since, until;
} eras[] = {
	{ "cuCtxGetDevice", 0, 13000 },	     { "cuCtxPopCurrent_v2", 4000, 0 },
	{ "cuCtxPushCurrent_v2", 4000, 0 },  { "cuCtxSynchronize", 0, 13000 },
	{ "cuDeviceGetUuid_v2", 11040, 0 },  { "cuDevicePrimaryCtxRelease_v2", 11000, 0 },
	{ "cuEventDestroy_v2", 4000, 0 },    { "cuGetProcAddress", 0, 12000 },
	{ "cuGetProcAddress_v2", 12000, 0 }, { "cuMemHostRegister_v2", 6050, 0 },
	{ "cuStreamDestroy_v2", 4000, 0 },   { "cuStreamGetCtx", 0, 12050 },
};

static struct era era_of(const char *name)
{
	for (size_t i = 0; i < EMU_COUNT(eras); i++)
		if (!strcmp(eras[i].name, name))
			return eras[i];
	return (struct era){ .since = strchr(name, '_') ? V2_SINCE : 0 };
}

static CUdriverProcAddressQueryResult resolve(const char *plain, int version, void **function)
{
	CUdriverProcAddressQueryResult status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
	size_t length = strlen(plain);

	*function = NULL;
	for (size_t i = 0; i < EMU_COUNT(symbols); i++) {
		const char *name = symbols[i].name;
		struct era era;

		if (strcspn(name, "_") != length || strncmp(name, plain, length) != 0)
			continue;
		era = era_of(name);
		if (version < era.since) {
			status = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
		} else if (!era.until || version < era.until) {
			*function = symbols[i].function;
			return CU_GET_PROC_ADDRESS_SUCCESS;
		}
	}
	return status;
}

/* The flags choose a default stream for each thread, which here is the legacy stream anyway. */
CUresult cuGetProcAddress_v2(const char *symbol, void **function, int version, cuuint64_t flags,
			     CUdriverProcAddressQueryResult *status)
{
	CUdriverProcAddressQueryResult result;

	if (!symbol || !function || version > EMU_VERSION || flags > 2)
		return CUDA_ERROR_INVALID_VALUE;
	result = resolve(symbol, version, function);
	if (status)
		*status = result;
	return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *symbol, void **function, int version, cuuint64_t flags)
{
	CUresult err = cuGetProcAddress_v2(symbol, function, version, flags, NULL);

	return err || *function ? err : CUDA_ERROR_NOT_FOUND;
}
