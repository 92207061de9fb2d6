/* SPDX-License-Identifier: Apache-2.0 */
/*
 * A process's standing in the queue for room: paused, or demoted because its file was deleted. The
 * core knows it for each connection that has subscribed, and so does that connection's record.
 *
 * Every function needs the tree's lock, and none waits.
 */
#ifndef GM_FS_ATTACH_PAUSE_H
#define GM_FS_ATTACH_PAUSE_H

#include "fs/attach/server.h"
#include "fs/daemon/peer.h"

/** gm_peer_pause() - gm_lessee_pause() for each connection of a process, later ones too. */
void gm_peer_pause(struct gm_peer *peer, bool paused);

/** gm_subscriber_demote() - its requests go behind all others from now on. */
void gm_subscriber_demote(struct gm_subscriber *subscriber);

/** gm_standing_join() - @connection has subscribed, or been revived with a subscription. */
void gm_standing_join(struct gm_connection *connection);

/** gm_standing_leave() - it is closing. It may never have joined. */
void gm_standing_leave(struct gm_connection *connection);

#endif
