// SPDX-License-Identifier: Apache-2.0
/* A safetensors file starts at the offset that aligns its tensors on the device. */
#include <endian.h>

#include "tests/fs/mount.h"

#define ALIGNMENT 256
#define PAYLOAD (MIB(2) + 1000)

/* Writes a header of @length bytes, the first @first of them together with the length itself. */
static int write_header(const char *path, size_t length, size_t first)
{
	int fd = file_open(path, O_RDWR | O_CREAT | O_TRUNC);
	char *bytes = th_format("%8s%-*s", "", (int)length, "{\"__metadata__\":{}}");
	uint64_t prefix = htole64(length);

	memcpy(bytes, &prefix, sizeof(prefix));
	ASSERT_EQ(8 + first, write(fd, bytes, 8 + first));
	ASSERT_EQ(length - first, write(fd, bytes + 8 + first, length - first));
	return fd;
}

static uint64_t start(const char *path)
{
	return attr_number(path, "start");
}

MOUNT_TEST(payload_is_aligned_and_the_file_unchanged, "size=16M")
{
	const size_t lengths[] = { 24, 247, 248, 14283, MIB(1) + 16 };

	for (size_t i = 0; i < ARRAY_SIZE(lengths); i++) {
		off_t header = 8 + (off_t)lengths[i];
		int fd = write_header("dev0/a", lengths[i], i % 2 ? lengths[i] : 20);
		uint64_t prefix;

		ASSERT_EQ(0, pattern_write(fd, header, PAYLOAD, 1));
		EXPECT_EQ(0, (start("dev0/a") + header) % ALIGNMENT) TH_LOG("entry %zu", i);
		EXPECT_EQ(header + PAYLOAD, file_stat("dev0/a").st_size);
		ASSERT_EQ(8, pread(fd, &prefix, 8, 0));
		EXPECT_EQ(lengths[i], le64toh(prefix));
		EXPECT_TRUE(pattern_matches(fd, header, PAYLOAD, 1));
	}
}

MOUNT_TEST(start_survives_swap_and_rewriting, "size=16M")
{
	int fd = write_header("dev0/a", 100, 100);
	uint64_t before = start("dev0/a");

	EXPECT_NE(0, before);
	ASSERT_EQ(0, pattern_write(fd, 0, PAYLOAD, 1));
	ASSERT_EQ(0, attr_set("dev0/a", "state", "swapped"));
	EXPECT_TRUE(file_holds("dev0/a", PAYLOAD, 1));
	ASSERT_EQ(0, attr_set("dev0/a", "pin", "1"));
	ASSERT_OK(ftruncate(fd, 50));
	EXPECT_TRUE(file_holds("dev0/a", 50, 1));
	EXPECT_EQ(before, start("dev0/a"));
	ASSERT_EQ(0, file_make("dev0/a", 1000, 2));
	EXPECT_EQ(0, start("dev0/a"));
}

/* As rsync --preallocate and some downloaders do. */
MOUNT_TEST(sized_before_the_first_write, "size=16M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);

	ASSERT_OK(fallocate(fd, 0, 0, MIB(4)));
	ASSERT_EQ(12, write(fd, "\x64\0\0\0\0\0\0\0{\"a\"", 12));
	EXPECT_EQ(0, (start("dev0/a") + 108) % ALIGNMENT);
	EXPECT_TRUE(pattern_matches(fd, 12, MIB(4) - 12, ZEROS));
}

MOUNT_TEST(other_files_start_at_zero, "size=16M")
{
	const char others[][12] = {
		"plain text\n",
		"\x64\0\0\0\0\0\0\0[\"a\"",
		"\xff\xff\xff\xff\xff\xff\xff\xff{\"a\"",
		"\0\0\0\0\0\0\0\0{\"a\"",
	};

	for (size_t i = 0; i < ARRAY_SIZE(others); i++) {
		ASSERT_EQ(12,
			  write(file_open("dev0/a", O_WRONLY | O_CREAT | O_TRUNC), others[i], 12));
		EXPECT_EQ(0, start("dev0/a")) TH_LOG("entry %zu", i);
	}
}

MOUNT_TEST(stored_bytes_never_move, "size=16M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);

	ASSERT_EQ(0, pattern_write(fd, 108, 1000, 1));
	ASSERT_EQ(12, write(fd, "\x64\0\0\0\0\0\0\0{\"a\"", 12));
	EXPECT_EQ(0, start("dev0/a"));
	EXPECT_TRUE(pattern_matches(fd, 108, 1000, 1));
}

MOUNT_TEST(copies_inherit_the_start, "split=16M:16M")
{
	int source = write_header("dev0/a", 100, 100);

	ASSERT_EQ(0, pattern_write(source, 108, PAYLOAD, 1));
	for (int device = 0; device < 2; device++) {
		const char *path = th_format("dev%d/b", device);

		ASSERT_EQ(0, file_copy("dev0/a", path));
		EXPECT_EQ(start("dev0/a"), start(path));
		EXPECT_TRUE(pattern_matches(file_open(path, O_RDONLY), 108, PAYLOAD, 1));
	}
}

TEST_HARNESS_MAIN
