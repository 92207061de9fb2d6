// SPDX-License-Identifier: Apache-2.0
/* Working sets. A call takes its set out of the descriptor's table, so it can wait unlocked. */
#include <errno.h>

#include "fs/daemon/hash.h"
#include "fs/daemon/process.h"
#include "fs/ioctl/ioctl.h"
#include "fs/tree/priority.h"

#define NOBODY UINT32_MAX

struct member {
	struct gpumem_ioc_member wanted;
	struct gm_holder holder;
};

/* The set itself counts as one hold of its user's, and each member as another. */
struct gm_set {
	uint64_t number;
	uid_t uid;
	uint32_t count, held; /* the first @held members have a holder */
	uint32_t charged; /* how many count against user_hold= for @uid */
	bool pinned;
	struct member *members;
	UT_hash_handle hh;
};

static void set_free(struct gm_fs *fs, struct gm_set *set)
{
	for (uint32_t i = 0; i < set->held; i++) {
		struct gm_holder *holder = &set->members[i].holder;

		gm_tree_lock(&fs->tree);
		if (set->pinned)
			gm_alloc_unhold(holder->node->alloc);
		if (i < set->charged)
			gm_alloc_refund_hold(holder->node->alloc, set->uid);
		gm_holder_remove(&fs->tree, holder);
		gm_tree_unlock(&fs->tree);
	}
	gm_quota_give(&fs->quotas, set->uid, GM_QUOTA_HOLDS, 1 + set->count);
	free(set->members);
	free(set);
}

static int set_new(const struct gm_ioctl_call *call, struct gm_set **out)
{
	struct gm_set *set = calloc(1, sizeof(*set));
	int err = -ENOMEM;

	if (set)
		err = gm_quota_take(&call->fs->quotas, call->caller.uid, GM_QUOTA_HOLDS, 1);
	if (err) {
		free(set);
		return err;
	}
	set->uid = call->caller.uid;
	*out = set;
	return 0;
}

static int set_take(struct gm_client *client, uint64_t number, bool even_pinned,
		    struct gm_set **out)
{
	struct gm_set *set;
	int err = -ENOENT;

	gm_mutex_lock(&client->lock);
	HASH_FIND(hh, client->sets, &number, sizeof(number), set);
	if (set && (even_pinned || !set->pinned)) {
		HASH_DEL(client->sets, set);
		*out = set;
		err = 0;
	}
	gm_mutex_unlock(&client->lock);
	return err;
}

static int set_store(const struct gm_ioctl_call *call, struct gm_set *set)
{
	struct gm_client *client = call->client;
	bool stored;

	gm_mutex_lock(&client->lock);
	if (!set->number)
		set->number = ++client->last_set;
	call->set->set = set->number;
	stored = GM_HASH_ADD(client->sets, number, set);
	gm_mutex_unlock(&client->lock);
	return stored ? 0 : -ENOMEM;
}

static int add_members(const struct gm_ioctl_call *call, struct gm_set *set)
{
	uint32_t count = call->set->count;
	struct member *members;
	int err;

	if (count > GPUMEM_IOC_SET_BATCH || set->count + count > GPUMEM_IOC_MAX_SET)
		return -E2BIG;
	if (!count)
		return 0;
	members = reallocarray(set->members, set->count + count, sizeof(*members));
	if (!members)
		return -ENOMEM;
	set->members = members;
	err = gm_quota_take(&call->fs->quotas, set->uid, GM_QUOTA_HOLDS, count);
	for (uint32_t i = 0; !err && i < count; i++)
		members[set->count++].wanted = call->set->members[i];
	return err;
}

/* Check each member, and hold those that are not held yet. */
static int find_members(const struct gm_ioctl_call *call, struct gm_set *set)
{
	pid_t pid = gm_process_of(call->caller.thread);
	struct gm_tree *tree = &call->fs->tree;

	for (uint32_t i = 0; i < set->count; i++) {
		struct member *member = &set->members[i];
		struct gm_node *node;
		int err;

		gm_tree_lock(tree);
		err = gm_ioctl_find(call, member->wanted.handle, member->wanted.generation, &node);
		if (!err && i == set->held) {
			member->holder = (struct gm_holder){ .kind = GM_HOLD_SET };
			err = gm_holder_add(tree, &member->holder, node, pid);
			set->held += !err;
		}
		gm_tree_unlock(tree);
		if (err) {
			call->set->failed = i;
			return err;
		}
	}
	return 0;
}

static int hold_members(const struct gm_ioctl_call *call, const struct gm_set *set)
{
	struct gm_alloc **allocs = calloc(set->count, sizeof(struct gm_alloc *));
	uint64_t *generations = calloc(set->count, sizeof(*generations));
	int err = -ENOMEM;

	if (allocs && generations) {
		for (uint32_t i = 0; i < set->count; i++) {
			int priority = gm_node_priority(set->members[i].holder.node);

			if (!i || priority < call->op->priority)
				call->op->priority = priority;
			allocs[i] = set->members[i].holder.node->alloc;
			generations[i] = set->members[i].wanted.generation;
		}
		err = gm_alloc_hold(call->op, allocs, generations, set->count);
	}
	free(generations);
	free(allocs);
	return err;
}

static int pin(const struct gm_ioctl_call *call, struct gm_set *set)
{
	int err = find_members(call, set);

	while (!err && set->charged < set->count) {
		err = gm_alloc_charge_hold(call->op, set->members[set->charged].holder.node->alloc);
		set->charged += !err;
	}
	if (err)
		return err;
	if (set->count)
		err = hold_members(call, set);
	set->pinned = !err;
	/* A member changed while we waited: find out which, for @failed. */
	if (err == -ESTALE)
		find_members(call, set);
	return err;
}

int gm_ioctl_pin_set(struct gm_ioctl_call *call)
{
	struct gpumem_ioc_set *request = call->set;
	struct gm_set *set;
	int err;

	request->failed = NOBODY;
	err = request->set ? set_take(call->client, request->set, false, &set) :
			     set_new(call, &set);
	if (err)
		return err;
	err = add_members(call, set);
	if (!err && !(request->flags & GPUMEM_IOC_MORE))
		err = pin(call, set);
	if (!err)
		err = set_store(call, set);
	if (err)
		set_free(call->fs, set);
	return err;
}

void gm_client_end_sets(struct gm_fs *fs, struct gm_client *client)
{
	struct gm_set *set, *next;

	gm_mutex_lock(&client->lock);
	set = client->sets;
	HASH_CLEAR(hh, client->sets);
	gm_mutex_unlock(&client->lock);
	for (; set; set = next) {
		next = set->hh.next;
		set_free(fs, set);
	}
}

int gm_ioctl_unpin_set(struct gm_ioctl_call *call)
{
	struct gm_set *set;
	int err;

	if (!call->unset->set) {
		gm_client_end_sets(call->fs, call->client);
		return 0;
	}
	err = set_take(call->client, call->unset->set, true, &set);
	if (!err)
		set_free(call->fs, set);
	return err;
}
