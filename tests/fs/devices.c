// SPDX-License-Identifier: Apache-2.0
/* Which GPUs become which devN, and how they are described. */
#include <limits.h>

#include "tests/fs/mount.h"

FIXTURE(machine)
{
	struct mount mount;
	const char *uuids[4];
};

/* Learns the UUIDs of four GPUs. */
FIXTURE_SETUP(machine)
{
	unsetenv("CUDA_VISIBLE_DEVICES");
	mount_start(&self->mount, "emu_devices=4");
	for (int i = 0; i < 4; i++)
		ASSERT_TRUE(self->uuids[i] = mount_info(i, "uuid"));
	mount_stop(&self->mount);
}

FIXTURE_TEARDOWN(machine)
{
	mount_stop(&self->mount);
}

/* Mounts anew. Return: a digit for each devN, which names its GPU. */
static const char *gpus_with(FIXTURE_DATA(machine) * self, const char *options)
{
	const char *digits = "";

	mount_stop(&self->mount);
	mount_start(&self->mount, th_format("emu_devices=4,%s", options));
	for (int device = 0; !access(th_format("dev%d", device), F_OK); device++)
		for (int i = 0; i < 4; i++)
			if (!strcmp(self->uuids[i], mount_info(device, "uuid")))
				digits = th_format("%s%d", digits, i);
	return digits;
}

static void expect_refusal(struct mount *mount, const char *options, const char *reason)
{
	mount_stop(mount);
	EXPECT_FALSE(mount_try(mount, th_format("emu_devices=4,%s", options)))
	TH_LOG("with %s", options);
	EXPECT_SUBSTR(reason, mount_log(mount));
}

TEST_F(machine, chosen_by_ordinal_or_uuid)
{
	EXPECT_STREQ("20", gpus_with(self, "size=8M,devices=2:0"));
	ASSERT_EQ(0, file_make("dev0/a", MIB(2), 1));
	EXPECT_LE(MIB(2), self->mount.emu->devices[2].bytes);
	EXPECT_EQ(0, self->mount.emu->devices[0].bytes);
	EXPECT_STREQ("31", gpus_with(self, th_format("devices=%s:1", self->uuids[3])));
	setenv("CUDA_VISIBLE_DEVICES", "3,2", 1);
	EXPECT_STREQ("2", gpus_with(self, "devices=1"));
}

TEST_F(machine, repeats_and_strangers_are_errors)
{
	expect_refusal(&self->mount, "devices=1:1", "devices");
	expect_refusal(&self->mount, th_format("devices=1:%s", self->uuids[1]), "devices");
	expect_refusal(&self->mount, "devices=4", "devices");
	expect_refusal(&self->mount, "devices=GPU-ffffffff-0000-0000-0000-000000000000", "devices");
}

TEST_F(machine, weak_gpus_are_skipped_unless_named)
{
	setenv("GPUMEM_EMU_SMS", "108,4,8,20", 1);
	EXPECT_STREQ("023", gpus_with(self, "size=8M"));
	EXPECT_SUBSTR("min_sms", mount_log(&self->mount));
	EXPECT_STREQ("03", gpus_with(self, "min_sms=20"));
	EXPECT_STREQ("1", gpus_with(self, "devices=1"));
	expect_refusal(&self->mount, "min_sms=200", "min_sms");
	setenv("GPUMEM_EMU_SMS", "2,4,4,2", 1);
	EXPECT_STREQ("12", gpus_with(self, "size=8M"));
}

TEST_F(machine, unsuitable_gpus_are_skipped)
{
	setenv("GPUMEM_EMU_VMM", "0,1", 1);
	setenv("GPUMEM_EMU_COMPUTE_MODE", "0,0,3,0", 1);
	EXPECT_STREQ("13", gpus_with(self, "size=8M"));
	EXPECT_SUBSTR("virtual memory", mount_log(&self->mount));
	EXPECT_SUBSTR("exclusive", mount_log(&self->mount));
	EXPECT_STREQ("2", gpus_with(self, "devices=2"));
	EXPECT_EQ(0, file_make("dev0/a", 1000, 1));
	expect_refusal(&self->mount, "devices=0", "virtual memory");
}

