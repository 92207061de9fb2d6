// SPDX-License-Identifier: Apache-2.0
/* Choosing a driver, and discovering its GPUs. */
#include <dlfcn.h>
#include <limits.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/driver.h"
#include "tests/cuda/rig.h"

static char why[512];

static int load(const char *driver)
{
	const struct gm_cuda_config config = { .driver = driver };

	return gm_cuda_load(&config, &rig.cuda, why, sizeof(why));
}

static const char *emulator_path(void)
{
	const char *path;

	rig_emulator();
	ASSERT_EQ(0, load("emu")) TH_LOG("%s", why);
	path = th_format("%s", gm_cuda_describe(rig.cuda)->path);
	rig_unload();
	return path;
}

/* Once loaded, the emulator is what its name, libcuda.so.1, stands for. */
static void install_driver_that_answers(CUresult code)
{
	ASSERT_NE(NULL, dlopen(emulator_path(), RTLD_NOW));
	if (code)
		gm_emu_fail(rig.emu, GM_EMU_cuInit, 1, code);
}

static void need_no_driver(void)
{
	if (dlopen(GM_DRIVER_NAME, RTLD_NOW))
		th_skip("this machine has a driver");
}

static void expect_match(const char *pattern, const char *text)
{
	regex_t regex;

	ASSERT_EQ(0, regcomp(&regex, pattern, REG_EXTENDED | REG_NOSUB));
	EXPECT_EQ(0, regexec(&regex, text, 0, NULL, 0)) TH_LOG("%s is not like %s", text, pattern);
	regfree(&regex);
}

static const struct gm_gpu_info *describe(unsigned int ordinal)
{
	return gm_gpu_describe(gm_cuda_gpu(rig.cuda, ordinal));
}

TEST(describes_every_gpu_without_a_context)
{
	const struct gm_cuda_info *driver;

	rig_load((struct gm_cuda_config){ 0 });
	driver = gm_cuda_describe(rig.cuda);
	EXPECT_STREQ(th_on_gpu() ? "cuda" : "emu", driver->kind);
	EXPECT_SUBSTR("libcuda.so", driver->path);
	EXPECT_NULL(driver->fallback);
	EXPECT_LE(11040, driver->version);
	EXPECT_FALSE(driver->host_pointers);
	ASSERT_LE(1, driver->gpu_count);
	EXPECT_NULL(gm_cuda_gpu(rig.cuda, driver->gpu_count));

	for (unsigned int i = 0; i < driver->gpu_count; i++) {
		const struct gm_gpu_info *info = describe(i);

		EXPECT_EQ(i, info->ordinal);
		EXPECT_STRNE("", info->name);
		expect_match("^GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", info->uuid);
		expect_match("^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\\.[0-7]$", info->pci);
		EXPECT_LE(-1, info->numa_node);
		EXPECT_LE(3, info->major);
		EXPECT_LE(1, info->sms);
		EXPECT_NULL(info->unusable);
		EXPECT_EQ(1, __builtin_popcountll(info->granularity));
		EXPECT_LE(info->granularity, info->memory);
		if (i)
			EXPECT_STRNE(describe(0)->uuid, info->uuid);
	}
	if (rig.emu)
		EXPECT_EQ(0, rig_calls(GM_EMU_cuDevicePrimaryCtxRetain));
	rig_unload();
}

TEST(passes_settings_to_the_emulator)
{
	const struct gm_cuda_config config = { .driver = "emu",
					       .emu_devices = 3,
					       .emu_memory = 6144 * MIB };

	rig_emulator();
	ASSERT_EQ(0, gm_cuda_load(&config, &rig.cuda, why, sizeof(why)));
	EXPECT_EQ(3, gm_cuda_describe(rig.cuda)->gpu_count);
	EXPECT_TRUE(gm_cuda_describe(rig.cuda)->host_pointers);
	EXPECT_EQ(config.emu_memory, describe(2)->memory);
	rig_unload();
}

/* A copy of the emulator in which the symbol that gives it away has another name. */
static const char *disguised_emulator(void)
{
	const char *path = th_format("%s/libcuda.so.1", th_scratch());
	const char *rename = "LC_ALL=C sed s/" GM_EMU_MARKER "/\\\\U\\&/g";

	ASSERT_EQ(0, system(th_format("%s '%s' >'%s'", rename, emulator_path(), path)));
	return path;
}

