/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Replacing a folder by a new version, without losing what other programs keep in it.
 *
 * A client fills a temporary directory, sets user.gpumem.merge on it, and exchanges it with the old
 * folder by renameat2(). Under the same hold of the tree's lock, the daemon empties and deletes the
 * old folder. Files that an earlier load wrote (common/stamp.h) are deleted, and everything else
 * moves to the new folder. No client could do that alone: other programs write between its calls,
 * and it may be killed between them.
 *
 * A program may still have an old directory open, or as its working directory. Its requests go to
 * the current version (gm_dir_current()), except that the loaded files there are ESTALE. A reader
 * that opens every shard through one descriptor therefore never mixes two versions.
 */
#ifndef GM_FS_TREE_MERGE_H
#define GM_FS_TREE_MERGE_H

#include "fs/daemon/fs.h"

#define GM_MAX_MERGE_DEPTH 128u /* of directories in the new version */

/**
 * gm_merge() - replace the directory @name in @dir by @staged, a temporary that is marked for it.
 * It needs the tree's lock. A failure changes nothing.
 *
 * A symbolic link in @staged stands for the old file of that name, and its text is the stamp that
 * this file must have. A hard link would not do, since it would outlive a client that is killed.
 *
 * Return: 0; -EAGAIN if such a file has changed; -ENOTEMPTY if a file would take the place of a
 * directory or the reverse, and another program's data would go; -EACCES; -EPERM unless @caller
 * owns the new directories; -ENAMETOOLONG past GM_MAX_MERGE_DEPTH; or an error of gm_dir_rename().
 */
int gm_merge(struct gm_tree *tree, const struct gm_caller *caller, struct gm_entry *staged,
	     struct gm_node *dir, const char *name);

#endif
