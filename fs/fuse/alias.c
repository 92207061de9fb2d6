// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/alias.h"

#include "common/clock.h"
#include "fs/fuse/invalidate.h"

/* While the kernel has an entry under a parent, that parent's index is not given to another. */
static uint64_t place_of(uint64_t parent)
{
	return (uint32_t)parent | (parent & ~GM_ID_MASK);
}

static uint64_t retry_deadline(void)
{
	return gm_now_ns() + GM_ALIAS_RETRY_SECONDS * GM_NS_PER_SECOND;
}

void gm_alias_place(struct gm_node *node, uint64_t parent)
{
	if (!S_ISDIR(node->type))
		return;
	node->dir->seen_under = place_of(parent);
	node->dir->retry_ns = 0;
}

static void renumber(struct gm_tree *tree, struct gm_node *node)
{
	/* Only under its first number has the kernel cached anything. */
	struct gm_entry *entry = node->dir->alias ? NULL : gm_dir_seek(node, UINT64_MAX);

	for (; entry; entry = gm_dir_next(entry))
		gm_invalidate_name(tree, entry);
	node->dir->alias = node->dir->alias % UINT8_MAX + 1;
}

bool gm_alias_look_up(struct gm_tree *tree, struct gm_node *node, uint64_t parent)
{
	struct gm_dir *dir;

	if (!S_ISDIR(node->type) || !gm_alias_is_shared(node->names->parent))
		return false;
	dir = node->dir;
	parent = place_of(parent);
	/* Below a new number, the kernel is on its second walk already. */
	if (dir->seen_under != parent && !(parent >> GM_ALIAS_SHIFT)) {
		dir->seen_under = parent;
		dir->retry_ns = retry_deadline();
		return true;
	}
	if (dir->seen_under != parent || gm_now_ns() < dir->retry_ns)
		renumber(tree, node);
	gm_alias_place(node, parent);
	return false;
}

void gm_alias_list(struct gm_tree *tree, struct gm_node *node, uint64_t parent)
{
	if (parent >> GM_ALIAS_SHIFT)
		gm_alias_look_up(tree, node, parent);
	else if (S_ISDIR(node->type) && gm_alias_is_shared(node->names->parent))
		gm_alias_place(node, 0);
}

void gm_alias_resume(struct gm_node *node)
{
	if (S_ISDIR(node->type) && node->dir->retry_ns)
		node->dir->retry_ns = retry_deadline();
}
