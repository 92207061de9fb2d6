/* SPDX-License-Identifier: Apache-2.0 */
/* gpumem ls --summary: a row for each model or program. */
#ifndef GM_TOOLS_CMD_SUMMARY_H
#define GM_TOOLS_CMD_SUMMARY_H

#include "tools/cmd/files.h"

extern const struct gm_table gm_summary_table;

/** gm_summary_print() - @files must be in the order of gm_files_sort(). */
void gm_summary_print(struct gm_listing *listing, const struct gm_files *files);

#endif
