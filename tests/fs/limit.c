// SPDX-License-Identifier: Apache-2.0
/* Changing sys/devN/limit under the files. */
#include "tests/fs/mount.h"

#define LIMIT "sys/dev0/limit"

MOUNT_TEST(reads_back, "size=8M")
{
	EXPECT_STREQ("8388608\n", text_read(LIMIT));
	ASSERT_EQ(0, text_write(LIMIT, "16MiB\n"));
	EXPECT_STREQ("16777216\n", text_read(LIMIT));
	EXPECT_EQ(MIB(16), mount_stat(0, "limit_bytes"));
	EXPECT_EQ(MIB(16), file_statvfs("dev0").f_blocks * file_statvfs("dev0").f_frsize);
	EXPECT_EQ(0, file_make("dev0/a", MIB(16), 1));
	EXPECT_EQ(0, mount_stat(0, "swap_out_bytes"));
}

MOUNT_TEST(takes_a_share_of_the_gpu, "emu_memory=1G")
{
	ASSERT_EQ(0, text_write(LIMIT, "25% \r\n\n"));
	EXPECT_EQ(MIB(256), mount_stat(0, "limit_bytes"));
}

MOUNT_TEST(refuses_nonsense, "size=8M")
{
	const char *bad[] = { "\n",
			      "lots",
			      "-1",
			      "8Q",
			      "1 2",
			      "101%",
			      "99999999999999999999",
			      th_format("1%9000s", "") };

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++)
		EXPECT_EQ(EINVAL, text_write(LIMIT, bad[i])) TH_LOG("entry %zu", i);
	EXPECT_EQ(MIB(8), mount_stat(0, "limit_bytes"));
}

MOUNT_TEST(lower_swaps_out, "size=32M")
{
	ASSERT_EQ(0, file_make("dev0/a", MIB(20), 1));
	ASSERT_EQ(0, file_make("dev0/b", 1000, 2));
	ASSERT_EQ(0, text_write(LIMIT, "8M"));
	EXPECT_GE(MIB(8), mount_stat(0, "device_bytes"));
	EXPECT_LE(MIB(4), mount_stat(0, "device_bytes"));
	EXPECT_EQ(0, mount_stat(0, "excess_bytes"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(20), 1));
	EXPECT_TRUE(file_holds("dev0/b", 1000, 2));
}

MOUNT_TEST(file_above_it_stays_usable, "size=16M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);

	ASSERT_EQ(0, pattern_write(fd, 0, MIB(12), 1));
	ASSERT_EQ(0, text_write(LIMIT, "4M"));
	EXPECT_EQ(ENOSPC, attr_set("dev0/a", "pin", "1"));
	EXPECT_EQ(0, pattern_write(fd, 0, MIB(12), 2));
	EXPECT_EQ(ENOSPC, pattern_write(fd, MIB(12), 1, 2));
	EXPECT_OK(ftruncate(fd, MIB(10)));
	EXPECT_TRUE(file_holds("dev0/a", MIB(10), 2));
	ASSERT_EQ(0, text_write(LIMIT, "16M"));
	EXPECT_EQ(0, attr_set("dev0/a", "pin", "1"));
}

MOUNT_TEST(pins_hold_an_excess, "size=16M")
{
	struct statvfs df;

	ASSERT_EQ(0, file_make("dev0/a", MIB(10), 1));
	ASSERT_EQ(0, attr_set("dev0/a", "pin", "1"));
	ASSERT_EQ(0, file_make("dev0/b", MIB(2), 2));
	ASSERT_EQ(0, text_write(LIMIT, "4M"));
	EXPECT_STREQ("swapped", attr_get("dev0/b", "state"));
	EXPECT_EQ(MIB(6), mount_stat(0, "excess_bytes"));
	EXPECT_EQ(ENOSPC, file_make("dev0/c", 1, 3));
	df = file_statvfs("dev0");
	EXPECT_EQ(0, df.f_bfree);
	EXPECT_EQ(0, df.f_bavail);

	ASSERT_EQ(0, attr_set("dev0/a", "pin", "0"));
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "excess_bytes")));
	EXPECT_TRUE(file_holds("dev0/a", MIB(10), 1));
}

MOUNT_TEST(takes_effect_without_swap, "size=16M,swap=0")
{
	ASSERT_EQ(0, file_make("dev0/a", MIB(8), 1));
	ASSERT_EQ(0, file_make("dev0/b", 1000, 2));
	ASSERT_EQ(0, text_write(LIMIT, "4M"));
	EXPECT_EQ(MIB(6), mount_stat(0, "excess_bytes"));
	EXPECT_EQ(ENOSPC, file_make("dev0/c", 1, 3));
	EXPECT_TRUE(file_holds("dev0/a", MIB(8), 1));
}

MOUNT_TEST(zero_hands_the_gpu_back, "size=16M")
{
	ASSERT_EQ(0, file_make("dev0/a", MIB(3), 1));
	ASSERT_EQ(0, file_make("dev0/b", 1000, 2));
	ASSERT_EQ(0, text_write(LIMIT, "0"));
	EXPECT_EQ(0, mount_stat(0, "device_bytes"));
	EXPECT_EQ(0, file_statvfs("dev0").f_bavail);
	EXPECT_EQ(ENOSPC, file_make("dev0/c", 1, 3));
	EXPECT_TRUE(file_holds("dev0/a", MIB(3), 1));
	EXPECT_TRUE(file_holds("dev0/b", 1000, 2));
}

/* Extents that were cut for the old limit must not make the new one unusable. */
MOUNT_TEST(far_lower_than_one_extent, "size=512M")
{
	ASSERT_OK(ftruncate(file_open("dev0/a", O_WRONLY | O_CREAT), MIB(32)));
	ASSERT_EQ(0, text_write(LIMIT, "4M"));
	EXPECT_GE(MIB(4), mount_stat(0, "device_bytes"));
	ASSERT_OK(truncate("dev0/a", MIB(3)));
	EXPECT_EQ(0, attr_set("dev0/a", "pin", "1"));
	EXPECT_GE(MIB(4), mount_stat(0, "device_bytes"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(3), ZEROS));
}

TEST_HARNESS_MAIN
