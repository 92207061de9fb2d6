/* SPDX-License-Identifier: Apache-2.0 */
/* gpumem df --users. */
#ifndef GM_TOOLS_CMD_USERS_H
#define GM_TOOLS_CMD_USERS_H

#include "tools/ui/table.h"

extern const struct gm_table gm_user_table;

/** gm_users_print() - list the users of each path's devices. Return: false after a warning. */
bool gm_users_print(struct gm_listing *listing, char **paths);

#endif
