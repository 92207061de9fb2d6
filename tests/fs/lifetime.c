// SPDX-License-Identifier: Apache-2.0
/* The ways in which a daemon ends. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/mount.h>

#include "tests/fs/mount.h"

/* Leaves something of every kind for the daemon to free. */
static void populate(void)
{
	ASSERT_OK(mkdir("dev0/d", 0700));
	ASSERT_EQ(0, file_make("dev0/d/pinned", 1000, 1));
	ASSERT_EQ(0, attr_set("dev0/d/pinned", "pin", "1"));
	ASSERT_EQ(0, file_make("dev0/swapped", MIB(3), 2));
	ASSERT_EQ(0, attr_set("dev0/swapped", "state", "swapped"));
	ASSERT_EQ(0, file_make("dev0/resident", MIB(3), 3));
	ASSERT_FALSE(link("dev0/swapped", "dev0/d/link") || symlink("d", "dev0/symlink"));
}

MOUNT_TEST(unmount, "size=16M")
{
	int fd;

	populate();
	fd = file_open("dev0/resident", O_RDONLY);
	EXPECT_FALSE(mount_unmount(mount));
	EXPECT_TRUE(pattern_matches(fd, 0, MIB(3), 3));
	close(fd);
	ASSERT_TRUE(mount_unmount(mount));
	mount_finish(mount);
}

MOUNT_TEST(lazy_unmount_serves_to_the_last_close, "size=16M")
{
	int fd;

	need_root();
	populate();
	fd = file_open("dev0/resident", O_RDONLY);
	ASSERT_FALSE(chdir("/") || umount2(mount->root, MNT_DETACH));
	EXPECT_TRUE(pattern_matches(fd, 0, MIB(3), 3));
	close(fd);
	mount_finish(mount);
}

MOUNT_TEST(forced_unmount, "size=16M")
{
	need_root();
	populate();
	file_open("dev0/resident", O_RDONLY);
	ASSERT_OK(umount2(mount->root, MNT_FORCE | MNT_DETACH));
	mount_finish(mount);
}

TEST(signals_with_files_in_use)
{
	const int signals[] = { SIGTERM, SIGINT, SIGHUP };
	struct mount mount = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(signals); i++) {
		char byte;
		int fd;

		/* A job in the background inherits some of these as ignored. */
		signal(signals[i], SIG_DFL);
		mount_start(&mount, "size=16M");
		populate();
		fd = file_open("dev0/resident", O_RDWR);
		ASSERT_NE(MAP_FAILED, mmap(NULL, 4096, PROT_READ, MAP_SHARED, fd, 0));
		ASSERT_OK(unlink("dev0/resident"));
		ASSERT_EQ(1, read(file_open("sys/dev0/stats", O_RDONLY), &byte, 1));
		file_open("dev0/d", O_DIRECTORY);
		ASSERT_OK(kill(mount.pid, signals[i]));
		mount_finish(&mount);
		EXPECT_ERRNO(ENOTCONN, write(fd, "x", 1));
		EXPECT_ERRNO(ENOENT, access(th_format("%s.socket", mount.root), F_OK));
	}
}

static int write_until_it_fails(int id)
{
	int err;

	while (!(err = file_make(th_format("dev0/%d", id), MIB(5), id + 1)))
		;
	return err;
}

MOUNT_TEST(sigterm_in_the_middle_of_swapping, "size=8M")
{
	pid_t writers[4];

	for (int id = 0; id < 4; id++)
		writers[id] = IN_CHILD(write_until_it_fails(id));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "swap_out_bytes") > MIB(16)));
	mount_stop(mount);
	for (int id = 0; id < 4; id++)
		EXPECT_NE(ENOSPC, child_result(writers[id]));
}

MOUNT_TEST(successor_clears_away_a_dead_mount, "size=16M")
{
	populate();
	ASSERT_OK(kill(mount->pid, SIGKILL));
	EXPECT_EQ(128 + SIGKILL, child_result(mount->pid));
	EXPECT_TRUE(mount_present(mount));
	mount_start(mount, "size=16M");
	EXPECT_EQ(0, dir_count("dev0"));
	EXPECT_EQ(0, file_make("dev0/a", 100, 1));
}

TEST(sigterm_with_a_file_kept_for_the_kernel)
{
	struct mount mount = { 0 };

	/* So that a use of freed memory is fatal without a sanitizer too. */
	setenv("GLIBC_TUNABLES", "glibc.malloc.perturb=85:glibc.malloc.tcache_count=0", 1);
	mount_start(&mount, "size=8M");
	ASSERT_OK(mkdir("dev0/d", 0700));
	ASSERT_EQ(0, file_make("dev0/d/a", 100, 1));
	mount_look_up_again("dev0/d/a");
	mount_stop(&mount);
}

TEST_HARNESS_MAIN
