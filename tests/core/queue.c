// SPDX-License-Identifier: Apache-2.0
/* The queue of requests that wait for room. Sizes are in granules, and a device has 64. */
#include "tests/core/rig.h"

#define G (64 * KIB)
#define FOREVER 600000
#define NOW (&(struct gm_op){ .own_wait = true })

FIXTURE(queue)
{
	struct rig rig;
	struct file *files[64];
	int count;
};

FIXTURE_SETUP(queue)
{
}

FIXTURE_TEARDOWN(queue)
{
	for (int i = 0; i < self->count; i++) {
		struct gm_alloc_stat stat = file_stat(self->files[i]);

		for (unsigned int holds = stat.pins - stat.pin; holds; holds--)
			gm_alloc_unhold(self->files[i]->alloc);
		file_free(self->files[i]);
	}
	rig_stop(&self->rig);
}

static void start(FIXTURE_DATA(queue) * self, uint64_t swap, uint64_t recall_ms)
{
	rig_start(&self->rig, (struct rig_config){ .limit = 64 * G,
						   .granule = G,
						   .devices = 2,
						   .swap = swap * G,
						   .wait_ms = FOREVER,
						   .recall_ms = recall_ms });
}

static struct gm_alloc *add(FIXTURE_DATA(queue) * self, unsigned int device, uint64_t granules)
{
	self->files[self->count] = file_new(gm_core_device(self->rig.core, device), granules * G);
	return self->files[self->count++]->alloc;
}

static struct gm_alloc *pinned(struct gm_alloc *alloc)
{
	ASSERT_EQ(0, gm_alloc_pin(NOW, alloc));
	return alloc;
}

static struct gm_alloc *swapped(struct gm_alloc *alloc)
{
	ASSERT_EQ(0, gm_alloc_evict(OP, alloc));
	return alloc;
}

static uint64_t waiters(FIXTURE_DATA(queue) * self)
{
	struct gm_stats second;

	gm_device_stats(gm_core_device(self->rig.core, 1), &second);
	return rig_stats(&self->rig).waiters + second.waiters;
}

/* Start a job that has to end up in the queue. */
static void enqueue(FIXTURE_DATA(queue) * self, struct job *job)
{
	uint64_t before = waiters(self);

	job_start(job);
	ASSERT_SOON(waiters(self) == before + 1);
	ASSERT_FALSE(job->done);
}

/* With 12 pinned, @large waits for 56. Return the pinned file. */
static struct gm_alloc *block_large(FIXTURE_DATA(queue) * self, struct job *large)
{
	struct gm_alloc *blocker;

	*large = (struct job){ .set = { swapped(add(self, 0, 56)) } };
	blocker = pinned(add(self, 0, 12));
	enqueue(self, large);
	return blocker;
}

static void cancel(FIXTURE_DATA(queue) * self, struct job *job)
{
	gm_op_cancel(self->rig.core, &job->op);
	EXPECT_EQ(-EINTR, job_join(job));
}

TEST_F(queue, room_is_kept_for_the_first_waiter)
{
	struct job large, warm = { 0 }, cold = { 0 };
	struct gm_alloc *blocker;

	start(self, 256, FOREVER);
	blocker = block_large(self, &large);
	warm.set[0] = add(self, 0, 12);
	cold.set[0] = swapped(add(self, 0, 12));
	enqueue(self, &warm);
	enqueue(self, &cold);

	gm_alloc_unpin(blocker);
	EXPECT_EQ(0, job_join(&large));
	EXPECT_FALSE(warm.done || cold.done);
	gm_alloc_unhold(large.set[0]);
	EXPECT_EQ(0, job_join(&warm));
	EXPECT_EQ(0, job_join(&cold));
	EXPECT_EQ(0, rig_stats(&self->rig).alloc_failures);
}

TEST_F(queue, room_is_kept_when_staging_is_full)
{
	struct job large, small = { 0 };
	struct gm_alloc *blocker;

	start(self, 56, FOREVER);
	blocker = block_large(self, &large);
	small.set[0] = add(self, 0, 12);
	add(self, 0, 32);
	enqueue(self, &small);
	gm_alloc_unpin(blocker);
	EXPECT_EQ(0, job_join(&large));
	cancel(self, &small);
}

TEST_F(queue, without_swap_growth_waits_its_turn)
{
	struct job large = { .size = 56 * G }, small = { .size = 12 * G };
	struct gm_alloc *blocker;

	start(self, 0, FOREVER);
	blocker = add(self, 0, 12);
	large.set[0] = add(self, 0, 0);
	small.set[0] = add(self, 0, 0);
	enqueue(self, &large);
	enqueue(self, &small);
	ASSERT_EQ(0, gm_alloc_resize(OP, blocker, 0, false));
	EXPECT_EQ(0, job_join(&large));
	cancel(self, &small);
}

