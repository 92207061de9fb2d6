// SPDX-License-Identifier: Apache-2.0
/*
 * Making room on the GPU for a program that does not use gpumemfs: `gpumem evict --free`.
 *
 * Each round asks the driver what is free, finds by a dry run what the GPU's devices can give up,
 * lowers their caps by that much, and lets the ladder evict. The rounds go on until the driver
 * reports enough, since other programs may grow meanwhile, or still have freed memory mapped.
 */
#include "core/reclaim/leased.h"

#define ROUNDS_MOST 8
#define POLL_MS 5
#define STRIDE (1024 * (int64_t)GM_MIB) /* evicted between two checks for an interrupt */

/** struct share - one device's part. Its dry run's room is what it could give to the driver. */
struct share {
	struct gm_device *device;
	struct gm_reserve *reserve;
	struct gm_dry_run dry_run;
};

struct plan {
	struct gm_room *room;
	int64_t lacking, staging;
	struct gm_alloc **pins; /* those that might be cleared; at the end, those that must be */
	size_t pin_count;
	unsigned int count;
	struct share shares[]; /* the device that was named comes first */
};

static int64_t plan_gain(const struct plan *plan)
{
	int64_t gain = 0;

	for (unsigned int i = 0; i < plan->count; i++)
		gain += gm_dry_run_room(&plan->shares[i].dry_run);
	return gain;
}

static bool plan_suffices(const struct plan *plan)
{
	return plan_gain(plan) >= plan->lacking;
}

static struct share *share_of(struct plan *plan, const struct gm_device *device)
{
	struct share *share = plan->shares;

	while (share->device != device)
		share++;
	return share;
}

static void note_victim(struct gm_room *room, const struct gm_piece *piece)
{
	const struct gm_alloc *alloc = piece->alloc;
	uint32_t at = alloc->count > 1 ? 0 : room->victim_count;

	room->evicted_bytes += piece->granted;
	while (at < room->victim_count && room->victims[at].handle != alloc->handle)
		at++;
	if (at == GM_ROOM_VICTIMS)
		return;
	if (at == room->victim_count)
		room->victims[room->victim_count++] = (struct gm_victim){ .handle = alloc->handle };
	room->victims[at].bytes += piece->granted;
	room->victims[at].unpinned |= alloc->pin;
}

static bool take_piece(struct plan *plan, const struct gm_piece *piece)
{
	struct gm_dry_run *dry_run = &share_of(plan, piece->alloc->device)->dry_run;

	dry_run->staging = plan->staging;
	if (!gm_dry_run_evict_piece(dry_run, piece))
		return false;
	plan->staging = dry_run->staging;
	note_victim(plan->room, piece);
	return true;
}

/* What is free without swapping: spare memory, and what has been finalized. */
static void take_spare(struct share *share)
{
	const struct gm_alloc *alloc;
	const struct gm_piece *piece;
	struct gm_claim claim;

	gm_claim_init(&claim, NULL, share->device);
	gm_dry_run_begin(&share->dry_run, &claim);
	share->dry_run.whole -= gm_claim_room(&claim);
	share->dry_run.staging = INT64_MAX;
	TAILQ_FOREACH(alloc, &share->device->finalized, final_link)
		gm_for_each_piece(piece, alloc)
			if (piece->lru != GM_LRU_NONE && !alloc->leased)
				gm_dry_run_evict_piece(&share->dry_run, piece);
}

static void take_unpinned(struct plan *plan, struct gm_device *device)
{
	struct gm_victims victims;
	struct gm_piece *piece;

	gm_victims_begin(&victims, device);
	while (!plan_suffices(plan) && (piece = gm_victims_next(&victims)))
		if (!piece->alloc->finalized || piece->alloc->leased)
			take_piece(plan, piece);
}

static int take_leased(struct plan *plan, struct gm_device *device)
{
	struct gm_recall_plan recalls;
	const struct gm_piece *piece;
	struct gm_claim claim;
	int err;

	if (!device->tally.leased)
		return 0;
	gm_claim_init(&claim, NULL, device);
	err = gm_recall_plan_begin(&recalls, &claim, GM_URGE_SHED);
	while (!err && !plan_suffices(plan) && (piece = gm_recall_plan_next(&recalls, NULL)))
		take_piece(plan, piece);
	free(recalls.candidates);
	return err;
}

