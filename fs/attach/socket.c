// SPDX-License-Identifier: Apache-2.0
#include "fs/attach/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "fs/attach/revive.h"
#include "fs/daemon/listener.h"
#include "fs/daemon/log.h"
#include "fs/supervise/keeper.h"

#define PAUSE_MICROSECONDS 10000

struct gm_socket {
	struct gm_connections connections;
	struct gm_listener listener;
	int spare; /* a descriptor to give up when there is no other, or -1 */
	pthread_t acceptor;
	bool accepting;
	atomic_bool closing, paused, admitting;
};

static int start_listening(struct gm_fs *fs, struct gm_listener *listener)
{
	struct gm_keeper *keeper = fs->supervision.keeper;
	int fd = gm_keeper_take(keeper, GM_KEPT_MOUNT, GM_KEY_SOCKET), err;

	if (fd >= 0) {
		gm_listener_adopt(listener, fd);
		return 0;
	}
	err = gm_listener_open(listener, fs->options->socket, fs->mountpoint, false);
	if (err)
		return err;
	err = gm_keeper_keep(keeper, GM_KEPT_MOUNT, GM_KEY_SOCKET, listener->fd);
	if (!err)
		return 0;
	gm_listener_unlink(listener);
	close(listener->fd);
	return gm_fail(err, "cannot keep the attach socket: %s", strerror(-err));
}

static void take_spare(struct gm_socket *socket)
{
	socket->spare = fcntl(socket->listener.fd, F_DUPFD_CLOEXEC, 0);
}

int gm_socket_open(struct gm_fs *fs, struct gm_socket **out)
{
	struct gm_socket *socket = calloc(1, sizeof(*socket));
	int err;

	if (!socket)
		return gm_fail(-ENOMEM, "cannot start: %s", strerror(ENOMEM));
	socket->connections.fs = fs;
	gm_mutex_init(&socket->connections.lock, GM_RANK_CONNECTIONS);
	socket->spare = -1;
	err = start_listening(fs, &socket->listener);
	if (err) {
		free(socket);
		return err;
	}
	err = gm_receipts_open(&socket->connections.receipts, fs);
	if (!err && fs->restored)
		err = gm_connections_restore(&socket->connections);
	if (err) {
		if (!fs->restored) /* the predecessor may go on with it */
			gm_socket_close(socket);
		return err;
	}
	/* Before anything is served, which could use up the descriptors. */
	take_spare(socket);
	memcpy(fs->socket, socket->listener.address.sun_path, sizeof(fs->socket));
	*out = socket;
	return 0;
}

/* The daemon is out of descriptors. Tell the next client so, who would otherwise wait for ever. */
static void accept_to_refuse(struct gm_socket *socket)
{
	int fd;

	close(socket->spare);
	fd = accept4(socket->listener.fd, NULL, NULL, SOCK_CLOEXEC);
	take_spare(socket);
	if (fd >= 0 && socket->spare >= 0)
		gm_connections_add(&socket->connections, fd);
	else if (fd >= 0)
		gm_connections_refuse(&socket->connections, fd, -ENFILE);
}

/* Return: whether to try again at once. */
static bool accept_one(struct gm_socket *socket)
{
	int fd;

	if (socket->spare < 0)
		take_spare(socket);
	/* With no descriptor free, accept4() says so even if there is no client. */
	if (poll(&(struct pollfd){ socket->listener.fd, POLLIN, 0 }, 1, 0) <= 0) {
		errno = EAGAIN;
		return false;
	}
	fd = accept4(socket->listener.fd, NULL, NULL, SOCK_CLOEXEC);
	if (fd >= 0)
		gm_connections_add(&socket->connections, fd);
	else if (errno == EMFILE && socket->spare >= 0 && !socket->closing)
		accept_to_refuse(socket);
	else
		return false;
	return true;
}

static void *accept_all(void *context)
{
	struct gm_socket *socket = context;

	for (;;) {
		bool more;

		socket->admitting = true;
		more = !socket->paused && accept_one(socket);
		socket->admitting = false;
		if (more)
			continue;
		if (socket->closing)
			return NULL;
		if (socket->paused || errno != EAGAIN)
			usleep(PAUSE_MICROSECONDS);
		poll(&(struct pollfd){ socket->listener.fd, POLLIN, 0 }, 1, -1);
	}
}

int gm_socket_serve(struct gm_socket *socket)
{
	int err = gm_connections_revive(&socket->connections) ?:
			  -pthread_create(&socket->acceptor, NULL, accept_all, socket);

	socket->accepting = !err;
	return err;
}

void gm_socket_pause(struct gm_socket *socket, bool paused)
{
	socket->paused = paused;
	while (paused && socket->admitting)
		usleep(100);
}

void gm_socket_close(struct gm_socket *socket)
{
	gm_listener_unlink(&socket->listener);
	if (socket->accepting) {
		socket->closing = true;
		shutdown(socket->listener.fd, SHUT_RDWR);
		pthread_join(socket->acceptor, NULL);
		gm_connections_end(&socket->connections);
	}
	if (socket->spare >= 0)
		close(socket->spare);
	close(socket->listener.fd);
	gm_receipts_close(&socket->connections.receipts);
	free(socket);
}
