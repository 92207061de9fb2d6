// SPDX-License-Identifier: Apache-2.0
/* Sleeping, parking a request, and gates. */
#include "core/mem/mem.h"

/* A gate is usually free again within microseconds. Parking costs more, so wait this long first. */
#define GATE_GRACE_NS 200000
/* Programs do not expect EINTR from a file, so a wait for a gate ignores a signal this long. */
#define GATE_UNINTERRUPTIBLE_MS 500

/* The coarse clock is cheaper, and every read and write asks for the time. */
uint64_t gm_now_ms(void)
{
	return gm_clock_ns(CLOCK_MONOTONIC_COARSE) / GM_NS_PER_MS;
}

void gm_wait_ms_unlocks(struct gm_core *core, pthread_cond_t *cond, uint64_t ms)
{
	gm_cond_wait_until(cond, &core->lock, gm_now_ns() + ms * GM_NS_PER_MS);
}

/* Tell the server that the request is about to take long. Return whether that dropped the lock. */
bool gm_op_park(struct gm_op *op, struct gm_core *core)
{
	gm_assert_locked(core);
	if (!op->park || op->parked)
		return false;
	op->parked = true;
	gm_unlock(core);
	op->cannot_wait = !op->park(op);
	gm_lock(core);
	return true;
}

/* Sleep until something changes. It may return early. */
void gm_op_sleep(struct gm_op *op, struct gm_core *core)
{
	if (!gm_op_park(op, core))
		gm_cond_wait(&core->changed, &core->lock);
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

	gm_assert_locked(core);
	if (*gate && !op->parked)
		gm_cond_wait_until(&core->changed, &core->lock, gm_now_ns() + GATE_GRACE_NS);
	while (*gate) {
		if (!op->cancelled)
			gm_op_sleep(op, core);
		else if (gm_now_ms() - since < GATE_UNINTERRUPTIBLE_MS)
			gm_wait_ms_unlocks(core, &core->changed, GATE_UNINTERRUPTIBLE_MS / 10);
		else
			return -EINTR;
	}
	*gate = true;
	return 0;
}

void gm_gate_leave(struct gm_core *core, bool *gate)
{
	gm_assert_locked(core);
	*gate = false;
	pthread_cond_broadcast(&core->changed);
}
