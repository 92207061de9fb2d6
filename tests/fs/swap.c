// SPDX-License-Identifier: Apache-2.0
/* Residency: eviction and its order, pins, and clean host copies. */
#include "tests/fs/mount.h"

#define EXPECT_STATE(expected, path) EXPECT_STREQ(expected, attr_get(path, "state"))

static int evict(const char *path)
{
	return attr_set(path, "state", "swapped");
}

static int prefetch(const char *path)
{
	return attr_set(path, "state", "resident");
}

MOUNT_TEST(second_model_beside_a_pinned_one, "size=32M")
{
	ASSERT_EQ(0, file_make("dev0/a", MIB(17) + 1, 1));
	ASSERT_EQ(0, attr_set("dev0/a", "pin", "1"));
	ASSERT_EQ(0, file_make("dev0/b", MIB(17) + 1, 2));
	EXPECT_STATE("resident", "dev0/a");
	EXPECT_STATE("partial", "dev0/b");
	EXPECT_GE(MIB(32), mount_stat(0, "device_bytes"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(17) + 1, 1));
	EXPECT_TRUE(file_holds("dev0/b", MIB(17) + 1, 2));
	ASSERT_FALSE(unlink("dev0/a") || unlink("dev0/b"));
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "device_bytes") && !mount_stat(0, "staging_bytes")));
}

MOUNT_TEST(least_recently_used_goes_first, "size=6M")
{
	ASSERT_EQ(0, file_make("dev0/a", MIB(2), 1));
	ASSERT_EQ(0, file_make("dev0/b", MIB(2), 2));
	ASSERT_EQ(0, file_make("dev0/c", MIB(2), 3));
	EXPECT_TRUE(file_holds("dev0/a", MIB(2), 1));
	/* Looking is not using. */
	EXPECT_EQ(MIB(2), file_stat("dev0/b").st_size);
	EXPECT_STATE("resident", "dev0/b");
	ASSERT_EQ(0, file_make("dev0/d", MIB(2), 4));
	EXPECT_STATE("resident", "dev0/a");
	EXPECT_STATE("swapped", "dev0/b");
	EXPECT_STATE("resident", "dev0/c");
}

MOUNT_TEST(deleted_files_go_before_the_rest, "size=4M")
{
	int fd;

	ASSERT_EQ(0, file_make("dev0/old", MIB(2), 1));
	ASSERT_EQ(0, file_make("dev0/deleted", MIB(2), 2));
	fd = file_open("dev0/deleted", O_RDONLY);
	ASSERT_OK(unlink("dev0/deleted"));
	EXPECT_TRUE(pattern_matches(fd, 0, MIB(2), 2));
	ASSERT_EQ(0, file_make("dev0/new", MIB(2), 3));
	EXPECT_STATE("resident", "dev0/old");
	EXPECT_TRUE(pattern_matches(fd, 0, MIB(2), 2));
}

MOUNT_TEST(a_little_room_costs_one_extent, "size=64M")
{
	ASSERT_EQ(0, file_make("dev0/model", MIB(64), 1));
	EXPECT_EQ(0, mount_stat(0, "swap_out_bytes"));
	ASSERT_EQ(0, file_make("dev0/b", MIB(2), 2));
	EXPECT_STATE("partial", "dev0/model");
	EXPECT_GE(MIB(64) / 16, mount_stat(0, "swap_out_bytes"));
}

