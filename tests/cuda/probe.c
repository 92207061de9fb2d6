// SPDX-License-Identifier: Apache-2.0
/*
 * Ask a driver what its documentation leaves open, and print the answers. The strict emulator has
 * to guess at these; where a GPU answers otherwise, the emulator is what needs correcting.
 *
 *	probe [LIBRARY]
 *
 * A process cannot use CUDA after a fork, so this one never does: each question gets a child.
 */
#include <dlfcn.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/clock.h"
#include "cuda/driver.h"

#define SIZE ((size_t)256 << 20)
#define PATTERN 0x5a
#define ROUNDS 50
#define EXIT_SKIP 4

#define MUST(name, ...) must(#name, cu.name(__VA_ARGS__))

static const char *library = GM_DRIVER_NAME;
static struct gm_driver cu;
static CUdevice device;
static int channel[2]; /* between the exporter and the parent */
static int held; /* the exported descriptor */

static const CUmemAllocationProp exportable = {
	.type = CU_MEM_ALLOCATION_TYPE_PINNED,
	.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
	.location = { CU_MEM_LOCATION_TYPE_DEVICE, 0 },
};

static void answer(const char *question, CUresult code)
{
	char text[256];

	gm_driver_explain(&cu, question, code, text, sizeof(text));
	puts(text);
}

static void must(const char *call, CUresult code)
{
	if (!code)
		return;
	answer(call, code);
	exit(EXIT_FAILURE);
}

static double microseconds(void)
{
	return gm_now() * 1e6;
}

/* Return: the exit status of a child that starts the driver and runs @question. */
static int ask(void (*question)(void))
{
	char why[256];
	int status;
	pid_t child = fork();

	if (child < 0)
		err(EXIT_FAILURE, "fork");
	if (child)
		return waitpid(child, &status, 0) == child && WIFEXITED(status) ?
			       WEXITSTATUS(status) :
			       EXIT_FAILURE;

	if (gm_driver_open(&cu, library, why, sizeof(why)))
		errx(EXIT_SKIP, "no GPU: %s", why);
	if (cu.cuInit(0))
		errx(EXIT_SKIP, "no GPU: cuInit fails");
	MUST(cuDeviceGet, &device, 0);
	question();
	exit(EXIT_SUCCESS);
}

static void enter(void)
{
	CUcontext context;

	MUST(cuDevicePrimaryCtxRetain, &context, device);
	MUST(cuCtxSetCurrent, context);
}

static void leave(void)
{
	MUST(cuCtxSetCurrent, NULL);
	MUST(cuDevicePrimaryCtxRelease_v2, device);
}

static CUmemGenericAllocationHandle create(void)
{
	CUmemGenericAllocationHandle handle;

	MUST(cuMemCreate, &handle, SIZE, &exportable, 0);
	return handle;
}

static int export(CUmemGenericAllocationHandle handle)
{
	int fd;

	MUST(cuMemExportToShareableHandle, &fd, handle, exportable.requestedHandleTypes, 0);
	return fd;
}

static CUmemGenericAllocationHandle import(int fd)
{
	CUmemGenericAllocationHandle handle;

	MUST(cuMemImportFromShareableHandle, &handle, (void *)(intptr_t)fd,
	     exportable.requestedHandleTypes);
	return handle;
}

