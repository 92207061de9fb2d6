// SPDX-License-Identifier: Apache-2.0
/* Stores through a shared mapping undo nobody's writes. guest.sh runs it on Linux 6.1 too. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "tests/ipc/rig.h"

#define PATH "dev0/a"
#define PAGE ((off_t)getpagesize())
#define PAGES 80
#define WRITTEN 100 /* where in each page the writer puts its bytes */
#define STORED 2048

static volatile char *map(int fd, size_t size, int sharing)
{
	void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing, fd, 0);

	ASSERT_NE(MAP_FAILED, data);
	return data;
}

static void unmap(volatile char *data, size_t size)
{
	ASSERT_OK(msync((void *)data, size, MS_SYNC));
	ASSERT_OK(munmap((void *)data, size));
}

static char byte_at(int fd, off_t offset)
{
	char byte;

	ASSERT_EQ(1, pread(fd, &byte, 1, offset));
	return byte;
}

/* Return: a descriptor for a new file that is all 'A'. */
static int make_file(off_t size)
{
	int fd = file_open(PATH, O_RDWR | O_CREAT | O_TRUNC);
	char *data = memset(malloc(size), 'A', size);

	ASSERT_EQ(size, write(fd, data, size));
	free(data);
	return fd;
}

enum way {
	BY_PWRITE,
	BY_EARLIER_DESCRIPTOR,
	BY_O_DIRECT,
	BY_WHOLE_PAGE,
	BY_COPY,
	BY_PUNCHING,
	BY_REGROWING,
	WAYS
};

static struct {
	pthread_barrier_t start;
	volatile char *shared, *private;
	atomic_bool over;
	bool syncs;
} race;

/* The delays sweep the store across the time that the write takes. */
static void *store_to_each_page(void *unused)
{
	for (off_t i = 0; i < PAGES; i++) {
		pthread_barrier_wait(&race.start);
		for (volatile off_t spin = i * 7919 % 20000; spin; spin--)
			;
		if (i % 3 == 0)
			(void)race.private[i * PAGE];
		race.shared[i * PAGE + STORED] = 'M';
		if (race.syncs)
			ASSERT_OK(msync((char *)race.shared + i * PAGE, PAGE, MS_SYNC));
	}
	return unused;
}

/* Each open drops the file's cached pages. */
static void *keep_opening(void *unused)
{
	while (!race.over) {
		close(file_open(PATH, O_RDONLY));
		usleep(500);
	}
	return unused;
}

static void change_page(enum way way, int fd, int source, off_t start)
{
	static char page[KIB(64)];

	switch (way) {
	case BY_WHOLE_PAGE:
		memset(page, 'W', PAGE);
		page[STORED] = 'M';
		ASSERT_EQ(PAGE, pwrite(fd, page, PAGE, start));
		break;
	case BY_COPY:
		ASSERT_EQ(1, copy_file_range(source, &(off_t){ 0 }, fd, &(off_t){ start + WRITTEN },
					     1, 0));
		break;
	case BY_PUNCHING:
		ASSERT_OK(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start + WRITTEN,
				    1));
		break;
	case BY_REGROWING:
		ASSERT_OK(ftruncate(fd, PAGES * PAGE - 1));
		ASSERT_OK(ftruncate(fd, PAGES * PAGE));
		__attribute__((fallthrough));
	default:
		ASSERT_EQ(1, pwrite(fd, "W", 1, start + WRITTEN));
	}
}

static void run_race(enum way way, int source, bool is_disturbed)
{
	int earlier = (close(make_file(PAGES * PAGE)), file_open(PATH, O_WRONLY));
	int fd = file_open(PATH, O_RDWR), direct = file_open(PATH, O_RDWR | O_DIRECT);
	int writer = way == BY_EARLIER_DESCRIPTOR ? earlier : way == BY_O_DIRECT ? direct : fd;
	int lost_writes = 0, lost_stores = 0;
	pthread_t storer, opener;

	race.shared = map(fd, PAGES * PAGE, MAP_SHARED);
	race.private = map(fd, PAGES * PAGE, MAP_PRIVATE);
	race.syncs = is_disturbed;
	race.over = !is_disturbed;
	ASSERT_OK(madvise((void *)race.shared, PAGES * PAGE, MADV_RANDOM));
	pthread_barrier_init(&race.start, NULL, 2);
	ASSERT_EQ(0, pthread_create(&storer, NULL, store_to_each_page, NULL));
	ASSERT_EQ(0, pthread_create(&opener, NULL, keep_opening, NULL));
	for (off_t i = 0; i < PAGES; i++) {
		pthread_barrier_wait(&race.start);
		change_page(way, writer, source, i * PAGE);
	}
	pthread_join(storer, NULL);
	race.over = true;
	pthread_join(opener, NULL);
	pthread_barrier_destroy(&race.start);

	/* A page that is stale but clean does its harm only now. */
	for (off_t i = 0; i < PAGES; i++)
		race.shared[i * PAGE] = 'M';
	unmap(race.shared, PAGES * PAGE);
	unmap(race.private, PAGES * PAGE);
	for (off_t i = 0; i < PAGES; i++) {
		lost_writes +=
			byte_at(direct, i * PAGE + WRITTEN) != (way == BY_PUNCHING ? 0 : 'W');
		lost_stores += byte_at(direct, i * PAGE + STORED) != 'M';
	}
	EXPECT_EQ(0, lost_writes) TH_LOG("for way %d, disturbed: %d", way, is_disturbed);
	EXPECT_EQ(0, lost_stores) TH_LOG("for way %d, disturbed: %d", way, is_disturbed);
	close(earlier);
	close(direct);
	close(fd);
}

