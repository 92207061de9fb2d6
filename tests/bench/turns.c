// SPDX-License-Identifier: Apache-2.0
/*
 * Two processes whose swappable files cannot both fit: how soon a request gets its memory, and how
 * the two share the device when both are busy. The emulator models an H100's costs, unless
 * $GPUMEM_EMU_COSTS names others. One transfer is a swap-in of the same file to an empty device.
 */
#include <err.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <unistd.h>

#include "include/gpumem.h"
#include "tests/bench/bench.h"
#include "tests/bench/mount.h"

#define MIB (1ul << 20)
#define SIZE (256 * MIB)
#define ROUNDS 5
#define STEP_US 10000
#define TURNS 10

static struct bench_mount fs;

/** struct worker - a child that is told what to do through @orders, and answers in seconds. */
struct worker {
	char path[300];
	int orders[2], answers[2];
	pid_t pid;
};

static void check(int result)
{
	if (result < 0)
		errx(EXIT_FAILURE, "%s", gpumem_error());
}

/* Use the buffer until @until, or once. Return the time spent computing, or else the wait. */
static double work(struct gpumem_buffer *buffer, double until)
{
	double computing = 0;

	do {
		double asked = bench_now(), began;
		int use = gpumem_use_begin(&buffer, 1, 0, GPUMEM_FOREVER);

		check(use);
		began = bench_now();
		usleep(STEP_US);
		computing += until ? MAX(0, MIN(bench_now(), until) - began) : began - asked;
		check(gpumem_use_end(use));
	} while (bench_now() < until);
	return computing;
}

static void worker_start(struct worker *worker)
{
	struct gpumem_buffer *buffer;
	struct gpumem *mount;
	double value;

	if (pipe(worker->orders) || pipe(worker->answers) || (worker->pid = fork()) < 0)
		err(EXIT_FAILURE, "cannot start a process");
	close(worker->pid ? worker->answers[1] : worker->orders[1]);
	if (worker->pid)
		return;
	check(gpumem_open(fs.top, &mount));
	check(gpumem_attach(mount, worker->path, GPUMEM_SWAPPABLE | GPUMEM_WRITE, &buffer));
	while (read(worker->orders[0], &value, sizeof(value)) == sizeof(value)) {
		value = work(buffer, value);
		if (write(worker->answers[1], &value, sizeof(value)) < 0)
			break;
	}
	_exit(0);
}

static void order(const struct worker *worker, double until)
{
	if (write(worker->orders[1], &until, sizeof(until)) < 0)
		err(EXIT_FAILURE, "a process has ended");
}

static double answer(const struct worker *worker)
{
	double value;

	if (read(worker->answers[0], &value, sizeof(value)) != sizeof(value))
		errx(EXIT_FAILURE, "a process has ended");
	return value;
}

static void make_file(const char *path)
{
	static char data[MIB];
	int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);

	memset(data, 1, sizeof(data));
	if (fd < 0 || ftruncate(fd, SIZE))
		err(EXIT_FAILURE, "%s", path);
	for (size_t done = 0; done < SIZE; done += MIB)
		if (write(fd, data, MIB) != (ssize_t)MIB)
			err(EXIT_FAILURE, "%s", path);
	close(fd);
	check(gpumem_evict(path));
}

static double time_transfer(const char *path)
{
	double best = 1e9;

	for (int round = 0; round < ROUNDS; round++) {
		double start = bench_now();

		check(gpumem_prefetch(path));
		best = MIN(best, bench_now() - start);
		check(gpumem_evict(path));
	}
	return best;
}

int main(void)
{
	double transfer, waits[ROUNDS + 2], span, shares[2], until;
	struct worker workers[2];
	unsigned int slowdown;
	char text[128];
	bool met;

	setlinebuf(stdout);
	setenv("GPUMEM_EMU_COSTS", "h100", 0);
	snprintf(text, sizeof(text), "size=%lu,swap=%lu,swap_warm=%lu,chardev=none", SIZE, 3 * SIZE,
		 3 * SIZE);
	bench_mount_gpumemfs(&fs, text);
	slowdown = bench_mount_slowdown(&fs);
	if (slowdown) {
		snprintf(text, sizeof(text), "%u", slowdown);
		setenv("GPUMEM_EMU_SLOWDOWN", text, 1);
		printf("modelled: the link and the driver's calls are slowed %u times\n", slowdown);
	}
	for (int i = 0; i < 2; i++) {
		snprintf(workers[i].path, sizeof(workers[i].path), "%s/%d", fs.dir, i);
		make_file(workers[i].path);
	}
	transfer = time_transfer(workers[0].path);
	printf("one transfer of %lu MiB: %.3f s\n", SIZE / MIB, transfer);
	worker_start(&workers[0]);
	worker_start(&workers[1]);

	/* The first two rounds also start the driver. */
	for (int round = 0; round < ROUNDS + 2; round++) {
		order(&workers[round % 2], 0);
		waits[round] = answer(&workers[round % 2]);
		usleep(300000);
	}
	met = bench_verdict("request to memory, from an idle process / transfer",
			    bench_median(waits + 2, ROUNDS) / transfer, BENCH_AT_MOST, 1.15);

	span = TURNS * (MAX(1, 10 * transfer) + transfer);
	until = bench_now() + span;
	for (int i = 0; i < 2; i++)
		order(&workers[i], until);
	for (int i = 0; i < 2; i++)
		shares[i] = answer(&workers[i]) / span;
	met &= bench_verdict("two busy processes: share of time computing", shares[0] + shares[1],
			     BENCH_AT_LEAST, 0.85);
	met &= bench_verdict("two busy processes: the smaller one's share",
			     MIN(shares[0], shares[1]), BENCH_AT_LEAST, 0.4);
	for (int i = 2; i--;) {
		close(workers[i].orders[1]);
		waitpid(workers[i].pid, NULL, 0);
	}
	bench_unmount(&fs);
	return !met;
}
