// SPDX-License-Identifier: Apache-2.0
/* The stream calls, and the order that the legacy stream imposes on blocking streams. */
#include "cuda/emu/emu.h"

/* The ids of this thread's default streams, in the contexts that it has used most lately. */
static __thread struct {
	uint64_t ids[GM_EMU_MAX_DEVICES];
	unsigned int made;
} own;
static pthread_key_t own_key;

bool emu_stream_is_legacy(CUstream handle)
{
	/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
	return handle ? handle == CU_STREAM_LEGACY : !emu_default_per_thread;
}

CUstream emu_stream_of_thread(CUstream handle)
{
	return handle ? handle : CU_STREAM_PER_THREAD; /* NOLINT(performance-no-int-to-ptr) */
}

static bool is_default(CUstream handle)
{
	return (uintptr_t)handle <= (uintptr_t)emu_stream_of_thread(NULL);
}

static struct emu_stream *create(struct emu_device *device, bool blocking)
{
	struct emu_stream *created = emu_queue_create(device, emu_context_top(), blocking);

	if (!created)
		return NULL;
	created->id = emu_id_add(EMU_ID_STREAM, created);
	if (created->id)
		return created;
	emu_queue_close(created);
	return NULL;
}

static void close_own(void *unused)
{
	(void)unused;
	if (emu.forked)
		return;
	emu_lock();
	for (size_t i = 0; i < EMU_COUNT(own.ids); i++) {
		struct emu_stream *stream = emu_id_find(EMU_ID_STREAM, own.ids[i]);

		if (stream)
			emu_queue_close(stream);
	}
	emu_unlock();
}

static void make_key(void)
{
	pthread_key_create(&own_key, close_own);
}

static struct emu_stream *own_stream(struct emu_device *device)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	struct emu_stream *stream;

	for (size_t i = 0; i < EMU_COUNT(own.ids); i++) {
		stream = emu_id_find(EMU_ID_STREAM, own.ids[i]);
		if (stream && stream->context == emu_context_top())
			return stream;
	}
	stream = create(device, true);
	if (!stream)
		return NULL;
	stream->per_thread = true;
	own.ids[own.made++ % EMU_COUNT(own.ids)] = stream->id;
	pthread_once(&once, make_key);
	pthread_setspecific(own_key, &own);
	return stream;
}

CUresult emu_stream_find(CUstream handle, struct emu_stream **stream)
{
	struct emu_device *device;
	CUresult err = emu_context_current(&device);

	if (err)
		return err;
	if (emu_stream_is_legacy(handle))
		*stream = emu_context_legacy(emu_context_top());
	else if (is_default(handle))
		*stream = own_stream(device);
	else
		*stream = emu_id_find(EMU_ID_STREAM, (uintptr_t)handle);
	if (!*stream)
		return emu_refuse(CUDA_ERROR_INVALID_HANDLE, "no such stream");
	return emu_device_check((*stream)->device);
}

CUresult emu_stream_use(CUstream handle, struct emu_stream **stream)
{
	CUresult err = emu_stream_find(handle, stream);

	if (!err && emu_stream_is_legacy(handle))
		err = emu_capture_check_legacy((*stream)->device);
	return err;
}

CUresult emu_stream_follow(struct emu_stream *stream, const struct emu_point *point)
{
	if (point->stream == stream || emu_point_poll(point, true))
		return CUDA_SUCCESS;
	return emu_queue_add(stream, &(struct emu_work){ .kind = EMU_WORK_WAIT, .after = *point });
}

static CUresult follow_all(struct emu_stream *stream, struct emu_stream *other)
{
	return emu_stream_follow(stream,
				 &(struct emu_point){ other, other->submitted, other->deadline });
}

CUresult emu_stream_join(struct emu_stream *stream)
{
	struct emu_stream *legacy = emu_context_legacy(stream->context), *other;
	CUresult err = CUDA_SUCCESS;

	if (stream != legacy)
		return stream->blocking ? follow_all(stream, legacy) : CUDA_SUCCESS;
	LIST_FOREACH(other, &emu.streams, link)
		if (!err && other->blocking && other->context == stream->context)
			err = follow_all(legacy, other);
	return err;
}

CUresult emu_stream_wait(struct emu_point *end)
{
	struct emu_device *device = end->stream->device;
	CUresult err = end->stream->error;

	end->stream->error = CUDA_SUCCESS;
	emu_point_wait(end);
	emu_point_put(end);
	return emu_device_check(device) ? device->sticky : err;
}

CUresult cuStreamCreate(CUstream *stream, unsigned int flags)
{
	EMU_ENTER(cuStreamCreate);
	struct emu_stream *created;
	struct emu_device *device;
	CUresult err = emu_context_current(&device);

	if (err)
		return err;
	if (!stream || flags > CU_STREAM_NON_BLOCKING)
		return emu_invalid("cuStreamCreate has a bad argument");
	created = create(device, flags != CU_STREAM_NON_BLOCKING);
	if (!created)
		return CUDA_ERROR_OUT_OF_MEMORY;
	emu.control->streams++;
	*stream = (CUstream)emu_pointer(created->id);
	return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream)
{
	EMU_ENTER(cuStreamDestroy_v2);
	struct emu_stream *found;
	CUresult err = emu_stream_find(stream, &found);

	if (err)
		return err;
	if (is_default(stream))
		return emu_refuse(CUDA_ERROR_INVALID_HANDLE, "the default stream is for good");
	emu_queue_close(found);
	return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context)
{
	EMU_ENTER(cuStreamGetCtx);
	/* Libraries use this to find a context, so only a default stream needs a current one. */
	struct emu_stream *found = emu_id_find(EMU_ID_STREAM, (uintptr_t)stream);
	CUresult err = found ? CUDA_SUCCESS : emu_stream_find(stream, &found);

	if (err)
		return err;
	if (!context)
		return emu_invalid("a result pointer is NULL");
	*context = found->context;
	return CUDA_SUCCESS;
}

static CUresult find_end(CUstream handle, struct emu_point *end)
{
	struct emu_stream *stream;
	CUresult err = emu_stream_use(handle, &stream);

	if (!err)
		err = emu_capture_check_stream(stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
	if (!err && is_default(handle))
		err = emu_stream_join(stream);
	if (!err)
		*end = emu_point_get(stream);
	return err;
}

CUresult cuStreamQuery(CUstream stream)
{
	EMU_ENTER(cuStreamQuery);
	struct emu_point end;
	CUresult err = find_end(stream, &end);
	bool first;

	if (err)
		return err;
	first = !end.stream->polled;
	end.stream->polled = true;
	if (emu_point_poll(&end, first))
		return emu_stream_wait(&end);
	emu_point_put(&end);
	return CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream)
{
	EMU_ENTER(cuStreamSynchronize);
	struct emu_point end;
	CUresult err = find_end(stream, &end);

	return err ? err : emu_stream_wait(&end);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void *data)
{
	EMU_ENTER(cuLaunchHostFunc);
	const struct emu_work work = { .kind = EMU_WORK_CALL, .function = function, .data = data };
	struct emu_stream *found;
	CUresult err = function ? emu_stream_use(stream, &found) : emu_invalid("no host function");

	if (!err)
		err = emu_stream_join(found);
	return err ? err : emu_queue_add(found, &work);
}
