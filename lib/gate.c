// SPDX-License-Identifier: Apache-2.0
/*
 * Which new uses a recall holds back. At first only those of the recalled buffer. Once it has no
 * use left, all on its GPUs, so that the moment comes when they can be waited for.
 *
 * A use under way may be waiting for one that is held back, in a way that the library cannot see.
 * So the gate opens again after the recall's patience, and closes for twice as long each time, so
 * that uses of any length are outlasted in the end. Nested uses always pass.
 */
#include <sys/param.h>

#include "lib/lease.h"

/* The patience of gpumem_release() and gpumem_rebind(), which the daemon does not give one. */
#define OWN_PATIENCE_NS (5 * GM_NS_PER_SECOND)

static TAILQ_HEAD(, gm_lease) pending = TAILQ_HEAD_INITIALIZER(pending);
static unsigned int epoch;
static bool abandoned;

struct gm_lease *gm_gate_next(const struct gm_lease *lease)
{
	if (epoch != gm_process_epoch()) {
		epoch = gm_process_epoch();
		TAILQ_INIT(&pending);
	}
	return lease ? TAILQ_NEXT(lease, pending) : TAILQ_FIRST(&pending);
}

void gm_gate_recall(struct gm_lease *lease, uint64_t serial)
{
	gm_gate_next(NULL);
	if (serial && !lease->recall) {
		TAILQ_INSERT_TAIL(&pending, lease, pending);
		lease->recalled_ns = gm_now_ns();
		lease->retry_ns = 0;
		lease->bypassed = false;
		gm_use_watch(1);
	} else if (!serial && lease->recall) {
		TAILQ_REMOVE(&pending, lease, pending);
		gm_use_watch(-1);
	}
	lease->recall = serial;
	gm_process_wake();
}

void gm_gate_abandon(void)
{
	abandoned = true;
	gm_process_wake();
}

/* A recall can overtake the reply that it refers to, and then waits for that use to begin. */
static bool is_due(const struct gm_lease *lease, uint64_t now)
{
	return !abandoned && lease->serial >= lease->recall && now >= lease->retry_ns;
}

bool gm_gate_is_ready(const struct gm_lease *lease, uint64_t now)
{
	const struct gpumem_buffer *buffer = lease->buffer;

	if (!is_due(lease, now) || buffer->uses || buffer->claimed ||
	    lease->subscription->drain.gpus)
		return false;
	return lease->work == GM_WORK_NONE || !gm_use_open_on(buffer->gpus, now);
}

static bool is_closed(uint64_t elapsed, uint64_t patience)
{
	uint64_t closed = patience;

	for (; elapsed >= closed + patience; closed *= 2)
		elapsed -= closed + patience;
	return elapsed < closed;
}

static enum gm_gate check_recall(struct gm_lease *lease, const struct gm_use *use, bool nested,
				 uint64_t now)
{
	const struct gpumem_buffer *buffer = lease->buffer;
	bool own;

	if (!is_due(lease, now) || !(buffer->gpus & gm_use_gpus(use)))
		return GM_GATE_OPEN;
	own = gm_use_has(use, buffer);
	if (nested) {
		lease->bypassed |= own && !gm_use_inside(buffer);
		return GM_GATE_OPEN;
	}
	if (!own && (lease->work == GM_WORK_NONE || (buffer->uses && !lease->bypassed)))
		return GM_GATE_OPEN;
	if (gm_gate_is_ready(lease, now))
		return GM_GATE_BUSY;
	if (!is_closed(now - lease->recalled_ns, lease->patience_ns))
		return GM_GATE_OPEN;
	return own ? GM_GATE_RECALLED : GM_GATE_PAUSED;
}

static enum gm_gate check_buffer(const struct gpumem_buffer *buffer, bool nested, uint64_t now)
{
	if (buffer->claimed)
		return GM_GATE_BUSY;
	if (buffer->barred && !nested && is_closed(now - buffer->barred_ns, OWN_PATIENCE_NS))
		return GM_GATE_RECALLED;
	return GM_GATE_OPEN;
}

enum gm_gate gm_gate_check(const struct gm_use *use, bool nested, uint64_t now)
{
	enum gm_gate worst = gm_drain_blocks(gm_use_gpus(use), now) ? GM_GATE_BUSY : GM_GATE_OPEN;

	for (size_t i = 0; i < use->count; i++) {
		enum gm_gate gate = check_buffer(use->buffers[i], nested, now);

		worst = MAX(worst, gate);
	}
	for (struct gm_lease *lease = gm_gate_next(NULL); lease; lease = gm_gate_next(lease)) {
		enum gm_gate gate = check_recall(lease, use, nested, now);

		worst = MAX(worst, gate);
	}
	return worst;
}
