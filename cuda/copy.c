// SPDX-License-Identifier: Apache-2.0
/*
 * Tickets, and the way that each copy takes. File I/O, moves and zeroing go straight onto a stream.
 * Swaps, and copies with memory that cannot be pinned, are left to the pumps.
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

static int start_on(struct gm_gpu *gpu, unsigned int stream, const struct gm_transfer *transfer,
		    struct gm_ticket *ticket)
{
	ticket->route = GM_ROUTE_STREAM;
	ticket->stream = &gpu->streams[stream];
	return gm_stream_copy(gpu, ticket->stream, transfer, &ticket->event);
}

static unsigned int next_io_stream(struct gm_gpu *gpu, enum gm_direction direction)
{
	unsigned int lanes = gpu->cuda->copy_streams;
	unsigned int lane = lanes > 1 ? gpu->next_lane[direction]++ % lanes : 0;

	return GM_STREAM_IO + GM_DIRECTIONS * lane + direction;
}

/* The pump has begun on the first part, and waits for any that it reaches too early. */
static void pin_later_parts(struct gm_gpu *gpu, const struct gm_transfer *transfer)
{
	const char *data = transfer->data, *end = data + transfer->size;

	while ((data += gm_host_part_left(transfer->host, data)) < end) {
		gm_host_enter(gpu, transfer->host, data);
		gm_host_leave(gpu);
	}
}

static int start_host_copy(struct gm_gpu *gpu, const struct gm_transfer *transfer,
			   enum gm_direction direction, struct gm_ticket *ticket)
{
	bool swap = transfer->kind == GM_SWAP_IN || transfer->kind == GM_SWAP_OUT;
	int ret = 0;

	/* A swap's mapping is pinned here too, so that the pump can go on copying meanwhile. */
	if (gm_host_enter(gpu, transfer->host, transfer->data) && !swap) {
		ret = start_on(gpu, next_io_stream(gpu, direction), transfer, ticket);
	} else {
		ticket->route = GM_ROUTE_PUMP;
		ticket->transfer = *transfer;
		gm_pump_add(gpu->pumps[direction], ticket, !swap);
	}
	gm_host_leave(gpu);
	pin_later_parts(gpu, transfer);
	return ret;
}

static int start_move(struct gm_gpu *gpu, const struct gm_transfer *move, struct gm_ticket *ticket)
{
	int ret = 0;

	/* A lost peer is not -ENODEV, which would be said of this GPU. */
	if (move->source_gpu != gpu)
		ret = move->source_gpu->lost ? -EIO : gm_memory_grant(gpu, move->source_memory);
	return ret ?: start_on(gpu, GM_STREAM_DEVICE, move, ticket);
}

static int start(struct gm_gpu *gpu, const struct gm_transfer *transfer, struct gm_ticket *ticket)
{
	switch (transfer->kind) {
	case GM_UPLOAD:
	case GM_SWAP_IN:
		return start_host_copy(gpu, transfer, GM_TO_DEVICE, ticket);
	case GM_DOWNLOAD:
	case GM_SWAP_OUT:
		return start_host_copy(gpu, transfer, GM_TO_HOST, ticket);
	case GM_MOVE:
		return start_move(gpu, transfer, ticket);
	default:
		return start_on(gpu, GM_STREAM_DEVICE, transfer, ticket);
	}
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
		return gm_stream_await(gpu, ticket->stream, ticket->event, wait);
	case GM_ROUTE_PUMP:
		return await_pump(ticket, wait);
	default:
		return 0;
	}
}

int gm_gpu_submit(struct gm_gpu *gpu, const struct gm_transfer *transfer,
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

int gm_gpu_finish(struct gm_gpu *gpu, struct gm_ticket *ticket, bool wait)
{
	int ret = await(gpu, ticket, wait);

	if (ret != -EAGAIN)
		return_ticket(gpu, ticket);
	return ret;
}
