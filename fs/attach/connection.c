// SPDX-License-Identifier: Apache-2.0
/*
 * Each connection has a thread of its own, so whatever a client does or fails to do stalls only
 * that. When a request has to wait, its thread starts a successor to read on, and ends once it has
 * replied. The last to end frees the connection.
 */
#include "fs/attach/connection.h"

#include <errno.h>
#include <poll.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/thread.h"
#include "fs/attach/server.h"
#include "fs/daemon/peer.h"
#include "fs/daemon/refusal.h"
#include "fs/daemon/settings.h"
#include "fs/supervise/keeper.h"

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

static void mark(struct gm_connection *connection, struct slot *slot, uint32_t set, uint32_t clear)
{
	gm_tree_lock(&connection->fs->tree);
	gm_attach_save(connection->fs, &slot->attachment, set, clear);
	gm_tree_unlock(&connection->fs->tree);
}

/* The journal hears first, since the memory may be moved as soon as it is released. */
static int release_slot(struct gm_connection *connection, struct slot *slot)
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

/* @server: NULL, or the one whose FORGET this is. */
static void free_slot(struct gm_connection *connection, struct slot *slot, struct server *server)
{
	gm_tree_lock(&connection->fs->tree);
	gm_holder_forget(&connection->fs->tree, &slot->attachment.holder);
	gm_batch_drop(&connection->fs->tree.batch, slot->attachment.slot);
	if (server)
		gm_server_settle(server, 0);
	gm_tree_unlock(&connection->fs->tree);
	HASH_DEL(connection->slots, slot); /* NOLINT(clang-analyzer-unix.Malloc): the head moves */
	give(connection, GM_QUOTA_HOLDS);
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

static void connection_save(struct gm_connection *connection)
{
	connection->saved.last_id = connection->last_id;
	gm_batch_put(&connection->fs->tree.batch, connection->slot, GM_RECORD_CONNECTION,
		     &connection->saved, sizeof(connection->saved), 0);
}

/* Requests */

static int add_slot(struct gm_connection *connection, struct gm_right right, struct slot **slot)
{
	const struct gm_attachment_record saved = {
		.connection = connection->saved.key,
		.id = ++connection->last_id,
		.handle = right.handle,
		.flags = right.writable ? GM_ATTACHMENT_WRITABLE : 0,
	};
	int err = take(connection, GM_QUOTA_HOLDS);

	if (err)
		return err;
	*slot = gm_slot_add(connection, saved);
	if (!*slot) {
		give(connection, GM_QUOTA_HOLDS);
		return -ENOMEM;
	}
	if (!gm_journal_reserve(connection->fs->supervision.journal, sizeof(saved),
				&(*slot)->attachment.slot))
		return 0;
	free_slot(connection, *slot, NULL);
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
		connection_save(connection);
	}
	gm_server_settle(server, err);
	gm_tree_unlock(&fs->tree);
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
	if (server->op.wait_ms < UINT32_MAX) /* it may have waited for a predecessor */
		server->op.wait_ms -=
			MIN(server->op.wait_ms,
			    (gm_now_ns() - server->pending->record.began_ns) / GM_NS_PER_MS);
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
	struct gm_connection *connection = server->connection;
	struct slot *slot = gm_slot_find(connection, server->in.request.id);

	if (slot && slot->state == LEASED && !forget)
		return gm_serve_release_lease(server, slot);
	if (!slot || (!forget && slot->state != ACQUIRED && !slot->owed) ||
	    release_slot(connection, slot))
		return -EBADF;
	server->reply.version = slot->version;
	if (forget) {
		free_slot(connection, slot, server);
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

/* @tag: NULL for all. */
static void cancel(struct gm_connection *connection, const uint64_t *tag)
{
	struct server *server;

	lock(connection);
	LIST_FOREACH(server, &connection->waiting, link) {
		if (tag && *tag != server->in.request.tag)
			continue;
		gm_tree_lock(&connection->fs->tree);
		gm_pending_mark(server->pending, GM_REQUEST_CANCELLED);
		gm_tree_unlock(&connection->fs->tree);
		gm_op_cancel(connection->fs->core, &server->op);
	}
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
	server->reply.error = handle(server);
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
		release_slot(connection, connection->slots);
		free_slot(connection, connection->slots, NULL);
	}
	if (connection->subscriber.recalls)
		give(connection, GM_QUOTA_CONNECTIONS);
	gm_subscriber_close(&connection->subscriber);
	gm_tree_lock(&connection->fs->tree);
	gm_peer_put(fs, connection->process);
	gm_peer_drop(fs, connection->slot);
	gm_keeper_drop(fs->supervision.keeper, GM_KEPT_CONNECTION, connection->saved.key);
	gm_batch_drop(&fs->tree.batch, connection->slot);
	gm_tree_unlock(&connection->fs->tree);
	give(connection, GM_QUOTA_CONNECTIONS);
	if (connection->fd >= 0)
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
	gm_pending_free(server->pending);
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
		connection_save(connection);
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

	lock(connection);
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
