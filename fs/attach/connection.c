// SPDX-License-Identifier: Apache-2.0
/*
 * Each connection has a thread of its own, so whatever a client does or fails to do stalls only
 * that. When a request has to wait, its thread starts a successor to read on, and ends once it has
 * replied. The last to end frees the connection.
 */
#include "fs/attach/connection.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/thread.h"
#include "fs/attach/server.h"
#include "fs/daemon/peer.h"
#include "fs/daemon/refusal.h"
#include "fs/daemon/settings.h"

#define SEND_BUFFER 32768 /* bounds the unread replies, and the descriptors that they carry */

static int start_server(struct gm_connection *connection);

static void lock(struct gm_connection *connection)
{
	gm_mutex_lock(&connection->owner->lock);
}

static void unlock(struct gm_connection *connection)
{
	gm_mutex_unlock(&connection->owner->lock);
}

static int take(struct gm_connection *connection, enum gm_quota quota)
{
	return gm_quota_take(&connection->fs->quotas, connection->peer.uid, quota, 1);
}

static void give(struct gm_connection *connection, enum gm_quota quota)
{
	gm_quota_give(&connection->fs->quotas, connection->peer.uid, quota, 1);
}

/* Slots */

struct slot *gm_slot_find(struct gm_connection *connection, uint64_t id)
{
	struct slot *slot;

	HASH_FIND(hh, connection->slots, &id, sizeof(id), slot);
	lock(connection);
	if (slot && slot->state == ACQUIRING)
		slot = NULL;
	unlock(connection);
	return slot;
}

/* Return: 0, or -EBADF for a lease that is being asked for. */
static int release_slot(struct gm_connection *connection, struct slot *slot)
{
	if (slot->state == LEASED && gm_leased_end(NULL, &slot->attachment, &slot->version))
		return -EBADF;
	if (slot->state == ACQUIRED)
		slot->version = gm_attach_release(connection->fs, &slot->attachment);
	slot->state = RELEASED;
	return 0;
}

static void free_slot(struct gm_connection *connection, struct slot *slot)
{
	gm_tree_lock(&connection->fs->tree);
	gm_holder_forget(&connection->fs->tree, &slot->attachment.holder);
	gm_tree_unlock(&connection->fs->tree);
	HASH_DEL(connection->slots, slot); /* NOLINT(clang-analyzer-unix.Malloc): the head moves */
	give(connection, GM_QUOTA_HOLDS);
	free(slot);
}

static int add_slot(struct gm_connection *connection, struct gm_right right, uint64_t *id)
{
	struct slot *slot = calloc(1, sizeof(*slot));

	if (!slot)
		return -ENOMEM;
	slot->attachment = (struct gm_attachment){ .right = right, .pid = connection->peer.pid };
	slot->attachment.holder.kind = GM_HOLD_ATTACH;
	slot->attachment.holder.peer = connection->process;
	slot->id = ++connection->last_id;
	if (!GM_HASH_ADD(connection->slots, id, slot)) {
		free(slot);
		return -ENOMEM;
	}
	*id = slot->id;
	return 0;
}

/* Requests */

static int redeem(struct server *server)
{
	struct gm_connection *connection = server->connection;
	struct gm_right right;
	int err = gm_ticket_redeem(&connection->fs->tickets, server->in.request.secret, &right);

	if (!err)
		err = take(connection, GM_QUOTA_HOLDS);
	if (err)
		return err;
	err = add_slot(connection, right, &server->reply.id);
	if (err)
		give(connection, GM_QUOTA_HOLDS);
	return err;
}

bool gm_server_park(struct gm_op *op)
{
	struct server *server = (struct server *)op;
	struct gm_connection *connection = server->connection;

	if (server->replaced)
		return true;
	if (take(connection, GM_QUOTA_WAITS))
		return false;
	lock(connection);
	server->replaced = connection->threads <= GM_WIRE_MAX_WAITING && !start_server(connection);
	if (server->replaced)
		LIST_INSERT_HEAD(&connection->waiting, server, link);
	unlock(connection);
	if (!server->replaced)
		give(connection, GM_QUOTA_WAITS);
	return server->replaced;
}

