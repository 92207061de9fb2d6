// SPDX-License-Identifier: Apache-2.0
/* Leases on the attach socket, with clients that are slow, silent or untruthful. */
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "tests/ipc/rig.h"

#define SIZE MIB(4)
#define ROOM "size=8M,turn=0.05"
#define RECORDS_SIZE (GM_WIRE_MAX_LEASES * sizeof(struct gm_wire_record))

struct lessee {
	int wire, recalls, memory;
	struct gm_wire_record *records;
};

static struct lessee subscribe(void)
{
	struct lessee lessee = { wire_open(), -1, -1, NULL };
	int fds[GM_WIRE_MAX_FDS];

	wire_send(lessee.wire, (struct gm_wire_request){ .op = GM_WIRE_SUBSCRIBE }, NULL);
	ASSERT_EQ(2, wire_reply(lessee.wire, fds).count);
	lessee.recalls = fds[0];
	lessee.memory = fds[1];
	lessee.records = mmap(NULL, RECORDS_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fds[1], 0);
	ASSERT_NE(MAP_FAILED, lessee.records);
	return lessee;
}

/* Its record has the same number as it does. */
static uint64_t lease(struct lessee lessee, const char *path)
{
	uint64_t id = wire_claim(lessee.wire, path, true);

	ASSERT_EQ(0, WIRE(lessee.wire, LEASE, .id = id, .first = id).error);
	return id;
}

static void ask_for(struct lessee lessee, uint64_t id, uint64_t timeout_ms)
{
	const struct gm_wire_request request = { .op = GM_WIRE_ACQUIRE,
						 .flags = GM_WIRE_TIMEOUT,
						 .count = 1,
						 .timeout_ms = timeout_ms };

	wire_send(lessee.wire, request, &(struct gm_wire_wish){ .id = id });
}

static int acquire(struct lessee lessee, uint64_t id)
{
	ask_for(lessee, id, UINT32_MAX);
	return -wire_reply(lessee.wire, NULL).error;
}

static uint64_t lease_new(struct lessee lessee, const char *path, size_t size, bool mapped)
{
	uint64_t id;

	ASSERT_EQ(0, file_make(path, size, 1));
	id = lease(lessee, path);
	ASSERT_EQ(0, mapped ? acquire(lessee, id) : 0);
	return id;
}

static struct gm_wire_recall next_recall(struct lessee lessee)
{
	struct gm_wire_recall recall;

	ASSERT_EQ(sizeof(recall), recv(lessee.recalls, &recall, sizeof(recall), MSG_TRUNC));
	ASSERT_OK(send(lessee.recalls, &recall, sizeof(recall), 0));
	return recall;
}

static bool has_message(int fd)
{
	return poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 0);
}

MOUNT_TEST(a_recall_goes_only_on_the_socket_that_was_asked_for, ROOM ",recall=600")
{
	struct lessee holder = subscribe(), newcomer = subscribe();
	uint64_t wanted = lease_new(newcomer, "dev0/c", SIZE, false), a, b;
	int plain = wire_open();
	struct gm_wire_recall recall;

	a = lease_new(holder, "dev0/a", SIZE, true);
	ASSERT_EQ(0, file_make("dev0/b", SIZE, 2));
	b = wire_attach(plain, "dev0/b", false);
	ask_for(newcomer, wanted, UINT32_MAX);
	recall = next_recall(holder);
	EXPECT_EQ(a, recall.id);
	EXPECT_EQ(1, recall.serial);
	EXPECT_EQ(600000, recall.patience_ms);
	EXPECT_FALSE(has_message(holder.wire) || has_message(plain) || has_message(newcomer.wire));
	EXPECT_EQ(0, WIRE(holder.wire, RELEASE, .id = a, .first = 1).error);
	EXPECT_EQ(0, wire_reply(newcomer.wire, NULL).error);
	EXPECT_EQ(0, WIRE(plain, FORGET, .id = b).error);
}

