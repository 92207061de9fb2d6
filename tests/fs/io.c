// SPDX-License-Identifier: Apache-2.0
/* Reading, writing and sizing. */
#include <sys/param.h>
#include <sys/sendfile.h>

#include "tests/fs/mount.h"

MOUNT_TEST(sizes_around_every_boundary, "size=64M")
{
	const size_t edges[] = { 1, 256, 4096, MIB(1), MIB(2), MIB(4) };

	for (size_t i = 0; i < 3 * ARRAY_SIZE(edges); i++)
		ASSERT_EQ(0, file_make(th_format("dev0/%zu", i), edges[i / 3] + i % 3 - 1, i + 1));
	for (size_t i = 0; i < 3 * ARRAY_SIZE(edges); i++)
		EXPECT_TRUE(file_holds(th_format("dev0/%zu", i), edges[i / 3] + i % 3 - 1, i + 1));
}

MOUNT_TEST(reads_stop_at_the_end, "size=8M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);
	char data[200];

	EXPECT_EQ(0, read(fd, data, sizeof(data)));
	ASSERT_EQ(0, pattern_write(fd, 0, 100, 1));
	EXPECT_EQ(60, pread(fd, data, sizeof(data), 40));
	EXPECT_EQ(0, pread(fd, data, sizeof(data), 100));
	EXPECT_EQ(0, pread(fd, data, sizeof(data), INT64_MAX - 200));
	EXPECT_EQ(0, pwrite(fd, data, 0, 5000));
	EXPECT_EQ(100, lseek(fd, 0, SEEK_END));
	EXPECT_EQ(10, lseek(fd, 10, SEEK_DATA));
	EXPECT_EQ(100, lseek(fd, 10, SEEK_HOLE));
}

MOUNT_TEST(one_call_moves_many_requests, "size=64M")
{
	static char out[MIB(9) + 3], in[sizeof(out) + 10];
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);

	pattern_fill(out, sizeof(out), 0, 1);
	ASSERT_EQ(sizeof(out) - 1, write(fd, out + 1, sizeof(out) - 1));
	ASSERT_EQ(sizeof(out) - 1, pread(fd, in + 3, sizeof(out) + 5, 0));
	EXPECT_MEMEQ(out + 1, in + 3, sizeof(out) - 1);
}

MOUNT_TEST(open_flags, "size=8M")
{
	static char page[4096] __attribute__((aligned(4096)));
	const int flags[] = { O_SYNC, O_DSYNC, O_DIRECT, O_NONBLOCK, O_NOATIME };

	for (size_t i = 0; i < ARRAY_SIZE(flags); i++) {
		int fd = file_open("dev0/a", O_RDWR | O_CREAT | O_TRUNC | flags[i]);

		EXPECT_EQ(0, file_stat("dev0/a").st_size);
		pattern_fill(page, sizeof(page), 0, i + 1);
		EXPECT_EQ(sizeof(page), write(fd, page, sizeof(page)));
		EXPECT_OK(fsync(fd));
		EXPECT_OK(fdatasync(fd));
		EXPECT_OK(close(fd));
		EXPECT_TRUE(file_holds("dev0/a", sizeof(page), i + 1));
	}
	EXPECT_OK(fsync(file_open("dev0", O_DIRECTORY)));
}

/* The device is so small that every byte of it has held another file's. */
MOUNT_TEST(new_bytes_are_zeros, "size=8M,swap=0")
{
	const off_t sizes[] = { 1000, KIB(300), MIB(3) + 5 };

	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		off_t size = sizes[i];
		int fd = file_open("dev0/a", O_RDWR | O_CREAT);

		ASSERT_EQ(0, pattern_write(fd, 0, MIB(8), 1));
		ASSERT_OK(ftruncate(fd, 0));
		ASSERT_OK(ftruncate(fd, size));
		EXPECT_TRUE(pattern_matches(fd, 0, size, ZEROS));

		ASSERT_EQ(0, pattern_write(fd, 0, size, 2));
		ASSERT_OK(ftruncate(fd, 7));
		ASSERT_EQ(0, pattern_write(fd, size, 1, 2));
		EXPECT_TRUE(pattern_matches(fd, 0, 7, 2));
		EXPECT_TRUE(pattern_matches(fd, 7, size - 7, ZEROS));

		ASSERT_EQ(0, pattern_write(fd, 0, size, 3));
		ASSERT_OK(ftruncate(fd, size - 9));
		ASSERT_OK(fallocate(fd, 0, size, 100));
		EXPECT_TRUE(pattern_matches(fd, size - 9, 109, ZEROS));
		close(fd);
	}
}

