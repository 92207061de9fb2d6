/* SPDX-License-Identifier: Apache-2.0 */
/* All the state of a connection, and its slots. */
#ifndef GM_FS_ATTACH_SERVER_H
#define GM_FS_ATTACH_SERVER_H

#include <sys/socket.h>

#include "fs/attach/lease.h"
#include "fs/attach/pending.h"
#include "fs/daemon/hash.h"

/** struct gm_connections - zero it, then set @fs, initialize @lock and open @receipts. */
struct gm_connections {
	struct gm_fs *fs;
	struct gm_receipts receipts;
	struct gm_mutex lock; /* guards the rest, and each connection */
	pthread_cond_t ended;
	LIST_HEAD(, gm_connection) all, restored;
	unsigned int threads;
	pthread_t unjoined; /* the thread that ended last; each joins the one before it */
	bool has_unjoined;
};

enum state {
	RELEASED,
	ACQUIRING, /* or becoming a lease */
	ACQUIRED,
	LEASED, /* mapped or not */
};

/*
 * One attachment. Only the thread that reads the socket may add or change slots, except that a slot
 * in the state ACQUIRING belongs to the thread that serves that request.
 */
struct slot {
	struct gm_attachment attachment; /* first, so that a pointer to it is one to the slot */
	uint64_t id, version;
	uint64_t listed_in; /* the last of the connection's @acquires that has named it */
	enum state state;
	bool owed; /* a predecessor has released it, but may not have finished */
	UT_hash_handle hh;
};

struct gm_connection {
	struct gm_connections *owner;
	struct gm_fs *fs;
	int fd;
	struct ucred peer;
	struct gm_peer *process; /* or NULL */
	struct slot *slots;
	uint64_t last_id, acquires;
	struct gm_subscriber subscriber;
	struct gm_connection_record saved; /* under the tree's lock */
	gm_slot slot;
	TAILQ_HEAD(, gm_pending) backlog; /* to be served before the socket is read */
	unsigned int threads;
	LIST_HEAD(, server) waiting;
	LIST_ENTRY(gm_connection) link;
	LIST_ENTRY(gm_connection) of_process; /* see pause.h */
};

/* A thread, and the request that it is serving. */
struct server {
	struct gm_op op; /* first, so that @park can find the server */
	struct gm_connection *connection;
	bool (*park)(struct gm_op *op); /* for gm_op.park: has a successor read the socket */
	struct gm_pending *pending;
	bool replaced; /* a successor reads the socket, and this is on the @waiting list */
	LIST_ENTRY(server) link;
	struct gm_wire_reply reply;
	int fds[GM_WIRE_MAX_FDS];
	struct {
		struct gm_wire_request request;
		struct gm_wire_wish items[GM_WIRE_MAX_ACQUIRE];
	} in;
};

/** gm_server_settle() - under the tree's lock: commit the answer along with the request's effect.
 */
static inline void gm_server_settle(struct server *server, int err)
{
	server->reply.error = err;
	gm_pending_answer(server->pending, &server->reply);
}

static inline void gm_connection_lock(struct gm_connection *connection)
{
	gm_mutex_lock(&connection->owner->lock);
}

static inline void gm_connection_unlock(struct gm_connection *connection)
{
	gm_mutex_unlock(&connection->owner->lock);
}

static inline int gm_connection_take(struct gm_connection *connection, enum gm_quota quota)
{
	return gm_quota_take(&connection->fs->quotas, connection->peer.uid, quota, 1);
}

static inline void gm_connection_give(struct gm_connection *connection, enum gm_quota quota)
{
	gm_quota_give(&connection->fs->quotas, connection->peer.uid, quota, 1);
}

/** gm_connection_save() - write its record. It needs the tree's lock. */
void gm_connection_save(struct gm_connection *connection);

/** gm_slot_find() - the slot with this number, unless it is being acquired; or NULL. */
struct slot *gm_slot_find(struct gm_connection *connection, uint64_t id);

/**
 * gm_server_make_way() - park at once if the client may have leases. Whatever an ACQUIRE waits for,
 * even the kernel's write-back, may need room that only this client's RELEASE can give.
 */
void gm_server_make_way(struct server *server);

/** gm_server_await_reader() - before making descriptors: wait until the reply could be sent. */
void gm_server_await_reader(const struct server *server);

/** gm_slot_add() - a released slot, with none in the journal and no quota taken; or NULL. */
struct slot *gm_slot_add(struct gm_connection *connection, struct gm_attachment_record saved);

/** gm_slot_release() - Return: 0, or -EBADF for a lease that is being asked for. */
int gm_slot_release(struct gm_connection *connection, struct slot *slot);

/** gm_slot_free() - of a released slot. @server: NULL, or the one whose FORGET this is. */
void gm_slot_free(struct gm_connection *connection, struct slot *slot, struct server *server);

#endif
