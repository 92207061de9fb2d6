/* SPDX-License-Identifier: Apache-2.0 */
/* gpumem evict --free. Each function reports its failure, and suits gm_targets_visit(). */
#ifndef GM_TOOLS_CMD_ROOM_H
#define GM_TOOLS_CMD_ROOM_H

#include "tools/cmd/target.h"

/** struct gm_evict_request - the options of gpumem evict. @size is text: it may be a percentage. */
struct gm_evict_request {
	const char *size;
	uint64_t hold_ms;
	bool dry_run, unpin, verbose;
};

/** gm_room_make() - free what the struct gm_evict_request @request asks on the device @target. */
bool gm_room_make(struct gm_target *target, void *request);

/** gm_room_release() - end the holds on @target's devices. */
bool gm_room_release(struct gm_target *target, void *unused);

#endif