TEST(a_real_driver_refuses_modelled_costs)
{
	struct gm_cuda_config config = { .driver = th_on_gpu() ? "cuda" : disguised_emulator() };

	ASSERT_EQ(0, load(config.driver)) TH_LOG("%s", why);
	EXPECT_STREQ("cuda", gm_cuda_describe(rig.cuda)->kind);
	rig_unload();
	config.emu_costs = "h100";
	EXPECT_EQ(-EINVAL, gm_cuda_load(&config, &rig.cuda, why, sizeof(why)));
	EXPECT_SUBSTR("emu_costs= is for the emulator", why);
}

TEST(says_why_a_gpu_is_unfit)
{
	rig_emulator();
	setenv("GPUMEM_EMU_VMM", "0,1", 1);
	setenv("GPUMEM_EMU_EXPORT", "1,0,1", 1);
	setenv("GPUMEM_EMU_COMPUTE_MODE", "0,0,2,3,0", 1);
	rig_load((struct gm_cuda_config){ .emu_devices = 5 });
	EXPECT_SUBSTR("virtual memory", describe(0)->unusable);
	EXPECT_SUBSTR("descriptors", describe(1)->unusable);
	EXPECT_SUBSTR("compute mode", describe(2)->unusable);
	EXPECT_NULL(describe(3)->unusable);
	EXPECT_TRUE(describe(3)->exclusive);
	EXPECT_FALSE(describe(4)->exclusive);
	rig_unload();
}

TEST(nvml_knows_a_mig_instance_by_its_name)
{
	uint64_t bytes;

	rig_emulator();
	setenv("GPUMEM_EMU_MIG", "1,0", 1);
	rig_load((struct gm_cuda_config){ 0 });
	EXPECT_SUBSTR("MIG-", gm_gpu_describe(rig.gpu)->uuid);
	EXPECT_SUBSTR("GPU-", gm_gpu_describe(rig_second_gpu())->uuid);
	rig.emu->devices[0].foreign_bytes = MIB;
	EXPECT_EQ(0, backend.free_bytes(rig.gpu, &bytes));
	EXPECT_EQ(gm_gpu_describe(rig.gpu)->memory - MIB, bytes);
	rig_unload();
}

TEST(does_without_rdma)
{
	struct gm_memory memory;

	rig_emulator();
	setenv("GPUMEM_EMU_RDMA", "0", 1);
	rig_load((struct gm_cuda_config){ 0 });
	ASSERT_EQ(0, backend.open(rig.gpu));
	memory = rig_memory(rig.gpu, 1);
	EXPECT_EQ(0, backend.release(rig.gpu, &memory));
	backend.close(rig.gpu);
	rig_unload();
}

TEST(lists_peers_closest_first)
{
	rig_emulator();
	setenv("GPUMEM_EMU_PEERS", "1,2,1,1", 1);
	rig_load((struct gm_cuda_config){ .emu_devices = 4 });
	ASSERT_EQ(2, describe(3)->peer_count);
	EXPECT_EQ(2, describe(3)->peers[0]);
	EXPECT_EQ(0, describe(3)->peers[1]);
	EXPECT_EQ(0, describe(1)->peer_count);
	EXPECT_TRUE(backend.reaches(rig.gpu, rig.gpu));
	EXPECT_TRUE(backend.reaches(rig.gpu, gm_cuda_gpu(rig.cuda, 3)));
	EXPECT_FALSE(backend.reaches(rig.gpu, gm_cuda_gpu(rig.cuda, 1)));
	rig_unload();
}

TEST(every_failure_in_discovery_names_its_call)
{
	unsigned int refused = 0;
	uint64_t nth = 0;

	rig_emulator();
	setenv("GPUMEM_EMU_DEVICES", "2", 1);
	do {
		gm_emu_fail(rig.emu, GM_EMU_ANY, ++nth, CUDA_ERROR_OPERATING_SYSTEM);
		if (!load("emu")) {
			rig_unload();
			continue;
		}
		expect_match("cu[A-Za-z0-9_]+: CUDA_ERROR_OPERATING_SYSTEM \\(304\\): .", why);
		refused++;
	} while (rig.emu->injected == nth);
	EXPECT_LT(30, refused);
	EXPECT_EQ(2, rig.emu->injected - refused) TH_LOG("only each GPU's NUMA node is optional");
}

