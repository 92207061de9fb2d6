// SPDX-License-Identifier: Apache-2.0
/* Requests about where data lives: pin, hold, prefetch and evict. */
#include "core/reclaim/leased.h"

/** struct survey - what a set of allocations on one device needs in order to be resident. */
struct survey {
	uint64_t extent_bytes, block_bytes; /* swapped out */
	int64_t unpinned_bytes, leased_bytes;
	bool moving;
};

static struct survey set_survey(struct gm_alloc *const *set, size_t count)
{
	struct survey survey = { 0 };
	struct gm_piece *piece;

	for (size_t i = 0; i < count; i++) {
		gm_for_each_piece(piece, set[i]) {
			if (!gm_piece_resident(piece))
				*(piece->small ? &survey.block_bytes : &survey.extent_bytes) +=
					piece->size;
			if (!gm_alloc_pinned(set[i]))
				survey.unpinned_bytes += piece->granted;
			else if (!gm_alloc_firm(set[i]))
				survey.leased_bytes += piece->granted;
			survey.moving |= piece->motion != GM_STILL;
		}
	}
	return survey;
}

struct set {
	struct gm_alloc *const *allocs;
	size_t count;
};

/* The dry run. A piece that comes in leaves a clean copy, which staging can drop for a victim. */
static bool set_fits(struct gm_dry_run *dry_run, const void *context)
{
	const struct set *set = context;
	struct gm_piece *piece;

	for (size_t i = 0; i < set->count; i++) {
		gm_for_each_piece(piece, set->allocs[i]) {
			if (gm_piece_resident(piece))
				continue;
			if (!gm_dry_run_take(dry_run, piece->size, piece->small))
				return false;
			dry_run->staging += piece->stage->size;
		}
	}
	return true;
}

static bool set_would_fit(struct gm_claim *claim, struct gm_alloc *const *set, size_t count)
{
	struct gm_dry_run dry_run;

	gm_dry_run_begin(&dry_run, claim);
	return set_fits(&dry_run, &(struct set){ set, count });
}

/* @extent_bytes is what the set still needs in extents. */
static int load_piece(struct gm_claim *claim, struct gm_piece *piece, uint64_t *extent_bytes)
{
	struct gm_place place;
	int err;

	if (claim->op->cancelled)
		return -EINTR;
	if (claim->progress)
		claim->progress(claim);
	piece->fetched = true;
	if (piece->small) {
		gm_claim_set(claim, (int64_t)(*extent_bytes + claim->device->granule));
		err = gm_claim_block(claim, piece->size, &place);
	} else {
		gm_claim_set(claim, (int64_t)*extent_bytes);
		*extent_bytes -= piece->size;
		err = gm_claim_extent(claim, piece->size, piece->size, &place);
	}
	return err ? err : gm_move_start(claim->op, &claim->in, piece, &place);
}

/*
 * In a cycle, the room that is free before a swap-in is what the last eviction took in excess, for
 * want of a smaller extent. Bring the end of a piece into that room, as an extent of its own, so
 * that the rest is of the size that has to leave when this file's turn comes again.
 */
static int load_excess(struct gm_claim *claim, struct gm_alloc *const *set, size_t count,
		       uint64_t *extent_bytes)
{
	int64_t excess = gm_round_down(gm_reclaim_whole(claim), claim->device->granule);
	struct gm_piece *piece = NULL;
	struct gm_place place;
	int err;

	for (size_t i = 0; i < count && !piece && claim->gated; i++)
		piece = gm_victim_to_split(set[i], excess, (int64_t)*extent_bytes);
	if (!piece)
		return 0;
	gm_claim_set(claim, (int64_t)*extent_bytes);
	*extent_bytes -= (uint64_t)excess;
	err = gm_claim_extent(claim, (uint64_t)excess, (uint64_t)excess, &place);
	if (!err)
		err = gm_move_end_in(claim->op, piece, &place);
	if (!err)
		gm_piece_at(piece->alloc, piece->offset + piece->size)->fetched = true;
	return err;
}

