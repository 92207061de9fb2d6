// SPDX-License-Identifier: Apache-2.0
/* The reclaim ladder, rung by rung. The granule is small, so sizes are counted in granules. */
#include <pthread.h>

#include "tests/core/rig.h"

#define G (64 * KIB)
#define LIMIT (64 * G) /* so an extent is at most 4 */
#define MEMORY (1024 * MIB)
#define FILES 512

FIXTURE(ladder)
{
	struct rig rig;
	struct file *files[FILES];
	int count;
};

FIXTURE_SETUP(ladder)
{
}

FIXTURE_TEARDOWN(ladder)
{
	for (int i = 0; i < self->count; i++) {
		if (self->files[i])
			ASSERT_INTACT(self->files[i]);
		file_free(self->files[i]);
	}
	rig_stop(&self->rig);
}

static struct rig *start(FIXTURE_DATA(ladder) * self, struct rig_config config)
{
	config.limit = LIMIT;
	config.granule = G;
	rig_start(&self->rig, config);
	return &self->rig;
}

static struct file *add(FIXTURE_DATA(ladder) * self, uint64_t size)
{
	return self->files[self->count++] = file_new(self->rig.device, size);
}

static void drop(FIXTURE_DATA(ladder) * self, int at)
{
	file_free(self->files[at]);
	self->files[at] = NULL;
}

TEST_F(ladder, evicts_one_extent_of_the_least_recently_used)
{
	struct rig *rig = start(self, (struct rig_config){ .swap = LIMIT });
	struct file *first = add(self, 32 * G), *second = add(self, 32 * G);

	ASSERT_INTACT(first);
	file_stat(second);
	add(self, G);
	EXPECT_EQ(GM_RESIDENT, file_stat(first).state);
	EXPECT_EQ(GM_PARTIAL, file_stat(second).state);
	EXPECT_EQ(4 * G, rig_stats(rig).swap_out_bytes);
}

TEST_F(ladder, deleted_files_go_first)
{
	struct file *first, *second;

	start(self, (struct rig_config){ .swap = LIMIT });
	first = add(self, 32 * G);
	second = add(self, 32 * G);
	gm_alloc_set_deleted(second->alloc, true);
	add(self, G);
	EXPECT_EQ(GM_RESIDENT, file_stat(first).state);
	EXPECT_EQ(32 * G, rig_stats(&self->rig).deleted_bytes);
}

TEST_F(ladder, finalized_files_go_before_any_swap)
{
	struct rig *rig = start(self, (struct rig_config){ .swap = LIMIT });

	add(self, 32 * G);
	ASSERT_EQ(0, gm_alloc_finalize(add(self, 32 * G)->alloc, 0, true));
	add(self, 16 * G);
	EXPECT_EQ(1, rig->events[GM_EVENT_DISCARD]);
	EXPECT_EQ(0, rig_stats(rig).swap_out_bytes);
	drop(self, 1);
}

TEST_F(ladder, tails_go_before_any_swap)
{
	struct rig *rig = start(self, (struct rig_config){ .swap = LIMIT });

	ASSERT_EQ(1, file_write(add(self, 32 * G), 32 * G, 1));
	add(self, 31 * G);
	EXPECT_EQ(0, rig_stats(rig).swap_out_bytes);
}

TEST_F(ladder, holes_are_compacted_with_no_swap)
{
	struct rig *rig = start(self, (struct rig_config){ 0 });

	while (self->count < FILES - 1)
		add(self, LIMIT / FILES);
	for (int i = 0; i < self->count; i += 2)
		drop(self, i);
	ASSERT_EQ(0, gm_alloc_pin(OP, self->files[1]->alloc));
	add(self, LIMIT / 2);
	EXPECT_LT(0, rig_stats(rig).compactions);
}

TEST_F(ladder, holes_smaller_than_any_block_are_joined)
{
	start(self, (struct rig_config){ 0 });
	for (int i = 0; i < 64; i++) {
		add(self, G / 8);
		add(self, 3 * G / 8);
		add(self, G / 8);
		add(self, 3 * G / 8);
	}
	for (int i = 0; i < self->count; i += 2)
		drop(self, i);
	add(self, 8 * G);
}

TEST_F(ladder, a_small_file_evicts_only_small_amounts)
{
	struct rig *rig = start(self, (struct rig_config){ .swap = LIMIT });

	while (self->count < 257)
		add(self, LIMIT / 256);
	EXPECT_EQ(LIMIT / 256, rig_stats(rig).swap_out_bytes);
	EXPECT_EQ(GM_SWAPPED, file_stat(self->files[0]).state);
}

