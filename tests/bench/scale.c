// SPDX-License-Identifier: Apache-2.0
/*
 * What an operation costs among a million files, against its cost among 100,000. Each mount has
 * them all in one directory, and the two take turns, so that both meet the same disturbances.
 * On a busy machine, SCALE_CPU=1 counts the CPU time of caller and daemon in place of the clock's.
 */
#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "include/gpumem_ioctl.h"
#include "tests/bench/bench.h"
#include "tests/bench/mount.h"
#include "tests/harness.h"

#define FILE_SIZE 256
#define MAKERS 4
#define ROUNDS 31
#define BATCH 200
#define TARGET 1.5
#define PATH_SIZE 320
/* The odd bytes are room that no file fits, which reclaim must not search every file for. */
#define OPTIONS "size=1G,swap=6291556"

#define MUST(condition)                                      \
	do {                                                 \
		if (!(condition))                            \
			err(EXIT_FAILURE, "%s", #condition); \
	} while (0)

struct side {
	struct bench_mount fs;
	unsigned int files;
	unsigned int added, removed; /* of those that are numbered from @files on */
	uint64_t random;
	int ctl, allocations;
	DIR *listing;
	char path[PATH_SIZE];
};

static const char *path_of(struct side *side, unsigned int number)
{
	snprintf(side->path, sizeof(side->path), "%s/file-%07u", side->fs.dir, number);
	return side->path;
}

static const char *any_path(struct side *side)
{
	return path_of(side, th_random(&side->random) % side->files);
}

static const char *sys_path(struct side *side, const char *name)
{
	snprintf(side->path, sizeof(side->path), "%s/sys/%s", side->fs.top, name);
	return side->path;
}

/* Return: whether it had room. */
static bool write_file(const char *path, int flags)
{
	static const char data[FILE_SIZE] = "data";
	int fd = open(path, O_WRONLY | flags, 0644);
	ssize_t written;

	MUST(fd >= 0);
	written = write(fd, data, sizeof(data));
	MUST((written == sizeof(data) || errno == ENOSPC) && !close(fd));
	return written > 0;
}

static void do_create(struct side *side)
{
	MUST(write_file(path_of(side, side->files + side->added++), O_CREAT | O_EXCL));
}

static void do_unlink(struct side *side)
{
	MUST(!unlink(path_of(side, side->files + side->removed++)));
}

/* The kernel would otherwise answer from its cache. */
static void do_stat(struct side *side)
{
	struct statx st;

	MUST(!statx(AT_FDCWD, any_path(side), AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &st));
}

static void do_miss(struct side *side)
{
	any_path(side);
	side->path[strlen(side->path) - 1] = 'x';
	MUST(access(side->path, F_OK) && errno == ENOENT);
}

static void do_open(struct side *side)
{
	MUST(!close(open(any_path(side), O_RDONLY)));
}

static void read_file(const char *path)
{
	int fd = open(path, O_RDONLY);
	char data[FILE_SIZE];

	MUST(read(fd, data, sizeof(data)) == sizeof(data) && !close(fd));
}

static void do_read(struct side *side)
{
	read_file(any_path(side));
}

static void do_overwrite(struct side *side)
{
	MUST(write_file(any_path(side), 0));
}

static void do_rename(struct side *side)
{
	char other[PATH_SIZE + 1];

	snprintf(other, sizeof(other), "%s~", any_path(side));
	MUST(!rename(side->path, other) && !rename(other, side->path));
}

static void do_getxattr(struct side *side)
{
	char value[32];

	MUST(getxattr(any_path(side), "user.gpumem.state", value, sizeof(value)) > 0);
}

static void do_swap(struct side *side)
{
	MUST(!setxattr(any_path(side), "user.gpumem.state", "swapped", strlen("swapped"), 0));
	MUST(!setxattr(side->path, "user.gpumem.state", "resident", strlen("resident"), 0));
}

static void do_statfs(struct side *side)
{
	struct statvfs st;

	MUST(!statvfs(side->fs.dir, &st));
}

static void do_stats(struct side *side)
{
	read_file(sys_path(side, "dev0/stats"));
}

static void do_list(struct side *side)
{
	for (int i = 0; i < 10; i++)
		MUST(readdir(side->listing));
}

static void do_allocations(struct side *side)
{
	char lines[2048];

	MUST(read(side->allocations, lines, sizeof(lines)) > 0);
}

static void do_temporary(struct side *side)
{
	struct gpumem_ioc_alloc alloc = { .count = 1, .size = FILE_SIZE };

	MUST(!ioctl(side->ctl, GPUMEM_IOC_ALLOC, &alloc));
	MUST(!ioctl(side->ctl, GPUMEM_IOC_RELEASE,
		    &(struct gpumem_ioc_file){ .handle = alloc.handle }));
}

static void do_refusal(struct side *side)
{
	MUST(!write_file(path_of(side, side->files + side->added), O_CREAT));
}

static double seconds_on(clockid_t clock)
{
	struct timespec time;

	MUST(!clock_gettime(clock, &time));
	return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static double spent(const struct side *side)
{
	clockid_t daemon;

	if (!bench_setting("SCALE_CPU"))
		return bench_now();
	MUST(!clock_getcpuclockid(side->fs.daemon, &daemon));
	return seconds_on(daemon) + seconds_on(CLOCK_PROCESS_CPUTIME_ID);
}

static double time_batch(struct side *side, void (*operation)(struct side *side))
{
	double began = spent(side);

	for (int i = 0; i < BATCH; i++)
		operation(side);
	return (spent(side) - began) / BATCH * 1e6;
}

static bool compare(struct side sides[2], const char *name, void (*operation)(struct side *side))
{
	double times[2][ROUNDS], ratios[ROUNDS];
	char what[128];

	for (int round = 0; round < ROUNDS; round++) {
		for (int turn = round; turn < round + 2; turn++)
			times[turn % 2][round] = time_batch(&sides[turn % 2], operation);
		ratios[round] = times[1][round] / times[0][round];
	}
	snprintf(what, sizeof(what), "%-27s %6.1f us / %6.1f us", name,
		 bench_median(times[1], ROUNDS), bench_median(times[0], ROUNDS));
	return bench_verdict(what, bench_median(ratios, ROUNDS), BENCH_AT_MOST, TARGET);
}

struct maker {
	struct side side;
	unsigned int first;
	pthread_t thread;
};

static void *make_share(void *context)
{
	struct maker *maker = context;

	for (unsigned int i = maker->first; i < maker->side.files; i += MAKERS)
		MUST(write_file(path_of(&maker->side, i), O_CREAT | O_EXCL));
	return NULL;
}

static void populate(struct side *side)
{
	struct maker makers[MAKERS];

	bench_mount_gpumemfs(&side->fs, OPTIONS);
	for (unsigned int i = 0; i < MAKERS; i++) {
		makers[i] = (struct maker){ .side = *side, .first = i };
		MUST(!pthread_create(&makers[i].thread, NULL, make_share, &makers[i]));
	}
	for (unsigned int i = 0; i < MAKERS; i++)
		pthread_join(makers[i].thread, NULL);
	MUST(bench_read_number(side->fs.top, "sys/dev0/stats", "files") == side->files);
	MUST((side->ctl = open(sys_path(side, "ctl"), O_RDWR | O_CLOEXEC)) >= 0);
	MUST((side->allocations = open(sys_path(side, "dev0/allocations"), O_CLOEXEC)) >= 0);
	MUST((side->listing = opendir(side->fs.dir)));
}

/* The kernel may have dropped the older mount's names, which would flatter the other. */
static void cache_names(const struct side *side)
{
	while (readdir(side->listing))
		continue;
	rewinddir(side->listing);
}

static uint64_t figure(const struct side *side, const char *key)
{
	return bench_read_number(side->fs.top, "sys/dev0/stats", key);
}

/* Lower the limit to what is in use, so that each new file evicts another. */
static void fill_device(struct side *side)
{
	int limit = open(sys_path(side, "dev0/limit"), O_WRONLY);

	MUST(dprintf(limit, "%ju", (uintmax_t)figure(side, "used_bytes")) > 0 && !close(limit));
	for (uint64_t swapped = figure(side, "swapped_bytes");
	     figure(side, "swapped_bytes") == swapped;)
		do_create(side);
}

static void fill_staging(struct side *side)
{
	while (write_file(path_of(side, side->files + side->added), O_CREAT))
		side->added++;
}

/* Where the scheduler puts a daemon changes a request's cost more than any number of files does. */
static void keep_to_one_cpu(void)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(sched_getcpu(), &cpus);
	MUST(!sched_setaffinity(0, sizeof(cpus), &cpus));
}

int main(void)
{
	static const struct {
		const char *name;
		void (*prepare)(struct side *side), (*run)(struct side *side);
	} operations[] = {
		{ "create and write", NULL, do_create },
		{ "unlink", NULL, do_unlink },
		{ "stat", NULL, do_stat },
		{ "look up a missing name", NULL, do_miss },
		{ "open and close", NULL, do_open },
		{ "open and read", NULL, do_read },
		{ "open and overwrite", NULL, do_overwrite },
		{ "rename, and back", NULL, do_rename },
		{ "getxattr", NULL, do_getxattr },
		{ "swap out, and in", NULL, do_swap },
		{ "statfs", NULL, do_statfs },
		{ "read stats", NULL, do_stats },
		{ "list 10 names", NULL, do_list },
		{ "read 2 KiB of allocations", NULL, do_allocations },
		{ "make and free a temporary", NULL, do_temporary },
		{ "create on a full device", fill_device, do_create },
		{ "be refused for lack of room", fill_staging, do_refusal },
	};
	static struct side sides[] = { { .files = 100000 }, { .files = 1000000 } };
	bool met = true;

	keep_to_one_cpu();
	populate(&sides[0]);
	populate(&sides[1]);
	cache_names(&sides[1]);
	cache_names(&sides[0]);
	puts("among 1,000,000 files / among 100,000:");
	for (size_t i = 0; i < sizeof(operations) / sizeof(operations[0]); i++) {
		for (int side = 0; operations[i].prepare && side < 2; side++)
			operations[i].prepare(&sides[side]);
		met &= compare(sides, operations[i].name, operations[i].run);
		fflush(stdout);
	}
	return !met;
}
