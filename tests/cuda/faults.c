// SPDX-License-Identifier: Apache-2.0
/* A driver that fails: at each of its calls in turn, in a copy, and for good. */
#include <stdlib.h>
#include <string.h>

#include "tests/cuda/rig.h"

#define SIZE (96 * KIB)

/* Enough of everything for one of each call. */
struct scene {
	struct gm_gpu *gpus[2];
	struct gm_memory memories[2];
	struct gm_host data, seen, file;
	int expected[2]; /* the errors that a step may give */
	unsigned int failures;
};

/* Run a step. It may fail, once, with one of the expected errors, and must work when retried. */
#define STEP(scene, call)                                                                   \
	do {                                                                                \
		int error = (call);                                                         \
		if (!error)                                                                 \
			break;                                                              \
		(scene)->failures++;                                                        \
		ASSERT_TRUE(error == (scene)->expected[0] || error == (scene)->expected[1]) \
		TH_LOG("error %d", error);                                                  \
		ASSERT_EQ(0, call);                                                         \
	} while (0)

/* The strict emulator leaves a copy queued until someone waits, so a forgotten one shows here. */
static int run_and_settle(struct gm_gpu *gpu, struct gm_transfer transfer)
{
	const gm_emu_word *copied = rig.emu->devices[gm_gpu_describe(gpu)->ordinal].copied;
	uint64_t accepted = rig_calls(GM_EMU_COPY), before = 0, after = 0;
	int ret;

	for (int i = 0; i < GM_EMU_DIRECTIONS; i++)
		before += copied[i];
	ret = rig_run(gpu, transfer);
	for (int i = 0; i < GM_EMU_DIRECTIONS; i++)
		after += copied[i];
	if (rig_calls(GM_EMU_COPY) != accepted && !rig.emu->calls[GM_EMU_COPY].fail_last)
		EXPECT_LT(before, after) TH_LOG("a copy was left running");
	return ret;
}

static void copy_step(struct scene *scene, int gpu, enum gm_transfer_kind kind,
		      struct gm_host *host)
{
	struct gm_transfer all = rig_transfer(kind, &scene->memories[gpu], host, 0, SIZE);

	STEP(scene, run_and_settle(scene->gpus[gpu], all));
}

static int export_and_close(struct gm_gpu *gpu, const struct gm_memory *memory)
{
	int fd, ret = backend.export(gpu, memory, &fd);

	return ret ?: close(fd);
}

/* The bytes pass through every kind of copy, so any that was lost or botched shows at the end. */
static void pass_bytes_along(struct scene *scene)
{
	struct gm_transfer move = rig_move(&scene->memories[1], scene->gpus[0], scene->memories);

	move.size = SIZE;
	copy_step(scene, 0, GM_UPLOAD, &scene->data);
	copy_step(scene, 0, GM_SWAP_OUT, &scene->file);
	copy_step(scene, 0, GM_ZERO, NULL);
	copy_step(scene, 0, GM_SWAP_IN, &scene->file);
	STEP(scene, run_and_settle(scene->gpus[1], move));
	copy_step(scene, 1, GM_SWAP_OUT, &scene->seen);
	copy_step(scene, 1, GM_ZERO, NULL);
	copy_step(scene, 1, GM_SWAP_IN, &scene->seen);
	memset(scene->seen.base, 0, SIZE);
	copy_step(scene, 1, GM_DOWNLOAD, &scene->seen);
	EXPECT_MEMEQ(scene->data.base, scene->seen.base, SIZE);
}

static void play(struct scene *scene, uint64_t seed)
{
	uint64_t bytes;

	scene->data = rig_host(SIZE, seed);
	scene->seen = rig_host(SIZE, 0);
	scene->file = rig_file(SIZE, 0);
	for (int i = 0; i < 2; i++) {
		scene->gpus[i] = gm_cuda_gpu(rig.cuda, i);
		STEP(scene, backend.open(scene->gpus[i]));
		STEP(scene, backend.create(scene->gpus[i], 128 * KIB, &scene->memories[i]));
	}
	STEP(scene, backend.free_bytes(rig.gpu, &bytes));
	STEP(scene, export_and_close(rig.gpu, scene->memories));
	pass_bytes_along(scene);

	rig_host_free(&scene->seen);
	for (int i = 0; i < 2; i++) {
		STEP(scene, backend.release(scene->gpus[i], &scene->memories[i]));
		backend.close(scene->gpus[i]);
	}
	rig_host_free(&scene->file);
	rig_host_free(&scene->data);
}

