// SPDX-License-Identifier: Apache-2.0
/* The attach socket's name, and the guards against clients that misbehave. */
#include <libgen.h>
#include <pthread.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "tests/ipc/rig.h"

static size_t daemon_descriptors(const struct mount *mount)
{
	return dir_count(th_format("/proc/%d/fd", mount->pid));
}

DOOR_TEST(a_ticket_works_once, "size=8M")
{
	uint64_t a = handle_make("dev0/a", 100, 1);
	struct gpumem_ioc_ticket ticket = ASK(ctl, TICKET, ticket, .handle = a), guess = ticket;
	int wire = wire_open();
	uint64_t id;

	guess.secret[15] ^= 1;
	EXPECT_EQ(-EACCES, wire_redeem(wire, guess).error);
	EXPECT_EQ(-EACCES, WIRE(wire, REDEEM).error);
	id = wire_redeem(wire, ticket).id;
	EXPECT_NE(0, id);
	EXPECT_EQ(-EACCES, wire_redeem(wire, ticket).error);
	EXPECT_EQ(EBADF, wire_acquire(wire_open(), (struct gm_wire_wish){ .id = id }));
	EXPECT_EQ(0, wire_acquire(wire, (struct gm_wire_wish){ .id = id }));
}

DOOR_TEST(tickets_are_limited_for_each_user, "size=8M")
{
	uint64_t a = handle_make("dev0/a", 100, 1);
	struct gpumem_ioc_ticket last;

	for (int i = 0; i < GPUMEM_IOC_MAX_TICKETS; i++)
		last = ASK(ctl, TICKET, ticket, .handle = a);
	EXPECT_EQ(EDQUOT, CALL(ctl, TICKET, ticket, .handle = a));
	ASSERT_OK(chmod("dev0/a", 0666));
	if (!geteuid())
		EXPECT_EQ(0, AS_USER(BOB, CALL(file_open("dev0/a", O_RDWR), TICKET, ticket)));
	EXPECT_EQ(0, wire_redeem(wire_open(), last).error);
	EXPECT_EQ(0, CALL(ctl, TICKET, ticket, .handle = a));
}

static void *wait_for_room(void *ctl)
{
	EXPECT_EQ(0, CALL(*(int *)ctl, ALLOC, alloc, GPUMEM_IOC_TIMEOUT, UINT32_MAX, .count = 1,
			  .size = 1));
	return NULL;
}

DOOR_TEST(waits_are_limited_for_each_user, "size=2M,swap=0")
{
	uint64_t full = temp_new(ctl, MIB(2));
	pthread_t threads[256];

	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, wait_for_room, &ctl));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == ARRAY_SIZE(threads)));
	EXPECT_EQ(ENOSPC,
		  CALL(ctl, ALLOC, alloc, GPUMEM_IOC_TIMEOUT, UINT32_MAX, .count = 1, .size = 1));
	EXPECT_EQ(0, CALL(ctl, RELEASE, file, .handle = full));
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
}

DOOR_TEST(control_descriptors_are_limited_for_each_user, "size=2M")
{
	struct rlimit files;

	ASSERT_OK(getrlimit(RLIMIT_NOFILE, &files));
	files.rlim_cur = 4200;
	if (setrlimit(RLIMIT_NOFILE, &files))
		th_skip("the limit on open files is below 4200");
	for (int i = 1; i < 4096; i++)
		file_open("sys/events", O_RDONLY);
	EXPECT_ERRNO(ENFILE, open("sys/ctl", O_RDWR));
	EXPECT_EQ(0, mount_stat(0, "files"));
	close(ctl);
	EXPECT_TRUE(EVENTUALLY(open("sys/ctl", O_RDWR) >= 0));
}

TEST(connections_are_limited_for_each_user)
{
	static struct mount mount;
	int wire = -1, refused;

	ASSERT_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 128, 128 }));
	mount_start(&mount, "size=8M");
	for (int i = 0; i < 128 / 4; i++)
		wire = wire_open();
	EXPECT_EQ(EUSERS, wire_try(&refused));
	EXPECT_EQ(0, read(refused, &refused, 1));
	if (!geteuid())
		EXPECT_EQ(0, AS_USER(BOB, wire_try(&refused)));
	close(wire);
	EXPECT_TRUE(EVENTUALLY(!wire_try(&wire) || close(wire)));
	mount_stop(&mount);
}

