// SPDX-License-Identifier: Apache-2.0
/* Temporaries, publishing, freeing in stream order, and working sets. */
#include <inttypes.h>
#include <semaphore.h>

#include "tests/lib/client.h"

static uint64_t temp_new(uint64_t size)
{
	uint64_t handle;

	ASSERT_DONE(gpumem_temp_new(client, 0, 1, size, 0, &handle));
	return handle;
}

CLIENT_TEST(a_temporary_is_a_file_until_its_buffer_goes, "")
{
	struct gpumem_buffer *buffer;
	char folder[PATH_MAX];
	const char *path;

	ASSERT_DONE(gpumem_alloc(client, 0, 1000, 56, &buffer));
	ASSERT_DONE(gpumem_temp_dir(client, 0, folder, sizeof(folder)));
	path = buffer_path(buffer);
	EXPECT_SUBSTR(th_format("-%d", getpid()), folder);
	EXPECT_STREQ(th_format("%s/%016" PRIx64, folder, gpumem_buffer_handle(buffer)), path);
	EXPECT_EQ(GPUMEM_BUFFER_WRITABLE | GPUMEM_BUFFER_TEMPORARY, gpumem_buffer_flags(buffer));
	EXPECT_EQ(56, gpumem_buffer_pointer(buffer) % 256);
	EXPECT_TRUE(buffer_holds(buffer, ZEROS));
	buffer_fill(buffer, 1);
	EXPECT_TRUE(file_holds(path, 1000, 1));
	EXPECT_DONE(gpumem_detach(buffer));
	EXPECT_ERRNO(ENOENT, access(path, F_OK));

	buffer = temporary(10);
	ASSERT_OK(rename(buffer_path(buffer), "dev0/rescued"));
	EXPECT_FAILS(ENOENT, "moved", gpumem_publish(buffer, "dev0/a", 0600, 0));
	EXPECT_DONE(gpumem_detach(buffer));
	EXPECT_TRUE(file_holds("dev0/rescued", 10, ZEROS));
}

CLIENT_TEST(temporaries_by_handle, "size=8M")
{
	uint64_t handle = temp_new(1000), other;
	struct gpumem_stat stat;
	char path[PATH_MAX];

	EXPECT_FAILS(EOVERFLOW, "63 bits", gpumem_temp_new(client, 0, 1ULL << 62, 4, 0, &other));
	EXPECT_FAILS(EFBIG, "limit", gpumem_temp_new(client, 0, 9, MIB(1), 0, &other));
	EXPECT_FAILS(EINVAL, "start", gpumem_temp_new(client, 0, 1, 1, MIB(64), &other));
	EXPECT_FAILS(ENODEV, "dev99", gpumem_temp_new(client, 99, 1, 1, 0, &other));
	ASSERT_DONE(gpumem_lookup(client, handle, 0, &stat));
	EXPECT_EQ(1000, stat.size);
	EXPECT_EQ(1024, stat.granted);
	EXPECT_EQ(-ESTALE, gpumem_lookup(client, handle, stat.generation + 1, &stat));
	ASSERT_DONE(gpumem_temp_path(client, handle, path, sizeof(path)));
	EXPECT_EQ(handle, stat_of(path).handle);

	EXPECT_EQ(-ESTALE, gpumem_temp_finalize(client, handle, stat.generation + 1));
	EXPECT_EQ(0, gpumem_temp_is_finalized(client, handle, 0));
	EXPECT_EQ(0, gpumem_sweep(client, 0));
	EXPECT_DONE(gpumem_temp_finalize(client, handle, stat.generation));
	EXPECT_EQ(1, gpumem_sweep(client, 0));
	EXPECT_EQ(1, gpumem_temp_is_finalized(client, handle, 0));

	handle = temp_new(1);
	EXPECT_DONE(gpumem_temp_free(client, handle));
	EXPECT_FAILS(ENOENT, th_format("%016" PRIx64, handle), gpumem_temp_free(client, handle));
	ASSERT_EQ(0, file_make("dev0/a", 1, 1));
	EXPECT_FAILS(EPERM, "not a temporary", gpumem_temp_free(client, stat_of("dev0/a").handle));
}

