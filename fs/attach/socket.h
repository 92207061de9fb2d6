/* SPDX-License-Identifier: Apache-2.0 */
/* The attach socket, and the thread that accepts its clients. */
#ifndef GM_FS_ATTACH_SOCKET_H
#define GM_FS_ATTACH_SOCKET_H

#include "fs/daemon/fs.h"

struct gm_socket;

/** gm_socket_open() - listen, in place of any dead daemon, and set @fs->socket. It logs errors. */
int gm_socket_open(struct gm_fs *fs, struct gm_socket **socket);

/** gm_socket_serve() - begin to accept, once FUSE's workers run. */
int gm_socket_serve(struct gm_socket *socket);

/** gm_socket_pause() - leave new clients waiting, or let them in again. */
void gm_socket_pause(struct gm_socket *socket, bool paused);

/** gm_socket_close() - remove it and end its connections, while FUSE's workers still run. */
void gm_socket_close(struct gm_socket *socket);

#endif
