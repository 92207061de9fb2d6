// SPDX-License-Identifier: Apache-2.0
/*
 * The table of uses. A use is known by a number, like a descriptor, so that any thread can end it
 * and the library still knows which thread was inside it. Entries are kept for reuse, so that a use
 * normally allocates nothing.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "lib/lease.h"

/* A number is an index, and above it a count that tells one use of the entry from the next. */
#define MAX_USES 65536
#define LAST_ROUND (INT_MAX - (MAX_USES - 1))

static struct {
	struct gm_use **entries;
	unsigned int size, epoch;
	LIST_HEAD(, gm_use) busy, spare;
	LIST_HEAD(, gm_drain) drains;
	int watchers;
	uint64_t last_thread;
} table;

static __thread struct {
	uint64_t id; /* never reused, unlike a pthread_t */
	unsigned int pauses;
} thread;

/* The uses that a child inherits can still be ended, but they no longer hold anything. */
static void check_fork(void)
{
	struct gm_use *use;

	if (table.epoch == gm_process_epoch())
		return;
	table.epoch = gm_process_epoch();
	table.watchers = 0;
	LIST_INIT(&table.drains);
	LIST_FOREACH(use, &table.busy, link) {
		use->count = use->wanted = use->thread = 0;
		use->asking = false;
	}
}

static int add_entry(void)
{
	struct gm_use **entries, *use;

	if (table.size == MAX_USES)
		return -E2BIG;
	if (!(table.size & (table.size - 1))) {
		entries = reallocarray(table.entries, table.size * 2 ?: 1, sizeof(struct gm_use *));
		if (!entries)
			return -ENOMEM;
		table.entries = entries;
	}
	use = calloc(1, sizeof(*use));
	if (!use)
		return -ENOMEM;
	use->number = (int)table.size;
	table.entries[table.size++] = use;
	LIST_INSERT_HEAD(&table.spare, use, link);
	return 0;
}

int gm_use_new(struct gpumem_buffer *const *buffers, size_t count, struct gm_use **result)
{
	struct gm_use *use;
	int err;

	check_fork();
	err = LIST_EMPTY(&table.spare) ? add_entry() : 0;
	if (err)
		return err;
	use = LIST_FIRST(&table.spare);
	if (use->capacity < count) {
		void *more = reallocarray(use->buffers, count, sizeof(struct gpumem_buffer *));

		if (!more)
			return -ENOMEM;
		use->buffers = more;
		use->capacity = count;
	}
	for (size_t i = 0; i < count; i++)
		use->buffers[i] = buffers[i];
	use->count = use->wanted = count;
	use->thread = thread.id ?: (thread.id = ++table.last_thread);
	use->paused_ns = GM_NEVER;
	use->number = (use->number >= LAST_ROUND ? use->number % MAX_USES : use->number) + MAX_USES;
	LIST_REMOVE(use, link);
	LIST_INSERT_HEAD(&table.busy, use, link);
	*result = use;
	return 0;
}

void gm_use_count(struct gm_use *use, size_t wanted)
{
	while (use->wanted > wanted) {
		struct gpumem_buffer *buffer = use->buffers[--use->wanted];

		buffer->uses++;
		if (!buffer->lease)
			continue;
		buffer->lease->work = GM_WORK_QUEUED;
		__atomic_store_n(&buffer->lease->record->uses, buffer->uses, __ATOMIC_RELAXED);
	}
}

void gm_use_drop(struct gm_use *use, uint64_t now)
{
	for (; use->wanted < use->count; use->wanted++) {
		struct gpumem_buffer *buffer = use->buffers[use->wanted];
		struct gm_wire_record *record;

		if (!buffer)
			continue;
		buffer->uses--;
		if (!buffer->lease)
			continue;
		/* The daemon must not see the buffer unused, and the time of an earlier use. */
		record = buffer->lease->record;
		__atomic_store_n(&record->last_ns, now, __ATOMIC_RELAXED);
		__atomic_store_n(&record->ended, record->ended + 1, __ATOMIC_RELAXED);
		__atomic_store_n(&record->uses, buffer->uses, __ATOMIC_RELEASE);
	}
	if (table.watchers)
		gm_process_wake();
}

void gm_use_free(struct gm_use *use)
{
	use->open = false;
	LIST_REMOVE(use, link);
	LIST_INSERT_HEAD(&table.spare, use, link);
}

