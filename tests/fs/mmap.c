// SPDX-License-Identifier: Apache-2.0
/* CPU mappings, private and shared. */
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include "tests/fs/mount.h"

#define SIZE (MIB(3) + 100)

static char *map(const char *path, size_t size, int sharing)
{
	int fd = file_open(path, O_RDWR);
	char *data = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing, fd, 0);

	ASSERT_NE(MAP_FAILED, data);
	close(fd);
	return data;
}

static bool shows(const char *data, off_t offset, size_t size, unsigned int seed)
{
	char *expected = malloc(size);
	bool same;

	ASSERT_TRUE(expected);
	pattern_fill(expected, size, offset, seed);
	same = !memcmp(expected, data + offset, size);
	free(expected);
	return same;
}

MOUNT_TEST(private_changes_stay_private, "size=16M")
{
	char *data;

	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	data = map("dev0/a", SIZE, MAP_PRIVATE);
	EXPECT_TRUE(shows(data, 0, SIZE, 1));
	EXPECT_TRUE(shows(data, SIZE, 4096 - 100, ZEROS));
	pattern_fill(data, SIZE, 0, 2);
	EXPECT_OK(munmap(data, SIZE));
	EXPECT_TRUE(file_holds("dev0/a", SIZE, 1));
}

MOUNT_TEST(shared_changes_reach_the_file, "size=16M")
{
	char *data;

	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	data = map("dev0/a", SIZE, MAP_SHARED);
	pattern_fill(data, SIZE, 0, 2);
	EXPECT_OK(msync(data, SIZE, MS_SYNC));
	EXPECT_TRUE(file_holds("dev0/a", SIZE, 2));
	pattern_fill(data, SIZE, 0, 3);
	EXPECT_TRUE(file_holds("dev0/a", SIZE, 3));
	pattern_fill(data, SIZE + 10, 0, 4);
	EXPECT_OK(munmap(data, SIZE));
	EXPECT_TRUE(file_holds("dev0/a", SIZE, 4));
}

MOUNT_TEST(mappings_see_writes, "size=16M")
{
	char *data;

	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	data = map("dev0/a", SIZE, MAP_SHARED);
	EXPECT_TRUE(shows(data, 0, SIZE, 1));
	ASSERT_EQ(0, pattern_write(file_open("dev0/a", O_WRONLY), 0, SIZE, 2));
	EXPECT_TRUE(shows(data, 0, SIZE, 2));
	EXPECT_OK(munmap(data, SIZE));
	ASSERT_EQ(0, file_make("dev0/a", SIZE, 3));
	EXPECT_TRUE(shows(map("dev0/a", SIZE, MAP_PRIVATE), 0, SIZE, 3));
}

/* The kernel may write pages back through any descriptor, whatever its flags. */
MOUNT_TEST(write_back_ignores_append, "size=16M")
{
	char *data;

	ASSERT_EQ(0, file_make("dev0/a", 8192, 1));
	data = mmap(NULL, 8192, PROT_WRITE, MAP_SHARED, file_open("dev0/a", O_RDWR | O_APPEND), 0);
	ASSERT_NE(MAP_FAILED, data);
	pattern_fill(data, 8192, 0, 2);
	EXPECT_OK(msync(data, 8192, MS_SYNC));
	EXPECT_TRUE(file_holds("dev0/a", 8192, 2));
}

MOUNT_TEST(past_the_end_is_sigbus, "size=16M")
{
	volatile char *data;

	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	data = map("dev0/a", SIZE, MAP_SHARED);
	data[MIB(2)] = 1;
	ASSERT_OK(truncate("dev0/a", 100));
	EXPECT_EQ(128 + SIGBUS, child_result(IN_CHILD((signal(SIGBUS, SIG_DFL), data[MIB(2)]))));
	EXPECT_TRUE(file_holds("dev0/a", 100, 1));
}

MOUNT_TEST(mapping_keeps_a_removed_file, "size=16M")
{
	char *data;

	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	data = map("dev0/a", SIZE, MAP_SHARED);
	ASSERT_OK(unlink("dev0/a"));
	EXPECT_TRUE(shows(data, 0, SIZE, 1));
	pattern_fill(data, SIZE, 0, 2);
	EXPECT_OK(munmap(data, SIZE));
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "used_bytes")));
}

/* A write from a mapping of the same mount makes the kernel ask for a read in the middle of it. */
MOUNT_TEST(write_from_a_mapping_on_one_thread, "size=16M,threads=1")
{
	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	EXPECT_EQ(SIZE, write(file_open("dev0/b", O_WRONLY | O_CREAT),
			      map("dev0/a", SIZE, MAP_SHARED), SIZE));
	EXPECT_TRUE(file_holds("dev0/b", SIZE, 1));
}

enum {
	FAULTERS = 32,
	SLICE = 512 << 10
};

static const char *faulted;
static _Atomic int next_slice, finished;

static void *fault_slice(void *unused)
{
	EXPECT_TRUE(shows(faulted, (off_t)next_slice++ * SLICE, SLICE, 1));
	finished++;
	return unused;
}

MOUNT_TEST(many_threads_fault_a_swapped_file, "size=16M,swap=64M,threads=2")
{
	const size_t size = (size_t)FAULTERS * SLICE;
	pthread_t threads[FAULTERS];

	ASSERT_EQ(0, file_make("dev0/mapped", size, 1));
	ASSERT_EQ(0, attr_set("dev0/mapped", "state", "swapped"));
	ASSERT_EQ(0, file_make("dev0/0", MIB(10), 2));
	ASSERT_EQ(0, file_make("dev0/1", MIB(10), 3));
	faulted = map("dev0/mapped", size, MAP_SHARED);
	for (int i = 0; i < FAULTERS; i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, fault_slice, NULL));
	for (int i = 0; i < 4 || finished < FAULTERS; i++)
		EXPECT_EQ(0, attr_set(th_format("dev0/%d", i % 2), "state", "resident"));
	for (int i = 0; i < FAULTERS; i++)
		pthread_join(threads[i], NULL);
	EXPECT_TRUE(file_holds("dev0/0", MIB(10), 2));
	EXPECT_TRUE(file_holds("dev0/1", MIB(10), 3));
}

TEST_HARNESS_MAIN
