// SPDX-License-Identifier: Apache-2.0
/* Events. Recording one queues no work; it only notes the stream's current position. */
#include <stdlib.h>

#include "cuda/emu/emu.h"

#define KNOWN_FLAGS (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)

static CUresult find(CUevent handle, struct emu_event **event)
{
	*event = emu_id_find(EMU_ID_EVENT, (uintptr_t)handle);
	if (!*event)
		return emu_refuse(CUDA_ERROR_INVALID_HANDLE, "no such event");
	return emu_device_check((*event)->device);
}

static CUresult find_in_context(CUevent handle, struct emu_event **event)
{
	struct emu_device *device;
	CUresult err = emu_context_current(&device);

	return err ? err : find(handle, event);
}

static CUresult find_both(CUevent event_handle, struct emu_event **event, CUstream stream_handle,
			  struct emu_stream **stream)
{
	CUresult err = emu_stream_use(stream_handle, stream);

	return err ? err : find(event_handle, event);
}

CUresult cuEventCreate(CUevent *event, unsigned int flags)
{
	EMU_ENTER(cuEventCreate);
	struct emu_event *created;
	struct emu_device *device;
	CUresult err = emu_context_current(&device);

	if (err)
		return err;
	if (!event || (flags & ~KNOWN_FLAGS))
		return emu_invalid("cuEventCreate has a bad argument");
	created = calloc(1, sizeof(*created));
	if (created)
		created->id = emu_id_add(EMU_ID_EVENT, created);
	if (!created || !created->id) {
		free(created);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	created->device = device;
	LIST_INSERT_HEAD(&device->events, created, link);
	emu.control->events++;
	*event = (CUevent)emu_pointer(created->id);
	return CUDA_SUCCESS;
}

void emu_event_destroy(struct emu_event *event)
{
	emu_id_remove(event->id);
	LIST_REMOVE(event, link);
	emu.control->events--;
	emu_point_put(&event->point);
	free(event);
}

CUresult cuEventDestroy_v2(CUevent event)
{
	EMU_ENTER(cuEventDestroy_v2);
	struct emu_event *found;
	CUresult err = find_in_context(event, &found);

	if (!err)
		emu_event_destroy(found);
	return err;
}

CUresult cuEventRecord(CUevent event, CUstream stream)
{
	EMU_ENTER(cuEventRecord);
	struct emu_stream *queue;
	struct emu_event *found;
	CUresult err = find_both(event, &found, stream, &queue);

	if (err)
		return err;
	if (found->device != queue->device)
		return emu_refuse(CUDA_ERROR_INVALID_HANDLE,
				  "an event is recorded on a stream of another context");
	err = emu_stream_join(queue);
	if (err)
		return err;
	emu_point_put(&found->point);
	found->point = emu_point_get(queue);
	found->polled = false;
	found->captured = queue->capture.status != CU_STREAM_CAPTURE_STATUS_NONE;
	found->error = queue->error;
	queue->error = CUDA_SUCCESS;
	return CUDA_SUCCESS;
}

static CUresult refuse_captured(struct emu_event *event)
{
	return emu_capture_check_stream(event->point.stream, CUDA_ERROR_CAPTURED_EVENT) ?:
		       emu_refuse(CUDA_ERROR_CAPTURED_EVENT, "captured work is waited for");
}

/* Once the lock is dropped, another thread may record or destroy the event: work on a copy. */
static CUresult outcome(struct emu_event *event, bool wait)
{
	struct emu_point point = emu_point_copy(&event->point);
	struct emu_device *device = event->device;
	CUresult err = event->error;
	bool first = !event->polled;

	event->polled = true;
	if (wait)
		emu_point_wait(&point);
	else if (!emu_point_poll(&point, first))
		err = CUDA_ERROR_NOT_READY;
	emu_point_put(&point);
	return emu_device_check(device) ? device->sticky : err;
}

CUresult cuEventQuery(CUevent event)
{
	EMU_ENTER(cuEventQuery);
	struct emu_event *found;
	CUresult err = find(event, &found);

	return err ?: found->captured ? refuse_captured(found) : outcome(found, false);
}

CUresult cuEventSynchronize(CUevent event)
{
	EMU_ENTER(cuEventSynchronize);
	struct emu_event *found;
	CUresult err = find_in_context(event, &found);

	return err ?: found->captured ? refuse_captured(found) : outcome(found, true);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned int flags)
{
	EMU_ENTER(cuStreamWaitEvent);
	struct emu_stream *queue;
	struct emu_event *found;
	CUresult err = find_both(event, &found, stream, &queue);

	if (err)
		return err;
	if (flags)
		return emu_invalid("cuStreamWaitEvent takes flags only while capturing a graph");
	if (found->captured)
		return CUDA_ERROR_NOT_SUPPORTED;
	return emu_stream_follow(queue, &found->point);
}
