// SPDX-License-Identifier: Apache-2.0
/* The order in which a dry run takes leased files: idle ones first, then by priority and turn. */
#include "core/reclaim/leased.h"

#define TURN_LEAST_MS 1000
#define TURN_SWITCHES 10
#define NEVER UINT64_MAX

/** struct outlook - what a plan is made for. Files carry one of the marks, or an older one. */
struct outlook {
	const struct gm_claim *claim;
	enum gm_urge urge;
	uint64_t now, turn_ms, own_mark, outer_mark;
	bool patient;
};

/* A switch moves what the newcomer lacks in each direction, and the two overlap. */
static uint64_t turn_ms(const struct gm_claim *claim)
{
	const struct gm_device *device = claim->device;
	double ns_per_byte = 0;

	if (device->core->turn_ms != GM_TURN_AUTO)
		return device->core->turn_ms;
	for (int out = 0; out < 2; out++)
		if (device->links[out].bytes > 0)
			ns_per_byte =
				MAX(ns_per_byte, device->links[out].ns / device->links[out].bytes);
	return MAX(TURN_LEAST_MS,
		   (uint64_t)(TURN_SWITCHES * ns_per_byte * (double)claim->bytes / GM_NS_PER_MS));
}

static void mark(struct gm_alloc *const *set, size_t count, uint64_t value)
{
	for (size_t i = 0; i < count; i++)
		if (set[i]->leased)
			gm_leased_find(set[i])->mark = value;
}

static struct gm_candidate survey(struct gm_leased *file, const struct outlook *outlook)
{
	struct gm_candidate it = { .file = file, .priority = INT32_MIN, .overdue_at = NEVER };
	uint64_t now_ns = gm_now_ns(), recall_ms = file->alloc->device->core->config.recall_ms;
	const struct gm_lease *lease;

	gm_for_each_mapped(lease, file)
	{
		uint64_t unused_ms = (now_ns - lease->used_ns) / GM_NS_PER_MS;
		uint64_t recalled_ms = (now_ns - lease->recalled_ns) / GM_NS_PER_MS;

		if (lease->in_use)
			it.idle_at = NEVER;
		else if (unused_ms < GM_LEASE_IDLE_MS)
			it.idle_at = MAX(it.idle_at, outlook->now + GM_LEASE_IDLE_MS - unused_ms);
		if (lease->recalled_ns)
			it.overdue_at = MIN(it.overdue_at,
					    outlook->now + recall_ms - MIN(recall_ms, recalled_ms));
		if (!lease->lessee->demoted)
			it.priority = MAX(it.priority, lease->priority);
		it.doubtful |= lease->lessee->overdue > 0;
	}
	return it;
}

/* Place a file that is in use, for a request that can wait. */
static void judge_busy(struct gm_candidate *it, const struct outlook *outlook)
{
	const struct gm_claim *claim = outlook->claim;
	const struct gm_leased *file = it->file;
	int64_t priority = outlook->urge == GM_URGE_SHED ? INT64_MAX : gm_claim_priority(claim);

	it->rung = file->recalled ? GM_RUNG_RECALLED : GM_RUNG_TURN;
	it->rank = -(int64_t)file->turn_from;
	if (file->recalled || priority > it->priority)
		it->ready_at = 0;
	else if (priority < it->priority)
		it->rung = GM_RUNG_SUPERIOR;
	else if (claim->op->arrival < file->turn_arrival)
		it->ready_at = 0;
	else
		it->ready_at = MIN(it->ready_at, file->turn_from + outlook->turn_ms);
}

