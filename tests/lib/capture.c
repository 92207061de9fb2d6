// SPDX-License-Identifier: Apache-2.0
/* The library in a program that captures a graph, and after any other wait that fails. */
#include <semaphore.h>

#include "tests/lib/client.h"

CLIENT_TEST(attaching_and_uploading_leave_a_capture_whole, "")
{
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
	struct gpumem_buffer *buffer;
	struct gpumem_stage *stage;
	CUstream stream;

	client_enter(0);
	stream = capture_begin();
	buffer = attach_new("dev0/a", 4, 1, GPUMEM_WRITE);
	ASSERT_DONE(gpumem_stage_new(client, 0, 4, &stage));
	memcpy(gpumem_stage_data(stage), "abcd", 4);
	EXPECT_DONE(gpumem_stage_upload(stage, buffer, 0, 4));
	EXPECT_DONE(gpumem_stage_wait(stage));
	gpumem_stage_free(stage);
	EXPECT_EQ(0, capture_end(stream));
	EXPECT_STREQ("abcd", text_read("dev0/a"));

	EXPECT_EQ(0, client_driver()->cuThreadExchangeStreamCaptureMode(&mode));
	EXPECT_EQ(CU_STREAM_CAPTURE_MODE_GLOBAL, mode);
	EXPECT_DONE(gpumem_detach(buffer));
	client_leave(0);
}

CLIENT_TEST(acquiring_and_allocating_leave_a_capture_whole, "")
{
	struct gpumem_buffer *buffer = attach_new("dev0/a", 100, 1, 0), *fresh;
	CUstream stream;

	ASSERT_DONE(gpumem_release(&buffer, 1));
	ASSERT_DONE(gpumem_evict("dev0/a"));
	client_enter(0);
	stream = capture_begin();
	EXPECT_DONE(gpumem_acquire(&buffer, 1, 0, 0));
	fresh = temporary(100);
	queue_fill(fresh, 'a', stream);
	EXPECT_EQ(0, capture_end(stream));
	EXPECT_TRUE(buffer_holds(buffer, 1));
	EXPECT_TRUE(buffer_holds(fresh, ZEROS));
	EXPECT_DONE(gpumem_detach(fresh));
	EXPECT_DONE(gpumem_detach(buffer));
	client_leave(0);
}

CLIENT_TEST(a_grant_leaves_a_capture_whole, "emu_devices=2")
{
	struct gpumem_buffer *buffer = temporary(1);
	CUstream stream;

	client_enter(0);
	stream = capture_begin();
	EXPECT_DONE(gpumem_grant(buffer, 1));
	EXPECT_EQ(0, capture_end(stream));
	EXPECT_DONE(gpumem_detach(buffer));
	client_leave(0);
}

CLIENT_TEST(a_capture_on_another_gpu_stops_nothing, "emu_devices=2")
{
	struct gpumem_buffer *buffer = temporary(100);
	CUstream stream;

	client_enter(1);
	stream = capture_begin();
	buffer_fill(buffer, 1);
	EXPECT_DONE(gpumem_release(&buffer, 1));
	EXPECT_DONE(gpumem_acquire(&buffer, 1, 0, 0));
	EXPECT_TRUE(buffer_holds(buffer, 1));
	EXPECT_DONE(gpumem_detach(buffer));
	EXPECT_EQ(0, capture_end(stream));
	client_leave(1);
}

static void wait_at_gate(void *gate)
{
	sem_wait(gate);
}

