// SPDX-License-Identifier: Apache-2.0
/* Copies, and the order and time in which streams do them. */
#include <pthread.h>

#include "tests/emu/rig.h"

BOTH_MODES(stream)

static uint64_t copied(enum gm_emu_direction direction)
{
	return ctl->devices[0].copied[direction];
}

/* One reservation of @count handles. */
static CUdeviceptr map_side_by_side(size_t size, size_t count)
{
	CUdeviceptr address = rig_reserve(count * size);

	for (size_t i = 0; i < count; i++)
		OK(cuMemMap(address + i * size, size, 0, rig_create(0, size), 0));
	OK(rig_grant(address, count * size, 0, READ_WRITE));
	return address;
}

TEST_F(stream, matches_a_plain_array)
{
	const size_t half = 3 * MIB;
	unsigned char *model = rig_pages(2 * half, 0), *source, *seen;
	CUdeviceptr address;
	uint64_t seed = 1;
	CUstream stream;

	rig_set("GRANULARITY", "1048576");
	rig_start();
	address = map_side_by_side(MIB, 6);
	stream = rig_stream();
	source = rig_pinned(half, 0);
	seen = rig_pinned(2 * half, 1);
	for (size_t i = 0; i < half; i += 61)
		source[i] = th_random(&seed);
	OK(cuMemsetD8Async(address, 0, 2 * half, stream));
	for (int step = 0; step < 300; step++) {
		size_t size = th_random(&seed) % half >> th_random(&seed) % 12;
		size_t low = th_random(&seed) % (half - size);
		size_t high = half + th_random(&seed) % (half - size);
		size_t to = step % 2 ? low : high, from = low + high - to;

		if (step % 3 == 0) {
			OK(cuMemcpyHtoDAsync_v2(address + to, source + low, size, stream));
			memcpy(model + to, source + low, size);
		} else if (step % 3 == 1) {
			OK(cuMemcpyDtoDAsync_v2(address + to, address + from, size, stream));
			memcpy(model + to, model + from, size);
		} else {
			OK(cuMemsetD8Async(address + to, step % 4, size, stream));
			memset(model + to, step % 4, size);
		}
	}
	OK(cuMemcpyDtoHAsync_v2(seen, address, 2 * half, stream));
	OK(cuStreamSynchronize(stream));
	EXPECT_MEMEQ(model, seen, 2 * half);
}

TEST_F(stream, copy_rules)
{
	CUdeviceptr address, pair[2];

	rig_start();
	address = map_side_by_side(GRANULE, 3);
	INVALID(cuMemcpyDtoD_v2(address, address + KIB, 2 * KIB));
	INVALID(cuMemsetD8_v2(address + 1, 0, SIZE_MAX));
	INVALID(cuMemcpyHtoD_v2(address, NULL, 1));
	INVALID(cuMemcpyHtoD_v2((uintptr_t)pair, pair, 1));
	OK(cuMemcpyHtoD_v2(0, NULL, 0));
	if (variant->strict)
		INVALID(cuMemcpyHtoD_v2(address, rig_pointer(address + MIB), 1));
	OK(cuMemUnmap(address + GRANULE, GRANULE));
	INVALID(cuMemsetD8_v2(address, 0, 3 * GRANULE));

	address = rig_reserve(2 * GRANULE);
	OK(cuMemAddressFree(address, 2 * GRANULE));
	for (int i = 0; i < 2; i++) {
		OK(cuMemAddressReserve(&pair[i], GRANULE, 0, address + i * GRANULE, 0));
		ASSERT_EQ(address + i * GRANULE, pair[i]);
	}
	for (int i = 0; i < 2; i++) {
		OK(cuMemMap(pair[i], GRANULE, 0, rig_create(0, GRANULE), 0));
		OK(rig_grant(pair[i], GRANULE, 0, READ_WRITE));
	}
	INVALID(cuMemsetD8_v2(pair[1] - 1, 0, 2));
}

