// SPDX-License-Identifier: Apache-2.0
/* Names: directories, links, special files, renaming, and the fixed part of the tree. */
#include <dirent.h>
#include <limits.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/sysmacros.h>
#include <sys/un.h>

#include "tests/fs/mount.h"

static int rename_with(const char *from, const char *to, unsigned int flags)
{
	return renameat2(AT_FDCWD, from, AT_FDCWD, to, flags);
}

static char *repeat(char c, size_t count)
{
	return memset(th_format("%*s", (int)count, ""), c, count);
}

MOUNT_TEST(directories, "size=8M")
{
	EXPECT_EQ(0, dir_count("dev0"));
	ASSERT_OK(mkdir("dev0/d", 0700));
	ASSERT_OK(mkdir("dev0/d/e", 0700));
	ASSERT_EQ(0, file_make("dev0/d/f", 10, 1));
	EXPECT_EQ(S_IFDIR | 0700, file_stat("dev0/d").st_mode);
	EXPECT_EQ(3, file_stat("dev0/d").st_nlink);
	EXPECT_ERRNO(EEXIST, mkdir("dev0/d", 0700));
	EXPECT_ERRNO(EEXIST, open("dev0/d/f", O_CREAT | O_EXCL, 0600));
	EXPECT_ERRNO(ENOENT, mkdir("dev0/none/e", 0700));
	EXPECT_ERRNO(ENOTDIR, mkdir("dev0/d/f/e", 0700));
	EXPECT_ERRNO(ENOTEMPTY, rmdir("dev0/d"));
	EXPECT_ERRNO(ENOTDIR, rmdir("dev0/d/f"));
	EXPECT_ERRNO(EISDIR, unlink("dev0/d/e"));
	EXPECT_OK(rmdir("dev0/d/e"));
	EXPECT_EQ(2, file_stat("dev0/d").st_nlink);
	EXPECT_OK(unlink("dev0/d/f"));
	EXPECT_OK(rmdir("dev0/d"));
	EXPECT_ERRNO(ENOENT, access("dev0/d", F_OK));
}

MOUNT_TEST(removed_directory_takes_no_names, "size=8M")
{
	struct stat st;
	int dir;

	ASSERT_OK(mkdir("dev0/d", 0700));
	dir = file_open("dev0/d", O_DIRECTORY);
	ASSERT_OK(rmdir("dev0/d"));
	ASSERT_OK(fstat(dir, &st));
	EXPECT_EQ(0, st.st_nlink);
	EXPECT_ERRNO(ENOENT, openat(dir, "f", O_CREAT, 0600));
	EXPECT_ERRNO(ENOENT, mkdirat(dir, "e", 0700));
}

MOUNT_TEST(any_bytes_make_a_name, "size=8M")
{
	const char *names[] = { "sys", "a b\n\t\"\\", "\xff\xfe", "%s%n", repeat('x', NAME_MAX) };
	const char *too_long = th_format("dev0/%s", repeat('x', NAME_MAX + 1));

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%s", names[i]), 100, i + 1));
	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		EXPECT_TRUE(file_holds(th_format("dev0/%s", names[i]), 100, i + 1));
	EXPECT_EQ(ARRAY_SIZE(names), dir_count("dev0"));
	EXPECT_EQ(NAME_MAX, file_statvfs("dev0").f_namemax);
	EXPECT_ERRNO(ENAMETOOLONG, access(too_long, F_OK));
	EXPECT_ERRNO(ENAMETOOLONG, mkdir(too_long, 0700));
	EXPECT_ERRNO(ENAMETOOLONG, rename("dev0/sys", too_long));
}

/* Far deeper than a path can say, and left for the daemon to free at its end. */
MOUNT_TEST(deep_tree, "size=8M")
{
	int fd;

	ASSERT_OK(chdir("dev0"));
	for (int i = 0; i < 3000; i++) {
		ASSERT_OK(mkdir("deeper", 0700));
		ASSERT_OK(chdir("deeper"));
	}
	ASSERT_EQ(0, file_make("f", 100, 1));
	fd = file_open("f", O_RDONLY);
	ASSERT_OK(chdir(mount->root));
	EXPECT_EQ(1, mount_stat(0, "files"));
	EXPECT_TRUE(pattern_matches(fd, 0, 100, 1));
}

MOUNT_TEST(hard_links_share_one_allocation, "size=8M")
{
	ASSERT_EQ(0, file_make("dev0/a", 5000, 1));
	ASSERT_OK(link("dev0/a", "dev0/b"));
	EXPECT_ERRNO(EEXIST, link("dev0/a", "dev0/b"));
	EXPECT_EQ(2, file_stat("dev0/a").st_nlink);
	EXPECT_EQ(file_stat("dev0/a").st_ino, file_stat("dev0/b").st_ino);
	EXPECT_STREQ(attr_get("dev0/a", "handle"), attr_get("dev0/b", "handle"));
	EXPECT_EQ(1, mount_stat(0, "files"));
	EXPECT_OK(rename("dev0/a", "dev0/b"));
	EXPECT_EQ(2, dir_count("dev0"));
	ASSERT_OK(unlink("dev0/a"));
	EXPECT_EQ(1, file_stat("dev0/b").st_nlink);
	EXPECT_TRUE(file_holds("dev0/b", 5000, 1));
	EXPECT_EQ(0, mount_stat(0, "deleted_bytes"));
}

