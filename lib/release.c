// SPDX-License-Identifier: Apache-2.0
/* Unmapping buffers so that they can be swapped out, and mapping them at the same address. */
#include <stdlib.h>

#include "lib/lease.h"

static bool is_released(const struct gpumem_buffer *buffer)
{
	return buffer->flags & GPUMEM_BUFFER_RELEASED;
}

/* Send RELEASE, and record the version that the next acquire will expect. Silent. */
static int drop_hold(struct gpumem_buffer *buffer)
{
	struct gm_call call = { .request = { .op = GM_WIRE_RELEASE, .id = buffer->id } };
	int err = gm_wire_call(buffer->session, &call);

	if (!err)
		buffer->version = call.reply.version;
	return err;
}

static int release_one(struct gpumem_buffer *buffer)
{
	int err = gm_cuda_check(buffer->card->driver, buffer->name, "cuMemUnmap",
				gm_mapping_clear(buffer));

	if (err)
		return err;
	buffer->flags |= GPUMEM_BUFFER_RELEASED;
	return gm_error(drop_hold(buffer), buffer->name);
}

static int release_claimed(struct gpumem_buffer *first)
{
	const struct gm_card *synced = NULL;
	struct gpumem_buffer *buffer;
	int err = 0;

	gm_for_each_claimed(buffer, first) {
		if (is_released(buffer))
			continue;
		if (!gm_wire_is_up(buffer->session))
			return gm_error_say(
				-ENOTCONN, buffer->name,
				"its daemon has gone, so this mapping is the only copy; "
				"keep it, or detach it");
		err = gm_mapping_sync(buffer, &synced);
		if (err)
			return err;
	}
	gm_for_each_claimed(buffer, first)
		if (!err && !is_released(buffer))
			err = buffer->lease ? gm_lease_release(buffer) : release_one(buffer);
	return err;
}

int gpumem_release(struct gpumem_buffer *const *buffers, size_t count)
{
	struct gpumem_buffer *first;
	int err = gm_attachment_claim_unused(buffers, count, &first);

	if (err)
		return err;
	err = release_claimed(first);
	gm_attachment_unclaim(first);
	return err;
}

static int explain(int err, const struct gpumem_buffer *buffer, unsigned int flags)
{
	if (err == -ENOTCONN)
		return gm_error_lost(buffer);
	if (err != -ESTALE)
		return gm_error(err, buffer->name);
	if (flags & GPUMEM_ACCEPT_WRITES)
		return gm_error_say(err, buffer->name,
				    "it was deleted, replaced or resized after its release; attach "
				    "it again");
	return gm_error_say(
		err, buffer->name,
		"it was written, deleted, replaced or resized after its release; accept "
		"the writes, or attach it again");
}

static int hold_all(struct gpumem_buffer **wanted, size_t count, unsigned int flags, int timeout_ms)
{
	struct gm_wire_wish *items = calloc(count, sizeof(*items));
	struct gm_call call = {
		.request = { .op = GM_WIRE_ACQUIRE, .count = (uint32_t)count },
		.items = items,
	};
	uint32_t own_ms;
	int err;

	if (!items)
		return gm_error(-ENOMEM, wanted[0]->name);
	if (gm_timeout_is_own(timeout_ms, &own_ms)) {
		call.request.flags = GM_WIRE_TIMEOUT;
		call.request.timeout_ms = own_ms;
	}
	for (size_t i = 0; i < count; i++) {
		items[i].id = wanted[i]->id;
		items[i].generation = wanted[i]->generation;
		if (!(flags & GPUMEM_ACCEPT_WRITES)) {
			items[i].flags = GM_WIRE_UNCHANGED;
			items[i].version = wanted[i]->version;
		}
	}
	err = gm_wire_call(wanted[0]->session, &call);
	free(items);
	return explain(err, wanted[call.reply.failed < count ? call.reply.failed : 0], flags);
}

static int map_all(struct gpumem_buffer **wanted, size_t count)
{
	int err = 0;

	for (size_t i = 0; !err && i < count; i++) {
		err = gm_mapping_make(wanted[i]);
		if (!err && wanted[i]->flags & GPUMEM_BUFFER_SWAPPABLE)
			err = gm_lease_resume(wanted[i]);
	}
	for (size_t i = 0; i < count; i++) {
		if (err && wanted[i]->lease) {
			gm_lease_release(wanted[i]);
		} else if (err) {
			gm_mapping_clear(wanted[i]);
			drop_hold(wanted[i]);
		} else {
			wanted[i]->flags &= ~GPUMEM_BUFFER_RELEASED;
		}
	}
	return err;
}

/* Collect the claimed buffers that are released in @wanted. */
static int gather(struct gpumem_buffer *first, struct gpumem_buffer **wanted, size_t *found)
{
	struct gpumem_buffer *buffer;
	unsigned int count = 0;

	gm_for_each_claimed(buffer, first) {
		if (!is_released(buffer))
			continue;
		if (count && buffer->mount != wanted[0]->mount)
			return gm_error_say(
				-EXDEV, buffer->name,
				"it was attached through another struct gpumem than the "
				"rest; acquire it apart");
		if (count && buffer->session != wanted[0]->session)
			return gm_error_lost(gm_wire_is_up(buffer->session) ? wanted[0] : buffer);
		if (count == GM_WIRE_MAX_ACQUIRE)
			return gm_error_say(-E2BIG, buffer->name,
					    "too many buffers; acquire at most %u at once", count);
		wanted[count++] = buffer;
	}
	*found = count;
	return 0;
}

int gpumem_acquire(struct gpumem_buffer *const *buffers, size_t count, unsigned int flags,
		   int timeout_ms)
{
	struct gpumem_buffer *first, **wanted;
	size_t found = 0;
	int result;

	if (!count)
		return 0;
	wanted = calloc(count, sizeof(*wanted));
	if (!wanted)
		return gm_error(-ENOMEM, buffers[0]->name);
	result = gm_error_flags(flags, GPUMEM_ACCEPT_WRITES, buffers[0]->name);
	if (!result)
		result = gm_attachment_claim(buffers, count, &first);
	if (result)
		goto free_wanted;
	result = gather(first, wanted, &found);
	if (found)
		result = hold_all(wanted, found, flags, timeout_ms) ?: map_all(wanted, found);
	gm_attachment_unclaim(first);
free_wanted:
	free(wanted);
	return result;
}
