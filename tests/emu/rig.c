// SPDX-License-Identifier: Apache-2.0
#include <dlfcn.h>
#include <sys/wait.h>

#include "tests/emu/rig.h"

/* clang-format off */
#define DEFINE(name, parameters) __typeof__(name) name;
#define RESOLVE(name, parameters) name = resolve(library, #name);
GM_CUDA_FUNCTIONS(DEFINE)
GM_CUDA_PROGRAM_FUNCTIONS(DEFINE)
GM_CUDA_LOOKUP_FUNCTIONS(DEFINE)
GM_CUDA_COMPUTE_FUNCTIONS(DEFINE)
GM_CUDA_PER_THREAD_FUNCTIONS(DEFINE)
GM_NVML_FUNCTIONS(DEFINE)
GM_NVML_PROGRAM_FUNCTIONS(DEFINE)
/* clang-format on */
int (*host_pointers)(void);
struct gm_emu_control *ctl;

static void *resolve(void *library, const char *name)
{
	void *function = dlsym(library, name);

	ASSERT_TRUE(function) TH_LOG("%s", name);
	return function;
}

void rig_set(const char *setting, const char *value)
{
	OK(setenv(th_format("GPUMEM_EMU_%s", setting), value, 1));
}

void rig_load(bool strict)
{
	void *library =
		dlopen(th_format("%s/cuda/emu/.libs/libcuda.so.1", th_build_dir()), RTLD_NOW);
	const char *path = th_format("%s/control", th_scratch());

	ASSERT_TRUE(library) TH_LOG("%s", dlerror());
	GM_CUDA_FUNCTIONS(RESOLVE);
	GM_CUDA_PROGRAM_FUNCTIONS(RESOLVE);
	GM_CUDA_LOOKUP_FUNCTIONS(RESOLVE);
	GM_CUDA_COMPUTE_FUNCTIONS(RESOLVE);
	GM_CUDA_PER_THREAD_FUNCTIONS(RESOLVE);
	GM_NVML_FUNCTIONS(RESOLVE);
	GM_NVML_PROGRAM_FUNCTIONS(RESOLVE);
	host_pointers = resolve(library, GM_EMU_MARKER);
	ctl = gm_emu_control_open(path);
	ASSERT_TRUE(ctl);
	unsetenv("CUDA_VISIBLE_DEVICES");
	rig_set("CONTROL", path);
	rig_set("STRICT", strict ? "1" : "0");
	rig_set("DEVICES", "2");
	rig_set("MEMORY", th_format("%zu", RIG_MEMORY));
}

CUcontext rig_enter(CUdevice device)
{
	CUcontext context;

	OK(cuDevicePrimaryCtxRetain(&context, device));
	OK(cuCtxSetCurrent(context));
	return context;
}

CUcontext rig_start(void)
{
	OK(cuInit(0));
	return rig_enter(0);
}

CUmemAllocationProp rig_properties(CUdevice device)
{
	return (CUmemAllocationProp){
		.type = CU_MEM_ALLOCATION_TYPE_PINNED,
		.requestedHandleTypes = POSIX_FD,
		.location = { CU_MEM_LOCATION_TYPE_DEVICE, device },
	};
}

CUmemGenericAllocationHandle rig_create(CUdevice device, size_t size)
{
	CUmemAllocationProp prop = rig_properties(device);
	CUmemGenericAllocationHandle handle;

	OK(cuMemCreate(&handle, size, &prop, 0));
	return handle;
}

CUdeviceptr rig_reserve(size_t size)
{
	CUdeviceptr address;

	OK(cuMemAddressReserve(&address, size, 0, 0, 0));
	return address;
}

CUresult rig_grant(CUdeviceptr address, size_t size, CUdevice device, CUmemAccess_flags flags)
{
	const CUmemAccessDesc grant = { { CU_MEM_LOCATION_TYPE_DEVICE, device }, flags };

	return cuMemSetAccess(address, size, &grant, 1);
}

CUdeviceptr rig_map(CUmemGenericAllocationHandle handle, size_t size)
{
	CUdeviceptr address = rig_reserve(size);

	OK(cuMemMap(address, size, 0, handle, 0));
	OK(rig_grant(address, size, 0, READ_WRITE));
	OK(cuMemRelease(handle));
	return address;
}

CUdeviceptr rig_memory(size_t size)
{
	return rig_map(rig_create(0, size), size);
}

unsigned char *rig_pages(size_t size, int value)
{
	void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	ASSERT_NE(MAP_FAILED, pages);
	return memset(pages, value, size);
}

unsigned char *rig_pinned(size_t size, int value)
{
	unsigned char *pages = rig_pages(size, value);

	OK(cuMemHostRegister_v2(pages, size, CU_MEMHOSTREGISTER_PORTABLE));
	return pages;
}

CUstream rig_stream(void)
{
	CUstream stream;

	OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
	return stream;
}

CUevent rig_record(CUstream stream)
{
	CUevent event;

	OK(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
	OK(cuEventRecord(event, stream));
	return event;
}

static void wait_at(void *gate)
{
	while (sem_wait(gate))
		;
}

sem_t *rig_hold(CUstream stream)
{
	sem_t *gate = (sem_t *)rig_pages(sizeof(*gate), 0);

	OK(sem_init(gate, 0, 0));
	OK(cuLaunchHostFunc(stream, wait_at, gate));
	return gate;
}

int rig_peek(CUdeviceptr address)
{
	unsigned char byte;

	OK(cuMemcpyDtoH_v2(&byte, address, 1));
	return byte;
}

size_t rig_free_bytes(void)
{
	size_t free_bytes, total;

	OK(cuMemGetInfo_v2(&free_bytes, &total));
	return free_bytes;
}

static int run_child(void (*body)(void), int stderr_fd)
{
	pid_t child = fork();
	int status;

	ASSERT_LE(0, child);
	if (!child) {
		dup2(stderr_fd, STDERR_FILENO);
		body();
		exit(0);
	}
	ASSERT_EQ(child, waitpid(child, &status, 0));
	return status;
}

int rig_in_child(void (*body)(void))
{
	return run_child(body, STDERR_FILENO);
}

const char *rig_stderr_of(void (*body)(void))
{
	int fd = memfd_create("stderr", 0);
	char text[4096] = "";

	EXPECT_EQ(0, run_child(body, fd));
	ASSERT_LE(0, pread(fd, text, sizeof(text) - 1, 0));
	close(fd);
	return th_format("%s", text);
}
