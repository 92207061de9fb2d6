// SPDX-License-Identifier: Apache-2.0
/* Copies of every kind, with every setting. */
#include <pthread.h>
#include <string.h>

#include "tests/cuda/rig.h"

#define SIZE (4 * MIB)

FIXTURE(copy)
{
	struct gm_memory memory;
	struct gm_host data, seen;
};

FIXTURE_VARIANT(copy)
{
	struct gm_cuda_config config;
};

/* clang-format off */
FIXTURE_VARIANT_ADD(copy, plain) { { .copy_streams = 1 } };
FIXTURE_VARIANT_ADD(copy, four_streams) { { .copy_streams = 4 } };
FIXTURE_VARIANT_ADD(copy, synchronous) { { .sync_copies = true } };
/* clang-format on */

FIXTURE_SETUP(copy)
{
	rig_load(variant->config);
	ASSERT_EQ(0, backend.open(rig.gpu));
	self->memory = rig_memory(rig.gpu, SIZE);
	self->data = rig_host(SIZE, 1);
	self->seen = rig_host(SIZE, 0);
}

FIXTURE_TEARDOWN(copy)
{
	rig_host_free(&self->seen);
	rig_host_free(&self->data);
	EXPECT_EQ(0, backend.release(rig.gpu, &self->memory));
	backend.close(rig.gpu);
	rig_unload();
}

/* Cover @host with pieces of random sizes, all under way at once, and finish them last first. */
static void copy_in_pieces(enum gm_transfer_kind kind, const struct gm_memory *memory,
			   struct gm_host *host, uint64_t seed)
{
	struct gm_fence *fences[300];
	size_t count = 0;

	for (size_t offset = 0, size; offset < host->size; offset += size) {
		uint64_t most = 64u << th_random(&seed) % 11;
		struct gm_transfer piece;

		size = 1 + th_random(&seed) % most;
		if (size > host->size - offset || count == COUNT(fences) - 1)
			size = host->size - offset;
		piece = rig_transfer(kind, memory, host, offset, size);
		piece.request = &fences[count % 3];
		ASSERT_EQ(0, backend.submit(rig.gpu, &piece, &fences[count++]));
	}
	while (count)
		EXPECT_EQ(0, backend.finish(rig.gpu, fences[--count], true));
}

TEST_F(copy, uploads_and_downloads)
{
	copy_in_pieces(GM_UPLOAD, &self->memory, &self->data, 1);
	copy_in_pieces(GM_DOWNLOAD, &self->memory, &self->seen, 2);
	EXPECT_MEMEQ(self->data.base, self->seen.base, SIZE);
}

TEST_F(copy, swaps_move_each_byte_once)
{
	backend.host_prepare(rig.gpu, &self->seen);
	copy_in_pieces(GM_SWAP_IN, &self->memory, &self->data, 3);
	copy_in_pieces(GM_SWAP_OUT, &self->memory, &self->seen, 4);
	EXPECT_MEMEQ(self->data.base, self->seen.base, SIZE);
	if (!rig.emu)
		return;
	EXPECT_EQ(SIZE, rig.emu->devices[0].copied[GM_EMU_UPLOAD]);
	EXPECT_EQ(SIZE, rig.emu->devices[0].copied[GM_EMU_DOWNLOAD]);
	EXPECT_EQ(2, rig_calls(GM_EMU_cuMemHostRegister_v2));
	EXPECT_EQ(0, rig_calls(GM_EMU_cuMemHostAlloc));
}

TEST_F(copy, swaps_with_files_are_bounced)
{
	struct gm_host in = rig_file(SIZE, 2), out = rig_file(SIZE, 0);

	backend.host_prepare(rig.gpu, &out);
	copy_in_pieces(GM_SWAP_IN, &self->memory, &in, 5);
	copy_in_pieces(GM_SWAP_OUT, &self->memory, &out, 6);
	EXPECT_MEMEQ(in.base, out.base, SIZE);
	if (rig.emu)
		EXPECT_EQ(0, rig_calls(GM_EMU_cuMemHostRegister_v2));
	rig_host_free(&out);
	rig_host_free(&in);
}

TEST_F(copy, memory_that_cannot_be_pinned_is_bounced)
{
	rig_emulator();
	gm_emu_fail_many(rig.emu, GM_EMU_cuMemHostRegister_v2, 1, GM_EMU_FOREVER,
			 CUDA_ERROR_OUT_OF_MEMORY);
	copy_in_pieces(GM_UPLOAD, &self->memory, &self->data, 7);
	copy_in_pieces(GM_SWAP_OUT, &self->memory, &self->seen, 8);
	EXPECT_MEMEQ(self->data.base, self->seen.base, SIZE);
	EXPECT_EQ(2, rig_calls(GM_EMU_cuMemHostAlloc));
	EXPECT_GE(4, rig_calls(GM_EMU_cuMemHostRegister_v2)) TH_LOG("refusals were not remembered");
	rig_expect_holds(rig.gpu, &self->memory, &self->data);
}

TEST_F(copy, zeroes_only_its_range)
{
	ASSERT_EQ(0, rig_copy(rig.gpu, GM_UPLOAD, &self->memory, &self->data));
	EXPECT_EQ(0, rig_run(rig.gpu, rig_transfer(GM_ZERO, &self->memory, NULL, 77, MIB + 3)));
	memset(self->data.base + 77, 0, MIB + 3);
	rig_expect_holds(rig.gpu, &self->memory, &self->data);
}

