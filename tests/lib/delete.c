// SPDX-License-Identifier: Apache-2.0
/* What deleting does to each kind of holder, who may end one, and what is only replacing. */
#include <linux/capability.h>
#include <sched.h>
#include <sys/fsuid.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/xattr.h>

#include "include/gpumem_ioctl.h"
#include "tests/lib/holder.h"

#define KEEP "size=32M"
#define KILL "size=32M,delete=kill"
#define ALICE 60001
#define BOB 60002
#define NO_NAMESPACES 77

static void expect_ended(struct holder holder, int number)
{
	EXPECT_EQ(128 + number, child_result(holder.pid));
}

/* A signal would have been sent before the unlink returned. */
static void expect_spared(struct holder holder)
{
	EXPECT_EQ(0, holder_do(holder, CHECK));
	holder_quit(holder);
}

static void expect_empty(void)
{
	EXPECT_EQ(0, mount_stat(0, "files"));
	EXPECT_EQ(0, mount_stat(0, "used_bytes"));
}

static const char *named(struct holder holder, const char *state)
{
	return th_format("process %d (%s)", holder.pid, state);
}

/* Firm holders */

MOUNT_TEST(by_default_a_holder_keeps_the_file, KEEP)
{
	struct holder holder = holder_new(ATTACH, "dev0/a");

	EXPECT_SUBSTR(th_format("4M is still held by %s", named(holder, "attached")),
		      command(1, "rm dev0/a"));
	EXPECT_ERRNO(ENOENT, access("dev0/a", F_OK));
	expect_spared(holder);
}

MOUNT_TEST(kill_ends_every_holder_once_and_logs_it, KEEP)
{
	struct holder first, second;

	ASSERT_OK(mkdir("dev0/m", 0755));
	first = holder_new(ATTACH, "dev0/m/a");
	second = holder_start(getuid(), ATTACH, "dev0/m/a");
	EXPECT_STREQ("", command(0, "rm -r --kill dev0/m"));
	expect_empty();
	expect_ended(first, SIGTERM);
	expect_ended(second, SIGTERM);
	EXPECT_SUBSTR(th_format("sent SIGTERM to process %d (", first.pid), mount_log(mount));
	EXPECT_SUBSTR("which held dev0/m/a when process ", mount_log(mount));
	EXPECT_SUBSTR("\"event\":\"terminate\"", text_read("sys/events"));
	EXPECT_NULL(strstr(mount_log(mount), "SIGKILL"));

	/* The request ended with that command. */
	first = holder_new(ATTACH, "dev0/b");
	ASSERT_OK(unlink("dev0/b"));
	expect_spared(first);
}

MOUNT_TEST(sigkill_follows_sigterm, KEEP ",recall=0.05")
{
	struct holder holder = holder_new(ATTACH, "dev0/a");

	ASSERT_EQ(0, holder_do(holder, IGNORE_SIGTERM));
	command(0, "rm --kill dev0/a");
	expect_empty();
	expect_ended(holder, SIGKILL);
	EXPECT_SUBSTR(th_format("sent SIGKILL to process %d", holder.pid), mount_log(mount));
}

MOUNT_TEST(the_option_is_live_and_needs_the_last_name, KEEP)
{
	struct holder holder = holder_new(ATTACH, "dev0/a");

	EXPECT_EQ(EINVAL, text_write("sys/options", "delete=yes"));
	EXPECT_SUBSTR("\ndelete keep\n", text_read("sys/options"));
	ASSERT_EQ(0, text_write("sys/options", "delete=kill"));
	ASSERT_OK(link("dev0/a", "dev0/b"));
	EXPECT_STREQ("", command(0, "rm dev0/a"));
	EXPECT_EQ(0, holder_do(holder, CHECK));
	ASSERT_OK(unlink("dev0/b"));
	expect_ended(holder, SIGTERM);
}

MOUNT_TEST(openers_sleepers_and_the_remover_are_never_ended, KILL)
{
	struct holder opener = holder_new(OPEN, "dev0/open"),
		      sleeper = holder_new(ATTACH, "dev0/a");
	struct holder remover = holder_new(ATTACH, "dev0/own");

	EXPECT_EQ(0, holder_do(remover, UNLINK));
	expect_spared(remover);
	ASSERT_EQ(0, holder_do(sleeper, RELEASE));
	command(0, "rm dev0/a");
	EXPECT_EQ(ESTALE, holder_do(sleeper, ACQUIRE));
	holder_quit(sleeper);
	EXPECT_SUBSTR(named(opener, "open"), command(1, "rm dev0/open"));
	holder_quit(opener);
}

