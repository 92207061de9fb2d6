// SPDX-License-Identifier: Apache-2.0
/* Waiting for room. */
#include <signal.h>

#include "tests/fs/mount.h"

/* Takes the whole of a device of 8 MiB. */
static void hoard(void)
{
	ASSERT_EQ(0, file_make("dev0/hoard", MIB(8), 1));
	ASSERT_EQ(0, attr_set("dev0/hoard", "pin", "1"));
}

static void await_waiters(uint64_t count)
{
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == count))
	TH_LOG("%s", text_read("sys/dev0/stats"));
}

static pid_t start_waiter(void)
{
	pid_t pid = IN_CHILD(file_make("dev0/a", MIB(2), 2));

	await_waiters(1);
	return pid;
}

static void expect_served(pid_t waiter)
{
	EXPECT_EQ(0, child_result(waiter));
	EXPECT_TRUE(file_holds("dev0/a", MIB(2), 2));
}

MOUNT_TEST(ends_in_enospc, "size=8M,wait=1")
{
	double start;

	hoard();
	start = gm_now();
	EXPECT_EQ(ENOSPC, file_make("dev0/a", 1, 2));
	EXPECT_LE(0.99, gm_now() - start);
}

MOUNT_TEST(not_for_what_can_never_fit, "size=8M,wait=3600")
{
	hoard();
	EXPECT_ERRNO(EFBIG, truncate("dev0/hoard", 1LL << 50));
	EXPECT_ERRNO(ENOSPC, pwrite(file_open("dev0/hoard", O_WRONLY), "x", 1, MIB(8)));
}

MOUNT_TEST(until_an_unpin, "size=8M,wait=3600")
{
	pid_t waiter = (hoard(), start_waiter());

	ASSERT_EQ(0, attr_set("dev0/hoard", "pin", "0"));
	expect_served(waiter);
}

MOUNT_TEST(until_a_truncation, "size=8M,wait=3600")
{
	pid_t waiter = (hoard(), start_waiter());

	ASSERT_OK(truncate("dev0/hoard", MIB(6)));
	expect_served(waiter);
}

MOUNT_TEST(until_a_higher_limit, "size=8M,wait=3600")
{
	pid_t waiter = (hoard(), start_waiter());

	ASSERT_EQ(0, text_write("sys/dev0/limit", "10M"));
	expect_served(waiter);
}

static void on_signal(int number __attribute__((unused)))
{
}

static int need_room(int way)
{
	sigaction(SIGUSR1, &(struct sigaction){ .sa_handler = on_signal }, NULL);
	switch (way) {
	case 0:
		return ERRNO_OF(write(file_open("dev0/empty", O_WRONLY), "x", 1));
	case 1:
		return ERRNO_OF(truncate("dev0/empty", MIB(2)));
	case 2:
		return ERRNO_OF(fallocate(file_open("dev0/empty", O_WRONLY), 0, 0, MIB(2)));
	case 3:
		return ERRNO_OF(copy_file_range(file_open("dev0/out", O_RDONLY), NULL,
						file_open("dev0/empty", O_WRONLY), NULL, 100, 0));
	case 4:
		return attr_set("dev0/out", "state", "resident");
	default:
		return attr_set("dev0/out", "pin", "1");
	}
}

MOUNT_TEST(signals_interrupt_every_kind, "size=8M,wait=3600,threads=1")
{
	ASSERT_EQ(0, file_make("dev0/empty", 0, 2));
	ASSERT_EQ(0, file_make("dev0/out", MIB(2), 3));
	hoard();
	for (int way = 0; way < 12; way++) {
		pid_t waiter = IN_CHILD(need_room(way / 2));

		await_waiters(1);
		ASSERT_OK(kill(waiter, way % 2 ? SIGKILL : SIGUSR1));
		EXPECT_EQ(way % 2 ? 128 + SIGKILL : EINTR, child_result(waiter));
		await_waiters(0);
	}
	EXPECT_TRUE(file_holds("dev0/empty", 0, 2));
	EXPECT_STREQ("0", attr_get("dev0/out", "pin"));
}

/* The kernel interrupts the request, though the program will see no signal. */
static void stop_and_continue(pid_t waiter, int stop)
{
	ASSERT_OK(kill(waiter, stop));
	usleep(150000);
	ASSERT_OK(kill(waiter, SIGCONT));
	usleep(150000);
	ASSERT_EQ(1, mount_stat(0, "waiters"));
}

