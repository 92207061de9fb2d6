// SPDX-License-Identifier: Apache-2.0
/*
 * File I/O beside tmpfs and, if $VRAMFS names its executable, vramfs. The filesystems take turns
 * at each workload, so that a slow spell of the machine falls on all of them.
 *
 * Usage: io [-n ROUNDS] [-o MOUNT-OPTIONS] [-w WORKLOAD-PATTERN]
 */
#include <err.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "tests/bench/bench.h"
#include "tests/bench/mount.h"
#include "tests/harness.h"

#define PAGE 4096
#define BLOCK (1 << 20)
#define FILE_BLOCKS 1024
#define FILE_PAGES (FILE_BLOCKS * (BLOCK / PAGE))
#define CAPACITY "1280M"
#define RANDOM_OPERATIONS 20000
#define CREATIONS 5000
#define LISTED_FILES 10000
#define MAX_ROUNDS 99

enum {
	GPUMEMFS,
	VRAMFS,
	TMPFS,
	FILESYSTEMS
};

struct workload {
	const char *name, *unit;
	double (*run)(int dir); /* returns a rate: more is better */
	double targets[FILESYSTEMS]; /* the least ratio to each rival; 0 for none */
	double medians[FILESYSTEMS]; /* 0 until measured */
};

static uint64_t buffer[BLOCK / sizeof(uint64_t)] __attribute__((aligned(PAGE)));
static uint64_t seed = 1;

static int open_file(int dir, const char *name, int flags)
{
	int fd = openat(dir, name, flags, 0644);

	if (fd < 0)
		err(EXIT_FAILURE, "open %s", name);
	return fd;
}

static void remove_file(int dir, const char *name)
{
	if (unlinkat(dir, name, 0))
		err(EXIT_FAILURE, "unlink %s", name);
}

/* Every page of the file starts with its own offset, so that reads can be checked. */
static void transfer(int fd, bool writes, uint64_t offset, size_t size)
{
	for (size_t at = 0; writes && at < size; at += PAGE)
		buffer[at / sizeof(*buffer)] = offset + at;
	if ((writes ? pwrite(fd, buffer, size, offset) : pread(fd, buffer, size, offset)) !=
	    (ssize_t)size)
		err(EXIT_FAILURE, "short %s", writes ? "write" : "read");
	for (size_t at = 0; !writes && at < size; at += PAGE)
		if (buffer[at / sizeof(*buffer)] != offset + at)
			errx(EXIT_FAILURE, "read the wrong data");
}

/* Return: transfers a second, from open to close, with an fsync after writing. */
static double timed_transfers(int dir, int flags, size_t size, int count)
{
	bool writes = (flags & O_ACCMODE) != O_RDONLY;
	double start = bench_now();
	int fd = open_file(dir, "big", flags);

	for (int i = 0; i < count; i++)
		transfer(fd, writes,
			 size * (size == PAGE ? th_random(&seed) % FILE_PAGES : (size_t)i), size);
	if ((writes && fsync(fd)) || close(fd))
		err(EXIT_FAILURE, "fsync or close");
	return count / (bench_now() - start);
}

static double first_file(int dir)
{
	return timed_transfers(dir, O_WRONLY | O_CREAT | O_EXCL, BLOCK, FILE_BLOCKS);
}

static double new_file(int dir)
{
	remove_file(dir, "big");
	return first_file(dir);
}

static double overwrite(int dir)
{
	return timed_transfers(dir, O_WRONLY, BLOCK, FILE_BLOCKS);
}

static double read_through(int dir)
{
	return timed_transfers(dir, O_RDONLY, BLOCK, FILE_BLOCKS);
}

static double random_read(int dir)
{
	return timed_transfers(dir, O_RDONLY, PAGE, RANDOM_OPERATIONS);
}

static double random_write(int dir)
{
	return timed_transfers(dir, O_WRONLY, PAGE, RANDOM_OPERATIONS);
}

static const char *file_name(int number)
{
	static char name[16];

	snprintf(name, sizeof(name), "f%d", number);
	return name;
}

static double create_and_unlink(int dir)
{
	double start = bench_now();

	for (int i = 0; i < CREATIONS; i++) {
		close(open_file(dir, file_name(i), O_WRONLY | O_CREAT | O_EXCL));
		remove_file(dir, file_name(i));
	}
	return CREATIONS / (bench_now() - start);
}

static void make_many(int dir)
{
	int many;

	if (mkdirat(dir, "many", 0755))
		return;
	many = open_file(dir, "many", O_DIRECTORY);
	for (int i = 0; i < LISTED_FILES; i++)
		close(open_file(many, file_name(i), O_WRONLY | O_CREAT | O_EXCL));
	close(many);
}

static double list_again(int dir)
{
	double start;

	make_many(dir);
	if (fchdir(dir))
		err(EXIT_FAILURE, "fchdir");
	start = bench_now();
	if (!bench_run((const char *[]){ "ls", "-l", "many", NULL }))
		errx(EXIT_FAILURE, "ls failed");
	return LISTED_FILES / (bench_now() - start);
}

/* Once the kernel's default of a second for cached names and attributes has passed. */
static double list_long(int dir)
{
	make_many(dir);
	usleep(1100000);
	return list_again(dir);
}

