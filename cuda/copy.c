// SPDX-License-Identifier: Apache-2.0
/*
 * Starting copies and waiting for them.
 *
 * File I/O, moves and zeroing go straight onto a stream with an event behind them: three driver
 * calls from submit to finish, and no lock that excludes anyone across any of them. Swaps, and
 * copies with memory that cannot be pinned, are left to the pumps.
 */
#include <stdlib.h>

#include "cuda/internal.h"

static struct gm_ticket *take_ticket(struct gm_gpu *gpu)
{
	struct gm_ticket *ticket;

	pthread_mutex_lock(&gpu->pool_lock);
	ticket = TAILQ_FIRST(&gpu->pool);
	if (ticket)
		TAILQ_REMOVE(&gpu->pool, ticket, link);
	pthread_mutex_unlock(&gpu->pool_lock);
	if (ticket)
		return ticket;

	ticket = calloc(1, sizeof(*ticket));
	if (ticket)
		sem_init(&ticket->finished, 0, 0);
	return ticket;
}

static void return_ticket(struct gm_gpu *gpu, struct gm_ticket *ticket)
{
	pthread_mutex_lock(&gpu->pool_lock);
	TAILQ_INSERT_HEAD(&gpu->pool, ticket, link);
	pthread_mutex_unlock(&gpu->pool_lock);
}

void gm_copy_free_pool(struct gm_gpu *gpu)
{
	struct gm_ticket *ticket, *next;

	for (ticket = TAILQ_FIRST(&gpu->pool); ticket; ticket = next) {
		next = TAILQ_NEXT(ticket, link);
		if (ticket->event)
			gm_undo(gpu, cuEventDestroy_v2, ticket->event);
		sem_destroy(&ticket->finished);
		free(ticket);
	}
	TAILQ_INIT(&gpu->pool);
}

int gm_copy_queue(struct gm_gpu *gpu, enum gm_direction direction, uint64_t address, char *data,
		  size_t size, CUstream stream)
{
	if (direction == GM_TO_DEVICE)
		return gm_call(gpu, cuMemcpyHtoDAsync_v2, address, data, size, stream);
	return gm_call(gpu, cuMemcpyDtoHAsync_v2, data, address, size, stream);
}

static int make_event(struct gm_gpu *gpu, CUevent *event)
{
	CUevent made;
	int ret;

	if (*event)
		return 0;
	ret = gm_call(gpu, cuEventCreate, &made, CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING);
	if (!ret)
		*event = made;
	return ret;
}

/* We have lost track of a copy, and whoever hears of the error will reuse its memory. */
static int abandon(struct gm_gpu *gpu, CUstream stream, int error)
{
	gm_gpu_drain(gpu, stream);
	return gpu->lost ? -ENODEV : error;
}

int gm_copy_mark(struct gm_gpu *gpu, CUevent *event, CUstream stream)
{
	int ret = make_event(gpu, event) ?: gm_call(gpu, cuEventRecord, *event, stream);

	return ret ? abandon(gpu, stream, ret) : 0;
}

static int poll_event(struct gm_gpu *gpu, CUevent event)
{
	CUresult code = gpu->driver->cuEventQuery(event);

	return code == CUDA_ERROR_NOT_READY ? -EAGAIN : gm_gpu_check(gpu, "cuEventQuery", code);
}

int gm_copy_await(struct gm_gpu *gpu, CUevent event, CUstream stream, bool wait)
{
	int ret = gm_gpu_enter(gpu);

	if (!ret)
		ret = wait ? gm_call(gpu, cuEventSynchronize, event) : poll_event(gpu, event);
	return ret && ret != -EAGAIN ? abandon(gpu, stream, ret) : ret;
}

static int mark_ticket(struct gm_gpu *gpu, struct gm_ticket *ticket, CUstream stream)
{
	ticket->route = GM_ROUTE_STREAM;
	ticket->stream = stream;
	return gm_copy_mark(gpu, &ticket->event, stream);
}

static CUstream next_io_stream(struct gm_gpu *gpu, enum gm_direction direction)
{
	unsigned int lanes = gpu->cuda->copy_streams;
	unsigned int lane = lanes > 1 ? gpu->next_lane[direction]++ % lanes : 0;

	return gpu->streams[GM_STREAM_IO + GM_DIRECTIONS * lane + direction];
}