static int by_last_use(const void *left, const void *right)
{
	const struct gm_alloc *const *a = left, *const *b = right;

	if ((*a)->touched != (*b)->touched)
		return (*a)->touched > (*b)->touched ? 1 : -1;
	return ((*a)->generation > (*b)->generation) - ((*a)->generation < (*b)->generation);
}

/* List the allocations that only their own pin keeps resident, least recently used first. */
static int list_pins(struct plan *plan)
{
	struct gm_alloc *alloc;
	size_t most = 1;

	for (unsigned int i = 0; i < plan->count; i++)
		most += plan->shares[i].device->totals.files;
	free(plan->pins);
	plan->pins = calloc(most, sizeof(struct gm_alloc *));
	if (!plan->pins)
		return -ENOMEM;
	for (unsigned int i = 0; i < plan->count; i++)
		gm_for_each_alloc(alloc, plan->shares[i].device)
			if (alloc->pin && !alloc->holds && !alloc->mapped && !alloc->gate &&
			    plan->pin_count < most)
				plan->pins[plan->pin_count++] = alloc;
	qsort(plan->pins, plan->pin_count, sizeof(struct gm_alloc *), by_last_use);
	return 0;
}

static int take_pinned(struct plan *plan)
{
	size_t chosen = 0;
	int err = list_pins(plan);

	for (size_t i = 0; i < plan->pin_count && !plan_suffices(plan); i++) {
		const struct gm_piece *piece;
		bool helps = false;

		gm_for_each_piece(piece, plan->pins[i])
			if (gm_piece_resident(piece) && !plan_suffices(plan))
				helps |= take_piece(plan, piece);
		if (helps)
			plan->pins[chosen++] = plan->pins[i];
	}
	plan->pin_count = chosen;
	return err;
}

/* Choose the victims. This never drops the lock, so the plan still holds on return. */
static int plan_make(struct plan *plan)
{
	struct gm_room *room = plan->room;
	uint64_t evicted_bytes = room->evicted_bytes;
	uint32_t victim_count = room->victim_count;
	int err = 0;

	plan->lacking = (int64_t)(MIN(room->bytes, GM_BYTES_MAX) - room->free_bytes);
	plan->staging = gm_staging_room(plan->shares[0].device->core);
	plan->pin_count = 0;
	for (unsigned int i = 0; i < plan->count; i++)
		take_spare(&plan->shares[i]);
	for (unsigned int i = 0; i < plan->count; i++)
		take_unpinned(plan, plan->shares[i].device);
	for (unsigned int i = 0; i < plan->count && !err; i++)
		err = take_leased(plan, plan->shares[i].device);
	if (!err && room->unpin && !plan_suffices(plan))
		err = take_pinned(plan);
	if (!err && plan_suffices(plan)) {
		room->unpinned += (uint32_t)plan->pin_count;
		return 0;
	}
	room->possible_bytes = room->free_bytes + (uint64_t)plan_gain(plan);
	room->evicted_bytes = evicted_bytes;
	room->victim_count = victim_count;
	return err ? err : -ENOSPC;
}

static int shed_to(struct gm_op *op, struct share *share, int64_t target)
{
	struct gm_device *device = share->device;
	int64_t cap;

	do {
		if (op->cancelled)
			return -EINTR;
		cap = MAX(target, device->bytes - STRIDE);
		gm_reserve_set_cap(device, share->reserve, cap);
		gm_reclaim_shed_and_wait(op, device);
	} while (cap > target && device->bytes <= cap);
	return 0;
}

static int plan_follow(struct gm_op *op, struct plan *plan)
{
	int64_t lacking = plan->lacking;
	int err = 0;

	for (size_t i = 0; i < plan->pin_count; i++)
		gm_alloc_set_pins(plan->pins[i], false, 0);
	/* No device may grow into what another gives up. */
	for (unsigned int i = 0; i < plan->count; i++)
		gm_reserve_set_cap(plan->shares[i].device, plan->shares[i].reserve,
				   plan->shares[i].device->bytes);
	for (unsigned int i = 0; i < plan->count && lacking > 0 && !err; i++) {
		struct share *share = &plan->shares[i];
		int64_t bytes = MIN(gm_dry_run_room(&share->dry_run), lacking);

		bytes = (int64_t)gm_round_up((uint64_t)bytes, share->device->granule);
		lacking -= bytes;
		err = shed_to(op, share, MAX(0, share->reserve->cap - bytes));
	}
	return err;
}

