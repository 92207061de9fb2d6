/* SPDX-License-Identifier: Apache-2.0 */
/* Building the tree again from the journal. */
#ifndef GM_FS_TREE_LOAD_H
#define GM_FS_TREE_LOAD_H

#include "fs/tree/dir.h"

/**
 * gm_tree_load() - restore the nodes, with their names, attributes and sources. It writes nothing,
 * and leaves the files of sys/ without their kinds. Call it without the lock.
 *
 * Return: 0; or -EUCLEAN or -ENOMEM, which it logs, and the tree cannot even be destroyed.
 */
int gm_tree_load(struct gm_tree *tree, unsigned int device_count);

#endif