MOUNT_TEST(symbolic_links, "size=8M")
{
	const char *longest = repeat('y', PATH_MAX - 1);
	char target[PATH_MAX] = "";

	ASSERT_EQ(0, file_make("dev0/a", 100, 1));
	ASSERT_OK(symlink("a", "dev0/short"));
	ASSERT_OK(symlink(longest, "dev0/long"));
	EXPECT_TRUE(file_holds("dev0/short", 100, 1));
	EXPECT_EQ(S_IFLNK | 0777, file_stat("dev0/short").st_mode);
	EXPECT_EQ(1, file_stat("dev0/short").st_size);
	EXPECT_EQ(PATH_MAX - 1, readlink("dev0/long", target, sizeof(target) - 1));
	EXPECT_STREQ(longest, target);
	EXPECT_OK(link("dev0/short", "dev0/second"));
	EXPECT_EQ(2, file_stat("dev0/short").st_nlink);
}

MOUNT_TEST(special_files, "size=8M")
{
	struct sockaddr_un address = { AF_UNIX, "dev0/socket" };
	char byte = 0;
	int fd;

	ASSERT_OK(mkfifo("dev0/fifo", 0600));
	fd = file_open("dev0/fifo", O_RDWR);
	EXPECT_EQ(1, write(fd, "x", 1));
	EXPECT_EQ(1, read(fd, &byte, 1));
	EXPECT_EQ('x', byte);
	ASSERT_OK(bind(socket(AF_UNIX, SOCK_STREAM, 0), (void *)&address, sizeof(address)));
	EXPECT_TRUE(S_ISSOCK(file_stat("dev0/socket").st_mode));
	EXPECT_EQ(0, mount_stat(0, "files"));

	ASSERT_OK(mknod("dev0/plain", S_IFREG | 0600, 0));
	EXPECT_EQ(0, file_make("dev0/plain", 100, 1));
	if (!mknod("dev0/node", S_IFCHR | 0600, makedev(240, 70000)))
		EXPECT_EQ(makedev(240, 70000), file_stat("dev0/node").st_rdev);
	else
		EXPECT_TRUE(errno == EPERM && geteuid());
}

MOUNT_TEST(rename_replaces, "size=8M")
{
	int old;

	ASSERT_EQ(0, file_make("dev0/a", 100, 1));
	ASSERT_EQ(0, file_make("dev0/b", 200, 2));
	old = file_open("dev0/b", O_RDONLY);
	EXPECT_ERRNO(EEXIST, rename_with("dev0/a", "dev0/b", RENAME_NOREPLACE));
	ASSERT_OK(rename("dev0/a", "dev0/b"));
	EXPECT_TRUE(file_holds("dev0/b", 100, 1));
	EXPECT_TRUE(pattern_matches(old, 0, 200, 2));
	close(old);
	EXPECT_TRUE(EVENTUALLY(mount_stat(0, "files") == 1));
	EXPECT_OK(rename_with("dev0/b", "dev0/c", RENAME_NOREPLACE));
	EXPECT_ERRNO(EINVAL, rename_with("dev0/c", "dev0/d", RENAME_WHITEOUT));
	EXPECT_TRUE(file_holds("dev0/c", 100, 1));
	EXPECT_EQ(1, dir_count("dev0"));
}

static ino_t parent_entry(const char *path)
{
	DIR *dir = opendir(path);
	const struct dirent *entry;
	ino_t parent = 0;

	ASSERT_TRUE(dir);
	while ((entry = readdir(dir)))
		if (!strcmp(entry->d_name, ".."))
			parent = entry->d_ino;
	closedir(dir);
	return parent;
}

MOUNT_TEST(rename_directories, "size=8M")
{
	ASSERT_OK(chdir("dev0"));
	ASSERT_FALSE(mkdir("a", 0700) || mkdir("a/x", 0700));
	ASSERT_FALSE(mkdir("b", 0700) || mkdir("b/y", 0700));
	ASSERT_EQ(0, file_make("f", 100, 1));
	EXPECT_ERRNO(ENOTEMPTY, rename("a", "b"));
	EXPECT_ERRNO(EINVAL, rename("a", "a/x/a"));
	EXPECT_ERRNO(ENOTDIR, rename("a", "f"));
	EXPECT_ERRNO(EISDIR, rename("f", "b/y"));
	ASSERT_OK(rename("a/x", "b/y"));
	EXPECT_EQ(2, file_stat("a").st_nlink);
	EXPECT_EQ(3, file_stat("b").st_nlink);
	EXPECT_EQ(file_stat("b").st_ino, parent_entry("b/y"));
}

