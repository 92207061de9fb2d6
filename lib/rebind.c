// SPDX-License-Identifier: Apache-2.0
/*
 * Putting other files at buffers' addresses.
 *
 * Each new file is leased through a buffer of its own that has no addresses, and the two buffers
 * then exchange their files. A firm buffer is a lease meanwhile. That keeps its old file alive
 * while it is not mapped, so a failure can be undone by exchanging again.
 */
#include <stdlib.h>

#include "lib/lease.h"

struct rebind {
	size_t count;
	struct gpumem_buffer **buffers, **others;
	struct gpumem_buffer **wanted; /* room for the firm ones */
	struct gm_wire_wish *items;
	uint64_t *ids; /* the attachments that the shifts refer to */
};

/* Lease the new file, and give @other the place that it will have in @buffer's addresses. */
static int prepare(const struct gpumem_rebinding *entry, struct gpumem_buffer **other, uint64_t *id)
{
	const struct gpumem_buffer *buffer = entry->buffer;
	struct gm_call call = { .request.flags = GM_WIRE_START };
	const struct gm_wire_reply *file = &call.reply;
	uint64_t offset, front, total;
	int err = gm_attach_bare(buffer, entry->fd, other);

	if (err)
		return err;
	if ((*other)->session != buffer->session)
		return gm_error_lost(buffer);
	if ((*other)->card != buffer->card)
		return gm_error_say(-EXDEV, (*other)->name, "it is on another GPU than %s; copy it",
				    buffer->name);
	gm_process_lock();
	*id = buffer->id;
	offset = buffer->front + buffer->start + (uint64_t)entry->shift;
	total = buffer->front + buffer->reserved;
	(*other)->base = buffer->base - buffer->front;
	gm_process_unlock();

	call.request.count = (uint32_t)(offset % gm_buffer_granule(*other));
	front = offset - call.request.count;
	if (front <= total)
		err = gm_lease_make(*other, false, &call);
	if (err)
		return err;
	if (front > total || file->span > total - front)
		return gm_error_say(-ERANGE, (*other)->name,
				    "it does not fit the addresses of %s; attach it anew",
				    buffer->name);
	if (!gm_mapping_is_sane(file) || (file->size && file->start != call.request.count))
		return gm_error(-EPROTO, (*other)->name);
	(*other)->base += front;
	(*other)->front = front;
	(*other)->generation = file->generation;
	(*other)->size = file->size;
	(*other)->start = file->start;
	return 0;
}

#define SWAP(a, b)                     \
	do {                           \
		__auto_type was = (a); \
		(a) = (b);             \
		(b) = was;             \
	} while (0)

static void exchange_all(const struct rebind *job)
{
	gm_process_lock();
	for (size_t i = 0; i < job->count; i++) {
		struct gpumem_buffer *buffer = job->buffers[i], *other = job->others[i];

		buffer->reserved += buffer->front - other->front;
		SWAP(buffer->front, other->front);
		SWAP(buffer->base, other->base);
		SWAP(buffer->start, other->start);
		SWAP(buffer->size, other->size);
		SWAP(buffer->id, other->id);
		SWAP(buffer->handle, other->handle);
		SWAP(buffer->generation, other->generation);
		SWAP(buffer->lease, other->lease);
		buffer->lease->buffer = buffer;
		if (other->lease)
			other->lease->buffer = other;
	}
	gm_process_unlock();
}

/* Make each buffer a lease that is not mapped. */
static int unmap_all(const struct rebind *job)
{
	int err = 0;

	for (size_t i = 0; !err && i < job->count; i++)
		if (!job->buffers[i]->lease)
			err = gm_lease_resume(job->buffers[i]);
	for (size_t i = 0; !err && i < job->count; i++)
		err = gm_recall_release(job->buffers[i]->lease, job->buffers[i]->lease->serial);
	return err;
}

/* Map the buffers that should be firm, and make them so. */
static int restore_firm(const struct rebind *job, int timeout_ms)
{
	size_t count = 0;
	int err;

	for (size_t i = 0; i < job->count; i++)
		if (job->buffers[i]->lease && !(job->buffers[i]->flags & GPUMEM_BUFFER_SWAPPABLE))
			job->wanted[count++] = job->buffers[i];
	if (!count)
		return 0;
	err = gm_lease_acquire(job->wanted, count, job->items, count, timeout_ms,
			       gm_deadline(timeout_ms));
	gm_process_lock();
	for (size_t i = 0; !err && i < count; i++)
		job->wanted[i]->lease->serial++;
	gm_process_unlock();
	for (size_t i = 0; !err && i < count; i++)
		err = gm_lease_map(job->wanted[i]);
	for (size_t i = 0; !err && i < count; i++)
		err = gm_lease_end(job->wanted[i]);
	return err;
}