TEST_F(ladder, what_cannot_succeed_evicts_nothing)
{
	struct rig *rig = start(self, (struct rig_config){ .swap = 48 * G });
	struct file *swapped = add(self, 40 * G), *pinned, *empty = add(self, 0);

	ASSERT_EQ(0, gm_alloc_evict(OP, swapped->alloc));
	pinned = add(self, 32 * G);
	ASSERT_EQ(0, gm_alloc_pin(OP, pinned->alloc));
	add(self, 32 * G);
	EXPECT_EQ(-ENOSPC, gm_alloc_pin(OP, swapped->alloc));
	EXPECT_EQ(-ENOSPC, gm_alloc_prefetch(OP, swapped->alloc));
	EXPECT_EQ(-ENOSPC, file_resize(pinned, 44 * G));
	EXPECT_EQ(-ENOSPC, file_resize(empty, 9 * G));
	EXPECT_EQ(40 * G, rig_stats(rig).swap_out_bytes);
	EXPECT_EQ(4, rig_stats(rig).alloc_failures);
	EXPECT_EQ(0, file_resize(empty, 8 * G));
}

TEST_F(ladder, sizing_a_file_spills_what_does_not_fit)
{
	struct rig *rig = start(self, (struct rig_config){ .swap = LIMIT });
	struct file *file = add(self, 0);

	ASSERT_EQ(0, gm_alloc_pin(OP, add(self, 48 * G)->alloc));
	ASSERT_EQ(0, file_resize(file, 40 * G));
	EXPECT_EQ(16 * G, file_stat(file).resident_bytes);
	EXPECT_EQ(0, rig_stats(rig).swap_out_bytes);
}

TEST_F(ladder, two_files_change_places_with_little_staging_to_spare)
{
	struct rig *rig = start(self, (struct rig_config){ .swap = LIMIT + 4 * G });
	struct file *first = add(self, LIMIT), *second = add(self, LIMIT);

	ASSERT_EQ(0, gm_alloc_prefetch(OP, first->alloc));
	ASSERT_EQ(0, gm_alloc_prefetch(OP, second->alloc));
	EXPECT_EQ(GM_SWAPPED, file_stat(first).state);
	ASSERT_AUDIT(rig);
}

TEST_F(ladder, clean_copies_save_the_copy_until_a_write)
{
	struct rig *rig = start(self, (struct rig_config){ .swap = LIMIT });
	struct file *file = add(self, 16 * G);

	for (int round = 0; round < 3; round++) {
		ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
		ASSERT_EQ(0, gm_alloc_prefetch(OP, file->alloc));
	}
	EXPECT_EQ(16 * G, rig->emu->devices[0].copied[GM_EMU_DOWNLOAD]);
	ASSERT_EQ(1, file_write(file, 0, 1));
	EXPECT_EQ(12 * G, rig_stats(rig).staging_bytes);
	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	EXPECT_EQ(20 * G, rig_stats(rig).swap_out_bytes);
}

TEST_F(ladder, a_lower_limit_leaves_only_what_pins_hold)
{
	struct rig *rig = start(self, (struct rig_config){ .swap = LIMIT });
	struct file *pinned = add(self, 16 * G), *other = add(self, 16 * G);

	ASSERT_EQ(0, gm_alloc_pin(OP, pinned->alloc));
	gm_device_set_limit(OP, rig->device, 4 * G);
	EXPECT_EQ(12 * G, rig_stats(rig).excess_bytes);
	EXPECT_EQ(0, gm_device_available(OP, rig->device));
	EXPECT_EQ(-ENOSPC, file_write(add(self, 0), 0, 1));
	EXPECT_EQ(-ENOSPC, gm_alloc_pin(OP, other->alloc));
	EXPECT_EQ(10, file_write(other, 15 * G, 10));
	gm_alloc_unpin(pinned->alloc);
	ASSERT_SOON(!rig_stats(rig).excess_bytes);
}

TEST_F(ladder, headroom_is_kept_free_for_a_neighbour)
{
	struct rig *rig = start(self, (struct rig_config){ .swap = LIMIT, .headroom = MIB });

	add(self, 32 * G);
	rig->emu->devices[0].foreign_bytes = MEMORY - MIB - 16 * G;
	ASSERT_SOON(rig_stats(rig).device_bytes == 16 * G);
	add(self, 8 * G);
	EXPECT_EQ(16 * G, rig_stats(rig).device_bytes);
}

TEST_F(ladder, a_refusal_below_the_limit_evicts_too)
{
	struct rig *rig = start(self, (struct rig_config){ .swap = LIMIT });

	rig->emu->devices[0].hidden_bytes = MEMORY - 16 * G;
	add(self, 16 * G);
	add(self, 12 * G);
	EXPECT_EQ(12 * G, rig_stats(rig).swapped_bytes);
}