TEST_F(queue, waiters_go_by_priority_and_then_by_arrival)
{
	static const int priorities[] = { 0, -1, 0, 1, 0, 1 }, order[] = { 3, 5, 0, 2, 4, 1 };
	struct job jobs[6] = { 0 };
	struct gm_alloc *blocker;

	start(self, 512, FOREVER);
	for (int i = 0; i < 6; i++)
		jobs[i] = (struct job){ .op.priority = priorities[i],
					.set = { swapped(add(self, 0, 40)) } };
	blocker = pinned(add(self, 0, 40));
	for (int i = 0; i < 6; i++)
		enqueue(self, &jobs[i]);
	gm_alloc_unpin(blocker);
	for (int i = 0; i < 6; i++) {
		ASSERT_SOON(jobs[order[i]].done);
		EXPECT_EQ(0, job_join(&jobs[order[i]]));
		EXPECT_EQ(5 - i, waiters(self));
		gm_alloc_unhold(jobs[order[i]].set[0]);
	}
}

TEST_F(queue, what_takes_nothing_from_the_waiter_passes)
{
	struct gm_alloc *blocker, *other;
	struct job large;

	start(self, 256, FOREVER);
	blocker = block_large(self, &large);
	other = swapped(add(self, 0, 12));
	EXPECT_EQ(0, gm_alloc_prefetch(OP, other));
	EXPECT_EQ(0, gm_alloc_hold(OP, &blocker, NULL, 1));
	EXPECT_EQ(0, gm_alloc_pin(OP, add(self, 1, 12)));
	EXPECT_EQ(0, gm_alloc_pin(&(struct gm_op){ .priority = 1 }, other));
	cancel(self, &large);
}

static bool refuse_to_park(struct gm_op *op)
{
	return !op;
}

TEST_F(queue, waiting_never_causes_a_refusal)
{
	struct job large;

	start(self, 256, FOREVER);
	block_large(self, &large);
	EXPECT_EQ(0, gm_alloc_pin(NOW, add(self, 0, 12)));
	EXPECT_EQ(0, gm_alloc_pin(&(struct gm_op){ .own_wait = true, .wait_ms = 20 },
				  add(self, 0, 12)));
	EXPECT_EQ(0, gm_alloc_pin(&(struct gm_op){ .park = refuse_to_park }, add(self, 0, 12)));
	EXPECT_EQ(0, rig_stats(&self->rig).alloc_failures);
	cancel(self, &large);
}

TEST_F(queue, a_waiter_that_leaves_lets_the_next_go)
{
	struct job large, small = { 0 };

	start(self, 256, FOREVER);
	block_large(self, &large);
	small.set[0] = add(self, 0, 12);
	enqueue(self, &small);
	cancel(self, &large);
	EXPECT_EQ(0, job_join(&small));
}

TEST_F(queue, stopping_fails_only_those_who_have_no_room)
{
	struct job large, small = { 0 };

	start(self, 256, FOREVER);
	block_large(self, &large);
	small.set[0] = add(self, 0, 12);
	enqueue(self, &small);
	gm_core_stop(self->rig.core);
	EXPECT_EQ(-ESHUTDOWN, job_join(&large));
	EXPECT_EQ(0, job_join(&small));
}

TEST_F(queue, one_that_can_never_fit_holds_nobody_back)
{
	struct job large;

	start(self, 256, FOREVER);
	block_large(self, &large);
	gm_device_set_limit(OP, self->rig.device, 48 * G);
	EXPECT_EQ(0, gm_alloc_pin(OP, add(self, 0, 12)));
	cancel(self, &large);
}

static double now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

/* Whether a pin of @alloc is held back now: only then does it park. */
static bool is_held_back(struct gm_alloc *alloc)
{
	struct gm_op op = { .park = refuse_to_park };

	ASSERT_EQ(0, gm_alloc_pin(&op, alloc));
	gm_alloc_unpin(alloc);
	return op.parked;
}

/* A late thread only lengthens these times, so there are no upper bounds. */
TEST_F(queue, a_blocked_waiter_pauses_for_longer_each_time)
{
	const double recall = 60, tick = 10; /* the core's clock is coarse */
	struct gm_alloc *blocker, *small;
	double began = now_ms(), least = 0;
	struct job large;

	start(self, 256, (uint64_t)recall);
	small = add(self, 0, 4);
	blocker = block_large(self, &large);
	for (int round = 1; round <= 3; round++) {
		ASSERT_EQ(0, gm_alloc_pin(OP, small));
		gm_alloc_unpin(small);
		ASSERT_SOON(!is_held_back(small));
		ASSERT_SOON(is_held_back(small));
		least += recall + recall * (1 << round) - 2 * tick;
		EXPECT_LE(least, now_ms() - began) TH_LOG("round %d", round);
	}
	gm_alloc_unpin(blocker);
	EXPECT_EQ(0, job_join(&large));
}

