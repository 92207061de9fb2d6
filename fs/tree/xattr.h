/* SPDX-License-Identifier: Apache-2.0 */
/* Ordinary extended attributes; control.h has ours. Every function needs the tree's lock. */
#ifndef GM_FS_TREE_XATTR_H
#define GM_FS_TREE_XATTR_H

#include "fs/tree/node.h"

#define GM_MAX_XATTRS 240u /* of one node, so that the longest names still fit one listing */
#define GM_MAX_XATTR_BYTES (256u << 10) /* of one node, names and values */

/** gm_xattr_get() - *@value is valid while the lock is held. Return: its size, or -ENODATA. */
ssize_t gm_xattr_get(struct gm_node *node, const char *name, const char **value);

/** gm_xattr_set() - as setxattr(), with errors as gm_tree_charge(). A failure changes nothing. */
int gm_xattr_set(struct gm_tree *tree, struct gm_node *node, const char *name, const char *value,
		 size_t size, int flags, uid_t payer);

/** gm_xattr_remove() - Return: 0 or -ENODATA. */
int gm_xattr_remove(struct gm_tree *tree, struct gm_node *node, const char *name);

/** gm_xattr_list() - write the names to @list unless it is NULL. Return: the bytes they take. */
size_t gm_xattr_list(const struct gm_node *node, char *list);

/** gm_xattr_restore() - add the one that @record describes. Return: 0, -EUCLEAN or -ENOMEM. */
int gm_xattr_restore(struct gm_tree *tree, struct gm_record record);

#endif
