// SPDX-License-Identifier: Apache-2.0
#include "fs/attach/server.h"

#include <poll.h>

struct slot *gm_slot_find(struct gm_connection *connection, uint64_t id)
{
	struct slot *slot;

	HASH_FIND(hh, connection->slots, &id, sizeof(id), slot);
	gm_connection_lock(connection);
	if (slot && slot->state == ACQUIRING)
		slot = NULL;
	gm_connection_unlock(connection);
	return slot;
}

static void mark(struct gm_connection *connection, struct slot *slot, uint32_t set, uint32_t clear)
{
	gm_tree_lock(&connection->fs->tree);
	gm_attach_save(connection->fs, &slot->attachment, set, clear);
	gm_tree_unlock(&connection->fs->tree);
}

/* The journal hears first, since the memory may be moved as soon as it is released. */
int gm_slot_release(struct gm_connection *connection, struct slot *slot)
{
	if (slot->owed)
		slot->version = gm_attach_finish(connection->fs, &slot->attachment);
	slot->owed = false;
	if (slot->state != RELEASED)
		mark(connection, slot, GM_ATTACHMENT_RELEASING, 0);
	if (slot->state == LEASED && gm_leased_end(NULL, &slot->attachment, &slot->version)) {
		mark(connection, slot, 0, GM_ATTACHMENT_RELEASING);
		return -EBADF; /* it is being asked for */
	}
	if (slot->state == ACQUIRED)
		slot->version = gm_attach_release(connection->fs, &slot->attachment);
	slot->state = RELEASED;
	return 0;
}

void gm_slot_free(struct gm_connection *connection, struct slot *slot, struct server *server)
{
	gm_tree_lock(&connection->fs->tree);
	gm_holder_forget(&connection->fs->tree, &slot->attachment.holder);
	gm_batch_drop(&connection->fs->tree.batch, slot->attachment.slot);
	if (server)
		gm_server_settle(server, 0);
	gm_tree_unlock(&connection->fs->tree);
	HASH_DEL(connection->slots, slot); /* NOLINT(clang-analyzer-unix.Malloc): the head moves */
	gm_connection_give(connection, GM_QUOTA_HOLDS);
	free(slot);
}

struct slot *gm_slot_add(struct gm_connection *connection, struct gm_attachment_record saved)
{
	struct slot *slot = calloc(1, sizeof(*slot));

	if (!slot)
		return NULL;
	slot->attachment = (struct gm_attachment){
		.right = { saved.handle, saved.flags & GM_ATTACHMENT_WRITABLE },
		.pid = connection->peer.pid,
		.uid = connection->peer.uid,
		.holder = { .kind = GM_HOLD_ATTACH, .peer = connection->process },
		.saved = saved,
	};
	slot->id = saved.id;
	slot->version = saved.version;
	if (GM_HASH_ADD(connection->slots, id, slot))
		return slot;
	free(slot);
	return NULL;
}

void gm_connection_save(struct gm_connection *connection)
{
	connection->saved.last_id = connection->last_id;
	gm_batch_put(&connection->fs->tree.batch, connection->slot, GM_RECORD_CONNECTION,
		     &connection->saved, sizeof(connection->saved), 0);
}

void gm_server_make_way(struct server *server)
{
	if (server->connection->subscriber.recalls)
		server->park(&server->op);
}

/* Otherwise a client that does not read would keep a batch of our descriptors open. */
void gm_server_await_reader(const struct server *server)
{
	poll(&(struct pollfd){ server->connection->fd, POLLOUT | POLLRDHUP, 0 }, 1, -1);
}
