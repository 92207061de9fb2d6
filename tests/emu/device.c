// SPDX-License-Identifier: Apache-2.0
/* Settings, devices, contexts, forks, symbol lookup and NVML. */
#include <pthread.h>

#include "tests/emu/rig.h"

#define FIRST_UUID "GPU-a0677075-6d65-6d2d-656d-756c61746f72"

BOTH_MODES(device)

static int attribute(CUdevice device, CUdevice_attribute which)
{
	int value;

	OK(cuDeviceGetAttribute(&value, which, device));
	return value;
}

TEST_F(device, needs_init)
{
	int number;

	EXPECT_EQ(CUDA_ERROR_NOT_INITIALIZED, cuDeviceGetCount(&number));
	OK(cuDriverGetVersion(&number));
	EXPECT_EQ(13000, number);
	INVALID(cuInit(1));
	OK(cuInit(0));
	OK(cuInit(0));
	OK(cuDeviceGetCount(&number));
	EXPECT_EQ(2, number);
	EXPECT_EQ(!variant->strict, host_pointers());
	REFUSED(CUDA_ERROR_INVALID_DEVICE, cuDeviceGet(&number, 2));
	REFUSED(CUDA_ERROR_INVALID_DEVICE, cuDeviceGet(&number, -1));
	INVALID(cuDeviceGet(NULL, 0));
}

TEST_F(device, none)
{
	rig_set("DEVICES", "0");
	EXPECT_EQ(CUDA_ERROR_NO_DEVICE, cuInit(0));
	EXPECT_EQ(NVML_ERROR_DRIVER_NOT_LOADED, nvmlInit_v2());
}

