// SPDX-License-Identifier: Apache-2.0
/* Where two things meet: two devices, a neighbour and a closed GPU, a copy and its source's end. */
#include <pthread.h>

#include "tests/core/rig.h"

#define G (64 * KIB)
#define MEMORY (1024 * MIB)
#define FILES 64

FIXTURE(corner)
{
	struct rig rig;
	struct file *files[FILES];
	int count;
};

FIXTURE_SETUP(corner)
{
}

FIXTURE_TEARDOWN(corner)
{
	ASSERT_AUDIT(&self->rig);
	for (int i = 0; i < self->count; i++) {
		if (self->files[i])
			ASSERT_INTACT(self->files[i]);
		file_free(self->files[i]);
	}
	rig_stop(&self->rig);
}

static struct rig *start(FIXTURE_DATA(corner) * self, struct rig_config config)
{
	config.granule = G;
	rig_start(&self->rig, config);
	return &self->rig;
}

static struct file *add(FIXTURE_DATA(corner) * self, unsigned int device, uint64_t size)
{
	return self->files[self->count++] = file_new(gm_core_device(self->rig.core, device), size);
}

static void drop(FIXTURE_DATA(corner) * self, int at)
{
	file_free(self->files[at]);
	self->files[at] = NULL;
}

static uint64_t waiters(struct rig *rig, unsigned int device)
{
	struct gm_stats stats;

	gm_device_stats(gm_core_device(rig->core, device), &stats);
	return stats.waiters;
}

static void hold_pair(struct gm_alloc **pair)
{
	ASSERT_EQ(0, gm_alloc_hold(OP, pair, NULL, 2));
	gm_alloc_unhold(pair[0]);
	gm_alloc_unhold(pair[1]);
}

static void *hold_pair_thread(void *pair)
{
	hold_pair(pair);
	return NULL;
}

TEST_F(corner, a_set_on_two_devices_stops_waiting_where_it_began)
{
	struct rig *rig =
		start(self, (struct rig_config){
				    .limit = 8 * G, .swap = MIB, .wait_ms = 600000, .devices = 2 });
	struct gm_alloc *pair[] = { add(self, 0, G)->alloc, add(self, 1, G)->alloc };
	struct file *full = add(self, 0, 8 * G);
	pthread_t thread;

	ASSERT_EQ(0, gm_alloc_pin(OP, full->alloc));
	ASSERT_EQ(0, pthread_create(&thread, NULL, hold_pair_thread, pair));
	ASSERT_SOON(waiters(rig, 0) == 1);
	gm_alloc_unpin(full->alloc);
	pthread_join(thread, NULL);
	EXPECT_EQ(0, waiters(rig, 0));
	EXPECT_EQ(0, waiters(rig, 1));
}

TEST_F(corner, a_set_that_one_device_refuses_evicts_nothing_on_another)
{
	struct rig *rig =
		start(self, (struct rig_config){ .limit = 8 * G, .swap = 2 * MIB, .devices = 2 });
	struct gm_alloc *pair[] = { add(self, 0, G)->alloc, add(self, 1, G)->alloc };
	struct file *bystander = add(self, 0, 8 * G);

	ASSERT_EQ(0, gm_alloc_pin(OP, add(self, 1, 8 * G)->alloc));
	EXPECT_EQ(-ENOSPC, gm_alloc_hold(OP, pair, NULL, 2));
	EXPECT_EQ(GM_RESIDENT, file_stat(bystander).state);
	EXPECT_EQ(0, rig_stats(rig).swap_in_bytes);
}

static _Atomic uint64_t downloads_at_park;
static struct gm_emu_control *parked_emu;

static bool note_park(struct gm_op *op)
{
	(void)op;
	downloads_at_park = parked_emu->calls[GM_EMU_cuMemcpyDtoHAsync_v2].count;
	return true;
}

TEST_F(corner, an_eviction_into_reused_staging_parks_before_it_copies)
{
	struct rig *rig = start(
		self, (struct rig_config){ .limit = 16 * G, .swap = MIB, .sync_copies = true });
	struct gm_op op = { .park = note_park };
	uint64_t before;

	parked_emu = rig->emu;
	ASSERT_EQ(0, gm_alloc_evict(OP, add(self, 0, 1000)->alloc));
	before = rig->emu->calls[GM_EMU_cuMemcpyDtoHAsync_v2].count;
	ASSERT_EQ(0, gm_alloc_evict(&op, add(self, 0, 1000)->alloc));
	EXPECT_EQ(before, downloads_at_park);
}

TEST_F(corner, a_set_on_two_devices_remembers_a_refusal)
{
	struct rig *rig =
		start(self, (struct rig_config){ .limit = 16 * G, .swap = MIB, .devices = 2 });
	struct gm_alloc *pair[] = { add(self, 0, G)->alloc, add(self, 1, G)->alloc };

	rig->emu->devices[1].hidden_bytes = MEMORY - 4 * G;
	add(self, 1, 4 * G);
	hold_pair(pair);
}