MOUNT_TEST(swapped_data_needs_no_room, "size=4M")
{
	const off_t sizes[] = { 1000, MIB(3) };

	for (int i = 0; i < 2; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%d", i), sizes[i], 1));
	ASSERT_EQ(0, file_make("dev0/pinned", MIB(4), 2));
	ASSERT_EQ(0, attr_set("dev0/pinned", "pin", "1"));
	for (int i = 0; i < 2; i++) {
		const char *path = th_format("dev0/%d", i);

		EXPECT_TRUE(file_holds(path, sizes[i], 1));
		EXPECT_EQ(0, pattern_write(file_open(path, O_WRONLY), 0, sizes[i], 3));
		EXPECT_OK(truncate(path, sizes[i] / 2));
		EXPECT_TRUE(file_holds(path, sizes[i] / 2, 3));
		EXPECT_STATE("swapped", path);
	}
}

#define CONTESTED KIB(256)

static int alternate(int fd)
{
	static char data[CONTESTED];

	for (int i = 0; i < 200; i++)
		ASSERT_EQ(sizeof(data), pwrite(fd, memset(data, i, sizeof(data)), sizeof(data), 0));
	return 0;
}

/* Readers borrow staging in place. The second read has two parts. */
MOUNT_TEST(swapped_data_is_read_while_it_is_overwritten, "size=4M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);
	static char data[CONTESTED];
	pid_t writer;

	ASSERT_EQ(0, pattern_write(fd, 0, MIB(2), ZEROS));
	ASSERT_EQ(0, evict("dev0/a"));
	writer = IN_CHILD(alternate(fd));
	for (int i = 0; i < 200; i++) {
		ASSERT_EQ(sizeof(data), pread(fd, data, sizeof(data), 0));
		ASSERT_MEMEQ(data, data + 1, sizeof(data) - 1);
		ASSERT_TRUE(pattern_matches(fd, MIB(1) - 100, 200, ZEROS));
	}
	EXPECT_EQ(0, child_result(writer));
}

MOUNT_TEST(doing_it_twice_is_harmless, "size=16M")
{
	const off_t sizes[] = { 0, 1000, MIB(5) };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		ASSERT_EQ(0, file_make("dev0/a", sizes[i], 1));
		EXPECT_FALSE(evict("dev0/a") || evict("dev0/a"));
		EXPECT_STATE(sizes[i] ? "swapped" : "resident", "dev0/a");
		EXPECT_FALSE(prefetch("dev0/a") || prefetch("dev0/a"));
		EXPECT_STATE("resident", "dev0/a");
		EXPECT_TRUE(file_holds("dev0/a", sizes[i], 1));
		EXPECT_EQ(0, evict("dev0/a"));
		EXPECT_OK(unlink("dev0/a"));
		EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "staging_bytes")));
		EXPECT_EQ(0, mount_stat(0, "swapped_bytes"));
	}
}

MOUNT_TEST(pin_brings_in_and_keeps_in, "size=8M")
{
	ASSERT_EQ(0, file_make("dev0/a", MIB(4), 1));
	ASSERT_EQ(0, evict("dev0/a"));
	ASSERT_FALSE(attr_set("dev0/a", "pin", "1") || attr_set("dev0/a", "pin", "1"));
	EXPECT_STATE("resident", "dev0/a");
	EXPECT_STREQ("1", attr_get("dev0/a", "pins"));
	EXPECT_EQ(EBUSY, evict("dev0/a"));
	ASSERT_EQ(0, file_make("dev0/b", MIB(8), 2));
	EXPECT_STATE("resident", "dev0/a");
	ASSERT_FALSE(attr_set("dev0/a", "pin", "0") || attr_set("dev0/a", "pin", "0"));
	EXPECT_STREQ("0", attr_get("dev0/a", "pins"));
	EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
	EXPECT_EQ(0, evict("dev0/a"));
}

MOUNT_TEST(hopeless_pin_changes_nothing, "size=12M")
{
	uint64_t moved;

	ASSERT_EQ(0, file_make("dev0/large", MIB(8), 1));
	ASSERT_EQ(0, evict("dev0/large"));
	ASSERT_EQ(0, file_make("dev0/pinned", MIB(6), 2));
	ASSERT_EQ(0, attr_set("dev0/pinned", "pin", "1"));
	ASSERT_EQ(0, file_make("dev0/idle", MIB(4), 3));
	moved = mount_stat(0, "swap_out_bytes");
	EXPECT_EQ(ENOSPC, attr_set("dev0/large", "pin", "1"));
	EXPECT_EQ(ENOSPC, prefetch("dev0/large"));
	EXPECT_STREQ("0", attr_get("dev0/large", "pin"));
	EXPECT_STATE("swapped", "dev0/large");
	EXPECT_STATE("resident", "dev0/idle");
	EXPECT_EQ(moved, mount_stat(0, "swap_out_bytes"));
}

