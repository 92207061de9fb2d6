// SPDX-License-Identifier: Apache-2.0
/* A driver that fails: for one copy, or for good. */
#include <sys/sendfile.h>
#include <sys/uio.h>

#include "tests/fs/mount.h"

/* Not one of the sticky codes. */
#define PASSING CUDA_ERROR_OPERATING_SYSTEM

static int read_error(const char *path, off_t offset)
{
	int fd = file_open(path, O_RDONLY);
	int err = ERRNO_OF(pread(fd, &(char){ 0 }, 1, offset));

	close(fd);
	return err;
}

/* Return: a descriptor whose last write was taken, though its upload will fail. */
static int write_that_fails(struct mount *mount)
{
	struct gm_emu_control *emu = mount_emulator(mount);
	int fd = file_open("dev0/a", O_RDWR | O_CREAT | O_TRUNC);

	ASSERT_EQ(0, pattern_write(fd, 0, MIB(2), 1));
	ASSERT_OK(fsync(fd));
	gm_emu_fail(emu, GM_EMU_COPY, 1, PASSING);
	ASSERT_EQ(0, pattern_write(fd, 0, MIB(1), 2));
	return fd;
}

MOUNT_TEST(failed_upload_reaches_fsync, "size=8M")
{
	int fd = write_that_fails(mount);

	EXPECT_ERRNO(EIO, fsync(fd));
	EXPECT_EQ(1, mount->emu->injected);
	EXPECT_OK(fsync(fd));
	EXPECT_TRUE(pattern_matches(fd, 0, MIB(1), 2));
	EXPECT_TRUE(pattern_matches(fd, MIB(1), MIB(1), 1));
	EXPECT_OK(close(fd));
}

MOUNT_TEST(failed_upload_reaches_close, "size=8M")
{
	EXPECT_ERRNO(EIO, close(write_that_fails(mount)));
	EXPECT_EQ(0, file_make("dev0/a", MIB(2), 3));
	EXPECT_TRUE(file_holds("dev0/a", MIB(2), 3));
}

/* Nobody sees the result of the close that ends a child's copy of the descriptor. */
MOUNT_TEST(failed_upload_is_not_lost_to_a_child, "size=8M")
{
	int fd = write_that_fails(mount);

	ASSERT_EQ(0, child_result(IN_CHILD(0)));
	EXPECT_ERRNO(EIO, close(dup(fd)));
	EXPECT_ERRNO(EIO, fsync(fd));
	EXPECT_OK(close(fd));
}

MOUNT_TEST(failed_upload_reaches_a_later_write, "size=8M")
{
	int fd = write_that_fails(mount), err;

	EXPECT_TRUE(EVENTUALLY((err = pattern_write(fd, MIB(2), 100, 3))));
	EXPECT_EQ(EIO, err);
	EXPECT_EQ(0, pattern_write(fd, MIB(2), 100, 3));
	EXPECT_ERRNO(EIO, fsync(fd));
	EXPECT_OK(close(fd));
}

/* The kernel takes a failure to mean that the size is as it was, and appends there. */
MOUNT_TEST(a_failed_fallocate_does_not_hide_the_new_size, "size=8M")
{
	int fd = write_that_fails(mount);

	ASSERT_TRUE(pattern_matches(fd, 0, MIB(1), 2));
	ASSERT_EQ(MIB(2), file_stat("dev0/a").st_size);
	EXPECT_ERRNO(EIO, fallocate(fd, FALLOC_FL_ZERO_RANGE, 0, MIB(4)));
	EXPECT_EQ(mount_stat(0, "used_bytes"), file_stat("dev0/a").st_size);
	EXPECT_OK(close(fd));
}

/* The kernel hides an error in the second request of one write() behind a short count. */
MOUNT_TEST(failed_upload_is_not_lost_in_a_long_write, "size=16M")
{
	static char data[MIB(12)];
	int fd = file_open("dev0/a", O_WRONLY | O_CREAT);

	gm_emu_fail(mount_emulator(mount), GM_EMU_COPY, 1, PASSING);
	EXPECT_EQ(sizeof(data), write(fd, data, sizeof(data)));
	EXPECT_ERRNO(EIO, close(fd));
}

