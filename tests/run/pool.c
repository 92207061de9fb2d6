// SPDX-License-Identifier: Apache-2.0
/* The pool, through the C signatures that PyTorch and CuPy call. */
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "include/gpumem.h"
#include "tests/fs/mount.h"

static void *(*const torch_alloc)(size_t, int, void *) = gpumem_torch_alloc;
static void (*const torch_free)(void *, size_t, int, void *) = gpumem_torch_free;
static void *(*const cupy_malloc)(void *, size_t, int) = gpumem_cupy_malloc;
static void (*const cupy_free)(void *, void *, int) = gpumem_cupy_free;

static void use(const struct mount *mount, int device)
{
	struct gpumem *client;

	ASSERT_EQ(0, gpumem_open(mount->root, &client)) TH_LOG("%s", gpumem_error());
	ASSERT_EQ(0, gpumem_pool_use(client, device, 0)) TH_LOG("%s", gpumem_error());
	gpumem_close(client);
}

/* Return the file that holds the last byte of an allocation. */
static const char *expect_file(const void *pointer, uint64_t size)
{
	char path[PATH_MAX];
	struct stat status;
	uint64_t offset;

	ASSERT_NE(NULL, pointer) TH_LOG("%s", gpumem_error());
	EXPECT_EQ(-ENOENT, gpumem_locate((uintptr_t)pointer + size, path, PATH_MAX, &offset));
	ASSERT_EQ(0, gpumem_locate((uintptr_t)pointer + size - 1, path, PATH_MAX, &offset));
	EXPECT_EQ(size - 1, offset);
	ASSERT_EQ(0, stat(path, &status));
	EXPECT_EQ(size, status.st_size);
	return th_format("%s", path);
}

MOUNT_TEST(torch_hooks_find_the_mount_by_themselves, "size=16M")
{
	const char *path;
	void *segment;

	setenv("GPUMEM_ROOT", mount->root, 1);
	segment = torch_alloc(MIB(3), 0, NULL);
	path = expect_file(segment, MIB(3));
	EXPECT_NULL(torch_alloc(MIB(14), 0, NULL));
	EXPECT_NULL(torch_alloc(0, 0, NULL));
	torch_free(NULL, 0, 0, NULL);
	EXPECT_EQ(-EINVAL, gpumem_pool_free((uintptr_t)segment + 1));
	torch_free(segment, MIB(3), 0, NULL);
	EXPECT_EQ(-1, access(path, F_OK));
	EXPECT_EQ(-ENOENT, gpumem_pool_free((uintptr_t)segment));
}

MOUNT_TEST(cupy_hooks_use_the_chosen_device_of_a_gpu, "split=16M:16M,emu_devices=2")
{
	void *first, *second, *other;

	use(mount, GPUMEM_ANY_DEVICE);
	first = cupy_malloc(NULL, 1000, 0);
	use(mount, 1);
	second = cupy_malloc(NULL, 1000, 0);
	other = cupy_malloc(NULL, 1000, 1);
	EXPECT_SUBSTR("/dev0/", expect_file(first, 1000));
	EXPECT_SUBSTR("/dev1/", expect_file(second, 1000));
	EXPECT_SUBSTR("/dev2/", expect_file(other, 1000));
	EXPECT_NULL(cupy_malloc(NULL, 1000, 2));
	cupy_free(NULL, first, 0);
	cupy_free(NULL, second, 0);
	cupy_free(NULL, other, 1);
	EXPECT_TRUE(EVENTUALLY(!mount_stat(0, "files") && !mount_stat(1, "files")));
}

static void *grant_until(void *stop)
{
	while (!*(atomic_bool *)stop)
		EXPECT_EQ(0, gpumem_pool_grant(0, 0));
	return NULL;
}

MOUNT_TEST(a_child_frees_though_a_grant_was_under_way, "size=16M")
{
	atomic_bool stop = false;
	pthread_t granter;
	uint64_t pointer;

	use(mount, GPUMEM_ANY_DEVICE);
	ASSERT_EQ(0, gpumem_pool_alloc(0, 1, &pointer));
	ASSERT_EQ(0, pthread_create(&granter, NULL, grant_until, &stop));
	for (int i = 0; i < 20; i++) {
		pid_t child = fork();
		int status;

		if (!child) {
			alarm(10);
			_exit(-gpumem_pool_free(pointer));
		}
		ASSERT_EQ(child, waitpid(child, &status, 0));
		ASSERT_EQ(0, status);
	}
	stop = true;
	pthread_join(granter, NULL);
	EXPECT_EQ(0, gpumem_pool_free(pointer));
}

MOUNT_TEST(a_free_in_stream_order_that_fails_leaves_the_block, "size=16M")
{
	struct gm_emu_control *emu = mount_emulator(mount);
	struct gpumem_block block;
	uint64_t first, second;

	setenv("GPUMEM_EMU_CONTROL", mount->control, 1);
	use(mount, 0);
	ASSERT_EQ(0, gpumem_pool_alloc(0, 10, &first));
	ASSERT_EQ(0, gpumem_pool_alloc(0, 10, &second));
	EXPECT_EQ(-EINVAL, gpumem_pool_free_async(first + 1, NULL));
	gm_emu_fail(emu, GM_EMU_cuEventRecord, 1, CUDA_ERROR_INVALID_HANDLE);
	EXPECT_EQ(-EIO, gpumem_pool_free_async(first, NULL));
	ASSERT_EQ(0, gpumem_pool_find(first, &block));

	EXPECT_EQ(0, gpumem_pool_clear(&block));
	EXPECT_EQ(2, mount_stat(0, "files"));
	EXPECT_EQ(0, gpumem_pool_clear(block.context));
	EXPECT_EQ(0, mount_stat(0, "files"));
	EXPECT_EQ(-ENOENT, gpumem_pool_free_async(second, NULL));
}

TEST_HARNESS_MAIN
