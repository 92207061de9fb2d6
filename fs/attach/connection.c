// SPDX-License-Identifier: Apache-2.0
/*
 * Each connection has a thread of its own, so whatever a client does or fails to do stalls only
 * that. When a request has to wait, its thread starts a successor to read on, and ends once it has
 * replied. The last to end frees the connection.
 */
#include "fs/attach/connection.h"

#include <errno.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/thread.h"
#include "fs/attach/serve.h"
#include "fs/attach/pause.h"
#include "fs/daemon/peer.h"
#include "fs/daemon/refusal.h"
#include "fs/supervise/keeper.h"

#define SEND_BUFFER 32768 /* bounds the unread replies, and the descriptors that they carry */

static int start_server(struct gm_connection *connection);

/* Waiting */

static bool park(struct gm_op *op)
{
	struct server *server = (struct server *)op;
	struct gm_connection *connection = server->connection;

	if (server->replaced)
		return true;
	if (gm_connection_take(connection, GM_QUOTA_WAITS))
		return false;
	gm_connection_lock(connection);
	server->replaced = connection->threads <= GM_WIRE_MAX_WAITING && !start_server(connection);
	if (server->replaced)
		LIST_INSERT_HEAD(&connection->waiting, server, link);
	gm_connection_unlock(connection);
	if (!server->replaced)
		gm_connection_give(connection, GM_QUOTA_WAITS);
	return server->replaced;
}

/* @tag: NULL for all. */
static void cancel(struct gm_connection *connection, const uint64_t *tag)
{
	struct server *server;

	gm_connection_lock(connection);
	LIST_FOREACH(server, &connection->waiting, link) {
		if (tag && *tag != server->in.request.tag)
			continue;
		gm_tree_lock(&connection->fs->tree);
		gm_pending_mark(server->pending, GM_REQUEST_CANCELLED);
		gm_tree_unlock(&connection->fs->tree);
		gm_op_cancel(connection->fs->core, &server->op);
	}
	gm_connection_unlock(connection);
}

/* Messages */

static struct gm_wire_reply new_reply(const struct gm_fs *fs, uint16_t op, uint64_t tag)
{
	return (struct gm_wire_reply){
		.wire_version = GM_WIRE_VERSION,
		.op = op,
		.tag = tag,
		.instance = fs->instance,
		.failed = GM_WIRE_NOBODY,
	};
}

/* This closes the reply's descriptors. Return: whether the reply was sent. */
static bool send_reply(struct server *server)
{
	size_t size = server->reply.count * sizeof(int);
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(sizeof(server->fds))];
	} control = { .space = { 0 } };
	struct iovec data = { &server->reply, sizeof(server->reply) };
	struct msghdr message = { .msg_iov = &data, .msg_iovlen = 1 };
	bool sent;

	if (size) {
		control.header.cmsg_len = CMSG_LEN(size);
		control.header.cmsg_level = SOL_SOCKET;
		control.header.cmsg_type = SCM_RIGHTS;
		memcpy(control.space + CMSG_LEN(0), server->fds, size);
		message.msg_control = &control;
		message.msg_controllen = CMSG_SPACE(size);
	}
	sent = gm_pending_send(server->pending, server->connection->fd, &message);
	for (uint32_t i = 0; i < server->reply.count; i++)
		close(server->fds[i]);
	return sent;
}

/* Return: the length of the first request in the backlog, or of its answer. */
static ssize_t take_backlog(struct server *server)
{
	struct gm_pending *pending = TAILQ_FIRST(&server->connection->backlog);
	const bool answered = pending->record.flags & GM_REQUEST_ANSWERED;
	void *copy = answered ? (void *)&server->reply : &server->in;

	TAILQ_REMOVE(&server->connection->backlog, pending, link);
	gm_pending_free(server->pending);
	server->pending = pending;
	pending->size = MIN(pending->size, answered ? sizeof(server->reply) : sizeof(server->in));
	pending->bytes = memcpy(copy, pending->bytes, pending->size);
	return (ssize_t)pending->size;
}

