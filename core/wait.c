// SPDX-License-Identifier: Apache-2.0
/* Time, sleeping and gates. */
#include <time.h>

#include "core/internal.h"

/* Most holders of a gate leave within microseconds, which is less than parking costs. */
#define GATE_GRACE_NS 200000
/* Programs do not expect EINTR from a file, so a wait that will end by itself resists a while. */
#define GATE_DEAF_MS 500

uint64_t gm_now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
	return (uint64_t)now.tv_sec * 1000 + (uint64_t)now.tv_nsec / 1000000;
}

uint64_t gm_now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static int wait_ns(struct gm_core *core, pthread_cond_t *cond, uint64_t ns)
{
	struct timespec until;

	clock_gettime(CLOCK_MONOTONIC, &until);
	ns += (uint64_t)until.tv_nsec;
	until.tv_sec += (time_t)(ns / 1000000000);
	until.tv_nsec = (long)(ns % 1000000000);
	return pthread_cond_timedwait(cond, &core->lock, &until);
}

void gm_wait_ms(struct gm_core *core, pthread_cond_t *cond, uint64_t ms)
{
	wait_ns(core, cond, ms * 1000000);
}

/* Say that the request is about to take long. Return whether that dropped the lock. */
bool gm_op_park(struct gm_op *op, struct gm_core *core)
{
	if (!op->park || op->parked)
		return false;
	op->parked = true;
	gm_unlock(core);
	op->impatient = !op->park(op);
	gm_lock(core);
	return true;
}

/* Sleep until something changes. It may return early. */
void gm_op_sleep(struct gm_op *op, struct gm_core *core)
{
	if (!gm_op_park(op, core))
		pthread_cond_wait(&core->changed, &core->lock);
}

void gm_op_cancel(struct gm_core *core, struct gm_op *op)
{
	gm_lock(core);
	op->cancelled = true;
	pthread_cond_broadcast(&core->changed);
	pthread_cond_broadcast(&core->room);
	gm_unlock(core);
}

int gm_gate_enter(struct gm_op *op, struct gm_core *core, bool *gate)
{
	uint64_t since = *gate ? gm_now_ms() : 0;

	if (*gate && !op->parked)
		wait_ns(core, &core->changed, GATE_GRACE_NS);
	while (*gate) {
		if (!op->cancelled)
			gm_op_sleep(op, core);
		else if (gm_now_ms() - since < GATE_DEAF_MS)
			gm_wait_ms(core, &core->changed, GATE_DEAF_MS / 10);
		else
			return -EINTR;
	}
	*gate = true;
	return 0;
}

void gm_gate_leave(struct gm_core *core, bool *gate)
{
	*gate = false;
	pthread_cond_broadcast(&core->changed);
}
