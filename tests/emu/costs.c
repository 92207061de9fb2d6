// SPDX-License-Identifier: Apache-2.0
/* Modelled costs. A busy machine can only make a call slower, so all bounds are lower ones. */
#include <pthread.h>
#include <stdio.h>

#include "tests/emu/rig.h"

/* The costs below are 5 ms, and they are slowed by 4. */
#define SLOWDOWN "4"
#define COST 0.020

#define TAKES(seconds, statement)                           \
	do {                                                \
		double start = gm_now();                    \
		statement;                                  \
		EXPECT_TRUE(gm_now() - start >= (seconds)); \
	} while (0)

BOTH_MODES(costs)

static void write_costs(const char *text, size_t size)
{
	const char *path = th_format("%s/costs", th_scratch());
	FILE *file = fopen(path, "w");

	ASSERT_TRUE(file);
	ASSERT_EQ(size, fwrite(text, 1, size, file));
	OK(fclose(file));
	rig_set("COSTS", path);
}

static void set_costs(const char *text)
{
	write_costs(text, strlen(text));
	rig_set("SLOWDOWN", SLOWDOWN);
}

static const char *device_name(void)
{
	char name[128];

	OK(cuDeviceGetName(name, sizeof(name), 0));
	return th_format("%s", name);
}

TEST_F(costs, of_the_driver_and_a_context)
{
	set_costs("init_us 5000\ncontext_us 5000\ncontext_release_us 5000\n");
	TAKES(COST, OK(cuInit(0)));
	TAKES(COST, rig_enter(0));
	TAKES(COST, OK(cuDevicePrimaryCtxRelease_v2(0)));
	EXPECT_STREQ("Emulated GPU, modelled, slowed 4 times", device_name());
}

TEST_F(costs, of_each_handle)
{
	CUmemGenericAllocationHandle handle, imported;
	CUdeviceptr address;
	int fd;

	set_costs("create_us 5000\nmap_us 5000\nset_access_us 5000\nunmap_us 5000\n"
		  "release_us 5000\nexport_us 5000\nimport_us 5000\n");
	rig_start();
	address = rig_reserve(2 * GRANULE);
	TAKES(COST, handle = rig_create(0, GRANULE));
	TAKES(COST, OK(cuMemExportToShareableHandle(&fd, handle, POSIX_FD, 0)));
	TAKES(COST, OK(cuMemImportFromShareableHandle(&imported, rig_pointer(fd), POSIX_FD)));
	TAKES(COST, OK(cuMemMap(address, GRANULE, 0, handle, 0)));
	OK(cuMemMap(address + GRANULE, GRANULE, 0, imported, 0));
	TAKES(2 * COST, OK(rig_grant(address, 2 * GRANULE, 0, READ_WRITE)));
	TAKES(2 * COST, OK(cuMemUnmap(address, 2 * GRANULE)));
	TAKES(COST, OK(cuMemRelease(handle)));
	OK(cuMemRelease(imported));
	TAKES(3 * COST, OK(cuMemAlloc_v2(&address, 1)));
	TAKES(2 * COST, OK(cuMemFree_v2(address)));
}

static void *create_two(void *unused)
{
	OK(cuMemRelease(rig_create(0, GRANULE)));
	OK(cuMemRelease(rig_create(0, GRANULE)));
	return unused;
}

static void create_on_two_threads(void)
{
	pthread_t thread;

	OK(pthread_create(&thread, NULL, create_two, NULL));
	create_two(NULL);
	OK(pthread_join(thread, NULL));
}

TEST_F(costs, of_handles_are_not_cut_by_threads)
{
	set_costs("create_us 5000");
	rig_start();
	TAKES(4 * COST, create_on_two_threads());
}