/* The kernel drops any descriptors that a client sends. Return: whether a valid request came. */
static bool receive(struct server *server)
{
	const struct gm_wire_request *request = &server->in.request;
	struct gm_connection *connection = server->connection;
	ssize_t size = TAILQ_EMPTY(&connection->backlog) ?
			       gm_pending_receive(server->pending, connection->fd, &server->in,
						  sizeof(server->in)) :
			       take_backlog(server);
	const uint32_t flags = server->pending->record.flags;
	size_t items;

	if (size < (ssize_t)sizeof(*request))
		return false;
	if (flags & GM_REQUEST_ANSWERED)
		return size == sizeof(server->reply) && !server->reply.count;
	items = request->op == GM_WIRE_ACQUIRE ? request->count : 0;
	if (request->version != GM_WIRE_VERSION || items > GM_WIRE_MAX_ACQUIRE)
		return false;
	for (size_t i = 0; flags & GM_REQUEST_CHECKED && i < items; i++)
		server->in.items[i].flags &= ~GM_WIRE_UNCHANGED;
	return flags & GM_REQUEST_TRUNCATED ||
	       (size_t)size == sizeof(*request) + items * sizeof(struct gm_wire_wish);
}

/* Return: whether the connection is still good. */
static bool serve_one(struct server *server)
{
	const struct gm_wire_request *request = &server->in.request;
	const struct ucred *peer = &server->connection->peer;

	if (!receive(server))
		return false;
	if (server->pending->record.flags & GM_REQUEST_ANSWERED)
		return send_reply(server);
	if (request->op == GM_WIRE_CANCEL) {
		cancel(server->connection, &request->tag);
		return gm_pending_send(server->pending, -1, NULL);
	}
	server->op = (struct gm_op){ .uid = peer->uid };
	if (server->pending->record.flags & GM_REQUEST_CANCELLED)
		gm_op_cancel(server->connection->fs->core, &server->op);
	server->reply = new_reply(server->connection->fs, request->op, request->tag);
	server->reply.error = gm_serve(server);
	gm_refusal_record(server->connection->fs,
			  (struct gm_caller){ peer->uid, peer->gid, peer->pid }, true,
			  server->reply.error, &server->op);
	return send_reply(server);
}

/* Threads */

static void connection_free(struct gm_connection *connection)
{
	struct gm_fs *fs = connection->fs;
	struct gm_pending *pending;

	while ((pending = TAILQ_FIRST(&connection->backlog))) {
		TAILQ_REMOVE(&connection->backlog, pending, link);
		gm_pending_free(pending);
	}
	while (connection->slots) {
		gm_slot_release(connection, connection->slots);
		gm_slot_free(connection, connection->slots, NULL);
	}
	if (connection->subscriber.recalls)
		gm_connection_give(connection, GM_QUOTA_CONNECTIONS);
	gm_tree_lock(&fs->tree);
	gm_standing_leave(connection);
	gm_tree_unlock(&fs->tree);
	gm_subscriber_close(&connection->subscriber);
	gm_tree_lock(&connection->fs->tree);
	gm_peer_put(fs, connection->process);
	gm_peer_drop(fs, connection->slot);
	gm_keeper_drop(fs->supervision.keeper, GM_KEPT_CONNECTION, connection->saved.key);
	gm_batch_drop(&fs->tree.batch, connection->slot);
	gm_tree_unlock(&connection->fs->tree);
	gm_connection_give(connection, GM_QUOTA_CONNECTIONS);
	if (connection->fd >= 0)
		close(connection->fd);
	free(connection);
}

static void leave_connection(struct server *server)
{
	struct gm_connection *connection = server->connection;
	bool last;

	if (server->replaced)
		gm_connection_give(connection, GM_QUOTA_WAITS);
	gm_connection_lock(connection);
	if (server->replaced)
		LIST_REMOVE(server, link);
	gm_pending_free(server->pending);
	last = !--connection->threads;
	if (last)
		LIST_REMOVE(connection, link);
	gm_connection_unlock(connection);
	if (last)
		connection_free(connection);
}

