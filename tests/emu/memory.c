// SPDX-License-Identifier: Apache-2.0
/* Handles, mappings, sharing between processes, plain allocations and host registration. */
#include <linux/magic.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/vfs.h>
#include <sys/wait.h>

#include "tests/emu/rig.h"

BOTH_MODES(memory)

static int export(CUmemGenericAllocationHandle handle)
{
	int fd;

	OK(cuMemExportToShareableHandle(&fd, handle, POSIX_FD, 0));
	return fd;
}

static CUresult import(CUmemGenericAllocationHandle *handle, intptr_t fd)
{
	return cuMemImportFromShareableHandle(handle, (void *)fd, POSIX_FD);
}

/* Whether the CPU may read the byte, or write it. A system call asks without a signal. */
static bool cpu_can(CUdeviceptr address, bool store)
{
	int fd = memfd_create("probe", 0);
	bool can;

	ASSERT_EQ(1, pwrite(fd, "x", 1, 0));
	can = (store ? read(fd, rig_pointer(address), 1) : write(fd, rig_pointer(address), 1)) == 1;
	close(fd);
	return can;
}

TEST_F(memory, create_rules)
{
	CUmemAllocationProp prop = rig_properties(0);
	CUmemGenericAllocationHandle handle;
	size_t granularity;

	OK(cuInit(0));
	OK(cuMemGetAllocationGranularity(&granularity, &prop, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
	EXPECT_EQ(GRANULE, granularity);
	INVALID(cuMemCreate(&handle, 0, &prop, 0));
	INVALID(cuMemCreate(&handle, MIB, &prop, 0));
	INVALID(cuMemCreate(&handle, GRANULE, &prop, 1));
	INVALID(cuMemCreate(&handle, GRANULE, &(CUmemAllocationProp){ 0 }, 0));
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, cuMemCreate(&handle, -GRANULE, &prop, 0));
	handle = rig_create(0, RIG_MEMORY);
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, cuMemCreate(&handle, GRANULE, &prop, 0));
	OK(cuMemRelease(handle));
	rig_create(0, RIG_MEMORY);
	INVALID(cuMemRelease(handle));
	INVALID(cuMemRelease(0));
}

TEST_F(memory, map_rules)
{
	CUmemGenericAllocationHandle handle;
	CUdeviceptr address;

	OK(cuInit(0));
	handle = rig_create(0, 2 * GRANULE);
	INVALID(cuMemAddressReserve(&address, MIB, 0, 0, 0));
	INVALID(cuMemAddressReserve(&address, GRANULE, 3 * GRANULE, 0, 0));
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, cuMemAddressReserve(&address, -GRANULE, 0, 0, 0));
	OK(cuMemAddressReserve(&address, 4 * GRANULE, 64 * MIB, 0, 0));
	EXPECT_EQ(0, address % (64 * MIB));
	INVALID(cuMemMap(address + MIB, 2 * GRANULE, 0, handle, 0));
	INVALID(cuMemMap(address + 3 * GRANULE, 2 * GRANULE, 0, handle, 0));
	REFUSED(CUDA_ERROR_NOT_SUPPORTED, cuMemMap(address, GRANULE, 0, handle, 0));
	REFUSED(CUDA_ERROR_NOT_SUPPORTED, cuMemMap(address, 2 * GRANULE, GRANULE, handle, 0));
	OK(cuMemMap(address, 2 * GRANULE, 0, handle, 0));
	INVALID(cuMemMap(address + GRANULE, 2 * GRANULE, 0, handle, 0));
	INVALID(rig_grant(address, GRANULE, 0, READ_WRITE));
	INVALID(rig_grant(address, 4 * GRANULE, 0, READ_WRITE));
	INVALID(rig_grant(address, 2 * GRANULE, 0, 2));
	INVALID(cuMemUnmap(address, GRANULE));
	INVALID(cuMemUnmap(address, 4 * GRANULE));
	INVALID(cuMemAddressFree(address, 4 * GRANULE));
	OK(cuMemMap(address + 2 * GRANULE, 2 * GRANULE, 0, handle, 0));
	OK(cuMemUnmap(address, 4 * GRANULE));
	INVALID(cuMemAddressFree(address, GRANULE));
	OK(cuMemAddressFree(address, 4 * GRANULE));
	EXPECT_EQ(0, ctl->mappings + ctl->reservations);
}