TEST_F(queue, a_set_reserves_on_all_its_devices)
{
	struct job first = { 0 }, second = { 0 }, small = { 0 };
	struct gm_alloc *blocker;

	start(self, 512, FOREVER);
	for (unsigned int i = 0; i < 2; i++) {
		first.set[i] = swapped(add(self, i, 56));
		second.set[!i] = swapped(add(self, i, 56));
	}
	small.set[0] = add(self, 0, 12);
	blocker = pinned(add(self, 1, 12));
	enqueue(self, &first);
	enqueue(self, &second);
	enqueue(self, &small);

	gm_alloc_unpin(blocker);
	EXPECT_EQ(0, job_join(&first));
	gm_alloc_unhold(first.set[0]);
	gm_alloc_unhold(first.set[1]);
	EXPECT_EQ(0, job_join(&second));
	cancel(self, &small);
}

/* Each attempt asks the driver what is free, so those calls count the attempts. */
TEST_F(queue, waiters_do_not_wake_each_other)
{
	struct job jobs[20] = { 0 };
	struct gm_alloc *full;
	uint64_t calls;
	double began;

	start(self, 0, 1);
	for (int i = 0; i < 20; i++)
		jobs[i] = (struct job){ .set = { add(self, 0, 0) }, .size = G };
	full = add(self, 0, 64);
	for (int i = 0; i < 20; i++)
		enqueue(self, &jobs[i]);
	began = now_ms();
	calls = self->rig.emu->calls[GM_EMU_cuMemGetInfo_v2].count;
	for (int i = 0; i < 300; i++) {
		/* News that brings no room. */
		gm_alloc_unpin(pinned(full));
		usleep(1000);
	}
	calls = self->rig.emu->calls[GM_EMU_cuMemGetInfo_v2].count - calls;
	EXPECT_GE(20 + 6 * (1 + (now_ms() - began) / 100), calls);

	ASSERT_EQ(0, gm_alloc_resize(OP, full, 0, false));
	for (int i = 0; i < 20; i++)
		EXPECT_EQ(0, job_join(&jobs[i]));
}

/* A failed attempt gives back what it swapped in, so it must not get that far at every poll. */
TEST_F(queue, a_set_that_waits_for_one_device_swaps_nothing_on_the_other)
{
	struct job job = { 0 };

	start(self, 512, FOREVER);
	for (unsigned int i = 0; i < 2; i++)
		job.set[i] = swapped(add(self, i, 8));
	add(self, 0, 64);
	self->rig.emu->devices[1].foreign_bytes = 1024 * MIB;
	enqueue(self, &job);
	usleep(250000);
	EXPECT_EQ(0, rig_stats(&self->rig).swap_in_bytes);
	EXPECT_EQ(8 * G, rig_stats(&self->rig).swap_out_bytes);
	self->rig.emu->devices[1].foreign_bytes = 0;
	EXPECT_EQ(0, job_join(&job));
}

TEST_F(queue, a_waiter_that_the_driver_refuses_tries_less_and_less_often)
{
	struct job job = { 0 };
	uint64_t once;
	double began;

	start(self, 512, FOREVER);
	job.set[0] = swapped(add(self, 0, 32));
	self->rig.emu->devices[0].hidden_bytes = 1024 * MIB - 20 * G;
	ASSERT_EQ(-ENOSPC, gm_alloc_pin(NOW, job.set[0]));
	once = rig_stats(&self->rig).swap_in_bytes;
	ASSERT_LT(0, once);
	began = now_ms();
	enqueue(self, &job);
	usleep(1000000);
	/* The pauses are 0.5 s, 1 s, 2 s and so on, so this allows for any delay of the test. */
	EXPECT_GE(once * (2 + (now_ms() - began) / 500), rig_stats(&self->rig).swap_in_bytes);
	self->rig.emu->devices[0].hidden_bytes = 0;
	EXPECT_EQ(0, job_join(&job));
}

static void *pin_job(void *argument)
{
	struct job *job = argument;

	job->result = gm_alloc_pin(&job->op, job->set[0]);
	return NULL;
}

/* With no name left, nobody could unpin it. */
TEST_F(queue, a_waiting_pin_ends_when_its_file_is_deleted)
{
	struct gm_alloc *blocker;
	struct job job = { 0 };

	start(self, 512, FOREVER);
	job.set[0] = swapped(add(self, 0, 56));
	blocker = pinned(add(self, 0, 12));
	ASSERT_EQ(0, pthread_create(&job.thread, NULL, pin_job, &job));
	ASSERT_SOON(waiters(self) == 1);
	gm_alloc_set_deleted(job.set[0], true);
	gm_alloc_unpin(blocker);
	EXPECT_EQ(0, job_join(&job));
	EXPECT_EQ(0, rig_stats(&self->rig).pinned_bytes);
	EXPECT_EQ(0, rig_stats(&self->rig).swap_in_bytes);
}

TEST_F(queue, room_that_no_counter_shows_is_found)
{
	struct job job = { .size = 8 * G };
	struct gm_alloc *full;

	start(self, 0, FOREVER);
	full = add(self, 0, 64);
	job.set[0] = add(self, 0, 0);
	enqueue(self, &job);
	ASSERT_EQ(0, gm_alloc_finalize(full, 0, true));
	EXPECT_EQ(0, job_join(&job));
}

TEST_HARNESS_MAIN
