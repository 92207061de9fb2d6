// SPDX-License-Identifier: Apache-2.0
/*
 * Starting a copy, and waiting for it through its fence. File I/O, moves and zeroing go straight
 * onto a stream. Swaps, and copies with memory that cannot be pinned, go to a pump (pump.c).
 */
#include <stdlib.h>

#include "cuda/internal.h"

static struct gm_fence *take_fence(struct gm_gpu *gpu)
{
	struct gm_fence *fence;

	gm_mutex_lock(&gpu->pool_lock);
	fence = TAILQ_FIRST(&gpu->pool);
	if (fence)
		TAILQ_REMOVE(&gpu->pool, fence, link);
	gm_mutex_unlock(&gpu->pool_lock);
	if (fence)
		return fence;

	fence = calloc(1, sizeof(*fence));
	if (fence)
		sem_init(&fence->finished, 0, 0);
	return fence;
}

static void return_fence(struct gm_gpu *gpu, struct gm_fence *fence)
{
	gm_mutex_lock(&gpu->pool_lock);
	TAILQ_INSERT_HEAD(&gpu->pool, fence, link);
	gm_mutex_unlock(&gpu->pool_lock);
}

void gm_copy_free_pool(struct gm_gpu *gpu)
{
	struct gm_fence *fence, *next;

	for (fence = TAILQ_FIRST(&gpu->pool); fence; fence = next) {
		next = TAILQ_NEXT(fence, link);
		if (fence->event)
			gm_undo(gpu, cuEventDestroy_v2, fence->event);
		sem_destroy(&fence->finished);
		free(fence);
	}
	TAILQ_INIT(&gpu->pool);
}

static int start_on(struct gm_gpu *gpu, unsigned int stream, const struct gm_transfer *transfer,
		    struct gm_fence *fence)
{
	fence->route = GM_ROUTE_STREAM;
	fence->stream = &gpu->streams[stream];
	return gm_stream_copy(gpu, fence->stream, transfer, &fence->event);
}

static unsigned int next_io_stream(struct gm_gpu *gpu, enum gm_direction direction)
{
	unsigned int lanes = gpu->cuda->copy_streams;
	unsigned int lane = lanes > 1 ? gpu->next_lane[direction]++ % lanes : 0;

	return GM_STREAM_IO + GM_DIRECTIONS * lane + direction;
}

/* Register the later parts while the pump copies the first. It waits if it catches up. */
static void pin_later_parts(struct gm_gpu *gpu, const struct gm_transfer *transfer)
{
	const char *data = transfer->data, *end = data + transfer->size;

	while ((data += gm_host_part_left(transfer->host, data)) < end) {
		gm_host_enter(gpu, transfer->host, data);
		gm_host_leave(gpu);
	}
}

static int start_host_copy(struct gm_gpu *gpu, const struct gm_transfer *transfer,
			   enum gm_direction direction, struct gm_fence *fence)
{
	bool swap = transfer->kind == GM_SWAP_IN || transfer->kind == GM_SWAP_OUT;
	int ret = 0;

	/* A swap's mapping is pinned here too, so that the pump can go on copying meanwhile. */
	if (gm_host_enter(gpu, transfer->host, transfer->data) && !swap) {
		ret = start_on(gpu, next_io_stream(gpu, direction), transfer, fence);
	} else {
		fence->route = GM_ROUTE_PUMP;
		fence->transfer = *transfer;
		gm_pump_add(gpu->pumps[direction], fence, !swap);
	}
	gm_host_leave(gpu);
	pin_later_parts(gpu, transfer);
	return ret;
}

static int start_move(struct gm_gpu *gpu, const struct gm_transfer *move, struct gm_fence *fence)
{
	int ret = 0;

	/* If the peer is lost, return -EIO: -ENODEV would mean that this GPU is. */
	if (move->source_gpu != gpu)
		ret = move->source_gpu->lost ? -EIO : gm_memory_grant(gpu, move->source_memory);
	return ret ?: start_on(gpu, GM_STREAM_DEVICE, move, fence);
}

static int start(struct gm_gpu *gpu, const struct gm_transfer *transfer, struct gm_fence *fence)
{
	switch (transfer->kind) {
	case GM_UPLOAD:
	case GM_SWAP_IN:
		return start_host_copy(gpu, transfer, GM_TO_DEVICE, fence);
	case GM_DOWNLOAD:
	case GM_SWAP_OUT:
		return start_host_copy(gpu, transfer, GM_TO_HOST, fence);
	case GM_MOVE:
		return start_move(gpu, transfer, fence);
	default:
		return start_on(gpu, GM_STREAM_DEVICE, transfer, fence);
	}
}

static int await_pump(struct gm_fence *fence, bool wait)
{
	while (wait ? sem_wait(&fence->finished) : sem_trywait(&fence->finished))
		if (!wait)
			return -EAGAIN;
	return fence->error;
}

static int await(struct gm_gpu *gpu, struct gm_fence *fence, bool wait)
{
	switch (fence->route) {
	case GM_ROUTE_STREAM:
		return gm_stream_await(gpu, fence->stream, fence->event, wait);
	case GM_ROUTE_PUMP:
		return await_pump(fence, wait);
	default:
		return 0;
	}
}

int gm_gpu_submit(struct gm_gpu *gpu, const struct gm_transfer *transfer, struct gm_fence **started)
{
	struct gm_fence *fence;
	int ret = gm_gpu_enter(gpu);

	if (ret)
		return ret;
	fence = take_fence(gpu);
	if (!fence)
		return -ENOMEM;

	fence->route = GM_ROUTE_DONE;
	if (transfer->size)
		ret = start(gpu, transfer, fence);
	if (!ret && gpu->cuda->sync_copies) {
		ret = await(gpu, fence, true);
		fence->route = GM_ROUTE_DONE;
	}
	if (ret)
		return_fence(gpu, fence);
	else
		*started = fence;
	return ret;
}

int gm_gpu_finish(struct gm_gpu *gpu, struct gm_fence *fence, bool wait)
{
	int ret = await(gpu, fence, wait);

	if (ret != -EAGAIN)
		return_fence(gpu, fence);
	return ret;
}
