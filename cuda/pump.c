// SPDX-License-Identifier: Apache-2.0
/*
 * The pumps: one thread for each direction, which feeds swaps to the link.
 *
 * The link serves copies in the order they were queued and never interrupts one. A whole extent
 * queued at once would hold up every read behind it, and one small piece at a time would leave the
 * link idle whenever the thread slept. So a pump keeps a fixed time's worth of work queued, in a
 * few chunks, and adds one as each finishes, from the next transfer if the last has run out. How
 * many bytes that is follows from the rate at which chunks have been finishing.
 *
 * Requests take turns, so a small swap does not wait for the whole of a large one. A turn is one
 * chunk, or a few for a request that is nearly done.
 *
 * Memory that cannot be pinned is copied through a ring, which has a slot for each chunk.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/clock.h"
#include "common/thread.h"
#include "cuda/internal.h"

#define QUEUE_SECONDS 0.002
#define QUEUE_CHUNKS 4 /* when transfers are large */
#define CHUNK_SUBMITS 4 /* a chunk lasts at least as long as submitting so many takes */
#define LAST_TURN_CHUNKS 4 /* in the turn of a request that has one transfer left */
#define SLOTS 16u /* the most chunks in flight, when they are small */
#define MIN_CHUNK ((size_t)4 << 10)
#define MAX_CHUNK ((size_t)64 << 20)
#define BOUNCE_CHUNK ((size_t)1 << 20)

#define FIRST_RATE 1e9 /* low for PCIe, since a guess that is too high delays reads */
#define SAMPLE_QUEUES 3 /* the length of one measurement */

struct chunk {
	struct gm_fence *fence;
	CUevent event;
	size_t size;
	char *deliver_to; /* where its slot of the ring goes afterwards, or NULL */
};

struct sample {
	uint64_t since; /* when the time before was last accounted for */
	uint64_t busy_ns, bytes;
	size_t inherited; /* in flight at its start: they may have finished already, unseen */
	bool starved; /* the link ran out of work meanwhile */
};

struct gm_pump {
	struct gm_gpu *gpu;
	enum gm_direction direction;
	struct gm_stream *stream;
	pthread_t thread;

	struct gm_mutex lock;
	pthread_cond_t wake;
	struct gm_fences queue; /* lock: each request's first transfer with bytes left to issue */
	bool stopping; /* lock */

	/* The thread's own. */
	struct chunk chunks[SLOTS];
	unsigned int issued, retired; /* counts of chunks; they wrap */
	size_t bytes_in_flight;
	size_t turn_bytes; /* issued since a request was last sent to the back */
	char *ring;
	double *rate;
	uint64_t submits, submit_ns; /* how many so far, and the shortest */
	struct sample sample;
};

static bool is_idle(const struct gm_pump *pump)
{
	return pump->issued == pump->retired;
}

/* How much work to keep queued. If submitting is slow, short chunks would leave the link idle. */
static double queue_seconds(const struct gm_pump *pump)
{
	/* Any one submission may be slow by chance. */
	double submit =
		pump->submits < QUEUE_CHUNKS ? 0 : (double)pump->submit_ns / GM_NS_PER_SECOND;

	return MAX(QUEUE_SECONDS, submit * CHUNK_SUBMITS * QUEUE_CHUNKS);
}

static size_t chunk_size(const struct gm_pump *pump)
{
	size_t size = (size_t)(*pump->rate * queue_seconds(pump) / QUEUE_CHUNKS);

	return MIN(MAX(size / MIN_CHUNK * MIN_CHUNK, MIN_CHUNK), MAX_CHUNK);
}

static bool has_room(const struct gm_pump *pump)
{
	size_t size = chunk_size(pump);

	/* Rounded to the nearest chunk, so that a slight change of rate does not cost one. */
	return pump->issued - pump->retired < SLOTS &&
	       pump->bytes_in_flight + size / 2 < QUEUE_CHUNKS * size;
}

/*
 * Update the link's rate. If the link ran out of work during the sample, the result is only a lower
 * bound. Using it would shorten the queue just when this thread is being scheduled late.
 */
static void measure(struct gm_pump *pump)
{
	const double length = SAMPLE_QUEUES * queue_seconds(pump);
	struct sample *sample = &pump->sample;
	uint64_t now = gm_now_ns();
	double seconds, bytes = (double)sample->bytes;

	sample->busy_ns += now - sample->since;
	sample->since = now;
	sample->starved |= is_idle(pump);
	seconds = (double)MAX(sample->busy_ns, 1) / GM_NS_PER_SECOND;
	if (seconds < length &&
	    (bytes < *pump->rate * length || sample->bytes < SAMPLE_QUEUES * sample->inherited))
		return;

	if (!sample->starved || bytes / seconds > *pump->rate)
		*pump->rate = bytes / seconds;
	*sample = (struct sample){ .since = now, .inherited = pump->bytes_in_flight };
}