/* Claim room for @lacking bytes of the set, and do the dry run. Follow with gm_exchange_close(). */
static int set_claim(struct gm_claim *claim, struct gm_alloc *const *set, size_t count,
		     uint64_t lacking)
{
	int err;

	gm_op_park(claim->op, claim->device->core);
	err = gm_claim_gate(claim, gm_round_up(lacking, claim->device->granule));
	if (err)
		return err;
	gm_exchange_begin(claim, 0);
	/* Mark them only once claimed for, or two sets could each keep half the room. */
	for (size_t i = 0; i < count; i++)
		gm_alloc_set_loading(set[i], true);
	/* Nothing new can be evicted from them now, but moves under way have to end. */
	for (size_t i = 0; i < count; i++)
		gm_pieces_await(claim->op, set[i], 0);
	err = gm_recall_for(claim, GM_URGE_NEED, set_fits, &(struct set){ set, count });
	if (err)
		return err;
	while (!set_would_fit(claim, set, count))
		if (!gm_reclaim_await_others(claim))
			return -ENOSPC;
	return 0;
}

static int swap_in(struct gm_claim *claim, struct gm_alloc *const *set, size_t count)
{
	struct survey survey = set_survey(set, count);
	struct gm_piece *piece;
	int err = load_excess(claim, set, count, &survey.extent_bytes);

	for (size_t i = 0; i < count; i++)
		gm_for_each_piece(piece, set[i])
			if (!err && !gm_piece_resident(piece))
				err = load_piece(claim, piece, &survey.extent_bytes);
	return err;
}

/* Refuse a set whose turn has not come, or that no eviction could make room for. */
static int set_admit(struct gm_claim *claim, struct gm_alloc *const *set, size_t count, bool to_pin)
{
	const struct gm_device *device = claim->device;
	struct survey survey = set_survey(set, count);
	int64_t unpinned = survey.unpinned_bytes;
	int64_t held = gm_device_firm_bytes(device) + survey.leased_bytes + unpinned;

	claim->asked = (uint64_t)unpinned;
	if (device->lost)
		return -EIO;
	for (size_t i = 0; i < count; i++)
		if (gm_alloc_damaged(set[i]))
			return -EIO;
	if (gm_queue_admit(claim, 0, to_pin))
		return -ENOSPC;
	/* A lease that was recalled to get under the cap must not come straight back. */
	if (claim->lessee && unpinned && !survey.extent_bytes && gm_staging_room(device->core) &&
	    device->tally.pinned + unpinned > gm_device_cap(device))
		return -ENOSPC;
	return to_pin && unpinned && held > device->limit ? -ENOSPC : 0;
}

/*
 * Make a set of allocations on the claim's device resident, with their gates held. They stay marked
 * as loading, and so safe from eviction, until the attempt ends.
 */
int gm_set_load(struct gm_claim *claim, struct gm_alloc *const *set, size_t count, bool to_pin)
{
	struct survey survey = set_survey(set, count);
	uint64_t lacking = survey.extent_bytes + survey.block_bytes;
	int err = set_admit(claim, set, count, to_pin);

	if (lacking)
		claim->asked = lacking;
	if (err)
		return err;
	if (!lacking && !survey.moving) {
		for (size_t i = 0; i < count; i++)
			gm_alloc_set_loading(set[i], true);
	} else {
		err = set_claim(claim, set, count, lacking);
		err = gm_exchange_close(claim, err ? err : swap_in(claim, set, count));
	}
	if (!err)
		gm_policy_use(set, count, !to_pin);
	return err;
}

