// SPDX-License-Identifier: Apache-2.0
/* What each policy swaps in, counted in files, on patterns whose best result is known. */
#include "core/mem/types.h"
#include "tests/core/rig.h"

#define G (64 * KIB)
#define SIZE (2 * G)
#define ROOM 10 /* files of SIZE */
#define FILES 2000

FIXTURE(policy)
{
	struct rig rig;
	struct file *files[FILES];
	int count;
	uint64_t counted;
};

FIXTURE_SETUP(policy)
{
	rig_start(&self->rig,
		  (struct rig_config){ .limit = ROOM * SIZE, .swap = 256 * MIB, .granule = G });
}

FIXTURE_TEARDOWN(policy)
{
	ASSERT_AUDIT(&self->rig);
	for (int i = 0; i < self->count; i++) {
		ASSERT_INTACT(self->files[i]);
		file_free(self->files[i]);
	}
	rig_stop(&self->rig);
}

static void add(FIXTURE_DATA(policy) * self, int count, uint64_t size)
{
	while (count--)
		self->files[self->count++] = file_new(self->rig.device, size);
}

static void pin(struct file *file)
{
	ASSERT_EQ(0, gm_alloc_pin(OP, file->alloc));
	gm_alloc_unpin(file->alloc);
}

static void prefetch(struct file *file)
{
	ASSERT_EQ(0, gm_alloc_prefetch(OP, file->alloc));
}

static void attach(struct file *file)
{
	ASSERT_LT(0, file_attach(file, 0, false));
	gm_alloc_detach(file->alloc, false);
}

static void hold(struct file *file)
{
	ASSERT_EQ(0, gm_alloc_hold(OP, &file->alloc, NULL, 1));
	gm_alloc_unhold(file->alloc);
}

/* As a loader does, which reads a header first. */
static void read_and_attach(struct file *file)
{
	ASSERT_EQ(0, file_compare(file, 0, SIZE, G / 4));
	attach(file);
	ASSERT_EQ(0, file_compare(file, 0, SIZE, G / 4));
}

static void pin_thrice(struct file *file)
{
	for (int i = 0; i < 3; i++)
		pin(file);
}

/* Bytes since the last call. */
static uint64_t swapped_in(FIXTURE_DATA(policy) * self)
{
	uint64_t before = self->counted;

	self->counted = rig_stats(&self->rig).swap_in_bytes;
	return self->counted - before;
}

static uint64_t cycle(FIXTURE_DATA(policy) * self, int first, int files, int rounds,
		      void (*use)(struct file *))
{
	for (int i = 0; i < files * rounds; i++)
		use(self->files[first + i % files]);
	return swapped_in(self);
}

/* The least possible for 11 files is one swap-in for 10 requests. */
static void learn_cycle(FIXTURE_DATA(policy) * self, void (*use)(struct file *))
{
	add(self, ROOM + 1, SIZE);
	EXPECT_GE(14 * SIZE, cycle(self, 0, ROOM + 1, 10, use));
	EXPECT_EQ(11 * SIZE, cycle(self, 0, ROOM + 1, 10, use));
}

TEST_F(policy, learns_a_cycle_of_pins)
{
	learn_cycle(self, pin);
}

TEST_F(policy, learns_a_cycle_of_prefetches)
{
	learn_cycle(self, prefetch);
}

TEST_F(policy, learns_a_cycle_of_working_sets)
{
	learn_cycle(self, hold);
}

TEST_F(policy, reads_do_not_hide_a_cycle)
{
	learn_cycle(self, read_and_attach);
}

TEST_F(policy, repeated_uses_are_one)
{
	learn_cycle(self, pin_thrice);
}

TEST_F(policy, changes_while_running)
{
	learn_cycle(self, attach);
	gm_core_set_policy(self->rig.core, GM_POLICY_LRU);
	cycle(self, 0, ROOM + 1, 1, attach);
	EXPECT_EQ(110 * SIZE, cycle(self, 0, ROOM + 1, 10, attach));
	gm_core_set_policy(self->rig.core, GM_POLICY_ADAPTIVE);
	EXPECT_EQ(11 * SIZE, cycle(self, 0, ROOM + 1, 10, attach));
}