TEST_F(memory, access_is_granted_not_implied)
{
	CUdeviceptr address;
	char byte;

	rig_start();
	address = rig_reserve(GRANULE);
	OK(cuMemMap(address, GRANULE, 0, rig_create(0, GRANULE), 0));
	INVALID(cuMemcpyDtoH_v2(&byte, address, 1));
	EXPECT_FALSE(cpu_can(address, false));
	OK(rig_grant(address, GRANULE, 0, READ_ONLY));
	OK(cuMemcpyDtoH_v2(&byte, address, 1));
	INVALID(cuMemsetD8_v2(address, 0, 1));
	EXPECT_EQ(!variant->strict, cpu_can(address, false));
	EXPECT_FALSE(cpu_can(address, true));
	OK(rig_grant(address, GRANULE, 0, READ_WRITE));
	EXPECT_EQ(!variant->strict, cpu_can(address, true));
	OK(rig_grant(address, GRANULE, 0, CU_MEM_ACCESS_FLAGS_PROT_NONE));
	INVALID(cuMemcpyDtoH_v2(&byte, address, 1));
	OK(rig_grant(address, GRANULE, 0, READ_WRITE));
	OK(cuMemUnmap(address, GRANULE));
	EXPECT_FALSE(cpu_can(address, false));
}

TEST(fresh_memory_is_garbage)
{
	CUmemGenericAllocationHandle imported;
	CUdeviceptr address;

	rig_load(true);
	rig_start();
	address = rig_memory(2 * GRANULE);
	OK(cuMemsetD8_v2(address + MIB, 0, GRANULE));
	EXPECT_NE(0, rig_peek(address + MIB - 1));
	EXPECT_EQ(0, rig_peek(address + MIB));
	EXPECT_NE(0, rig_peek(address + 3 * MIB));
	OK(import(&imported, export(rig_create(0, GRANULE))));
	EXPECT_NE(0, rig_peek(rig_map(imported, GRANULE) + MIB));
}

TEST_F(memory, unused_pages_cost_nothing)
{
	CUmemGenericAllocationHandle handle;
	const size_t size = 256 * MIB;
	CUdeviceptr address;
	struct stat st;
	int fd;

	rig_set("MEMORY", "1099511627776");
	rig_start();
	OK(cuMemRelease(rig_create(0, 64 * size)));
	handle = rig_create(0, size);
	address = rig_reserve(size);
	OK(cuMemMap(address, size, 0, handle, 0));
	OK(rig_grant(address, size, 0, READ_WRITE));
	OK(cuMemsetD8_v2(address, 0, size));
	OK(cuMemsetD8_v2(address, 1, MIB));
	EXPECT_EQ(0, rig_peek(address + size - 1));
	fd = export(handle);
	OK(fstat(fd, &st));
	EXPECT_GE(2 * GRANULE, st.st_blocks * 512);
}

TEST(zeroing_covers_what_the_cpu_wrote)
{
	unsigned char *expected = rig_pages(2 * GRANULE, 9);
	CUdeviceptr address;

	rig_load(false);
	rig_start();
	address = rig_memory(2 * GRANULE);
	memset(rig_pointer(address), 9, 2 * GRANULE);
	OK(cuMemsetD8_v2(address + 100, 0, 3 * MIB));
	memset(expected + 100, 0, 3 * MIB);
	EXPECT_MEMEQ(expected, rig_pointer(address), 2 * GRANULE);
}

TEST_F(memory, lasts_until_the_last_holder_goes)
{
	CUmemGenericAllocationHandle handle, imported;
	CUdeviceptr address;
	int fd;

	rig_start();
	handle = rig_create(0, GRANULE);
	fd = export(handle);
	EXPECT_EQ(variant->strict ? 0 : FD_CLOEXEC, fcntl(fd, F_GETFD));
	address = rig_map(handle, GRANULE);
	EXPECT_EQ(RIG_MEMORY - GRANULE, rig_free_bytes());
	OK(cuMemUnmap(address, GRANULE));
	EXPECT_EQ(RIG_MEMORY - GRANULE, rig_free_bytes());
	OK(import(&imported, fd));
	OK(close(fd));
	address = rig_map(imported, GRANULE);
	EXPECT_EQ(RIG_MEMORY - GRANULE, rig_free_bytes());
	OK(cuMemUnmap(address, GRANULE));
	EXPECT_EQ(RIG_MEMORY, rig_free_bytes());
}

TEST_F(memory, import_rules)
{
	int plain = memfd_create("plain", 0);
	CUmemGenericAllocationHandle handle;
	int fd;

	OK(cuInit(0));
	fd = export(rig_create(0, GRANULE));
	OK(ftruncate(plain, GRANULE + 1));
	INVALID(import(&handle, plain));
	INVALID(import(&handle, -1));
	INVALID(import(&handle, (intptr_t)&fd));
	EXPECT_EQ(-1, ftruncate(fd, 0));
	OK(import(&handle, fd));
	INVALID(cuMemExportToShareableHandle(&fd, handle, POSIX_FD, 0));
}

