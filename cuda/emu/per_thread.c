// SPDX-License-Identifier: Apache-2.0
/* The spellings in which the default stream is the thread's own. Each counts as its plain one. */
#include "cuda/emu/emu.h"

#define RETURN_PER_THREAD(call)         \
	CUresult err;                   \
	emu_default_per_thread = true;  \
	err = call;                     \
	emu_default_per_thread = false; \
	return err

__thread bool emu_default_per_thread;

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *address, size_t size, CUstream stream)
{
	RETURN_PER_THREAD(cuMemAllocAsync(address, size, stream));
}

CUresult cuMemAllocFromPoolAsync_ptsz(CUdeviceptr *address, size_t size, CUmemoryPool pool,
				      CUstream stream)
{
	RETURN_PER_THREAD(cuMemAllocFromPoolAsync(address, size, pool, stream));
}

CUresult cuMemcpy_ptds(CUdeviceptr to, CUdeviceptr from, size_t size)
{
	RETURN_PER_THREAD(cuMemcpy(to, from, size));
}

CUresult cuMemcpyHtoD_v2_ptds(CUdeviceptr to, const void *from, size_t size)
{
	RETURN_PER_THREAD(cuMemcpyHtoD_v2(to, from, size));
}

CUresult cuMemcpyDtoH_v2_ptds(void *to, CUdeviceptr from, size_t size)
{
	RETURN_PER_THREAD(cuMemcpyDtoH_v2(to, from, size));
}

CUresult cuMemcpyDtoD_v2_ptds(CUdeviceptr to, CUdeviceptr from, size_t size)
{
	RETURN_PER_THREAD(cuMemcpyDtoD_v2(to, from, size));
}

CUresult cuMemsetD8_v2_ptds(CUdeviceptr to, unsigned char value, size_t size)
{
	RETURN_PER_THREAD(cuMemsetD8_v2(to, value, size));
}

CUresult cuMemcpyAsync_ptsz(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
	RETURN_PER_THREAD(cuMemcpyAsync(to, from, size, stream));
}

CUresult cuMemcpyHtoDAsync_v2_ptsz(CUdeviceptr to, const void *from, size_t size, CUstream stream)
{
	RETURN_PER_THREAD(cuMemcpyHtoDAsync_v2(to, from, size, stream));
}

CUresult cuMemcpyDtoHAsync_v2_ptsz(void *to, CUdeviceptr from, size_t size, CUstream stream)
{
	RETURN_PER_THREAD(cuMemcpyDtoHAsync_v2(to, from, size, stream));
}

CUresult cuMemcpyDtoDAsync_v2_ptsz(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream)
{
	RETURN_PER_THREAD(cuMemcpyDtoDAsync_v2(to, from, size, stream));
}

CUresult cuMemsetD8Async_ptsz(CUdeviceptr to, unsigned char value, size_t size, CUstream stream)
{
	RETURN_PER_THREAD(cuMemsetD8Async(to, value, size, stream));
}

CUresult cuLaunchKernel_ptsz(CUfunction kernel, unsigned int grid_x, unsigned int grid_y,
			     unsigned int grid_z, unsigned int block_x, unsigned int block_y,
			     unsigned int block_z, unsigned int shared, CUstream stream,
			     void **arguments, void **extra)
{
	RETURN_PER_THREAD(cuLaunchKernel(kernel, grid_x, grid_y, grid_z, block_x, block_y, block_z,
					 shared, stream, arguments, extra));
}

CUresult cuLaunchKernelEx_ptsz(const CUlaunchConfig *config, CUfunction kernel, void **arguments,
			       void **extra)
{
	RETURN_PER_THREAD(cuLaunchKernelEx(config, kernel, arguments, extra));
}

CUresult cuLaunchHostFunc_ptsz(CUstream stream, CUhostFn function, void *data)
{
	RETURN_PER_THREAD(cuLaunchHostFunc(stream, function, data));
}

CUresult cuGraphLaunch_ptsz(CUgraphExec instance, CUstream stream)
{
	RETURN_PER_THREAD(cuGraphLaunch(instance, stream));
}

CUresult cuEventRecord_ptsz(CUevent event, CUstream stream)
{
	RETURN_PER_THREAD(cuEventRecord(event, stream));
}

CUresult cuStreamIsCapturing_ptsz(CUstream stream, CUstreamCaptureStatus *status)
{
	RETURN_PER_THREAD(cuStreamIsCapturing(stream, status));
}

CUresult cuStreamQuery_ptsz(CUstream stream)
{
	RETURN_PER_THREAD(cuStreamQuery(stream));
}

CUresult cuStreamSynchronize_ptsz(CUstream stream)
{
	RETURN_PER_THREAD(cuStreamSynchronize(stream));
}

CUresult cuStreamWaitEvent_ptsz(CUstream stream, CUevent event, unsigned int flags)
{
	RETURN_PER_THREAD(cuStreamWaitEvent(stream, event, flags));
}
