// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/holder.h"

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

/* Of one process's holders of a file, those that matter most come first. */
static int rank(const struct gm_holder *holder)
{
	return holder->asleep ? 2 : holder->kind == GM_HOLD_OPEN;
}

static int compare(const struct gm_holder *a, const struct gm_holder *b)
{
	return ORDER(a->ino, b->ino)	       ?:
		       ORDER(a->pid, b->pid)   ?:
		       ORDER(rank(a), rank(b)) ?:
						 ORDER((uintptr_t)a, (uintptr_t)b);
}

/* NOLINTNEXTLINE */
RB_GENERATE_INTERNAL(gm_holders, gm_holder, link, compare, __attribute__((unused)) static)

int gm_holder_add(struct gm_tree *tree, struct gm_holder *holder, struct gm_node *node, pid_t pid)
{
	int err = gm_node_open(node);

	if (err)
		return err;
	gm_holder_forget(tree, holder);
	holder->node = node;
	holder->ino = node->ino;
	holder->pid = pid;
	RB_INSERT(gm_holders, &tree->holders, holder);
	return 0;
}

void gm_holder_remove(struct gm_tree *tree, struct gm_holder *holder)
{
	RB_REMOVE(gm_holders, &tree->holders, holder);
	gm_node_close(tree, holder->node);
}

void gm_holder_sleep(struct gm_tree *tree, struct gm_holder *holder)
{
	gm_holder_remove(tree, holder);
	holder->asleep = true;
	RB_INSERT(gm_holders, &tree->holders, holder);
}

void gm_holder_forget(struct gm_tree *tree, struct gm_holder *holder)
{
	gm_assert_held(&tree->lock);
	if (holder->asleep)
		RB_REMOVE(gm_holders, &tree->holders, holder);
	holder->asleep = false;
}

struct gm_holder *gm_holder_first(struct gm_tree *tree, uint64_t ino, pid_t pid)
{
	struct gm_holder *first = NULL;

	gm_assert_held(&tree->lock);
	for (struct gm_holder *at = RB_ROOT(&tree->holders); at;) {
		bool reached = at->ino == ino ? at->pid >= pid : at->ino > ino;

		if (reached && at->ino == ino)
			first = at;
		at = reached ? RB_LEFT(at, link) : RB_RIGHT(at, link);
	}
	return first;
}

struct gm_holder *gm_holder_next(struct gm_holder *holder)
{
	struct gm_holder *next = RB_NEXT(gm_holders, NULL, holder);

	return next && next->ino == holder->ino ? next : NULL;
}

size_t gm_holder_list(struct gm_tree *tree, struct gm_node *node, pid_t *pids, size_t room)
{
	const struct gm_holder *holder;
	size_t count = 0;

	for (pid_t pid = 0; count < room && (holder = gm_holder_first(tree, node->ino, pid + 1));) {
		pid = holder->pid;
		if (!holder->asleep)
			pids[count++] = pid;
	}
	return count;
}
