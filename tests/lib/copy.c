// SPDX-License-Identifier: Apache-2.0
/* Copies through the library, and the work that it must wait for. */
#include "tests/lib/client.h"

#define SIZE (MIB(9) + 5)

CLIENT_TEST(bad_copies_are_refused, "")
{
	struct gpumem_buffer *reader = attach_new("dev0/a", 100, 1, 0), *writer = temporary(100);
	char data[101] = "";

	EXPECT_FAILS(ERANGE, "101 bytes at 0", gpumem_read(reader, 0, data, 101));
	EXPECT_FAILS(ERANGE, "outside", gpumem_write(writer, UINT64_MAX, data, 2));
	EXPECT_FAILS(EBADF, "dev0/a: it is attached read-only", gpumem_write(reader, 0, data, 1));
	EXPECT_FAILS(EFAULT, "not device memory", gpumem_copy(writer, 0, (uintptr_t)data, 1));
	EXPECT_FAILS(EINVAL, "overlap", gpumem_copy(writer, 9, gpumem_buffer_pointer(writer), 10));
	EXPECT_FAILS(EINVAL, "overlap",
		     gpumem_copy(writer, 0, gpumem_buffer_pointer(writer) + 9, 10));
	EXPECT_DONE(gpumem_copy(writer, 10, gpumem_buffer_pointer(writer), 10));
	EXPECT_DONE(gpumem_copy(writer, 0, gpumem_buffer_pointer(writer) + 10, 10));
	EXPECT_DONE(gpumem_read(reader, 100, data, 0));
	ASSERT_DONE(gpumem_release(&reader, 1));
	EXPECT_FAILS(ENXIO, "acquire", gpumem_read(reader, 0, data, 1));
	EXPECT_DONE(gpumem_detach(reader));
	EXPECT_DONE(gpumem_detach(writer));
}

