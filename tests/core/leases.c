// SPDX-License-Identifier: Apache-2.0
/* Leases and recalls. Sizes are in granules, and the device has 64. */
#include "tests/core/lessee.h"

#define G (64 * KIB)
#define FOREVER 600000
#define NOW (&(struct gm_op){ .own_wait = true })
#define CLIENTS 4
#define LOANS 48
#define USER 1234

FIXTURE(leases)
{
	struct rig rig;
	struct gm_lessee *clients[CLIENTS]; /* their pids count from 100 */
	struct loan loans[LOANS];
	struct file *files[LOANS];
	int loan_count, file_count;
};

typedef FIXTURE_DATA(leases) state;

FIXTURE_SETUP(leases)
{
	rig_start(&self->rig,
		  (struct rig_config){
			  .limit = 64 * G, .granule = G, .swap = 512 * G, .wait_ms = FOREVER });
	gm_core_set_policy(self->rig.core, GM_POLICY_LRU);
	gm_core_set_lease_times(self->rig.core, FOREVER, FOREVER);
	for (int i = 0; i < CLIENTS; i++)
		self->clients[i] = gm_lessee_new(self->rig.core, &loan_ops, USER, 100 + i);
}

FIXTURE_TEARDOWN(leases)
{
	ASSERT_AUDIT(&self->rig);
	for (int i = 0; i < self->loan_count; i++)
		gm_lease_free(self->loans[i].lease);
	for (int i = 0; i < self->file_count; i++) {
		ASSERT_INTACT(self->files[i]);
		file_free(self->files[i]);
	}
	for (int i = 0; i < CLIENTS; i++)
		gm_lessee_free(self->clients[i]);
	rig_stop(&self->rig);
}

/* A file that starts swapped out. Make them all before any is mapped. */
static struct file *add(state *self, uint64_t granules)
{
	struct file *file = file_new(self->rig.device, granules * G);

	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	return self->files[self->file_count++] = file;
}

static struct loan *share(state *self, int client, struct file *file)
{
	struct loan *loan = &self->loans[self->loan_count++];

	loan_open(loan, self->clients[client], file, true);
	return loan;
}

static struct loan *lend(state *self, int client, uint64_t granules)
{
	return share(self, client, add(self, granules));
}

static void use(struct loan *loan)
{
	loan->uses = 1;
	ASSERT_EQ(0, loan_acquire(NOW, loan));
}

static void leave_idle(struct loan *loan)
{
	if (!loan_stat(loan).mapped)
		ASSERT_EQ(0, loan_acquire(NOW, loan));
	loan->uses = 0;
	ASSERT_SOON(loan_stat(loan).state == GM_LEASE_IDLE);
}

/** struct ask - a request on its own thread: for @count loans, or else to evict @victim. */
struct ask {
	struct gm_op op;
	struct loan *loans, *outer;
	size_t count;
	struct gm_alloc *victim;
	pthread_t thread;
	atomic_bool done;
	int result;
};

static void *ask_main(void *context)
{
	struct ask *ask = context;
	struct gm_lease *leases[LOANS];
	struct gm_lease_request request = {
		.leases = leases,
		.count = ask->count ?: 1,
		.outer = ask->outer ? &ask->outer->file->alloc : NULL,
		.outer_count = ask->outer != NULL,
		.nested = ask->outer,
	};

	for (size_t i = 0; ask->loans && i < request.count; i++) {
		leases[i] = ask->loans[i].lease;
		ask->loans[i].uses = loan_stat(&ask->loans[i]).mapped ? 0 : 1;
	}
	ask->result = ask->loans ? gm_lease_acquire(&ask->op, &request) :
				   gm_alloc_evict(&ask->op, ask->victim);
	ask->done = true;
	return NULL;
}

static void start(struct ask *ask)
{
	ASSERT_EQ(0, pthread_create(&ask->thread, NULL, ask_main, ask));
}

static void enqueue(state *self, struct ask *ask)
{
	uint64_t before = rig_stats(&self->rig).waiters;

	start(ask);
	ASSERT_SOON(rig_stats(&self->rig).waiters == before + 1);
}

