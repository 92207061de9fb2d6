/* SPDX-License-Identifier: Apache-2.0 */
/* Naming the processes that made an eviction fail, because they did not answer its recall. */
#ifndef GM_TOOLS_CMD_OVERDUE_H
#define GM_TOOLS_CMD_OVERDUE_H

#include "tools/cmd/files.h"

/** struct gm_overdue - starts zeroed. @files: a listing. @processes: those overdue in it. */
struct gm_overdue {
	struct gm_files files;
	struct gm_holds *processes;
};

/** gm_overdue_read() - look at @target anew. */
void gm_overdue_read(struct gm_overdue *overdue, const struct gm_target *target);

/**
 * gm_overdue_name() - report each overdue process that has the file @handle mapped, or for 0 each
 * overdue lease. Return: whether there was any.
 */
bool gm_overdue_name(const struct gm_overdue *overdue, uint64_t handle);

void gm_overdue_free(struct gm_overdue *overdue);

#endif
