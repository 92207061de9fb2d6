// SPDX-License-Identifier: Apache-2.0
/* A generation changes when a file is created or its size changes, and at no other time. */
#include <stdio.h>

#include "tests/fs/mount.h"

static uint64_t generation(const char *path)
{
	return attr_number(path, "generation");
}

/* Whether the file's generation is above every one that was seen before. */
static bool is_newest(const char *path)
{
	static uint64_t highest;
	uint64_t before = highest;

	highest = generation(path);
	return highest > before;
}

MOUNT_TEST(rises_with_each_size, "split=16M:16M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);

	EXPECT_TRUE(is_newest("dev0/a"));
	ASSERT_EQ(0, pattern_write(fd, 0, 10, 1));
	EXPECT_TRUE(is_newest("dev0/a"));
	ASSERT_EQ(0, pattern_write(fd, 10, 1, 1));
	EXPECT_TRUE(is_newest("dev0/a"));
	ASSERT_EQ(0, file_make("dev1/b", 100, 1));
	EXPECT_TRUE(is_newest("dev1/b"));
	ASSERT_OK(ftruncate(fd, 10));
	EXPECT_TRUE(is_newest("dev0/a"));
	ASSERT_OK(fallocate(fd, 0, 0, 20));
	EXPECT_TRUE(is_newest("dev0/a"));
	ASSERT_EQ(100, copy_file_range(file_open("dev1/b", O_RDONLY), NULL, fd, NULL, 100, 0));
	EXPECT_TRUE(is_newest("dev0/a"));
	ASSERT_EQ(0, file_make("dev0/a", 100, 1));
	EXPECT_TRUE(is_newest("dev0/a"));
	ASSERT_OK(unlink("dev0/a"));
	ASSERT_EQ(0, file_make("dev0/a", 0, 1));
	EXPECT_TRUE(is_newest("dev0/a"));
}

MOUNT_TEST(stays_through_everything_else, "size=16M")
{
	const off_t sizes[] = { 0, 1000, MIB(3) };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		uint64_t before;
		int fd;

		ASSERT_EQ(0, file_make("dev0/a", sizes[i], 1));
		before = generation("dev0/a");
		fd = file_open("dev0/a", O_RDWR);
		EXPECT_EQ(0, pattern_write(fd, 0, sizes[i], 2));
		EXPECT_OK(ftruncate(fd, sizes[i]));
		EXPECT_ERRNO(sizes[i] ? 0 : EINVAL, fallocate(fd, 0, 0, sizes[i]));
		EXPECT_OK(fchmod(fd, 0600));
		EXPECT_EQ(0, attr_set("dev0/a", "state", "swapped"));
		EXPECT_EQ(0, attr_set("dev0/a", "pin", "1"));
		EXPECT_EQ(0, attr_set("dev0/a", "pin", "0"));
		EXPECT_OK(rename("dev0/a", "dev0/b"));
		EXPECT_OK(close(fd));
		EXPECT_EQ(before, generation("dev0/b"));
	}
}

MOUNT_TEST(stays_when_growth_fails, "size=4M,swap=0")
{
	uint64_t before;

	ASSERT_EQ(0, file_make("dev0/a", MIB(2), 1));
	ASSERT_EQ(0, file_make("dev0/b", MIB(2), 2));
	before = generation("dev0/a");
	EXPECT_ERRNO(ENOSPC, truncate("dev0/a", MIB(3)));
	EXPECT_ERRNO(EFBIG, truncate("dev0/a", MIB(5)));
	EXPECT_EQ(ENOSPC, pattern_write(file_open("dev0/a", O_WRONLY), MIB(2), 1, 1));
	EXPECT_EQ(before, generation("dev0/a"));
}

MOUNT_TEST(never_repeats_after_a_restart, "size=8M")
{
	int fd = file_open("dev0/a", O_WRONLY | O_CREAT);

	for (int i = 0; i < 2000; i++)
		ASSERT_EQ(1, write(fd, "x", 1));
	EXPECT_TRUE(is_newest("dev0/a"));
	mount_stop(mount);
	mount_start(mount, "size=8M");
	EXPECT_EQ(0, dir_count("dev0"));
	ASSERT_EQ(0, file_make("dev0/a", 0, 1));
	EXPECT_TRUE(is_newest("dev0/a"));
}

TEST_HARNESS_MAIN
