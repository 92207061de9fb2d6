// SPDX-License-Identifier: Apache-2.0
#include "cuda/nvml.h"

#include <dlfcn.h>
#include <stdlib.h>

#define MAX_PROGRAMS 4096

struct gm_nvml {
	void *library; /* NULL if the driver's own library has the functions */
#define POINTER(name, parameters) nvmlReturn_t(*name) parameters;
	GM_NVML_FUNCTIONS(POINTER)
#undef POINTER
};

static bool resolve(struct gm_nvml *nvml, void *library)
{
#define RESOLVE(name, parameters) nvml->name = dlsym(library, #name);
	GM_NVML_FUNCTIONS(RESOLVE)
#undef RESOLVE
	return nvml->nvmlInit_v2 && nvml->nvmlShutdown && nvml->nvmlDeviceGetHandleByUUID &&
	       nvml->nvmlDeviceGetMemoryInfo;
}

static bool load(struct gm_nvml *nvml, const struct gm_driver *driver)
{
	if (resolve(nvml, driver->library))
		return true;
	/* NVIDIA's library knows nothing of emulated GPUs. */
	if (driver->emu_host_pointers)
		return false;
	nvml->library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
	return nvml->library && resolve(nvml, nvml->library);
}

static void unload(struct gm_nvml *nvml)
{
	if (nvml->library)
		dlclose(nvml->library);
	free(nvml);
}

struct gm_nvml *gm_nvml_open(const struct gm_driver *driver)
{
	struct gm_nvml *nvml = calloc(1, sizeof(*nvml));

	if (!nvml || (load(nvml, driver) && nvml->nvmlInit_v2() == NVML_SUCCESS))
		return nvml;
	unload(nvml);
	return NULL;
}

void gm_nvml_close(struct gm_nvml *nvml)
{
	if (!nvml)
		return;
	nvml->nvmlShutdown();
	unload(nvml);
}

bool gm_nvml_free_bytes(struct gm_nvml *nvml, const char *uuid, uint64_t *bytes)
{
	nvmlMemory_t memory;
	nvmlDevice_t device;

	if (!nvml || nvml->nvmlDeviceGetHandleByUUID(uuid, &device) ||
	    nvml->nvmlDeviceGetMemoryInfo(device, &memory))
		return false;
	*bytes = memory.free;
	return true;
}

static const char *describe(nvmlReturn_t code)
{
	switch (code) {
	case NVML_SUCCESS:
		return NULL;
	case NVML_ERROR_NO_PERMISSION:
		return "NVML denies this user permission; try as root";
	case NVML_ERROR_NOT_SUPPORTED:
		return "NVML does not support that on this GPU";
	case NVML_ERROR_NOT_FOUND:
		return "NVML does not see this GPU";
	case NVML_ERROR_INSUFFICIENT_SIZE:
		return "there are more than the limit of 4096";
	case NVML_ERROR_GPU_IS_LOST:
		return "NVML says that the GPU is lost";
	default:
		return "NVML failed; see whether nvidia-smi works";
	}
}

/* NVML's usual list has only the server of MPS, whose clients come from a call of their own. */
const char *gm_nvml_programs(struct gm_nvml *nvml, const char *uuid, nvmlProcessInfo_t **programs,
			     size_t *count)
{
	unsigned int direct = MAX_PROGRAMS, clients = MAX_PROGRAMS;
	nvmlDevice_t device;
	nvmlReturn_t code;

	*count = 0;
	*programs = calloc(direct + clients, sizeof(**programs));
	if (!*programs)
		return "out of memory";
	if (!nvml || !nvml->nvmlDeviceGetComputeRunningProcesses_v2)
		return "NVML (libnvidia-ml.so.1) is missing, too old, or does not start";
	code = nvml->nvmlDeviceGetHandleByUUID(uuid, &device) ?:
		       nvml->nvmlDeviceGetComputeRunningProcesses_v2(device, &direct, *programs);
	if (code)
		return describe(code);
	*count = direct;
	if (!nvml->nvmlDeviceGetMPSComputeRunningProcesses_v2)
		return NULL;
	code = nvml->nvmlDeviceGetMPSComputeRunningProcesses_v2(device, &clients,
								*programs + direct);
	*count += code ? 0 : clients;
	return code == NVML_ERROR_NOT_SUPPORTED ? NULL : describe(code);
}
