// SPDX-License-Identifier: Apache-2.0
#include "fs/attach/serve_lease.h"

#include "fs/attach/pause.h"
#include "fs/daemon/refusal.h"

int gm_serve_subscribe(struct server *server)
{
	struct gm_connection *connection = server->connection;
	struct gm_subscriber *subscriber = &connection->subscriber;
	struct gm_quotas *quotas = &connection->fs->quotas;
	const bool first = !subscriber->recalls;
	const uid_t uid = connection->peer.uid;
	int err;

	gm_tree_lock(&connection->fs->tree);
	err = subscriber->leases ? -EBUSY : 0;
	gm_tree_unlock(&connection->fs->tree);
	if (err)
		return err;
	/* It takes a descriptor and a thread, as a connection does. */
	if (first && gm_quota_take(quotas, uid, GM_QUOTA_CONNECTIONS, 1))
		return -EUSERS;
	gm_server_await_reader(server);
	err = gm_subscriber_open(subscriber, uid, connection->peer.pid, server->fds);
	if (err && first)
		gm_quota_give(quotas, uid, GM_QUOTA_CONNECTIONS, 1);
	gm_tree_lock(&connection->fs->tree);
	if (!err)
		gm_standing_join(connection);
	gm_tree_unlock(&connection->fs->tree);
	server->reply.count = err ? 0 : 2;
	return err;
}

int gm_serve_lease(struct server *server)
{
	const struct gm_wire_request *request = &server->in.request;
	struct gm_connection *connection = server->connection;
	struct slot *slot = gm_slot_find(connection, request->id);
	enum state was;
	int err;

	if (!slot || slot->state == LEASED)
		return -EBADF;
	if (!connection->subscriber.recalls || request->first >= GM_WIRE_MAX_LEASES)
		return -EINVAL;
	was = slot->state;
	slot->state = ACQUIRING;
	server->op.park = server->park;
	server->op.own_wait = true;
	err = gm_leased_make(&server->op, &connection->subscriber, &slot->attachment,
			     was == ACQUIRED, request, &server->reply);
	if (!err) {
		gm_tree_lock(&connection->fs->tree);
		slot->attachment.saved.serial = was == ACQUIRED;
		slot->attachment.saved.usage = request->first;
		gm_attach_save(connection->fs, &slot->attachment,
			       GM_ATTACHMENT_LISTED | GM_ATTACHMENT_LEASE, 0);
		gm_server_settle(server, 0);
		gm_tree_unlock(&connection->fs->tree);
	}
	gm_mutex_lock(&connection->owner->lock);
	slot->state = err ? was : LEASED;
	gm_mutex_unlock(&connection->owner->lock);
	return err;
}

int gm_serve_unlease(struct server *server)
{
	struct slot *slot = gm_slot_find(server->connection, server->in.request.id);
	struct gm_fs *fs = server->connection->fs;
	int acquired;

	if (!slot || slot->state != LEASED)
		return -EBADF;
	acquired = gm_leased_end(&server->op, &slot->attachment, &slot->version);
	if (acquired < 0)
		return acquired;
	slot->state = acquired ? ACQUIRED : RELEASED;
	server->reply.version = slot->version;
	gm_tree_lock(&fs->tree);
	slot->attachment.saved.version = slot->version;
	gm_attach_save(fs, &slot->attachment, 0,
		       GM_ATTACHMENT_LEASE | GM_ATTACHMENT_REVOKED | GM_ATTACHMENT_EXPELLED);
	gm_server_settle(server, 0);
	gm_tree_unlock(&fs->tree);
	return 0;
}