/* Join the thread that ended last. With @ending, the caller takes its place, to be joined next. */
static void join_last(struct gm_connections *connections, bool ending)
{
	pthread_t last;
	bool any;

	gm_mutex_lock(&connections->lock);
	last = connections->unjoined;
	any = connections->has_unjoined;
	connections->unjoined = pthread_self();
	connections->has_unjoined = ending;
	connections->threads -= ending;
	pthread_cond_signal(&connections->ended);
	gm_mutex_unlock(&connections->lock);
	if (any)
		pthread_join(last, NULL);
}

static void *serve(void *context)
{
	struct server *server = context;
	struct gm_connection *connection = server->connection;
	struct gm_connections *connections = connection->owner;
	bool good = true;

	while (good && !server->replaced)
		good = serve_one(server);
	if (!good) {
		shutdown(connection->fd, SHUT_RDWR);
		cancel(connection, NULL);
	}
	leave_connection(server);
	free(server);
	join_last(connections, true);
	return NULL;
}

static int start_server(struct gm_connection *connection)
{
	struct server *server = malloc(sizeof(*server));
	pthread_t thread;
	int err;

	gm_assert_held(&connection->owner->lock);
	if (!server)
		return -ENOMEM;
	server->connection = connection;
	server->replaced = false;
	server->park = park;
	server->pending = NULL;
	err = gm_pending_new(&connection->owner->receipts, connection->saved.key, &server->pending) ?:
		      gm_thread_start_lean(&thread, serve, server);
	if (err) {
		gm_pending_free(server->pending);
		free(server);
		return err;
	}
	connection->threads++;
	connection->owner->threads++;
	return 0;
}

static int admit(struct gm_connection *connection)
{
	socklen_t size = sizeof(connection->peer);
	int err;

	if (getsockopt(connection->fd, SOL_SOCKET, SO_PEERCRED, &connection->peer, &size) ||
	    setsockopt(connection->fd, SOL_SOCKET, SO_SNDBUF, &(int){ SEND_BUFFER }, sizeof(int)))
		return -errno;
	if (!gm_fs_serves(connection->fs, connection->peer.uid))
		return -EACCES;
	err = gm_connection_take(connection, GM_QUOTA_CONNECTIONS);
	if (!err) {
		gm_tree_lock(&connection->fs->tree);
		err = gm_peer_get(connection->fs, connection->peer.pid, connection->peer.uid,
				  &connection->process);
		gm_tree_unlock(&connection->fs->tree);
		if (err)
			gm_connection_give(connection, GM_QUOTA_CONNECTIONS);
	}
	return err == -EDQUOT ? -EUSERS : err;
}

void gm_connections_refuse(struct gm_connections *connections, int fd, int err)
{
	struct gm_wire_reply greeting = new_reply(connections->fs, GM_WIRE_GREETING, 0);

	greeting.error = err;
	send(fd, &greeting, sizeof(greeting), MSG_DONTWAIT | MSG_NOSIGNAL);
	shutdown(fd, SHUT_RDWR);
	close(fd);
}

struct gm_connection *gm_connection_new(struct gm_connections *connections, int fd)
{
	struct gm_connection *connection = malloc(sizeof(*connection));

	if (!connection)
		return NULL;
	*connection = (struct gm_connection){ connections, connections->fs, .fd = fd };
	connection->subscriber.fs = connections->fs;
	connection->subscriber.demote = gm_subscriber_demote;
	TAILQ_INIT(&connection->backlog);
	return connection;
}

