// SPDX-License-Identifier: Apache-2.0
/* Making, releasing and ending leases. acquire.c maps them. */
#include "core/io/io.h"
#include "core/reclaim/leased.h"

struct gm_lessee *gm_lessee_new(struct gm_core *core, const struct gm_lessee_ops *ops, uid_t uid,
				pid_t pid)
{
	struct gm_lessee *lessee = malloc(sizeof(*lessee));

	if (lessee)
		*lessee = (struct gm_lessee){ .core = core, .ops = ops, .uid = uid, .pid = pid };
	return lessee;
}

void gm_lessee_free(struct gm_lessee *lessee)
{
	free(lessee);
}

/* The caller has the allocation's gate, so its size is not changing. */
static int lease_add(struct gm_lease *lease, struct gm_alloc *alloc, bool attached)
{
	struct gm_leased *file;

	if (alloc->discarded)
		return -ESTALE;
	file = gm_leased_get(alloc);
	if (!file)
		return -ENOMEM;
	lease->file = file;
	lease->used_ns = gm_now_ns();
	LIST_INSERT_HEAD(&file->leases, lease, of_file);
	LIST_INSERT_HEAD(&lease->lessee->leases, lease, of_lessee);
	gm_leased_put(file);
	if (!attached)
		return 0;
	if (!file->mapped) {
		file->turn_from = gm_now_ms();
		file->turn_arrival = ++alloc->device->core->arrivals;
	}
	lease->serial = 1;
	gm_lease_set_mapped(lease, true);
	gm_alloc_set_attaches(alloc, -1);
	gm_alloc_unref(alloc);
	gm_queue_nudge(lease->lessee->core);
	return 0;
}

static struct gm_lease *lease_alloc(struct gm_lessee *lessee, const struct gm_lease_terms *terms)
{
	struct gm_lease *lease = malloc(sizeof(*lease));

	if (lease)
		*lease = (struct gm_lease){ .lessee = lessee,
					    .cookie = terms->cookie,
					    .priority = terms->priority,
					    .writable = terms->writable };
	return lease;
}

int gm_lease_new(struct gm_op *op, struct gm_lessee *lessee, struct gm_alloc *alloc,
		 const struct gm_lease_terms *terms, struct gm_lease **result)
{
	struct gm_lease *lease = lease_alloc(lessee, terms);
	bool gated;
	int err;

	if (!lease)
		return -ENOMEM;
	gm_lock(lessee->core);
	/* Whoever has the gate of a file whose size is fixed already may be swapping it in. */
	gated = !gm_alloc_size_fixed(alloc);
	err = gated ? gm_gate_enter(op, lessee->core, &alloc->gate) : 0;
	if (!err) {
		err = lease_add(lease, alloc, terms->attached);
		if (gated)
			gm_gate_leave(lessee->core, &alloc->gate);
	}
	gm_unlock(lessee->core);
	if (err)
		free(lease);
	else
		*result = lease;
	return err;
}

int gm_lease_restore(struct gm_lessee *lessee, struct gm_alloc *alloc,
		     const struct gm_lease_terms *terms, uint64_t serial, struct gm_lease **lease)
{
	int err = 0;

	if (alloc)
		err = gm_lease_new(&(struct gm_op){ 0 }, lessee, alloc, terms, lease);
	else if (!(*lease = lease_alloc(lessee, terms)))
		err = -ENOMEM;
	if (err)
		return err;
	gm_lock(lessee->core);
	(*lease)->serial = serial;
	(*lease)->revoked = !alloc;
	if (!alloc)
		LIST_INSERT_HEAD(&lessee->leases, *lease, of_lessee);
	gm_unlock(lessee->core);
	return 0;
}

static void unmap(struct gm_lease *lease)
{
	if (lease->writable)
		gm_alloc_drop_writer(lease->file->alloc);
	gm_lease_set_mapped(lease, false);
}

