// SPDX-License-Identifier: Apache-2.0
/*
 * The default name follows from the mount point alone, and the folder is never removed, so that a
 * container which has the folder bound into it finds the next daemon where it found the last.
 */
#include "fs/daemon/listener.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/fnv.h"
#include "common/path.h"
#include "fs/daemon/log.h"

#define PAUSE_MICROSECONDS 10000
#define PAUSES_FOR_EXIT 100 /* the last daemon may outlive its mount for a moment */
#define MAX_SAME_PATH 100 /* mounts at one path, in different mount namespaces */

struct place {
	const char *what, *option, *folder;
	mode_t mask;
	const char *asked, *mountpoint;
};

/* Anyone may connect to the attach socket: it is the ticket that grants access. */
static const struct place attach = { "attach socket", "socket", PACKAGE, .mask = 0 };
static const struct place private = { "private socket", "private_socket", PACKAGE "-private",
				      .mask = 077 };

static int new_socket(int flags)
{
	return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | flags, 0);
}

int gm_listener_clear_dead(const struct sockaddr_un *address)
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

static int listen_at(struct gm_listener *listener, const struct place *place, const char *folder,
		     const char *name, int pauses)
{
	struct sockaddr_un *address = &listener->address;
	mode_t mask;
	int err;

	if ((size_t)snprintf(address->sun_path, sizeof(address->sun_path), "%s/%s",
			     folder[1] ? folder : "", name) >= sizeof(address->sun_path))
		return -ENAMETOOLONG;
	while ((err = gm_listener_clear_dead(address)) == -EADDRINUSE && pauses--)
		usleep(PAUSE_MICROSECONDS);
	if (err)
		return err;

	mask = umask(0111 | place->mask);
	listener->bound = !bind(listener->fd, (struct sockaddr *)address, sizeof(*address));
	umask(mask);
	if (!listener->bound || listen(listener->fd, SOMAXCONN) ||
	    lstat(address->sun_path, &listener->identity))
		return -errno;
	return 0;
}

static int make_folder(const struct place *place, const char *path)
{
	mode_t mask = umask(0);
	int err = mkdir(path, 0755 & ~place->mask) && errno != EEXIST ? -errno : 0;

	umask(mask);
	return err;
}

static int listen_as_asked(struct gm_listener *listener, const struct place *place)
{
	const char *asked = place->asked;
	char for_folder[PATH_MAX], for_name[PATH_MAX], folder[PATH_MAX];
	const char *parent;
	int err;

	snprintf(for_folder, sizeof(for_folder), "%s", asked);
	snprintf(for_name, sizeof(for_name), "%s", asked);
	parent = dirname(for_folder);
	err = make_folder(place, parent);
	if (!err && !realpath(parent, folder))
		err = -errno;
	if (!err && gm_path_within(folder, place->mountpoint))
		return gm_fail(-EINVAL, "%s=%s: the mount would hide it", place->option, asked);
	if (!err)
		err = listen_at(listener, place, folder, basename(for_name), PAUSES_FOR_EXIT);

	if (err == -ENAMETOOLONG)
		return gm_fail(err, "%s=%s: a socket's full path may have at most %zu bytes",
			       place->option, asked, sizeof(listener->address.sun_path) - 1);
	if (err == -ENOTSOCK)
		return gm_fail(err, "%s=%s: it exists, and is not a socket", place->option, asked);
	if (err == -EADDRINUSE)
		return gm_fail(err, "%s=%s: another program listens there", place->option, asked);
	return err ? gm_fail(err, "%s=%s: %s", place->option, asked, strerror(-err)) : 0;
}

/* Whoever can write to the folder can pose as the daemon, so it must be ours alone. */
static int listen_in(struct gm_listener *listener, const struct place *place, const char *folder)
{
	char name[32];
	struct stat st;
	int err = make_folder(place, folder);

	if (err)
		return err;
	if (lstat(folder, &st) || !S_ISDIR(st.st_mode) || st.st_uid != geteuid() ||
	    st.st_mode & (S_IWGRP | S_IWOTH) || gm_path_within(folder, place->mountpoint))
		return -EPERM;

	err = -EADDRINUSE;
	for (int i = 0; err == -EADDRINUSE && !listener->bound && i < MAX_SAME_PATH; i++) {
		snprintf(name, sizeof(name), "%016" PRIx64 ".socket",
			 gm_fnv(place->mountpoint) + i);
		err = listen_at(listener, place, folder, name, i ? 0 : PAUSES_FOR_EXIT);
	}
	return err;
}

static int listen_by_default(struct gm_listener *listener, const struct place *place)
{
	const char *runtime = getuid() ? secure_getenv("XDG_RUNTIME_DIR") : "/run";
	char folder[PATH_MAX];
	int err;

	if (runtime && *runtime == '/') {
		snprintf(folder, sizeof(folder), "%s/%s", runtime, place->folder);
		if (!listen_in(listener, place, folder))
			return 0;
	}
	snprintf(folder, sizeof(folder), "/tmp/%s-%u", place->folder, getuid());
	err = listen_in(listener, place, folder);
	if (err)
		gm_log(LOG_ERR, "cannot make the %s in %s: %s; name a place with %s=", place->what,
		       folder, strerror(-err), place->option);
	return err;
}

int gm_listener_open(struct gm_listener *listener, const char *asked, const char *mountpoint,
		     bool is_private)
{
	struct place place = is_private ? private : attach;
	int err;

	place.asked = asked;
	place.mountpoint = mountpoint;
	*listener =
		(struct gm_listener){ new_socket(SOCK_NONBLOCK), .address.sun_family = AF_UNIX };
	if (listener->fd < 0)
		return gm_fail(-EIO, "cannot make the %s: %s", place.what, strerror(errno));
	err = asked ? listen_as_asked(listener, &place) : listen_by_default(listener, &place);
	if (err) {
		gm_listener_unlink(listener);
		close(listener->fd);
	}
	return err;
}

struct sockaddr_un gm_listener_address(int fd)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	getsockname(fd, (struct sockaddr *)&address, &(socklen_t){ sizeof(address) });
	return address;
}

void gm_listener_adopt(struct gm_listener *listener, int fd)
{
	*listener = (struct gm_listener){ fd, .address = gm_listener_address(fd) };
}

void gm_listener_unlink(const struct gm_listener *listener)
{
	struct stat st;

	if (listener->bound && !lstat(listener->address.sun_path, &st) &&
	    st.st_dev == listener->identity.st_dev && st.st_ino == listener->identity.st_ino)
		unlink(listener->address.sun_path);
}
