// SPDX-License-Identifier: Apache-2.0
/* What is peculiar to the character device, and to an old kernel. Only guest.sh runs it. */
#include "tests/ipc/rig.h"

DOOR_TEST(comes_and_goes_with_the_mount, "size=8M")
{
	struct gpumem_ioc_info info = ASK(ctl, INFO, info);

	EXPECT_EQ(S_IFCHR | 0666, file_stat("/dev/gpumem").st_mode);
	EXPECT_STREQ("gpumem", info.chardev);
	EXPECT_TRUE(info.features & GPUMEM_IOC_FEATURE_CHARDEV);
	TH_LOG("files %s the page cache",
	       info.features & GPUMEM_IOC_FEATURE_DIRECT_MMAP ? "bypass" : "go through");
	temp_new(ctl, 1);
	mount_stop(mount);
	EXPECT_FALSE(exists("/dev/gpumem"));
	EXPECT_NE(0, CALL(ctl, INFO, info));
}

DOOR_TEST(each_mount_needs_a_name_of_its_own, "size=8M")
{
	static struct mount second;

	EXPECT_FALSE(mount_try(&second, "chardev=gpumem"));
	EXPECT_SUBSTR("choose another name", mount_log(&second));
	mount_start(&second, "chardev=other");
	EXPECT_EQ(second.pid, ASK(file_open("/dev/other", O_RDWR), INFO, info).pid);
	EXPECT_EQ(mount->pid, ASK(ctl, INFO, info).pid);
	mount_stop(&second);
}

DOOR_TEST(serves_only_whom_the_mount_serves, "size=8M,allow_root")
{
	EXPECT_EQ(0, CALL(ctl, INFO, info));
	EXPECT_EQ(EACCES, AS_USER(BOB, ERRNO_OF(open("/dev/gpumem", O_RDWR))));
}

TEST_HARNESS_MAIN
