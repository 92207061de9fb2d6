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

size_t gm_nvml_programs(struct gm_nvml *nvml, const char *uuid, nvmlProcessInfo_t **programs)
{
	unsigned int count = MAX_PROGRAMS;
	nvmlDevice_t device;

	*programs = calloc(count, sizeof(**programs));
	if (!*programs || !nvml || !nvml->nvmlDeviceGetComputeRunningProcesses_v2 ||
	    nvml->nvmlDeviceGetHandleByUUID(uuid, &device) ||
	    nvml->nvmlDeviceGetComputeRunningProcesses_v2(device, &count, *programs))
		return 0;
	return count;
}
