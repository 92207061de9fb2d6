// SPDX-License-Identifier: Apache-2.0
/*
 * A CUDA program that allocates as a well-known one does, and then computes in several threads,
 * with graphs, forks and random pauses. It keeps a model of its memory, and checks every byte.
 *
 * Usage: workload STYLE HOW MIB ROUNDS SEED
 *
 * It prints "ready" once it has allocated, computes until it has done ROUNDS and its input has
 * ended, and prints "right". SIGUSR1 interrupts one of its threads, and does no more. Its kernels
 * are the emulator's.
 */
#include <dlfcn.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cuda/emu/kernel.h"

#define MIB ((size_t)1 << 20)
#define GRANULE (2 * MIB)
#define STRIDE (MIB / 2) /* a kernel changes one word in each */
#define THREADS 3
#define MAX_BLOCKS 64
#define CUDA_12 12000

#define DECLARE(name, parameters) CUresult name parameters;
GM_CUDA_FUNCTIONS(DECLARE)
GM_CUDA_PROGRAM_FUNCTIONS(DECLARE)
GM_CUDA_COMPUTE_FUNCTIONS(DECLARE)
GM_CUDA_LOOKUP_FUNCTIONS(DECLARE)
nvmlReturn_t nvmlInit_v2(void);
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned int index, nvmlDevice_t *device);
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory);

/* clang-format off */
#define USED(X) \
	X(cuInit) X(cuDevicePrimaryCtxRetain) X(cuCtxSetCurrent) X(cuMemGetInfo_v2) \
	X(cuMemAlloc_v2) X(cuMemAllocPitch_v2) X(cuMemFree_v2) X(cuMemAllocAsync) \
	X(cuMemAllocFromPoolAsync) X(cuMemFreeAsync) X(cuMemPoolCreate) X(cuMemPoolSetAttribute) \
	X(cuMemCreate) X(cuMemRelease) X(cuMemAddressReserve) X(cuMemAddressFree) X(cuMemMap) \
	X(cuMemUnmap) X(cuMemSetAccess) X(cuIpcGetMemHandle) X(cuIpcOpenMemHandle_v2) \
	X(cuIpcCloseMemHandle) X(cuMemsetD8Async) X(cuMemcpyDtoHAsync_v2) X(cuLaunchKernel) \
	X(cuStreamCreate) X(cuStreamSynchronize) X(cuStreamBeginCapture_v2) X(cuStreamEndCapture) \
	X(cuGraphInstantiateWithFlags) X(cuGraphDestroy) X(cuGraphExecDestroy) X(cuGraphLaunch)

#define POINTER(name) typeof(&(name)) name;
#define LINKED(name) name,
static struct { USED(POINTER) } cu = { USED(LINKED) };
/* clang-format on */

#define CHECK(condition) ((condition) ? (void)0 : errx(99, "line %d: %s", __LINE__, #condition))
#define CU(name, ...) succeed(cu.name(__VA_ARGS__), #name)

/** struct block - holds bytes of @fill, but for a @word at each STRIDE. */
static struct block {
	CUdeviceptr address;
	size_t size;
	unsigned char fill;
	uint64_t word;
} blocks[MAX_BLOCKS];

/** struct style - how a program gets its lasting memory, and memory that it needs for a moment. */
struct style {
	const char *name;
	void (*start)(size_t size);
	CUdeviceptr (*take)(size_t size, CUstream stream);
	void (*give)(CUdeviceptr address, size_t size, CUstream stream);
};

static const struct style *style;
static const char *how;
static size_t block_count;
static unsigned long rounds, seed;
static CUcontext context;
static CUmemoryPool pool;

static void succeed(CUresult code, const char *name)
{
	if (code)
		errx(98, "%s gave %d", name, code);
}

static void *look_up(const char *name)
{
	void *driver = dlopen("libcuda.so.1", RTLD_NOW), *found = NULL;
	typeof(&cuGetProcAddress_v2) find = dlsym(driver, "cuGetProcAddress_v2");
	char plain[64];

	if (!strcmp(how, "dlsym"))
		return dlsym(driver, name);
	snprintf(plain, sizeof(plain), "%.*s", (int)strcspn(name, "_"), name);
	find(plain, &found, CUDA_12,
	     strcmp(how, "per-thread") != 0 ? 0 : CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM,
	     NULL);
	return found;
}

