// SPDX-License-Identifier: Apache-2.0
/* The core on whichever driver is under test, real or emulated. None of it needs /dev/fuse. */
#include <sys/wait.h>

#include "cuda/driver.h"
#include "tests/core/rig.h"
#include "tests/descriptor.h"

#define LIMIT (64 * MIB)
#define FILES 12
#define STEPS 150
#define SHARED_SIZE (13 * MIB + 5)
#define MARK 0x42

FIXTURE(core)
{
	struct rig rig;
};

FIXTURE_SETUP(core)
{
	(void)self;
}

FIXTURE_TEARDOWN(core)
{
	rig_stop(&self->rig);
}

static void start(struct rig *rig, bool swap_dir)
{
	rig_start(rig, (struct rig_config){ .limit = LIMIT,
					    .swap = 8 * LIMIT,
					    .swap_dir = swap_dir,
					    .any_driver = true });
}

static void random_step(struct rig *rig, struct file *file, struct file *other, uint64_t *seed)
{
	uint64_t offset = th_random(seed) % (file->size + 1);
	size_t size = 1 + th_random(seed) % GM_IO_MAX;

	switch (th_random(seed) % 6) {
	case 0:
		ASSERT_EQ(size, file_write(file, offset, size));
		break;
	case 1:
		ASSERT_EQ(0, file_resize(file, offset + size));
		break;
	case 2:
		ASSERT_LE(0, file_copy(file, offset, other, 0, size));
		break;
	case 3:
		ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
		break;
	case 4:
		ASSERT_EQ(0, gm_alloc_prefetch(OP, file->alloc));
		break;
	default:
		ASSERT_EQ(0, gm_device_compact(OP, rig->device));
	}
	ASSERT_EQ(0, file_compare(file, offset, 2 * GM_IO_MAX, GM_IO_MAX));
}

static void overflow_and_churn(struct rig *rig)
{
	struct file *files[FILES];
	uint64_t seed = 1;

	for (int i = 0; i < FILES; i++)
		files[i] = file_new(rig->device, i % 2 ? 13 * MIB + i : 3 * KIB * i + 1);
	EXPECT_LT(0, rig_stats(rig).swapped_bytes);
	for (int step = 0; step < STEPS; step++) {
		uint64_t i = th_random(&seed) % FILES;

		random_step(rig, files[i], files[(i + 1) % FILES], &seed);
	}
	ASSERT_AUDIT(rig);
	EXPECT_LT(0, rig_stats(rig).swap_in_bytes);
	for (int i = 0; i < FILES; i++) {
		ASSERT_INTACT(files[i]);
		file_free(files[i]);
	}
}

TEST_F(core, keeps_every_byte_through_swap)
{
	start(&self->rig, false);
	overflow_and_churn(&self->rig);
}

TEST_F(core, keeps_every_byte_through_swap_files)
{
	start(&self->rig, true);
	overflow_and_churn(&self->rig);
}

/* Map each extent that arrives, send back its first word, and overwrite that. */
static int import_extents(int socket)
{
	const char *emulator = th_format("%s/cuda/emu/.libs/" GM_DRIVER_NAME, th_build_dir());
	const CUmemAccessDesc grant = { { CU_MEM_LOCATION_TYPE_DEVICE, 0 },
					CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
	CUmemGenericAllocationHandle handle;
	struct gm_driver cu;
	CUdeviceptr address;
	uint64_t size, word;
	CUcontext context;
	char why[256];

	if (gm_driver_open(&cu, th_on_gpu() ? GM_DRIVER_NAME : emulator, why, sizeof(why)) ||
	    cu.cuInit(0) || cu.cuDevicePrimaryCtxRetain(&context, 0) || cu.cuCtxSetCurrent(context))
		return EXIT_FAILURE;
	for (int fd = -1; pass_descriptor(socket, &fd); fd = -1) {
		if (read(socket, &size, sizeof(size)) != sizeof(size) ||
		    cu.cuMemImportFromShareableHandle(&handle, (void *)(intptr_t)fd,
						      CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) ||
		    cu.cuMemAddressReserve(&address, size, 0, 0, 0) ||
		    cu.cuMemMap(address, size, 0, handle, 0) ||
		    cu.cuMemSetAccess(address, size, &grant, 1) ||
		    cu.cuMemcpyDtoH_v2(&word, address, sizeof(word)) ||
		    cu.cuMemsetD8_v2(address, MARK, sizeof(word)) || cu.cuCtxSynchronize() ||
		    write(socket, &word, sizeof(word)) != sizeof(word))
			return EXIT_FAILURE;
	}
	return EXIT_SUCCESS;
}

TEST_F(core, shares_a_swapped_file_with_another_process)
{
	int channel[2], extents, status, fd;
	uint64_t offset = 0, size, word;
	struct file *file;
	pid_t child;

	/* Before the driver starts, since a child of a process that uses CUDA cannot. */
	ASSERT_EQ(0, socketpair(AF_UNIX, SOCK_SEQPACKET, 0, channel));
	child = fork();
	ASSERT_LE(0, child);
	close(channel[child ? 1 : 0]);
	if (!child)
		_exit(import_extents(channel[1]));

	start(&self->rig, false);
	file = file_new(self->rig.device, SHARED_SIZE);
	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	extents = file_attach(file, 0, true);
	ASSERT_LT(1, extents);
	for (int i = 0; i < extents; i++, offset += size) {
		ASSERT_EQ(0, gm_alloc_export(file->alloc, i, &fd, &size));
		ASSERT_TRUE(pass_descriptor(channel[0], &fd));
		ASSERT_EQ(sizeof(size), write(channel[0], &size, sizeof(size)));
		ASSERT_EQ(sizeof(word), read(channel[0], &word, sizeof(word)));
		EXPECT_MEMEQ(file->bytes + offset, &word, sizeof(word));
		memset(file->bytes + offset, MARK, sizeof(word));
		close(fd);
	}
	close(channel[0]);
	ASSERT_EQ(child, waitpid(child, &status, 0));
	EXPECT_EQ(0, status);
	gm_alloc_detach(file->alloc, true);

	ASSERT_INTACT(file);
	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	ASSERT_INTACT(file);
	file_free(file);
}

TEST_HARNESS_MAIN
