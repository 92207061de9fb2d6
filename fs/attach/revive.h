/* SPDX-License-Identifier: Apache-2.0 */
/* Reading connections back from the journal, with their attachments and their open requests. */
#ifndef GM_FS_ATTACH_REVIVE_H
#define GM_FS_ATTACH_REVIVE_H

#include "fs/attach/connection.h"

/**
 * gm_connections_restore() - take over the predecessor's connections, and hold their memory again.
 * It sends nothing; gm_connections_revive() serves them. It logs errors.
 */
int gm_connections_restore(struct gm_connections *connections);

#endif
