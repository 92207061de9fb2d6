// SPDX-License-Identifier: Apache-2.0
/* Modes, owners and times. */
#include <grp.h>
#include <stdio.h>

#include "tests/fs/mount.h"

#define OWNER 60001
#define OTHER 60002
#define LONG_AGO 1000

static void age(const char *path)
{
	const struct timespec times[] = { { LONG_AGO, 0 }, { LONG_AGO, 0 } };

	ASSERT_OK(utimensat(AT_FDCWD, path, times, 0));
}

/* Whether mtime has moved since age(), which is then done again. */
static bool modified(const char *path)
{
	bool moved = file_stat(path).st_mtime != LONG_AGO;

	age(path);
	return moved;
}

MOUNT_TEST(modes, "size=8M")
{
	umask(027);
	ASSERT_OK(open("dev0/a", O_CREAT, 0666));
	ASSERT_OK(mkdir("dev0/d", 0777));
	EXPECT_EQ(S_IFREG | 0640, file_stat("dev0/a").st_mode);
	EXPECT_EQ(S_IFDIR | 0750, file_stat("dev0/d").st_mode);
	EXPECT_EQ(geteuid(), file_stat("dev0/a").st_uid);
	EXPECT_EQ(getegid(), file_stat("dev0/a").st_gid);
	ASSERT_OK(chmod("dev0/a", 07123));
	EXPECT_EQ(S_IFREG | 07123, file_stat("dev0/a").st_mode);
}

MOUNT_TEST(read_only_file_is_written_by_its_creator, "size=8M")
{
	int fd = open("dev0/a", O_CREAT | O_WRONLY, 0444);

	ASSERT_OK(fd);
	EXPECT_EQ(0, pattern_write(fd, 0, 200, 1));
	EXPECT_OK(ftruncate(fd, 100));
	EXPECT_TRUE(file_holds("dev0/a", 100, 1));
}

MOUNT_TEST(root_serves_every_user, "size=8M")
{
	need_root();
	EXPECT_EQ(S_IFDIR | 01777, file_stat("dev0").st_mode);
	ASSERT_EQ(0, AS_USER(OWNER, file_make("dev0/a", 100, 1)));
	ASSERT_OK(chmod("dev0/a", 0644));
	EXPECT_EQ(OWNER, file_stat("dev0/a").st_uid);
	EXPECT_EQ(OWNER, file_stat("dev0/a").st_gid);
	EXPECT_TRUE(AS_USER(OTHER, file_holds("dev0/a", 100, 1)));
	EXPECT_EQ(1, AS_USER(OTHER, mount_stat(0, "files")));
	EXPECT_EQ(EACCES, AS_USER(OTHER, file_make("dev0/a", 1, 2)));
	EXPECT_EQ(EACCES, AS_USER(OTHER, ERRNO_OF(truncate("dev0/a", 0))));
	EXPECT_EQ(EACCES, AS_USER(OTHER, attr_set("dev0/a", "pin", "1")));
	EXPECT_EQ(EACCES, AS_USER(OTHER, attr_set("dev0/a", "state", "swapped")));
	EXPECT_EQ(EPERM, AS_USER(OTHER, attr_set("dev0", "pin", "1")));
	EXPECT_EQ(EPERM, AS_USER(OTHER, ERRNO_OF(chmod("dev0/a", 0666))));
	EXPECT_EQ(EPERM, AS_USER(OTHER, ERRNO_OF(unlink("dev0/a"))));
	EXPECT_EQ(EPERM, AS_USER(OTHER, ERRNO_OF(rename("dev0/a", "dev0/b"))));
	EXPECT_EQ(EPERM, AS_USER(OWNER, ERRNO_OF(chown("dev0/a", OTHER, -1))));
	EXPECT_EQ(EACCES, AS_USER(OWNER, text_write("sys/dev0/limit", "2M")));
	ASSERT_OK(chmod("dev0/a", 0600));
	EXPECT_EQ(EACCES, AS_USER(OTHER, ERRNO_OF(open("dev0/a", O_RDONLY))));
	EXPECT_EQ(0, AS_USER(OWNER, ERRNO_OF(unlink("dev0/a"))));
}

