// SPDX-License-Identifier: Apache-2.0
/*
 * The bytes that each policy swaps in, through a real mount, against the least possible.
 *
 * $POLICY_TRACE names a file of requests, one model number on a line. The other patterns are made
 * here, from $POLICY_SEED. Arguments are shell patterns that choose among them by name.
 *
 * Only bytes are counted, so the emulator is given a small granule, and sizes are in granules.
 */
#include <err.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "include/gpumem.h"
#include "tests/bench/bench.h"
#include "tests/bench/mount.h"
#include "tests/harness.h"

#define GRANULE 65536L
#define MODEL (10 * GRANULE)
#define SMALL_FILE 4096
#define FILES_MOST 4096
#define STEPS_MOST 1000000
#define CYCLE_TARGET 1.25
#define TRACE_TARGET 0.94
#define ANY_TARGET 1.15

enum action {
	ATTACH,
	PREFETCH,
	PIN,
	PAIR, /* a working set of the file and the next one */
	/* These swap nothing in. */
	READ,
	WRITE,
	SCRATCH, /* write a new file of the same size, and delete the previous such file */
};

static struct {
	enum action action;
	int file;
} steps[STEPS_MOST];
static int step_count, file_count;
static long sizes[FILES_MOST];
static enum action usual; /* how the pattern in hand asks for a file */
static bool presized; /* it gives each file its size before writing it */
static uint64_t seed;

/* Patterns */

static int below(int bound)
{
	return (int)(th_random(&seed) % (uint64_t)bound);
}

static void step(enum action action, int file)
{
	if (file < 0 || file + 1 >= FILES_MOST || step_count == STEPS_MOST)
		errx(EXIT_FAILURE, "a pattern may have %d requests, for files 0 to %d", STEPS_MOST,
		     FILES_MOST - 2);
	steps[step_count].action = action;
	steps[step_count++].file = file;
	file_count = MAX(file_count, file + 1 + (action == PAIR));
}

static void use(int file)
{
	step(usual, file);
}

static void rounds(int first, int files, int count)
{
	for (int i = 0; i < files * count; i++)
		use(first + i % files);
}

static void unequal_sizes(int files)
{
	for (int i = 0; i < files; i++)
		sizes[i] = (2 + i * 7 % 19) * GRANULE;
}

static void small_sizes(int first, int files)
{
	for (int i = first; i < first + files; i++)
		sizes[i] = SMALL_FILE;
}

/* File n is drawn in proportion to 1 / (n + 1). */
static int zipf_draw(int files)
{
	for (;;) {
		int file = below(files);

		if (!below(file + 1))
			return file;
	}
}

static void trace(int unused)
{
	const char *path = bench_setting("POLICY_TRACE");
	FILE *in = fopen(path, "re");
	char line[32], *end;

	(void)unused;
	if (!in)
		err(EXIT_FAILURE, "%s", path);
	while (fgets(line, sizeof(line), in)) {
		long model = strtol(line, &end, 10);

		if (end == line || end[strspn(end, "\r\n")])
			errx(EXIT_FAILURE, "%s: line %d is not a number", path, step_count + 1);
		use((int)MAX(MIN(model, INT_MAX - 1), -1));
	}
	fclose(in);
}

static void cycle(int files)
{
	rounds(0, files, files > 20 ? 20 : 60);
}

static void cycle_unequal(int files)
{
	unequal_sizes(files);
	cycle(files);
}

/* With the usual granule, these are files of 64 MiB. */
static void cycle_large(int files)
{
	for (int i = 0; i < files; i++)
		sizes[i] = 32 * GRANULE;
	cycle(files);
}

/* Such files have no small extents. */
static void cycle_presized(int files)
{
	presized = true;
	cycle_large(files);
}

static void cycle_small(int files)
{
	small_sizes(0, files);
	rounds(0, files, 20);
}

static void cycle_after_another(int files)
{
	rounds(files, 2 * files, 2);
	rounds(0, files, 100);
}

static void cycle_with_hot_file(int files)
{
	for (int i = 0; i < 60 * files; i++) {
		use(i % files);
		use(files);
	}
}

static void cycle_with_noise(int percent)
{
	for (int i = 0; i < 1000; i++) {
		use(i % 12);
		if (below(100) < percent)
			use(below(12));
	}
}

static void cycle_prefetched(int files)
{
	for (int i = 0; i < 60 * files; i++) {
		step(PREFETCH, (i + 1) % files);
		use(i % files);
	}
}

static void cycle_with_reads(int files)
{
	for (int i = 0; i < 60 * files; i++) {
		step(READ, i % files);
		use(i % files);
		step(i % 5 ? READ : WRITE, i % files);
	}
}

