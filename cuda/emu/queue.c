// SPDX-License-Identifier: Apache-2.0
/*
 * When queued work runs, and on which thread.
 *
 * Any thread that needs a stream to advance runs the work at the head of its queue. The exception
 * is host functions, which only the stream's worker thread runs; it starts when first needed.
 *
 * In fast mode, the submitter itself does a small copy on an idle stream, and the worker starts all
 * other work at once. In strict mode the worker starts only for a host function, because a program
 * may wait for one without calling the driver. Other work stays queued until a thread waits for it
 * or polls it twice.
 */
#include <stdlib.h>
#include <sys/param.h>

#include "cuda/emu/emu.h"

#define STRICT_DELAY_NS 1000000

static __thread struct emu_stream *own_stream;

static bool advance(struct emu_stream *stream, uint64_t position, bool block);

struct emu_stream *emu_queue_create(struct emu_device *device, CUcontext context, bool blocking)
{
	struct emu_stream *stream = calloc(1, sizeof(*stream));

	if (!stream)
		return NULL;
	stream->device = device;
	stream->context = context;
	stream->refs = 1;
	stream->blocking = blocking;
	STAILQ_INIT(&stream->queue);
	pthread_cond_init(&stream->progress, NULL);
	pthread_cond_init(&stream->wake, NULL);
	LIST_INSERT_HEAD(&emu.streams, stream, link);
	return stream;
}

/* A stream with no references is freed only once its queue is empty. */
static void put(struct emu_stream *stream)
{
	if (--stream->refs || !STAILQ_EMPTY(&stream->queue))
		return;
	LIST_REMOVE(stream, link);
	pthread_cond_destroy(&stream->progress);
	pthread_cond_destroy(&stream->wake);
	free(stream);
}

void emu_queue_close(struct emu_stream *stream)
{
	if (stream->id) {
		emu_id_remove(stream->id);
		emu.control->streams -= !stream->per_thread;
		stream->id = 0;
	}
	emu_capture_end(stream);
	stream->closed = true;
	pthread_cond_signal(&stream->wake);
	put(stream);
}

struct emu_point emu_point_copy(const struct emu_point *point)
{
	if (point->stream)
		point->stream->refs++;
	return *point;
}

struct emu_point emu_point_get(struct emu_stream *stream)
{
	return emu_point_copy(&(struct emu_point){ stream, stream->submitted, stream->deadline });
}

void emu_point_put(struct emu_point *point)
{
	if (point->stream)
		put(point->stream);
	*point = (struct emu_point){ 0 };
}

static void pause_until(uint64_t deadline)
{
	if (!deadline || emu_now() >= deadline)
		return;
	emu_unlock();
	emu_sleep_until(deadline);
	emu_lock();
}

/* The position of the last copy in @stream that is younger than @work and races with it, or 0. */
static uint64_t find_rival(const struct emu_stream *stream, const struct emu_work *work)
{
	uint64_t position = stream->completed, found = 0;
	const struct emu_work *other;

	STAILQ_FOREACH(other, &stream->queue, link) {
		position++;
		if (other->kind == EMU_WORK_COPY && other->born > work->born &&
		    emu_engine_conflict(&work->copy, &other->copy))
			found = position;
	}
	return found;
}

/*
 * Expose races: run later copies on other streams first, where that changes the result. A copy that
 * an event orders after @work cannot run, because @work's stream is marked as running.
 */
static void yield_to_rivals(const struct emu_work *work)
{
	struct emu_stream *stream, *next;

	for (stream = LIST_FIRST(&emu.streams); stream; stream = next) {
		stream->refs++;
		if (!stream->running)
			advance(stream, find_rival(stream, work), false);
		next = LIST_NEXT(stream, link);
		put(stream);
	}
}

static void call_back(struct emu_device *device, const struct emu_work *work)
{
	pause_until(work->deadline);
	if (emu_device_lost(device))
		return;
	emu_unlock();
	emu_in_callback = true;
	work->function(work->data);
	emu_in_callback = false;
	emu_lock();
}

static void run_head(struct emu_stream *stream)
{
	struct emu_work *work = STAILQ_FIRST(&stream->queue);

	stream->running = true;
	if (work->kind == EMU_WORK_COPY) {
		if (emu.strict)
			yield_to_rivals(work);
		emu_engine_run(stream->device, work);
	} else if (work->kind == EMU_WORK_CALL) {
		call_back(stream->device, work);
	} else if (work->kind == EMU_WORK_KERNEL) {
		emu_kernel_run(stream->device, work);
	}
	STAILQ_REMOVE_HEAD(&stream->queue, link);
	stream->completed++;
	stream->running = false;
	pthread_cond_broadcast(&stream->progress);
	emu_point_put(&work->after);
	free(work->copy.staged);
	free(work);
}