TEST(auto_prefers_a_driver_that_works)
{
	install_driver_that_answers(CUDA_SUCCESS);
	ASSERT_EQ(0, load("auto"));
	EXPECT_NULL(gm_cuda_describe(rig.cuda)->fallback);
	rig_unload();
}

TEST(auto_falls_back_without_a_driver)
{
	need_no_driver();
	ASSERT_EQ(0, load("auto")) TH_LOG("%s", why);
	EXPECT_STREQ("emu", gm_cuda_describe(rig.cuda)->kind);
	EXPECT_SUBSTR("no NVIDIA driver", gm_cuda_describe(rig.cuda)->fallback);
	rig_unload();
}

TEST(auto_falls_back_without_a_gpu)
{
	static const CUresult codes[] = { CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY };

	for (size_t i = 0; i < COUNT(codes); i++) {
		install_driver_that_answers(codes[i]);
		ASSERT_EQ(0, load("auto"));
		EXPECT_SUBSTR(th_format("(%d)", codes[i]), gm_cuda_describe(rig.cuda)->fallback);
		rig_unload();
	}
}

TEST(auto_does_not_hide_a_broken_driver)
{
	install_driver_that_answers(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH);
	EXPECT_EQ(-EIO, load("auto"));
	EXPECT_SUBSTR("cuInit: CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)", why);
}

TEST(cuda_needs_a_driver)
{
	need_no_driver();
	EXPECT_EQ(-ENOENT, load("cuda"));
	EXPECT_SUBSTR(GM_DRIVER_NAME, why);
	EXPECT_SUBSTR("driver=emu", why);
}

TEST(cuda_needs_a_gpu)
{
	install_driver_that_answers(CUDA_ERROR_NO_DEVICE);
	EXPECT_EQ(-ENODEV, load("cuda"));
	EXPECT_SUBSTR("CUDA_ERROR_NO_DEVICE", why);
}

TEST(loads_a_path)
{
	ASSERT_EQ(0, load(emulator_path()));
	EXPECT_STREQ("emu", gm_cuda_describe(rig.cuda)->kind);
	rig_unload();
}

TEST(refuses_what_is_not_a_driver)
{
	const char *path = th_format("%s/libcuda.so.1", th_scratch());
	FILE *file;

	EXPECT_EQ(-ENOENT, load(path));
	EXPECT_SUBSTR(path, why);

	file = fopen(path, "we");
	ASSERT_NE(NULL, file);
	fputs("not a library\n", file);
	fclose(file);
	EXPECT_EQ(-ELIBBAD, load(path));
	EXPECT_SUBSTR(path, why);

	EXPECT_EQ(-ELIBBAD, load("libm.so.6"));
	EXPECT_SUBSTR("has no cuInit", why);
}

TEST(refuses_too_many_streams)
{
	const struct gm_cuda_config config = { .driver = "emu", .copy_streams = 5 };

	EXPECT_EQ(-EINVAL, gm_cuda_load(&config, &rig.cuda, why, sizeof(why)));
	EXPECT_SUBSTR("copy_streams", why);
}

TEST(the_environment_overrides_the_emulator)
{
	setenv("GPUMEM_EMU_LIBRARY", "/nowhere/libcuda.so.1", 1);
	EXPECT_EQ(-ENOENT, load("emu"));
	EXPECT_SUBSTR("/nowhere/libcuda.so.1", why);
	EXPECT_SUBSTR("GPUMEM_EMU_LIBRARY", why);
}

/* The next case runs this one again, from a copy of the program. */
TEST(finds_the_emulator_of_its_own_tree)
{
	char top[PATH_MAX];

	unsetenv("GPUMEM_EMU_LIBRARY");
	ASSERT_NE(NULL, realpath(th_build_dir(), top));
	EXPECT_SUBSTR(top, emulator_path());
}

TEST(a_moved_prefix_finds_its_own_emulator)
{
	const char *script =
		"mkdir -p \"$TOP/bin\" \"$TOP/lib/gpumemfs/emu\" && "
		"cp \"$EMU\" \"$TOP/lib/gpumemfs/emu\" && cp /proc/$PPID/exe \"$TOP/bin/test\" && "
		"GPUMEM_TEST_BUILDDIR=$TOP \"$TOP/bin/test\" -r finds_the_emulator_of_its_own_tree "
		">/dev/null";

	setenv("EMU", emulator_path(), 1);
	setenv("TOP", th_scratch(), 1);
	EXPECT_EQ(0, system(script));
}
