/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What a file is to the program under `gpumem run` that allocated it. Few files have a label, so it
 * is kept among the node's attributes, under a name outside "user." that no request can reach.
 * That puts it in the journal too; fs/daemon/records.h has the struct.
 *
 * Every function needs the tree's lock.
 */
#ifndef GM_FS_TREE_LABEL_H
#define GM_FS_TREE_LABEL_H

#include "fs/tree/node.h"

/** gm_label_get() - Return: whether @node has one. If not, @label is zeroed. */
bool gm_label_get(struct gm_node *node, struct gm_label *label);

/** gm_label_set() - for an open file, whose group stays the same. It fails as gm_xattr_set(). */
int gm_label_set(struct gm_tree *tree, struct gm_node *node, const struct gm_label *label);

/** gm_labels_restore() - count the labels of a loaded tree. Return: 0, -EUCLEAN or -ENOMEM. */
int gm_labels_restore(struct gm_tree *tree);

/** gm_label_is_plain() - whether @text is printable ASCII that ends with a NUL. */
bool gm_label_is_plain(const char *text, size_t room);

/** gm_label_is_swappable() - whether the file is a swappable program's, which still holds it. */
bool gm_label_is_swappable(struct gm_tree *tree, struct gm_node *node);

/** gm_group_used() - the sum of what its files are charged. */
uint64_t gm_group_used(struct gm_tree *tree, const struct gm_group *group);

#endif
