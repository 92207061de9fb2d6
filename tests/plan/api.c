// SPDX-License-Identifier: Apache-2.0
/* The contracts in gpumem_plan.h. */
#include <errno.h>
#include <math.h>

#include "include/gpumem_plan.h"
#include "tests/harness.h"

FIXTURE(api)
{
	struct gpumem_plan *plan;
	struct gpumem_plan_schedule *schedule;
};

FIXTURE_SETUP(api)
{
	self->plan = gpumem_plan_new();
	self->schedule = gpumem_plan_schedule_new();
	ASSERT_TRUE(self->plan && self->schedule);
}

FIXTURE_TEARDOWN(api)
{
	gpumem_plan_schedule_free(self->schedule);
	gpumem_plan_free(self->plan);
}

/* @count buffers, of which about half of @lifetime are live at once. */
static void add_random_buffers(struct gpumem_plan *plan, int count, int lifetime)
{
	uint64_t state = 1;

	for (int i = 0; i < count; i++) {
		int64_t upper = i + 1 + (int64_t)(th_random(&state) % lifetime);

		ASSERT_EQ(i, gpumem_plan_add_buffer(plan, i, upper, 1 + th_random(&state) % 99991));
	}
}

TEST_F(api, no_buffers)
{
	EXPECT_EQ(-EINVAL, gpumem_plan_validate(self->plan, NULL));
	EXPECT_EQ(GPUMEM_PLAN_FITS, gpumem_plan_solve(self->plan));
	EXPECT_EQ(0, gpumem_plan_heap_size(self->plan));
	EXPECT_EQ(1, gpumem_plan_is_optimal(self->plan));
	EXPECT_EQ(0, gpumem_plan_validate(self->plan, NULL));
}

TEST_F(api, refusals_change_nothing)
{
	struct gpumem_plan *plan = self->plan;

	ASSERT_EQ(0, gpumem_plan_add_buffer(plan, 0, 10, 8));
	ASSERT_EQ(0, gpumem_plan_add_gap(plan, 0, 4, 6, 0, 0));
	ASSERT_EQ(0, gpumem_plan_fix_buffer(plan, 0, 6));
	EXPECT_EQ(-EINVAL, gpumem_plan_add_buffer(plan, 1, 0, 1));
	EXPECT_SUBSTR("below lower", gpumem_plan_error(plan));
	EXPECT_EQ(-EOVERFLOW, gpumem_plan_add_buffer(plan, 0, 1, INT64_MAX));
	EXPECT_EQ(-EOVERFLOW, gpumem_plan_fix_buffer(plan, 0, GPUMEM_PLAN_NONE));
	EXPECT_EQ(-EOVERFLOW, gpumem_plan_align_buffer(plan, 0, UINT64_MAX));
	EXPECT_EQ(-EINVAL, gpumem_plan_align_buffer(plan, 0, 0));
	EXPECT_EQ(-EINVAL, gpumem_plan_align_buffer(plan, 0, 4));
	EXPECT_EQ(-EINVAL, gpumem_plan_align_buffer(plan, 1, 4));
	EXPECT_EQ(-EINVAL, gpumem_plan_fix_buffer(plan, -1, 0));
	EXPECT_EQ(-EINVAL, gpumem_plan_add_gap(plan, 0, 5, 7, 0, 0));
	EXPECT_EQ(-EINVAL, gpumem_plan_add_gap(plan, 0, 8, 11, 0, 0));
	EXPECT_EQ(-EINVAL, gpumem_plan_add_gap(plan, 0, 1, 2, 0, 9));
	EXPECT_EQ(-EINVAL, gpumem_plan_set_algorithm(plan, "worst"));
	EXPECT_EQ(-EINVAL, gpumem_plan_set_timeout(plan, NAN));
	EXPECT_EQ(-EINVAL, gpumem_plan_set_threads(plan, 0));

	EXPECT_EQ(1, gpumem_plan_buffer_count(plan));
	EXPECT_EQ(GPUMEM_PLAN_FITS, gpumem_plan_solve(plan));
	EXPECT_EQ(14, gpumem_plan_heap_size(plan));
}

TEST_F(api, gaps_are_sorted_and_limited)
{
	int64_t lower, upper;
	uint64_t from, to;

	ASSERT_EQ(0, gpumem_plan_add_buffer(self->plan, 0, 20000, 8));
	for (int i = 1; i <= 10000; i++)
		ASSERT_EQ(0, gpumem_plan_add_gap(self->plan, 0, i % 10000, i % 10000 + 1, 2, 4));
	EXPECT_EQ(-E2BIG, gpumem_plan_add_gap(self->plan, 0, 15000, 15001, 0, 0));
	ASSERT_EQ(0, gpumem_plan_get_gap(self->plan, 0, 0, &lower, &upper, &from, &to));
	EXPECT_TRUE(lower == 0 && upper == 1 && from == 2 && to == 4);
	EXPECT_EQ(-ENOENT, gpumem_plan_get_gap(self->plan, 0, 10000, &lower, &upper, &from, &to));
}

TEST_F(api, largest_numbers)
{
	ASSERT_EQ(0, gpumem_plan_add_buffer(self->plan, INT64_MIN, INT64_MAX, INT64_MAX - 1));
	ASSERT_EQ(1, gpumem_plan_add_buffer(self->plan, -1, 1, 1));
	EXPECT_EQ(GPUMEM_PLAN_FITS, gpumem_plan_solve(self->plan));
	EXPECT_EQ(INT64_MAX, gpumem_plan_heap_size(self->plan));
	EXPECT_EQ(0, gpumem_plan_validate(self->plan, NULL));
}

