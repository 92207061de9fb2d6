// SPDX-License-Identifier: Apache-2.0
/* Allocations one at a time: names, sizes, reading and writing, sharing, and failed copies. */
#include "tests/core/rig.h"

FIXTURE(alloc)
{
	struct rig rig;
	struct file *a, *b;
};

FIXTURE_SETUP(alloc)
{
	rig_start(&self->rig,
		  (struct rig_config){ .limit = 128 * MIB, .swap = 64 * MIB, .devices = 2 });
	self->a = file_new(self->rig.device, 0);
	self->b = file_new(gm_core_device(self->rig.core, 1), 0);
}

FIXTURE_TEARDOWN(alloc)
{
	file_free(self->a);
	file_free(self->b);
	rig_stop(&self->rig);
}

TEST_F(alloc, handle_names_the_device_and_finds_it)
{
	uint64_t handle = file_stat(self->b).handle;
	struct gm_alloc *found = gm_alloc_find(self->rig.core, handle);

	EXPECT_EQ(1, handle >> 52);
	ASSERT_EQ(self->b->alloc, found);
	gm_alloc_put(found);
	found = gm_alloc_next(self->rig.device, 0);
	ASSERT_EQ(self->a->alloc, found);
	gm_alloc_put(found);
	EXPECT_NULL(gm_alloc_next(self->rig.device, file_stat(self->a).handle));
	EXPECT_NULL(gm_alloc_find(self->rig.core, 0));

	file_free(self->b);
	self->b = NULL;
	EXPECT_NULL(gm_alloc_find(self->rig.core, handle));
}

TEST_F(alloc, tracks_requested_and_granted)
{
	ASSERT_EQ(0, file_resize(self->a, 1000));
	EXPECT_EQ(1024, file_stat(self->a).granted);
	ASSERT_EQ(0, file_resize(self->a, 3 * MIB));
	EXPECT_EQ(4 * MIB, file_stat(self->a).granted);
	EXPECT_EQ(3 * MIB, rig_stats(&self->rig).requested_bytes);
	ASSERT_EQ(0, file_resize(self->a, 1));
	EXPECT_EQ(256, rig_stats(&self->rig).used_bytes);
}

TEST_F(alloc, ends_at_the_limit)
{
	EXPECT_EQ(-EFBIG, file_resize(self->a, 128 * MIB + 1));
	EXPECT_EQ(-ENOSPC, file_write(self->a, INT64_MAX, 1));
	EXPECT_EQ(0, self->rig.emu->calls[GM_EMU_cuMemCreate].count);
}

TEST_F(alloc, extents_double_and_the_tail_goes_when_idle)
{
	ASSERT_EQ(0, file_fill(self->a, 17 * MIB));
	ASSERT_SOON(rig_stats(&self->rig).device_bytes == 18 * MIB);
	EXPECT_EQ(5, rig_stats(&self->rig).extents); /* 2, 2, 4, 8, and 8 cut to 2 */
	ASSERT_INTACT(self->a);

	ASSERT_EQ(0, file_resize(self->a, 0));
	EXPECT_EQ(0, rig_stats(&self->rig).used_bytes);
	ASSERT_SOON(!self->rig.emu->devices[0].contexts);
}

TEST_F(alloc, reused_memory_reads_as_zeros)
{
	ASSERT_EQ(0, file_fill(self->a, 4 * MIB));
	ASSERT_EQ(0, gm_alloc_sync(OP, self->a->alloc, NULL));
	ASSERT_EQ(0, file_resize(self->a, 0));
	ASSERT_EQ(0, file_resize(self->a, 4 * MIB));
	ASSERT_EQ(1, file_write(self->a, MIB, 1));
	ASSERT_INTACT(self->a);
}

