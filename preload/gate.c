// SPDX-License-Identifier: Apache-2.0
/*
 * The gate. While the program's use lasts, a call only counts itself, in a cache line of its
 * thread's own, and reads one flag. Whoever shuts the gate clears that flag and then reads the
 * counts, so either the call sees the gate shut or it is seen to be under way.
 *
 * The watcher thread ends the use when the program has gone quiet and the GPU has finished. For a
 * recall it shuts the gate, and waits for the calls under way, the captures and the GPU. Any of
 * those may be waiting for a call that is held back, so such a call reopens the gate after the
 * recall's patience. The next attempt is twice as patient.
 */
#include <stdlib.h>

#include "preload/preload.h"

#define QUIET_MS 25
#define POLL_NS (GM_NS_PER_MS / 2)
#define OWN_PATIENCE_MS 1000
#define MAX_DOUBLINGS 10
/* By then a wait for the GPU has surely begun, and can no longer meet a new capture. */
#define CAPTURE_WAIT_NS GM_NS_PER_SECOND

/* The low bits of a caller's state are its calls under way, and the rest count all that began. */
#define UNDER_WAY UINT64_C(0xffff)
#define ENTRY (UNDER_WAY + 2)

struct caller {
	_Alignas(128) _Atomic uint64_t state;
	bool taken;
	struct caller *next;
};

static __thread struct caller *self __attribute__((tls_model("initial-exec")));
static _Alignas(128) atomic_bool is_open;

static struct {
	struct caller *callers;
	pthread_key_t key;
	bool has_key, shut;
	uint64_t reopen_ns;
	unsigned int reopenings;
} gate;

void gm_gate_update(void)
{
	is_open = gm_program.in_use && (!gate.shut || gm_program.held);
	gm_wake();
}

static void retire(void *caller)
{
	self = NULL;
	gm_lock();
	((struct caller *)caller)->taken = false;
	gm_unlock();
}

static bool enrol(void)
{
	struct caller *caller = gate.callers;

	if (!gate.has_key)
		gate.has_key = !pthread_key_create(&gate.key, retire);
	while (caller && caller->taken)
		caller = caller->next;
	if (!caller) {
		caller = aligned_alloc(_Alignof(struct caller), sizeof(*caller));
		if (!caller)
			return false;
		*caller = (struct caller){ .next = gate.callers };
		gate.callers = caller;
	}
	caller->taken = true;
	self = caller;
	if (gate.has_key)
		pthread_setspecific(gate.key, caller);
	return true;
}

static CUresult explain(int err)
{
	static atomic_flag said[2];
	const bool room = err == -ENOSPC || err == -ENOMEM || err == -EDQUOT;

	gm_warn_once(&said[room], gpumem_error(),
		     "the program's memory cannot be brought back, so its calls fail");
	return room ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_DEVICE_UNAVAILABLE;
}

/* Locked. Once it has its memory the call goes ahead, even if that has been recalled already. */
static int pass(void)
{
	for (;;) {
		int err;

		if (is_open || (gm_program.in_use && gm_program.captures))
			return 0;
		if (gm_program.in_use) {
			if (gm_now_ns() < gate.reopen_ns) {
				gm_sleep(gate.reopen_ns);
				continue;
			}
			gate.shut = false;
			gate.reopenings++;
			gm_gate_update();
		} else if (gm_program.changing) {
			gm_sleep(GM_NEVER);
		} else {
			gm_change_begin();
			err = gm_use_begin(NULL, GPUMEM_FOREVER);
			gm_change_end();
			gm_gate_update();
			if (err)
				return err;
		}
	}
}

static __attribute__((noinline)) CUresult enter_slowly(void)
{
	const int saved = errno;
	int err;

	gm_lock();
	err = self || enrol() ? pass() : -ENOMEM;
	if (!err)
		self->state += ENTRY;
	gm_unlock();
	errno = saved;
	return err ? explain(err) : CUDA_SUCCESS;
}

CUresult gm_gate_enter(void)
{
	struct caller *const caller = self;

	if (!gm_run.swappable)
		return CUDA_SUCCESS;
	if (caller) {
		const uint64_t before = atomic_fetch_add(&caller->state, ENTRY);

		if (is_open || before & UNDER_WAY)
			return CUDA_SUCCESS;
		caller->state--;
	}
	return enter_slowly();
}

static void shut(uint64_t patience_ns)
{
	gate.shut = true;
	gate.reopen_ns = gm_now_ns() + patience_ns;
	gm_gate_update();
}