/* As shutil.copyfile() does: go on after a short count, and close. */
MOUNT_TEST(failed_upload_is_not_lost_in_sendfile, "size=16M")
{
	const char *path = th_format("%s/source", th_scratch());
	int source, fd = file_open("dev0/a", O_WRONLY | O_CREAT);

	ASSERT_EQ(0, file_make(path, MIB(8), 1));
	source = file_open(path, O_RDONLY);
	gm_emu_fail(mount_emulator(mount), GM_EMU_COPY, 1, PASSING);
	while (sendfile(fd, source, NULL, MIB(8)) > 0)
		;
	EXPECT_ERRNO(EIO, close(fd));
}

MOUNT_TEST(failed_upload_is_not_lost_in_writev, "size=16M")
{
	static char data[64];
	static struct iovec parts[1024];
	int fd = file_open("dev0/a", O_WRONLY | O_CREAT);

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		parts[i] = (struct iovec){ data, sizeof(data) };
	ASSERT_OK(ftruncate(fd, MIB(2)));
	gm_emu_fail(mount_emulator(mount), GM_EMU_COPY, 1, PASSING);
	for (int i = 0; i < 8; i++)
		if (pwritev(fd, parts, ARRAY_SIZE(parts), 0) < 0)
			break;
	EXPECT_ERRNO(EIO, fsync(fd));
	EXPECT_OK(close(fd));
}

MOUNT_TEST(failed_upload_troubles_no_other_file, "size=8M")
{
	write_that_fails(mount);
	ASSERT_TRUE(EVENTUALLY(mount->emu->injected));
	EXPECT_EQ(0, file_make("dev0/b", MIB(2), 3));
	EXPECT_TRUE(file_holds("dev0/b", MIB(2), 3));
}

MOUNT_TEST(failed_download_is_eio_and_passes, "size=8M")
{
	struct gm_emu_control *emu = mount_emulator(mount);

	ASSERT_EQ(0, file_make("dev0/a", MIB(3), 1));
	gm_emu_fail_many(emu, GM_EMU_COPY, 1, GM_EMU_FOREVER, PASSING);
	EXPECT_EQ(EIO, read_error("dev0/a", 0));
	EXPECT_EQ(EIO, attr_set("dev0/a", "state", "swapped"));
	gm_emu_heal(emu);
	EXPECT_TRUE(file_holds("dev0/a", MIB(3), 1));

	ASSERT_EQ(0, attr_set("dev0/a", "state", "swapped"));
	gm_emu_fail_many(emu, GM_EMU_COPY, 1, GM_EMU_FOREVER, PASSING);
	EXPECT_EQ(EIO, attr_set("dev0/a", "pin", "1"));
	EXPECT_STREQ("0", attr_get("dev0/a", "pin"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(3), 1));
	gm_emu_heal(emu);
	EXPECT_EQ(0, attr_set("dev0/a", "pin", "1"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(3), 1));
}

/* Makes a file of each kind on dev0 and one on dev1, and then loses the first GPU. */
static void lose_gpu(struct mount *mount)
{
	ASSERT_EQ(0, file_make("dev0/lost", MIB(3), 1));
	ASSERT_EQ(0, file_make("dev0/small", 1000, 2));
	ASSERT_EQ(0, file_make("dev0/swapped", MIB(3), 3));
	ASSERT_EQ(0, file_make("dev0/clean", MIB(3), 4));
	ASSERT_EQ(0, file_make("dev1/other", MIB(3), 5));
	ASSERT_EQ(0, attr_set("dev0/swapped", "state", "swapped"));
	ASSERT_EQ(0, attr_set("dev0/clean", "state", "swapped"));
	ASSERT_EQ(0, attr_set("dev0/clean", "pin", "1"));
	mount_emulator(mount)->devices[0].sticky = CUDA_ERROR_ECC_UNCORRECTABLE;
	EXPECT_EQ(EIO, read_error("dev0/lost", 0));
}

