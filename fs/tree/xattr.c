// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/xattr.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>

/* Return: the link to the attribute, or the list's empty last link. */
static struct gm_xattr **find(struct gm_node *node, const char *name)
{
	struct gm_xattr **link = &node->xattrs;

	gm_assert_rank_held(GM_RANK_TREE);
	while (*link && strcmp((*link)->text, name) != 0)
		link = &(*link)->next;
	return link;
}

static bool has_room(const struct gm_node *node, const struct gm_xattr *replaced, size_t bytes)
{
	unsigned int count = 1;

	for (const struct gm_xattr *xattr = node->xattrs; xattr; xattr = xattr->next) {
		if (xattr == replaced)
			continue;
		bytes += xattr->name_size + xattr->value_size;
		count++;
	}
	return count <= GM_MAX_XATTRS && bytes <= GM_MAX_XATTR_BYTES;
}

ssize_t gm_xattr_get(struct gm_node *node, const char *name, const char **value)
{
	const struct gm_xattr *xattr = *find(node, name);

	if (!xattr)
		return -ENODATA;
	*value = xattr->text + xattr->name_size;
	return xattr->value_size;
}

/* @payer is charged for it. */
static int xattr_new(struct gm_tree *tree, const char *name, const char *value, size_t size,
		     uid_t payer, struct gm_xattr **out)
{
	size_t name_size = strlen(name) + 1;
	struct gm_xattr *xattr = malloc(sizeof(*xattr) + name_size + size);
	int err = xattr ? gm_tree_charge(tree, payer, sizeof(*xattr) + name_size + size) : -ENOMEM;

	if (err) {
		free(xattr);
		return err;
	}
	*xattr = (struct gm_xattr){ NULL, payer, (uint32_t)name_size, (uint32_t)size, 0 };
	memcpy(mempcpy(xattr->text, name, name_size), value, size);
	*out = xattr;
	return 0;
}

static int save(struct gm_tree *tree, const struct gm_node *node, struct gm_xattr *xattr)
{
	const struct gm_xattr_record record = { gm_node_id(node), xattr->payer, xattr->name_size };
	size_t size = xattr->name_size + xattr->value_size;
	int err = gm_journal_reserve(tree->batch.journal, sizeof(record) + size, &xattr->slot);

	if (xattr->slot)
		memcpy(gm_batch_put(&tree->batch, xattr->slot, GM_RECORD_XATTR, &record,
				    sizeof(record), size),
		       xattr->text, size);
	return err;
}

int gm_xattr_restore(struct gm_tree *tree, struct gm_record record)
{
	const struct gm_xattr_record saved = GM_RECORD_HEAD(gm_xattr_record, record);
	struct gm_node *node = gm_node_get(tree, saved.node);
	struct gm_xattr **link;
	size_t size;
	const char *name = gm_record_tail(record, sizeof(saved), &size);
	int err;

	if (!node || saved.name_size > size || strnlen(name, size) + 1 != saved.name_size)
		return -EUCLEAN;
	link = find(node, name);
	err = *link ? -EUCLEAN :
		      xattr_new(tree, name, name + saved.name_size, size - saved.name_size,
				saved.payer, link);
	if (!err)
		(*link)->slot = record.slot;
	return err;
}

int gm_xattr_set(struct gm_tree *tree, struct gm_node *node, const char *name, const char *value,
		 size_t size, int flags, uid_t payer)
{
	struct gm_xattr **link = find(node, name), *xattr;
	size_t name_size = strlen(name) + 1;
	int err;

	if (flags & (*link ? XATTR_CREATE : XATTR_REPLACE))
		return *link ? -EEXIST : -ENODATA;
	if (!has_room(node, *link, name_size + size))
		return -ENOSPC;

	err = xattr_new(tree, name, value, size, payer, &xattr);
	if (err)
		return err;
	err = save(tree, node, xattr);
	if (err) {
		gm_tree_drop_xattr(tree, &xattr);
		return err;
	}

	if (*link)
		gm_tree_drop_xattr(tree, link);
	xattr->next = *link;
	*link = xattr;
	gm_node_touch(tree, node, GM_CHANGED);
	return 0;
}

int gm_xattr_remove(struct gm_tree *tree, struct gm_node *node, const char *name)
{
	struct gm_xattr **link = find(node, name);

	if (!*link)
		return -ENODATA;
	gm_tree_drop_xattr(tree, link);
	gm_node_touch(tree, node, GM_CHANGED);
	return 0;
}

size_t gm_xattr_list(const struct gm_node *node, char *list)
{
	size_t size = 0;

	gm_assert_rank_held(GM_RANK_TREE);
	for (const struct gm_xattr *xattr = node->xattrs; xattr; xattr = xattr->next) {
		if (strncmp(xattr->text, "user.", strlen("user.")) != 0)
			continue; /* the daemon's own; see label.h */
		if (list)
			memcpy(list + size, xattr->text, xattr->name_size);
		size += xattr->name_size;
	}
	return size;
}
