// SPDX-License-Identifier: Apache-2.0
/* Attaching: the same bytes from every side, and what a file may not do meanwhile. */
#include <sys/mman.h>
#include <sys/resource.h>

#include "tests/lib/client.h"

#define SIZE (MIB(7) + 123)

static int second_process(struct baton go)
{
	struct gpumem_buffer *buffer;
	bool same;

	baton_await(go);
	buffer = attach("dev0/a", 0);
	same = buffer_holds(buffer, 2);
	EXPECT_DONE(gpumem_detach(buffer));
	client_close();
	return !same;
}

CLIENT_TEST(others_see_what_the_gpu_wrote, "")
{
	struct baton go = baton_new();
	pid_t other = IN_CHILD(second_process(go));
	const char *expected = th_format("%s/expected", th_scratch());
	struct gpumem_buffer *buffer;
	int old;

	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	old = file_open("dev0/a", O_RDONLY);
	/* Reading in sequence starts the read-ahead that must not be served later. */
	ASSERT_TRUE(pattern_matches(old, 0, MIB(3), 1));
	buffer = attach("dev0/a", GPUMEM_WRITE);
	buffer_fill(buffer, 2);

	EXPECT_TRUE(pattern_matches(old, MIB(3), SIZE - MIB(3), 2));
	EXPECT_TRUE(pattern_matches(old, 0, SIZE, 2));
	ASSERT_EQ(0, file_make(expected, SIZE, 2));
	EXPECT_EQ(0, child_result(IN_CHILD(execlp("cmp", "cmp", "dev0/a", expected, NULL))));
	baton_pass(go);
	EXPECT_EQ(0, child_result(other));
	EXPECT_DONE(gpumem_detach(buffer));
	EXPECT_TRUE(file_holds("dev0/a", SIZE, 2));
	close(old);
}

CLIENT_TEST(the_gpu_sees_what_others_wrote, "")
{
	for (unsigned int flags = 0; flags <= GPUMEM_WRITE; flags++) {
		struct gpumem_buffer *buffer = attach_new("dev0/a", SIZE, 1, flags);
		int fd = file_open("dev0/a", O_WRONLY);

		EXPECT_TRUE(buffer_holds(buffer, 1));
		ASSERT_EQ(0, pattern_write(fd, 0, SIZE, 2));
		EXPECT_TRUE(buffer_holds(buffer, 2)) TH_LOG("with flags %u", flags);
		close(fd);
		EXPECT_DONE(gpumem_detach(buffer));
	}
}

