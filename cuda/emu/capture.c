// SPDX-License-Identifier: Apache-2.0
/*
 * Stream capture, and the calls that it forbids. These matter because a library does not know of
 * its program's captures, and one forbidden call from any thread invalidates ("spoils") them.
 */
#include "cuda/emu/emu.h"

static __thread CUstreamCaptureMode thread_mode;

/* NVIDIA does not list its "potentially unsafe" calls, so take all that may wait for the GPU. */
static bool is_unsafe(enum gm_emu_call call)
{
	switch (call) {
	case GM_EMU_cuMemAlloc_v2:
	case GM_EMU_cuMemAllocPitch_v2:
	case GM_EMU_cuMemFree_v2:
	case GM_EMU_cuMemHostAlloc:
	case GM_EMU_cuMemFreeHost:
	case GM_EMU_cuMemHostRegister_v2:
	case GM_EMU_cuMemHostUnregister:
	case GM_EMU_cuMemUnmap:
	case GM_EMU_cuMemSetAccess:
	case GM_EMU_cuMemcpyHtoD_v2:
	case GM_EMU_cuMemcpyDtoH_v2:
	case GM_EMU_cuMemcpyDtoD_v2:
	case GM_EMU_cuMemcpy:
	case GM_EMU_cuStreamQuery:
	case GM_EMU_cuStreamSynchronize:
	case GM_EMU_cuEventQuery:
	case GM_EMU_cuEventSynchronize:
		return true;
	default:
		return false;
	}
}

static bool binds_thread(const struct emu_stream *stream, const void *unused)
{
	(void)unused;
	if (pthread_equal(stream->capture.thread, pthread_self()))
		return stream->capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
	return stream->capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
	       thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

static bool is_on(const struct emu_stream *stream, const void *device)
{
	return stream->device == device;
}

static bool blocks(const struct emu_stream *stream, const void *device)
{
	return stream->device == device && stream->blocking;
}

static bool is_same(const struct emu_stream *stream, const void *other)
{
	return stream == other;
}

/* Return: whether any capturing stream @matches. With @spoil, invalidate those captures. */
static bool find(bool (*matches)(const struct emu_stream *stream, const void *key), const void *key,
		 bool spoil)
{
	struct emu_stream *stream;
	bool found = false;

	if (!emu.captures)
		return false;
	LIST_FOREACH(stream, &emu.streams, link) {
		if (!stream->capture.status || !matches(stream, key))
			continue;
		found = true;
		if (spoil)
			stream->capture.status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
	}
	return found;
}

CUresult emu_capture_admit(enum gm_emu_call call)
{
	if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED || !is_unsafe(call) ||
	    !find(binds_thread, NULL, true))
		return CUDA_SUCCESS;
	return emu_refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
			  "an unsafe call during a capture needs the relaxed mode");
}

CUresult emu_capture_check_device(const struct emu_device *device)
{
	if (!find(is_on, device, true))
		return CUDA_SUCCESS;
	return emu_refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
			  "a context is waited for during a capture");
}

CUresult emu_capture_check_stream(struct emu_stream *stream, CUresult code)
{
	return find(is_same, stream, true) ? emu_refuse(code, "captured work is waited for") :
					     CUDA_SUCCESS;
}

CUresult emu_capture_check_legacy(const struct emu_device *device)
{
	if (!find(blocks, device, true))
		return CUDA_SUCCESS;
	return emu_refuse(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
			  "the legacy stream is used while a blocking stream captures");
}

bool emu_capture_end(struct emu_stream *stream)
{
	CUstreamCaptureStatus status = stream->capture.status;

	emu.captures -= status != CU_STREAM_CAPTURE_STATUS_NONE;
	stream->capture.status = CU_STREAM_CAPTURE_STATUS_NONE;
	if (stream->capture.owns_graph)
		emu_graph_destroy(stream->capture.graph);
	stream->capture.owns_graph = false;
	return status == CU_STREAM_CAPTURE_STATUS_INVALIDATED;
}

