// SPDX-License-Identifier: Apache-2.0
/* What only programs use: kernels, graphs, pools, per-thread streams, contexts and legacy IPC. */
#include <dlfcn.h>
#include <pthread.h>
#include <sys/wait.h>

#include "cuda/emu/kernel.h"
#include "cuda/emu/stand_ins.h"
#include "tests/emu/rig.h"

BOTH_MODES(compute)

static void add(const struct gm_emu_launch *launch)
{
	unsigned char byte;

	if (!launch->read(&byte, launch->arguments[0], 1))
		return;
	byte += launch->arguments[1];
	launch->write(launch->arguments[0], &byte, 1);
}

static struct gm_emu_kernel adder = { add, 2 };

static CUresult launch_add(CUdeviceptr address, uint64_t amount, CUstream stream)
{
	return cuLaunchKernel((CUfunction)&adder, 1, 1, 1, 1, 1, 1, 0, stream,
			      (void *[]){ &address, &amount }, NULL);
}

static CUdeviceptr zeroed(void)
{
	CUdeviceptr memory = rig_memory(GRANULE);

	OK(cuMemsetD8_v2(memory, 0, 1));
	OK(cuCtxSynchronize());
	return memory;
}

TEST_F(compute, kernels_run_in_order_with_copies)
{
	CUlaunchConfig config = { 1, 1, 1, 1, 1, 1, 0, NULL, NULL, 0 };
	unsigned char byte = 5;
	CUdeviceptr memory;

	rig_start();
	memory = zeroed();
	OK(cuMemcpy(memory, (uintptr_t)&byte, 1));
	OK(launch_add(memory, 2, NULL));
	OK(cuLaunchKernelEx_ptsz(&config, (CUfunction)&adder,
				 (void *[]){ &memory, &(uint64_t){ 3 } }, NULL));
	OK(cuMemcpyAsync(memory + 1, memory, 1, NULL));
	OK(cuMemcpy((uintptr_t)&byte, memory + 1, 1));
	EXPECT_EQ(10, byte);
	EXPECT_EQ(1, ctl->devices[0].copied[GM_EMU_UPLOAD]);
	INVALID(cuLaunchKernelEx(&config, (CUfunction)&adder, NULL, NULL));
	config.blockDimX = 0;
	INVALID(cuLaunchKernelEx(&config, (CUfunction)&adder, NULL, NULL));
}

TEST_F(compute, a_kernel_faults_on_memory_that_was_unmapped_after_its_launch)
{
	CUmemGenericAllocationHandle handle;
	CUdeviceptr memory;
	CUstream stream;
	sem_t *held;

	rig_start();
	memory = zeroed();
	stream = rig_stream();
	held = rig_hold(stream);
	OK(launch_add(memory, 1, stream));
	OK(cuMemRetainAllocationHandle(&handle, rig_pointer(memory)));
	OK(cuMemUnmap(memory, GRANULE));
	OK(cuMemMap(memory, GRANULE, 0, handle, 0));
	OK(rig_grant(memory, GRANULE, 0, READ_WRITE));
	sem_post(held);
	EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
	EXPECT_EQ(1, atomic_exchange(&ctl->violations, 0));
}

TEST_F(compute, a_graph_replays)
{
	CUdeviceptr memory, scratch;
	CUgraphExec instance;
	CUgraph graph;

	rig_start();
	memory = zeroed();
	OK(cuStreamBeginCapture_v2_ptsz(NULL, CU_STREAM_CAPTURE_MODE_GLOBAL));
	OK(cuMemAllocAsync_ptsz(&scratch, 1, NULL));
	OK(launch_add(memory, 7, CU_STREAM_PER_THREAD));
	OK(cuMemcpyDtoDAsync_v2_ptsz(scratch, memory, 1, NULL));
	OK(cuMemcpyAsync_ptsz(memory + 1, scratch, 1, NULL));
	OK(cuMemFreeAsync_ptsz(scratch, NULL));
	OK(cuStreamEndCapture_ptsz(NULL, &graph));
	EXPECT_EQ(0, rig_peek(memory));
	OK(cuGraphInstantiateWithFlags(&instance, graph, 0));
	OK(cuGraphLaunch(instance, NULL));
	OK(cuGraphLaunch_ptsz(instance, NULL));
	EXPECT_EQ(14, rig_peek(memory + 1));
	OK(cuGraphExecDestroy(instance));
	INVALID(cuGraphLaunch(instance, NULL));
	OK(cuMemUnmap(memory, GRANULE));
	INVALID(cuGraphInstantiateWithFlags(&instance, graph, 0));
	OK(cuGraphDestroy(graph));
	INVALID(cuGraphDestroy(graph));
}

