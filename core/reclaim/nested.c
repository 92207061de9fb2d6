// SPDX-License-Identifier: Apache-2.0
/*
 * Deadlock among nested uses. A client that waits for room inside a use cannot give up the outer
 * leases. We take out of the set of such waiters each one that could be served beside the outer
 * leases of the rest, since it will then finish. Any that remain wait for each other.
 */
#include "core/reclaim/leased.h"

/* The bytes of @set on @device that only leases can keep there, and that do not have @mark yet. */
static int64_t count_new(struct gm_alloc *const *set, size_t count, const struct gm_device *device,
			 uint64_t mark)
{
	int64_t bytes = 0;

	for (size_t i = 0; i < count; i++) {
		struct gm_leased *file = set[i]->device == device ? gm_leased_find(set[i]) : NULL;

		if (file && file->mark != mark && !gm_alloc_firm(set[i])) {
			file->mark = mark;
			bytes += gm_alloc_granted(set[i]);
		}
	}
	return bytes;
}

/* The suspects are the queue's nested requests and @asker, which need not be in the queue yet. */
static struct gm_claim *next_suspect(struct gm_claim *asker, struct gm_claim *claim)
{
	if (!claim && asker->wait.stuck)
		return asker;
	claim = !claim || claim == asker ? TAILQ_FIRST(&asker->device->core->queue) :
					   TAILQ_NEXT(claim, wait.link);
	while (claim && (claim == asker || !claim->wait.stuck))
		claim = TAILQ_NEXT(claim, wait.link);
	return claim;
}

#define for_each_suspect(claim, asker) for ((claim) = NULL; ((claim) = next_suspect(asker, claim));)

/* Whether the other suspects' outer leases are all that keeps @claim from its room. */
static bool is_stuck(struct gm_claim *claim, struct gm_claim *asker)
{
	const struct gm_device *device = claim->device;
	int64_t room = gm_round_down(gm_device_cap(device), device->granule) -
		       gm_device_firm_bytes(device);
	uint64_t mark = ++device->core->marks;
	struct gm_claim *other;

	room -= count_new(claim->set, claim->count, device, mark);
	room -= count_new(claim->outer, claim->outer_count, device, mark);
	if (room < 0)
		return false;
	for (other = NULL; room >= 0 && (other = next_suspect(asker, other));)
		room -= count_new(other->outer, other->outer_count, device, mark);
	return room < 0;
}

/* Whether @asker, which is nested and lacks room, is the youngest in a deadlock. */
bool gm_claim_deadlocked(struct gm_claim *asker)
{
	struct gm_claim *claim;
	bool changed = true;

	TAILQ_FOREACH(claim, &asker->device->core->queue, wait.link)
		claim->wait.stuck = claim->nested;
	asker->wait.stuck = true;
	while (changed && asker->wait.stuck) {
		changed = false;
		for_each_suspect(claim, asker)
		{
			claim->wait.stuck = is_stuck(claim, asker);
			changed |= !claim->wait.stuck;
			if (!asker->wait.stuck)
				return false;
		}
	}
	for_each_suspect(claim, asker) if (claim->op->arrival > asker->op->arrival) return false;
	return true;
}
