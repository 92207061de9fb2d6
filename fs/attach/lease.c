// SPDX-License-Identifier: Apache-2.0
/*
 * A lease has a holder for as long as it lives, which keeps its file. It is attached to the page
 * cache only while it is mapped or asked for. Detaching from the cache waits for the kernel, so
 * this is what lets an unlink free the file of an unmapped lease on the spot.
 *
 * Several ACQUIREs and a RELEASE may work on one lease at once. Each ACQUIRE attaches to the cache
 * for itself, and the first to find the lease mapped leaves that attach with it.
 */
#include "fs/attach/lease.h"

#include <stddef.h>
#include <stdlib.h>
#include <sys/param.h>

#include "core/restart.h"
#include "fs/attach/recall.h"
#include "fs/daemon/hash.h"
#include "fs/fuse/cache.h"
#include "fs/fuse/invalidate.h"
#include "fs/supervise/keeper.h"
#include "fs/tree/priority.h"

/**
 * struct gm_leased - one lease. The members from @busy on are under the tree's lock.
 * @recalled: the serial of the latest recall
 * @busy: the requests that are using the attachment's node without that lock
 * @cached: it has an attach to the page cache, because it is mapped
 * @dropped: it was revoked, and has lost its holder
 * @answered_early: a recall was acknowledged before gm_leased_make() had finished
 */
struct gm_leased {
	struct gm_subscriber *subscriber;
	struct gm_attachment *attachment;
	struct gm_lease *core;
	struct gm_wire_record *record;
	uint64_t id;
	struct gm_recall recall;
	_Atomic uint64_t recalled;
	unsigned int busy;
	bool cached, revoked, dropped, answered_early;
	UT_hash_handle hh;
};

/** struct gm_leased_request - the arrays have room for all the request's items. */
struct gm_leased_request {
	struct gm_lease_request core;
	struct gm_lease **leases;
	struct gm_alloc **outer;
	int priority;
	bool take;
	struct wanted {
		struct gm_leased *leased;
		uint32_t item;
	} wanted[];
};

static struct gm_fs *fs_of(const struct gm_leased *leased)
{
	return leased->subscriber->fs;
}

static struct gm_lease_stat stat_of(const struct gm_leased *leased)
{
	struct gm_lease_stat stat;

	gm_lease_stat(leased->core, &stat);
	return stat;
}

/* The client */

static void send_recall(void *cookie, uint64_t serial, uint32_t patience_ms)
{
	struct gm_leased *leased = cookie;

	leased->recalled = serial;
	gm_recall_send(leased->subscriber->recalls, &leased->recall,
		       (struct gm_wire_recall){ leased->id, serial, patience_ms, 0 });
}

/* The lease is not mapped, so any recall that this replaces in the queue is void. */
static void send_offer(void *cookie)
{
	struct gm_leased *leased = cookie;

	gm_recall_send(leased->subscriber->recalls, &leased->recall,
		       (struct gm_wire_recall){ .id = leased->id });
}

static void read_usage(void *cookie, struct gm_usage *usage)
{
	const struct gm_wire_record *record = ((struct gm_leased *)cookie)->record;

	usage->uses = __atomic_load_n(&record->uses, __ATOMIC_ACQUIRE);
	usage->ended = __atomic_load_n(&record->ended, __ATOMIC_RELAXED);
	usage->last_ns = __atomic_load_n(&record->last_ns, __ATOMIC_RELAXED);
}

static void hear_answer(void *context, const struct gm_wire_recall *answer)
{
	struct gm_subscriber *subscriber = context;
	struct gm_leased *leased;

	gm_tree_lock(&subscriber->fs->tree);
	HASH_FIND(hh, subscriber->leases, &answer->id, sizeof(answer->id), leased);
	if (leased && answer->serial && leased->recalled == answer->serial) {
		if (leased->attachment->leased)
			gm_lease_acknowledge(leased->core);
		else
			leased->answered_early = true;
	}
	gm_tree_unlock(&subscriber->fs->tree);
}

static const struct gm_lessee_ops ops = { .recall = send_recall,
					  .usage = read_usage,
					  .offer = send_offer };