MOUNT_TEST(a_release_that_crosses_an_acquire_is_refused, ROOM)
{
	struct lessee lessee = subscribe();
	uint64_t a = lease_new(lessee, "dev0/a", SIZE, true);

	EXPECT_EQ(0, acquire(lessee, a));
	EXPECT_EQ(-EAGAIN, WIRE(lessee.wire, RELEASE, .id = a, .first = 1).error);
	EXPECT_EQ(SIZE, WIRE(lessee.wire, EXPORT, .id = a, .count = 8).span);
	EXPECT_EQ(0, WIRE(lessee.wire, RELEASE, .id = a, .first = 2).error);
	EXPECT_EQ(-EBADF, WIRE(lessee.wire, RELEASE, .id = a, .first = 2).error);
	EXPECT_EQ(-EBADF, WIRE(lessee.wire, EXPORT, .id = a, .count = 8).error);
}

MOUNT_TEST(waiting_requests_keep_neither_each_other_nor_a_release_out, ROOM ",recall=600")
{
	struct lessee lessee = subscribe();
	uint64_t wanted = lease_new(lessee, "dev0/c", SIZE, false);
	uint64_t all = lease_new(lessee, "dev0/a", 2 * SIZE, true);

	for (int i = 0; i < 3; i++)
		ask_for(lessee, wanted, UINT32_MAX);
	EXPECT_EQ(all, next_recall(lessee).id);
	EXPECT_EQ(-EBADF, WIRE(lessee.wire, FORGET, .id = wanted).error);
	EXPECT_EQ(-EBADF, WIRE(lessee.wire, UNLEASE, .id = wanted).error);
	wire_send(lessee.wire,
		  (struct gm_wire_request){ .op = GM_WIRE_RELEASE, .id = all, .first = 1 }, NULL);
	for (int i = 0; i < 4; i++)
		EXPECT_EQ(0, wire_reply(lessee.wire, NULL).error);
	EXPECT_EQ(0, WIRE(lessee.wire, RELEASE, .id = wanted, .first = 3).error);
}

MOUNT_TEST(a_silent_or_untruthful_client_is_named_and_delays_only_who_needs_it, ROOM ",recall=0.05")
{
	struct lessee liar = subscribe(), other = subscribe();
	uint64_t all = lease_new(other, "dev0/all", 2 * SIZE, false);
	uint64_t half = lease_new(other, "dev0/half", SIZE, false);
	struct gm_wire_reply reply;

	lease_new(liar, "dev0/kept", SIZE, true);
	memset(liar.records, 0xff, RECORDS_SIZE);
	EXPECT_ERRNO(EPERM, ftruncate(liar.memory, 0));
	EXPECT_ERRNO(EPERM, ftruncate(liar.memory, 2 * RECORDS_SIZE));
	ASSERT_OK(send(liar.recalls, "?", 1, 0));
	ask_for(other, all, 600);
	reply = wire_reply(other.wire, NULL);
	EXPECT_EQ(-ENOSPC, reply.error);
	EXPECT_SUBSTR("dev0/kept", (char *)reply.sizes);
	EXPECT_SUBSTR(th_format("%d", getpid()), (char *)reply.sizes);

	ask_for(other, all, UINT32_MAX);
	EXPECT_EQ(0, acquire(other, half));
	EXPECT_EQ(0, WIRE(other.wire, RELEASE, .id = half, .first = 1).error);
	close(liar.wire);
	EXPECT_EQ(0, wire_reply(other.wire, NULL).error);
}

static void recall_hundreds(void)
{
	struct lessee holder = subscribe(), newcomer = subscribe();
	uint64_t wanted = lease_new(newcomer, "dev0/all", MIB(32), false);
	bool seen[201] = { 0 };

	for (size_t i = 1; i < ARRAY_SIZE(seen); i++)
		ASSERT_EQ(i, lease_new(holder, th_format("dev0/%zu", i), 1, true));
	ask_for(newcomer, wanted, UINT32_MAX);
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == 1));
	usleep(300000);
	for (size_t i = 1; i < ARRAY_SIZE(seen); i++) {
		const struct gm_wire_recall recall = next_recall(holder);

		ASSERT_TRUE(recall.id < ARRAY_SIZE(seen) && !seen[recall.id]);
		seen[recall.id] = true;
		ASSERT_EQ(0, WIRE(holder.wire, RELEASE, .id = recall.id, .first = 1).error);
	}
	EXPECT_EQ(0, wire_reply(newcomer.wire, NULL).error);
}

