// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/delete.h"

#include <limits.h>

#include "common/clock.h"
#include "fs/attach/lease.h"
#include "fs/daemon/process.h"
#include "fs/daemon/settings.h"
#include "fs/tree/ender.h"
#include "fs/tree/holder.h"
#include "fs/tree/label.h"
#include "fs/tree/temp.h"

/* The longest that a recursive removal is expected to take from one unlink to the next. */
#define WALK_STEP_NS GM_NS_PER_SECOND

/** struct deletion - @endings: one for each process, whose permission is still to be checked. */
struct deletion {
	struct gm_fs *fs;
	const struct gm_caller *caller;
	pid_t remover;
	struct gm_ending *endings;
};

/* What was moved into the directory counts too, though it is no temporary. */
static bool is_in_own_directory(const struct gm_entry *entry, pid_t remover)
{
	const struct gm_node *dir = entry->parent;

	while (dir && !dir->temp_root)
		dir = gm_dir_parent(dir);
	return dir && dir->dir->maker == remover;
}

static bool asked_to_kill(const struct deletion *deletion)
{
	const struct gm_peer *remover = gm_peer_find(deletion->fs, deletion->remover);

	return remover && remover->kill_requests;
}

static bool kills(const struct deletion *deletion)
{
	return asked_to_kill(deletion) ||
	       gm_settings_get(deletion->fs).delete_mode == GM_DELETE_KILL;
}

/*
 * A process takes its temporaries with it, and `rm -r` fails on names that vanish under it. A
 * remover that has asked to kill expects that.
 */
static bool would_spoil_walk(const struct deletion *deletion, const struct gm_node *node,
			     const struct gm_peer *peer)
{
	const struct gm_node *root = gm_temp_root(node);

	return root && root->dir->maker == peer->pid && !asked_to_kill(deletion);
}

static int add_ending(struct deletion *deletion, struct gm_node *node, struct gm_peer *peer)
{
	char buffer[PATH_MAX];
	const char *path = gm_node_path(node, buffer, sizeof(buffer));
	struct gm_ending *ending = malloc(sizeof(*ending) + strlen(path) + 1);

	if (!ending)
		return -ENOMEM;
	*ending = (struct gm_ending){
		.next = deletion->endings,
		.peer = peer,
		.ino = node->ino,
		.remover = deletion->remover,
		.remover_thread = deletion->caller->thread,
		.remover_uid = deletion->caller->uid,
		.record = gm_node_event(node),
		.unless_answered = true,
	};
	stpcpy(ending->path, path);
	peer->refs++;
	deletion->endings = ending;
	return 0;
}

static int find_endings(struct deletion *deletion, struct gm_node *node)
{
	const bool of_program = gm_label_is_swappable(&deletion->fs->tree, node);
	const struct gm_peer *last = NULL;
	struct gm_holder *holder = gm_holder_first(&deletion->fs->tree, node->ino, 0);

	for (; holder; holder = gm_holder_next(holder)) {
		if (holder->asleep || !holder->peer || holder->pid == deletion->remover)
			continue;
		if (holder->peer != last && add_ending(deletion, node, holder->peer))
			return -ENOMEM;
		last = holder->peer;
		if (holder->kind == GM_HOLD_LEASE && !of_program)
			continue;
		deletion->endings->unless_answered = false;
		if (would_spoil_walk(deletion, node, holder->peer))
			deletion->endings->walk_ends_ns = gm_now_ns() + WALK_STEP_NS;
	}
	return 0;
}

/* This drops the tree's lock, since it reads /proc and logs. */
static void start_endings_relock(const struct deletion *deletion, bool deleted)
{
	struct gm_fs *fs = deletion->fs;

	for (struct gm_ending *ending = deletion->endings, *next; ending; ending = next) {
		next = ending->next;
		if (!deleted) {
			gm_ending_free(fs, ending);
			continue;
		}
		gm_save_reply(&fs->tree, 0, NULL, 0);
		gm_tree_unlock(&fs->tree);
		gm_ender_add(fs, ending);
		gm_tree_lock(&fs->tree);
	}
}

/* The next of the file's copies that has been unlinked already. */
static struct gm_node *next_copy(struct gm_tree *tree, struct gm_node *source, struct gm_node *copy)
{
	do
		copy = gm_watch_next_copy(&tree->watches, source, copy);
	while (copy && copy->nlink);
	return copy;
}

static int find_all_endings(struct deletion *deletion, struct gm_node *node)
{
	int err = find_endings(deletion, node);

	for (struct gm_node *copy = NULL;
	     !err && (copy = next_copy(&deletion->fs->tree, node, copy));)
		err = find_endings(deletion, copy);
	for (struct gm_ending *ending = deletion->endings; !err && ending; ending = ending->next)
		err = gm_ending_save(deletion->fs, ending) ? -ENOMEM : 0;
	return err;
}

/* This may free a file that has no name. */
static void take_from_lessees(struct gm_fs *fs, struct gm_node *node)
{
	gm_node_open(node);
	if (gm_label_is_swappable(&fs->tree, node))
		gm_leased_expel(fs, node);
	else
		gm_leased_revoke(fs, node);
	gm_node_close(&fs->tree, node);
}

static void doom_copies(struct gm_tree *tree, struct gm_node *source)
{
	for (struct gm_node *copy = NULL;
	     (copy = gm_watch_next_copy(&tree->watches, source, copy));)
		gm_watch_doom(&tree->watches, copy);
}

static bool concerns_holders(struct gm_tree *tree, struct gm_node *node)
{
	if (!gm_node_is_file(node) || node->nlink > 1 ||
	    gm_watch_is_replaceable(&tree->watches, node))
		return false;
	return node->opens || gm_watch_next_copy(&tree->watches, node, NULL);
}

int gm_delete(struct gm_fs *fs, const struct gm_caller *caller, struct gm_entry *entry)
{
	struct deletion deletion = { .fs = fs, .caller = caller };
	struct gm_node *node = entry->node;
	int err;

	if (!concerns_holders(&fs->tree, node))
		return gm_dir_unlink(&fs->tree, entry);
	deletion.remover = gm_process_of(caller->thread);
	if (is_in_own_directory(entry, deletion.remover))
		return gm_dir_unlink(&fs->tree, entry);

	err = kills(&deletion) ? find_all_endings(&deletion, node) : 0;
	if (!err) {
		for (struct gm_node *copy = next_copy(&fs->tree, node, NULL), *next; copy;
		     copy = next) {
			next = next_copy(&fs->tree, node, copy);
			take_from_lessees(fs, copy);
		}
		doom_copies(&fs->tree, node);
		gm_node_open(node);
		gm_dir_unlink(&fs->tree, entry);
		take_from_lessees(fs, node);
		gm_node_close(&fs->tree, node);
	}
	start_endings_relock(&deletion, !err);
	return err;
}
