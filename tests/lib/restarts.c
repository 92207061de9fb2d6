// SPDX-License-Identifier: Apache-2.0
/* Lessees, those who wait for them and those who are being ended, when a daemon follows another. */
#include <sys/ioctl.h>

#include "include/gpumem_ioctl.h"
#include "tests/lib/holder.h"

#define ROOM_FOR_ONE "size=4M"

static void await_stat(const char *key, uint64_t value)
{
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, key) == value)) TH_LOG("%s", key);
}

static void finish(struct holder holder)
{
	EXPECT_EQ(0, holder_do(holder, CHECK));
	holder_quit(holder);
}

static struct holder begin_use(const char *path)
{
	struct holder holder = holder_new(LEASE, path);

	ASSERT_EQ(0, holder_do(holder, BEGIN));
	return holder;
}

static void end_awaited_use(struct holder holder)
{
	ASSERT_EQ(0, holder_result(holder));
	ASSERT_EQ(0, holder_do(holder, END));
}

/* Recalls */

SUPERVISED_TEST(a_recall_in_flight_is_answered, ROOM_FOR_ONE ",turn=0,recall=1000")
{
	struct holder waiter = holder_new(LEASE, "dev0/b"), busy = begin_use("dev0/a");

	holder_tell(waiter, BEGIN);
	for (int round = 0; round < 2; round++) {
		await_stat("recalls", 1);
		replace();
	}
	await_stat("waiters", 1);
	EXPECT_STREQ("resident", attr_get("dev0/a", "state"));
	ASSERT_EQ(0, holder_do(busy, END));
	end_awaited_use(waiter);
	finish(busy);
	finish(waiter);
}

SUPERVISED_TEST(a_stopped_lessee_keeps_its_memory_and_is_named, ROOM_FOR_ONE)
{
	struct holder stopped = begin_use("dev0/a");

	ASSERT_EQ(0, text_write("sys/options", "recall=0.05"));
	ASSERT_EQ(0, holder_do(stopped, END));
	holder_stop(stopped);
	command(1, "evict dev0/a");
	replace();
	EXPECT_SUBSTR(th_format("process %d", stopped.pid), command(1, "evict dev0/a"));
	EXPECT_EQ(HELD_SIZE, mount_stat(0, "overdue_bytes"));
	replace();
	EXPECT_STREQ("resident", attr_get("dev0/a", "state"));
	ASSERT_OK(kill(stopped.pid, SIGCONT));
	ASSERT_EQ(0, text_write("sys/options", "recall=1000"));
	command(0, "evict dev0/a");
	finish(stopped);
}

SUPERVISED_TEST(priorities_and_a_live_turn_still_count, ROOM_FOR_ONE ",turn=0")
{
	struct holder low = holder_new(LEASE, "dev0/low"), high = holder_new(LEASE, "dev0/high");
	struct holder busy = begin_use("dev0/busy");

	ASSERT_EQ(0, text_write("sys/options", "turn=600"));
	ASSERT_EQ(0, attr_set("dev0/high", "priority", "5"));
	holder_tell(low, BEGIN);
	await_stat("waiters", 1);
	replace();
	await_stat("waiters", 1);
	EXPECT_EQ(0, mount_stat(0, "recalls"));
	holder_tell(high, BEGIN);
	await_stat("recalls", 1);
	replace();
	await_stat("waiters", 2);
	ASSERT_EQ(0, holder_do(busy, END));
	ASSERT_EQ(0, holder_result(high));

	/* Now the holder has the higher priority, and so no turn that could end. */
	ASSERT_EQ(0, text_write("sys/options", "turn=0"));
	replace();
	await_stat("waiters", 1);
	EXPECT_EQ(0, mount_stat(0, "recalls"));
	ASSERT_EQ(0, holder_do(high, END));
	end_awaited_use(low);
	finish(busy);
	finish(high);
	finish(low);
}

/* Deleting */

SUPERVISED_TEST(a_deleted_program_stays_behind_later_requests, ROOM_FOR_ONE ",turn=600")
{
	struct holder program = holder_new(ALLOCATE, NULL), firm, later;

	command(0, th_format("rm -r %s", holder_dir(program)));
	later = holder_new(LEASE, "dev0/later");
	firm = holder_new(ATTACH, "dev0/firm");
	holder_tell(program, BEGIN);
	await_stat("waiters", 1);
	replace();
	await_stat("waiters", 1);
	holder_tell(later, BEGIN);
	await_stat("waiters", 2);
	holder_quit(firm);
	end_awaited_use(later);
	end_awaited_use(program);
	finish(later);
	finish(program);
}

/* The busy one must acknowledge in time on a loaded machine. */
SUPERVISED_TEST(only_the_lessee_that_does_not_answer_is_ended,
		th_format("size=8M,recall=%g", 0.25 * th_time_scale()))
{
	struct holder busy = begin_use("dev0/a"), silent = holder_start(getuid(), LEASE, "dev0/a");

	ASSERT_EQ(0, text_write("sys/options", "delete=kill"));
	ASSERT_EQ(0, holder_do(silent, CHECK));
	holder_stop(silent);
	replace();
	ASSERT_OK(unlink("dev0/a"));
	replace();
	EXPECT_EQ(128 + SIGKILL, child_result(silent.pid));
	EXPECT_EQ(HELD_SIZE, mount_stat(0, "used_bytes"));
	EXPECT_EQ(0, holder_do(busy, END));
	await_stat("files", 0);
	replace();
	EXPECT_EQ(ESTALE, holder_do(busy, BEGIN));
	holder_quit(busy);
}

