// SPDX-License-Identifier: Apache-2.0
/* Staging in files. */
#include <sys/mount.h>

#include "tests/fs/mount.h"

FIXTURE(swap_dir)
{
	struct mount mount;
	const char *dir;
};

FIXTURE_SETUP(swap_dir)
{
	self->dir = th_format("%s/swap", th_scratch());
	ASSERT_OK(mkdir(self->dir, 0700));
}

FIXTURE_TEARDOWN(swap_dir)
{
	mount_stop(&self->mount);
}

static void use_small_disk(const char *dir)
{
	if (mount("tmpfs", dir, "tmpfs", 0, "size=5M"))
		th_skip("cannot mount a tmpfs: %m");
}

static uint64_t disk_used(const char *dir)
{
	struct statvfs st = file_statvfs(dir);

	return (st.f_blocks - st.f_bfree) * st.f_frsize;
}

TEST_F(swap_dir, keeps_data_in_nameless_files)
{
	mount_start(&self->mount, th_format("size=8M,swap=64M,swap_dir=%s", self->dir));
	ASSERT_EQ(0, file_make("dev0/small", 1000, 1));
	ASSERT_EQ(0, file_make("dev0/a", MIB(7) + 1, 2));
	ASSERT_EQ(0, file_make("dev0/b", MIB(8), 3));
	EXPECT_STREQ("swapped", attr_get("dev0/a", "state"));
	EXPECT_SUBSTR(self->dir, text_read(th_format("/proc/%d/maps", self->mount.pid)));
	EXPECT_EQ(0, dir_count(self->dir));

	EXPECT_TRUE(file_holds("dev0/a", MIB(7) + 1, 2));
	ASSERT_EQ(0, pattern_write(file_open("dev0/a", O_WRONLY), 0, MIB(7) + 1, 4));
	ASSERT_EQ(0, attr_set("dev0/a", "state", "resident"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(7) + 1, 4));
	EXPECT_TRUE(file_holds("dev0/b", MIB(8), 3));
	ASSERT_EQ(0, attr_set("dev0/small", "state", "resident"));
	EXPECT_TRUE(file_holds("dev0/small", 1000, 1));
}

TEST_F(swap_dir, full_disk_is_enospc)
{
	use_small_disk(self->dir);
	mount_start(&self->mount, th_format("size=8M,swap=1G,swap_dir=%s", self->dir));
	ASSERT_EQ(0, file_make("dev0/a", MIB(8), 1));
	EXPECT_EQ(ENOSPC, attr_set("dev0/a", "state", "swapped"));
	EXPECT_EQ(ENOSPC, file_make("dev0/b", MIB(8), 2));
	EXPECT_TRUE(file_holds("dev0/a", MIB(8), 1));
	EXPECT_TRUE(file_holds("dev0/b", file_stat("dev0/b").st_size, 2));
	ASSERT_FALSE(unlink("dev0/a") || unlink("dev0/b"));
	EXPECT_TRUE(EVENTUALLY(!disk_used(self->dir)));
}

TEST_F(swap_dir, clean_copies_give_way_on_a_full_disk)
{
	use_small_disk(self->dir);
	mount_start(&self->mount, th_format("size=8M,swap=1G,swap_dir=%s", self->dir));
	ASSERT_EQ(0, file_make("dev0/a", MIB(4), 1));
	ASSERT_EQ(0, file_make("dev0/b", MIB(4), 2));
	ASSERT_EQ(0, attr_set("dev0/a", "state", "swapped"));
	ASSERT_EQ(0, attr_set("dev0/a", "state", "resident"));
	EXPECT_EQ(0, attr_set("dev0/b", "state", "swapped"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(4), 1));
	EXPECT_TRUE(file_holds("dev0/b", MIB(4), 2));
}

static uint64_t host_bytes_off(const char *dir)
{
	return mount_stat(0, "host_bytes") - disk_used(dir);
}

