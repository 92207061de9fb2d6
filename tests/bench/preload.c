// SPDX-License-Identifier: Apache-2.0
/*
 * What `gpumem run --swappable` costs a program: at each call, at a switch, when idle and at its
 * start. The programs are this one again, which takes orders on its standard input.
 *
 * The emulator models an H100's costs, unless $GPUMEM_EMU_COSTS names others. So that the host can
 * keep up, that model's sizes, granule and link are all divided by SCALE. A transfer then takes as
 * long as before.
 */
#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <spawn.h>
#include <string.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cuda/emu/control.h"
#include "include/gpumem.h"
#include "tests/bench/bench.h"
#include "tests/bench/mount.h"

#define MIB (1ul << 20)
#define SCALE 16
#define SLOWDOWN "4"
#define H100_LINK (50500 * MIB)
#define SWITCHES 3
#define CALLS 500000
#define RUNS 21
#define STARTS 201
#define MAX_THREADS 8
#define IDLE_US 300000

/* PyTorch's segments for small and middling tensors, and some for large ones. */
static const struct {
	unsigned int count, mib;
} mix[] = { { 100, 2 }, { 100, 20 }, { 4, 1024 } };

struct order {
	enum {
		ALLOCATE,
		TOUCH,
		CALL,
		START
	} what;
	size_t amount;
};

struct program {
	int orders, answers;
	pid_t pid;
};

static struct bench_mount fs;
static size_t scaled_mib = MIB;
static struct gm_emu_control *emulator;
static char control_path[] = "/tmp/gpumem-bench.XXXXXX";

/* The program's side */

#define DECLARE(name, parameters) CUresult name parameters;
GM_CUDA_FUNCTIONS(DECLARE)

static void *driver;

