// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/reaper.h"

#include <errno.h>
#include <stdlib.h>

#include "fs/daemon/task.h"
#include "fs/fuse/invalidate.h"

struct corpse {
	uint64_t handle;
	struct corpse *next;
};

struct gm_reaper {
	struct gm_fs *fs;
	struct gm_chore chore;
	pthread_mutex_t working; /* taken before the tree's */
	_Atomic(struct corpse *) corpses;
};

/* With no memory for the note, the name is left until its descriptor closes. */
void gm_reaper_note(struct gm_reaper *reaper, const struct gm_event *event)
{
	struct corpse *corpse = event->kind == GM_EVENT_DISCARD ? malloc(sizeof(*corpse)) : NULL;

	if (!corpse)
		return;
	*corpse = (struct corpse){ event->handle, reaper->corpses };
	while (!atomic_compare_exchange_weak(&reaper->corpses, &corpse->next, corpse))
		continue;
	gm_chore_ask(&reaper->chore);
}

static void reap(void *context)
{
	struct gm_reaper *reaper = context;
	struct gm_tree *tree = &reaper->fs->tree;
	struct corpse *corpse, *next;

	pthread_mutex_lock(&reaper->working);
	for (corpse = atomic_exchange(&reaper->corpses, NULL); corpse; corpse = next) {
		struct gm_node *node;

		gm_tree_lock(tree);
		node = gm_node_find(tree, corpse->handle);
		if (node && node->nlink)
			gm_prune_unlink(tree, node->names); /* a finalized file has just the one */
		gm_tree_unlock(tree);
		next = corpse->next;
		free(corpse);
	}
	pthread_mutex_unlock(&reaper->working);
}

void gm_reaper_catch_up(struct gm_reaper *reaper)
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
	pthread_mutex_init(&reaper->working, NULL);
	err = gm_chore_start(&reaper->chore, reap, reaper);
	if (err)
		gm_reaper_free(reaper);
	else
		*out = reaper;
	return err;
}

void gm_reaper_stop(struct gm_reaper *reaper)
{
	gm_chore_stop(&reaper->chore);
}

void gm_reaper_free(struct gm_reaper *reaper)
{
	if (!reaper)
		return;
	for (struct corpse *corpse = reaper->corpses, *next; corpse; corpse = next) {
		next = corpse->next;
		free(corpse);
	}
	pthread_mutex_destroy(&reaper->working);
	free(reaper);
}