/* Return what gm_set_load() would, as far as a dry run can tell. Nothing is moved or kept. */
static int set_check(struct gm_claim *claim, struct gm_alloc *const *set, size_t count, bool to_pin)
{
	struct survey survey = set_survey(set, count);
	uint64_t lacking = survey.extent_bytes + survey.block_bytes;
	int err = set_admit(claim, set, count, to_pin);

	/* The first device is loaded first, so its own dry run comes in time. */
	if (err || !lacking || claim->device == claim->set[0]->device)
		return err;
	claim->asked = lacking;
	err = set_claim(claim, set, count, lacking);
	for (size_t i = 0; i < count; i++)
		gm_alloc_set_loading(set[i], false);
	/* Closing with an error tells the queue that the claim has not got its memory. */
	gm_exchange_close(claim, -ECANCELED);
	return err;
}

enum purpose {
	PREFETCH,
	PIN,
	HOLD,
};

/** struct load - a request to bring allocations onto their devices. */
struct load {
	enum purpose purpose;
	struct gm_alloc *const *given; /* as the caller listed them */
	const uint64_t *generations;
	size_t given_count;
	bool had_name; /* a pin's file was not deleted when the request came */
};

/* Deleting a file unpins it, and so also undoes a pin that is still under way. */
static bool pin_undone(const struct load *load)
{
	return load->had_name && load->given[0]->deleted;
}

static int each_device(struct gm_claim *claim, bool to_pin,
		       int (*act)(struct gm_claim *, struct gm_alloc *const *, size_t, bool))
{
	int err = 0;

	for (size_t i = 0, end; i < claim->count && !err; i = end) {
		struct gm_device *device = claim->set[i]->device;

		for (end = i + 1; end < claim->count && claim->set[end]->device == device;)
			end++;
		claim->device = device;
		err = act(claim, (claim->order ?: claim->set) + i, end - i, to_pin);
	}
	return err;
}

/* gm_set_load() for the claim's whole set, on whatever devices. */
int gm_set_load_all(struct gm_claim *claim, bool to_pin)
{
	int err = 0;

	/* Evict nothing on one device for a set that another will refuse. */
	if (claim->set[0]->device != claim->set[claim->count - 1]->device)
		err = each_device(claim, to_pin, set_check);
	return err ?: each_device(claim, to_pin, gm_set_load);
}

static ssize_t try_load(struct gm_claim *claim, struct gm_alloc *first, const void *request)
{
	const struct load *load = request;
	int err = 0;

	(void)first;
	if (pin_undone(load))
		return 0;
	for (size_t i = 0; i < load->given_count && !err; i++)
		err = gm_alloc_check(load->given[i], load->generations ? load->generations[i] : 0);
	if (!err)
		err = gm_set_load_all(claim, load->purpose != PREFETCH);
	if (err)
		gm_set_unload(claim->op, claim->set, claim->count);
	for (size_t i = 0; i < load->given_count && !err; i++) {
		struct gm_alloc *alloc = load->given[i];

		if (load->purpose == PIN && !pin_undone(load)) {
			gm_account_pin(alloc, claim->op->uid);
			gm_alloc_set_pins(alloc, true, alloc->holds);
		} else if (load->purpose == HOLD) {
			gm_alloc_set_pins(alloc, alloc->pin, alloc->holds + 1);
			alloc->refs++;
		}
	}
	return err;
}

static int load_one(struct gm_op *op, struct gm_alloc *alloc, enum purpose purpose)
{
	struct load load = { purpose, &alloc, NULL, 1, false };
	int err;

	gm_lock(alloc->device->core);
	load.had_name = purpose == PIN && !alloc->deleted;
	err = (int)gm_claim_run(op, &alloc, 1, try_load, &load);
	gm_unlock(alloc->device->core);
	return err;
}

int gm_alloc_pin(struct gm_op *op, struct gm_alloc *alloc)
{
	int err = gm_alloc_charge_hold(op, alloc);

	if (err)
		return err;
	err = load_one(op, alloc, PIN);
	gm_alloc_refund_hold(alloc, op->uid);
	return err;
}