MOUNT_TEST(rename_exchanges, "size=8M")
{
	ASSERT_OK(chdir("dev0"));
	ASSERT_FALSE(mkdir("a", 0700) || mkdir("b", 0700) || mkdir("b/y", 0700));
	ASSERT_EQ(0, file_make("a/x", 100, 1));
	EXPECT_ERRNO(ENOENT, rename_with("a/x", "b/none", RENAME_EXCHANGE));
	ASSERT_OK(rename_with("a/x", "b/y", RENAME_EXCHANGE));
	EXPECT_TRUE(file_holds("b/y", 100, 1));
	EXPECT_EQ(3, file_stat("a").st_nlink);
	EXPECT_EQ(2, file_stat("b").st_nlink);
	EXPECT_EQ(file_stat("a").st_ino, parent_entry("a/x"));
}

/* `rm -r` removes what it has read and then reads on. */
MOUNT_TEST(listing_survives_removal, "size=8M")
{
	enum {
		COUNT = 1500
	};
	unsigned char seen[COUNT] = { 0 };
	const struct dirent *entry;
	DIR *dir;

	for (int i = 0; i < COUNT; i++)
		ASSERT_OK(mknod(th_format("dev0/%040d", i), S_IFREG | 0600, 0));
	dir = opendir("dev0");
	ASSERT_TRUE(dir);
	while ((entry = readdir(dir))) {
		if (entry->d_name[0] == '.')
			continue;
		EXPECT_EQ(DT_REG, entry->d_type);
		seen[strtol(entry->d_name, NULL, 10)]++;
		ASSERT_OK(unlinkat(dirfd(dir), entry->d_name, 0));
	}
	closedir(dir);
	for (int i = 0; i < COUNT; i++)
		ASSERT_EQ(1, seen[i]) TH_LOG("for entry %d", i);
	EXPECT_EQ(0, dir_count("dev0"));
}

MOUNT_TEST(listing_seeks_and_rewinds, "size=8M")
{
	const struct dirent *entry;
	const char *next;
	int count = 0;
	long place;
	DIR *dir;

	for (int i = 0; i < 10; i++)
		ASSERT_OK(mkdir(th_format("dev0/%d", i), 0700));
	dir = opendir("dev0");
	ASSERT_TRUE(dir);
	for (int i = 0; i < 5; i++)
		ASSERT_TRUE(readdir(dir));
	place = telldir(dir);
	ASSERT_TRUE(entry = readdir(dir));
	next = th_format("%s", entry->d_name);
	seekdir(dir, place);
	ASSERT_TRUE(entry = readdir(dir));
	EXPECT_STREQ(next, entry->d_name);

	ASSERT_OK(mkdir("dev0/late", 0700));
	rewinddir(dir);
	while (readdir(dir))
		count++;
	EXPECT_EQ(13, count);
	closedir(dir);
}

static bool refused(int result)
{
	return result < 0 && (errno == EPERM || errno == EACCES);
}

MOUNT_TEST(fixed_tree_cannot_be_changed, "size=8M")
{
	ASSERT_EQ(0, file_make("dev0/a", 100, 1));
	EXPECT_TRUE(refused(open("a", O_CREAT | O_WRONLY, 0600)));
	EXPECT_TRUE(refused(open("sys/dev0/a", O_CREAT | O_WRONLY, 0600)));
	EXPECT_TRUE(refused(open("sys/dev0/stats", O_WRONLY | O_TRUNC)));
	EXPECT_TRUE(refused(mkdir("dev9", 0700)));
	EXPECT_TRUE(refused(symlink("dev0", "link")));
	EXPECT_TRUE(refused(rmdir("dev0")));
	EXPECT_TRUE(refused(rename("dev0", "dev9")));
	EXPECT_TRUE(refused(unlink("sys/dev0/stats")));
	EXPECT_NE(0, rename("dev0/a", "a"));
	EXPECT_NE(0, rename("dev0/a", "sys/dev0/stats"));
	EXPECT_NE(0, rename("sys/dev0/stats", "dev0/b"));
	EXPECT_NE(0, rename_with("dev0/a", "sys/dev0/info", RENAME_EXCHANGE));
	EXPECT_NE(0, link("sys/dev0/stats", "dev0/b"));
	EXPECT_NE(0, link("dev0/a", "sys/a"));
	EXPECT_TRUE(file_holds("dev0/a", 100, 1));
	EXPECT_EQ(1, mount_stat(0, "files"));
	EXPECT_EQ(1, dir_count("dev0"));
}

MOUNT_TEST(names_do_not_cross_devices, "split=8M:8M")
{
	ASSERT_EQ(0, file_make("dev0/a", 100, 1));
	ASSERT_EQ(0, file_make("dev1/b", 100, 2));
	ASSERT_OK(mkdir("dev0/d", 0700));
	EXPECT_ERRNO(EXDEV, rename("dev0/a", "dev1/a"));
	EXPECT_ERRNO(EXDEV, rename("dev0/d", "dev1/d"));
	EXPECT_ERRNO(EXDEV, link("dev0/a", "dev1/a"));
	EXPECT_ERRNO(EXDEV, rename_with("dev0/a", "dev1/b", RENAME_EXCHANGE));
	EXPECT_NE(file_stat("dev0/a").st_ino, file_stat("dev1/b").st_ino);
}

TEST_HARNESS_MAIN
