/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Requests on the attach socket that outlive the daemon. Each is read once and answered once.
 *
 * A request is copied to the journal before it is taken off the socket. Its answer replaces it in
 * the transaction that records its effect. The daemon may die between such a write and the system
 * call that follows, so that call leaves a receipt: recvmmsg() and sendmmsg() store the length of
 * their message in their argument, which lies in memory that the supervisor keeps.
 *
 * Without a journal these only receive and send.
 */
#ifndef GM_FS_ATTACH_PENDING_H
#define GM_FS_ATTACH_PENDING_H

#include <sys/socket.h>

#include "fs/daemon/fs.h"
#include "include/protocol.h"

/** struct gm_receipts - a mount's. The tree's lock guards @numbers and @last_order. */
struct gm_receipts {
	struct gm_fs *fs;
	struct gm_receipt *all;
	struct gm_table numbers;
	uint64_t last_order;
};

/**
 * struct gm_pending - the place of one request after another. The tree's lock guards @record.
 * @bytes: the request or its answer
 */
struct gm_pending {
	struct gm_receipts *receipts;
	struct gm_place place;
	struct gm_request_record record;
	const void *bytes;
	size_t size;
	TAILQ_ENTRY(gm_pending) link;
};

/** gm_receipts_open() - map the predecessor's, or new ones. It logs errors. */
int gm_receipts_open(struct gm_receipts *receipts, struct gm_fs *fs);
void gm_receipts_close(struct gm_receipts *receipts);

/** gm_pending_new() - for the connection with this key. Return: 0, -ENOMEM or -ENOSPC. */
int gm_pending_new(struct gm_receipts *receipts, uint64_t connection, struct gm_pending **pending);

/** gm_pending_restore() - its bytes last until it is next saved. Return: 0, -EUCLEAN or -ENOMEM. */
int gm_pending_restore(struct gm_receipts *receipts, struct gm_record record,
		       struct gm_pending **pending);

/** gm_pending_is_open() - whether a restored one has left the socket and has not been answered. */
bool gm_pending_is_open(const struct gm_pending *pending);

/** gm_pending_free() - NULL is fine. */
void gm_pending_free(struct gm_pending *pending);

/**
 * gm_pending_receive() - as recv() with MSG_TRUNC. @data must stay as it is until the answer.
 *
 * Return: the length of the message, or -1. If the journal has no room for it, it is still
 * received, and marked GM_REQUEST_TRUNCATED.
 */
ssize_t gm_pending_receive(struct gm_pending *pending, int fd, void *data, size_t room);

/** gm_pending_mark() - add @flags to a request, unless it is answered. It needs the tree's lock. */
void gm_pending_mark(struct gm_pending *pending, uint32_t flags);

/** gm_pending_answer() - from now on a successor sends @reply. It needs the tree's lock. */
void gm_pending_answer(struct gm_pending *pending, const struct gm_wire_reply *reply);

/** gm_pending_send() - send the answer, or with no @message end it without. Return: success. */
bool gm_pending_send(struct gm_pending *pending, int fd, const struct msghdr *message);

#endif