TEST_F(costs, of_registering_and_of_the_link)
{
	unsigned char *host = rig_pages(MIB, 7);
	CUdeviceptr address;
	void *allocated;

	set_costs("register_us_per_gib 5120000\nunregister_us_per_gib 5120000\n"
		  "copy_submit_us 5000\nupload_mib_s 200\ndownload_mib_s 100\n");
	rig_start();
	OK(cuMemAlloc_v2(&address, MIB));
	TAKES(COST, OK(cuMemHostRegister_v2(host, MIB, 0)));
	TAKES(2 * COST, OK(cuMemcpyHtoD_v2(address, host, MIB)));
	memset(host, 0, MIB);
	TAKES(3 * COST, OK(cuMemcpyDtoH_v2(host, address, MIB)));
	EXPECT_EQ(7, host[MIB - 1]);
	TAKES(COST, OK(cuMemcpyHtoDAsync_v2(address, host, 1, NULL)));
	OK(cuCtxSynchronize());
	TAKES(COST, OK(cuMemHostUnregister(host)));
	TAKES(2 * COST, OK(cuMemHostAlloc(&allocated, 2 * MIB, 0)));
	TAKES(2 * COST, OK(cuMemFreeHost(allocated)));
	OK(cuMemFree_v2(address));
}

TEST(the_factor_lets_the_host_keep_up)
{
	const char *text = "upload_mib_s 60000000";
	const char *prefix = "Emulated GPU, modelled, slowed ";

	rig_load(false);
	write_costs(text, strlen(text));
	rig_set("SLOWDOWN", "");
	OK(cuInit(0));
	ASSERT_EQ(0, strncmp(prefix, device_name(), strlen(prefix)));
	/* No host copies 600 GB a second on one core. */
	EXPECT_LE(100, strtol(device_name() + strlen(prefix), NULL, 10));
}

TEST(h100_is_built_in)
{
	rig_load(false);
	rig_set("COSTS", "h100");
	rig_set("SLOWDOWN", "1");
	TAKES(0.1, rig_start());
	EXPECT_STREQ("Emulated GPU, modelled, slowed 1 times", device_name());
}

static void init_fails(void)
{
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuInit(0));
}

TEST(a_bad_file_is_refused_with_its_line_and_cause)
{
	static const char *const bad[][2] = {
		{ "# a\n\nmap_ms 1\n", "line 3: unknown name 'map_ms'" },
		{ "\033[2J 1", "line 1: unknown name '?[2J'" },
		{ "map_us 1\r\nmap_us 1\r\n", "line 2: map_us is given twice" },
		{ "# only this\n", "it has no costs" },
		{ "map_us", "line 1: map_us takes one value" },
		{ "map_us 1 us", "line 1: map_us takes one value" },
		{ "map_us 1,5", "line 1: map_us takes a number such as 1.5" },
		{ "map_us -1", "not '-1'" },
		{ "map_us .", "not '.'" },
		{ "map_us nan", "not 'nan'" },
		{ "map_us 1e3", "not '1e3'" },
		{ "map_us 60000000.001", "up to 60000000" },
		{ "map_us 99999999999999999999999999", "up to 60000000" },
		{ "upload_mib_s 0", "line 1: upload_mib_s cannot be 0" },
		{ "# a\rmap_us 1\r", "line 1: lines must end with LF or CRLF" },
	};

	rig_load(false);
	for (size_t i = 0; i < sizeof(bad) / sizeof(bad[0]); i++) {
		set_costs(bad[i][0]);
		EXPECT_SUBSTR(bad[i][1], rig_stderr_of(init_fails));
	}
	write_costs("m\0a\0p\0", 6);
	EXPECT_SUBSTR("save it as UTF-8", rig_stderr_of(init_fails));
	rig_set("COSTS", "/dev/zero");
	EXPECT_SUBSTR("at most 65536 bytes", rig_stderr_of(init_fails));
	rig_set("COSTS", "/");
	EXPECT_SUBSTR("/: Is a directory", rig_stderr_of(init_fails));
	rig_set("COSTS", "a100");
	EXPECT_SUBSTR("a100: No such file or directory; the costs are h100",
		      rig_stderr_of(init_fails));
	rig_set("COSTS", "h100");
	rig_set("SLOWDOWN", "0");
	EXPECT_SUBSTR("GPUMEM_EMU_SLOWDOWN takes a number from 1", rig_stderr_of(init_fails));
}

TEST_HARNESS_MAIN