CLIENT_TEST(cpu_mappings_agree_at_attach_and_detach, "")
{
	char expected[KIB(8)], *map;
	struct gpumem_buffer *buffer;
	int fd;

	ASSERT_EQ(0, file_make("dev0/a", sizeof(expected), 1));
	fd = file_open("dev0/a", O_RDWR);
	map = mmap(NULL, sizeof(expected), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	ASSERT_NE(MAP_FAILED, map);
	pattern_fill(map, sizeof(expected), 0, 2);
	buffer = attach("dev0/a", GPUMEM_WRITE);
	EXPECT_TRUE(buffer_holds(buffer, 2));
	pattern_fill(expected, sizeof(expected), 0, 2);
	EXPECT_MEMEQ(expected, map, sizeof(expected));
	buffer_fill(buffer, 3);
	EXPECT_DONE(gpumem_detach(buffer));
	pattern_fill(expected, sizeof(expected), 0, 3);
	EXPECT_MEMEQ(expected, map, sizeof(expected));
	munmap(map, sizeof(expected));
	close(fd);
}

static uint64_t bytes_to_evict_after_attach(unsigned int flags)
{
	uint64_t before;

	ASSERT_DONE(gpumem_evict("dev0/a"));
	before = mount_stat(0, "swap_out_bytes");
	ASSERT_DONE(gpumem_detach(attach("dev0/a", flags)));
	ASSERT_DONE(gpumem_evict("dev0/a"));
	return mount_stat(0, "swap_out_bytes") - before;
}

CLIENT_TEST(only_a_reader_keeps_the_clean_copy, "")
{
	ASSERT_EQ(0, file_make("dev0/a", SIZE, 1));
	EXPECT_EQ(0, bytes_to_evict_after_attach(0));
	EXPECT_LE(SIZE, bytes_to_evict_after_attach(GPUMEM_WRITE));
	EXPECT_TRUE(file_holds("dev0/a", SIZE, 1));
}

CLIENT_TEST(an_attached_file_stays_resident_and_keeps_its_size, "size=16M")
{
	struct gpumem_buffer *buffer = attach_new("dev0/a", SIZE, 1, 0);
	struct gpumem_stat stat = stat_of("dev0/a");

	EXPECT_EQ(SIZE, gpumem_buffer_size(buffer));
	EXPECT_EQ(stat.handle, gpumem_buffer_handle(buffer));
	EXPECT_EQ(stat.generation, gpumem_buffer_generation(buffer));
	EXPECT_EQ(1, stat.attaches);
	EXPECT_EQ(0, stat.writers);
	EXPECT_EQ(0, gpumem_buffer_flags(buffer));
	EXPECT_NULL(gpumem_buffer_host(buffer));
	EXPECT_ERRNO(EBUSY, truncate("dev0/a", 1));
	EXPECT_ERRNO(EBUSY, truncate("dev0/a", SIZE + 1));
	EXPECT_FAILS(EBUSY, "dev0/a: it is pinned or attached", gpumem_evict("dev0/a"));
	ASSERT_EQ(0, file_make("dev0/b", MIB(12), 2));
	EXPECT_EQ(GPUMEM_RESIDENT, stat_of("dev0/a").state);
	EXPECT_FAILS(ENOSPC, "dev0/b: no room", gpumem_attach(client, "dev0/b", 0, &buffer));
	EXPECT_DONE(gpumem_detach(buffer));
	EXPECT_OK(truncate("dev0/a", 1));
}

CLIENT_TEST(a_deleted_file_lives_until_its_holder_leaves, "")
{
	struct gpumem_buffer *buffer = attach_new("dev0/a", SIZE, 1, 0);

	ASSERT_OK(unlink("dev0/a"));
	ASSERT_EQ(0, file_make("dev0/b", SIZE, 2));
	ASSERT_OK(unlink("dev0/b"));
	EXPECT_TRUE(buffer_holds(buffer, 1));
	EXPECT_TRUE(EVENTUALLY(mount_stat(0, "deleted_bytes") == MIB(8)));
	EXPECT_SUBSTR(th_format("[%d]", getpid()), text_read("sys/dev0/allocations"));
	EXPECT_DONE(gpumem_detach(buffer));
	EXPECT_TRUE(EVENTUALLY(!*text_read("sys/dev0/allocations")));
	EXPECT_EQ(0, mount_stat(0, "used_bytes"));
}

CLIENT_TEST(the_creator_chooses_the_start, "")
{
	struct gpumem_buffer *buffer;
	char path[PATH_MAX];
	uint64_t offset;

	ASSERT_DONE(gpumem_create(client, "dev0/a", MIB(2), 200, 0400, &buffer));
	EXPECT_EQ(200, gpumem_buffer_pointer(buffer) % KIB(64));
	EXPECT_EQ(200, stat_of("dev0/a").start);
	EXPECT_EQ(0400, file_stat("dev0/a").st_mode & 0777);
	EXPECT_TRUE(buffer_holds(buffer, ZEROS));
	buffer_fill(buffer, 1);
	EXPECT_TRUE(file_holds("dev0/a", MIB(2), 1));

	ASSERT_DONE(gpumem_locate(gpumem_buffer_pointer(buffer) + 5, path, sizeof(path), &offset));
	EXPECT_STREQ("dev0/a", path);
	EXPECT_EQ(5, offset);
	EXPECT_EQ(-ENOENT, gpumem_locate(gpumem_buffer_pointer(buffer) - 1, path, 9, &offset));
	EXPECT_EQ(-ENOENT, gpumem_locate(gpumem_buffer_pointer(buffer) + MIB(2), path, 9, &offset));
	EXPECT_DONE(gpumem_detach(buffer));
}

CLIENT_TEST(a_failed_create_leaves_no_file, "size=8M")
{
	const char *outside = th_format("%s/a", th_scratch());
	struct gpumem_buffer *buffer;

	EXPECT_FAILS(EFBIG, "size=", gpumem_create(client, "dev0/a", MIB(9), 0, 0600, &buffer));
	EXPECT_FAILS(EFBIG, "size=", gpumem_create(client, "dev0/a", UINT64_MAX, 0, 0600, NULL));
	EXPECT_FAILS(EINVAL, "start", gpumem_create(client, "dev0/a", 1, MIB(64), 0600, &buffer));
	EXPECT_FAILS(EXDEV, server.root, gpumem_create(client, outside, 1, 0, 0600, &buffer));
	/* The kernel turns anyone but root away before the daemon is asked. */
	EXPECT_FAILS(geteuid() ? EACCES : ENODEV, geteuid() ? "permission denied" : "/dev0",
		     gpumem_create(client, "sys/a", 1, 0, 0600, &buffer));
	EXPECT_EQ(0, dir_count("dev0"));
	EXPECT_ERRNO(ENOENT, access(outside, F_OK));
	ASSERT_DONE(gpumem_create(client, "dev0/a", 5, 0, 0600, NULL));
	EXPECT_FAILS(EEXIST, "dev0/a: it exists already; remove",
		     gpumem_create(client, "dev0/a", 1, 0, 0600, &buffer));
	EXPECT_TRUE(file_holds("dev0/a", 5, ZEROS));
}

CLIENT_TEST(an_empty_file_has_no_address, "")
{
	struct gpumem_buffer *buffer = attach_new("dev0/a", 0, 1, GPUMEM_WRITE);

	EXPECT_EQ(0, gpumem_buffer_pointer(buffer));
	EXPECT_TRUE(buffer_holds(buffer, 1));
	EXPECT_DONE(gpumem_release(&buffer, 1));
	EXPECT_DONE(gpumem_acquire(&buffer, 1, 0, 0));
	EXPECT_DONE(gpumem_detach(buffer));
}

CLIENT_TEST(a_descriptor_or_a_handle_will_do, "")
{
	struct gpumem_buffer *by_fd, *by_handle;
	int fd;

	ASSERT_EQ(0, file_make("dev0/a", 1000, 1));
	fd = file_open("dev0/a", O_RDONLY);
	EXPECT_FAILS(EBADF, "O_RDWR", gpumem_attach_fd(client, fd, GPUMEM_WRITE, &by_fd));
	ASSERT_DONE(gpumem_attach_fd(client, fd, 0, &by_fd));
	close(fd);
	EXPECT_STREQ(th_format("%s/dev0/a", server.root), buffer_path(by_fd));
	ASSERT_DONE(
		gpumem_attach_handle(client, stat_of("dev0/a").handle, GPUMEM_WRITE, &by_handle));
	buffer_fill(by_handle, 2);
	EXPECT_TRUE(buffer_holds(by_fd, 2));
	EXPECT_DONE(gpumem_detach(by_handle));
	EXPECT_DONE(gpumem_detach(by_fd));
}

CLIENT_TEST(what_cannot_be_attached_is_named, "")
{
	const char *outside = th_format("%s/a", th_scratch());
	struct gpumem_buffer *buffer;
	static struct mount other;

	ASSERT_EQ(0, file_make(outside, 1, 1));
	ASSERT_EQ(0, file_make("dev0/a", 1, 1));
	ASSERT_OK(mkfifo(th_format("%s.fifo", outside), 0600));
	EXPECT_FAILS(ENOENT, "dev0/b: no such", gpumem_attach(client, "dev0/b", 0, &buffer));
	EXPECT_FAILS(EISDIR, "dev0: it is a folder", gpumem_attach(client, "dev0", 0, &buffer));
	EXPECT_FAILS(ENODEV, outside, gpumem_attach(client, outside, 0, &buffer));
	EXPECT_FAILS(ENODEV, "fifo",
		     gpumem_attach(client, th_format("%s.fifo", outside), 0, &buffer));
	EXPECT_FAILS(ENODEV, "not a file on a", gpumem_attach(client, "sys/dev0/info", 0, &buffer));
	EXPECT_FAILS(EINVAL, "0x80", gpumem_attach(client, "dev0/a", 0x80, &buffer));
	EXPECT_FAILS(EBADF, "-1", gpumem_attach_fd(client, -1, 0, &buffer));
	EXPECT_FAILS(ENOENT, "0000000000000007", gpumem_attach_handle(client, 7, 0, &buffer));
	mount_start(&other, "");
	ASSERT_EQ(0, file_make("dev0/a", 1, 1));
	EXPECT_FAILS(EXDEV, server.root, gpumem_attach(client, "dev0/a", 0, &buffer));
	mount_stop(&other);
}

static void limit_descriptors(rlim_t count)
{
	ASSERT_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ count, count }));
}