void gm_server_make_way(struct server *server)
{
	if (server->connection->subscriber.recalls)
		gm_server_park(&server->op);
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

static int acquire_firm(struct server *server)
{
	struct gm_connection *connection = server->connection;
	struct gm_attachment *set[GM_WIRE_MAX_ACQUIRE];
	uint32_t count;
	int err = claim(server, set, &count);

	if (!err) {
		gm_server_make_way(server);
		err = gm_attach_acquire(&server->op, connection->fs, set, server->in.items, count,
					&server->reply.failed);
	}
	lock(connection);
	for (uint32_t i = 0; i < count; i++)
		((struct slot *)set[i])->state = err ? RELEASED : ACQUIRED;
	unlock(connection);
	return err;
}

static int acquire(struct server *server)
{
	const struct gm_wire_request *request = &server->in.request;

	server->op.park = gm_server_park;
	server->op.own_wait = true;
	server->op.wait_ms = request->flags & GM_WIRE_TIMEOUT ?
				     request->timeout_ms :
				     gm_settings_get(server->connection->fs).wait_ms;
	return gm_server_wants_leases(server) ? gm_serve_acquire_leases(server) :
						acquire_firm(server);
}

/* Otherwise a client that does not read would keep a batch of our descriptors open. */
void gm_server_await_reader(const struct server *server)
{
	poll(&(struct pollfd){ server->connection->fd, POLLOUT | POLLRDHUP, 0 }, 1, -1);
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
	struct slot *slot = gm_slot_find(server->connection, server->in.request.id);

	if (slot && slot->state == LEASED && !forget)
		return gm_leased_release(&slot->attachment, server->in.request.first,
					 &server->reply.version);
	if (!slot || (!forget && slot->state != ACQUIRED) || release_slot(server->connection, slot))
		return -EBADF;
	server->reply.version = slot->version;
	if (forget)
		free_slot(server->connection, slot);
	return 0;
}

/* @tag: NULL for all. */
static void cancel(struct gm_connection *connection, const uint64_t *tag)
{
	struct server *server;

	lock(connection);
	LIST_FOREACH(server, &connection->waiting, link)
		if (!tag || *tag == server->in.request.tag)
			gm_op_cancel(connection->fs->core, &server->op);
	unlock(connection);
}

static uint32_t flags_of(uint16_t op)
{
	return op == GM_WIRE_ACQUIRE ? GM_WIRE_TIMEOUT : op == GM_WIRE_LEASE ? GM_WIRE_START : 0;
}

static int handle(struct server *server)
{
	const struct gm_wire_request *request = &server->in.request;

	if (request->flags & ~flags_of(request->op))
		return -EINVAL;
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
	sent = TEMP_FAILURE_RETRY(sendmsg(server->connection->fd, &message, MSG_NOSIGNAL)) > 0;
	for (uint32_t i = 0; i < server->reply.count; i++)
		close(server->fds[i]);
	return sent;
}

/* The kernel drops any descriptors that a client sends. Return: whether a valid request came. */
static bool receive(struct server *server)
{
	const struct gm_wire_request *request = &server->in.request;
	ssize_t size = TEMP_FAILURE_RETRY(
		recv(server->connection->fd, &server->in, sizeof(server->in), MSG_TRUNC));
	size_t items;

	if (size < (ssize_t)sizeof(*request) || request->version != GM_WIRE_VERSION)
		return false;
	items = request->op == GM_WIRE_ACQUIRE ? request->count : 0;
	return items <= GM_WIRE_MAX_ACQUIRE &&
	       (size_t)size == sizeof(*request) + items * sizeof(struct gm_wire_wish);
}

/* Return: whether the connection is still good. */
static bool serve_one(struct server *server)
{
	const struct gm_wire_request *request = &server->in.request;
	const struct ucred *peer = &server->connection->peer;

	if (!receive(server))
		return false;
	if (request->op == GM_WIRE_CANCEL) {
		cancel(server->connection, &request->tag);
		return true;
	}
	server->op = (struct gm_op){ .uid = peer->uid };
	server->reply = new_reply(server->connection->fs, request->op, request->tag);
	server->reply.error = handle(server);
	gm_refusal_record(server->connection->fs,
			  (struct gm_caller){ peer->uid, peer->gid, peer->pid }, true,
			  server->reply.error, &server->op);
	return send_reply(server);
}

/* Threads */

static void connection_free(struct gm_connection *connection)
{
	while (connection->slots) {
		release_slot(connection, connection->slots);
		free_slot(connection, connection->slots);
	}
	if (connection->subscriber.recalls)
		give(connection, GM_QUOTA_CONNECTIONS);
	gm_subscriber_close(&connection->subscriber);
	gm_tree_lock(&connection->fs->tree);
	gm_peer_put(connection->fs, connection->process);
	gm_tree_unlock(&connection->fs->tree);
	give(connection, GM_QUOTA_CONNECTIONS);
	close(connection->fd);
	free(connection);
}

static void leave_connection(struct server *server)
{
	struct gm_connection *connection = server->connection;
	bool last;

	if (server->replaced)
		give(connection, GM_QUOTA_WAITS);
	lock(connection);
	if (server->replaced)
		LIST_REMOVE(server, link);
	last = !--connection->threads;
	if (last)
		LIST_REMOVE(connection, link);
	unlock(connection);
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
	err = gm_thread_start_lean(&thread, serve, server);
	if (err) {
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
	err = take(connection, GM_QUOTA_CONNECTIONS);
	if (!err) {
		gm_tree_lock(&connection->fs->tree);
		err = gm_peer_get(connection->fs, connection->peer.pid, connection->peer.uid,
				  &connection->process);
		gm_tree_unlock(&connection->fs->tree);
		if (err)
			give(connection, GM_QUOTA_CONNECTIONS);
	}
	return err == -EDQUOT ? -EUSERS : err;
}

void gm_connections_refuse(struct gm_connections *connections, int fd, int err)
{
	struct gm_wire_reply greeting = new_reply(connections->fs, GM_WIRE_GREETING, 0);

	greeting.error = err;
	send(fd, &greeting, sizeof(greeting), MSG_DONTWAIT | MSG_NOSIGNAL);
	close(fd);
}

void gm_connections_add(struct gm_connections *connections, int fd)
{
	struct gm_wire_reply greeting = new_reply(connections->fs, GM_WIRE_GREETING, 0);
	struct gm_connection *connection = malloc(sizeof(*connection));
	int err = -ENOMEM;

	if (connection) {
		*connection = (struct gm_connection){ connections, connections->fs, .fd = fd };
		connection->subscriber.fs = connections->fs;
		err = admit(connection);
	}
	if (err) {
		free(connection);
		gm_connections_refuse(connections, fd, err);
		return;
	}
	send(fd, &greeting, sizeof(greeting), MSG_DONTWAIT | MSG_NOSIGNAL);

	lock(connection);
	err = start_server(connection);
	if (!err)
		LIST_INSERT_HEAD(&connections->all, connection, link);
	gm_mutex_unlock(&connections->lock);
	if (err)
		connection_free(connection);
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