MOUNT_TEST(a_dry_run_changes_nothing, KEEP)
{
	struct holder holder = holder_new(ATTACH, "dev0/a");
	struct holder sleeper = holder_start(getuid(), ATTACH, "dev0/a");
	const char *said;

	ASSERT_EQ(0, holder_do(sleeper, RELEASE));
	EXPECT_SUBSTR(th_format("%s would keep it\n", named(holder, "attached")),
		      command(0, "rm -n dev0/a"));
	said = command(0, "rm --kill --dry-run dev0/a");
	EXPECT_SUBSTR(th_format("would delete %s/dev0/a\n", mount->root), said);
	EXPECT_SUBSTR(th_format("%s would be ended\n", named(holder, "attached")), said);
	EXPECT_SUBSTR(th_format("%s could not acquire", named(sleeper, "sleeping")), said);
	EXPECT_EQ(0, holder_do(sleeper, ACQUIRE));
	expect_spared(sleeper);
	expect_spared(holder);
}

/* Who may end whom */

static struct holder holder_of(uid_t uid)
{
	need_root();
	ASSERT_OK(chmod("dev0", 0777));
	ASSERT_EQ(0, file_make("dev0/a", HELD_SIZE, HELD_SEED));
	ASSERT_OK(chmod("dev0/a", 0666));
	return holder_start(uid, ATTACH, "dev0/a");
}

/* As gpumem rm --kill does. */
static int remove_and_kill(void)
{
	struct gpumem_ioc_mode mode = { 0 };
	int control = file_open("sys/ctl", O_RDWR);

	return ERRNO_OF(ioctl(control, GPUMEM_IOC_DELETE_KILLS, &mode)) ?:
									  ERRNO_OF(unlink("dev0/a"));
}

MOUNT_TEST(a_user_ends_only_their_own_processes, KEEP)
{
	struct holder alice = holder_of(ALICE), bob = holder_start(BOB, ATTACH, "dev0/a");
	struct holder root = holder_start(0, ATTACH, "dev0/a");

	ASSERT_OK(chown("dev0/a", BOB, BOB));
	EXPECT_EQ(0, AS_USER(BOB, remove_and_kill()));
	expect_ended(bob, SIGTERM);
	expect_spared(alice);
	expect_spared(root);
}

/* close() returns before the daemon hears of it. */
MOUNT_TEST(closing_ends_the_request_to_kill_at_once, KEEP)
{
	for (int round = 0; round < 40; round++) {
		struct holder holder = holder_of(getuid());
		int control = file_open("sys/ctl", O_RDWR);

		ASSERT_OK(ioctl(control, GPUMEM_IOC_DELETE_KILLS, &(struct gpumem_ioc_mode){ 0 }));
		ASSERT_OK(close(control) || unlink("dev0/a"));
		expect_spared(holder);
	}
}

static int remove_without_cap_kill(void)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, 0 };
	struct __user_cap_data_struct sets[2];

	ASSERT_OK(syscall(SYS_capget, &header, sets));
	sets[0].effective &= ~(1u << CAP_KILL);
	ASSERT_OK(syscall(SYS_capset, &header, sets));
	return remove_and_kill();
}

MOUNT_TEST(root_ends_another_users_process_only_as_kill_would, KILL)
{
	struct holder holder = holder_of(ALICE);

	EXPECT_EQ(0, child_result(IN_CHILD(remove_without_cap_kill())));
	expect_spared(holder);

	holder = holder_of(ALICE);
	EXPECT_EQ(0, child_result(IN_CHILD((setfsuid(BOB), ERRNO_OF(unlink("dev0/a"))))));
	expect_spared(holder);

	holder = holder_of(ALICE);
	ASSERT_OK(unlink("dev0/a"));
	expect_ended(holder, SIGTERM);
}

/* Return: the result of @run as the first process of a new PID namespace. */
static int in_container(int (*run)(void))
{
	pid_t outer = child_start();

	if (!outer)
		_exit(unshare(CLONE_NEWPID) ? NO_NAMESPACES : child_result(IN_CHILD(run())));
	return child_result(outer);
}

