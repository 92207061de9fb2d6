// SPDX-License-Identifier: Apache-2.0
/*
 * What "best" does after the three heuristics. It tries a few more greedy orders, and then shares
 * its time among four tactics:
 *
 *  - search for the goal itself, which is the capacity or else the lowest size not ruled out;
 *  - search for a size part of the way down from the best plan, in case the goal is out of reach;
 *  - merge buffers that fit together, and search the smaller problem for the goal;
 *  - repair the best plan part of the way down, which works however long the problem is.
 *
 * The tactic that has had the least work goes next. Work is counted, not timed, so one thread
 * always takes the same course. More threads do the same with other seeds, and share the best plan.
 */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>

#include "common/thread.h"
#include "plan/merge.h"
#include "plan/repair.h"
#include "plan/solver.h"

#define PATIENCE 100
#define MAX_HALVINGS 6
#define MAX_PIECES_TO_REORDER 200000 /* beyond that, repair makes better use of the time */
#define MIN_PIECES_TO_REPAIR 256

enum tactic {
	SEARCH_GOAL,
	SEARCH_BELOW,
	MERGE,
	REPAIR,
	TACTICS
};

struct account {
	uint64_t work;
	uint64_t failures;
	/* Each one halves how far below the best plan, towards the goal, the tactic aims. */
	unsigned int halvings;
};

struct worker {
	struct gm_plan_solver *solver;
	pthread_t thread;
	uint64_t seed;
	struct gm_plan_search *search;
	uint64_t *offsets;
	struct account accounts[TACTICS];
	int result;
};

/* The Luby sequence, 1 1 2 1 1 2 4 ...: restart lengths within a log factor of the optimum. */
static uint64_t luby(uint64_t n)
{
	while (n & (n + 1))
		n -= (UINT64_C(1) << (63 - __builtin_clzll(n))) - 1;
	return (n + 1) / 2;
}

static int search(struct worker *worker, struct gm_plan_attempt *attempt)
{
	struct gm_plan_solver *solver = worker->solver;
	int verdict;

	worker->search = worker->search ?: gm_plan_search_new(&solver->timeline, worker->seed);
	if (!worker->search)
		return -ENOMEM;
	verdict = gm_plan_search_try(worker->search, attempt);
	if (verdict == GM_PLAN_FOUND)
		gm_plan_solver_offer(solver, attempt->offsets);
	else if (verdict == GM_PLAN_IMPOSSIBLE)
		gm_plan_solver_rule_out(solver, attempt->capacity);
	return verdict;
}

static int merge(struct worker *worker, struct gm_plan_attempt *attempt)
{
	int verdict;

	attempt->fallback = worker->solver->heap_size - 1;
	verdict = gm_plan_merge(&worker->solver->timeline, attempt,
				mix64(worker->seed + attempt->work));
	if (verdict == GM_PLAN_FOUND)
		gm_plan_solver_offer(worker->solver, attempt->offsets);
	return verdict;
}

static int repair(struct worker *worker, struct gm_plan_attempt *attempt)
{
	int verdict;

	gm_plan_solver_copy(worker->solver, attempt->offsets);
	verdict = gm_plan_repair(&worker->solver->timeline, attempt,
				 mix64(worker->seed + attempt->work));
	gm_plan_solver_offer(worker->solver, attempt->offsets);
	return verdict;
}

static const struct {
	int (*run)(struct worker *worker, struct gm_plan_attempt *attempt);
	bool aims_at_goal;
	unsigned int turns_per_round; /* patience grows from one round to the next */
} tactics[TACTICS] = {
	[SEARCH_GOAL] = { search, true, 1 },
	[SEARCH_BELOW] = { search, false, MAX_HALVINGS },
	[MERGE] = { merge, true, UINT_MAX },
	[REPAIR] = { repair, false, MAX_HALVINGS },
};

