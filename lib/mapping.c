// SPDX-License-Identifier: Apache-2.0
/*
 * Laying a file's extents side by side at one device address. The mapping alone keeps the memory
 * alive, so each descriptor and handle is given up as soon as it has been used.
 */
#include <stdlib.h>
#include <sys/param.h>

#include "lib/internal.h"

#define MARGIN (UINT64_C(16) << 20)

bool gm_mapping_is_sane(const struct gm_wire_reply *file)
{
	return file->generation && file->span <= INT64_MAX && file->size <= file->span &&
	       (!file->size || file->start <= file->span - file->size);
}

int gm_mapping_reserve(struct gpumem_buffer *buffer, const struct gm_wire_reply *file)
{
	const uint64_t margin =
		buffer->margin && file->span ? roundup(MARGIN, gm_buffer_granule(buffer)) : 0;
	int err = 0;

	if (!gm_mapping_is_sane(file))
		return gm_error(-EPROTO, buffer->name);
	if (buffer->generation) {
		bool same = file->generation == buffer->generation && file->start == buffer->start;

		return gm_error(same && file->span <= buffer->reserved ? 0 : -ESTALE, buffer->name);
	}
	if (file->span)
		err = GM_CUDA(buffer->card->driver, buffer->name, cuMemAddressReserve,
			      &buffer->base, file->span + 2 * margin, 0, 0, 0);
	if (err)
		return err;
	buffer->base += margin;
	buffer->front = margin;
	buffer->reserved = file->span + margin;
	buffer->generation = file->generation;
	buffer->size = file->size;
	buffer->start = file->start;
	return 0;
}

static int map_extent(struct gpumem_buffer *buffer, int fd, uint64_t size)
{
	const struct gm_driver *driver = buffer->card->driver;
	CUmemGenericAllocationHandle handle;
	int err;

	if (size > buffer->reserved - buffer->mapped)
		return gm_error(-EPROTO, buffer->name);
	err = GM_CUDA(driver, buffer->name, cuMemImportFromShareableHandle, &handle,
		      (void *)(intptr_t)fd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
	if (err)
		return err;
	err = GM_CUDA(driver, buffer->name, cuMemMap, buffer->base + buffer->mapped, size, 0,
		      handle, 0);
	if (!err)
		buffer->mapped += size;
	driver->cuMemRelease(handle);
	return err;
}

/* Export and map the extents that @call asks for, and advance @call to the next batch. */
static int map_batch(struct gpumem_buffer *buffer, struct gm_call *call)
{
	const struct gm_wire_reply *reply = &call->reply;
	int err = gm_wire_call(buffer->session, call);

	if (!err && (reply->count != call->fd_count || (!reply->count && reply->extents)))
		err = -EPROTO;
	err = gm_error(err, buffer->name);
	if (!err && !call->request.first)
		err = gm_mapping_reserve(buffer, reply);
	for (unsigned int i = 0; i < call->fd_count; i++) {
		if (!err)
			err = map_extent(buffer, call->fds[i].number, reply->sizes[i]);
		gm_fd_close(&call->fds[i]);
	}
	if (!err)
		call->request.first += reply->count;
	return err;
}

static int map_extents(struct gpumem_buffer *buffer)
{
	struct gm_fd fds[GM_WIRE_MAX_FDS];
	struct gm_call call = {
		.request = { .op = GM_WIRE_EXPORT, .id = buffer->id, .count = GM_WIRE_MAX_FDS },
		.fds = fds,
	};

	for (;;) {
		int err = map_batch(buffer, &call);

		/* A process near its limit of descriptors can still take them one by one. */
		if (err == -EMFILE && call.request.count > 1)
			call.request.count = 1;
		else if (err)
			return err;
		else if (call.request.first >= call.reply.extents)
			return gm_error(buffer->mapped == call.reply.span ? 0 : -EPROTO,
					buffer->name);
	}
}

static int apply_grants(struct gpumem_buffer *buffer, size_t count)
{
	int err;

	if (!buffer->mapped)
		return 0;
	err = gm_card_enter(buffer->card, buffer->name);
	if (err)
		return err;
	err = GM_CUDA(buffer->card->driver, buffer->name, cuMemSetAccess, buffer->base,
		      buffer->mapped, buffer->grants, count);
	gm_card_leave(buffer->card);
	return err;
}

int gm_mapping_make(struct gpumem_buffer *buffer)
{
	int err = gm_card_enter(buffer->card, buffer->name);

	if (err)
		return err;
	err = map_extents(buffer) ?: apply_grants(buffer, buffer->grant_count);
	if (err)
		gm_mapping_clear(buffer);
	gm_card_leave(buffer->card);
	return err;
}

CUresult gm_mapping_clear(struct gpumem_buffer *buffer)
{
	CUresult code;
	bool pushed;

	if (!buffer->mapped)
		return CUDA_SUCCESS;
	/* Unmapping needs no context, so try it even if the push fails. */
	pushed = !gm_card_push(buffer->card);
	code = buffer->card->driver->cuMemUnmap(buffer->base, buffer->mapped);
	if (pushed)
		gm_card_leave(buffer->card);
	if (!code)
		buffer->mapped = 0;
	return code;
}

int gm_mapping_add_grant(struct gpumem_buffer *buffer, int ordinal)
{
	size_t count = buffer->grant_count;
	CUmemAccessDesc *grants;
	int err;

	for (size_t i = 0; i < count; i++)
		if (buffer->grants[i].location.id == ordinal)
			return 0;
	grants = reallocarray(buffer->grants, count + 1, sizeof(*grants));
	if (!grants)
		return gm_error(-ENOMEM, buffer->name);
	buffer->grants = grants;
	grants[count] = (CUmemAccessDesc){
		.location = { CU_MEM_LOCATION_TYPE_DEVICE, ordinal },
		.flags = buffer->flags & GPUMEM_BUFFER_WRITABLE ?
				 CU_MEM_ACCESS_FLAGS_PROT_READWRITE :
				 CU_MEM_ACCESS_FLAGS_PROT_READ,
	};
	err = apply_grants(buffer, count + 1);
	if (err)
		return err;
	buffer->grant_count++;
	gm_process_lock();
	buffer->gpus |= gm_gpu_bit(ordinal);
	gm_process_unlock();
	return 0;
}

CUresult gm_mapping_wait(const struct gpumem_buffer *buffer, const struct gm_card **synced)
{
	struct gm_card *cards = buffer->card - buffer->card->ordinal;
	CUresult worst = CUDA_SUCCESS;

	if (buffer->flags & GPUMEM_BUFFER_UNMAPPED)
		return CUDA_SUCCESS;
	for (size_t i = 0; i < buffer->grant_count; i++) {
		const struct gm_card *card = &cards[buffer->grants[i].location.id];
		CUresult code = card == *synced ? CUDA_SUCCESS : gm_card_wait(card);

		if (code && !gm_driver_sticky(code))
			return code;
		worst = code ?: worst;
		*synced = card;
	}
	return worst;
}

int gm_mapping_sync(const struct gpumem_buffer *buffer, const struct gm_card **synced)
{
	return gm_cuda_check(buffer->card->driver, buffer->name, "cuCtxSynchronize",
			     gm_mapping_wait(buffer, synced));
}
