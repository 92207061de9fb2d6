// SPDX-License-Identifier: Apache-2.0
/*
 * Seeded random requests against plain memory. A small granule lets few bytes reach every path:
 * blocks, extents, spills, trims and compaction. After each step the audit must be clean, and the
 * counters must equal what the files themselves say.
 */
#include <pthread.h>
#include <sys/param.h>

#include "core/mem/mem.h"
#include "tests/core/lessee.h"

#define GRANULE (64 * KIB)
#define LIMIT (64 * GRANULE)
#define FILES 24
#define STEPS 4000
#define THREADS 8

/** struct actor - a user with files of its own, and what it expects of each. */
struct actor {
	struct rig *rig;
	uint64_t seed;
	unsigned int devices, count;
	bool alone;
	uint64_t swap;
	struct gm_lessee *lessee;
	struct slot {
		struct file *file;
		uint64_t generation, handle, size;
		struct loan loan;
		struct gm_lease_stat last_lease; /* before a restart */
		bool pin, held, attached, writable;
	} slots[FILES];
};

static uint64_t pick(struct actor *actor, uint64_t below)
{
	return th_random(&actor->seed) % below;
}

static uint64_t pick_size(struct actor *actor)
{
	static const uint64_t scales[] = { 300, 5000, GRANULE, GRANULE, 3 * GRANULE, LIMIT / 4 };
	uint64_t size = 1 + pick(actor, scales[pick(actor, 6)]);

	/* The edges of a granule are where mistakes hide. */
	return pick(actor, 6) ? size : roundup(size, GRANULE) + pick(actor, 3) - 1;
}

static void expect_done_or_refused(const struct slot *slot, int64_t result)
{
	if (result < 0 && result != -ENOSPC && result != -EFBIG)
		ASSERT_EQ(slot->attached || slot->loan.lease ? -EBUSY : 0, result);
}

static void do_write(struct actor *actor, struct slot *slot)
{
	uint64_t offset = pick(actor, slot->file->size + 1);
	size_t size = pick_size(actor);

	if (!pick(actor, 3))
		offset = slot->file->size + (pick(actor, 4) ? 0 : pick_size(actor));
	expect_done_or_refused(slot, file_write(slot->file, offset, size));
}

static void do_read(struct actor *actor, struct slot *slot)
{
	uint64_t offset = pick(actor, slot->file->size + 1), size = pick_size(actor);

	ASSERT_EQ(0, file_compare(slot->file, offset, size, size / 5 + 1));
}

static void do_resize(struct actor *actor, struct slot *slot)
{
	expect_done_or_refused(slot,
			       file_resize(slot->file, pick(actor, 5) ? pick_size(actor) : 0));
}

static void do_copy(struct actor *actor, struct slot *slot)
{
	struct file *source = actor->slots[pick(actor, actor->count)].file;
	uint64_t from = pick(actor, 2) * pick(actor, source->size + 1);
	uint64_t to = pick(actor, 2) * pick(actor, slot->file->size + 1000);

	if (source != slot->file)
		expect_done_or_refused(slot, file_copy(slot->file, to, source, from, LIMIT));
}

static void do_start(struct actor *actor, struct slot *slot)
{
	int err = (pick(actor, 2) ? gm_alloc_set_start : gm_alloc_move_start)(
		OP, slot->file->alloc, (uint32_t)pick(actor, GRANULE));

	expect_done_or_refused(slot, err == -EBUSY ? 0 : err);
}

static void do_pin(struct actor *actor, struct slot *slot)
{
	int err = 0;

	if (slot->pin || pick(actor, 2))
		gm_alloc_unpin(slot->file->alloc);
	else
		err = gm_alloc_pin(OP, slot->file->alloc);
	expect_done_or_refused(slot, err);
	slot->pin = file_stat(slot->file).pin;
	ASSERT_FALSE(err && slot->pin);
}