static int start_host_copy(struct gm_gpu *gpu, const struct gm_transfer *transfer,
			   enum gm_direction direction, struct gm_ticket *ticket)
{
	bool swap = transfer->kind == GM_SWAP_IN || transfer->kind == GM_SWAP_OUT;

	/* A swap's mapping is pinned here too, so that the pump does not stop for it. */
	if (gm_host_enter(gpu, transfer->host) && !swap) {
		CUstream stream = next_io_stream(gpu, direction);
		int ret = gm_copy_queue(gpu, direction, transfer->address, transfer->data,
					transfer->size, stream);

		gm_host_leave(gpu);
		return ret ?: mark_ticket(gpu, ticket, stream);
	}
	gm_host_leave(gpu);

	ticket->route = GM_ROUTE_PUMP;
	ticket->transfer = *transfer;
	gm_pump_add(gpu->pumps[direction], ticket, !swap);
	return 0;
}

static int queue_move(struct gm_gpu *gpu, const struct gm_transfer *move, CUstream stream)
{
	struct gm_gpu *peer = move->source_gpu;

	if (!peer || peer == gpu)
		return gm_call(gpu, cuMemcpyDtoDAsync_v2, move->address, move->source, move->size,
			       stream);
	/* Not -ENODEV, which would say that this GPU is lost. */
	if (peer->lost)
		return -EIO;
	return gm_memory_grant(gpu, move->source_memory) ?:
		       gm_call(gpu, cuMemcpyPeerAsync, move->address, gpu->context, move->source,
			       peer->context, move->size, stream);
}

static int start(struct gm_gpu *gpu, const struct gm_transfer *transfer, struct gm_ticket *ticket)
{
	CUstream stream = gpu->streams[GM_STREAM_DEVICE];

	switch (transfer->kind) {
	case GM_UPLOAD:
	case GM_SWAP_IN:
		return start_host_copy(gpu, transfer, GM_TO_DEVICE, ticket);
	case GM_DOWNLOAD:
	case GM_SWAP_OUT:
		return start_host_copy(gpu, transfer, GM_TO_HOST, ticket);
	case GM_ZERO:
		return gm_call(gpu, cuMemsetD8Async, transfer->address, 0, transfer->size, stream) ?:
			       mark_ticket(gpu, ticket, stream);
	case GM_MOVE:
		return queue_move(gpu, transfer, stream) ?: mark_ticket(gpu, ticket, stream);
	}
	return -EINVAL;
}

static int await_pump(struct gm_ticket *ticket, bool wait)
{
	while (wait ? sem_wait(&ticket->finished) : sem_trywait(&ticket->finished))
		if (!wait)
			return -EAGAIN;
	return ticket->error;
}

static int await(struct gm_gpu *gpu, struct gm_ticket *ticket, bool wait)
{
	switch (ticket->route) {
	case GM_ROUTE_STREAM:
		return gm_copy_await(gpu, ticket->event, ticket->stream, wait);
	case GM_ROUTE_PUMP:
		return await_pump(ticket, wait);
	default:
		return 0;
	}
}

int gm_copy_submit(struct gm_gpu *gpu, const struct gm_transfer *transfer,
		   struct gm_ticket **started)
{
	struct gm_ticket *ticket;
	int ret = gm_gpu_enter(gpu);

	if (ret)
		return ret;
	ticket = take_ticket(gpu);
	if (!ticket)
		return -ENOMEM;

	ticket->route = GM_ROUTE_DONE;
	if (transfer->size)
		ret = start(gpu, transfer, ticket);
	if (!ret && gpu->cuda->sync_copies) {
		ret = await(gpu, ticket, true);
		ticket->route = GM_ROUTE_DONE;
	}
	if (ret)
		return_ticket(gpu, ticket);
	else
		*started = ticket;
	return ret;
}

int gm_copy_finish(struct gm_gpu *gpu, struct gm_ticket *ticket, bool wait)
{
	int ret = await(gpu, ticket, wait);

	if (ret != -EAGAIN)
		return_ticket(gpu, ticket);
	return ret;
}
