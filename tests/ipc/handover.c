// SPDX-License-Identifier: Apache-2.0
/* What becomes of requests in flight when one daemon follows another. It also runs in the guest. */
#include <dirent.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#include "include/supervisor.h"
#include "tests/ipc/rig.h"

#define SUPERVISE "supervise,max_crashes=1000"
#define FULL SUPERVISE ",size=2M,swap=0,wait=3600"

static int ask_for_restart(void)
{
	const struct gm_sv_header request = { GM_SV_VERSION, .type = GM_SV_RESTART };
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);

	ASSERT_EQ(1, sscanf(strstr(text_read("sys/daemon"), "private_socket"), "%*s %107s",
			    address.sun_path));
	ASSERT_OK(connect(fd, (struct sockaddr *)&address, sizeof(address)));
	ASSERT_OK(write(fd, &request, sizeof(request)));
	return fd;
}

/* Return: NULL, or why it was refused. */
static const char *try_restart(void)
{
	struct {
		struct gm_sv_header header;
		char text[1024];
	} answer = { 0 };
	int fd = ask_for_restart();

	ASSERT_OK(read(fd, &answer, sizeof(answer) - 1));
	close(fd);
	return answer.header.type == GM_SV_SERVING ? NULL : th_format("%s", answer.text);
}

static void restart(void)
{
	int64_t restarts = mount_daemon_figure("restarts");

	ASSERT_STREQ("", try_restart() ?: "");
	ASSERT_EQ(restarts + 1, mount_daemon_figure("restarts"));
}

/* Whether a thread of the daemon is in a wait that no signal ends. */
static bool is_stuck(pid_t daemon)
{
	DIR *threads = opendir(th_format("/proc/%d/task", daemon));
	bool stuck = false;

	ASSERT_TRUE(threads);
	for (struct dirent *entry; !stuck && (entry = readdir(threads));)
		stuck = is_in_state((pid_t)strtol(entry->d_name, NULL, 10), ") D ");
	closedir(threads);
	return stuck;
}

static pid_t daemon_pid(void)
{
	return (pid_t)mount_daemon_figure("pid");
}

MOUNT_TEST(small_and_large_writes_go_on_waiting_for_room, FULL)
{
	pid_t small, large;

	ASSERT_EQ(0, file_make("dev0/hoard", MIB(2), 1));
	small = IN_CHILD(file_make("dev0/small", 100, 2));
	large = IN_CHILD(file_make("dev0/large", KIB(100), 3));
	for (int round = 0; round < 4; round++) {
		ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == 2));
		(round % 2 ? mount_crash : restart)();
	}
	ASSERT_OK(unlink("dev0/hoard"));
	EXPECT_EQ(0, child_result(small));
	EXPECT_EQ(0, child_result(large));
	EXPECT_TRUE(file_holds("dev0/small", 100, 2));
	EXPECT_TRUE(file_holds("dev0/large", KIB(100), 3));
}

MOUNT_TEST(a_request_that_came_again_can_be_interrupted, FULL)
{
	pid_t writer;

	ASSERT_EQ(0, file_make("dev0/hoard", MIB(2), 1));
	writer = IN_CHILD(file_make("dev0/a", 100, 2));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters")));
	restart();
	ASSERT_OK(kill(writer, SIGKILL));
	EXPECT_EQ(128 + SIGKILL, child_result(writer));
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "waiters")));
}

DOOR_TEST(a_control_descriptor_and_its_poller_go_on, SUPERVISE ",size=8M")
{
	uint64_t handle = temp_new(ctl, 100);
	struct pollfd events = { file_open("sys/events", O_RDONLY), POLLIN, 0 };
	char line[4096];
	pid_t poller;

	while (read(events.fd, line, sizeof(line)) > 0)
		;
	poller = IN_CHILD(poll(&events, 1, -1) != 1 || events.revents != POLLIN);
	restart();
	mount_crash();
	EXPECT_EQ(100, handle_stat(ctl, handle).size);
	ASSERT_EQ(0, file_make("dev0/a", 1, 1));
	EXPECT_EQ(0, child_result(poller));
}

/* Return: the first errno, or 0 once the file "stop" exists. */
static int churn(const char *path, size_t size, bool may_fail)
{
	int err = 0;

	for (unsigned int seed = 1; !err && !exists("dev0/stop"); seed++) {
		err = file_make(path, size, seed);
		if (!err && !file_holds(path, size, seed))
			err = EILSEQ;
		if (!err || (may_fail && err == EIO))
			err = ERRNO_OF(unlink(path));
	}
	return err;
}

static void churn_through(void (*change)(void), bool may_fail)
{
	pid_t small = IN_CHILD(churn("dev0/small", 500, may_fail));
	pid_t large = IN_CHILD(churn("dev0/large", MIB(3), may_fail));

	for (int round = 0; round < 6; round++) {
		usleep(20000 + 1700 * round);
		change();
	}
	ASSERT_EQ(0, file_make("dev0/stop", 0, 0));
	EXPECT_EQ(0, child_result(small));
	EXPECT_EQ(0, child_result(large));
}

MOUNT_TEST(restarts_fail_no_call, SUPERVISE ",size=16M")
{
	churn_through(restart, false);
}

/* A write that was not synced may be reported as lost. */
MOUNT_TEST(crashes_hang_no_call, SUPERVISE ",size=16M")
{
	churn_through(mount_crash, true);
}

static int read_until_stopped(int fd, size_t at, size_t size)
{
	static _Alignas(4096) char data[MIB(1)];

	for (; !exists("dev0/stop"); at = (at + sizeof(data)) % size)
		if (pread(fd, data, sizeof(data), (off_t)at) != sizeof(data))
			return errno ?: ERANGE;
	return 0;
}