TEST_F(api, a_change_discards_the_result)
{
	ASSERT_EQ(0, gpumem_plan_add_buffer(self->plan, 0, 1, 8));
	ASSERT_EQ(GPUMEM_PLAN_FITS, gpumem_plan_solve(self->plan));
	ASSERT_EQ(1, gpumem_plan_add_buffer(self->plan, 0, 1, 8));
	EXPECT_EQ(GPUMEM_PLAN_NONE, gpumem_plan_offset(self->plan, 0));
	EXPECT_EQ(0, gpumem_plan_heap_size(self->plan));
}

TEST_F(api, conflicts_name_both_buffers)
{
	for (int i = 0; i < 3; i++) {
		ASSERT_EQ(i, gpumem_plan_add_buffer(self->plan, 0, 1, 8));
		ASSERT_EQ(0, gpumem_plan_fix_buffer(self->plan, i, i == 1 ? 64 : i));
	}
	EXPECT_EQ(-EINVAL, gpumem_plan_solve(self->plan));
	EXPECT_EQ(0, gpumem_plan_error_buffer(self->plan, 0));
	EXPECT_EQ(2, gpumem_plan_error_buffer(self->plan, 1));
	EXPECT_EQ(-ENOENT, gpumem_plan_error_buffer(self->plan, 2));
}

static void cancel(void *plan, uint64_t heap_size, uint64_t lower_bound)
{
	EXPECT_LT(lower_bound, heap_size);
	gpumem_plan_cancel(plan);
}

TEST_F(api, every_outcome_has_a_valid_plan)
{
	struct gpumem_plan *plan = self->plan;
	uint64_t bound;

	add_random_buffers(plan, 2000, 400);
	ASSERT_EQ(0, gpumem_plan_set_algorithm(plan, "greedy-by-size"));
	gpumem_plan_cancel(plan);
	ASSERT_EQ(GPUMEM_PLAN_FITS, gpumem_plan_solve(plan));
	EXPECT_EQ(0, gpumem_plan_validate(plan, NULL));
	bound = gpumem_plan_lower_bound(plan);

	gpumem_plan_set_capacity(plan, bound - 1);
	EXPECT_EQ(GPUMEM_PLAN_INFEASIBLE, gpumem_plan_solve(plan));
	gpumem_plan_set_capacity(plan, bound);
	EXPECT_EQ(GPUMEM_PLAN_MISSED, gpumem_plan_solve(plan));
	ASSERT_EQ(0, gpumem_plan_set_algorithm(plan, "best"));
	ASSERT_EQ(0, gpumem_plan_set_timeout(plan, 0));
	EXPECT_EQ(GPUMEM_PLAN_TIMED_OUT, gpumem_plan_solve(plan));
	ASSERT_EQ(0, gpumem_plan_set_timeout(plan, INFINITY));
	gpumem_plan_set_progress(plan, cancel, plan);
	EXPECT_EQ(GPUMEM_PLAN_CANCELLED, gpumem_plan_solve(plan));

	EXPECT_EQ(-EINVAL, gpumem_plan_validate(plan, NULL));
	EXPECT_SUBSTR("past the capacity", gpumem_plan_error(plan));
	gpumem_plan_set_capacity(plan, GPUMEM_PLAN_NONE);
	EXPECT_EQ(0, gpumem_plan_validate(plan, NULL));
}

TEST_F(api, a_long_problem_is_repaired_down_to_its_bound)
{
	add_random_buffers(self->plan, 20000, 20);
	ASSERT_EQ(0, gpumem_plan_set_timeout(self->plan, INFINITY));
	ASSERT_EQ(0, gpumem_plan_set_threads(self->plan, 2));
	ASSERT_EQ(GPUMEM_PLAN_FITS, gpumem_plan_solve(self->plan));
	EXPECT_EQ(gpumem_plan_lower_bound(self->plan), gpumem_plan_heap_size(self->plan));
	EXPECT_EQ(0, gpumem_plan_validate(self->plan, NULL));
}

TEST_F(api, schedules_check_their_numbers)
{
	struct gpumem_plan_schedule *schedule = self->schedule;

	ASSERT_EQ(0, gpumem_plan_schedule_add_value(schedule, "x", 8, 1, GPUMEM_PLAN_PARAMETER));
	EXPECT_EQ(-EINVAL, gpumem_plan_schedule_add_value(schedule, "y", 8, 0, 0));
	EXPECT_EQ(-EINVAL, gpumem_plan_schedule_add_value(schedule, "y", 8, 1, 8));
	EXPECT_EQ(-EINVAL, gpumem_plan_schedule_set_alias(schedule, 0, 0));
	EXPECT_EQ(-EINVAL, gpumem_plan_schedule_add_operation(schedule, 1, "op"));
	EXPECT_EQ(-EINVAL, gpumem_plan_schedule_add_operand(schedule, 0, GPUMEM_PLAN_READS, 0));
	ASSERT_EQ(0, gpumem_plan_schedule_add_operation(schedule, 0, "op"));
	EXPECT_EQ(-EINVAL, gpumem_plan_schedule_add_operand(schedule, 0, GPUMEM_PLAN_READS, 1));
	EXPECT_EQ(-EINVAL, gpumem_plan_schedule_add_operand(schedule, 0, GPUMEM_PLAN_REPEATS, 1));

	ASSERT_EQ(0, gpumem_plan_schedule_add_operand(schedule, 0, GPUMEM_PLAN_RUNS_ONCE, 0));
	EXPECT_EQ(-ELOOP, gpumem_plan_add_schedule(self->plan, schedule));
	EXPECT_EQ(0, gpumem_plan_buffer_count(self->plan));
	ASSERT_EQ(0, gpumem_plan_add_buffer(self->plan, 0, 1, 8));
	EXPECT_EQ(-EINVAL, gpumem_plan_add_schedule(self->plan, schedule));
}

TEST_HARNESS_MAIN
