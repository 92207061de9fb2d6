// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/load.h"

#include <errno.h>
#include <limits.h>

#include "core/restart.h"
#include "fs/daemon/hash.h"
#include "fs/daemon/log.h"
#include "fs/fuse/alias.h"
#include "fs/tree/label.h"
#include "fs/tree/save.h"
#include "fs/tree/xattr.h"

struct family {
	uint64_t id;
	struct gm_versions *versions;
	UT_hash_handle hh;
};

/** struct load - @links: the names of the nodes that have several, which must be put in order. */
struct load {
	struct gm_tree *tree;
	unsigned int device_count;
	struct family *families;
	struct gm_record *links;
	size_t link_count;
};

static int load_numbers(void *context, struct gm_record record)
{
	struct gm_tree *tree = context;

	tree->last = tree->last_saved = GM_RECORD_HEAD(gm_tree_record, record);
	tree->slot = record.slot;
	return 0;
}

/* Nodes */

static struct gm_versions *find_versions(struct load *load, uint64_t id)
{
	struct gm_versions *versions;
	struct family *family;

	HASH_FIND(hh, load->families, &id, sizeof(id), family);
	if (family)
		return family->versions;
	family = malloc(sizeof(*family));
	versions = malloc(sizeof(*versions));
	if (family && versions) {
		*versions = (struct gm_versions){ .id = id };
		*family = (struct family){ .id = id, .versions = versions };
		if (GM_HASH_ADD(load->families, id, family))
			return versions;
	}
	free(family);
	free(versions);
	return NULL;
}

static int load_dir(struct load *load, struct gm_node *node, const struct gm_node_record *saved,
		    struct gm_record record)
{
	struct gm_versions *versions = NULL;

	if (saved->merge > GM_MERGE_DELETE)
		return -EUCLEAN;
	if (saved->versions && !(versions = find_versions(load, saved->versions)))
		return -ENOMEM;
	node->dir = malloc(sizeof(*node->dir));
	if (!node->dir)
		return -ENOMEM;
	*node->dir = (struct gm_dir){ .height = saved->height,
				      .versions = versions,
				      .merge = saved->merge,
				      .maker = (pid_t)saved->maker,
				      .alias = (uint8_t)saved->alias };
	record.data = gm_record_tail(record, sizeof(*saved), &record.size);
	gm_restore_seen(node->dir, GM_RECORD_HEAD(gm_dir_record, record));
	if (!versions)
		return 0;
	versions->count++;
	if (saved->flags & GM_NODE_CURRENT) {
		versions->current = node;
		versions->first_unloaded = saved->first_unloaded;
	}
	return 0;
}

/* An orphan's data is freed with no change to its record. */
static int load_file(struct gm_tree *tree, struct gm_node *node, const struct gm_node_record *saved)
{
	if (node->device == GM_NO_DEVICE)
		return -EUCLEAN;
	node->lasting->handle = saved->handle;
	node->alloc = saved->handle ? gm_alloc_claim(tree->core, saved->handle, node) : NULL;
	if (node->alloc)
		return gm_alloc_set_owner(node->alloc, node, node->uid);
	node->freed = true;
	node->last_size = saved->last_size;
	return node->nlink ? -EUCLEAN : 0;
}

static int load_contents(struct load *load, struct gm_node *node,
			 const struct gm_node_record *saved, struct gm_record record)
{
	const char *target = gm_record_text(record, sizeof(*saved));

	switch (node->type) {
	case S_IFREG:
		return node->fixed ? 0 : load_file(load->tree, node, saved);
	case S_IFDIR:
		return load_dir(load, node, saved, record);
	case S_IFLNK:
		return target ? gm_node_set_target(load->tree, node, target, (uid_t)saved->payer) :
				-EUCLEAN;
	default:
		node->rdev = saved->rdev;
		return 0;
	}
}

static int load_node(void *context, struct gm_record record)
{
	const struct gm_node_record saved = GM_RECORD_HEAD(gm_node_record, record);
	struct load *load = context;
	struct gm_tree *tree = load->tree;
	struct gm_node *node;
	int err;

	if (saved.ino > tree->last.ino ||
	    (saved.device != GM_NO_DEVICE && saved.device >= load->device_count))
		return -EUCLEAN;
	node = malloc(gm_node_bytes(tree));
	if (!node)
		return -ENOMEM;
	*node = (struct gm_node){
		.ino = saved.ino,
		.lookups = saved.lookups,
		.uid = saved.uid,
		.gid = saved.gid,
		.nlink = saved.nlink,
		.index = saved.index,
		.type = saved.mode & S_IFMT,
		.permissions = saved.mode & ALLPERMS,
		.device = saved.device,
		.priority = (int8_t)saved.priority,
		.fixed = !!(saved.flags & GM_NODE_FIXED),
		.keep_data = saved.flags & GM_NODE_KEEP_DATA,
		.pin = saved.flags & GM_NODE_PIN,
		.share_readers = saved.flags & GM_NODE_SHARE_READERS,
		.temporary = saved.flags & GM_NODE_TEMPORARY,
		.temp_root = saved.flags & GM_NODE_TEMP_ROOT,
		.provisional = saved.flags & GM_NODE_PROVISIONAL,
	};
	*node->lasting = (struct gm_node_lasting){ .slot = record.slot };
	memcpy(node->seconds, saved.seconds, sizeof(node->seconds));
	memcpy(node->nanoseconds, saved.nanoseconds, sizeof(node->nanoseconds));
	err = gm_table_set(&tree->nodes, node, node->index);
	if (!err)
		return load_contents(load, node, &saved, record);
	free(node);
	return err;
}

