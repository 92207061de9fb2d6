// SPDX-License-Identifier: Apache-2.0
/*
 * Beginning a use. If its buffers are mapped and no recall is pending, that is only counting.
 *
 * Otherwise it asks the daemon for all its leases, mapped or not, and counts on none of them until
 * the reply. So it holds nothing while it waits, and two clients cannot block each other. Only a
 * nested use waits while holding, and it tells the daemon what.
 */
#include <stdlib.h>
#include <string.h>

#include "lib/lease.h"

/* The gate is usually closed for less than this, and even a use with no timeout waits so long. */
#define GRACE_MS 100

struct attempt {
	struct gm_use *use;
	const struct gm_session *session;
	int timeout_ms;
	uint64_t deadline, gate_deadline;
	bool nested;
};

static bool is_deleted(const struct gpumem_buffer *buffer)
{
	return buffer->lease &&
	       __atomic_load_n(&buffer->lease->record->flags, __ATOMIC_RELAXED) & GM_WIRE_DELETED;
}

static bool is_at_hand(const struct gpumem_buffer *buffer)
{
	return !buffer->claimed && !is_deleted(buffer) &&
	       !(buffer->flags & (GPUMEM_BUFFER_RELEASED | GPUMEM_BUFFER_UNMAPPED));
}

/* Return: 1 if some buffers are not mapped, and then @attempt has their session; 0; or an error. */
static int find_missing(struct attempt *attempt)
{
	const struct gpumem_buffer *missing = NULL;

	for (size_t i = 0; i < attempt->use->count; i++) {
		const struct gpumem_buffer *buffer = attempt->use->buffers[i];

		if (buffer->flags & GPUMEM_BUFFER_RELEASED)
			return gm_error_released(buffer);
		/* A use that is under way may finish, with the uses nested in it. */
		if (is_deleted(buffer) && !(attempt->nested && buffer->uses))
			return gm_error_deleted(buffer);
		if (!(buffer->flags & GPUMEM_BUFFER_UNMAPPED))
			continue;
		if (missing && missing->session != buffer->session)
			return gm_error_lost(gm_wire_is_up(buffer->session) ? missing : buffer);
		missing = buffer;
		attempt->session = buffer->session;
	}
	return !!missing;
}

static int nap(const struct attempt *attempt)
{
	return gm_error(gm_process_sleep(gm_now_ns() + GM_TICK_NS), attempt->use->buffers[0]->name);
}

/* At its timeout, a use goes ahead of another buffer's recall, which will try again. */
static int pass_gate(const struct attempt *attempt)
{
	for (;;) {
		enum gm_gate gate = gm_gate_check(attempt->use, attempt->nested, gm_now_ns());
		bool late = gate != GM_GATE_BUSY && !gm_deadline_left(attempt->gate_deadline, 1);
		int err;

		if (gate == GM_GATE_OPEN || (gate == GM_GATE_PAUSED && late))
			return 0;
		if (late)
			return gm_error_say(-ENOSPC, attempt->use->buffers[0]->name,
					    "its memory is being given up, once this process's "
					    "uses under way have ended; allow more time");
		err = nap(attempt);
		if (err)
			return err;
	}
}

/* Threads that want the same buffers share one request, since the daemon lets only so many wait. */
static bool has_twin(const struct gm_use *use)
{
	const struct gm_use *other;

	gm_for_each_use(other) {
		size_t same = 0;

		if (!other->asking || other->count != use->count)
			continue;
		while (same < use->count && gm_use_has(use, other->buffers[same]))
			same++;
		if (same == use->count)
			return true;
	}
	return false;
}

static uint64_t new_mark(void)
{
	static uint64_t last;

	return ++last;
}

static void drop_repeats(struct gm_use *use)
{
	const uint64_t mark = new_mark();
	size_t kept = 0;

	for (size_t i = 0; i < use->count; i++) {
		if (use->buffers[i]->mark != mark)
			use->buffers[kept++] = use->buffers[i];
		use->buffers[i]->mark = mark;
	}
	use->count = use->wanted = kept;
}

/* Put first the leases that this thread does not hold already, and count the use on the rest. */
static void sort_wanted(struct gm_use *use, const struct gm_session *session)
{
	size_t wanted = 0;

	for (size_t i = 0; i < use->count; i++) {
		struct gpumem_buffer *buffer = use->buffers[i];

		if (buffer->lease && buffer->session == session &&
		    !(buffer->uses && gm_use_inside(buffer))) {
			use->buffers[i] = use->buffers[wanted];
			use->buffers[wanted++] = buffer;
		}
	}
	gm_use_count(use, wanted);
}

