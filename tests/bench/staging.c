// SPDX-License-Identifier: Apache-2.0
/*
 * The daemon's anonymous resident memory, sampled every millisecond, while staging is filled in the
 * ways that leave the most gaps. What it had after a few large writes with nothing staged is
 * subtracted, which is mostly I/O buffers. Its records of the files are not.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/param.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "tests/bench/bench.h"
#include "tests/bench/mount.h"

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define SWAP_MIB 128
#define BOUND_MIB (1.1 * SWAP_MIB + 32)

static struct bench_mount fs;
static char process[32];
static _Atomic uint64_t peak_kib;
static atomic_bool done;

static uint64_t resident_kib(void)
{
	return bench_read_number(process, "status", "RssAnon:");
}

static void *sample(void *unused)
{
	for (; !done; usleep(1000)) {
		uint64_t kib = resident_kib();

		peak_kib = MAX(peak_kib, kib);
	}
	return unused;
}

static const char *path_of(int number)
{
	static char path[320];

	snprintf(path, sizeof(path), "%s/%d", fs.dir, number);
	return path;
}

/* Return: false if there was no room for all of it. */
static bool make(int number, size_t size)
{
	static char data[MIB];
	int fd = open(path_of(number), O_WRONLY | O_CREAT, 0600);
	ssize_t got = 1;

	memset(data, 'x', MIN(size, MIB));
	if (fd < 0)
		err(EXIT_FAILURE, "%s", path_of(number));
	if (size > 4 * MIB && ftruncate(fd, (off_t)size))
		got = -1;
	for (size_t at = 0; got > 0 && at < size; at += (size_t)got)
		got = write(fd, data, MIN(size - at, MIB));
	if (got < 0 && errno != ENOSPC)
		err(EXIT_FAILURE, "%s", path_of(number));
	close(fd);
	return got > 0;
}

static bool set_state(int number, const char *state)
{
	return !setxattr(path_of(number), "user.gpumem.state", state, strlen(state), 0);
}

/* Each size is too large for the gaps that those before it have left. */
static void thin_out(void)
{
	static const size_t sizes[] = { 32 * KIB, 256 * KIB, 1900 * KIB, 4 * MIB };
	static const int keep[] = { 8, 7, 4, 1 };
	int count = 0;

	for (int round = 0; round < 4; round++) {
		int first = count;

		while (make(count++, sizes[round]))
			;
		for (int i = first; i < count; i++)
			if (i % keep[round] && unlink(path_of(i)))
				err(EXIT_FAILURE, "%s", path_of(i));
	}
}

/* Each piece keeps just over half of itself. */
static void truncate_pieces(void)
{
	for (int i = 0; make(i, 32 * MIB) && set_state(i, "swapped"); i++)
		if (truncate(path_of(i), 18 * MIB))
			err(EXIT_FAILURE, "%s", path_of(i));
}

static void exchange(void)
{
	int count = 0;

	while (make(count, (size_t)(count % 3 * 22 + 6) * MIB))
		count++;
	for (int i = 0; i < 2 * count; i++)
		if (!set_state(i % count, "resident"))
			err(EXIT_FAILURE, "bringing in %s", path_of(i % count));
}

static bool measure(const char *what, const char *options, void (*pattern)(void), double bound)
{
	char all[64];
	pthread_t sampler;
	uint64_t base;

	snprintf(all, sizeof(all), "swap=%dM,%s", SWAP_MIB, options);
	bench_mount_gpumemfs(&fs, all);
	snprintf(process, sizeof(process), "/proc/%d", fs.daemon);
	for (int i = 0; i < 4; i++)
		make(-1, 8 * MIB);
	unlink(path_of(-1));
	base = resident_kib() -
	       MIN(resident_kib(), bench_read_number(fs.top, "sys/dev0/stats", "host_bytes") / KIB);
	peak_kib = base;
	done = false;
	if (pthread_create(&sampler, NULL, sample, NULL))
		errx(EXIT_FAILURE, "cannot start a thread");
	pattern();
	done = true;
	pthread_join(sampler, NULL);
	bench_unmount(&fs);
	return bench_verdict(what, (double)(peak_kib - base) / KIB, BENCH_AT_MOST, bound);
}

int main(void)
{
	bool met = measure("thinned small files, MiB", "size=8M", thin_out, BOUND_MIB);

	met &= measure("the same in warm staging, MiB", "size=8M,swap_warm=128M", thin_out,
		       BOUND_MIB);
	met &= measure("truncated pieces, MiB", "size=512M", truncate_pieces, BOUND_MIB);
	met &= measure("exchanging pieces of up to 16 MiB, MiB", "size=256M", exchange,
		       BOUND_MIB + 2 * 16);
	return !met;
}
