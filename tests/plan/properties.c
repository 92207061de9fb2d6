// SPDX-License-Identifier: Apache-2.0
/* Random problems, checked against plain restatements of the rules and against brute force. */
#include <errno.h>
#include <math.h>
#include <string.h>

#include "include/gpumem_plan.h"
#include "tests/harness.h"

#define MAX_BUFFERS 600
#define SMALL_ROUNDS 1500
#define NONE GPUMEM_PLAN_NONE

struct range {
	uint64_t from, to;
};

struct buffer {
	int lower, upper;
	uint64_t size, alignment, fixed;
	int gap_lower, gap_upper;
	struct range window;
};

struct problem {
	struct buffer buffers[MAX_BUFFERS];
	uint64_t offsets[MAX_BUFFERS];
	int count;
};

static const char *const algorithms[] = { "lazy-best-fit", "decreasing-runs", "greedy-by-size",
					  "best" };

FIXTURE(random)
{
	struct problem problem;
	uint64_t state;
};

FIXTURE_VARIANT(random)
{
	bool same_alignment, alignments, fixed, gaps, windows;
};

FIXTURE_VARIANT_ADD(random, plain){ 0 };
FIXTURE_VARIANT_ADD(random, same_alignment){ .same_alignment = true };
FIXTURE_VARIANT_ADD(random, alignments){ .alignments = true };
FIXTURE_VARIANT_ADD(random, fixed){ .fixed = true };
FIXTURE_VARIANT_ADD(random, gaps){ .gaps = true };
FIXTURE_VARIANT_ADD(random, windows){ .gaps = true, .windows = true };
FIXTURE_VARIANT_ADD(random,
		    everything){ .alignments = true, .fixed = true, .gaps = true, .windows = true };

FIXTURE_SETUP(random)
{
	self->state = 1;
}

FIXTURE_TEARDOWN(random)
{
}

static int below(uint64_t *state, uint64_t limit)
{
	return (int)(th_random(state) % limit);
}

static struct range bytes_at(const struct buffer *buffer, int time)
{
	if (time >= buffer->gap_lower && time < buffer->gap_upper)
		return buffer->window;
	return (struct range){ 0, buffer->size };
}

static bool collide(const struct buffer *a, uint64_t at_a, const struct buffer *b, uint64_t at_b)
{
	for (int time = a->lower > b->lower ? a->lower : b->lower;
	     time < a->upper && time < b->upper; time++) {
		struct range x = bytes_at(a, time), y = bytes_at(b, time);

		if (x.from < x.to && y.from < y.to && at_a + x.from < at_b + y.to &&
		    at_b + y.from < at_a + x.to)
			return true;
	}
	return false;
}

/* Whether buffer @n may be at its offset, given those before it. */
static bool allowed(const struct problem *problem, int n)
{
	const struct buffer *buffer = &problem->buffers[n];
	uint64_t offset = problem->offsets[n];

	if (offset % buffer->alignment || (buffer->fixed != NONE && offset != buffer->fixed))
		return false;
	for (int i = 0; i < n; i++)
		if (collide(buffer, offset, &problem->buffers[i], problem->offsets[i]))
			return false;
	return true;
}

static bool all_allowed(const struct problem *problem)
{
	for (int i = 0; i < problem->count; i++)
		if (!allowed(problem, i))
			return false;
	return true;
}

static bool brute_force(struct problem *problem, int n, uint64_t capacity)
{
	if (n == problem->count)
		return true;
	for (uint64_t offset = 0; offset + problem->buffers[n].size <= capacity; offset++) {
		problem->offsets[n] = offset;
		if (allowed(problem, n) && brute_force(problem, n + 1, capacity))
			return true;
	}
	return false;
}

static void maybe_fix(struct problem *problem, struct buffer *buffer, uint64_t offset)
{
	for (const struct buffer *other = problem->buffers; other < buffer; other++)
		if (other->fixed != NONE && collide(buffer, offset, other, other->fixed))
			return;
	buffer->fixed = offset;
}

static void generate(FIXTURE_DATA(random) * self, const FIXTURE_VARIANT(random) * variant,
		     int count, int times, int max_size)
{
	uint64_t *state = &self->state, common = variant->same_alignment ? 2 + below(state, 2) : 1;

	self->problem.count = count;
	for (struct buffer *b = self->problem.buffers; b < self->problem.buffers + count; b++) {
		*b = (struct buffer){ .lower = below(state, times) - 2, .fixed = NONE };
		b->upper = b->lower + (below(state, 16) ? 1 + below(state, 5) : 0);
		b->size = below(state, 16) ? 1 + below(state, max_size) : 0;
		b->alignment = variant->alignments ? (uint64_t)(1 + below(state, 4)) : common;
		if (variant->gaps && b->lower < b->upper && below(state, 2)) {
			b->gap_lower = b->lower + below(state, b->upper - b->lower);
			b->gap_upper = b->gap_lower + 1 + below(state, b->upper - b->gap_lower);
			b->window.to = below(state, b->size + 1);
			b->window.from = variant->windows ? below(state, b->window.to + 1) : 0;
		}
		if (variant->fixed && !below(state, 4))
			maybe_fix(&self->problem, b, b->alignment * below(state, max_size));
	}
}

