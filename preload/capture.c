// SPDX-License-Identifier: Apache-2.0
/*
 * The graph captures under way. Each ends with cuStreamEndCapture(), or with the stream that began
 * it, or with that stream's context.
 */
#include <stdlib.h>

#include "preload/heap.h"

/* @doomer is destroying it. It is marked first, since the driver reuses a destroyed handle. */
struct capture {
	CUstream stream;
	CUcontext context;
	pthread_t thread, doomer;
	bool doomed;
	LIST_ENTRY(capture) link;
};

static LIST_HEAD(, capture) captures;
/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
static struct CUstream_st *const per_thread = CU_STREAM_PER_THREAD;

static void end(void)
{
	gm_gate_end_capture();
	gm_free_postponed();
}

/* Without memory for its record, a capture can end only with cuStreamEndCapture(). */
CUresult gm_capture_begun(CUresult code, CUstream stream)
{
	struct capture *capture = code ? NULL : calloc(1, sizeof(*capture));

	if (capture) {
		/* Only the calls for per-thread streams accept NULL. */
		capture->stream = stream ?: per_thread;
		capture->thread = pthread_self();
		GM_REAL(cuStreamGetCtx, capture->stream, &capture->context);
		gm_lock();
		LIST_INSERT_HEAD(&captures, capture, link);
		gm_unlock();
	}
	gm_gate_leave();
	if (code)
		end();
	return code;
}

bool gm_capture_is_own(void)
{
	const struct capture *capture;

	LIST_FOREACH(capture, &captures, link)
		if (pthread_equal(capture->thread, pthread_self()))
			return true;
	return false;
}

static bool is_of(const struct capture *capture, CUstream stream)
{
	return capture->stream == stream &&
	       (stream != per_thread || pthread_equal(capture->thread, pthread_self()));
}

static void doom(CUstream stream, CUcontext context)
{
	struct capture *capture;

	gm_lock();
	LIST_FOREACH(capture, &captures, link) {
		if (is_of(capture, stream) || (context && capture->context == context)) {
			capture->doomed = true;
			capture->doomer = pthread_self();
		}
	}
	gm_unlock();
}

/* Forget the captures that this thread has doomed if they are @gone. Return: how many were. */
static unsigned int reap(bool gone)
{
	unsigned int count = 0;

	gm_lock();
	for (struct capture *capture = LIST_FIRST(&captures), *next; capture; capture = next) {
		next = LIST_NEXT(capture, link);
		if (!capture->doomed || !pthread_equal(capture->doomer, pthread_self()))
			continue;
		capture->doomed = false;
		if (gone) {
			LIST_REMOVE(capture, link);
			free(capture);
			count++;
		}
	}
	gm_unlock();
	return count;
}

void gm_capture_doom(CUcontext context)
{
	doom(NULL, context);
}

void gm_capture_settle(bool destroyed)
{
	for (unsigned int count = reap(destroyed); count; count--)
		end();
}

static CUresult destroy(CUresult (*real)(CUstream stream), CUstream stream)
{
	CUresult code;

	if (!real)
		return CUDA_ERROR_NOT_INITIALIZED;
	doom(stream, NULL);
	code = real(stream);
	gm_capture_settle(!code);
	return code;
}

CUresult cuStreamDestroy(CUstream stream)
{
	return destroy(gm_real()->cuStreamDestroy, stream);
}

CUresult cuStreamDestroy_v2(CUstream stream)
{
	return destroy(gm_real()->cuStreamDestroy_v2, stream);
}

static bool is_capturing(CUstream stream)
{
	CUstreamCaptureStatus status;

	return !GM_REAL(cuStreamIsCapturing, stream, &status) &&
	       status != CU_STREAM_CAPTURE_STATUS_NONE;
}

/* Only some of this call's errors end the capture, so ask the stream whether it has ended. */
CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
{
	const bool was = is_capturing(stream);
	CUresult code;
	bool ended;

	doom(stream, NULL);
	code = GM_REAL(cuStreamEndCapture, stream, graph);
	ended = !code || (was && !is_capturing(stream));
	reap(ended);
	if (ended)
		end();
	return code;
}

CUresult cuStreamEndCapture_ptsz(CUstream stream, CUgraph *graph)
{
	return cuStreamEndCapture(stream ?: per_thread, graph);
}
