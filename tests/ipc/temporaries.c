// SPDX-License-Identifier: Apache-2.0
/* Allocations by handle, and who frees them when. guest.sh runs it on CUSE too. */
#include <grp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>

#include "tests/ipc/rig.h"

static bool is_finalized(int ctl, uint64_t handle, uint64_t generation)
{
	return ASK(ctl, IS_FINALIZED, file, .handle = handle, .generation = generation).value;
}

DOOR_TEST(allocate_look_up_release, "size=8M")
{
	struct gpumem_ioc_alloc a = ASK(ctl, ALLOC, alloc, .count = 10, .size = 100, .start = 200);
	struct gpumem_ioc_stat stat = ASK(ctl, STAT, stat, .handle = a.handle, a.generation);
	const char *path = temp_path(ctl, a.handle);

	EXPECT_EQ(1000, stat.size);
	EXPECT_EQ(1280, stat.granted);
	EXPECT_EQ(1280, a.granted);
	EXPECT_EQ(200, stat.start);
	EXPECT_EQ(GPUMEM_IOC_STATUS_TEMPORARY, stat.status);
	EXPECT_TRUE(file_holds(path, 1000, ZEROS));
	EXPECT_EQ(S_IFREG | 0600, file_stat(path).st_mode);
	EXPECT_EQ(S_IFDIR | 0700, file_stat(temp_dir(ctl)).st_mode);

	EXPECT_EQ(EOVERFLOW, CALL(ctl, ALLOC, alloc, .count = 1ull << 32, .size = 1ull << 32));
	EXPECT_EQ(EOVERFLOW, CALL(ctl, ALLOC, alloc, .count = 1, .size = 1ull << 63));
	EXPECT_EQ(EFBIG, CALL(ctl, ALLOC, alloc, .count = 9, .size = MIB(1)));
	EXPECT_EQ(1, dir_count(temp_dir(ctl)));

	EXPECT_EQ(EPERM, CALL(door_open(), RELEASE, file, .handle = a.handle));
	EXPECT_EQ(EPERM, CALL(ctl, RELEASE, file, .handle = handle_make("dev0/plain", 1, 1)));
	EXPECT_EQ(ESTALE, CALL(ctl, RELEASE, file, .handle = a.handle, .generation = 1));
	EXPECT_EQ(0, CALL(ctl, RELEASE, file, .handle = a.handle));
	EXPECT_FALSE(exists(path));
	EXPECT_EQ(ENOENT, CALL(ctl, RELEASE, file, .handle = a.handle));
	EXPECT_EQ(ENOENT, CALL(ctl, STAT, stat, .handle = a.handle));
}

DOOR_TEST(release_all_by_device, "emu_devices=2,size=8M")
{
	uint64_t other = temp_new(door_open(), 1);

	for (int i = 0; i < 5; i++)
		ASSERT_EQ(0, CALL(ctl, ALLOC, alloc, .device = i % 2));
	EXPECT_EQ(2, ASK(ctl, RELEASE_ALL, scope, .device = 1).count);
	EXPECT_EQ(3, ASK(ctl, RELEASE_ALL, scope, .device = GPUMEM_IOC_ALL_DEVICES).count);
	EXPECT_EQ(1, handle_stat(ctl, other).size);
}

DOOR_TEST(the_directory_is_always_new, "size=8M")
{
	const char *name = th_format("dev0/_._b_c_-%d", getpid());
	uint64_t a;

	ASSERT_OK(prctl(PR_SET_NAME, "../b\nc\xff"));
	ASSERT_OK(mkdir(name, 0777));
	EXPECT_EQ(3, file_stat("dev0").st_nlink);
	a = temp_new(ctl, 1);
	EXPECT_EQ(4, file_stat("dev0").st_nlink);
	EXPECT_STREQ(th_format("%s.1", name), temp_dir(ctl));
	EXPECT_STREQ(th_format("%s.2", name), temp_dir(door_open()));

	ASSERT_FALSE(unlink(temp_path(ctl, a)) || rmdir(temp_dir(ctl)));
	EXPECT_EQ(ENOENT, CALL(ctl, STAT, stat, .handle = a));
	ASSERT_OK(mkdir(th_format("%s.1", name), 0777));
	EXPECT_TRUE(exists(temp_path(ctl, temp_new(ctl, 1))));
	close(ctl);
	EXPECT_TRUE(EVENTUALLY(!exists(th_format("%s.3", name))));
	EXPECT_EQ(3, dir_count("dev0"));
}

