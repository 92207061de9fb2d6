// SPDX-License-Identifier: Apache-2.0
/* The private socket. Requests are served one at a time, and the rest wait to be accepted. */
#include <errno.h>
#include <unistd.h>

#include "common/private_socket.h"
#include "fs/daemon/log.h"
#include "fs/supervise/supervisor.h"

#define REQUEST_SECONDS 5

/* Return: NULL, or why the request fails. */
static const char *serve_request(struct gm_supervisor *supervisor, int client, uid_t uid)
{
	const struct gm_message *message = &supervisor->message;
	int type = gm_supervisor_receive(supervisor, client, REQUEST_SECONDS);
	char changes[sizeof(message->text)];

	if (type == -EPROTONOSUPPORT)
		return "the supervisor speaks only version 1 of its protocol";
	if (type == GM_SV_KEEP)
		gm_message_discard(message);
	if ((type != GM_SV_RESTART && type != GM_SV_TAKEOVER) || message->header.flags)
		return "the supervisor does not understand the request";
	if (type == GM_SV_RESTART) {
		memcpy(changes, message->text, sizeof(changes));
		if (gm_supervisor_restart(supervisor, false, changes))
			return supervisor->why;
		supervisor->crashes = 0;
		gm_message_say(client, GM_SV_SERVING, message->text);
		return NULL;
	}
	if (uid != getuid())
		return "only the user who mounted it can take it over";
	if (message->header.value != supervisor->device)
		return "that private socket is another mount's";
	if (gm_handover_to_peer(supervisor, client)) {
		gm_log(LOG_ERR, "a takeover failed: %s", supervisor->why);
		return supervisor->why;
	}
	supervisor->superseded = true;
	return NULL;
}

void gm_supervisor_answer(struct gm_supervisor *supervisor, int client)
{
	const char *why = "only root and the user who mounted it can do that";
	uid_t uid = gm_peer_uid(client);

	if (!uid || uid == getuid())
		why = serve_request(supervisor, client, uid);
	if (why)
		gm_message_say(client, GM_SV_FAILED, why);
}