static void undo(const struct rebind *job, bool exchanged)
{
	const struct gm_name why = gm_error_save();

	if (exchanged) {
		/* This fails only if the daemon or the GPU has died. */
		unmap_all(job);
		for (size_t i = 0; i < job->count; i++) {
			gm_mapping_clear(job->buffers[i]);
			job->buffers[i]->flags |= GPUMEM_BUFFER_UNMAPPED;
		}
		exchange_all(job);
	}
	restore_firm(job, GPUMEM_MOUNT_WAIT);
	for (size_t i = 0; i < job->count; i++)
		if (job->buffers[i]->lease)
			job->buffers[i]->flags |= GPUMEM_BUFFER_SWAPPABLE;
	gm_error_restore(&why);
}

static int check_claimed(const struct rebind *job)
{
	const struct gm_card *synced = NULL;
	int err = 0;

	for (size_t i = 0; !err && i < job->count; i++) {
		const struct gpumem_buffer *buffer = job->buffers[i];

		if (buffer->flags & GPUMEM_BUFFER_RELEASED)
			return gm_error_released(buffer);
		if (buffer->id != job->ids[i])
			return gm_error_say(-EAGAIN, buffer->name,
					    "another thread has rebound it meanwhile; try again");
		err = gm_mapping_sync(buffer, &synced);
	}
	if (!err && !gm_wire_is_up(job->buffers[0]->session))
		return gm_error(-ENOTCONN, job->buffers[0]->name);
	return err;
}

static int rebind_claimed(const struct rebind *job, int timeout_ms)
{
	int err = unmap_all(job);
	bool exchanged = !err;

	if (exchanged) {
		exchange_all(job);
		err = restore_firm(job, timeout_ms);
	}
	if (err)
		undo(job, exchanged);
	return err;
}

static int check_entry(const struct gpumem_rebinding *list, size_t i)
{
	const struct gpumem_buffer *buffer = list[i].buffer;

	if (list[i].reserved[0] || list[i].reserved[1] || list[i].reserved[2])
		return gm_error_say(-EINVAL, buffer->name, "the reserved words must be zero");
	if (!buffer->margin)
		return gm_error_say(-EINVAL, buffer->name,
				    "only a buffer that was attached by its path or descriptor can "
				    "be rebound");
	if (buffer->mount != list[0].buffer->mount)
		return gm_error_say(-EXDEV, buffer->name,
				    "it was attached through another struct gpumem than the rest; "
				    "rebind it apart");
	for (size_t earlier = 0; earlier < i; earlier++)
		if (list[earlier].buffer == buffer)
			return gm_error_say(-EINVAL, buffer->name, "it is listed twice");
	return gm_process_check(buffer->session->epoch, buffer->name);
}

static int rebind(const struct rebind *job, const struct gpumem_rebinding *list, int timeout_ms)
{
	struct gpumem_buffer *first;
	int err = 0;

	for (size_t i = 0; !err && i < job->count; i++) {
		job->buffers[i] = list[i].buffer;
		err = check_entry(list, i) ?: prepare(&list[i], &job->others[i], &job->ids[i]);
	}
	if (!err)
		err = gm_attachment_claim_unused(job->buffers, job->count, &first);
	if (err)
		return err;
	err = check_claimed(job) ?: rebind_claimed(job, timeout_ms);
	gm_attachment_unclaim(first);
	return err;
}

int gpumem_rebind(const struct gpumem_rebinding *list, size_t count, int timeout_ms)
{
	struct rebind job = { .count = count };
	int err;

	if (!count)
		return 0;
	if (count > GM_WIRE_MAX_ACQUIRE)
		return gm_error_say(-E2BIG, list[0].buffer->name,
				    "too many buffers; rebind at most %u at once",
				    GM_WIRE_MAX_ACQUIRE);
	job.buffers = calloc(3 * count, sizeof(struct gpumem_buffer *));
	job.items = calloc(count, sizeof(*job.items));
	job.ids = calloc(count, sizeof(*job.ids));
	if (job.buffers && job.items && job.ids) {
		job.others = job.buffers + count;
		job.wanted = job.others + count;
		err = rebind(&job, list, timeout_ms);
		for (size_t i = 0; i < count && job.others[i]; i++)
			gm_attachment_end(job.others[i], 0);
	} else {
		err = gm_error(-ENOMEM, list[0].buffer->name);
	}
	free(job.buffers);
	free(job.items);
	free(job.ids);
	return err;
}
