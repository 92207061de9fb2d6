// SPDX-License-Identifier: Apache-2.0
/* What df, du and sys/devN/stats say. */
#include <stdio.h>

#include "tests/fs/mount.h"

static uint64_t df_size(const char *path)
{
	struct statvfs st = file_statvfs(path);

	return st.f_blocks * st.f_frsize;
}

static uint64_t df_used(const char *path)
{
	struct statvfs st = file_statvfs(path);

	return (st.f_blocks - st.f_bfree) * st.f_frsize;
}

static uint64_t df_available(const char *path)
{
	struct statvfs st = file_statvfs(path);

	return st.f_bavail * st.f_frsize;
}

MOUNT_TEST(nothing_is_taken_at_first, "size=1.5G")
{
	const char *keys[] = { "device_bytes",	 "used_bytes",	  "pinned_bytes",  "swapped_bytes",
			       "staging_bytes",	 "deleted_bytes", "files",	   "swap_in_bytes",
			       "swap_out_bytes", "compactions",	  "alloc_failures" };

	EXPECT_EQ(MIB(1536), mount_stat(0, "limit_bytes"));
	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		EXPECT_EQ(0, mount_stat(0, keys[i])) TH_LOG("for %s", keys[i]);
}

MOUNT_TEST(figures_follow_a_file, "size=32M")
{
	ASSERT_EQ(0, file_make("dev0/large", MIB(3), 1));
	ASSERT_EQ(0, file_make("dev0/small", 1000, 2));
	EXPECT_EQ(2, mount_stat(0, "files"));
	EXPECT_EQ(MIB(4) + 1024, mount_stat(0, "used_bytes"));
	EXPECT_LE(MIB(6), mount_stat(0, "device_bytes"));

	ASSERT_EQ(0, attr_set("dev0/small", "pin", "1"));
	ASSERT_EQ(0, attr_set("dev0/large", "state", "swapped"));
	EXPECT_EQ(1024, mount_stat(0, "pinned_bytes"));
	EXPECT_EQ(1024, mount_stat(0, "used_bytes"));
	EXPECT_LE(MIB(3), mount_stat(0, "swapped_bytes"));
	EXPECT_LE(mount_stat(0, "swapped_bytes"), mount_stat(0, "staging_bytes"));
	EXPECT_LE(MIB(3), mount_stat(0, "swap_out_bytes"));
	EXPECT_EQ(0, mount_stat(0, "swap_in_bytes"));

	ASSERT_EQ(0, attr_set("dev0/large", "state", "resident"));
	EXPECT_EQ(0, mount_stat(0, "swapped_bytes"));
	EXPECT_EQ(mount_stat(0, "swap_out_bytes"), mount_stat(0, "swap_in_bytes"));
}

MOUNT_TEST(df_shows_one_device_or_the_sum, "split=8M:16M")
{
	ASSERT_OK(mkdir("dev1/d", 0700));
	ASSERT_EQ(0, file_make("dev0/a", MIB(2), 1));
	ASSERT_EQ(0, file_make("dev1/d/a", MIB(6), 1));
	EXPECT_EQ(MIB(8), df_size("dev0"));
	EXPECT_EQ(MIB(2), df_used("dev0"));
	EXPECT_EQ(MIB(6), df_available("dev0"));
	EXPECT_EQ(MIB(16), df_size("dev1/d/a"));
	EXPECT_EQ(MIB(6), df_used("dev1/d"));
	EXPECT_EQ(MIB(24), df_size("."));
	EXPECT_EQ(MIB(8), df_used("."));
	EXPECT_EQ(MIB(16), df_available("."));
}

MOUNT_TEST(what_df_offers_can_be_had, "emu_memory=64M,headroom=16M,swap=0")
{
	uint64_t offered = df_available("dev0");

	EXPECT_EQ(MIB(48), df_size("dev0"));
	EXPECT_LT(0, offered);
	EXPECT_EQ(0, file_make("dev0/a", offered, 1));
	EXPECT_EQ(0, df_available("dev0"));
}

MOUNT_TEST(df_does_not_offer_part_of_a_granule, "size=7M,swap=0")
{
	EXPECT_EQ(MIB(7), df_size("dev0"));
	EXPECT_EQ(0, file_make("dev0/a", df_available("dev0"), 1));
	EXPECT_EQ(0, df_available("dev0"));
}