static void do_hold(struct actor *actor, struct slot *slot)
{
	struct slot *other = &actor->slots[pick(actor, actor->count)];
	struct gm_alloc *set[] = { slot->file->alloc, other->file->alloc };
	int err;

	if (slot->held) {
		gm_alloc_unhold(set[0]);
		slot->held = false;
		return;
	}
	err = gm_alloc_hold(OP, set, NULL, 2);
	expect_done_or_refused(slot, err);
	if (err)
		return;
	gm_alloc_unhold(set[1]);
	slot->held = true;
}

static void do_attach(struct actor *actor, struct slot *slot)
{
	int extents;

	if (slot->attached) {
		gm_alloc_detach(slot->file->alloc, slot->writable);
		slot->attached = false;
		return;
	}
	slot->writable = pick(actor, 2);
	extents = file_attach(slot->file, slot->generation, slot->writable);
	expect_done_or_refused(slot, extents);
	slot->attached = extents >= 0;
}

static bool is_mapped(const struct slot *slot)
{
	return slot->loan.lease && loan_stat(&slot->loan).mapped;
}

/* A recall is answered only at a later step, so many become overdue. */
static void do_lease(struct actor *actor, struct slot *slot)
{
	struct loan *loan = &slot->loan;

	if (!loan->lease) {
		loan_open(loan, actor->lessee, slot->file, pick(actor, 2));
	} else if (!pick(actor, 3)) {
		gm_lease_free(loan->lease);
		loan->lease = NULL;
		return;
	} else if (is_mapped(slot) && pick(actor, 2)) {
		loan_release(loan);
		return;
	}
	loan->uses = (unsigned int)pick(actor, 2);
	loan->ended++;
	expect_done_or_refused(slot, loan_acquire(OP, loan));
	if (is_mapped(slot))
		ASSERT_GE(loan_stat(loan).span, gm_alloc_span(slot->file->alloc));
}

static void do_answer(struct actor *actor, struct slot *slot)
{
	for (slot = actor->slots; slot < actor->slots + actor->count; slot++)
		if (slot->loan.lease && loan_stat(&slot->loan).recalled)
			loan_release(&slot->loan);
}

static void do_evict(struct actor *actor, struct slot *slot)
{
	int err = gm_alloc_evict(OP, slot->file->alloc);

	(void)actor;
	if (slot->pin || slot->held || slot->attached)
		ASSERT_EQ(-EBUSY, err);
	else if (err != -ENOSPC)
		ASSERT_EQ(is_mapped(slot) && slot->file->size ? -EBUSY : 0, err);
	if (!err)
		ASSERT_EQ(0, file_stat(slot->file).resident_bytes);
}

static void do_prefetch(struct actor *actor, struct slot *slot)
{
	int err = gm_alloc_prefetch(OP, slot->file->alloc);

	expect_done_or_refused(slot, err);
	if (!err && actor->alone)
		ASSERT_EQ(GM_RESIDENT, file_stat(slot->file).state);
}

static void slot_open(struct actor *actor, struct slot *slot)
{
	struct gm_device *device = gm_core_device(actor->rig->core, pick(actor, actor->devices));

	*slot = (struct slot){ .file = file_new(device, 0) };
	slot->generation = file_stat(slot->file).generation;
	slot->handle = file_stat(slot->file).handle;
}

static void slot_close(struct slot *slot)
{
	ASSERT_INTACT(slot->file);
	if (slot->loan.lease)
		gm_lease_free(slot->loan.lease);
	if (slot->held)
		gm_alloc_unhold(slot->file->alloc);
	if (slot->attached)
		gm_alloc_detach(slot->file->alloc, slot->writable);
	file_free(slot->file);
}

static void do_delete(struct actor *actor, struct slot *slot)
{
	gm_alloc_set_deleted(slot->file->alloc, true);
	slot->pin = false;
	if (!pick(actor, 4))
		return;
	slot_close(slot);
	slot_open(actor, slot);
}