/* Three files of 16 granules. The first @doubled have extents of 1, 1, 2, 4 and 8, the rest one. */
static void add_large(FIXTURE_DATA(policy) * self, int doubled, uint64_t excess)
{
	gm_device_set_limit(OP, self->rig.device, 256 * G);
	add(self, 3, 0);
	for (int i = 0; i < 3; i++) {
		for (uint64_t size = i < doubled ? G : 16 * G; size <= 16 * G; size *= 2)
			ASSERT_EQ(0, file_resize(self->files[i], size));
		ASSERT_EQ(16 * G, file_write(self->files[i], 0, 16 * G));
		ASSERT_EQ(i < doubled ? 5 : 1, self->files[i]->alloc->count);
	}
	gm_device_set_limit(OP, self->rig.device, 48 * G - excess);
}

/* The least possible is the excess, once in two requests. */
TEST_F(policy, a_cycle_swaps_only_its_excess)
{
	add_large(self, 3, 0);
	for (uint64_t excess = G; excess < 16 * G; excess += G) {
		gm_device_set_limit(OP, self->rig.device, 48 * G - excess);
		cycle(self, 0, 3, 4, pin);
		EXPECT_EQ(3 * excess, cycle(self, 0, 3, 2, pin));
	}
}

/* Beside a cycle with an excess of one granule, pin @size bytes. Exactly so many must leave. */
static void grow_beside_cycle(FIXTURE_DATA(policy) * self, uint64_t size, uint64_t swap)
{
	struct file *file = file_new(self->rig.device, 0);

	cycle(self, 0, 3, 6, pin);
	ASSERT_EQ(GM_ORDER_CYCLE, self->rig.device->policy.leader);
	ASSERT_EQ(G, rig_stats(&self->rig).swapped_bytes);
	ASSERT_EQ(0, gm_core_set_swap(OP, self->rig.core, swap, 0));
	ASSERT_EQ(0, gm_alloc_pin(OP, file->alloc));
	EXPECT_EQ(0, file_resize(file, size));
	EXPECT_EQ(G + size, rig_stats(&self->rig).swapped_bytes);
	file_free(file);
}

TEST_F(policy, a_cycle_gives_up_the_extents_that_fit)
{
	add_large(self, 3, G);
	for (uint64_t size = G; size < 16 * G; size += G)
		grow_beside_cycle(self, size, 256 * MIB);
}

/* The next file's large extent would cover the need, but the dry run has passed over it. */
TEST_F(policy, an_extent_that_fits_must_fit_staging_too)
{
	add_large(self, 2, G);
	grow_beside_cycle(self, 3 * G, 4 * G);
}

TEST_F(policy, a_cycle_splits_large_extents_once)
{
	add_large(self, 0, 3 * G);
	cycle(self, 0, 3, 6, attach);
	EXPECT_EQ(15 * 3 * G, cycle(self, 0, 3, 10, attach));
	for (int i = 0; i < 3; i++)
		EXPECT_EQ(2, self->files[i]->alloc->count);
}

/* A cycle shows only after a round of misses, which need not be made a second time to split. */
TEST_F(policy, a_first_use_splits_large_extents)
{
	add_large(self, 0, 3 * G);
	cycle(self, 0, 1, 1, attach);
	ASSERT_EQ(GM_ORDER_LRU, self->rig.device->policy.leader);
	EXPECT_EQ(2, self->files[0]->alloc->count);
}

TEST_F(policy, lru_splits_nothing)
{
	gm_core_set_policy(self->rig.core, GM_POLICY_LRU);
	add_large(self, 0, 3 * G);
	EXPECT_EQ(18 * 16 * G, cycle(self, 0, 3, 6, attach));
	for (int i = 0; i < 3; i++)
		EXPECT_EQ(1, self->files[i]->alloc->count);
}