TEST_F(device, settings_for_each)
{
	char pci[16];
	size_t total;
	int value;

	rig_set("DEVICES", "3");
	rig_set("MEMORY", "4194304,8388608");
	rig_set("SMS", "4,80,132");
	rig_set("NUMA", "-1,1");
	rig_set("PCI_DOMAIN", "0");
	rig_set("PCI_BUS", "59,175");
	OK(cuInit(0));
	OK(cuDeviceTotalMem_v2(&total, 2));
	EXPECT_EQ(8 * MIB, total);
	EXPECT_EQ(4, attribute(0, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
	EXPECT_EQ(132, attribute(2, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
	EXPECT_EQ(-1, attribute(0, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID));
	EXPECT_EQ(1, attribute(1, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID));
	OK(cuDeviceGetPCIBusId(pci, sizeof(pci), 1));
	EXPECT_STREQ("0000:AF:00.0", pci);
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuDeviceGetAttribute(&value, 9999, 0));
}

static void init_fails(void)
{
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuInit(0));
}

TEST(bad_settings_are_named)
{
	static const char *const bad[][2] = {
		{ "DEVICES", "65" }, { "DEVICES", "1,2" }, { "MEMORY", "4G" },
		{ "MEMORY", "-1" },  { "SMS", "4,,4" },	   { "MEMORY", "99999999999999999999" },
		{ "SMS", "4," },     { "STRICT", "yes" },  { "GRANULARITY", "100000" },
		{ "CONTROL", "/" },
	};

	rig_load(false);
	for (size_t i = 0; i < sizeof(bad) / sizeof(bad[0]); i++) {
		rig_set(bad[i][0], bad[i][1]);
		EXPECT_SUBSTR(th_format("GPUMEM_EMU_%s", bad[i][0]), rig_stderr_of(init_fails));
		rig_set(bad[i][0], "");
	}
	OK(cuInit(0));
}

TEST_F(device, missing_features)
{
	CUmemGenericAllocationHandle handle;
	CUmemAllocationProp prop = rig_properties(0);

	rig_set("VMM", "0,1");
	rig_set("EXPORT", "1,0");
	rig_set("RDMA", "0");
	OK(cuInit(0));
	EXPECT_EQ(0, attribute(0, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED));
	EXPECT_EQ(CUDA_ERROR_NOT_SUPPORTED, cuMemCreate(&handle, GRANULE, &prop, 0));
	prop.location.id = 1;
	EXPECT_EQ(0, attribute(1, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED));
	EXPECT_EQ(CUDA_ERROR_NOT_SUPPORTED, cuMemCreate(&handle, GRANULE, &prop, 0));
	prop.requestedHandleTypes = CU_MEM_HANDLE_TYPE_NONE;
	OK(cuMemCreate(&handle, GRANULE, &prop, 0));
	INVALID(cuMemExportToShareableHandle(&(int){ 0 }, handle, POSIX_FD, 0));
	prop.allocFlags.gpuDirectRDMACapable = 1;
	REFUSED(CUDA_ERROR_INVALID_DEVICE, cuMemCreate(&handle, GRANULE, &prop, 0));
}

TEST_F(device, an_rdma_flag_that_is_offered_and_does_not_work)
{
	CUmemAllocationProp prop = rig_properties(0);
	CUmemGenericAllocationHandle handle;
	CUdeviceptr address;

	rig_set("RDMA", "2");
	rig_start();
	EXPECT_EQ(1, attribute(0, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED));
	prop.allocFlags.gpuDirectRDMACapable = 1;
	OK(cuMemCreate(&handle, GRANULE, &prop, 0));
	address = rig_reserve(GRANULE);
	OK(cuMemMap(address, GRANULE, 0, handle, 0));
	EXPECT_EQ(CUDA_ERROR_UNKNOWN, rig_grant(address, GRANULE, 0, READ_WRITE));
	OK(cuMemUnmap(address, GRANULE));
	OK(cuMemRelease(handle));

	address = rig_memory(GRANULE);
	OK(cuMemsetD8_v2(address, 7, 1));
	EXPECT_EQ(7, rig_peek(address));
}

TEST_F(device, an_integrated_gpu_calls_the_page_cache_used)
{
	CUdeviceptr address;

	rig_set("INTEGRATED", "1,0");
	rig_set("PAGE_CACHE", th_format("%zu", RIG_MEMORY - 2 * GRANULE));
	rig_start();
	EXPECT_EQ(1, attribute(0, CU_DEVICE_ATTRIBUTE_INTEGRATED));
	EXPECT_EQ(2 * GRANULE, rig_free_bytes());
	rig_create(0, RIG_MEMORY);
	EXPECT_EQ(0, rig_free_bytes());
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc_v2(&address, 1));
	rig_enter(1);
	EXPECT_EQ(0, attribute(1, CU_DEVICE_ATTRIBUTE_INTEGRATED));
	EXPECT_EQ(RIG_MEMORY, rig_free_bytes());
}

TEST_F(device, compute_modes)
{
	CUcontext context;

	rig_set("COMPUTE_MODE", "3,2");
	OK(cuInit(0));
	EXPECT_EQ(CU_COMPUTEMODE_EXCLUSIVE_PROCESS, attribute(0, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE));
	EXPECT_EQ(CUDA_ERROR_UNKNOWN, cuDevicePrimaryCtxRetain(&context, 1));
	ctl->devices[0].foreign_pid = 77;
	EXPECT_EQ(CUDA_ERROR_DEVICE_UNAVAILABLE, cuDevicePrimaryCtxRetain(&context, 0));
	ctl->devices[0].foreign_pid = 0;
	OK(cuDevicePrimaryCtxRetain(&context, 0));
}

TEST_F(device, a_reset_ends_the_context_but_not_its_references)
{
	CUcontext context = rig_start(), again;
	CUstream stream = rig_stream();
	unsigned int flags;
	int active;

	OK(cuDevicePrimaryCtxReset_v2(0));
	OK(cuDevicePrimaryCtxGetState(0, &flags, &active));
	EXPECT_FALSE(active);
	REFUSED(CUDA_ERROR_CONTEXT_IS_DESTROYED, cuCtxSynchronize());
	OK(cuDevicePrimaryCtxRetain(&again, 0));
	EXPECT_EQ(context, again);
	OK(cuDevicePrimaryCtxRelease_v2(0));
	OK(cuCtxSynchronize());
	REFUSED(CUDA_ERROR_INVALID_HANDLE, cuStreamSynchronize(stream));
	OK(cuDevicePrimaryCtxReset(0));
	OK(cuDevicePrimaryCtxRelease_v2(0));
	EXPECT_EQ(0, ctl->devices[0].contexts);
}

TEST_F(device, peer_access_is_enabled_once)
{
	CUcontext first = rig_start(), second = rig_enter(1);

	REFUSED(CUDA_ERROR_INVALID_CONTEXT, cuCtxEnablePeerAccess(second, 0));
	OK(cuCtxEnablePeerAccess(first, 0));
	EXPECT_EQ(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, cuCtxEnablePeerAccess(first, 0));
}

TEST_F(device, peers)
{
	static const int reach[] = { 0, 1, 1, 0, 0 };
	int value;

	rig_set("DEVICES", "5");
	rig_set("PEERS", "1,1,1,2,0");
	OK(cuInit(0));
	for (int peer = 0; peer < 5; peer++) {
		OK(cuDeviceCanAccessPeer(&value, 0, peer));
		EXPECT_EQ(reach[peer], value);
	}
	OK(cuDeviceGetP2PAttribute(&value, CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK, 0, 2));
	EXPECT_EQ(1, value);
	OK(cuDeviceGetP2PAttribute(&value, CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED, 0, 3));
	EXPECT_EQ(0, value);
	REFUSED(CUDA_ERROR_INVALID_DEVICE, rig_grant(rig_memory(GRANULE), GRANULE, 3, READ_ONLY));
}

static const char *expected_order;

static void check_order(void)
{
	char order[8] = "";
	int count = 0;

	if (cuInit(0) != CUDA_ERROR_NO_DEVICE)
		OK(cuDeviceGetCount(&count));
	for (int i = 0; i < count; i++) {
		CUuuid uuid;

		OK(cuDeviceGetUuid_v2(&uuid, i));
		order[i] = (char)('0' + (uuid.bytes[0] & 0xf));
	}
	EXPECT_STREQ(expected_order, order);
}

TEST_F(device, visible_devices)
{
	static const char *const lists[][2] = {
		{ "2,0", "20" }, { "1,7,0", "1" }, { "", "" },
		{ "-1", "" },	 { "1,1", "1" },   { "GPU-a2," FIRST_UUID, "20" },
		{ "GPU-a", "" },
	};

	rig_set("DEVICES", "3");
	for (size_t i = 0; i < sizeof(lists) / sizeof(lists[0]); i++) {
		setenv("CUDA_VISIBLE_DEVICES", lists[i][0], 1);
		expected_order = variant->strict ? lists[i][1] : "012";
		EXPECT_EQ(0, rig_in_child(check_order));
	}
}

static void *has_no_context(void *unused)
{
	CUcontext context;
	CUdeviceptr address;
	CUstream stream;
	CUevent event;
	size_t size;

	OK(cuCtxGetCurrent(&context));
	EXPECT_NULL(context);
	EXPECT_EQ(CUDA_ERROR_INVALID_CONTEXT, cuCtxGetDevice(&(CUdevice){ 0 }));
	REFUSED(CUDA_ERROR_INVALID_CONTEXT, cuMemGetInfo_v2(&size, &size));
	REFUSED(CUDA_ERROR_INVALID_CONTEXT, cuStreamCreate(&stream, 0));
	REFUSED(CUDA_ERROR_INVALID_CONTEXT, cuEventCreate(&event, 0));
	REFUSED(CUDA_ERROR_INVALID_CONTEXT, cuMemAlloc_v2(&address, 1));
	REFUSED(CUDA_ERROR_INVALID_CONTEXT, cuMemHostRegister_v2(rig_pages(KIB, 0), KIB, 0));
	REFUSED(CUDA_ERROR_INVALID_CONTEXT, cuMemcpyDtoH_v2(&size, rig_memory(GRANULE), 1));
	REFUSED(CUDA_ERROR_INVALID_CONTEXT, cuCtxSynchronize());
	return unused;
}

TEST_F(device, context_is_for_one_thread)
{
	CUcontext context;
	pthread_t thread;

	OK(cuInit(0));
	OK(cuDevicePrimaryCtxRetain(&context, 0));
	has_no_context(NULL);
	OK(cuCtxSetCurrent(context));
	OK(pthread_create(&thread, NULL, has_no_context, NULL));
	OK(pthread_join(thread, NULL));
}

TEST_F(device, context_stack)
{
	CUcontext first = rig_start(), second, seen;
	CUdevice device;

	OK(cuDevicePrimaryCtxRetain(&second, 1));
	OK(cuCtxPushCurrent_v2(second));
	OK(cuCtxGetDevice(&device));
	EXPECT_EQ(1, device);
	OK(cuCtxPopCurrent_v2(&seen));
	EXPECT_EQ(second, seen);
	OK(cuCtxPopCurrent_v2(&seen));
	EXPECT_EQ(first, seen);
	REFUSED(CUDA_ERROR_INVALID_CONTEXT, cuCtxPopCurrent_v2(&seen));
	REFUSED(CUDA_ERROR_INVALID_CONTEXT, cuCtxPushCurrent_v2((CUcontext)&device));
	for (int depth = 0; depth < 64; depth++)
		OK(cuCtxPushCurrent_v2(first));
	REFUSED(CUDA_ERROR_OUT_OF_MEMORY, cuCtxPushCurrent_v2(first));
}

TEST_F(device, context_takes_its_objects_along)
{
	CUdeviceptr mapped, allocated;
	unsigned int flags;
	CUstream stream;
	CUevent event;
	int active;

	rig_set("CONTEXT_MEMORY", "1048576");
	rig_start();
	rig_enter(0);
	mapped = rig_memory(GRANULE);
	stream = rig_stream();
	OK(cuMemAlloc_v2(&allocated, MIB));
	OK(cuMemcpyHtoDAsync_v2(mapped, rig_pinned(MIB, 7), MIB, stream));
	event = rig_record(stream);
	OK(cuDevicePrimaryCtxRelease_v2(0));
	EXPECT_EQ(RIG_MEMORY - 4 * MIB, rig_free_bytes());
	OK(cuDevicePrimaryCtxRelease_v2(0));
	OK(cuDevicePrimaryCtxGetState(0, &flags, &active));
	EXPECT_EQ(0, active);
	EXPECT_EQ(0, ctl->streams + ctl->events + ctl->registrations + ctl->devices[0].contexts);
	EXPECT_EQ(GRANULE, ctl->devices[0].bytes);
	REFUSED(CUDA_ERROR_CONTEXT_IS_DESTROYED, cuCtxSynchronize());
	REFUSED(CUDA_ERROR_INVALID_CONTEXT, cuDevicePrimaryCtxRelease_v2(0));
	rig_enter(0);
	REFUSED(CUDA_ERROR_INVALID_HANDLE, cuStreamQuery(stream));
	REFUSED(CUDA_ERROR_INVALID_HANDLE, cuEventQuery(event));
	EXPECT_EQ(7, rig_peek(mapped));
}

static void use_after_fork(void)
{
	REFUSED(CUDA_ERROR_NOT_INITIALIZED, cuInit(0));
	REFUSED(CUDA_ERROR_NOT_INITIALIZED, cuCtxSynchronize());
}

TEST_F(device, fork_ends_it_for_the_child)
{
	rig_start();
	EXPECT_EQ(0, rig_in_child(use_after_fork));
	OK(cuCtxSynchronize());
}

static void *look_up(const char *name, int version, CUdriverProcAddressQueryResult expected)
{
	CUdriverProcAddressQueryResult status;
	void *function = &status;

	OK(cuGetProcAddress_v2(name, &function, version, 0, &status));
	EXPECT_EQ(expected, status) TH_LOG("%s in %d", name, version);
	return function;
}

TEST(lookup_follows_the_version)
{
	const CUdriverProcAddressQueryResult found = CU_GET_PROC_ADDRESS_SUCCESS;
	const cuuint64_t per_thread = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
	void *function;

	rig_load(false);
	EXPECT_EQ(cuMemAlloc_v2, look_up("cuMemAlloc", 13000, found));
	EXPECT_EQ(cuGetProcAddress, look_up("cuGetProcAddress", 11030, found));
	EXPECT_EQ(cuGetProcAddress_v2, look_up("cuGetProcAddress", 12000, found));
	EXPECT_EQ(cuCtxSynchronize, look_up("cuCtxSynchronize", 12080, found));
	EXPECT_EQ(cuCtxSynchronize_v2, look_up("cuCtxSynchronize", 13000, found));
	EXPECT_NULL(look_up("cuStreamGetCtx", 13000, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND));
	EXPECT_NULL(look_up("cuMemAlloc", 3000, CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT));
	EXPECT_EQ(cuDeviceGetUuid, look_up("cuDeviceGetUuid", 9020, found));
	EXPECT_EQ(cuMemFreeAsync, look_up("cuMemFreeAsync", 11020, found));
	OK(cuGetProcAddress("cuMemFreeAsync", &function, 11020, per_thread));
	EXPECT_EQ(cuMemFreeAsync_ptsz, function);
	OK(cuGetProcAddress("cuMemFree", &function, 11020, per_thread));
	EXPECT_EQ(cuMemFree_v2, function);
	EXPECT_NULL(look_up("cuMem", 13000, CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND));
	EXPECT_EQ(CUDA_ERROR_NOT_FOUND, cuGetProcAddress("cuModuleLoad", &function, 11030, 0));
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuGetProcAddress("cuInit", &function, 99000, 0));
}