MOUNT_TEST(lost_gpu_gives_eio_never_zeros, "size=32M,emu_devices=2")
{
	lose_gpu(mount);
	EXPECT_SUBSTR("ECC_UNCORRECTABLE", text_read("sys/dev0/info"));
	EXPECT_TRUE(EVENTUALLY(strstr(mount_log(mount), "ECC_UNCORRECTABLE")));
	EXPECT_EQ(0, file_statvfs("dev0").f_bavail);
	EXPECT_EQ(EIO, file_make("dev0/new", 1000, 1));
	EXPECT_EQ(EIO, file_copy("dev0/lost", "dev1/copy"));
	EXPECT_EQ(EIO, attr_set("dev0/small", "state", "swapped"));
	EXPECT_EQ(EIO, attr_set("dev0/swapped", "state", "resident"));
	EXPECT_EQ(EIO, read_error("dev0/small", 0));
	EXPECT_EQ(EIO, read_error("dev0/lost", MIB(2)));
	EXPECT_TRUE(!file_stat("dev1/copy").st_size || read_error("dev1/copy", 0));
}

MOUNT_TEST(lost_gpu_spares_staging_and_other_gpus, "size=32M,emu_devices=2")
{
	lose_gpu(mount);
	EXPECT_TRUE(file_holds("dev0/swapped", MIB(3), 3));
	EXPECT_TRUE(file_holds("dev0/clean", MIB(3), 4));
	EXPECT_TRUE(file_holds("dev1/other", MIB(3), 5));
	EXPECT_EQ(0, file_copy("dev0/swapped", "dev1/rescued"));
	EXPECT_TRUE(file_holds("dev1/rescued", MIB(3), 3));
	EXPECT_NULL(strstr(text_read("sys/dev1/info"), "ECC_UNCORRECTABLE"));
}

MOUNT_TEST(lost_gpu_can_be_cleared_away, "size=32M,emu_devices=2")
{
	const char *paths[] = { "dev0/lost", "dev0/small", "dev0/swapped", "dev0/clean" };

	lose_gpu(mount);
	EXPECT_EQ(4, dir_count("dev0"));
	EXPECT_EQ(MIB(3), file_stat("dev0/lost").st_size);
	for (size_t i = 0; i < ARRAY_SIZE(paths); i++)
		EXPECT_OK(unlink(paths[i]));
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "files") && !mount_stat(0, "staging_bytes")));
	ASSERT_TRUE(mount_unmount(mount));
	mount_finish(mount);
}

MOUNT_TEST(gpu_lost_under_an_upload, "size=8M")
{
	int fd = file_open("dev0/a", O_RDWR | O_CREAT);

	ASSERT_EQ(0, pattern_write(fd, 0, MIB(2), 1));
	ASSERT_OK(fsync(fd));
	gm_emu_fail(mount_emulator(mount), GM_EMU_COPY, 1, CUDA_ERROR_LAUNCH_FAILED);
	EXPECT_EQ(EIO, pattern_write(fd, 0, MIB(1), 2) ?: ERRNO_OF(close(fd)));
	EXPECT_SUBSTR("LAUNCH_FAILED", text_read("sys/dev0/info"));
}

MOUNT_TEST(lost_gpu_wakes_the_waiters, "size=4M,swap=0,wait=3600")
{
	struct gm_emu_control *emu = mount_emulator(mount);
	pid_t waiter;

	ASSERT_EQ(0, file_make("dev0/a", MIB(4), 1));
	waiter = IN_CHILD(file_make("dev0/b", 1, 2));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters")));
	emu->devices[0].sticky = CUDA_ERROR_ECC_UNCORRECTABLE;
	EXPECT_EQ(EIO, read_error("dev0/a", 0));
	EXPECT_EQ(EIO, child_result(waiter));
}

TEST_HARNESS_MAIN