/* Ask what is free, after closing the GPU if it is empty. A dry run estimates what that frees. */
static int measure(struct gm_op *op, struct gm_device *device, struct gm_room *room)
{
	struct gm_device *sibling;
	bool open = false;
	int err;

	if (!room->dry_run)
		gm_gpu_close_if_empty(op, device);
	err = gm_device_ask_free_unlocks(device, &room->free_bytes);
	gm_for_each_sibling(sibling, device)
		open |= sibling->open;
	if (!err && room->dry_run && open && gm_gpu_empty(device))
		room->free_bytes += (uint64_t)device->context_bytes;
	return err;
}

/* A file on its way to a lessee is neither a victim nor recallable, but is about to be. */
static bool has_lease_arriving(const struct plan *plan)
{
	struct gm_leased *file;

	for (unsigned int i = 0; i < plan->count; i++)
		gm_for_each_leased(file, plan->shares[i].device) if (file->alloc->loading ||
								     (file->preparing &&
								      !file->mapped)) return true;
	return false;
}

/* Return: whether a plan that fell short is worth making again. */
static bool await_arrivals(struct gm_op *op, const struct plan *plan, uint64_t until)
{
	struct gm_core *core = plan->shares[0].device->core;
	bool waited = false;

	while (has_lease_arriving(plan) && gm_now_ms() < until && !op->cancelled &&
	       !op->cannot_wait && !core->stopping) {
		gm_wait_ms_unlocks(core, &core->changed, POLL_MS);
		waited = true;
	}
	return waited;
}

static int make_room(struct gm_op *op, struct plan *plan)
{
	const uint64_t patience_ms = plan->shares[0].device->core->config.recall_ms;
	struct gm_room *room = plan->room;

	for (int round = 0;; round++) {
		int err = measure(op, plan->shares[0].device, room);

		room->possible_bytes = room->free_bytes;
		if (err || room->free_bytes >= room->bytes)
			return err;
		err = round < ROUNDS_MOST ? plan_make(plan) : -ENOSPC;
		if (err == -ENOSPC && round < ROUNDS_MOST &&
		    await_arrivals(op, plan, gm_now_ms() + patience_ms))
			continue;
		if (err || room->dry_run)
			return err;
		err = plan_follow(op, plan);
		if (err)
			return err;
	}
}

/* Keep the reserves for hold_ms. The devices share what is free beyond the request. */
static void hold_room(struct plan *plan)
{
	const struct gm_room *room = plan->room;
	int64_t surplus = (int64_t)((room->free_bytes - room->bytes) / plan->count);

	for (unsigned int i = 0; i < plan->count; i++) {
		struct share *share = &plan->shares[i];
		struct gm_reserve *reserve = share->reserve;

		if (!reserve)
			break;
		gm_reserve_set_cap(share->device, reserve, share->device->bytes + surplus);
		reserve->until = gm_now_ms() + MIN(room->hold_ms, UINT64_MAX / 2);
		share->reserve = NULL;
	}
}

static int plan_add(struct plan *plan, struct gm_device *device)
{
	struct share *share = &plan->shares[plan->count++];

	share->device = device;
	if (plan->room->dry_run)
		return 0;
	share->reserve =
		gm_reserve_new(device, plan->room->bytes, plan->room->owner, plan->room->owner_id);
	return share->reserve ? 0 : -ENOMEM;
}

int gm_device_make_room(struct gm_op *op, struct gm_device *device, struct gm_room *room)
{
	struct gm_core *core = device->core;
	struct gm_device *sibling;
	struct plan *plan;
	int err;

	plan = calloc(1, sizeof(*plan) + core->config.device_count * sizeof(plan->shares[0]));
	if (!plan)
		return -ENOMEM;
	plan->room = room;

	gm_lock(core);
	gm_op_park(op, core);
	gm_device_probe(op, device);
	err = plan_add(plan, device);
	gm_for_each_sibling(sibling, device)
		if (!err && sibling != device)
			err = plan_add(plan, sibling);
	if (!err)
		err = make_room(op, plan);
	if (err == -ENOSPC && gm_device_overdue_bytes(device))
		gm_op_refuse(op, device, GM_CAUSE_LEASE, room->bytes);
	if (!err && room->hold_ms)
		hold_room(plan);
	for (unsigned int i = 0; i < plan->count; i++)
		if (plan->shares[i].reserve)
			gm_reserve_end(plan->shares[i].device, plan->shares[i].reserve);
	gm_unlock(core);

	free(plan->pins);
	free(plan);
	return err;
}