static int hold_and_die(uint64_t handle)
{
	int ctl = door_open();
	const char *dir = temp_dir(ctl);

	ASSERT_EQ(0, CALL(ctl, PIN_SET, set, .count = 2,
			  .members = { { handle, 0 }, { temp_new(ctl, MIB(2)), 0 } }));
	ASSERT_FALSE(mkdir(th_format("%s/a", dir), 0755) || mkdir(th_format("%s/a/b", dir), 0755));
	ASSERT_EQ(0, file_make(th_format("%s/a/b/c", dir), 100, 1));
	ASSERT_OK(symlink("b", th_format("%s/a/link", dir)));
	return raise(SIGKILL);
}

DOOR_TEST(death_frees_everything, "size=8M")
{
	uint64_t a = handle_make("dev0/a", 100, 1);

	EXPECT_EQ(128 + SIGKILL, child_result(IN_CHILD(hold_and_die(a))));
	EXPECT_TRUE(EVENTUALLY(dir_count("dev0") == 1 && mount_stat(0, "files") == 1));
	EXPECT_EQ(0, handle_stat(ctl, a).pins);
}

DOOR_TEST(what_has_moved_stays, "size=8M")
{
	uint64_t renamed = temp_new(ctl, 1), linked = temp_new(ctl, 2), swapped = temp_new(ctl, 3);
	const char *dir = temp_dir(ctl), *guest = th_format("%s/guest", dir);
	const char *swapped_path = temp_path(ctl, swapped),
		   *swept = temp_path(ctl, temp_new(ctl, 4));
	const char *folder = th_format("%s/folder", dir);

	ASSERT_EQ(0, CALL(ctl, FINALIZE, file, .handle = renamed));
	ASSERT_EQ(0, CALL(ctl, FINALIZE, file, .handle = linked));
	ASSERT_EQ(0, CALL(ctl, FINALIZE, file, .handle = swapped));
	ASSERT_FALSE(file_make("dev0/guest", 5, 1) || file_make("dev0/swapped", 6, 1));
	ASSERT_FALSE(mkdir(folder, 0755) || file_make(th_format("%s/f", folder), 7, 1));
	ASSERT_OK(rename(temp_path(ctl, renamed), "dev0/renamed"));
	ASSERT_OK(link(temp_path(ctl, linked), "dev0/linked"));
	ASSERT_OK(renameat2(AT_FDCWD, "dev0/swapped", AT_FDCWD, swapped_path, RENAME_EXCHANGE));
	ASSERT_FALSE(rename(folder, "dev0/folder") || rename("dev0/guest", guest));
	EXPECT_EQ(0, handle_stat(ctl, renamed).status);
	EXPECT_EQ(EPERM, CALL(ctl, FINALIZE, file, .handle = renamed));
	EXPECT_EQ(EPERM, CALL(ctl, FINALIZE, file, .handle = linked));
	EXPECT_EQ(0, ASK(ctl, SWEEP, scope).count);
	EXPECT_TRUE(exists(swept));

	close(ctl);
	EXPECT_TRUE(EVENTUALLY(dir_count(dir) == 2));
	EXPECT_FALSE(exists(swept));
	EXPECT_TRUE(file_holds("dev0/renamed", 1, ZEROS) && file_holds("dev0/linked", 2, ZEROS));
	EXPECT_TRUE(file_holds("dev0/swapped", 3, ZEROS) && file_holds(swapped_path, 6, 1));
	EXPECT_TRUE(file_holds(guest, 5, 1) && file_holds("dev0/folder/f", 7, 1));
}

DOOR_TEST(the_whole_directory_can_stay, "size=8M")
{
	int keeping = door_open();
	uint64_t kept = temp_new(keeping, 1), moved = temp_new(ctl, 1);

	ASSERT_EQ(0, CALL(keeping, DIRECTORY, directory, .flags = GPUMEM_IOC_KEEP));
	ASSERT_OK(rename(temp_dir(ctl), "dev0/published"));
	temp_new(ctl, 1);
	close(keeping);
	close(ctl);
	ctl = door_open();
	EXPECT_TRUE(EVENTUALLY(dir_count("dev0") == 2 && !handle_stat(ctl, kept).status));
	EXPECT_EQ(0, handle_stat(ctl, moved).status);
	EXPECT_EQ(2, mount_stat(0, "files"));
}

