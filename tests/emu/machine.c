// SPDX-License-Identifier: Apache-2.0
/* What the processes on one mount share: each GPU's capacity, and the costs. */
#include <dlfcn.h>
#include <sched.h>

#include "tests/lib/client.h"

/* The daemon keeps no context on an empty GPU, and nothing free for others. */
#define OPTIONS "emu_devices=2,emu_memory=64M,headroom=0"
#define CAPACITY MIB(64)
#define POSIX_FD CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
#define OK(call) ASSERT_EQ(0, call)

static struct gm_driver own; /* the program's own use of the driver, apart from the library's */

static void start_driver(void)
{
	const char *path = th_format("%s/cuda/emu/.libs/libcuda.so.1", th_build_dir());
	CUcontext context;
	char why[256];

	OK(gm_driver_open(&own, path, why, sizeof(why))) TH_LOG("%s", why);
	OK(own.cuInit(0));
	OK(own.cuDevicePrimaryCtxRetain(&context, 0));
	OK(own.cuCtxSetCurrent(context));
}

/* The library's first use of a GPU is what joins a process to a mount. */
static void join(struct gpumem *mount)
{
	OK(gpumem_device_ordinal(mount, 0)) TH_LOG("%s", gpumem_error());
}

static void enter(void)
{
	join(client);
	start_driver();
}

static size_t free_bytes(void)
{
	size_t bytes, total;

	OK(own.cuMemGetInfo_v2(&bytes, &total));
	return bytes;
}

static CUresult allocate(size_t size)
{
	CUdeviceptr address;

	return own.cuMemAlloc_v2(&address, size);
}

static CUmemGenericAllocationHandle create(CUdevice device, size_t size)
{
	const CUmemAllocationProp prop = {
		.type = CU_MEM_ALLOCATION_TYPE_PINNED,
		.requestedHandleTypes = POSIX_FD,
		.location = { CU_MEM_LOCATION_TYPE_DEVICE, device },
	};
	CUmemGenericAllocationHandle handle;

	OK(own.cuMemCreate(&handle, size, &prop, 0));
	return handle;
}

/* A client that does @body and then waits to be killed. Call it before the case uses the driver. */
static pid_t spawn(void (*body)(void))
{
	struct baton ready = baton_new();
	pid_t pid = child_start();

	if (!pid) {
		body();
		baton_pass(ready);
		for (;;)
			pause();
	}
	baton_await(ready);
	return pid;
}

static void end(pid_t pid)
{
	ASSERT_OK(kill(pid, SIGKILL));
	ASSERT_EQ(128 + SIGKILL, child_result(pid));
}

static void stop(void)
{
	gpumem_close(client);
	mount_stop(&server);
}

static void take_40_mib(void)
{
	enter();
	OK(allocate(MIB(10)));
	create(0, MIB(30));
	create(1, MIB(2));
}

static void expect_40_mib_taken_until_the_end_of(pid_t other)
{
	enter();
	EXPECT_EQ(CAPACITY - MIB(40), free_bytes());
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, allocate(MIB(26)));
	EXPECT_EQ(ENOSPC, file_make("dev0/a", MIB(26), 1));
	ASSERT_OK(unlink("dev0/a"));
	end(other);
	EXPECT_TRUE(EVENTUALLY(free_bytes() == CAPACITY));
	EXPECT_EQ(0, allocate(CAPACITY));
}

TEST(clients_and_the_daemon_cannot_overcommit)
{
	client_start(OPTIONS ",swap=0");
	expect_40_mib_taken_until_the_end_of(spawn(take_40_mib));
	stop();
}

static void take_40_mib_as_another_user(void)
{
	char why[256];

	/* That user may be unable to read the build tree. */
	OK(gm_driver_open(&own, th_format("%s/cuda/emu/.libs/libcuda.so.1", th_build_dir()), why,
			  sizeof(why)));
	become_user(12345);
	take_40_mib();
}

TEST(other_users_share_it_too)
{
	need_root();
	ASSERT_OK(chmod(th_scratch(), 0755));
	client_start(OPTIONS ",swap=0,allow_other");
	expect_40_mib_taken_until_the_end_of(spawn(take_40_mib_as_another_user));
	stop();
}