static void run_races(bool is_disturbed)
{
	int source = file_open("dev0/source", O_RDWR | O_CREAT);

	ASSERT_EQ(1, write(source, "W", 1));
	for (enum way way = 0; way < WAYS; way++)
		run_race(way, source, is_disturbed);
}

MOUNT_TEST(stores_race_with_every_kind_of_write, "size=32M")
{
	run_races(false);
}

MOUNT_TEST(and_with_opens_and_msync_on_one_thread, "size=32M,threads=1")
{
	run_races(true);
}

/*
 * A write that waits for room holds the race open. It begins @overlap bytes before the end of the
 * file, and ends with a whole page, or an old kernel would keep that page locked.
 */
static void store_during_a_write(off_t overlap, int flags)
{
	const off_t size = MIB(2) - 50, start = size - overlap;
	int fd = make_file(size), writer = file_open(PATH, O_WRONLY | flags);
	volatile char *shared = map(fd, MIB(2), MAP_SHARED);
	const off_t length = MIB(2) + PAGE - start;
	static char data[KIB(65)];
	pid_t child;

	ASSERT_EQ(0, file_make("dev0/hoard", MIB(2), 1));
	memset(data, 'W', sizeof(data));
	ASSERT_EQ('A', shared[size - 1]);
	child = IN_CHILD(pwrite(writer, data, length, start) != length);
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "waiters")));
	close(file_open(PATH, O_RDONLY));
	shared[size - 1000] = 'M';
	ASSERT_OK(unlink("dev0/hoard"));
	ASSERT_EQ(0, child_result(child));

	EXPECT_EQ('W', shared[start]);
	shared[size - 999] = 'N';
	shared[start + 1] = 'A';
	unmap(shared, MIB(2));
	close(fd);
	fd = file_open(PATH, O_RDONLY);
	EXPECT_EQ('M', byte_at(fd, size - 1000));
	EXPECT_EQ('N', byte_at(fd, size - 999));
	EXPECT_EQ('A', byte_at(fd, start + 1));
	for (off_t at = start + 2; at < MIB(2); at += 11)
		EXPECT_EQ('W', byte_at(fd, at));
}

MOUNT_TEST(a_store_during_an_overwrite, "size=4M,swap=0,wait=3600")
{
	store_during_a_write(100, 0);
}

MOUNT_TEST(a_store_during_an_append, "size=4M,swap=0,wait=3600")
{
	store_during_a_write(0, 0);
}

MOUNT_TEST(a_store_during_a_direct_write, "size=4M,swap=0,wait=3600")
{
	store_during_a_write(100, O_DIRECT);
}

/* An old kernel keeps the last page locked during this write, so the daemon must not drop it. */
MOUNT_TEST(an_append_to_a_page_that_was_read_and_dropped, "size=4M")
{
	int fd = make_file(100);
	volatile char *shared = map(fd, PAGE, MAP_SHARED);

	for (off_t end = 100; end < 104; end++) {
		close(file_open(PATH, O_RDONLY));
		ASSERT_EQ('A', shared[0]);
		if (end % 2)
			close(file_open(PATH, O_RDONLY));
		ASSERT_EQ(1, pwrite(fd, "W", 1, end));
		shared[1] = 'M';
	}
	unmap(shared, PAGE);
	EXPECT_STREQ("AWWWW", text_read(PATH) + 99);
}