MOUNT_TEST(stop_and_continue_do_not_interrupt, "size=8M,wait=3600")
{
	pid_t waiter;

	hoard();
	waiter = IN_CHILD(ERRNO_OF(write(file_open("dev0/a", O_WRONLY | O_CREAT), "x", 1)));
	await_waiters(1);
	stop_and_continue(waiter, SIGSTOP);
	stop_and_continue(waiter, SIGTSTP);
	ASSERT_OK(unlink("dev0/hoard"));
	EXPECT_EQ(0, child_result(waiter));
	EXPECT_STREQ("x", text_read("dev0/a"));
}

/* The kernel sends no second interrupt. */
MOUNT_TEST(signals_interrupt_after_a_stop, "size=8M,wait=3600")
{
	const int signals[] = { SIGUSR1, SIGTERM, SIGKILL };

	ASSERT_EQ(0, file_make("dev0/empty", 0, 2));
	hoard();
	for (size_t i = 0; i < ARRAY_SIZE(signals); i++) {
		pid_t waiter = IN_CHILD(need_room(0));

		await_waiters(1);
		stop_and_continue(waiter, SIGSTOP);
		ASSERT_OK(kill(waiter, signals[i]));
		EXPECT_EQ(i ? 128 + signals[i] : EINTR, child_result(waiter));
	}
}

MOUNT_TEST(a_stop_signal_with_a_handler_interrupts, "size=8M,wait=3600")
{
	pid_t waiter;

	ASSERT_EQ(0, file_make("dev0/empty", 0, 2));
	hoard();
	sigaction(SIGTSTP, &(struct sigaction){ .sa_handler = on_signal }, NULL);
	waiter = IN_CHILD(need_room(0));
	await_waiters(1);
	ASSERT_OK(kill(waiter, SIGTSTP));
	EXPECT_EQ(EINTR, child_result(waiter));
}

MOUNT_TEST(many_waiters_block_nobody, "size=8M,swap=0,wait=3600,threads=2")
{
	pid_t waiters[64];

	hoard();
	for (int i = 0; i < 64; i++)
		waiters[i] = IN_CHILD(file_make(th_format("dev0/%d", i), 50000, i + 2));
	await_waiters(64);
	EXPECT_EQ(65, dir_count("dev0"));
	EXPECT_EQ(0, file_stat("dev0/0").st_size);
	EXPECT_STREQ("resident", attr_get("dev0/0", "state"));
	EXPECT_TRUE(file_holds("dev0/0", 0, 2));
	EXPECT_EQ(0, file_statvfs("dev0").f_bavail);
	EXPECT_TRUE(file_holds("dev0/hoard", MIB(8), 1));
	ASSERT_OK(unlink("dev0/hoard"));
	for (int i = 0; i < 64; i++) {
		EXPECT_EQ(0, child_result(waiters[i]));
		EXPECT_TRUE(file_holds(th_format("dev0/%d", i), 50000, i + 2));
	}
}

MOUNT_TEST(threads_that_waited_end, "size=8M,swap=0,wait=3600,threads=2")
{
	pid_t waiters[32];
	uint64_t before;

	hoard();
	before = mount_daemon_status(mount, "Threads:");
	for (int i = 0; i < 32; i++)
		waiters[i] = IN_CHILD(file_make(th_format("dev0/%d", i), 50000, i + 2));
	await_waiters(32);
	EXPECT_LE(before + 16, mount_daemon_status(mount, "Threads:"));
	ASSERT_OK(unlink("dev0/hoard"));
	for (int i = 0; i < 32; i++)
		EXPECT_EQ(0, child_result(waiters[i]));
	EXPECT_TRUE(EVENTUALLY(mount_daemon_status(mount, "Threads:") <= before));
	EXPECT_TRUE(file_holds("dev0/0", 50000, 2));
}

MOUNT_TEST(waiting_file_can_be_read, "size=8M,swap=0,wait=3600")
{
	pid_t waiter;

	ASSERT_EQ(0, file_make("dev0/a", MIB(4), 1));
	ASSERT_EQ(0, file_make("dev0/b", MIB(4), 2));
	waiter = IN_CHILD(pattern_write(file_open("dev0/a", O_WRONLY), MIB(4), 100, 1));
	await_waiters(1);
	EXPECT_TRUE(file_holds("dev0/a", MIB(4), 1));
	ASSERT_OK(unlink("dev0/b"));
	EXPECT_EQ(0, child_result(waiter));
}

MOUNT_TEST(stopping_fails_the_waiters, "size=8M,wait=3600")
{
	pid_t waiter = (hoard(), start_waiter());

	mount_stop(mount);
	EXPECT_NE(0, child_result(waiter));
}

TEST_HARNESS_MAIN