TEST(more_recalls_than_the_socket_holds_all_arrive)
{
	static struct mount mount;

	mount_emulator(&mount);
	ASSERT_OK(setenv("GPUMEM_EMU_GRANULARITY", "65536", 1));
	mount_start(&mount, "size=32M,recall=600");
	recall_hundreds();
	mount_stop(&mount);
}

MOUNT_TEST(a_deleted_file_is_freed_without_a_forget, ROOM)
{
	struct lessee lessee = subscribe();
	uint64_t a = lease_new(lessee, "dev0/a", SIZE, true);
	uint64_t b = lease_new(lessee, "dev0/b", SIZE, false);

	ASSERT_OK(unlink("dev0/a") ?: unlink("dev0/b"));
	EXPECT_EQ(GM_WIRE_DELETED, lessee.records[a].flags & lessee.records[b].flags);
	EXPECT_TRUE(EVENTUALLY(mount_stat(0, "files") == 1));
	EXPECT_EQ(a, next_recall(lessee).id);
	EXPECT_EQ(0, WIRE(lessee.wire, RELEASE, .id = a, .first = 1).error);
	EXPECT_TRUE(EVENTUALLY(mount_stat(0, "files") == 0));
	EXPECT_EQ(ESTALE, acquire(lessee, a));
	EXPECT_EQ(0, WIRE(lessee.wire, FORGET, .id = a).error);
	EXPECT_EQ(0, WIRE(lessee.wire, UNLEASE, .id = b).error);
	EXPECT_EQ(ESTALE, acquire(lessee, b));
}

MOUNT_TEST(stores_through_a_mapping_reach_a_lease_that_comes_in, ROOM)
{
	struct lessee lessee = subscribe();
	uint64_t a = lease_new(lessee, "dev0/a", SIZE, false);
	int fd = file_open("dev0/a", O_RDWR);
	char *map = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	uint64_t version = ASK(fd, STAT, stat).version;

	ASSERT_NE(MAP_FAILED, map);
	pattern_fill(map, SIZE, 0, 9);
	EXPECT_EQ(0, acquire(lessee, a));
	EXPECT_LT(version + 1, ASK(fd, STAT, stat).version);
	EXPECT_EQ(0, WIRE(lessee.wire, RELEASE, .id = a, .first = 1).error);
	EXPECT_TRUE(file_holds("dev0/a", SIZE, 9));
	ASSERT_OK(munmap(map, SIZE));
}

static int lease_past_the_limit(void)
{
	struct lessee lessee = subscribe();
	uint64_t a = lease_new(lessee, "dev0/a", SIZE, true);
	uint64_t b = lease_new(lessee, "dev0/b", SIZE, true);

	EXPECT_EQ(0, WIRE(lessee.wire, UNLEASE, .id = a).error);
	EXPECT_EQ(-EDQUOT, WIRE(lessee.wire, UNLEASE, .id = b).error);
	EXPECT_EQ(0, WIRE(lessee.wire, LEASE, .id = a).error);
	EXPECT_EQ(0, WIRE(lessee.wire, UNLEASE, .id = b).error);
	EXPECT_EQ(SIZE, mount_stat(0, "pinned_bytes"));
	return 0;
}

MOUNT_TEST(only_a_firm_hold_counts_against_user_hold, ROOM ",user_hold=4M")
{
	if (geteuid())
		th_skip("it needs root");
	EXPECT_EQ(0, AS_USER(ALICE, lease_past_the_limit()));
}

static int acquire_two(struct lessee lessee, struct gm_wire_wish one, struct gm_wire_wish two)
{
	wire_send(lessee.wire, (struct gm_wire_request){ .op = GM_WIRE_ACQUIRE, .count = 2 },
		  (struct gm_wire_wish[]){ one, two });
	return -wire_reply(lessee.wire, NULL).error;
}

static int acquire_with(struct lessee lessee, uint32_t flags, uint32_t count, uint64_t id)
{
	wire_send(lessee.wire,
		  (struct gm_wire_request){ .op = GM_WIRE_ACQUIRE, .flags = flags, .count = count },
		  (struct gm_wire_wish[]){ { .id = id }, { .id = 99, .flags = GM_WIRE_OUTER } });
	return -wire_reply(lessee.wire, NULL).error;
}

