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

	xattr = malloc(sizeof(*xattr) + name_size + size);
	if (!xattr)
		return -ENOMEM;
	xattr->name_size = (uint32_t)name_size;
	xattr->value_size = (uint32_t)size;
	memcpy(mempcpy(xattr->text, name, name_size), value, size);
	xattr->payer = payer;
	err = gm_tree_charge(tree, payer, sizeof(*xattr) + name_size + size);
	if (err) {
		free(xattr);
		return err;
	}

	if (*link)
		gm_tree_drop_xattr(tree, link);
	xattr->next = *link;
	*link = xattr;
	gm_node_touch(node, GM_CHANGED);
	return 0;
}

int gm_xattr_remove(struct gm_tree *tree, struct gm_node *node, const char *name)
{
	struct gm_xattr **link = find(node, name);

	if (!*link)
		return -ENODATA;
	gm_tree_drop_xattr(tree, link);
	gm_node_touch(node, GM_CHANGED);
	return 0;
}

size_t gm_xattr_list(const struct gm_node *node, char *list)
{
	size_t size = 0;

	gm_assert_rank_held(GM_RANK_TREE);
	for (const struct gm_xattr *xattr = node->xattrs; xattr; xattr = xattr->next) {
		if (list)
			memcpy(list + size, xattr->text, xattr->name_size);
		size += xattr->name_size;
	}
	return size;
}
