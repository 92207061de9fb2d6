// SPDX-License-Identifier: Apache-2.0
/* Making room for other programs, and the map of a device. */
#include <errno.h>
#include <unistd.h>

#include "tests/core/rig.h"

#define FILES 4
#define SIZE (8 * MIB)
#define LONG_MS 3600000

FIXTURE(room)
{
	struct rig rig;
	struct file *files[FILES];
	struct gm_room room;
	uint64_t free_bytes;
};

static uint64_t driver_free(struct rig *rig)
{
	struct gm_gpu_memory memory;

	ASSERT_EQ(0, gm_device_gpu_memory(rig->device, &memory));
	return memory.free_bytes;
}

FIXTURE_SETUP(room)
{
	rig_start(&self->rig, (struct rig_config){ .limit = 64 * MIB, .swap = 3 * SIZE });
	for (int i = 0; i < FILES; i++)
		self->files[i] = file_new(self->rig.device, SIZE);
	ASSERT_EQ(0, gm_device_compact(OP, self->rig.device));
	self->free_bytes = driver_free(&self->rig);
}

FIXTURE_TEARDOWN(room)
{
	ASSERT_AUDIT(&self->rig);
	for (int i = 0; i < FILES; i++) {
		ASSERT_INTACT(self->files[i]);
		file_free(self->files[i]);
	}
	rig_stop(&self->rig);
}

#define MAKE_ROOM(more, ...)                                                               \
	(self->room = (struct gm_room){ .bytes = self->free_bytes + (more), __VA_ARGS__ }, \
	 gm_device_make_room(OP, self->rig.device, &self->room))

TEST_F(room, evicts_the_coldest_and_no_more)
{
	ASSERT_EQ(0, MAKE_ROOM(SIZE));
	EXPECT_EQ(self->free_bytes + SIZE, driver_free(&self->rig));
	EXPECT_EQ(GM_SWAPPED, file_stat(self->files[0]).state);
	EXPECT_EQ(SIZE, rig_stats(&self->rig).swapped_bytes);
	ASSERT_EQ(1, self->room.victim_count);
	EXPECT_EQ(file_stat(self->files[0]).handle, self->room.victims[0].handle);
	EXPECT_EQ(SIZE, self->room.victims[0].bytes);
	EXPECT_EQ(0, rig_stats(&self->rig).reserved_bytes);
}

TEST_F(room, dry_run_changes_nothing)
{
	ASSERT_EQ(0, MAKE_ROOM(2 * SIZE, .dry_run = true, .hold_ms = LONG_MS));
	EXPECT_EQ(2 * SIZE, self->room.evicted_bytes);
	EXPECT_EQ(0, rig_stats(&self->rig).swapped_bytes);
	EXPECT_EQ(0, rig_stats(&self->rig).reserved_bytes);
}

TEST_F(room, short_staging_evicts_and_unpins_nothing)
{
	ASSERT_EQ(0, gm_alloc_pin(OP, self->files[0]->alloc));
	ASSERT_EQ(-ENOSPC, MAKE_ROOM(4 * SIZE, .unpin = true));
	EXPECT_EQ(self->free_bytes + 3 * SIZE, self->room.possible_bytes);
	EXPECT_EQ(0, self->room.victim_count);
	EXPECT_EQ(0, rig_stats(&self->rig).swapped_bytes);
	EXPECT_TRUE(file_stat(self->files[0]).pin);
}

TEST_F(room, unpins_only_what_it_must)
{
	for (int i = 0; i < 3; i++)
		ASSERT_EQ(0, gm_alloc_pin(OP, self->files[i]->alloc));
	ASSERT_EQ(0, gm_alloc_hold(OP, &self->files[0]->alloc, NULL, 1));
	ASSERT_EQ(-ENOSPC, MAKE_ROOM(2 * SIZE));
	ASSERT_EQ(0, MAKE_ROOM(2 * SIZE, .unpin = true));
	EXPECT_EQ(1, self->room.unpinned);
	EXPECT_TRUE(file_stat(self->files[0]).pin);
	EXPECT_EQ(GM_SWAPPED, file_stat(self->files[1]).state);
	EXPECT_TRUE(file_stat(self->files[2]).pin);
	EXPECT_EQ(GM_SWAPPED, file_stat(self->files[3]).state);
	gm_alloc_unhold(self->files[0]->alloc);
}

TEST_F(room, finalized_files_need_no_staging)
{
	struct file *done = file_new(self->rig.device, 3 * SIZE);

	ASSERT_EQ(0, gm_alloc_finalize(done->alloc, 0, true));
	ASSERT_EQ(0, MAKE_ROOM(SIZE));
	EXPECT_TRUE(file_stat(done).discarded);
	EXPECT_EQ(SIZE, rig_stats(&self->rig).swapped_bytes);
	file_free(done);
}

TEST_F(room, a_hold_keeps_files_out_until_its_owner_ends_it)
{
	ASSERT_EQ(0, MAKE_ROOM(SIZE, .hold_ms = LONG_MS, .owner = self));
	EXPECT_EQ(self->room.bytes, rig_stats(&self->rig).reserved_bytes);
	gm_device_end_reserves(self->rig.device, &self->room);
	ASSERT_EQ(0, gm_alloc_prefetch(OP, self->files[0]->alloc));
	EXPECT_LE(self->room.bytes, driver_free(&self->rig));

	gm_device_end_reserves(self->rig.device, self);
	ASSERT_EQ(0, gm_alloc_prefetch(OP, self->files[1]->alloc));
	EXPECT_EQ(0, rig_stats(&self->rig).swapped_bytes);
}

TEST_F(room, taking_the_held_room_evicts_no_more)
{
	ASSERT_EQ(0, MAKE_ROOM(SIZE, .hold_ms = LONG_MS));
	self->rig.emu->devices[0].foreign_bytes = self->room.bytes;
	ASSERT_EQ(0, gm_alloc_prefetch(OP, self->files[0]->alloc));
	EXPECT_EQ(SIZE, rig_stats(&self->rig).swapped_bytes);
}

TEST_F(room, a_hold_ends_with_its_time)
{
	ASSERT_EQ(0, MAKE_ROOM(SIZE, .hold_ms = 1));
	ASSERT_SOON(!rig_stats(&self->rig).reserved_bytes);
}

TEST_F(room, the_map_accounts_for_every_byte)
{
	struct file *small = file_new(self->rig.device, 1000);
	uint64_t held = 0, used = 0;
	struct gm_map_entry *map;
	ssize_t count;

	ASSERT_EQ(0, gm_device_compact(OP, self->rig.device));
	count = gm_device_map(self->rig.device, &map);
	ASSERT_LT(2, count);
	for (ssize_t i = 0; i < count; i++) {
		held += map[i].kind == GM_MAP_BLOCK ? 0 : map[i].size;
		used += map[i].used;
	}
	EXPECT_EQ(rig_stats(&self->rig).device_bytes, held);
	EXPECT_EQ(rig_stats(&self->rig).used_bytes, used);
	EXPECT_EQ(GM_MAP_REGION, map[count - 2].kind);
	EXPECT_EQ(file_stat(small).handle, map[count - 1].handle);
	free(map);
	file_free(small);
}

TEST_HARNESS_MAIN
