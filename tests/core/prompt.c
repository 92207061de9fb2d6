// SPDX-License-Identifier: Apache-2.0
/*
 * Nothing small waits for something large. Each case stops one of another thread's calls of the
 * back end for as long as it likes, so a request that waited for that call would never return.
 */
#include "tests/core/rig.h"

#define G (64 * KIB)

enum stop {
	NOWHERE,
	IN_OPEN,
	IN_CREATE,
	IN_RELEASE,
	IN_FINISH,
};

static _Atomic enum stop stop_at; /* the next such call stops */
static atomic_bool stopped, resume;

static void pass(enum stop call)
{
	if (!atomic_compare_exchange_strong(&stop_at, &call, NOWHERE))
		return;
	stopped = true;
	while (!resume)
		usleep(1000);
}

static int stoppable_open(struct gm_gpu *gpu)
{
	pass(IN_OPEN);
	return gm_cuda_backend.open(gpu);
}

static int stoppable_create(struct gm_gpu *gpu, uint64_t size, struct gm_memory *memory)
{
	pass(IN_CREATE);
	return gm_cuda_backend.create(gpu, size, memory);
}

static int stoppable_release(struct gm_gpu *gpu, struct gm_memory *memory)
{
	pass(IN_RELEASE);
	return gm_cuda_backend.release(gpu, memory);
}

/* No copy ends before it is waited for, however quick the emulator. */
static int stoppable_finish(struct gm_gpu *gpu, struct gm_fence *fence, bool wait)
{
	if (!wait && stop_at == IN_FINISH)
		return -EAGAIN;
	pass(IN_FINISH);
	return gm_cuda_backend.finish(gpu, fence, wait);
}

static _Atomic uint64_t first_out, last_out; /* the sizes of swap-outs */

static int noting_submit(struct gm_gpu *gpu, const struct gm_transfer *transfer,
			 struct gm_fence **fence)
{
	if (transfer->kind == GM_SWAP_OUT) {
		first_out = first_out ? first_out : transfer->size;
		last_out = transfer->size;
	}
	return gm_cuda_backend.submit(gpu, transfer, fence);
}

FIXTURE(prompt)
{
	struct gm_backend backend;
	struct rig rig;
	struct file *files[32];
	int count;
};

FIXTURE_SETUP(prompt)
{
	self->backend = gm_cuda_backend;
	self->backend.open = stoppable_open;
	self->backend.create = stoppable_create;
	self->backend.release = stoppable_release;
	self->backend.submit = noting_submit;
	self->backend.finish = stoppable_finish;
	rig_start(&self->rig, (struct rig_config){ .backend = &self->backend,
						   .limit = 64 * G,
						   .granule = G,
						   .swap = 256 * G });
}

FIXTURE_TEARDOWN(prompt)
{
	resume = true;
	for (int i = 0; i < self->count; i++) {
		if (file_stat(self->files[i]).pins)
			gm_alloc_unhold(self->files[i]->alloc);
		if (self->files[i]->size)
			ASSERT_INTACT(self->files[i]);
		file_free(self->files[i]);
	}
	rig_stop(&self->rig);
}

static struct file *add(FIXTURE_DATA(prompt) * self, uint64_t granules, enum gm_state state)
{
	struct file *file = self->files[self->count++] = file_new(self->rig.device, granules * G);

	ASSERT_EQ(0, gm_alloc_sync(OP, file->alloc, NULL));
	if (state == GM_SWAPPED)
		ASSERT_EQ(0, gm_alloc_evict(OP, file->alloc));
	return file;
}

/* Leave no spare memory and no tails, so that idle work makes no calls. */
static void settle(FIXTURE_DATA(prompt) * self)
{
	ASSERT_EQ(0, gm_device_compact(OP, self->rig.device));
}

static void start_and_stop(struct job *job, enum stop where)
{
	stop_at = where;
	job_start(job);
	ASSERT_SOON(stopped);
}

static int finish(struct job *job)
{
	EXPECT_FALSE(job->done);
	resume = true;
	return job_join(job);
}

static void attach_and_detach(struct file *file)
{
	uint64_t size;
	int fd;

	ASSERT_LT(0, file_attach(file, 0, true));
	ASSERT_EQ(0, gm_alloc_export(file->alloc, 0, &fd, &size));
	close(fd);
	gm_alloc_detach(file->alloc, true);
}

/* The figures of df and of sys/, which must be right with no call of the driver. */
static void expect_figures(FIXTURE_DATA(prompt) * self, uint64_t used, uint64_t held)
{
	struct gm_gpu_memory memory;

	EXPECT_EQ((64 - used) * G, gm_device_available(OP, self->rig.device));
	ASSERT_EQ(0, gm_device_gpu_memory(self->rig.device, &memory));
	EXPECT_EQ(held * G, memory.file_bytes);
	EXPECT_EQ(1024 * MIB - held * G, memory.free_bytes);
}

