// SPDX-License-Identifier: Apache-2.0
/* copy_file_range(), and the way that its bytes take. */
#include "tests/fs/mount.h"

#define SIZE (MIB(9) + 7)

static uint64_t moved(struct mount *mount, enum gm_emu_direction direction)
{
	const struct gm_emu_control *emu = mount_emulator(mount);

	return emu->devices[0].copied[direction] + emu->devices[1].copied[direction];
}

/* Copies a file from dev0 to @target, and expects every byte to go in @direction. */
static void expect_route(struct mount *mount, const char *target, enum gm_emu_direction direction)
{
	uint64_t before;

	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	before = moved(mount, direction);
	ASSERT_EQ(0, file_copy("dev0/a", target));
	EXPECT_LE(before + SIZE, moved(mount, direction));
	if (direction != GM_EMU_DOWNLOAD)
		EXPECT_EQ(0, moved(mount, GM_EMU_DOWNLOAD));
	EXPECT_TRUE(file_holds(target, SIZE, 1));
}

MOUNT_TEST(within_a_device, "size=32M")
{
	expect_route(mount, "dev0/b", GM_EMU_LOCAL);
}

MOUNT_TEST(between_halves_of_one_gpu, "split=16M:16M")
{
	expect_route(mount, "dev1/b", GM_EMU_LOCAL);
}

MOUNT_TEST(between_peers, "size=16M,emu_devices=2")
{
	expect_route(mount, "dev1/b", GM_EMU_PEER);
}

TEST(through_the_host_without_peer_access)
{
	struct mount mount = { 0 };

	setenv("GPUMEM_EMU_PEERS", "0", 1);
	mount_start(&mount, "size=16M,emu_devices=2");
	expect_route(&mount, "dev1/b", GM_EMU_DOWNLOAD);
	EXPECT_EQ(0, moved(&mount, GM_EMU_PEER));
	mount_stop(&mount);
}

static int run(const char *tool, const char *from, const char *to)
{
	return child_result(IN_CHILD(execlp(tool, tool, from, to, NULL)));
}

MOUNT_TEST(cp_and_mv_go_from_gpu_to_gpu, "size=32M,emu_devices=2")
{
	if (child_result(IN_CHILD(
		    execlp("sh", "sh", "-c", "cp --version | grep -q ') [1-8]\\.'", NULL))) == 0)
		th_skip("cp before coreutils 9 does not use copy_file_range");
	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	ASSERT_EQ(0, run("cp", "dev0/a", "dev1/a"));
	ASSERT_EQ(0, run("mv", "dev1/a", "dev0/b"));
	EXPECT_EQ(0, moved(mount, GM_EMU_DOWNLOAD));
	EXPECT_TRUE(file_holds("dev0/b", SIZE, 1));
	EXPECT_LE(2 * SIZE, moved(mount, GM_EMU_PEER));
}

static void copy_range(int from, off_t at, int to, off_t target, size_t size)
{
	for (off_t end = at + (off_t)size; at < end;)
		ASSERT_LT(0, copy_file_range(from, &at, to, &target, end - at, 0));
}

MOUNT_TEST(ranges, "size=32M")
{
	int a = file_open("dev0/a", O_RDWR | O_CREAT), b = file_open("dev0/b", O_RDWR | O_CREAT);
	off_t at = SIZE;

	ASSERT_EQ(0, pattern_write(a, 0, SIZE, 1));
	ASSERT_EQ(0, pattern_write(b, 0, 100, 2));
	EXPECT_EQ(0, copy_file_range(a, &at, b, NULL, 100, 0));
	copy_range(a, MIB(1) + 3, b, MIB(1) + 3, MIB(4));
	EXPECT_EQ(MIB(5) + 3, file_stat("dev0/b").st_size);
	EXPECT_TRUE(pattern_matches(b, 0, 100, 2));
	EXPECT_TRUE(pattern_matches(b, 100, MIB(1) - 97, ZEROS));
	EXPECT_TRUE(pattern_matches(b, MIB(1) + 3, MIB(4), 1));
	at = 0;
	EXPECT_ERRNO(ENOSPC, copy_file_range(a, &at, b, &(off_t){ 1LL << 50 }, 100, 0));
}

MOUNT_TEST(within_one_file, "size=32M")
{
	const off_t sizes[] = { 1000, KIB(700), MIB(3) + 1 };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		int fd = file_open("dev0/a", O_RDWR | O_CREAT | O_TRUNC);
		off_t size = sizes[i];

		ASSERT_EQ(0, pattern_write(fd, 0, size, 1));
		EXPECT_ERRNO(EINVAL, copy_file_range(fd, NULL, fd, &(off_t){ 10 }, 100, 0));
		copy_range(fd, 0, fd, 2 * size + 1, size);
		ASSERT_EQ(0, pattern_write(fd, 0, size, 2));
		copy_range(fd, 2 * size + 1, fd, 0, size);
		EXPECT_TRUE(pattern_matches(fd, 0, size, 1));
	}
}

MOUNT_TEST(whatever_is_swapped, "size=32M")
{
	int a = file_open("dev0/a", O_RDWR | O_CREAT), b = file_open("dev0/b", O_RDWR | O_CREAT);

	ASSERT_OK(ftruncate(b, MIB(5)));
	for (int out = 0; out < 4; out++) {
		ASSERT_EQ(0, pattern_write(a, 0, MIB(5), out + 1));
		ASSERT_EQ(0, attr_set("dev0/a", "state", out & 1 ? "swapped" : "resident"));
		ASSERT_EQ(0, attr_set("dev0/b", "state", out & 2 ? "swapped" : "resident"));
		copy_range(a, 0, b, 0, MIB(5));
		EXPECT_TRUE(file_holds("dev0/b", MIB(5), out + 1));
	}
}

MOUNT_TEST(source_and_target_each_fill_the_device, "size=10M")
{
	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	ASSERT_EQ(0, file_copy("dev0/a", "dev0/b"));
	EXPECT_TRUE(file_holds("dev0/a", SIZE, 1));
	EXPECT_TRUE(file_holds("dev0/b", SIZE, 1));
}

MOUNT_TEST(without_room_nothing_false_is_left, "size=16M,swap=0")
{
	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	EXPECT_EQ(ENOSPC, file_copy("dev0/a", "dev0/b"));
	EXPECT_TRUE(file_holds("dev0/b", file_stat("dev0/b").st_size, 1));
}

static int copy_again_and_again(const char *from, const char *to)
{
	int source = file_open(from, O_RDONLY), target = file_open(to, O_WRONLY);

	for (int i = 0; i < 30; i++)
		copy_range(source, 0, target, 0, MIB(3));
	return 0;
}

MOUNT_TEST(opposite_copies_do_not_deadlock, "size=4M")
{
	pid_t other;

	ASSERT_FALSE(file_make("dev0/a", MIB(3), 1) || file_make("dev0/b", MIB(3), 1));
	other = IN_CHILD(copy_again_and_again("dev0/a", "dev0/b"));
	copy_again_and_again("dev0/b", "dev0/a");
	EXPECT_EQ(0, child_result(other));
	EXPECT_TRUE(file_holds("dev0/a", MIB(3), 1));
}

MOUNT_TEST(cp_takes_a_copy_of_the_statistics, "size=8M")
{
	const char *stats = text_read("sys/dev0/info");

	ASSERT_EQ(0, run("cp", "sys/dev0/info", "dev0/info"));
	EXPECT_MEMEQ(stats, text_read("dev0/info"), strcspn(stats, "\n"));
}

TEST_HARNESS_MAIN
