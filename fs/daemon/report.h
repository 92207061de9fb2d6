/* SPDX-License-Identifier: Apache-2.0 */
/* The reporter: a task that logs why there was no room, and that a GPU has been lost. */
#ifndef GM_FS_DAEMON_REPORT_H
#define GM_FS_DAEMON_REPORT_H

#include "fs/daemon/fs.h"

/** gm_reporter_new() - free() it once it is stopped and the core has gone. */
int gm_reporter_new(struct gm_fs *fs, struct gm_reporter **reporter);

/** gm_reporter_note() - take an event of the core's. It may be called under any lock. */
void gm_reporter_note(struct gm_reporter *reporter, const struct gm_event *event);

/** gm_reporter_stop() - log what is pending and end the thread. Later events are dropped. */
void gm_reporter_stop(struct gm_reporter *reporter);

#endif
