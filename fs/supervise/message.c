// SPDX-License-Identifier: Apache-2.0
#include "fs/supervise/message.h"

#include <errno.h>
#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

union rights {
	struct cmsghdr header;
	char room[CMSG_SPACE(GM_SV_NAMES_MAX * sizeof(int))];
};

static int send_parts(int socket, struct gm_sv_header header, struct iovec body, const int *fds,
		      size_t count)
{
	struct iovec parts[] = { { &header, sizeof(header) }, body };
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = 2 };
	union rights rights = { .room = "" };

	header.version = GM_SV_VERSION;
	if (fds) {
		rights.header.cmsg_len = CMSG_LEN(count * sizeof(int));
		rights.header.cmsg_level = SOL_SOCKET;
		rights.header.cmsg_type = SCM_RIGHTS;
		memcpy(CMSG_DATA(&rights.header), fds, count * sizeof(int));
		message.msg_control = &rights;
		message.msg_controllen = CMSG_SPACE(count * sizeof(int));
	}
	return TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) < 0 ? -errno : 0;
}

int gm_message_send(int socket, struct gm_sv_header header, const char *text)
{
	size_t length = text ? strlen(text) : 0;

	if (length > GM_SV_TEXT_MAX)
		return -E2BIG;
	return send_parts(socket, header, (struct iovec){ (void *)text, length }, NULL, 0);
}

int gm_message_send_kept(int socket, enum gm_sv_type type, const struct gm_sv_name *names,
			 const int *fds, size_t count)
{
	struct iovec body = { (void *)names, names ? count * sizeof(*names) : 0 };

	return send_parts(socket, (struct gm_sv_header){ .type = type }, body, fds, count);
}

/* Return: the message's type, or why it will not do. */
static int check(struct gm_message *message, size_t size, int flags, size_t fds)
{
	const struct gm_sv_header *header = &message->header;

	if (size < sizeof(*header) || flags & MSG_TRUNC || !header->type)
		return -EBADMSG;
	if (header->version != GM_SV_VERSION)
		return -EPROTONOSUPPORT;
	if (flags & MSG_CTRUNC)
		return -EMFILE;
	size -= sizeof(*header);
	if (header->type != GM_SV_KEEP && header->type != GM_SV_DROP) {
		message->text[size] = '\0';
		return strlen(message->text) == size ? header->type : -EBADMSG;
	}
	message->count = size / sizeof(*message->names);
	if (size % sizeof(*message->names) || message->count > GM_SV_NAMES_MAX ||
	    (header->type == GM_SV_KEEP && message->count != fds))
		return -EBADMSG;
	return header->type;
}

int gm_message_receive(int socket, struct gm_message *message, int flags)
{
	struct iovec parts[] = { { &message->header, sizeof(message->header) },
				 { message->text, GM_SV_TEXT_MAX } };
	union rights rights;
	struct msghdr raw = { .msg_iov = parts,
			      .msg_iovlen = 2,
			      .msg_control = &rights,
			      .msg_controllen = CMSG_LEN(sizeof(message->fds)) };
	size_t fds = 0;
	ssize_t size;
	int type;

	/* A peer that left without reading everything causes one ECONNRESET, ahead of its messages.
	 */
	do
		size = recvmsg(socket, &raw, flags | MSG_CMSG_CLOEXEC);
	while (size < 0 && (errno == EINTR || errno == ECONNRESET));
	if (size < 0)
		return -errno;
	if (CMSG_FIRSTHDR(&raw) && rights.header.cmsg_type == SCM_RIGHTS) {
		fds = (rights.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
		memcpy(message->fds, CMSG_DATA(&rights.header), fds * sizeof(int));
	}
	type = size ? check(message, (size_t)size, raw.msg_flags, fds) : -EPIPE;
	while (type != GM_SV_KEEP && fds)
		close(message->fds[--fds]);
	return type;
}

void gm_message_discard(const struct gm_message *message)
{
	for (size_t i = 0; message->header.type == GM_SV_KEEP && i < message->count; i++)
		close(message->fds[i]);
}
