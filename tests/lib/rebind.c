// SPDX-License-Identifier: Apache-2.0
/* Other files at a buffer's addresses. The device has no room for two files of SIZE. */
#include "tests/lib/client.h"

#define SIZE MIB(6)
#define ROOM "size=10M"

FIXTURE(rebind)
{
	struct gpumem_buffer *buffer;
	uint64_t address;
};

FIXTURE_VARIANT(rebind)
{
	unsigned int flags;
};

FIXTURE_VARIANT_ADD(rebind, firm){ 0 };
FIXTURE_VARIANT_ADD(rebind, swappable){ GPUMEM_SWAPPABLE };

FIXTURE_SETUP(rebind)
{
	client_start(ROOM);
	for (unsigned int i = 2; i <= 3; i++)
		ASSERT_EQ(0, file_make(th_format("dev0/v%u", i), SIZE + (i == 2 ? 24 : -40), i));
	self->buffer = attach_new("dev0/model", SIZE, 1, variant->flags);
	self->address = gpumem_buffer_pointer(self->buffer);
	ASSERT_TRUE(buffer_holds(self->buffer, 1));
}

FIXTURE_TEARDOWN(rebind)
{
	EXPECT_DONE(gpumem_detach(self->buffer));
	client_stop();
}

static int rebind(struct gpumem_buffer *buffer, const char *path, int64_t shift)
{
	const struct gpumem_rebinding entry = { buffer, shift, file_open(path, O_RDONLY), { 0 } };
	int err = gpumem_rebind(&entry, 1, 0);

	close(entry.fd);
	return err;
}

static void expect_kept(struct gpumem_buffer *buffer, uint64_t address, unsigned int flags)
{
	EXPECT_EQ(address, gpumem_buffer_pointer(buffer));
	EXPECT_EQ(SIZE, gpumem_buffer_size(buffer));
	EXPECT_TRUE(buffer_holds(buffer, 1));
	EXPECT_EQ(flags ? GPUMEM_BUFFER_SWAPPABLE : 0, gpumem_buffer_flags(buffer));
}

TEST_F(rebind, files_with_other_headers_end_at_the_same_address)
{
	ASSERT_OK(rename("dev0/v2", "dev0/model"));
	ASSERT_DONE(rebind(self->buffer, "dev0/model", -24));
	EXPECT_EQ(self->address - 24, gpumem_buffer_pointer(self->buffer));
	EXPECT_EQ(SIZE + 24, gpumem_buffer_size(self->buffer));
	EXPECT_EQ(stat_of("dev0/model").generation, gpumem_buffer_generation(self->buffer));
	EXPECT_TRUE(buffer_holds(self->buffer, 2));
	EXPECT_TRUE(file_holds("dev0/model", SIZE + 24, 2));
	EXPECT_TRUE(EVENTUALLY(mount_stat(0, "files") == 2));

	ASSERT_DONE(rebind(self->buffer, "dev0/v3", 64));
	EXPECT_EQ(self->address + 40, gpumem_buffer_pointer(self->buffer));
	EXPECT_TRUE(buffer_holds(self->buffer, 3));
	EXPECT_EQ(variant->flags ? GPUMEM_BUFFER_SWAPPABLE : 0, gpumem_buffer_flags(self->buffer));
	EXPECT_STREQ("dev0/model", buffer_path(self->buffer));
	EXPECT_DONE(gpumem_release(&self->buffer, 1) ?: gpumem_acquire(&self->buffer, 1, 0, 0));
	EXPECT_TRUE(buffer_holds(self->buffer, 3));
}

TEST_F(rebind, a_refusal_keeps_the_old_file)
{
	struct gpumem_buffer *other = attach("dev0/v2", GPUMEM_SWAPPABLE), *unnamed = temporary(1);
	int use = use_begin(self->buffer);

	EXPECT_FAILS(EDEADLK, "inside a use", rebind(self->buffer, "dev0/v3", 0));
	EXPECT_DONE(gpumem_use_end(use));
	EXPECT_FAILS(ERANGE, "does not fit", rebind(self->buffer, "dev0/v3", MIB(18)));
	EXPECT_FAILS(ERANGE, "does not fit", rebind(self->buffer, "dev0/v3", -MIB(16) - 1));
	EXPECT_FAILS(ERANGE, "does not fit", rebind(self->buffer, "dev0/v3", INT64_MIN));
	EXPECT_FAILS(EBUSY, "alignment", rebind(self->buffer, "dev0/v2", -24));
	EXPECT_FAILS(EINVAL, "by its path", rebind(unnamed, "dev0/v3", 0));
	EXPECT_EQ(-ENODEV, rebind(self->buffer, "/dev/null", 0));
	expect_kept(self->buffer, self->address, variant->flags);
	EXPECT_DONE(gpumem_release(&self->buffer, 1));
	EXPECT_FAILS(ENXIO, "released", rebind(self->buffer, "dev0/v3", 0));
	EXPECT_DONE(gpumem_detach(other) ?: gpumem_detach(unnamed));
}