TEST(a_file_counts_until_its_last_importer_is_gone)
{
	struct gpumem_buffer *buffer;

	client_start(OPTIONS);
	enter();
	buffer = attach_new("dev0/a", MIB(32), 1, 0);
	EXPECT_GE(CAPACITY - MIB(32), free_bytes());
	ASSERT_OK(unlink("dev0/a"));
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, allocate(MIB(34)));
	EXPECT_DONE(gpumem_detach(buffer));
	EXPECT_TRUE(EVENTUALLY(free_bytes() == CAPACITY));
	stop();
}

static struct baton release, released;

/* The descriptor goes to a process that never calls the driver. */
static void export_to_another(void)
{
	int fd;

	enter();
	OK(own.cuMemExportToShareableHandle(&fd, create(0, MIB(16)), POSIX_FD, 0));
	OK(allocate(MIB(4)));
	if (!child_start()) {
		baton_await(release);
		_exit(0);
	}
}

TEST(a_descriptor_keeps_the_charge_after_its_creator_is_killed)
{
	pid_t creator;

	client_start(OPTIONS);
	release = baton_new();
	creator = spawn(export_to_another);
	enter();
	EXPECT_EQ(CAPACITY - MIB(20), free_bytes());
	end(creator);
	EXPECT_EQ(CAPACITY - MIB(16), free_bytes());
	baton_pass(release);
	EXPECT_TRUE(EVENTUALLY(free_bytes() == CAPACITY));
	stop();
}

static void keep_only_an_import(void)
{
	CUmemGenericAllocationHandle handle, imported;
	CUdeviceptr address;
	int fd;

	enter();
	handle = create(0, MIB(16));
	OK(own.cuMemExportToShareableHandle(&fd, handle, POSIX_FD, 0));
	OK(own.cuMemImportFromShareableHandle(&imported, (void *)(intptr_t)fd, POSIX_FD));
	OK(own.cuMemAddressReserve(&address, MIB(16), 0, 0, 0));
	OK(own.cuMemMap(address, MIB(16), 0, imported, 0));
	OK(own.cuMemRelease(imported) || own.cuMemRelease(handle) || close(fd));
	baton_pass(released);
	baton_await(release);
	OK(own.cuMemUnmap(address, MIB(16)));
	baton_pass(released);
	for (;;)
		pause();
}

TEST(memory_comes_back_while_its_creator_is_idle)
{
	pid_t creator;

	client_start(OPTIONS);
	release = baton_new();
	released = baton_new();
	creator = IN_CHILD((keep_only_an_import(), 0));
	baton_await(released);
	enter();
	EXPECT_EQ(CAPACITY - MIB(16), free_bytes());
	baton_pass(release);
	baton_await(released);
	EXPECT_EQ(CAPACITY, free_bytes());
	end(creator);
	stop();
}