static void cycle_with_skips(int files)
{
	for (int i = 0; i < 80 * files; i++)
		if (below(10))
			use(i % files);
}

static void cycle_with_scratch(int files)
{
	for (int i = 0; i < 60 * files; i++) {
		use(i % files);
		if (!below(4))
			step(SCRATCH, 0);
	}
}

static void cycles_in_turn(int files)
{
	for (int i = 0; i < 20; i++)
		rounds(i % 5 * files, files, 4);
}

static void to_and_fro(int files)
{
	for (int i = 0; i < 1000; i++)
		use(abs(i % (2 * files - 2) - (files - 1)));
}

static void zipf(int files)
{
	for (int i = 0; i < 2000; i++)
		use(zipf_draw(files));
}

static void zipf_unequal(int files)
{
	unequal_sizes(files);
	zipf(files);
}

/* Popular files are attached, while a burst of reads goes to any. */
static void zipf_with_reads(int files)
{
	for (int i = 0; i < 1500; i++) {
		use(zipf_draw(files));
		step(READ, below(files));
	}
}

static void small_beside_large(int files)
{
	small_sizes(20, files);
	for (int i = 0; i < 1000; i++) {
		use(zipf_draw(20));
		for (int small = 0; small < 5; small++)
			step(below(2) ? PREFETCH : READ, 20 + below(files));
	}
}

static void uniform(int files)
{
	for (int i = 0; i < 1500; i++)
		use(below(files));
}

/* Seven files at random, of which three are replaced every @period requests. */
static void shifting(int period)
{
	int set[] = { 0, 1, 2, 3, 4, 5, 6 }, next = 7;

	for (int i = 1; i <= 20 * period; i++) {
		use(set[below(7)]);
		for (int at = below(7), left = 3; i % period == 0 && left; left--)
			set[(at + left) % 7] = next++;
	}
}

static void sliding(int files)
{
	for (int i = 0; i < 2000; i++)
		use(i / 20 + below(files));
}

static void scans(int files)
{
	for (int round = 0; round < 12; round++) {
		for (int i = 0; i < 100; i++)
			use(below(6));
		rounds(6, files, 1);
	}
}

static void phases(int length)
{
	for (int phase = 0; phase < 2400 / length; phase++) {
		int first = below(20);

		for (int i = 0; i < length; i++)
			use(first + (phase % 3 == 0 ? i % 9 :
				     phase % 3 == 1 ? below(7) :
						      zipf_draw(20)));
	}
}

static const struct pattern {
	const char *name;
	void (*make)(int argument);
	int argument;
	int room; /* in granules */
	enum action usual;
	double of_least; /* a target, or 0 */
} patterns[] = {
	{ "trace, room for 3.5", trace, 0, 35, PREFETCH, 0 },
	{ "trace, room for 5.5", trace, 0, 55, PIN, 0 },
	{ "trace, room for 10.5", trace, 0, 105, PIN, 0 },
	{ "cycle of 3 in 2.5", cycle, 3, 25, ATTACH, CYCLE_TARGET },
	{ "cycle of 5 in 4", cycle, 5, 40, PIN, CYCLE_TARGET },
	{ "cycle of 11 in 10", cycle, 11, 100, ATTACH, CYCLE_TARGET },
	{ "cycle of 20 in 10", cycle, 20, 100, PIN, CYCLE_TARGET },
	{ "cycle of 110 in 100", cycle, 110, 1000, PREFETCH, CYCLE_TARGET },
	{ "cycle of unequal sizes", cycle_unequal, 14, 125, ATTACH, CYCLE_TARGET },
	{ "cycle of 1,200 small files", cycle_small, 1200, 64, PREFETCH, CYCLE_TARGET },
	{ "cycle after another", cycle_after_another, 11, 100, PIN, CYCLE_TARGET },
	{ "cycle with a hot file", cycle_with_hot_file, 11, 100, ATTACH, CYCLE_TARGET },
	{ "cycle with 3% of noise", cycle_with_noise, 3, 100, PREFETCH, CYCLE_TARGET },
	{ "cycle with 10% of noise", cycle_with_noise, 10, 100, PIN, CYCLE_TARGET },
	{ "cycle, prefetched ahead", cycle_prefetched, 12, 100, ATTACH, CYCLE_TARGET },
	{ "cycle with reads and writes", cycle_with_reads, 11, 100, ATTACH, CYCLE_TARGET },
	{ "cycle of working sets", cycle, 11, 100, PAIR, CYCLE_TARGET },
	{ "cycle of 11 in 10.5", cycle, 11, 105, PREFETCH, CYCLE_TARGET },
	{ "cycle 2% over", cycle_large, 8, 250, ATTACH, CYCLE_TARGET },
	{ "cycle 2% over, presized", cycle_presized, 8, 250, PIN, CYCLE_TARGET },
	{ "cycle 10% over, presized", cycle_presized, 8, 230, PREFETCH, CYCLE_TARGET },
	{ "cycle that skips 10%", cycle_with_skips, 12, 100, PIN, CYCLE_TARGET },
	{ "cycle with scratch files", cycle_with_scratch, 11, 100, PIN, 0 },
	{ "short cycles that fit", cycles_in_turn, 8, 80, PIN, 0 },
	{ "short cycles that do not", cycles_in_turn, 9, 80, PREFETCH, 0 },
	{ "to and fro", to_and_fro, 13, 100, PIN, 0 },
	{ "Zipf", zipf, 40, 80, ATTACH, 0 },
	{ "Zipf, unequal sizes", zipf_unequal, 40, 100, PIN, 0 },
	{ "Zipf, working sets", zipf, 40, 80, PAIR, 0 },
	{ "Zipf, with bursts of reads", zipf_with_reads, 40, 80, PIN, 0 },
	{ "small files beside large", small_beside_large, 1000, 120, PIN, 0 },
	{ "uniform", uniform, 12, 80, PREFETCH, 0 },
	{ "shifting every 200", shifting, 200, 80, PREFETCH, 0 },
	{ "shifting every 40", shifting, 40, 80, ATTACH, 0 },
	{ "sliding", sliding, 7, 80, PIN, 0 },
	{ "scans", scans, 40, 80, PREFETCH, 0 },
	{ "long phases", phases, 400, 80, PIN, 0 },
	{ "short phases", phases, 40, 80, PREFETCH, 0 },
};