static int end_a_neighbour(void)
{
	struct holder inside = holder_start(getuid(), ATTACH, "dev0/a");

	EXPECT_EQ(0, remove_and_kill());
	return child_result(inside.pid);
}

MOUNT_TEST(root_in_a_container_ends_nobody_outside_it, KILL)
{
	struct holder outside = holder_of(0);
	int result = in_container(end_a_neighbour);

	expect_spared(outside);
	if (result == NO_NAMESPACES)
		SKIP(return, "cannot make a PID namespace");
	EXPECT_EQ(128 + SIGTERM, result);
	EXPECT_ERRNO(ENOENT, access("dev0/a", F_OK));
}

static int be_ended_from_outside(void)
{
	struct holder inside = holder_start(getuid(), ATTACH, "dev0/a");

	ASSERT_EQ(0, file_make("dev0/ready", 0, 0));
	return child_result(inside.pid);
}

MOUNT_TEST(the_host_ends_a_process_in_a_container, KILL)
{
	pid_t container;

	if (in_container(getppid) == NO_NAMESPACES)
		SKIP(return, "cannot make a PID namespace");
	ASSERT_EQ(0, file_make("dev0/a", HELD_SIZE, HELD_SEED));
	container = IN_CHILD(in_container(be_ended_from_outside));
	ASSERT_TRUE(EVENTUALLY(!access("dev0/ready", F_OK)));
	ASSERT_OK(unlink("dev0/a"));
	EXPECT_EQ(128 + SIGTERM, child_result(container));
}

/* Lessees */

MOUNT_TEST(a_lessee_loses_the_file_and_lives, KILL)
{
	struct holder mapped = holder_new(LEASE, "dev0/a");
	struct holder unmapped = holder_start(getuid(), LEASE, "dev0/a");

	ASSERT_EQ(0, holder_do(mapped, CHECK));
	EXPECT_SUBSTR(th_format("%s would lose it", named(unmapped, "swapped")),
		      command(0, "rm -n dev0/a"));
	EXPECT_STREQ("", command(0, "rm dev0/a"));
	expect_empty();
	EXPECT_EQ(ESTALE, holder_do(mapped, BEGIN));
	EXPECT_EQ(ESTALE, holder_do(unmapped, BEGIN));
	holder_quit(mapped);
	holder_quit(unmapped);
}

/* It must acknowledge in time on a loaded machine. */
MOUNT_TEST(a_busy_lessee_is_named_but_not_ended,
	   th_format(KILL ",recall=%g", 0.5 * th_time_scale()))
{
	struct holder holder = holder_new(LEASE, "dev0/a");

	ASSERT_EQ(0, holder_do(holder, BEGIN));
	EXPECT_SUBSTR(named(holder, "overdue"), command(1, "rm dev0/a"));
	EXPECT_EQ(0, holder_do(holder, END));
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "files")));
	EXPECT_EQ(ESTALE, holder_do(holder, BEGIN));
	holder_quit(holder);
}

MOUNT_TEST(a_lessee_that_never_answers_is_ended_only_by_kill, KEEP ",recall=0.05")
{
	struct holder kept = holder_new(LEASE, "dev0/a"), ended = holder_new(LEASE, "dev0/b");

	ASSERT_EQ(0, holder_do(kept, CHECK));
	ASSERT_EQ(0, holder_do(ended, CHECK));
	holder_stop(kept);
	holder_stop(ended);
	ASSERT_OK(unlink("dev0/a"));
	command(0, "rm --kill dev0/b");
	expect_ended(ended, SIGKILL); /* SIGTERM waits for a stopped process to go on */
	EXPECT_EQ(HELD_SIZE, mount_stat(0, "used_bytes"));
	ASSERT_OK(kill(kept.pid, SIGCONT));
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "files")));
	holder_quit(kept);
}

