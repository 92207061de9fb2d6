// SPDX-License-Identifier: Apache-2.0
/*
 * Swapping, through a real mount: its speed against the link's, what it does to other requests,
 * and what making room costs.
 *
 * The emulator's link is slowed until it is the bottleneck, to LINK_MIB or $SWAP_LINK_MIB MiB/s.
 * On a GPU, and with $GPUMEM_EMU_COSTS, the link's speed is that of one plain copy from pinned
 * memory. With those costs every figure is marked as modelled.
 */
#include <err.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>
#include <sys/param.h>
#include <sys/xattr.h>

#include "common/clock.h"
#include "cuda/emu/control.h"
#include "cuda/gpus.h"
#include "tests/bench/bench.h"
#include "tests/bench/mount.h"

#define MIB ((size_t)1 << 20)
#define LINK_MIB 512
#define ROUNDS 3
#define WARM_SECONDS 120
#define MAX_SAMPLES 100000

#define DEVICE_SIZE (512 * MIB)
#define LARGEST_EXTENT (DEVICE_SIZE / 16)
#define LONG_SWAP (1024 * MIB)
#define SMALL_FILE (16 << 10)
#define FEW_FILES 2048
#define EVICTIONS 1024
#define WAITERS 64

enum {
	IN,
	OUT,
	DIRECTIONS
};

static const char *const counters[DIRECTIONS] = { "swap_in_bytes", "swap_out_bytes" };

static struct device {
	struct bench_mount fs;
	int directory;
} devices[2], *device = devices; /* the one in use */

static struct gm_emu_control *emu; /* NULL on a GPU, and with modelled costs */
static unsigned int slowdown; /* 0 unless costs are modelled */
static const char *label = ""; /* goes before each figure */
static double link_rate[DIRECTIONS]; /* bytes a second */
static bool all_met = true;

static void judge(const char *what, double figure, enum bench_bound bound, double target)
{
	fputs(label, stdout);
	all_met &= bench_verdict(what, figure, bound, target);
}

/* The link */

/* The daemons inherit the file, which has no name to clear away. */
static void set_up_emulator(void)
{
	char path[32];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", memfd_create("control", 0));
	emu = gm_emu_control_open(path);
	if (!emu || setenv("GPUMEM_EMU_CONTROL", path, 1))
		err(EXIT_FAILURE, "the emulator's control file");
	link_rate[IN] =
		bench_setting("SWAP_LINK_MIB") ? strtod(getenv("SWAP_LINK_MIB"), NULL) : LINK_MIB;
	if (!(link_rate[IN] >= 1))
		errx(EXIT_FAILURE, "SWAP_LINK_MIB must be at least 1");
	link_rate[IN] *= MIB;
	link_rate[OUT] = link_rate[IN];
}

/* Files are written with the emulator's link at full speed, since that is not what is timed. */
static void slow_link(bool slow)
{
	if (emu)
		gm_emu_set_link(emu, slow ? (uint64_t)link_rate[IN] : 0);
}

static double best_plain_copy(struct gm_gpu *gpu, const struct gm_transfer *copy)
{
	double best = 0;

	for (int round = 0; round < ROUNDS; round++) {
		double start = bench_now(), rate;
		struct gm_fence *fence;

		if (gm_cuda_backend.submit(gpu, copy, &fence) ||
		    gm_cuda_backend.finish(gpu, fence, true))
			errx(EXIT_FAILURE, "a plain copy failed");
		rate = (double)copy->size / (bench_now() - start);
		best = MAX(best, rate);
	}
	return best;
}

/* Each process would measure a factor of its own, so the daemons are given ours. */
static void share_slowdown(const char *kind, const struct gm_gpu *gpu)
{
	char text[16];

	slowdown = bench_slowdown(gm_gpu_describe(gpu)->name);
	if (!slowdown && !strcmp(kind, "emu"))
		errx(EXIT_FAILURE, "the emulator does not model costs");
	if (!slowdown)
		return;
	snprintf(text, sizeof(text), "%u", slowdown);
	setenv("GPUMEM_EMU_SLOWDOWN", text, 1);
	label = "modelled: ";
	printf("%sthe link and the driver's calls are slowed %u times\n", label, slowdown);
}

