// SPDX-License-Identifier: Apache-2.0
/*
 * The core asks for recalls under its lock, so sending must not wait. Those that the socket has no
 * room for are queued. The socket is then full of recalls that the client is still to acknowledge,
 * and each acknowledgement sends more. A client that reads nothing costs one entry for each lease.
 */
#include "fs/attach/recall.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/thread.h"

#define RECORDS_SIZE (GM_WIRE_MAX_LEASES * sizeof(struct gm_wire_record))
#define SEND_BUFFER 32768 /* bounds what the kernel keeps for a client that does not read */

static void dequeue(struct gm_recalls *recalls, struct gm_recall *recall)
{
	if (recall->queued)
		TAILQ_REMOVE(&recalls->unsent, recall, link);
	recall->queued = false;
}

static void flush(struct gm_recalls *recalls)
{
	struct gm_recall *recall;

	gm_assert_held(&recalls->lock);
	while ((recall = TAILQ_FIRST(&recalls->unsent)) &&
	       send(recalls->fd, &recall->message, sizeof(recall->message),
		    MSG_DONTWAIT | MSG_NOSIGNAL) > 0)
		dequeue(recalls, recall);
}

void gm_recall_send(struct gm_recalls *recalls, struct gm_recall *recall,
		    struct gm_wire_recall message)
{
	gm_mutex_lock(&recalls->lock);
	recall->message = message;
	if (!recall->queued)
		TAILQ_INSERT_TAIL(&recalls->unsent, recall, link);
	recall->queued = true;
	flush(recalls);
	gm_mutex_unlock(&recalls->lock);
}

void gm_recall_withdraw(struct gm_recalls *recalls, struct gm_recall *recall)
{
	gm_mutex_lock(&recalls->lock);
	dequeue(recalls, recall);
	gm_mutex_unlock(&recalls->lock);
}

/* A message of the wrong length ends it. The client's later recalls then go unanswered. */
static void *listen_for_answers(void *context)
{
	struct gm_recalls *recalls = context;
	struct gm_wire_recall answer;

	while (TEMP_FAILURE_RETRY(recv(recalls->fd, &answer, sizeof(answer), MSG_TRUNC)) ==
	       sizeof(answer)) {
		recalls->heard(recalls->context, &answer);
		gm_mutex_lock(&recalls->lock);
		flush(recalls);
		gm_mutex_unlock(&recalls->lock);
	}
	shutdown(recalls->fd, SHUT_RDWR);
	return NULL;
}

static int map_records(struct gm_recalls *recalls, int fd)
{
	recalls->records = mmap(NULL, RECORDS_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	return recalls->records == MAP_FAILED ? -errno : 0;
}

/* If the client could shrink the file, reading a record would kill the daemon with SIGBUS. */
static int make_records(struct gm_recalls *recalls, int *fd)
{
	*fd = memfd_create("gpumem-leases", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (*fd < 0 || ftruncate(*fd, RECORDS_SIZE) ||
	    fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
		return -errno;
	return map_records(recalls, *fd);
}

static int make_socket(struct gm_recalls *recalls, int *theirs)
{
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
		return -errno;
	recalls->fd = ends[0];
	*theirs = ends[1];
	if (setsockopt(recalls->fd, SOL_SOCKET, SO_SNDBUF, &(int){ SEND_BUFFER }, sizeof(int)))
		return -errno;
	return 0;
}

static void free_recalls(struct gm_recalls *recalls)
{
	if (recalls->records != MAP_FAILED)
		munmap(recalls->records, RECORDS_SIZE);
	if (recalls->fd >= 0)
		close(recalls->fd);
	free(recalls);
}

static struct gm_recalls *recalls_new(gm_recall_heard *heard, void *context)
{
	struct gm_recalls *recalls = malloc(sizeof(*recalls));

	if (!recalls)
		return NULL;
	*recalls = (struct gm_recalls){ -1, MAP_FAILED, .heard = heard, .context = context };
	gm_mutex_init(&recalls->lock, GM_RANK_RECALLS);
	TAILQ_INIT(&recalls->unsent);
	return recalls;
}

int gm_recalls_listen(struct gm_recalls *recalls)
{
	return gm_thread_start_lean(&recalls->listener, listen_for_answers, recalls);
}

int gm_recalls_adopt(gm_recall_heard *heard, void *context, int socket, int records,
		     struct gm_recalls **result)
{
	*result = recalls_new(heard, context);
	if (!*result)
		return -ENOMEM;
	(*result)->fd = socket;
	return map_records(*result, records);
}

int gm_recalls_open(gm_recall_heard *heard, void *context, struct gm_recalls **result, int fds[2])
{
	struct gm_recalls *recalls = recalls_new(heard, context);
	int err;

	if (!recalls)
		return -ENOMEM;
	fds[0] = fds[1] = -1;
	err = make_socket(recalls, &fds[0]) ?: make_records(recalls, &fds[1]);
	if (!err)
		err = gm_recalls_listen(recalls);
	if (!err) {
		*result = recalls;
		return 0;
	}
	for (int i = 0; i < 2; i++)
		if (fds[i] >= 0)
			close(fds[i]);
	free_recalls(recalls);
	return err == -EMFILE || err == -ENFILE ? -ENFILE : -ENOMEM;
}

void gm_recalls_close(struct gm_recalls *recalls)
{
	shutdown(recalls->fd, SHUT_RDWR);
	pthread_join(recalls->listener, NULL);
	free_recalls(recalls);
}
