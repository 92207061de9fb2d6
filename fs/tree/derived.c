// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/derived.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "common/size.h"
#include "fs/fuse/invalidate.h"
#include "fs/tree/priority.h"
#include "fs/tree/xattr.h"

#define HANDLE_DIGITS 16
#define MAX_TEXT (GM_MAX_SOURCES * (HANDLE_DIGITS + 1))
#define FOLDER_MARK "user.gpumem-derived" /* on a folder that goes with its last derived file */

/* "rm -r" of a model lists a source and its copy together, and fails if either vanishes. */
#define DELAY_NS 1000000000ull

static int parse(const char *value, size_t size, uint64_t handles[GM_MAX_SOURCES])
{
	char text[MAX_TEXT + 1];
	int count = 0;

	if (size > MAX_TEXT)
		return -E2BIG;
	if (gm_value_to_text(text, sizeof(text), value, size))
		return -EINVAL;
	for (const char *at = text;; at += HANDLE_DIGITS + 1) {
		if (strspn(at, "0123456789abcdefABCDEF") != HANDLE_DIGITS)
			return -EINVAL;
		handles[count++] = strtoull(at, NULL, 16);
		if (at[HANDLE_DIGITS] != ' ')
			return at[HANDLE_DIGITS] ? -EINVAL : count;
	}
}

/* Watching shows when a file changes, which its owner may keep private. */
static bool may_watch(const struct gm_fs *fs, uid_t caller, const struct gm_node *source)
{
	return gm_fs_owns(fs, caller, source) || source->permissions & (S_IRGRP | S_IROTH);
}

int gm_derived_set(struct gm_fs *fs, struct gm_node *file, uid_t caller, const char *value,
		   size_t size)
{
	struct gm_node *sources[GM_MAX_SOURCES];
	uint64_t handles[GM_MAX_SOURCES];
	int count = parse(value, size, handles), err = 0;

	if (count < 0)
		return count;
	gm_tree_lock(&fs->tree);
	if (!gm_fs_owns(fs, caller, file))
		err = -EPERM;
	else if (!file->nlink)
		err = -ESTALE;
	for (int i = 0; !err && i < count; i++) {
		sources[i] = gm_node_find(&fs->tree, handles[i]);
		if (sources[i] == file)
			err = -EINVAL;
		else if (!sources[i] || !sources[i]->nlink || !may_watch(fs, caller, sources[i]))
			err = -ESTALE;
	}
	if (!err)
		err = gm_watch_set(&fs->tree.watches, file, sources, (unsigned int)count, caller);
	if (!err)
		gm_priority_follow(&fs->tree, file, sources[0]);
	gm_tree_unlock(&fs->tree);
	return err;
}

static bool is_marked_folder(struct gm_node *node)
{
	const char *mark;

	return S_ISDIR(node->type) && gm_xattr_get(node, FOLDER_MARK, &mark) >= 0;
}

void gm_derived_keep(struct gm_tree *tree, struct gm_node *node)
{
	struct gm_entry *entry = is_marked_folder(node) ? gm_dir_seek(node, UINT64_MAX) : NULL;

	gm_watch_forget(&tree->watches, node);
	for (; entry; entry = gm_dir_next(entry))
		gm_derived_keep(tree, entry->node);
}

/* Remove the oldest name, and the marked folders of the same owner that this leaves empty. */
static void remove_first_name(struct gm_tree *tree, struct gm_node *file)
{
	struct gm_entry *entry = file->names;
	const uid_t owner = file->uid;

	while (entry->next)
		entry = entry->next;
	for (;;) {
		struct gm_node *dir = entry->parent;

		if (gm_unlink_and_invalidate(tree, entry) || dir->fixed || dir->uid != owner ||
		    gm_dir_parent(dir)->fixed || !is_marked_folder(dir))
			return;
		entry = dir->names;
	}
}

/* A file leaves the queue when it loses its first name. */
static void remove_outdated(void *context)
{
	struct gm_tree *tree = context;

	for (;;) {
		struct gm_node *file;
		uint64_t since;
		bool due;

		gm_tree_lock(tree);
		file = gm_watch_oldest(&tree->watches, &since);
		due = file && gm_now_ns() >= since + DELAY_NS;
		if (due)
			remove_first_name(tree, file);
		gm_tree_unlock(tree);
		if (!file || (!due && !gm_task_sleep(&tree->watches.remover, since + DELAY_NS)))
			return;
	}
}

int gm_derived_start(struct gm_fs *fs)
{
	return gm_task_start(&fs->tree.watches.remover, remove_outdated, &fs->tree);
}
