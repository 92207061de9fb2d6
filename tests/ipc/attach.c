// SPDX-License-Identifier: Apache-2.0
/* What attaching does to a file, seen from the socket and from the mount. */
#include <stdio.h>
#include <sys/mman.h>
#include <sys/time.h>

#include "tests/ipc/rig.h"

static void ask_for(int wire, uint64_t tag, const struct gm_wire_wish *items, uint32_t count,
		    uint64_t timeout_ms)
{
	const struct gm_wire_request request = {
		.op = GM_WIRE_ACQUIRE,
		.flags = GM_WIRE_TIMEOUT,
		.tag = tag,
		.count = count,
		.timeout_ms = timeout_ms,
	};

	wire_send(wire, request, items);
}

MOUNT_TEST(extents_come_in_batches, "size=32M")
{
	uint64_t handle = handle_make("dev0/a", MIB(9), 1), span = 0;
	int wire = wire_open();
	uint64_t id = wire_attach(wire, "dev0/a", false);
	struct gm_wire_reply file = WIRE(wire, EXPORT, .id = id);

	EXPECT_EQ(handle, file.handle);
	EXPECT_EQ(MIB(9), file.size);
	EXPECT_EQ(MIB(10), file.span);
	EXPECT_LT(2, file.extents);
	for (uint32_t first = 0; first < file.extents; first += 2) {
		struct gm_wire_reply batch =
			WIRE(wire, EXPORT, .id = id, .first = first, .count = 2);

		span += batch.sizes[0] + batch.sizes[1];
	}
	EXPECT_EQ(file.span, span);
	EXPECT_EQ(-EINVAL, WIRE(wire, EXPORT, .id = id, .first = file.extents + 1).error);
	EXPECT_EQ(-EINVAL, WIRE(wire, EXPORT, .id = id, .count = GM_WIRE_MAX_FDS + 1).error);

	handle_make("dev0/empty", 0, 1);
	id = wire_attach(wire, "dev0/empty", true);
	EXPECT_EQ(0, WIRE(wire, EXPORT, .id = id, .count = 1).count);
}

MOUNT_TEST(holds_until_the_connection_ends, "size=8M")
{
	int wire = wire_open();

	handle_make("dev0/a", MIB(2), 1);
	wire_attach(wire, "dev0/a", false);
	EXPECT_EQ(1, attr_number("dev0/a", "pins"));
	EXPECT_EQ(EBUSY, attr_set("dev0/a", "state", "swapped"));
	EXPECT_ERRNO(EBUSY, truncate("dev0/a", 1));
	ASSERT_OK(unlink("dev0/a"));
	EXPECT_EQ(MIB(2), mount_stat(0, "deleted_bytes"));
	EXPECT_SUBSTR(th_format("\"deleted\":true,\"holders\":[%d]}", getpid()),
		      text_read("sys/dev0/allocations"));
	close(wire);
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "files")));
	EXPECT_SUBSTR("\"event\":\"attach\"", text_read("sys/events"));
	EXPECT_SUBSTR("\"event\":\"detach\"", text_read("sys/events"));
}

MOUNT_TEST(times_say_that_it_is_in_use, "size=8M")
{
	const struct timeval long_ago[2] = { { 1000, 0 }, { 1000, 0 } };
	int wire = wire_open();

	handle_make("dev0/a", 100, 1);
	for (int writable = 0; writable < 2; writable++) {
		struct stat before, after;
		uint64_t id;

		ASSERT_OK(utimes("dev0/a", long_ago));
		ASSERT_EQ(1000, file_stat("dev0/a").st_atime);
		id = wire_attach(wire, "dev0/a", writable);
		before = file_stat("dev0/a");
		after = file_stat("dev0/a");
		EXPECT_NE(before.st_atim.tv_nsec, after.st_atim.tv_nsec);
		EXPECT_EQ(writable, after.st_mtime != 1000);
		ASSERT_EQ(0, WIRE(wire, FORGET, .id = id).error);
		EXPECT_LE(after.st_atime, file_stat("dev0/a").st_atime);
		EXPECT_LE(after.st_mtime, file_stat("dev0/a").st_mtime);
	}
}

/* The emulator's descriptors are memory files, which stand in here for a GPU's stores. */
MOUNT_TEST(mappings_agree_at_attach_and_detach, "emu_devices=1,size=8M")
{
	int wire = wire_open(), fd, extent;
	char *mapped, seen[4] = "";
	uint64_t id;

	handle_make("dev0/a", MIB(2), ZEROS);
	fd = file_open("dev0/a", O_RDWR);
	mapped = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	ASSERT_NE(MAP_FAILED, mapped);
	id = wire_claim(wire, "dev0/a", true);
	memcpy(mapped, "cpu", 4);
	ASSERT_EQ(0, wire_acquire(wire, (struct gm_wire_wish){ .id = id }));
	wire_send(wire, (struct gm_wire_request){ .op = GM_WIRE_EXPORT, .id = id, .count = 1 },
		  NULL);
	ASSERT_EQ(1, wire_reply(wire, &extent).count);
	EXPECT_EQ(4, pread(extent, seen, 4, 0));
	EXPECT_STREQ("cpu", seen);

	EXPECT_STREQ("cpu", mapped);
	ASSERT_EQ(4, pwrite(extent, "gpu", 4, 0));
	EXPECT_EQ(4, pread(fd, seen, 4, 0));
	EXPECT_STREQ("gpu", seen);
	EXPECT_EQ('p', mapped[1]);
	ASSERT_EQ(4, pwrite(extent, "end", 4, 0));
	ASSERT_EQ(0, WIRE(wire, RELEASE, .id = id).error);
	EXPECT_STREQ("end", mapped);
}

