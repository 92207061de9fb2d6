// SPDX-License-Identifier: Apache-2.0
/*
 * The default name follows from the mount point alone, and the folder is never removed, so that a
 * container which has the folder bound into it finds the next daemon where it found the last.
 */
#include "fs/attach/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "common/fnv.h"
#include "common/path.h"
#include "fs/attach/revive.h"
#include "fs/daemon/log.h"

#define PAUSE_MICROSECONDS 10000
#define PAUSES_FOR_EXIT 100 /* the last daemon may outlive its mount for a moment */
#define MAX_SAME_PATH 100 /* mounts at one path, in different mount namespaces */

struct gm_socket {
	struct gm_connections connections;
	struct sockaddr_un address;
	struct stat identity; /* of the file, once it is bound */
	int fd;
	int spare; /* a descriptor to give up when there is no other, or -1 */
	pthread_t acceptor;
	struct gm_mutex accepting_lock;
	bool bound, accepting;
	atomic_bool closing;
};

static int new_socket(int flags)
{
	return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0);
}

/* Return: 0 if the name is free now, -EADDRINUSE if someone listens there, or another error. */
static int clear_dead(const struct sockaddr_un *address)
{
	struct stat st;
	int probe, refused;

	if (lstat(address->sun_path, &st))
		return errno == ENOENT ? 0 : -errno;
	if (!S_ISSOCK(st.st_mode))
		return -ENOTSOCK;
	probe = new_socket(SOCK_NONBLOCK);
	if (probe < 0)
		return -errno;
	refused = connect(probe, (const struct sockaddr *)address, sizeof(*address)) &&
		  errno == ECONNREFUSED;
	close(probe);
	if (!refused)
		return -EADDRINUSE;
	return unlink(address->sun_path) && errno != ENOENT ? -errno : 0;
}

/* Anyone may connect: it is the ticket that grants access. */
static int listen_at(struct gm_socket *socket, const char *folder, const char *name, int pauses)
{
	struct sockaddr_un *address = &socket->address;
	mode_t mask;
	int err;

	if ((size_t)snprintf(address->sun_path, sizeof(address->sun_path), "%s/%s",
			     folder[1] ? folder : "", name) >= sizeof(address->sun_path))
		return -ENAMETOOLONG;
	while ((err = clear_dead(address)) == -EADDRINUSE && pauses--)
		usleep(PAUSE_MICROSECONDS);
	if (err)
		return err;

	mask = umask(0111);
	socket->bound = !bind(socket->fd, (struct sockaddr *)address, sizeof(*address));
	umask(mask);
	if (!socket->bound || listen(socket->fd, SOMAXCONN) ||
	    lstat(address->sun_path, &socket->identity))
		return -errno;
	return 0;
}

static int make_folder(const char *path)
{
	mode_t mask = umask(0);
	int err = mkdir(path, 0755) && errno != EEXIST ? -errno : 0;

	umask(mask);
	return err;
}

static int listen_as_asked(struct gm_socket *socket, const struct gm_fs *fs)
{
	const char *asked = fs->options->socket;
	char for_folder[PATH_MAX], for_name[PATH_MAX], folder[PATH_MAX];
	const char *parent;
	int err;

	snprintf(for_folder, sizeof(for_folder), "%s", asked);
	snprintf(for_name, sizeof(for_name), "%s", asked);
	parent = dirname(for_folder);
	err = make_folder(parent);
	if (!err && !realpath(parent, folder))
		err = -errno;
	if (!err && gm_path_within(folder, fs->mountpoint))
		return gm_fail(-EINVAL, "socket=%s: the mount would hide it", asked);
	if (!err)
		err = listen_at(socket, folder, basename(for_name), PAUSES_FOR_EXIT);

	if (err == -ENAMETOOLONG)
		return gm_fail(err, "socket=%s: a socket's full path may have at most %zu bytes",
			       asked, sizeof(socket->address.sun_path) - 1);
	if (err == -ENOTSOCK)
		return gm_fail(err, "socket=%s: it exists, and is not a socket", asked);
	if (err == -EADDRINUSE)
		return gm_fail(err, "socket=%s: another program listens there", asked);
	return err ? gm_fail(err, "socket=%s: %s", asked, strerror(-err)) : 0;
}

/* Whoever can write to the folder can pose as the daemon, so it must be ours alone. */
static int listen_in(struct gm_socket *socket, const struct gm_fs *fs, const char *folder)
{
	char name[32];
	struct stat st;
	int err = make_folder(folder);

	if (err)
		return err;
	if (lstat(folder, &st) || !S_ISDIR(st.st_mode) || st.st_uid != geteuid() ||
	    st.st_mode & (S_IWGRP | S_IWOTH) || gm_path_within(folder, fs->mountpoint))
		return -EPERM;

	err = -EADDRINUSE;
	for (int i = 0; err == -EADDRINUSE && !socket->bound && i < MAX_SAME_PATH; i++) {
		snprintf(name, sizeof(name), "%016" PRIx64 ".socket", gm_fnv(fs->mountpoint) + i);
		err = listen_at(socket, folder, name, i ? 0 : PAUSES_FOR_EXIT);
	}
	return err;
}