TEST_F(copy, moves)
{
	struct gm_memory target = rig_memory(rig.gpu, SIZE);

	ASSERT_EQ(0, rig_copy(rig.gpu, GM_UPLOAD, &self->memory, &self->data));
	EXPECT_EQ(0, rig_run(rig.gpu, rig_move(&target, rig.gpu, &self->memory)));
	rig_expect_holds(rig.gpu, &target, &self->data);
	EXPECT_EQ(0, backend.release(rig.gpu, &target));
}

TEST_F(copy, of_nothing_succeeds)
{
	for (int kind = GM_UPLOAD; kind <= GM_ZERO; kind++)
		EXPECT_EQ(0,
			  rig_run(rig.gpu, rig_transfer(kind, &self->memory, &self->data, 0, 0)));
}

TEST_F(copy, requests_take_turns_on_the_link)
{
	struct gm_transfer large = rig_transfer(GM_SWAP_IN, &self->memory, &self->data, 0, SIZE);
	struct gm_transfer small = rig_transfer(GM_SWAP_IN, &self->memory, &self->data, 0, 4096);
	struct gm_fence *fences[64], *fence;
	const bool sync = variant->config.sync_copies;

	rig_emulator();
	/* The large request would take a minute. If copies are synchronous, it has ended by then.
	 */
	gm_emu_set_link(rig.emu, sync ? 0 : SIZE);
	large.request = &large;
	small.request = &small;
	for (size_t i = 0; i < COUNT(fences); i++)
		ASSERT_EQ(0, backend.submit(rig.gpu, &large, &fences[i]));
	ASSERT_EQ(0, backend.submit(rig.gpu, &small, &fence));
	EXPECT_EQ(0, backend.finish(rig.gpu, fence, true));
	if (!sync)
		ASSERT_EQ(-EAGAIN, backend.finish(rig.gpu, fences[COUNT(fences) - 1], false));
	gm_emu_set_link(rig.emu, 0);
	for (size_t i = 0; i < COUNT(fences); i++)
		EXPECT_EQ(0, backend.finish(rig.gpu, fences[i], !sync));
}

TEST_F(copy, can_be_polled)
{
	static const enum gm_transfer_kind kinds[] = { GM_UPLOAD, GM_SWAP_OUT };
	struct gm_host *hosts[] = { &self->data, &self->seen };

	for (size_t i = 0; i < COUNT(kinds); i++) {
		struct gm_transfer all = rig_transfer(kinds[i], &self->memory, hosts[i], 0, SIZE);
		struct gm_fence *fence;
		int ret, polls = 1;

		ASSERT_EQ(0, backend.submit(rig.gpu, &all, &fence));
		for (; (ret = backend.finish(rig.gpu, fence, false)) == -EAGAIN; polls++)
			usleep(100);
		EXPECT_EQ(0, ret);
		if (variant->config.sync_copies)
			EXPECT_EQ(1, polls);
		else if (rig.emu && kinds[i] == GM_UPLOAD)
			EXPECT_LT(1, polls);
	}
	EXPECT_MEMEQ(self->data.base, self->seen.base, SIZE);
}

TEST_F(copy, takes_three_driver_calls)
{
	struct gm_transfer read = rig_transfer(GM_DOWNLOAD, &self->memory, &self->seen, 0, 4 * KIB);
	uint64_t before;

	rig_emulator();
	ASSERT_EQ(0, rig_run(rig.gpu, read));
	before = rig_calls(GM_EMU_ANY);
	for (int i = 0; i < 100; i++)
		ASSERT_EQ(0, rig_run(rig.gpu, read));
	EXPECT_EQ(300, rig_calls(GM_EMU_ANY) - before);
}

/* A busy machine can only make the chunks smaller, so this does not depend on timing. */
TEST_F(copy, a_slow_link_gets_small_chunks)
{
	rig_emulator();
	gm_emu_set_link(rig.emu, 32 * MIB);
	ASSERT_EQ(0, rig_copy(rig.gpu, GM_SWAP_IN, &self->memory, &self->data));
	EXPECT_GE(64 * KIB, SIZE / rig_calls(GM_EMU_cuMemcpyHtoDAsync_v2));
}

struct worker {
	pthread_t thread;
	FIXTURE_DATA(copy) * fixture;
	size_t offset, size;
};

static void *work(void *argument)
{
	const struct worker *worker = argument;
	FIXTURE_DATA(copy) *self = worker->fixture;
	uint64_t seed = worker->offset;

	for (int round = 0; round < 50; round++) {
		size_t size = 1 + th_random(&seed) % worker->size, at = worker->offset;
		enum gm_transfer_kind in = th_random(&seed) % 2 ? GM_UPLOAD : GM_SWAP_IN;
		enum gm_transfer_kind out = th_random(&seed) % 2 ? GM_DOWNLOAD : GM_SWAP_OUT;

		memset(self->data.base + at, round, size);
		ASSERT_EQ(0,
			  rig_run(rig.gpu, rig_transfer(in, &self->memory, &self->data, at, size)));
		ASSERT_EQ(0, rig_run(rig.gpu,
				     rig_transfer(out, &self->memory, &self->seen, at, size)));
		ASSERT_MEMEQ(self->data.base + at, self->seen.base + at, size);
	}
	return NULL;
}

TEST_F(copy, from_many_threads)
{
	struct worker workers[8];

	for (size_t i = 0; i < COUNT(workers); i++) {
		workers[i] = (struct worker){ .fixture = self,
					      .offset = i * SIZE / COUNT(workers),
					      .size = 64 * KIB };
		ASSERT_EQ(0, pthread_create(&workers[i].thread, NULL, work, &workers[i]));
	}
	for (size_t i = 0; i < COUNT(workers); i++)
		pthread_join(workers[i].thread, NULL);
	if (rig.emu)
		EXPECT_EQ(2, rig_calls(GM_EMU_cuMemHostRegister_v2));
}
