/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Directories that a merge has moved without the kernel's knowledge.
 *
 * The kernel keeps one entry for a directory. When it finds the directory under another parent it
 * moves that entry, for which it only tries two locks. Any rename between directories on the mount
 * holds one of them. It then walks the path once more, and after that the caller gets ESTALE.
 *
 * So we let the kernel cache the first reply for a while. Another lookup in that time means that
 * the move failed, and we answer with a new number for the directory, which needs no move. Whoever
 * has it open keeps the old number, and neither is cached from then on.
 *
 * All of these need the tree's lock, and ignore a node that is not a directory.
 */
#ifndef GM_FS_FUSE_ALIAS_H
#define GM_FS_FUSE_ALIAS_H

#include "fs/tree/dir.h"

/** gm_alias_id() - the number that the kernel is given for @node from now on. */
static inline uint64_t gm_alias_id(const struct gm_node *node)
{
	return gm_node_id(node) | (uint64_t)(S_ISDIR(node->type) ? node->dir->alias : 0)
					  << GM_ALIAS_SHIFT;
}

/** gm_alias_place() - note that the kernel itself has put @node under @parent, a node's number. */
void gm_alias_place(struct gm_node *node, uint64_t parent);

/** gm_alias_look_up() - Return: whether the reply has to be cached for GM_ALIAS_RETRY_SECONDS. */
bool gm_alias_look_up(struct gm_tree *tree, struct gm_node *node, uint64_t parent);

/** gm_alias_list() - note a listing with attributes, which may move the entry or cut its time. */
void gm_alias_list(struct gm_tree *tree, struct gm_node *node, uint64_t parent);

/** gm_alias_resume() - as a successor begins to serve: a second walk may have been waiting for it.
 */
void gm_alias_resume(struct gm_node *node);

/** gm_alias_is_shared() - whether the kernel may know the directory's contents by two numbers. */
static inline bool gm_alias_is_shared(const struct gm_node *node)
{
	return gm_dir_has_versions(node) || (S_ISDIR(node->type) && node->dir->alias);
}

#endif
