/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Which files were derived from which. A derived file watches its sources, and becomes outdated
 * when one of them changes or is deleted; derived.h then removes it. Nodes are only keys here.
 *
 * Every function needs the tree's lock.
 */
#ifndef GM_FS_TREE_WATCH_H
#define GM_FS_TREE_WATCH_H

#include <bsd/sys/tree.h>
#include <sys/queue.h>

#include "fs/daemon/quota.h"
#include "fs/daemon/records.h"
#include "fs/daemon/task.h"

struct gm_node;
struct gm_tree;

/** struct gm_watches - @remover is scheduled when a file joins @outdated, which is oldest first. */
struct gm_watches {
	RB_HEAD(gm_watch_tree, gm_watch) by_node;
	TAILQ_HEAD(, gm_derived) outdated;
	struct gm_task remover;
	struct gm_quotas *quotas;
	struct gm_batch *batch;
};

void gm_watches_init(struct gm_watches *watches, struct gm_quotas *quotas, struct gm_batch *batch);

/**
 * gm_watch_set() - make @file watch @count sources, in place of any that it had.
 * The memory counts against @payer as an attribute's does.
 *
 * Return: 0, -EDQUOT, -ENOSPC or -ENOMEM.
 */
int gm_watch_set(struct gm_watches *watches, struct gm_node *file, struct gm_node *const *sources,
		 unsigned int count, uid_t payer);

/** gm_watch_forget() - if @file is derived, it is an ordinary file from now on. */
void gm_watch_forget(struct gm_watches *watches, struct gm_node *file);

/** gm_watch_count() - how many sources @file has: 0 if it is not derived, -1 if it is outdated. */
int gm_watch_count(struct gm_watches *watches, struct gm_node *file);

/** gm_watch_source() - one of the gm_watch_count() sources, or NULL if it was given twice. */
struct gm_node *gm_watch_source(struct gm_watches *watches, struct gm_node *file, int index);

/** gm_watch_next_copy() - the current copy of @source after @copy, or the first for NULL. */
struct gm_node *gm_watch_next_copy(struct gm_watches *watches, struct gm_node *source,
				   struct gm_node *copy);

/** gm_watch_access_changed() - outdate @node's copies, for a new mode, owner, sharing or folder. */
void gm_watch_access_changed(struct gm_watches *watches, struct gm_node *node);

/**
 * gm_watch_data_changed() - @node was written: outdate its copies.
 * If it was derived itself, it is an ordinary file from now on, so that the new data is not lost.
 */
void gm_watch_data_changed(struct gm_watches *watches, struct gm_node *node);

/**
 * gm_watch_deleted() - @node has lost its last name: outdate its copies. If it is a current copy
 * itself, gm_watch_next_copy() still finds it, until it is forgotten or a source changes.
 */
void gm_watch_deleted(struct gm_watches *watches, struct gm_node *node);

/** gm_watch_doom() - a user is deleting a source of @copy. A restart forgets that. */
void gm_watch_doom(struct gm_watches *watches, struct gm_node *copy);

/** gm_watch_is_replaceable() - whether @file is a copy, none of whose sources a user has deleted.
 */
bool gm_watch_is_replaceable(struct gm_watches *watches, struct gm_node *file);

/** gm_watch_oldest() - the file that has been outdated longest, and since when; or NULL. */
struct gm_node *gm_watch_oldest(const struct gm_watches *watches, uint64_t *since_ns);

/** gm_watch_restore() - add what @record describes. Return: 0, -EUCLEAN or -ENOMEM. */
int gm_watch_restore(struct gm_tree *tree, struct gm_record record);

#endif