static void load(void)
{
	rig_emulator();
	setenv("GPUMEM_EMU_GRANULARITY", "131072", 1);
	rig_load((struct gm_cuda_config){ 0 });
}

static void fail_each(enum gm_emu_call call, CUresult code, int error, int other_error,
		      uint64_t at_least)
{
	struct scene scene = { .expected = { error, other_error } };
	uint64_t nth = 0;

	load();
	do {
		gm_emu_fail(rig.emu, call, ++nth, code);
		play(&scene, nth);
		rig_expect_nothing_held();
		ASSERT_EQ(0, rig.emu->violations) TH_LOG("at call %d", (int)nth);
	} while (rig.emu->injected == nth);

	EXPECT_LT(at_least, nth);
	EXPECT_LT(at_least / 2, scene.failures);
	if (call == GM_EMU_COPY)
		EXPECT_EQ(rig.emu->injected, scene.failures);
	rig_unload();
}

TEST(each_call_can_fail)
{
	fail_each(GM_EMU_ANY, CUDA_ERROR_OPERATING_SYSTEM, -EIO, -EIO, 100);
}

TEST(each_call_can_run_out_of_memory)
{
	fail_each(GM_EMU_ANY, CUDA_ERROR_OUT_OF_MEMORY, -ENOSPC, -ENOMEM, 100);
}

TEST(each_copy_can_fail_later)
{
	fail_each(GM_EMU_COPY, CUDA_ERROR_INVALID_VALUE, -EIO, -EIO, 9);
}

/* The linker sends the back end's allocations here. Zero lets them all through. */
static atomic_int allocations_to_failure;

void *__real_malloc(size_t size);
void *__wrap_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void *__wrap_calloc(size_t count, size_t size);

static bool allocation_fails(void)
{
	return allocations_to_failure > 0 && --allocations_to_failure == 0;
}

void *__wrap_malloc(size_t size)
{
	return allocation_fails() ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size)
{
	return allocation_fails() ? NULL : __real_calloc(count, size);
}

TEST(each_host_allocation_can_fail)
{
	struct scene scene = { .expected = { -ENOMEM, -ENOMEM } };
	const struct gm_cuda_config config = { .driver = "emu" };
	char why[256];
	int nth = 0;

	load();
	do {
		rig_unload();
		allocations_to_failure = ++nth;
		STEP(&scene, gm_cuda_load(&config, &rig.cuda, why, sizeof(why)));
		rig.gpu = gm_cuda_gpu(rig.cuda, 0);
		play(&scene, nth);
	} while (!allocations_to_failure);
	allocations_to_failure = 0;
	EXPECT_LT(10, scene.failures);
	rig_unload();
}

FIXTURE(fault)
{
	struct gm_memory memory;
	struct gm_host data;
};

FIXTURE_SETUP(fault)
{
	load();
	ASSERT_EQ(0, backend.open(rig.gpu));
	self->memory = rig_memory(rig.gpu, SIZE);
	self->data = rig_host(SIZE, 1);
}

/* A lost device takes nothing back, so all that can be checked is that it was offered. */
FIXTURE_TEARDOWN(fault)
{
	int ret = backend.release(rig.gpu, &self->memory);

	EXPECT_TRUE(!ret || ret == -ENODEV);
	rig_host_free(&self->data);
	backend.close(rig.gpu);
	EXPECT_FALSE(gm_gpu_has_context(rig.gpu));
	EXPECT_LE(1, rig_calls(GM_EMU_cuMemRelease));
	EXPECT_LE(rig_calls(GM_EMU_cuStreamCreate), rig_calls(GM_EMU_cuStreamDestroy_v2));
	EXPECT_EQ(0, rig.emu->devices[0].contexts);
	gm_cuda_unload(rig.cuda);
}