int gm_subscriber_open(struct gm_subscriber *subscriber, uid_t uid, pid_t pid, int fds[2])
{
	struct gm_keeper *keeper = subscriber->fs->supervision.keeper;
	struct gm_recalls *fresh;
	int err;

	if (!subscriber->lessee)
		subscriber->lessee = gm_lessee_new(subscriber->fs->core, &ops, uid, pid);
	err = subscriber->lessee ? gm_recalls_open(hear_answer, subscriber, &fresh, fds) : -ENOMEM;
	if (err)
		return err;
	if (gm_keeper_keep(keeper, GM_KEPT_RECALLS, subscriber->key, fresh->fd) ||
	    gm_keeper_keep(keeper, GM_KEPT_USAGE, subscriber->key, fds[1])) {
		close(fds[0]);
		close(fds[1]);
		gm_recalls_close(fresh);
		return -ENFILE;
	}
	if (subscriber->recalls)
		gm_recalls_close(subscriber->recalls);
	subscriber->recalls = fresh;
	return 0;
}

void gm_subscriber_close(struct gm_subscriber *subscriber)
{
	if (subscriber->recalls)
		gm_recalls_close(subscriber->recalls);
	if (subscriber->lessee) {
		gm_keeper_drop(subscriber->fs->supervision.keeper, GM_KEPT_RECALLS,
			       subscriber->key);
		gm_keeper_drop(subscriber->fs->supervision.keeper, GM_KEPT_USAGE, subscriber->key);
	}
	gm_lessee_free(subscriber->lessee);
}

/* Deleting */

/* With the tree's lock. This may free the node. */
static void drop_if_revoked(struct gm_leased *leased)
{
	if (!leased->revoked || leased->dropped || leased->busy || leased->cached)
		return;
	leased->dropped = true;
	gm_holder_remove(&fs_of(leased)->tree, &leased->attachment->holder);
}

static struct gm_leased *leased_of(const struct gm_holder *holder)
{
	const char *attachment = (const char *)holder - offsetof(struct gm_attachment, holder);

	return holder->kind == GM_HOLD_LEASE ? ((const struct gm_attachment *)attachment)->leased :
					       NULL;
}

struct gm_lease *gm_holder_lease(const struct gm_holder *holder)
{
	gm_assert_rank_held(GM_RANK_TREE);
	return leased_of(holder) ? leased_of(holder)->core : NULL;
}

void gm_leased_revoke(struct gm_fs *fs, struct gm_node *node)
{
	for (struct gm_holder *holder = gm_holder_first(&fs->tree, node->ino, 0), *next; holder;
	     holder = next) {
		struct gm_leased *leased = leased_of(holder);

		next = gm_holder_next(holder);
		if (!leased)
			continue;
		__atomic_store_n(&leased->record->flags, GM_WIRE_DELETED, __ATOMIC_RELAXED);
		leased->revoked = true;
		gm_attach_save(fs, leased->attachment, GM_ATTACHMENT_REVOKED, 0);
		gm_lease_revoke(leased->core);
		drop_if_revoked(leased);
	}
}

void gm_leased_expel(struct gm_fs *fs, const struct gm_node *node)
{
	for (struct gm_holder *holder = gm_holder_first(&fs->tree, node->ino, 0); holder;
	     holder = gm_holder_next(holder)) {
		struct gm_leased *leased = leased_of(holder);

		if (!leased)
			continue;
		gm_attach_save(fs, leased->attachment, GM_ATTACHMENT_EXPELLED, 0);
		leased->subscriber->demote(leased->subscriber);
		gm_lease_expel(leased->core);
	}
}

/* Making and ending */

static bool has_start(struct gm_alloc *alloc, const struct gm_wire_request *request)
{
	struct gm_alloc_stat stat;

	gm_alloc_stat(alloc, &stat);
	return !(request->flags & GM_WIRE_START) || !stat.size || stat.start == request->count;
}

/* The attachment has a holder. @leased->cached says whether it is acquired too. */
static int make_in_core(struct gm_op *op, struct gm_leased *leased,
			const struct gm_wire_request *request)
{
	struct gm_node *node = leased->attachment->holder.node;
	struct gm_lease_terms terms = {
		.cookie = leased,
		.priority = gm_node_priority(node),
		.writable = leased->attachment->right.writable,
		.attached = leased->cached,
	};
	int err = 0;

	if (request->flags & GM_WIRE_START &&
	    request->count >= fs_of(leased)->devices[node->device].config.granularity)
		return -EINVAL;
	if (!has_start(node->alloc, request))
		err = gm_alloc_move_start(op, node->alloc, request->count);
	if (!err)
		err = gm_lease_new(op, leased->subscriber->lessee, node->alloc, &terms,
				   &leased->core);
	/* Only now is the start fixed. That of an acquired file was fixed all along. */
	if (!err && !has_start(node->alloc, request)) {
		gm_lease_free(leased->core);
		err = -EBUSY;
	}
	return err;
}

