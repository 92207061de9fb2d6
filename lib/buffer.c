// SPDX-License-Identifier: Apache-2.0
/*
 * A buffer's properties, locking and destruction. It may have many uses at once, but a call that
 * changes its mapping must first claim it.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/lease.h"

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

uint64_t gm_buffer_granule(const struct gpumem_buffer *buffer)
{
	return buffer->session->granules[gpumem_buffer_device(buffer)];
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

static struct gpumem_buffer *find(uint64_t address)
{
	struct gpumem_buffer *buffer;

	LIST_FOREACH(buffer, &all_buffers, link)
		if (address - gpumem_buffer_pointer(buffer) < buffer->size)
			break;
	return buffer;
}

int gpumem_locate(uint64_t address, char *path, size_t size, uint64_t *offset)
{
	const struct gpumem_buffer *buffer;
	char name[32];
	int err = 0;

	gm_process_lock();
	buffer = find(address);
	if (buffer) {
		*offset = address - gpumem_buffer_pointer(buffer);
		err = gm_text_copy(path, size, buffer->published ?: buffer->name);
	}
	gm_process_unlock();
	if (buffer)
		return err;
	snprintf(name, sizeof(name), "%#" PRIx64, address);
	return gm_error_say(-ENOENT, name, "not in any file that this process has attached");
}

struct gpumem_buffer *gm_attachment_leased_at(const struct gm_session *session, uint64_t address)
{
	struct gpumem_buffer *buffer;

	gm_process_lock();
	buffer = session->subscription ? find(address) : NULL;
	if (buffer && (buffer->session != session || !buffer->lease))
		buffer = NULL;
	gm_process_unlock();
	return buffer;
}

static int check_all(struct gpumem_buffer *const *buffers, size_t count)
{
	int err = 0;

	for (size_t i = 0; !err && i < count; i++)
		err = gm_process_check(buffers[i]->session->epoch, buffers[i]->name);
	return err;
}

/* With the lock, claim all the buffers or none. Return: whether it did. */
static bool try_claim(struct gpumem_buffer *const *buffers, size_t count, bool unused,
		      struct gpumem_buffer **first)
{
	for (size_t i = 0; i < count; i++)
		if (buffers[i]->claimed || (unused && (buffers[i]->uses || buffers[i]->askers)))
			return false;
	for (size_t i = 0; i < count; i++) {
		if (buffers[i]->claimed)
			continue;
		buffers[i]->claimed = true;
		*first = buffers[i];
		first = &buffers[i]->next_claimed;
	}
	*first = NULL;
	return true;
}

int gm_attachment_claim(struct gpumem_buffer *const *buffers, size_t count,
			struct gpumem_buffer **first)
{
	int err = check_all(buffers, count);

	if (err)
		return err;
	gm_process_lock();
	while (!try_claim(buffers, count, false, first))
		gm_process_wait();
	gm_process_unlock();
	return 0;
}

/* With the lock. New uses are held back meanwhile, or busy threads could keep it waiting. */
static int await_unused(struct gpumem_buffer *const *buffers, size_t count,
			struct gpumem_buffer **first)
{
	int err = 0;

	for (size_t i = 0; i < count; i++)
		if (buffers[i]->uses && gm_use_inside(buffers[i]))
			return gm_error_say(-EDEADLK, buffers[i]->name,
					    "this thread is inside a use of it; end that first");
	for (size_t i = 0; i < count; i++)
		if (!buffers[i]->barred++)
			buffers[i]->barred_ns = gm_now_ns();
	gm_use_watch(1);
	gm_use_pause_locked(GM_PAUSE_AFTER_NS);
	while (!err && !try_claim(buffers, count, true, first))
		err = gm_error(gm_process_sleep(GM_NEVER), buffers[0]->name);
	gm_use_resume_locked();
	gm_use_watch(-1);
	for (size_t i = 0; i < count; i++)
		buffers[i]->barred--;
	return err;
}

int gm_attachment_claim_unused(struct gpumem_buffer *const *buffers, size_t count,
			       struct gpumem_buffer **first)
{
	int err = check_all(buffers, count);

	if (err)
		return err;
	gm_process_lock();
	if (!try_claim(buffers, count, true, first))
		err = await_unused(buffers, count, first);
	gm_process_unlock();
	return err;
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
		buffer->card->driver->cuMemAddressFree(buffer->base - buffer->front,
						       buffer->front + buffer->reserved);
	if (buffer->id)
		gm_wire_call(buffer->session, &forget);
	if (buffer->flags & GPUMEM_BUFFER_TEMPORARY)
		gm_session_ioctl(buffer->session, disposal, &file);
}

void gm_attachment_end(struct gpumem_buffer *buffer, unsigned long disposal)
{
	gm_process_lock();
	gm_lease_withdraw(buffer);
	if (buffer->listed)
		LIST_REMOVE(buffer, link);
	gm_process_unlock();
	if (buffer->session->epoch == gm_process_epoch())
		let_go(buffer, disposal);
	gm_lease_free(buffer);
	gm_session_put(buffer->session);
	gm_mount_put(buffer->mount);
	free(buffer->published);
	free(buffer->grants);
	free(buffer);
}
