// SPDX-License-Identifier: Apache-2.0
#include "fs/attach/revive.h"

#include "fs/daemon/log.h"
#include "fs/daemon/peer.h"
#include "fs/supervise/keeper.h"

struct known {
	uint64_t key;
	struct gm_connection *connection;
	UT_hash_handle hh;
};

struct restoring {
	struct gm_connections *connections;
	struct known *known;
};

static struct gm_connection *find(const struct restoring *restoring, uint64_t key)
{
	struct known *known;

	HASH_FIND(hh, restoring->known, &key, sizeof(key), known);
	return known ? known->connection : NULL;
}

static struct gm_connection *adopt(struct gm_connections *connections, int fd)
{
	struct gm_connection *connection = gm_connection_new(connections, fd);

	if (connection)
		LIST_INSERT_HEAD(&connections->restored, connection, link);
	return connection;
}

/* One that was being closed has no descriptor, and ends as soon as it is read. */
static int restore_connection(void *context, struct gm_record record)
{
	const struct gm_connection_record saved = GM_RECORD_HEAD(gm_connection_record, record);
	struct restoring *restoring = context;
	struct gm_fs *fs = restoring->connections->fs;
	int fd = gm_keeper_take(fs->supervision.keeper, GM_KEPT_CONNECTION, saved.key), err;
	struct gm_connection *connection = adopt(restoring->connections, fd < 0 ? -1 : fd);
	struct known *known = connection ? malloc(sizeof(*known)) : NULL;

	if (!known)
		return -ENOMEM;
	*known = (struct known){ .key = saved.key, .connection = connection };
	if (!GM_HASH_ADD(restoring->known, key, known)) {
		free(known);
		return -ENOMEM;
	}
	connection->saved = saved;
	connection->slot = record.slot;
	connection->last_id = saved.last_id;
	if (fd >= 0 && getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &connection->peer,
				  &(socklen_t){ sizeof(connection->peer) }))
		return -errno;
	gm_tree_lock(&fs->tree);
	err = gm_peer_restore(fs, record.slot, connection->peer.uid, &connection->process);
	gm_tree_unlock(&fs->tree);
	if (!err)
		err = gm_subscriber_restore(&connection->subscriber, connection->peer.uid,
					    connection->peer.pid, &saved);
	return err ?: gm_quota_take(&fs->quotas, connection->peer.uid, GM_QUOTA_CONNECTIONS, 1);
}

/* It only shows in the list of holders, so a deleted file can do without. */
static int restore_sleeper(struct gm_fs *fs, struct gm_attachment *attachment)
{
	struct gm_node *node;

	gm_tree_lock(&fs->tree);
	node = gm_node_find(&fs->tree, attachment->right.handle);
	if (node && node->nlink &&
	    !gm_holder_add(&fs->tree, &attachment->holder, node, attachment->pid))
		gm_holder_sleep(&fs->tree, &attachment->holder);
	gm_tree_unlock(&fs->tree);
	return 0;
}

static int restore_attachment(void *context, struct gm_record record)
{
	const struct gm_attachment_record saved = GM_RECORD_HEAD(gm_attachment_record, record);
	struct gm_connection *connection = find(context, saved.connection);
	struct slot *slot;
	int err;

	if (!connection || !saved.id || saved.id > connection->last_id)
		return -EUCLEAN;
	slot = gm_slot_add(connection, saved);
	if (!slot)
		return -ENOMEM;
	slot->attachment.slot = record.slot;
	slot->owed = saved.flags & GM_ATTACHMENT_RELEASING;
	err = gm_quota_take(&connection->fs->quotas, connection->peer.uid, GM_QUOTA_HOLDS, 1);
	if (err || !(saved.flags & GM_ATTACHMENT_LISTED))
		return err;
	if (saved.flags & GM_ATTACHMENT_LEASE) {
		slot->state = LEASED;
		return gm_leased_restore(&connection->subscriber, &slot->attachment);
	}
	if (slot->owed || !(saved.flags & GM_ATTACHMENT_MAPPED))
		return restore_sleeper(connection->fs, &slot->attachment);
	slot->state = ACQUIRED;
	return gm_attach_restore(connection->fs, &slot->attachment);
}

static int restore_request(void *context, struct gm_record record)
{
	const struct restoring *restoring = context;
	struct gm_pending *pending, *later;
	struct gm_connection *connection =
		find(restoring, GM_RECORD_HEAD(gm_request_record, record).connection);
	int err = connection ?
			  gm_pending_restore(&restoring->connections->receipts, record, &pending) :
			  -EUCLEAN;

	if (err)
		return err;
	TAILQ_FOREACH(later, &connection->backlog, link) {
		if (later->record.order > pending->record.order) {
			TAILQ_INSERT_BEFORE(later, pending, link);
			return 0;
		}
	}
	TAILQ_INSERT_TAIL(&connection->backlog, pending, link);
	return 0;
}

int gm_connections_restore(struct gm_connections *connections)
{
	const struct gm_supervision *supervision = &connections->fs->supervision;
	struct restoring restoring = { .connections = connections };
	struct gm_journal *journal = supervision->journal;
	struct known *known, *next;
	uint64_t key;
	int fd, err = gm_records_each(journal, GM_RECORD_CONNECTION, restore_connection,
				      &restoring);

	if (!err)
		err = gm_records_each(journal, GM_RECORD_ATTACHMENT, restore_attachment,
				      &restoring);
	if (!err)
		err = gm_records_each(journal, GM_RECORD_REQUEST, restore_request, &restoring);
	while (!err &&
	       (fd = gm_keeper_take_next(supervision->keeper, GM_KEPT_CONNECTION, &key)) >= 0)
		if (!adopt(connections, fd))
			err = gm_fail(-ENOMEM, "there is no memory to restore the connections");

	known = restoring.known;
	HASH_CLEAR(hh, restoring.known);
	for (; known; known = next) {
		next = known->hh.next;
		free(known);
	}
	return err;
}
