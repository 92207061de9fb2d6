// SPDX-License-Identifier: Apache-2.0
/* What goes on at the same time, seen in the emulator's counters while its link is slow. */
#include "tests/fs/mount.h"

#define SLOW MIB(8) /* bytes a second */

static uint64_t moved(struct mount *mount, enum gm_emu_direction direction)
{
	return mount_emulator(mount)->devices[0].copied[direction];
}

MOUNT_TEST(writes_return_once_staged, "size=8M")
{
	int fd = file_open("dev0/a", O_WRONLY | O_CREAT);

	gm_emu_set_link(mount_emulator(mount), MIB(1));
	ASSERT_EQ(0, pattern_write(fd, 0, MIB(1), 1));
	EXPECT_GT(MIB(1), moved(mount, GM_EMU_UPLOAD));
	ASSERT_OK(fsync(fd));
	EXPECT_EQ(MIB(1), moved(mount, GM_EMU_UPLOAD));
}

MOUNT_TEST(sync_copies_write_through, "size=8M,sync_copies")
{
	gm_emu_set_link(mount_emulator(mount), SLOW);
	ASSERT_EQ(0, pattern_write(file_open("dev0/a", O_WRONLY | O_CREAT), 0, MIB(1), 1));
	EXPECT_EQ(MIB(1), moved(mount, GM_EMU_UPLOAD));
}

MOUNT_TEST(only_reads_in_sequence_are_fetched_ahead, "size=32M")
{
	uint64_t before;
	int fd;

	ASSERT_EQ(0, file_make("dev0/a", MIB(16), 1));
	fd = file_open("dev0/a", O_RDONLY);
	for (int i = 8; i > 0; i--)
		ASSERT_TRUE(pattern_matches(fd, MIB(i), 4096, 1));
	before = moved(mount, GM_EMU_DOWNLOAD);
	EXPECT_GT(MIB(1), before);
	ASSERT_TRUE(pattern_matches(fd, 0, MIB(6), 1));
	EXPECT_TRUE(EVENTUALLY(moved(mount, GM_EMU_DOWNLOAD) > before + MIB(6)));
}

MOUNT_TEST(swap_in_starts_before_swap_out_ends, "size=16M")
{
	uint64_t up, down;
	pid_t switcher;

	ASSERT_EQ(0, file_make("dev0/a", MIB(16), 1));
	ASSERT_EQ(0, file_make("dev0/b", MIB(16), 2));
	up = moved(mount, GM_EMU_UPLOAD);
	down = moved(mount, GM_EMU_DOWNLOAD);
	gm_emu_set_link(mount->emu, SLOW);
	switcher = IN_CHILD(attr_set("dev0/a", "state", "resident"));
	ASSERT_TRUE(EVENTUALLY(moved(mount, GM_EMU_UPLOAD) > up));
	EXPECT_GT(down + MIB(16), moved(mount, GM_EMU_DOWNLOAD));
	gm_emu_set_link(mount->emu, 0);
	EXPECT_EQ(0, child_result(switcher));
	EXPECT_TRUE(file_holds("dev0/a", MIB(16), 1));
	EXPECT_TRUE(file_holds("dev0/b", MIB(16), 2));
}

MOUNT_TEST(one_thread_serves_others_during_a_swap, "size=64M,threads=1")
{
	pid_t evictor;

	ASSERT_EQ(0, file_make("dev0/pinned", 4096, 1));
	ASSERT_EQ(0, attr_set("dev0/pinned", "pin", "1"));
	ASSERT_EQ(0, file_make("dev0/large", MIB(48), 2));
	gm_emu_set_link(mount_emulator(mount), SLOW);
	evictor = IN_CHILD(attr_set("dev0/large", "state", "swapped"));
	ASSERT_TRUE(EVENTUALLY(moved(mount, GM_EMU_DOWNLOAD)));
	EXPECT_EQ(2, dir_count("dev0"));
	EXPECT_TRUE(file_holds("dev0/pinned", 4096, 1));
	EXPECT_EQ(0, file_make("dev0/new", 1000, 3));
	EXPECT_STRNE("swapped", attr_get("dev0/large", "state"));
	gm_emu_set_link(mount->emu, 0);
	EXPECT_EQ(0, child_result(evictor));
}

TEST_HARNESS_MAIN
