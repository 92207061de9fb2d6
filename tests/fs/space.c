// SPDX-License-Identifier: Apache-2.0
/* Running out of room, and compacting to make some. */

#include "tests/fs/mount.h"

MOUNT_TEST(full_device_and_full_staging, "size=8M,swap=4M")
{
	static char block[300007];
	int fd = file_open("dev0/last", O_WRONLY | O_CREAT);
	ssize_t done;
	off_t size = 0;

	ASSERT_EQ(0, file_make("dev0/a", MIB(4), 1));
	ASSERT_EQ(0, file_make("dev0/b", MIB(2), 2));
	do {
		pattern_fill(block, sizeof(block), size, 3);
		done = write(fd, block, sizeof(block));
	} while (done > 0 && (size += done));
	EXPECT_ERRNO(ENOSPC, done);
	EXPECT_OK(close(fd));
	EXPECT_LE(MIB(6) - sizeof(block), size);
	EXPECT_LE(1, mount_stat(0, "alloc_failures"));
	EXPECT_TRUE(file_holds("dev0/last", size, 3));
	EXPECT_TRUE(file_holds("dev0/a", MIB(4), 1));
	EXPECT_TRUE(file_holds("dev0/b", MIB(2), 2));

	EXPECT_EQ(0, file_make("dev0/empty", 0, 1));
	EXPECT_EQ(0, pattern_write(file_open("dev0/b", O_WRONLY), 0, MIB(2), 4));
	ASSERT_OK(unlink("dev0/a"));
	EXPECT_EQ(0, file_make("dev0/c", MIB(4), 5));
}

MOUNT_TEST(past_the_limit, "size=8M")
{
	const off_t sizes[] = { MIB(8) + 1, 1LL << 50, INT64_MAX - 1 };
	int fd = file_open("dev0/a", O_WRONLY | O_CREAT);

	ASSERT_EQ(0, pattern_write(fd, 0, 100, 1));
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		EXPECT_ERRNO(EFBIG, ftruncate(fd, sizes[i]));
		EXPECT_ERRNO(EFBIG, fallocate(fd, 0, 0, sizes[i]));
		EXPECT_ERRNO(ENOSPC, pwrite(fd, "x", 1, sizes[i] - 1));
	}
	EXPECT_TRUE(file_holds("dev0/a", 100, 1));
	EXPECT_EQ(0, mount_stat(0, "swap_out_bytes"));
	EXPECT_OK(ftruncate(fd, MIB(8)));
}

MOUNT_TEST(hopeless_request_evicts_nothing, "size=8M,swap=2M")
{
	int fd = file_open("dev0/b", O_WRONLY | O_CREAT);

	ASSERT_EQ(0, file_make("dev0/a", MIB(6), 1));
	EXPECT_ERRNO(ENOSPC, ftruncate(fd, MIB(6)));
	EXPECT_EQ(0, file_stat("dev0/b").st_size);
	EXPECT_EQ(0, mount_stat(0, "swap_out_bytes"));
	EXPECT_EQ(MIB(6), mount_stat(0, "used_bytes"));
	EXPECT_OK(ftruncate(fd, MIB(4)));
}

/* A file begins as a block of a region, which must not stand in the way of its first extent. */
MOUNT_TEST(small_writes_fill_the_last_granule, "size=4M,swap=0")
{
	for (int file = 1; file <= 2; file++) {
		int fd = file_open(th_format("dev0/%d", file), O_RDWR | O_CREAT);

		for (off_t at = 0; at < MIB(2); at += KIB(64))
			ASSERT_EQ(0, pattern_write(fd, at, KIB(64), file));
		EXPECT_TRUE(pattern_matches(fd, 0, MIB(2), file));
	}
}

MOUNT_TEST(no_swap, "size=4M,swap=0")
{
	ASSERT_EQ(0, file_make("dev0/a", MIB(4), 1));
	EXPECT_EQ(ENOSPC, attr_set("dev0/a", "state", "swapped"));
	EXPECT_EQ(ENOSPC, file_make("dev0/b", 1, 2));
	EXPECT_EQ(0, mount_stat(0, "staging_bytes"));
}

