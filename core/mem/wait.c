// SPDX-License-Identifier: Apache-2.0
/* Time, sleeping and gates. */
#include "core/mem/mem.h"

/* Most holders of a gate leave within microseconds, which is less than parking costs. */
#define GATE_GRACE_NS 200000
/* Programs do not expect EINTR from a file, so a wait that will end by itself resists a while. */
#define GATE_DEAF_MS 500

/* Coarse, since every read and write asks. */
uint64_t gm_now_ms(void)
{
	return gm_clock_ns(CLOCK_MONOTONIC_COARSE) / GM_NS_PER_MS;
}

static void wait_ns(struct gm_core *core, pthread_cond_t *cond, uint64_t ns)
{
	struct timespec until = gm_timespec(gm_now_ns() + ns);

	pthread_cond_timedwait(cond, &core->lock, &until);
}

void gm_wait_ms(struct gm_core *core, pthread_cond_t *cond, uint64_t ms)
{
	wait_ns(core, cond, ms * GM_NS_PER_MS);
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