static int finish(struct ask *ask)
{
	ASSERT_SOON(ask->done);
	pthread_join(ask->thread, NULL);
	return ask->result;
}

static int cancel(state *self, struct ask *ask)
{
	gm_op_cancel(self->rig.core, &ask->op);
	return finish(ask);
}

static void answer(struct loan *loan)
{
	ASSERT_SOON(loan_stat(loan).recalled);
	loan_release(loan);
}

TEST_F(leases, only_what_is_needed_is_recalled_and_swapped)
{
	struct loan *tiny = lend(self, 0, 2), *old = lend(self, 0, 31), *new = lend(self, 1, 31);
	struct ask ask = { .op.own_wait = true, .loans = lend(self, 2, 8) };
	struct gm_histogram recalls;

	use(tiny), use(old), use(new);
	leave_idle(tiny), leave_idle(old), leave_idle(new);
	EXPECT_EQ(64 * G, rig_stats(&self->rig).leased_bytes);
	EXPECT_EQ(0, rig_stats(&self->rig).pinned_bytes);
	start(&ask);
	answer(old);
	EXPECT_EQ(0, finish(&ask));
	EXPECT_EQ(0, tiny->recalls + new->recalls);
	EXPECT_LE(20 * G, file_stat(old->file).resident_bytes);
	gm_device_latency(self->rig.device, GM_LATENCY_RECALL, &recalls);
	EXPECT_LT(0, recalls.sum_ns);
	EXPECT_EQ(1, rig_stats(&self->rig).recalls);
}

TEST_F(leases, idle_leases_and_unheld_files_leave_in_one_order)
{
	struct loan *lease = lend(self, 0, 32), *first = lend(self, 1, 32);
	struct ask ask = { .loans = lend(self, 1, 32) };
	struct file *plain = add(self, 32);

	ASSERT_EQ(0, gm_alloc_prefetch(NOW, plain->alloc));
	leave_idle(lease);
	use(first);
	EXPECT_EQ(0, lease->recalls);
	loan_release(first);
	start(&ask);
	answer(lease);
	EXPECT_EQ(0, finish(&ask));
	EXPECT_EQ(GM_SWAPPED, file_stat(lease->file).state);
	EXPECT_EQ(GM_RESIDENT, file_stat(first->file).state);
}

TEST_F(leases, a_lease_in_use_keeps_its_turn_and_then_goes_behind)
{
	struct loan *a = lend(self, 0, 40), *b = lend(self, 1, 40), *small = lend(self, 2, 4);
	struct ask for_b = { .loans = b }, for_a = { .loans = a };
	struct gm_op hasty = { .own_wait = true };

	use(a);
	EXPECT_EQ(-ENOSPC, loan_acquire(&hasty, b));
	EXPECT_EQ(100, hasty.refusal.lease.pid);
	EXPECT_EQ(40 * G, hasty.refusal.leased);
	enqueue(self, &for_b);
	EXPECT_EQ(1, file_stat(b->file).leases_waiting);
	/* It fits beside either, so it need not wait. */
	EXPECT_EQ(0, loan_acquire(OP, small));
	loan_release(small);
	EXPECT_EQ(0, a->recalls);
	gm_core_set_lease_times(self->rig.core, FOREVER, 0);
	ASSERT_SOON(a->recalls);
	gm_core_set_lease_times(self->rig.core, FOREVER, FOREVER);
	loan_release(a);
	start(&for_a);
	EXPECT_EQ(0, finish(&for_b));
	EXPECT_EQ(-EINTR, cancel(self, &for_a));
	EXPECT_EQ(0, b->recalls);
}

