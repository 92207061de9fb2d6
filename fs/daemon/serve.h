/* SPDX-License-Identifier: Apache-2.0 */
/* The ways into a file system, and the order in which they start and stop. Errors are logged. */
#ifndef GM_FS_DAEMON_SERVE_H
#define GM_FS_DAEMON_SERVE_H

#include "fs/attach/socket.h"
#include "fs/fuse/chardev.h"
#include "fs/fuse/workers.h"

#define GM_SERVER_WAITS 3

struct gm_server {
	struct gm_fs *fs;
	struct gm_socket *socket;
	struct gm_chardev *chardev;
	struct gm_workers *workers;
};

/**
 * gm_server_open() - make the socket, the character device and the mount, or adopt those of a
 * restored @fs. In that case a failure undoes nothing, and the process must exit.
 */
int gm_server_open(struct gm_server *server, struct gm_fs *fs);

/** gm_server_start() - begin to serve requests. */
int gm_server_start(struct gm_server *server);

/** gm_server_wait() - Return: the first of @fds that is readable, or -1 once the mount has ended.
 */
int gm_server_wait(struct gm_server *server, const int *fds, int count);

/** gm_server_pause() - leave new requests and clients to a successor, or serve them after all. */
void gm_server_pause(struct gm_server *server, bool paused);

/** gm_server_close() - Return: 0, or the error that ended the mount. */
int gm_server_close(struct gm_server *server);

#endif