/* Small granules, and growth one at a time, make many extents of a small file. */
TEST(a_file_of_many_extents_attaches)
{
	const size_t granule = th_on_gpu() ? MIB(2) : KIB(64);
	struct gpumem_buffer *buffer;

	setenv("GPUMEM_EMU_GRANULARITY", "65536", 1);
	client_start(th_format("size=%zu", 16 * granule));
	unsetenv("GPUMEM_EMU_GRANULARITY");
	ASSERT_DONE(gpumem_create(client, "dev0/a", 0, 0, 0600, NULL));
	ASSERT_EQ(0, text_write("sys/dev0/limit", th_format("%zu", 1024 * granule)));
	for (int i = 1; i <= 300; i++) {
		ASSERT_OK(truncate("dev0/a", i * granule));
		if (mount_stat(0, "spare_bytes"))
			ASSERT_DONE(gpumem_device_compact(client, 0));
	}
	ASSERT_LT(253, mount_stat(0, "extents"));
	buffer = attach("dev0/a", GPUMEM_WRITE);
	buffer_fill(buffer, 1);
	EXPECT_DONE(gpumem_detach(buffer));
	EXPECT_TRUE(file_holds("dev0/a", 300 * granule, 1));

	limit_descriptors(dir_count("/proc/self/fd") + 8);
	buffer = attach("dev0/a", 0);
	EXPECT_TRUE(buffer_holds(buffer, 1));
	EXPECT_DONE(gpumem_detach(buffer));
	client_stop();
}

