// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/priority.h"

#include "core/lease.h"
#include "fs/tree/dir.h"

static void assign(struct gm_tree *tree, struct gm_node *node, int priority)
{
	GM_NODE_SET(tree, node, priority, (int8_t)priority);
	if (gm_node_is_file(node) && !node->freed)
		gm_alloc_set_priority(node->alloc, priority);
}

/* Anyone who can read a file can name it as a source, and must gain no rank by that. */
void gm_priority_follow(struct gm_tree *tree, struct gm_node *copy, const struct gm_node *source)
{
	if (source->priority <= 0 || copy->uid == source->uid || !copy->uid)
		assign(tree, copy, source->priority);
}

void gm_priority_set(struct gm_tree *tree, struct gm_node *node, int priority)
{
	struct gm_node *copy = NULL;

	assign(tree, node, priority);
	while ((copy = gm_watch_next_copy(&tree->watches, node, copy)))
		gm_priority_follow(tree, copy, node);
}

void gm_priority_publish(struct gm_tree *tree, struct gm_node *node, const struct gm_node *old,
			 const struct gm_node *dir)
{
	if (old && old->type != node->type)
		old = NULL;
	if (!node->priority && !gm_watch_count(&tree->watches, node))
		assign(tree, node, (old ?: dir)->priority);
	if (!S_ISDIR(node->type))
		return;
	for (struct gm_entry *entry = gm_dir_seek(node, UINT64_MAX); entry;
	     entry = gm_dir_next(entry)) {
		struct gm_entry *former = NULL;

		if (old)
			gm_dir_find(old, entry->name, &former);
		if (entry->node->temporary)
			gm_priority_publish(tree, entry->node, former ? former->node : NULL, node);
	}
}