static void change_swap(struct actor *actor)
{
	uint64_t warm = rig_stats(actor->rig).swap_warm_bytes;
	uint64_t limit = pick(actor, 2) ? actor->swap : pick(actor, actor->swap + 1);

	ASSERT_EQ(0, gm_core_set_swap(OP, actor->rig->core, MAX(limit, warm), warm));
}

static void evict_all(struct gm_device *device)
{
	struct gm_op op = { 0 };
	int err = gm_device_evict(&op, device);

	if (err != -ENOSPC)
		ASSERT_EQ(op.refusal.cause == GM_CAUSE_LEASE ? -EBUSY : 0, err);
}

static void do_device(struct actor *actor, struct slot *slot)
{
	struct gm_device *device = gm_core_device(actor->rig->core, file_stat(slot->file).device);
	uint64_t choice = pick(actor, 9);

	if (choice == 8)
		change_swap(actor);
	else if (choice < 3)
		ASSERT_EQ(0, gm_device_compact(OP, device));
	else if (choice == 3)
		evict_all(device);
	else
		gm_device_set_limit(OP, device, choice == 4 ? pick(actor, LIMIT) : LIMIT);
}

/* Random requests are no evidence for any order, so each is put in the lead, and then LRU set. */
static void next_policy(struct actor *actor, unsigned int turn)
{
	struct gm_core *core = actor->rig->core;
	unsigned int order = turn % (GM_ORDERS + 1);

	gm_core_set_policy(core, order == GM_ORDERS ? GM_POLICY_LRU : GM_POLICY_ADAPTIVE);
	gm_lock(core);
	for (unsigned int i = 0; i < actor->devices; i++) {
		struct gm_policy_state *policy = &core->devices[i].policy;

		policy->leader = order % GM_ORDERS;
		policy->debt = 0;
		for (unsigned int other = 0; other < GM_ORDERS; other++)
			policy->costs[other] = other == policy->leader ? 0 : LIMIT;
	}
	gm_unlock(core);
}

static void check_slot(struct slot *slot)
{
	struct gm_alloc_stat stat = file_stat(slot->file);

	ASSERT_EQ(slot->file->size, stat.size);
	ASSERT_EQ(slot->handle, stat.handle);
	if (stat.size == slot->size)
		ASSERT_EQ(slot->generation, stat.generation);
	else
		ASSERT_LT(slot->generation, stat.generation);
	ASSERT_EQ(slot->pin + slot->held + slot->attached, stat.pins);
	if (stat.pins || stat.leases_mapped)
		ASSERT_EQ(stat.size, stat.resident_bytes);
	ASSERT_LE(stat.size, stat.granted);
	ASSERT_GT(stat.start + stat.size + GRANULE, stat.granted);
	slot->generation = stat.generation;
	slot->size = stat.size;
}

static void check_totals(struct actor *actor)
{
	uint64_t granted = 0, pinned = 0, leased = 0, requested = 0;
	struct gm_stats stats;

	ASSERT_AUDIT(actor->rig);
	for (unsigned int i = 0; i < actor->count; i++) {
		struct gm_alloc_stat stat = file_stat(actor->slots[i].file);

		check_slot(&actor->slots[i]);
		if (stat.device)
			continue;
		granted += stat.granted;
		pinned += stat.pins ? stat.granted : 0;
		leased += !stat.pins && stat.leases_mapped ? stat.granted : 0;
		requested += actor->slots[i].file->size;
	}
	stats = rig_stats(actor->rig);
	ASSERT_EQ(granted, stats.used_bytes + stats.swapped_bytes);
	ASSERT_EQ(pinned, stats.pinned_bytes);
	ASSERT_EQ(leased, stats.leased_bytes);
	ASSERT_EQ(requested, stats.requested_bytes);
	ASSERT_GE(LIMIT, stats.device_bytes);
	ASSERT_GE(rig_host_bound(actor->swap, GRANULE), stats.host_bytes);
}

