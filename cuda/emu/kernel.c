// SPDX-License-Identifier: Apache-2.0
/* Launching kernels. They queue as copies do, and reach device memory through the copy engine. */
#include <string.h>

#include "cuda/emu/emu.h"

static __thread struct {
	struct emu_device *device;
	uint64_t born;
} running;

static bool transfer(enum gm_emu_direction direction, uint64_t to, uint64_t from, size_t size)
{
	const struct emu_work work = {
		.kind = EMU_WORK_KERNEL,
		.born = running.born,
		.copy = { .direction = direction, .to = to, .from = from, .size = size },
	};
	bool done;

	emu_lock();
	emu_engine_run(running.device, &work);
	done = !running.device->sticky;
	emu_unlock();
	return done;
}

static bool read_device(void *to, CUdeviceptr from, size_t size)
{
	return transfer(GM_EMU_DOWNLOAD, (uintptr_t)to, from, size);
}

static bool write_device(CUdeviceptr to, const void *from, size_t size)
{
	return transfer(GM_EMU_UPLOAD, to, (uintptr_t)from, size);
}

void emu_kernel_run(struct emu_device *device, const struct emu_work *work)
{
	struct gm_emu_launch launch = { .read = read_device, .write = write_device };

	if (emu_device_lost(device))
		return;
	memcpy(launch.arguments, work->arguments, sizeof(launch.arguments));
	running.device = device;
	running.born = work->born;
	emu_unlock();
	emu_in_callback = true;
	work->kernel->run(&launch);
	emu_in_callback = false;
	emu_lock();
}

static CUresult launch(const CUlaunchConfig *config, CUfunction kernel, void **arguments,
		       void **extra)
{
	struct emu_work work = { .kind = EMU_WORK_KERNEL, .kernel = (void *)kernel };
	struct emu_stream *stream;
	CUresult err;

	if (!config || !config->gridDimX || !config->gridDimY || !config->gridDimZ ||
	    !config->blockDimX || !config->blockDimY || !config->blockDimZ)
		return emu_invalid("a launch has no threads");
	if (!kernel || extra || work.kernel->arguments > (arguments ? GM_EMU_MAX_ARGUMENTS : 0))
		return emu_invalid("a launch needs a kernel and a list of at most 8 arguments");
	err = emu_stream_use(config->hStream, &stream) ?: emu_stream_join(stream);
	if (err)
		return err;
	for (unsigned int i = 0; arguments && i < work.kernel->arguments; i++)
		memcpy(&work.arguments[i], arguments[i], sizeof(work.arguments[i]));
	return emu_queue_add(stream, &work);
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned int grid_x, unsigned int grid_y,
			unsigned int grid_z, unsigned int block_x, unsigned int block_y,
			unsigned int block_z, unsigned int shared, CUstream stream,
			void **arguments, void **extra)
{
	EMU_ENTER_WORK(cuLaunchKernel);
	const CUlaunchConfig config = { grid_x,	 grid_y, grid_z, block_x, block_y,
					block_z, shared, stream, NULL,	  0 };

	return launch(&config, kernel, arguments, extra);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **arguments,
			  void **extra)
{
	EMU_ENTER_WORK(cuLaunchKernelEx);
	return launch(config, kernel, arguments, extra);
}
