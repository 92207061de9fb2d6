// SPDX-License-Identifier: Apache-2.0
/*
 * A buffer's properties, locking and destruction. Several copies may use a buffer at once, but a
 * call that changes its mapping must first claim it exclusively.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/internal.h"

static LIST_HEAD(, gpumem_buffer) all_buffers; /* under the lock */

uint64_t gpumem_buffer_pointer(const struct gpumem_buffer *buffer)
{
	return buffer->size ? buffer->base + buffer->start : 0;
}

void *gpumem_buffer_host(const struct gpumem_buffer *buffer)
{
	return buffer->card->host_pointers ? (void *)(uintptr_t)gpumem_buffer_pointer(buffer) :
					     NULL;
}

uint64_t gpumem_buffer_size(const struct gpumem_buffer *buffer)
{
	return buffer->size;
}

uint64_t gpumem_buffer_handle(const struct gpumem_buffer *buffer)
{
	return buffer->handle;
}

uint64_t gpumem_buffer_generation(const struct gpumem_buffer *buffer)
{
	return buffer->generation;
}

unsigned int gpumem_buffer_device(const struct gpumem_buffer *buffer)
{
	return GPUMEM_IOC_HANDLE_DEVICE(buffer->handle);
}

int gpumem_buffer_ordinal(const struct gpumem_buffer *buffer)
{
	return buffer->card->ordinal;
}

unsigned int gpumem_buffer_flags(const struct gpumem_buffer *buffer)
{
	return buffer->flags;
}

int gpumem_buffer_path(const struct gpumem_buffer *buffer, char *path, size_t size)
{
	int err;

	gm_process_lock();
	err = gm_text_copy(path, size, buffer->published ?: buffer->name);
	gm_process_unlock();
	return err;
}

void gm_attachment_list(struct gpumem_buffer *buffer)
{
	gm_process_lock();
	LIST_INSERT_HEAD(&all_buffers, buffer, link);
	buffer->listed = true;
	gm_process_unlock();
}

int gpumem_locate(uint64_t address, char *path, size_t size, uint64_t *offset)
{
	const struct gpumem_buffer *buffer;
	char name[32];
	int err = 0;

	gm_process_lock();
	LIST_FOREACH(buffer, &all_buffers, link) {
		if (address - gpumem_buffer_pointer(buffer) < buffer->size) {
			*offset = address - gpumem_buffer_pointer(buffer);
			err = gm_text_copy(path, size, buffer->published ?: buffer->name);
			break;
		}
	}
	gm_process_unlock();
	if (buffer)
		return err;
	snprintf(name, sizeof(name), "%#" PRIx64, address);
	return gm_error_say(-ENOENT, name, "not in any file that this process has attached");
}

static bool all_idle(struct gpumem_buffer *const *buffers, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (buffers[i]->claimed || buffers[i]->users)
			return false;
	return true;
}

int gm_attachment_claim(struct gpumem_buffer *const *buffers, size_t count,
			struct gpumem_buffer **first)
{
	for (size_t i = 0; i < count; i++) {
		int err = gm_process_check(buffers[i]->session->epoch, buffers[i]->name);

		if (err)
			return err;
	}
	gm_process_lock();
	while (!all_idle(buffers, count))
		gm_process_wait();
	for (size_t i = 0; i < count; i++) {
		if (buffers[i]->claimed)
			continue;
		buffers[i]->claimed = true;
		*first = buffers[i];
		first = &buffers[i]->next_claimed;
	}
	*first = NULL;
	gm_process_unlock();
	return 0;
}

void gm_attachment_unclaim(struct gpumem_buffer *first)
{
	struct gpumem_buffer *buffer;

	gm_process_lock();
	gm_for_each_claimed(buffer, first)
		buffer->claimed = false;
	gm_process_wake();
	gm_process_unlock();
}

int gm_attachment_use(struct gpumem_buffer *buffer, uint64_t offset, size_t size, bool write)
{
	int err = gm_process_check(buffer->session->epoch, buffer->name);

	if (err)
		return err;
	if (offset > buffer->size || size > buffer->size - offset)
		return gm_error_say(-ERANGE, buffer->name,
				    "%zu bytes at %" PRIu64 " lie outside its %" PRIu64, size,
				    offset, buffer->size);
	if (write && !(buffer->flags & GPUMEM_BUFFER_WRITABLE))
		return gm_error_say(-EBADF, buffer->name,
				    "it is attached read-only; attach it writable");
	gm_process_lock();
	while (buffer->claimed)
		gm_process_wait();
	if (buffer->flags & GPUMEM_BUFFER_RELEASED)
		err = gm_error_say(-ENXIO, buffer->name, "it is released; acquire it first");
	else
		buffer->users++;
	gm_process_unlock();
	return err;
}

void gm_attachment_unuse(struct gpumem_buffer *buffer)
{
	gm_process_lock();
	if (!--buffer->users)
		gm_process_wake();
	gm_process_unlock();
}

static int grant(struct gpumem_buffer *buffer, int ordinal)
{
	const struct gm_card *own = buffer->card;
	struct gm_card *peer;
	int reaches, err = gm_card_of_ordinal(buffer->mount, ordinal, &peer);

	if (err || peer == own)
		return err;
	err = GM_CUDA(own->driver, buffer->name, cuDeviceCanAccessPeer, &reaches, peer->device,
		      own->device);
	if (err)
		return err;
	if (!reaches)
		return gm_error_say(-EXDEV, buffer->name,
				    "GPU %d has no peer access to GPU %d; copy the file instead",
				    ordinal, own->ordinal);
	return gm_card_retain(peer, buffer->name) ?: gm_mapping_add_grant(buffer, ordinal);
}

int gpumem_grant(struct gpumem_buffer *buffer, int ordinal)
{
	struct gpumem_buffer *claimed;
	int err = gm_attachment_claim(&buffer, 1, &claimed);

	if (err)
		return err;
	err = grant(buffer, ordinal);
	gm_attachment_unclaim(claimed);
	return err;
}

/* Errors are ignored: if the daemon or the GPU is dead, the memory is already released. */
static void let_go(struct gpumem_buffer *buffer, unsigned long disposal)
{
	struct gm_call forget = { .request = { .op = GM_WIRE_FORGET, .id = buffer->id } };
	struct gpumem_ioc_file file = { .handle = buffer->handle };

	if (buffer->reserved && !gm_mapping_clear(buffer))
		buffer->card->driver->cuMemAddressFree(buffer->base, buffer->reserved);
	if (buffer->id)
		gm_wire_call(buffer->session, &forget);
	if (buffer->flags & GPUMEM_BUFFER_TEMPORARY)
		gm_session_ioctl(buffer->session, disposal, &file);
}

void gm_attachment_end(struct gpumem_buffer *buffer, unsigned long disposal)
{
	gm_process_lock();
	if (buffer->listed)
		LIST_REMOVE(buffer, link);
	gm_process_unlock();
	if (buffer->session->epoch == gm_process_epoch())
		let_go(buffer, disposal);
	gm_session_put(buffer->session);
	gm_mount_put(buffer->mount);
	free(buffer->published);
	free(buffer->grants);
	free(buffer);
}
