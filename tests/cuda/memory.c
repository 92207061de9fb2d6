// SPDX-License-Identifier: Apache-2.0
/* Contexts and device memory. */
#include <dirent.h>
#include <limits.h>
#include <linux/mempolicy.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

#include "cuda/driver.h"
#include "tests/cuda/rig.h"

FIXTURE(context)
{
	uint64_t granule;
};

FIXTURE_SETUP(context)
{
	rig_load((struct gm_cuda_config){ 0 });
	self->granule = gm_gpu_describe(rig.gpu)->granularity;
}

FIXTURE_TEARDOWN(context)
{
	rig_unload();
}

TEST_F(context, opens_are_counted)
{
	EXPECT_FALSE(gm_gpu_has_context(rig.gpu));
	ASSERT_EQ(0, backend.open(rig.gpu));
	ASSERT_EQ(0, backend.open(rig.gpu));
	backend.close(rig.gpu);
	EXPECT_TRUE(gm_gpu_has_context(rig.gpu));
	backend.close(rig.gpu);
	EXPECT_FALSE(gm_gpu_has_context(rig.gpu));
	if (rig.emu)
		EXPECT_EQ(1, rig_calls(GM_EMU_cuDevicePrimaryCtxRetain));
}

TEST_F(context, probing_leaves_none)
{
	uint64_t bytes = 0;
	char text[8] = "stale";

	EXPECT_EQ(0, gm_gpu_probe(rig.gpu, &bytes));
	EXPECT_LT(0, bytes);
	EXPECT_GE(gm_gpu_describe(rig.gpu)->memory, bytes);
	EXPECT_FALSE(gm_gpu_has_context(rig.gpu));
	EXPECT_FALSE(gm_gpu_last_error(rig.gpu, text, sizeof(text)));
	EXPECT_STREQ("", text);
}

TEST_F(context, is_not_needed_to_see_a_neighbour)
{
	uint64_t bytes;

	rig_emulator();
	rig.emu->devices[0].foreign_bytes = 100 * MIB;
	EXPECT_EQ(0, backend.free_bytes(rig.gpu, &bytes));
	EXPECT_EQ(156 * MIB, bytes);
	EXPECT_EQ(0, rig_calls(GM_EMU_cuDevicePrimaryCtxRetain));
}

TEST_F(context, free_bytes_follow_allocations)
{
	uint64_t before, during;
	struct gm_memory memory;

	ASSERT_EQ(0, backend.open(rig.gpu));
	EXPECT_EQ(0, backend.free_bytes(rig.gpu, &before));
	memory = rig_memory(rig.gpu, 8 * self->granule);
	EXPECT_EQ(8 * self->granule, memory.size);
	EXPECT_EQ(0, memory.address % self->granule);
	EXPECT_EQ(0, backend.free_bytes(rig.gpu, &during));
	EXPECT_GE(before - memory.size, during);
	EXPECT_EQ(0, backend.release(rig.gpu, &memory));
	backend.close(rig.gpu);
}

TEST_F(context, too_much_is_enospc)
{
	uint64_t granules = gm_gpu_describe(rig.gpu)->memory / self->granule + 1;
	struct gm_memory memory;
	char text[128];

	ASSERT_EQ(0, backend.open(rig.gpu));
	EXPECT_EQ(-ENOSPC, backend.create(rig.gpu, granules * self->granule, &memory));
	EXPECT_TRUE(gm_gpu_last_error(rig.gpu, text, sizeof(text)));
	EXPECT_STREQ("cuMemCreate: CUDA_ERROR_OUT_OF_MEMORY (2)", text);
	backend.close(rig.gpu);
}

/* Map the descriptor as a client would, in the context that the last copy left current. */
static void read_export(int fd, size_t size, void *bytes)
{
	const CUmemAccessDesc grant = { { CU_MEM_LOCATION_TYPE_DEVICE, 0 },
					CU_MEM_ACCESS_FLAGS_PROT_READ };
	CUmemGenericAllocationHandle handle;
	struct gm_driver cu;
	CUdeviceptr address;
	char why[256];

	ASSERT_EQ(0, gm_driver_open(&cu, gm_cuda_describe(rig.cuda)->path, why, sizeof(why)));
	ASSERT_EQ(0, cu.cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)fd,
						       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
	ASSERT_EQ(0, cu.cuMemAddressReserve(&address, size, 0, 0, 0));
	ASSERT_EQ(0, cu.cuMemMap(address, size, 0, handle, 0));
	ASSERT_EQ(0, cu.cuMemSetAccess(address, size, &grant, 1));
	EXPECT_EQ(0, cu.cuMemcpyDtoH_v2(bytes, address, size));
	EXPECT_EQ(0, cu.cuMemUnmap(address, size));
	EXPECT_EQ(0, cu.cuMemAddressFree(address, size));
	EXPECT_EQ(0, cu.cuMemRelease(handle));
	gm_driver_close(&cu);
}