static void *use_own_stream(void *context)
{
	OK(cuCtxSetCurrent(context));
	OK(cuStreamSynchronize_ptsz(NULL));
	return NULL;
}

TEST_F(compute, each_thread_has_a_stream)
{
	CUcontext context = rig_start();
	sem_t *held = rig_hold(CU_STREAM_PER_THREAD);
	pthread_t thread;

	OK(pthread_create(&thread, NULL, use_own_stream, context));
	OK(pthread_join(thread, NULL));
	EXPECT_EQ(CUDA_ERROR_NOT_READY, cuStreamQuery_ptsz(NULL));
	EXPECT_EQ(CUDA_ERROR_NOT_READY, cuStreamQuery(NULL));
	sem_post(held);
	OK(cuStreamSynchronize(NULL));
	OK(cuStreamQuery_ptsz(NULL));
	EXPECT_EQ(0, ctl->streams);
}

TEST_F(compute, a_further_context_has_its_own_work_and_memory)
{
	CUcontext primary = rig_start(), further, current;
	CUdeviceptr memory;
	CUdevice device;
	size_t pitch;
	sem_t *held;

	OK(cuCtxCreate_v4(&further, NULL, 0, 0));
	OK(cuMemAllocPitch_v2(&memory, &pitch, 4000, 512, 4));
	EXPECT_EQ(4096, pitch);
	EXPECT_EQ(RIG_MEMORY - 2 * MIB, rig_free_bytes());
	OK(cuPointerGetAttribute(&current, CU_POINTER_ATTRIBUTE_CONTEXT, memory));
	EXPECT_EQ(further, current);
	held = rig_hold(NULL);
	OK(cuCtxSynchronize_v2(primary));
	EXPECT_EQ(CUDA_ERROR_NOT_READY, cuStreamQuery(NULL));
	sem_post(held);
	OK(cuCtxDestroy_v2(further));
	OK(cuCtxGetCurrent(&current));
	EXPECT_EQ(primary, current);
	EXPECT_EQ(RIG_MEMORY, rig_free_bytes());
	REFUSED(CUDA_ERROR_INVALID_CONTEXT, cuCtxDestroy_v2(primary));
	OK(cuCtxCreate_v2(&further, 0, 1));
	OK(cuCtxGetDevice_v2(&device, NULL));
	EXPECT_EQ(1, device);
}

static uint64_t attribute(CUmemoryPool pool, CUmemPool_attribute which)
{
	cuuint64_t value;

	OK(cuMemPoolGetAttribute(pool, which, &value));
	return value;
}

TEST_F(compute, pools_count_what_they_give)
{
	const CUmemPoolProps properties = { .allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
					    .location = { CU_MEM_LOCATION_TYPE_DEVICE, 0 } };
	CUmemoryPool standard, own, current;
	CUdeviceptr first, second;

	rig_start();
	OK(cuDeviceGetDefaultMemPool(&standard, 0));
	OK(cuMemPoolCreate(&own, &properties));
	OK(cuMemPoolSetAttribute(own, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(cuuint64_t){ 9 }));
	EXPECT_EQ(9, attribute(own, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD));
	OK(cuMemPoolSetAccess(own, &(CUmemAccessDesc){ properties.location, READ_WRITE }, 1));
	INVALID(cuDeviceSetMemPool(1, own));
	OK(cuDeviceSetMemPool(0, own));
	OK(cuMemAllocAsync(&first, MIB, NULL));
	OK(cuMemAllocFromPoolAsync_ptsz(&second, 3 * MIB, standard, NULL));
	EXPECT_EQ(MIB, attribute(own, CU_MEMPOOL_ATTR_USED_MEM_CURRENT));
	EXPECT_EQ(3 * MIB, attribute(standard, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT));
	INVALID(cuIpcGetMemHandle(&(CUipcMemHandle){ 0 }, first));
	OK(cuMemFreeAsync(first, NULL));
	OK(cuMemPoolTrimTo(own, 0));
	EXPECT_EQ(RIG_MEMORY - 3 * MIB, rig_free_bytes());
	INVALID(cuMemPoolDestroy(standard));
	OK(cuMemPoolDestroy(own));
	OK(cuDeviceGetMemPool(&current, 0));
	EXPECT_EQ(standard, current);
}

