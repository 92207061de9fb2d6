// SPDX-License-Identifier: Apache-2.0
/* The fast emulator's own costs, which every other benchmark pays, and how true its link runs. */
#include <dlfcn.h>
#include <string.h>

#include "cuda/emu/control.h"
#include "tests/bench/bench.h"
#include "tests/harness.h"

#define MIB ((size_t)1 << 20)
#define SIZE (256 * MIB)
#define LINK (256 * MIB)
#define ROUNDS 5

/* clang-format off */
#define POINTER(name, parameters) CUresult (*name) parameters;
#define RESOLVE(name, parameters) cu.name = dlsym(library, #name);
static struct { GM_CUDA_FUNCTIONS(POINTER) } cu;
/* clang-format on */

static CUdeviceptr device;
static CUstream up, down;
static CUevent event;
static void *host;

static void check(CUresult err)
{
	if (err) {
		fprintf(stderr, "the emulator returned %d\n", err);
		exit(1);
	}
}

static struct gm_emu_control *start(void)
{
	void *library =
		dlopen(th_format("%s/cuda/emu/.libs/libcuda.so.1", th_build_dir()), RTLD_NOW);
	const char *path = th_format("/proc/self/fd/%d", memfd_create("control", 0));
	struct gm_emu_control *control = gm_emu_control_open(path);
	CUcontext context;

	if (!library || !control) {
		fprintf(stderr, "cannot start the emulator: %s\n", library ? path : dlerror());
		exit(1);
	}
	GM_CUDA_FUNCTIONS(RESOLVE);
	setenv("GPUMEM_EMU_CONTROL", path, 1);
	unsetenv("GPUMEM_EMU_STRICT");
	unsetenv("GPUMEM_EMU_COSTS");
	check(cu.cuInit(0));
	check(cu.cuDevicePrimaryCtxRetain(&context, 0));
	check(cu.cuCtxSetCurrent(context));
	check(cu.cuStreamCreate(&up, CU_STREAM_NON_BLOCKING));
	check(cu.cuStreamCreate(&down, CU_STREAM_NON_BLOCKING));
	check(cu.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
	check(cu.cuMemHostAlloc(&host, 2 * MIB, 0));
	check(cu.cuMemAlloc_v2(&device, SIZE));
	memset(host, 1, 2 * MIB);
	return control;
}

static void record_and_query(size_t step __attribute__((unused)))
{
	check(cu.cuEventRecord(event, up));
	check(cu.cuEventQuery(event));
}

static void small_upload(size_t step)
{
	check(cu.cuMemcpyHtoDAsync_v2(device + step % 16 * 4096, host, 4096, up));
	record_and_query(step);
}

static void upload(size_t step)
{
	check(cu.cuMemcpyHtoDAsync_v2(device + step * MIB, host, MIB, up));
}

static void upload_and_wait(size_t step)
{
	upload(step);
	check(cu.cuStreamSynchronize(up));
}

static void plain_memcpy(size_t step)
{
	memcpy((char *)(uintptr_t)device + step * MIB, host, MIB);
}

static void upload_to_fresh_memory(size_t step)
{
	if (!step) {
		check(cu.cuMemFree_v2(device));
		check(cu.cuMemAlloc_v2(&device, SIZE));
	}
	upload_and_wait(step);
}

static void both_ways(size_t step)
{
	upload(step);
	check(cu.cuMemcpyDtoHAsync_v2((char *)host + MIB, device + SIZE - MIB, MIB, down));
}

/* The median seconds for one step, waiting for the last. */
static double measure(void (*body)(size_t step), size_t steps)
{
	double samples[ROUNDS];

	for (int round = 0; round < ROUNDS; round++) {
		double begin = bench_now();

		for (size_t step = 0; step < steps; step++)
			body(step);
		check(cu.cuCtxSynchronize());
		samples[round] = (bench_now() - begin) / (double)steps;
	}
	return bench_median(samples, ROUNDS);
}

int main(void)
{
	struct gm_emu_control *control = start();
	double fresh = measure(upload_to_fresh_memory, SIZE / MIB);
	double plain = measure(plain_memcpy, SIZE / MIB), share;
	bool met = true;

	printf("emulator: memcpy %.0f MiB/s; uploads to fresh memory, and freeing it, %.0f MiB/s\n",
	       1 / plain, 1 / fresh);
	printf("emulator: 4 KiB upload with its event, %.0f ns\n",
	       measure(small_upload, 20000) * 1e9);
	met &= bench_verdict("emulator: event record or query, ns",
			     measure(record_and_query, 100000) / 2 * 1e9, BENCH_AT_MOST, 100);
	met &= bench_verdict("emulator: 1 MiB upload and wait, against memcpy",
			     plain / measure(upload_and_wait, SIZE / MIB), BENCH_AT_LEAST, 0.75);
	gm_emu_set_link(control, LINK);
	share = (double)MIB / LINK / measure(both_ways, 32);
	met &= bench_verdict("emulator: share of a slowed link, each way at once", share,
			     BENCH_AT_LEAST, 0.98);
	return !met;
}
