/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GM_CORE_RESTORE_H
#define GM_CORE_RESTORE_H

#include "core/mem/mem.h"

/** gm_core_restore() - fill a new core from its journal, with no lock held. */
int gm_core_restore(struct gm_core *core, const char **why);

/** gm_restored_bucket() - where the allocation with @handle is in the table, or else would go. */
static inline struct gm_alloc **gm_restored_bucket(const struct gm_leftovers *left, uint64_t handle)
{
	size_t at = handle % left->buckets;

	while (left->allocs[at] && left->allocs[at]->handle != handle)
		at = (at + 1) % left->buckets;
	return &left->allocs[at];
}

#endif