TEST_F(stream, peers_need_their_own_grant)
{
	CUcontext near = rig_start(), far = rig_enter(1);
	CUdeviceptr source = rig_memory(GRANULE), target = rig_reserve(GRANULE);
	CUstream stream = rig_stream();

	OK(cuMemMap(target, GRANULE, 0, rig_create(1, GRANULE), 0));
	OK(rig_grant(target, GRANULE, 1, READ_WRITE));
	OK(cuCtxSetCurrent(near));
	OK(cuMemsetD8_v2(source, 3, MIB));
	OK(cuCtxSynchronize());
	REFUSED(CUDA_ERROR_INVALID_HANDLE, cuEventRecord(rig_record(NULL), stream));
	OK(cuCtxSetCurrent(far));
	INVALID(cuMemcpyPeerAsync(target, far, source, near, MIB, stream));
	OK(rig_grant(source, GRANULE, 1, READ_ONLY));
	INVALID(cuMemcpyPeerAsync(target, near, source, far, MIB, stream));
	OK(cuMemcpyPeerAsync(target, far, source, near, MIB, stream));
	OK(cuStreamSynchronize(stream));
	EXPECT_EQ(3, rig_peek(target + MIB - 1));
	EXPECT_EQ(MIB, ctl->devices[1].copied[GM_EMU_PEER]);
}

TEST(fast_copies_need_no_waiting)
{
	CUdeviceptr address;
	CUstream stream;

	rig_load(false);
	rig_start();
	address = rig_memory(GRANULE);
	stream = rig_stream();
	OK(cuMemcpyHtoDAsync_v2(address, rig_pinned(4 * KIB, 1), 4 * KIB, stream));
	EXPECT_EQ(1, *rig_pointer(address));
	OK(cuMemcpyHtoDAsync_v2(address, rig_pinned(MIB, 2), MIB, stream));
	while (copied(GM_EMU_UPLOAD) < MIB)
		usleep(100);
	EXPECT_EQ(2, *rig_pointer(address));
}

TEST(strict_copies_run_as_late_as_they_may)
{
	unsigned char *host;
	CUdeviceptr address;
	CUstream stream;
	CUevent event;

	rig_load(true);
	rig_start();
	address = rig_memory(GRANULE);
	stream = rig_stream();
	host = rig_pinned(1, 1);
	OK(cuMemcpyHtoDAsync_v2(address, host, 1, stream));
	event = rig_record(stream);
	OK(cuMemsetD8Async(address + 1, 0, 1, stream));
	EXPECT_EQ(CUDA_ERROR_NOT_READY, cuEventQuery(event));
	*host = 2;
	OK(cuEventQuery(event));
	EXPECT_EQ(2, rig_peek(address));
	EXPECT_EQ(0, copied(GM_EMU_FILL));
	EXPECT_EQ(CUDA_ERROR_NOT_READY, cuStreamQuery(stream));
	OK(cuStreamQuery(stream));
	EXPECT_EQ(1, copied(GM_EMU_FILL));
}

TEST(blocking_calls_may_return_early)
{
	CUdeviceptr address;
	char byte = 1;

	rig_load(true);
	rig_start();
	address = rig_memory(GRANULE);
	OK(cuMemsetD8_v2(address, 0, 1));
	OK(cuMemcpyHtoD_v2(address, &byte, 1));
	OK(cuMemcpyDtoD_v2(address + 1, address, 1));
	byte = 2;
	OK(cuStreamSynchronize(rig_stream()));
	EXPECT_EQ(0, copied(GM_EMU_FILL) + copied(GM_EMU_UPLOAD) + copied(GM_EMU_LOCAL));
	EXPECT_EQ(1, rig_peek(address + 1));
}

TEST(only_portable_memory_is_pinned_everywhere)
{
	unsigned char *host = rig_pages(KIB, 0);
	CUdeviceptr address;

	rig_load(true);
	OK(cuInit(0));
	rig_enter(1);
	OK(cuMemHostRegister_v2(host, KIB, 0));
	rig_enter(0);
	address = rig_memory(GRANULE);
	OK(cuMemcpyDtoHAsync_v2(host, address, KIB, rig_stream()));
	EXPECT_EQ(KIB, copied(GM_EMU_DOWNLOAD));
}

