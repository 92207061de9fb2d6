// SPDX-License-Identifier: Apache-2.0
/* What a stream capture forbids, and to whom. */
#include <pthread.h>

#include "tests/emu/rig.h"

#define GLOBAL CU_STREAM_CAPTURE_MODE_GLOBAL
#define LOCAL CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
#define RELAXED CU_STREAM_CAPTURE_MODE_RELAXED
#define UNSUPPORTED CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
#define SPOILED CUDA_ERROR_STREAM_CAPTURE_INVALIDATED

BOTH_MODES(capture)

static CUstream capturing(CUstreamCaptureMode mode)
{
	CUstream stream = rig_stream();

	OK(cuStreamBeginCapture_v2(stream, mode));
	return stream;
}

static CUresult end(CUstream stream)
{
	return cuStreamEndCapture(stream, &(CUgraph){ NULL });
}

TEST_F(capture, captured_work_does_not_run)
{
	CUstreamCaptureStatus status;
	CUdeviceptr memory;
	CUstream stream;

	rig_start();
	memory = rig_memory(GRANULE);
	OK(cuMemsetD8_v2(memory, 1, 1));
	stream = capturing(GLOBAL);
	OK(cuMemsetD8Async(memory, 2, 1, stream));
	OK(cuStreamIsCapturing(stream, &status));
	EXPECT_EQ(CU_STREAM_CAPTURE_STATUS_ACTIVE, status);
	REFUSED(CUDA_ERROR_ILLEGAL_STATE, cuStreamBeginCapture_v2(stream, GLOBAL));
	INVALID(cuMemFreeAsync(memory, stream));
	OK(end(stream));
	REFUSED(CUDA_ERROR_ILLEGAL_STATE, end(stream));
	REFUSED(UNSUPPORTED, cuStreamBeginCapture_v2(NULL, GLOBAL));
	OK(cuCtxSynchronize());
	EXPECT_EQ(1, rig_peek(memory));
}

TEST_F(capture, no_mode_allows_a_wait_for_it)
{
	CUstream stream;
	CUevent event;

	rig_start();
	stream = capturing(RELAXED);
	REFUSED(UNSUPPORTED, cuCtxSynchronize());
	EXPECT_EQ(SPOILED, cuMemsetD8Async(rig_memory(GRANULE), 0, 1, stream));
	EXPECT_EQ(SPOILED, end(stream));

	stream = capturing(RELAXED);
	REFUSED(UNSUPPORTED, cuStreamQuery(stream));
	EXPECT_EQ(SPOILED, end(stream));

	stream = capturing(RELAXED);
	event = rig_record(stream);
	REFUSED(CUDA_ERROR_CAPTURED_EVENT, cuEventQuery(event));
	EXPECT_EQ(SPOILED, end(stream));
	REFUSED(CUDA_ERROR_CAPTURED_EVENT, cuEventSynchronize(event));

	stream = capturing(RELAXED);
	rig_enter(1);
	OK(cuCtxSynchronize());
	OK(end(stream));
}

struct query {
	CUevent event;
	CUstreamCaptureMode mode;
	CUresult result;
};

static void *ask(void *data)
{
	struct query *query = data;
	CUstreamCaptureMode mode = query->mode;

	OK(cuThreadExchangeStreamCaptureMode(&mode));
	query->result = cuEventQuery(query->event);
	OK(cuThreadExchangeStreamCaptureMode(&mode));
	EXPECT_EQ(query->mode, mode);
	return NULL;
}

TEST_F(capture, the_modes_decide_who_may_make_unsafe_calls)
{
	static const struct {
		CUstreamCaptureMode capture, caller;
		bool other_thread, refused;
	} cases[] = {
		{ GLOBAL, GLOBAL, false, true },   { GLOBAL, GLOBAL, true, true },
		{ GLOBAL, LOCAL, false, true },	   { GLOBAL, LOCAL, true, false },
		{ GLOBAL, RELAXED, false, false }, { GLOBAL, RELAXED, true, false },
		{ LOCAL, GLOBAL, false, true },	   { LOCAL, GLOBAL, true, false },
		{ RELAXED, GLOBAL, false, false }, { RELAXED, GLOBAL, true, false },
	};
	CUevent event;

	rig_start();
	event = rig_record(NULL);
	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
		struct query query = { .event = event, .mode = cases[i].caller };
		CUstream stream = capturing(cases[i].capture);
		pthread_t thread;

		if (cases[i].other_thread)
			OK(pthread_create(&thread, NULL, ask, &query) ?:
									pthread_join(thread, NULL));
		else
			ask(&query);
		EXPECT_EQ(cases[i].refused ? UNSUPPORTED : 0, query.result) TH_LOG("case %zu", i);
		EXPECT_EQ(cases[i].refused ? SPOILED : 0, end(stream));
		EXPECT_EQ(cases[i].refused, atomic_exchange(&ctl->violations, 0));
	}
}

TEST_F(capture, a_blocking_stream_takes_the_legacy_stream_with_it)
{
	CUstreamCaptureStatus status;
	CUstream stream;
	CUevent event;

	rig_start();
	event = rig_record(NULL);
	OK(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
	OK(cuStreamBeginCapture_v2(stream, RELAXED));
	EXPECT_EQ(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, cuStreamIsCapturing(NULL, &status));
	OK(cuEventRecord(event, CU_STREAM_PER_THREAD));
	OK(end(stream));

	OK(cuStreamBeginCapture_v2(stream, RELAXED));
	REFUSED(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, cuEventRecord(event, NULL));
	OK(cuStreamDestroy_v2(stream));
	OK(cuEventRecord(event, NULL));
}

TEST_HARNESS_MAIN