TEST_F(alloc, start_is_fixed_by_the_first_byte_and_inherited)
{
	EXPECT_EQ(-EINVAL, gm_alloc_set_start(OP, self->a->alloc, 2 * MIB));
	ASSERT_EQ(0, file_resize(self->a, 2 * MIB));
	ASSERT_EQ(0, gm_alloc_set_start(OP, self->a->alloc, 40));
	EXPECT_EQ(4 * MIB, file_stat(self->a).granted);
	ASSERT_EQ(9, file_write(self->a, 0, 9));
	EXPECT_EQ(-EBUSY, gm_alloc_set_start(OP, self->a->alloc, 0));
	ASSERT_EQ(2 * MIB, file_copy(self->b, 0, self->a, 0, 9 * MIB));
	EXPECT_EQ(40, file_stat(self->b).start);
	ASSERT_INTACT(self->b);
}

TEST_F(alloc, a_write_uploads_from_the_callers_buffer)
{
	struct gm_buffer *buffer = gm_buffer_new(self->rig.core, GM_IO_MAX);
	char *data = gm_buffer_data(buffer) + 4096;

	ASSERT_EQ(0, file_resize(self->a, MIB));
	memset(data, 7, MIB);
	memset(self->a->bytes, 7, MIB);
	gm_emu_set_link(self->rig.emu, 4 * MIB);
	ASSERT_EQ(MIB, gm_alloc_write(OP, self->a->alloc, NULL, 0, data, MIB, buffer));
	EXPECT_TRUE(gm_buffer_busy(buffer));
	gm_emu_set_link(self->rig.emu, 0);
	ASSERT_EQ(0, gm_alloc_sync(OP, self->a->alloc, NULL));
	EXPECT_FALSE(gm_buffer_busy(buffer));
	gm_buffer_put(buffer);
	ASSERT_INTACT(self->a);
}

TEST_F(alloc, reads_in_sequence_are_fetched_ahead_and_see_later_writes)
{
	gm_emu_word *downloads = &self->rig.emu->calls[GM_EMU_cuMemcpyDtoHAsync_v2].count;

	ASSERT_EQ(0, file_fill(self->a, 4 * MIB));
	ASSERT_EQ(0, file_compare(self->a, 0, 4 * MIB, 16 * KIB));
	EXPECT_GT(20, *downloads); /* of 256 reads */

	ASSERT_EQ(0, file_compare(self->a, 0, MIB, 64 * KIB));
	ASSERT_EQ(100, file_write(self->a, MIB + 5, 100));
	ASSERT_EQ(0, file_compare(self->a, MIB, 3 * MIB, 64 * KIB));
}

TEST_F(alloc, a_failed_upload_is_reported_once_and_not_lost)
{
	gm_emu_fail(self->rig.emu, GM_EMU_COPY, 1, CUDA_ERROR_INVALID_VALUE);
	ASSERT_EQ(5000, file_write(self->a, 0, 5000));
	EXPECT_EQ(-EIO, gm_alloc_sync(OP, self->a->alloc, &self->a->cursor));
	EXPECT_EQ(0, gm_alloc_sync(OP, self->a->alloc, &self->a->cursor));
	ASSERT_INTACT(self->a);

	gm_emu_fail(self->rig.emu, GM_EMU_COPY, 1, CUDA_ERROR_INVALID_VALUE);
	ASSERT_EQ(10, file_write(self->a, 0, 10));
	ASSERT_INTACT(self->a);
	EXPECT_EQ(-EIO, file_write(self->a, 20, 10));
	EXPECT_EQ(10, file_write(self->a, 20, 10));
}

TEST_F(alloc, a_lost_gpu_keeps_what_the_host_has)
{
	struct file *clean = file_new(self->rig.device, 3 * MIB);
	struct file *unsent = file_new(self->rig.device, 0);

	ASSERT_EQ(0, gm_alloc_evict(OP, clean->alloc));
	ASSERT_EQ(0, gm_alloc_prefetch(OP, clean->alloc));
	ASSERT_EQ(0, file_fill(self->a, 1000));
	ASSERT_EQ(0, gm_alloc_sync(OP, self->a->alloc, NULL));
	gm_emu_fail(self->rig.emu, GM_EMU_COPY, 1, CUDA_ERROR_ILLEGAL_ADDRESS);
	ASSERT_EQ(500, file_write(unsent, 0, 500));
	EXPECT_EQ(-EIO, gm_alloc_sync(OP, unsent->alloc, NULL));

	EXPECT_TRUE(rig_stats(&self->rig).lost);
	EXPECT_EQ(-EIO, file_compare(self->a, 0, 1000, 1000));
	EXPECT_EQ(-EIO, file_write(clean, 0, 1));
	ASSERT_INTACT(clean);
	ASSERT_INTACT(unsent);
	ASSERT_AUDIT(&self->rig);
	file_free(clean);
	file_free(unsent);
}