/* The strict emulator would commit all 4 GiB. */
TEST_TIMEOUT(more_files_than_descriptors, 120)
{
	static struct gpumem_buffer *buffers[2000];
	struct rlimit limit;

	ASSERT_OK(getrlimit(RLIMIT_NOFILE, &limit));
	if (limit.rlim_max < 2 * ARRAY_SIZE(buffers))
		SKIP(return, "the emulator needs more descriptors in the daemon");
	server.fast = true;
	client_start(th_on_gpu() ? "size=5G" : "emu_memory=8G");
	limit_descriptors(1024);
	for (size_t i = 0; i < ARRAY_SIZE(buffers); i++) {
		ASSERT_DONE(gpumem_create(client, th_format("dev0/%zu", i), MIB(2), 0, 0600,
					  &buffers[i]));
		ASSERT_DONE(gpumem_write(buffers[i], 0, &i, sizeof(i)));
	}
	EXPECT_DONE(gpumem_release(buffers, ARRAY_SIZE(buffers)));
	ASSERT_DONE(gpumem_acquire(buffers, ARRAY_SIZE(buffers), 0, 0));
	for (size_t i = 0; i < ARRAY_SIZE(buffers); i++) {
		size_t seen;

		ASSERT_DONE(gpumem_read(buffers[i], 0, &seen, sizeof(seen)));
		EXPECT_EQ(i, seen);
		EXPECT_DONE(gpumem_detach(buffers[i]));
	}
	client_stop();
}

TEST_HARNESS_MAIN