/*
 * Belady's rule, byte by byte: what leaves is what is wanted last. It is a lower bound, since it
 * sets no room aside for scratch files, and may split a working set.
 */
static double least_possible(long room)
{
	static int wanted[2 * STEPS_MOST], again[2 * STEPS_MOST], next[FILES_MOST];
	long held[FILES_MOST] = { 0 }, total = 0;
	double swapped_in = 0;
	int count = 0;

	for (int i = 0; i < step_count; i++) {
		if (steps[i].action < READ)
			wanted[count++] = steps[i].file;
		if (steps[i].action == PAIR)
			wanted[count++] = steps[i].file + 1;
	}
	for (int file = 0; file < file_count; file++)
		next[file] = INT_MAX;
	for (int i = count; i--;) {
		again[i] = next[wanted[i]];
		next[wanted[i]] = i;
	}
	/* Before the first request the files are written, which swaps nothing in. */
	for (int i = -file_count; i < count; i++) {
		int file = i < 0 ? i + file_count : wanted[i];

		if (i >= 0) {
			swapped_in += (double)(sizes[file] - held[file]);
			next[file] = again[i];
		}
		total += sizes[file] - held[file];
		held[file] = sizes[file];
		while (total > room) {
			int last = file;
			long taken;

			for (int other = 0; other < file_count; other++)
				if (held[other] && other != file &&
				    (last == file || next[other] > next[last]))
					last = other;
			taken = MIN(held[last], total - room);
			held[last] -= taken;
			total -= taken;
		}
	}
	return swapped_in;
}

/* Requests */

static struct bench_mount fs;
static struct gpumem *mount;

static void check(int result)
{
	if (result < 0)
		errx(EXIT_FAILURE, "%s", gpumem_error());
}

static const char *path_of(int file)
{
	static char path[sizeof(fs.dir) + 16];

	snprintf(path, sizeof(path), "%s/%d", fs.dir, file);
	return path;
}

/* Read or write a whole file, in several calls. */
static void transfer(const char *path, long size, int flags)
{
	static char data[4 * GRANULE] = "data";
	int fd = open(path, flags | O_CLOEXEC, 0600);

	if (presized && flags & O_CREAT && ftruncate(fd, size))
		err(EXIT_FAILURE, "%s", path);
	for (long done = 0, moved; done < size; done += moved) {
		size_t part = MIN(sizeof(data), (size_t)(size - done));

		moved = flags == O_RDONLY ? read(fd, data, part) : write(fd, data, part);
		if (moved <= 0)
			err(EXIT_FAILURE, "%s", path);
	}
	close(fd);
}

