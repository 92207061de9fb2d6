// SPDX-License-Identifier: Apache-2.0
/* Which calls a graph capture forbids. NVIDIA's documentation does not list them. */
#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "tests/cuda/probe.h"

#define SIZE (2 * MIB)
#define FD_TYPE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

/* What a call works on. It is made before the capture, and has nothing to do with it. */
static struct {
	CUmemGenericAllocationHandle handle, other;
	CUdeviceptr address, spare, scratch;
	void *host;
	CUstream stream;
	CUevent event;
	size_t bytes;
	int fd;
} on;

static void nothing(void)
{
}

static void with_handle(void)
{
	on.handle = create(SIZE);
}

static void with_reservation(void)
{
	with_handle();
	on.address = reserve(SIZE);
}

static void with_mapping(void)
{
	with_handle();
	on.address = map(on.handle, SIZE);
}

static void with_export(void)
{
	on.fd = export(create(SIZE));
}

static void with_allocation(void)
{
	MUST(cuMemAlloc_v2, &on.address, SIZE);
}

static void with_host(void)
{
	on.host = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

static void with_registration(void)
{
	with_host();
	MUST(cuMemHostRegister_v2, on.host, SIZE, 0);
}

static void with_pinned(void)
{
	MUST(cuMemHostAlloc, &on.host, SIZE, 0);
}

static void with_stream(void)
{
	MUST(cuStreamCreate, &on.stream, CU_STREAM_NON_BLOCKING);
	MUST(cuEventCreate, &on.event, CU_EVENT_DISABLE_TIMING);
	MUST(cuEventRecord, on.event, on.stream);
}

static const CUmemAllocationProp plain = { .type = CU_MEM_ALLOCATION_TYPE_PINNED,
					   .location = { CU_MEM_LOCATION_TYPE_DEVICE, 0 } };
static const CUmemAccessDesc readable = { { CU_MEM_LOCATION_TYPE_DEVICE, 0 },
					  CU_MEM_ACCESS_FLAGS_PROT_READ };

/* X(function, what prepares for it, its arguments) */
#define CALLS(X)                                                                      \
	X(cuMemAlloc_v2, nothing, (&on.address, SIZE))                                \
	X(cuMemFree_v2, with_allocation, (on.address))                                \
	X(cuMemGetInfo_v2, nothing, (&on.bytes, &on.bytes))                           \
	X(cuMemHostAlloc, nothing, (&on.host, SIZE, 0))                               \
	X(cuMemFreeHost, with_pinned, (on.host))                                      \
	X(cuMemHostRegister_v2, with_host, (on.host, SIZE, 0))                        \
	X(cuMemHostUnregister, with_registration, (on.host))                          \
	X(cuMemCreate, nothing, (&on.handle, SIZE, &plain, 0))                        \
	X(cuMemRelease, with_handle, (on.handle))                                     \
	X(cuMemExportToShareableHandle, with_handle, (&on.fd, on.handle, FD_TYPE, 0)) \
	X(cuMemImportFromShareableHandle, with_export,                                \
	  (&on.other, (void *)(intptr_t)on.fd, FD_TYPE))                              \
	X(cuMemAddressReserve, nothing, (&on.address, SIZE, 0, 0, 0))                 \
	X(cuMemAddressFree, with_reservation, (on.address, SIZE))                     \
	X(cuMemMap, with_reservation, (on.address, SIZE, 0, on.handle, 0))            \
	X(cuMemSetAccess, with_mapping, (on.address, SIZE, &readable, 1))             \
	X(cuMemUnmap, with_mapping, (on.address, SIZE))                               \
	X(cuMemcpyHtoD_v2, nothing, (on.scratch, &on.bytes, 1))                       \
	X(cuMemcpyDtoH_v2, nothing, (&on.bytes, on.scratch, 1))                       \
	X(cuMemcpyDtoD_v2, nothing, (on.scratch, on.spare, 1))                        \
	X(cuMemsetD8_v2, nothing, (on.scratch, 0, 1))                                 \
	X(cuMemcpyDtoHAsync_v2, with_stream, (&on.bytes, on.scratch, 1, on.stream))   \
	X(cuStreamCreate, nothing, (&on.stream, CU_STREAM_NON_BLOCKING))              \
	X(cuStreamDestroy_v2, with_stream, (on.stream))                               \
	X(cuStreamQuery, with_stream, (on.stream))                                    \
	X(cuStreamSynchronize, with_stream, (on.stream))                              \
	X(cuEventRecord, with_stream, (on.event, on.stream))                          \
	X(cuEventQuery, with_stream, (on.event))                                      \
	X(cuEventSynchronize, with_stream, (on.event))                                \
	X(cuCtxSynchronize, nothing, ())

#define DEFINE(name, prepare, arguments)  \
	static CUresult try_##name(void)  \
	{                                 \
		return cu.name arguments; \
	}
CALLS(DEFINE)

static const struct call {
	const char *name;
	void (*prepare)(void);
	CUresult (*make)(void);
} calls[] = {
#define ENTRY(name, prepare, arguments) { #name, prepare, try_##name },
	CALLS(ENTRY)
};

enum caller {
	CAPTURING_THREAD,
	OTHER_THREAD,
	RELAXED_THREAD,
	CALLERS
};

struct trial {
	const struct call *call;
	enum caller caller;
	CUresult code;
};

static void *call_from_thread(void *data)
{
	CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
	struct trial *trial = data;

	MUST(cuCtxSetCurrent, context);
	if (trial->caller == RELAXED_THREAD)
		MUST(cuThreadExchangeStreamCaptureMode, &mode);
	trial->code = trial->call->make();
	return NULL;
}

static void run_trial(CUstream capturing, struct trial trial)
{
	pthread_t thread;
	CUgraph graph;

	trial.call->prepare();
	MUST(cuCtxSynchronize);
	MUST(cuStreamBeginCapture_v2, capturing, CU_STREAM_CAPTURE_MODE_GLOBAL);
	if (trial.caller == CAPTURING_THREAD)
		trial.code = trial.call->make();
	else if (pthread_create(&thread, NULL, call_from_thread, &trial) ||
		 pthread_join(thread, NULL))
		errx(EXIT_FAILURE, "no thread");
	printf(" %4d%s", trial.code, cu.cuStreamEndCapture(capturing, &graph) ? "!" : " ");
}

static void captures(void)
{
	CUstream capturing;

	enter();
	MUST(cuMemAlloc_v2, &on.scratch, SIZE);
	MUST(cuMemAlloc_v2, &on.spare, SIZE);
	MUST(cuStreamCreate, &capturing, CU_STREAM_NON_BLOCKING);
	say("during a global capture on a non-blocking stream: each call's code in the capturing thread,");
	say("in another thread, and in another that is in relaxed mode; ! means that it spoils the capture");
	for (size_t i = 0; i < sizeof(calls) / sizeof(*calls); i++) {
		printf("#   %-32s", calls[i].name);
		for (enum caller caller = 0; caller < CALLERS; caller++)
			run_trial(capturing, (struct trial){ &calls[i], caller, 0 });
		putchar('\n');
	}
}

int ask_captures(void)
{
	return ask(captures);
}
