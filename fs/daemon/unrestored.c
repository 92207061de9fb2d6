// SPDX-License-Identifier: Apache-2.0
/* No core is restored yet, so there is nothing for these to find. */
#include "core/restart.h"

struct gm_alloc *gm_alloc_claim(struct gm_core *core, uint64_t handle, void *owner)
{
	return NULL;
}

void gm_alloc_restore_hold(struct gm_alloc *alloc, enum gm_hold_kind kind)
{
}

int gm_alloc_restore_charge(struct gm_alloc *alloc, uid_t uid)
{
	return 0;
}

void gm_core_claim_reserves(struct gm_core *core, uint64_t owner_id, const void *owner)
{
}
