// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/holder.h"

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

static int compare(const struct gm_holder *a, const struct gm_holder *b)
{
	if (a->node != b->node)
		return ORDER((uintptr_t)a->node, (uintptr_t)b->node);
	return a->pid != b->pid ? ORDER(a->pid, b->pid) : ORDER((uintptr_t)a, (uintptr_t)b);
}

/* NOLINTNEXTLINE */
RB_GENERATE_INTERNAL(gm_holders, gm_holder, link, compare, __attribute__((unused)) static)

int gm_holder_add(struct gm_tree *tree, struct gm_holder *holder, struct gm_node *node, pid_t pid)
{
	int err = gm_node_open(node);

	if (err)
		return err;
	holder->node = node;
	holder->pid = pid;
	RB_INSERT(gm_holders, &tree->holders, holder);
	return 0;
}

void gm_holder_remove(struct gm_tree *tree, struct gm_holder *holder)
{
	RB_REMOVE(gm_holders, &tree->holders, holder);
	gm_node_close(tree, holder->node);
}

/* Return: the lowest pid above @after that holds @node, or 0. */
static pid_t next_pid(struct gm_tree *tree, const struct gm_node *node, pid_t after)
{
	struct gm_holder *at = RB_ROOT(&tree->holders);
	pid_t pid = 0;

	while (at) {
		bool beyond =
			at->node == node ? at->pid > after : (uintptr_t)at->node > (uintptr_t)node;

		if (beyond && at->node == node)
			pid = at->pid;
		at = beyond ? RB_LEFT(at, link) : RB_RIGHT(at, link);
	}
	return pid;
}

size_t gm_holder_list(struct gm_tree *tree, struct gm_node *node, pid_t *pids, size_t room)
{
	size_t count = 0;

	gm_assert_held(&tree->lock);
	for (pid_t pid = 0; node->opens && count < room && (pid = next_pid(tree, node, pid));)
		pids[count++] = pid;
	return count;
}
