// SPDX-License-Identifier: Apache-2.0
/* The ioctl table: the mount, files, working sets and events. guest.sh runs it on CUSE too. */
#include <poll.h>
#include <signal.h>

#include "tests/ipc/rig.h"

/* A number holds its struct's size, so this also fixes every layout's length. */
TEST(numbers_never_change)
{
	static const uint32_t numbers[][2] = {
		{ 0xea28e700, GPUMEM_IOC_INFO },	 { 0xc1b0e701, GPUMEM_IOC_DEVICE },
		{ 0xc020e702, GPUMEM_IOC_EVICT_DEVICE }, { 0xc020e703, GPUMEM_IOC_COMPACT },
		{ 0xc080e710, GPUMEM_IOC_STAT },	 { 0xc030e711, GPUMEM_IOC_PIN },
		{ 0xc030e712, GPUMEM_IOC_UNPIN },	 { 0xc030e713, GPUMEM_IOC_PREFETCH },
		{ 0xc030e714, GPUMEM_IOC_EVICT },	 { 0xc030e715, GPUMEM_IOC_SET_START },
		{ 0xc030e716, GPUMEM_IOC_SHARE },	 { 0xc040e717, GPUMEM_IOC_TICKET },
		{ 0xc060e720, GPUMEM_IOC_ALLOC },	 { 0xc030e721, GPUMEM_IOC_RELEASE },
		{ 0xc020e722, GPUMEM_IOC_RELEASE_ALL },	 { 0xc058e723, GPUMEM_IOC_DIRECTORY },
		{ 0xc030e724, GPUMEM_IOC_FINALIZE },	 { 0xc030e725, GPUMEM_IOC_IS_FINALIZED },
		{ 0xc020e726, GPUMEM_IOC_SWEEP },	 { 0xfea8e730, GPUMEM_IOC_PIN_SET },
		{ 0xc020e731, GPUMEM_IOC_UNPIN_SET },
	};

	for (size_t i = 0; i < ARRAY_SIZE(numbers); i++)
		EXPECT_EQ(numbers[i][0], numbers[i][1]);
}

DOOR_TEST(describes_the_mount, "emu_devices=2,size=16M")
{
	struct gpumem_ioc_info info = ASK(ctl, INFO, info);
	struct gpumem_ioc_device device;

	EXPECT_EQ(GPUMEM_IOC_VERSION, info.version);
	EXPECT_EQ(2, info.devices);
	EXPECT_EQ(mount->pid, info.pid);
	EXPECT_TRUE(info.features & GPUMEM_IOC_FEATURE_SWAP);
	EXPECT_FALSE(info.features & GPUMEM_IOC_FEATURE_HOST_POINTERS);
	EXPECT_STREQ("emu", info.driver);
	EXPECT_STREQ(mount->root, info.mountpoint);
	EXPECT_TRUE(S_ISSOCK(file_stat(info.socket).st_mode));
	EXPECT_TRUE(exists(info.driver_path));
	EXPECT_SUBSTR("GPUMEM_EMU_DEVICES=2\n", info.emu_settings);
	EXPECT_NULL(strstr(info.emu_settings, "CONTROL"));
	EXPECT_EQ(info.instance, ASK(file_open("dev1", O_RDONLY), INFO, info).instance);

	EXPECT_EQ(1, GPUMEM_IOC_HANDLE_DEVICE(handle_make("dev1/a", MIB(4), 1)));
	device = ASK(ctl, DEVICE, device, .device = 1);
	EXPECT_STREQ(mount_info(1, "uuid"), device.uuid);
	EXPECT_EQ(MIB(16), device.limit_bytes);
	EXPECT_EQ(MIB(4), device.used_bytes);
	EXPECT_EQ(1, device.files);
}

