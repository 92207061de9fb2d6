// SPDX-License-Identifier: Apache-2.0
/* Allocating by ioctl, and what a listing of many allocations costs its reader and others. */
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "include/gpumem_ioctl.h"
#include "tests/bench/bench.h"
#include "tests/bench/mount.h"

#define ROUNDS 5000
#define FILES 100000

struct listing {
	int fd;
	size_t lines;
	double seconds;
	atomic_bool done;
};

static int open_in(const struct bench_mount *fs, const char *name, int flags)
{
	char path[sizeof(fs->top) + 32];
	int fd;

	snprintf(path, sizeof(path), "%s/%s", fs->top, name);
	fd = open(path, flags);
	if (fd < 0)
		err(EXIT_FAILURE, "%s", path);
	return fd;
}

static uint64_t allocate(int ctl, uint64_t size)
{
	struct gpumem_ioc_alloc alloc = { .count = 1, .size = size };

	if (ioctl(ctl, GPUMEM_IOC_ALLOC, &alloc))
		err(EXIT_FAILURE, "GPUMEM_IOC_ALLOC");
	return alloc.handle;
}

static double pair_seconds(int ctl, uint64_t size)
{
	double start = bench_now();
	struct gpumem_ioc_file file = { .handle = allocate(ctl, size) };

	if (ioctl(ctl, GPUMEM_IOC_RELEASE, &file))
		err(EXIT_FAILURE, "GPUMEM_IOC_RELEASE");
	return bench_now() - start;
}

static bool time_pairs(int ctl, const char *what, uint64_t size)
{
	static double samples[ROUNDS];

	for (size_t i = 0; i < ROUNDS; i++)
		samples[i] = pair_seconds(ctl, size);
	return bench_verdict(what, 1e6 * bench_median(samples, ROUNDS), BENCH_AT_MOST, 100);
}

static void *list(void *context)
{
	static char text[128 << 10];
	struct listing *listing = context;
	double start = bench_now();
	ssize_t size;

	while ((size = read(listing->fd, text, sizeof(text))) > 0)
		for (ssize_t i = 0; i < size; i++)
			listing->lines += text[i] == '\n';
	listing->seconds = bench_now() - start;
	listing->done = true;
	return NULL;
}

static bool time_listing(const struct bench_mount *fs, int ctl)
{
	struct listing listing = { .fd = open_in(fs, "sys/dev0/allocations", O_RDONLY) };
	double longest = 0;
	pthread_t thread;
	bool met;

	for (size_t i = 0; i < FILES; i++)
		allocate(ctl, 1024);
	if (pthread_create(&thread, NULL, list, &listing))
		errx(EXIT_FAILURE, "cannot start a thread");
	while (!listing.done) {
		double seconds = pair_seconds(ctl, 1024);

		longest = seconds > longest ? seconds : longest;
		usleep(500);
	}
	pthread_join(thread, NULL);
	close(listing.fd);
	if (listing.lines < FILES)
		errx(EXIT_FAILURE, "the listing has only %zu lines", listing.lines);

	met = bench_verdict("list 100,000 allocations: s", listing.seconds, BENCH_AT_MOST, 1);
	return bench_verdict("slowest allocate and release meanwhile: ms", 1e3 * longest,
			     BENCH_AT_MOST, 10) &&
	       met;
}

int main(void)
{
	static struct bench_mount fs;
	bool met;
	int ctl;

	bench_mount_gpumemfs(&fs, "size=1G");
	ctl = open_in(&fs, "sys/ctl", O_RDWR);
	met = time_pairs(ctl, "allocate and release 4 KiB, median: us", 4096);
	met &= time_pairs(ctl, "allocate and release 2 MiB, median: us", 2 << 20);
	met &= time_pairs(ctl, "allocate and release 64 MiB, median: us", 64 << 20);
	met &= time_listing(&fs, ctl);
	close(ctl);
	return !met;
}