TEST_F(ladder, the_report_names_the_largest)
{
	struct rig *rig = start(self, (struct rig_config){ 0 });
	struct gm_report report;

	add(self, 8 * G);
	add(self, 16 * G);
	add(self, 200);
	add(self, 256);
	drop(self, 2);
	gm_device_report(rig->device, &report);
	EXPECT_EQ(file_stat(self->files[1]).handle, report.largest[0].handle);
	EXPECT_EQ(8 * G, report.largest[1].resident_bytes);
	EXPECT_EQ(0, report.largest[3].handle);
	EXPECT_EQ(39 * G, report.free_bytes);
	EXPECT_EQ(2, report.classes[0].allocated);
	EXPECT_EQ(1, report.classes[0].in_use);
}

struct waiter {
	struct gm_op op;
	struct gm_alloc *alloc;
	pthread_t thread;
	int result;
};

static void *grow(void *argument)
{
	struct waiter *waiter = argument;

	waiter->result = gm_alloc_resize(&waiter->op, waiter->alloc, 8 * G, false);
	return NULL;
}

/* Fill the device, and have another thread wait for room. */
static void start_waiter(FIXTURE_DATA(ladder) * self, struct waiter *waiter)
{
	struct rig *rig = start(self, (struct rig_config){ .wait_ms = 600000 });

	add(self, LIMIT);
	*waiter = (struct waiter){ 0 };
	ASSERT_EQ(0, gm_alloc_new(rig->device, NULL, 0, &waiter->alloc));
	ASSERT_EQ(0, pthread_create(&waiter->thread, NULL, grow, waiter));
	ASSERT_SOON(rig_stats(rig).waiters == 1);
}

static int join_waiter(struct waiter *waiter)
{
	pthread_join(waiter->thread, NULL);
	gm_alloc_put(waiter->alloc);
	return waiter->result;
}

TEST_F(ladder, a_waiter_gets_freed_room)
{
	struct waiter waiter;

	start_waiter(self, &waiter);
	drop(self, 0);
	EXPECT_EQ(0, join_waiter(&waiter));
}

static void *shift_start(void *argument)
{
	struct waiter *waiter = argument;

	waiter->result = gm_alloc_set_start(&waiter->op, waiter->alloc, 8);
	return NULL;
}

TEST_F(ladder, setting_the_start_waits_for_room)
{
	struct rig *rig = start(self, (struct rig_config){ .wait_ms = 600000 });
	struct file *blank = add(self, 0);
	struct waiter waiter = { .alloc = blank->alloc };

	ASSERT_EQ(0, file_resize(blank, 8 * G));
	add(self, LIMIT - 8 * G);
	gm_alloc_suggest_start(OP, blank->alloc, 8);
	EXPECT_EQ(0, file_stat(blank).start);
	EXPECT_EQ(0, rig_stats(rig).alloc_failures);
	EXPECT_EQ(-ENOSPC,
		  gm_alloc_set_start(&(struct gm_op){ .own_wait = true }, blank->alloc, 8));
	EXPECT_EQ(1, rig_stats(rig).alloc_failures);

	ASSERT_EQ(0, pthread_create(&waiter.thread, NULL, shift_start, &waiter));
	ASSERT_SOON(rig_stats(rig).waiters == 1);
	drop(self, 1);
	pthread_join(waiter.thread, NULL);
	EXPECT_EQ(0, waiter.result);
	EXPECT_EQ(8, file_stat(blank).start);
}

TEST_F(ladder, a_waiter_can_be_cancelled)
{
	struct waiter waiter;

	start_waiter(self, &waiter);
	gm_op_cancel(self->rig.core, &waiter.op);
	EXPECT_EQ(-EINTR, join_waiter(&waiter));
}

TEST_F(ladder, stopping_fails_waiters)
{
	struct waiter waiter;

	start_waiter(self, &waiter);
	gm_core_stop(self->rig.core);
	EXPECT_EQ(-ESHUTDOWN, join_waiter(&waiter));
}

/* Fill the device with blocks too large for staging. The @older of them precede one that fits. */
static int find_room_behind(size_t older)
{
	enum {
		SIZE = 2 * KIB,
		COUNT = LIMIT / SIZE
	};
	static struct file *files[COUNT + 1];
	struct file *last;
	struct rig rig = { 0 };
	int err;

	rig_start(&rig, (struct rig_config){ .limit = LIMIT, .swap = SIZE / 2, .granule = G });
	for (size_t i = 0; i <= COUNT; i++)
		files[i] = file_new(rig.device, i == older || i == older + 1 ? SIZE / 2 : SIZE);
	last = file_new(rig.device, 0);
	err = file_resize(last, SIZE / 2);
	file_free(last);
	for (size_t i = 0; i <= COUNT; i++)
		file_free(files[i]);
	rig_stop(&rig);
	return err;
}

TEST(passes_over_what_staging_cannot_take)
{
	EXPECT_EQ(0, find_room_behind(1023));
}

TEST(does_not_search_every_file_for_a_victim)
{
	EXPECT_EQ(-ENOSPC, find_room_behind(1024));
}

TEST_HARNESS_MAIN