MOUNT_TEST(sizing_allocates, "size=16M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);

	ASSERT_OK(ftruncate(fd, MIB(4)));
	EXPECT_EQ(MIB(4), mount_stat(0, "used_bytes"));
	EXPECT_EQ(MIB(4) / 512, file_stat("dev0/a").st_blocks);
	ASSERT_OK(fallocate(fd, 0, MIB(5), MIB(1)));
	EXPECT_EQ(MIB(6), mount_stat(0, "used_bytes"));
	ASSERT_OK(fallocate(fd, 0, 0, 10));
	EXPECT_EQ(MIB(6), file_stat("dev0/a").st_size);
	ASSERT_OK(ftruncate(fd, 0));
	EXPECT_EQ(0, mount_stat(0, "used_bytes"));
}

/* Each mode either does what it says or is refused, and a refusal changes nothing. */
MOUNT_TEST(fallocate_modes, "size=16M")
{
	const int modes[] = { FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, FALLOC_FL_ZERO_RANGE };
	int fd = file_open("dev0/a", O_RDWR | O_CREAT), err;

	for (size_t i = 0; i < ARRAY_SIZE(modes); i++) {
		ASSERT_EQ(0, pattern_write(fd, 0, MIB(3), 1));
		err = ERRNO_OF(fallocate(fd, modes[i], 100, MIB(2)));
		EXPECT_TRUE(!err || err == EOPNOTSUPP);
		EXPECT_TRUE(pattern_matches(fd, 0, 100, 1));
		EXPECT_TRUE(pattern_matches(fd, 100, MIB(2), err ? 1 : ZEROS));
		EXPECT_TRUE(pattern_matches(fd, MIB(2) + 100, MIB(1) - 100, 1));
	}
	err = ERRNO_OF(fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, MIB(4)));
	EXPECT_TRUE(!err || err == EOPNOTSUPP);
	EXPECT_EQ(MIB(3), lseek(fd, 0, SEEK_END));
	EXPECT_ERRNO(EOPNOTSUPP, fallocate(fd, FALLOC_FL_COLLAPSE_RANGE, 0, 4096));
	EXPECT_OK(fallocate(fd, 0, 0, MIB(4)));
}

enum {
	APPENDERS = 4,
	RECORDS = 200,
	RECORD_SIZE = 3001
};

static int append_records(int id)
{
	int fd = file_open("dev0/log", O_WRONLY | O_APPEND);
	char record[RECORD_SIZE];

	memset(record, id, sizeof(record));
	for (int i = 0; i < RECORDS; i++)
		ASSERT_EQ(sizeof(record), write(fd, record, sizeof(record)));
	return ERRNO_OF(close(fd));
}

MOUNT_TEST(appends_never_overlap, "size=16M")
{
	int fd = file_open("dev0/log", O_RDONLY | O_CREAT), counts[APPENDERS] = { 0 };
	unsigned char record[RECORD_SIZE];
	pid_t pids[APPENDERS];

	for (int id = 0; id < APPENDERS; id++)
		pids[id] = IN_CHILD(append_records(id));
	for (int id = 0; id < APPENDERS; id++)
		EXPECT_EQ(0, child_result(pids[id]));
	while (read(fd, record, sizeof(record)) == sizeof(record)) {
		ASSERT_GT(APPENDERS, record[0]);
		ASSERT_MEMEQ(record, record + 1, sizeof(record) - 1);
		counts[record[0]]++;
	}
	for (int id = 0; id < APPENDERS; id++)
		EXPECT_EQ(RECORDS, counts[id]);
}