static struct workload workloads[] = {
	{ "new file, 1 MiB", "MiB/s", new_file, .targets = { [VRAMFS] = 1.5, [TMPFS] = 1 } },
	{ "overwrite, 1 MiB", "MiB/s", overwrite, .targets = { [VRAMFS] = 2.2, [TMPFS] = 0.45 } },
	{ "read, 1 MiB", "MiB/s", read_through, .targets = { [VRAMFS] = 3, [TMPFS] = 0.65 } },
	{ "random read, 4 KiB", "1/s", random_read, .targets = { [VRAMFS] = 1.8 } },
	{ "random write, 4 KiB", "1/s", random_write, .targets = { [VRAMFS] = 1.5 } },
	{ "create and unlink", "1/s", create_and_unlink, .targets = { [VRAMFS] = 1 } },
	{ "ls -l of 10,000", "files/s", list_long, .targets = { [VRAMFS] = 4, [TMPFS] = 1 } },
	{ "ls -l, back to back", "files/s", list_again, .targets = { [TMPFS] = 1 } },
	{ NULL },
};

static struct bench_mount mounts[FILESYSTEMS];
static const char *pattern = "*";
static int rounds = 5;

static double measure(double (*run)(int dir), const struct bench_mount *fs)
{
	int dir = open_file(AT_FDCWD, fs->dir, O_DIRECTORY | O_CLOEXEC);
	double rate = run(dir);

	close(dir);
	if (chdir("/"))
		err(EXIT_FAILURE, "chdir");
	return rate;
}

static void print_row(const char *name, const char *unit, const double rates[FILESYSTEMS])
{
	printf("%-22s %-8s", name, unit);
	for (int fs = 0; fs < FILESYSTEMS; fs++)
		if (mounts[fs].name)
			printf(" %10.0f", rates[fs]);
	putchar('\n');
	fflush(stdout);
}

static void run_cold(void)
{
	double rates[FILESYSTEMS] = { 0 };

	printf("%-31s", "");
	for (int fs = 0; fs < FILESYSTEMS; fs++) {
		if (!mounts[fs].name)
			continue;
		printf(" %10s", mounts[fs].name);
		rates[fs] = measure(first_file, &mounts[fs]);
	}
	putchar('\n');
	print_row("first file (one run)", "MiB/s", rates);
}

static void run_workload(struct workload *workload)
{
	double samples[FILESYSTEMS][MAX_ROUNDS] = { 0 };

	for (int round = 0; round < rounds; round++)
		for (int fs = 0; fs < FILESYSTEMS; fs++)
			if (mounts[fs].name)
				samples[fs][round] = measure(workload->run, &mounts[fs]);
	for (int fs = 0; fs < FILESYSTEMS; fs++)
		workload->medians[fs] = bench_median(samples[fs], rounds);
	print_row(workload->name, workload->unit, workload->medians);
}

static bool judge(const struct workload *workload)
{
	const double *medians = workload->medians;
	bool met = true;
	char what[64];

	for (int fs = 0; fs < FILESYSTEMS; fs++) {
		if (!workload->targets[fs] || !medians[fs])
			continue;
		snprintf(what, sizeof(what), "%s / %s", workload->name, mounts[fs].name);
		met &= bench_verdict(what, medians[GPUMEMFS] / medians[fs], BENCH_AT_LEAST,
				     workload->targets[fs]);
	}
	return met;
}

static void mount_all(const char *extra_options)
{
	const char *vramfs = bench_setting("VRAMFS");
	struct utsname system;
	char options[1024];

	snprintf(options, sizeof(options), "size=" CAPACITY "%s%s", *extra_options ? "," : "",
		 extra_options);
	bench_mount_gpumemfs(&mounts[GPUMEMFS], options);
	bench_mount_tmpfs(&mounts[TMPFS], CAPACITY);
	if (vramfs)
		bench_mount_vramfs(&mounts[VRAMFS], vramfs, CAPACITY);
	else
		puts("vramfs: skipped, since VRAMFS is not set");

	uname(&system);
	printf("Linux %s, %ld CPUs; medians of %d rounds\n", system.release,
	       sysconf(_SC_NPROCESSORS_ONLN), rounds);
}

int main(int argc, char **argv)
{
	const char *options = "";
	bool met = true;
	int option;

	while ((option = getopt(argc, argv, "n:o:w:")) != -1) {
		if (option == 'n')
			rounds = atoi(optarg);
		else if (option == 'o')
			options = optarg;
		else if (option == 'w')
			pattern = optarg;
		if (option == '?' || rounds < 1 || rounds > MAX_ROUNDS)
			errx(2,
			     "options: -n ROUNDS (1 to %d), -o MOUNT-OPTIONS, -w WORKLOAD-PATTERN",
			     MAX_ROUNDS);
	}
	for (size_t i = 0; i < sizeof(buffer) / sizeof(*buffer); i++)
		buffer[i] = th_random(&seed);

	mount_all(options);
	run_cold();
	for (struct workload *workload = workloads; workload->name; workload++)
		if (!fnmatch(pattern, workload->name, 0))
			run_workload(workload);
	for (const struct workload *workload = workloads; workload->name; workload++)
		met &= judge(workload);
	return !met;
}