/* Fill with 1 and then, on another stream, with 2; wait in that order. */
static int last_of_two_fills(bool ordered)
{
	CUstream first = rig_stream(), second = rig_stream();
	CUdeviceptr address = rig_memory(GRANULE);

	OK(cuMemsetD8Async(address, 1, KIB, first));
	if (ordered)
		OK(cuStreamWaitEvent(second, rig_record(first), 0));
	OK(cuMemsetD8Async(address, 2, KIB, second));
	OK(cuStreamSynchronize(first));
	OK(cuStreamSynchronize(second));
	return rig_peek(address);
}

TEST(unordered_work_is_reordered)
{
	rig_load(true);
	rig_start();
	EXPECT_EQ(1, last_of_two_fills(false));
	EXPECT_EQ(2, last_of_two_fills(true));
}

TEST_F(stream, events_order_streams)
{
	CUstream first, second;
	CUdeviceptr address;
	CUevent event, done;
	sem_t *gate;

	rig_start();
	address = rig_memory(GRANULE);
	first = rig_stream();
	second = rig_stream();
	OK(cuEventCreate(&event, CU_EVENT_BLOCKING_SYNC));
	OK(cuEventQuery(event));
	OK(cuEventSynchronize(event));
	gate = rig_hold(first);
	OK(cuMemsetD8Async(address, 4, 1, first));
	OK(cuEventRecord(event, first));
	OK(cuStreamWaitEvent(second, event, 0));
	OK(cuEventDestroy_v2(event));
	OK(cuStreamDestroy_v2(first));
	OK(cuMemcpyDtoDAsync_v2(address + 1, address, 1, second));
	done = rig_record(second);
	for (int poll = 0; poll < 3; poll++)
		EXPECT_EQ(CUDA_ERROR_NOT_READY, cuEventQuery(done));
	sem_post(gate);
	OK(cuEventSynchronize(done));
	EXPECT_EQ(4, rig_peek(address + 1));
	REFUSED(CUDA_ERROR_INVALID_HANDLE, cuEventRecord(event, second));
	REFUSED(CUDA_ERROR_INVALID_HANDLE, cuStreamSynchronize(first));
	REFUSED(CUDA_ERROR_INVALID_HANDLE, cuStreamSynchronize((CUstream)done));
	REFUSED(CUDA_ERROR_INVALID_HANDLE, cuStreamDestroy_v2(NULL));
}

TEST_F(stream, legacy_stream_orders_blocking_ones)
{
	CUcontext context = rig_start(), owner;
	CUdeviceptr address = rig_memory(GRANULE);
	sem_t *gate = rig_hold(NULL);
	CUstream stream;

	OK(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
	OK(cuStreamGetCtx(stream, &owner));
	EXPECT_EQ(context, owner);
	OK(cuMemsetD8Async(address, 1, 2, CU_STREAM_LEGACY));
	OK(cuMemsetD8Async(address, 2, 1, stream));
	OK(cuStreamSynchronize(rig_stream()));
	EXPECT_EQ(0, copied(GM_EMU_FILL));
	sem_post(gate);
	while (cuStreamQuery(NULL) == CUDA_ERROR_NOT_READY)
		usleep(100);
	EXPECT_EQ(3, copied(GM_EMU_FILL));
	EXPECT_EQ(2, rig_peek(address));
}

static void check_in(void *done)
{
	EXPECT_EQ(KIB, copied(GM_EMU_FILL));
	REFUSED(CUDA_ERROR_NOT_PERMITTED, cuCtxSynchronize());
	sem_post(done);
}

TEST_F(stream, host_functions_run_unasked)
{
	static sem_t done;
	CUstream stream;

	rig_start();
	stream = rig_stream();
	OK(sem_init(&done, 0, 0));
	OK(cuMemsetD8Async(rig_memory(GRANULE), 1, KIB, stream));
	OK(cuLaunchHostFunc(stream, check_in, &done));
	OK(cuStreamDestroy_v2(stream));
	OK(sem_wait(&done));
}

static void never_called(void *unused)
{
	EXPECT_TRUE(unused) TH_LOG("a host function ran after an error");
}

static void expect_fault(CUstream stream, sem_t *gate)
{
	OK(cuLaunchHostFunc(stream, never_called, NULL));
	sem_post(gate);
	EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, cuStreamSynchronize(stream));
	EXPECT_EQ(CUDA_ERROR_ILLEGAL_ADDRESS, cuCtxSynchronize());
	OK(cuDevicePrimaryCtxRelease_v2(0));
	EXPECT_EQ(1, atomic_exchange(&ctl->violations, 0));
	EXPECT_EQ(0, copied(GM_EMU_UPLOAD));
}

