/* SPDX-License-Identifier: Apache-2.0 */
/* The reaper: a task that unlinks the temporaries whose contents the core has discarded. */
#ifndef GM_FS_TREE_REAPER_H
#define GM_FS_TREE_REAPER_H

#include "fs/daemon/fs.h"

int gm_reaper_new(struct gm_fs *fs, struct gm_reaper **reaper);

/** gm_reaper_note() - take an event of the core's. It may be called under any lock. */
void gm_reaper_note(struct gm_reaper *reaper, const struct gm_event *event);

/** gm_reaper_flush() - return once every temporary discarded so far has been unlinked. */
void gm_reaper_flush(struct gm_reaper *reaper);

void gm_reaper_stop(struct gm_reaper *reaper);

/** gm_reaper_free() - once it is stopped and the core has gone. NULL is fine. */
void gm_reaper_free(struct gm_reaper *reaper);

#endif
