// SPDX-License-Identifier: Apache-2.0
/* The three kinds of advisory lock. */
#include <signal.h>
#include <sys/file.h>

#include "tests/fs/mount.h"

static int lock(int fd, int command, short type, off_t start, off_t length)
{
	struct flock range = { .l_type = type, .l_start = start, .l_len = length };

	return ERRNO_OF(fcntl(fd, command, &range));
}

static int lock_elsewhere(int fd, short type, off_t start, off_t length)
{
	return child_result(IN_CHILD(lock(fd, F_SETLK, type, start, length)));
}

MOUNT_TEST(whole_file, "size=8M")
{
	int first = file_open("dev0/a", O_RDWR | O_CREAT), second;

	ASSERT_OK(link("dev0/a", "dev0/b"));
	second = file_open("dev0/b", O_RDWR);
	EXPECT_OK(flock(first, LOCK_SH));
	EXPECT_OK(flock(second, LOCK_SH | LOCK_NB));
	EXPECT_ERRNO(EWOULDBLOCK, flock(second, LOCK_EX | LOCK_NB));
	close(first);
	EXPECT_OK(flock(second, LOCK_EX));
}

MOUNT_TEST(ranges_of_a_process, "size=8M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);

	ASSERT_EQ(0, lock(fd, F_SETLK, F_WRLCK, 0, 100));
	ASSERT_EQ(0, lock(fd, F_SETLK, F_RDLCK, 100, 100));
	EXPECT_EQ(EAGAIN, lock_elsewhere(fd, F_RDLCK, 99, 1));
	EXPECT_EQ(0, lock_elsewhere(fd, F_RDLCK, 100, 1));
	EXPECT_EQ(EAGAIN, lock_elsewhere(fd, F_WRLCK, 199, 0));
	EXPECT_EQ(0, lock_elsewhere(fd, F_WRLCK, 200, 0));
	close(file_open("dev0/a", O_RDONLY));
	EXPECT_EQ(0, lock_elsewhere(fd, F_WRLCK, 0, 0));
}

MOUNT_TEST(ranges_of_a_description, "size=8M")
{
	int first = file_open("dev0/a", O_RDWR | O_CREAT), second = file_open("dev0/a", O_RDWR);
	struct flock asked = { .l_type = F_WRLCK };

	ASSERT_EQ(0, lock(first, F_OFD_SETLK, F_WRLCK, 10, 20));
	EXPECT_EQ(EAGAIN, lock(second, F_OFD_SETLK, F_WRLCK, 0, 0));
	ASSERT_OK(fcntl(second, F_OFD_GETLK, &asked));
	EXPECT_EQ(10, asked.l_start);
	EXPECT_EQ(20, asked.l_len);
}

MOUNT_TEST(waiter_gets_the_lock_of_a_dead_process, "size=8M,threads=1")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);
	pid_t holder = IN_CHILD(lock(fd, F_SETLKW, F_WRLCK, 0, 0) ?: pause()), waiter;

	ASSERT_TRUE(EVENTUALLY(lock_elsewhere(fd, F_WRLCK, 0, 0) == EAGAIN));
	waiter = IN_CHILD(lock(fd, F_SETLKW, F_WRLCK, 0, 0));
	EXPECT_EQ(0, file_make("dev0/b", 100, 1));
	ASSERT_OK(kill(holder, SIGKILL));
	EXPECT_EQ(128 + SIGKILL, child_result(holder));
	EXPECT_EQ(0, child_result(waiter));
}

TEST_HARNESS_MAIN
