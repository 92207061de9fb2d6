// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/restore.h"

#include <string.h>

#include "fs/daemon/log.h"
#include "fs/fuse/alias.h"
#include "fs/fuse/cache.h"
#include "fs/fuse/invalidate.h"
#include "fs/ioctl/ioctl.h"
#include "fs/sys/sys.h"
#include "fs/tree/derived.h"
#include "fs/tree/ender.h"
#include "fs/tree/load.h"

static int restore_file(void *context, struct gm_record record)
{
	struct gm_file *file;

	return gm_file_restore(context, record, &file);
}

/* The fixed names do not count against nr_inodes=, and are never freed. */
static int find_fixed(struct gm_fs *fs, bool only_find)
{
	struct gm_tree *tree = &fs->tree;
	int err = gm_sys_populate(fs, only_find);
	struct gm_node *node;

	if (err == -ENODEV)
		return gm_fail(err, "a restart cannot change the devices");
	if (err)
		return gm_fail(err, "cannot restore sys/: %s", strerror(-err));
	tree->max_entries = fs->options->nr_inodes;
	for (uint32_t index = 0; (node = gm_table_next(&tree->nodes, &index));) {
		if (node->fixed && S_ISREG(node->type) && !node->sys)
			return gm_fail(-EUCLEAN, "this release has no file '%s' in sys/",
				       node->names->name);
		tree->max_entries += node->names && node->names->parent->fixed;
	}
	return 0;
}

int gm_fs_restore(struct gm_fs *fs)
{
	struct gm_journal *journal = fs->supervision.journal;
	int err = gm_tree_load(&fs->tree, fs->device_count);

	if (!err)
		err = find_fixed(fs, true);
	if (!err)
		err = gm_records_each(journal, GM_RECORD_FILE, restore_file, fs);
	if (!err)
		err = gm_sys_restore(fs);
	if (!err)
		err = gm_clients_restore(fs);
	if (!err)
		err = gm_caches_restore(&fs->caches);
	if (!err)
		err = gm_tickets_restore(&fs->tickets);
	if (!err)
		err = gm_ender_restore(fs);
	return err ?: gm_replies_load(journal, &fs->saved_replies);
}

static bool is_discarded(const struct gm_node *node)
{
	struct gm_alloc_stat stat = { 0 };

	if (node->temporary && gm_node_is_file(node))
		gm_alloc_stat(node->alloc, &stat);
	return stat.discarded;
}

/*
 * A FORGET that the last daemon had read is not sent again, so ask the kernel about orphans.
 * @mount: -1 if it may be about to make an inode from a reply that it has just been given.
 */
static void tidy(struct gm_tree *tree, struct gm_node *node, int mount)
{
	node->refs++;
	gm_alias_resume(node);
	if (node->nlink && (node->provisional || is_discarded(node)))
		gm_unlink_and_invalidate(tree, node->names);
	if (node->provisional)
		GM_NODE_SET(tree, node, provisional, false);
	if (!node->nlink && node->lookups && mount >= 0 && !gm_kernel_knows(mount, node))
		gm_node_forget(tree, node, node->lookups);
	if (!node->nlink && node->lookups)
		gm_invalidate_orphan(tree, node);
	gm_node_put(tree, node, 1);
}

int gm_fs_answer_saved(struct gm_fs *fs, int mount, int chardev)
{
	const struct gm_channels channels = { mount, chardev };
	struct gm_tree *tree = &fs->tree;
	struct gm_node *node;
	struct gm_file *file;
	bool gave_nodes;
	int err;

	if (!fs->restored)
		return 0;
	gm_events_keep(fs->events, fs->supervision.journal);
	gm_ender_resume(fs);
	gave_nodes = gm_replies_send(fs->supervision.journal, &fs->saved_replies, channels);
	tree->max_entries = UINT64_MAX;
	err = find_fixed(fs, false);
	if (err)
		return err;
	fs->quotas.restoring = false;

	gm_tree_lock(tree);
	for (uint32_t index = 0; (node = gm_table_next(&tree->nodes, &index));)
		tidy(tree, node, gave_nodes ? -1 : mount);
	LIST_FOREACH(file, &fs->files, link)
		if (file->sys)
			gm_poll_wake(file->sys->poll, channels);
	gm_tree_unlock(tree);
	/* Temporary directories come and go in these with no request of the kernel's. */
	for (unsigned int i = 0; i < fs->device_count; i++)
		gm_kernel_knows(mount, fs->devices[i].dir);
	gm_task_schedule(&tree->invalidator);
	err = gm_derived_start(fs) ?: gm_ender_start(fs);
	return err ? gm_fail(err, "cannot start: %s", strerror(-err)) : 0;
}