static CUdeviceptr map(CUmemGenericAllocationHandle handle)
{
	const CUmemAccessDesc grant = { exportable.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
	CUdeviceptr address;

	MUST(cuMemAddressReserve, &address, SIZE, 0, 0, 0);
	MUST(cuMemMap, address, SIZE, 0, handle, 0);
	MUST(cuMemSetAccess, address, SIZE, &grant, 1);
	return address;
}

static void discard(CUmemGenericAllocationHandle handle, CUdeviceptr address)
{
	MUST(cuMemUnmap, address, SIZE);
	MUST(cuMemAddressFree, address, SIZE);
	MUST(cuMemRelease, handle);
}

static void identify(void)
{
	char name[128];
	int version;

	MUST(cuDeviceGetName, name, sizeof(name), device);
	MUST(cuDriverGetVersion, &version);
	printf("device: %s, driver API %d%s\n", name, version,
	       cu.emu_host_pointers ? " (emulated: these answers say nothing of hardware)" : "");
}

static void try_map(const char *question, CUmemGenericAllocationHandle handle, size_t offset)
{
	CUdeviceptr address;
	CUresult code;

	MUST(cuMemAddressReserve, &address, SIZE, 0, 0, 0);
	code = cu.cuMemMap(address, SIZE / 2, offset, handle, 0);
	answer(question, code);
	if (!code)
		MUST(cuMemUnmap, address, SIZE / 2);
	MUST(cuMemAddressFree, address, SIZE);
}

static void partial_maps(void)
{
	CUmemGenericAllocationHandle handle = create();

	enter();
	try_map("mapping half of a handle", handle, 0);
	try_map("mapping from a non-zero offset", handle, SIZE / 2);
	MUST(cuMemRelease, handle);
	leave();
}

static void sharing_costs(void)
{
	CUmemGenericAllocationHandle handle = create();
	double exporting = 0, importing = 0;

	enter();
	for (int i = 0; i < ROUNDS; i++) {
		double start = microseconds();
		int fd = export(handle);
		double middle = microseconds();
		CUmemGenericAllocationHandle imported = import(fd);

		importing += microseconds() - middle;
		exporting += middle - start;
		MUST(cuMemRelease, imported);
		close(fd);
	}
	printf("export: %.1f us\nimport: %.1f us\n", exporting / ROUNDS, importing / ROUNDS);
	MUST(cuMemRelease, handle);
	leave();
}

static void registration_costs(void)
{
	void *host = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (host == MAP_FAILED)
		err(EXIT_FAILURE, "mmap");
	enter();
	for (int touched = 0; touched < 2; touched++) {
		double start = microseconds(), middle;

		MUST(cuMemHostRegister_v2, host, SIZE, CU_MEMHOSTREGISTER_PORTABLE);
		middle = microseconds();
		MUST(cuMemHostUnregister, host);
		printf("%zu MiB of %s shared memory: register %.1f ms, unregister %.1f ms\n",
		       SIZE >> 20, touched ? "touched" : "untouched", (middle - start) / 1e3,
		       (microseconds() - middle) / 1e3);
		memset(host, PATTERN, SIZE);
	}
	leave();
}

/* In a container NVML's pids are the host's, so every process is listed rather than looked up. */
static void show_charges(const char *when)
{
#define POINTER(name, parameters) nvmlReturn_t(*name) parameters = dlsym(nvml, #name);
	void *nvml = cu.emu_host_pointers ? cu.library : dlopen("libnvidia-ml.so.1", RTLD_NOW);
	GM_NVML_FUNCTIONS(POINTER)
#undef POINTER
	nvmlProcessInfo_t processes[64];
	unsigned int count = sizeof(processes) / sizeof(*processes);
	char uuid[48] = "GPU", *end = uuid + 3;
	nvmlDevice_t gpu;
	nvmlMemory_t memory;
	CUuuid id;

	MUST(cuDeviceGetUuid_v2, &id, device);
	for (int i = 0; i < 16; i++)
		end += snprintf(end, 4, "%s%02x",
				i == 0 || (i >= 4 && i <= 10 && i % 2 == 0) ? "-" : "",
				(unsigned char)id.bytes[i]);

	printf("NVML, %s (pid %d):", when, getpid());
	if (!nvml || !nvmlDeviceGetComputeRunningProcesses_v2 || nvmlInit_v2()) {
		puts(" not available");
		return;
	}
	if (!nvmlDeviceGetHandleByUUID(uuid, &gpu) && !nvmlDeviceGetMemoryInfo(gpu, &memory) &&
	    !nvmlDeviceGetComputeRunningProcesses_v2(gpu, &count, processes)) {
		printf(" %llu MiB used", memory.used >> 20);
		for (unsigned int i = 0; i < count; i++)
			printf("; pid %u has %lld MiB", processes[i].pid,
			       (long long)processes[i].usedGpuMemory >> 20);
	}
	putchar('\n');
	nvmlShutdown();
}

/* Send *@fd through @socket, or receive it if it is negative. */
static void pass_descriptor(int socket, int *fd)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = { 0 };
	struct iovec byte = { &(char){ 0 }, 1 };
	struct msghdr message = { .msg_iov = &byte,
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = sizeof(control) };
	struct cmsghdr *header = (struct cmsghdr *)control;

	if (*fd < 0) {
		if (recvmsg(socket, &message, MSG_DONTWAIT) != 1)
			err(EXIT_FAILURE, "receiving the descriptor");
		memcpy(fd, CMSG_DATA(header), sizeof(*fd));
		return;
	}
	header->cmsg_len = CMSG_LEN(sizeof(*fd));
	header->cmsg_level = SOL_SOCKET;
	header->cmsg_type = SCM_RIGHTS;
	memcpy(CMSG_DATA(header), fd, sizeof(*fd));
	if (sendmsg(socket, &message, 0) != 1)
		err(EXIT_FAILURE, "sending the descriptor");
}

static void exporter(void)
{
	CUmemGenericAllocationHandle handle;
	CUdeviceptr address;
	int fd;

	show_charges("before any memory");
	handle = create();
	show_charges("256 MiB and no context");
	enter();
	address = map(handle);
	MUST(cuMemsetD8_v2, address, PATTERN, SIZE);
	MUST(cuCtxSynchronize);
	show_charges("256 MiB and a context");

	fd = export(handle);
	pass_descriptor(channel[0], &fd);
	discard(handle, address);
	leave();
}

static void importer(void)
{
	CUmemGenericAllocationHandle handle;
	unsigned char last = 0;
	CUdeviceptr address;

	show_charges("only a descriptor, after its exporter's exit");
	enter();
	handle = import(held);
	address = map(handle);
	show_charges("imported and mapped");
	MUST(cuMemcpyDtoH_v2, &last, address + SIZE - 1, 1);
	printf("memory outlives its exporter: %s\n", last == PATTERN ? "yes" : "no");
	discard(handle, address);
	leave();
}

static int ask_across_processes(void)
{
	int status;

	if (socketpair(AF_UNIX, SOCK_STREAM, 0, channel))
		err(EXIT_FAILURE, "socketpair");
	status = ask(exporter);
	if (status)
		return status;
	held = -1;
	pass_descriptor(channel[1], &held);
	return ask(importer);
}

int main(int argc, char **argv)
{
	int status;

	if (argc > 2)
		errx(2, "usage: probe [LIBRARY]");
	if (argc == 2)
		library = argv[1];
	setlinebuf(stdout);

	status = ask(identify);
	if (status)
		return status;
	/* One question that fails should not cost the answers to the others. */
	status |= ask(partial_maps);
	status |= ask(sharing_costs);
	status |= ask(registration_costs);
	status |= ask_across_processes();
	return status ? EXIT_FAILURE : EXIT_SUCCESS;
}
