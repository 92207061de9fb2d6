// SPDX-License-Identifier: Apache-2.0
/*
 * What supervision costs: two mounts, one with it, take turns at the same work. Then the time from
 * killing a daemon until its successor answers, with a thousand files and with a million.
 */
#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "tests/bench/bench.h"
#include "tests/bench/mount.h"

#define MIB ((size_t)1 << 20)
#define LARGE (256 * MIB)
#define SMALL_FILES 5000
#define ROUNDS 9
#define OPTIONS "size=1G,swap=1G,nr_inodes=2000000"

enum work {
	WRITE,
	READ,
	SWAP_OUT,
	SWAP_IN,
	CREATE,
	WORKS
};

static char data[MIB];

static const char *path_of(const struct bench_mount *fs, int number)
{
	static char path[320];

	snprintf(path, sizeof(path), "%s/%d", fs->dir, number);
	return path;
}

static void transfer(const char *path, size_t size, bool writes)
{
	int fd = open(path, writes ? O_WRONLY | O_CREAT : O_RDONLY, 0600);
	size_t step = size < MIB ? size : MIB;

	for (size_t at = 0; at < size; at += step)
		if ((writes ? write(fd, data, step) : read(fd, data, step)) != (ssize_t)step)
			err(EXIT_FAILURE, "%s", path);
	if (close(fd))
		err(EXIT_FAILURE, "%s", path);
}

static void create(const struct bench_mount *fs, int from, int to)
{
	for (int i = from; i < to; i++)
		transfer(path_of(fs, i), 256, true);
}

static double time_work(const struct bench_mount *fs, enum work work)
{
	const char *state = work == SWAP_OUT ? "swapped" : "resident";
	double began = bench_now();

	if (work == CREATE)
		create(fs, 0, SMALL_FILES);
	else if (work <= READ)
		transfer(path_of(fs, -1), LARGE, work == WRITE);
	else if (setxattr(path_of(fs, -1), "user.gpumem.state", state, strlen(state), 0))
		err(EXIT_FAILURE, "%s", state);
	return bench_now() - began;
}

static bool compare(const struct bench_mount *plain, const struct bench_mount *supervised)
{
	static const char *const names[WORKS] = {
		"large writes, over unsupervised",
		"large reads, over unsupervised",
		"swap-out, over unsupervised",
		"swap-in, over unsupervised",
		"creating small files, over unsupervised",
	};
	double ratios[WORKS][ROUNDS];
	bool met = true;

	for (int round = 0; round < ROUNDS; round++) {
		double seconds[2][WORKS] = { 0 };

		/* Both orders, since every second swap-out is a third slower on either mount. */
		for (int turn = 0; turn < 4; turn++) {
			int which = turn == 1 || turn == 2;
			const struct bench_mount *fs = which ? supervised : plain;

			for (enum work work = 0; work < WORKS; work++)
				seconds[which][work] += time_work(fs, work);
			for (int i = -1; i < SMALL_FILES; i++)
				unlink(path_of(fs, i));
		}
		for (enum work work = 0; work < WORKS; work++)
			ratios[work][round] = seconds[0][work] / seconds[1][work];
	}
	for (enum work work = 0; work < WORKS; work++)
		met &= bench_verdict(names[work], bench_median(ratios[work], ROUNDS),
				     BENCH_AT_LEAST, work == CREATE ? 0.85 : 0.95);
	return met;
}

static double restart_ms(const struct bench_mount *fs)
{
	double times[3];

	for (int i = 0; i < 3; i++) {
		uint64_t restarts = bench_read_number(fs->top, "sys/daemon", "restarts");
		pid_t daemon = (pid_t)bench_read_number(fs->top, "sys/daemon", "pid");
		double began;

		sleep(1); /* a daemon that dies young is restarted only after a pause */
		began = bench_now();
		if (daemon <= 0 || kill(daemon, SIGKILL))
			err(EXIT_FAILURE, "cannot kill the daemon");
		while (bench_read_number(fs->top, "sys/daemon", "restarts") == restarts)
			;
		times[i] = 1000 * (bench_now() - began);
	}
	return bench_median(times, 3);
}

int main(void)
{
	int many = (int)strtol(bench_setting("FILES") ?: "1000000", NULL, 10);
	struct bench_mount plain, supervised;
	double driver_ms = 0;
	char what[64];
	bool met;

	memset(data, 'x', sizeof(data));
	bench_mount_gpumemfs(&plain, OPTIONS);
	bench_mount_gpumemfs(&supervised, OPTIONS ",supervise");
	met = compare(&plain, &supervised);
	bench_unmount(&plain);

	/* On a GPU, a restart with one file stands for the driver's own start-up. */
	create(&supervised, 0, 1);
	if (!strcmp(bench_setting("GPUMEM_TEST_DRIVER") ?: "emu", "cuda")) {
		driver_ms = restart_ms(&supervised);
		printf("a restart with one file takes %.0f ms, which is subtracted\n", driver_ms);
	}
	create(&supervised, 1, 1000);
	met &= bench_verdict("restart with 1000 files, ms", restart_ms(&supervised) - driver_ms,
			     BENCH_AT_MOST, 200);
	create(&supervised, 1000, many);
	snprintf(what, sizeof(what), "restart with %d files, ms", many);
	met &= bench_verdict(what, restart_ms(&supervised) - driver_ms, BENCH_AT_MOST, 5000);
	bench_unmount(&supervised);
	return !met;
}