/* Send *@fd, or receive one into it. */
static void pass(int link, int *fd, bool send)
{
	struct cmsghdr control[2] = { { CMSG_LEN(sizeof(*fd)), SOL_SOCKET, SCM_RIGHTS } };
	struct msghdr message = { .msg_iov = &(struct iovec){ &(char){ 0 }, 1 },
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = CMSG_SPACE(sizeof(*fd)) };

	memcpy(CMSG_DATA(control), fd, sizeof(*fd));
	ASSERT_EQ(1, send ? sendmsg(link, &message, 0) : recvmsg(link, &message, 0));
	memcpy(fd, CMSG_DATA(control), sizeof(*fd));
}

static _Noreturn void be_importer(int link, bool strict)
{
	CUmemGenericAllocationHandle handle;
	CUdeviceptr address;
	int fd = -1, ordinal;

	setenv("CUDA_VISIBLE_DEVICES", "1,0", 1);
	rig_start();
	pass(link, &fd, false);
	OK(import(&handle, fd));
	close(fd);
	address = rig_map(handle, GRANULE);
	OK(cuPointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address));
	EXPECT_EQ(strict ? 1 : 0, ordinal);
	EXPECT_EQ(5, rig_peek(address + MIB));
	OK(cuMemsetD8_v2(address, 6, 1));
	OK(cuCtxSynchronize());
	ASSERT_EQ(1, write(link, "", 1));
	for (;;)
		pause();
}

TEST_F(memory, crosses_to_another_process)
{
	CUmemGenericAllocationHandle handle;
	CUdeviceptr address;
	int link[2], fd;
	pid_t child;

	OK(socketpair(AF_UNIX, SOCK_STREAM, 0, link));
	child = fork();
	ASSERT_LE(0, child);
	if (!child)
		be_importer(link[1], variant->strict);
	close(link[1]);
	rig_start();
	handle = rig_create(0, GRANULE);
	fd = export(handle);
	address = rig_map(handle, GRANULE);
	OK(cuMemsetD8_v2(address, 5, GRANULE));
	OK(cuCtxSynchronize());
	pass(link[0], &fd, true);
	close(fd);
	ASSERT_EQ(1, read(link[0], &(char){ 0 }, 1));
	EXPECT_EQ(6, rig_peek(address));
	OK(cuMemUnmap(address, GRANULE));
	EXPECT_EQ(RIG_MEMORY - GRANULE, rig_free_bytes());
	OK(kill(child, SIGKILL));
	ASSERT_EQ(child, waitpid(child, NULL, 0));
	EXPECT_EQ(RIG_MEMORY, rig_free_bytes());
}

TEST_F(memory, handles_outnumber_the_soft_limit)
{
	struct rlimit limit;

	OK(getrlimit(RLIMIT_NOFILE, &limit));
	if (limit.rlim_max < 4096)
		SKIP(return, "the hard limit on descriptors is under 4096");
	limit.rlim_cur = 64;
	OK(setrlimit(RLIMIT_NOFILE, &limit));
	rig_set("MEMORY", "8589934592");
	OK(cuInit(0));
	for (int i = 0; i < 3000; i++)
		rig_create(0, GRANULE);
	EXPECT_EQ(3000, ctl->handles);
}

TEST_F(memory, mapped_imports_keep_no_descriptor)
{
	CUmemGenericAllocationHandle handle;
	int fd;

	OK(cuInit(0));
	fd = export(rig_create(0, GRANULE));
	OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 64, 64 }));
	for (int i = 0; i < 200; i++) {
		OK(import(&handle, fd));
		rig_map(handle, GRANULE);
	}
	EXPECT_EQ(200, ctl->mappings);
}