TEST(errors_have_names)
{
	const char *text;

	rig_load(false);
	OK(cuGetErrorName(CUDA_ERROR_ILLEGAL_ADDRESS, &text));
	EXPECT_STREQ("CUDA_ERROR_ILLEGAL_ADDRESS", text);
	OK(cuGetErrorString(CUDA_ERROR_OUT_OF_MEMORY, &text));
	EXPECT_STREQ("out of memory", text);
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuGetErrorName(12345, &text));
	EXPECT_NULL(text);
}

TEST_F(device, nvml)
{
	nvmlProcessInfo_t list[2];
	unsigned int count = 0;
	nvmlMemory_t memory;
	nvmlDevice_t device;

	EXPECT_EQ(NVML_ERROR_UNINITIALIZED, nvmlDeviceGetHandleByUUID(FIRST_UUID, &device));
	OK(nvmlInit_v2());
	EXPECT_EQ(NVML_ERROR_NOT_FOUND, nvmlDeviceGetHandleByUUID("GPU-0", &device));
	OK(nvmlDeviceGetHandleByUUID(FIRST_UUID, &device));
	OK(nvmlDeviceGetComputeRunningProcesses_v2(device, &count, NULL));
	ctl->devices[0].foreign_pid = 77;
	ctl->devices[0].foreign_bytes = MIB;
	OK(nvmlDeviceGetMemoryInfo(device, &memory));
	EXPECT_EQ(RIG_MEMORY - MIB, memory.free);
	rig_start();
	rig_create(0, GRANULE);
	OK(nvmlDeviceGetMemoryInfo(device, &memory));
	EXPECT_EQ(GRANULE + MIB, memory.used);
	EXPECT_EQ(NVML_ERROR_INSUFFICIENT_SIZE,
		  nvmlDeviceGetComputeRunningProcesses_v2(device, &count, NULL));
	ASSERT_EQ(2, count);
	OK(nvmlDeviceGetComputeRunningProcesses_v2(device, &count, list));
	EXPECT_EQ(getpid(), list[0].pid);
	EXPECT_EQ(GRANULE, list[0].usedGpuMemory);
	EXPECT_EQ(77, list[1].pid);
	OK(nvmlShutdown());
	EXPECT_EQ(NVML_ERROR_UNINITIALIZED, nvmlShutdown());
}

TEST_HARNESS_MAIN
