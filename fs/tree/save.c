// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/save.h"

#include "common/clock.h"

#define MOVED 0x8000u
/* After a move that is older than this, the kernel is taken not to be retrying. */
#define RESTART_SECONDS 30

static uint16_t second_of(uint64_t ns)
{
	return (uint16_t)(ns / GM_NS_PER_SECOND | MOVED);
}

static struct gm_dir_record save_seen(const struct gm_dir *dir)
{
	return (struct gm_dir_record){
		.parent = (uint32_t)dir->seen_under,
		.parent_alias = (uint16_t)(dir->seen_under >> GM_ALIAS_SHIFT),
		.moved = dir->retry_ns ? second_of(dir->retry_ns -
						   GM_ALIAS_RETRY_SECONDS * GM_NS_PER_SECOND) :
					 0,
	};
}

void gm_restore_seen(struct gm_dir *dir, struct gm_dir_record saved)
{
	dir->seen_under = saved.parent | (uint64_t)saved.parent_alias << GM_ALIAS_SHIFT;
	dir->retry_ns = saved.moved &&
			(uint16_t)(second_of(gm_now_ns()) - saved.moved) % MOVED < RESTART_SECONDS;
}

static size_t tail_size(const struct gm_node *node)
{
	if (S_ISDIR(node->type))
		return sizeof(struct gm_dir_record);
	return S_ISLNK(node->type) ? strlen(node->symlink->target) + 1 : 0;
}

int gm_save_prepare_node(struct gm_tree *tree, struct gm_node *node)
{
	struct gm_alloc_stat stat = { 0 };

	if (!tree->batch.journal)
		return 0;
	if (gm_node_is_file(node))
		gm_alloc_stat(node->alloc, &stat);
	node->lasting->handle = stat.handle;
	return gm_journal_reserve(tree->batch.journal,
				  sizeof(struct gm_node_record) + tail_size(node),
				  &node->lasting->slot);
}

static uint32_t flags_of(const struct gm_node *node)
{
	return (node->fixed ? GM_NODE_FIXED : 0) | (node->keep_data ? GM_NODE_KEEP_DATA : 0) |
	       (node->pin ? GM_NODE_PIN : 0) | (node->share_readers ? GM_NODE_SHARE_READERS : 0) |
	       (node->temporary ? GM_NODE_TEMPORARY : 0) |
	       (node->temp_root ? GM_NODE_TEMP_ROOT : 0) |
	       (node->provisional ? GM_NODE_PROVISIONAL : 0);
}

static void describe_dir(const struct gm_node *node, struct gm_node_record *record)
{
	const struct gm_versions *versions = node->dir->versions;

	record->merge = (uint16_t)node->dir->merge;
	record->height = node->dir->height;
	record->maker = (uint32_t)node->dir->maker;
	record->alias = node->dir->alias;
	if (!versions)
		return;
	record->versions = versions->id;
	record->first_unloaded = versions->first_unloaded;
	record->flags |= versions->current == node ? GM_NODE_CURRENT : 0;
}

void gm_save_node(struct gm_tree *tree, const struct gm_node *node)
{
	struct gm_node_record record = {
		.ino = node->ino,
		.index = node->index,
		.uid = node->uid,
		.gid = node->gid,
		.mode = node->type | node->permissions,
		.nlink = node->nlink,
		.lookups = node->lookups,
		.flags = flags_of(node),
		.device = node->device,
		.priority = node->priority,
	};
	void *tail;

	memcpy(record.seconds, node->seconds, sizeof(record.seconds));
	memcpy(record.nanoseconds, node->nanoseconds, sizeof(record.nanoseconds));
	if (gm_node_is_file(node)) {
		record.handle = node->freed ? 0 : node->lasting->handle;
		if (!node->nlink)
			record.last_size =
				node->freed ? node->last_size : gm_alloc_size(node->alloc);
	} else if (S_ISDIR(node->type)) {
		describe_dir(node, &record);
	} else if (S_ISLNK(node->type)) {
		record.payer = node->symlink->payer;
	} else if (!S_ISREG(node->type)) {
		record.rdev = node->rdev;
	}
	tail = gm_batch_put(&tree->batch, node->lasting->slot, GM_RECORD_NODE, &record,
			    sizeof(record), tail_size(node));
	if (S_ISLNK(node->type))
		memcpy(tail, node->symlink->target, tail_size(node));
	if (S_ISDIR(node->type)) {
		const struct gm_dir_record dir = save_seen(node->dir);

		memcpy(tail, &dir, sizeof(dir));
	}
}

void gm_save_drop_node(struct gm_tree *tree, const struct gm_node *node)
{
	if (tree->batch.journal)
		gm_batch_drop(&tree->batch, node->lasting->slot);
}

static gm_slot slot_of(const struct gm_entry *entry)
{
	gm_slot slot;

	memcpy(&slot, entry->name + strlen(entry->name) + 1, sizeof(slot));
	return slot;
}

int gm_save_prepare_name(struct gm_tree *tree, struct gm_entry *entry)
{
	gm_slot slot;
	int err =
		gm_journal_reserve(tree->batch.journal,
				   sizeof(struct gm_name_record) + strlen(entry->name) + 1, &slot);

	if (slot)
		gm_entry_set_slot(entry, slot);
	return err;
}

void gm_save_name(struct gm_tree *tree, const struct gm_entry *entry)
{
	const struct gm_name_record record = { gm_node_id(entry->parent),
					       gm_node_id(entry->node),
					       entry->cookie,
					       entry->next ? ++tree->last.order : 0,
					       entry->payer,
					       0 };

	if (tree->batch.journal)
		stpcpy(gm_batch_put(&tree->batch, slot_of(entry), GM_RECORD_NAME, &record,
				    sizeof(record), strlen(entry->name) + 1),
		       entry->name);
}

void gm_save_drop_name(struct gm_tree *tree, const struct gm_entry *entry)
{
	if (tree->batch.journal)
		gm_batch_drop(&tree->batch, slot_of(entry));
}

void gm_save_numbers(struct gm_tree *tree)
{
	if (!memcmp(&tree->last, &tree->last_saved, sizeof(tree->last)))
		return;
	tree->last_saved = tree->last;
	gm_batch_put(&tree->batch, tree->slot, GM_RECORD_TREE, &tree->last, sizeof(tree->last), 0);
}