MOUNT_TEST(bad_requests_are_answered, "size=8M")
{
	struct gm_wire_wish twice[2] = { 0 };
	int wire = wire_open();
	uint64_t id;

	handle_make("dev0/a", 100, 1);
	twice[0].id = twice[1].id = id = wire_claim(wire, "dev0/a", false);
	EXPECT_EQ(-EOPNOTSUPP, WIRE(wire, GREETING).error);
	EXPECT_EQ(-EINVAL, WIRE(wire, FORGET, .id = id, .flags = 1).error);
	EXPECT_EQ(-EBADF, WIRE(wire, EXPORT, .id = id, .count = 1).error);
	EXPECT_EQ(-EBADF, WIRE(wire, RELEASE, .id = id).error);
	EXPECT_EQ(-EBADF, WIRE(wire, FORGET, .id = id + 1).error);
	EXPECT_EQ(0, WIRE(wire, ACQUIRE).error);
	EXPECT_EQ(EINVAL, wire_acquire(wire, (struct gm_wire_wish){ id, .reserved = 1 }));
	wire_send(wire, (struct gm_wire_request){ .op = GM_WIRE_ACQUIRE, .count = 2 }, twice);
	EXPECT_EQ(-EBADF, wire_reply(wire, NULL).error);
	EXPECT_EQ(0, wire_acquire(wire, twice[0]));
	EXPECT_EQ(EBADF, wire_acquire(wire, twice[0]));
	EXPECT_EQ(1, attr_number("dev0/a", "pins"));
}

MOUNT_TEST(rubbish_ends_only_its_connection, "size=8M")
{
	static const struct {
		struct gm_wire_request request;
		size_t size;
	} cases[] = {
		{ { GM_WIRE_VERSION, .op = GM_WIRE_REDEEM }, 1 },
		{ { GM_WIRE_VERSION, .op = GM_WIRE_REDEEM }, sizeof(struct gm_wire_request) + 1 },
		{ { GM_WIRE_VERSION + 1, .op = GM_WIRE_REDEEM }, sizeof(struct gm_wire_request) },
		{ { GM_WIRE_VERSION, GM_WIRE_ACQUIRE, .count = 1 },
		  sizeof(struct gm_wire_request) },
		{ { GM_WIRE_VERSION, GM_WIRE_ACQUIRE, .count = GM_WIRE_MAX_ACQUIRE + 1 },
		  sizeof(struct gm_wire_request) +
			  (GM_WIRE_MAX_ACQUIRE + 1) * sizeof(struct gm_wire_wish) },
	};
	static char message[KIB(160)];

	handle_make("dev0/a", 100, 1);
	wire_attach(wire_open(), "dev0/a", false);
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		int wire = wire_open();

		wire_attach(wire, "dev0/a", true);
		memcpy(message, &cases[i].request, sizeof(cases[i].request));
		ASSERT_EQ(cases[i].size, send(wire, message, cases[i].size, 0));
		EXPECT_EQ(0, read(wire, message, 1)) TH_LOG("in case %zu", i);
		EXPECT_TRUE(EVENTUALLY(attr_number("dev0/a", "pins") == 1));
	}
}

MOUNT_TEST(random_requests_leak_nothing, "size=4M")
{
	int wire = wire_open();
	uint64_t seed = 1, last = 0;

	for (int i = 0; i < 3; i++)
		handle_make(th_format("dev0/%d", i), KIB(700) * i * i, 1);
	for (int i = 0; i < 1500; i++) {
		uint64_t r = th_random(&seed);
		struct gm_wire_request request = {
			.op = GM_WIRE_ACQUIRE + r % 4,
			.id = last - (r >> 8) % 4,
			.first = (r >> 16) % 3,
			.count = (r >> 24) % 3,
		};
		struct gm_wire_wish items[2] = { { request.id, .flags = !((r >> 32) % 8) },
						 { .id = last - (r >> 40) % 4 } };

		if (i % 8 == 0)
			last = wire_claim(wire, th_format("dev0/%d", (int)(r >> 48) % 3), r >> 63);
		wire_send(wire, request, request.op == GM_WIRE_ACQUIRE ? items : NULL);
		ASSERT_EQ(request.op, wire_reply(wire, NULL).op);
	}
	close(wire);
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "pinned_bytes")));
	EXPECT_TRUE(file_holds("dev0/2", KIB(2800), 1));
}

