// SPDX-License-Identifier: Apache-2.0
/* Sharing a GPU with other programs. */
#include "tests/fs/mount.h"

static struct gm_emu_device *gpu(struct mount *mount)
{
	return &mount_emulator(mount)->devices[0];
}

TEST(default_headroom)
{
	const struct {
		const char *memory;
		int64_t limit;
	} cases[] = {
		{ "1G", MIB(1024 - 225) },
		{ "4G", MIB(4096 - 300) },
		{ "80G", MIB(81920 - 4096) },
	};
	struct mount mount = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		mount_start(&mount, th_format("emu_memory=%s", cases[i].memory));
		/* Whole granules count. */
		EXPECT_EQ(cases[i].limit / MIB(2), mount_stat(0, "limit_bytes") / MIB(2));
		mount_stop(&mount);
	}
}

MOUNT_TEST(growth_leaves_the_headroom, "emu_memory=64M,headroom=16M")
{
	gpu(mount)->foreign_bytes = MIB(32);
	EXPECT_GE(MIB(16), file_statvfs("dev0").f_bavail * file_statvfs("dev0").f_frsize);
	ASSERT_EQ(0, file_make("dev0/a", MIB(24), 1));
	EXPECT_EQ(MIB(16), gpu(mount)->peak_bytes);
	EXPECT_EQ(ENOSPC, attr_set("dev0/a", "pin", "1"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(24), 1));
}

MOUNT_TEST(idle_files_make_way, "emu_memory=64M,headroom=16M")
{
	ASSERT_EQ(0, file_make("dev0/pinned", MIB(8), 1));
	ASSERT_EQ(0, attr_set("dev0/pinned", "pin", "1"));
	ASSERT_EQ(0, file_make("dev0/idle", MIB(32), 2));
	gpu(mount)->foreign_bytes = MIB(20);
	EXPECT_TRUE(EVENTUALLY(gpu(mount)->bytes <= MIB(28)));
	EXPECT_STREQ("partial", attr_get("dev0/idle", "state"));
	EXPECT_STREQ("resident", attr_get("dev0/pinned", "state"));
	EXPECT_TRUE(file_holds("dev0/idle", MIB(32), 2));
}

/* The driver calls the memory free, and refuses it all the same. */
MOUNT_TEST(driver_refuses_below_the_limit, "emu_memory=64M,headroom=0")
{
	gpu(mount)->hidden_bytes = MIB(52);
	ASSERT_EQ(0, file_make("dev0/a", MIB(10), 1));
	ASSERT_EQ(0, file_make("dev0/b", MIB(10), 2));
	ASSERT_EQ(0, file_make("dev0/small", 1000, 3));
	EXPECT_EQ(0, attr_set("dev0/a", "pin", "1"));
	EXPECT_EQ(ENOSPC, attr_set("dev0/b", "pin", "1"));
	gpu(mount)->hidden_bytes = 0;
	EXPECT_EQ(0, attr_set("dev0/b", "pin", "1"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(10), 1));
	EXPECT_TRUE(file_holds("dev0/b", MIB(10), 2));
	EXPECT_TRUE(file_holds("dev0/small", 1000, 3));
}

TEST(full_gpu_mounts_with_a_warning)
{
	struct mount mount = { 0 };

	setenv("GPUMEM_EMU_CONTEXT_MEMORY", "8388608", 1);
	gpu(&mount)->foreign_bytes = MIB(64);
	mount_start(&mount, "emu_memory=64M,headroom=16M");
	EXPECT_SUBSTR("is full", mount_log(&mount));
	EXPECT_EQ(0, file_statvfs("dev0").f_bavail);
	EXPECT_EQ(ENOSPC, file_make("dev0/a", 1000, 1));
	gpu(&mount)->foreign_bytes = 0;
	EXPECT_EQ(0, file_make("dev0/a", 1000, 1));
	mount_stop(&mount);
}

MOUNT_TEST(waiter_notices_that_a_neighbour_left, "emu_memory=64M,headroom=16M,wait=3600")
{
	pid_t waiter;

	gpu(mount)->foreign_bytes = MIB(48);
	waiter = IN_CHILD(file_make("dev0/a", 1000, 1));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters")));
	gpu(mount)->foreign_bytes = 0;
	EXPECT_EQ(0, child_result(waiter));
}

MOUNT_TEST(context_and_memory_only_while_there_are_files, "size=16M,emu_devices=2,linger=0.2")
{
	const struct gm_emu_control *emu = mount->emu;

	EXPECT_LT(0, file_statvfs(".").f_bavail);
	EXPECT_TRUE(mount_info(0, "name"));
	EXPECT_EQ(0, emu->devices[0].contexts + emu->devices[1].contexts);
	ASSERT_EQ(0, file_make("dev1/a", MIB(3), 1));
	EXPECT_EQ(0, emu->devices[0].contexts);
	EXPECT_EQ(1, emu->devices[1].contexts);
	ASSERT_OK(unlink("dev1/a"));
	EXPECT_TRUE(EVENTUALLY(!emu->devices[1].bytes && !emu->devices[1].contexts));

	/* The buffers that the old context had pinned serve the next one. */
	for (int device = 0; device < 2; device++) {
		ASSERT_EQ(0, file_make(th_format("dev%d/a", device), MIB(3), 2));
		EXPECT_TRUE(file_holds(th_format("dev%d/a", device), MIB(3), 2));
	}
}

TEST_HARNESS_MAIN