TEST_F(alloc, attach_gives_an_extent_of_its_own_for_good)
{
	uint64_t size, creates;
	int fd;

	ASSERT_EQ(0, file_fill(self->a, 1000));
	EXPECT_EQ(-ESTALE, file_attach(self->a, 1, false));
	ASSERT_EQ(1, file_attach(self->a, 0, false));
	EXPECT_EQ(2 * MIB - 1000, self->rig.emu->devices[0].copied[GM_EMU_FILL]);
	ASSERT_EQ(0, gm_alloc_export(self->a->alloc, 0, &fd, &size));
	close(fd);
	EXPECT_EQ(2 * MIB, size);
	EXPECT_EQ(-EINVAL, gm_alloc_export(self->a->alloc, 1, &fd, &size));
	EXPECT_EQ(-EBUSY, file_resize(self->a, 10));
	EXPECT_EQ(-EBUSY, file_write(self->a, self->a->size, 1));
	gm_alloc_detach(self->a->alloc, false);

	ASSERT_EQ(0, gm_device_compact(OP, self->rig.device));
	creates = self->rig.emu->calls[GM_EMU_cuMemCreate].count;
	ASSERT_EQ(0, file_resize(self->a, 0));
	ASSERT_EQ(0, file_resize(self->a, 2 * MIB));
	EXPECT_EQ(creates + 1, self->rig.emu->calls[GM_EMU_cuMemCreate].count);
}

TEST_F(alloc, only_a_writable_attach_drops_the_clean_copy)
{
	ASSERT_EQ(0, file_fill(self->a, 3 * MIB));
	ASSERT_EQ(0, gm_alloc_evict(OP, self->a->alloc));
	for (int writable = 0; writable < 2; writable++) {
		ASSERT_LT(0, file_attach(self->a, 0, writable));
		EXPECT_EQ(writable ? 0 : 4 * MIB, rig_stats(&self->rig).staging_bytes);
		gm_alloc_detach(self->a->alloc, writable);
	}
	ASSERT_INTACT(self->a);
}

TEST_F(alloc, a_sweep_takes_only_what_is_finalized_and_unpinned)
{
	struct gm_view view;

	ASSERT_EQ(0, file_fill(self->a, 1000));
	EXPECT_EQ(-ESTALE, gm_alloc_finalize(self->a->alloc, 1, true));
	EXPECT_EQ(0, gm_device_sweep(self->rig.device));
	ASSERT_EQ(0, gm_alloc_pin(OP, self->a->alloc));
	ASSERT_EQ(0, gm_alloc_finalize(self->a->alloc, file_stat(self->a).generation, true));
	EXPECT_EQ(0, gm_device_sweep(self->rig.device));
	gm_alloc_unpin(self->a->alloc);
	EXPECT_EQ(1, gm_device_sweep(self->rig.device));
	EXPECT_EQ(0, rig_stats(&self->rig).used_bytes);
	EXPECT_EQ(-ESTALE, gm_alloc_read(OP, self->a->alloc, NULL, 0, 1, &view));
	EXPECT_EQ(-ESTALE, gm_alloc_pin(OP, self->a->alloc));
}

TEST_F(alloc, teardown_reports_a_leak)
{
	ASSERT_EQ(0, file_fill(self->a, 1000));
	EXPECT_SUBSTR("still referenced", gm_core_free(self->rig.core));
	EXPECT_EQ(0, self->rig.emu->handles);
	gm_cuda_unload(self->rig.cuda);
	self->rig.core = NULL;
	free(self->a->bytes);
	free(self->b->bytes);
	free(self->a);
	free(self->b);
	self->a = self->b = NULL;
}

TEST_HARNESS_MAIN
