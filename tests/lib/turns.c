// SPDX-License-Identifier: Apache-2.0
/* Who gets room when several processes want it: recalls, turns and priorities. */
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/xattr.h>

#include "tests/lib/client.h"

#define PRIORITY "priority"
#define GUEST 60001

static void await_stat(const char *key, uint64_t value)
{
	for (unsigned int i = 1000 * th_time_scale(); i && mount_stat(0, key) != value; i--)
		usleep(10000);
	ASSERT_EQ(value, mount_stat(0, key));
}

static int begin(struct gpumem_buffer *buffer)
{
	int use = gpumem_use_begin(&buffer, 1, 0, GPUMEM_FOREVER);

	ASSERT_LT(0, use) TH_LOG("%s", gpumem_error());
	return use;
}

static void leave(struct gpumem_buffer *buffer)
{
	EXPECT_DONE(gpumem_detach(buffer));
	client_close();
	exit(0);
}

/** struct holder - a child that is inside a use of a file from @ready until @go. */
struct holder {
	struct baton ready, go;
	pid_t pid;
};

static struct holder hold(const char *path, unsigned int seed)
{
	struct holder holder = { baton_new(), baton_new(), 0 };
	struct gpumem_buffer *buffer;
	int use;

	holder.pid = child_start();
	if (holder.pid)
		return holder;
	buffer = attach(path, GPUMEM_SWAPPABLE);
	use = begin(buffer);
	baton_pass(holder.ready);
	baton_await(holder.go);
	EXPECT_TRUE(buffer_holds(buffer, seed));
	EXPECT_DONE(gpumem_use_end(use));
	leave(buffer);
	return holder;
}

static void let_go(struct holder holder)
{
	baton_pass(holder.go);
	EXPECT_EQ(0, child_result(holder.pid));
}

CLIENT_TEST(a_stopped_client_is_named_and_delays_only_who_needs_it, "size=16M,recall=0.2,turn=0")
{
	struct gpumem_buffer *large, *small;
	struct holder stopped, waiting;

	ASSERT_EQ(0, file_make("dev0/stopped", MIB(8), 1));
	ASSERT_EQ(0, file_make("dev0/large", MIB(12), 2));
	ASSERT_EQ(0, file_make("dev0/small", MIB(8), 3));
	stopped = hold("dev0/stopped", 1);
	baton_await(stopped.ready);
	ASSERT_OK(kill(stopped.pid, SIGSTOP));
	waiting = hold("dev0/large", 2);
	await_stat("overdue_bytes", MIB(8));

	large = attach("dev0/large", GPUMEM_SWAPPABLE);
	EXPECT_FAILS(ENOSPC, th_format("process %d", stopped.pid),
		     gpumem_use_begin(&large, 1, 0, 0));
	EXPECT_SUBSTR("dev0/stopped", gpumem_error());
	EXPECT_FAILS(EBUSY, "overdue", gpumem_evict("dev0/stopped"));
	small = attach("dev0/small", GPUMEM_SWAPPABLE);
	EXPECT_DONE(gpumem_use_end(begin(small)));
	EXPECT_EQ(1, mount_stat(0, "waiters"));

	ASSERT_OK(kill(stopped.pid, SIGCONT));
	let_go(stopped);
	let_go(waiting);
	EXPECT_DONE(gpumem_detach(large));
	EXPECT_DONE(gpumem_detach(small));
}

