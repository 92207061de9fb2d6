// SPDX-License-Identifier: Apache-2.0
/* Everything at once, and for long enough to show a leak. */
#include <sys/param.h>
#include <sys/xattr.h>

#include "tests/fs/mount.h"

enum {
	WRITERS = 8,
	SMALL_FILES = 24,
	ROUNDS = 3
};

#define LARGE_SIZE (MIB(6) - 12345) /* eight of these are three times the device */

FIXTURE(churn)
{
	struct mount mount;
};

FIXTURE_VARIANT(churn)
{
	const char *options;
};

/* clang-format off */
FIXTURE_VARIANT_ADD(churn, defaults) { "swap=128M" };
FIXTURE_VARIANT_ADD(churn, four_streams) { "swap=128M,copy_streams=4,threads=2" };
FIXTURE_VARIANT_ADD(churn, sync_copies) { "swap=128M,sync_copies" };
/* clang-format on */

FIXTURE_SETUP(churn)
{
	mount_start(&self->mount, th_format("size=16M,%s", variant->options));
}

FIXTURE_TEARDOWN(churn)
{
	mount_stop(&self->mount);
}

static const char *large_file(int id)
{
	return th_format("dev0/large%d", id);
}

static const char *small_file(int id)
{
	return th_format("dev0/small%d", id);
}

/* Odd rounds make the file anew, and even ones overwrite it. */
static int write_rounds(int id)
{
	const size_t block = 4099 + 2 * 30011 * id;

	for (int round = 1; round <= ROUNDS; round++) {
		int fd = file_open(large_file(id), O_RDWR | (round % 2 ? O_TRUNC : 0));
		unsigned int seed = 100 * round + id;

		for (size_t at = 0; at < LARGE_SIZE; at += block)
			ASSERT_EQ(0, pattern_write(fd, at, MIN(block, LARGE_SIZE - at), seed));
		ASSERT_TRUE(pattern_matches(fd, 0, LARGE_SIZE, seed));
		ASSERT_OK(close(fd));
	}
	return 0;
}

/* Makes holes in the regions, for a lower limit to compact. */
static void replace_small_file(int id)
{
	ASSERT_TRUE(file_holds(small_file(id), 200003, id + 1));
	ASSERT_EQ(0, file_make(small_file(id), 200003, id + 1));
}

static int disturb(void)
{
	uint64_t state = 1;

	while (access("dev0/done", F_OK)) {
		uint64_t pick = th_random(&state);
		const char *path = pick & 1 ? large_file(pick / 2 % WRITERS) :
					      small_file(pick / 2 % SMALL_FILES);

		switch (th_random(&state) % 4) {
		case 0:
			EXPECT_EQ(0, attr_set(path, "state", "swapped"));
			break;
		case 1:
			EXPECT_EQ(0, attr_set(path, "state", "resident"));
			break;
		case 2:
			EXPECT_EQ(0, text_write("sys/dev0/limit", pick & 1 ? "10M" : "16M"));
			break;
		default:
			replace_small_file(pick % SMALL_FILES);
		}
		EXPECT_GE(MIB(16), mount_stat(0, "device_bytes"));
	}
	return 0;
}

TEST_F_TIMEOUT(churn, every_byte_compares, 120)
{
	pid_t writers[WRITERS], disturber;

	for (int id = 0; id < SMALL_FILES; id++)
		ASSERT_EQ(0, file_make(small_file(id), 200003, id + 1));
	for (int id = 0; id < WRITERS; id++) {
		ASSERT_EQ(0, file_make(large_file(id), 0, 1));
		writers[id] = IN_CHILD(write_rounds(id));
	}
	disturber = IN_CHILD(disturb());
	for (int id = 0; id < WRITERS; id++)
		EXPECT_EQ(0, child_result(writers[id]));
	ASSERT_OK(mkdir("dev0/done", 0700));
	EXPECT_EQ(0, child_result(disturber));

	for (int id = 0; id < WRITERS; id++)
		EXPECT_TRUE(file_holds(large_file(id), LARGE_SIZE, 100 * ROUNDS + id));
	for (int id = 0; id < SMALL_FILES; id++)
		EXPECT_TRUE(file_holds(small_file(id), 200003, id + 1));
	EXPECT_LT(0, mount_stat(0, "swap_in_bytes"));
}

static void write_and_remove(int rounds, off_t size)
{
	for (int round = 1; round <= rounds; round++) {
		ASSERT_EQ(0, file_make("dev0/a", size / 2, round));
		ASSERT_EQ(0, file_make("dev0/b", size / 2, round));
		ASSERT_FALSE(unlink("dev0/a") || unlink("dev0/b"));
	}
	ASSERT_TRUE(EVENTUALLY(!mount_stat(0, "device_bytes") && !mount_stat(0, "staging_bytes")));
}

static uint64_t daemon_memory(const struct mount *mount)
{
	return KIB(mount_daemon_status(mount, "RssAnon:") +
		   mount_daemon_status(mount, "RssShmem:"));
}

/* GPUMEM_TEST_LONG=1 writes 200 MiB in each round instead of 8. */
TEST_TIMEOUT(fifty_rounds_leave_nothing, 600)
{
	const off_t size = getenv("GPUMEM_TEST_LONG") ? MIB(200) : MIB(8);
	struct mount mount = { 0 };
	uint64_t memory, descriptors;
	const char *fds;

	mount_start(&mount, th_format("size=%jd,swap=1G,threads=1", (intmax_t)size / 2));
	fds = th_format("/proc/%d/fd", mount.pid);
	write_and_remove(1, size);
	memory = daemon_memory(&mount);
	descriptors = dir_count(fds);

	write_and_remove(50, size);
	EXPECT_TRUE(EVENTUALLY(dir_count(fds) <= descriptors));
	/* Sanitizers keep what is freed. */
	EXPECT_TRUE(*SANITIZER || EVENTUALLY(daemon_memory(&mount) <= memory + MIB(4)))
	TH_LOG("from %ju bytes to %ju", (uintmax_t)memory, (uintmax_t)daemon_memory(&mount));
	mount_stop(&mount);
}

/* The last directory's records lie above the others', where malloc() would not look past them. */
MOUNT_TEST(the_heap_shrinks_once_the_names_have_gone, "size=8M,threads=1")
{
	const uint64_t before = mount_daemon_status(mount, "RssAnon:");
	static const char value[KIB(32)];
	const int count = 1000;

	for (int i = 0; i <= count; i++) {
		ASSERT_OK(mkdir(th_format("dev0/%d", i), 0755));
		ASSERT_OK(setxattr(th_format("dev0/%d", i), "user.a", value, sizeof(value), 0));
	}
	ASSERT_LT(before + 30000, mount_daemon_status(mount, "RssAnon:"));
	for (int i = 0; i < count; i++)
		ASSERT_OK(rmdir(th_format("dev0/%d", i)));
	EXPECT_TRUE(*SANITIZER ||
		    EVENTUALLY(mount_daemon_status(mount, "RssAnon:") < before + 4096));
}

TEST_HARNESS_MAIN