static __attribute__((noinline)) void recall_now(void)
{
	gm_lock();
	if (gm_program.in_use && !gm_program.held && gm_use_recall())
		shut(OWN_PATIENCE_MS * GM_NS_PER_MS);
	gm_unlock();
}

void gm_gate_leave(void)
{
	struct caller *const caller = self;

	if (!gm_run.swappable)
		return;
	atomic_store_explicit(&caller->state,
			      atomic_load_explicit(&caller->state, memory_order_relaxed) - 1,
			      memory_order_release);
	if (gm_run.recall_always)
		recall_now();
}

/* A request for room that was made outside a capture must not come to wait inside one. */
CUresult gm_gate_begin_capture(void)
{
	for (;;) {
		CUresult code = gm_gate_enter();

		if (code)
			return code;
		gm_lock();
		if (!gm_run.swappable || !gm_program.changing || gm_program.captures)
			break;
		self->state--;
		while (gm_program.changing)
			gm_sleep(GM_NEVER);
		gm_unlock();
	}
	gm_program.captures++;
	gm_wait_bar(gm_now_ns() + CAPTURE_WAIT_NS);
	gm_wake();
	gm_unlock();
	return CUDA_SUCCESS;
}

void gm_gate_end_capture(void)
{
	gm_lock();
	if (gm_program.captures) {
		gm_program.captures--;
		gm_wait_unbar();
		gm_wake();
	}
	gm_unlock();
}

/* The watcher. All of this is locked. */

/* Return: the sum of the callers' states, with a bit of UNDER_WAY set if any call is. */
static uint64_t activity(void)
{
	uint64_t began = 0, under_way = 0;

	for (const struct caller *caller = gate.callers; caller; caller = caller->next) {
		const uint64_t state = caller->state;

		began += state & ~UNDER_WAY;
		under_way |= state & UNDER_WAY;
	}
	return began | under_way;
}

static bool drain(void)
{
	CUresult code;

	gm_background_begin();
	gm_unlock();
	code = gm_wait(GM_ALL_GPUS);
	gm_lock();
	gm_background_end();
	return gm_wait_is_done(code) && !gm_program.held;
}

/* The gate stays open while the GPU is waited for, and any call calls the whole thing off. */
static void end_if_quiet(uint64_t seen)
{
	if (seen & UNDER_WAY || activity() != seen || gm_program.captures || !drain())
		return;
	is_open = false;
	if (activity() == seen) {
		gm_use_end();
		gate.shut = false;
	}
	gm_gate_update();
}

static bool end_for_recall(uint64_t patience_ns)
{
	const unsigned int reopenings = gate.reopenings;
	bool ended;

	shut(patience_ns);
	while (reopenings == gate.reopenings && !gm_program.held &&
	       (activity() & UNDER_WAY || gm_program.captures || gm_wait_is_barred())) {
		if (gm_program.captures)
			gate.reopen_ns = gm_now_ns() + patience_ns;
		gm_sleep(gm_now_ns() + POLL_NS);
	}
	ended = reopenings == gate.reopenings && drain() && reopenings == gate.reopenings;
	if (ended)
		gm_use_end();
	gate.shut = false;
	gm_gate_update();
	return ended;
}

static void *watch(void *unused)
{
	struct gpumem *mount = gm_session_mount();
	unsigned int failures = 0;
	uint64_t retry_ns = 0;

	pthread_setname_np(pthread_self(), "gpumem-gate");
	gm_lock();
	for (;;) {
		uint64_t seen, patience_ns;

		while (!gm_program.in_use || gm_program.held) {
			failures = retry_ns = 0;
			gm_sleep(GM_NEVER);
		}
		seen = activity();
		if (gm_now_ns() < retry_ns && !gate.shut) {
			const uint64_t until = gm_now_ns() + QUIET_MS * GM_NS_PER_MS;

			while (gm_sleep(until))
				;
			end_if_quiet(seen);
			continue;
		}
		gm_unlock();
		patience_ns = gpumem_private_await_recall(mount, QUIET_MS) * GM_NS_PER_MS;
		gm_lock();
		if (!patience_ns && !gate.shut) {
			end_if_quiet(seen);
		} else if (end_for_recall((patience_ns ?: OWN_PATIENCE_MS * GM_NS_PER_MS)
					  << failures)) {
			failures = retry_ns = 0;
		} else {
			failures = MIN(failures + 1, MAX_DOUBLINGS);
			retry_ns = gm_now_ns() + patience_ns;
		}
	}
	return unused;
}

int gm_gate_start(void)
{
	static bool started;
	int err;

	if (started)
		return 0;
	err = gm_background_start(watch);
	started = !err;
	if (started)
		gm_stop_watch();
	return err;
}
