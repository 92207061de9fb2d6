/* SPDX-License-Identifier: Apache-2.0 */
/* The requests that concern leases: checking what a client sends, and keeping its slots in step. */
#ifndef GM_FS_ATTACH_SERVE_LEASE_H
#define GM_FS_ATTACH_SERVE_LEASE_H

#include "fs/attach/server.h"

int gm_serve_subscribe(struct server *server);
int gm_serve_lease(struct server *server);
int gm_serve_unlease(struct server *server);
int gm_serve_release_lease(struct server *server, struct slot *slot);

/** gm_server_wants_leases() - whether the first item that an ACQUIRE asks for is a lease. */
bool gm_server_wants_leases(struct server *server);
int gm_serve_acquire_leases(struct server *server);

#endif
