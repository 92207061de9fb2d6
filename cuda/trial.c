// SPDX-License-Identifier: Apache-2.0
/* The trial of whether exported memory outlives its exporter, which NVIDIA does not document. */
#include <string.h>
#include <sys/mman.h>

#include "cuda/internal.h"

#define PATTERN_SIZE 4096

/* The answer is the driver's, so any GPU will do. One whose context locks nobody out is better. */
static struct gm_gpu *choose_gpu(struct gm_cuda *cuda)
{
	struct gm_gpu *best = NULL;

	for (unsigned int i = cuda->info.gpu_count; i--;) {
		struct gm_gpu *gpu = &cuda->gpus[i];

		if (!gpu->info.unusable && (!best || !gpu->info.exclusive))
			best = gpu;
	}
	return best;
}

static void make_pattern(char *pattern)
{
	for (size_t i = 0; i < PATTERN_SIZE; i++)
		pattern[i] = (char)(i % 251 + 1);
}

/* Copy PATTERN_SIZE @bytes to or from the start of @memory. */
static int copy(struct gm_gpu *gpu, enum gm_transfer_kind kind, const struct gm_memory *memory,
		char *bytes)
{
	struct gm_host host = { .size = PATTERN_SIZE };
	struct gm_transfer transfer = {
		.kind = kind, .address = memory->address, .size = PATTERN_SIZE, .host = &host
	};
	struct gm_fence *fence;
	int ret;

	host.base =
		mmap(NULL, host.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (host.base == MAP_FAILED)
		return -ENOMEM;
	transfer.data = memcpy(host.base, bytes, PATTERN_SIZE);
	ret = gm_gpu_submit(gpu, &transfer, &fence) ?: gm_gpu_finish(gpu, fence, true);
	memcpy(bytes, host.base, PATTERN_SIZE);
	gm_host_forget(gpu, &host);
	munmap(host.base, host.size);
	return ret;
}

int gm_cuda_trial_export(struct gm_cuda *cuda)
{
	struct gm_gpu *gpu = choose_gpu(cuda);
	int fd = -1, ret = gpu ? gm_gpu_open(gpu) : -ENODEV;
	char pattern[PATTERN_SIZE];
	struct gm_memory memory;

	make_pattern(pattern);
	if (!ret)
		ret = gm_memory_create(gpu, gpu->info.granularity, &memory);
	if (!ret)
		ret = copy(gpu, GM_UPLOAD, &memory, pattern);
	if (!ret)
		ret = gm_memory_export(gpu, &memory, &fd);
	return ret ?: fd;
}

bool gm_cuda_trial_check(struct gm_cuda *cuda, int fd)
{
	char pattern[PATTERN_SIZE], found[PATTERN_SIZE] = "";
	struct gm_gpu *gpu = choose_gpu(cuda);
	struct gm_memory memory;
	int ret;

	if (!gpu || gm_gpu_open(gpu))
		return false;
	ret = gm_memory_import(gpu, fd, gpu->info.granularity, &memory);
	if (!ret) {
		ret = copy(gpu, GM_DOWNLOAD, &memory, found);
		gm_memory_release(gpu, &memory);
	}
	gm_gpu_close(gpu);
	make_pattern(pattern);
	return !ret && !memcmp(found, pattern, PATTERN_SIZE);
}