/* Add what this thread holds to @items, after the wanted ones. Return: how many there are then. */
static size_t list_outer(const struct gm_use *own, struct gm_wire_wish *items)
{
	const uint64_t mark = new_mark();
	size_t count = own->wanted;
	const struct gm_use *use;

	gm_for_each_use(use) {
		if (use != own && !gm_use_is_outer(use))
			continue;
		for (size_t i = use->wanted; i < use->count && count < GM_WIRE_MAX_ACQUIRE; i++) {
			struct gpumem_buffer *buffer = use->buffers[i];

			if (!buffer || buffer->mark == mark ||
			    buffer->session != own->buffers[0]->session)
				continue;
			buffer->mark = mark;
			items[count++] =
				(struct gm_wire_wish){ .id = buffer->id, .flags = GM_WIRE_OUTER };
		}
	}
	return count;
}

/* This and map_missing() drop the lock. */
static int ask_daemon(const struct attempt *attempt)
{
	struct gm_wire_wish *items = malloc(GM_WIRE_MAX_ACQUIRE * sizeof(*items));
	struct gm_use *use = attempt->use;
	size_t count;
	int err;

	if (!items)
		return gm_error(-ENOMEM, use->buffers[0]->name);
	sort_wanted(use, attempt->session);
	count = list_outer(use, items);
	for (size_t i = 0; i < use->wanted; i++)
		use->buffers[i]->askers++;
	use->asking = !attempt->nested;
	gm_process_unlock();
	err = gm_lease_acquire(use->buffers, use->wanted, items, count, attempt->timeout_ms,
			       attempt->deadline);
	free(items);
	gm_process_lock();
	for (size_t i = 0; i < use->wanted; i++) {
		/* Nothing may become mapped after the call has returned. */
		while (err && use->buffers[i]->lease->taking)
			gm_process_wait();
		use->buffers[i]->askers--;
		use->buffers[i]->lease->serial += !err;
	}
	if (!err)
		gm_use_count(use, 0);
	return err;
}

static int map_missing(struct gpumem_buffer *buffer)
{
	int err;

	while (buffer->claimed)
		gm_process_wait();
	if (!(buffer->flags & GPUMEM_BUFFER_UNMAPPED))
		return 0;
	buffer->claimed = true;
	gm_process_unlock();
	err = gm_lease_map(buffer);
	gm_process_lock();
	buffer->claimed = false;
	gm_process_wake();
	return err;
}

static int bring_in(const struct attempt *attempt)
{
	struct gm_use *use = attempt->use;
	int err;

	/* The room may have to come from a lease of this very process. */
	gm_use_pause_locked(0);
	err = ask_daemon(attempt);
	for (size_t i = 0; !err && i < use->count; i++)
		err = map_missing(use->buffers[i]);
	use->asking = false;
	gm_process_wake();
	gm_use_resume_locked();
	while (!err && gm_drain_blocks(gm_use_gpus(use), gm_now_ns()))
		gm_process_sleep(gm_now_ns() + GM_TICK_NS);
	return err;
}

static int begin_slowly(struct gm_use *use, unsigned int flags, int timeout_ms)
{
	struct attempt attempt = {
		.use = use,
		.timeout_ms = timeout_ms,
		.deadline = gm_deadline(timeout_ms),
		.gate_deadline = gm_deadline(timeout_ms >= 0 && timeout_ms < GRACE_MS ? GRACE_MS :
											timeout_ms),
		.nested = flags & GPUMEM_NESTED || gm_use_inside(NULL),
	};

	drop_repeats(use);
	for (bool shared = false;; shared = true) {
		int result = 0;

		/* Resuming can drop the lock, so the gate is checked once more after it. */
		while (!result && gm_gate_check(use, attempt.nested, gm_now_ns()) == GM_GATE_BUSY) {
			gm_use_pause_locked(GM_PAUSE_AFTER_NS);
			while (!result &&
			       gm_gate_check(use, attempt.nested, gm_now_ns()) == GM_GATE_BUSY)
				result = nap(&attempt);
			gm_use_resume_locked();
		}
		if (!result)
			result = pass_gate(&attempt) ?: find_missing(&attempt);
		if (result <= 0)
			return result;
		if (shared || attempt.nested || timeout_ms != GPUMEM_FOREVER || !has_twin(use))
			return bring_in(&attempt);
		do {
			result = nap(&attempt);
			if (result)
				return result;
		} while (has_twin(use));
	}
}