MOUNT_TEST(silence_and_deafness_delay_nobody, "size=32M,threads=1")
{
	struct gm_wire_request request = { GM_WIRE_VERSION, GM_WIRE_EXPORT, .count = 64 };
	int deaf = wire_open(), good = wire_open();
	size_t before;

	handle_make("dev0/a", MIB(16), 1);
	request.id = wire_attach(deaf, "dev0/a", false);
	for (int i = 0; i < 8; i++)
		wire_open();
	before = daemon_descriptors(mount);
	for (int round = 0; round < 3; round++, usleep(20000))
		while (send(deaf, &request, sizeof(request), MSG_DONTWAIT) > 0)
			continue;
	EXPECT_EQ(0, WIRE(good, FORGET, .id = wire_attach(good, "dev0/a", true)).error);
	EXPECT_TRUE(EVENTUALLY(daemon_descriptors(mount) <= before));
	close(deaf);
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "pinned_bytes")));
}

static void expect_refusal(const char *path, const char *why)
{
	struct mount mount = { 0 };

	EXPECT_FALSE(mount_try(&mount, th_format("size=8M,socket=%s", path)));
	EXPECT_SUBSTR(why, mount_log(&mount));
}

MOUNT_TEST(a_name_in_use_is_left_alone, "size=8M")
{
	const char *file = th_format("%s/file", th_scratch());

	ASSERT_EQ(0, file_make(file, 10, 1));
	expect_refusal(file, "is not a socket");
	expect_refusal(th_format("%s/%0120d", th_scratch(), 0), "at most 107 bytes");
	expect_refusal(th_format("%s.socket", mount->root), "another program listens");
	EXPECT_TRUE(file_holds(file, 10, 1));
	ASSERT_OK(chdir(mount->root));
	wire_open();
}

/* Mount in the background with no socket=, which the fixture cannot. */
static struct gpumem_ioc_info mount_by_default(const char *root)
{
	const char *daemon = th_format("%s/fs/gpumemfs", th_build_dir());
	struct gpumem_ioc_info info;
	int fd;

	mkdir(root, 0755);
	ASSERT_EQ(0, child_result(IN_CHILD(
			     execl(daemon, daemon, root, "-odriver=emu,chardev=none", NULL))));
	fd = file_open(root, O_RDONLY);
	info = ASK(fd, INFO, info);
	close(fd);
	return info;
}

TEST(the_default_name_follows_the_mount_point)
{
	const char *a = th_format("%s/a", th_scratch()), *b = th_format("%s/b", th_scratch());
	struct gpumem_ioc_info first, second, other;
	struct statvfs st;

	if (access("/dev/fuse", R_OK | W_OK))
		th_skip("no FUSE: /dev/fuse: %m");
	setenv("XDG_RUNTIME_DIR", th_scratch(), 1);
	first = mount_by_default(a);
	other = mount_by_default(b);
	kill((pid_t)first.pid, SIGKILL);
	EXPECT_TRUE(EVENTUALLY(statvfs(a, &st) && errno == ENOTCONN));
	second = mount_by_default(a);
	EXPECT_STREQ(first.socket, second.socket);
	EXPECT_STRNE(first.socket, other.socket);
	EXPECT_NE(first.instance, second.instance);
	EXPECT_OK(chdir(a));
	wire_open();
	EXPECT_OK(chdir("/"));

	kill((pid_t)second.pid, SIGTERM);
	kill((pid_t)other.pid, SIGTERM);
	EXPECT_TRUE(EVENTUALLY(!exists(second.socket) && !exists(other.socket)));
	EXPECT_TRUE(exists(dirname(other.socket)));
}

TEST_HARNESS_MAIN