/* The greeting is the connection's first answer, so that it too is sent once. */
static int greet(struct gm_connection *connection)
{
	struct gm_wire_reply greeting = new_reply(connection->fs, GM_WIRE_GREETING, 0);
	struct msghdr message = { .msg_iov = &(struct iovec){ &greeting, sizeof(greeting) },
				  .msg_iovlen = 1 };
	struct gm_fs *fs = connection->fs;
	struct gm_pending *pending = NULL;
	int err = gm_journal_reserve(fs->supervision.journal, sizeof(connection->saved),
				     &connection->slot);

	if (!err)
		err = gm_pending_new(&connection->owner->receipts, connection->saved.key, &pending);
	gm_tree_lock(&fs->tree);
	if (!err)
		err = gm_peer_keep(fs, connection->process, connection->slot);
	if (!err) {
		gm_connection_save(connection);
		gm_pending_answer(pending, &greeting);
	}
	gm_tree_unlock(&fs->tree);
	/* The socket is new, and so has room. */
	if (!err)
		gm_pending_send(pending, connection->fd, &message);
	gm_pending_free(pending);
	return err;
}

/* This comes first: a client that only we have accepted is cut off if we die. */
static int keep(struct gm_keeper *keeper, int fd, uint64_t *key)
{
	if (keeper && getsockopt(fd, SOL_SOCKET, SO_COOKIE, key, &(socklen_t){ sizeof(*key) }))
		return -errno;
	return gm_keeper_keep(keeper, GM_KEPT_CONNECTION, *key, fd) ? -ENFILE : 0;
}

void gm_connections_add(struct gm_connections *connections, int fd)
{
	struct gm_keeper *keeper = connections->fs->supervision.keeper;
	struct gm_connection *connection = NULL;
	uint64_t key = 0;
	int err = keep(keeper, fd, &key);

	if (!err) {
		connection = gm_connection_new(connections, fd);
		err = connection ? admit(connection) : -ENOMEM;
	}
	if (err) {
		free(connection);
		gm_connections_refuse(connections, fd, err);
		gm_keeper_drop(keeper, GM_KEPT_CONNECTION, key);
		return;
	}
	connection->saved.key = connection->subscriber.key = key;
	if (greet(connection)) {
		gm_connections_refuse(connections, fd, -ENFILE);
		connection->fd = -1;
		connection_free(connection);
		return;
	}

	gm_connection_lock(connection);
	err = start_server(connection);
	if (!err)
		LIST_INSERT_HEAD(&connections->all, connection, link);
	gm_mutex_unlock(&connections->lock);
	if (err)
		connection_free(connection);
}

static int revive(struct gm_connections *connections, struct gm_connection *connection)
{
	struct gm_pending *pending, *next;
	int err;

	for (pending = TAILQ_FIRST(&connection->backlog); pending; pending = next) {
		next = TAILQ_NEXT(pending, link);
		if (gm_pending_is_open(pending))
			continue;
		TAILQ_REMOVE(&connection->backlog, pending, link);
		gm_pending_free(pending);
	}
	gm_tree_lock(&connection->fs->tree);
	if (connection->subscriber.recalls)
		gm_standing_join(connection);
	gm_tree_unlock(&connection->fs->tree);
	gm_mutex_lock(&connections->lock);
	err = gm_subscriber_revive(&connection->subscriber) ?: start_server(connection);
	if (!err)
		LIST_INSERT_HEAD(&connections->all, connection, link);
	gm_mutex_unlock(&connections->lock);
	return err;
}

int gm_connections_revive(struct gm_connections *connections)
{
	struct gm_connection *connection;
	int err = 0;

	while (!err && (connection = LIST_FIRST(&connections->restored))) {
		LIST_REMOVE(connection, link);
		if (connection->slot) {
			err = revive(connections, connection);
		} else { /* it was accepted, and no more */
			gm_connections_add(connections, connection->fd);
			free(connection);
		}
	}
	return err;
}

void gm_connections_end(struct gm_connections *connections)
{
	struct gm_connection *connection;

	gm_mutex_lock(&connections->lock);
	LIST_FOREACH(connection, &connections->all, link)
		shutdown(connection->fd, SHUT_RDWR);
	while (connections->threads)
		gm_cond_wait(&connections->ended, &connections->lock);
	gm_mutex_unlock(&connections->lock);
	join_last(connections, false);
}
