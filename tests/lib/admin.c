// SPDX-License-Identifier: Apache-2.0
/* How an admin sees leases, and takes their memory back. */
#include <sys/ioctl.h>

#include "include/gpumem_ioctl.h"
#include "tests/lib/holder.h"

#define GPU "emu_memory=16M,headroom=0"

static bool is_shown(struct holder holder, const char *state)
{
	return strstr(command(0, "who --raw -o HOLD,PID"),
		      th_format("\n%s %d\n", state, holder.pid));
}

/* A lessee that has the file mapped, and is not using it. */
static struct holder idle_lessee(const char *path)
{
	struct holder holder = holder_new(LEASE, path);

	ASSERT_EQ(0, holder_do(holder, CHECK));
	return holder;
}

static double metric(const char *name)
{
	const char *line = strstr(text_read("sys/metrics"), th_format("\ngpumem_%s{", name));

	ASSERT_TRUE(line);
	return strtod(strchr(line, '}') + 1, NULL);
}

MOUNT_TEST(a_sleeper_is_listed_but_is_no_holder, "size=8M")
{
	struct holder sleeper = holder_new(ATTACH, "dev0/a");
	struct holder opener = holder_start(getuid(), OPEN, "dev0/a");

	EXPECT_TRUE(is_shown(sleeper, "attached"));
	EXPECT_TRUE(is_shown(opener, "open"));
	ASSERT_EQ(0, holder_do(sleeper, RELEASE));
	EXPECT_TRUE(EVENTUALLY(is_shown(sleeper, "sleeping")));
	EXPECT_STREQ(th_format("%d open,sleeping %d\n", sleeper.pid, opener.pid),
		     command(0, "ls --raw -no SLEEPERS,HOLD,HOLDERS"));
	EXPECT_STREQ(th_format("%d\n", opener.pid), command(0, "who --pids"));
	ASSERT_EQ(0, holder_do(sleeper, ACQUIRE));
	EXPECT_STREQ("- attached,open\n", command(0, "ls --raw -no SLEEPERS,HOLD"));
	ASSERT_EQ(0, holder_do(sleeper, RELEASE));
	holder_quit(sleeper);
	holder_quit(opener);
	EXPECT_TRUE(EVENTUALLY(strstr(text_read("sys/dev0/allocations"), "\"holds\":[]")));
}

MOUNT_TEST(a_lease_is_shown_in_each_state, "size=4M,turn=60,recall=0.05")
{
	struct holder first = holder_new(LEASE, "dev0/a"), second = holder_new(LEASE, "dev0/b");

	EXPECT_TRUE(is_shown(first, "swapped"));
	ASSERT_EQ(0, holder_do(first, CHECK));
	EXPECT_TRUE(EVENTUALLY(is_shown(first, "idle")));
	EXPECT_STREQ("4M 0\n", command(0, "df --raw -no LEASED,HELD"));
	ASSERT_EQ(0, holder_do(first, BEGIN));
	EXPECT_TRUE(is_shown(first, "in-use"));
	holder_tell(second, BEGIN);
	EXPECT_TRUE(EVENTUALLY(is_shown(second, "waiting")));
	EXPECT_STREQ("in-use 1 dev0/a\nwaiting 1 dev0/b\n",
		     command(0, "ls --raw -no HOLD,LEASES,NAME"));

	ASSERT_EQ(0, text_write("sys/options", "turn=0.001"));
	EXPECT_TRUE(EVENTUALLY(is_shown(first, "overdue")));
	EXPECT_EQ(HELD_SIZE, metric("overdue_bytes"));
	ASSERT_EQ(0, holder_do(first, END));
	EXPECT_EQ(0, holder_result(second));
	EXPECT_TRUE(is_shown(first, "swapped"));

	EXPECT_EQ(1, metric("recalls_total"));
	EXPECT_EQ(1, metric("overdue_recalls_total"));
	EXPECT_EQ(1, metric("recall_duration_seconds_count"));
	EXPECT_LE(0.05, metric("recall_duration_seconds_sum"));
	EXPECT_LE(0.05, metric("wait_duration_seconds_sum"));
	for (size_t i = 0; i < 2; i++)
		EXPECT_SUBSTR(th_format("%-13s    4M dev0/a (process %d)\n",
					i ? "recall" : "overdue", first.pid),
			      command(0, "events --no-follow"));
	ASSERT_EQ(0, holder_do(second, END));
	holder_quit(first);
	holder_quit(second);
}

MOUNT_TEST(a_program_is_one_row_of_the_summary, "size=8M")
{
	struct holder program = holder_new(ALLOCATE, NULL);

	ASSERT_EQ(0, holder_do(program, ALLOCATE));
	EXPECT_STREQ(th_format("program 2 8M %d %s\n", program.pid, holder_dir(program)),
		     command(0, "ls --summary --raw -no KIND,FILES,SIZE,HOLDERS,NAME"));
	ASSERT_OK(kill(program.pid, SIGKILL));
	child_result(program.pid);
}

