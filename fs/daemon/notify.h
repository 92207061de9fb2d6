/* SPDX-License-Identifier: Apache-2.0 */
/* Telling a service manager that the mount works. */
#ifndef GM_FS_DAEMON_NOTIFY_H
#define GM_FS_DAEMON_NOTIFY_H

/** gm_notify_ready() - does nothing unless NOTIFY_SOCKET is set. A failure is only logged. */
void gm_notify_ready(void);

#endif