TEST_F(swap_dir, a_full_disk_locks_nothing_out)
{
	use_small_disk(self->dir);
	mount_start(&self->mount, th_format("size=8M,swap=1G,swap_dir=%s", self->dir));
	for (int i = 0; i < 3; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%d", i), MIB(4), i));
	for (int round = 0; round < 12; round++) {
		ASSERT_EQ(0, attr_set(th_format("dev0/%d", round % 3), "state", "resident"));
		/* The disk's room belongs to the victim that had to wait in memory. */
		EXPECT_EQ(ENOSPC, file_make("dev0/more", MIB(2), 9));
		EXPECT_TRUE(EVENTUALLY(!host_bytes_off(self->dir)));
	}
	for (int i = 0; i < 3; i++)
		EXPECT_TRUE(file_holds(th_format("dev0/%d", i), MIB(4), i));
}

/* A large victim leaves room behind, and if files took it, ever more would wait in memory. */
TEST_F(swap_dir, nor_does_it_when_writers_keep_the_device_full)
{
	uint64_t seed = 1;
	int count = 0;

	use_small_disk(self->dir);
	mount_start(&self->mount, th_format("size=8M,swap=64M,swap_dir=%s", self->dir));
	for (int round = 0; round < 150; round++) {
		const char *path;
		int err;

		do {
			uint64_t sizes[] = { 1 + th_random(&seed) % 5000,
					     1 + th_random(&seed) % MIB(2), MIB(2), MIB(2) };

			path = th_format("dev0/%d", count++);
			err = file_make(path, sizes[th_random(&seed) % 4], 1);
		} while (!err);
		ASSERT_EQ(ENOSPC, err);
		do
			path = th_format("dev0/%d", (int)(th_random(&seed) % (uint64_t)count));
		while (!strcmp("resident", attr_get(path, "state")));
		ASSERT_EQ(0, attr_set(path, "state", "resident"));
		ASSERT_GE(MIB(5 + 4), mount_stat(0, "swapped_bytes"));
	}
}

TEST_F(swap_dir, gaps_make_way_on_a_full_disk)
{
	int count = 0;

	use_small_disk(self->dir);
	mount_start(&self->mount, th_format("size=8M,swap=1G,swap_dir=%s", self->dir));
	for (; count < 64; count++) {
		ASSERT_EQ(0, file_make(th_format("dev0/%d", count), 65536, count));
		ASSERT_EQ(0, attr_set(th_format("dev0/%d", count), "state", "swapped"));
	}
	for (int i = 0; i < count; i += 2)
		ASSERT_OK(unlink(th_format("dev0/%d", i)));
	ASSERT_EQ(0, file_make("dev0/a", MIB(2), 99));
	EXPECT_EQ(0, attr_set("dev0/a", "state", "swapped"));
	for (int i = 1; i < count; i += 2)
		EXPECT_TRUE(file_holds(th_format("dev0/%d", i), 65536, i));
}

TEST_F(swap_dir, under_the_mount_is_refused)
{
	const char *link = th_format("%s/link", th_scratch()), *inside;

	mount_start(&self->mount, "size=8M");
	mount_stop(&self->mount);
	inside = th_format("%s/dev0", self->mount.root);
	ASSERT_FALSE(mkdir(inside, 0700) || symlink(inside, link));

	const char *bad[] = { self->mount.root, inside, link, "/dev/null",
			      th_format("%s/missing", self->dir) };

	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		ASSERT_FALSE(mount_try(&self->mount, th_format("swap_dir=%s", bad[i])));
		EXPECT_SUBSTR("swap_dir", mount_log(&self->mount));
	}
}

TEST_F(swap_dir, beside_the_mount_is_not)
{
	const char *beside;

	mount_start(&self->mount, "size=8M");
	mount_stop(&self->mount);
	beside = th_format("%s-swap", self->mount.root);
	ASSERT_OK(mkdir(beside, 0700));
	EXPECT_TRUE(mount_try(&self->mount, th_format("size=8M,swap_dir=%s", beside)));
}

TEST_HARNESS_MAIN
