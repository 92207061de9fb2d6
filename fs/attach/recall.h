/* SPDX-License-Identifier: Apache-2.0 */
/* The socket on which a client gets its recalls, and the records that it shares with the daemon. */
#ifndef GM_FS_ATTACH_RECALL_H
#define GM_FS_ATTACH_RECALL_H

#include <sys/queue.h>

#include "common/lock.h"
#include "include/protocol.h"

/** struct gm_recall - one lease's place among the recalls that are still to be sent. Zero it. */
struct gm_recall {
	struct gm_wire_recall message;
	bool queued;
	TAILQ_ENTRY(gm_recall) link;
};

typedef void gm_recall_heard(void *context, const struct gm_wire_recall *answer);

/**
 * struct gm_recalls - what a connection has once it has subscribed.
 * @records: GM_WIRE_MAX_LEASES of them. The client can change them at any moment.
 * @heard: called on @listener, with no lock held, for whatever the client sends
 */
struct gm_recalls {
	int fd;
	struct gm_wire_record *records;
	pthread_t listener;
	gm_recall_heard *heard;
	void *context;
	struct gm_mutex lock;
	TAILQ_HEAD(, gm_recall) unsent;
};

/** gm_recalls_open() - @fds: receives the client's end of the socket, and the records. */
int gm_recalls_open(gm_recall_heard *heard, void *context, struct gm_recalls **recalls, int fds[2]);

/** gm_recalls_adopt() - the same from a predecessor's end of the socket, which it takes, and
 * records. */
int gm_recalls_adopt(gm_recall_heard *heard, void *context, int socket, int records,
		     struct gm_recalls **recalls);

/** gm_recalls_listen() - begin to hear the answers on an adopted socket. */
int gm_recalls_listen(struct gm_recalls *recalls);

/** gm_recalls_close() - hang up and free it, once no lease is left. It waits for @heard. */
void gm_recalls_close(struct gm_recalls *recalls);

/** gm_recall_send() - send it now or later. It never waits, and may be called under any lock. */
void gm_recall_send(struct gm_recalls *recalls, struct gm_recall *recall,
		    struct gm_wire_recall message);

/** gm_recall_withdraw() - call it before @recall is freed. */
void gm_recall_withdraw(struct gm_recalls *recalls, struct gm_recall *recall);

#endif
