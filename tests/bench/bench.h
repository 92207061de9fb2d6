/* SPDX-License-Identifier: Apache-2.0 */
/* What the benchmarks share. Each exits 0 if it met its targets, 1 if not, and 4 if skipped. */
#ifndef GM_TESTS_BENCH_BENCH_H
#define GM_TESTS_BENCH_BENCH_H

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define BENCH_SKIPPED 4

enum bench_bound {
	BENCH_AT_LEAST,
	BENCH_AT_MOST
};

/** bench_now() - seconds on the monotonic clock. */
static inline double bench_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static inline int bench_compare(const void *a, const void *b)
{
	double x = *(const double *)a, y = *(const double *)b;

	return (x > y) - (x < y);
}

/** bench_median() - the median of @count > 0 samples, which it sorts. */
static inline double bench_median(double *samples, size_t count)
{
	qsort(samples, count, sizeof(*samples), bench_compare);
	return (samples[(count - 1) / 2] + samples[count / 2]) / 2;
}

/** bench_setting() - an environment variable, or NULL if it is unset or empty. */
static inline const char *bench_setting(const char *name)
{
	const char *value = getenv(name);

	return value && *value ? value : NULL;
}

/** bench_verdict() - print a figure beside its target. Return: whether it meets it. */
static inline bool bench_verdict(const char *what, double figure, enum bench_bound bound,
				 double target)
{
	bool met = bound == BENCH_AT_LEAST ? figure >= target : figure <= target;

	printf("%-52s %10.3f  target %s %-6g %s\n", what, figure,
	       bound == BENCH_AT_LEAST ? ">=" : "<=", target, met ? "met" : "MISSED");
	return met;
}

#endif
