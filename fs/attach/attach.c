// SPDX-License-Identifier: Apache-2.0
/*
 * Several files are attached in steps, so that nothing is held while room is awaited, which could
 * deadlock two clients, and so that a failure leaves each file's version as it was.
 */
#include "fs/attach/attach.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/param.h>

#include "common/clock.h"
#include "core/restart.h"
#include "fs/fuse/invalidate.h"
#include "fs/fuse/cache.h"
#include "fs/tree/priority.h"

struct batch {
	struct gm_op *op;
	struct gm_fs *fs;
	struct gm_attachment *const *set;
	const struct gm_wire_wish *items;
	uint32_t count, *failed;
	uint64_t began_ns, wait_ms;
	void (*checked)(struct gm_op *op);
};

typedef int step_fn(const struct batch *batch, uint32_t i);
typedef void undo_fn(const struct batch *batch, uint32_t i);

static struct gm_alloc *alloc_of(const struct batch *batch, uint32_t i)
{
	return batch->set[i]->holder.node->alloc;
}

/* The steps share one timeout. */
static void allow_time_left(const struct batch *batch)
{
	uint64_t spent_ms = (gm_now_ns() - batch->began_ns) / GM_NS_PER_MS;

	batch->op->wait_ms = batch->wait_ms - MIN(batch->wait_ms, spent_ms);
}

static void undo_each(const struct batch *batch, undo_fn *undo, uint32_t count)
{
	while (undo && count--)
		undo(batch, count);
}

/* Take a step for every file, or in the end for none. */
static int each(const struct batch *batch, step_fn *step, undo_fn *undo)
{
	for (uint32_t i = 0; i < batch->count; i++) {
		int err = step(batch, i);

		if (err) {
			*batch->failed = i;
			undo_each(batch, undo, i);
			return err;
		}
	}
	return 0;
}

int gm_attach_find(struct gm_fs *fs, struct gm_attachment *attachment)
{
	struct gm_tree *tree = &fs->tree;
	struct gm_node *node;
	int err;

	gm_tree_lock(tree);
	node = gm_node_find(tree, attachment->right.handle);
	err = node ? gm_holder_add(tree, &attachment->holder, node, attachment->pid) : -ESTALE;
	gm_tree_unlock(tree);
	return err;
}

void gm_attach_lose(struct gm_fs *fs, struct gm_attachment *attachment)
{
	gm_tree_lock(&fs->tree);
	gm_holder_sleep(&fs->tree, &attachment->holder);
	gm_tree_unlock(&fs->tree);
}

static int find(const struct batch *batch, uint32_t i)
{
	return gm_attach_find(batch->fs, batch->set[i]);
}

static void lose(const struct batch *batch, uint32_t i)
{
	gm_attach_lose(batch->fs, batch->set[i]);
}

/* What has been stored through a CPU mapping must reach the device first. */
static int flush_cache(const struct batch *batch, uint32_t i)
{
	const struct gm_attachment *attachment = batch->set[i];

	return gm_cache_attach(&batch->fs->caches, attachment->holder.node,
			       attachment->right.writable);
}

static void leave_cache(const struct batch *batch, uint32_t i)
{
	const struct gm_attachment *attachment = batch->set[i];

	gm_cache_detach(&batch->fs->caches, attachment->holder.node, attachment->right.writable);
}

static int charge(const struct batch *batch, uint32_t i)
{
	batch->set[i]->uid = batch->op->uid;
	return gm_alloc_charge_hold(batch->op, alloc_of(batch, i));
}

static void refund(const struct batch *batch, uint32_t i)
{
	gm_alloc_refund_hold(alloc_of(batch, i), batch->set[i]->uid);
}

static int check(const struct batch *batch, uint32_t i)
{
	const struct gm_wire_wish *item = &batch->items[i];
	struct gm_alloc_stat stat;

	gm_alloc_stat(alloc_of(batch, i), &stat);
	if (stat.discarded || (item->generation && item->generation != stat.generation))
		return -ESTALE;
	if (item->flags & GM_WIRE_UNCHANGED && (item->version != stat.version || stat.writers))
		return -ESTALE;
	return 0;
}

