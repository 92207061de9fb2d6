/* SPDX-License-Identifier: Apache-2.0 */
/* All the state of a connection, which connection.c and serve_lease.c share. */
#ifndef GM_FS_ATTACH_SERVER_H
#define GM_FS_ATTACH_SERVER_H

#include <sys/socket.h>

#include "fs/attach/connection.h"
#include "fs/attach/lease.h"
#include "fs/daemon/hash.h"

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
};

/* A thread, and the request that it is serving. */
struct server {
	struct gm_op op; /* first, so that gm_server_park() can find the server */
	struct gm_connection *connection;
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

/* connection.c */

/** gm_slot_find() - the slot with this number, unless it is being acquired; or NULL. */
struct slot *gm_slot_find(struct gm_connection *connection, uint64_t id);

/** gm_server_park() - gm_op.park: have a successor read the socket. */
bool gm_server_park(struct gm_op *op);

/**
 * gm_server_make_way() - park at once if the client may have leases. Whatever an ACQUIRE waits for,
 * even the kernel's write-back, may need room that only this client's RELEASE can give.
 */
void gm_server_make_way(struct server *server);

/** gm_server_await_reader() - before making descriptors: wait until the reply could be sent. */
void gm_server_await_reader(const struct server *server);

/* serve_lease.c */

int gm_serve_subscribe(struct server *server);
int gm_serve_lease(struct server *server);
int gm_serve_unlease(struct server *server);
int gm_serve_release_lease(struct server *server, struct slot *slot);

/** gm_server_wants_leases() - whether the first item that an ACQUIRE asks for is a lease. */
bool gm_server_wants_leases(struct server *server);
int gm_serve_acquire_leases(struct server *server);

/* connection.c's share in restoring */

/** gm_connection_new() - one that is not listed yet. It takes @fd unless it returns NULL. */
struct gm_connection *gm_connection_new(struct gm_connections *connections, int fd);

/** gm_slot_add() - a released slot, with none in the journal and no quota taken; or NULL. */
struct slot *gm_slot_add(struct gm_connection *connection, struct gm_attachment_record saved);

#endif