static uint64_t aim(const struct gm_plan_solver *solver, enum tactic tactic, unsigned int halvings)
{
	uint64_t capacity = solver->options->capacity, best = solver->heap_size;
	uint64_t goal = capacity == GM_PLAN_NONE ? solver->proven : capacity;

	if (tactics[tactic].aims_at_goal || best <= goal)
		return goal;
	return best - 1 - ((best - 1 - goal) >> halvings);
}

static int take_turn(struct worker *worker, enum tactic tactic)
{
	struct account *account = &worker->accounts[tactic];
	const struct gm_plan_stop stop = { gm_plan_solver_done, worker->solver };
	uint64_t round = account->failures / tactics[tactic].turns_per_round;
	struct gm_plan_attempt attempt = {
		.capacity = aim(worker->solver, tactic, 1 + account->halvings),
		.patience = PATIENCE * luby(1 + round),
		.stop = &stop,
		.offsets = worker->offsets,
		.work = account->work + 1,
	};
	int verdict = tactics[tactic].run(worker, &attempt);

	account->work = attempt.work;
	if (verdict == GM_PLAN_UNDECIDED) {
		account->failures++;
		account->halvings = (account->halvings + 1) % MAX_HALVINGS;
	} else if (account->halvings) {
		account->halvings--;
	}
	return verdict < 0 ? verdict : 0;
}

static void *work(void *data)
{
	struct worker *worker = data;
	const struct gm_plan_timeline *timeline = &worker->solver->timeline;
	struct account *accounts = worker->accounts;
	uint64_t pieces = timeline->piece_count;

	/* Charge the other tactics one descent now, so that a long problem starts with repair. */
	for (enum tactic tactic = 0; tactic < REPAIR; tactic++)
		accounts[tactic].work = pieces * pieces / 16;
	if (pieces < MIN_PIECES_TO_REPAIR)
		accounts[REPAIR].work = UINT64_MAX;
	if (!GM_PLAN_ALLOC(worker->offsets, timeline->problem->count))
		worker->result = -ENOMEM;
	while (!worker->result && !gm_plan_solver_done(worker->solver)) {
		enum tactic next = SEARCH_GOAL;

		for (enum tactic tactic = SEARCH_BELOW; tactic < TACTICS; tactic++)
			if (accounts[tactic].work < accounts[next].work)
				next = tactic;
		worker->result = take_turn(worker, next);
	}
	gm_plan_search_free(worker->search);
	free(worker->offsets);
	return NULL;
}

/* Extra threads are optional: the solve continues if one cannot start or runs out of memory. */
static int run_workers(struct gm_plan_solver *solver)
{
	unsigned int threads = solver->options->threads, started;
	struct worker *workers;
	int ret;

	if (!GM_PLAN_ALLOC(workers, threads))
		return -ENOMEM;
	for (started = 1; started < threads; started++) {
		workers[started] = (struct worker){ .solver = solver, .seed = mix64(started) };
		if (gm_thread_start(&workers[started].thread, work, &workers[started]))
			break;
	}
	workers[0] = (struct worker){ .solver = solver, .seed = mix64(0) };
	work(&workers[0]);
	while (--started)
		pthread_join(workers[started].thread, NULL);
	ret = workers[0].result;
	free(workers);
	return ret;
}

int gm_plan_improve(struct gm_plan_solver *solver, uint64_t *scratch)
{
	static const enum gm_plan_order orders[] = { GM_PLAN_BY_SIZE, GM_PLAN_BY_LIFETIME,
						     GM_PLAN_BY_AREA };
	const struct gm_plan_stop stop = { gm_plan_solver_done, solver };

	for (size_t i = 0; i < sizeof(orders) / sizeof(*orders); i++) {
		int ret;

		if (gm_plan_solver_done(solver))
			return 0;
		if (solver->timeline.piece_count > MAX_PIECES_TO_REORDER)
			break;
		ret = gm_plan_greedy(&solver->timeline, orders[i], GM_PLAN_LOWEST_HOLE, &stop,
				     scratch);
		if (ret)
			return ret == -ECANCELED ? 0 : ret;
		gm_plan_solver_offer(solver, scratch);
	}
	return run_workers(solver);
}