static void measure_link(const char *driver)
{
	const struct gm_cuda_config config = { .driver = driver };
	struct gm_host host = { .size = 256 * MIB };
	struct gm_transfer copy = { .host = &host, .size = host.size };
	struct gm_memory memory;
	struct gm_cuda *cuda;
	struct gm_gpu *gpu;
	char why[256];
	double start;

	if (gm_cuda_load(&config, &cuda, why, sizeof(why)))
		errx(EXIT_FAILURE, "%s", why);
	gpu = gm_cuda_gpu(cuda, 0);
	share_slowdown(gm_cuda_describe(cuda)->kind, gpu);
	host.base =
		mmap(NULL, host.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (host.base == MAP_FAILED || gm_cuda_backend.open(gpu) ||
	    gm_cuda_backend.create(gpu, host.size, &memory))
		errx(EXIT_FAILURE, "no memory for a plain copy");
	madvise(host.base, host.size, MADV_HUGEPAGE);
	start = bench_now();
	gm_cuda_backend.host_prepare(gpu, &host);
	printf("%sregistering new host memory: %.0f MiB/s\n", label,
	       (double)host.size / MIB / (bench_now() - start));
	if (gm_gpu_last_error(gpu, why, sizeof(why)))
		errx(EXIT_FAILURE, "%s", why);

	copy.address = memory.address;
	copy.data = host.base;
	for (int direction = 0; direction < DIRECTIONS; direction++) {
		copy.kind = direction == IN ? GM_UPLOAD : GM_DOWNLOAD;
		link_rate[direction] = best_plain_copy(gpu, &copy);
	}

	gm_cuda_backend.host_forget(gpu, &host);
	munmap(host.base, host.size);
	gm_cuda_backend.release(gpu, &memory);
	gm_cuda_backend.close(gpu);
	gm_cuda_unload(cuda);
}

/* Files */

static void mount_device(size_t size, size_t warm)
{
	char options[128];

	slow_link(false);
	snprintf(options, sizeof(options), "size=%zu,swap=%zu,swap_warm=%zu,wait=60,chardev=none",
		 size, 3 * size + warm, warm);
	bench_mount_gpumemfs(&device->fs, options);
	device->directory = open(device->fs.dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (device->directory < 0)
		err(EXIT_FAILURE, "%s", device->fs.dir);
}

static void unmount_device(void)
{
	close(device->directory);
	bench_unmount(&device->fs);
}

static double moved(int direction)
{
	return (double)bench_read_number(device->fs.top, "sys/dev0/stats", counters[direction]);
}

static int open_file(const char *name, int flags)
{
	int fd = openat(device->directory, name, flags | O_CLOEXEC, 0600);

	if (fd < 0)
		err(EXIT_FAILURE, "%s", name);
	return fd;
}

/* Create or overwrite, so that no clean copy is left. */
static void write_file(const char *name, size_t size)
{
	static char block[MIB];
	int fd = open_file(name, O_WRONLY | O_CREAT);

	memset(block, *name, MIN(size, MIB));
	for (size_t done = 0; done < size; done += MIB) {
		ssize_t length = MIN(size - done, MIB);

		if (write(fd, block, length) != length)
			err(EXIT_FAILURE, "writing %s", name);
	}
	if (fsync(fd) || close(fd))
		err(EXIT_FAILURE, "closing %s", name);
}

static void set(const char *name, const char *attribute, const char *value)
{
	int fd = open_file(name, O_RDONLY);

	if (fsetxattr(fd, attribute, value, strlen(value), 0))
		err(EXIT_FAILURE, "setting %s of %s to %s", attribute, name, value);
	close(fd);
}

static void move_file(const char *name, int direction)
{
	set(name, "user.gpumem.state", direction == IN ? "resident" : "swapped");
}

static uint64_t figure(const char *key)
{
	return bench_read_number(device->fs.top, "sys/dev0/stats", key);
}

static void await_warm_staging(void)
{
	double deadline = bench_now() + WARM_SECONDS;

	while (figure("warm_bytes") < figure("swap_warm_bytes")) {
		if (bench_now() > deadline)
			errx(EXIT_FAILURE, "swap_warm was not registered in time");
		usleep(10000);
	}
}

/*
 * A virtual machine may give its free memory back to its host, and is then slow to touch it again.
 * The emulator's device memory comes from there, so touch as much just before timing a move.
 */
static void touch_free_memory(size_t size)
{
	char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		err(EXIT_FAILURE, "mmap");
	madvise(memory, size, MADV_HUGEPAGE);
	memset(memory, 1, size);
	munmap(memory, size);
}

/* Return: the seconds that a move takes. It must copy just the bytes given, each way. */
static double time_move(const char *name, int direction, double in_bytes, double out_bytes)
{
	double in = moved(IN), out = moved(OUT), seconds;

	await_warm_staging();
	touch_free_memory((size_t)(in_bytes + out_bytes));
	slow_link(true);
	seconds = bench_now();
	move_file(name, direction);
	seconds = bench_now() - seconds;
	slow_link(false);

	in = moved(IN) - in;
	out = moved(OUT) - out;
	if (in != in_bytes || out != out_bytes)
		errx(EXIT_FAILURE, "%s: %.0f bytes went in and %.0f out, not %.0f and %.0f", name,
		     in, out, in_bytes, out_bytes);
	return seconds;
}

static double one_transfer(int direction)
{
	return DEVICE_SIZE / link_rate[direction];
}

/* The benchmarks */

/* Return: its share of the link. */
static double first_swap_out(const char *how)
{
	double seconds;

	write_file("a", DEVICE_SIZE);
	seconds = time_move("a", OUT, 0, DEVICE_SIZE);
	printf("%sfirst swap-out of %zu MiB, %s: %.0f MiB/s, %.3f of the link\n", label,
	       DEVICE_SIZE / MIB, how, DEVICE_SIZE / MIB / seconds, one_transfer(OUT) / seconds);
	return one_transfer(OUT) / seconds;
}

static void throughput(void)
{
	double in[ROUNDS], out[ROUNDS];

	for (int round = 0; round < ROUNDS; round++) {
		write_file("a", DEVICE_SIZE);
		out[round] = one_transfer(OUT) / time_move("a", OUT, 0, DEVICE_SIZE);
		in[round] = one_transfer(IN) / time_move("a", IN, DEVICE_SIZE, 0);
	}
	judge("swap-out / link", bench_median(out, ROUNDS), BENCH_AT_LEAST, 0.9);
	judge("swap-in / link", bench_median(in, ROUNDS), BENCH_AT_LEAST, 0.9);
}

static void switching(void)
{
	double dirty[ROUNDS], clean[ROUNDS];

	write_file("b", DEVICE_SIZE);
	move_file("a", IN);
	for (int round = 0; round < ROUNDS; round++) {
		write_file("a", DEVICE_SIZE);
		dirty[round] = time_move("b", IN, DEVICE_SIZE, DEVICE_SIZE) / one_transfer(IN);
		clean[round] = time_move("a", IN, DEVICE_SIZE, 0) / one_transfer(IN);
	}
	judge("switch from a dirty file / one transfer", bench_median(dirty, ROUNDS), BENCH_AT_MOST,
	      1.25);
	judge("switch from a clean file / one transfer", bench_median(clean, ROUNDS), BENCH_AT_MOST,
	      1.1);
}

static void making_room(void)
{
	double before;

	write_file("a", DEVICE_SIZE);
	before = moved(OUT);
	write_file("c", 2 * MIB);
	if (moved(OUT) == before)
		errx(EXIT_FAILURE, "a full device had room for 2 MiB");
	judge("moved to make room for 2 MiB / largest extent",
	      (moved(OUT) - before) / LARGEST_EXTENT, BENCH_AT_MOST, 1);
}

static void steady_state(const char *how)
{
	printf("later swaps, %s:\n", how);
	move_file("a", IN);
	throughput();
	switching();
	making_room();
}

struct bystander {
	pthread_t thread;
	int fd;
	atomic_bool stop;
	size_t count;
	double stat_ms[MAX_SAMPLES], read_ms[MAX_SAMPLES];
};

/* Both requests must reach the daemon: the kernel's caches would answer in no time. */
static void *stand_by(void *argument)
{
	static _Alignas(4096) char page[4096];
	struct bystander *by = argument;
	unsigned int seed = 1;

	for (; !by->stop && by->count < MAX_SAMPLES; by->count++) {
		off_t offset = rand_r(&seed) % (2 * MIB / sizeof(page)) * sizeof(page);
		double start = bench_now(), middle;
		struct statx status;

		if (statx(device->directory, "large", AT_STATX_FORCE_SYNC, STATX_BASIC_STATS,
			  &status))
			err(EXIT_FAILURE, "stat");
		middle = bench_now();
		if (pread(by->fd, page, sizeof(page), offset) != sizeof(page))
			err(EXIT_FAILURE, "reading the pinned file");
		by->read_ms[by->count] = (bench_now() - middle) * 1e3;
		by->stat_ms[by->count] = (middle - start) * 1e3;
		/* At random, so as not to fall into step with the swap's chunks. */
		usleep(rand_r(&seed) % 500);
	}
	return NULL;
}

static void judge_percentile(const char *request, int direction, double *ms, size_t count)
{
	char what[64];

	if (!count)
		errx(EXIT_FAILURE, "no %s was made during the swap", request);
	qsort(ms, count, sizeof(*ms), bench_compare);
	snprintf(what, sizeof(what), "%s during a 1 GiB swap-%s, p99 in ms", request,
		 direction == IN ? "in" : "out");
	judge(what, ms[count * 99 / 100], BENCH_AT_MOST, 5 * MAX(slowdown, 1));
}

static void latency_during(int direction)
{
	static struct bystander by;
	double seconds;

	by.fd = open_file("pinned", O_RDONLY | O_DIRECT);
	by.stop = false;
	by.count = 0;
	if (pthread_create(&by.thread, NULL, stand_by, &by))
		errx(EXIT_FAILURE, "cannot start a thread");
	seconds = time_move("large", direction, direction == IN ? LONG_SWAP : 0,
			    direction == OUT ? LONG_SWAP : 0);
	by.stop = true;
	pthread_join(by.thread, NULL);
	close(by.fd);

	printf("%s%zu of each request, while the swap reached %.3f of the link\n", label, by.count,
	       LONG_SWAP / seconds / link_rate[direction]);
	judge_percentile("stat", direction, by.stat_ms, by.count);
	judge_percentile("4 KiB read", direction, by.read_ms, by.count);
}

static void latency(void)
{
	write_file("pinned", 2 * MIB);
	set("pinned", "user.gpumem.pin", "1");
	write_file("large", LONG_SWAP);
	latency_during(OUT);
	latency_during(IN);
}

static void *prefetch_large(void *unused)
{
	move_file("large", IN);
	return unused;
}

/* What fills the device. A file that is sized first has equal extents; one that grows does not. */
enum filler {
	NO_FILLER,
	SIZED_FILLER,
	GROWN_FILLER,
	FILLERS
};

/* Return: the seconds that a small swap-in takes, once the link is busy with a large one or not. */
static double time_small(bool behind, enum filler filler)
{
	double before, seconds;
	pthread_t thread;

	move_file("small", OUT);
	move_file("large", OUT);
	if (filler != NO_FILLER) {
		int fd = open_file("filler", O_WRONLY | O_CREAT | O_TRUNC);

		if (ftruncate(fd, filler == SIZED_FILLER ? DEVICE_SIZE : 0) || close(fd))
			err(EXIT_FAILURE, "sizing the filler");
		write_file("filler", DEVICE_SIZE);
	}
	slow_link(true);
	before = moved(IN) + moved(OUT);
	if (behind && pthread_create(&thread, NULL, prefetch_large, NULL))
		errx(EXIT_FAILURE, "cannot start a thread");
	while (behind && moved(IN) + moved(OUT) == before)
		usleep(200);
	seconds = bench_now();
	move_file("small", IN);
	seconds = bench_now() - seconds;
	if (behind)
		pthread_join(thread, NULL);
	slow_link(false);
	return seconds;
}

static void small_behind_large(void)
{
	static const char *const names[FILLERS] = {
		"4 MiB swap-in during one of 240 MiB / alone",
		"the same, on a device full of equal extents",
		"the same, on a device full of unequal extents",
	};

	write_file("large", 240 * MIB);
	write_file("small", 4 * MIB);
	for (enum filler filler = 0; filler < FILLERS; filler++) {
		double behind[ROUNDS], alone[ROUNDS];

		for (int round = 0; round < ROUNDS; round++) {
			behind[round] = time_small(true, filler);
			alone[round] = time_small(false, filler);
		}
		printf("%s4 MiB swap-in alone: %.1f ms\n", label,
		       1e3 * bench_median(alone, ROUNDS));
		judge(names[filler], bench_median(behind, ROUNDS) / bench_median(alone, ROUNDS),
		      BENCH_AT_MOST, 3);
	}
}

static void *wait_for_room(void *name)
{
	write_file(name, 1);
	return NULL;
}

static void waiters(void)
{
	pthread_t threads[WAITERS];
	char names[WAITERS][24];
	clockid_t clock;
	double used;

	write_file("full", 64 * MIB);
	set("full", "user.gpumem.pin", "1");
	for (int i = 0; i < WAITERS; i++) {
		snprintf(names[i], sizeof(names[i]), "waiter%d", i);
		if (pthread_create(&threads[i], NULL, wait_for_room, names[i]))
			errx(EXIT_FAILURE, "cannot start a thread");
	}
	while (figure("waiters") < WAITERS)
		usleep(10000);
	if (clock_getcpuclockid(device->fs.daemon, &clock))
		errx(EXIT_FAILURE, "the daemon has no CPU clock");
	used = (double)gm_clock_ns(clock);
	sleep(2);
	used = ((double)gm_clock_ns(clock) - used) / GM_NS_PER_SECOND;
	judge("the daemon with 64 waiters, % of a CPU", 100 * used / 2, BENCH_AT_MOST, 2);
	set("full", "user.gpumem.pin", "0");
	for (int i = 0; i < WAITERS; i++)
		pthread_join(threads[i], NULL);
}

static const char *numbered(size_t number)
{
	static char name[24];

	snprintf(name, sizeof(name), "%zu", number);
	return name;
}

/* A daemon that the scheduler puts on another CPU answers slower, however many files it has. */
static void stay_on_this_cpu(void)
{
	cpu_set_t one;

	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	if (sched_setaffinity(0, sizeof(one), &one))
		err(EXIT_FAILURE, "sched_setaffinity");
}

/*
 * Each swapped file that comes back to a full device evicts one other. Two devices take turns, so
 * that both meet the same noise. The link is not slowed, for it would hide the cost of choosing.
 */
static void scaling(void)
{
	static const size_t files[2] = { FEW_FILES, 10 * FEW_FILES };
	static double seconds[2][EVICTIONS];
	double before[2], cost[2];

	stay_on_this_cpu();
	for (int d = 0; d < 2; d++) {
		device = &devices[d];
		mount_device(files[d] * SMALL_FILE, 0);
		for (size_t i = 0; i < files[d] + EVICTIONS; i++)
			write_file(numbered(i), SMALL_FILE);
		before[d] = moved(OUT);
	}
	for (size_t i = 0; i < 2 * EVICTIONS; i++) {
		double start = bench_now();

		device = &devices[i % 2];
		move_file(numbered(i / 2), IN);
		seconds[i % 2][i / 2] = bench_now() - start;
	}
	for (int d = 0; d < 2; d++) {
		device = &devices[d];
		if (moved(OUT) - before[d] < 0.9 * EVICTIONS * SMALL_FILE)
			errx(EXIT_FAILURE,
			     "files came back to a full device without evicting others");
		unmount_device();
		cost[d] = bench_median(seconds[d], EVICTIONS);
		printf("one eviction among %zu files: %.0f us\n", files[d], cost[d] * 1e6);
	}
	judge("one eviction, with ten times the files", cost[1] / cost[0], BENCH_AT_MOST, 1.5);
}

int main(void)
{
	const char *driver = bench_setting("GPUMEM_TEST_DRIVER") ?: "emu";

	setlinebuf(stdout);
	if (!strcmp(driver, "emu") && !bench_setting("GPUMEM_EMU_COSTS"))
		set_up_emulator();
	else
		measure_link(driver);
	printf("%slink: %.0f MiB/s in, %.0f MiB/s out (%s)\n", label, link_rate[IN] / MIB,
	       link_rate[OUT] / MIB, emu ? "emulated" : "plain pinned copies");

	mount_device(DEVICE_SIZE, DEVICE_SIZE);
	judge("first swap-out with swap_warm / link", first_swap_out("with swap_warm"),
	      BENCH_AT_LEAST, 0.85);
	/* Unused staging is unmapped after a second, so without it these would time registering. */
	if (!emu)
		steady_state("with swap_warm");
	unmount_device();

	mount_device(DEVICE_SIZE, 0);
	first_swap_out("without swap_warm");
	if (emu)
		steady_state("without swap_warm");
	unmount_device();

	mount_device(LONG_SWAP + 64 * MIB, 0);
	latency();
	unmount_device();

	mount_device(DEVICE_SIZE, 0);
	small_behind_large();
	unmount_device();

	mount_device(64 * MIB, 0);
	waiters();
	unmount_device();

	if (emu)
		scaling();
	else
		puts("not run: eviction among many files, whose cost the driver's would hide");
	return all_met ? EXIT_SUCCESS : EXIT_FAILURE;
}