TEST_F(prompt, a_swap_in_passes_one_that_has_its_room)
{
	struct job large = { .set = { add(self, 48, GM_SWAPPED)->alloc } };
	struct file *small = add(self, 1, GM_SWAPPED), *medium = add(self, 12, GM_SWAPPED);

	settle(self);
	start_and_stop(&large, IN_FINISH);
	attach_and_detach(small);
	attach_and_detach(medium);
	EXPECT_EQ(0, finish(&large));
}

TEST_F(prompt, a_small_request_makes_its_own_room_beside_a_large_one)
{
	struct job large = { .set = { add(self, 48, GM_SWAPPED)->alloc } };
	struct file *small = add(self, 2, GM_SWAPPED), *empty = add(self, 0, GM_RESIDENT);

	for (int i = 0; i < 16; i++)
		add(self, 4, GM_RESIDENT);
	settle(self);
	/* It stops while it waits for its first swap-out. */
	start_and_stop(&large, IN_FINISH);
	attach_and_detach(small);
	EXPECT_EQ(0, file_resize(empty, 3 * G));
	EXPECT_EQ(GM_RESIDENT, file_stat(empty).state);
	EXPECT_GE(64 * G, rig_stats(&self->rig).device_bytes);
	EXPECT_EQ(0, finish(&large));
}

TEST_F(prompt, a_large_request_swaps_small_extents_out_last)
{
	struct file *large = add(self, 48, GM_SWAPPED), *grown = add(self, 0, GM_RESIDENT);

	/* It grows by doubling, so its oldest extents are its smallest. */
	for (uint64_t size = G; size <= 64 * G; size += G)
		ASSERT_EQ(0, file_fill(grown, size));
	settle(self);
	first_out = 0;
	attach_and_detach(large);
	EXPECT_EQ(4 * G, first_out);
	EXPECT_EQ(G, last_out);
	EXPECT_EQ(48 * G, rig_stats(&self->rig).swapped_bytes);
}

TEST_F(prompt, one_that_must_wait_for_a_swap_in_blocks_no_other)
{
	struct job first = { .set = { add(self, 48, GM_SWAPPED)->alloc } };
	struct job second = { .set = { add(self, 48, GM_SWAPPED)->alloc } };
	struct file *small = add(self, 2, GM_SWAPPED);
	uint64_t calls;

	settle(self);
	start_and_stop(&first, IN_FINISH);
	/* The limit allows it for as long as the first is not held yet. */
	calls = self->rig.emu->calls[GM_EMU_cuMemGetInfo_v2].count;
	job_start(&second);
	ASSERT_SOON(self->rig.emu->calls[GM_EMU_cuMemGetInfo_v2].count > calls);
	attach_and_detach(small);
	EXPECT_EQ(0, finish(&first));
	EXPECT_EQ(-ENOSPC, job_join(&second));
}

TEST_F(prompt, nothing_waits_for_a_release)
{
	struct file *resident = add(self, 4, GM_RESIDENT), *gone = add(self, 1, GM_RESIDENT);
	struct file *tiny = add(self, 0, GM_RESIDENT), *cold = add(self, 2, GM_SWAPPED);
	uint64_t calls;

	settle(self);
	stop_at = IN_RELEASE;
	ASSERT_EQ(0, file_resize(gone, 0));
	ASSERT_SOON(stopped);
	calls = self->rig.emu->calls[GM_EMU_cuMemGetInfo_v2].count;
	expect_figures(self, 4, 5);
	EXPECT_EQ(calls, self->rig.emu->calls[GM_EMU_cuMemGetInfo_v2].count);
	attach_and_detach(resident);
	ASSERT_EQ(0, file_fill(tiny, 100));
	attach_and_detach(tiny);
	attach_and_detach(cold);
}

TEST_F(prompt, nothing_waits_for_a_create)
{
	struct file *resident = add(self, 4, GM_RESIDENT);
	struct job grower = { .set = { add(self, 0, GM_RESIDENT)->alloc }, .size = 4 * G };

	settle(self);
	start_and_stop(&grower, IN_CREATE);
	expect_figures(self, 4, 4);
	attach_and_detach(resident);
	add(self, 1, GM_RESIDENT);
	EXPECT_EQ(0, finish(&grower));
}

TEST_F(prompt, figures_do_not_wait_for_the_gpu_to_open)
{
	struct job grower = { .set = { add(self, 0, GM_RESIDENT)->alloc }, .size = 4 * G };

	start_and_stop(&grower, IN_OPEN);
	expect_figures(self, 0, 0);
	EXPECT_EQ(0, finish(&grower));
}

TEST_HARNESS_MAIN
