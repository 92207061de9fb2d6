// SPDX-License-Identifier: Apache-2.0
/*
 * A CUDA program that knows nothing of gpumemfs, for `gpumem run` to run. The first argument says
 * how it finds the driver's functions, and the rest are commands. It checks each result itself.
 */
#include <dlfcn.h>
#include <err.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cuda/emu/control.h"

#define MIB ((size_t)1 << 20)
#define THREADS 8

#define DECLARE(name, parameters) CUresult name parameters;
GM_CUDA_FUNCTIONS(DECLARE)
GM_CUDA_PROGRAM_FUNCTIONS(DECLARE)
GM_CUDA_LOOKUP_FUNCTIONS(DECLARE)

#define CHECK(condition) ((condition) ? (void)0 : errx(99, "line %d: %s", __LINE__, #condition))

static typeof(&cuMemAlloc_v2) allocate = cuMemAlloc_v2;
static typeof(&cuMemFree_v2) release = cuMemFree_v2;
static typeof(&cuMemFreeAsync) release_async = cuMemFreeAsync;
static typeof(&cuStreamBeginCapture_v2) begin_capture = cuStreamBeginCapture_v2;
static typeof(&cuStreamBeginCaptureToGraph) begin_capture_to = cuStreamBeginCaptureToGraph;
static typeof(&cuStreamEndCapture) end_capture = cuStreamEndCapture;
static typeof(&cuDevicePrimaryCtxReset_v2) reset_context = cuDevicePrimaryCtxReset_v2;
static CUstream stream;
static sem_t gate;
static CUcontext context;
static CUdeviceptr last;
static size_t last_size;

static void find_functions(const char *how)
{
	void *driver = dlopen("libcuda.so.1", RTLD_NOW);
	typeof(&cuGetProcAddress_v2) find = dlsym(driver, "cuGetProcAddress_v2");

	if (!strcmp(how, "dlsym")) {
		allocate = dlsym(driver, "cuMemAlloc_v2");
		release = dlsym(driver, "cuMemFree_v2");
		release_async = dlsym(driver, "cuMemFreeAsync");
		begin_capture = dlsym(driver, "cuStreamBeginCapture_v2");
		begin_capture_to = dlsym(driver, "cuStreamBeginCaptureToGraph");
		end_capture = dlsym(driver, "cuStreamEndCapture");
		reset_context = dlsym(driver, "cuDevicePrimaryCtxReset");
	} else if (strcmp(how, "link") != 0) {
		const int flags = strcmp(how, "per-thread") != 0 ?
					  0 :
					  CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;

		/* The CUDA runtime first asks the lookup function for itself. */
		CHECK(!find("cuGetProcAddress", (void **)&find, 12000, 0, NULL));
		CHECK(!find("cuMemAlloc", (void **)&allocate, 3020, 0, NULL));
		CHECK(!cuGetProcAddress("cuMemFree", (void **)&release, 11040, 0));
		CHECK(!find("cuMemFreeAsync", (void **)&release_async, 11020, flags, NULL));
		CHECK(!find("cuStreamBeginCapture", (void **)&begin_capture, 10010, flags, NULL));
		CHECK(!find("cuStreamBeginCaptureToGraph", (void **)&begin_capture_to, 12030, flags,
			    NULL));
		CHECK(!find("cuStreamEndCapture", (void **)&end_capture, 10000, flags, NULL));
		CHECK(!find("cuDevicePrimaryCtxReset", (void **)&reset_context, 11000, flags,
			    NULL));
	}
	/* What comes after this program is the preload library, not what comes after that. */
	CHECK(dlsym(RTLD_NEXT, "dlsym") == (void *)dlsym);
}

static void alloc(size_t size)
{
	CHECK(!allocate(&last, size));
	CHECK(!cuMemsetD8_v2(last, 'x', size));
	CHECK(!cuCtxSynchronize());
	last_size = size;
}

/* Later commands use the new stream. It is on GPU @ordinal, and blocking. */
static void new_stream(CUdevice ordinal)
{
	CUcontext owner;

	CHECK(!cuDevicePrimaryCtxRetain(&owner, ordinal) && !cuCtxPushCurrent_v2(owner));
	CHECK(!cuStreamCreate(&stream, CU_STREAM_DEFAULT) && !cuCtxPopCurrent_v2(&owner));
}

