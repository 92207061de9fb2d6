// SPDX-License-Identifier: Apache-2.0
/* Choosing and starting a driver, and the table through which the core uses it. */
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/internal.h"
#include "cuda/locate.h"

static const struct gm_library emulator = {
	.variable = "GPUMEM_EMU_LIBRARY",
	.built = "cuda/emu/.libs/" GM_DRIVER_NAME,
	.installed = "emu/" GM_DRIVER_NAME,
};

static const char *gpu_name(struct gm_gpu *gpu)
{
	return gpu->info.uuid;
}

const struct gm_backend gm_cuda_backend = {
	.open = gm_gpu_open,
	.close = gm_gpu_close,
	.free_bytes = gm_gpu_free_bytes,
	.probe = gm_gpu_probe,
	.reaches = gm_gpu_reaches,
	.name = gpu_name,
	.bind_thread = gm_numa_bind_thread,
	.host_forget = gm_host_forget,
	.host_prepare = gm_host_prepare,
	.create = gm_memory_create,
	.release = gm_memory_release,
	.export = gm_memory_export,
	.import = gm_memory_import,
	.submit = gm_gpu_submit,
	.finish = gm_gpu_finish,
};

static int set_unless_zero(const char *name, uint64_t value)
{
	char text[24];

	snprintf(text, sizeof(text), "%" PRIu64, value);
	return value ? setenv(name, text, 1) : 0;
}

static int configure_emulator(const struct gm_cuda_config *config)
{
	return set_unless_zero("GPUMEM_EMU_DEVICES", config->emu_devices) ||
	       set_unless_zero("GPUMEM_EMU_MEMORY", config->emu_memory) ||
	       set_unless_zero("GPUMEM_EMU_STRICT", config->emu_strict) ||
	       (config->emu_costs && setenv("GPUMEM_EMU_COSTS", config->emu_costs, 1));
}

static const char *remedy_for(const struct gm_driver *driver, CUresult code)
{
	if (driver->emu_host_pointers)
		return "check the emu_ options, GPUMEM_EMU_* and CUDA_VISIBLE_DEVICES";
	switch (code) {
	case CUDA_ERROR_NO_DEVICE:
		return "no GPU is visible";
	case CUDA_ERROR_STUB_LIBRARY:
		return "this is the toolkit's link stub, not a driver";
	case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH:
		return "the library and the kernel module differ: reload the module, or reboot";
	case CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE:
		return "this GPU cannot use the cuda-compat library: remove that, or upgrade the driver";
	case CUDA_ERROR_SYSTEM_NOT_READY:
		return "start the services that the driver needs, such as nvidia-fabricmanager";
	default:
		return "see what nvidia-smi says, or use driver=emu";
	}
}

/* Return: the number of GPUs, -ENODEV if the driver has none to offer, or -EIO if it is broken. */
static int initialize(struct gm_cuda *cuda, char *why, size_t why_size)
{
	const struct gm_driver *driver = &cuda->driver;
	const char *call = "cuInit";
	char cause[128], bad_setting[512] = "";
	CUresult code;
	int count = 0;

	if (driver->emu_catch_errors)
		driver->emu_catch_errors(bad_setting, sizeof(bad_setting));
	code = driver->cuInit(0);
	if (driver->emu_catch_errors)
		driver->emu_catch_errors(NULL, 0);
	if (!code) {
		call = "cuDriverGetVersion";
		code = driver->cuDriverGetVersion(&cuda->info.version);
	}
	if (!code) {
		call = "cuDeviceGetCount";
		code = driver->cuDeviceGetCount(&count);
	}
	if (!code && count > 0)
		return count;
	if (!code)
		code = CUDA_ERROR_NO_DEVICE;

	if (*bad_setting) {
		snprintf(why, why_size, "%s", bad_setting);
		return -EIO;
	}
	gm_driver_explain(driver, call, code, cause, sizeof(cause));
	snprintf(why, why_size, "%s: %s: %s", gm_driver_path(driver), cause,
		 remedy_for(driver, code));
	return code == CUDA_ERROR_NO_DEVICE || code == CUDA_ERROR_STUB_LIBRARY ? -ENODEV : -EIO;
}

/* Return: the number of GPUs, or an error of gm_driver_open() or initialize(). */
static int start(struct gm_cuda *cuda, const struct gm_cuda_config *config, const char *file,
		 char *why, size_t why_size)
{
	int ret = gm_driver_open(&cuda->driver, file, why, why_size);

	if (ret)
		return ret;
	if (cuda->driver.emu_host_pointers && configure_emulator(config)) {
		snprintf(why, why_size, "cannot configure the emulator: %s", strerror(ENOMEM));
		ret = -ENOMEM;
	} else {
		ret = initialize(cuda, why, why_size);
	}
	if (ret < 0)
		gm_driver_close(&cuda->driver);
	return ret;
}