/* Each set shares a file with the last. Both stay, so at best two files come in for ten sets. */
TEST_F(policy, learns_a_cycle_of_overlapping_sets)
{
	add(self, ROOM + 2, SIZE);
	for (int i = 0; i < 40 * self->count; i++) {
		struct gm_alloc *set[] = { self->files[i % self->count]->alloc,
					   self->files[(i + 1) % self->count]->alloc };

		if (i == 10 * self->count)
			swapped_in(self);
		ASSERT_EQ(0, gm_alloc_hold(OP, set, NULL, 2));
		gm_alloc_unhold(set[0]);
		gm_alloc_unhold(set[1]);
	}
	EXPECT_EQ(72 * SIZE, swapped_in(self));
}

TEST_F(policy, keeps_what_was_prefetched_for_a_hold)
{
	add(self, ROOM + 2, SIZE);
	for (int i = 0; i < 20 * self->count; i++) {
		struct file *file = self->files[i % self->count];

		prefetch(self->files[(i + 1) % self->count]);
		if (i > 2 * self->count)
			ASSERT_EQ(GM_RESIDENT, file_stat(file).state);
		pin(file);
		if (i == 10 * self->count)
			swapped_in(self);
	}
	/* Two files are wanted at a time, so the least possible is two swap-ins for ten requests.
	 */
	EXPECT_GE(24 * SIZE * 5 / 4, swapped_in(self));
}

TEST_F(policy, a_cycle_beside_pinned_files)
{
	add(self, ROOM + 1, SIZE);
	for (int i = 0; i < 6; i++)
		ASSERT_EQ(0, gm_alloc_pin(OP, self->files[i]->alloc));
	cycle(self, 6, 5, 4, pin);
	EXPECT_EQ(10 * SIZE, cycle(self, 6, 5, 8, pin));
}

TEST_F(policy, a_new_cycle_displaces_the_old)
{
	learn_cycle(self, pin);
	add(self, ROOM + 1, SIZE);
	cycle(self, ROOM + 1, ROOM + 1, 10, pin);
	for (int i = 0; i <= ROOM; i++)
		EXPECT_EQ(GM_SWAPPED, file_stat(self->files[i]).state);
	EXPECT_EQ(11 * SIZE, cycle(self, ROOM + 1, ROOM + 1, 10, pin));
}

/* Of these the simulations see one in five. */
TEST_F(policy, a_cycle_of_small_files)
{
	const uint64_t excess = 120 * KIB;

	add(self, (ROOM * SIZE + excess) / KIB, KIB);
	cycle(self, 0, self->count, 2, prefetch);
	EXPECT_GE(4 * excess * 5 / 4, cycle(self, 0, self->count, 4, prefetch));
	EXPECT_GT(self->count / 4, self->rig.device->policy.count);
}

TEST_F(policy, scans_leave_popular_files_alone)
{
	add(self, 6 + 3 * ROOM, SIZE);
	for (int round = 0; round < 8; round++) {
		uint64_t bytes = cycle(self, 0, 6, 10, pin);

		if (round >= 3)
			EXPECT_EQ(0, bytes);
		cycle(self, 6, 3 * ROOM, 1, pin);
	}
}

/* Each set fits, so LRU brings each file in once, and any other order does worse. */
TEST_F(policy, stays_lru_without_evidence)
{
	add(self, 5 * ROOM, SIZE);
	for (int set = 0; set < 10; set++)
		EXPECT_EQ(ROOM * SIZE, cycle(self, set % 5 * ROOM, ROOM, 4, pin));
}

TEST_F(policy, returns_to_lru_when_a_cycle_ends)
{
	learn_cycle(self, pin);
	add(self, 5 * ROOM, SIZE);
	for (int set = 0; set < 10; set++) {
		uint64_t bytes = cycle(self, 1 + ROOM + set % 5 * ROOM, ROOM, 4, pin);

		if (set >= 3)
			EXPECT_EQ(ROOM * SIZE, bytes);
	}
}

