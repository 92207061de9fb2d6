/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The namespace's nodes; dir.h has the entries that name them. It knows nothing of FUSE, and leaves
 * permission checks to the kernel.
 *
 * Every function here needs the tree's lock unless it says otherwise. Never hold that lock across a
 * core call that takes a struct gm_op, which may sleep.
 *
 * A file's allocation is freed when its links and opens reach zero. A node with no link is an
 * orphan. It stays for as long as the kernel remembers it, and keeps its last entry, so that a
 * deleted file still has a path.
 *
 * With a journal, all that changes under one hold of the lock is committed when it is dropped.
 * Until then the core hears of no deletion, since it would record that at once.
 */
#ifndef GM_FS_TREE_NODE_H
#define GM_FS_TREE_NODE_H

#include "fs/tree/types.h"

/** struct gm_node_spec - what to create. The union's member follows from @mode and @fixed. */
struct gm_node_spec {
	mode_t mode;
	uid_t uid;
	gid_t gid;
	bool fixed, temp_root, provisional;
	union {
		const char *target;
		dev_t rdev;
		const struct gm_sys_file *sys;
	};
};

/** gm_tree_init() - make a tree with no root yet, and no limit on entries. No lock is needed. */
void gm_tree_init(struct gm_tree *tree, struct gm_core *core, struct gm_events *events,
		  struct gm_quotas *quotas, struct gm_journal *journal);

/** gm_tree_make_root() - unless the tree is restored. No lock is needed. */
int gm_tree_make_root(struct gm_tree *tree, uid_t uid, gid_t gid);

/** gm_tree_commit() - write the changes to the journal, and then free what is no longer used. */
void gm_tree_commit(struct gm_tree *tree);

static inline void gm_tree_lock(struct gm_tree *tree)
{
	gm_mutex_lock(&tree->lock);
}

static inline void gm_tree_unlock(struct gm_tree *tree)
{
	if (tree->changed_count || tree->batch.size)
		gm_tree_commit(tree);
	gm_mutex_unlock(&tree->lock);
}

/**
 * gm_tree_charge() - count the bytes of an xattr or a symbolic link against the mount and @payer.
 *
 * Return: 0, -ENOSPC, -EDQUOT or -ENOMEM.
 */
int gm_tree_charge(struct gm_tree *tree, uid_t payer, size_t bytes);

/** gm_tree_drop_xattr() - free the attribute that @link points to, and refund its bytes. */
void gm_tree_drop_xattr(struct gm_tree *tree, struct gm_xattr **link);

/* Nodes */

/** gm_node_new() - a node with no name yet, on @parent's device and with its defaults. */
int gm_node_new(struct gm_tree *tree, const struct gm_node *parent, const struct gm_node_spec *spec,
		struct gm_node **node);

/** gm_node_set_target() - give a new symbolic link its text. It fails as gm_tree_charge(). */
int gm_node_set_target(struct gm_tree *tree, struct gm_node *node, const char *target, uid_t payer);

/** gm_node_free() - free a node that has no entry, or only an orphan's last one. */
void gm_node_free(struct gm_tree *tree, struct gm_node *node);

/** gm_node_free_data() - free a file's allocation, but not the node. */
void gm_node_free_data(struct gm_tree *tree, struct gm_node *node);

/** gm_node_orphan() - the node has lost its last link, and may be freed here. */
void gm_node_orphan(struct gm_tree *tree, struct gm_node *node);

void gm_node_leave_versions(struct gm_node *dir);

/** gm_entry_free() - free an entry that no directory shows and no node has as a name. */
void gm_entry_free(struct gm_tree *tree, struct gm_entry *entry);

/** gm_node_changed() - have the journal take @node as it will be when the lock is dropped. */
void gm_node_changed(struct gm_tree *tree, struct gm_node *node);

/** GM_NODE_SET() - the way to assign to a member that the journal keeps. */
#define GM_NODE_SET(tree, node, member, value) \
	((void)((node)->member = (value)), gm_node_changed(tree, node))

/** gm_node_look_up() - the kernel is to be given a reference, which gm_node_forget() drops. */
void gm_node_look_up(struct gm_tree *tree, struct gm_node *node);
void gm_node_forget(struct gm_tree *tree, struct gm_node *node, uint64_t count);

/** gm_node_find() - the file with this handle, deleted or not, or NULL. */
struct gm_node *gm_node_find(struct gm_tree *tree, uint64_t handle);

/** gm_node_put() - drop @count references. With none, a deleted node is freed. */
void gm_node_put(struct gm_tree *tree, struct gm_node *node, uint64_t count);

/** gm_node_open() - keep the node and its allocation. Return: 0, or -ESTALE if that has gone. */
int gm_node_open(struct gm_node *node);
void gm_node_close(struct gm_tree *tree, struct gm_node *node);

/** gm_node_event() - the part of an event that describes a file. */
struct gm_event_record gm_node_event(const struct gm_node *node);

/** gm_node_record_event() - if @node is a file, add an event for it. @pid: who acted, or 0. */
void gm_node_record_event(struct gm_tree *tree, enum gm_act act, const struct gm_node *node,
			  pid_t pid);

/** gm_node_touch() - set times to now. @times: GM_ACCESSED, GM_CHANGED, GM_MODIFIED or several. */
void gm_node_touch(struct gm_tree *tree, struct gm_node *node, unsigned int times);
void gm_node_set_time(struct gm_tree *tree, struct gm_node *node, enum gm_time which,
		      struct timespec time);

/** gm_node_drop_setid() - clear set-ID bits, as a write does. Return: whether there were any. */
bool gm_node_drop_setid(struct gm_tree *tree, struct gm_node *node);

/** gm_node_stat() - fill in @st. Return: whether the kernel may cache it (not while attached). */
bool gm_node_stat(const struct gm_node *node, struct stat *st);

/**
 * gm_node_path() - one of the node's paths, or its last if it is deleted, relative to its devN.
 * @size: at least 4. A path that does not fit loses its front, and begins with "...".
 *
 * Return: the path, which lies somewhere in @buffer.
 */
const char *gm_node_path(const struct gm_node *node, char *buffer, size_t size);

#endif