DOOR_TEST(refuses_what_is_malformed, "size=16M")
{
	uint64_t a = handle_make("dev0/a", 100, 1);
	int file = file_open("dev0/a", O_RDWR), dir = file_open("dev0", O_RDONLY);
	char rubbish[256] = { 0 };

	EXPECT_EQ(EINVAL, CALL(ctl, INFO, info, .flags = 1));
	EXPECT_EQ(EINVAL, CALL(ctl, INFO, info, .reserved[14] = 1ull << 63));
	EXPECT_EQ(EINVAL, CALL(ctl, ALLOC, alloc, .flags = GPUMEM_IOC_MORE));
	EXPECT_EQ(EINVAL, CALL(ctl, ALLOC, alloc, .mode = 04755));
	EXPECT_EQ(EINVAL, CALL(ctl, ALLOC, alloc, .start = 1ull << 32));
	EXPECT_EQ(EINVAL, CALL(ctl, PIN, file, .handle = a, .value = 1));
	EXPECT_EQ(EINVAL, CALL(file, SHARE, file, .value = 2));
	EXPECT_EQ(EINVAL, CALL(file, STAT, stat, .handle = a ^ 1));
	EXPECT_EQ(ENODEV, CALL(ctl, DEVICE, device, .device = 4095));
	EXPECT_EQ(ENODEV, CALL(ctl, ALLOC, alloc, .device = GPUMEM_IOC_ALL_DEVICES));
	EXPECT_EQ(ENOENT, CALL(ctl, STAT, stat));
	EXPECT_EQ(ENOENT, CALL(ctl, STAT, stat, .handle = UINT64_MAX));
	EXPECT_EQ(ENOTTY, CALL(file, ALLOC, alloc));
	EXPECT_EQ(ENOTTY, CALL(dir, STAT, stat));
	EXPECT_EQ(ENOTTY, CALL(file_open("sys/events", O_RDONLY), PIN, file));
	EXPECT_ERRNO(ENOTTY, ioctl(ctl, _IOWR(GPUMEM_IOC_TYPE, 0xff, rubbish), rubbish));
	EXPECT_ERRNO(ENOTTY, ioctl(ctl, _IOWR(GPUMEM_IOC_TYPE, 0, rubbish), rubbish));
	EXPECT_ERRNO(ENOTTY, ioctl(ctl, _IO(GPUMEM_IOC_TYPE, 0)));
	EXPECT_FALSE(isatty(ctl));
	EXPECT_ERRNO(EINVAL, write(ctl, "1", 1));
	EXPECT_EQ(1, dir_count("dev0"));
}

DOOR_TEST(steers_a_file_by_descriptor_or_handle, "size=16M")
{
	uint64_t a = handle_make("dev0/a", MIB(3), 1), generation = handle_stat(ctl, a).generation;
	int fd = file_open("dev0/a", O_RDONLY), fresh = file_open("dev0/b", O_RDWR | O_CREAT);

	EXPECT_EQ(a, ASK(fd, STAT, stat).handle);
	EXPECT_EQ(attr_number("dev0/a", "generation"), generation);
	EXPECT_EQ(ESTALE, CALL(fd, PIN, file, .generation = generation + 1));
	EXPECT_EQ(ESTALE, CALL(ctl, STAT, stat, .handle = a, .generation = generation + 1));
	EXPECT_EQ(0, CALL(fd, EVICT, file, .generation = generation));
	EXPECT_EQ(GPUMEM_IOC_SWAPPED, handle_stat(ctl, a).state);
	EXPECT_EQ(0, CALL(ctl, PREFETCH, file, .handle = a));
	EXPECT_STREQ("resident", attr_get("dev0/a", "state"));
	EXPECT_EQ(0, CALL(fd, PIN, file));
	EXPECT_EQ(0, CALL(fd, SHARE, file, .value = 1));
	EXPECT_EQ(GPUMEM_IOC_STATUS_PIN | GPUMEM_IOC_STATUS_SHARED, handle_stat(ctl, a).status);
	EXPECT_EQ(EBUSY, CALL(ctl, EVICT, file, .handle = a));
	EXPECT_EQ(0, CALL(ctl, UNPIN, file, .handle = a));
	EXPECT_EQ(EBUSY, CALL(fd, SET_START, file, .value = 8));
	EXPECT_EQ(0, CALL(fresh, SET_START, file, .value = 8));
	EXPECT_EQ(8, attr_number("dev0/b", "start"));

	EXPECT_EQ(0, ASK(ctl, EVICT_DEVICE, scope).count);
	EXPECT_EQ(0, CALL(ctl, COMPACT, scope));
	EXPECT_EQ(0, mount_stat(0, "device_bytes"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(3), 1));

	ASSERT_OK(unlink("dev0/a"));
	EXPECT_EQ(ENOENT, CALL(ctl, STAT, stat, .handle = a));
	EXPECT_TRUE(ASK(fd, STAT, stat).status & GPUMEM_IOC_STATUS_DELETED);
}

static int as_stranger(uint64_t handle)
{
	int ctl = door_open(), fd = file_open("dev0/a", O_RDONLY);

	EXPECT_EQ(EACCES, CALL(ctl, STAT, stat, .handle = handle));
	EXPECT_EQ(EACCES, CALL(ctl, TICKET, ticket, .handle = handle));
	EXPECT_EQ(EACCES, CALL(ctl, RELEASE, file, .handle = handle));
	EXPECT_EQ(EACCES, CALL(ctl, FINALIZE, file, .handle = handle));
	EXPECT_EQ(EACCES, CALL(ctl, IS_FINALIZED, file, .handle = handle));
	EXPECT_EQ(EACCES, CALL(ctl, PIN_SET, set, .count = 1, .members = { { handle, 0 } }));
	EXPECT_EQ(EPERM, CALL(ctl, EVICT_DEVICE, scope));
	EXPECT_EQ(EPERM, CALL(ctl, COMPACT, scope));
	EXPECT_EQ(0, CALL(fd, STAT, stat));
	EXPECT_EQ(EACCES, CALL(fd, PIN, file));
	EXPECT_EQ(EACCES, CALL(fd, UNPIN, file));
	EXPECT_EQ(EACCES, CALL(fd, EVICT, file));
	EXPECT_EQ(EACCES, CALL(fd, TICKET, ticket));
	return CALL(fd, SHARE, file, .value = 1);
}