CLIENT_TEST(nobody_starves_among_busy_processes, "size=16M,turn=0.02")
{
	static const int sizes[] = { 16, 6, 6, 4, 10 };
	enum {
		COUNT = sizeof(sizes) / sizeof(sizes[0])
	};
	atomic_int *finished = mmap(NULL, sizeof(*finished), PROT_READ | PROT_WRITE,
				    MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t pids[COUNT];

	for (int i = 0; i < COUNT; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%d", i), MIB(sizes[i]), i + 1));
	for (int i = 0; i < COUNT; i++) {
		struct gpumem_buffer *buffer;

		pids[i] = child_start();
		if (pids[i])
			continue;
		/* Each stays busy until all have had their uses. */
		buffer = attach(th_format("dev0/%d", i), GPUMEM_SWAPPABLE);
		for (int uses = 1; *finished < COUNT; uses++) {
			int use = begin(buffer);

			usleep(5000);
			EXPECT_DONE(gpumem_use_end(use));
			*finished += uses == 25;
		}
		EXPECT_TRUE(buffer_holds(buffer, i + 1));
		leave(buffer);
	}
	for (int i = 0; i < COUNT; i++)
		EXPECT_EQ(0, child_result(pids[i]));
	EXPECT_LT(0, mount_stat(0, "recalls"));
}

static void cross(int side, struct baton inside, struct baton go)
{
	struct gpumem_buffer *outer = attach(th_format("dev0/outer%d", side), GPUMEM_SWAPPABLE);
	struct gpumem_buffer *inner = attach(th_format("dev0/inner%d", side), GPUMEM_SWAPPABLE);
	int use = begin(outer);

	baton_pass(inside);
	baton_await(go);
	if (side)
		EXPECT_FAILS(EDEADLK, "both at once",
			     gpumem_use_begin(&inner, 1, 0, GPUMEM_FOREVER));
	else
		EXPECT_DONE(gpumem_use_end(begin(inner)));
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_DONE(gpumem_detach(inner));
	leave(outer);
}

CLIENT_TEST(crossed_nested_uses_of_two_processes_end, "size=16M")
{
	struct baton inside = baton_new(), go[2] = { baton_new(), baton_new() };
	pid_t pids[2];

	for (int side = 0; side < 2; side++) {
		ASSERT_EQ(0, file_make(th_format("dev0/outer%d", side), MIB(6), 1));
		ASSERT_EQ(0, file_make(th_format("dev0/inner%d", side), MIB(6), 2));
		pids[side] = child_start();
		if (!pids[side])
			cross(side, inside, go[side]);
		baton_await(inside);
	}
	baton_pass(go[0]);
	await_stat("waiters", 1);
	baton_pass(go[1]);
	EXPECT_EQ(0, child_result(pids[0]));
	EXPECT_EQ(0, child_result(pids[1]));
}

CLIENT_TEST(a_higher_priority_is_served_first, "size=16M,turn=600")
{
	struct holder first, low, high;

	ASSERT_OK(mkdir("dev0/urgent", 0755));
	ASSERT_EQ(0, attr_set("dev0/urgent", PRIORITY, "5"));
	ASSERT_EQ(0, file_make("dev0/urgent/model", MIB(12), 1));
	ASSERT_EQ(0, file_make("dev0/first", MIB(12), 2));
	ASSERT_EQ(0, file_make("dev0/low", MIB(12), 3));
	first = hold("dev0/first", 2);
	baton_await(first.ready);
	low = hold("dev0/low", 3);
	await_stat("waiters", 1);
	EXPECT_EQ(0, mount_stat(0, "recalls"));
	high = hold("dev0/urgent/model", 1);
	await_stat("recalls", 1);
	let_go(first);
	baton_await(high.ready);
	EXPECT_EQ(1, mount_stat(0, "waiters"));
	let_go(high);
	let_go(low);
}

static int try_to_outrank(void)
{
	struct gpumem_buffer *both[2];

	ASSERT_OK(mkdir("dev0/own", 0755));
	ASSERT_EQ(0, attr_set("dev0/own", PRIORITY, "-3"));
	ASSERT_EQ(0, file_make("dev0/own/model", MIB(8), 1));
	EXPECT_STREQ("-3", attr_get("dev0/own/model", PRIORITY));
	EXPECT_OK(removexattr("dev0/own/model", "user.gpumem." PRIORITY));
	EXPECT_EQ(EPERM, attr_set("dev0/own", PRIORITY, "1"));
	EXPECT_EQ(EPERM, attr_set("dev0/own/model", PRIORITY, "1"));
	EXPECT_EQ(EPERM, attr_set("dev0/busy", PRIORITY, "-1"));
	EXPECT_OK(rename("dev0/own/model", "dev0/urgent/model"));
	EXPECT_STREQ("0", attr_get("dev0/urgent/model", PRIORITY));
	/* Nor does an urgent file that is open to all lift the user's own. */
	both[0] = attach("dev0/urgent/model", GPUMEM_SWAPPABLE);
	both[1] = attach("dev0/urgent/open", GPUMEM_SWAPPABLE);
	EXPECT_FAILS(ENOSPC, "is using", gpumem_use_begin(both, 2, 0, 100));
	EXPECT_DONE(gpumem_detach(both[0]));
	EXPECT_DONE(gpumem_detach(both[1]));
	client_close();
	return 0;
}

CLIENT_TEST(a_user_cannot_outrank_another, "size=16M,turn=600")
{
	static const char *const wrong[] = { "", "-", "101", "-101", "1.5", "high", "--1" };
	struct holder busy;
	char path[PATH_MAX];

	need_root();
	ASSERT_OK(gpumem_driver_path(client, path, sizeof(path)));
	ASSERT_TRUE(dlopen(path, RTLD_NOW));
	ASSERT_OK(mkdir("dev0/urgent", 0777));
	for (size_t i = 0; i < sizeof(wrong) / sizeof(wrong[0]); i++)
		EXPECT_EQ(EINVAL, attr_set("dev0/urgent", PRIORITY, wrong[i]));
	ASSERT_EQ(0, attr_set("dev0/urgent", PRIORITY, "100"));
	ASSERT_EQ(0, file_make("dev0/urgent/open", MIB(2), 2));
	ASSERT_EQ(0, file_make("dev0/busy", MIB(12), 3));
	ASSERT_OK(chmod("dev0/urgent", 0777) || chmod("dev0/urgent/open", 0666) ||
		  chmod("dev0/busy", 0666));
	busy = hold("dev0/busy", 3);
	baton_await(busy.ready);
	EXPECT_EQ(0, AS_USER(GUEST, try_to_outrank()));
	EXPECT_EQ(0, mount_stat(0, "recalls"));
	let_go(busy);
}

CLIENT_TEST(recall_and_turn_change_live, "recall=2")
{
	EXPECT_SUBSTR("\nrecall 2\nturn auto\n", text_read("sys/options"));
	ASSERT_EQ(0, text_write("sys/options", "recall=0.5,turn=3"));
	EXPECT_EQ(EINVAL, text_write("sys/options", "recall=0"));
	EXPECT_EQ(EINVAL, text_write("sys/options", "turn=86401"));
	EXPECT_SUBSTR("\nrecall 0.5\nturn 3\n", text_read("sys/options"));
}

TEST_HARNESS_MAIN