MOUNT_TEST(copies_stay_on_the_gpu_only_if_no_store_is_at_risk, "size=32M")
{
	const struct gm_emu_control *emu = mount_emulator(mount);
	int fd = make_file(MIB(8)), source;
	uint64_t local;

	ASSERT_EQ(0, file_make("dev0/source", MIB(4), 1));
	source = file_open("dev0/source", O_RDONLY);
	ASSERT_EQ(MIB(2), copy_file_range(source, &(off_t){ 3 }, fd, &(off_t){ 3 }, MIB(2), 0));
	ASSERT_OK(fsync(fd));
	EXPECT_LE(MIB(2), emu->devices[0].copied[GM_EMU_DOWNLOAD]);

	ASSERT_EQ('A', map(fd, PAGE, MAP_SHARED)[0]);
	local = emu->devices[0].copied[GM_EMU_LOCAL];
	ASSERT_EQ(MIB(2),
		  copy_file_range(source, &(off_t){ MIB(2) }, fd, &(off_t){ MIB(2) }, MIB(2), 0));
	ASSERT_OK(fsync(fd));
	EXPECT_LE(local + MIB(2), emu->devices[0].copied[GM_EMU_LOCAL]);
	EXPECT_TRUE(pattern_matches(fd, 3, MIB(4) - 3, 1));
}

/* Attach the file for writing. The emulator's first extent, a memory file, stands in for the GPU.
 */
static int attach_extent(int wire, uint64_t *id)
{
	int extent;

	*id = wire_attach(wire, PATH, true);
	wire_send(wire, (struct gm_wire_request){ .op = GM_WIRE_EXPORT, .id = *id, .count = 1 },
		  NULL);
	ASSERT_EQ(1, wire_reply(wire, &extent).count);
	return extent;
}

MOUNT_TEST(stores_keep_what_the_gpu_wrote, "emu_devices=1,size=64M")
{
	int fd = make_file(MIB(2)), wire = wire_open(), extent;
	volatile char *shared = map(fd, MIB(2), MAP_SHARED);
	char seen[8] = "";
	uint64_t id;

	shared[0] = '0';
	extent = attach_extent(wire, &id);
	ASSERT_EQ('0', map(fd, PAGE, MAP_PRIVATE)[0]);
	ASSERT_EQ(1, pwrite(extent, "1", 1, 1));
	shared[2] = '2';
	shared[3] = 'x';
	ASSERT_OK(msync((void *)shared, PAGE, MS_SYNC));
	ASSERT_EQ(7, pread(extent, seen, 7, 0));
	EXPECT_STREQ("012xAAA", seen);

	/* Neither a store nor a write is written a second time. */
	ASSERT_EQ(2, pwrite(fd, "x5", 2, 4));
	ASSERT_EQ('5', shared[5]);
	ASSERT_EQ(2, pwrite(extent, "34", 2, 3));
	shared[6] = '6';
	ASSERT_EQ(0, WIRE(wire, RELEASE, .id = id).error);
	ASSERT_EQ(7, pread(fd, seen, 7, 0));
	EXPECT_STREQ("0123456", seen);
	EXPECT_MEMEQ("0123456", (const char *)shared, 7);
}

MOUNT_TEST(a_page_that_was_written_whole_keeps_it_too, "emu_devices=1,size=64M")
{
	int fd = make_file(MIB(2)), wire = wire_open(), extent;
	volatile char *shared = map(fd, MIB(2), MAP_SHARED);
	uint64_t id;

	extent = attach_extent(wire, &id);
	ASSERT_EQ(0, pattern_write(fd, 0, PAGE, ZEROS));
	shared[0] = 'M';
	ASSERT_EQ(1, pwrite(extent, "G", 1, 1));
	ASSERT_EQ(0, WIRE(wire, RELEASE, .id = id).error);
	EXPECT_EQ('M', byte_at(fd, 0));
	EXPECT_EQ('G', byte_at(fd, 1));
}

/* The file is larger than a user's snapshots may be, so the oldest pages have to go. */
TEST(snapshots_are_bounded)
{
	const off_t size = MIB(96), step = KIB(256);
	struct mount mount = { .fast = true };
	volatile char *shared;
	int fd, wire, extent;
	uint64_t id, before;

	mount_start(&mount, "emu_devices=1,size=128M");
	fd = file_open(PATH, O_RDWR | O_CREAT);
	ASSERT_OK(ftruncate(fd, size));
	shared = map(fd, size, MAP_SHARED);
	extent = attach_extent(wire = wire_open(), &id);
	before = mount_daemon_status(&mount, "RssAnon:");
	shared[0] = 'M';
	ASSERT_EQ(1, pwrite(extent, "G", 1, 1));
	for (off_t at = 0; at < size; at += KIB(64))
		shared[at] = 'M';
	if (!getenv("GPUMEM_TEST_SANITIZER") || !*getenv("GPUMEM_TEST_SANITIZER"))
		EXPECT_GT(before + KIB(70), mount_daemon_status(&mount, "RssAnon:"));
	ASSERT_EQ(0, WIRE(wire, RELEASE, .id = id).error);
	EXPECT_EQ('G', byte_at(fd, 1));
	for (off_t at = 0; at < size; at += step)
		ASSERT_EQ('M', byte_at(fd, at));
	mount_stop(&mount);
}

TEST_HARNESS_MAIN