static int list(struct gm_leased *leased)
{
	struct gm_tree *tree = &fs_of(leased)->tree;
	bool added;

	gm_tree_lock(tree);
	added = GM_HASH_ADD(leased->subscriber->leases, id, leased);
	gm_tree_unlock(tree);
	return added ? 0 : -ENOMEM;
}

static void unlist(struct gm_leased *leased)
{
	gm_assert_rank_held(GM_RANK_TREE);
	HASH_DEL(leased->subscriber->leases, leased);
	leased->attachment->holder.kind = GM_HOLD_ATTACH;
	leased->attachment->leased = NULL;
}

static void publish(struct gm_leased *leased, struct gm_wire_reply *reply)
{
	struct gm_attachment *attachment = leased->attachment;
	struct gm_fs *fs = fs_of(leased);

	gm_attach_describe(attachment, reply);
	reply->span = stat_of(leased).span;
	if (leased->cached) {
		gm_alloc_refund_hold(attachment->holder.node->alloc, attachment->uid);
	} else {
		gm_attach_announce(fs, attachment, GM_ACT_ATTACH);
		gm_fs_invalidate(fs, attachment->holder.node);
	}
	gm_tree_lock(&fs->tree);
	attachment->leased = leased;
	attachment->holder.kind = GM_HOLD_LEASE;
	if (leased->answered_early)
		gm_lease_acknowledge(leased->core);
	gm_tree_unlock(&fs->tree);
}

int gm_leased_make(struct gm_op *op, struct gm_subscriber *subscriber,
		   struct gm_attachment *attachment, bool acquired,
		   const struct gm_wire_request *request, struct gm_wire_reply *reply)
{
	struct gm_fs *fs = subscriber->fs;
	struct gm_leased *leased = malloc(sizeof(*leased));
	int err;

	if (!leased)
		return -ENOMEM;
	*leased = (struct gm_leased){
		.subscriber = subscriber,
		.attachment = attachment,
		.record = &subscriber->recalls->records[request->first],
		.id = request->id,
		.cached = acquired,
	};
	err = list(leased);
	if (err)
		goto free;
	err = acquired ? 0 : gm_attach_find(fs, attachment);
	if (!err) {
		err = make_in_core(op, leased, request);
		if (!err) {
			publish(leased, reply);
			return 0;
		}
		if (!acquired)
			gm_attach_lose(fs, attachment);
	}
	gm_recall_withdraw(subscriber->recalls, &leased->recall);
	gm_tree_lock(&fs->tree);
	unlist(leased);
	gm_tree_unlock(&fs->tree);
free:
	free(leased);
	return err;
}

int gm_leased_end(struct gm_op *op, struct gm_attachment *attachment, uint64_t *version)
{
	struct gm_leased *leased = attachment->leased;
	struct gm_fs *fs = fs_of(leased);
	struct gm_alloc_stat stat = { 0 };
	bool firm;
	int err;

	gm_tree_lock(&fs->tree);
	err = leased->busy ? -EBADF : 0;
	firm = op && leased->cached;
	gm_tree_unlock(&fs->tree);
	if (!err && firm)
		err = gm_alloc_charge_hold(op, attachment->holder.node->alloc);
	if (err)
		return err;

	gm_tree_lock(&fs->tree);
	unlist(leased);
	gm_tree_unlock(&fs->tree);
	if (firm) {
		attachment->uid = op->uid;
		attachment->extents = stat_of(leased).extents;
		gm_lease_make_firm(leased->core);
	} else {
		gm_lease_free(leased->core);
	}
	if (!leased->dropped)
		gm_alloc_stat(attachment->holder.node->alloc, &stat);
	*version = stat.version;
	if (!leased->dropped && !firm) {
		gm_attach_announce(fs, attachment, GM_ACT_DETACH);
		if (leased->cached)
			gm_cache_detach(&fs->caches, attachment->holder.node,
					attachment->right.writable);
		gm_fs_invalidate(fs, attachment->holder.node);
		gm_attach_lose(fs, attachment);
	}
	gm_recall_withdraw(leased->subscriber->recalls, &leased->recall);
	free(leased);
	return firm;
}

/* Mapping and unmapping */

static void free_request(struct gm_leased_request *request)
{
	for (size_t i = 0; i < request->core.outer_count; i++)
		gm_alloc_put(request->outer[i]);
	free(request->leases);
	free(request->outer);
	free(request);
}

