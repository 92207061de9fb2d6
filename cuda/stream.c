// SPDX-License-Identifier: Apache-2.0
/*
 * One copy on one stream: three driver calls from start to finish.
 *
 * A copy and the event behind it are queued under the stream's lock. With nothing between the two,
 * the event waits for no later copy, and what it reports is that copy's outcome.
 */
#include "cuda/internal.h"

void gm_stream_drain(struct gm_gpu *gpu, struct gm_stream *stream)
{
	CUresult code = CUDA_SUCCESS;

	gm_gpu_enter_to_undo(gpu);
	gm_mutex_lock(&stream->lock);
	if (gm_undo(gpu, cuStreamSynchronize, stream->handle))
		code = gpu->driver->cuCtxSynchronize();
	gm_mutex_unlock(&stream->lock);

	/* If the GPU cannot say whether it is still copying, none of its memory can be trusted. */
	if (code)
		gm_gpu_lose(gpu, "cuCtxSynchronize", code);
}

/* The copy may still be running, and the caller will reuse its memory: wait for the stream. */
static int abandon(struct gm_gpu *gpu, struct gm_stream *stream, int error)
{
	gm_stream_drain(gpu, stream);
	return gpu->lost ? -ENODEV : error;
}

static int make_event(struct gm_gpu *gpu, CUevent *event)
{
	CUevent made;
	int ret = gm_call(gpu, cuEventCreate, &made,
			  CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING);

	if (!ret)
		*event = made;
	return ret;
}

static int queue(struct gm_gpu *gpu, const struct gm_transfer *copy, CUstream stream)
{
	switch (copy->kind) {
	case GM_UPLOAD:
	case GM_SWAP_IN:
		return gm_call(gpu, cuMemcpyHtoDAsync_v2, copy->address, copy->data, copy->size,
			       stream);
	case GM_DOWNLOAD:
	case GM_SWAP_OUT:
		return gm_call(gpu, cuMemcpyDtoHAsync_v2, copy->data, copy->address, copy->size,
			       stream);
	case GM_ZERO:
		return gm_call(gpu, cuMemsetD8Async, copy->address, 0, copy->size, stream);
	case GM_MOVE:
		if (copy->source_gpu == gpu)
			return gm_call(gpu, cuMemcpyDtoDAsync_v2, copy->address, copy->source,
				       copy->size, stream);
		return gm_call(gpu, cuMemcpyPeerAsync, copy->address, gpu->context, copy->source,
			       copy->source_gpu->context, copy->size, stream);
	}
	return -EINVAL;
}

int gm_stream_copy(struct gm_gpu *gpu, struct gm_stream *stream, const struct gm_transfer *copy,
		   CUevent *event)
{
	int ret = *event ? 0 : make_event(gpu, event);
	bool queued;

	if (ret)
		return ret;
	gm_mutex_lock(&stream->lock);
	ret = queue(gpu, copy, stream->handle);
	queued = !ret;
	if (queued)
		ret = gm_call(gpu, cuEventRecord, *event, stream->handle);
	gm_mutex_unlock(&stream->lock);
	return ret && queued ? abandon(gpu, stream, ret) : ret;
}

static int poll_event(struct gm_gpu *gpu, CUevent event)
{
	CUresult code = gpu->driver->cuEventQuery(event);

	return code == CUDA_ERROR_NOT_READY ? -EAGAIN : gm_gpu_check(gpu, "cuEventQuery", code);
}

int gm_stream_await(struct gm_gpu *gpu, struct gm_stream *stream, CUevent event, bool wait)
{
	int ret = gm_gpu_enter(gpu);

	if (!ret)
		ret = wait ? gm_call(gpu, cuEventSynchronize, event) : poll_event(gpu, event);
	return ret && ret != -EAGAIN ? abandon(gpu, stream, ret) : ret;
}