static int attach_reader(const struct batch *batch, uint32_t i)
{
	int extents = gm_alloc_attach(batch->op, alloc_of(batch, i), batch->items[i].generation);

	batch->set[i]->extents = (uint32_t)MAX(extents, 0);
	return MIN(extents, 0);
}

static void detach_reader(const struct batch *batch, uint32_t i)
{
	gm_alloc_detach(alloc_of(batch, i), false);
}

/* A small file needs a whole granule once attached, which the hold has to allow for. */
static int isolate(const struct batch *batch, uint32_t i)
{
	allow_time_left(batch);
	return gm_alloc_isolate(batch->op, alloc_of(batch, i), batch->items[i].generation);
}

static int attach_readers_together(const struct batch *batch)
{
	struct gm_alloc **allocs = calloc(batch->count, sizeof(struct gm_alloc *));
	int err = allocs ? each(batch, isolate, NULL) : -ENOMEM;

	for (uint32_t i = 0; !err && i < batch->count; i++)
		allocs[i] = alloc_of(batch, i);
	allow_time_left(batch);
	if (!err)
		err = gm_alloc_hold(batch->op, allocs, NULL, batch->count);
	if (!err) {
		batch->op->wait_ms = 0;
		err = each(batch, attach_reader, detach_reader);
		for (uint32_t i = 0; i < batch->count; i++)
			gm_alloc_unhold(allocs[i]);
	}
	free(allocs);
	return err;
}

static int attach_all(const struct batch *batch)
{
	int err = each(batch, check, NULL);
	bool told = false;
	uint32_t done = 0;

	if (!err)
		err = batch->count > 1 ? attach_readers_together(batch) :
					 each(batch, attach_reader, detach_reader);
	if (err)
		return err;
	/* Swapping in may have taken long, and the files may have been written meanwhile. */
	err = each(batch, check, NULL);
	while (!err && done < batch->count) {
		if (batch->set[done]->right.writable) {
			if (!told)
				batch->checked(batch->op);
			told = true;
			err = gm_alloc_add_writer(batch->op, alloc_of(batch, done));
		}
		if (err)
			*batch->failed = done;
		else
			done++;
	}
	for (uint32_t i = 0; err && i < batch->count; i++)
		gm_alloc_detach(alloc_of(batch, i), i < done && batch->set[i]->right.writable);
	return err;
}

static int charge_and_attach(const struct batch *batch)
{
	int err = each(batch, charge, refund);

	if (err)
		return err;
	err = attach_all(batch);
	if (err)
		undo_each(batch, refund, batch->count);
	return err;
}

void gm_attach_announce(struct gm_fs *fs, const struct gm_attachment *attachment, enum gm_act act)
{
	struct gm_node *node = attachment->holder.node;

	gm_tree_lock(&fs->tree);
	gm_node_touch(&fs->tree, node,
		      GM_ACCESSED | (attachment->right.writable ? GM_MODIFIED : 0));
	if (attachment->right.writable)
		gm_watch_data_changed(&fs->tree.watches, node);
	/* Even a reader could change the program through the GPU. */
	if (gm_node_drop_setid(&fs->tree, node))
		gm_node_touch(&fs->tree, node, GM_CHANGED);
	gm_node_record_event(&fs->tree, act, node, attachment->pid);
	gm_tree_unlock(&fs->tree);
}

int gm_attach_acquire(struct gm_op *op, struct gm_fs *fs, struct gm_attachment *const *set,
		      const struct gm_wire_wish *items, uint32_t count,
		      void (*checked)(struct gm_op *op), uint32_t *failed)
{
	const struct batch batch = { op,     fs,	  set,	       items,  count,
				     failed, gm_now_ns(), op->wait_ms, checked };
	int err = each(&batch, find, lose);

	if (err)
		return err;
	op->priority = GM_PRIORITY_MOST;
	for (uint32_t i = 0; i < count; i++)
		op->priority = MIN(op->priority, gm_node_priority(set[i]->holder.node));
	err = each(&batch, flush_cache, leave_cache);
	if (!err) {
		err = charge_and_attach(&batch);
		if (err)
			undo_each(&batch, leave_cache, count);
	}
	if (err) {
		undo_each(&batch, lose, count);
		return err;
	}
	for (uint32_t i = 0; i < count; i++) {
		gm_attach_announce(fs, set[i], GM_ACT_ATTACH);
		gm_fs_invalidate(fs, set[i]->holder.node);
	}
	return 0;
}

