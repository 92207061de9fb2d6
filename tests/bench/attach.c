// SPDX-License-Identifier: Apache-2.0
/*
 * What it costs to attach a resident file, in time and driver calls, and to lose a client. With
 * $GPUMEM_EMU_COSTS the times are marked as modelled.
 */
#include <err.h>
#include <inttypes.h>
#include <signal.h>
#include <string.h>
#include <sys/param.h>
#include <sys/wait.h>

#include "cuda/emu/control.h"
#include "include/gpumem.h"
#include "tests/bench/bench.h"
#include "tests/bench/mount.h"

#define RUNS 101
#define MODELLED_RUNS 11
#define MIB ((size_t)1 << 20)

static struct bench_mount fs;
static struct gpumem *mount;
static struct gm_emu_control *emu; /* counts for the daemon and for us together */
static unsigned int slowdown; /* 0 unless costs are modelled */
static const char *label = ""; /* goes before each time */

struct cost {
	double attach_ms;
	uint64_t extents, calls;
};

static void check(int result)
{
	if (result < 0)
		errx(EXIT_FAILURE, "%s", gpumem_error());
}

static void write_file(const char *path, size_t size)
{
	static char data[MIB];
	int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);

	memset(data, 1, sizeof(data));
	for (size_t done = 0; done < size; done += sizeof(data))
		if (write(fd, data, sizeof(data)) != sizeof(data))
			err(EXIT_FAILURE, "%s", path);
	close(fd);
}

static double lap(double *start)
{
	double before = *start;

	*start = bench_now();
	return (*start - before) * 1e3;
}

static struct cost measure(size_t size)
{
	double attach[RUNS], acquire[RUNS], detach[RUNS];
	char path[sizeof(fs.dir) + 8];
	struct cost cost = { .calls = UINT64_MAX };
	int runs = slowdown ? MODELLED_RUNS : RUNS;

	snprintf(path, sizeof(path), "%s/file", fs.dir);
	write_file(path, size);
	for (int i = 0; i < runs; i++) {
		uint64_t calls = emu->calls[GM_EMU_ANY].count;
		uint64_t imports = emu->calls[GM_EMU_cuMemImportFromShareableHandle].count;
		struct gpumem_buffer *buffer;
		double start = bench_now();

		check(gpumem_attach(mount, path, 0, &buffer));
		attach[i] = lap(&start);
		/* The fewest, since the daemon's background work is counted too. */
		cost.calls = MIN(cost.calls, emu->calls[GM_EMU_ANY].count - calls);
		cost.extents = emu->calls[GM_EMU_cuMemImportFromShareableHandle].count - imports;
		check(gpumem_release(&buffer, 1));
		lap(&start);
		check(gpumem_acquire(&buffer, 1, 0, 0));
		acquire[i] = lap(&start);
		check(gpumem_detach(buffer));
		detach[i] = lap(&start);
		/* Slowed rounds could fall into step with that background work. */
		if (slowdown)
			usleep(i * 10000);
	}
	printf("%s%zu MiB: the first attach takes %.3f ms; ", label, size / MIB, attach[0]);
	cost.attach_ms = bench_median(attach, runs);
	printf("medians: attach %.3f, reacquire %.3f, detach %.3f ms; %" PRIu64 " extents\n",
	       cost.attach_ms, bench_median(acquire, runs), bench_median(detach, runs),
	       cost.extents);
	unlink(path);
	return cost;
}

/* The client forks a worker, which lives until the pipe closes. */
static _Noreturn void be_victim(int lifeline)
{
	struct gpumem_buffer *buffer;
	char byte;

	unsetenv("GPUMEM_EMU_CONTROL");
	if (gpumem_alloc(mount, 0, 256 * MIB, 0, &buffer)) {
		warnx("%s", gpumem_error());
		_exit(EXIT_FAILURE);
	}
	if (fork())
		raise(SIGSTOP);
	_exit(read(lifeline, &byte, 1) != 0);
}

/* Return: the milliseconds from kill -9 until its memory is free. Call it before CUDA starts. */
static double measure_kill(void)
{
	int lifeline[2], status;
	double start, ms;
	pid_t victim;

	if (pipe(lifeline) || (victim = fork()) < 0)
		err(EXIT_FAILURE, "cannot start a client");
	if (!victim) {
		close(lifeline[1]);
		be_victim(lifeline[0]);
	}
	if (waitpid(victim, &status, WUNTRACED) < 0 || !WIFSTOPPED(status))
		errx(EXIT_FAILURE, "the client failed");
	start = bench_now();
	kill(victim, SIGKILL);
	while (bench_read_number(fs.top, "sys/dev0/stats", "used_bytes") &&
	       bench_now() < start + 10)
		usleep(100);
	ms = lap(&start);
	waitpid(victim, NULL, 0);
	close(lifeline[0]);
	close(lifeline[1]);
	return ms;
}

static void count_calls(char *control)
{
	int fd = mkstemp(control);

	if (fd < 0 || close(fd) || !(emu = gm_emu_control_open(control)))
		err(EXIT_FAILURE, "%s", control);
	setenv("GPUMEM_EMU_CONTROL", control, 1);
}

int main(void)
{
	char control[] = "/tmp/gpumem-bench.XXXXXX";
	struct cost small, large;
	double each, kill_ms;
	bool met;

	count_calls(control);
	bench_mount_gpumemfs(&fs, "");
	check(gpumem_open(fs.top, &mount));
	slowdown = bench_mount_slowdown(&fs);
	if (slowdown) {
		label = "modelled: ";
		printf("%sthe driver's calls are slowed %u times\n", label, slowdown);
	}
	kill_ms = measure_kill();
	fputs(label, stdout);
	met = bench_verdict("kill -9 of a client until its memory is free: ms", kill_ms,
			    BENCH_AT_MOST, 1000);
	check(gpumem_device_ordinal(mount, 0));
	unlink(control);
	small = measure(MIB);
	large = measure(1024 * MIB);
	gpumem_close(mount);
	/* The other targets are the emulator's, and only it counts calls. */
	if (!large.calls)
		return !met;

	each = (double)(large.calls - small.calls) / (double)(large.extents - small.extents);
	printf("driver calls, the daemon's included: %" PRIu64 " for 1 MiB, %" PRIu64
	       " for 1 GiB\n",
	       small.calls, large.calls);
	if (slowdown)
		printf("%sattach a resident 1 GiB file, divided by the slowdown: %.3f ms\n", label,
		       large.attach_ms / slowdown);
	else
		met &= bench_verdict("attach a resident 1 GiB file: ms", large.attach_ms,
				     BENCH_AT_MOST, 2);
	met &= bench_verdict("attach: driver calls for each extent", each, BENCH_AT_MOST, 4);
	return !met;
}