MOUNT_TEST(one_users_open_files_lock_nobody_else_out, "size=8M,max_open=2")
{
	need_root();
	umask(0);
	file_open("dev0/a", O_RDONLY | O_CREAT);
	file_open("dev0/a", O_RDONLY);
	EXPECT_ERRNO(ENFILE, open("dev0/a", O_RDONLY));
	EXPECT_ERRNO(ENFILE, open("dev0/b", O_RDONLY | O_CREAT, 0600));
	EXPECT_ERRNO(ENOENT, access("dev0/b", F_OK));
	EXPECT_EQ(0, AS_USER(OTHER, ERRNO_OF(open("dev0/a", O_RDONLY))));
}

MOUNT_TEST(setgid_directory_hands_down_its_group, "size=8M")
{
	need_root();
	ASSERT_OK(mkdir("dev0/d", 0777));
	ASSERT_OK(chown("dev0/d", 0, OTHER));
	ASSERT_OK(chmod("dev0/d", 02777));
	ASSERT_EQ(0, AS_USER(OWNER, file_make("dev0/d/a", 0, 1)));
	ASSERT_EQ(0, AS_USER(OWNER, ERRNO_OF(mkdir("dev0/d/e", 0700))));
	EXPECT_EQ(OTHER, file_stat("dev0/d/a").st_gid);
	EXPECT_EQ(OTHER, file_stat("dev0/d/e").st_gid);
	EXPECT_EQ(S_IFDIR | 02700, file_stat("dev0/d/e").st_mode);
}

/* The permission bits as the daemon has them, past the kernel's cache. */
static unsigned int fresh_mode(const char *path)
{
	struct statx st;

	ASSERT_OK(statx(AT_FDCWD, path, AT_STATX_FORCE_SYNC, STATX_MODE, &st));
	return st.stx_mode & 07777;
}

static int change(int way)
{
	int fd = file_open("dev0/a", way ? O_WRONLY : O_WRONLY | O_TRUNC);

	switch (way) {
	case 1:
		return pattern_write(fd, 0, 10, 2);
	case 2:
		return ERRNO_OF(ftruncate(fd, 5));
	case 3:
		return ERRNO_OF(fallocate(fd, 0, 0, 1000));
	case 4:
		return ERRNO_OF(
			copy_file_range(file_open("dev0/b", O_RDONLY), NULL, fd, NULL, 10, 0));
	default:
		return 0;
	}
}

MOUNT_TEST(changes_drop_set_id_bits, "size=8M")
{
	need_root();
	umask(0);
	ASSERT_EQ(0, file_make("dev0/a", 100, 1));
	ASSERT_EQ(0, file_make("dev0/b", 100, 2));
	for (int way = 0; way < 5; way++) {
		ASSERT_OK(chmod("dev0/a", 06777));
		ASSERT_EQ(0, AS_USER(OTHER, change(way)));
		EXPECT_EQ(0777, fresh_mode("dev0/a")) TH_LOG("for way %d", way);
	}
	ASSERT_OK(chmod("dev0/a", 06777));
	ASSERT_EQ(0, change(1));
	EXPECT_EQ(06777, fresh_mode("dev0/a"));
	ASSERT_OK(chown("dev0/a", OWNER, OWNER));
	EXPECT_EQ(0777, fresh_mode("dev0/a"));
}

static int change_as_member(int way)
{
	ASSERT_OK(setgroups(1, &(gid_t){ OWNER }));
	ASSERT_OK(setgid(OTHER));
	ASSERT_OK(setuid(OTHER));
	return change(way);
}

MOUNT_TEST(only_members_keep_set_gid_without_execute, "size=8M")
{
	need_root();
	umask(0);
	ASSERT_EQ(0, file_make("dev0/a", 100, 1));
	ASSERT_EQ(0, file_make("dev0/b", 100, 2));
	ASSERT_OK(chown("dev0/a", 0, OWNER));
	for (int way = 0; way < 5; way++) {
		ASSERT_OK(chmod("dev0/a", 02666));
		ASSERT_EQ(0, change(way));
		ASSERT_EQ(0, AS_USER(OWNER, change(way)));
		ASSERT_EQ(0, child_result(IN_CHILD(change_as_member(way))));
		EXPECT_EQ(02666, fresh_mode("dev0/a")) TH_LOG("for way %d", way);
		ASSERT_EQ(0, AS_USER(OTHER, change(way)));
		EXPECT_EQ(0666, file_stat("dev0/a").st_mode & 07777) TH_LOG("for way %d", way);
		ASSERT_OK(chmod("dev0/a", 06666));
		ASSERT_EQ(0, AS_USER(OTHER, change(way)));
		EXPECT_EQ(0666, fresh_mode("dev0/a")) TH_LOG("for way %d", way);
	}
}

