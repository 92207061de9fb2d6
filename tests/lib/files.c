// SPDX-License-Identifier: Apache-2.0
/* What needs no driver: mounts, devices, files by path, waiting and events. */
#include <inttypes.h>
#include <poll.h>

#include "tests/lib/client.h"

static const char *root_of(const char *path)
{
	static char root[PATH_MAX];

	return gpumem_find(path, root, sizeof(root)) ? gpumem_error() : root;
}

CLIENT_TEST(there_is_one_primary_client_while_it_is_open, "")
{
	struct gpumem *first, *second;

	ASSERT_OK(gpumem_open_primary(".", &first));
	ASSERT_OK(gpumem_open_primary("dev0/new", &second));
	EXPECT_TRUE(first == second && first != client);
	gpumem_close(first);
	EXPECT_STREQ(server.root, gpumem_root(second));
	gpumem_close(second);
	ASSERT_OK(gpumem_open_primary(".", &first));
	EXPECT_STREQ(server.root, gpumem_root(first));
	gpumem_close(first);
}

CLIENT_TEST(the_mount_is_found_from_any_path, "")
{
	const char *link = th_format("%s/link", th_scratch());
	char root[PATH_MAX];

	ASSERT_OK(symlink(th_format("%s/dev0", server.root), link));
	EXPECT_STREQ(server.root, gpumem_root(client));
	EXPECT_STREQ(server.root, root_of("sys/dev0/info"));
	EXPECT_STREQ(server.root, root_of("dev0/not/yet/"));
	EXPECT_STREQ(server.root, root_of(th_format("%s/new", link)));
	EXPECT_FAILS(ENODEV, "..: not in a gpumemfs", gpumem_find("..", root, sizeof(root)));
	EXPECT_FAILS(ENODEV, "/nowhere", gpumem_find("/nowhere", root, sizeof(root)));
	EXPECT_FAILS(ENOENT, "No such", gpumem_find("", root, sizeof(root)));
	EXPECT_FAILS(ERANGE, "too long", gpumem_find(".", root, strlen(server.root)));
	EXPECT_FAILS(ENAMETOOLONG, "too long", gpumem_find(th_format("%9000d", 1), root, 9));
	setenv("GPUMEM_ROOT", link, 1);
	EXPECT_STREQ(server.root, root_of(NULL));
	setenv("GPUMEM_ROOT", th_scratch(), 1);
	EXPECT_FAILS(ENODEV, "GPUMEM_ROOT", gpumem_find(NULL, root, sizeof(root)));
	EXPECT_FAILS(ENODEV, th_format("not mounted; run gpumemfs %s first", th_scratch()),
		     gpumem_find(th_format("%s/dev0/a", th_scratch()), root, sizeof(root)));
	EXPECT_FAILS(ENODEV, "not in a gpumemfs",
		     gpumem_find(th_format("%s2/a", th_scratch()), root, sizeof(root)));
}

CLIENT_TEST(devices_are_told_apart, "emu_devices=2,split=8M:16M/32M")
{
	const char *uuid = mount_info(2, "uuid");
	struct gpumem_device *device;
	uint64_t value;

	EXPECT_EQ(3, gpumem_device_count(client));
	EXPECT_EQ(1, gpumem_device_of_path(client, "dev0/../dev1/new"));
	EXPECT_FAILS(ENODEV, "not on a device", gpumem_device_of_path(client, "sys/dev0"));
	EXPECT_FAILS(EXDEV, "not in the mount", gpumem_device_of_path(client, server.log));
	EXPECT_EQ(0, gpumem_device_of_uuid(client, mount_info(1, "uuid")));
	EXPECT_EQ(2, gpumem_device_of_uuid(client, uuid + strlen("GPU-")));
	EXPECT_FAILS(ENODEV, "GPU-none", gpumem_device_of_uuid(client, "GPU-none"));

	EXPECT_FAILS(ENODEV, "dev3: the mount has no such", gpumem_device_read(client, 3, &device));
	ASSERT_DONE(gpumem_device_read(client, 2, &device));
	EXPECT_STREQ("name", gpumem_device_key(device, 0));
	EXPECT_NULL(gpumem_device_key(device, 1000));
	EXPECT_STREQ(uuid, gpumem_device_text(device, "uuid"));
	EXPECT_DONE(gpumem_device_number(device, "limit_bytes", &value));
	EXPECT_EQ(MIB(32), value);
	EXPECT_EQ(-EINVAL, gpumem_device_number(device, "uuid", &value));
	EXPECT_EQ(-ENOENT, gpumem_device_number(device, "colour", &value));
	gpumem_device_free(device);
	EXPECT_EQ(0, client_emulator()->calls[GM_EMU_ANY].count);
}

CLIENT_TEST(an_open_file_has_a_status_even_when_deleted, "size=8M")
{
	struct gpumem_stat before, after;
	int fd;

	ASSERT_EQ(0, file_make("dev0/a", 100, 1));
	fd = file_open("dev0/a", O_RDWR);
	EXPECT_DONE(gpumem_stat_fd(fd, &before));
	EXPECT_EQ(stat_of("dev0/a").handle, before.handle);
	ASSERT_EQ(1, pwrite(fd, "x", 1, 0));
	ASSERT_EQ(0, unlink("dev0/a"));
	EXPECT_DONE(gpumem_stat_fd(fd, &after));
	EXPECT_EQ(before.generation, after.generation);
	EXPECT_LT(before.version, after.version);
	EXPECT_TRUE(!before.deleted && after.deleted);
	close(fd);
	EXPECT_EQ(-EBADF, gpumem_stat_fd(fd, &after));
}