CLIENT_TEST(a_free_in_stream_order_goes_on_beside_a_capture, "")
{
	struct gpumem_buffer *buffer = attach_new("dev0/a", 4, 1, GPUMEM_WRITE);
	CUstream stream, work;
	sem_t gate;

	client_enter(0);
	sem_init(&gate, 0, 0);
	work = stream_new();
	ASSERT_EQ(0, client_driver()->cuLaunchHostFunc(work, wait_at_gate, &gate));
	queue_fill(buffer, 'a', work);
	stream = capture_begin();
	ASSERT_DONE(gpumem_free_async(buffer, work));
	/* Let the library's thread poll during the capture. Only the emulator counts that. */
	if (th_on_gpu())
		usleep(100000);
	else
		EXPECT_TRUE(EVENTUALLY(client_emulator()->calls[GM_EMU_cuEventQuery].count >= 3));
	EXPECT_EQ(1, stat_of("dev0/a").pins);
	sem_post(&gate);
	gpumem_flush(client);
	EXPECT_EQ(0, stat_of("dev0/a").pins);
	EXPECT_STREQ("aaaa", text_read("dev0/a"));
	EXPECT_EQ(0, capture_end(stream));
	EXPECT_EQ(0, client_driver()->cuStreamDestroy_v2(work));
	client_leave(0);
}

CLIENT_TEST(a_free_cannot_be_captured, "")
{
	struct gpumem_buffer *buffer = temporary(1);
	CUstream stream;

	client_enter(0);
	stream = capture_begin();
	ASSERT_EQ(-EBUSY, gpumem_free_async(buffer, stream));
	EXPECT_SUBSTR("capture", gpumem_error());
	EXPECT_EQ(0, capture_end(stream));
	EXPECT_DONE(gpumem_detach(buffer));
	client_leave(0);
}

CLIENT_TEST(a_detach_that_cannot_wait_is_finished_by_the_next, "")
{
	struct gpumem_buffer *buffer = attach_new("dev0/a", 4, 1, GPUMEM_WRITE);
	CUstream stream;

	client_enter(0);
	queue_fill(buffer, 'a', NULL);
	stream = capture_begin();
	EXPECT_FAILS(EBUSY, "gpumem_free_async", gpumem_detach(buffer));
	if (!th_on_gpu())
		EXPECT_EQ(1, atomic_exchange(&client_emulator()->violations, 0));
	EXPECT_EQ(1, stat_of("dev0/a").pins);
	EXPECT_EQ(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, capture_end(stream));

	EXPECT_DONE(gpumem_detach(temporary(1)));
	EXPECT_EQ(0, stat_of("dev0/a").pins);
	EXPECT_STREQ("aaaa", text_read("dev0/a"));
	client_leave(0);
}

CLIENT_TEST(a_flush_finishes_such_a_detach_too, "")
{
	struct gpumem_buffer *buffer = attach_new("dev0/a", 4, 1, GPUMEM_WRITE);

	client_enter(0);
	queue_fill(buffer, 'a', NULL);
	gm_emu_fail_many(client_emulator(), GM_EMU_cuCtxSynchronize, 1, 2,
			 CUDA_ERROR_NOT_PERMITTED);
	EXPECT_FAILS(EIO, "CUDA_ERROR_NOT_PERMITTED", gpumem_detach(buffer));
	gpumem_flush(client);
	EXPECT_EQ(1, stat_of("dev0/a").pins);
	gpumem_flush(client);
	EXPECT_EQ(0, stat_of("dev0/a").pins);
	EXPECT_STREQ("aaaa", text_read("dev0/a"));
	client_leave(0);
}

CLIENT_TEST(a_query_that_fails_does_not_end_the_wait, "")
{
	struct gpumem_buffer *buffer = attach_new("dev0/a", 4, 1, GPUMEM_WRITE);

	client_enter(0);
	queue_fill(buffer, 'a', NULL);
	gm_emu_fail_many(client_emulator(), GM_EMU_cuEventQuery, 1, GM_EMU_FOREVER,
			 CUDA_ERROR_INVALID_VALUE);
	ASSERT_DONE(gpumem_free_async(buffer, NULL));
	gpumem_flush(client);
	EXPECT_EQ(0, stat_of("dev0/a").pins);
	EXPECT_STREQ("aaaa", text_read("dev0/a"));
	client_leave(0);
}

TEST_HARNESS_MAIN
