// SPDX-License-Identifier: Apache-2.0
/* How long a GPU stays open, and GPUs that are not like the rest. */
#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/core/rig.h"

#define LONG_MS 3600000
#define GPU_MEMORY (1024 * MIB)
#define CONTEXT (16 * MIB)

static struct rig rig;
static char meminfo[128];

FILE *__real_fopen(const char *path, const char *mode);
FILE *__wrap_fopen(const char *path, const char *mode);

FILE *__wrap_fopen(const char *path, const char *mode)
{
	if (*meminfo && !strcmp(path, "/proc/meminfo"))
		return fmemopen(meminfo, strlen(meminfo), "r");
	return __real_fopen(path, mode);
}

#define START(...)                                                      \
	rig_start(&rig, (struct rig_config){ .limit = 64 * MIB,         \
					     .swap = 64 * MIB,          \
					     .context_memory = CONTEXT, \
					     __VA_ARGS__ })

static uint64_t contexts(void)
{
	return rig.emu->devices[0].contexts;
}

static uint64_t contexts_made(void)
{
	return rig.emu->calls[GM_EMU_cuDevicePrimaryCtxRetain].count;
}

TEST(an_empty_gpu_gives_its_memory_back_and_keeps_its_context)
{
	START(.linger_ms = LONG_MS);
	file_free(file_new(rig.device, 3 * MIB));
	ASSERT_SOON(!rig.emu->handles);
	usleep(1300000);
	file_free(file_new(rig.device, 3 * MIB));
	EXPECT_EQ(1, contexts_made());
	rig_stop(&rig);
}

TEST(the_context_ends_with_its_time)
{
	START(.linger_ms = 200);
	file_free(file_new(rig.device, 3 * MIB));
	ASSERT_SOON(!contexts());
	rig_stop(&rig);
}

TEST(compacting_closes_a_gpu_once_all_its_devices_are_empty)
{
	struct file *file;

	START(.linger_ms = LONG_MS, .devices = 2, .split = true);
	for (int round = 0; round < 20; round++) {
		file_free(file_new(rig.device, 3 * MIB));
		file = file_new(gm_core_device(rig.core, 1), 1000);
		ASSERT_EQ(0, gm_device_compact(OP, rig.device));
		ASSERT_EQ(1, contexts());
		ASSERT_INTACT(file);
		file_free(file);
		ASSERT_EQ(0, gm_device_compact(OP, rig.device));
		ASSERT_EQ(0, contexts());
	}
	rig_stop(&rig);
}

TEST(making_room_counts_the_context_and_gives_it_up)
{
	struct gm_room room = { .bytes = GPU_MEMORY, .dry_run = true };

	START(.linger_ms = LONG_MS);
	file_free(file_new(rig.device, 3 * MIB));
	EXPECT_EQ(0, gm_device_make_room(OP, rig.device, &room));
	EXPECT_EQ(1, contexts());

	room = (struct gm_room){ .bytes = GPU_MEMORY };
	EXPECT_EQ(0, gm_device_make_room(OP, rig.device, &room));
	EXPECT_EQ(GPU_MEMORY, room.free_bytes);
	EXPECT_EQ(0, contexts());
	rig_stop(&rig);
}

TEST(swapped_data_keeps_the_context_until_room_is_asked_for)
{
	struct gm_room room = { .bytes = GPU_MEMORY - CONTEXT };
	struct file *file;

	START();
	file = file_new(rig.device, 6 * MIB);
	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	ASSERT_SOON(!rig.emu->handles);
	usleep(300000);
	EXPECT_EQ(1, contexts());

	ASSERT_EQ(0, gm_alloc_prefetch(OP, file->alloc));
	ASSERT_EQ(0, gm_device_make_room(OP, rig.device, &room));
	EXPECT_EQ(0, contexts());
	ASSERT_INTACT(file);
	ASSERT_EQ(0, gm_alloc_pin(OP, file->alloc));
	ASSERT_EQ(1, file_write(file, 0, 1));
	ASSERT_INTACT(file);
	ASSERT_AUDIT(&rig);
	file_free(file);
	rig_stop(&rig);
}

static bool uses_rdma(void)
{
	return gm_gpu_uses_rdma(gm_cuda_gpu(rig.cuda, 0));
}

TEST(an_rdma_flag_that_fails_is_tried_once)
{
	struct file *file;

	setenv("GPUMEM_EMU_RDMA", "2", 1);
	START();
	file = file_new(rig.device, 0);
	ASSERT_EQ(0, file_resize(file, 12 * MIB));
	EXPECT_EQ(3, rig_stats(&rig).extents);
	EXPECT_EQ(4, rig.emu->calls[GM_EMU_cuMemCreate].count);
	ASSERT_EQ(MIB, file_write(file, 0, MIB));
	ASSERT_INTACT(file);
	EXPECT_FALSE(uses_rdma());
	EXPECT_FALSE(rig_stats(&rig).lost);
	file_free(file);
	rig_stop(&rig);
}

static void expect_999_to_lose_the_gpu(uint64_t times)
{
	struct file *file = file_new(rig.device, 0);

	gm_emu_fail_many(rig.emu, GM_EMU_cuMemSetAccess, 1, times, CUDA_ERROR_UNKNOWN);
	EXPECT_EQ(-EIO, file_resize(file, 8 * MIB));
	EXPECT_TRUE(rig_stats(&rig).lost);
	file_free(file);
}

TEST(an_rdma_flag_that_has_worked_is_not_blamed)
{
	START();
	file_free(file_new(rig.device, 1000));
	expect_999_to_lose_the_gpu(1);
	EXPECT_TRUE(uses_rdma());
	rig_stop(&rig);
}

TEST(a_gpu_that_fails_without_the_flag_too_is_lost)
{
	START();
	expect_999_to_lose_the_gpu(2);
	rig_stop(&rig);
}

TEST(an_integrated_gpu_has_the_hosts_available_memory)
{
	struct gm_gpu_memory memory;
	struct file *file;

	strcpy(meminfo, "MemTotal: 1048576 kB\nMemFree: 4 kB\nMemAvailable:    40960 kB\n");
	setenv("GPUMEM_EMU_INTEGRATED", "1", 1);
	START(.headroom = 8 * MIB);
	EXPECT_EQ(32 * MIB, gm_device_available(OP, rig.device));
	EXPECT_EQ(0, contexts_made());
	file = file_new(rig.device, 8 * MIB);
	EXPECT_EQ(GM_RESIDENT, file_stat(file).state);
	ASSERT_EQ(0, gm_device_gpu_memory(rig.device, &memory));
	EXPECT_EQ(40 * MIB, memory.free_bytes);
	file_free(file);
	rig_stop(&rig);
}

TEST_HARNESS_MAIN