TEST_F(machine, links_by_uuid)
{
	char path[PATH_MAX];

	EXPECT_STREQ("20", gpus_with(self, "devices=2:0"));
	EXPECT_EQ(2, dir_count("sys/by-uuid"));
	ASSERT_TRUE(realpath(th_format("sys/by-uuid/%s", self->uuids[0]), path));
	EXPECT_STREQ("dev1", basename(path));
}

TEST_F(machine, info_has_the_topology)
{
	setenv("GPUMEM_EMU_PEERS", "1,1,0,1", 1);
	setenv("GPUMEM_EMU_PCI_BUS", "1,130,64,2", 1);
	setenv("GPUMEM_EMU_NUMA", "0,1,1,0", 1);
	EXPECT_STREQ("0123", gpus_with(self, "size=8M"));
	EXPECT_SUBSTR(":82:00.0", mount_info(1, "pci"));
	EXPECT_STREQ("1", mount_info(1, "numa_node"));
	EXPECT_STREQ("dev1 dev0", mount_info(3, "peers"));
	EXPECT_STREQ("none", mount_info(2, "peers"));
	/* The host need not have such a node. */
	EXPECT_EQ(0, file_make("dev1/a", MIB(3), 1));
	EXPECT_EQ(0, attr_set("dev1/a", "state", "swapped"));

	EXPECT_STREQ("10", gpus_with(self, "devices=1:0"));
	EXPECT_STREQ("dev0", mount_info(1, "peers"));
}

TEST_F(machine, split_gives_each_part_its_limit)
{
	EXPECT_STREQ("331", gpus_with(self, "devices=3:1,split=4M:8M/25%,swap=0"));
	EXPECT_EQ(MIB(4), mount_stat(0, "limit_bytes"));
	EXPECT_EQ(MIB(8), mount_stat(1, "limit_bytes"));
	EXPECT_EQ(MIB(1024), mount_stat(2, "limit_bytes"));
	EXPECT_STREQ(mount_info(0, "physical"), mount_info(1, "physical"));
	EXPECT_STRNE(mount_info(0, "physical"), mount_info(2, "physical"));
	EXPECT_EQ(ENOSPC, file_make("dev0/a", MIB(5), 1));
	EXPECT_EQ(0, file_make("dev1/a", MIB(8), 2));

	expect_refusal(&self->mount, "devices=0,split=4M/4M", "split");
	expect_refusal(&self->mount, "split=4M,size=4M", "split");
	expect_refusal(&self->mount, "devices=0,split=3G:3G", "split");
}

MOUNT_TEST(swap_limit_is_for_the_whole_mount, "split=8M:8M,swap=4M")
{
	ASSERT_FALSE(file_make("dev0/a", MIB(4), 1) || file_make("dev1/a", MIB(4), 2));
	ASSERT_EQ(0, attr_set("dev0/a", "state", "swapped"));
	EXPECT_EQ(ENOSPC, attr_set("dev1/a", "state", "swapped"));
	ASSERT_EQ(0, attr_set("dev0/a", "state", "resident"));
	EXPECT_EQ(0, attr_set("dev1/a", "state", "swapped"));
	EXPECT_EQ(0, mount_stat(0, "staging_bytes"));
}

TEST(copy_streams_are_real)
{
	struct mount mount = { 0 };
	const struct gm_emu_control *emu = mount_emulator(&mount);
	uint64_t streams[2];

	for (int i = 0; i < 2; i++) {
		mount_start(&mount, i ? "size=16M,copy_streams=4" : "size=16M,copy_streams=1");
		ASSERT_EQ(0, file_make("dev0/a", MIB(8), 1));
		EXPECT_TRUE(file_holds("dev0/a", MIB(8), 1));
		streams[i] = emu->streams;
		mount_stop(&mount);
	}
	EXPECT_LT(streams[0], streams[1]);
}

TEST_HARNESS_MAIN
