// SPDX-License-Identifier: Apache-2.0
/*
 * Each chunk is in two treaps, one ordered by offset and one by size. Each node records the largest
 * aligned space in its subtree, so a search can skip the slivers that padding leaves.
 */
#include "plan/chunks.h"

#include <errno.h>
#include <stdlib.h>

#include "plan/util.h"

enum tree {
	BY_OFFSET,
	BY_SIZE
};

struct gm_plan_chunk {
	struct gm_plan_range range;
	uint64_t room; /* its usable size, from its first aligned offset to its end */
	uint64_t most_room; /* in its subtree by size */
	uint32_t child[2][2]; /* by tree, then lower and higher */
	uint32_t priority;
};

static bool follows(const struct gm_plan_chunk *a, const struct gm_plan_chunk *b, enum tree tree)
{
	uint64_t a_size = a->range.end - a->range.start, b_size = b->range.end - b->range.start;

	if (tree == BY_SIZE && a_size != b_size)
		return a_size > b_size;
	return a->range.start > b->range.start;
}

static uint32_t link_child(struct gm_plan_chunk *nodes, enum tree tree, uint32_t parent, int side,
			   uint32_t child)
{
	struct gm_plan_chunk *node = &nodes[parent];

	node->child[tree][side] = child;
	if (tree == BY_SIZE)
		node->most_room = max64(node->room, max64(nodes[node->child[tree][0]].most_room,
							  nodes[node->child[tree][1]].most_room));
	return parent;
}

/* This and the next two return the subtree's new root. */
static uint32_t insert(struct gm_plan_chunk *nodes, enum tree tree, uint32_t root, uint32_t new)
{
	uint32_t child;
	int side;

	if (!root)
		return new;
	side = follows(&nodes[new], &nodes[root], tree);
	child = insert(nodes, tree, nodes[root].child[tree][side], new);
	if (nodes[child].priority <= nodes[root].priority)
		return link_child(nodes, tree, root, side, child);
	link_child(nodes, tree, root, side, nodes[child].child[tree][!side]);
	return link_child(nodes, tree, child, !side, root);
}

static uint32_t join(struct gm_plan_chunk *nodes, enum tree tree, uint32_t low, uint32_t high)
{
	if (!low || !high)
		return low ?: high;
	if (nodes[low].priority > nodes[high].priority)
		return link_child(nodes, tree, low, 1,
				  join(nodes, tree, nodes[low].child[tree][1], high));
	return link_child(nodes, tree, high, 0, join(nodes, tree, low, nodes[high].child[tree][0]));
}

static uint32_t erase(struct gm_plan_chunk *nodes, enum tree tree, uint32_t root, uint32_t old)
{
	const uint32_t *child = nodes[root].child[tree];
	int side;

	if (root == old)
		return join(nodes, tree, child[0], child[1]);
	side = follows(&nodes[old], &nodes[root], tree);
	return link_child(nodes, tree, root, side, erase(nodes, tree, child[side], old));
}

static bool take(struct gm_plan_chunks *chunks, uint32_t index, struct gm_plan_range *range)
{
	if (!index)
		return false;
	*range = chunks->nodes[index].range;
	for (enum tree tree = BY_OFFSET; tree <= BY_SIZE; tree++)
		chunks->roots[tree] = erase(chunks->nodes, tree, chunks->roots[tree], index);
	chunks->nodes[index].child[0][0] = chunks->unused;
	chunks->unused = index;
	return true;
}

/* The chunk that starts or ends at @offset. No two chunks touch, so there is at most one. */
static uint32_t find_touching(const struct gm_plan_chunks *chunks, uint64_t offset)
{
	uint32_t index = chunks->roots[BY_OFFSET];

	while (index) {
		const struct gm_plan_chunk *node = &chunks->nodes[index];

		if (node->range.start == offset || node->range.end == offset)
			break;
		index = node->child[BY_OFFSET][offset > node->range.start];
	}
	return index;
}

static uint32_t find_best(const struct gm_plan_chunk *nodes, uint32_t index, uint64_t size,
			  uint64_t alignment)
{
	for (; index && nodes[index].most_room >= size; index = nodes[index].child[BY_SIZE][1]) {
		const struct gm_plan_chunk *node = &nodes[index];
		uint32_t smaller = find_best(nodes, node->child[BY_SIZE][0], size, alignment);

		if (smaller)
			return smaller;
		if (align_up(node->range.start, alignment) + size <= node->range.end)
			return index;
	}
	return 0;
}

static uint32_t new_node(struct gm_plan_chunks *chunks)
{
	uint32_t index = chunks->unused;

	if (index) {
		chunks->unused = chunks->nodes[index].child[0][0];
		return index;
	}
	if (GM_PLAN_GROW(chunks->nodes, chunks->count + 1))
		return 0;
	chunks->nodes[0] = (struct gm_plan_chunk){ 0 };
	return ++chunks->count;
}

int gm_plan_chunks_put(struct gm_plan_chunks *chunks, struct gm_plan_range range)
{
	struct gm_plan_range neighbour;
	uint32_t index;
	uint64_t room;

	if (range.start == range.end)
		return 0;
	if (take(chunks, find_touching(chunks, range.start), &neighbour))
		range.start = neighbour.start;
	if (take(chunks, find_touching(chunks, range.end), &neighbour))
		range.end = neighbour.end;
	index = new_node(chunks);
	if (!index)
		return -ENOMEM;
	room = range.end - min64(range.end, align_up(range.start, chunks->unit));
	chunks->nodes[index] = (struct gm_plan_chunk){
		.range = range,
		.room = room,
		.most_room = room,
		.priority = (uint32_t)mix64(range.start),
	};
	for (enum tree tree = BY_OFFSET; tree <= BY_SIZE; tree++)
		chunks->roots[tree] = insert(chunks->nodes, tree, chunks->roots[tree], index);
	return 0;
}

bool gm_plan_chunks_take_best(struct gm_plan_chunks *chunks, uint64_t size, uint64_t alignment,
			      struct gm_plan_range *range)
{
	return take(chunks, find_best(chunks->nodes, chunks->roots[BY_SIZE], size, alignment),
		    range);
}

bool gm_plan_chunks_take_ending(struct gm_plan_chunks *chunks, uint64_t end,
				struct gm_plan_range *range)
{
	uint32_t index = find_touching(chunks, end);

	return index && chunks->nodes[index].range.end == end && take(chunks, index, range);
}

void gm_plan_chunks_destroy(struct gm_plan_chunks *chunks)
{
	free(chunks->nodes);
}