DOOR_TEST(a_sweep_takes_what_is_finalized_and_idle, "size=8M")
{
	uint64_t idle = temp_new(ctl, 1), busy = temp_new(ctl, 1), live = temp_new(ctl, 1);
	uint64_t generation = handle_stat(ctl, live).generation;
	const char *path = temp_path(ctl, idle);
	int wire = wire_open();
	uint64_t id = wire_attach(wire, temp_path(ctl, busy), true);

	EXPECT_EQ(ESTALE, CALL(ctl, FINALIZE, file, .handle = live, .generation = generation - 1));
	EXPECT_FALSE(is_finalized(ctl, live, generation));
	EXPECT_TRUE(is_finalized(ctl, live, generation - 1));
	ASSERT_EQ(0, CALL(ctl, FINALIZE, file, .handle = idle));
	ASSERT_EQ(0, CALL(ctl, FINALIZE, file, .handle = busy));
	EXPECT_TRUE(is_finalized(ctl, idle, 0));
	/* A rename that fails has not taken it out. */
	ASSERT_OK(mkdir("dev0/gone", 0755));
	EXPECT_ERRNO(EISDIR, rename(path, "dev0/gone"));

	EXPECT_EQ(1, ASK(ctl, SWEEP, scope).count);
	EXPECT_FALSE(exists(path));
	EXPECT_TRUE(is_finalized(ctl, idle, 0));
	EXPECT_EQ(0, CALL(ctl, FINALIZE, file, .handle = idle));
	EXPECT_EQ(0, WIRE(wire, RELEASE, .id = id).error);
	EXPECT_EQ(1, ASK(ctl, SWEEP, scope, .device = GPUMEM_IOC_ALL_DEVICES).count);
	EXPECT_EQ(ESTALE, wire_acquire(wire, (struct gm_wire_wish){ .id = id }));
	EXPECT_EQ(1, dir_count(temp_dir(ctl)));
}

DOOR_TEST(pressure_takes_it_before_anything_is_swapped, "size=4M")
{
	uint64_t a;

	ASSERT_EQ(0, file_make("dev0/old", MIB(2), 1));
	ASSERT_EQ(0, attr_set("dev0", "pin", "1"));
	a = temp_new(ctl, MIB(2));
	ASSERT_EQ(0, CALL(ctl, FINALIZE, file, .handle = a));
	ASSERT_EQ(0, file_make("dev0/new", MIB(2), 2));
	EXPECT_EQ(0, mount_stat(0, "swapped_bytes"));
	EXPECT_EQ(ENOENT, CALL(ctl, STAT, stat, .handle = a));
	EXPECT_TRUE(EVENTUALLY(!dir_count(temp_dir(ctl))));
}

static int allocate_in_group(gid_t group)
{
	ASSERT_FALSE(setgroups(1, &group) || setgid(BOB) || setuid(BOB));
	return CALL(door_open(), ALLOC, alloc);
}

DOOR_TEST(the_modes_of_the_mount_hold, "size=8M")
{
	const char *path = temp_path(ctl, temp_new(ctl, 1));

	need_root();
	EXPECT_EQ(EACCES, AS_USER(BOB, ERRNO_OF(access(path, F_OK))));
	EXPECT_EQ(0, AS_USER(BOB, CALL(door_open(), ALLOC, alloc)));
	ASSERT_FALSE(chown("dev0", 0, ALICE) || chmod("dev0", 0775));
	EXPECT_EQ(EACCES, AS_USER(BOB, CALL(door_open(), ALLOC, alloc)));
	EXPECT_EQ(EACCES, child_result(IN_CHILD(allocate_in_group(ALICE * 10))));
	EXPECT_EQ(0, child_result(IN_CHILD(allocate_in_group(ALICE))));
	EXPECT_EQ(0, AS_USER(ALICE, CALL(door_open(), ALLOC, alloc)));
}

DOOR_TEST(a_retried_lookup_keeps_no_memory, "size=8M")
{
	mount_look_up_again(temp_path(ctl, temp_new(ctl, MIB(2))));
	close(ctl);
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "used_bytes")));
}

TEST_HARNESS_MAIN
