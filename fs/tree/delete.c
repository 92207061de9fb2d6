// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/delete.h"

#include <limits.h>

#include "fs/attach/lease.h"
#include "fs/daemon/process.h"
#include "fs/daemon/settings.h"
#include "fs/tree/ender.h"
#include "fs/tree/holder.h"
#include "fs/tree/temp.h"

/** struct deletion - @endings: one for each process, whose permission is still to be checked. */
struct deletion {
	struct gm_fs *fs;
	const struct gm_caller *caller;
	pid_t remover;
	struct gm_node *node;
	bool temporary;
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

static bool kills(const struct deletion *deletion)
{
	const struct gm_peer *remover = gm_peer_find(deletion->fs, deletion->remover);

	return (remover && remover->kill_requests) ||
	       gm_settings_get(deletion->fs).delete_mode == GM_DELETE_KILL;
}

static int add_ending(struct deletion *deletion, struct gm_peer *peer)
{
	char buffer[PATH_MAX];
	const char *path = gm_node_path(deletion->node, buffer, sizeof(buffer));
	struct gm_ending *ending = malloc(sizeof(*ending) + strlen(path) + 1);

	if (!ending)
		return -ENOMEM;
	*ending = (struct gm_ending){
		.next = deletion->endings,
		.peer = peer,
		.ino = deletion->node->ino,
		.remover = deletion->remover,
		.remover_thread = deletion->caller->thread,
		.remover_uid = deletion->caller->uid,
		.record = gm_node_event(deletion->node),
		.unless_answered = true,
	};
	stpcpy(ending->path, path);
	peer->refs++;
	deletion->endings = ending;
	return 0;
}

static int find_endings(struct deletion *deletion)
{
	struct gm_holder *holder = gm_holder_first(&deletion->fs->tree, deletion->node->ino, 0);

	for (; holder; holder = gm_holder_next(holder)) {
		if (holder->asleep || !holder->peer || holder->pid == deletion->remover)
			continue;
		if ((!deletion->endings || deletion->endings->peer != holder->peer) &&
		    add_ending(deletion, holder->peer))
			return -ENOMEM;
		if (holder->kind != GM_HOLD_LEASE || deletion->temporary)
			deletion->endings->unless_answered = false;
	}
	for (struct gm_ending *ending = deletion->endings; ending; ending = ending->next)
		if (gm_ending_save(deletion->fs, ending))
			return -ENOMEM;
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

int gm_delete(struct gm_fs *fs, const struct gm_caller *caller, struct gm_entry *entry)
{
	struct gm_node *node = entry->node;
	struct deletion deletion = { fs, caller, .node = node };
	int err;

	if (!gm_node_is_file(node) || node->nlink > 1 || !node->opens)
		return gm_dir_unlink(&fs->tree, entry);
	deletion.remover = gm_process_of(caller->thread);
	deletion.temporary = gm_temp_root(node);
	if (is_in_own_directory(entry, deletion.remover))
		return gm_dir_unlink(&fs->tree, entry);

	err = kills(&deletion) ? find_endings(&deletion) : 0;
	if (!err) {
		gm_node_open(node);
		gm_dir_unlink(&fs->tree, entry);
		if (deletion.temporary)
			gm_leased_expel(fs, node);
		else
			gm_leased_revoke(fs, node);
		gm_node_close(&fs->tree, node);
	}
	start_endings_relock(&deletion, !err);
	return err;
}