static void wait_at_gate(void *unused)
{
	(void)unused;
	sem_wait(&gate);
}

static CUgraph new_graph(void)
{
	CUresult (*create)(CUgraph * graph, unsigned int flags) =
		dlsym(RTLD_DEFAULT, "cuGraphCreate");
	CUgraph graph = NULL;

	CHECK(create && !create(&graph, 0));
	return graph;
}

static void reset(void)
{
	CHECK(!reset_context(0) && !cuDevicePrimaryCtxRetain(&context, 0));
	stream = NULL;
}

static bool obey_on_stream(const char *command, const char *value)
{
	if (!strncmp(command, "stream=", 7))
		new_stream((CUdevice)strtol(value, NULL, 0));
	else if (!strcmp(command, "stall"))
		CHECK(!sem_init(&gate, 0, 0) && !cuLaunchHostFunc(stream, wait_at_gate, NULL));
	else if (!strcmp(command, "resume"))
		CHECK(!sem_post(&gate));
	else if (!strcmp(command, "fill"))
		CHECK(!cuMemsetD8Async(last, 'y', last_size, stream));
	else if (!strcmp(command, "wait"))
		CHECK(!cuStreamSynchronize(stream));
	else if (!strncmp(command, "async=", 6))
		printf("%d\n", release_async(last + strtoull(value, NULL, 0), stream));
	else if (!strcmp(command, "async-default"))
		printf("%d\n", release_async(last, NULL));
	else if (!strcmp(command, "capture"))
		printf("%d\n", begin_capture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
	else if (!strcmp(command, "capture-to"))
		printf("%d\n", begin_capture_to(stream, new_graph(), NULL, NULL, 0,
						CU_STREAM_CAPTURE_MODE_RELAXED));
	else if (!strcmp(command, "end"))
		printf("%d\n", end_capture(stream, &(CUgraph){ NULL }));
	else
		return false;
	return true;
}

static void describe(void)
{
	CUpointer_attribute attributes[] = { CU_POINTER_ATTRIBUTE_RANGE_SIZE,
					     CU_POINTER_ATTRIBUTE_MEMORY_TYPE };
	unsigned int type = 0;
	CUcontext owner;
	CUdeviceptr base;
	size_t size;

	CHECK(!cuMemGetAddressRange_v2(&base, &size, last + last_size - 1));
	CHECK(base == last && size == last_size);
	CHECK(!cuPointerGetAttribute(&owner, CU_POINTER_ATTRIBUTE_CONTEXT, last + 1));
	CHECK(owner == context);
	CHECK(!cuPointerGetAttributes(2, attributes, (void *[]){ &size, &type }, last));
	CHECK(size == last_size && type == CU_MEMORYTYPE_DEVICE);
	CHECK(release(last + 256) == CUDA_ERROR_INVALID_VALUE);
}

static void *churn(void *mark)
{
	CHECK(!cuCtxSetCurrent(context));
	for (int i = 0; i < 10; i++) {
		CUdeviceptr address;
		void *seen;

		CHECK(!allocate(&address, 2 * MIB));
		CHECK(!cuMemcpyHtoD_v2(address + MIB, &mark, sizeof(mark)));
		CHECK(!cuMemcpyDtoH_v2(&seen, address + MIB, sizeof(seen)) && seen == mark);
		CHECK(!release(address));
	}
	return NULL;
}

static void threads(void)
{
	pthread_t ids[THREADS];
	char marks[THREADS];

	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&ids[i], NULL, churn, marks + i));
	for (int i = 0; i < THREADS; i++)
		pthread_join(ids[i], NULL);
}

/* A worker that outlives its parent. It prints its pid. */
static void fork_worker(void)
{
	pid_t pid = fork();

	if (pid) {
		printf("%d\n", pid);
		return;
	}
	close(STDOUT_FILENO);
	pause();
}