/* If an ACQUIRE is answered meanwhile, the record's serial moves on, and the lease stays mapped. */
int gm_serve_release_lease(struct server *server, struct slot *slot)
{
	struct gm_attachment *attachment = &slot->attachment;
	const uint32_t serial = server->in.request.first;
	struct gm_fs *fs = server->connection->fs;
	uint32_t ended = GM_ATTACHMENT_RELEASING;
	int err = 0;

	gm_tree_lock(&fs->tree);
	if (attachment->saved.flags & GM_ATTACHMENT_MAPPED &&
	    (uint32_t)attachment->saved.serial == serial)
		gm_attach_save(fs, attachment, GM_ATTACHMENT_RELEASING, 0);
	gm_tree_unlock(&fs->tree);
	if (slot->owed)
		server->reply.version = gm_attach_finish(fs, attachment);
	else
		err = gm_leased_release(attachment, serial, &server->reply.version);
	slot->owed = false;

	gm_tree_lock(&fs->tree);
	if (!err && (uint32_t)attachment->saved.serial == serial)
		ended |= GM_ATTACHMENT_MAPPED;
	gm_attach_save(fs, attachment, 0, ended);
	gm_server_settle(server, err);
	gm_tree_unlock(&fs->tree);
	return err;
}

bool gm_server_wants_leases(struct server *server)
{
	for (uint32_t i = 0; i < server->in.request.count; i++) {
		const struct slot *slot = gm_slot_find(server->connection, server->in.items[i].id);

		if (!(server->in.items[i].flags & GM_WIRE_OUTER))
			return slot && slot->state == LEASED;
	}
	return false;
}

/* Another thread of the client may have detached a buffer of an outer use just now. */
static int check_item(struct server *server, const struct gm_wire_wish *item,
		      struct gm_attachment **attachment)
{
	struct slot *slot = gm_slot_find(server->connection, item->id);
	const bool outer = item->flags & GM_WIRE_OUTER;

	*attachment = slot && slot->state != RELEASED ? &slot->attachment : NULL;
	if (item->flags & ~GM_WIRE_OUTER || item->reserved || item->generation)
		return -EINVAL;
	if (!slot)
		return outer ? 0 : -EBADF;
	if (slot->listed_in == server->connection->acquires)
		return -EBADF;
	slot->listed_in = server->connection->acquires;
	return outer || slot->state == LEASED ? 0 : -EINVAL;
}

/*
 * A lease's file may have no name to ask GPUMEM_IOC_EXPLAIN about, and several of the client's
 * threads may be refused at once. So the reply has the text, unless that is too long.
 */
static void explain(struct server *server, int err)
{
	const struct gm_connection *connection = server->connection;
	char *text = NULL;
	size_t size;
	FILE *out = open_memstream(&text, &size);

	if (!out)
		return;
	gm_refusal_describe(connection->fs, connection->peer.uid, err, &server->op, out);
	if (!fclose(out) && size < sizeof(server->reply.sizes))
		memcpy(server->reply.sizes, text, size);
	free(text);
}

static void settle_granted(struct gm_op *op)
{
	gm_server_settle((struct server *)op, 0);
}

int gm_serve_acquire_leases(struct server *server)
{
	struct gm_connection *connection = server->connection;
	struct gm_attachment *set[GM_WIRE_MAX_ACQUIRE];
	const uint32_t count = server->in.request.count, flags = server->in.request.flags;
	struct gm_leased_request *request;
	int err;

	if (flags & GM_WIRE_TAKE && (count != 1 || flags != GM_WIRE_TAKE))
		return -EINVAL;
	connection->acquires++;
	for (uint32_t i = 0; i < count; i++) {
		err = check_item(server, &server->in.items[i], &set[i]);
		if (err) {
			server->reply.failed = i;
			return err;
		}
	}
	err = gm_leased_ask(connection->fs, set, server->in.items, count, flags, &request,
			    &server->reply.failed);
	if (err)
		return err;
	if (!(flags & GM_WIRE_TAKE))
		gm_server_make_way(server);
	if (server->op.wait_ms >= UINT32_MAX)
		server->op.wait_ms = UINT64_MAX;
	err = gm_leased_acquire(&server->op, connection->fs, request, settle_granted,
				&server->reply.failed);
	if (err && !(flags & GM_WIRE_TAKE))
		explain(server, err);
	return err;
}