MOUNT_TEST(a_swappable_program_is_swapped_out_or_ended, KEEP)
{
	struct holder kept = holder_new(ALLOCATE, NULL), ended = holder_new(ALLOCATE, NULL);

	EXPECT_SUBSTR("would go on", command(0, th_format("rm -rn %s", holder_dir(kept))));
	EXPECT_STREQ("", command(0, th_format("rm -r --kill %s", holder_dir(ended))));
	expect_ended(ended, SIGTERM);
	EXPECT_SUBSTR(th_format("deleted and swapped out; %s goes on", named(kept, "swapped")),
		      command(0, th_format("rm -r %s", holder_dir(kept))));
	EXPECT_EQ(0, mount_stat(0, "used_bytes"));
	expect_spared(kept);
}

MOUNT_TEST(a_deleted_program_queues_behind_later_requests, "size=4M,turn=60")
{
	struct holder program = holder_new(ALLOCATE, NULL), firm, later;

	command(0, th_format("rm -r %s", holder_dir(program)));
	later = holder_new(LEASE, "dev0/later");
	firm = holder_new(ATTACH, "dev0/firm");
	holder_tell(program, BEGIN);
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == 1));
	holder_tell(later, BEGIN);
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == 2));
	holder_quit(firm);
	EXPECT_EQ(0, holder_result(later));
	EXPECT_EQ(0, holder_do(later, END));
	EXPECT_EQ(0, holder_result(program));
	EXPECT_EQ(0, holder_do(program, END));
	holder_quit(later);
	expect_spared(program);
}

/* Replacing */

static void expect_replacing_spares(const char *path, void (*replace)(void))
{
	struct holder firm = holder_start(getuid(), ATTACH, path);
	struct holder lessee = holder_start(getuid(), LEASE, path);

	replace();
	EXPECT_TRUE(EVENTUALLY(mount_stat(0, "deleted_bytes") == HELD_SIZE));
	expect_spared(firm);
	expect_spared(lessee);
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "deleted_bytes")));
}

static void rename_over(void)
{
	ASSERT_EQ(0, file_make("dev0/new", 1000, 1));
	ASSERT_OK(rename("dev0/new", "dev0/m/a"));
}

static int publish(void)
{
	ASSERT_DONE(gpumem_open(".", &client));
	return -gpumem_publish(temporary(1000), "dev0/m/a", 0644, 0);
}

static void publish_over(void)
{
	EXPECT_EQ(0, child_result(IN_CHILD(publish())));
}

static void load_over(void)
{
	const char *source = th_format("%s/m", th_scratch());

	ASSERT_OK(mkdir(source, 0755));
	ASSERT_EQ(0, file_make(th_format("%s/a", source), 1000, 1));
	command(0, th_format("load -q '%s' dev0", source));
}

static void unlink_in_own_directory(void)
{
	char own[PATH_MAX];

	ASSERT_DONE(gpumem_open(".", &client));
	ASSERT_OK(gpumem_temp_dir(client, 0, own, sizeof(own)));
	ASSERT_OK(rename("dev0/m", th_format("%s/old", own)));
	ASSERT_OK(unlink(th_format("%s/old/a", own)));
	ASSERT_OK(rename(th_format("%s/old", own), "dev0/m"));
	gpumem_close(client);
}

static void derive(void)
{
	ASSERT_EQ(0, file_make("dev0/source", 1000, 1));
	ASSERT_EQ(0, attr_set("dev0/m/a", "sources", attr_get("dev0/source", "handle")));
}

static void outdate(void)
{
	derive();
	ASSERT_OK(unlink("dev0/source"));
}

static void unlink_a_copy(void)
{
	derive();
	ASSERT_OK(unlink("dev0/m/a"));
}

static void unlink_an_outdated_copy(void)
{
	derive();
	ASSERT_EQ(0, file_make("dev0/source", 1000, 2));
	unlink("dev0/m/a"); /* unless the daemon was quicker */
}

MOUNT_TEST(replacing_is_not_deleting, KILL)
{
	void (*const ways[])(void) = {
		rename_over,   publish_over,	       load_over, unlink_in_own_directory, outdate,
		unlink_a_copy, unlink_an_outdated_copy
	};

	ASSERT_OK(mkdir("dev0/m", 0755));
	for (size_t i = 0; i < ARRAY_SIZE(ways); i++) {
		ASSERT_EQ(0, file_make("dev0/m/a", HELD_SIZE, HELD_SEED));
		expect_replacing_spares("dev0/m/a", ways[i]);
	}
}