/* Here the orders take turns to lead, and each change of order costs more than it gains. */
TEST_F(policy, changing_orders_costs_little)
{
	uint64_t bytes[2];

	add(self, 17, SIZE);
	for (int adaptive = 0; adaptive < 2; adaptive++) {
		gm_core_set_policy(self->rig.core, adaptive ? GM_POLICY_ADAPTIVE : GM_POLICY_LRU);
		for (int i = 0; i < 1000; i++)
			pin(self->files[abs(i % 32 - 16)]);
		bytes[adaptive] = swapped_in(self);
	}
	EXPECT_GE(bytes[0] * 110 / 100, bytes[1]);
}

TEST_F(policy, a_new_file_does_not_displace_itself)
{
	learn_cycle(self, pin);
	add(self, 1, 5 * SIZE);
	EXPECT_EQ(GM_RESIDENT, file_stat(self->files[ROOM + 1]).state);
}

TEST_F(policy, deleted_files_still_go_first)
{
	struct file *next = NULL;

	learn_cycle(self, pin);
	for (int i = ROOM; i >= 0; i--)
		if (file_stat(self->files[i]).state == GM_RESIDENT)
			next = self->files[i];
	gm_alloc_set_deleted(next->alloc, true);
	add(self, 1, SIZE);
	EXPECT_EQ(GM_SWAPPED, file_stat(next).state);
	EXPECT_EQ(2 * SIZE, rig_stats(&self->rig).swapped_bytes);
}

TEST_F(policy, the_dry_run_names_the_real_victims)
{
	static struct gm_room room;
	uint64_t seed = 1, resident[30];

	add(self, 30, SIZE);
	for (int trial = 0; trial < 12; trial++) {
		struct gm_gpu_memory memory;

		while (rig_stats(&self->rig).used_bytes < ROOM * SIZE)
			pin(self->files[th_random(&seed) % (1 + th_random(&seed) % 30)]);
		self->rig.device->policy.leader = (enum gm_order)(trial % GM_ORDERS);
		ASSERT_EQ(0, gm_device_compact(OP, self->rig.device));
		ASSERT_EQ(0, gm_device_gpu_memory(self->rig.device, &memory));
		room = (struct gm_room){ .bytes = memory.free_bytes + 9 * G, .dry_run = true };
		ASSERT_EQ(0, gm_device_make_room(OP, self->rig.device, &room));
		ASSERT_EQ(9 * G, room.evicted_bytes);
		for (int i = 0; i < self->count; i++) {
			struct gm_alloc_stat stat = file_stat(self->files[i]);

			resident[i] = stat.resident_bytes;
			for (uint32_t at = 0; at < room.victim_count; at++)
				if (room.victims[at].handle == stat.handle)
					resident[i] -= room.victims[at].bytes;
		}
		room = (struct gm_room){ .bytes = room.bytes };
		ASSERT_EQ(0, gm_device_make_room(OP, self->rig.device, &room));
		for (int i = 0; i < self->count; i++)
			ASSERT_EQ(resident[i], file_stat(self->files[i]).resident_bytes);
	}
}

TEST_F(policy, more_files_than_the_simulations_can_hold)
{
	add(self, GM_SAMPLES_MOST + 50, G);
	EXPECT_EQ(GM_SAMPLES_MOST, self->rig.device->policy.count);
	cycle(self, 0, 21, 10, pin);
	EXPECT_EQ(21 * G, cycle(self, 0, 21, 20, pin));
}

TEST_F(policy, an_emptied_file_is_forgotten)
{
	learn_cycle(self, pin);
	for (int i = 0; i < self->count; i++)
		ASSERT_EQ(0, file_resize(self->files[i], 0));
	EXPECT_EQ(0, self->rig.device->policy.count);
}

TEST_F(policy, the_clock_may_wrap)
{
	struct gm_policy_state *policy = &self->rig.device->policy;

	policy->clock = policy->now = -5 * GM_TIME_OF_LIMIT;
	learn_cycle(self, pin);
}

TEST_HARNESS_MAIN
