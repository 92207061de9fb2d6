// SPDX-License-Identifier: Apache-2.0
#include "cuda/driver.h"

#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <stdio.h>
#include <string.h>

static const struct {
	const char *name;
	size_t offset;
} entry_points[] = {
#define ENTRY_POINT(name, parameters) { #name, offsetof(struct gm_driver, name) },
	GM_CUDA_FUNCTIONS(ENTRY_POINT)
#undef ENTRY_POINT
};

/*
 * dlopen() sets no errno. Its message begins with the file at fault, which tells a library that
 * is absent from one whose dependency is.
 */
static bool is_absent(const char *file, const char *message)
{
	size_t length = strlen(file);

	return !strncmp(message, file, length) && message[length] == ':' &&
	       strstr(message + length, strerror(ENOENT));
}

const char *gm_driver_bind(struct gm_driver *driver, void *(*lookup)(void *data, const char *name),
			   void *data)
{
	for (size_t i = 0; i < sizeof(entry_points) / sizeof(*entry_points); i++) {
		void *function = lookup(data, entry_points[i].name);

		if (!function)
			return entry_points[i].name;
		*(void **)((char *)driver + entry_points[i].offset) = function;
	}
	driver->emu_host_pointers = lookup(data, GM_EMU_MARKER);
	driver->emu_preset = lookup(data, GM_EMU_PRESET);
	driver->emu_share = lookup(data, GM_EMU_SHARE);
	driver->emu_catch_errors = lookup(data, GM_EMU_CATCH_ERRORS);
	return NULL;
}

int gm_driver_open(struct gm_driver *driver, const char *file, char *why, size_t why_size)
{
	const char *missing;

	memset(driver, 0, sizeof(*driver));
	driver->library = dlopen(file, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
	if (!driver->library) {
		const char *message = dlerror();

		snprintf(why, why_size, "%s", message);
		return is_absent(file, message) ? -ENOENT : -ELIBBAD;
	}

	missing = gm_driver_bind(driver, dlsym, driver->library);
	if (missing) {
		snprintf(why, why_size, "%s has no %s: a driver for CUDA 11.4 or newer is needed",
			 gm_driver_path(driver), missing);
		gm_driver_close(driver);
		return -ELIBBAD;
	}
	return 0;
}

void gm_driver_close(struct gm_driver *driver)
{
	if (driver->library)
		dlclose(driver->library);
	driver->library = NULL;
}

const char *gm_driver_path(const struct gm_driver *driver)
{
	struct link_map *map;

	if (!driver->library || dlinfo(driver->library, RTLD_DI_LINKMAP, (void *)&map))
		return GM_DRIVER_NAME;
	return map->l_name;
}

void gm_driver_explain(const struct gm_driver *driver, const char *call, CUresult code, char *text,
		       size_t size)
{
	const char *name = NULL;

	if (driver->cuGetErrorName(code, &name) || !name)
		name = "driver error";
	snprintf(text, size, "%s: %s (%d)", call, name, (int)code);
}

/* The older call knows nothing of MIG instances, and gives the GPU that one is part of. */
CUresult gm_driver_uuid(const struct gm_driver *driver, CUdevice device, char *text)
{
	CUuuid uuid, whole;
	CUresult code = driver->cuDeviceGetUuid_v2(&uuid, device) ?:
				driver->cuDeviceGetUuid(&whole, device);

	if (code)
		return code;
	text = stpcpy(text, memcmp(&uuid, &whole, sizeof(uuid)) != 0 ? "MIG" : "GPU");
	for (size_t i = 0; i < sizeof(uuid.bytes); i++) {
		if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10)
			*text++ = '-';
		text += snprintf(text, 3, "%02x", (unsigned char)uuid.bytes[i]);
	}
	return CUDA_SUCCESS;
}

bool gm_driver_sticky(CUresult code)
{
	switch (code) {
	case CUDA_ERROR_ECC_UNCORRECTABLE:
	case CUDA_ERROR_NVLINK_UNCORRECTABLE:
	case CUDA_ERROR_CONTAINED:
	case CUDA_ERROR_ILLEGAL_ADDRESS:
	case CUDA_ERROR_LAUNCH_TIMEOUT:
	case CUDA_ERROR_ASSERT:
	case CUDA_ERROR_HARDWARE_STACK_ERROR:
	case CUDA_ERROR_ILLEGAL_INSTRUCTION:
	case CUDA_ERROR_MISALIGNED_ADDRESS:
	case CUDA_ERROR_INVALID_ADDRESS_SPACE:
	case CUDA_ERROR_INVALID_PC:
	case CUDA_ERROR_LAUNCH_FAILED:
	case CUDA_ERROR_TENSOR_MEMORY_LEAK:
	case CUDA_ERROR_MPS_CLIENT_TERMINATED:
	case CUDA_ERROR_EXTERNAL_DEVICE:
	case CUDA_ERROR_UNKNOWN:
		return true;
	default:
		return false;
	}
}
