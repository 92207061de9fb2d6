// SPDX-License-Identifier: Apache-2.0
/* Making and ending leases, and asking the daemon to bring them in. */
#include <stdlib.h>
#include <string.h>

#include "lib/lease.h"

/* For fewer leases than this, the extra requests that offers take are not worth while. */
#define OFFERS_FROM 8

static struct gm_wire_record *take_record(struct gm_subscription *subscription)
{
	for (size_t word = 0; word < GM_WIRE_MAX_LEASES / 64; word++) {
		if (~subscription->taken[word]) {
			int bit = __builtin_ctzll(~subscription->taken[word]);

			subscription->taken[word] |= UINT64_C(1) << bit;
			return &subscription->records[word * 64 + bit];
		}
	}
	return NULL;
}

static uint32_t record_number(const struct gm_lease *lease)
{
	return (uint32_t)(lease->record - lease->subscription->records);
}

/* It is listed before the daemon hears of it, because a recall can overtake the reply. */
static int add(struct gpumem_buffer *buffer, struct gm_subscription *subscription, bool acquired)
{
	struct gm_lease *lease = malloc(sizeof(*lease));
	struct gm_wire_record *record;

	if (!lease)
		return gm_error(-ENOMEM, buffer->name);
	gm_process_lock();
	record = take_record(subscription);
	if (record) {
		*record = (struct gm_wire_record){ .uses = buffer->uses };
		*lease = (struct gm_lease){
			.buffer = buffer,
			.subscription = subscription,
			.record = record,
			.id = buffer->id,
			.serial = acquired,
			.work = acquired ? GM_WORK_QUEUED : GM_WORK_NONE,
			.listed = true,
		};
		LIST_INSERT_HEAD(&subscription->leases[lease->id % GM_LEASE_BUCKETS], lease,
				 bucket);
		buffer->lease = lease;
	}
	gm_process_unlock();
	if (record)
		return 0;
	free(lease);
	return gm_error_say(-EDQUOT, buffer->name,
			    "one client can have only %u swappable buffers; detach some",
			    GM_WIRE_MAX_LEASES);
}

static void unlist(struct gm_lease *lease)
{
	if (!lease || !lease->listed)
		return;
	gm_gate_recall(lease, 0);
	gm_recall_drop_offer(lease);
	LIST_REMOVE(lease, bucket);
	lease->listed = false;
}

void gm_lease_withdraw(struct gpumem_buffer *buffer)
{
	if (buffer->session->epoch != gm_process_epoch())
		return;
	while (buffer->claimed)
		gm_process_wait();
	gm_use_forget(buffer);
	unlist(buffer->lease);
}

void gm_lease_free(struct gpumem_buffer *buffer)
{
	struct gm_lease *lease = buffer->lease;

	gm_process_lock();
	if (lease && buffer->session->epoch == gm_process_epoch()) {
		const uint32_t number = record_number(lease);

		unlist(lease);
		lease->subscription->taken[number / 64] &= ~(UINT64_C(1) << number % 64);
	}
	buffer->lease = NULL;
	gm_process_unlock();
	free(lease);
}

int gm_error_deleted(const struct gpumem_buffer *buffer)
{
	return gm_error_say(-ESTALE, buffer->name, "it was deleted; load it and attach it again");
}

int gm_lease_make(struct gpumem_buffer *buffer, bool acquired, struct gm_call *call)
{
	struct gm_subscription *subscription;
	int err = gm_recall_subscribe(buffer, &subscription) ?: add(buffer, subscription, acquired);

	if (err)
		return err;
	call->request.op = GM_WIRE_LEASE;
	call->request.id = buffer->id;
	call->request.first = record_number(buffer->lease);
	err = gm_wire_call(buffer->session, call);
	if (err)
		gm_lease_free(buffer);
	else if (!acquired)
		buffer->flags |= GPUMEM_BUFFER_UNMAPPED;
	if (err == -EBUSY)
		return gm_error_say(err, buffer->name,
				    "it is attached at an alignment that does not suit these "
				    "addresses; see gpumem who, or attach it anew");
	return err == -ESTALE ? gm_error_deleted(buffer) : gm_error(err, buffer->name);
}

int gm_lease_end(struct gpumem_buffer *buffer)
{
	struct gm_call call = { .request = { .op = GM_WIRE_UNLEASE, .id = buffer->id } };
	int err = gm_wire_call(buffer->session, &call);

	/* A dead daemon has no leases. */
	if (err && err != -ENOTCONN)
		return gm_error(err, buffer->name);
	buffer->version = call.reply.version;
	gm_lease_free(buffer);
	return 0;
}

