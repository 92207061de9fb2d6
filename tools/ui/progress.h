/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Progress of work that the daemon does in one call. If standard error is a terminal, a thread
 * watches the devices' counters and keeps a line up to date. There is one at a time.
 */
#ifndef GM_TOOLS_UI_PROGRESS_H
#define GM_TOOLS_UI_PROGRESS_H

#include "tools/cmd/target.h"

void gm_progress_start(const struct gm_target *target);

/** gm_progress_say() - name what is being done now. */
void gm_progress_say(const char *format, ...) __attribute__((format(printf, 1, 2)));

/** gm_progress_stop() - wipe the line. */
void gm_progress_stop(void);

#endif