static void start_cuda(void)
{
#define FIND(name) CHECK(cu.name = look_up(#name));
	if (strcmp(how, "link") != 0) {
		USED(FIND)
	}
	CU(cuInit, 0);
	CU(cuDevicePrimaryCtxRetain, &context, 0);
	CU(cuCtxSetCurrent, context);
}

/* Computing */

static uint64_t mix(uint64_t word, uint64_t operand)
{
	return word * 6364136223846793005u + operand;
}

static void run_mix(const struct gm_emu_launch *launch)
{
	const uint64_t address = launch->arguments[0], size = launch->arguments[1];
	uint64_t word;

	for (uint64_t at = address; at < address + size; at += STRIDE) {
		if (!launch->read(&word, at, sizeof(word)))
			return;
		word = mix(word, launch->arguments[2]);
		launch->write(at, &word, sizeof(word));
	}
}

static void launch(struct block *block, uint64_t operand, CUstream stream)
{
	static struct gm_emu_kernel kernel = { run_mix, 3 };

	CU(cuLaunchKernel, (CUfunction)&kernel, 1, 1, 1, 1, 1, 1, 0, stream,
	   (void *[]){ &block->address, &block->size, &operand }, NULL);
}

static void fill(struct block *block, unsigned char value, CUstream stream)
{
	block->fill = value;
	memset(&block->word, value, sizeof(block->word));
	CU(cuMemsetD8Async, block->address, value, block->size, stream);
}

static void verify(const struct block *block, size_t size, CUstream stream)
{
	unsigned char *seen = malloc(size), *wanted = malloc(size);

	CHECK(seen && wanted);
	memset(wanted, block->fill, size);
	for (size_t at = 0; at < size; at += STRIDE)
		memcpy(wanted + at, &block->word, sizeof(block->word));
	CU(cuMemcpyDtoHAsync_v2, seen, block->address, size, stream);
	CU(cuStreamSynchronize, stream);
	CHECK(!memcmp(seen, wanted, size));
	free(seen);
	free(wanted);
}

/* Ways to allocate */

static CUdeviceptr take_plain(size_t size, CUstream stream)
{
	CUdeviceptr address;

	(void)stream;
	CU(cuMemAlloc_v2, &address, size);
	return address;
}

static void give_plain(CUdeviceptr address, size_t size, CUstream stream)
{
	(void)size;
	(void)stream;
	CU(cuMemFree_v2, address);
}

static CUdeviceptr take_in_order(size_t size, CUstream stream)
{
	CUdeviceptr address;

	if (pool)
		CU(cuMemAllocFromPoolAsync, &address, size, pool, stream);
	else
		CU(cuMemAllocAsync, &address, size, stream);
	return address;
}

static void give_in_order(CUdeviceptr address, size_t size, CUstream stream)
{
	(void)size;
	CU(cuMemFreeAsync, address, stream);
}

static CUdeviceptr reserve(size_t size)
{
	CUdeviceptr address;

	CU(cuMemAddressReserve, &address, size, 0, 0, 0);
	return address;
}

static CUmemGenericAllocationHandle map(CUdeviceptr address, size_t size, bool exportable)
{
	const CUmemAllocationProp prop = {
		.type = CU_MEM_ALLOCATION_TYPE_PINNED,
		.requestedHandleTypes = exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0,
		.location.type = CU_MEM_LOCATION_TYPE_DEVICE,
	};
	CUmemGenericAllocationHandle handle;

	CU(cuMemCreate, &handle, size, &prop, 0);
	CU(cuMemMap, address, size, 0, handle, 0);
	return handle;
}

static CUdeviceptr grant(CUdeviceptr address, size_t size)
{
	const CUmemAccessDesc access = { { CU_MEM_LOCATION_TYPE_DEVICE, 0 },
					 CU_MEM_ACCESS_FLAGS_PROT_READWRITE };

	CU(cuMemSetAccess, address, size, &access, 1);
	return address;
}

static CUdeviceptr take_mapped(size_t size, CUstream stream)
{
	const CUdeviceptr address = reserve(roundup(size, GRANULE));

	(void)stream;
	CU(cuMemRelease, map(address, roundup(size, GRANULE), false));
	return grant(address, roundup(size, GRANULE));
}

static void give_mapped(CUdeviceptr address, size_t size, CUstream stream)
{
	CU(cuStreamSynchronize, stream);
	CU(cuMemUnmap, address, roundup(size, GRANULE));
	CU(cuMemAddressFree, address, roundup(size, GRANULE));
}

static struct block *add(CUdeviceptr address, size_t size)
{
	struct block *block = &blocks[block_count++];

