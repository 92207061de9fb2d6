// SPDX-License-Identifier: Apache-2.0
#include "fs/attach/pause.h"

#include <stddef.h>

static void pause_connection(struct gm_connection *connection, bool paused)
{
	connection->saved.flags &= ~GM_CONNECTION_PAUSED;
	connection->saved.flags |= paused ? GM_CONNECTION_PAUSED : 0;
	gm_connection_save(connection);
	gm_lessee_pause(connection->subscriber.lessee, paused);
}

void gm_peer_pause(struct gm_peer *peer, bool paused)
{
	struct gm_connection *connection;

	gm_assert_rank_held(GM_RANK_TREE);
	peer->paused = paused;
	LIST_FOREACH(connection, &peer->subscribers, of_process)
		pause_connection(connection, paused);
}

void gm_subscriber_demote(struct gm_subscriber *subscriber)
{
	struct gm_connection *connection =
		(void *)((char *)subscriber - offsetof(struct gm_connection, subscriber));

	connection->saved.flags |= GM_CONNECTION_DEMOTED;
	gm_connection_save(connection);
	gm_lessee_demote(subscriber->lessee);
}

void gm_standing_join(struct gm_connection *connection)
{
	struct gm_peer *peer = connection->process;

	gm_assert_rank_held(GM_RANK_TREE);
	if (connection->saved.flags & GM_CONNECTION_DEMOTED)
		gm_lessee_demote(connection->subscriber.lessee);
	if (!peer || connection->of_process.le_prev)
		return;
	LIST_INSERT_HEAD(&peer->subscribers, connection, of_process);
	if (peer->paused || connection->saved.flags & GM_CONNECTION_PAUSED)
		gm_peer_pause(peer, true);
}

void gm_standing_leave(struct gm_connection *connection)
{
	gm_assert_rank_held(GM_RANK_TREE);
	if (connection->of_process.le_prev)
		LIST_REMOVE(connection, of_process);
}