static void restore_loan(struct actor *actor, struct slot *slot)
{
	const struct gm_lease_terms terms = { .cookie = &slot->loan,
					      .writable = slot->loan.writable,
					      .attached = slot->last_lease.mapped };

	if (terms.attached)
		gm_alloc_restore_hold(slot->file->alloc,
				      terms.writable ? GM_HOLD_WRITER : GM_HOLD_READER);
	ASSERT_EQ(0, gm_lease_restore(actor->lessee, slot->file->alloc, &terms,
				      slot->last_lease.serial, &slot->loan.lease));
}

/* A planned restart changes nothing that a user can see. */
static void restart(struct actor *actor)
{
	struct rig *rig = actor->rig;

	ASSERT_EQ(0, gm_core_pause(OP, rig->core));
	for (struct slot *slot = actor->slots; slot < actor->slots + actor->count; slot++) {
		if (!slot->loan.lease)
			continue;
		slot->last_lease = loan_stat(&slot->loan);
		gm_lease_free(slot->loan.lease); /* nothing moves while the core is paused */
	}
	gm_lessee_free(actor->lessee);
	rig_abandon(rig);
	ASSERT_EQ(0, rig_new_core(rig)) TH_LOG("%s", rig->lasting.why);
	actor->lessee = gm_lessee_new(rig->core, &loan_ops, 7, 7);
	gm_core_set_lease_times(rig->core, 1, 0);
	for (struct slot *slot = actor->slots; slot < actor->slots + actor->count; slot++) {
		struct gm_alloc *alloc = gm_alloc_claim(rig->core, slot->handle, slot->file);

		ASSERT_NE(NULL, alloc);
		if (slot->held)
			gm_alloc_restore_hold(alloc, GM_HOLD_FOR_SET);
		if (slot->attached)
			gm_alloc_restore_hold(alloc,
					      slot->writable ? GM_HOLD_WRITER : GM_HOLD_READER);
		slot->file->alloc = alloc;
		if (slot->loan.lease)
			restore_loan(actor, slot);
	}
	rig_resume(rig);
}

static void *act(void *argument)
{
	static void (*const actions[])(struct actor *, struct slot *) = {
		do_write,    do_write,	do_write, do_write,  do_write,	do_read,
		do_read,     do_resize, do_copy,  do_start,  do_pin,	do_hold,
		do_attach,   do_evict,	do_evict, do_delete, do_delete, do_prefetch,
		do_prefetch, do_device, do_lease, do_answer,
	};
	struct actor *actor = argument;

	actor->lessee = gm_lessee_new(actor->rig->core, &loan_ops, 7, 7);
	for (unsigned int i = 0; i < actor->count; i++)
		slot_open(actor, &actor->slots[i]);
	for (int step = 0; step < (actor->alone ? STEPS : STEPS / 4); step++) {
		struct slot *slot = &actor->slots[pick(actor, actor->count)];

		if (actor->alone && actor->rig->config.keeper && step % 100 == 99)
			restart(actor);
		if (step % 20 == 0)
			next_policy(actor, step / 200);
		actions[pick(actor, sizeof(actions) / sizeof(actions[0]))](actor, slot);
		check_slot(slot);
		if (actor->alone)
			check_totals(actor);
	}
	for (unsigned int i = 0; i < actor->count; i++)
		slot_close(&actor->slots[i]);
	gm_lessee_free(actor->lessee);
	return NULL;
}

FIXTURE(model)
{
	struct rig rig;
	uint64_t seed;
};

FIXTURE_VARIANT(model)
{
	struct rig_config config;
};

static struct keeper keeper;