SUPERVISED_TEST(a_request_to_kill_lasts_as_long_as_its_descriptor, "size=8M,delete=kill")
{
	struct holder ended = holder_new(ATTACH, "dev0/a"), kept = holder_new(ATTACH, "dev0/b");
	int control = file_open("sys/ctl", O_RDWR);

	ASSERT_EQ(0, text_write("sys/options", "delete=keep"));
	ASSERT_OK(ioctl(control, GPUMEM_IOC_DELETE_KILLS, &(struct gpumem_ioc_mode){ 0 }));
	replace();
	ASSERT_OK(unlink("dev0/a"));
	EXPECT_EQ(128 + SIGTERM, child_result(ended.pid));
	ASSERT_OK(close(control));
	replace();
	ASSERT_OK(unlink("dev0/b"));
	finish(kept);
}

/* Drivers that lose memory */

static void start_where_memory_dies(struct mount *mount, const char *options)
{
	mount_emulator(mount);
	ASSERT_OK(setenv("GPUMEM_EMU_OUTLIVES", "0", 1));
	mount_start(mount, th_format("supervise,size=16M,%s", options));
}

TEST(where_memory_dies_leases_go_through_staging)
{
	static struct mount mount;
	struct holder program, pinned, firm;

	start_where_memory_dies(&mount, "recall=1000");
	EXPECT_SUBSTR("only swapped data would survive", command(0, "doctor"));
	program = holder_new(ALLOCATE, NULL);
	pinned = holder_new(LEASE, "dev0/pinned");
	ASSERT_EQ(0, attr_set("dev0/pinned", "pin", "1"));
	ASSERT_EQ(0, holder_do(pinned, CHECK));
	firm = holder_new(ATTACH, "dev0/firm");
	EXPECT_SUBSTR("files are attached", command(1, "restart"));
	EXPECT_EQ(0, mount_stat(0, "recalls"));
	holder_quit(firm);

	for (int round = 0; round < 2; round++) {
		command(0, "restart");
		EXPECT_STREQ("resident", attr_get("dev0/pinned", "state"));
		EXPECT_EQ(0, holder_do(pinned, CHECK));
		EXPECT_EQ(0, holder_do(program, CHECK));
	}
	holder_quit(pinned);
	holder_quit(program);
	mount_stop(&mount);
}

TEST(where_memory_dies_a_long_use_refuses_the_restart)
{
	static struct mount mount;
	struct holder busy;

	start_where_memory_dies(&mount, "recall=0.05");
	busy = begin_use("dev0/a");
	EXPECT_SUBSTR("recall=", command(1, "restart"));
	EXPECT_EQ(0, mount_daemon_figure("restarts"));
	ASSERT_EQ(0, holder_do(busy, END));
	finish(busy);
	mount_stop(&mount);
}

TEST(where_memory_dies_a_crash_gives_a_lessee_eio_and_never_zeros)
{
	static struct mount mount;
	struct holder mapped, swapped;
	char byte;

	start_where_memory_dies(&mount, "recall=1000");
	swapped = holder_new(LEASE, "dev0/swapped");
	command(0, "evict dev0/swapped");
	mapped = holder_new(LEASE, "dev0/a");
	ASSERT_EQ(0, holder_do(mapped, CHECK));
	mount_crash();
	EXPECT_EQ(0, holder_do(mapped, CHECK));
	EXPECT_ERRNO(EIO, read(file_open("dev0/a", O_RDONLY), &byte, 1));
	EXPECT_SUBSTR("did not survive", mount_log(&mount));
	EXPECT_EQ(0, holder_do(mapped, RELEASE));
	EXPECT_EQ(EIO, holder_do(mapped, ACQUIRE) ?: holder_do(mapped, CHECK));
	holder_quit(mapped);
	finish(swapped);
	mount_stop(&mount);
}

MOUNT_TEST(holders_and_waiters_outlive_a_fatal_driver_error, "supervise,size=8M,turn=0")
{
	struct gm_emu_control *emu = mount_emulator(mount);
	struct holder waiter = holder_new(LEASE, "dev0/b"), firm = holder_new(ATTACH, "dev0/firm");
	struct holder busy = begin_use("dev0/a");

	holder_tell(waiter, BEGIN);
	await_stat("recalls", 1);
	gm_emu_fail(emu, GM_EMU_COPY, 1, CUDA_ERROR_ILLEGAL_ADDRESS);
	ASSERT_EQ(0, holder_do(busy, END));
	/* The request that met the error may be told of it. */
	if (!holder_result(waiter))
		ASSERT_EQ(0, holder_do(waiter, END));
	ASSERT_TRUE(EVENTUALLY(mount_daemon_figure("restarts") == 1));
	finish(waiter);
	finish(busy);
	finish(firm);
}

TEST_HARNESS_MAIN
