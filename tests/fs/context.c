// SPDX-License-Identifier: Apache-2.0
/* The daemon's context and what is registered in it; WSL2's GPUs, and integrated ones. */
#include <sys/ioctl.h>

#include "include/gpumem_ioctl.h"
#include "tests/fs/mount.h"

static void control(unsigned long request, void *argument)
{
	int fd = file_open("sys/ctl", O_RDWR);

	ASSERT_OK(ioctl(fd, request, argument));
	close(fd);
}

static void use_and_empty(void)
{
	ASSERT_EQ(0, file_make("dev0/a", MIB(3), 1));
	ASSERT_OK(truncate("dev0/a", 0));
}

MOUNT_TEST(the_context_lingers_by_default_until_it_is_asked_for, "size=16M")
{
	use_and_empty();
	ASSERT_TRUE(EVENTUALLY(!mount_stat(0, "device_bytes")));
	usleep(1300000);
	EXPECT_STREQ("1", mount_info(0, "context"));
	control(GPUMEM_IOC_COMPACT, &(struct gpumem_ioc_scope){ 0 });
	EXPECT_STREQ("0", mount_info(0, "context"));

	use_and_empty();
	control(GPUMEM_IOC_MAKE_ROOM, &(struct gpumem_ioc_room){ .bytes = MIB(1) });
	EXPECT_STREQ("0", mount_info(0, "context"));
}

MOUNT_TEST(warm_staging_is_ready_before_any_file, "size=16M,swap=8M,swap_warm=8M,linger=0")
{
	EXPECT_EQ(MIB(8), mount_stat(0, "swap_warm_bytes"));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "warm_bytes") == MIB(8)));
	EXPECT_EQ(0, mount_stat(0, "staging_bytes"));
	ASSERT_EQ(0, file_make("dev0/a", MIB(6), 1));
	ASSERT_EQ(0, attr_set("dev0/a", "state", "swapped"));
	EXPECT_EQ(MIB(2), mount_stat(0, "warm_bytes"));
	EXPECT_TRUE(file_holds("dev0/a", MIB(6), 1));
}

static void expect_refusal(const char *options, const char *cause)
{
	struct mount mount = { 0 };

	ASSERT_FALSE(mount_try(&mount, options));
	EXPECT_SUBSTR(cause, mount_log(&mount));
}

TEST(warm_staging_that_cannot_be_had_is_refused)
{
	expect_refusal("swap=4M,swap_warm=8M", "swap_warm=8M: that is more than the swap limit");
	expect_refusal("swap=0,swap_warm=8M", "swap_warm=8M: that is more than the swap limit");
	expect_refusal("swap=1000T,swap_warm=999T", "more than the host's memory");
	expect_refusal("swap_dir=/tmp,swap_warm=8M", "cannot register the files of swap_dir=");
}

TEST(wsl2_does_without_the_rdma_flag)
{
	struct mount mount = { 0 };

	setenv("GPUMEM_EMU_RDMA", "2", 1);
	mount_start(&mount, "emu_memory=1G");
	ASSERT_EQ(0, file_make("dev0/a", MIB(5), 1));
	EXPECT_TRUE(file_holds("dev0/a", MIB(5), 1));
	EXPECT_STREQ("ok", mount_info(0, "status"));
	EXPECT_STREQ("0", mount_info(0, "rdma"));
	mount_stop(&mount);
}

static uint64_t swap_limit_with(const char *integrated, const char *options)
{
	struct mount mount = { 0 };
	uint64_t limit;

	setenv("GPUMEM_EMU_INTEGRATED", integrated, 1);
	mount_start(&mount, th_format("emu_devices=2,headroom=0,%s", options));
	EXPECT_STREQ("1", mount_info(0, "integrated"));
	EXPECT_EQ(0, file_make("dev0/a", MIB(5), 1));
	limit = mount_stat(0, "swap_limit_bytes");
	mount_stop(&mount);
	return limit;
}

TEST(integrated_gpus_swap_only_when_told_to)
{
	uint64_t usual = swap_limit_with("1,0", "");

	EXPECT_LT(0, usual);
	EXPECT_EQ(0, swap_limit_with("1", ""));
	EXPECT_EQ(MIB(8), swap_limit_with("1", "swap=8M"));
	EXPECT_EQ(usual, swap_limit_with("1", "swap_dir=/tmp"));
}

TEST_HARNESS_MAIN