MOUNT_TEST(reacquiring_notices_changes, "size=8M")
{
	struct gm_wire_wish item = { .flags = GM_WIRE_UNCHANGED };
	int wire = wire_open(), fd;
	uint64_t writer;

	handle_make("dev0/a", MIB(2), 1);
	item.id = wire_attach(wire, "dev0/a", true);
	item.generation = WIRE(wire, EXPORT, .id = item.id).generation;
	item.version = WIRE(wire, RELEASE, .id = item.id).version;
	ASSERT_FALSE(attr_set("dev0/a", "state", "swapped") || rename("dev0/a", "dev0/b"));
	EXPECT_EQ(0, wire_acquire(wire, item));

	writer = wire_attach(wire, "dev0/b", true);
	item.version = WIRE(wire, RELEASE, .id = item.id).version;
	EXPECT_EQ(ESTALE, wire_acquire(wire, item));
	item.version = WIRE(wire, FORGET, .id = writer).version;
	fd = file_open("dev0/b", O_WRONLY);
	ASSERT_EQ(1, write(fd, "x", 1));
	EXPECT_EQ(ESTALE, wire_acquire(wire, item));
	item.flags = 0;
	EXPECT_EQ(0, wire_acquire(wire, item));

	EXPECT_EQ(0, WIRE(wire, RELEASE, .id = item.id).error);
	ASSERT_FALSE(ftruncate(fd, 1) || close(fd));
	EXPECT_EQ(ESTALE, wire_acquire(wire, item));
	ASSERT_OK(unlink("dev0/b"));
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "files")));
	EXPECT_EQ(ESTALE, wire_acquire(wire, (struct gm_wire_wish){ .id = item.id }));
}

DOOR_TEST(several_are_acquired_all_or_none, "size=6M")
{
	uint64_t first = handle_make("dev0/0", 100, 1), version = handle_stat(ctl, first).version;
	struct gm_wire_wish items[4] = { 0 };
	struct gm_wire_reply reply;
	int wire = wire_open();

	for (int i = 0; i < 4; i++) {
		if (i)
			handle_make(th_format("dev0/%d", i), 100, 1);
		items[i].id = wire_claim(wire, th_format("dev0/%d", i), true);
	}
	ask_for(wire, 0, items, 4, 10);
	EXPECT_EQ(-ENOSPC, wire_reply(wire, NULL).error);
	items[2].generation = 1;
	ask_for(wire, 0, items, 3, 10);
	reply = wire_reply(wire, NULL);
	EXPECT_EQ(-ESTALE, reply.error);
	EXPECT_EQ(2, reply.failed);
	EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
	EXPECT_EQ(version, handle_stat(ctl, first).version);

	items[2].generation = 0;
	ask_for(wire, 0, items, 3, 10);
	EXPECT_EQ(0, wire_reply(wire, NULL).error);
	EXPECT_EQ(MIB(6), mount_stat(0, "pinned_bytes"));
	EXPECT_TRUE(file_holds("dev0/2", 100, 1));
}

MOUNT_TEST(a_wait_blocks_nothing_and_can_be_ended, "size=2M")
{
	struct gm_wire_wish item = { 0 };
	int wire = wire_open(), other = wire_open();
	uint64_t held;

	handle_make("dev0/a", MIB(2), 1);
	handle_make("dev0/b", MIB(2), 2);
	held = wire_attach(wire, "dev0/b", false);
	item.id = wire_claim(wire, "dev0/a", false);

	ask_for(wire, 7, &item, 1, UINT64_MAX);
	EXPECT_EQ(-EBADF, WIRE(wire, FORGET, .id = item.id).error);
	wire_send(wire, (struct gm_wire_request){ .op = GM_WIRE_CANCEL, .tag = 7 }, NULL);
	EXPECT_EQ(-EINTR, wire_reply(wire, NULL).error);

	ask_for(other, 0, &(struct gm_wire_wish){ .id = wire_claim(other, "dev0/a", false) }, 1,
		UINT64_MAX);
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == 1));
	close(other);
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == 0));

	ask_for(wire, 8, &item, 1, UINT64_MAX);
	EXPECT_EQ(0, WIRE(wire, RELEASE, .id = held).error);
	EXPECT_EQ(0, wire_reply(wire, NULL).error);
	EXPECT_EQ(1, attr_number("dev0/a", "pins"));

	/* The daemon must stop with one attach held and another waiting. */
	ask_for(wire, 9, &(struct gm_wire_wish){ .id = held }, 1, UINT64_MAX);
	EXPECT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == 1));
}

MOUNT_TEST(any_attach_drops_set_id_bits, "size=8M")
{
	int wire = wire_open();

	handle_make("dev0/a", 100, 1);
	for (int writable = 0; writable < 2; writable++) {
		uint64_t id;

		ASSERT_OK(chmod("dev0/a", 06755));
		id = wire_attach(wire, "dev0/a", writable);
		EXPECT_EQ(S_IFREG | 0755, file_stat("dev0/a").st_mode);
		ASSERT_OK(chmod("dev0/a", 06755));
		ASSERT_EQ(0, WIRE(wire, FORGET, .id = id).error);
		EXPECT_EQ(S_IFREG | 0755, file_stat("dev0/a").st_mode);
	}
}

TEST_HARNESS_MAIN