/* Issue no more of a transfer that still has bytes left. */
static void dequeue(struct gm_pump *pump, struct gm_fence *fence)
{
	fence->transfer.size = 0;
	gm_mutex_lock(&pump->lock);
	if (fence->next) {
		fence->next->last = fence->last;
		TAILQ_INSERT_AFTER(&pump->queue, fence, fence->next, link);
	}
	TAILQ_REMOVE(&pump->queue, fence, link);
	gm_mutex_unlock(&pump->lock);
}

/* One chunk has ended, or failed to start. After the transfer's last, signal its fence. */
static void settle(struct gm_pump *pump, struct gm_fence *fence, int error)
{
	if (error && fence->transfer.size)
		dequeue(pump, fence);
	if (!fence->error || error == -ENODEV)
		fence->error = error;
	if (!--fence->chunks && !fence->transfer.size)
		sem_post(&fence->finished);
}

static char *ring_slot(const struct gm_pump *pump, const struct chunk *chunk)
{
	return pump->ring + (chunk - pump->chunks) * BOUNCE_CHUNK;
}

/* Point @piece at the chunk's slot of the ring, shortening it to fit. */
static int bounce(struct gm_pump *pump, struct chunk *chunk, struct gm_transfer *piece)
{
	if (!pump->ring) {
		void *ring;
		int ret = gm_call(pump->gpu, cuMemHostAlloc, &ring, SLOTS * BOUNCE_CHUNK, 0);

		if (ret)
			return ret;
		pump->ring = ring;
	}

	piece->size = MIN(piece->size, BOUNCE_CHUNK);
	if (pump->direction == GM_TO_DEVICE)
		memcpy(ring_slot(pump, chunk), piece->data, piece->size);
	else
		chunk->deliver_to = piece->data;
	piece->data = ring_slot(pump, chunk);
	return 0;
}

static int submit(struct gm_pump *pump, struct chunk *chunk, const struct gm_transfer *piece)
{
	uint64_t began = gm_now_ns(), ns;
	int ret = gm_stream_copy(pump->gpu, pump->stream, piece, &chunk->event);

	ns = gm_now_ns() - began;
	if (!ret && (!pump->submits++ || ns < pump->submit_ns))
		pump->submit_ns = ns;
	return ret;
}

static int queue_chunk(struct gm_pump *pump, struct chunk *chunk, struct gm_transfer piece)
{
	struct gm_gpu *gpu = pump->gpu;
	int ret = gm_gpu_enter(gpu);

	if (ret)
		return ret;
	piece.size = MIN(piece.size, chunk_size(pump));
	piece.size = MIN(piece.size, gm_host_part_left(piece.host, piece.data));
	chunk->deliver_to = NULL;
	if (!gm_host_enter(gpu, piece.host, piece.data))
		ret = bounce(pump, chunk, &piece);
	if (!ret)
		ret = submit(pump, chunk, &piece);
	gm_host_leave(gpu);
	chunk->size = piece.size;
	return ret;
}

static void issue(struct gm_pump *pump, struct gm_fence *fence)
{
	struct chunk *chunk = &pump->chunks[pump->issued % SLOTS];
	struct gm_transfer *rest = &fence->transfer;
	uint64_t began = gm_now_ns();
	int ret;

	if (is_idle(pump))
		pump->sample.since = began;
	chunk->fence = fence;
	fence->chunks++;

	ret = queue_chunk(pump, chunk, *rest);
	/* If we waited for a registration, the link ran out of work meanwhile. */
	pump->sample.starved |=
		(double)(gm_now_ns() - began) > queue_seconds(pump) / 2 * GM_NS_PER_SECOND;
	if (ret) {
		settle(pump, fence, ret);
		return;
	}
	pump->issued++;
	pump->bytes_in_flight += chunk->size;
	pump->turn_bytes += chunk->size;
	rest->address += chunk->size;
	rest->data += chunk->size;
	rest->size -= chunk->size;
	if (!rest->size)
		dequeue(pump, fence);
}

