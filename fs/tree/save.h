/* SPDX-License-Identifier: Apache-2.0 */
/* The journal's records of nodes and names. These need the tree's lock, and add to its batch. */
#ifndef GM_FS_TREE_SAVE_H
#define GM_FS_TREE_SAVE_H

#include <string.h>

#include "fs/tree/types.h"

static inline size_t gm_node_bytes(const struct gm_tree *tree)
{
	return sizeof(struct gm_node) + (tree->batch.journal ? sizeof(struct gm_node_lasting) : 0);
}

static inline void gm_entry_set_slot(struct gm_entry *entry, gm_slot slot)
{
	memcpy(entry->name + strlen(entry->name) + 1, &slot, sizeof(slot));
}

/* Each of these two reserves a slot. Return: 0 or -ENOSPC. */
int gm_save_prepare_node(struct gm_tree *tree, struct gm_node *node);
int gm_save_prepare_name(struct gm_tree *tree, struct gm_entry *entry);

void gm_save_node(struct gm_tree *tree, const struct gm_node *node);
void gm_save_drop_node(struct gm_tree *tree, const struct gm_node *node);

/** gm_restore_seen() - where the kernel last saw a directory; see fs/fuse/alias.h. */
void gm_restore_seen(struct gm_dir *dir, struct gm_dir_record saved);

/** gm_save_name() - @entry has just become its node's newest name, or its oldest. */
void gm_save_name(struct gm_tree *tree, const struct gm_entry *entry);
void gm_save_drop_name(struct gm_tree *tree, const struct gm_entry *entry);

/** gm_save_numbers() - the tree's counters, if they have moved. */
void gm_save_numbers(struct gm_tree *tree);

#endif