	CHECK(block_count <= MAX_BLOCKS);
	*block = (struct block){ .address = address, .size = size };
	fill(block, (unsigned char)(seed * MAX_BLOCKS + block_count), NULL);
	return block;
}

static void add_thirds(CUdeviceptr address, size_t size)
{
	const size_t third = size / THREADS / STRIDE * STRIDE;

	for (size_t i = 0; i < THREADS; i++)
		add(address + i * third, i < THREADS - 1 ? third : size - i * third);
}

static size_t free_memory(void)
{
	size_t free_bytes, total_bytes;

	CU(cuMemGetInfo_v2, &free_bytes, &total_bytes);
	return free_bytes;
}

/* The programs */

static void start_segments(size_t size)
{
	for (size_t part; size; size -= part) {
		part = size >= 20 * MIB ? 20 * MIB : GRANULE;
		add(style->take(part, NULL), part);
	}
}

static void start_expandable(size_t size)
{
	const CUdeviceptr address = reserve(4 * size);

	for (size_t at = 0; at < size; at += GRANULE)
		map(address + at, GRANULE, true);
	add_thirds(grant(address, size), size);
}

static void start_pool(size_t size)
{
	const CUmemPoolProps properties = { .allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
					    .location.type = CU_MEM_LOCATION_TYPE_DEVICE };

	CU(cuMemPoolCreate, &pool, &properties);
	CU(cuMemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
	   &(cuuint64_t){ UINT64_MAX });
	start_segments(size);
}

/* It would shed weights if it saw too little memory. */
static void start_comfyui(size_t size)
{
	CHECK(free_memory() >= size);
	add(take_in_order(4 * MIB, NULL), 4 * MIB);
	add_thirds(take_mapped(size - 4 * MIB, NULL), size - 4 * MIB);
}

/* It would put layers on the CPU if it saw too little memory. */
static void start_llama(size_t size)
{
	typeof(&nvmlDeviceGetMemoryInfo) query = nvmlDeviceGetMemoryInfo;
	nvmlMemory_t memory;
	nvmlDevice_t device;

	if (strcmp(how, "link") != 0)
		query = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "nvmlDeviceGetMemoryInfo");
	CHECK(!nvmlInit_v2() && !nvmlDeviceGetHandleByIndex_v2(0, &device));
	CHECK(!query(device, &memory) && memory.free >= size);
	add_thirds(take_plain(size - 4 * MIB, NULL), size - 4 * MIB);
	add(take_mapped(4 * MIB, NULL), 4 * MIB);
}

static void start_jax(size_t size)
{
	const CUdeviceptr address = reserve(size);

	map(address, size, true);
	add_thirds(grant(address, size), size);
}

/* Another process computes on the block, through legacy IPC. */
static void lend(struct block *block)
{
	char *const argv[] = { "workload", "peer", (char *)how, NULL };
	posix_spawn_file_actions_t actions;
	CUipcMemHandle handle;
	int ends[2], status;
	pid_t pid;

	CU(cuStreamSynchronize, NULL);
	CU(cuIpcGetMemHandle, &handle, block->address);
	CHECK(!pipe2(ends, O_CLOEXEC) && write(ends[1], &handle, sizeof(handle)) > 0);
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, ends[0], STDIN_FILENO);
	CHECK(!posix_spawn(&pid, "/proc/self/exe", &actions, NULL, argv, environ));
	posix_spawn_file_actions_destroy(&actions);
	CHECK(TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) == pid && !status);
	block->word = mix(block->word, 1);
}

static int borrow(void)
{
	struct block block = { .size = GRANULE };
	CUipcMemHandle handle;

	CHECK(read(STDIN_FILENO, &handle, sizeof(handle)) == sizeof(handle));
	CU(cuIpcOpenMemHandle_v2, &block.address, handle, 1);
	launch(&block, 1, NULL);
	CU(cuIpcCloseMemHandle, block.address);
	return 0;
}

/* Its cache takes what is free but for some room to work in, so it needs a --limit. */
static void start_vllm(size_t size)
{
	lend(add(take_plain(GRANULE, NULL), GRANULE));
	CHECK(free_memory() - THREADS * GRANULE == size - GRANULE);
	add_thirds(take_plain(size - GRANULE, NULL), size - GRANULE);
}

static void start_numba(size_t size)
{
	CUdeviceptr address;
	size_t pitch;

	for (size_t i = 1; i <= 8; i++)
		add(take_plain(i * 1000, NULL), i * 1000);
	CU(cuMemAllocPitch_v2, &address, &pitch, 4000, (size - GRANULE) / 4096, 4);
	add_thirds(address, pitch * ((size - GRANULE) / 4096));
}