MOUNT_TEST(a_copy_is_deleted_together_with_its_source, KILL)
{
	static const char *const names[] = { "dev0/m/a", "dev0/source" };

	ASSERT_OK(mkdir("dev0/m", 0755));
	for (int first = 0; first < 2; first++) {
		struct holder firm = holder_new(ATTACH, "dev0/m/a");
		struct holder lessee = holder_start(getuid(), LEASE, "dev0/m/a");

		derive();
		ASSERT_OK(unlink(names[first]));
		ASSERT_OK(unlink(names[!first]));
		expect_ended(firm, SIGTERM);
		EXPECT_EQ(ESTALE, holder_do(lessee, BEGIN));
		EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "files")));
		holder_quit(lessee);
	}
}

MOUNT_TEST(a_dry_run_knows_that_a_copy_goes_only_with_its_source, KILL)
{
	struct holder firm, lessee;
	const char *said, *ended;

	ASSERT_OK(mkdir("dev0/m", 0755));
	firm = holder_new(ATTACH, "dev0/m/a");
	lessee = holder_start(getuid(), LEASE, "dev0/m/a");
	ended = th_format("%s would be ended\n", named(firm, "attached"));
	derive();
	said = command(0, "rm -n dev0/m/a");
	EXPECT_SUBSTR(th_format("%s would keep it", named(firm, "attached")), said);
	EXPECT_NULL(strstr(said, "would lose"));
	EXPECT_NULL(strstr(command(0, "rm -n dev0/source"), "process"));
	EXPECT_SUBSTR(ended, command(0, "rm -n dev0/source dev0/m/a"));
	said = command(0, "rm -n dev0/m/a dev0/source");
	EXPECT_SUBSTR(ended, said);
	EXPECT_SUBSTR("would lose", said);

	EXPECT_SUBSTR("when a source is deleted too", command(1, "rm dev0/m/a"));
	EXPECT_SUBSTR(ended, command(0, "rm -n dev0/source"));
	EXPECT_EQ(0, holder_do(firm, CHECK));
	command(0, "rm dev0/source");
	expect_ended(firm, SIGTERM);
	holder_quit(lessee);
}

MOUNT_TEST(the_reaper_ends_nobody, KILL)
{
	struct holder opener, sleeper, firm;
	uint64_t handles[2];
	const char *paths[2];
	char own[PATH_MAX];

	ASSERT_DONE(gpumem_open(".", &client));
	ASSERT_OK(gpumem_temp_dir(client, 0, own, sizeof(own)));
	for (int i = 0; i < 2; i++) {
		ASSERT_DONE(gpumem_temp_new(client, 0, 1, HELD_SIZE, 0, &handles[i]));
		paths[i] = th_format("%s/%016llx", own, (unsigned long long)handles[i]);
		ASSERT_EQ(0, file_make(paths[i], HELD_SIZE, HELD_SEED));
	}
	opener = holder_start(getuid(), OPEN, paths[0]);
	sleeper = holder_start(getuid(), ATTACH, paths[0]);
	ASSERT_EQ(0, holder_do(sleeper, RELEASE));
	firm = holder_start(getuid(), ATTACH, paths[1]);
	for (int i = 0; i < 2; i++)
		ASSERT_DONE(gpumem_temp_finalize(client, handles[i], 0));
	EXPECT_EQ(1, gpumem_sweep(client, 0));
	EXPECT_ERRNO(ENOENT, access(paths[0], F_OK));
	EXPECT_EQ(ESTALE, holder_do(sleeper, ACQUIRE));
	holder_quit(sleeper);
	holder_quit(opener);
	expect_spared(firm);
	gpumem_close(client);
}

MOUNT_TEST(a_dead_makers_temporary_stays_with_those_who_hold_it, KILL)
{
	struct holder maker = holder_new(ALLOCATE, NULL), firm, lessee;
	const char *path = strtok((char *)command(0, "ls -no NAME"), "\n");

	firm = holder_start(getuid(), ATTACH, path);
	lessee = holder_start(getuid(), LEASE, path);
	ASSERT_OK(kill(maker.pid, SIGKILL));
	expect_ended(maker, SIGKILL);
	EXPECT_TRUE(EVENTUALLY(mount_stat(0, "deleted_bytes") == HELD_SIZE));
	expect_spared(firm);
	expect_spared(lessee);
}

TEST_HARNESS_MAIN