/* Write to the last allocation, and to a later one, from the second GPU. */
static void peer(void)
{
	CUdeviceptr early = last;
	CUcontext other;

	CHECK(!cuDevicePrimaryCtxRetain(&other, 1) && !cuCtxSetCurrent(other));
	CHECK(!cuCtxEnablePeerAccess(context, 0));
	CHECK(!cuCtxSetCurrent(context));
	alloc(2 * MIB);
	CHECK(!cuCtxSetCurrent(other));
	CHECK(!cuMemsetD8_v2(early, 'p', 1) && !cuMemsetD8_v2(last, 'p', 1));
	CHECK(!cuCtxSynchronize() && !cuCtxSetCurrent(context));
}

/* Frameworks take "already enabled" for success, so by then the allocation must be covered. */
static void peer_at_second_try(void)
{
	struct gm_emu_control *emu = gm_emu_control_open(getenv("GPUMEM_EMU_CONTROL"));
	CUcontext other;

	CHECK(emu && !cuDevicePrimaryCtxRetain(&other, 1) && !cuCtxSetCurrent(other));
	gm_emu_fail(emu, GM_EMU_cuMemSetAccess, 1, CUDA_ERROR_OUT_OF_MEMORY);
	CHECK(cuCtxEnablePeerAccess(context, 0) == CUDA_ERROR_OUT_OF_MEMORY);
	CHECK(cuCtxEnablePeerAccess(context, 0) == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
	CHECK(!cuMemsetD8_v2(last, 'p', 1) && !cuCtxSynchronize() && !cuCtxSetCurrent(context));
}

static void create_by_hand(void)
{
	CUmemAllocationProp prop = { .type = CU_MEM_ALLOCATION_TYPE_PINNED,
				     .location.type = CU_MEM_LOCATION_TYPE_DEVICE };
	CUmemGenericAllocationHandle handle;

	CHECK(!cuMemCreate(&handle, 2 * MIB, &prop, 0) && !cuMemRelease(handle));
}

static void print_free(void)
{
	size_t free_bytes, total_bytes;

	CHECK(!cuMemGetInfo_v2(&free_bytes, &total_bytes));
	printf("%zu\n", free_bytes);
}

static void shell(const char *command)
{
	fflush(stdout);
	CHECK(!system(command)); /* NOLINT(cert-env33-c) */
}

static void obey(const char *command, char **rest)
{
	const char *value = strchrnul(command, '=') + 1;

	if (obey_on_stream(command, value))
		return;
	if (!strncmp(command, "alloc=", 6))
		alloc(strtoull(value, NULL, 0));
	else if (!strncmp(command, "try=", 4))
		printf("%d\n", allocate(&(CUdeviceptr){ 0 }, strtoull(value, NULL, 0)));
	else if (!strncmp(command, "sh=", 3))
		shell(value);
	else if (!strncmp(command, "user=", 5))
		CHECK(!setuid((uid_t)strtoul(value, NULL, 0)));
	else if (!strcmp(command, "free"))
		CHECK(!release(last));
	else if (!strcmp(command, "refree"))
		CHECK(release(last) == CUDA_ERROR_INVALID_VALUE);
	else if (!strcmp(command, "reset"))
		reset();
	else if (!strcmp(command, "describe"))
		describe();
	else if (!strcmp(command, "threads"))
		threads();
	else if (!strcmp(command, "fork"))
		fork_worker();
	else if (!strcmp(command, "peer"))
		peer();
	else if (!strcmp(command, "peer-again"))
		peer_at_second_try();
	else if (!strcmp(command, "create"))
		create_by_hand();
	else if (!strcmp(command, "info"))
		print_free();
	else if (!strcmp(command, "die"))
		CHECK(!fflush(stdout) && !raise(SIGKILL));
	else
		CHECK(!strcmp(command, "exec") && !fflush(stdout) &&
		      !execv("/proc/self/exe", rest));
}

int main(int argc, char **argv)
{
	CHECK(argc > 1);
	find_functions(argv[1]);
	CHECK(!cuInit(0) && !cuDevicePrimaryCtxRetain(&context, 0) && !cuCtxSetCurrent(context));
	for (int i = 2; i < argc; i++)
		obey(argv[i], argv + i);
	/* Like most programs, it leaves its memory for the end of the process to free. */
	fflush(stdout);
	_exit(0);
}
