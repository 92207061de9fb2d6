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

#define TURN_LEAST_MS 1000
#define TURN_SWITCHES 10
#define NEVER UINT64_MAX

/* The first is taken first. */
enum rung {
	RUNG_IDLE, /* among the files that nobody holds, in the policy's order */
	RUNG_RESERVE, /* idle, but after those, since the request has made its choice before */
	RUNG_RECALLED, /* in use, and on its way out anyway */
	RUNG_TURN, /* in use: by priority, and then by when its turn ends */
	RUNG_OUTER, /* its client waits for room inside a use of it */
	RUNG_DOUBTFUL, /* its client has left another recall unanswered */
	RUNG_SUPERIOR, /* in use at a higher priority, so it may never come free */
};

struct gm_candidate {
	struct gm_leased *file;
	enum rung rung;
	int priority;
	int64_t rank, bytes;
	uint64_t idle_at, ready_at; /* when it will be idle, and when it may be recalled */
	uint64_t overdue_at; /* if it has been recalled */
	bool doubtful;
};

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

	it->rung = file->recalled ? RUNG_RECALLED : RUNG_TURN;
	it->rank = -(int64_t)file->turn_from;
	if (file->recalled || priority > it->priority)
		it->ready_at = 0;
	else if (priority < it->priority)
		it->rung = RUNG_SUPERIOR;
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
		it->rung = wait->has_recalled && !file->recalled ? RUNG_RESERVE : RUNG_IDLE;
	else if (outlook->patient)
		judge_busy(it, outlook);
	/* One that cannot wait still takes a lease whose last use ended before it came. */
	else if (it->idle_at <= wait->planned_at + GM_LEASE_IDLE_MS + GM_CLOCK_SLACK_MS)
		it->rung = RUNG_TURN;
	else
		return false;
	if (file->mark == outlook->outer_mark)
		it->rung = MAX(it->rung, RUNG_OUTER);
	if (it->doubtful)
		it->rung = MAX(it->rung, RUNG_DOUBTFUL);
	return true;
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int by_rung(const void *left, const void *right)
{
	const struct gm_candidate *a = left, *b = right;

	if (a->rung != b->rung)
		return ORDER(a->rung, b->rung);
	if (a->rung == RUNG_TURN && a->priority != b->priority)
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

static const struct gm_piece *next_of_last(struct gm_recall_plan *plan)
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
	const struct gm_piece *piece = next_of_last(plan);

	if (piece)
		return piece;
	piece = victims ? gm_victims_peek(victims) : NULL;
	if (piece && (plan->taken == plan->count || next->rung != RUNG_IDLE ||
		      piece->alloc->deleted || gm_victim_rank(piece, victims->order) >= next->rank))
		return gm_victims_next(victims);
	if (plan->taken == plan->count)
		return NULL;
	plan->taken++;
	plan->next_piece = 0;
	return next_of_last(plan);
}

/* A file is recalled whole, so the last one chosen may make earlier ones needless. */
static void prune(struct gm_recall_plan *plan, struct gm_dry_run *dry_run)
{
	const struct gm_piece *piece;
	int64_t surplus;
	size_t kept = 0;

	while ((piece = next_of_last(plan)))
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
		superior |= it->rung == RUNG_SUPERIOR;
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
