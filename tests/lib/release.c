// SPDX-License-Identifier: Apache-2.0
/* Release and reacquire, and the threads that share one connection for it. */
#include "tests/lib/client.h"

#define SIZE MIB(6)

static bool is_released(const struct gpumem_buffer *buffer)
{
	return gpumem_buffer_flags(buffer) & GPUMEM_BUFFER_RELEASED;
}

static struct gpumem_buffer *released(const char *path, size_t size, unsigned int seed)
{
	struct gpumem_buffer *buffer = attach_new(path, size, seed, GPUMEM_WRITE);

	ASSERT_DONE(gpumem_release(&buffer, 1));
	return buffer;
}

CLIENT_TEST(the_pointer_and_the_contents_come_back, "size=8M")
{
	struct gpumem_buffer *buffer = attach_new("dev0/a", SIZE, 1, GPUMEM_WRITE);
	struct gpumem_buffer *twice[] = { buffer, buffer };
	uint64_t pointer = gpumem_buffer_pointer(buffer);

	for (unsigned int seed = 2; seed < 4; seed++) {
		buffer_fill(buffer, seed);
		ASSERT_DONE(gpumem_release(twice, 2));
		EXPECT_DONE(gpumem_release(&buffer, 1));
		EXPECT_TRUE(is_released(buffer));
		ASSERT_OK(rename(seed == 2 ? "dev0/a" : "dev0/moved", "dev0/moved"));
		EXPECT_DONE(gpumem_detach(temporary(MIB(8))));
		EXPECT_EQ(GPUMEM_SWAPPED, stat_of("dev0/moved").state);
		ASSERT_DONE(gpumem_acquire(twice, 2, 0, 0));
		EXPECT_DONE(gpumem_acquire(&buffer, 1, 0, 0));
		EXPECT_EQ(1, stat_of("dev0/moved").attaches);
		EXPECT_EQ(pointer, gpumem_buffer_pointer(buffer));
		EXPECT_TRUE(buffer_holds(buffer, seed));
	}
	EXPECT_DONE(gpumem_release(NULL, 0));
	EXPECT_DONE(gpumem_acquire(NULL, 0, 0, 0));
	EXPECT_DONE(gpumem_detach(buffer));
}

CLIENT_TEST(a_write_by_another_must_be_accepted, "")
{
	struct gpumem_buffer *buffer = released("dev0/a", 100, 1), *other;
	int fd = file_open("dev0/a", O_WRONLY);

	ASSERT_EQ(0, pattern_write(fd, 0, 100, 2));
	close(fd);
	EXPECT_FAILS(ESTALE, "dev0/a: it was written", gpumem_acquire(&buffer, 1, 0, 0));
	EXPECT_FAILS(EINVAL, "flags", gpumem_acquire(&buffer, 1, GPUMEM_WRITE, 0));
	ASSERT_DONE(gpumem_acquire(&buffer, 1, GPUMEM_ACCEPT_WRITES, 0));
	EXPECT_TRUE(buffer_holds(buffer, 2));

	ASSERT_DONE(gpumem_release(&buffer, 1));
	EXPECT_DONE(gpumem_detach(attach("dev0/a", 0)));
	ASSERT_DONE(gpumem_acquire(&buffer, 1, 0, 0));

	other = attach("dev0/a", GPUMEM_WRITE);
	ASSERT_DONE(gpumem_release(&buffer, 1));
	EXPECT_EQ(-ESTALE, gpumem_acquire(&buffer, 1, 0, 0));
	EXPECT_DONE(gpumem_detach(other));
	EXPECT_EQ(-ESTALE, gpumem_acquire(&buffer, 1, 0, 0));
	EXPECT_DONE(gpumem_detach(buffer));
}

CLIENT_TEST(one_stale_file_fails_them_all, "")
{
	struct gpumem_buffer *all[] = { released("dev0/a", 100, 1), released("dev0/b", 100, 2),
					released("dev0/c", 100, 3) };

	ASSERT_OK(unlink("dev0/c"));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "files") == 2));
	EXPECT_FAILS(ESTALE, "dev0/c", gpumem_acquire(all, 3, GPUMEM_ACCEPT_WRITES, 0));
	ASSERT_OK(truncate("dev0/b", 101));
	EXPECT_FAILS(ESTALE, "dev0/b", gpumem_acquire(all, 2, GPUMEM_ACCEPT_WRITES, 0));
	EXPECT_TRUE(is_released(all[0]));
	EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
	EXPECT_DONE(gpumem_acquire(all, 1, 0, 0));
	for (size_t i = 0; i < ARRAY_SIZE(all); i++)
		EXPECT_DONE(gpumem_detach(all[i]));
}

CLIENT_TEST(a_failure_to_map_one_releases_them_all, "")
{
	struct gpumem_buffer *both[] = { released("dev0/a", 100, 1), released("dev0/b", 100, 2) };

	gm_emu_fail(client_emulator(), GM_EMU_cuMemSetAccess, 2, CUDA_ERROR_OUT_OF_MEMORY);
	EXPECT_FAILS(ENOMEM, "dev0/b: cuMemSetAccess", gpumem_acquire(both, 2, 0, 0));
	EXPECT_TRUE(is_released(both[0]) && is_released(both[1]));
	EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
	ASSERT_DONE(gpumem_acquire(both, 2, 0, 0));
	for (int i = 0; i < 2; i++) {
		EXPECT_TRUE(buffer_holds(both[i], i + 1));
		EXPECT_DONE(gpumem_detach(both[i]));
	}
}

