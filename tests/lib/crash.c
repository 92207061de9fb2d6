// SPDX-License-Identifier: Apache-2.0
/*
 * Each case makes some calls again and again on one mount. The first time, the daemon lives. Then
 * it is killed at its first write to the journal, at its second, and so on, and likewise at each
 * call of the driver. Every time the calls must succeed, and leave what they left the first time.
 */
#include <dirent.h>
#include <inttypes.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/xattr.h>

#include "include/gpumem_ioctl.h"
#include "tests/crash.h"
#include "tests/lib/client.h"

#define WORK "dev0/work"
#define A WORK "/a"
#define B WORK "/b"
#define C WORK "/c"
#define SMALL KIB(5)
#define LARGE (KIB(600) + 7) /* several extents */
#define OPTIONS "supervise,max_crashes=1000000,"
#define SECONDS 600

/** struct scene - @before and @after run with the daemon safe. The folder is emptied afterwards. */
struct scene {
	void (*before)(void), (*act)(void), (*after)(void);
};

static struct gpumem_buffer *bystander, *buffers[2];
static uint64_t free_names;
static int ctl, orphan, fd;

/* The model */

static void describe_file(const char *path, FILE *out)
{
	static char data[LARGE + KIB(64)];
	int file = file_open(path, O_RDONLY);
	ssize_t size = read(file, data, sizeof(data));
	uint64_t sum = 0;

	ASSERT_OK(size) TH_LOG("%s", path);
	for (ssize_t i = 0; i < size; i++)
		sum = sum * 31 + (unsigned char)data[i];
	fprintf(out, " %zd bytes, sum %" PRIx64 ", pins %s, names of %zd bytes", size, sum,
		attr_get(path, "pins"), listxattr(path, NULL, 0));
	close(file);
}

static int is_visible(const struct dirent *entry)
{
	return entry->d_name[0] != '.';
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static void describe(const char *path, FILE *out)
{
	struct dirent **entries = NULL;
	struct statx st;
	int count = 0;

	ASSERT_OK(statx(AT_FDCWD, path, AT_STATX_FORCE_SYNC | AT_SYMLINK_NOFOLLOW,
			STATX_BASIC_STATS, &st));
	fprintf(out, "%s: mode %o, %u links, size %llu", path, st.stx_mode, st.stx_nlink,
		st.stx_size);
	if (S_ISREG(st.stx_mode))
		describe_file(path, out);
	fputc('\n', out);
	if (S_ISDIR(st.stx_mode))
		ASSERT_OK(count = scandir(path, &entries, is_visible, alphasort));
	for (int i = 0; i < count; i++) {
		describe(th_format("%s/%s", path, entries[i]->d_name), out);
		free(entries[i]);
	}
	free(entries);
}

static const char *picture(void)
{
	char text[KIB(4)] = "";
	FILE *out = fmemopen(text, sizeof(text) - 1, "w");

	describe(WORK, out);
	fclose(out);
	return th_format("%s", text);
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static void empty(const char *path)
{
	struct dirent **entries;
	int count = scandir(path, &entries, is_visible, alphasort);

	ASSERT_OK(count);
	for (int i = 0; i < count; i++) {
		const char *below = th_format("%s/%s", path, entries[i]->d_name);

		if (entries[i]->d_type == DT_DIR)
			empty(below);
		ASSERT_OK(remove(below));
		free(entries[i]);
	}
	free(entries);
}

/* What has no part in the calls is as it was, and they have left no name, file or hold behind. */
static void check_the_rest(void)
{
	ASSERT_TRUE(buffer_holds(bystander, 7));
	ASSERT_TRUE(file_holds("dev0/bystander", SMALL, 7));
	ASSERT_TRUE(pattern_matches(orphan, 0, SMALL, 8));
	ASSERT_TRUE(file_holds("dev0/swapped", LARGE, 9));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "files") == 3));
	ASSERT_EQ(1, stat_of("dev0/bystander").attaches);
	ASSERT_TRUE(EVENTUALLY(file_statvfs(".").f_ffree == free_names));
}

/* Killing */