static void hold_pair(int file)
{
	struct gpumem_stat stat;
	struct gpumem_set *set;
	uint64_t handles[2];

	for (int i = 0; i < 2; i++) {
		check(gpumem_stat(path_of(file + i), &stat));
		handles[i] = stat.handle;
	}
	check(gpumem_set_pin(mount, handles, NULL, 2, 0, &set));
	gpumem_set_unpin(set);
}

static void request(enum action action, int file)
{
	struct gpumem_buffer *buffer;

	switch (action) {
	case ATTACH:
		check(gpumem_attach(mount, path_of(file), 0, &buffer));
		check(gpumem_detach(buffer));
		break;
	case PREFETCH:
		check(gpumem_prefetch(path_of(file)));
		break;
	case PIN:
		check(gpumem_pin(path_of(file)));
		check(gpumem_unpin(path_of(file)));
		break;
	case PAIR:
		hold_pair(file);
		break;
	case READ:
	case WRITE:
		transfer(path_of(file), sizes[file], action == READ ? O_RDONLY : O_WRONLY);
		break;
	case SCRATCH:
		unlink(path_of(-1));
		transfer(path_of(-1), sizes[file], O_WRONLY | O_CREAT | O_EXCL);
		break;
	}
}

static double swapped_in(const char *policy, long room)
{
	char options[80];
	double bytes;

	snprintf(options, sizeof(options), "size=%ld,swap=1G,policy=%s", room, policy);
	bench_mount_gpumemfs(&fs, options);
	check(gpumem_open(fs.top, &mount));
	for (int file = 0; file < file_count; file++)
		transfer(path_of(file), sizes[file], O_WRONLY | O_CREAT | O_EXCL);
	for (int i = 0; i < step_count; i++)
		request(steps[i].action, steps[i].file);
	bytes = (double)bench_read_number(fs.top, "sys/dev0/stats", "swap_in_bytes");
	gpumem_close(mount);
	bench_unmount(&fs);
	return bytes;
}

struct result {
	const struct pattern *pattern;
	double least, lru, adaptive;
};

static struct result measure(const struct pattern *pattern)
{
	long room = pattern->room * GRANULE;
	struct result result = { .pattern = pattern };

	seed = strtoull(bench_setting("POLICY_SEED") ?: "1", NULL, 0);
	step_count = file_count = 0;
	usual = pattern->usual;
	presized = false;
	for (int file = 0; file < FILES_MOST; file++)
		sizes[file] = MODEL;
	pattern->make(pattern->argument);
	result.least = least_possible(room);
	if (!result.least)
		errx(EXIT_FAILURE, "%s: nothing has to be swapped in", pattern->name);
	result.lru = swapped_in("lru", room);
	result.adaptive = swapped_in("adaptive", room);
	return result;
}

static bool report(const struct result *result)
{
	const struct pattern *pattern = result->pattern;
	double least = result->least, lru = result->lru, adaptive = result->adaptive;
	char what[128];
	bool met;

	snprintf(what, sizeof(what), "%-28s %5.2f %5.2f / LRU", pattern->name, lru / least,
		 adaptive / least);
	met = bench_verdict(what, adaptive / lru, BENCH_AT_MOST,
			    pattern->make == trace ? TRACE_TARGET : ANY_TARGET);
	snprintf(what, sizeof(what), "%40s / the least", "");
	if (pattern->of_least)
		met &= bench_verdict(what, adaptive / least, BENCH_AT_MOST, pattern->of_least);
	return met;
}

static bool chosen(const char *name, int argc, char **argv)
{
	for (int i = 1; i < argc; i++)
		if (!fnmatch(argv[i], name, 0))
			return true;
	return argc == 1;
}

int main(int argc, char **argv)
{
	struct result results[sizeof(patterns) / sizeof(patterns[0])];
	char granule[32];
	bool met = true;
	int measured = 0;

	snprintf(granule, sizeof(granule), "%ld", GRANULE);
	setenv("GPUMEM_EMU_GRANULARITY", granule, 1);
	setenv("GPUMEM_TEST_DRIVER", "emu", 1);
	for (size_t i = 0; i < sizeof(patterns) / sizeof(patterns[0]); i++) {
		if (!chosen(patterns[i].name, argc, argv))
			continue;
		if (patterns[i].make == trace && !bench_setting("POLICY_TRACE")) {
			printf("%s: skipped, since POLICY_TRACE is not set\n", patterns[i].name);
			continue;
		}
		results[measured++] = measure(&patterns[i]);
	}
	puts("bytes swapped in by lru and by adaptive, over the least possible; then adaptive's:");
	for (int i = 0; i < measured; i++)
		met &= report(&results[i]);
	return measured ? !met : BENCH_SKIPPED;
}
