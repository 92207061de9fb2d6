/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The xattrs under user.gpumem., which show and control a file's allocation. Call these without the
 * tree's lock. Each @name is what follows the prefix.
 */
#ifndef GM_FS_TREE_CONTROL_H
#define GM_FS_TREE_CONTROL_H

#include "fs/daemon/fs.h"

#define GM_CONTROL_PREFIX "user.gpumem."
#define GM_CONTROL_MAX 32 /* the longest value, with a NUL */

/** gm_control_get() - Return: the value's length, -ENODATA or -ESTALE. */
int gm_control_get(struct gm_fs *fs, struct gm_node *node, const char *name,
		   char value[GM_CONTROL_MAX]);

/** gm_control_set() - Return: 0, -EINVAL for a bad name or value, -EPERM, or the core's error. */
int gm_control_set(struct gm_op *op, struct gm_fs *fs, struct gm_node *node, uid_t caller,
		   const char *name, const char *value, size_t size);

/** gm_control_remove() - reset share or priority to its default. For the others it does nothing. */
int gm_control_remove(struct gm_fs *fs, struct gm_node *node, uid_t caller, const char *name);

/** gm_control_share() - say whether readers may attach. Return: 0, or -EPERM unless the owner. */
int gm_control_share(struct gm_fs *fs, struct gm_node *node, uid_t caller, bool readers);

/** gm_control_list() - as gm_xattr_list(), for the ones that are listed. */
size_t gm_control_list(struct gm_node *node, char *list);

/** gm_state_name() - "resident", "partial" or "swapped". */
const char *gm_state_name(enum gm_state state);

#endif