int gm_alloc_prefetch(struct gm_op *op, struct gm_alloc *alloc)
{
	return load_one(op, alloc, PREFETCH);
}

static int by_handle(const void *left, const void *right)
{
	const struct gm_alloc *const *a = left, *const *b = right;

	return ((*a)->handle > (*b)->handle) - ((*a)->handle < (*b)->handle);
}

/* Sort by handle, and so by device, and drop repeats. Return how many are left. */
size_t gm_set_sort(struct gm_alloc **set, size_t count)
{
	size_t kept = 0;

	qsort(set, count, sizeof(struct gm_alloc *), by_handle);
	for (size_t i = 0; i < count; i++)
		if (!i || set[i] != set[kept - 1])
			set[kept++] = set[i];
	return kept;
}

int gm_alloc_hold(struct gm_op *op, struct gm_alloc *const *set, const uint64_t *generations,
		  size_t count)
{
	struct load load = { HOLD, set, generations, count, false };
	struct gm_alloc **sorted;
	int err;

	if (!count)
		return 0;
	sorted = calloc(count, sizeof(struct gm_alloc *));
	if (!sorted)
		return -ENOMEM;
	memcpy(sorted, set, count * sizeof(struct gm_alloc *));
	count = gm_set_sort(sorted, count);
	gm_lock(set[0]->device->core);
	err = (int)gm_claim_run(op, sorted, count, try_load, &load);
	gm_unlock(set[0]->device->core);
	free(sorted);
	return err;
}

void gm_alloc_unpin(struct gm_alloc *alloc)
{
	gm_lock(alloc->device->core);
	gm_alloc_set_pins(alloc, false, alloc->holds);
	gm_unlock(alloc->device->core);
}

void gm_alloc_unhold(struct gm_alloc *alloc)
{
	struct gm_core *core = alloc->device->core;

	gm_lock(core);
	gm_alloc_set_pins(alloc, alloc->pin, alloc->holds - 1);
	gm_alloc_unref(alloc);
	gm_unlock(core);
}

/*
 * Swap out whatever @next names, until it names nothing. This takes no device gate, so it runs
 * beside a swap-in. What has left goes back to the driver while the rest is being copied.
 */
static int evict_each(struct gm_op *op, struct gm_piece *(*next)(void *), void *context)
{
	struct gm_moves moves;
	struct gm_piece *piece;
	int err = 0, late;

	gm_moves_init(&moves);
	while (err >= 0 && (piece = next(context))) {
		if (op->cancelled)
			err = -EINTR;
		else if (gm_moves_full(&moves) || (piece->motion != GM_STILL && moves.count))
			err = gm_spare_step(op, piece->alloc->device, UINT64_MAX) ?:
				      gm_moves_step(op, &moves, true);
		else if (piece->motion != GM_STILL)
			gm_op_sleep(op, piece->alloc->device->core);
		else
			err = gm_move_start(op, &moves, piece, NULL);
	}
	late = gm_moves_drain(op, &moves);
	return err < 0 ? err : late;
}

struct walk {
	struct gm_alloc *alloc;
	uint32_t at;
};

static struct gm_piece *next_resident(void *context)
{
	struct walk *walk = context;

	for (; walk->at < walk->alloc->count; walk->at++) {
		struct gm_piece *piece = walk->alloc->pieces[walk->at];

		if (gm_piece_resident(piece) && piece->motion != GM_LEAVING)
			return piece;
	}
	return NULL;
}

/* Return the staging that eviction would take, or 0 if it is all swapped out. */
static int64_t eviction_cost(const struct gm_alloc *alloc)
{
	struct gm_piece *piece;
	int64_t cost = 0;

	gm_for_each_piece(piece, alloc)
		if (gm_piece_resident(piece))
			cost += gm_piece_stage_size(piece);
	return cost;
}