static CUresult begin(CUstream handle, CUgraph graph, CUstreamCaptureMode mode)
{
	struct emu_stream *stream;
	CUresult err = emu_stream_find(handle, &stream);

	if (err)
		return err;
	if (mode > CU_STREAM_CAPTURE_MODE_RELAXED)
		return emu_invalid("there is no such capture mode");
	if (emu_stream_is_legacy(handle))
		return emu_refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
				  "the default stream cannot capture");
	if (stream->capture.status)
		return emu_refuse(CUDA_ERROR_ILLEGAL_STATE, "the stream captures already");
	stream->capture.graph = (uintptr_t)graph;
	err = graph ? CUDA_SUCCESS : emu_graph_create(&stream->capture.graph);
	if (err)
		return err;
	stream->capture.owns_graph = !graph;
	stream->capture.status = CU_STREAM_CAPTURE_STATUS_ACTIVE;
	stream->capture.mode = mode;
	stream->capture.thread = pthread_self();
	emu.captures++;
	return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode)
{
	EMU_ENTER(cuStreamBeginCapture_v2);
	return begin(stream, NULL, mode);
}

CUresult cuStreamBeginCapture_v2_ptsz(CUstream stream, CUstreamCaptureMode mode)
{
	EMU_ENTER(cuStreamBeginCapture_v2_ptsz);
	return begin(emu_stream_of_thread(stream), NULL, mode);
}

static CUresult begin_in(CUstream stream, CUgraph graph, const CUgraphNode *after,
			 const CUgraphEdgeData *edges, size_t count, CUstreamCaptureMode mode)
{
	if (!emu_id_find(EMU_ID_GRAPH, (uintptr_t)graph) || after || edges || count)
		return emu_invalid("a capture needs a graph, and can only add to its end");
	return begin(stream, graph, mode);
}

CUresult cuStreamBeginCaptureToGraph(CUstream stream, CUgraph graph, const CUgraphNode *after,
				     const CUgraphEdgeData *edges, size_t count,
				     CUstreamCaptureMode mode)
{
	EMU_ENTER(cuStreamBeginCaptureToGraph);
	return begin_in(stream, graph, after, edges, count, mode);
}

CUresult cuStreamBeginCaptureToGraph_ptsz(CUstream stream, CUgraph graph, const CUgraphNode *after,
					  const CUgraphEdgeData *edges, size_t count,
					  CUstreamCaptureMode mode)
{
	EMU_ENTER(cuStreamBeginCaptureToGraph_ptsz);
	return begin_in(emu_stream_of_thread(stream), graph, after, edges, count, mode);
}

static CUresult end(CUstream handle, CUgraph *graph)
{
	struct emu_stream *stream;
	CUresult err = emu_stream_find(handle, &stream);

	if (err)
		return err;
	if (!stream->capture.status)
		return emu_refuse(CUDA_ERROR_ILLEGAL_STATE, "the stream does not capture");
	if (stream->capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
	    !pthread_equal(stream->capture.thread, pthread_self()))
		return emu_refuse(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
				  "only a relaxed capture can be ended by another thread");
	if (graph && stream->capture.status == CU_STREAM_CAPTURE_STATUS_ACTIVE) {
		*graph = (CUgraph)emu_pointer(stream->capture.graph);
		stream->capture.owns_graph = false;
	} else if (graph) {
		*graph = NULL;
	}
	return emu_capture_end(stream) ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph)
{
	EMU_ENTER(cuStreamEndCapture);
	return end(stream, graph);
}

CUresult cuStreamEndCapture_ptsz(CUstream stream, CUgraph *graph)
{
	EMU_ENTER(cuStreamEndCapture_ptsz);
	return end(emu_stream_of_thread(stream), graph);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status)
{
	EMU_ENTER(cuStreamIsCapturing);
	struct emu_stream *found;
	CUresult err = emu_stream_find(stream, &found);

	if (err)
		return err;
	if (!status)
		return emu_invalid("a result pointer is NULL");
	/* This query does not invalidate a capture. */
	if (emu_stream_is_legacy(stream) && find(blocks, found->device, false))
		return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
	*status = found->capture.status;
	return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
	EMU_ENTER(cuThreadExchangeStreamCaptureMode);
	const CUstreamCaptureMode before = thread_mode;

	if (!mode || *mode > CU_STREAM_CAPTURE_MODE_RELAXED)
		return emu_invalid("there is no such capture mode");
	thread_mode = *mode;
	*mode = before;
	return CUDA_SUCCESS;
}