TEST_F(memory, plain_allocations)
{
	CUpointer_attribute asked[] = { CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
					CU_POINTER_ATTRIBUTE_CONTEXT };
	CUcontext context = rig_start(), owner;
	CUdeviceptr address, base;
	unsigned int type;
	void *values[] = { &type, &owner };
	size_t size;

	INVALID(cuMemAlloc_v2(&address, 0));
	EXPECT_EQ(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc_v2(&address, SIZE_MAX));
	OK(cuMemAlloc_v2(&address, 1000));
	OK(cuMemGetAddressRange_v2(&base, &size, address + 999));
	EXPECT_EQ(address, base);
	EXPECT_EQ(1000, size);
	EXPECT_EQ(CUDA_ERROR_NOT_FOUND, cuMemGetAddressRange_v2(&base, &size, address + 1000));
	OK(cuPointerGetAttributes(2, asked, values, address));
	EXPECT_EQ(CU_MEMORYTYPE_DEVICE, type);
	EXPECT_EQ(context, owner);
	OK(cuPointerGetAttributes(2, asked, values, (uintptr_t)&size));
	EXPECT_EQ(0, type);
	EXPECT_EQ(CUDA_ERROR_INVALID_VALUE, cuPointerGetAttribute(&type, asked[0], 4096));
	INVALID(cuMemsetD8_v2(address, 1, 1001));
	OK(cuMemsetD8_v2(address, 1, 1000));
	INVALID(cuMemFree_v2(address + 1));
	INVALID(cuMemUnmap(address, 4096));
	OK(cuMemFree_v2(address));
	EXPECT_EQ(1000, ctl->devices[0].copied[GM_EMU_FILL]);
	EXPECT_EQ(RIG_MEMORY, rig_free_bytes());
	INVALID(cuMemFree_v2(address));
	INVALID(cuMemFree_v2(rig_memory(GRANULE)));
}

TEST_F(memory, registration_rules)
{
	unsigned char *pages = rig_pages(64 * KIB, 0);
	CUdeviceptr address;
	void *allocated;

	rig_start();
	address = rig_memory(GRANULE);
	OK(cuMemHostRegister_v2(pages, 16 * KIB, 0));
	OK(cuMemHostRegister_v2(pages + 16 * KIB, 16 * KIB, 0));
	REFUSED(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, cuMemHostRegister_v2(pages + 1, 1, 0));
	INVALID(cuMemcpyHtoD_v2(address, pages, 32 * KIB));
	INVALID(cuMemcpyDtoH_v2(pages + 16 * KIB, address, 32 * KIB));
	REFUSED(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, cuMemHostUnregister(pages + 4 * KIB));
	INVALID(cuMemFreeHost(pages));
	OK(cuMemHostUnregister(pages));
	OK(cuMemHostAlloc(&allocated, MIB, CU_MEMHOSTALLOC_PORTABLE));
	REFUSED(CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED, cuMemHostUnregister(allocated));
	OK(cuMemcpyDtoHAsync_v2(allocated, address, MIB, rig_stream()));
	OK(cuMemFreeHost(allocated));
	EXPECT_EQ(MIB, ctl->devices[0].copied[GM_EMU_DOWNLOAD]);
	EXPECT_EQ(1, ctl->registrations);
}

TEST(registration_needs_live_writable_pages)
{
	unsigned char *pages;

	rig_load(true);
	rig_start();
	pages = rig_pinned(MIB, 0);
	OK(munmap(pages + MIB / 2, MIB / 2));
	INVALID(cuMemHostUnregister(pages));
	INVALID(cuMemHostRegister_v2(pages, MIB, 0));
	OK(mprotect(pages, MIB / 2, PROT_READ));
	INVALID(cuMemHostRegister_v2(pages, MIB / 2, 0));
}

static void *map_file_in(const char *directory, bool in_memory)
{
	int fd = open(directory, O_TMPFILE | O_RDWR, 0600);
	struct statfs fs;

	if (fd < 0 || fstatfs(fd, &fs) || (fs.f_type == TMPFS_MAGIC) != in_memory)
		th_skip("cannot make a file %s in %s", in_memory ? "on tmpfs" : "on a disk",
			directory);
	OK(ftruncate(fd, MIB));
	return mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

TEST(files_on_disks_cannot_be_registered)
{
	rig_load(true);
	rig_start();
	INVALID(cuMemHostRegister_v2(map_file_in(th_build_dir(), false), MIB, 0));
}

TEST(files_on_tmpfs_can_be_registered)
{
	rig_load(true);
	rig_start();
	OK(cuMemHostRegister_v2(map_file_in("/dev/shm", true), MIB, 0));
}

static void leak(void)
{
	rig_start();
	rig_create(0, GRANULE);
	rig_memory(GRANULE);
	rig_memory(GRANULE);
	for (int i = 0; i < 3; i++)
		rig_pinned(KIB, 0);
}

static void tidy_up(void)
{
	rig_start();
	OK(cuMemUnmap(rig_memory(GRANULE), GRANULE));
}

TEST_F(memory, leaks_are_reported_at_exit)
{
	const char *report = "gpumem-emu: leaked 1 handles, 2 mappings and 3 registrations\n";

	EXPECT_STREQ(variant->strict ? report : "", rig_stderr_of(leak));
	EXPECT_STREQ("", rig_stderr_of(tidy_up));
}

TEST_HARNESS_MAIN
