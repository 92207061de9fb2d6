/* SPDX-License-Identifier: Apache-2.0 */
/* The clients of the attach socket, who speak include/protocol.h. */
#ifndef GM_FS_ATTACH_CONNECTION_H
#define GM_FS_ATTACH_CONNECTION_H

#include "fs/attach/server.h"

/** gm_connection_new() - one that is not listed yet. It takes @fd unless it returns NULL. */
struct gm_connection *gm_connection_new(struct gm_connections *connections, int fd);

/** gm_connections_add() - greet and serve a client, or say why not. It never waits. Takes @fd. */
void gm_connections_add(struct gm_connections *connections, int fd);

/** gm_connections_revive() - serve the restored connections. Return: 0, or why no thread could
 * start. */
int gm_connections_revive(struct gm_connections *connections);

/** gm_connections_refuse() - greet a client with the error @err, and close @fd. */
void gm_connections_refuse(struct gm_connections *connections, int fd, int err);

/** gm_connections_end() - hang up on all and wait. Call gm_core_stop() first. */
void gm_connections_end(struct gm_connections *connections);

#endif