TEST_F(fault, shortages_of_device_memory_are_enospc)
{
	static const enum gm_emu_call calls[] = { GM_EMU_cuMemCreate, GM_EMU_cuMemMap,
						  GM_EMU_cuMemSetAccess };
	struct gm_memory memory;

	for (size_t i = 0; i < COUNT(calls); i++) {
		gm_emu_fail(rig.emu, calls[i], 1, CUDA_ERROR_OUT_OF_MEMORY);
		EXPECT_EQ(-ENOSPC, backend.create(rig.gpu, self->memory.size, &memory));
	}
	gm_emu_fail(rig.emu, GM_EMU_cuDevicePrimaryCtxRetain, 1, CUDA_ERROR_OUT_OF_MEMORY);
	EXPECT_EQ(-ENOSPC, backend.open(rig_second_gpu()));
}

TEST_F(fault, a_failed_swap_does_not_touch_its_neighbours)
{
	struct gm_fence *fences[24];
	const size_t size = SIZE / COUNT(fences);

	gm_emu_fail(rig.emu, GM_EMU_COPY, 6, CUDA_ERROR_INVALID_VALUE);
	for (size_t i = 0; i < COUNT(fences); i++) {
		struct gm_transfer piece =
			rig_transfer(GM_SWAP_IN, &self->memory, &self->data, i * size, size);

		ASSERT_EQ(0, backend.submit(rig.gpu, &piece, &fences[i]));
	}
	for (size_t i = 0; i < COUNT(fences); i++)
		EXPECT_EQ(i == 5 ? -EIO : 0, backend.finish(rig.gpu, fences[i], true));
}

static void expect_lost(FIXTURE_DATA(fault) * self, const char *cause)
{
	struct gm_memory memory;
	char text[128];
	uint64_t bytes;
	int fd;

	EXPECT_EQ(-ENODEV, backend.open(rig.gpu));
	EXPECT_EQ(-ENODEV, backend.free_bytes(rig.gpu, &bytes));
	EXPECT_EQ(-ENODEV, gm_gpu_probe(rig.gpu, &bytes));
	EXPECT_EQ(-ENODEV, backend.create(rig.gpu, self->memory.size, &memory));
	EXPECT_EQ(-ENODEV, backend.export(rig.gpu, &self->memory, &fd));
	for (int kind = GM_UPLOAD; kind <= GM_ZERO; kind++)
		EXPECT_EQ(-ENODEV, rig_copy(rig.gpu, kind, &self->memory, &self->data));
	EXPECT_EQ(-ENODEV, backend.release(rig.gpu, &self->memory));
	EXPECT_TRUE(gm_gpu_last_error(rig.gpu, text, sizeof(text)));
	EXPECT_SUBSTR(cause, text);
}

TEST_F(fault, a_sticky_error_ends_every_copy)
{
	struct gm_fence *fences[40];

	gm_emu_set_link(rig.emu, MIB);
	for (size_t i = 0; i < COUNT(fences); i++) {
		struct gm_transfer all = rig_transfer(i < 2 ? GM_UPLOAD : GM_SWAP_IN, &self->memory,
						      &self->data, 0, i < 2 ? KIB : SIZE);

		ASSERT_EQ(0, backend.submit(rig.gpu, &all, &fences[i]));
	}
	rig.emu->devices[0].sticky = CUDA_ERROR_ILLEGAL_ADDRESS;

	EXPECT_EQ(-ENODEV, backend.finish(rig.gpu, fences[COUNT(fences) - 1], true));
	EXPECT_EQ(-ENODEV, backend.finish(rig.gpu, fences[0], false));
	for (size_t i = 1; i < COUNT(fences) - 1; i++) {
		int ret = backend.finish(rig.gpu, fences[i], true);

		/* The first swaps may have been through in time. */
		EXPECT_TRUE(ret == -ENODEV || (!ret && i > 1));
	}
	expect_lost(self, "CUDA_ERROR_ILLEGAL_ADDRESS (700)");
}