MOUNT_TEST(times_are_exact, "size=8M")
{
	const struct timespec both[] = { { -86400, 1 }, { 1LL << 33, 999999999 } };
	const struct timespec one[] = { { 5, 6 }, { 0, UTIME_OMIT } };
	struct stat st;

	ASSERT_EQ(0, file_make("dev0/a", 100, 1));
	ASSERT_OK(utimensat(AT_FDCWD, "dev0/a", both, 0));
	st = file_stat("dev0/a");
	EXPECT_MEMEQ(&both[0], &st.st_atim, sizeof(st.st_atim));
	ASSERT_OK(utimensat(AT_FDCWD, "dev0/a", one, 0));
	st = file_stat("dev0/a");
	EXPECT_MEMEQ(&one[0], &st.st_atim, sizeof(st.st_atim));
	EXPECT_MEMEQ(&both[1], &st.st_mtim, sizeof(st.st_mtim));
}

/* As stat(1) and Rust programs do. It makes the kernel send a request of another kind. */
MOUNT_TEST(asking_for_the_birth_time_is_answered, "size=8M")
{
	struct statx st;

	ASSERT_EQ(0, file_make("dev0/a", 100, 1));
	ASSERT_OK(statx(AT_FDCWD, "dev0/a", 0, STATX_BASIC_STATS | STATX_BTIME, &st));
	EXPECT_EQ(100, st.stx_size);
}

MOUNT_TEST(mtime_follows_contents, "size=8M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);

	ASSERT_EQ(0, file_make("dev0/b", 100, 2));
	age("dev0/a");
	ASSERT_EQ(0, pattern_write(fd, 0, 100, 1));
	EXPECT_TRUE(modified("dev0/a"));
	for (int way = 0; way < 5; way++) {
		ASSERT_EQ(0, change(way));
		EXPECT_TRUE(modified("dev0/a")) TH_LOG("for way %d", way);
	}
	EXPECT_TRUE(pattern_matches(fd, 0, 10, 2));
	EXPECT_EQ(0, attr_set("dev0/a", "state", "swapped"));
	EXPECT_EQ(0, attr_set("dev0/a", "pin", "1"));
	EXPECT_OK(chmod("dev0/a", 0600));
	EXPECT_OK(close(fd));
	EXPECT_FALSE(modified("dev0/a"));
}

MOUNT_TEST(mtime_follows_names, "size=8M")
{
	ASSERT_OK(mkdir("dev0/d", 0700));
	age("dev0/d");
	ASSERT_EQ(0, file_make("dev0/d/a", 100, 1));
	EXPECT_TRUE(modified("dev0/d"));
	ASSERT_OK(rename("dev0/d/a", "dev0/a"));
	EXPECT_TRUE(modified("dev0/d"));
	ASSERT_OK(link("dev0/a", "dev0/d/a"));
	EXPECT_TRUE(modified("dev0/d"));
	ASSERT_EQ(0, file_make("dev0/d/a", 200, 1));
	EXPECT_FALSE(modified("dev0/d"));
	ASSERT_OK(unlink("dev0/d/a"));
	EXPECT_TRUE(modified("dev0/d"));
}

/* `find -amin +60 -delete` must spare what is being read. */
MOUNT_TEST(atime_follows_reads, "size=8M")
{
	ASSERT_EQ(0, file_make("dev0/a", 100, 1));
	age("dev0/a");
	EXPECT_STREQ("resident", attr_get("dev0/a", "state"));
	EXPECT_EQ(LONG_AGO, file_stat("dev0/a").st_atime);
	EXPECT_TRUE(file_holds("dev0/a", 100, 1));
	EXPECT_LT(LONG_AGO, file_stat("dev0/a").st_atime);
}

TEST_HARNESS_MAIN