TEST_F(context, an_export_outlives_the_release)
{
	struct gm_host data = rig_host(self->granule, 1), seen = rig_host(self->granule, 0);
	struct gm_memory memory;
	int fd;

	ASSERT_EQ(0, backend.open(rig.gpu));
	memory = rig_memory(rig.gpu, data.size);
	ASSERT_EQ(0, rig_copy(rig.gpu, GM_UPLOAD, &memory, &data));
	ASSERT_EQ(0, backend.export(rig.gpu, &memory, &fd));
	EXPECT_EQ(FD_CLOEXEC, fcntl(fd, F_GETFD));
	EXPECT_EQ(0, backend.release(rig.gpu, &memory));

	read_export(fd, seen.size, seen.base);
	EXPECT_MEMEQ(data.base, seen.base, data.size);
	close(fd);
	rig_host_free(&seen);
	rig_host_free(&data);
	backend.close(rig.gpu);
}

/* Return: the signals that a thread blocks, or 0 if it is no pump. */
static uint64_t pump_signal_mask(const char *thread)
{
	FILE *status = fopen(th_format("/proc/self/task/%s/status", thread), "re");
	uint64_t mask = 0;
	char line[256];

	if (!status)
		return 0;
	if (fgets(line, sizeof(line), status) && strstr(line, "gm-swap-"))
		while (fgets(line, sizeof(line), status))
			if (!strncmp(line, "SigBlk:", strlen("SigBlk:")))
				mask = strtoull(line + strlen("SigBlk:"), NULL, 16);
	fclose(status);
	return mask;
}

TEST_F(context, its_threads_take_no_signals)
{
	const uint64_t wanted = 1u << (SIGHUP - 1) | 1u << (SIGINT - 1) | 1u << (SIGTERM - 1);
	struct gm_host host = rig_host(4 * KIB, 1);
	struct gm_memory memory;
	struct dirent *entry;
	sigset_t own;
	int pumps = 0;
	DIR *threads;

	ASSERT_EQ(0, backend.open(rig.gpu));
	memory = rig_memory(rig.gpu, host.size);
	EXPECT_EQ(0, rig_copy(rig.gpu, GM_SWAP_IN, &memory, &host));
	EXPECT_EQ(0, rig_copy(rig.gpu, GM_SWAP_OUT, &memory, &host));

	threads = opendir("/proc/self/task");
	ASSERT_NE(NULL, threads);
	while ((entry = readdir(threads)))
		pumps += entry->d_name[0] != '.' &&
			 (pump_signal_mask(entry->d_name) & wanted) == wanted;
	closedir(threads);
	EXPECT_EQ(2, pumps);
	pthread_sigmask(SIG_BLOCK, NULL, &own);
	EXPECT_FALSE(sigismember(&own, SIGINT));

	EXPECT_EQ(0, backend.release(rig.gpu, &memory));
	rig_host_free(&host);
	backend.close(rig.gpu);
}

TEST(threads_and_staging_go_to_the_node_of_the_gpu)
{
	struct gm_host host = rig_host(MIB, 0);
	unsigned long nodes[1024 / LONG_WIDTH] = { 0 };
	unsigned int node, first_node;
	cpu_set_t one, bound;
	int policy;

	rig_emulator();
	if (syscall(SYS_get_mempolicy, &policy, NULL, 0, NULL, 0) ||
	    access("/sys/devices/system/node", F_OK))
		th_skip("no NUMA support here");
	ASSERT_EQ(0, getcpu(NULL, &first_node));
	setenv("GPUMEM_EMU_NUMA", th_format("%u", first_node), 1);
	ASSERT_EQ(0, sched_getaffinity(0, sizeof(bound), &bound));
	rig_load((struct gm_cuda_config){ 0 });
	EXPECT_EQ(first_node, gm_gpu_describe(rig.gpu)->numa_node);

	/* From a single CPU, so that binding has something to change even with one node. */
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	ASSERT_EQ(0, sched_setaffinity(0, sizeof(one), &one));
	backend.bind_thread(rig.gpu);
	ASSERT_EQ(0, getcpu(NULL, &node));
	EXPECT_EQ(first_node, node);
	ASSERT_EQ(0, sched_getaffinity(0, sizeof(one), &one));
	if (access("/sys/devices/system/node/node1", F_OK))
		EXPECT_TRUE(CPU_EQUAL(&bound, &one));

	ASSERT_EQ(0, backend.open(rig.gpu));
	backend.host_prepare(rig.gpu, &host);
	ASSERT_EQ(0, syscall(SYS_get_mempolicy, &policy, nodes, 1024, host.base, MPOL_F_ADDR));
	EXPECT_EQ(MPOL_PREFERRED, policy);
	EXPECT_EQ(1ul << node % LONG_WIDTH, nodes[node / LONG_WIDTH]);
	rig_host_free(&host);
	backend.close(rig.gpu);
	rig_unload();
}