/* With its gate. */
int gm_alloc_swap_out(struct gm_op *op, struct gm_alloc *alloc)
{
	struct gm_piece *piece;
	int err = 0;

	if (gm_alloc_firm(alloc) || (alloc->mapped && alloc->count))
		return -EBUSY;
	/* Look again afterwards: another thread's eviction of one of its pieces may have failed. */
	while (!err) {
		int64_t cost;

		gm_pieces_await(op, alloc, 0);
		cost = eviction_cost(alloc);
		if (!cost)
			break;
		if (alloc->device->lost)
			return -EIO;
		if (cost > gm_staging_room(alloc->device->core))
			return -ENOSPC;
		/* Clean pieces first, before staging drops their copies for the rest. */
		gm_for_each_piece(piece, alloc)
			if (gm_piece_resident(piece) && piece->stage)
				gm_move_now(op, piece, NULL);
		err = evict_each(op, next_resident, &(struct walk){ .alloc = alloc });
	}
	return err;
}

/* Nobody is recalled for an eviction that staging has no room for. */
static int recall_to_evict(struct gm_op *op, struct gm_leased *file)
{
	struct gm_alloc *alloc = file->alloc;

	if (!gm_leased_recallable(file))
		return 0;
	if (eviction_cost(alloc) > gm_staging_room(alloc->device->core))
		return -ENOSPC;
	return gm_recall_all(op, alloc->device, file);
}

int gm_alloc_evict(struct gm_op *op, struct gm_alloc *alloc)
{
	struct gm_core *core = alloc->device->core;
	struct gm_leased *file;
	int err;

	gm_lock(core);
	file = alloc->leased ? gm_leased_get(alloc) : NULL;
	if (file)
		file->bars++;
	/* A request that has the gate may be about to map it, so look only with the gate. */
	err = gm_gate_enter(op, core, &alloc->gate);
	if (!err && file && file->mapped) {
		gm_gate_leave(core, &alloc->gate);
		err = recall_to_evict(op, file) ?: gm_gate_enter(op, core, &alloc->gate);
	}
	if (!err) {
		err = gm_alloc_swap_out(op, alloc);
		gm_gate_leave(core, &alloc->gate);
	}
	if (err == -ENOSPC)
		gm_op_refuse(op, alloc->device, GM_CAUSE_STAGING, (uint64_t)eviction_cost(alloc));
	pthread_cond_broadcast(&core->room);
	if (!err)
		err = gm_device_give_back(op, alloc->device,
					  alloc->count && alloc->pieces[0]->small);
	if (file) {
		file->bars--;
		gm_leased_put(file);
		gm_queue_nudge(core);
	}
	gm_unlock(core);
	return err;
}

struct quota {
	struct gm_device *device;
	int64_t bytes; /* the most to evict, or a busy writer would keep it going for ever */
	struct gm_piece *last;
};

static struct gm_piece *next_victim(void *context)
{
	struct quota *quota = context;
	struct gm_piece *piece = quota->bytes > 0 ? gm_victim_pick(quota->device) : NULL;

	if (piece && piece != quota->last)
		quota->bytes -= piece->granted;
	quota->last = piece;
	return piece;
}

int gm_device_evict(struct gm_op *op, struct gm_device *device)
{
	int err = -EIO, unanswered = 0;

	gm_lock(device->core);
	gm_op_park(op, device->core);
	device->bars++;
	if (!device->lost && gm_staging_room(device->core))
		unanswered = gm_recall_all(op, device, NULL);
	if (!device->lost)
		err = evict_each(op, next_victim,
				 &(struct quota){ device, 2 * device->tally.used, NULL });
	/* A full disk stops it part of the way, and what has left by then is to be free too. */
	if (!err || err == -ENOSPC)
		err = gm_device_give_back(op, device, true) ?: err;
	device->bars--;
	gm_queue_nudge(device->core);
	gm_unlock(device->core);
	return err ?: unanswered;
}