MOUNT_TEST(a_paused_process_waits_and_holds_nobody_back, "size=4M")
{
	struct holder paused = idle_lessee("dev0/a"), other;

	EXPECT_STREQ("", command(0, th_format("pause %d", paused.pid)));
	holder_tell(paused, CHECK);
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == 1));
	EXPECT_TRUE(is_shown(paused, "paused"));
	other = idle_lessee("dev0/b");
	EXPECT_STREQ("swapped", attr_get("dev0/a", "state"));
	EXPECT_STREQ("", command(0, th_format("resume %d", paused.pid)));
	EXPECT_EQ(0, holder_result(paused));
	holder_quit(paused);
	holder_quit(other);
}

static int steer(unsigned long request, pid_t pid)
{
	struct gpumem_ioc_pause pause = { .pid = (uint32_t)pid };

	return ERRNO_OF(ioctl(file_open("sys/ctl", O_RDWR), request, &pause));
}

MOUNT_TEST(only_its_user_or_an_admin_pauses_a_process, "size=8M")
{
	const uid_t alice = 60001, bob = 60002;
	struct holder holder;

	need_root();
	ASSERT_EQ(0, file_make("dev0/a", HELD_SIZE, HELD_SEED));
	ASSERT_OK(chmod("dev0/a", 0666));
	holder = holder_start(alice, LEASE, "dev0/a");
	EXPECT_EQ(EPERM, AS_USER(bob, steer(GPUMEM_IOC_PAUSE, holder.pid)));
	EXPECT_TRUE(is_shown(holder, "swapped"));
	EXPECT_EQ(0, AS_USER(alice, steer(GPUMEM_IOC_PAUSE, holder.pid)));
	EXPECT_EQ(EPERM, AS_USER(bob, steer(GPUMEM_IOC_RESUME, holder.pid)));
	EXPECT_TRUE(is_shown(holder, "paused"));
	EXPECT_EQ(0, steer(GPUMEM_IOC_RESUME, holder.pid));
	EXPECT_EQ(0, holder_do(holder, CHECK));
	holder_quit(holder);
}

MOUNT_TEST(pausing_names_a_process_that_does_not_answer, "size=8M,recall=0.05")
{
	struct holder holder = idle_lessee("dev0/a");

	ASSERT_EQ(0, holder_do(holder, BEGIN));
	EXPECT_SUBSTR("is paused, but 4M of it is still on the GPU: it has not answered",
		      command(1, th_format("pause %d", holder.pid)));
	ASSERT_EQ(0, holder_do(holder, END));
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "used_bytes")));
	holder_quit(holder);
}

static void expect_recalled(struct holder holder)
{
	EXPECT_STREQ("swapped", attr_get("dev0/a", "state"));
	EXPECT_TRUE(is_shown(holder, "swapped"));
}

MOUNT_TEST(every_way_of_taking_memory_back_recalls, GPU)
{
	static const char *const evictions[] = { "evict dev0/a", "evict dev0", "evict -v dev0",
						 "evict --free 16M dev0" };
	struct holder holder = idle_lessee("dev0/a");

	EXPECT_SUBSTR("would evict", command(0, "evict -n dev0/a"));
	EXPECT_SUBSTR("would evict 4M of dev0/a", command(0, "evict -n --free 16M dev0"));
	EXPECT_EQ(0, mount_stat(0, "recalls"));
	for (size_t i = 0; i < ARRAY_SIZE(evictions); i++) {
		command(0, evictions[i]);
		expect_recalled(holder);
		ASSERT_EQ(0, holder_do(holder, CHECK));
	}

	ASSERT_EQ(0, text_write("sys/dev0/limit", "0"));
	expect_recalled(holder);
	ASSERT_EQ(0, text_write("sys/dev0/limit", "16M"));
	ASSERT_EQ(0, holder_do(holder, CHECK));
	ASSERT_EQ(0, text_write("sys/options", "headroom=14M"));
	EXPECT_GE(MIB(2), mount_stat(0, "used_bytes"));
	EXPECT_TRUE(is_shown(holder, "swapped"));
	ASSERT_EQ(0, text_write("sys/options", "headroom=0"));
	EXPECT_EQ(0, holder_do(holder, CHECK));
	holder_quit(holder);
}

MOUNT_TEST(the_headroom_recalls_for_another_program, "emu_memory=16M,headroom=4M")
{
	struct gm_emu_control *emulator = mount_emulator(mount);
	struct holder holder = idle_lessee("dev0/a");

	emulator->devices[0].foreign_bytes = MIB(12);
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "used_bytes")));
	expect_recalled(holder);
	holder_quit(holder);
}

MOUNT_TEST(errors_name_an_overdue_holder, GPU ",recall=0.05")
{
	static const char *const failures[] = { "evict dev0/a", "evict dev0",
						"evict --free 16M dev0", "pin dev0/large" };
	struct holder holder = idle_lessee("dev0/a");

	ASSERT_EQ(0, file_make("dev0/large", 0, 0));
	holder_stop(holder);
	ASSERT_OK(truncate("dev0/large", MIB(16)));
	for (size_t i = 0; i < ARRAY_SIZE(failures); i++) {
		const char *said = command(1, failures[i]);

		EXPECT_SUBSTR(th_format("process %d", holder.pid), said);
		EXPECT_SUBSTR("dev0/a", said);
		EXPECT_NULL(strstr(said, "staging")) TH_LOG("%s", said);
	}
	EXPECT_TRUE(is_shown(holder, "overdue"));
	ASSERT_OK(kill(holder.pid, SIGCONT));
	command(0, "evict dev0/a");
	holder_quit(holder);
}

TEST_HARNESS_MAIN
