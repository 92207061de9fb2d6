// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/label.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "fs/daemon/hash.h"
#include "fs/tree/holder.h"
#include "fs/tree/xattr.h"

/* There is one for each group whose files are charged anything. */
struct gm_group_tally {
	struct gm_group group;
	uint64_t used;
	UT_hash_handle hh;
};

static struct gm_group_tally *find(struct gm_tree *tree, const struct gm_group *group)
{
	struct gm_group_tally *tally;

	gm_assert_held(&tree->lock);
	HASH_FIND(hh, tree->groups, group, sizeof(*group), tally);
	return tally;
}

uint64_t gm_group_used(struct gm_tree *tree, const struct gm_group *group)
{
	const struct gm_group_tally *tally = find(tree, group);

	return tally ? tally->used : 0;
}

static void refund(struct gm_tree *tree, const struct gm_label *label)
{
	struct gm_group_tally *tally = label->charged ? find(tree, &label->group) : NULL;

	if (!tally)
		return;
	tally->used -= label->charged;
	if (!tally->used) {
		HASH_DEL(tree->groups, tally);
		free(tally);
	}
}

bool gm_label_get(struct gm_node *node, struct gm_label *label)
{
	const char *value;
	const bool found =
		!node->freed && gm_xattr_get(node, GM_LABEL_XATTR, &value) == sizeof(*label);

	*label = (struct gm_label){ 0 };
	if (found)
		memcpy(label, value, sizeof(*label));
	return found;
}

/* The file's memory is being freed, so its label counts no longer. */
static void refund_node(struct gm_tree *tree, struct gm_node *node)
{
	struct gm_label label;

	if (node->xattrs && gm_label_get(node, &label))
		refund(tree, &label);
}

static int charge(struct gm_tree *tree, const struct gm_label *label)
{
	struct gm_group_tally *tally = find(tree, &label->group);

	if (!tally && label->charged) {
		tally = calloc(1, sizeof(*tally));
		if (!tally)
			return -ENOMEM;
		tally->group = label->group;
		tree->refund = refund_node;
		if (!GM_HASH_ADD(tree->groups, group, tally)) {
			free(tally);
			return -ENOMEM;
		}
	}
	if (tally)
		tally->used += label->charged;
	return 0;
}

int gm_label_set(struct gm_tree *tree, struct gm_node *node, const struct gm_label *label)
{
	struct gm_label old;
	int err = charge(tree, label);

	if (err)
		return err;
	gm_label_get(node, &old);
	err = gm_xattr_set(tree, node, GM_LABEL_XATTR, (const char *)label, sizeof(*label), 0,
			   node->uid);
	refund(tree, err ? label : &old);
	return err;
}

bool gm_label_is_plain(const char *text, size_t room)
{
	for (size_t i = 0; i < room; i++)
		if (text[i] < ' ' || text[i] > '~')
			return !text[i];
	return false;
}

int gm_labels_restore(struct gm_tree *tree)
{
	struct gm_label label;
	struct gm_node *node;
	int err = 0;

	for (uint32_t index = 0; (node = gm_table_next(&tree->nodes, &index));) {
		if (!gm_label_get(node, &label))
			continue;
		if (!gm_node_is_file(node) ||
		    !gm_label_is_plain(label.allocator, sizeof(label.allocator)) ||
		    !gm_label_is_plain(label.reason, sizeof(label.reason)))
			err = -EUCLEAN;
		if (charge(tree, &label))
			err = -ENOMEM;
	}
	return err;
}

bool gm_label_is_swappable(struct gm_tree *tree, struct gm_node *node)
{
	const struct gm_holder *holder;
	struct gm_label label;

	if (!gm_label_get(node, &label) || !label.swappable)
		return false;
	holder = gm_holder_first(tree, node->ino, label.pid);
	return holder && holder->pid == label.pid;
}