TEST_F(leases, a_higher_priority_skips_the_turn_and_a_lower_waits_for_idleness)
{
	struct ask high = { .op.priority = 1, .loans = lend(self, 1, 40) };
	struct ask low = { .loans = lend(self, 0, 40) };

	use(low.loans);
	start(&high);
	answer(low.loans);
	EXPECT_EQ(0, finish(&high));
	gm_core_set_lease_times(self->rig.core, FOREVER, 0);
	enqueue(self, &low);
	usleep(300000);
	EXPECT_EQ(0, high.loans->recalls);
	high.loans->uses = 0;
	answer(high.loans);
	EXPECT_EQ(0, finish(&low));
}

TEST_F(leases, an_overdue_lease_delays_only_those_who_need_it)
{
	struct loan *stopped = lend(self, 0, 32), *small = lend(self, 2, 30);
	struct ask large = { .loans = lend(self, 1, 60) };
	struct gm_op op = { .own_wait = true }, user = { .uid = USER };

	gm_core_set_lease_times(self->rig.core, 50, FOREVER);
	ASSERT_EQ(0, gm_device_set_user_limit(self->rig.device, USER, GM_USER_HOLD, 31 * G));
	leave_idle(stopped);
	EXPECT_EQ(-ENOSPC, loan_acquire(&op, large.loans));
	EXPECT_TRUE(op.refusal.lease.overdue && !op.refusal.lease.acknowledged);
	EXPECT_EQ(file_stat(stopped->file).handle, op.refusal.lease.handle);
	EXPECT_EQ(32 * G, rig_stats(&self->rig).overdue_bytes);
	EXPECT_EQ(1, self->rig.events[GM_EVENT_OVERDUE]);
	EXPECT_EQ(-EDQUOT, gm_alloc_pin(&user, small->file->alloc));
	EXPECT_EQ(-EDQUOT, gm_alloc_charge_hold(&user, stopped->file->alloc));

	gm_core_set_lease_times(self->rig.core, FOREVER, FOREVER);
	enqueue(self, &large);
	small->uses = 1;
	EXPECT_EQ(0, loan_acquire(OP, small));
	EXPECT_EQ(0, small->recalls);
	/* What has passed the waiter has no turn against it. */
	loan_release(stopped);
	answer(small);
	EXPECT_EQ(0, finish(&large));
	EXPECT_EQ(0, gm_alloc_charge_hold(&user, small->file->alloc));
	gm_alloc_refund_hold(small->file->alloc, USER);
}

TEST_F(leases, a_client_that_answers_late_does_not_come_straight_back)
{
	struct loan *a = lend(self, 0, 30), *b = lend(self, 1, 30);
	struct ask large = { .loans = lend(self, 2, 64) };
	struct gm_op brief = { .own_wait = true, .wait_ms = 100 };
	struct gm_histogram waits;

	gm_core_set_lease_times(self->rig.core, 300, 0);
	use(a), use(b);
	enqueue(self, &large);
	ASSERT_SOON(rig_stats(&self->rig).overdue_bytes == 60 * G);
	usleep(200000 * th_time_scale());
	loan_release(a);
	/* It is held back, though waiting never causes a refusal. */
	EXPECT_EQ(0, loan_acquire(&brief, a));
	gm_device_latency(self->rig.device, GM_LATENCY_WAIT, &waits);
	EXPECT_LT(0, waits.sum_ns);
	EXPECT_EQ(-EINTR, cancel(self, &large));
}

TEST_F(leases, what_can_never_fit_fails_at_once)
{
	struct loan *a = lend(self, 0, 40);
	struct ask both = { .loans = a, .count = 2 };
	struct ask inner = { .loans = lend(self, 0, 30), .outer = a };

	start(&both);
	EXPECT_EQ(-ENOSPC, finish(&both));
	EXPECT_EQ(70 * G, both.op.refusal.asked + both.op.refusal.own);
	use(a);
	start(&inner);
	EXPECT_EQ(-ENOSPC, finish(&inner));
	EXPECT_EQ(70 * G, inner.op.refusal.asked);
}