static int listen_by_default(struct gm_socket *socket, const struct gm_fs *fs)
{
	const char *runtime = fs->uid ? secure_getenv("XDG_RUNTIME_DIR") : "/run";
	char folder[PATH_MAX];
	int err;

	if (runtime && *runtime == '/') {
		snprintf(folder, sizeof(folder), "%s/" PACKAGE, runtime);
		if (!listen_in(socket, fs, folder))
			return 0;
	}
	snprintf(folder, sizeof(folder), "/tmp/" PACKAGE "-%u", fs->uid);
	err = listen_in(socket, fs, folder);
	if (err)
		gm_log(LOG_ERR,
		       "cannot make the attach socket in %s: %s; name a place with socket=", folder,
		       strerror(-err));
	return err;
}

int gm_socket_open(struct gm_fs *fs, struct gm_socket **out)
{
	struct gm_socket *socket = calloc(1, sizeof(*socket));
	int err;

	if (!socket)
		return gm_fail(-ENOMEM, "cannot start: %s", strerror(ENOMEM));
	socket->connections.fs = fs;
	gm_mutex_init(&socket->connections.lock, GM_RANK_CONNECTIONS);
	gm_mutex_init(&socket->accepting_lock, GM_RANK_ACCEPTING);
	socket->address.sun_family = AF_UNIX;
	socket->fd = new_socket(0);
	socket->spare = -1;
	if (socket->fd < 0)
		err = gm_fail(-EIO, "cannot make the attach socket: %s", strerror(errno));
	else
		err = fs->options->socket ? listen_as_asked(socket, fs) :
					    listen_by_default(socket, fs);
	if (!err)
		err = gm_receipts_open(&socket->connections.receipts, fs);
	if (!err && fs->restored)
		err = gm_connections_restore(&socket->connections);
	if (err) {
		if (!fs->restored) /* the predecessor may go on with it */
			gm_socket_close(socket);
		return err;
	}
	memcpy(fs->socket, socket->address.sun_path, sizeof(fs->socket));
	*out = socket;
	return 0;
}

/* The daemon is out of descriptors. Tell the next client so, who would otherwise wait for ever. */
static void accept_to_refuse(struct gm_socket *socket)
{
	int fd;

	close(socket->spare);
	fd = accept4(socket->fd, NULL, NULL, SOCK_CLOEXEC);
	socket->spare = fcntl(socket->fd, F_DUPFD_CLOEXEC, 0);
	if (fd >= 0 && socket->spare >= 0)
		gm_connections_add(&socket->connections, fd);
	else if (fd >= 0)
		gm_connections_refuse(&socket->connections, fd, -ENFILE);
}

static void *accept_all(void *context)
{
	struct gm_socket *socket = context;

	for (;;) {
		bool failed = false;
		int fd;

		if (socket->spare < 0)
			socket->spare = fcntl(socket->fd, F_DUPFD_CLOEXEC, 0);
		TEMP_FAILURE_RETRY(poll(&(struct pollfd){ socket->fd, POLLIN, 0 }, 1, -1));
		if (socket->closing)
			return NULL;
		gm_mutex_lock(&socket->accepting_lock);
		fd = accept4(socket->fd, NULL, NULL, SOCK_CLOEXEC);
		if (fd >= 0)
			gm_connections_add(&socket->connections, fd);
		else if (errno == EMFILE && socket->spare >= 0)
			accept_to_refuse(socket);
		else
			failed = true;
		gm_mutex_unlock(&socket->accepting_lock);
		if (failed)
			usleep(PAUSE_MICROSECONDS);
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
	if (paused)
		gm_mutex_lock(&socket->accepting_lock);
	else
		gm_mutex_unlock(&socket->accepting_lock);
}

/* Unlink before closing: once nobody listens, the next daemon may bind the same name. */
void gm_socket_close(struct gm_socket *socket)
{
	struct stat st;

	if (socket->bound && !lstat(socket->address.sun_path, &st) &&
	    st.st_dev == socket->identity.st_dev && st.st_ino == socket->identity.st_ino)
		unlink(socket->address.sun_path);
	if (socket->accepting) {
		socket->closing = true;
		shutdown(socket->fd, SHUT_RDWR);
		pthread_join(socket->acceptor, NULL);
		gm_connections_end(&socket->connections);
	}
	if (socket->spare >= 0)
		close(socket->spare);
	if (socket->fd >= 0)
		close(socket->fd);
	gm_receipts_close(&socket->connections.receipts);
	free(socket);
}