/* Each daemon has still to fault in the staging that it answers from. */
MOUNT_TEST(crashes_fail_no_read_of_swapped_data,
	   th_format(SUPERVISE ",size=32M,swap_dir=%s", th_scratch()))
{
	pid_t readers[4];

	ASSERT_EQ(0, file_make("dev0/a", MIB(32), 1));
	ASSERT_EQ(0, attr_set("dev0/a", "state", "swapped"));
	for (size_t i = 0; i < ARRAY_SIZE(readers); i++)
		readers[i] = IN_CHILD(read_until_stopped(file_open("dev0/a", O_RDONLY | O_DIRECT),
							 i * MIB(8), MIB(32)));
	for (int round = 0; round < 20; round++) {
		usleep(400 * round);
		mount_crash();
	}
	ASSERT_EQ(0, file_make("dev0/stop", 0, 0));
	for (size_t i = 0; i < ARRAY_SIZE(readers); i++)
		EXPECT_EQ(0, child_result(readers[i]));
}

/* As in killed.c: the daemon can then neither stop nor die until the write has been answered. */
static void make_a_thread_stick(pid_t clients[2])
{
	int ctl = file_open("sys/ctl", O_RDWR);
	uint64_t busy = temp_new(ctl, 0), idle = temp_new(ctl, 0);
	const char *path = temp_path(ctl, busy);
	pid_t daemon = daemon_pid();

	ASSERT_TRUE(exists(temp_path(ctl, idle)));
	ASSERT_EQ(0, file_make("dev0/hoard", MIB(2), 1));
	clients[0] = IN_CHILD(file_make(path, 100, 2));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters")));
	clients[1] = IN_CHILD(ERRNO_OF(unlink(path)));
	ASSERT_TRUE(EVENTUALLY(is_in_state(clients[1], ") D ")));
	ASSERT_EQ(0, CALL(ctl, RELEASE, file, .handle = idle));
	ASSERT_TRUE(EVENTUALLY(is_stuck(daemon)));
}

MOUNT_TEST(a_daemon_that_is_stuck_in_the_kernel_is_replaced, FULL)
{
	for (int round = 0; round < 2; round++) {
		pid_t clients[2], daemon = daemon_pid();

		make_a_thread_stick(clients);
		(round ? mount_crash : restart)();
		ASSERT_OK(unlink("dev0/hoard"));
		EXPECT_EQ(0, child_result(clients[0]));
		EXPECT_EQ(0, child_result(clients[1]));
		EXPECT_TRUE(EVENTUALLY(kill(daemon, 0) < 0));
	}
}

MOUNT_TEST(the_death_of_the_supervisor_ends_the_mount, FULL)
{
	pid_t clients[2];
	struct statvfs st;

	restart();
	make_a_thread_stick(clients);
	ASSERT_OK(kill(mount->pid, SIGKILL));
	ASSERT_EQ(mount->pid, waitpid(mount->pid, NULL, 0));
	EXPECT_NE(0, child_result(clients[0]));
	EXPECT_NE(0, child_result(clients[1]));
	EXPECT_TRUE(EVENTUALLY(ERRNO_OF(statvfs(".", &st)) == ENOTCONN));
	mount_start(mount, SUPERVISE ",size=8M");
	EXPECT_EQ(0, mount_daemon_figure("restarts"));
}

MOUNT_TEST(a_fatal_driver_error_gets_a_new_context, SUPERVISE ",size=16M")
{
	struct gm_emu_control *emu = mount_emulator(mount);
	int fd;

	ASSERT_EQ(0, file_make("dev0/a", MIB(3), 1));
	fd = file_open("dev0/b", O_WRONLY | O_CREAT);
	gm_emu_fail(emu, GM_EMU_COPY, 1, CUDA_ERROR_ILLEGAL_ADDRESS);
	EXPECT_EQ(EIO, close_after(fd, pattern_write(fd, 0, 100, 2) ?: ERRNO_OF(fsync(fd))));
	ASSERT_TRUE(EVENTUALLY(mount_daemon_figure("restarts") == 1));
	EXPECT_STREQ("ok", mount_info(0, "status"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(3), 1));
	EXPECT_EQ(0, file_make("dev0/c", MIB(3), 3));
	EXPECT_TRUE(file_holds("dev0/c", MIB(3), 3));
}

TEST(memory_that_dies_goes_through_staging_or_the_restart_is_refused)
{
	static struct mount mount;
	const char *why;
	int wire;

	mount_emulator(&mount);
	setenv("GPUMEM_EMU_OUTLIVES", "0", 1);
	mount_start(&mount, SUPERVISE ",size=16M,swap=2M");
	EXPECT_STREQ("swapped", mount_info(0, "survives"));
	ASSERT_EQ(0, file_make("dev0/a", MIB(6), 1));
	ASSERT_TRUE(why = try_restart());
	EXPECT_TRUE(strstr(why, "staging is too small"));

	ASSERT_EQ(0, text_write("sys/options", "swap=16M"));
	wire = wire_open();
	wire_attach(wire, "dev0/a", false);
	ASSERT_TRUE(why = try_restart());
	EXPECT_TRUE(strstr(why, "attached"));
	EXPECT_EQ(0, mount_daemon_figure("restarts"));

	close(wire);
	ASSERT_TRUE(EVENTUALLY(!mount_stat(0, "pinned_bytes")));
	restart();
	EXPECT_TRUE(file_holds("dev0/a", MIB(6), 1));
	mount_stop(&mount);
}

TEST_HARNESS_MAIN
