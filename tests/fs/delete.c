// SPDX-License-Identifier: Apache-2.0
/* Removing files gives their memory back, once nobody uses them. */
#include <signal.h>
#include <stdio.h>

#include "tests/fs/mount.h"

static bool all_is_free(void)
{
	return !mount_stat(0, "files") && !mount_stat(0, "device_bytes") &&
	       !mount_stat(0, "staging_bytes") && !mount_stat(0, "deleted_bytes");
}

MOUNT_TEST(room_shows_at_once, "size=8M,swap=0")
{
	for (int i = 0; i < 50; i++) {
		/* Never opened, so that no release is on its way. */
		ASSERT_OK(mknod("dev0/a", S_IFREG | 0600, 0));
		ASSERT_OK(truncate("dev0/a", MIB(8)));
		ASSERT_EQ(0, attr_set("dev0/a", "pin", "1"));
		ASSERT_OK(unlink("dev0/a"));
		ASSERT_EQ(file_statvfs("dev0").f_blocks, file_statvfs("dev0").f_bfree);
	}
	EXPECT_TRUE(EVENTUALLY(all_is_free()));
}

/* The kernel may send the release after the unlink, and after the next file's first write. */
MOUNT_TEST(room_can_be_used_at_once, "size=2M,swap=0")
{
	for (int i = 0; i < 300; i++) {
		const char *path = th_format("dev0/%d", i);
		int fd = file_open(path, O_WRONLY | O_CREAT);

		ASSERT_OK(ftruncate(fd, MIB(2))) TH_LOG("in round %d", i);
		ASSERT_FALSE(close(fd) || unlink(path));
	}
}

MOUNT_TEST(open_file_keeps_working, "size=16M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);
	struct stat st;

	ASSERT_EQ(0, pattern_write(fd, 0, MIB(2), 1));
	ASSERT_EQ(0, attr_set("dev0/a", "pin", "1"));
	ASSERT_OK(unlink("dev0/a"));
	EXPECT_EQ(0, dir_count("dev0"));
	EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
	EXPECT_EQ(MIB(2), mount_stat(0, "deleted_bytes"));
	ASSERT_EQ(0, file_make("dev0/a", 100, 2));

	EXPECT_EQ(0, pattern_write(fd, MIB(2), MIB(2), 1));
	EXPECT_EQ(MIB(4), mount_stat(0, "deleted_bytes"));
	EXPECT_TRUE(file_holds(th_format("/proc/self/fd/%d", fd), MIB(4), 1));
	EXPECT_OK(fchmod(fd, 0600));
	ASSERT_OK(fstat(fd, &st));
	EXPECT_EQ(0, st.st_nlink);
	ASSERT_FALSE(close(fd) || unlink("dev0/a"));
	EXPECT_TRUE(EVENTUALLY(all_is_free()));
}

MOUNT_TEST(pin_lasts_until_the_last_name, "size=8M")
{
	ASSERT_EQ(0, file_make("dev0/a", MIB(2), 1));
	ASSERT_EQ(0, attr_set("dev0/a", "pin", "1"));
	ASSERT_FALSE(link("dev0/a", "dev0/b") || unlink("dev0/a"));
	EXPECT_STREQ("1", attr_get("dev0/b", "pin"));
	file_open("dev0/b", O_RDONLY);
	ASSERT_EQ(0, file_make("dev0/c", 0, 1));
	ASSERT_OK(rename("dev0/c", "dev0/b"));
	EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
}

/* O_PATH keeps the kernel's inode without opening the file. */
MOUNT_TEST(remembered_inode_holds_no_memory, "size=8M")
{
	const char *path;
	struct stat st;
	int fd;

	ASSERT_EQ(0, file_make("dev0/a", MIB(2), 1));
	path = th_format("/proc/self/fd/%d", file_open("dev0/a", O_PATH));
	ASSERT_OK(unlink("dev0/a"));
	EXPECT_TRUE(EVENTUALLY(all_is_free()));

	EXPECT_OK(stat(path, &st));
	EXPECT_NULL(attr_get(path, "handle"));
	EXPECT_NE(0, attr_set(path, "pin", "1"));
	EXPECT_NE(0, truncate(path, 100));
	fd = open(path, O_RDWR);
	EXPECT_TRUE(fd < 0 && (errno == ENOENT || errno == ESTALE));
	EXPECT_TRUE(all_is_free());
}

MOUNT_TEST(killed_holder_lets_go, "size=8M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);
	pid_t holder = IN_CHILD(pause());

	ASSERT_EQ(0, pattern_write(fd, 0, MIB(2), 1));
	ASSERT_FALSE(close(fd) || unlink("dev0/a"));
	EXPECT_EQ(MIB(2), mount_stat(0, "deleted_bytes"));
	ASSERT_OK(kill(holder, SIGKILL));
	EXPECT_EQ(128 + SIGKILL, child_result(holder));
	EXPECT_TRUE(EVENTUALLY(all_is_free()));
}

MOUNT_TEST(nameless_file_can_be_linked_in, "size=8M")
{
	int fd = open("dev0", O_TMPFILE | O_RDWR, 0600);

	/* libfuse before 3.17 has no such request. */
	if (fd < 0) {
		EXPECT_EQ(EOPNOTSUPP, errno);
		return;
	}
	ASSERT_EQ(0, pattern_write(fd, 0, 1000, 1));
	EXPECT_EQ(0, dir_count("dev0"));
	ASSERT_OK(linkat(AT_FDCWD, th_format("/proc/self/fd/%d", fd), AT_FDCWD, "dev0/a",
			 AT_SYMLINK_FOLLOW));
	close(fd);
	EXPECT_TRUE(file_holds("dev0/a", 1000, 1));
	EXPECT_EQ(0, mount_stat(0, "deleted_bytes"));
}

TEST_HARNESS_MAIN