static void start(void)
{
	ASSERT_OK(setenv("GPUMEM_EMU_GRANULARITY", "262144", 1));
	server.daemon = "tests/fs/gpumemfs-crashing";
	client_start(th_on_gpu() ? OPTIONS "size=6M" : OPTIONS "size=1536K,headroom=0");

	bystander = attach_new("dev0/bystander", SMALL, 1, GPUMEM_WRITE);
	buffer_fill(bystander, 7);
	ASSERT_EQ(0, file_make("dev0/orphan", SMALL, 8));
	orphan = file_open("dev0/orphan", O_RDONLY);
	ASSERT_OK(unlink("dev0/orphan"));
	ASSERT_EQ(0, file_make("dev0/swapped", LARGE, 9));
	ASSERT_DONE(gpumem_evict("dev0/swapped"));
	ASSERT_OK(mkdir(WORK, 0755));
	ctl = file_open("sys/ctl", O_RDWR);
	ASSERT_OK(ioctl(ctl, GPUMEM_IOC_DIRECTORY, &(struct gpumem_ioc_directory){ 0 }));
	free_names = file_statvfs(".").f_ffree;
}

/* Return: whether the daemon was killed. @point: 0 for never. */
static bool play(const struct scene *scene, bool in_driver, int64_t point, const char **model)
{
	uint64_t injected = server.emu->injected;
	const char *seen;

	if (scene->before)
		scene->before();
	if (in_driver)
		th_crash_at_call(server.emu, (uint64_t)point);
	else
		th_crash_at_write(server.emu, (uint64_t)point);
	scene->act();
	gm_emu_heal(server.emu);

	seen = picture();
	*model = *model ?: seen;
	ASSERT_STREQ(*model, seen)
	TH_LOG("killed at %s %" PRId64, in_driver ? "driver call" : "journal point", point);
	if (scene->after)
		scene->after();
	empty(WORK);
	check_the_rest();
	return server.emu->injected != injected;
}

static void sweep(const struct scene *scene)
{
	const char *model = NULL;
	int64_t kills[2] = { 0 };

	start();
	play(scene, false, 0, &model);
	for (int in_driver = 0; in_driver <= !th_on_gpu(); in_driver++)
		for (int64_t point = 1; play(scene, in_driver, point, &model); point++)
			kills[in_driver]++;
	printf("# killed at %" PRId64 " points of the journal and %" PRId64 " driver calls\n",
	       kills[0], kills[1]);
	EXPECT_LT(0, kills[0]);
	EXPECT_LE(kills[0] + kills[1], mount_daemon_figure("restarts"));
	ASSERT_DONE(gpumem_detach(bystander));
	client_stop();
}

#define SCENE(name, ...)                               \
	TEST_TIMEOUT(name, SECONDS)                    \
	{                                              \
		sweep(&(struct scene){ __VA_ARGS__ }); \
	}

/* Names */

static void create(void)
{
	fd = file_open(A, O_RDWR | O_CREAT | O_EXCL);
	ASSERT_OK(close(fd));
	ASSERT_OK(mkdir(B, 0750));
	ASSERT_OK(symlink("a", C));
	ASSERT_OK(link(A, B "/link"));
	ASSERT_OK(setxattr(A, "user.x", "1", 1, XATTR_CREATE));
	ASSERT_OK(setxattr(A, "user.y", "1", 1, XATTR_CREATE));
	ASSERT_OK(removexattr(A, "user.x"));
	ASSERT_EQ(3, dir_count(WORK));
}

static void check_created(void)
{
	ASSERT_EQ(2, file_stat(A).st_nlink);
	ASSERT_EQ(1, getxattr(C, "user.y", NULL, 0));
}

SCENE(creating, .act = create, .after = check_created)

static void make_three(void)
{
	ASSERT_EQ(0, file_make(A, SMALL, 1));
	ASSERT_EQ(0, file_make(B, SMALL, 2));
	ASSERT_EQ(0, file_make(C, SMALL, 3));
}

static void shuffle(void)
{
	ASSERT_OK(renameat2(AT_FDCWD, A, AT_FDCWD, B, RENAME_EXCHANGE));
	ASSERT_OK(rename(B, C));
	ASSERT_OK(renameat2(AT_FDCWD, A, AT_FDCWD, B, RENAME_NOREPLACE));
}