MOUNT_TEST(append_can_be_turned_off, "size=8M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT | O_APPEND);

	ASSERT_EQ(3, write(fd, "abc", 3));
	ASSERT_OK(fcntl(fd, F_SETFL, 0));
	ASSERT_EQ(1, pwrite(fd, "X", 1, 0));
	EXPECT_STREQ("Xbc", text_read("dev0/a"));
}

static int write_stripes(int fd, int first, int step)
{
	int err = 0;

	for (off_t stripe = first; !err && stripe < 120; stripe += step)
		err = pattern_write(fd, stripe * 70001, 70001, 1);
	return err;
}

MOUNT_TEST(writers_share_a_growing_file, "size=32M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);
	pid_t pids[4];

	for (int i = 0; i < 4; i++)
		pids[i] = IN_CHILD(write_stripes(fd, i, 4));
	for (int i = 0; i < 4; i++)
		EXPECT_EQ(0, child_result(pids[i]));
	EXPECT_TRUE(file_holds("dev0/a", 120L * 70001, 1));
}

MOUNT_TEST(read_ahead_never_serves_old_bytes, "size=32M")
{
	int reader, writer;

	ASSERT_EQ(0, file_make("dev0/a", MIB(10), 1));
	reader = file_open("dev0/a", O_RDONLY);
	writer = file_open("dev0/a", O_WRONLY);
	ASSERT_TRUE(pattern_matches(reader, 0, MIB(4), 1));
	ASSERT_EQ(0, pattern_write(writer, MIB(4), MIB(2), 2));
	EXPECT_TRUE(pattern_matches(reader, MIB(4), MIB(2), 2));
	ASSERT_OK(ftruncate(writer, MIB(6)));
	ASSERT_OK(ftruncate(writer, MIB(10)));
	EXPECT_TRUE(pattern_matches(reader, MIB(6), MIB(4), ZEROS));
}

MOUNT_TEST(sendfile_in_and_out, "size=16M")
{
	const char *paths[] = { th_format("%s/in", th_scratch()), "dev0/a",
				th_format("%s/out", th_scratch()) };

	for (int seed = 1; seed <= 2; seed++) {
		ASSERT_EQ(0, file_make(paths[0], MIB(3) + 1, seed));
		for (int i = 0; i < 2; i++) {
			int from = file_open(paths[i], O_RDONLY);
			int to = file_open(paths[i + 1], O_WRONLY | O_CREAT);

			EXPECT_EQ(MIB(3) + 1, sendfile(to, from, NULL, MIB(4)));
		}
		EXPECT_TRUE(file_holds(paths[2], MIB(3) + 1, seed));
	}
}

MOUNT_TEST(random_changes_match_a_copy_in_memory, "size=8M,swap=32M")
{
	static char model[MIB(7)], seen[MIB(1)];
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);
	uint64_t state = 1;
	size_t size = 0;

	for (int step = 1; step <= 600; step++) {
		size_t at = th_random(&state) % (MIB(6) >> th_random(&state) % 8);
		size_t length = 1 + th_random(&state) % (MIB(1) >> th_random(&state) % 12);

		switch (th_random(&state) % 8) {
		case 0:
			ASSERT_OK(ftruncate(fd, at));
			if (at < size)
				memset(model + at, 0, size - at);
			size = at;
			break;
		case 1:
			ASSERT_EQ(0,
				  attr_set("dev0/a", "state", step % 3 ? "swapped" : "resident"));
			break;
		case 2 ... 4:
			ASSERT_EQ(0, pattern_write(fd, at, length, step)) TH_LOG("step %d", step);
			pattern_fill(model + at, length, at, step);
			size = MAX(size, at + length);
			break;
		default:
			at %= size + 1;
			ASSERT_EQ(MIN(length, size - at), pread(fd, seen, length, at));
			ASSERT_MEMEQ(model + at, seen, MIN(length, size - at))
			TH_LOG("step %d", step);
		}
	}
}

TEST_HARNESS_MAIN
