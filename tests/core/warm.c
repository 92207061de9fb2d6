// SPDX-License-Identifier: Apache-2.0
/* Registering staging: ahead of need, or else while another extent is copied. */
#include <errno.h>
#include <pthread.h>
#include <unistd.h>

#include "tests/core/rig.h"

#define WARM (16 * MIB)

static struct rig rig;

static uint64_t registered(void)
{
	return rig.emu->calls[GM_EMU_cuMemHostRegister_v2].count;
}

static uint64_t warm_bytes(void)
{
	return rig_stats(&rig).warm_bytes;
}

static void start(uint64_t swap)
{
	rig_start(&rig, (struct rig_config){
				.limit = 64 * MIB, .swap = swap, .swap_warm = WARM, .devices = 2 });
	ASSERT_SOON(warm_bytes() == WARM);
}

static struct file *synced_file(unsigned int device, uint64_t size)
{
	struct file *file = file_new(gm_core_device(rig.core, device), size);

	ASSERT_EQ(0, gm_alloc_sync(OP, file->alloc, &file->cursor));
	return file;
}

static void finish(struct file *file)
{
	ASSERT_INTACT(file);
	ASSERT_AUDIT(&rig);
	file_free(file);
	rig_stop(&rig);
}

TEST(pieces_of_any_size_and_device_swap_out_with_no_registration)
{
	struct file *large, *small;
	uint64_t before;

	start(WARM);
	large = synced_file(0, 13 * MIB);
	small = synced_file(1, 4 * KIB);
	before = registered();
	ASSERT_EQ(0, gm_alloc_evict(OP, large->alloc));
	ASSERT_EQ(0, gm_alloc_evict(OP, small->alloc));
	usleep(300000);
	/* The limit leaves no room to replace what they took. */
	EXPECT_EQ(before, registered());
	EXPECT_EQ(2 * MIB - 4 * KIB, warm_bytes());
	EXPECT_EQ(14 * MIB, rig_stats(&rig).staging_bytes);
	ASSERT_INTACT(small);
	file_free(small);
	finish(large);
}

TEST(what_is_used_is_replaced_and_a_surplus_goes_back)
{
	struct file *file;

	start(64 * MIB);
	file = synced_file(0, 8 * MIB);
	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	ASSERT_SOON(warm_bytes() == 2 * WARM - 8 * MIB);
	ASSERT_EQ(0, file_resize(file, 0));
	ASSERT_SOON(warm_bytes() == WARM);
	EXPECT_EQ(1, rig.emu->devices[0].contexts);
	finish(file);
}

TEST(all_of_the_limit_can_still_be_used)
{
	struct file *file;

	start(24 * MIB);
	file = synced_file(0, 24 * MIB);
	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	EXPECT_EQ(24 * MIB, rig_stats(&rig).swapped_bytes);
	finish(file);
}

TEST(it_ends_with_the_context_and_returns_on_a_gpu_that_has_data)
{
	struct file *file;

	start(WARM);
	ASSERT_EQ(0, gm_device_compact(OP, rig.device));
	EXPECT_EQ(0, rig.emu->registrations);
	usleep(300000);
	EXPECT_EQ(0, rig.emu->devices[0].contexts);
	EXPECT_EQ(0, warm_bytes());

	file = synced_file(1, 4 * MIB);
	ASSERT_SOON(warm_bytes() == WARM);
	EXPECT_EQ(0, rig.emu->devices[0].contexts);
	finish(file);
}

TEST(another_gpus_data_outlives_the_context_that_registered_it)
{
	struct file *file;

	start(WARM);
	file = synced_file(1, 8 * MIB);
	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	ASSERT_EQ(0, gm_device_compact(OP, rig.device));
	EXPECT_EQ(0, rig.emu->devices[0].contexts);
	ASSERT_EQ(0, gm_alloc_pin(OP, file->alloc));
	/* Dropping the clean copies makes the comparison read the device. */
	for (uint64_t offset = 0; offset < file->size; offset += 2 * MIB)
		ASSERT_EQ(1, file_write(file, offset, 1));
	ASSERT_SOON(warm_bytes() == WARM);
	finish(file);
}

TEST(memory_that_the_driver_refuses_is_not_called_warm)
{
	struct file *file;
	uint64_t before;

	start(WARM);
	ASSERT_EQ(0, gm_device_compact(OP, rig.device));
	gm_emu_fail_many(rig.emu, GM_EMU_cuMemHostRegister_v2, 1, GM_EMU_FOREVER,
			 CUDA_ERROR_OUT_OF_MEMORY);
	before = registered();
	file = file_new(rig.device, 0);
	ASSERT_EQ(0, file_resize(file, 4 * MIB));
	ASSERT_SOON(registered() > before);
	ASSERT_AUDIT(&rig);
	EXPECT_EQ(0, warm_bytes());
	ASSERT_EQ(MIB, file_write(file, 0, MIB));
	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	finish(file);
}

static void *evict(void *file)
{
	EXPECT_EQ(0, gm_alloc_evict(OP, ((struct file *)file)->alloc));
	return NULL;
}

TEST(without_it_the_next_extent_is_registered_during_a_copy)
{
	struct file *file;
	pthread_t thread;
	uint64_t before;

	rig_start(&rig, (struct rig_config){ .limit = 64 * MIB, .swap = 64 * MIB });
	file = synced_file(0, 4 * MIB);
	before = registered();
	gm_emu_set_link(rig.emu, MIB / th_time_scale());
	ASSERT_EQ(0, pthread_create(&thread, NULL, evict, file));
	ASSERT_SOON(registered() == before + 2);
	EXPECT_EQ(0, rig_stats(&rig).swap_out_bytes);
	gm_emu_set_link(rig.emu, 0);
	pthread_join(thread, NULL);
	finish(file);
}

static void swap_both_ways(struct file *file)
{
	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	ASSERT_INTACT(file);
	ASSERT_EQ(0, gm_alloc_prefetch(OP, file->alloc));
	ASSERT_EQ(1, file_write(file, 0, 1));
	EXPECT_EQ(0, rig_stats(&rig).staging_bytes);
}

static struct file *one_large_extent(void)
{
	struct file *file;

	rig_start(&rig, (struct rig_config){ .limit = 1024 * MIB, .swap = 64 * MIB });
	file = file_new(rig.device, 0);
	ASSERT_EQ(0, file_resize(file, 34 * MIB));
	for (uint64_t offset = 0; offset < file->size; offset += MIB)
		ASSERT_EQ(MIB, file_write(file, offset, MIB));
	ASSERT_EQ(0, gm_alloc_sync(OP, file->alloc, &file->cursor));
	ASSERT_EQ(1, rig_stats(&rig).extents);
	return file;
}

TEST(a_large_extent_is_registered_in_parts)
{
	struct file *file = one_large_extent();
	uint64_t before = registered();

	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	EXPECT_EQ(before + 3, registered());
	swap_both_ways(file);
	EXPECT_EQ(0, rig.emu->calls[GM_EMU_cuMemHostAlloc].count);
	finish(file);
}

TEST(a_part_that_the_driver_refuses_goes_through_the_ring)
{
	struct file *file = one_large_extent();

	gm_emu_fail(rig.emu, GM_EMU_cuMemHostRegister_v2, 2, CUDA_ERROR_OUT_OF_MEMORY);
	swap_both_ways(file);
	EXPECT_LT(0, rig.emu->calls[GM_EMU_cuMemHostAlloc].count);
	finish(file);
}

TEST_HARNESS_MAIN