static void check_shuffled(void)
{
	ASSERT_TRUE(file_holds(B, SMALL, 2) && file_holds(C, SMALL, 1) && dir_count(WORK) == 2);
}

SCENE(renaming, make_three, shuffle, check_shuffled)

static void make_large(void)
{
	ASSERT_EQ(0, file_make(A, LARGE, 1));
}

static void make_victims(void)
{
	make_large();
	ASSERT_EQ(0, file_make(B, SMALL, 2));
	fd = file_open(B, O_RDONLY);
	ASSERT_OK(mkdir(C, 0755));
}

static void delete_all(void)
{
	ASSERT_OK(unlink(A));
	ASSERT_OK(unlink(B));
	ASSERT_OK(rmdir(C));
	ASSERT_TRUE(pattern_matches(fd, 0, SMALL, 2));
	ASSERT_OK(close(fd));
	ASSERT_TRUE(EVENTUALLY(mount_stat(0, "files") == 3));
}

SCENE(deleting, make_victims, .act = delete_all)

/* Contents */

static void open_small(void)
{
	ASSERT_EQ(0, file_make(A, SMALL, 1));
	fd = file_open(A, O_WRONLY | O_APPEND);
}

/* Either it is all there, or a call has said EIO. The caller then writes it again, as on a disk. */
static void append(void)
{
	int err = pattern_write(fd, SMALL, SMALL, 1) ?:
			  pattern_write(fd, 2 * SMALL, LARGE - 2 * SMALL, 1);

	err = close_after(fd, err);
	if (!err)
		return;
	ASSERT_EQ(EIO, err);
	fd = file_open(A, O_RDWR);
	ASSERT_TRUE(pattern_matches(fd, 0, SMALL, 1));
	ASSERT_EQ(0, close_after(fd, pattern_write(fd, SMALL, LARGE - SMALL, 1)));
}

static void check_large(void)
{
	ASSERT_TRUE(file_holds(A, LARGE, 1));
}

SCENE(writing, open_small, append, check_large)

static void cut_and_grow(void)
{
	ASSERT_OK(truncate(A, SMALL));
	ASSERT_OK(truncate(A, KIB(300)));
}

static void check_cut(void)
{
	fd = file_open(A, O_RDONLY);
	ASSERT_TRUE(pattern_matches(fd, 0, SMALL, 1));
	ASSERT_TRUE(pattern_matches(fd, SMALL, KIB(300) - SMALL, ZEROS));
	close(fd);
}

SCENE(truncating, make_large, cut_and_grow, check_cut)

/* Memory */

static void swap(void)
{
	ASSERT_DONE(gpumem_evict(A));
	ASSERT_STREQ("swapped", attr_get(A, "state"));
	ASSERT_EQ(0, attr_set(A, "pin", "1"));
	ASSERT_STREQ("resident", attr_get(A, "state"));
}

SCENE(swapping, make_large, swap, check_large)

static void make_holes(void)
{
	for (unsigned int i = 0; i < 6; i++)
		ASSERT_EQ(0, file_make(th_format(WORK "/%u", i), KIB(100), 1 + i));
	for (unsigned int i = 0; i < 6; i += 2)
		ASSERT_OK(unlink(th_format(WORK "/%u", i)));
}

static void compact(void)
{
	ASSERT_OK(ioctl(ctl, GPUMEM_IOC_COMPACT, &(struct gpumem_ioc_scope){ 0 }));
}

static void check_compacted(void)
{
	for (unsigned int i = 1; i < 6; i += 2)
		ASSERT_TRUE(file_holds(th_format(WORK "/%u", i), KIB(100), 1 + i));
}

SCENE(compacting, make_holes, compact, check_compacted)

static void use_temporary(void)
{
	struct gpumem_ioc_alloc alloc = { .count = 1, .size = SMALL };
	static struct gpumem_ioc_set set;

	ASSERT_OK(ioctl(ctl, GPUMEM_IOC_ALLOC, &alloc));
	set = (struct gpumem_ioc_set){ .count = 1, .members = { { .handle = alloc.handle } } };
	ASSERT_OK(ioctl(ctl, GPUMEM_IOC_PIN_SET, &set));
	ASSERT_OK(ioctl(ctl, GPUMEM_IOC_UNPIN_SET, &(struct gpumem_ioc_unset){ .set = set.set }));
	ASSERT_OK(ioctl(ctl, GPUMEM_IOC_RELEASE,
			&(struct gpumem_ioc_file){ .handle = alloc.handle }));
}