CLIENT_TEST(temporaries_go_with_the_last_object_unless_kept, "")
{
	struct gpumem_buffer *buffer = temporary(1);

	temp_new(1);
	gpumem_close(client);
	EXPECT_TRUE(buffer_holds(buffer, ZEROS));
	EXPECT_EQ(2, mount_stat(0, "files"));
	EXPECT_DONE(gpumem_free_async(buffer, NULL));
	EXPECT_TRUE(EVENTUALLY(!dir_count("dev0") && !mount_stat(0, "files")));

	ASSERT_DONE(gpumem_open(".", &client));
	ASSERT_DONE(gpumem_temp_keep(client, 0));
	temp_new(1);
	gpumem_close(client);
	ASSERT_DONE(gpumem_open(".", &client));
	usleep(50000);
	EXPECT_EQ(1, mount_stat(0, "files"));
}

CLIENT_TEST(publishing_leaves_old_readers_alone, "split=16M:16M")
{
	struct gpumem_buffer *old = attach_new("dev0/a", MIB(3), 1, 0), *new = temporary(MIB(4));
	int fd = file_open("dev0/a", O_RDONLY);
	uint64_t generation;

	buffer_fill(new, 2);
	EXPECT_FAILS(EEXIST, "dev0/a", gpumem_publish(new, "dev0/a", 0640, GPUMEM_NO_REPLACE));
	EXPECT_FAILS(EXDEV, "publish under", gpumem_publish(new, "dev1/a", 0640, 0));
	EXPECT_FAILS(ENOENT, "dev0/no/a", gpumem_publish(new, "dev0/no/a", 0640, 0));
	EXPECT_FAILS(EINVAL, "not a temporary", gpumem_publish(old, "dev0/b", 0640, 0));
	ASSERT_DONE(gpumem_publish(new, "dev0/a", 0640, 0));
	EXPECT_DONE(gpumem_wait("dev0/a", gpumem_buffer_generation(old), 0, &generation));
	EXPECT_EQ(gpumem_buffer_generation(new), generation);
	EXPECT_STREQ("dev0/a", buffer_path(new));
	EXPECT_EQ(GPUMEM_BUFFER_WRITABLE, gpumem_buffer_flags(new));
	EXPECT_DONE(gpumem_detach(new));

	EXPECT_EQ(0640, file_stat("dev0/a").st_mode & 0777);
	EXPECT_TRUE(file_holds("dev0/a", MIB(4), 2));
	EXPECT_TRUE(buffer_holds(old, 1));
	EXPECT_TRUE(pattern_matches(fd, 0, MIB(3), 1));
	EXPECT_DONE(gpumem_detach(old));
	close(fd);
}

/* A stream that stands still until it is opened. */
struct gate {
	CUstream stream;
	sem_t open;
};

static void wait_at_gate(void *data)
{
	sem_wait(&((struct gate *)data)->open);
}

static void gate_shut(struct gate *gate)
{
	sem_init(&gate->open, 0, 0);
	ASSERT_EQ(0, client_driver()->cuStreamCreate(&gate->stream, CU_STREAM_NON_BLOCKING));
	ASSERT_EQ(0, client_driver()->cuLaunchHostFunc(gate->stream, wait_at_gate, gate));
}

static void gate_remove(struct gate *gate)
{
	EXPECT_EQ(0, client_driver()->cuStreamSynchronize(gate->stream));
	EXPECT_EQ(0, client_driver()->cuStreamDestroy_v2(gate->stream));
}

static bool is_finalized(uint64_t handle)
{
	return gpumem_temp_is_finalized(client, handle, 0) == 1;
}