CLIENT_TEST(no_room_for_all_takes_none, "size=8M")
{
	struct gpumem_buffer *both[] = { released("dev0/a", MIB(2), 1),
					 released("dev0/b", MIB(2), 2) };
	struct gpumem_buffer *rival = temporary(SIZE);
	double start = gm_now();

	EXPECT_FAILS(ENOSPC, "no room", gpumem_acquire(both, 2, 0, 50));
	EXPECT_LE(0.045, gm_now() - start);
	EXPECT_EQ(-ENOSPC, gpumem_acquire(both, 2, 0, GPUMEM_MOUNT_WAIT));
	EXPECT_EQ(SIZE, mount_stat(0, "pinned_bytes"));
	EXPECT_DONE(gpumem_detach(rival));
	EXPECT_DONE(gpumem_acquire(both, 2, 0, 0));
	EXPECT_DONE(gpumem_detach(both[0]));
	EXPECT_DONE(gpumem_detach(both[1]));
}

struct waiter {
	pthread_t thread;
	struct gpumem_buffer *buffer;
	int result;
	_Atomic bool done;
};

static void *acquire(void *data)
{
	struct waiter *waiter = data;

	waiter->result = gpumem_acquire(&waiter->buffer, 1, 0, GPUMEM_FOREVER);
	waiter->done = true;
	return NULL;
}

static void start_waiting(struct waiter *waiter)
{
	uint64_t before = mount_stat(0, "waiters");

	ASSERT_EQ(0, pthread_create(&waiter->thread, NULL, acquire, waiter));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == before + 1));
}

static int result_of(struct waiter *waiter)
{
	pthread_join(waiter->thread, NULL);
	EXPECT_EQ(waiter->result != 0, is_released(waiter->buffer));
	EXPECT_DONE(gpumem_detach(waiter->buffer));
	return waiter->result;
}

/* The first waiter reads the socket and the others sleep, so both kinds get a signal. */
CLIENT_TEST(a_signal_or_another_thread_ends_a_wait, "size=8M")
{
	struct waiter waiters[3] = { 0 };
	struct gpumem_buffer *rival;

	for (int i = 0; i < 3; i++)
		waiters[i].buffer = released(th_format("dev0/%d", i), MIB(2), 1);
	rival = temporary(MIB(8));
	for (int i = 0; i < 3; i++)
		start_waiting(&waiters[i]);
	for (int i = 1; i >= 0; i--) {
		interrupt_until(waiters[i].thread, &waiters[i].done);
		EXPECT_EQ(-EINTR, result_of(&waiters[i]));
	}
	EXPECT_FALSE(waiters[2].done);
	EXPECT_DONE(gpumem_release(&rival, 1));
	EXPECT_EQ(0, result_of(&waiters[2]));
	EXPECT_DONE(gpumem_detach(rival));
}

CLIENT_TEST(the_death_of_the_daemon_ends_every_wait, "size=8M")
{
	struct waiter waiters[2] = { 0 };
	struct gpumem_buffer *rival;

	for (int i = 0; i < 2; i++)
		waiters[i].buffer = released(th_format("dev0/%d", i), MIB(2), 1);
	rival = temporary(MIB(8));
	for (int i = 0; i < 2; i++)
		start_waiting(&waiters[i]);
	server_crash();
	for (int i = 0; i < 2; i++)
		EXPECT_EQ(-ESTALE, result_of(&waiters[i]));
	mount_start(&server, "");
	EXPECT_DONE(gpumem_detach(rival));
}

static void *churn(void *data)
{
	const unsigned int seed = (uintptr_t)data;
	struct gpumem_buffer *own = temporary(KIB(4));

	buffer_fill(own, seed);
	for (int i = 0; i < 25; i++) {
		struct gpumem_buffer *common = attach("dev0/common", 0);

		EXPECT_DONE(gpumem_release(&own, 1));
		EXPECT_TRUE(buffer_holds(common, 1));
		ASSERT_DONE(gpumem_acquire(&own, 1, 0, GPUMEM_FOREVER));
		EXPECT_TRUE(buffer_holds(own, seed));
		EXPECT_DONE(i % 2 ? gpumem_detach(common) : gpumem_free_async(common, NULL));
	}
	EXPECT_DONE(gpumem_detach(own));
	return NULL;
}

/* They also race to connect and to start the driver. */
CLIENT_TEST(threads_share_a_client, "")
{
	pthread_t threads[8];

	ASSERT_EQ(0, file_make("dev0/common", KIB(4), 1));
	for (uintptr_t i = 0; i < ARRAY_SIZE(threads); i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, churn, (void *)(i + 2)));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
	gpumem_flush(client);
	EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
}

static void *toggle(void *data)
{
	struct gpumem_buffer *buffer = data;
	char text[3] = "";

	for (int i = 0; i < 50; i++) {
		int err;

		EXPECT_DONE(gpumem_release(&buffer, 1));
		EXPECT_DONE(gpumem_acquire(&buffer, 1, 0, 0));
		err = gpumem_read(buffer, 0, text, 2);
		EXPECT_TRUE(err ? err == -ENXIO : !strcmp(text, "ok"));
	}
	return NULL;
}

CLIENT_TEST(threads_share_a_buffer, "")
{
	struct gpumem_buffer *buffer = temporary(2);
	pthread_t threads[4];

	ASSERT_DONE(gpumem_write(buffer, 0, "ok", 2));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, toggle, buffer));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
	EXPECT_EQ(1, stat_of(buffer_path(buffer)).attaches);
	EXPECT_DONE(gpumem_detach(buffer));
}

TEST_HARNESS_MAIN