static struct gpumem_plan *build(const struct problem *problem)
{
	struct gpumem_plan *plan = gpumem_plan_new();

	ASSERT_TRUE(plan);
	for (int i = 0; i < problem->count; i++) {
		const struct buffer *b = &problem->buffers[i];

		ASSERT_EQ(i, gpumem_plan_add_buffer(plan, b->lower, b->upper, b->size));
		ASSERT_EQ(0, gpumem_plan_align_buffer(plan, i, b->alignment));
		if (b->fixed != NONE)
			ASSERT_EQ(0, gpumem_plan_fix_buffer(plan, i, b->fixed));
		if (b->gap_lower < b->gap_upper)
			ASSERT_EQ(0, gpumem_plan_add_gap(plan, i, b->gap_lower, b->gap_upper,
							 b->window.from, b->window.to));
	}
	return plan;
}

/* Return: the size of the heap, once its plan has been checked. */
static uint64_t solve(struct gpumem_plan *plan, struct problem *problem, int outcome)
{
	uint64_t top = 0;

	ASSERT_EQ(outcome, gpumem_plan_solve(plan));
	for (int i = 0; i < problem->count; i++) {
		problem->offsets[i] = gpumem_plan_offset(plan, i);
		if (top < problem->offsets[i] + problem->buffers[i].size)
			top = problem->offsets[i] + problem->buffers[i].size;
	}
	ASSERT_TRUE(all_allowed(problem));
	ASSERT_EQ(top, gpumem_plan_heap_size(plan));
	ASSERT_LE(gpumem_plan_lower_bound(plan), top);
	return top;
}

TEST_F(random, every_algorithm_is_valid_and_best_is_no_worse)
{
	for (int round = 0; round < 12; round++) {
		int count = 1 + below(&self->state, MAX_BUFFERS);
		struct gpumem_plan *plan;
		uint64_t least = NONE, size = 0;

		generate(self, variant, count, 1 + count / (1 + round), 1000);
		plan = build(&self->problem);
		ASSERT_EQ(0, gpumem_plan_set_timeout(plan, 0.02));
		ASSERT_EQ(0, gpumem_plan_set_threads(plan, 1 + round % 2));
		for (size_t i = 0; i < sizeof(algorithms) / sizeof(*algorithms); i++) {
			ASSERT_EQ(0, gpumem_plan_set_algorithm(plan, algorithms[i]));
			size = solve(plan, &self->problem, GPUMEM_PLAN_FITS);
			least = size < least ? size : least;
			ASSERT_EQ(0, gpumem_plan_validate(plan, NULL));
		}
		ASSERT_EQ(least, size);
		gpumem_plan_free(plan);
	}
}

static void check_optimum(struct problem *problem)
{
	struct gpumem_plan *plan = build(problem);
	uint64_t size;

	ASSERT_EQ(0, gpumem_plan_set_timeout(plan, INFINITY));
	size = solve(plan, problem, GPUMEM_PLAN_FITS);
	ASSERT_TRUE(gpumem_plan_is_optimal(plan));
	gpumem_plan_set_capacity(plan, size);
	solve(plan, problem, GPUMEM_PLAN_FITS);
	if (size) {
		gpumem_plan_set_capacity(plan, size - 1);
		solve(plan, problem, GPUMEM_PLAN_INFEASIBLE);
		ASSERT_FALSE(brute_force(problem, 0, size - 1));
	}
	gpumem_plan_free(plan);
}

TEST_F(random, best_equals_brute_force)
{
	for (int round = 0; round < SMALL_ROUNDS; round++) {
		generate(self, variant, 2 + round % 5, 6, 3);
		check_optimum(&self->problem);
	}
}

static void reverse_time(struct problem *problem)
{
	for (int i = 0; i < problem->count; i++) {
		struct buffer *buffer = &problem->buffers[i], old = *buffer;

		buffer->lower = -old.upper;
		buffer->upper = -old.lower;
		buffer->gap_lower = -old.gap_upper;
		buffer->gap_upper = -old.gap_lower;
	}
}