MOUNT_TEST(only_a_standing_offer_can_be_taken, ROOM)
{
	struct lessee lessee = subscribe();
	const uint64_t id = lease_new(lessee, "dev0/a", 100, false);
	const uint64_t plain = wire_claim(lessee.wire, "dev0/a", false);

	EXPECT_EQ(EAGAIN, acquire_with(lessee, GM_WIRE_TAKE, 1, id));
	EXPECT_EQ(-EBADF, WIRE(lessee.wire, EXPORT, .id = id, .count = 1).error);
	EXPECT_EQ(EINVAL, acquire_with(lessee, GM_WIRE_TAKE, 2, id));
	EXPECT_EQ(EINVAL, acquire_with(lessee, GM_WIRE_TAKE | GM_WIRE_TIMEOUT, 1, id));
	EXPECT_EQ(EINVAL, acquire_with(lessee, GM_WIRE_TAKE, 1, plain));
	EXPECT_EQ(EINVAL, acquire_with(lessee, GM_WIRE_OFFERS, 1, plain));
	EXPECT_EQ(0, acquire_with(lessee, GM_WIRE_OFFERS, 1, id));
	EXPECT_EQ(EAGAIN, acquire_with(lessee, GM_WIRE_TAKE, 1, id));
}

MOUNT_TEST(bad_requests_are_answered, ROOM)
{
	struct lessee lessee = subscribe();
	const struct gm_wire_wish a = { .id = lease_new(lessee, "dev0/a", 100, false) };
	const struct gm_wire_wish plain = { .id = wire_claim(lessee.wire, "dev0/a", false) };
	const struct gm_wire_wish outer = { .id = 99, .flags = GM_WIRE_OUTER };
	int wire = lessee.wire, old = wire_open();

	EXPECT_EQ(-EINVAL, WIRE(old, LEASE, .id = wire_claim(old, "dev0/a", false)).error);
	EXPECT_EQ(-EBUSY, WIRE(wire, SUBSCRIBE).error);
	EXPECT_EQ(-EBADF, WIRE(wire, LEASE, .id = a.id).error);
	EXPECT_EQ(-EBADF, WIRE(wire, UNLEASE, .id = plain.id).error);
	EXPECT_EQ(-EINVAL, WIRE(wire, LEASE, .id = plain.id, .first = GM_WIRE_MAX_LEASES).error);
	EXPECT_EQ(-EINVAL,
		  WIRE(wire, LEASE, .flags = GM_WIRE_START, .id = plain.id, .count = MIB(2)).error);
	EXPECT_EQ(-EBUSY,
		  WIRE(wire, LEASE, .flags = GM_WIRE_START, .id = plain.id, .count = 8).error);
	EXPECT_EQ(EBADF, acquire_two(lessee, a, a));
	EXPECT_EQ(EINVAL, acquire_two(lessee, a, plain));
	EXPECT_EQ(EINVAL, acquire_two(lessee, plain, a));
	EXPECT_EQ(EINVAL, acquire_two(lessee, outer, plain));
	EXPECT_EQ(EINVAL, wire_acquire(wire, (struct gm_wire_wish){ a.id, .generation = 1 }));
	EXPECT_EQ(0, acquire_two(lessee, outer, a));
	EXPECT_EQ(0, WIRE(wire, FORGET, .id = a.id).error);
	EXPECT_EQ(2, WIRE(wire, SUBSCRIBE).count);
	EXPECT_EQ(0, read(lessee.recalls, &old, 1));
}

TEST(a_subscription_counts_as_a_connection)
{
	static struct mount mount;
	struct lessee lessee;
	int last = -1;

	ASSERT_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 128, 128 }));
	mount_start(&mount, ROOM);
	lessee = subscribe();
	for (int i = 2; i < 128 / 4; i++)
		last = wire_open();
	EXPECT_EQ(-EUSERS, WIRE(last, SUBSCRIBE).error);
	close(lessee.wire);
	EXPECT_TRUE(EVENTUALLY(!WIRE(last, SUBSCRIBE).error));
	mount_stop(&mount);
}

TEST_HARNESS_MAIN