CLIENT_TEST(files_are_pinned_and_evicted_by_path, "size=8M")
{
	struct gpumem_stat stat;

	ASSERT_EQ(0, file_make("dev0/a", MIB(5), 1));
	ASSERT_EQ(0, file_make("dev0/b", MIB(5), 2));
	EXPECT_DONE(gpumem_pin("dev0/a"));
	EXPECT_DONE(gpumem_share("dev0/a", 1));
	stat = stat_of("dev0/a");
	EXPECT_STREQ(attr_get("dev0/a", "handle"), th_format("%016" PRIx64, stat.handle));
	EXPECT_EQ(attr_number("dev0/a", "generation"), stat.generation);
	EXPECT_EQ(MIB(5), stat.size);
	EXPECT_EQ(MIB(6), stat.granted);
	EXPECT_EQ(MIB(5), stat.resident_bytes);
	EXPECT_TRUE(stat.pin && stat.pins == 1 && stat.shared);
	EXPECT_FAILS(ENOSPC, "gpumem df", gpumem_prefetch("dev0/b"));
	EXPECT_DONE(gpumem_unpin("dev0/a"));
	EXPECT_DONE(gpumem_evict("dev0/a"));
	EXPECT_EQ(GPUMEM_SWAPPED, stat_of("dev0/a").state);
	EXPECT_DONE(gpumem_prefetch("dev0/b"));
	EXPECT_EQ(GPUMEM_RESIDENT, stat_of("dev0/b").state);
	EXPECT_DONE(gpumem_device_evict(client, 0));
	EXPECT_DONE(gpumem_device_compact(client, 0));
	EXPECT_EQ(0, mount_stat(0, "device_bytes"));
	EXPECT_FAILS(ENODEV, "no such device", gpumem_device_evict(client, 99));
	EXPECT_FAILS(ENODEV, server.log, gpumem_pin(server.log));
}

struct waiter {
	pthread_t thread;
	uint64_t generation;
	int result;
	_Atomic bool done;
};

static void *wait_for_a(void *data)
{
	struct waiter *waiter = data;

	waiter->result =
		gpumem_wait("dev0/d/a", waiter->generation, GPUMEM_FOREVER, &waiter->generation);
	waiter->done = true;
	return NULL;
}

static void start_waiting(struct waiter *waiter)
{
	waiter->done = false;
	ASSERT_EQ(0, pthread_create(&waiter->thread, NULL, wait_for_a, waiter));
	usleep(20000);
	EXPECT_FALSE(waiter->done);
}

static void expect_woken(struct waiter *waiter)
{
	pthread_join(waiter->thread, NULL);
	EXPECT_EQ(0, waiter->result);
	EXPECT_EQ(stat_of("dev0/d/a").generation, waiter->generation);
}

CLIENT_TEST(a_wait_ends_with_the_next_generation, "")
{
	struct waiter waiter = { 0 };
	double start;

	start_waiting(&waiter);
	ASSERT_OK(mkdir("dev0/d", 0700));
	ASSERT_EQ(0, file_make("dev0/d/a", 0, 1));
	expect_woken(&waiter);

	start_waiting(&waiter);
	ASSERT_EQ(0, file_make("dev0/d/new", 10, 1));
	ASSERT_OK(rename("dev0/d/new", "dev0/d/a"));
	expect_woken(&waiter);

	start_waiting(&waiter);
	ASSERT_OK(truncate("dev0/d/a", 20));
	expect_woken(&waiter);

	start_waiting(&waiter);
	interrupt_until(waiter.thread, &waiter.done);
	pthread_join(waiter.thread, NULL);
	EXPECT_EQ(-EINTR, waiter.result);

	start = gm_now();
	EXPECT_FAILS(ETIMEDOUT, "dev0/d/a", gpumem_wait("dev0/d/a", waiter.generation, 30, NULL));
	EXPECT_LE(0.03, gm_now() - start);
	EXPECT_DONE(gpumem_wait("dev0/d/a", 0, 0, NULL));
	EXPECT_FAILS(ENODEV, "/nowhere", gpumem_wait("/nowhere", 0, GPUMEM_FOREVER, NULL));
}

CLIENT_TEST(events_come_a_line_at_a_time, "")
{
	struct gpumem_events *events;
	struct pollfd ready = { .events = POLLIN };
	const char *json;
	int err;

	ASSERT_DONE(gpumem_events_open(client, &events));
	EXPECT_EQ(-ETIMEDOUT, gpumem_events_next(events, 10, &json));
	for (int i = 0; i < 500; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%0250d", i), 0, 1));
	ready.fd = gpumem_events_fd(events);
	EXPECT_EQ(1, poll(&ready, 1, -1));
	for (int i = 0; i < 500; i++) {
		ASSERT_DONE(gpumem_events_next(events, GPUMEM_FOREVER, &json));
		ASSERT_SUBSTR(th_format("%0250d\"", i), json);
		ASSERT_TRUE(json[0] == '{' && json[strlen(json) - 1] == '}');
	}
	mount_stop(&server);
	while (!(err = gpumem_events_next(events, GPUMEM_FOREVER, &json)))
		continue;
	EXPECT_FAILS(ENOTCONN, "daemon has gone", err);
	gpumem_events_close(events);
}

TEST_HARNESS_MAIN
