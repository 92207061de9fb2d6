/* SPDX-License-Identifier: Apache-2.0 */
/* The processes that hold a file, or a group of files, and how. */
#ifndef GM_TOOLS_CMD_HOLDS_H
#define GM_TOOLS_CMD_HOLDS_H

#include <stdbool.h>
#include <sys/types.h>

#include "common/hold.h"

/** struct gm_hold - @recalled: it has been asked to unmap. @ending: the daemon is ending it. */
struct gm_hold {
	pid_t pid;
	enum gm_hold_state state;
	bool recalled, ending;
};

/**
 * struct gm_holds - @list is in order of pid. Where there are none, a NULL pointer stands for it.
 * @states: this and the lists of pids have commas between, and are set by gm_holds_describe()
 */
struct gm_holds {
	struct gm_hold *list;
	size_t count;
	char *states, *holders, *sleepers;
};

/** gm_holds_add() - a process that is there already keeps the state that comes first. */
void gm_holds_add(struct gm_holds **holds, struct gm_hold hold);
void gm_holds_describe(struct gm_holds *holds);
void gm_holds_free(struct gm_holds *holds);

/**
 * gm_holds_parse() - read two members of a line of sys/devN/allocations, and describe the result.
 * @objects: "holds", which is changed; or NULL from an older daemon
 * @pids: "holders", which is all that an older daemon tells
 * @state: what to take those for
 */
struct gm_holds *gm_holds_parse(char *objects, const char *pids, enum gm_hold_state state);

/** gm_holds_sentence() - such as "process 12 (attached), process 34 (idle)". The caller frees it.
 */
char *gm_holds_sentence(const struct gm_holds *holds);

#endif