/* Past the reach of brute force, a false proof shows as a smaller plan for the mirror image. */
TEST_F(random, proofs_hold_with_time_reversed)
{
	for (int round = 0; round < SMALL_ROUNDS / 10; round++) {
		uint64_t size[2], proven = 0;

		generate(self, variant, variant->gaps ? 9 : 24, variant->gaps ? 8 : 20, 8);
		for (int side = 0; side < 2; side++) {
			struct gpumem_plan *plan = build(&self->problem);

			ASSERT_EQ(0, gpumem_plan_set_timeout(plan, 0.005));
			size[side] = solve(plan, &self->problem, GPUMEM_PLAN_FITS);
			if (gpumem_plan_is_optimal(plan) && size[side] > proven)
				proven = size[side];
			gpumem_plan_free(plan);
			reverse_time(&self->problem);
		}
		ASSERT_LE(proven, size[0]);
		ASSERT_LE(proven, size[1]);
	}
}

TEST_F(random, validator_agrees_with_the_rules)
{
	int verdicts[2] = { 0 };

	for (int round = 0; round < SMALL_ROUNDS; round++) {
		struct problem *problem = &self->problem;
		struct gpumem_plan *plan;
		bool valid;

		generate(self, variant, 12, 10, 6);
		plan = build(problem);
		ASSERT_EQ(0, gpumem_plan_set_algorithm(plan, "greedy-by-size"));
		solve(plan, problem, GPUMEM_PLAN_FITS);
		problem->offsets[below(&self->state, problem->count)] = below(&self->state, 20);
		valid = all_allowed(problem);
		ASSERT_EQ(valid ? 0 : -EINVAL, gpumem_plan_validate(plan, problem->offsets));
		verdicts[valid]++;
		gpumem_plan_free(plan);
	}
	EXPECT_LT(SMALL_ROUNDS / 20, verdicts[false]);
	EXPECT_LT(SMALL_ROUNDS / 20, verdicts[true]);
}

/* Buffers that keep exactly @load bytes live at every time: the shape that defeats the bound. */
static void generate_full(struct problem *problem, uint64_t *state, int times, uint64_t load)
{
	problem->count = 0;
	for (int time = 0; time < times; time++) {
		uint64_t room = load;

		for (int i = 0; i < problem->count; i++)
			room -= problem->buffers[i].upper > time ? problem->buffers[i].size : 0;
		while (room) {
			struct buffer *b = &problem->buffers[problem->count++];

			*b = (struct buffer){ .lower = time, .alignment = 1, .fixed = NONE };
			b->upper = time + 1 + below(state, 4);
			b->size = 1 + below(state, room < load / 2 ? room : load / 2);
			room -= b->size;
		}
	}
}

TEST(optimum_above_the_lower_bound_is_proven)
{
	static struct problem problem;
	uint64_t state = 1;
	int hard = 0;

	for (int round = 0; round < 4 * SMALL_ROUNDS; round++) {
		struct gpumem_plan *plan;

		generate_full(&problem, &state, 11, 7);
		plan = build(&problem);
		if (solve(plan, &problem, GPUMEM_PLAN_FITS) > 7) {
			check_optimum(&problem);
			hard++;
		}
		gpumem_plan_free(plan);
	}
	EXPECT_LT(5, hard);
}

/* Cuts a rectangle into @count buffers, which can then be packed with no waste. */
static void generate_jigsaw(struct problem *problem, uint64_t *state, int count, uint64_t size)
{
	problem->buffers[0] = (struct buffer){ 0, 200, size, 1, NONE, 0, 0, { 0, 0 } };
	for (problem->count = 1; problem->count < count;) {
		struct buffer *old = &problem->buffers[below(state, problem->count)], new = *old;

		if (old->upper - old->lower < 2 || old->size < 2)
			continue;
		if (below(state, 2)) {
			new.lower += 1 + below(state, old->upper - old->lower - 1);
			old->upper = new.lower;
		} else {
			new.size = 1 + below(state, old->size - 1);
			old->size -= new.size;
		}
		problem->buffers[problem->count++] = new;
	}
}

TEST(jigsaws_are_solved_and_the_same_way_twice)
{
	static struct problem problem, again;
	uint64_t state = 1;

	for (int round = 0; round < 20; round++) {
		struct gpumem_plan *plan;

		generate_jigsaw(&problem, &state, 20 + 5 * round, 100000);
		again = problem;
		plan = build(&problem);
		ASSERT_EQ(0, gpumem_plan_set_timeout(plan, INFINITY));
		ASSERT_EQ(100000, solve(plan, &problem, GPUMEM_PLAN_FITS));
		solve(plan, &again, GPUMEM_PLAN_FITS);
		ASSERT_MEMEQ(problem.offsets, again.offsets, sizeof(problem.offsets));
		gpumem_plan_free(plan);
	}
}

TEST_HARNESS_MAIN