CLIENT_TEST(a_free_waits_for_its_own_stream_alone, "")
{
	struct gpumem_buffer *slow = temporary(100), *quick = temporary(100);
	uint64_t slow_handle = gpumem_buffer_handle(slow),
		 quick_handle = gpumem_buffer_handle(quick);
	const struct gm_driver *cu = client_driver();
	struct gate gate;

	client_enter(0);
	gate_shut(&gate);
	ASSERT_EQ(0, cu->cuMemsetD8Async(gpumem_buffer_pointer(slow), 1, 100, gate.stream));
	ASSERT_DONE(gpumem_free_async(slow, gate.stream));
	ASSERT_DONE(gpumem_free_async(quick, NULL));
	EXPECT_TRUE(EVENTUALLY(is_finalized(quick_handle)));
	EXPECT_FALSE(is_finalized(slow_handle));
	sem_post(&gate.open);
	gpumem_flush(client);
	EXPECT_TRUE(is_finalized(slow_handle));
	EXPECT_EQ(2, gpumem_sweep(client, 0));
	gate_remove(&gate);
	client_leave(0);
}

static _Atomic bool second_is_queued;

static void *free_second(void *buffer)
{
	EXPECT_DONE(gpumem_free_async(buffer, NULL));
	second_is_queued = true;
	return NULL;
}

CLIENT_TEST(the_bytes_that_wait_are_capped, "")
{
	struct gpumem_buffer *first = temporary(MIB(4)), *second = temporary(MIB(2));
	struct gate gate;
	pthread_t thread;

	gpumem_set_free_limit(client, MIB(3));
	client_enter(0);
	gate_shut(&gate);
	ASSERT_DONE(gpumem_free_async(first, gate.stream));
	ASSERT_EQ(0, pthread_create(&thread, NULL, free_second, second));
	usleep(50000);
	EXPECT_FALSE(second_is_queued);
	sem_post(&gate.open);
	pthread_join(thread, NULL);
	gpumem_flush(client);
	EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
	gate_remove(&gate);
	client_leave(0);
}

CLIENT_TEST(a_free_that_fails_leaves_the_buffer, "")
{
	struct gpumem_buffer *buffer = temporary(1);

	gm_emu_fail(client_emulator(), GM_EMU_cuEventRecord, 1, CUDA_ERROR_INVALID_HANDLE);
	EXPECT_FAILS(EIO, "streams", gpumem_free_async(buffer, NULL));
	EXPECT_TRUE(buffer_holds(buffer, ZEROS));
	EXPECT_DONE(gpumem_detach(buffer));
}

CLIENT_TEST(a_working_set_is_all_or_none, "size=8M")
{
	static uint64_t handles[1500], generations[ARRAY_SIZE(handles)];
	const size_t count = ARRAY_SIZE(handles);
	struct gpumem_set *set, *other;
	uint64_t large = temp_new(MIB(8));

	for (size_t i = 0; i < count; i++)
		handles[i] = temp_new(256);
	ASSERT_DONE(gpumem_device_evict(client, 0));
	generations[1200] = 1;
	EXPECT_FAILS(ESTALE, th_format("%016" PRIx64, handles[1200]),
		     gpumem_set_pin(client, handles, generations, count, 0, &set));
	EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
	ASSERT_DONE(gpumem_set_pin(client, handles, NULL, count, GPUMEM_MOUNT_WAIT, &set));
	EXPECT_EQ(count * 256, mount_stat(0, "pinned_bytes"));
	EXPECT_FAILS(ENOSPC, "no room", gpumem_set_pin(client, &large, NULL, 1, 10, &other));
	gpumem_set_unpin(set);
	EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
	EXPECT_FAILS(E2BIG, "16384", gpumem_set_pin(client, handles, NULL, 16385, 0, &set));
	ASSERT_DONE(gpumem_set_pin(client, NULL, NULL, 0, 0, &set));
	gpumem_set_unpin(set);
}

TEST_HARNESS_MAIN