/* Return: what NVML says that @pid holds of the first GPU, or -1 if it is not listed. */
static int64_t nvml_bytes_of(pid_t pid)
{
#define FIND(name, parameters) \
	__attribute__((unused)) nvmlReturn_t(*name) parameters = dlsym(own.library, #name);
	GM_NVML_FUNCTIONS(FIND)
	nvmlProcessInfo_t list[8];
	unsigned int count = ARRAY_SIZE(list);
	nvmlDevice_t device;
	nvmlMemory_t memory;
	int64_t bytes = -1, sum = 0;

	OK(nvmlInit_v2());
	OK(nvmlDeviceGetHandleByUUID(mount_info(0, "uuid"), &device));
	OK(nvmlDeviceGetComputeRunningProcesses_v2(device, &count, list));
	OK(nvmlDeviceGetMemoryInfo(device, &memory));
	OK(nvmlShutdown());
	for (unsigned int i = 0; i < count; i++) {
		sum += (int64_t)list[i].usedGpuMemory;
		if (list[i].pid == (unsigned int)pid)
			bytes = (int64_t)list[i].usedGpuMemory;
	}
	EXPECT_EQ(sum, memory.used);
	return bytes;
}

TEST(nvml_lists_each_process_with_its_context)
{
	pid_t other;

	setenv("GPUMEM_EMU_CONTEXT_MEMORY", "1048576", 1);
	client_start(OPTIONS);
	ASSERT_EQ(0, file_make("dev0/a", MIB(2), 1));
	other = spawn(take_40_mib);
	enter();
	EXPECT_EQ(MIB(41), nvml_bytes_of(other));
	EXPECT_EQ(MIB(1), nvml_bytes_of(getpid()));
	EXPECT_EQ(MIB(1) + mount_stat(0, "device_bytes"), nvml_bytes_of(server.pid));
	end(other);
	EXPECT_EQ(-1, nvml_bytes_of(other));
	stop();
}

TEST(a_process_brings_what_it_holds_from_mount_to_mount)
{
	static struct mount second;
	struct gpumem *other;

	client_start(OPTIONS ",swap=0");
	mount_start(&second, "emu_memory=128M,headroom=0,swap=0");
	start_driver();
	OK(allocate(MIB(40)));
	join(client);
	EXPECT_EQ(CAPACITY - MIB(40), free_bytes());
	EXPECT_EQ(0, file_make("dev0/apart", MIB(64), 1));
	EXPECT_EQ(CAPACITY - MIB(40), free_bytes());

	ASSERT_DONE(gpumem_open(second.root, &other));
	join(other);
	EXPECT_EQ(MIB(128) - MIB(40) - mount_stat(0, "device_bytes"), free_bytes());
	EXPECT_TRUE(EVENTUALLY(!file_make(th_format("%s/dev0/a", server.root), MIB(32), 1)));
	gpumem_close(other);
	mount_stop(&second);

	/* With its host gone, it has the default GPU to itself. */
	EXPECT_EQ(MIB(4096) - MIB(40), free_bytes());
	EXPECT_EQ(0, allocate(MIB(256)));
	stop();
}

static int take_all_from_another_network(void)
{
	if (unshare(CLONE_NEWNET))
		return EPERM;
	enter();
	return allocate(CAPACITY) || allocate(1) != CUDA_ERROR_OUT_OF_MEMORY ? EIO : 0;
}

TEST(a_client_that_cannot_reach_the_daemon_counts_only_itself)
{
	int result;

	client_start(OPTIONS);
	ASSERT_EQ(0, file_make("dev0/a", MIB(2), 1));
	result = child_result(IN_CHILD(take_all_from_another_network()));
	stop();
	if (result == EPERM)
		th_skip("cannot make a network namespace");
	EXPECT_EQ(0, result);
}

TEST(a_stopped_daemon_does_not_stop_the_driver)
{
	client_start(OPTIONS);
	enter();
	ASSERT_OK(kill(server.pid, SIGSTOP));
	EXPECT_EQ(0, allocate(MIB(2)));
	EXPECT_EQ(CAPACITY - MIB(2), free_bytes());
	ASSERT_OK(kill(server.pid, SIGCONT));
	stop();
}

static const char *costs_option(const char *text)
{
	const char *path = th_format("%s/costs", th_scratch());
	FILE *file = fopen(path, "w");

	ASSERT_TRUE(file && fputs(text, file) >= 0 && !fclose(file));
	return th_format("emu_costs=%s", path);
}

TEST(clients_get_the_costs_and_the_factor_as_numbers)
{
	char text[2048], name[128];
	double start;

	setenv("GPUMEM_EMU_SLOWDOWN", "3", 1);
	client_start(costs_option("\xef\xbb\xbf# by hand\r\n\r\n  create_us\t10000 \r\n"
				  "map_us .5 # short\r\nunmap_us 2.0019\r\ndownload_mib_s 7."));
	unsetenv("GPUMEM_EMU_SLOWDOWN");
	EXPECT_DONE(gpumem_driver_settings(client, text, sizeof(text)));
	EXPECT_SUBSTR("GPUMEM_EMU_SLOWDOWN=3 "
		      "GPUMEM_EMU_COST_LIST=0,0,0,10000000,500,0,2001,0,0,0,0,0,0,0,7000",
		      text);
	EXPECT_NULL(strstr(text, "COSTS"));
	start_driver();
	join(client);
	OK(own.cuDeviceGetName(name, sizeof(name), 0));
	EXPECT_STREQ("Emulated GPU, modelled, slowed 3 times", name);
	EXPECT_STREQ(name, mount_info(0, "name"));
	start = gm_now();
	create(0, MIB(2));
	EXPECT_TRUE(gm_now() - start >= 0.030);
	stop();
}

/* mount_try() also fails if the emulator prints the error a second time. */
TEST(bad_costs_fail_the_mount)
{
	EXPECT_FALSE(mount_try(&server, costs_option("map_us 1\nmap_us 2\n")));
	EXPECT_SUBSTR(
		th_format("driver=emu: %s/costs, line 2: map_us is given twice", th_scratch()),
		mount_log(&server));
	EXPECT_FALSE(mount_present(&server));
}

TEST_HARNESS_MAIN
