// SPDX-License-Identifier: Apache-2.0
/*
 * The range allocator: its speed beside malloc's, and how tightly it packs recorded traces.
 * Usage: range [TRACES], a folder whose pytorch/ holds CSV files of id,lower,upper,size.
 */
#include <err.h>
#include <glob.h>
#include <inttypes.h>
#include <string.h>

#include "core/mem/range.h"
#include "tests/bench/bench.h"
#include "tests/harness.h"

#define LIVE 10000
#define STEPS 1000000
#define ROUNDS 9
#define ENDLESS (UINT64_C(1) << 60)

struct step {
	uint32_t slot, size;
};

struct heap {
	struct gm_ranges *ranges;
	struct gm_span span;
};

struct event {
	uint64_t time, size;
	size_t buffer;
	bool frees;
};

static void *checked(void *pointer)
{
	if (!pointer)
		errx(EXIT_FAILURE, "out of memory");
	return pointer;
}

static void heap_open(struct heap *heap)
{
	heap->ranges = checked(gm_ranges_new());
	if (gm_span_add(heap->ranges, &heap->span, ENDLESS))
		errx(EXIT_FAILURE, "out of memory");
}

static void heap_close(struct heap *heap)
{
	gm_span_remove(heap->ranges, &heap->span);
	gm_ranges_free(heap->ranges);
}

static void *heap_alloc(struct heap *heap, uint64_t size)
{
	struct gm_range *block;

	if (!heap)
		return checked(malloc(size));
	return checked(gm_range_alloc(heap->ranges, size, &block) ? NULL : block);
}

static void heap_free(struct heap *heap, void *block)
{
	if (heap)
		gm_range_free(heap->ranges, block);
	else
		free(block);
}

/* Return: nanoseconds for a free and an allocation, from @heap or, if that is NULL, malloc. */
static double churn(struct heap *heap, const struct step *steps)
{
	static void *blocks[LIVE];
	double start, elapsed;

	for (int i = 0; i < LIVE; i++)
		blocks[i] = heap_alloc(heap, steps[STEPS - 1 - i].size);
	start = bench_now();
	for (const struct step *step = steps; step < steps + STEPS; step++) {
		heap_free(heap, blocks[step->slot]);
		blocks[step->slot] = heap_alloc(heap, step->size);
	}
	elapsed = bench_now() - start;
	for (int i = 0; i < LIVE; i++)
		heap_free(heap, blocks[i]);
	return elapsed * 1e9 / STEPS;
}

/* Sizes are spread evenly over the powers of two from 256 bytes to 2^@bits. */
static bool race_malloc(unsigned int bits, const char *label)
{
	static struct step steps[STEPS];
	double ours[ROUNDS], theirs[ROUNDS], our_time, their_time;
	uint64_t seed = 1;
	struct heap heap;
	char what[80];

	for (int i = 0; i < STEPS; i++) {
		uint32_t low = GM_RANGE_ALIGN << th_random(&seed) % (bits - 8);

		steps[i].slot = th_random(&seed) % LIVE;
		steps[i].size = low + th_random(&seed) % low;
	}
	heap_open(&heap);
	for (int round = 0; round < ROUNDS; round++) {
		ours[round] = churn(&heap, steps);
		theirs[round] = churn(NULL, steps);
	}
	heap_close(&heap);

	our_time = bench_median(ours, ROUNDS);
	their_time = bench_median(theirs, ROUNDS);
	snprintf(what, sizeof(what), "free+alloc to %s: %.0f ns / malloc's %.0f ns", label,
		 our_time, their_time);
	return bench_verdict(what, our_time / their_time, BENCH_AT_MOST, 1);
}

/* By time; frees before allocations; then by row. */
static int event_order(const void *left, const void *right)
{
	const struct event *a = left, *b = right;

	if (a->time != b->time)
		return a->time < b->time ? -1 : 1;
	if (a->frees != b->frees)
		return a->frees ? -1 : 1;
	return (a->buffer > b->buffer) - (a->buffer < b->buffer);
}

static size_t read_trace(const char *path, struct event **events)
{
	FILE *file = fopen(path, "re"), *list;
	size_t buffers = 0, bytes;
	char line[256];

	if (!file)
		err(EXIT_FAILURE, "%s", path);
	list = checked(open_memstream((char **)events, &bytes));
	for (size_t row = 1; fgets(line, sizeof(line), file); row++) {
		struct event pair[2] = { { .buffer = buffers },
					 { .buffer = buffers, .frees = true } };

		if (row == 1)
			continue;
		if (sscanf(line, "%*[^,],%" SCNu64 ",%" SCNu64 ",%" SCNu64, &pair[0].time,
			   &pair[1].time, &pair[0].size) != 3 ||
		    pair[0].time >= pair[1].time || pair[0].size > ENDLESS >> 20)
			errx(EXIT_FAILURE, "%s:%zu: expected id,lower,upper,size", path, row);
		if (!pair[0].size)
			continue;
		pair[1].size = pair[0].size;
		fwrite(pair, sizeof(pair), 1, list);
		buffers++;
	}
	fclose(file);
	if (fclose(list) || !buffers)
		errx(EXIT_FAILURE, "%s: no buffers were read", path);
	qsort(*events, 2 * buffers, sizeof(**events), event_order);
	return buffers;
}

static bool replay(const char *path)
{
	uint64_t live = 0, peak = 0, high_water = 0;
	struct event *events;
	size_t buffers = read_trace(path, &events);
	void **blocks = checked(calloc(buffers, sizeof(void *)));
	struct heap heap;
	char what[80];

	heap_open(&heap);
	for (const struct event *event = events; event < events + 2 * buffers; event++) {
		if (event->frees) {
			heap_free(&heap, blocks[event->buffer]);
			live -= event->size;
			continue;
		}
		blocks[event->buffer] = heap_alloc(&heap, event->size);
		live += event->size;
		if (live > peak)
			peak = live;
		if (heap.span.last->offset > high_water)
			high_water = heap.span.last->offset;
	}
	heap_close(&heap);
	free(blocks);
	free(events);

	snprintf(what, sizeof(what), "high-water / peak live, %s", basename(path));
	return bench_verdict(what, (double)high_water / (double)peak, BENCH_AT_MOST, 1.12);
}

static bool replay_all(const char *traces)
{
	char pattern[4096];
	bool met = true;
	glob_t found;

	snprintf(pattern, sizeof(pattern), "%s/pytorch/*.csv", traces);
	if (glob(pattern, 0, NULL, &found))
		errx(EXIT_FAILURE, "no trace matches %s", pattern);
	for (size_t i = 0; i < found.gl_pathc; i++)
		met &= replay(found.gl_pathv[i]);
	globfree(&found);
	return met;
}

int main(int argc, char **argv)
{
	const char *traces = argc > 1 ? argv[1] : bench_setting("TRACES");
	bool met = race_malloc(12, "4 KiB");

	met &= race_malloc(16, "64 KiB");
	met &= race_malloc(21, "2 MiB");
	if (traces)
		met &= replay_all(traces);
	else
		puts("high-water marks: skipped, since TRACES is not set");
	return !met;
}