static void add_outer(struct gm_fs *fs, struct gm_leased_request *request,
		      const struct gm_attachment *attachment)
{
	if (!attachment || (attachment->leased && !attachment->leased->cached))
		return;
	request->outer[request->core.outer_count++] =
		gm_alloc_find(fs->core, attachment->right.handle);
	request->core.nested |= !!attachment->leased;
}

static void add_wanted(struct gm_leased_request *request, struct gm_leased *leased, uint32_t item)
{
	const int priority = gm_node_priority(leased->attachment->holder.node);

	request->priority = MIN(request->priority, priority);
	request->wanted[request->core.count] = (struct wanted){ leased, item };
	request->leases[request->core.count++] = leased->core;
	leased->busy++;
}

int gm_leased_ask(struct gm_fs *fs, struct gm_attachment *const *set,
		  const struct gm_wire_wish *items, uint32_t count, uint32_t flags,
		  struct gm_leased_request **result, uint32_t *failed)
{
	struct gm_leased_request *request =
		calloc(1, sizeof(*request) + count * sizeof(*request->wanted));
	int err = 0;

	if (!request)
		return -ENOMEM;
	request->core.leases = request->leases = calloc(count, sizeof(struct gm_lease *));
	request->core.outer = request->outer = calloc(count, sizeof(struct gm_alloc *));
	request->core.offers = flags & GM_WIRE_OFFERS;
	request->take = flags & GM_WIRE_TAKE;
	request->priority = GM_PRIORITY_MOST;
	if (!request->leases || !request->outer)
		err = -ENOMEM;
	gm_tree_lock(&fs->tree);
	for (uint32_t i = 0; !err && i < count; i++) {
		if (!(items[i].flags & GM_WIRE_OUTER) && set[i]->leased->revoked) {
			*failed = i;
			err = -ESTALE;
		}
	}
	for (uint32_t i = 0; !err && i < count; i++) {
		if (items[i].flags & GM_WIRE_OUTER)
			add_outer(fs, request, set[i]);
		else
			add_wanted(request, set[i]->leased, i);
	}
	gm_tree_unlock(&fs->tree);
	if (err)
		free_request(request);
	else
		*result = request;
	return err;
}

/* @cached: whether the caller has an attach to the page cache, which is to end with the request. */
static void finish(struct gm_leased *leased, bool cached)
{
	const struct gm_attachment *attachment = leased->attachment;
	struct gm_fs *fs = fs_of(leased);

	gm_tree_lock(&fs->tree);
	if (cached && !leased->cached && stat_of(leased).mapped) {
		leased->cached = true;
	} else if (cached) {
		gm_tree_unlock(&fs->tree);
		gm_cache_detach(&fs->caches, attachment->holder.node, attachment->right.writable);
		gm_tree_lock(&fs->tree);
	}
	leased->busy--;
	drop_if_revoked(leased);
	gm_tree_unlock(&fs->tree);
}

/* A record counts only the requests that are answered, since a successor makes the others again. */
static void save_granted(struct gm_op *op, struct gm_fs *fs,
			 const struct gm_leased_request *request, void (*granted)(struct gm_op *op))
{
	gm_tree_lock(&fs->tree);
	for (size_t i = 0; i < request->core.count; i++) {
		struct gm_attachment *attachment = request->wanted[i].leased->attachment;

		attachment->saved.serial++;
		gm_attach_save(fs, attachment, GM_ATTACHMENT_MAPPED, GM_ATTACHMENT_RELEASING);
	}
	granted(op);
	gm_tree_unlock(&fs->tree);
}

int gm_leased_acquire(struct gm_op *op, struct gm_fs *fs, struct gm_leased_request *request,
		      void (*granted)(struct gm_op *op), uint32_t *failed)
{
	size_t cached = 0;
	int err = 0;

	while (!err && cached < request->core.count) {
		const struct gm_attachment *attachment = request->wanted[cached].leased->attachment;

		err = gm_cache_attach(&fs->caches, attachment->holder.node,
				      attachment->right.writable);
		cached += !err;
	}
	op->priority = request->priority;
	if (!err)
		err = request->take ? gm_lease_take(request->leases[0]) :
				      gm_lease_acquire(op, &request->core);
	if (!err)
		save_granted(op, fs, request, granted);
	if (err == -ESTALE && request->core.failed < request->core.count)
		*failed = request->wanted[request->core.failed].item;
	for (size_t i = 0; i < request->core.count; i++)
		finish(request->wanted[i].leased, i < cached);
	free_request(request);
	return err == -ENOSPC && op->refusal.could_not_wait ? -EAGAIN : err;
}