void gm_attach_describe(const struct gm_attachment *attachment, struct gm_wire_reply *reply)
{
	struct gm_alloc_stat stat;

	gm_alloc_stat(attachment->holder.node->alloc, &stat);
	reply->handle = stat.handle;
	reply->generation = stat.generation;
	reply->version = stat.version;
	reply->size = stat.size;
	reply->start = stat.start;
}

int gm_attach_export(const struct gm_attachment *attachment, uint32_t first, uint32_t count,
		     struct gm_wire_reply *reply, int *fds)
{
	struct gm_alloc *alloc = attachment->holder.node->alloc;
	int err = 0;

	if (first > attachment->extents || count > GM_WIRE_MAX_FDS)
		return -EINVAL;
	gm_attach_describe(attachment, reply);
	reply->span = gm_alloc_span(alloc);
	reply->extents = attachment->extents;

	for (uint32_t i = 0; !err && i < count && first + i < attachment->extents; i++) {
		err = gm_alloc_export(alloc, first + i, &fds[i], &reply->sizes[i]);
		reply->count += !err;
	}
	/* Short of descriptors, a smaller batch still gets the client somewhere. */
	return reply->count ? 0 : err;
}

uint64_t gm_attach_release(struct gm_fs *fs, struct gm_attachment *attachment)
{
	struct gm_node *node = attachment->holder.node;
	uint64_t version;

	gm_attach_announce(fs, attachment, GM_ACT_DETACH);
	gm_alloc_refund_hold(node->alloc, attachment->uid);
	version = gm_alloc_detach(node->alloc, attachment->right.writable);
	gm_cache_detach(&fs->caches, node, attachment->right.writable);
	gm_fs_invalidate(fs, node);
	gm_attach_lose(fs, attachment);
	return version;
}

/* Restarts */

void gm_attach_save(struct gm_fs *fs, struct gm_attachment *attachment, uint32_t set,
		    uint32_t clear)
{
	gm_assert_held(&fs->tree.lock);
	attachment->saved.flags = (attachment->saved.flags & ~clear) | set;
	gm_batch_put(&fs->tree.batch, attachment->slot, GM_RECORD_ATTACHMENT, &attachment->saved,
		     sizeof(attachment->saved), 0);
}

int gm_attach_restore(struct gm_fs *fs, struct gm_attachment *attachment)
{
	const bool writable = attachment->right.writable;
	int err = gm_attach_find(fs, attachment);
	struct gm_node *node = attachment->holder.node;

	if (err)
		return err;
	attachment->extents =
		gm_alloc_restore_hold(node->alloc, writable ? GM_HOLD_WRITER : GM_HOLD_READER);
	return gm_alloc_restore_charge(node->alloc, attachment->uid) ?:
		       gm_cache_restore_attach(&fs->caches, node, writable);
}

uint64_t gm_attach_finish(struct gm_fs *fs, const struct gm_attachment *attachment)
{
	struct gm_attachment again = { .right = attachment->right, .pid = attachment->pid };
	struct gm_alloc_stat stat;

	if (gm_attach_find(fs, &again))
		return 0;
	if (!(attachment->saved.flags & GM_ATTACHMENT_LEASE))
		gm_attach_announce(fs, &again, GM_ACT_DETACH);
	if (!gm_cache_attach(&fs->caches, again.holder.node, false))
		gm_cache_detach(&fs->caches, again.holder.node, false);
	gm_fs_invalidate(fs, again.holder.node);
	gm_alloc_stat(again.holder.node->alloc, &stat);
	gm_tree_lock(&fs->tree);
	gm_holder_remove(&fs->tree, &again.holder);
	gm_tree_unlock(&fs->tree);
	return stat.version;
}