FIXTURE_VARIANT_ADD(model, supervised){ { .swap = LIMIT / 2, .devices = 2, .keeper = &keeper } };
FIXTURE_VARIANT_ADD(model, ample_swap){ { .swap = 8 * LIMIT } };
FIXTURE_VARIANT_ADD(model, scarce_swap){ { .swap = LIMIT / 2 } };
FIXTURE_VARIANT_ADD(model, no_swap){ { .swap = 0 } };
FIXTURE_VARIANT_ADD(model, swap_dir){ { .swap = 2 * LIMIT, .swap_dir = true } };
FIXTURE_VARIANT_ADD(model, warm){ { .swap = LIMIT, .swap_warm = LIMIT / 2, .devices = 2 } };
FIXTURE_VARIANT_ADD(model, peers){ { .swap = LIMIT, .devices = 2 } };
FIXTURE_VARIANT_ADD(model, strangers){ { .swap = LIMIT, .devices = 2, .no_peers = true } };
FIXTURE_VARIANT_ADD(model,
		    waiting){ { .swap = LIMIT / 2, .devices = 2, .wait_ms = 5, .recall_ms = 2 } };

FIXTURE_SETUP(model)
{
	const char *seed = getenv("GPUMEM_TEST_SEED");
	struct rig_config config = variant->config;

	self->seed = seed ? strtoull(seed, NULL, 0) : 1;
	config.limit = LIMIT;
	config.granule = GRANULE;
	if (config.keeper)
		keeper_init(config.keeper, MIB);
	rig_start(&self->rig, config);
	if (config.keeper)
		rig_resume(&self->rig);
	gm_core_set_lease_times(self->rig.core, config.recall_ms ?: 1, 0);
}

FIXTURE_TEARDOWN(model)
{
	rig_stop(&self->rig);
	EXPECT_EQ(0, keeper.count);
}

static void expect_all_paths_taken(struct rig *rig, const struct rig_config *config)
{
	EXPECT_LT(0, rig->events[GM_EVENT_COMPACT]);
	EXPECT_LT(0, rig->events[GM_EVENT_NO_ROOM]);
	EXPECT_EQ(config->swap > 0, rig->events[GM_EVENT_OVERDUE] > 0);
	EXPECT_EQ(config->swap > 0, rig->events[GM_EVENT_SWAP_IN] > 0);
	EXPECT_EQ(0, rig_stats(rig).used_bytes + rig_stats(rig).staging_bytes);
}

TEST_F(model, one_user)
{
	struct actor actor = { .rig = &self->rig,
			       .seed = self->seed,
			       .devices = MAX(variant->config.devices, 1),
			       .count = FILES,
			       .alone = true,
			       .swap = variant->config.swap };

	act(&actor);
	expect_all_paths_taken(&self->rig, &variant->config);
}

struct watcher {
	struct rig *rig;
	atomic_bool done;
	uint64_t most, host_most;
};

/* Trims and compaction borrow memory, and must repay it whatever others do meanwhile. */
static void *watch(void *context)
{
	struct watcher *watcher = context;

	for (; !watcher->done; usleep(20)) {
		struct gm_stats stats = rig_stats(watcher->rig);

		watcher->most = MAX(watcher->most, stats.device_bytes);
		watcher->host_most = MAX(watcher->host_most, stats.host_bytes);
	}
	return NULL;
}

TEST_F(model, many_users)
{
	struct watcher watcher = { .rig = &self->rig };
	struct actor actors[THREADS];
	pthread_t threads[THREADS], watching;

	ASSERT_EQ(0, pthread_create(&watching, NULL, watch, &watcher));
	for (int i = 0; i < THREADS; i++) {
		actors[i] = (struct actor){ .rig = &self->rig,
					    .seed = self->seed * 1000 + i,
					    .devices = MAX(variant->config.devices, 1),
					    .count = 5,
					    .swap = variant->config.swap };
		ASSERT_EQ(0, pthread_create(&threads[i], NULL, act, &actors[i]));
	}
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	watcher.done = true;
	pthread_join(watching, NULL);
	EXPECT_GE(LIMIT, watcher.most);
	/* Each device may be exchanging two pieces. */
	EXPECT_GE(rig_host_bound(variant->config.swap, GRANULE) + actors[0].devices * LIMIT / 8,
		  watcher.host_most);
	ASSERT_AUDIT(&self->rig);
	expect_all_paths_taken(&self->rig, &variant->config);
}

TEST_HARNESS_MAIN