CLIENT_TEST(queued_work_comes_first, "")
{
	struct gpumem_buffer *source = temporary(4), *target = temporary(4);
	const struct gm_driver *cu = client_driver();
	char text[5] = "";
	CUstream stream;

	client_enter(0);
	ASSERT_EQ(0, cu->cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
	queue_fill(source, 'a', stream);
	EXPECT_DONE(gpumem_read(source, 0, text, 4));
	EXPECT_STREQ("aaaa", text);

	queue_fill(source, 'b', stream);
	EXPECT_DONE(gpumem_copy(target, 0, gpumem_buffer_pointer(source), 4));
	EXPECT_STREQ("bbbb", text_read(buffer_path(target)));

	queue_fill(target, 'c', stream);
	EXPECT_DONE(gpumem_publish(target, "dev0/a", 0600, 0));
	EXPECT_STREQ("cccc", text_read("dev0/a"));

	queue_fill(target, 'd', stream);
	EXPECT_DONE(gpumem_release(&target, 1));
	EXPECT_STREQ("dddd", text_read("dev0/a"));

	ASSERT_DONE(gpumem_acquire(&target, 1, 0, 0));
	queue_fill(target, 'e', stream);
	EXPECT_DONE(gpumem_detach(target));
	EXPECT_STREQ("eeee", text_read("dev0/a"));
	EXPECT_EQ(0, cu->cuStreamDestroy_v2(stream));
	client_leave(0);
	EXPECT_DONE(gpumem_detach(source));
}

/* GPU 1 is a peer of GPU 0, and GPU 2 is not. */
static void start_three(void)
{
	setenv("GPUMEM_EMU_PEERS", "1,1,0", 1);
	client_start("emu_devices=3");
	unsetenv("GPUMEM_EMU_PEERS");
}

/* From a file, and from the driver's own memory, on each of the first @gpus to the first. */
static void copy_from_each(int gpus)
{
	struct gpumem_buffer *source, *target;
	static char data[SIZE];
	CUdeviceptr plain;

	target = temporary(SIZE);
	for (int gpu = 0; gpu < gpus; gpu++) {
		source = attach_new(th_format("dev%d/a", gpu), SIZE, 1 + gpu, 0);
		EXPECT_DONE(gpumem_copy(target, 0, gpumem_buffer_pointer(source), SIZE));
		EXPECT_TRUE(buffer_holds(target, 1 + gpu));
		EXPECT_DONE(gpumem_detach(source));

		client_enter(gpu);
		pattern_fill(data, SIZE, 0, 11 + gpu);
		ASSERT_EQ(0, client_driver()->cuMemAlloc_v2(&plain, SIZE));
		ASSERT_EQ(0, client_driver()->cuMemcpyHtoD_v2(plain, data, SIZE));
		EXPECT_DONE(gpumem_copy(target, 0, plain, SIZE));
		EXPECT_TRUE(buffer_holds(target, 11 + gpu));
		EXPECT_EQ(0, client_driver()->cuMemFree_v2(plain));
		client_leave(gpu);
	}
	EXPECT_DONE(gpumem_detach(target));
}

CLIENT_TEST(copies_within_a_gpu, "")
{
	copy_from_each(1);
}

TEST(copies_from_any_gpu)
{
	start_three();
	copy_from_each(3);
	EXPECT_EQ(SIZE, client_emulator()->devices[0].copied[GM_EMU_PEER]);
	client_stop();
}

TEST(a_grant_outlasts_a_release)
{
	struct gpumem_buffer *buffer;

	start_three();
	ASSERT_DONE(gpumem_create(client, "dev0/a", 2, 0, 0600, &buffer));
	EXPECT_FAILS(EXDEV, "no peer access", gpumem_grant(buffer, 2));
	EXPECT_FAILS(ENODEV, "no GPU 3", gpumem_grant(buffer, 3));
	ASSERT_DONE(gpumem_grant(buffer, 1));
	ASSERT_DONE(gpumem_release(&buffer, 1));
	ASSERT_DONE(gpumem_acquire(&buffer, 1, 0, 0));
	client_enter(1);
	queue_fill(buffer, 'p', NULL);
	EXPECT_DONE(gpumem_detach(buffer));
	EXPECT_STREQ("pp", text_read("dev0/a"));
	client_leave(1);
	client_stop();
}

CLIENT_TEST(two_stages_take_turns, "")
{
	struct gpumem_buffer *buffer = temporary(SIZE);
	struct gpumem_stage *stages[2];

	EXPECT_FAILS(EINVAL, "one byte", gpumem_stage_new(client, 0, 0, &stages[0]));
	EXPECT_FAILS(ENODEV, "dev99", gpumem_stage_new(client, 99, 1, &stages[0]));
	for (int i = 0; i < 2; i++)
		ASSERT_DONE(gpumem_stage_new(client, 0, MIB(1), &stages[i]));
	for (int64_t at = 0; at < SIZE; at += MIB(1)) {
		struct gpumem_stage *stage = stages[at / MIB(1) % 2];
		size_t size = SIZE - at < MIB(1) ? SIZE - at : MIB(1);

		ASSERT_DONE(gpumem_stage_wait(stage));
		pattern_fill(gpumem_stage_data(stage), size, at, 1);
		ASSERT_DONE(gpumem_stage_upload(stage, buffer, at, size));
	}
	EXPECT_FAILS(ERANGE, "stage's", gpumem_stage_upload(stages[0], buffer, 0, MIB(1) + 1));
	EXPECT_FAILS(ERANGE, "outside", gpumem_stage_upload(stages[0], buffer, SIZE, 1));
	gpumem_stage_free(stages[0]);
	gpumem_stage_free(stages[1]);
	EXPECT_TRUE(file_holds(buffer_path(buffer), SIZE, 1));
	EXPECT_DONE(gpumem_detach(buffer));
}

CLIENT_TEST(a_failed_upload_is_reported, "")
{
	struct gpumem_buffer *buffer = temporary(10);
	struct gpumem_stage *stage;

	ASSERT_DONE(gpumem_stage_new(client, 0, 10, &stage));
	gm_emu_fail(client_emulator(), GM_EMU_COPY, 1, CUDA_ERROR_OPERATING_SYSTEM);
	ASSERT_DONE(gpumem_stage_upload(stage, buffer, 0, 10));
	EXPECT_FAILS(EIO, "CUDA_ERROR_OPERATING_SYSTEM", gpumem_stage_wait(stage));
	gpumem_stage_free(stage);
	EXPECT_DONE(gpumem_detach(buffer));
}

TEST_HARNESS_MAIN