TEST_F(corner, a_refused_extent_evicts_many_small_ones)
{
	struct rig *rig = start(self, (struct rig_config){ .limit = 512 * G, .swap = 512 * G });
	struct file *large = add(self, 0, 0);

	rig->emu->devices[0].hidden_bytes = MEMORY - 48 * G;
	for (int i = 0; i < 48; i++)
		add(self, 0, G);
	ASSERT_EQ(0, gm_alloc_pin(OP, large->alloc));
	EXPECT_EQ(0, file_resize(large, 32 * G));
}

TEST_F(corner, a_closed_gpu_is_used_again_once_the_neighbour_leaves)
{
	struct rig *rig = start(
		self, (struct rig_config){ .limit = 16 * G, .headroom = MIB, .no_nvml = true });
	struct file *file = add(self, 0, 0);

	rig->emu->devices[0].foreign_bytes = MEMORY - MIB;
	ASSERT_EQ(-ENOSPC, file_fill(file, G));
	ASSERT_SOON(!rig->emu->devices[0].contexts);
	rig->emu->devices[0].foreign_bytes = 0;
	EXPECT_EQ(0, file_fill(file, G));
}

/* A device of two granules and no swap, with one block that lies at the end of its region. */
static struct file *lone_block(FIXTURE_DATA(corner) * self)
{
	start(self, (struct rig_config){ .limit = 2 * G });
	add(self, 0, G / 4);
	add(self, 0, 3 * G / 4);
	drop(self, 0);
	return self->files[1];
}

TEST_F(corner, a_lone_block_grows_to_the_limit)
{
	EXPECT_EQ(0, file_fill(lone_block(self), 2 * G));
}

TEST_F(corner, a_lone_block_grows_on_a_full_device)
{
	struct file *file = lone_block(self);

	add(self, 0, G);
	EXPECT_EQ(0, file_fill(file, 7 * G / 8));
}

TEST_F(corner, a_lone_block_is_attached_on_a_full_device)
{
	struct file *file = lone_block(self);

	add(self, 0, G);
	ASSERT_EQ(1, file_attach(file, 0, false));
	gm_alloc_detach(file->alloc, false);
}

TEST_F(corner, a_copy_fails_if_its_room_was_made_from_its_source)
{
	struct file *source;

	start(self, (struct rig_config){ .limit = G });
	source = add(self, 0, G);
	ASSERT_EQ(0, gm_alloc_finalize(source->alloc, 0, true));
	EXPECT_EQ(-ESTALE, file_copy(add(self, 0, 0), 0, source, 0, G));
	drop(self, 0);
}

TEST_F(corner, cutting_a_swapped_file_frees_its_staging)
{
	struct rig *rig = start(self, (struct rig_config){ .limit = 512 * G, .swap = 32 * G });
	struct file *file = add(self, 0, 0);

	ASSERT_EQ(0, file_resize(file, 32 * G));
	ASSERT_EQ(MIB, file_write(file, 0, MIB));
	ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	ASSERT_EQ(0, file_resize(file, 17 * G));
	EXPECT_EQ(17 * G, rig_stats(rig).staging_bytes);
	ASSERT_EQ(0, file_resize(file, 2 * G));
	EXPECT_EQ(2 * G, rig_stats(rig).staging_bytes);
	EXPECT_EQ(0, gm_alloc_evict(OP, add(self, 0, 30 * G)->alloc));
}

struct cutter {
	struct gm_op op;
	struct file *file;
};

static bool cut_short(struct gm_op *op)
{
	ASSERT_EQ(0, file_resize(((struct cutter *)op)->file, 1000));
	return true;
}

/* The request parks to open the target's GPU, when it has already seen the source's size. */
TEST_F(corner, a_copy_ends_where_its_source_was_cut)
{
	struct cutter cutter = { .op.park = cut_short };
	struct file *target;

	start(self, (struct rig_config){ .limit = 64 * G, .devices = 2, .no_peers = true });
	cutter.file = add(self, 0, G);
	target = add(self, 1, 0);
	EXPECT_EQ(1000, gm_alloc_copy(&cutter.op, target->alloc, 0, cutter.file->alloc, 0, G));
	EXPECT_EQ(1000, gm_alloc_size(target->alloc));
	drop(self, 1);
}

/* The linker sends the product's mappings here. Asking for figures hangs if the lock is held. */
static struct rig *_Atomic watched;
static _Atomic int mappings;

/* NOLINTBEGIN(bugprone-reserved-identifier) */
void *__real_mmap(void *at, size_t size, int prot, int flags, int fd, off_t offset);
void *__wrap_mmap(void *at, size_t size, int prot, int flags, int fd, off_t offset);
void *__wrap_mmap(void *at, size_t size, int prot, int flags, int fd, off_t offset)
{
	if (watched) {
		rig_stats(watched);
		mappings++;
	}
	return __real_mmap(at, size, prot, flags, fd, offset);
}
/* NOLINTEND(bugprone-reserved-identifier) */

TEST_F_TIMEOUT(corner, a_reader_maps_its_buffers_outside_the_lock, 10)
{
	struct rig *rig = start(self, (struct rig_config){ .limit = 64 * MIB });
	struct file *file = add(self, 0, 0);

	ASSERT_EQ(0, file_resize(file, 4 * MIB));
	watched = rig;
	ASSERT_INTACT(file);
	watched = NULL;
	EXPECT_LT(1, mappings);
}

TEST_HARNESS_MAIN
