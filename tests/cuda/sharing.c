// SPDX-License-Identifier: Apache-2.0
/* Two GPUs that share host buffers and threads, and copy from each other. */
#include <pthread.h>
#include <string.h>

#include "tests/cuda/rig.h"

#define SIZE (2 * MIB)

/* The second GPU is open throughout; the first comes and goes. */
FIXTURE(pair)
{
	struct gm_gpu *second;
	struct gm_memory memory; /* on the second */
	struct gm_host data;
	atomic_bool stop;
};

FIXTURE_SETUP(pair)
{
	rig_load((struct gm_cuda_config){ 0 });
	self->second = rig_second_gpu();
	ASSERT_EQ(0, backend.open(self->second));
	self->memory = rig_memory(self->second, SIZE);
	self->data = rig_host(SIZE, 1);
}

FIXTURE_TEARDOWN(pair)
{
	EXPECT_EQ(0, backend.release(self->second, &self->memory));
	backend.close(self->second);
	rig_host_free(&self->data);
	rig_unload();
}

TEST_F(pair, moves_between_peers)
{
	if (!backend.reaches(self->second, rig.gpu))
		th_skip("no GPU is a peer of another");
	ASSERT_EQ(0, backend.open(rig.gpu));

	/* The second round's memory is likely to have the first's address, but not its grant. */
	for (int round = 0; round < 2; round++) {
		struct gm_memory source = rig_memory(rig.gpu, SIZE);

		self->data.base[0]++;
		ASSERT_EQ(0, rig_copy(rig.gpu, GM_UPLOAD, &source, &self->data));
		for (int i = 0; i < 3; i++)
			EXPECT_EQ(0,
				  rig_run(self->second, rig_move(&self->memory, rig.gpu, &source)));
		rig_expect_holds(self->second, &self->memory, &self->data);
		EXPECT_EQ(0, backend.release(rig.gpu, &source));
	}
	backend.close(rig.gpu);
	if (!rig.emu)
		return;
	EXPECT_EQ(6 * SIZE, rig.emu->devices[1].copied[GM_EMU_PEER]);
	EXPECT_EQ(3 + 2, rig_calls(GM_EMU_cuMemSetAccess)) TH_LOG("three creates and two grants");
}

TEST_F(pair, a_close_spares_copies_with_its_buffers)
{
	static const enum gm_transfer_kind kinds[] = { GM_UPLOAD, GM_SWAP_IN };

	if (rig.emu)
		gm_emu_set_link(rig.emu, 100 * MIB);
	for (size_t i = 0; i < COUNT(kinds); i++) {
		struct gm_transfer all =
			rig_transfer(kinds[i], &self->memory, &self->data, 0, SIZE);
		struct gm_fence *fence;

		memset(self->data.base + MIB, (int)i, MIB);
		ASSERT_EQ(0, backend.open(rig.gpu));
		backend.host_prepare(rig.gpu, &self->data);
		ASSERT_EQ(0, backend.submit(self->second, &all, &fence));
		backend.close(rig.gpu);
		EXPECT_EQ(0, backend.finish(self->second, fence, true));
		rig_expect_holds(self->second, &self->memory, &self->data);
	}
}

TEST_F(pair, a_buffer_is_pinned_again_after_a_close)
{
	rig_emulator();
	ASSERT_EQ(0, backend.open(rig.gpu));
	backend.host_prepare(rig.gpu, &self->data);
	EXPECT_EQ(0, rig_copy(self->second, GM_UPLOAD, &self->memory, &self->data));
	EXPECT_EQ(1, rig_calls(GM_EMU_cuMemHostRegister_v2));
	backend.close(rig.gpu);
	EXPECT_EQ(1, rig_calls(GM_EMU_cuMemHostUnregister));
	EXPECT_EQ(0, rig_copy(self->second, GM_UPLOAD, &self->memory, &self->data));
	EXPECT_EQ(1, rig.emu->registrations);
	EXPECT_EQ(0, rig_calls(GM_EMU_cuMemHostAlloc));
}

static void *reopen(void *unused)
{
	backend.close(rig.gpu);
	ASSERT_EQ(0, backend.open(rig.gpu));
	return unused;
}

TEST_F(pair, a_thread_follows_a_context_that_another_replaced)
{
	struct gm_memory memory;
	pthread_t thread;
	uint64_t bytes, switches;

	ASSERT_EQ(0, backend.open(rig.gpu));
	ASSERT_EQ(0, backend.free_bytes(rig.gpu, &bytes));
	ASSERT_EQ(0, pthread_create(&thread, NULL, reopen, NULL));
	pthread_join(thread, NULL);

	switches = rig.emu ? rig_calls(GM_EMU_cuCtxSetCurrent) : 0;
	memory = rig_memory(rig.gpu, SIZE);
	EXPECT_EQ(0, rig_copy(rig.gpu, GM_UPLOAD, &memory, &self->data));
	if (rig.emu)
		EXPECT_EQ(switches + 1, rig_calls(GM_EMU_cuCtxSetCurrent));
	EXPECT_EQ(0, backend.release(rig.gpu, &memory));
	backend.close(rig.gpu);
}

static void *keep_copying(void *argument)
{
	FIXTURE_DATA(pair) *self = argument;

	for (unsigned int i = 0; !self->stop; i++) {
		struct gm_transfer piece = rig_transfer(i % 2 ? GM_UPLOAD : GM_SWAP_IN,
							&self->memory, &self->data, 0, 256 * KIB);

		ASSERT_EQ(0, rig_run(self->second, piece));
	}
	return NULL;
}

TEST_F(pair, one_opens_and_closes_while_the_other_copies)
{
	for (int round = 0; round < (th_on_gpu() ? 5 : 100); round++) {
		pthread_t thread;

		/* Hand the registration to the GPU that is about to close. */
		backend.host_forget(rig.gpu, &self->data);
		ASSERT_EQ(0, backend.open(rig.gpu));
		backend.host_prepare(rig.gpu, &self->data);
		self->stop = false;
		ASSERT_EQ(0, pthread_create(&thread, NULL, keep_copying, self));
		usleep(round * 10);
		backend.close(rig.gpu);
		self->stop = true;
		pthread_join(thread, NULL);
	}
}