TEST_F(leases, the_younger_of_two_crossed_nested_uses_fails)
{
	struct ask older = { .outer = lend(self, 0, 24), .loans = lend(self, 0, 24) };
	struct ask younger = { .outer = lend(self, 1, 24), .loans = lend(self, 1, 24) };

	use(older.outer), use(younger.outer);
	enqueue(self, &older);
	start(&younger);
	EXPECT_EQ(-EDEADLK, finish(&younger));
	EXPECT_EQ(GM_CAUSE_DEADLOCK, younger.op.refusal.cause);
	younger.outer->uses = 0;
	answer(younger.outer);
	EXPECT_EQ(0, finish(&older));
}

TEST_F(leases, a_nested_use_passes_the_waiter_that_recalls_its_outer_one)
{
	struct ask nested = { .outer = lend(self, 0, 24), .loans = lend(self, 0, 24) };
	struct ask large = { .op.priority = 1, .loans = lend(self, 1, 64) };

	use(nested.outer);
	enqueue(self, &large);
	start(&nested);
	EXPECT_EQ(0, finish(&nested));
	answer(nested.outer);
	answer(nested.loans);
	EXPECT_EQ(0, finish(&large));
}

TEST_F(leases, lessees_of_a_file_are_recalled_together)
{
	struct loan *a = lend(self, 0, 40), *b = share(self, 1, a->file);
	struct ask other = { .loans = lend(self, 2, 40) }, back = { .loans = a };

	use(a), use(b);
	leave_idle(a), leave_idle(b);
	enqueue(self, &other);
	EXPECT_EQ(2, a->recalls + b->recalls);
	EXPECT_EQ(-EAGAIN, gm_lease_release(a->lease, 0, NULL));
	loan_release(a);
	enqueue(self, &back);
	loan_release(b);
	EXPECT_EQ(0, finish(&other));
	EXPECT_EQ(-EINTR, cancel(self, &back));
}

TEST_F(leases, a_program_that_lost_a_few_files_gets_a_whole_turn)
{
	struct ask programs[3] = { { .count = 20 }, { .count = 20 }, { .count = 20 } }, again;
	struct loan *first = self->loans, *second = first + 20;
	unsigned int recalls = 0;

	for (int i = 0; i < 40; i++)
		lend(self, i / 20, 2);
	programs[0].loans = programs[2].loans = first;
	programs[1].loans = second;
	start(&programs[0]);
	ASSERT_EQ(0, finish(&programs[0]));
	for (int round = 1; round <= 2; round++) {
		struct loan *loser = round == 1 ? first : second;

		gm_core_set_lease_times(self->rig.core, FOREVER, 0);
		enqueue(self, &programs[round]);
		gm_core_set_lease_times(self->rig.core, FOREVER, 60000);
		for (int i = 0; i < 20; i++)
			if (loser[i].recalls)
				loan_release(&loser[i]);
		ASSERT_EQ(0, finish(&programs[round]));
		for (int i = 0; i < 20; i++)
			programs[round].loans[i].uses = 1;
	}
	again = (struct ask){ .loans = second, .count = 20 };
	enqueue(self, &again);
	for (int i = 0; i < 40; i++)
		recalls += self->loans[i].recalls;
	EXPECT_EQ(16, recalls);
	EXPECT_EQ(-EINTR, cancel(self, &again));
}

TEST_F(leases, evicting_returns_once_the_memory_is_back_or_names_the_holder)
{
	struct loan *a = lend(self, 0, 20), *b = lend(self, 1, 20);
	struct ask evict = { .victim = a->file->alloc };
	struct gm_op op = { 0 };

	use(a), use(b);
	start(&evict);
	answer(a);
	EXPECT_EQ(0, finish(&evict));
	EXPECT_EQ(20 * G, rig_stats(&self->rig).device_bytes);
	gm_core_set_lease_times(self->rig.core, 20, FOREVER);
	EXPECT_EQ(-EBUSY, gm_device_evict(&op, self->rig.device));
	EXPECT_EQ(GM_CAUSE_LEASE, op.refusal.cause);
	EXPECT_EQ(101, op.refusal.lease.pid);
	EXPECT_EQ(-EBUSY, gm_alloc_evict(OP, b->file->alloc));
}