int gm_leased_release(struct gm_attachment *attachment, uint32_t serial, uint64_t *version)
{
	struct gm_leased *leased = attachment->leased;
	struct gm_tree *tree = &fs_of(leased)->tree;
	bool cached;
	int err;

	gm_tree_lock(tree);
	err = gm_lease_release(leased->core, serial, version);
	cached = !err && leased->cached;
	leased->cached &= !cached;
	leased->busy++;
	gm_tree_unlock(tree);
	finish(leased, cached);
	return err;
}

bool gm_leased_is_mapped(struct gm_attachment *attachment)
{
	const struct gm_lease_stat stat = stat_of(attachment->leased);

	attachment->extents = stat.extents;
	return stat.mapped;
}

/* Restarts. Recalls are not kept: whoever needed the room asks again. */

int gm_subscriber_restore(struct gm_subscriber *subscriber, uid_t uid, pid_t pid,
			  const struct gm_connection_record *saved)
{
	struct gm_fs *fs = subscriber->fs;
	int records = gm_keeper_take(fs->supervision.keeper, GM_KEPT_USAGE, saved->key);
	int socket = records < 0 ?
			     -1 :
			     gm_keeper_take(fs->supervision.keeper, GM_KEPT_RECALLS, saved->key);
	int err = 0;

	subscriber->key = saved->key;
	if (records < 0)
		return 0;
	subscriber->lessee = gm_lessee_new(fs->core, &ops, uid, pid);
	if (!subscriber->lessee)
		err = -ENOMEM;
	else if (socket >= 0)
		err = gm_quota_take(&fs->quotas, uid, GM_QUOTA_CONNECTIONS, 1) ?:
			      gm_recalls_adopt(hear_answer, subscriber, socket, records,
					       &subscriber->recalls);
	close(records);
	return err;
}

int gm_leased_restore(struct gm_subscriber *subscriber, struct gm_attachment *attachment)
{
	const struct gm_attachment_record *saved = &attachment->saved;
	struct gm_lease_terms terms = { .writable = attachment->right.writable };
	struct gm_fs *fs = subscriber->fs;
	struct gm_alloc *alloc = NULL;
	struct gm_leased *leased;
	int err;

	if (!subscriber->recalls || saved->usage >= GM_WIRE_MAX_LEASES)
		return -EUCLEAN;
	terms.cookie = attachment->leased = leased = malloc(sizeof(*leased));
	if (!leased)
		return -ENOMEM;
	*leased = (struct gm_leased){
		.subscriber = subscriber,
		.attachment = attachment,
		.record = &subscriber->recalls->records[saved->usage],
		.id = saved->id,
		.cached = saved->flags & GM_ATTACHMENT_MAPPED &&
			  !(saved->flags & GM_ATTACHMENT_RELEASING),
		.revoked = saved->flags & GM_ATTACHMENT_REVOKED,
	};
	attachment->holder.kind = GM_HOLD_LEASE;
	leased->dropped = (leased->revoked && !leased->cached) || gm_attach_find(fs, attachment);
	leased->revoked |= leased->dropped;
	if (!leased->dropped) {
		alloc = attachment->holder.node->alloc;
		terms.priority = gm_node_priority(attachment->holder.node);
	}
	err = leased->dropped && leased->cached ? -EUCLEAN : list(leased);
	if (!err && leased->cached) {
		terms.attached = true;
		gm_alloc_restore_hold(alloc, terms.writable ? GM_HOLD_WRITER : GM_HOLD_READER);
		err = gm_cache_restore_attach(&fs->caches, attachment->holder.node, terms.writable);
	}
	return err   ?:
		       gm_lease_restore(subscriber->lessee, alloc, &terms, saved->serial,
					&leased->core);
}

int gm_subscriber_revive(struct gm_subscriber *subscriber)
{
	gm_tree_lock(&subscriber->fs->tree);
	for (struct gm_leased *leased = subscriber->leases; leased; leased = leased->hh.next) {
		if (leased->revoked)
			gm_lease_revoke(leased->core);
		if (leased->attachment->saved.flags & GM_ATTACHMENT_EXPELLED)
			gm_lease_expel(leased->core);
	}
	gm_tree_unlock(&subscriber->fs->tree);
	return subscriber->recalls ? gm_recalls_listen(subscriber->recalls) : 0;
}