MOUNT_TEST(pinned_file_grows_pinned_or_not_at_all, "size=8M")
{
	int fd = file_open("dev0/a", O_WRONLY | O_CREAT);

	ASSERT_EQ(0, file_make("dev0/other", MIB(2), 2));
	ASSERT_EQ(0, attr_set("dev0/other", "pin", "1"));
	ASSERT_EQ(0, attr_set("dev0/a", "pin", "1"));
	EXPECT_EQ(ENOSPC, pattern_write(fd, 0, MIB(8), 1));
	EXPECT_STATE("resident", "dev0/a");
	EXPECT_EQ(MIB(8), mount_stat(0, "pinned_bytes"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(6), 1));
	ASSERT_OK(ftruncate(fd, 0));
	EXPECT_STREQ("1", attr_get("dev0/a", "pin"));
}

MOUNT_TEST(unchanged_data_is_copied_out_once, "size=16M")
{
	const off_t sizes[] = { 4096, MIB(6) };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		uint64_t copied;

		ASSERT_EQ(0, file_make("dev0/a", sizes[i], 1));
		ASSERT_FALSE(evict("dev0/a") || prefetch("dev0/a"));
		copied = mount_stat(0, "swap_out_bytes");
		EXPECT_LE(sizes[i], mount_stat(0, "staging_bytes"));
		EXPECT_TRUE(file_holds("dev0/a", sizes[i], 1));
		ASSERT_EQ(0, evict("dev0/a"));
		EXPECT_EQ(copied, mount_stat(0, "swap_out_bytes"));
		EXPECT_TRUE(file_holds("dev0/a", sizes[i], 1));
	}
}

MOUNT_TEST(every_change_outdates_the_clean_copy, "size=16M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);

	ASSERT_EQ(0, file_make("dev0/source", 100, 3));
	ASSERT_EQ(0, pattern_write(fd, 0, MIB(6), 1));
	ASSERT_FALSE(evict("dev0/a") || prefetch("dev0/a"));
	ASSERT_EQ(100, copy_file_range(file_open("dev0/source", O_RDONLY), NULL, fd, NULL, 100, 0));
	ASSERT_EQ(0, pattern_write(fd, MIB(3), 1, 2));
	ASSERT_FALSE(ftruncate(fd, MIB(5)) || ftruncate(fd, MIB(6)));
	ASSERT_EQ(0, evict("dev0/a"));
	EXPECT_TRUE(pattern_matches(fd, 0, 100, 3));
	EXPECT_TRUE(pattern_matches(fd, 100, MIB(3) - 100, 1));
	EXPECT_TRUE(pattern_matches(fd, MIB(3), 1, 2));
	EXPECT_TRUE(pattern_matches(fd, MIB(5), MIB(1), ZEROS));
}

MOUNT_TEST(clean_copies_give_way, "size=16M,swap=4M")
{
	ASSERT_EQ(0, file_make("dev0/a", MIB(4), 1));
	ASSERT_EQ(0, file_make("dev0/b", MIB(4), 2));
	ASSERT_FALSE(evict("dev0/a") || prefetch("dev0/a"));
	EXPECT_EQ(0, evict("dev0/b"));
	EXPECT_EQ(MIB(4), mount_stat(0, "staging_bytes"));
	EXPECT_EQ(ENOSPC, evict("dev0/a"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(4), 1));
	EXPECT_TRUE(file_holds("dev0/b", MIB(4), 2));
}

MOUNT_TEST(small_files_swap_too, "size=4M")
{
	for (int i = 1; i <= 200; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%d", i), 50000 + 97 * i, i));
	EXPECT_GE(MIB(4), mount_stat(0, "device_bytes"));
	EXPECT_STATE("swapped", "dev0/1");
	EXPECT_EQ(0, attr_set("dev0/1", "pin", "1"));
	for (int i = 1; i <= 200; i++)
		ASSERT_TRUE(file_holds(th_format("dev0/%d", i), 50000 + 97 * i, i));
}

TEST_HARNESS_MAIN