/* The caller holds a reference. Return: false if it would have to wait and @block is false. */
static bool advance(struct emu_stream *stream, uint64_t position, bool block)
{
	while (stream->completed < position) {
		const struct emu_work *work = STAILQ_FIRST(&stream->queue);

		if (stream->running || (work->kind == EMU_WORK_CALL && stream != own_stream)) {
			if (!block)
				return false;
			pthread_cond_wait(&stream->progress, &emu.lock);
		} else if (work->kind == EMU_WORK_WAIT &&
			   work->after.stream->completed < work->after.position) {
			struct emu_point after = emu_point_copy(&work->after);
			bool reached = advance(after.stream, after.position, block);

			emu_point_put(&after);
			if (!reached)
				return false;
		} else {
			run_head(stream);
		}
	}
	return true;
}

static void *serve(void *data)
{
	struct emu_stream *stream = data;

	own_stream = stream;
	pthread_setname_np(pthread_self(), "gpumem-emu");
	emu_lock();
	while (!stream->closed || stream->completed < stream->due) {
		if (stream->completed >= stream->due) {
			pthread_cond_wait(&stream->wake, &emu.lock);
			continue;
		}
		if (emu.strict)
			pause_until(emu_now() + STRICT_DELAY_NS);
		advance(stream, stream->due, true);
	}
	put(stream);
	emu_unlock();
	return NULL;
}

static bool start_worker(struct emu_stream *stream)
{
	if (!stream->has_worker && !emu_thread_start(serve, stream)) {
		stream->has_worker = true;
		stream->refs++;
	}
	return stream->has_worker;
}

CUresult emu_queue_add(struct emu_stream *stream, const struct emu_work *work)
{
	bool now = !emu.strict && work->kind == EMU_WORK_COPY && STAILQ_EMPTY(&stream->queue) &&
		   work->copy.size <= emu.inline_bytes;
	bool due = emu.strict ? work->kind == EMU_WORK_CALL : !now;
	struct emu_work *queued;

	if (stream->capture.status == CU_STREAM_CAPTURE_STATUS_INVALIDATED)
		return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
	if (stream->capture.status)
		return emu_graph_append(stream->capture.graph, work);
	if (due && !start_worker(stream))
		return CUDA_ERROR_OUT_OF_MEMORY;
	queued = malloc(sizeof(*queued));
	if (!queued)
		return CUDA_ERROR_OUT_OF_MEMORY;
	*queued = *work;
	queued->born = ++emu.clock;
	queued->after = emu_point_copy(&work->after);
	queued->deadline = stream->deadline = MAX(stream->deadline, work->after.deadline);
	STAILQ_INSERT_TAIL(&stream->queue, queued, link);
	stream->submitted++;
	if (work->kind != EMU_WORK_WAIT) /* a poll of the legacy stream may itself add waits */
		stream->polled = false;
	if (due) {
		stream->due = stream->submitted;
		pthread_cond_signal(&stream->wake);
	} else if (now) {
		stream->refs++;
		run_head(stream);
		put(stream);
	}
	return CUDA_SUCCESS;
}

void emu_point_wait(const struct emu_point *point)
{
	if (point->stream)
		advance(point->stream, point->position, true);
	pause_until(point->deadline);
}

bool emu_point_poll(const struct emu_point *point, bool first)
{
	if (!point->stream)
		return true;
	if (emu.strict && !first)
		advance(point->stream, point->position, false);
	return point->stream->completed >= point->position &&
	       (!point->deadline || emu_now() >= point->deadline);
}

static struct emu_stream *find_busy(const struct emu_device *device, CUcontext context,
				    uint64_t clock)
{
	struct emu_stream *stream;

	LIST_FOREACH(stream, &emu.streams, link) {
		const struct emu_work *head = STAILQ_FIRST(&stream->queue);

		if (stream->device == device && (!context || stream->context == context) && head &&
		    head->born <= clock)
			return stream;
	}
	return NULL;
}

void emu_queue_drain(struct emu_device *device, CUcontext context)
{
	const uint64_t clock = emu.clock;
	struct emu_stream *stream;
	uint64_t deadline = 0;

	for (int i = 0; i < GM_EMU_DIRECTIONS; i++)
		deadline = MAX(deadline, device->link_free[i]);
	while ((stream = find_busy(device, context, clock))) {
		struct emu_point end = emu_point_get(stream);

		emu_point_wait(&end);
		emu_point_put(&end);
	}
	pause_until(deadline);
}
