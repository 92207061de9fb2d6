// SPDX-License-Identifier: Apache-2.0
#include "fs/tree/watch.h"

#include <errno.h>
#include <stdlib.h>

#include "common/clock.h"
#include "fs/tree/types.h"

struct gm_watch {
	RB_ENTRY(gm_watch) link;
	struct gm_node *node;
	struct gm_derived *derived;
	bool is_source; /* otherwise @node is the derived file, which is found through this */
};

struct gm_derived {
	struct gm_watch self;
	TAILQ_ENTRY(gm_derived) link;
	uint64_t outdated_ns; /* 0 while it is current, and @sources are in the tree */
	gm_slot slot;
	uid_t payer;
	unsigned int count;
	bool doomed; /* a user has deleted a source */
	struct gm_watch sources[];
};

static int order(uintptr_t a, uintptr_t b)
{
	return (a > b) - (a < b);
}

static int compare(const struct gm_watch *a, const struct gm_watch *b)
{
	if (a->node != b->node)
		return order((uintptr_t)a->node, (uintptr_t)b->node);
	if (a->is_source != b->is_source)
		return order(a->is_source, b->is_source);
	return order((uintptr_t)a->derived, (uintptr_t)b->derived);
}

RB_GENERATE_INTERNAL(gm_watch_tree, gm_watch, link, compare, __attribute__((unused)) static)

/* A file that has @node as a source, or else @node's own record. */
static struct gm_derived *find(struct gm_watches *watches, struct gm_node *node, bool is_source)
{
	struct gm_watch key = { .node = node, .is_source = is_source };
	const struct gm_watch *found = RB_NFIND(gm_watch_tree, &watches->by_node, &key);

	gm_assert_rank_held(GM_RANK_TREE);
	return found && found->node == node && found->is_source == is_source ? found->derived :
									       NULL;
}

static size_t size_for(unsigned int count)
{
	return sizeof(struct gm_derived) + count * sizeof(struct gm_watch);
}

static void drop_sources(struct gm_watches *watches, struct gm_derived *derived)
{
	for (unsigned int i = 0; i < derived->count; i++)
		if (derived->sources[i].node)
			RB_REMOVE(gm_watch_tree, &watches->by_node, &derived->sources[i]);
}

void gm_watch_forget(struct gm_watches *watches, struct gm_node *file)
{
	struct gm_derived *derived = find(watches, file, false);

	if (!derived)
		return;
	if (derived->outdated_ns)
		TAILQ_REMOVE(&watches->outdated, derived, link);
	else
		drop_sources(watches, derived);
	RB_REMOVE(gm_watch_tree, &watches->by_node, &derived->self);
	gm_quota_give(watches->quotas, derived->payer, GM_QUOTA_TEXT, size_for(derived->count));
	gm_batch_drop(watches->batch, derived->slot);
	free(derived);
}

void gm_watches_init(struct gm_watches *watches, struct gm_quotas *quotas, struct gm_batch *batch)
{
	*watches = (struct gm_watches){ .remover = GM_TASK_INITIALIZER,
					.quotas = quotas,
					.batch = batch };
	TAILQ_INIT(&watches->outdated);
}

static void save(struct gm_watches *watches, const struct gm_derived *derived)
{
	const struct gm_derived_record record = { gm_node_id(derived->self.node),
						  derived->outdated_ns, derived->payer,
						  derived->count };
	unsigned int count = derived->outdated_ns ? 0 : derived->count;
	uint64_t *ids = gm_batch_put(watches->batch, derived->slot, GM_RECORD_DERIVED, &record,
				     sizeof(record), count * sizeof(*ids));

	for (unsigned int i = 0; ids && i < count; i++)
		ids[i] = derived->sources[i].node ? gm_node_id(derived->sources[i].node) : 0;
}

/* It has no sources yet, and takes the place of any other of @file's. */
static int add(struct gm_watches *watches, struct gm_node *file, unsigned int count, uid_t payer,
	       gm_slot slot, struct gm_derived **out)
{
	struct gm_derived *derived = calloc(1, size_for(count));
	int err = derived ? gm_quota_take(watches->quotas, payer, GM_QUOTA_TEXT, size_for(count)) :
			    -ENOMEM;

	if (err) {
		free(derived);
		return err;
	}
	gm_watch_forget(watches, file);
	derived->self = (struct gm_watch){ .node = file, .derived = derived };
	derived->slot = slot;
	derived->payer = payer;
	derived->count = count;
	RB_INSERT(gm_watch_tree, &watches->by_node, &derived->self);
	*out = derived;
	return 0;
}

static void add_source(struct gm_watches *watches, struct gm_derived *derived, unsigned int index,
		       struct gm_node *source)
{
	struct gm_watch *watch = &derived->sources[index];

