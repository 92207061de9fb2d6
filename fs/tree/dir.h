/* SPDX-License-Identifier: Apache-2.0 */
/* Directories, and the entries that name nodes. As in node.h, these need the tree's lock. */
#ifndef GM_FS_TREE_DIR_H
#define GM_FS_TREE_DIR_H

#include "fs/tree/node.h"

/** gm_tree_destroy() - free every node, whoever refers to it. No lock is needed. */
void gm_tree_destroy(struct gm_tree *tree);

/**
 * gm_node_create() - make a node called @name, on @parent's device and with its defaults.
 * Call it without the lock. The caller gets a reference and an open, so that nothing is lost if
 * the name is removed at once. A file with no @name is called by its handle.
 *
 * Return: 0, -ENOMEM, or an error of gm_dir_link().
 */
int gm_node_create(struct gm_op *op, struct gm_tree *tree, struct gm_node *parent, const char *name,
		   const struct gm_node_spec *spec, struct gm_node **node);

static inline struct gm_node *gm_dir_parent(const struct gm_node *dir)
{
	return dir->names ? dir->names->parent : NULL;
}

/** gm_dir_find() - Return: 0, -ENOENT, -ENOTDIR or -ENAMETOOLONG. */
int gm_dir_find(const struct gm_node *dir, const char *name, struct gm_entry **entry);

/**
 * gm_dir_seek() - the entry that a listing shows after @cookie, or first if that is UINT64_MAX.
 * Listings run from new to old, so one that is under way never meets what is added meanwhile.
 */
struct gm_entry *gm_dir_seek(const struct gm_node *dir, uint64_t cookie);
struct gm_entry *gm_dir_next(struct gm_entry *entry);

/**
 * gm_dir_link() - give a name to a new node, or another to a node that is not a directory.
 *
 * Return: 0, -EEXIST, -ENOENT if either is deleted, -EXDEV, -EMLINK, -ENAMETOOLONG (also past
 * GM_MAX_DEPTH), -ENOSPC past the limit on entries, -EDQUOT past @payer's, or -ENOMEM.
 */
int gm_dir_link(struct gm_tree *tree, struct gm_node *dir, const char *name, struct gm_node *node,
		uid_t payer);

/** gm_dir_unlink() - remove a name. Return: 0, or -ENOTEMPTY. */
int gm_dir_unlink(struct gm_tree *tree, struct gm_entry *entry);

/** gm_dir_transfer() - move an entry to @dir, which is as deep as its own and lacks the name. */
void gm_dir_transfer(struct gm_tree *tree, struct gm_entry *entry, struct gm_node *dir);

/** gm_dir_prepare_succession() - allocate what gm_dir_succeed() needs. Return: 0 or -ENOMEM. */
int gm_dir_prepare_succession(struct gm_tree *tree, struct gm_node *old);

/** gm_dir_succeed() - make @dir the current version of @old, with its owner and mode. */
void gm_dir_succeed(struct gm_tree *tree, struct gm_node *dir, struct gm_node *old);

/** gm_dir_current() - the directory that has replaced @dir in a merge, or else @dir itself. */
struct gm_node *gm_dir_current(struct gm_node *dir);

/** gm_dir_has_versions() - whether the kernel may reach the same entries through another node. */
static inline bool gm_dir_has_versions(const struct gm_node *node)
{
	return S_ISDIR(node->type) && node->dir->versions && node->dir->versions->count > 1;
}

/** gm_dir_rename() - as renameat2(), with RENAME_NOREPLACE or RENAME_EXCHANGE. */
int gm_dir_rename(struct gm_tree *tree, struct gm_entry *from, struct gm_node *dir,
		  const char *name, unsigned int flags);

/**
 * gm_dir_restore() - show a name of @node in @dir again, which changes nothing else.
 *
 * Return: 0, -EUCLEAN if its name or cookie is taken, or -ENOMEM.
 */
int gm_dir_restore(struct gm_tree *tree, struct gm_node *dir, struct gm_node *node,
		   struct gm_record record);

#endif
