// SPDX-License-Identifier: Apache-2.0
/* Recalls that no request for room has caused: evicting, pausing and deleting. Turns do not count.
 */
#include "core/reclaim/leased.h"

#define POLL_MS 100

static int recall_and_wait(struct gm_op *op, struct gm_device *device, struct gm_leased *only,
			   bool pinned_too)
{
	bool waiting = true, mapped = false;

	gm_op_park(op, device->core);
	while (waiting) {
		struct gm_leased *file;

		gm_leases_refresh(device);
		waiting = mapped = false;
		gm_for_each_leased(file, device)
		{
			if (!(pinned_too ? file->mapped : gm_leased_recallable(file)) ||
			    !file->alloc->count || (only && file != only))
				continue;
			gm_leased_recall(file);
			waiting |= !file->overdue && !op->cannot_wait;
			mapped = true;
		}
		if (waiting && (op->cancelled || device->core->stopping))
			return -EINTR;
		if (waiting)
			gm_wait_ms_unlocks(device->core, &device->core->changed,
					   MIN(POLL_MS, device->core->config.recall_ms));
	}
	if (!mapped)
		return 0;
	gm_op_refuse(op, device, GM_CAUSE_LEASE, 0);
	if (only)
		gm_leases_blame(op, device, only->alloc);
	return -EBUSY;
}

/*
 * Recall @only, or with NULL all that the device could swap out, and wait until each is unmapped or
 * overdue. The caller bars them. Return: 0, -EBUSY or -EINTR.
 */
int gm_recall_all(struct gm_op *op, struct gm_device *device, struct gm_leased *only)
{
	return recall_and_wait(op, device, only, false);
}

/* The same for a restart through staging, which swaps out pinned files too. */
int gm_recall_for_restart(struct gm_op *op, struct gm_device *device)
{
	return recall_and_wait(op, device, NULL, true);
}

static void expel(struct gm_lease *lease)
{
	if (!lease->file)
		return;
	lease->file->expelled = true;
	gm_lease_recall(lease);
	if (!lease->mapped)
		pthread_cond_broadcast(&lease->lessee->core->tick);
}

void gm_lessee_demote(struct gm_lessee *lessee)
{
	gm_lock(lessee->core);
	if (!lessee->demoted) {
		lessee->demoted = true;
		gm_queue_reorder(lessee->core, lessee);
	}
	gm_unlock(lessee->core);
}

void gm_lease_expel(struct gm_lease *lease)
{
	gm_lessee_demote(lease->lessee);
	gm_lock(lease->lessee->core);
	expel(lease);
	gm_unlock(lease->lessee->core);
}

void gm_lessee_pause(struct gm_lessee *lessee, bool paused)
{
	struct gm_lease *lease;

	gm_lock(lessee->core);
	lessee->paused = paused;
	lessee->changes++;
	LIST_FOREACH(lease, &lessee->leases, of_lessee)
		if (paused)
			expel(lease);
	pthread_cond_broadcast(&lessee->core->room);
	gm_unlock(lessee->core);
}