SCENE(temporaries, .act = use_temporary)

/* Clients */

static void make_small(void)
{
	ASSERT_EQ(0, file_make(A, SMALL, 1));
}

static void attach_and_detach(void)
{
	struct gpumem *other;

	ASSERT_DONE(gpumem_open(".", &other));
	ASSERT_DONE(gpumem_attach(other, A, GPUMEM_WRITE, buffers));
	ASSERT_TRUE(buffer_holds(*buffers, 1));
	buffer_fill(*buffers, 2);
	ASSERT_DONE(gpumem_release(buffers, 1));
	ASSERT_DONE(gpumem_acquire(buffers, 1, 0, 0));
	ASSERT_TRUE(buffer_holds(*buffers, 2));
	ASSERT_DONE(gpumem_detach(*buffers));
	gpumem_close(other);
}

static void check_written(void)
{
	ASSERT_TRUE(file_holds(A, SMALL, 2));
}

SCENE(attaching, make_small, attach_and_detach, check_written)

static volatile char *mapping;

static void map_and_attach(void)
{
	make_small();
	fd = file_open(A, O_RDWR);
	mapping = mmap(NULL, SMALL, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	ASSERT_NE(MAP_FAILED, mapping);
	buffers[0] = attach(A, GPUMEM_WRITE);
}

/* The page is read before the GPU and write() change it, and written back afterwards. */
static void write_three_ways(void)
{
	mapping[0] = 'm';
	ASSERT_DONE(gpumem_write(buffers[0], 1, "g", 1));
	ASSERT_EQ(0, attr_set(A, "share", "readers")); /* for a crash to come in between */
	mapping[2] = 'm';
	/* Either fails with EIO only if its bytes may have been lost. */
	while (msync((void *)mapping, SMALL, MS_SYNC) || pwrite(fd, "w", 1, 3) != 1 || fsync(fd)) {
		ASSERT_EQ(EIO, errno);
		ASSERT_DONE(gpumem_write(buffers[0], 0, "m", 1));
		ASSERT_DONE(gpumem_write(buffers[0], 2, "m", 1));
	}
	ASSERT_OK(munmap((void *)mapping, SMALL));
	ASSERT_DONE(gpumem_detach(buffers[0]));
	ASSERT_OK(close(fd));
}

static void check_three_ways(void)
{
	ASSERT_EQ(0, strncmp("mgmw", text_read(A), 4));
}

SCENE(mapping, map_and_attach, write_three_ways, check_three_ways)

static void use(struct gpumem_buffer *buffer, unsigned int holds, unsigned int fill)
{
	int number = gpumem_use_begin(&buffer, 1, 0, -1);

	ASSERT_OK(number) TH_LOG("%s", gpumem_error());
	ASSERT_TRUE(buffer_holds(buffer, holds));
	buffer_fill(buffer, fill);
	ASSERT_DONE(gpumem_use_end(number));
}

/* The device has room for only one of them. */
static void make_rivals(void)
{
	size_t size = th_on_gpu() ? MIB(3) : LARGE;

	ASSERT_EQ(0, file_make(A, size, 1));
	ASSERT_EQ(0, file_make(B, size, 2));
	buffers[0] = attach(A, GPUMEM_WRITE | GPUMEM_SWAPPABLE);
	use(buffers[0], 1, 3);
}

static void take_turns(void)
{
	buffers[1] = attach(B, GPUMEM_WRITE | GPUMEM_SWAPPABLE);
	use(buffers[1], 2, 4);
	ASSERT_OK(unlink(B));
	ASSERT_EQ(-ESTALE, gpumem_use_begin(&buffers[1], 1, 0, -1));
	ASSERT_DONE(gpumem_detach(buffers[1]));
	use(buffers[0], 3, 5);
	ASSERT_DONE(gpumem_detach(buffers[0]));
}

SCENE(recalling, make_rivals, .act = take_turns)

TEST_HARNESS_MAIN
