// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/reaper.h"

#include <errno.h>
#include <stdlib.h>

#include "fs/daemon/task.h"
#include "fs/fuse/invalidate.h"

struct discard {
	uint64_t handle;
	struct discard *next;
};

struct gm_reaper {
	struct gm_fs *fs;
	struct gm_task task;
	struct gm_mutex working; /* so that a flush waits for a pass that is under way */
	_Atomic(struct discard *) discards;
};

/* If malloc() fails, the name stays until its control descriptor is closed. */
void gm_reaper_note(struct gm_reaper *reaper, const struct gm_event *event)
{
	struct discard *discard = event->kind == GM_EVENT_DISCARD ? malloc(sizeof(*discard)) : NULL;

	if (!discard)
		return;
	*discard = (struct discard){ event->handle, reaper->discards };
	while (!atomic_compare_exchange_weak(&reaper->discards, &discard->next, discard))
		continue;
	gm_task_schedule(&reaper->task);
}

static void reap(void *context)
{
	struct gm_reaper *reaper = context;
	struct gm_tree *tree = &reaper->fs->tree;
	struct discard *discard, *next;

	gm_mutex_lock(&reaper->working);
	for (discard = atomic_exchange(&reaper->discards, NULL); discard; discard = next) {
		struct gm_node *node;

		gm_tree_lock(tree);
		node = gm_node_find(tree, discard->handle);
		if (node && node->nlink)
			gm_unlink_and_invalidate(tree,
						 node->names); /* finalized files have one name */
		gm_tree_unlock(tree);
		next = discard->next;
		free(discard);
	}
	gm_mutex_unlock(&reaper->working);
}

void gm_reaper_flush(struct gm_reaper *reaper)
{
	reap(reaper);
}

int gm_reaper_new(struct gm_fs *fs, struct gm_reaper **out)
{
	struct gm_reaper *reaper = calloc(1, sizeof(*reaper));
	int err;

	if (!reaper)
		return -ENOMEM;
	reaper->fs = fs;
	gm_mutex_init(&reaper->working, GM_RANK_REAPER);
	reaper->task = (struct gm_task)GM_TASK_INITIALIZER;
	err = gm_task_start(&reaper->task, reap, reaper);
	if (err)
		gm_reaper_free(reaper);
	else
		*out = reaper;
	return err;
}

void gm_reaper_stop(struct gm_reaper *reaper)
{
	gm_task_stop(&reaper->task);
}

void gm_reaper_free(struct gm_reaper *reaper)
{
	if (!reaper)
		return;
	for (struct discard *discard = reaper->discards, *next; discard; discard = next) {
		next = discard->next;
		free(discard);
	}
	free(reaper);
}
