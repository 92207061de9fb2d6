// SPDX-License-Identifier: Apache-2.0
/* Working sets. A call takes its set out of the descriptor's table, so it can wait unlocked. */
#include <errno.h>

#include "core/restart.h"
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
	struct gm_place place;
	UT_hash_handle hh;
};

void gm_client_save(struct gm_fs *fs, const struct gm_client *client)
{
	const struct gm_client_record record = { client->last_set, client->file->number,
						 client->keep };
	uint64_t *roots = gm_batch_put(&fs->tree.batch, client->slot, GM_RECORD_CLIENT, &record,
				       sizeof(record), fs->device_count * sizeof(*roots));

	for (unsigned int i = 0; roots && i < fs->device_count; i++)
		roots[i] = client->roots[i] ? gm_node_id(client->roots[i]) : 0;
}

/* @call: NULL, or the one that this ends, with @err. */
static void set_free(struct gm_fs *fs, struct gm_set *set, const struct gm_ioctl_call *call,
		     int err)
{
	gm_tree_lock(&fs->tree);
	gm_batch_drop(&fs->tree.batch, set->place.slot);
	if (call)
		gm_ioctl_done(call, err);
	gm_tree_unlock(&fs->tree);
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

static int set_save(const struct gm_ioctl_call *call, struct gm_set *set)
{
	const struct gm_set_record record = {
		.number = set->number,
		.file = call->file->number,
		.pinned = set->pinned,
		.pid = set->held ? (uint32_t)set->members[0].holder.pid : 0,
	};
	struct gm_tree *tree = &call->fs->tree;
	struct gpumem_ioc_member *members;
	size_t size = set->count * sizeof(*members);
	int err;

	gm_tree_lock(tree);
	err = gm_client_prepare(call->fs, call->client) ?:
		      gm_batch_fit(&tree->batch, &set->place, sizeof(record) + size);
	if (!err) {
		members = gm_batch_put(&tree->batch, set->place.slot, GM_RECORD_SET, &record,
				       sizeof(record), size);
		for (uint32_t i = 0; members && i < set->count; i++)
			members[i] = set->members[i].wanted;
		gm_client_save(call->fs, call->client);
		gm_ioctl_done(call, 0);
	}
	gm_tree_unlock(tree);
	return err;
}

static int set_store(const struct gm_ioctl_call *call, struct gm_set *set)
{
	struct gm_client *client = call->client;
	int err;

	gm_mutex_lock(&client->lock);
	if (!set->number)
		set->number = ++client->last_set;
	call->set->set = set->number;
	err = GM_HASH_ADD(client->sets, number, set) ? 0 : -ENOMEM;
	if (!err && (err = set_save(call, set)))
		HASH_DEL(client->sets, set);
	gm_mutex_unlock(&client->lock);
	return err;
}

static int restore_member(struct gm_fs *fs, struct gm_set *set, struct member *member, pid_t pid)
{
	struct gm_node *node;
	int err;

	member->holder.kind = GM_HOLD_SET;
	gm_tree_lock(&fs->tree);
	node = gm_node_find(&fs->tree, member->wanted.handle);
	err = node ? gm_holder_add(&fs->tree, &member->holder, node, pid) : -EUCLEAN;
	gm_tree_unlock(&fs->tree);
	if (err)
		return err;
	gm_alloc_restore_hold(node->alloc, GM_HOLD_FOR_SET);
	set->charged = ++set->held;
	return gm_alloc_restore_charge(node->alloc, set->uid);
}

static int restore_set(void *context, struct gm_record record)
{
	const struct gm_set_record saved = GM_RECORD_HEAD(gm_set_record, record);
	struct gm_fs *fs = context;
	struct gm_client *client = gm_client_find(fs, saved.file);
	struct gm_set *set;
	size_t size;
	const struct gpumem_ioc_member *wanted = gm_record_tail(record, sizeof(saved), &size);
	int err;

	if (!client || size % sizeof(*wanted) || size / sizeof(*wanted) > GPUMEM_IOC_MAX_SET)
		return -EUCLEAN;
	set = malloc(sizeof(*set));
	if (!set)
		return -ENOMEM;
	*set = (struct gm_set){ .number = saved.number,
				.uid = client->file->uid,
				.count = (uint32_t)(size / sizeof(*wanted)),
				.pinned = saved.pinned,
				.place = { record.slot, (uint32_t)record.size } };
	if (!GM_HASH_ADD(client->sets, number, set)) {
		free(set);
		return -ENOMEM;
	}
	set->members = calloc(set->count + 1, sizeof(*set->members));
	err = set->members ? gm_quota_take(&fs->quotas, set->uid, GM_QUOTA_HOLDS, 1 + set->count) :
			     -ENOMEM;
	for (uint32_t i = 0; !err && i < set->count; i++) {
		set->members[i].wanted = wanted[i];
		if (set->pinned)
			err = restore_member(fs, set, &set->members[i], (pid_t)saved.pid);
	}
	return err;
}

int gm_sets_restore(struct gm_fs *fs)
{
	return gm_records_each(fs->supervision.journal, GM_RECORD_SET, restore_set, fs);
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
		set_free(call->fs, set, call, err);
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
		set_free(fs, set, NULL, 0);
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
		set_free(call->fs, set, call, 0);
	return err;
}