/* Return whether the request may count on the file at all. */
static bool judge(struct gm_candidate *it, const struct outlook *outlook)
{
	const struct gm_waiter *wait = &outlook->claim->wait;
	const struct gm_leased *file = it->file;
	struct gm_alloc *alloc = file->alloc;

	it->ready_at = it->idle_at;
	it->rank = alloc->deleted ? INT64_MAX :
				    gm_victim_rank(&alloc->first, gm_victim_order(alloc->device));
	if (outlook->urge == GM_URGE_SPILL && (it->idle_at || it->doubtful))
		return false;
	if (!it->idle_at)
		it->rung = wait->has_recalled && !file->recalled ? GM_RUNG_RESERVE : GM_RUNG_IDLE;
	else if (outlook->patient)
		judge_busy(it, outlook);
	/* One that cannot wait still takes a lease whose last use ended before it came. */
	else if (it->idle_at <= wait->planned_at + GM_LEASE_IDLE_MS + GM_CLOCK_SLACK_MS)
		it->rung = GM_RUNG_TURN;
	else
		return false;
	if (file->mark == outlook->outer_mark)
		it->rung = MAX(it->rung, GM_RUNG_OUTER);
	if (it->doubtful)
		it->rung = MAX(it->rung, GM_RUNG_DOUBTFUL);
	return true;
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int by_rung(const void *left, const void *right)
{
	const struct gm_candidate *a = left, *b = right;

	if (a->rung != b->rung)
		return ORDER(a->rung, b->rung);
	if (a->rung == GM_RUNG_TURN && a->priority != b->priority)
		return ORDER(a->priority, b->priority);
	return ORDER(a->ready_at, b->ready_at) ?:
		       ORDER(b->rank, a->rank) ?:
						 ORDER(b->file->alloc->size, a->file->alloc->size);
}

/* Return 0 or -ENOMEM. The caller frees plan->candidates, and keeps the lock until then. */
int gm_recall_plan_begin(struct gm_recall_plan *plan, const struct gm_claim *claim,
			 enum gm_urge urge)
{
	struct gm_device *device = claim->device;
	struct gm_core *core = device->core;
	struct outlook outlook = {
		.claim = claim,
		.urge = urge,
		.now = gm_now_ms(),
		.turn_ms = turn_ms(claim),
		.outer_mark = core->marks + 1,
		.own_mark = core->marks + 2,
		.patient = urge == GM_URGE_SHED || gm_queue_may_wait(claim),
	};
	const struct gm_claim *other;
	struct gm_leased *file;

	core->marks += 2;
	*plan = (struct gm_recall_plan){ 0 };
	plan->candidates = calloc(device->leased_files + 1, sizeof(*plan->candidates));
	if (!plan->candidates)
		return -ENOMEM;
	TAILQ_FOREACH(other, &core->queue, wait.link)
		mark(other->outer, other->outer_count, outlook.outer_mark);
	mark(claim->outer, claim->outer_count, outlook.own_mark);
	mark(claim->set, claim->count, outlook.own_mark);
	gm_for_each_leased(file, device)
	{
		struct gm_candidate *it = &plan->candidates[plan->count];

		if (!gm_leased_recallable(file) || file->overdue || !file->alloc->count ||
		    file->alloc->loading || file->mark == outlook.own_mark)
			continue;
		*it = survey(file, &outlook);
		plan->count += judge(it, &outlook);
		it->ready_at = it->ready_at > outlook.now ? it->ready_at : 0;
	}
	qsort(plan->candidates, plan->count, sizeof(*plan->candidates), by_rung);
	return 0;
}

/* The next piece of the file that was taken last, or NULL. */
const struct gm_piece *gm_recall_plan_rest(struct gm_recall_plan *plan)
{
	struct gm_candidate *last = plan->taken ? &plan->candidates[plan->taken - 1] : NULL;
	const struct gm_piece *piece;

	if (!last || plan->next_piece == last->file->alloc->count)
		return NULL;
	piece = last->file->alloc->pieces[plan->next_piece++];
	last->bytes += piece->granted;
	return piece;
}

/* The next victim among the plan's and @victims, which may be NULL; or NULL. */
const struct gm_piece *gm_recall_plan_next(struct gm_recall_plan *plan, struct gm_victims *victims)
{
	const struct gm_candidate *next = &plan->candidates[plan->taken];
	const struct gm_piece *piece = gm_recall_plan_rest(plan);

	if (piece)
		return piece;
	piece = victims ? gm_victims_peek(victims) : NULL;
	if (piece && (plan->taken == plan->count || next->rung != GM_RUNG_IDLE ||
		      piece->alloc->deleted || gm_victim_rank(piece, victims->order) >= next->rank))
		return gm_victims_next(victims);
	if (plan->taken == plan->count)
		return NULL;
	plan->taken++;
	plan->next_piece = 0;
	return gm_recall_plan_rest(plan);
}