static void append(char *text, size_t size, const char *more)
{
	size_t used = strnlen(text, size);

	snprintf(text + used, size - used, "%s", more);
}

static int start_emulator(struct gm_cuda *cuda, const struct gm_cuda_config *config, char *why,
			  size_t why_size)
{
	char path[PATH_MAX];
	int ret;

	gm_locate(&emulator, path, sizeof(path));
	ret = start(cuda, config, path, why, why_size);
	if (ret == -ENOENT)
		append(why, why_size, ": install the emulator, or name it in GPUMEM_EMU_LIBRARY");
	return ret;
}

static int start_chosen(struct gm_cuda *cuda, const struct gm_cuda_config *config, char *why,
			size_t why_size)
{
	const char *choice = config->driver ?: "auto";
	int ret;

	if (!strcmp(choice, "emu"))
		return start_emulator(cuda, config, why, why_size);
	if (strcmp(choice, "auto") != 0 && strcmp(choice, "cuda") != 0)
		return start(cuda, config, choice, why, why_size);

	ret = start(cuda, config, GM_DRIVER_NAME, why, why_size);
	if (ret != -ENOENT && ret != -ENODEV)
		return ret;
	if (!strcmp(choice, "cuda")) {
		append(why, why_size, "; without an NVIDIA GPU and its driver, use driver=emu");
		return ret;
	}
	snprintf(cuda->fallback, sizeof(cuda->fallback), "%s",
		 ret == -ENOENT ? "no NVIDIA driver is installed" : why);
	cuda->info.fallback = cuda->fallback;
	return start_emulator(cuda, config, why, why_size);
}

/* Return: @count, or an error. */
static int apply_emu_options(struct gm_cuda *cuda, const struct gm_cuda_config *config, int count,
			     char *why, size_t why_size)
{
	const struct gm_driver *driver = &cuda->driver;

	if (config->emu_costs && !driver->emu_host_pointers) {
		snprintf(why, why_size,
			 "emu_costs= is for the emulator; drop it, or use driver=emu");
		return -EINVAL;
	}
	if (config->emu_share && driver->emu_share)
		cuda->info.emu_shared = driver->emu_share();
	return count;
}

int gm_cuda_load(const struct gm_cuda_config *config, struct gm_cuda **loaded, char *why,
		 size_t why_size)
{
	const struct gm_driver *driver;
	struct gm_cuda *cuda;
	int ret;

	if (config->copy_streams > GM_MAX_COPY_STREAMS) {
		snprintf(why, why_size, "copy_streams must be from 1 to %d", GM_MAX_COPY_STREAMS);
		return -EINVAL;
	}
	cuda = calloc(1, sizeof(*cuda));
	if (!cuda) {
		snprintf(why, why_size, "%s", strerror(ENOMEM));
		return -ENOMEM;
	}
	cuda->copy_streams = config->copy_streams ?: 1;
	cuda->sync_copies = config->sync_copies;
	/* A steady flow of copies must not keep a GPU from closing. */
	gm_rwlock_init(&cuda->pin_lock, GM_RANK_REGISTRATIONS);

	ret = start_chosen(cuda, config, why, why_size);
	if (ret >= 0)
		ret = apply_emu_options(cuda, config, ret, why, why_size);
	if (ret >= 0)
		ret = gm_gpus_discover(cuda, ret, why, why_size);
	if (ret) {
		gm_cuda_unload(cuda);
		return ret;
	}

	driver = &cuda->driver;
	cuda->info.kind = driver->emu_host_pointers ? "emu" : "cuda";
	cuda->info.path = gm_driver_path(driver);
	cuda->info.host_pointers = driver->emu_host_pointers && driver->emu_host_pointers();
	cuda->nvml = gm_nvml_open(driver);
	*loaded = cuda;
	return 0;
}

void gm_cuda_unload(struct gm_cuda *cuda)
{
	if (!cuda)
		return;
	gm_nvml_close(cuda->nvml);
	gm_gpus_free(cuda);
	gm_driver_close(&cuda->driver);
	free(cuda);
}

const struct gm_cuda_info *gm_cuda_describe(const struct gm_cuda *cuda)
{
	return &cuda->info;
}

struct gm_gpu *gm_cuda_gpu(struct gm_cuda *cuda, unsigned int ordinal)
{
	return ordinal < cuda->info.gpu_count ? &cuda->gpus[ordinal] : NULL;
}

const struct gm_gpu_info *gm_gpu_describe(const struct gm_gpu *gpu)
{
	return &gpu->info;
}