int gm_lease_release(struct gpumem_buffer *buffer)
{
	int err = gm_recall_release(buffer->lease, buffer->lease->serial) ?: gm_lease_end(buffer);

	if (err)
		return err;
	buffer->flags |= GPUMEM_BUFFER_RELEASED;
	buffer->flags &= ~GPUMEM_BUFFER_UNMAPPED;
	return 0;
}

int gm_lease_resume(struct gpumem_buffer *buffer)
{
	return gm_lease_make(buffer, true, &(struct gm_call){ 0 });
}

int gm_lease_map(struct gpumem_buffer *buffer)
{
	int err = buffer->flags & GPUMEM_BUFFER_UNMAPPED ? gm_mapping_make(buffer) : 0;

	if (!err)
		buffer->flags &= ~GPUMEM_BUFFER_UNMAPPED;
	return err == -ENOTCONN ? gm_error_lost(buffer) : err;
}

static int explain(int err, const struct gpumem_buffer *buffer, struct gm_wire_reply *reply)
{
	const char *text = (const char *)reply->sizes;

	if (err == -ENOTCONN)
		return gm_error_lost(buffer);
	if (err == -ESTALE)
		return gm_error_deleted(buffer);
	if (err == -EAGAIN)
		return gm_error_say(
			-ENOSPC, buffer->name,
			"there is no room yet, and too many requests wait for it; allow "
			"more time");
	if (err && *text)
		return gm_error_say(err, buffer->name, "%.*s", (int)sizeof(reply->sizes), text);
	if (err == -EDEADLK)
		return gm_error_say(
			err, buffer->name,
			"nested uses are waiting for each other's memory; begin one use "
			"of all the buffers at once");
	return gm_error(err, buffer->name);
}

static int ask(struct gm_session *session, struct gm_call *call, int timeout_ms, uint64_t deadline)
{
	call->request.op = GM_WIRE_ACQUIRE;
	call->request.flags |= timeout_ms == GPUMEM_MOUNT_WAIT ? 0 : GM_WIRE_TIMEOUT;
	for (;;) {
		int err, left = gm_deadline_left(deadline, timeout_ms < 0 ? INT_MAX : timeout_ms);

		if (call->request.flags & GM_WIRE_TIMEOUT)
			call->request.timeout_ms = timeout_ms < 0 ? UINT32_MAX : (uint64_t)left;
		err = gm_wire_call(session, call);
		if (err != -EAGAIN || !left)
			return err;
		if (nanosleep(&(struct timespec){ .tv_nsec = GM_TICK_NS }, NULL))
			return -EINTR;
	}
}

int gm_lease_acquire(struct gpumem_buffer *const *buffers, size_t wanted,
		     struct gm_wire_wish *items, size_t count, int timeout_ms, uint64_t deadline)
{
	struct gm_call call = { .request.count = (uint32_t)count, .items = items };
	int err;

	for (size_t i = 0; i < wanted; i++)
		items[i] = (struct gm_wire_wish){ .id = buffers[i]->id };
	if (wanted >= OFFERS_FROM)
		call.request.flags = GM_WIRE_OFFERS;
	err = ask(buffers[0]->session, &call, timeout_ms, deadline);
	return explain(err, buffers[call.reply.failed < wanted ? call.reply.failed : 0],
		       &call.reply);
}

static bool needs_lease(const struct gpumem_buffer *buffer)
{
	return !(buffer->flags & (GPUMEM_BUFFER_SWAPPABLE | GPUMEM_BUFFER_RELEASED));
}

int gpumem_make_swappable(struct gpumem_buffer *const *buffers, size_t count)
{
	struct gpumem_buffer *first, *buffer;
	int err = gm_attachment_claim(buffers, count, &first);

	if (err)
		return err;
	gm_for_each_claimed(buffer, first)
		if (!err && needs_lease(buffer))
			err = gm_lease_resume(buffer);
	gm_for_each_claimed(buffer, first) {
		if (err && needs_lease(buffer) && buffer->lease)
			gm_lease_end(buffer);
		if (!err || buffer->lease)
			buffer->flags |= GPUMEM_BUFFER_SWAPPABLE;
	}
	gm_attachment_unclaim(first);
	return err;
}
