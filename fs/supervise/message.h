/* SPDX-License-Identifier: Apache-2.0 */
/* Sending and receiving the messages of include/supervisor.h. */
#ifndef GM_FS_SUPERVISE_MESSAGE_H
#define GM_FS_SUPERVISE_MESSAGE_H

#include <stddef.h>

#include "include/supervisor.h"

/** struct gm_message - one that was received. Only keeping and dropping have @count names. */
struct gm_message {
	struct gm_sv_header header;
	union {
		char text[GM_SV_TEXT_MAX + 1];
		struct gm_sv_name names[GM_SV_NAMES_MAX];
	};
	size_t count;
	int fds[GM_SV_NAMES_MAX]; /* of GM_SV_KEEP, which are the receiver's to close */
};

/** gm_message_send() - @header needs no version, and @text may be NULL. */
int gm_message_send(int socket, struct gm_sv_header header, const char *text);

#define gm_message_say(socket, kind, text) \
	gm_message_send(socket, (struct gm_sv_header){ .type = (kind) }, text)

/** gm_message_send_kept() - send @count of @names and of @fds, either of which may be NULL. */
int gm_message_send_kept(int socket, enum gm_sv_type type, const struct gm_sv_name *names,
			 const int *fds, size_t count);

/**
 * gm_message_receive() - @flags are those of recv(). Descriptors that come with anything but a
 * well-formed GM_SV_KEEP are closed.
 *
 * Return: the message's type; -EPIPE at the end; -EBADMSG; -EPROTONOSUPPORT for another version;
 * -EMFILE if descriptors were lost; or an error of recv().
 */
int gm_message_receive(int socket, struct gm_message *message, int flags);

/** gm_message_discard() - close the descriptors of a message that is not wanted. */
void gm_message_discard(const struct gm_message *message);

#endif
