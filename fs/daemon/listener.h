/* SPDX-License-Identifier: Apache-2.0 */
/* Naming and making the two listening sockets: the attach socket, and the supervisor's. */
#ifndef GM_FS_DAEMON_LISTENER_H
#define GM_FS_DAEMON_LISTENER_H

#include <stdbool.h>
#include <sys/stat.h>
#include <sys/un.h>

/** struct gm_listener - @fd does not block. @identity is the file's, if this process @bound it. */
struct gm_listener {
	int fd;
	struct sockaddr_un address;
	struct stat identity;
	bool bound;
};

/**
 * gm_listener_open() - listen, in place of any dead daemon. It logs errors.
 * @asked: the path, or NULL for one that follows from @mountpoint
 */
int gm_listener_open(struct gm_listener *listener, const char *asked, const char *mountpoint,
		     bool is_private);

/** gm_listener_adopt() - go on with a predecessor's. The supervisor removes its name. */
void gm_listener_adopt(struct gm_listener *listener, int fd);

/** gm_listener_unlink() - before closing: once nobody listens, another may bind the same name. */
void gm_listener_unlink(const struct gm_listener *listener);

/** gm_listener_address() - where @fd listens. The path is empty if it is no socket. */
struct sockaddr_un gm_listener_address(int fd);

/** gm_listener_clear_dead() - Return: 0 if the name is free now, -EADDRINUSE, or another error. */
int gm_listener_clear_dead(const struct sockaddr_un *address);

#endif
