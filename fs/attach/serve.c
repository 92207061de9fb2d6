// SPDX-License-Identifier: Apache-2.0
#include "fs/attach/serve.h"

#include <sys/param.h>

#include "fs/attach/serve_lease.h"
#include "fs/daemon/settings.h"

static int add_slot(struct gm_connection *connection, struct gm_right right, struct slot **slot)
{
	const struct gm_attachment_record saved = {
		.connection = connection->saved.key,
		.id = ++connection->last_id,
		.handle = right.handle,
		.flags = right.writable ? GM_ATTACHMENT_WRITABLE : 0,
	};
	int err = gm_connection_take(connection, GM_QUOTA_HOLDS);

	if (err)
		return err;
	*slot = gm_slot_add(connection, saved);
	if (!*slot) {
		gm_connection_give(connection, GM_QUOTA_HOLDS);
		return -ENOMEM;
	}
	if (!gm_journal_reserve(connection->fs->supervision.journal, sizeof(saved),
				&(*slot)->attachment.slot))
		return 0;
	gm_slot_free(connection, *slot, NULL);
	return -ENOMEM;
}

static int redeem(struct server *server)
{
	struct gm_connection *connection = server->connection;
	struct gm_fs *fs = connection->fs;
	struct gm_right right;
	struct slot *slot = NULL;
	gm_slot ticket;
	int err = gm_ticket_redeem(&fs->tickets, server->in.request.secret, &right, &ticket);

	if (err)
		return err;
	err = add_slot(connection, right, &slot);
	gm_tree_lock(&fs->tree);
	gm_batch_drop(&fs->tree.batch, ticket);
	if (!err) {
		server->reply.id = slot->id;
		gm_attach_save(fs, &slot->attachment, 0, 0);
		gm_connection_save(connection);
	}
	gm_server_settle(server, err);
	gm_tree_unlock(&fs->tree);
	return err;
}

/* Mark the items' slots as ACQUIRING, up to the first bad one. *@count: how many were marked. */
static int claim(struct server *server, struct gm_attachment **set, uint32_t *count)
{
	for (*count = 0; *count < server->in.request.count; ++*count) {
		const struct gm_wire_wish *item = &server->in.items[*count];
		struct slot *slot = gm_slot_find(server->connection, item->id);
		bool malformed = item->flags & ~GM_WIRE_UNCHANGED || item->reserved ||
				 (slot && slot->state == LEASED);

		if (malformed || !slot || slot->state != RELEASED) {
			server->reply.failed = *count;
			return malformed ? -EINVAL : -EBADF;
		}
		slot->state = ACQUIRING;
		set[*count] = &slot->attachment;
	}
	return 0;
}

/* Attaching to write changes the version, so a successor could not check it again. */
static void note_checked(struct gm_op *op)
{
	struct server *server = (struct server *)op;

	gm_tree_lock(&server->connection->fs->tree);
	gm_pending_mark(server->pending, GM_REQUEST_CHECKED);
	gm_tree_unlock(&server->connection->fs->tree);
}

static int acquire_firm(struct server *server)
{
	struct gm_connection *connection = server->connection;
	struct gm_attachment *set[GM_WIRE_MAX_ACQUIRE];
	uint32_t count;
	int err = claim(server, set, &count);

	if (!err) {
		gm_server_make_way(server);
		err = gm_attach_acquire(&server->op, connection->fs, set, server->in.items, count,
					note_checked, &server->reply.failed);
	}
	gm_tree_lock(&connection->fs->tree);
	for (uint32_t i = 0; !err && i < count; i++)
		gm_attach_save(connection->fs, set[i], GM_ATTACHMENT_LISTED | GM_ATTACHMENT_MAPPED,
			       0);
	if (!err)
		gm_server_settle(server, 0);
	gm_tree_unlock(&connection->fs->tree);
	gm_connection_lock(connection);
	for (uint32_t i = 0; i < count; i++)
		((struct slot *)set[i])->state = err ? RELEASED : ACQUIRED;
	gm_connection_unlock(connection);
	return err;
}

static int acquire(struct server *server)
{
	const struct gm_wire_request *request = &server->in.request;

	server->op.park = server->park;
	server->op.own_wait = true;
	server->op.wait_ms = request->flags & GM_WIRE_TIMEOUT ?
				     request->timeout_ms :
				     gm_settings_get(server->connection->fs).wait_ms;
	if (server->op.wait_ms < UINT32_MAX) /* it may have waited for a predecessor */
		server->op.wait_ms -=
			MIN(server->op.wait_ms,
			    (gm_now_ns() - server->pending->record.began_ns) / GM_NS_PER_MS);
	if (gm_server_wants_leases(server))
		return gm_serve_acquire_leases(server);
	return request->flags & ~GM_WIRE_TIMEOUT ? -EINVAL : acquire_firm(server);
}

static bool is_mapped(struct slot *slot)
{
	return slot->state == LEASED ? gm_leased_is_mapped(&slot->attachment) :
				       slot->state == ACQUIRED;
}

static int export(struct server *server)
{
	const struct gm_wire_request *request = &server->in.request;
	struct slot *slot = gm_slot_find(server->connection, request->id);

	if (!slot || !is_mapped(slot))
		return -EBADF;
	gm_server_await_reader(server);
	return gm_attach_export(&slot->attachment, request->first, request->count, &server->reply,
				server->fds);
}

static int release(struct server *server, bool forget)
{
	struct gm_connection *connection = server->connection;
	struct slot *slot = gm_slot_find(connection, server->in.request.id);

	if (slot && slot->state == LEASED && !forget)
		return gm_serve_release_lease(server, slot);
	if (!slot || (!forget && slot->state != ACQUIRED && !slot->owed) ||
	    gm_slot_release(connection, slot))
		return -EBADF;
	server->reply.version = slot->version;
	if (forget) {
		gm_slot_free(connection, slot, server);
		return 0;
	}
	gm_tree_lock(&connection->fs->tree);
	slot->attachment.saved.version = slot->version;
	gm_attach_save(connection->fs, &slot->attachment, 0,
		       GM_ATTACHMENT_MAPPED | GM_ATTACHMENT_RELEASING);
	gm_server_settle(server, 0);
	gm_tree_unlock(&connection->fs->tree);
	return 0;
}

static uint32_t flags_of(uint16_t op)
{
	if (op == GM_WIRE_ACQUIRE)
		return GM_WIRE_TIMEOUT | GM_WIRE_OFFERS | GM_WIRE_TAKE;
	return op == GM_WIRE_LEASE ? GM_WIRE_START : 0;
}

int gm_serve(struct server *server)
{
	const struct gm_wire_request *request = &server->in.request;

	if (request->flags & ~flags_of(request->op))
		return -EINVAL;
	if (server->pending->record.flags & GM_REQUEST_TRUNCATED)
		return -ENOMEM;
	switch (request->op) {
	case GM_WIRE_REDEEM:
		return redeem(server);
	case GM_WIRE_ACQUIRE:
		return acquire(server);
	case GM_WIRE_EXPORT:
		return export(server);
	case GM_WIRE_RELEASE:
	case GM_WIRE_FORGET:
		return release(server, request->op == GM_WIRE_FORGET);
	case GM_WIRE_SUBSCRIBE:
		return gm_serve_subscribe(server);
	case GM_WIRE_LEASE:
		return gm_serve_lease(server);
	case GM_WIRE_UNLEASE:
		return gm_serve_unlease(server);
	default:
		return -EOPNOTSUPP;
	}
}