TEST_F(stream, unmap_does_not_wait)
{
	CUdeviceptr address;
	CUstream stream;
	sem_t *gate;

	rig_start();
	address = rig_memory(GRANULE);
	stream = rig_stream();
	gate = rig_hold(stream);
	OK(cuMemcpyHtoDAsync_v2(address, rig_pinned(KIB, 0), KIB, stream));
	OK(cuMemUnmap(address, GRANULE));
	OK(cuMemMap(address, GRANULE, 0, rig_create(0, GRANULE), 0));
	OK(rig_grant(address, GRANULE, 0, READ_WRITE));
	expect_fault(stream, gate);
}

TEST_F(stream, unregister_does_not_wait)
{
	unsigned char *host;
	CUstream stream;
	sem_t *gate;

	rig_start();
	host = rig_pinned(KIB, 0);
	stream = rig_stream();
	gate = rig_hold(stream);
	OK(cuMemcpyHtoDAsync_v2(rig_memory(GRANULE), host, KIB, stream));
	OK(cuMemHostUnregister(host));
	OK(munmap(host, KIB));
	expect_fault(stream, gate);
}

#define SLICE (256 * KIB)

static CUstream shared_stream;
static CUdeviceptr contested;

/* Round trips through its own memory, beside writes to memory that every thread writes. */
static void *churn(void *number)
{
	uint64_t seed = (uintptr_t)number;
	unsigned char *in, *out;
	CUstream own;

	rig_enter(0);
	own = rig_stream();
	in = rig_pinned(SLICE, 0);
	out = rig_pinned(SLICE, 0);
	for (int round = 0; round < 40; round++) {
		CUdeviceptr address = rig_memory(GRANULE);
		size_t size = 1 + th_random(&seed) % SLICE;
		CUevent event;

		memset(in, (int)th_random(&seed), size);
		OK(cuMemcpyHtoDAsync_v2(contested, in, size, own));
		OK(cuMemcpyHtoDAsync_v2(address, in, size, shared_stream));
		event = rig_record(shared_stream);
		OK(cuStreamWaitEvent(own, event, 0));
		OK(cuMemcpyDtoHAsync_v2(out, address, size, own));
		OK(cuEventRecord(event, own));
		while (round % 2 && cuEventQuery(event) == CUDA_ERROR_NOT_READY)
			usleep(50);
		OK(cuEventSynchronize(event));
		ASSERT_MEMEQ(in, out, size);
		OK(cuEventDestroy_v2(event));
		OK(cuMemUnmap(address, GRANULE));
		OK(cuMemAddressFree(address, GRANULE));
	}
	return NULL;
}

TEST_F(stream, many_threads)
{
	pthread_t threads[4];

	rig_start();
	shared_stream = rig_stream();
	contested = rig_memory(GRANULE);
	for (uintptr_t i = 0; i < 4; i++)
		OK(pthread_create(&threads[i], NULL, churn, (void *)(i + 1)));
	for (int i = 0; i < 4; i++)
		OK(pthread_join(threads[i], NULL));
	EXPECT_EQ(GRANULE, ctl->devices[0].bytes);
}

TEST_HARNESS_MAIN
