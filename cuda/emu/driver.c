// SPDX-License-Identifier: Apache-2.0
/* Initialization, the entry and exit code of every call, forks, and the leak report at exit. */
#include <signal.h>
#include <stdio.h>
#include <time.h>

#include "cuda/emu/emu.h"

/* A timer overshoots by about this much, so shorter waits spin. */
#define SPIN_NS 50000

struct emu emu = {
	.lock = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP,
	.quiet = PTHREAD_COND_INITIALIZER,
};

__thread bool emu_in_callback;

void emu_lock(void)
{
	pthread_mutex_lock(&emu.lock);
}

void emu_unlock(void)
{
	pthread_mutex_unlock(&emu.lock);
}

int emu_thread_start(void *(*body)(void *data), void *data)
{
	sigset_t all, before;
	pthread_t thread;
	int err;

	/* Block all signals in our threads, so that they go to the program's threads. */
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	err = pthread_create(&thread, NULL, body, data);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	if (!err)
		pthread_detach(thread);
	return err;
}

uint64_t emu_now(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * EMU_NS_PER_SECOND + now.tv_nsec;
}

void emu_sleep_until(uint64_t deadline)
{
	const struct timespec end = { .tv_sec = (time_t)(deadline / EMU_NS_PER_SECOND),
				      .tv_nsec = (long)(deadline % EMU_NS_PER_SECOND) };

	for (uint64_t now = emu_now(); now < deadline; now = emu_now())
		if (deadline - now > SPIN_NS)
			clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL);
}

void emu_violation(CUresult code, const char *rule)
{
	emu.control->violations++;
	if (emu.strict)
		dprintf(STDERR_FILENO, "gpumem-emu: error %d: %s\n", code, rule);
}

CUresult emu_count(enum gm_emu_call call)
{
	struct gm_emu_calls *calls = &emu.control->calls[call];
	uint64_t number = ++calls->count;

	if (number > calls->fail_last || number < calls->fail_first)
		return CUDA_SUCCESS;
	emu.control->injected++;
	if (calls->fail_code == GM_EMU_KILL)
		raise(SIGKILL);
	return (CUresult)calls->fail_code;
}

static CUresult admit(enum gm_emu_call call)
{
	const struct gm_emu_calls *calls = emu.control->calls;
	uint64_t latency = calls[GM_EMU_ANY].latency_ns + calls[call].latency_ns;
	CUresult any, own;

	if (emu.forked)
		return emu_refuse(CUDA_ERROR_NOT_INITIALIZED, "CUDA is used after a fork");
	if (emu_in_callback)
		return emu_refuse(CUDA_ERROR_NOT_PERMITTED, "a host function calls CUDA");
	if (latency)
		emu_sleep_until(emu_now() + latency);
	if (emu.slowdown)
		emu_cost_begin();
	any = emu_count(GM_EMU_ANY);
	own = emu_count(call);
	return own ? own : any;
}

CUresult emu_enter(enum gm_emu_call call)
{
	CUresult err = emu.started ? admit(call) : CUDA_ERROR_NOT_INITIALIZED;

	if (err)
		return err;
	emu_lock();
	err = emu_capture_admit(call);
	if (err)
		emu_unlock();
	return err;
}

static void pay(void)
{
	if (emu.slowdown)
		emu_sleep_until(emu_cost_due());
}

void emu_leave(const CUresult *entered)
{
	if (*entered)
		return;
	emu_unlock();
	pay();
}

/* A forked child has none of our threads, and may have inherited the lock while it was held. */
static void mark_forked(void)
{
	emu.forked = true;
}

CUresult cuInit(unsigned int flags)
{
	CUresult err;

	if (!emu.started && !emu_settings_read())
		return CUDA_ERROR_INVALID_VALUE;
	err = admit(GM_EMU_cuInit);
	if (err)
		return err;
	if (flags)
		return emu_invalid("cuInit takes no flags");
	if (!emu.visible_count)
		return CUDA_ERROR_NO_DEVICE;
	if (!atomic_exchange(&emu.started, true)) {
		pthread_atfork(NULL, NULL, mark_forked);
		emu_cost_add(EMU_COST_INIT);
		pay();
	}
	return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version)
{
	if (!version)
		return CUDA_ERROR_INVALID_VALUE;
	*version = EMU_VERSION;
	return CUDA_SUCCESS;
}

int gpumem_emu_host_pointers(void)
{
	return !emu.strict;
}

static __attribute__((destructor)) void report_leaks(void)
{
	bool lost = false;

	if (!emu.started || emu.forked || !emu.strict)
		return;
	emu_lock();
	/* A program cannot free anything on a lost device, so do not report leaks there. */
	for (int i = 0; i < emu.device_count; i++)
		lost |= emu.devices[i].sticky != CUDA_SUCCESS;
	if (!lost && (emu.handles || emu.mappings || emu.registrations))
		dprintf(STDERR_FILENO,
			"gpumem-emu: leaked %u handles, %u mappings and %u registrations\n",
			emu.handles, emu.mappings, emu.registrations);
	emu_unlock();
}
