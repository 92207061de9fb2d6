// SPDX-License-Identifier: Apache-2.0
/*
 * Which leases a request recalls.
 *
 * Before the ladder starts, its dry run is done once with the leased files as victims too. If that
 * takes any, the attempt ends there, and the request waits in the queue with no gate. Once they are
 * unmapped they are ordinary victims, so the next attempt swaps out only the pieces that it needs,
 * while it swaps its own in.
 *
 * Nothing is recalled until all that the request needs can be, so one that cannot succeed yet
 * disturbs nobody. Each attempt plans afresh, and nothing is remembered about a file.
 */
#include "core/reclaim/leased.h"

/* A file is recalled whole, so the last one chosen may make earlier ones needless. */
static void prune(struct gm_recall_plan *plan, struct gm_dry_run *dry_run)
{
	const struct gm_piece *piece;
	int64_t surplus;
	size_t kept = 0;

	while ((piece = gm_recall_plan_rest(plan)))
		gm_dry_run_evict_piece(dry_run, piece);
	surplus = gm_dry_run_room(dry_run);
	for (size_t i = 0; i < plan->taken; i++) {
		if (plan->candidates[i].bytes <= surplus)
			surplus -= plan->candidates[i].bytes;
		else
			plan->candidates[kept++] = plan->candidates[i];
	}
	plan->taken = kept;
}

/* Recall what is chosen, if it all may be, and tell the queue what the claim waits for. */
static void follow(const struct gm_recall_plan *plan, struct gm_claim *claim)
{
	struct gm_recall_wait *wait = &claim->wait.recall;
	uint64_t ready_at = 0, overdue_at = gm_now_ms() + claim->device->core->config.recall_ms;
	bool superior = false;

	for (size_t i = 0; i < plan->taken; i++) {
		const struct gm_candidate *it = &plan->candidates[i];

		ready_at = MAX(ready_at, it->ready_at);
		overdue_at = MIN(overdue_at, it->overdue_at);
		wait->counted += it->bytes;
		wait->stalled |= it->doubtful;
		superior |= it->rung == GM_RUNG_SUPERIOR;
	}
	if (superior)
		wait->counted = 0;
	if (ready_at) {
		wait->look_at = ready_at;
		wait->brief = !gm_queue_may_wait(claim);
		return;
	}
	for (size_t i = 0; i < plan->taken; i++)
		gm_leased_recall(plan->candidates[i].file);
	claim->wait.has_recalled = wait->awaiting = wait->brief = true;
	wait->look_at = overdue_at + GM_CLOCK_SLACK_MS;
}

/*
 * For a claim that has the gate: recall the leases that @fits needs.
 *
 * Return: 0 if it needs none, or they would not help; -ENOSPC if it has to wait for some; -ENOMEM.
 */
int gm_recall_for(struct gm_claim *claim, enum gm_urge urge, gm_fits_fn *fits, const void *need)
{
	struct gm_device *device = claim->device;
	struct gm_recall_plan plan;
	struct gm_dry_run dry_run;
	bool enough;
	int err;

	if (!device->tally.leased || claim->optional || claim->overtaking ||
	    (!claim->set && urge != GM_URGE_SHED))
		return 0;
	gm_op_park(claim->op, device->core);
	if (claim->op->cannot_wait && urge != GM_URGE_SHED)
		return 0;
	gm_leases_refresh(device);
	claim->wait.planned_at = claim->wait.planned_at ?: gm_now_ms();
	claim->wait.recall = (struct gm_recall_wait){ .unmapped_bytes = device->unmapped_bytes };
	err = gm_recall_plan_begin(&plan, claim, urge);
	if (err)
		return err;
	gm_dry_run_begin(&dry_run, claim);
	dry_run.plan = &plan;
	enough = fits(&dry_run, need);
	if (enough)
		prune(&plan, &dry_run);
	else
		claim->wait.recall.stalled = gm_device_overdue_bytes(device);
	if (enough && plan.taken) {
		follow(&plan, claim);
		err = -ENOSPC;
	}
	free(plan.candidates);
	if (claim->wait.counted_by)
		pthread_cond_broadcast(&device->core->room);
	return err;
}