static int check_arguments(struct gpumem_buffer *const *buffers, size_t count, unsigned int flags)
{
	const char *name = count ? buffers[0]->name : "gpumem_use_begin";
	const struct gpumem_buffer *leased = NULL;

	if (flags & ~(GPUMEM_NESTED | GPUMEM_TRY))
		return gm_error_flags(flags, GPUMEM_NESTED | GPUMEM_TRY, name);
	if (count > GM_WIRE_MAX_ACQUIRE)
		return gm_error_say(-E2BIG, name, "too many buffers; use at most %u at once",
				    GM_WIRE_MAX_ACQUIRE);
	for (size_t i = 0; i < count; i++) {
		const struct gpumem_buffer *buffer = buffers[i];
		int err = gm_process_check(buffer->session->epoch, buffer->name);

		if (err)
			return err;
		if (!(buffer->flags & GPUMEM_BUFFER_SWAPPABLE))
			continue;
		if (leased && buffer->mount != leased->mount)
			return gm_error_say(
				-EXDEV, buffer->name,
				"it was attached through another struct gpumem than the "
				"rest; begin a use of its own");
		leased = buffer;
	}
	return 0;
}

int gpumem_use_begin(struct gpumem_buffer *const *buffers, size_t count, unsigned int flags,
		     int timeout_ms)
{
	int result = check_arguments(buffers, count, flags);
	struct gm_use *use;
	bool quick;

	if (result)
		return result;
	gm_process_lock();
	result = gm_use_new(buffers, count, &use);
	if (result) {
		gm_process_unlock();
		return gm_error_say(result, count ? buffers[0]->name : "gpumem_use_begin",
				    "too many uses are under way; end some");
	}
	quick = !count || !gm_use_is_watched();
	for (size_t i = 0; quick && i < count; i++)
		quick = is_at_hand(buffers[i]);
	if (!quick)
		result = flags & GPUMEM_TRY ? -EAGAIN : begin_slowly(use, flags, timeout_ms);
	if (result) {
		gm_use_drop(use, gm_now_ns());
		gm_use_free(use);
	} else {
		gm_use_count(use, 0);
		use->open = true;
		result = use->number;
	}
	gm_process_unlock();
	return result;
}

/* Return: -EAGAIN while another thread's request names one of them, which UNLEASE must not meet. */
static int end_leases(struct gpumem_buffer *first)
{
	struct gpumem_buffer *buffer;
	int err = 0;

	gm_process_lock();
	gm_for_each_claimed(buffer, first)
		if (buffer->askers)
			err = -EAGAIN;
	gm_process_unlock();
	gm_for_each_claimed(buffer, first)
		if (!err && buffer->lease)
			err = gm_lease_end(buffer);
	gm_for_each_claimed(buffer, first) {
		if (err && buffer->flags & GPUMEM_BUFFER_SWAPPABLE && !buffer->lease)
			gm_lease_resume(buffer);
		if (!buffer->lease)
			buffer->flags &= ~GPUMEM_BUFFER_SWAPPABLE;
	}
	return err;
}

int gpumem_make_firm(struct gpumem_buffer *const *buffers, size_t count, int timeout_ms)
{
	const uint64_t deadline = gm_deadline(timeout_ms);

	for (;;) {
		int left = timeout_ms < 0 ? timeout_ms : gm_deadline_left(deadline, timeout_ms);
		int err, use = gpumem_use_begin(buffers, count, 0, left);
		struct gpumem_buffer *first;

		if (use < 0)
			return use;
		err = gm_attachment_claim(buffers, count, &first);
		if (!err) {
			err = end_leases(first);
			gm_attachment_unclaim(first);
		}
		gpumem_use_end(use);
		if (err != -EAGAIN)
			return err;
		if (!left)
			return gm_error_say(-ENOSPC, buffers[0]->name,
					    "another thread is waiting for room to use it; allow "
					    "more time");
		if (nanosleep(&(struct timespec){ .tv_nsec = GM_TICK_NS }, NULL))
			return gm_error(-EINTR, buffers[0]->name);
	}
}