TEST_F(fault, a_sticky_code_is_believed_even_if_the_driver_recovers)
{
	gm_emu_fail(rig.emu, GM_EMU_cuEventRecord, 1, CUDA_ERROR_UNKNOWN);
	EXPECT_EQ(-ENODEV, run_and_settle(rig.gpu, rig_transfer(GM_UPLOAD, &self->memory,
								&self->data, 0, SIZE)));
	expect_lost(self, "cuEventRecord: CUDA_ERROR_UNKNOWN (999)");
	EXPECT_EQ(0, rig.emu->handles);
}

TEST_F(fault, a_copy_that_cannot_be_drained_loses_the_gpu)
{
	static const enum gm_emu_call waits[] = { GM_EMU_cuEventSynchronize,
						  GM_EMU_cuStreamSynchronize,
						  GM_EMU_cuCtxSynchronize };

	for (size_t i = 0; i < COUNT(waits); i++)
		gm_emu_fail_many(rig.emu, waits[i], 1, 2, CUDA_ERROR_OPERATING_SYSTEM);
	EXPECT_EQ(-ENODEV, rig_copy(rig.gpu, GM_UPLOAD, &self->memory, &self->data));
	rig.emu->devices[0].sticky = CUDA_ERROR_UNKNOWN; /* which drops the copy */
	expect_lost(self, "cuCtxSynchronize");
}

TEST_F(fault, a_broken_nvlink_loses_the_gpu)
{
	rig.emu->devices[0].sticky = CUDA_ERROR_NVLINK_UNCORRECTABLE;
	EXPECT_EQ(-ENODEV, rig_copy(rig.gpu, GM_UPLOAD, &self->memory, &self->data));
	expect_lost(self, "CUDA_ERROR_NVLINK_UNCORRECTABLE (220)");
}

/* Nothing says that the first call had no effect, and a second release is undefined. */
TEST_F(fault, nothing_is_released_twice_after_a_sticky_error)
{
	struct gm_memory memory;

	gm_emu_fail(rig.emu, GM_EMU_cuMemMap, 1, CUDA_ERROR_OUT_OF_MEMORY);
	gm_emu_fail(rig.emu, GM_EMU_cuMemRelease, 1, CUDA_ERROR_LAUNCH_FAILED);
	EXPECT_GT(0, backend.create(rig.gpu, self->memory.size, &memory));
	EXPECT_EQ(1, rig_calls(GM_EMU_cuMemRelease));
	rig.emu->devices[0].sticky = CUDA_ERROR_LAUNCH_FAILED;
	expect_lost(self, "CUDA_ERROR_LAUNCH_FAILED");
}

/* That is the code for the prohibited compute mode, which an administrator can lift again. */
TEST_F(fault, an_unknown_error_from_retaining_loses_nothing)
{
	struct gm_gpu *second = rig_second_gpu();

	gm_emu_fail(rig.emu, GM_EMU_cuDevicePrimaryCtxRetain, 1, CUDA_ERROR_UNKNOWN);
	EXPECT_EQ(-EIO, backend.open(second));
	ASSERT_EQ(0, backend.open(second));
	backend.close(second);
}

TEST_F(fault, a_lost_gpu_leaves_the_other_working)
{
	struct gm_gpu *second = rig_second_gpu();
	struct gm_memory memory;

	ASSERT_EQ(0, backend.open(second));
	memory = rig_memory(second, SIZE);
	ASSERT_EQ(0, rig_copy(rig.gpu, GM_UPLOAD, &self->memory, &self->data));
	rig.emu->devices[0].sticky = CUDA_ERROR_ECC_UNCORRECTABLE;
	EXPECT_EQ(-ENODEV, rig_copy(rig.gpu, GM_UPLOAD, &self->memory, &self->data));

	EXPECT_EQ(-EIO, rig_run(second, rig_move(&memory, rig.gpu, &self->memory)));
	EXPECT_EQ(0, rig_copy(second, GM_UPLOAD, &memory, &self->data));
	rig_expect_holds(second, &memory, &self->data);
	EXPECT_EQ(0, backend.release(second, &memory));
	backend.close(second);
}
