// SPDX-License-Identifier: Apache-2.0
/* Memory between processes: what outlives whom, and whom NVML charges for it. */
#include <dlfcn.h>
#include <err.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/cuda/probe.h"
#include "tests/descriptor.h"

#define SIZE (256 * MIB)

static int channel[2]; /* between the exporter and the parent */
static int held; /* the exported descriptor */

/* In a container NVML's pids are the host's, so every process is listed rather than looked up. */
static void show_charges(const char *when)
{
#define POINTER(name, parameters) \
	__attribute__((unused)) nvmlReturn_t(*name) parameters = dlsym(nvml, #name);
	void *nvml = cu.emu_host_pointers ? cu.library : dlopen("libnvidia-ml.so.1", RTLD_NOW);
	GM_NVML_FUNCTIONS(POINTER)
#undef POINTER
	nvmlProcessInfo_t processes[64];
	unsigned int count = sizeof(processes) / sizeof(*processes);
	nvmlDevice_t gpu;
	nvmlMemory_t memory;
	char uuid[48];

	must("cuDeviceGetUuid", gm_driver_uuid(&cu, device, uuid));
	printf("# NVML, %s (pid %d):", when, getpid());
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

/* It plays the daemon, and waits to be killed. */
static void exporter(void)
{
	CUmemGenericAllocationHandle handle;
	int fd;

	show_charges("before any memory");
	handle = create(SIZE);
	show_charges("an exporter with 256 MiB and no context");
	enter();
	MUST(cuMemsetD8_v2, map(handle, SIZE), PATTERN, SIZE);
	MUST(cuCtxSynchronize);
	show_charges("an exporter with 256 MiB and a context");
	fd = export(handle);
	if (pass_descriptor(channel[0], &fd))
		pause();
}

static bool is_intact(CUmemGenericAllocationHandle handle)
{
	unsigned char last = 0;

	MUST(cuMemcpyDtoH_v2, &last, map(handle, SIZE) + SIZE - 1, 1);
	return last == PATTERN;
}

static void importer(void)
{
	CUmemGenericAllocationHandle handle;
	CUresult code;
	int fd;

	enter();
	show_charges("an importer with a context, beside the exporter");
	handle = import(held);
	say("another process sees the exporter's bytes: %s", is_intact(handle) ? "yes" : "no");
	show_charges("imported and mapped");
	code = cu.cuMemExportToShareableHandle(&fd, handle,
					       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
	say("exporting an import again: %s", code_name(code));
	if (!code)
		say("that second export has the bytes: %s", is_intact(import(fd)) ? "yes" : "no");
}

static void heir(void)
{
	CUmemGenericAllocationHandle handle;
	CUresult code;

	show_charges("only a descriptor, after its exporter was killed");
	enter();
	code = cu.cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)held,
						 CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
	say("memory outlives its exporter: %s (import: %s)",
	    !code && is_intact(handle) ? "yes" : "no", code_name(code));
	show_charges("imported after its exporter was killed");
}

static void afterwards(void)
{
	show_charges("after the descriptor's last close");
}

int ask_sharing(void)
{
	pid_t child;
	int status;

	if (socketpair(AF_UNIX, SOCK_STREAM, 0, channel))
		err(EXIT_FAILURE, "socketpair");
	child = start(exporter);
	close(channel[0]);
	held = -1;
	status = pass_descriptor(channel[1], &held) ? ask(importer) : EXIT_FAILURE;
	close(channel[1]);
	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
	if (held < 0)
		return status;

	/* Only this process, which has never loaded the driver, keeps the memory now. */
	status |= ask(heir);
	close(held);
	return status | ask(afterwards);
}