static void leave_file(struct gm_lease *lease)
{
	struct gm_leased *file = lease->file;

	if (!file)
		return;
	if (file->offered == lease)
		file->offered = NULL;
	file->users++;
	LIST_REMOVE(lease, of_file);
	lease->file = NULL;
	gm_leased_put(file);
}

static void lease_end(struct gm_lease *lease, bool keep_attach)
{
	struct gm_core *core = lease->lessee->core;

	gm_lock(core);
	if (lease->mapped && keep_attach) {
		lease->file->alloc->refs++;
		gm_alloc_set_attaches(lease->file->alloc, 1);
		gm_lease_set_mapped(lease, false);
	} else if (lease->mapped) {
		unmap(lease);
	}
	leave_file(lease);
	LIST_REMOVE(lease, of_lessee);
	gm_unlock(core);
	free(lease);
}

void gm_lease_free(struct gm_lease *lease)
{
	lease_end(lease, false);
}

void gm_lease_make_firm(struct gm_lease *lease)
{
	lease_end(lease, true);
}

int gm_lease_release(struct gm_lease *lease, uint32_t serial, uint64_t *version)
{
	struct gm_core *core = lease->lessee->core;
	int err = 0;

	gm_lock(core);
	if (!lease->mapped) {
		err = -EBADF;
	} else if (serial != (uint32_t)lease->serial) {
		err = -EAGAIN;
	} else {
		unmap(lease);
		if (version)
			*version = lease->file->alloc->version;
		if (lease->revoked)
			leave_file(lease);
	}
	gm_unlock(core);
	return err;
}

void gm_lease_acknowledge(struct gm_lease *lease)
{
	gm_lock(lease->lessee->core);
	lease->acknowledged = lease->recalled_ns;
	gm_unlock(lease->lessee->core);
}

void gm_lease_revoke(struct gm_lease *lease)
{
	struct gm_core *core = lease->lessee->core;

	gm_lock(core);
	lease->revoked = true;
	lease->lessee->changes++;
	if (lease->mapped)
		gm_lease_recall(lease);
	else
		leave_file(lease);
	pthread_cond_broadcast(&core->room);
	gm_unlock(core);
}

/* A tail that the driver has no memory to trim is mapped too, and a block may get its region. */
static uint64_t span_of(const struct gm_alloc *alloc)
{
	const struct gm_piece *last = gm_piece_last(alloc);

	if (!last)
		return 0;
	return last->small ? MAX(GM_REGION_MAX, alloc->device->granule) : last->offset + last->size;
}

void gm_lease_stat(struct gm_lease *lease, struct gm_lease_stat *stat)
{
	uint64_t now_ns;

	gm_lock(lease->lessee->core);
	if (lease->mapped)
		gm_lease_sample(lease);
	now_ns = gm_now_ns();
	*stat = (struct gm_lease_stat){
		.state = gm_lease_state(lease),
		.serial = lease->serial,
		.span = lease->file ? span_of(lease->file->alloc) : 0,
		.idle_ms = lease->in_use ? 0 : (now_ns - lease->used_ns) / GM_NS_PER_MS,
		.recalled_ms =
			lease->recalled_ns ? (now_ns - lease->recalled_ns) / GM_NS_PER_MS : 0,
		.extents = lease->file && lease->mapped ? lease->file->alloc->count : 0,
		.priority = lease->priority,
		.mapped = lease->mapped,
		.recalled = lease->recalled_ns,
		.acknowledged = lease->acknowledged,
		.overdue = lease->overdue,
		.revoked = lease->revoked,
		.paused = lease->lessee->paused,
	};
	gm_unlock(lease->lessee->core);
}

void gm_alloc_set_priority(struct gm_alloc *alloc, int priority)
{
	struct gm_leased *file;
	struct gm_lease *lease;

	gm_lock(alloc->device->core);
	file = gm_leased_find(alloc);
	if (file)
		LIST_FOREACH(lease, &file->leases, of_file)
			lease->priority = priority;
	gm_unlock(alloc->device->core);
}