/* Return: false if the oldest chunk still runs. */
static bool retire(struct gm_pump *pump, bool wait)
{
	struct chunk *chunk = &pump->chunks[pump->retired % SLOTS];
	int ret = gm_stream_await(pump->gpu, pump->stream, chunk->event, wait);

	if (ret == -EAGAIN)
		return false;
	if (!ret && chunk->deliver_to)
		memcpy(chunk->deliver_to, ring_slot(pump, chunk), chunk->size);
	if (!ret)
		pump->sample.bytes += chunk->size;
	pump->retired++;
	pump->bytes_in_flight -= chunk->size;
	settle(pump, chunk->fence, ret);
	return true;
}

/* Return: the transfer to take a chunk from, or NULL. It sleeps only if nothing is in flight. */
static struct gm_fence *next_transfer(struct gm_pump *pump)
{
	struct gm_fence *fence;

	gm_mutex_lock(&pump->lock);
	while (TAILQ_EMPTY(&pump->queue) && is_idle(pump) && !pump->stopping)
		gm_cond_wait(&pump->wake, &pump->lock);
	fence = TAILQ_FIRST(&pump->queue);
	if (fence && !fence->urgent &&
	    pump->turn_bytes + chunk_size(pump) / 2 >=
		    chunk_size(pump) * (fence->next ? 1 : LAST_TURN_CHUNKS)) {
		TAILQ_REMOVE(&pump->queue, fence, link);
		TAILQ_INSERT_TAIL(&pump->queue, fence, link);
		fence = TAILQ_FIRST(&pump->queue);
		pump->turn_bytes = 0;
	}
	gm_mutex_unlock(&pump->lock);
	return fence;
}

static void *run(void *argument)
{
	struct gm_pump *pump = argument;

	pthread_setname_np(pthread_self(),
			   pump->direction == GM_TO_DEVICE ? "gm-swap-in" : "gm-swap-out");
	gm_numa_bind_thread(pump->gpu);

	for (;;) {
		struct gm_fence *fence = has_room(pump) ? next_transfer(pump) : NULL;

		if (fence) {
			issue(pump, fence);
			continue;
		}
		if (is_idle(pump))
			return NULL;

		/* Take every chunk that has finished, or the measurement would miss their bytes. */
		retire(pump, true);
		while (!is_idle(pump) && retire(pump, false))
			;
		measure(pump);
	}
}

int gm_pump_start(struct gm_gpu *gpu, enum gm_direction direction, struct gm_pump **started)
{
	struct gm_pump *pump = malloc(sizeof(*pump));

	if (!pump)
		return -ENOMEM;
	*pump = (struct gm_pump){
		.gpu = gpu,
		.direction = direction,
		.stream = &gpu->streams[GM_STREAM_SWAP + direction],
		.lock = GM_MUTEX_INITIALIZER(GM_RANK_PUMP),
		.wake = PTHREAD_COND_INITIALIZER,
		.queue = TAILQ_HEAD_INITIALIZER(pump->queue),
		.rate = &gpu->link_rate[direction],
	};
	*pump->rate = *pump->rate ?: FIRST_RATE;

	if (gm_thread_start(&pump->thread, run, pump)) {
		free(pump);
		return -ENOMEM;
	}
	*started = pump;
	return 0;
}

void gm_pump_stop(struct gm_pump *pump)
{
	if (!pump)
		return;
	gm_mutex_lock(&pump->lock);
	pump->stopping = true;
	pthread_cond_signal(&pump->wake);
	gm_mutex_unlock(&pump->lock);
	pthread_join(pump->thread, NULL);

	for (unsigned int i = 0; i < SLOTS; i++)
		if (pump->chunks[i].event)
			gm_undo(pump->gpu, cuEventDestroy_v2, pump->chunks[i].event);
	if (pump->ring)
		gm_undo(pump->gpu, cuMemFreeHost, pump->ring);
	free(pump);
}

void gm_pump_add(struct gm_pump *pump, struct gm_fence *fence, bool urgent)
{
	struct gm_fence *first;

	fence->error = 0;
	fence->urgent = urgent;
	fence->next = NULL;
	fence->last = fence;
	gm_mutex_lock(&pump->lock);
	TAILQ_FOREACH(first, &pump->queue, link)
		if (!first->urgent && first->transfer.request == fence->transfer.request)
			break;
	if (urgent) {
		TAILQ_INSERT_HEAD(&pump->queue, fence, link);
	} else if (first) {
		first->last->next = fence;
		first->last = fence;
	} else {
		TAILQ_INSERT_TAIL(&pump->queue, fence, link);
	}
	gm_mutex_unlock(&pump->lock);
	pthread_cond_signal(&pump->wake);
}