static const struct style styles[] = {
	{ "pytorch", start_segments, take_plain, give_plain },
	{ "expandable", start_expandable, take_mapped, give_mapped },
	{ "async", start_pool, take_in_order, give_in_order },
	{ "comfyui", start_comfyui, take_in_order, give_in_order },
	{ "llama", start_llama, take_mapped, give_mapped },
	{ "jax", start_jax, take_mapped, give_mapped },
	{ "vllm", start_vllm, take_plain, give_plain },
	{ "numba", start_numba, take_plain, give_plain },
	{ 0 },
};

/* The threads. Each has every third block. */

#define for_each_block(block, first) \
	for (struct block *block = (first); block < blocks + block_count; block += THREADS)

static CUgraphExec capture(struct block *first, CUstream stream, unsigned int pause_us)
{
	CUgraphExec instance;
	CUgraph graph;

	CU(cuStreamBeginCapture_v2, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
	usleep(pause_us);
	for_each_block(block, first) launch(block, 7, stream);
	CU(cuStreamEndCapture, stream, &graph);
	CU(cuGraphInstantiateWithFlags, &instance, graph, 0);
	CU(cuGraphDestroy, graph);
	return instance;
}

static void use_scratch(size_t size, CUstream stream)
{
	struct block scratch = { .address = style->take(size, stream), .size = size };

	fill(&scratch, (unsigned char)size, stream);
	launch(&scratch, 3, stream);
	scratch.word = mix(scratch.word, 3);
	verify(&scratch, 64, stream);
	launch(&scratch, 3, stream);
	style->give(scratch.address, size, stream);
}

static void fork_helper(bool execute)
{
	const pid_t pid = fork();
	int status;

	if (!pid && execute)
		execlp("true", "true", NULL);
	if (!pid)
		_exit(execute);
	CHECK(TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) == pid && !status);
}

static bool input_has_ended(void)
{
	return poll(&(struct pollfd){ .fd = STDIN_FILENO, .events = POLLIN }, 1, 0) > 0;
}

static void *compute(void *data)
{
	struct block *first = data;
	unsigned int state = seed * THREADS + (first - blocks);
	CUstream stream = NULL;
	CUgraphExec graph;

	CU(cuCtxSetCurrent, context);
	if (strcmp(how, "per-thread") != 0)
		CU(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
	graph = capture(first, stream, 0);
	for (unsigned long round = 0; round < rounds || !input_has_ended(); round++) {
		const unsigned int choice = rand_r(&state) % 16, value = rand_r(&state);

		for_each_block(block, first)
		{
			launch(block, value, stream);
			block->word = mix(mix(block->word, value), 7);
		}
		CU(cuGraphLaunch, graph, stream);
		if (choice < 3) {
			use_scratch(choice ? 64 + value % 4096 : GRANULE, stream);
		} else if (choice == 3) {
			CU(cuGraphExecDestroy, graph);
			graph = capture(first, stream, value % 5000);
		} else if (choice == 4) {
			fork_helper(value % 2);
		} else if (choice < 8) {
			verify(first, 64, stream);
		}
		usleep(value % (choice == 8 ? 60000 : 4000));
	}
	for_each_block(block, first) verify(block, block->size, stream);
	return NULL;
}

static void ignore(int number)
{
	(void)number;
}

int main(int argc, char **argv)
{
	pthread_t threads[THREADS];
	sigset_t interruption;

	CHECK(argc > 2 && !sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = ignore }, NULL));
	how = argv[2];
	start_cuda();
	if (!strcmp(argv[1], "peer"))
		return borrow();
	for (style = styles; style->name && strcmp(style->name, argv[1]) != 0;)
		style++;
	CHECK(style->name && argc == 6);
	rounds = strtoul(argv[4], NULL, 10);
	seed = strtoul(argv[5], NULL, 10);
	style->start(strtoul(argv[3], NULL, 10) * MIB);
	CU(cuStreamSynchronize, NULL);
	CHECK(block_count >= THREADS && puts("ready") > 0 && !fflush(stdout));
	for (size_t i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&threads[i], NULL, compute, &blocks[i]));
	sigemptyset(&interruption);
	sigaddset(&interruption, SIGUSR1);
	pthread_sigmask(SIG_BLOCK, &interruption, NULL);
	for (size_t i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	puts("right");
	return 0;
}