	*watch = (struct gm_watch){ .node = source, .derived = derived, .is_source = true };
	if (source && RB_INSERT(gm_watch_tree, &watches->by_node, watch))
		watch->node = NULL; /* it was given twice */
}

int gm_watch_set(struct gm_watches *watches, struct gm_node *file, struct gm_node *const *sources,
		 unsigned int count, uid_t payer)
{
	struct gm_derived *derived;
	gm_slot slot;
	int err = gm_journal_reserve(watches->batch->journal,
				     sizeof(struct gm_derived_record) + count * sizeof(uint64_t),
				     &slot);

	if (!err)
		err = add(watches, file, count, payer, slot, &derived);
	if (err) {
		gm_batch_drop(watches->batch, slot);
		return err;
	}
	for (unsigned int i = 0; i < count; i++)
		add_source(watches, derived, i, sources[i]);
	save(watches, derived);
	return 0;
}

static void outdate(struct gm_watches *watches, struct gm_derived *derived, uint64_t when_ns)
{
	derived->outdated_ns = when_ns;
	TAILQ_INSERT_TAIL(&watches->outdated, derived, link);
	gm_task_schedule(&watches->remover);
}

int gm_watch_restore(struct gm_tree *tree, struct gm_record record)
{
	const struct gm_derived_record saved = GM_RECORD_HEAD(gm_derived_record, record);
	struct gm_node *file = gm_node_get(tree, saved.node);
	struct gm_watches *watches = &tree->watches;
	struct gm_derived *derived;
	size_t size;
	const uint64_t *ids = gm_record_tail(record, sizeof(saved), &size);
	int err;

	if (!file || !gm_node_is_file(file) || (!file->nlink && saved.outdated_ns) ||
	    find(watches, file, false) ||
	    size != (saved.outdated_ns ? 0 : saved.count * sizeof(*ids)))
		return -EUCLEAN;
	err = add(watches, file, saved.count, saved.payer, record.slot, &derived);
	if (err)
		return err;
	if (saved.outdated_ns)
		outdate(watches, derived, gm_now_ns());
	for (unsigned int i = 0; i < size / sizeof(*ids); i++)
		add_source(watches, derived, i, gm_node_get(tree, ids[i]));
	return 0;
}

int gm_watch_count(struct gm_watches *watches, struct gm_node *file)
{
	const struct gm_derived *derived = find(watches, file, false);

	if (!derived)
		return 0;
	return derived->outdated_ns ? -1 : (int)derived->count;
}

struct gm_node *gm_watch_source(struct gm_watches *watches, struct gm_node *file, int index)
{
	return find(watches, file, false)->sources[index].node;
}

struct gm_node *gm_watch_next_copy(struct gm_watches *watches, struct gm_node *source,
				   struct gm_node *copy)
{
	struct gm_watch key = { .node = source, .is_source = true }, *found;

	key.derived = copy ? find(watches, copy, false) : NULL;
	found = RB_NFIND(gm_watch_tree, &watches->by_node, &key);
	if (copy)
		found = RB_NEXT(gm_watch_tree, NULL, found);
	while (found && found->node == source && found->derived->self.node->freed)
		found = RB_NEXT(gm_watch_tree, NULL, found);
	return found && found->node == source ? found->derived->self.node : NULL;
}

void gm_watch_access_changed(struct gm_watches *watches, struct gm_node *node)
{
	struct gm_derived *derived;

	while ((derived = find(watches, node, true))) {
		if (!derived->self.node->nlink) {
			gm_watch_forget(watches, derived->self.node);
			continue;
		}
		drop_sources(watches, derived);
		outdate(watches, derived, gm_now_ns());
		save(watches, derived);
	}
}

void gm_watch_data_changed(struct gm_watches *watches, struct gm_node *node)
{
	gm_watch_access_changed(watches, node);
	gm_watch_forget(watches, node);
}

void gm_watch_deleted(struct gm_watches *watches, struct gm_node *node)
{
	struct gm_derived *derived = find(watches, node, false);

	if (derived && derived->outdated_ns)
		gm_watch_forget(watches, node);
	gm_watch_access_changed(watches, node);
}

void gm_watch_doom(struct gm_watches *watches, struct gm_node *copy)
{
	find(watches, copy, false)->doomed = true;
}

bool gm_watch_is_replaceable(struct gm_watches *watches, struct gm_node *file)
{
	const struct gm_derived *derived = find(watches, file, false);

	return derived && !derived->doomed;
}

struct gm_node *gm_watch_oldest(const struct gm_watches *watches, uint64_t *since_ns)
{
	const struct gm_derived *derived = TAILQ_FIRST(&watches->outdated);

	if (!derived)
		return NULL;
	*since_ns = derived->outdated_ns;
	return derived->self.node;
}