DOOR_TEST(a_handle_is_not_a_key, "size=16M")
{
	uint64_t a = handle_make("dev0/a", 100, 1);

	need_root();
	ASSERT_FALSE(chown("dev0/a", ALICE, ALICE) || chmod("dev0/a", 0444));
	EXPECT_EQ(EPERM, AS_USER(BOB, as_stranger(a)));
	EXPECT_EQ(0, AS_USER(ALICE, CALL(file_open("dev0/a", O_RDONLY), PIN, file)));
	EXPECT_EQ(0, AS_USER(ALICE, CALL(door_open(), TICKET, ticket, .handle = a)));
	EXPECT_EQ(0, CALL(ctl, SHARE, file, .handle = a, .value = 1));
	EXPECT_EQ(0, AS_USER(BOB, CALL(file_open("dev0/a", O_RDONLY), TICKET, ticket)));
	EXPECT_EQ(EBADF, AS_USER(BOB, CALL(file_open("dev0/a", O_RDONLY), TICKET, ticket,
					   .flags = GPUMEM_IOC_WRITABLE)));
}

DOOR_TEST(a_set_is_pinned_whole_or_not_at_all, "size=8M")
{
	uint64_t a = handle_make("dev0/a", MIB(4), 1), b = handle_make("dev0/b", MIB(4), 2);
	uint64_t c = handle_make("dev0/c", MIB(4), 3), number;
	struct gpumem_ioc_set stale = { .count = 2, .members = { { a, 0 }, { b, 1 } } };

	EXPECT_EQ(ENOSPC,
		  CALL(ctl, PIN_SET, set, .count = 3, .members = { { a, 0 }, { b, 0 }, { c, 0 } }));
	EXPECT_EQ(ENOENT,
		  CALL(ctl, PIN_SET, set, .count = 2, .members = { { a, 0 }, { a ^ 1, 0 } }));
	EXPECT_ERRNO(ESTALE, ioctl(ctl, GPUMEM_IOC_PIN_SET, &stale));
	EXPECT_EQ(1, stale.failed);
	EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
	EXPECT_EQ(0, mount_stat(0, "swap_in_bytes"));

	number =
		ASK(ctl, PIN_SET, set, .count = 3, .members = { { a, 0 }, { b, 0 }, { a, 0 } }).set;
	EXPECT_EQ(MIB(8), mount_stat(0, "pinned_bytes"));
	EXPECT_EQ(2, attr_number("dev0/a", "pins"));
	ASSERT_OK(unlink("dev0/b"));
	EXPECT_EQ(MIB(4), mount_stat(0, "deleted_bytes"));
	EXPECT_EQ(ENOENT, CALL(ctl, PIN_SET, set, .set = number));
	EXPECT_EQ(ENOENT, CALL(door_open(), UNPIN_SET, unset, .set = number));
	EXPECT_EQ(0, CALL(ctl, UNPIN_SET, unset, .set = number));
	EXPECT_EQ(ENOENT, CALL(ctl, UNPIN_SET, unset, .set = number));
	EXPECT_EQ(0, mount_stat(0, "pinned_bytes"));
	EXPECT_TRUE(EVENTUALLY(mount_stat(0, "files") == 2));
}

/* Send @parts full parts of one set, each naming @handle over and over. */
static int send_parts(int ctl, uint64_t handle, int parts, uint64_t *number)
{
	static struct gpumem_ioc_set set;
	int err = 0;

	set = (struct gpumem_ioc_set){ .flags = GPUMEM_IOC_MORE, .count = GPUMEM_IOC_SET_BATCH };
	for (size_t i = 0; i < GPUMEM_IOC_SET_BATCH; i++)
		set.members[i].handle = handle;
	while (!err && parts--)
		err = ERRNO_OF(ioctl(ctl, GPUMEM_IOC_PIN_SET, &set));
	*number = set.set;
	return err;
}