TEST_F(leases, a_lowered_limit_recalls_no_more_than_it_must)
{
	struct loan *idle = lend(self, 0, 20), *busy = lend(self, 1, 20);

	use(busy);
	leave_idle(idle);
	gm_core_set_lease_times(self->rig.core, FOREVER, FOREVER);
	gm_device_set_limit(&(struct gm_op){ .cancelled = true }, self->rig.device, 30 * G);
	answer(idle);
	ASSERT_SOON(rig_stats(&self->rig).device_bytes <= 30 * G);
	EXPECT_EQ(0, busy->recalls);
}

TEST_F(leases, revoking_ends_a_wait_and_frees_the_file)
{
	struct file *file = file_new(self->rig.device, 40 * G);
	struct ask waiting = { .loans = lend(self, 1, 40) };
	struct loan *doomed = share(self, 0, file);

	use(doomed);
	file_free(file);
	enqueue(self, &waiting);
	gm_lease_revoke(waiting.loans->lease);
	EXPECT_EQ(-ESTALE, finish(&waiting));
	gm_lease_revoke(doomed->lease);
	answer(doomed);
	EXPECT_EQ(1, rig_stats(&self->rig).files);
	EXPECT_EQ(-ESTALE, loan_acquire(OP, doomed));
}

TEST_F(leases, an_expelled_client_is_swapped_out_and_goes_last)
{
	struct loan *blocker = lend(self, 2, 40);
	struct ask expelled = { .loans = lend(self, 0, 40) },
		   later = { .loans = lend(self, 1, 40) };

	use(expelled.loans);
	gm_lease_expel(expelled.loans->lease);
	answer(expelled.loans);
	ASSERT_SOON(file_stat(expelled.loans->file).state == GM_SWAPPED);
	use(blocker);
	enqueue(self, &expelled);
	enqueue(self, &later);
	loan_release(blocker);
	EXPECT_EQ(0, finish(&later));
	EXPECT_EQ(-EINTR, cancel(self, &expelled));
}

TEST_F(leases, a_paused_client_stays_off_and_holds_nobody_back)
{
	struct loan *other = lend(self, 1, 40);
	struct ask paused = { .loans = lend(self, 0, 40) };

	use(paused.loans);
	gm_lessee_pause(self->clients[0], true);
	answer(paused.loans);
	enqueue(self, &paused);
	ASSERT_SOON(file_stat(paused.loans->file).state == GM_SWAPPED);
	EXPECT_EQ(0, loan_acquire(OP, other));
	loan_release(other);
	gm_lessee_pause(self->clients[0], false);
	EXPECT_EQ(0, finish(&paused));
}

TEST_F(leases, files_are_written_to_staging_while_uses_fill_the_device)
{
	struct loan *all = lend(self, 0, 64);
	struct file *file = add(self, 0);

	use(all);
	gm_core_set_times(self->rig.core, 0, 0);
	for (int i = 0; i < 8; i++)
		ASSERT_EQ(20000, file_write(file, file->size, 20000));
	EXPECT_EQ(0, all->recalls);
	EXPECT_EQ(GM_SWAPPED, file_stat(file).state);
	EXPECT_EQ(-EBUSY, file_resize(all->file, G));
}

TEST_F(leases, overlapping_holds_do_not_starve_a_waiter)
{
	struct file *shared = add(self, 40);
	struct job large = { .set = { add(self, 40)->alloc } }, next = { .set = { shared->alloc } };

	ASSERT_EQ(0, gm_alloc_hold(NOW, &shared->alloc, NULL, 1));
	job_start(&large);
	ASSERT_SOON(rig_stats(&self->rig).waiters == 1);
	job_start(&next);
	ASSERT_SOON(rig_stats(&self->rig).waiters == 2);
	gm_alloc_unhold(shared->alloc);
	EXPECT_EQ(0, job_join(&large));
	gm_alloc_unhold(large.set[0]);
	EXPECT_EQ(0, job_join(&next));
	gm_alloc_unhold(shared->alloc);
}

TEST_HARNESS_MAIN