TEST_F(rebind, several_are_all_or_none)
{
	struct gpumem_buffer *small = attach_new("dev0/small", 100, 4, 0);
	struct gpumem_rebinding list[] = {
		{ self->buffer, 0, file_open("dev0/v2", O_RDONLY), { 0 } },
		{ small, MIB(32), file_open("dev0/v3", O_RDONLY), { 0 } },
	};

	EXPECT_EQ(-ERANGE, gpumem_rebind(list, 2, 0));
	list[1].shift = 0;
	/* The old file now has no name, and only the buffer keeps it alive. */
	ASSERT_EQ(0, file_make("dev0/next", 1, 1));
	ASSERT_OK(rename("dev0/next", "dev0/model"));
	if (variant->flags)
		gm_emu_fail(client_emulator(), GM_EMU_cuMemMap, 1, CUDA_ERROR_OUT_OF_MEMORY);
	EXPECT_EQ(variant->flags ? -ENOMEM : -ENOSPC, gpumem_rebind(list, 2, 0));
	expect_kept(self->buffer, self->address, variant->flags);
	EXPECT_TRUE(buffer_holds(small, 4));
	EXPECT_EQ(0, gpumem_buffer_flags(small));

	list[1].buffer = self->buffer;
	EXPECT_FAILS(EINVAL, "twice", gpumem_rebind(list, 2, 0));
	close(list[0].fd);
	close(list[1].fd);
	EXPECT_DONE(gpumem_detach(small));
}

struct reader {
	struct gpumem_buffer *buffer;
	_Atomic bool stop;
	_Atomic unsigned int seen;
};

/* Each use sees one version whole: its size says which. */
static void *read_on(void *data)
{
	struct reader *reader = data;

	while (!reader->stop) {
		int use = use_begin(reader->buffer);
		uint64_t size = gpumem_buffer_size(reader->buffer);
		unsigned int version = size == SIZE ? 1 : size > SIZE ? 2 : 3;

		EXPECT_TRUE(buffer_holds(reader->buffer, version));
		reader->seen = version;
		EXPECT_DONE(gpumem_use_end(use));
	}
	return NULL;
}

TEST_F(rebind, comes_between_the_uses_of_busy_threads)
{
	struct reader reader = { .buffer = self->buffer };
	pthread_t threads[3];

	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, read_on, &reader));
	for (unsigned int version = 2; version <= 3; version++) {
		ASSERT_TRUE(EVENTUALLY(reader.seen == version - 1));
		EXPECT_DONE(rebind(self->buffer, th_format("dev0/v%u", version), 8));
	}
	EXPECT_TRUE(EVENTUALLY(reader.seen == 3));
	reader.stop = true;
	for (size_t i = 0; i < ARRAY_SIZE(threads); i++)
		pthread_join(threads[i], NULL);
}

static void *read_last_byte(void *data)
{
	struct reader *reader = data;

	while (!reader->stop) {
		int use = use_begin(reader->buffer);
		uint64_t size = gpumem_buffer_size(reader->buffer);
		char byte;

		ASSERT_DONE(gpumem_read(reader->buffer, size - 1, &byte, 1));
		EXPECT_EQ(size == MIB(60) ? 1 : 2, byte);
		reader->seen = byte;
		EXPECT_DONE(gpumem_use_end(use));
		usleep(1000);
	}
	return NULL;
}

static void make_ending_in(const char *path, off_t size, char byte)
{
	int fd = file_open(path, O_RDWR | O_CREAT);

	ASSERT_EQ(1, pwrite(fd, &byte, 1, size - 1));
	close(fd);
}

CLIENT_TEST(sixty_megabytes_are_replaced_on_a_device_of_100_while_served, "size=100M")
{
	struct reader reader = { 0 };
	pthread_t thread;

	make_ending_in("dev0/policy", MIB(60), 1);
	reader.buffer = attach("dev0/policy", GPUMEM_SWAPPABLE);
	ASSERT_EQ(0, pthread_create(&thread, NULL, read_last_byte, &reader));
	ASSERT_TRUE(EVENTUALLY(reader.seen == 1));
	make_ending_in("dev0/next", MIB(60) + 8, 2);
	ASSERT_OK(rename("dev0/next", "dev0/policy"));
	EXPECT_DONE(rebind(reader.buffer, "dev0/policy", -8));
	EXPECT_TRUE(EVENTUALLY(reader.seen == 2));
	reader.stop = true;
	pthread_join(thread, NULL);
	EXPECT_TRUE(EVENTUALLY(mount_stat(0, "files") == 1));
	EXPECT_DONE(gpumem_detach(reader.buffer));
}

TEST_HARNESS_MAIN
