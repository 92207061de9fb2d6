// SPDX-License-Identifier: Apache-2.0
#include "tests/cuda/rig.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct rig rig;

void rig_emulator(void)
{
	const char *path = th_format("%s/control", th_scratch());

	if (th_on_gpu())
		th_skip("only the emulator can do this");
	if (rig.emu)
		return;
	ASSERT_EQ(0, setenv("GPUMEM_EMU_CONTROL", path, 1));
	ASSERT_EQ(0, unsetenv("CUDA_VISIBLE_DEVICES"));
	rig.emu = gm_emu_control_open(path);
	ASSERT_NE(NULL, rig.emu);
}

void rig_load(struct gm_cuda_config config)
{
	char why[512];

	if (!th_on_gpu())
		rig_emulator();
	config.driver = th_on_gpu() ? "cuda" : "emu";
	config.emu_devices = config.emu_devices ?: 2;
	config.emu_memory = 256 * MIB;
	config.emu_strict = true;
	ASSERT_EQ(0, gm_cuda_load(&config, &rig.cuda, why, sizeof(why))) TH_LOG("%s", why);
	rig.gpu = gm_cuda_gpu(rig.cuda, 0);
}

void rig_expect_nothing_held(void)
{
	if (!rig.emu)
		return;
	EXPECT_EQ(0, rig.emu->handles);
	EXPECT_EQ(0, rig.emu->reservations);
	EXPECT_EQ(0, rig.emu->mappings);
	EXPECT_EQ(0, rig.emu->registrations);
	EXPECT_EQ(0, rig.emu->streams);
	EXPECT_EQ(0, rig.emu->events);
	for (int i = 0; i < GM_EMU_MAX_DEVICES; i++)
		EXPECT_EQ(0, rig.emu->devices[i].contexts);
}

void rig_unload(void)
{
	rig_expect_nothing_held();
	if (rig.emu)
		EXPECT_EQ(0, rig.emu->violations);
	gm_cuda_unload(rig.cuda);
	rig.cuda = NULL;
}

struct gm_gpu *rig_second_gpu(void)
{
	struct gm_gpu *gpu = gm_cuda_gpu(rig.cuda, 1);

	if (!gpu)
		th_skip("no GPU but the first");
	return gpu;
}

uint64_t rig_calls(enum gm_emu_call call)
{
	return rig.emu->calls[call].count;
}

struct gm_memory rig_memory(struct gm_gpu *gpu, size_t size)
{
	uint64_t granule = gm_gpu_describe(gpu)->granularity;
	struct gm_memory memory;

	ASSERT_EQ(0, backend.create(gpu, (size + granule - 1) / granule * granule, &memory));
	return memory;
}

static struct gm_host map(int fd, size_t size, uint64_t seed)
{
	int flags = MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0);
	uint64_t *words = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, fd, 0);

	ASSERT_NE(MAP_FAILED, words);
	if (seed) {
		uint64_t step = th_random(&seed) | 1;

		for (size_t i = 0; i < size / sizeof(*words); i++)
			words[i] = (i + 1) * step;
	}
	return (struct gm_host){ .base = (char *)words, .size = size, .file_backed = fd >= 0 };
}

struct gm_host rig_host(size_t size, uint64_t seed)
{
	return map(-1, size, seed);
}

struct gm_host rig_file(size_t size, uint64_t seed)
{
	char path[PATH_MAX];
	struct gm_host host;
	int fd;

	snprintf(path, sizeof(path), "%s/XXXXXX", th_scratch());
	fd = mkstemp(path);
	ASSERT_LE(0, fd);
	ASSERT_EQ(0, ftruncate(fd, (off_t)size));
	host = map(fd, size, seed);
	close(fd);
	unlink(path);
	return host;
}

void rig_host_free(struct gm_host *host)
{
	backend.host_forget(rig.gpu, host);
	EXPECT_NULL(host->pin);
	munmap(host->base, host->size);
}

struct gm_transfer rig_transfer(enum gm_transfer_kind kind, const struct gm_memory *memory,
				struct gm_host *host, size_t offset, size_t size)
{
	return (struct gm_transfer){ .kind = kind,
				     .address = memory->address + offset,
				     .size = size,
				     .host = host,
				     .data = host ? host->base + offset : NULL };
}

struct gm_transfer rig_move(const struct gm_memory *to, struct gm_gpu *gpu,
			    const struct gm_memory *from)
{
	return (struct gm_transfer){ .kind = GM_MOVE,
				     .address = to->address,
				     .size = from->size,
				     .source = from->address,
				     .source_gpu = gpu,
				     .source_memory = from };
}

int rig_run(struct gm_gpu *gpu, struct gm_transfer transfer)
{
	struct gm_fence *fence;

	return backend.submit(gpu, &transfer, &fence) ?: backend.finish(gpu, fence, true);
}

int rig_copy(struct gm_gpu *gpu, enum gm_transfer_kind kind, const struct gm_memory *memory,
	     struct gm_host *host)
{
	return rig_run(gpu, rig_transfer(kind, memory, host, 0, host->size));
}

void rig_expect_holds(struct gm_gpu *gpu, const struct gm_memory *memory,
		      const struct gm_host *host)
{
	struct gm_host seen = rig_host(host->size, 0);

	EXPECT_EQ(0, rig_copy(gpu, GM_DOWNLOAD, memory, &seen));
	EXPECT_MEMEQ(host->base, seen.base, host->size);
	rig_host_free(&seen);
}

TEST_HARNESS_MAIN
