/* SPDX-License-Identifier: Apache-2.0 */
/* Serving one request of the attach socket. */
#ifndef GM_FS_ATTACH_SERVE_H
#define GM_FS_ATTACH_SERVE_H

#include "fs/attach/server.h"

/** gm_serve() - any but CANCEL. It fills in the reply. Return: the reply's error. */
int gm_serve(struct server *server);

#endif