DOOR_TEST(sets_come_in_parts_and_have_limits, "size=8M")
{
	const int most = GPUMEM_IOC_MAX_SET / GPUMEM_IOC_SET_BATCH;
	uint64_t a = handle_make("dev0/a", 100, 1), number;
	int sets = 0, err;

	ASSERT_EQ(0, send_parts(ctl, a, 3, &number));
	EXPECT_EQ(0, attr_number("dev0/a", "pins"));
	EXPECT_EQ(0, CALL(ctl, PIN_SET, set, .set = number));
	EXPECT_EQ(3000, attr_number("dev0/a", "pins"));
	EXPECT_EQ(0, CALL(ctl, UNPIN_SET, unset));
	EXPECT_EQ(0, attr_number("dev0/a", "pins"));

	EXPECT_EQ(E2BIG, CALL(ctl, PIN_SET, set, .count = GPUMEM_IOC_SET_BATCH + 1));
	EXPECT_EQ(E2BIG, send_parts(ctl, a, most + 1, &number));
	EXPECT_EQ(ENOENT, CALL(ctl, UNPIN_SET, unset, .set = number));
	while (!(err = send_parts(ctl, a, most, &number)))
		sets++;
	EXPECT_EQ(EDQUOT, err);
	EXPECT_EQ(GPUMEM_IOC_MAX_HOLDS / (most * GPUMEM_IOC_SET_BATCH + 1), sets);
	close(ctl);
	ctl = door_open();
	EXPECT_TRUE(EVENTUALLY(!send_parts(ctl, a, most, &number)));
}

static int take_turns(uint64_t first, uint64_t shared, uint64_t last)
{
	int ctl = door_open(), err = 0;

	for (int i = 0; !err && i < 10; i++) {
		err = CALL(ctl, PIN_SET, set, .flags = GPUMEM_IOC_TIMEOUT, .timeout_ms = UINT32_MAX,
			   .count = 3, .members = { { first, 0 }, { shared, 0 }, { last, 0 } });
		ASSERT_EQ(0, CALL(ctl, UNPIN_SET, unset));
	}
	return err;
}

DOOR_TEST(opposite_orders_do_not_deadlock, "size=6M")
{
	uint64_t a = temp_new(ctl, MIB(2)), b = temp_new(ctl, MIB(2));
	uint64_t c = temp_new(ctl, MIB(2)), d = temp_new(ctl, MIB(2));
	pid_t other = IN_CHILD(take_turns(a, b, c));

	EXPECT_EQ(0, take_turns(d, b, a));
	EXPECT_EQ(0, child_result(other));
}

DOOR_TEST(waits_end_with_room_time_or_death, "size=2M,swap=0")
{
	uint64_t a = temp_new(ctl, MIB(2));
	pid_t waiter;

	EXPECT_EQ(ENOSPC, CALL(ctl, ALLOC, alloc, GPUMEM_IOC_TIMEOUT, 20, .count = 1, .size = 1));
	for (int kill_it = 1; kill_it >= 0; kill_it--) {
		waiter = IN_CHILD(CALL(door_open(), ALLOC, alloc, GPUMEM_IOC_TIMEOUT, UINT32_MAX,
				       .count = 1, .size = 1));
		ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == 1));
		if (kill_it)
			kill(waiter, SIGKILL);
		else
			ASSERT_EQ(0, CALL(ctl, RELEASE, file, .handle = a));
		EXPECT_EQ(kill_it ? 128 + SIGKILL : 0, child_result(waiter));
		EXPECT_EQ(0, mount_stat(0, "waiters"));
	}
}

DOOR_TEST(stopping_turns_waiters_away, "size=2M,swap=0,wait=1000")
{
	pid_t waiter;

	ASSERT_EQ(0,
		  CALL(ctl, PIN_SET, set, .count = 1, .members = { { temp_new(ctl, MIB(2)), 0 } }));
	waiter = IN_CHILD(CALL(ctl, ALLOC, alloc, .count = 1, .size = 1));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters") == 1));
	mount_stop(mount);
	EXPECT_EQ(ESHUTDOWN, child_result(waiter));
}

DOOR_TEST(read_and_poll_deliver_events, "size=8M")
{
	struct pollfd ready = { .events = POLLIN };
	char text[4096] = "";
	pid_t maker;

	temp_new(ctl, 1);
	ready.fd = door_open();
	EXPECT_EQ(0, poll(&ready, 1, 0));
	EXPECT_EQ(0, read(ready.fd, text, sizeof(text)));
	maker = IN_CHILD((usleep(50000), file_make("dev0/a", 0, 1)));
	EXPECT_EQ(1, poll(&ready, 1, -1));
	EXPECT_EQ(0, child_result(maker));

	EXPECT_EQ(10, read(ready.fd, text, 10));
	EXPECT_EQ(1, poll(&ready, 1, 0));
	EXPECT_LT(0, read(ready.fd, text + 10, sizeof(text) - 11));
	EXPECT_SUBSTR("\"event\":\"create\",\"device\":0,\"path\":\"a\"", text);
	EXPECT_SUBSTR(text, text_read("sys/events"));
	EXPECT_EQ(0, poll(&ready, 1, 0));
}

TEST_HARNESS_MAIN
