// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/alias.h"

#include "common/clock.h"

void gm_alias_place(struct gm_node *node, uint64_t parent)
{
	if (!S_ISDIR(node->type))
		return;
	node->dir->seen_under = parent;
	node->dir->retry_ns = 0;
}

bool gm_alias_look_up(struct gm_node *node, uint64_t parent)
{
	struct gm_dir *dir;

	if (!S_ISDIR(node->type) || !gm_alias_is_shared(node->names->parent))
		return false;
	dir = node->dir;
	/* Below a new number, the kernel is on its second walk already. */
	if (dir->seen_under != parent && !(parent >> GM_ALIAS_SHIFT)) {
		dir->seen_under = parent;
		dir->retry_ns = gm_now_ns() + GM_ALIAS_RETRY_SECONDS * GM_NS_PER_SECOND;
		return true;
	}
	if (dir->seen_under != parent || gm_now_ns() < dir->retry_ns)
		dir->alias = dir->alias % UINT8_MAX + 1;
	gm_alias_place(node, parent);
	return false;
}

void gm_alias_list(struct gm_node *node, uint64_t parent)
{
	if (parent >> GM_ALIAS_SHIFT)
		gm_alias_look_up(node, parent);
	else if (S_ISDIR(node->type) && gm_alias_is_shared(node->names->parent))
		gm_alias_place(node, 0);
}