TEST_F(compute, a_mapping_gives_back_its_handle_and_access)
{
	CUmemGenericAllocationHandle handle, again;
	CUmemAllocationProp properties;
	unsigned long long flags;
	CUdeviceptr memory;

	rig_start();
	memory = zeroed();
	OK(cuMemRetainAllocationHandle(&handle, rig_pointer(memory)));
	OK(cuMemRetainAllocationHandle(&again, rig_pointer(memory + 1)));
	EXPECT_EQ(handle, again);
	OK(cuMemRelease(handle));
	OK(cuMemGetAllocationPropertiesFromHandle(&properties, handle));
	EXPECT_EQ(POSIX_FD, properties.requestedHandleTypes);
	OK(cuMemRelease(handle));
	INVALID(cuMemRelease(handle));
	OK(cuMemGetAccess(&flags, &properties.location, memory));
	EXPECT_EQ(READ_WRITE, flags);
	properties.location.id = 1;
	OK(cuMemGetAccess(&flags, &properties.location, memory));
	EXPECT_EQ(0, flags);
}

static void add_through_ipc(int channel)
{
	CUipcMemHandle handle;
	CUdeviceptr memory;

	ASSERT_EQ(sizeof(handle), read(channel, &handle, sizeof(handle)));
	rig_start();
	OK(cuIpcOpenMemHandle_v2(&memory, handle, 1));
	OK(launch_add(memory, 4, NULL));
	OK(cuIpcCloseMemHandle(memory));
	_exit(0);
}

TEST_F(compute, legacy_ipc_shares_plain_allocations)
{
	CUipcMemHandle handle;
	CUdeviceptr memory;
	int ends[2], status;
	pid_t child;

	OK(pipe(ends));
	child = fork();
	if (!child)
		add_through_ipc(ends[0]);
	rig_start();
	INVALID(cuIpcGetMemHandle(&handle, zeroed()));
	OK(cuMemAlloc_v2(&memory, 1000));
	OK(cuMemsetD8_v2_ptds(memory, 3, 1));
	OK(cuCtxSynchronize());
	OK(cuIpcGetMemHandle(&handle, memory));
	ASSERT_EQ(sizeof(handle), write(ends[1], &handle, sizeof(handle)));
	ASSERT_EQ(child, waitpid(child, &status, 0));
	EXPECT_EQ(0, status);
	EXPECT_EQ(7, rig_peek(memory));
	INVALID(cuIpcCloseMemHandle(memory));
	REFUSED(CUDA_ERROR_INVALID_HANDLE, cuIpcOpenMemHandle_v2(&memory, handle, 1));
}

TEST_F(compute, any_call_that_queues_work_can_be_made_to_touch_memory)
{
#define NAME(name, parameters) #name,
	static const char *const names[] = { EMU_STAND_INS(NAME) };
	void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
	void (*touch)(CUdeviceptr, unsigned char) = dlsym(library, GM_EMU_TOUCH);
	CUdeviceptr memory;

	rig_start();
	memory = zeroed();
	for (size_t i = 0; i < sizeof(names) / sizeof(names[0]); i++) {
		CUresult (*call)(void) = dlsym(library, names[i]);

		touch(memory, i + 1);
		OK(call());
		EXPECT_EQ(i + 1, rig_peek(memory));
		EXPECT_EQ(CUDA_ERROR_NOT_SUPPORTED, call());
	}
	touch(memory + GRANULE, 1);
	INVALID(cuGraphLaunch(NULL, NULL));
}

TEST_F(compute, nvml_lists_the_devices)
{
	nvmlDevice_t device, same;
	nvmlMemory_v2_t memory = { 0 };
	unsigned int count;
	char uuid[96];

	rig_start();
	zeroed();
	OK(nvmlInit_v2());
	OK(nvmlDeviceGetCount_v2(&count));
	EXPECT_EQ(2, count);
	EXPECT_EQ(NVML_ERROR_INVALID_ARGUMENT, nvmlDeviceGetHandleByIndex_v2(2, &device));
	OK(nvmlDeviceGetHandleByIndex_v2(0, &device));
	OK(nvmlDeviceGetUUID(device, uuid, sizeof(uuid)));
	OK(nvmlDeviceGetHandleByUUID(uuid, &same));
	EXPECT_EQ(device, same);
	OK(nvmlDeviceGetMemoryInfo_v2(device, &memory));
	EXPECT_EQ(GRANULE, memory.used);
}

TEST_HARNESS_MAIN