int gpumem_use_end(int number)
{
	const unsigned int index = (unsigned int)number % MAX_USES;
	const uint64_t now = gm_now_ns();
	struct gm_use *use;
	char name[32];
	bool found;

	gm_process_lock();
	check_fork();
	use = index < table.size ? table.entries[index] : NULL;
	found = use && use->number == number && use->open;
	if (found) {
		gm_use_drop(use, now);
		gm_use_free(use);
	}
	gm_process_unlock();
	if (found)
		return 0;
	snprintf(name, sizeof(name), "use %d", number);
	return gm_error_say(-EBADF, name, "no such use is under way; end each one once");
}

struct gm_use *gm_use_next(const struct gm_use *use)
{
	check_fork();
	return use ? LIST_NEXT(use, link) : LIST_FIRST(&table.busy);
}

bool gm_use_is_outer(const struct gm_use *use)
{
	return use->open && use->count && use->thread == thread.id;
}

bool gm_use_has(const struct gm_use *use, const struct gpumem_buffer *buffer)
{
	for (size_t i = 0; i < use->count; i++)
		if (use->buffers[i] == buffer)
			return true;
	return false;
}

bool gm_use_inside(const struct gpumem_buffer *buffer)
{
	const struct gm_use *use;

	gm_for_each_use(use)
		if (gm_use_is_outer(use) && (!buffer || gm_use_has(use, buffer)))
			return true;
	return false;
}

uint64_t gm_use_gpus(const struct gm_use *use)
{
	uint64_t gpus = 0;

	for (size_t i = 0; i < use->count; i++)
		if (use->buffers[i])
			gpus |= use->buffers[i]->gpus;
	return gpus;
}

bool gm_use_open_on(uint64_t gpus, uint64_t now)
{
	const struct gm_use *use;

	gm_for_each_use(use)
		if (use->open && now < use->paused_ns && gm_use_gpus(use) & gpus)
			return true;
	return false;
}

void gm_use_forget(struct gpumem_buffer *buffer)
{
	struct gm_use *use;

	if (!buffer->uses)
		return;
	gm_for_each_use(use)
		for (size_t i = 0; i < use->count; i++)
			if (use->buffers[i] == buffer)
				use->buffers[i] = NULL;
	buffer->uses = 0;
}

void gm_use_watch(int change)
{
	check_fork();
	table.watchers += change;
}

bool gm_use_is_watched(void)
{
	return table.watchers;
}

void gm_drain_begin(struct gm_drain *drain)
{
	gm_use_watch(1);
	LIST_INSERT_HEAD(&table.drains, drain, link);
}

void gm_drain_end(struct gm_drain *drain)
{
	LIST_REMOVE(drain, link);
	drain->gpus = 0;
	gm_use_watch(-1);
	gm_process_wake();
}

bool gm_drain_blocks(uint64_t gpus, uint64_t now)
{
	const struct gm_drain *drain;

	LIST_FOREACH(drain, &table.drains, link)
		if (drain->gpus & gpus && now < drain->until_ns)
			return true;
	return false;
}

void gm_use_pause_locked(uint64_t delay_ns)
{
	struct gm_use *use;
	bool any = false;

	if (thread.pauses++)
		return;
	gm_for_each_use(use) {
		if (gm_use_is_outer(use)) {
			use->paused_ns = gm_now_ns() + delay_ns;
			any = true;
		}
	}
	if (any && table.watchers)
		gm_process_wake();
}

void gm_use_resume_locked(void)
{
	struct gm_use *use;
	uint64_t gpus = 0;

	if (--thread.pauses)
		return;
	gm_for_each_use(use) {
		if (gm_use_is_outer(use)) {
			use->paused_ns = GM_NEVER;
			gpus |= gm_use_gpus(use);
		}
	}
	while (gpus && gm_drain_blocks(gpus, gm_now_ns()))
		gm_process_sleep(gm_now_ns() + GM_TICK_NS);
}

void gm_use_pause(void)
{
	gm_process_lock();
	gm_use_pause_locked(GM_PAUSE_AFTER_NS);
	gm_process_unlock();
}

void gm_use_resume(void)
{
	gm_process_lock();
	gm_use_resume_locked();
	gm_process_unlock();
}