/* Names */

static int add_name(struct gm_tree *tree, struct gm_record record)
{
	const struct gm_name_record saved = GM_RECORD_HEAD(gm_name_record, record);
	struct gm_node *dir = gm_node_get(tree, saved.parent),
		       *node = gm_node_get(tree, saved.node);
	const char *name = gm_record_text(record, sizeof(saved));

	if (!dir || !S_ISDIR(dir->type) || !node || node == tree->root || !name || !*name ||
	    strlen(name) > NAME_MAX || strchr(name, '/') || saved.cookie < GM_FIRST_COOKIE ||
	    saved.cookie > tree->last.cookie || (node->nlink && !dir->nlink))
		return -EUCLEAN;
	return gm_dir_restore(tree, dir, node, record);
}

static int load_name(void *context, struct gm_record record)
{
	struct load *load = context;
	const struct gm_node *node =
		gm_node_get(load->tree, GM_RECORD_HEAD(gm_name_record, record).node);

	if (!node || S_ISDIR(node->type) || node->nlink < 2)
		return add_name(load->tree, record);
	load->links[load->link_count++] = record;
	return 0;
}

static int oldest_first(const void *a, const void *b)
{
	uint64_t left = GM_RECORD_HEAD(gm_name_record, *(const struct gm_record *)a).order;
	uint64_t right = GM_RECORD_HEAD(gm_name_record, *(const struct gm_record *)b).order;

	return (left > right) - (left < right);
}

static bool leads_to_root(const struct gm_tree *tree, const struct gm_node *dir)
{
	for (uint32_t steps = 0; dir && dir != tree->root && steps <= tree->entries; steps++)
		dir = gm_dir_parent(dir);
	return dir == tree->root;
}

static bool is_named_rightly(const struct gm_tree *tree, const struct gm_node *node)
{
	uint32_t names = 0;

	for (const struct gm_entry *entry = node->names; entry; entry = entry->next)
		names++;
	if (S_ISDIR(node->type))
		return names == (node != tree->root) && leads_to_root(tree, node);
	return names == (node->nlink ?: 1);
}

static int load_names(struct load *load)
{
	struct gm_tree *tree = load->tree;
	const struct gm_node *node;
	int err;

	load->links = calloc(gm_journal_count(tree->batch.journal, GM_RECORD_NAME) + 1,
			     sizeof(*load->links));
	if (!load->links)
		return gm_fail(-ENOMEM, "there is no memory to restore the names");
	err = gm_records_each(tree->batch.journal, GM_RECORD_NAME, load_name, load);
	if (err)
		return err;
	qsort(load->links, load->link_count, sizeof(*load->links), oldest_first);
	for (size_t i = 0; !err && i < load->link_count; i++)
		err = add_name(tree, load->links[i]);
	for (uint32_t index = 0; !err && (node = gm_table_next(&tree->nodes, &index));)
		err = is_named_rightly(tree, node) ? 0 : -EUCLEAN;
	return err ? gm_fail(err, "cannot restore the names: %s", strerror(-err)) : 0;
}

static int load_xattr(void *context, struct gm_record record)
{
	return gm_xattr_restore(context, record);
}

static int load_derived(void *context, struct gm_record record)
{
	return gm_watch_restore(context, record);
}

static int load_labels(struct gm_tree *tree)
{
	int err = gm_labels_restore(tree);

	return err ? gm_fail(err, "cannot restore programs' labels: %s", strerror(-err)) : 0;
}

int gm_tree_load(struct gm_tree *tree, unsigned int device_count)
{
	struct load load = { .tree = tree, .device_count = device_count };
	struct gm_journal *journal = tree->batch.journal;
	struct family *family;
	int err;

	gm_tree_lock(tree);
	err = gm_records_each(journal, GM_RECORD_TREE, load_numbers, tree);
	if (!err)
		err = gm_records_each(journal, GM_RECORD_NODE, load_node, &load);
	tree->root = gm_node_get(tree, 1);
	if (!err && (!tree->root || !S_ISDIR(tree->root->type)))
		err = gm_fail(-EUCLEAN, "the journal has no root directory");
	if (!err)
		err = load_names(&load);
	if (!err)
		err = gm_records_each(journal, GM_RECORD_XATTR, load_xattr, tree);
	if (!err)
		err = gm_records_each(journal, GM_RECORD_DERIVED, load_derived, tree);
	if (!err)
		err = load_labels(tree);
	gm_tree_unlock(tree);

	family = load.families;
	HASH_CLEAR(hh, load.families);
	for (struct family *next; family; family = next) {
		next = family->hh.next;
		free(family);
	}
	free(load.links);
	return err;
}