MOUNT_TEST(blocks_count_bytes_wherever_they_are, "size=8M")
{
	ASSERT_EQ(0, file_make("dev0/empty", 0, 1));
	ASSERT_EQ(0, file_make("dev0/tiny", 1, 1));
	ASSERT_EQ(0, file_make("dev0/large", MIB(4), 1));
	ASSERT_EQ(0, attr_set("dev0/tiny", "state", "swapped"));
	ASSERT_EQ(0, attr_set("dev0/large", "state", "swapped"));
	EXPECT_EQ(0, file_stat("dev0/empty").st_blocks);
	EXPECT_LE(1, file_stat("dev0/tiny").st_blocks);
	EXPECT_EQ(MIB(4) / 512, file_stat("dev0/large").st_blocks);
}

MOUNT_TEST(names_have_a_limit, "size=8M,nr_inodes=3")
{
	EXPECT_EQ(3, file_statvfs("dev0").f_ffree);
	ASSERT_FALSE(mkdir("dev0/d", 0700) || symlink("d", "dev0/l") || file_make("dev0/a", 1, 1));
	EXPECT_EQ(0, file_statvfs("dev0").f_ffree);
	EXPECT_EQ(ENOSPC, file_make("dev0/b", 0, 1));
	EXPECT_ERRNO(ENOSPC, link("dev0/a", "dev0/b"));
	EXPECT_OK(rename("dev0/a", "dev0/d/a"));
	ASSERT_OK(unlink("dev0/l"));
	EXPECT_TRUE(EVENTUALLY(!file_make("dev0/b", 0, 1)));
}

MOUNT_TEST(one_reading_is_one_moment, "size=8M")
{
	const char *whole = text_read("sys/dev0/stats");
	int fd = file_open("sys/dev0/stats", O_RDONLY);
	char text[4096] = "";

	ASSERT_EQ(1, read(fd, text, 1));
	ASSERT_EQ(0, file_make("dev0/a", MIB(2), 1));
	for (size_t at = 1; at < sizeof(text) - 8 && read(fd, text + at, 7) > 0;)
		at = strlen(text);
	EXPECT_STREQ(whole, text);

	/* A monitor keeps the file open and reads from its start. */
	memset(text, 0, sizeof(text));
	ASSERT_OK(pread(fd, text, sizeof(text) - 1, 0));
	EXPECT_SUBSTR("\nfiles 1\n", text);
}

MOUNT_TEST(info_describes_the_device, "size=8M")
{
	const char *keys[] = { "name",	      "uuid",	   "driver",
			       "pci",	      "numa_node", "compute_capability",
			       "granularity", "peers" };

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		ASSERT_TRUE(mount_info(0, keys[i])) TH_LOG("for %s", keys[i]);
	EXPECT_STREQ(th_on_gpu() ? "cuda" : "emu", mount_info(0, "driver"));
	EXPECT_STREQ("2097152", mount_info(0, "granularity"));
	EXPECT_MEMEQ("GPU-", mount_info(0, "uuid"), 4);
}

MOUNT_TEST(small_files_are_packed, "size=64M")
{
	enum {
		COUNT = 8000
	};

	for (int i = 0; i < COUNT; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%d", i), 1024, i + 1));
	EXPECT_EQ(COUNT * 1024, mount_stat(0, "used_bytes"));
	EXPECT_GE(COUNT * 1024 * 1.1, mount_stat(0, "device_bytes"));
	for (int i = 0; i < COUNT; i += 61)
		ASSERT_TRUE(file_holds(th_format("dev0/%d", i), 1024, i + 1));
}

MOUNT_TEST(open_copies_are_limited_for_each_user, "size=8M")
{
	size_t size, opened = 0;
	char byte;
	int fd;

	for (int i = 0; i < 1500; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%d", i), 1, 1));
	size = strlen(text_read("sys/dev0/map"));
	do {
		ASSERT_GT(MIB(70), size * opened++);
		fd = file_open("sys/dev0/map", O_RDONLY);
	} while (read(fd, &byte, 1) == 1);
	EXPECT_EQ(EDQUOT, errno);
	EXPECT_LT(MIB(60), size * opened);
	EXPECT_EQ(1500, mount_stat(0, "files"));
	close(fd - 1);
	EXPECT_TRUE(EVENTUALLY(read(fd, &byte, 1) == 1));
}

TEST_HARNESS_MAIN