#define CU(name, ...)                                                 \
	(((typeof(&(name)))dlsym(driver, #name))(__VA_ARGS__) ?       \
		 errx(EXIT_FAILURE, "a program's " #name " failed") : \
		 (void)0)

/* This call is gated, and the driver refuses these arguments at once. */
static void *call_often(void *unused)
{
	CUresult (*advise)(CUdeviceptr, size_t, int, CUdevice) = dlsym(driver, "cuMemAdvise");

	for (int i = 0; i < CALLS; i++)
		advise(0, 0, 0, 0);
	return unused;
}

static double time_call(size_t count)
{
	pthread_t threads[MAX_THREADS];
	double samples[RUNS];

	for (int run = 0; run < RUNS; run++) {
		const double start = bench_now();

		for (size_t i = 0; i < count; i++)
			if (pthread_create(&threads[i], NULL, call_often, NULL))
				errx(EXIT_FAILURE, "cannot start a thread");
		for (size_t i = 0; i < count; i++)
			pthread_join(threads[i], NULL);
		samples[run] = (bench_now() - start) / CALLS;
	}
	return bench_median(samples, RUNS);
}

static double time_start(void)
{
	double samples[STARTS];
	pid_t pid;

	for (int run = 0; run < STARTS; run++) {
		const double start = bench_now();

		if (posix_spawnp(&pid, "true", NULL, NULL, (char *[]){ "true", NULL }, environ))
			errx(EXIT_FAILURE, "cannot start true");
		waitpid(pid, NULL, 0);
		samples[run] = bench_now() - start;
	}
	return bench_median(samples, STARTS);
}

static double obey(const struct order *order)
{
	static CUdeviceptr last;
	const double start = bench_now();

	if (order->what == CALL)
		return time_call(order->amount);
	if (order->what == START)
		return time_start();
	if (order->what == ALLOCATE)
		CU(cuMemAlloc_v2, &last, order->amount);
	CU(cuMemsetD8Async, last, 1, order->amount, NULL);
	CU(cuStreamSynchronize, NULL);
	return bench_now() - start;
}

static int serve(void)
{
	struct order order;
	CUcontext context;

	driver = dlopen("libcuda.so.1", RTLD_NOW);
	if (!driver)
		errx(EXIT_FAILURE, "%s", dlerror());
	CU(cuInit, 0);
	CU(cuDevicePrimaryCtxRetain, &context, 0);
	CU(cuCtxSetCurrent, context);
	while (read(STDIN_FILENO, &order, sizeof(order)) == sizeof(order)) {
		const double seconds = obey(&order);

		if (write(STDOUT_FILENO, &seconds, sizeof(seconds)) < 0)
			break;
	}
	return 0;
}

/* The benchmark's side */

static struct program launch(const char *flag)
{
	char command[PATH_MAX], self[PATH_MAX], min_size[32];
	int orders[2], answers[2];
	pid_t pid;

	snprintf(command, sizeof(command), "%s/tools/gpumem",
		 bench_setting("GPUMEM_TEST_BUILDDIR") ?: ".");
	snprintf(min_size, sizeof(min_size), "--min-size=%zu", 2 * scaled_mib);
	if (!realpath("/proc/self/exe", self) || pipe2(orders, O_CLOEXEC) ||
	    pipe2(answers, O_CLOEXEC) || (pid = fork()) < 0)
		err(EXIT_FAILURE, "cannot start a program");
	if (!pid) {
		dup2(orders[0], STDIN_FILENO);
		dup2(answers[1], STDOUT_FILENO);
		execl(command, command, "run", "--root", fs.top, min_size, flag, self, "serve",
		      NULL);
		_exit(EXIT_FAILURE);
	}
	close(orders[0]);
	close(answers[1]);
	return (struct program){ orders[1], answers[0], pid };
}

static double tell(const struct program *program, struct order order)
{
	double seconds;

	if (write(program->orders, &order, sizeof(order)) < 0 ||
	    read(program->answers, &seconds, sizeof(seconds)) != sizeof(seconds))
		errx(EXIT_FAILURE, "a program has ended");
	return seconds;
}

static void end(const struct program *program)
{
	close(program->orders);
	close(program->answers);
	waitpid(program->pid, NULL, 0);
}

static double figure(const char *key)
{
	return (double)bench_read_number(fs.top, "sys/dev0/stats", key);
}

static double cpu_seconds(pid_t pid)
{
	struct timespec used;
	clockid_t clock;

	if (clock_getcpuclockid(pid, &clock) || clock_gettime(clock, &used))
		errx(EXIT_FAILURE, "cannot read a program's CPU time");
	return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

static bool measure_calls(void)
{
	const struct program gated = launch("--swappable"), plain = launch("--");
	const size_t threads = MIN(MAX_THREADS, sysconf(_SC_NPROCESSORS_ONLN));
	const struct order alone = { CALL, 1 }, together = { CALL, threads };
	double before;
	char what[64];
	bool met;

	tell(&gated, (struct order){ ALLOCATE, 2 * scaled_mib });
	met = bench_verdict("the gate adds to a call: ns",
			    (tell(&gated, alone) - tell(&plain, alone)) * 1e9, BENCH_AT_MOST, 30);
	snprintf(what, sizeof(what), "the same, with %zu threads calling at once: ns", threads);
	met &= bench_verdict(what, (tell(&gated, together) - tell(&plain, together)) * 1e9,
			     BENCH_AT_MOST, 30);
	met &= bench_verdict("the library adds to the start of true: ms",
			     (tell(&gated, (struct order){ START, 0 }) - time_start()) * 1e3,
			     BENCH_AT_MOST, 2);
	usleep(IDLE_US);
	before = cpu_seconds(gated.pid);
	sleep(1);
	met &= bench_verdict("CPU time of an idle program in a second: us",
			     (cpu_seconds(gated.pid) - before) * 1e6, BENCH_AT_MOST, 0);
	end(&gated);
	end(&plain);
	return met;
}

static void check(int result)
{
	if (result < 0)
		errx(EXIT_FAILURE, "%s", gpumem_error());
}

/* A swap-in of one file of that size to an empty device. */
static double time_transfer(size_t size)
{
	static char data[MIB];
	double best = 1e9;
	char path[300];
	int fd;

	snprintf(path, sizeof(path), "%s/whole", fs.dir);
	memset(data, 1, sizeof(data));
	fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
	if (fd < 0 || ftruncate(fd, (off_t)size))
		err(EXIT_FAILURE, "%s", path);
	for (size_t done = 0; done < size; done += MIB)
		if (write(fd, data, MIN(MIB, size - done)) < 0)
			err(EXIT_FAILURE, "%s", path);
	close(fd);
	for (int round = 0; round < 3; round++) {
		double start;

		check(gpumem_evict(path));
		start = bench_now();
		check(gpumem_prefetch(path));
		best = MIN(best, bench_now() - start);
	}
	unlink(path);
	return best;
}

static struct program launch_with_mix(void)
{
	const struct program program = launch("--swappable");

	for (size_t kind = 0; kind < sizeof(mix) / sizeof(*mix); kind++)
		for (unsigned int i = 0; i < mix[kind].count; i++)
			tell(&program, (struct order){ ALLOCATE, mix[kind].mib * scaled_mib });
	return program;
}

/* In the daemon and the programs together. Unlike times, these do not depend on the host. */
static void print_handle_calls(void)
{
#define KIND(name)                   \
	{                            \
#name, GM_EMU_##name \
	}
	static const struct {
		const char *name;
		enum gm_emu_call call;
	} kinds[] = {
		KIND(cuMemUnmap),
		KIND(cuMemRelease),
		KIND(cuMemCreate),
		KIND(cuMemMap),
		KIND(cuMemSetAccess),
		KIND(cuMemExportToShareableHandle),
		KIND(cuMemImportFromShareableHandle),
	};

	for (size_t i = 0; i < sizeof(kinds) / sizeof(*kinds); i++)
		if (emulator->calls[kinds[i].call].count)
			printf("calls of %s in a switch: %.0f\n", kinds[i].name,
			       (double)emulator->calls[kinds[i].call].count);
}

static bool measure_switches(size_t size)
{
	const double transfer = time_transfer(size);
	struct program programs[3] = { launch_with_mix(), launch_with_mix() };
	const size_t needed = roundup(size / 10, 2 * scaled_mib);
	double waits[SWITCHES + 1], before, swapped;
	bool met;

	/* The first switch also takes the staging. */
	for (int i = 0; i <= SWITCHES; i++) {
		usleep(IDLE_US);
		for (int call = 0; call < GM_EMU_CALL_KINDS; call++)
			emulator->calls[call].count = 0;
		waits[i] = tell(&programs[i % 2], (struct order){ TOUCH, 1 });
	}
	print_handle_calls();
	printf("one transfer: %.3f s; a switch: %.3f s\n", transfer,
	       bench_median(waits + 1, SWITCHES));
	met = bench_verdict("a switch between two programs / transfer",
			    bench_median(waits + 1, SWITCHES) / transfer, BENCH_AT_MOST, 1.3);

	programs[2] = launch("--swappable");
	usleep(IDLE_US);
	before = figure("swap_out_bytes");
	tell(&programs[2], (struct order){ ALLOCATE, needed });
	swapped = figure("swap_out_bytes") - before;
	printf("swapped out for a third program / what it needs: %.3f\n", swapped / (double)needed);
	/* Extents leave whole, and the largest is a sixteenth of the device. */
	met &= bench_verdict("swapped out beyond its need / the largest extent",
			     (swapped - (double)needed) / (double)MIN(size / 16, 256 * MIB),
			     BENCH_AT_MOST, 1);
	for (int i = 0; i < 3; i++)
		end(&programs[i]);
	return met;
}

static void set_number(const char *name, size_t number)
{
	char text[32];

	snprintf(text, sizeof(text), "%zu", number);
	setenv(name, text, 1);
}

static void scale_model(void)
{
	const char *kind = bench_setting("GPUMEM_TEST_DRIVER") ?: "emu";
	const char *factor = bench_setting("GPUMEM_EMU_SLOWDOWN") ?: SLOWDOWN;
	const size_t slowdown = MAX(1, strtoul(factor, NULL, 10));

	setenv("GPUMEM_EMU_COSTS", bench_setting("GPUMEM_EMU_COSTS") ?: "h100", 1);
	set_number("GPUMEM_EMU_MEMORY", 16384 * MIB);
	if (strcmp(kind, "emu") != 0 || strcmp(getenv("GPUMEM_EMU_COSTS"), "h100") != 0)
		return;
	scaled_mib = MIB / SCALE;
	set_number("GPUMEM_EMU_GRANULARITY", 2 * scaled_mib);
	set_number("GPUMEM_EMU_SLOWDOWN", slowdown);
	set_number("GPUMEM_EMU_BANDWIDTH", H100_LINK / SCALE / slowdown);
	printf("modelled: sizes and the link are divided by %d, and all is slowed %zu times\n",
	       SCALE, slowdown);
}

static void remove_control(void)
{
	unlink(control_path);
}

static void watch_emulator(void)
{
	if (close(mkstemp(control_path)) || atexit(remove_control) ||
	    !(emulator = gm_emu_control_open(control_path)))
		err(EXIT_FAILURE, "%s", control_path);
	setenv("GPUMEM_EMU_CONTROL", control_path, 1);
}

int main(int argc, char **argv)
{
	char options[128];
	size_t size = 0;
	bool met;

	if (argc == 2 && !strcmp(argv[1], "serve"))
		return serve();
	setlinebuf(stdout);
	scale_model();
	watch_emulator();
	for (size_t kind = 0; kind < sizeof(mix) / sizeof(*mix); kind++)
		size += scaled_mib * mix[kind].count * mix[kind].mib;
	snprintf(options, sizeof(options), "size=%zu,swap=%zu,swap_warm=%zu,chardev=none", size,
		 3 * size, 2 * size);
	bench_mount_gpumemfs(&fs, options);
	met = measure_calls();
	met &= measure_switches(size);
	bench_unmount(&fs);
	return !met;
}
