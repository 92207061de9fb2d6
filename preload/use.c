// SPDX-License-Identifier: Apache-2.0
/*
 * Any kernel may touch any of the program's memory, so the program has one use of all its leases.
 * It begins at a call that finds the gate shut, and gate.c ends it.
 *
 * To grow, the program asks for all its leases again, with the new one. That request holds nothing,
 * and the old use can be ended while it waits, so two growing programs cannot block each other.
 */
#include <stdlib.h>
#include <time.h>

#include "preload/preload.h"

/* A request names at most 4,096 leases, and a nested one must name some outer ones too. */
#define PART 4000
#define MAX_PARTS (65536 / PART + 1)
/* How long the first parts are held while a later one waits. */
#define PART_WAIT_MS 2000
#define PART_PAUSE_MS 100
/* With more leases than this, first try for the new one alone, or growing takes quadratic time. */
#define FEW 64
#define OWN_RECALL_MS 1000

struct parts {
	int uses[MAX_PARTS];
	size_t count;
};

struct gm_program gm_program;

static struct parts standing;
static pthread_t changer;
static _Atomic bool seizing;

static void take(void)
{
	gm_program.changing = true;
	changer = pthread_self();
	/* Or else each tick of a program's timer would restart its wait and its swap-in. */
	if (gm_run.swappable)
		gpumem_private_cancel_if(&seizing);
}

void gm_change_begin(void)
{
	while (gm_program.changing || seizing)
		gm_sleep(GM_NEVER);
	take();
}

void gm_change_end(void)
{
	gpumem_private_cancel_if(NULL);
	gm_program.changing = false;
	gm_wake();
}

bool gm_change_seize(void (*interrupt)(pthread_t changer), uint64_t until_ns)
{
	seizing = true;
	while (gm_program.changing && gm_now_ns() < until_ns) {
		interrupt(changer);
		gm_sleep(gm_now_ns() + 10 * GM_NS_PER_MS);
	}
	seizing = false;
	gm_wake();
	if (gm_program.changing)
		return false;
	take();
	return true;
}

static void end_parts(struct parts *parts)
{
	while (parts->count)
		gpumem_use_end(parts->uses[--parts->count]);
}

void gm_use_end(void)
{
	struct gm_file *file;

	end_parts(&standing);
	gm_for_each_file(file)
	{
		if (file->use)
			gpumem_use_end(file->use);
		file->use = 0;
	}
	gm_program.in_use = false;
}

/* Return: -EAGAIN if a later part did not get room, and the whole must be asked for again. */
static int begin_parts(struct gpumem_buffer **leases, size_t count, int timeout_ms,
		       struct parts *parts)
{
	for (size_t at = 0; at < count; at += PART) {
		const bool bounded = at && timeout_ms == GPUMEM_FOREVER;
		int use = gpumem_use_begin(leases + at, MIN(count - at, PART), 0,
					   bounded ? PART_WAIT_MS : timeout_ms);

		if (use >= 0) {
			parts->uses[parts->count++] = use;
			continue;
		}
		end_parts(parts);
		if (!bounded || (use != -ENOSPC && use != -EDEADLK))
			return use;
		nanosleep(&(struct timespec){ .tv_nsec = PART_PAUSE_MS * GM_NS_PER_MS }, NULL);
		return -EAGAIN;
	}
	for (size_t i = 0; i < parts->count; i++)
		gpumem_private_disown(parts->uses[i]);
	return 0;
}

static int begin_all(struct gpumem_buffer **leases, size_t count, int timeout_ms)
{
	struct parts parts = { .count = 0 };
	int err;

	gm_unlock();
	err = begin_parts(leases, count, timeout_ms, &parts);
	gm_lock();
	if (err)
		return err;
	gm_use_end();
	standing = parts;
	gm_program.in_use = true;
	return 0;
}

/* The first @outer @leases are named as held. Return: -EAGAIN if the use has ended meanwhile. */
static int begin_one(struct gm_file *fresh, struct gpumem_buffer **leases, size_t outer,
		     int timeout_ms)
{
	int around, use;

	gm_unlock();
	around = gpumem_use_begin(leases, outer, GPUMEM_NESTED, 0);
	use = around < 0 ? around : gpumem_use_begin(&fresh->buffer, 1, GPUMEM_NESTED, timeout_ms);
	if (around >= 0)
		gpumem_use_end(around);
	gm_lock();
	if (use < 0)
		return use;
	if (!gm_program.in_use) {
		gpumem_use_end(use);
		return -EAGAIN;
	}
	gpumem_private_disown(use);
	fresh->use = use;
	return 0;
}

static int begin(struct gm_file *fresh, struct gpumem_buffer **leases, int timeout_ms)
{
	const struct gm_file *file;
	size_t count = 0;

	gm_for_each_file(file) if (gm_file_is_lease(file)) leases[count++] = file->buffer;
	/* The use cannot end during a capture, so the daemon must know that this request holds it.
	 */
	if (fresh && gm_program.in_use && (gm_program.captures || gm_program.held))
		return begin_one(fresh, leases, MIN(count, PART), timeout_ms);
	if (fresh && gm_program.in_use && count > FEW && !begin_one(fresh, leases, 0, 0))
		return 0;
	if (fresh)
		leases[count++] = fresh->buffer;
	return begin_all(leases, count, timeout_ms);
}

/* Another thread's capture keeps this program in the way of one that is in ours. */
static bool outlast_captures(uint64_t until_ns)
{
	if (gm_program.held || gm_capture_is_own() || gm_now_ns() >= until_ns)
		return false;
	gm_change_end();
	while (gm_program.captures && gm_sleep(until_ns))
		;
	gm_change_begin();
	return true;
}

int gm_use_begin(struct gm_file *fresh, int timeout_ms)
{
	uint64_t until_ns = 0;

	while (fresh || !gm_program.in_use) {
		struct gpumem_buffer **leases;
		const struct gm_file *file;
		size_t count = 1;
		int err;

		gm_for_each_file(file) count++;
		leases = calloc(count, sizeof(struct gpumem_buffer *));
		err = leases ? begin(fresh, leases, timeout_ms) : -ENOMEM;
		free(leases);
		if (err == -EDEADLK) {
			until_ns = until_ns ?: gm_now_ns() + GM_OTHER_THREAD_WAIT_NS;
			if (outlast_captures(until_ns))
				continue;
		}
		if (err != -EINTR && err != -EAGAIN)
			return err;
		/* No CUDA call fails because of a signal. It may be from gm_change_seize(). */
		gm_change_end();
		gm_change_begin();
	}
	return 0;
}

bool gm_use_recall(void)
{
	const struct gm_file *file;
	bool mapped = false;

	gm_for_each_file(file)
	{
		if (!gm_file_is_lease(file))
			continue;
		gpumem_private_recall(file->buffer, OWN_RECALL_MS);
		mapped |= !(gpumem_buffer_flags(file->buffer) & GPUMEM_BUFFER_UNMAPPED);
	}
	return mapped;
}