MOUNT_TEST(log_says_who_holds_the_room, "size=8M,swap=0")
{
	const char *words[] = {
		"dev0", "free", "spare", "in use", "allocated", "freed", "hoarder"
	};

	ASSERT_EQ(0, file_make("dev0/hoarder", MIB(6), 1));
	EXPECT_ERRNO(ENOSPC, ftruncate(file_open("dev0/b", O_WRONLY | O_CREAT), MIB(4)));
	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		EXPECT_TRUE(EVENTUALLY(strstr(mount_log(mount), words[i])))
	TH_LOG("no \"%s\" in %s", words[i], mount_log(mount));
}

enum {
	SMALL = 64 << 10,
	DEVICE = 40 << 20,
	FILES = DEVICE / SMALL
};

static void fill_and_thin_out(void)
{
	for (int i = 0; i < FILES; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%d", i), SMALL, i + 1));
	ASSERT_EQ(ENOSPC, file_make("dev0/large", SMALL, 1));
	for (int i = 0; i < FILES; i += 2)
		ASSERT_OK(unlink(th_format("dev0/%d", i)));
}

static void check_survivors(void)
{
	for (int i = 1; i < FILES; i += 2)
		ASSERT_TRUE(file_holds(th_format("dev0/%d", i), SMALL, i + 1));
}

MOUNT_TEST(compaction_joins_the_holes, "size=40M,swap=0")
{
	uint64_t generation;

	fill_and_thin_out();
	for (int i = 1; i < FILES; i += 6)
		ASSERT_EQ(0, attr_set(th_format("dev0/%d", i), "pin", "1"));
	generation = attr_number("dev0/1", "generation");
	ASSERT_EQ(0, file_make("dev0/large", DEVICE / 100 * 45, 1));
	EXPECT_LE(1, mount_stat(0, "compactions"));
	EXPECT_EQ(generation, attr_number("dev0/1", "generation"));
	EXPECT_TRUE(file_holds("dev0/large", DEVICE / 100 * 45, 1));
	check_survivors();
}

/* Changes each of its files, reads it back and restores it, until the name "done" appears. */
static int rewrite_survivors(int first, int step)
{
	for (int i = first; access("dev0/done", F_OK); i = (i + step) % FILES) {
		int fd = file_open(th_format("dev0/%d", i), O_RDWR);

		ASSERT_TRUE(pattern_matches(fd, 0, SMALL, i + 1));
		ASSERT_EQ(0, pattern_write(fd, 1, SMALL - 2, 9999));
		ASSERT_TRUE(pattern_matches(fd, 1, SMALL - 2, 9999));
		ASSERT_EQ(0, pattern_write(fd, 0, SMALL, i + 1));
		close(fd);
	}
	return 0;
}

MOUNT_TEST(compaction_beside_readers_and_writers, "size=40M,swap=0")
{
	pid_t pids[4];

	fill_and_thin_out();
	for (int i = 0; i < 4; i++)
		pids[i] = IN_CHILD(rewrite_survivors(2 * i + 1, 8));
	EXPECT_EQ(0, file_make("dev0/large", DEVICE / 100 * 45, 1));
	ASSERT_OK(mkdir("dev0/done", 0700));
	for (int i = 0; i < 4; i++)
		EXPECT_EQ(0, child_result(pids[i]));
	check_survivors();
}

MOUNT_TEST(compaction_comes_before_swap, "size=40M,swap=64M")
{
	for (int i = 0; i < FILES; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%d", i), SMALL, i + 1));
	for (int i = 0; i < FILES; i += 2)
		ASSERT_OK(unlink(th_format("dev0/%d", i)));
	EXPECT_EQ(0, file_make("dev0/large", DEVICE / 100 * 45, 1));
	EXPECT_EQ(0, mount_stat(0, "swap_out_bytes"));
}

TEST_HARNESS_MAIN
