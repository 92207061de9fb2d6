// SPDX-License-Identifier: Apache-2.0
/*
 * Delaying calls by their modelled cost on a GPU. Each piece of work adds its cost to the time at
 * which the call may return, and the call sleeps until then once it has dropped the lock. That time
 * counts from the start of the call, so the emulator's own work is part of the cost and not added
 * to it.
 *
 * The host cannot copy as fast as a GPU's link, so everything is slowed by the factor that lets it
 * keep up.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "cuda/emu/emu.h"

#define MIB (1 << 20)
#define GIB (1 << 30)
#define TRIAL_SIZE ((size_t)16 << 20)
#define TRIALS 3

static __thread uint64_t began, due;
static uint64_t handles_free; /* when the next handle call may start; they never overlap */

void emu_cost_begin(void)
{
	began = emu_now();
	due = 0;
}

static void add(double units, enum emu_cost cost)
{
	due = MAX(due, began) + (uint64_t)(units * (double)emu.costs[cost] * (double)emu.slowdown);
}

void emu_cost_add(enum emu_cost cost)
{
	bool on_handle = cost >= EMU_COST_CREATE && cost <= EMU_COST_IMPORT;

	if (!emu.costs[cost])
		return;
	if (on_handle)
		due = MAX(due, handles_free);
	add(1, cost);
	if (on_handle)
		handles_free = due;
}

void emu_cost_add_bytes(enum emu_cost cost, size_t bytes)
{
	if (emu.costs[cost])
		add((double)bytes / GIB, cost);
}

uint64_t emu_cost_due(void)
{
	return due;
}

static double link_rate(int64_t thousandths_of_mib)
{
	return (double)thousandths_of_mib * MIB / 1000;
}

double emu_cost_bandwidth(enum gm_emu_direction direction)
{
	enum emu_cost cost = direction == GM_EMU_DOWNLOAD ? EMU_COST_DOWNLOAD : EMU_COST_UPLOAD;

	if (!emu.slowdown || direction == GM_EMU_LOCAL || direction == GM_EMU_FILL)
		return 0;
	return link_rate(emu.costs[cost]) / (double)emu.slowdown;
}

/* Time a copy into untouched memory, the slowest case. Return: nanoseconds, or UINT64_MAX. */
static uint64_t time_first_upload(char *host)
{
	struct emu_memory *memory = calloc(1, sizeof(*memory) + TRIAL_SIZE / EMU_HUGE_PAGE);
	char *base = emu_pages_reserve(TRIAL_SIZE, EMU_HUGE_PAGE, 0);
	uint64_t elapsed = UINT64_MAX;

	if (memory && base &&
	    mmap(base, TRIAL_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED,
		 -1, 0) != MAP_FAILED) {
		uint64_t start = emu_now();

		memory->size = TRIAL_SIZE;
		pthread_mutex_init(&memory->warming, NULL);
		emu_pages_copy(&(struct emu_place){ memory, base, 0 },
			       &(struct emu_place){ NULL, host, 0 }, TRIAL_SIZE);
		elapsed = emu_now() - start;
		pthread_mutex_destroy(&memory->warming);
	}
	if (base)
		munmap(base, TRIAL_SIZE);
	free(memory);
	return elapsed;
}

int64_t emu_cost_measure_slowdown(const int64_t costs[EMU_COSTS])
{
	double rate = link_rate(MAX(costs[EMU_COST_UPLOAD], costs[EMU_COST_DOWNLOAD])), factor;
	uint64_t best = UINT64_MAX;
	char *host;

	if (rate == 0)
		return 1;
	host = malloc(TRIAL_SIZE);
	if (!host)
		return 0;
	memset(host, 1, TRIAL_SIZE);
	for (int i = 0; i < TRIALS; i++) {
		uint64_t elapsed = time_first_upload(host);

		best = MIN(best, elapsed);
	}
	free(host);
	factor = rate * (double)best / EMU_NS_PER_SECOND / TRIAL_SIZE + 1;
	return best == UINT64_MAX ? 0 : (int64_t)MIN(factor, EMU_MAX_SLOWDOWN);
}
