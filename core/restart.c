// SPDX-License-Identifier: Apache-2.0
/* Handing a core over: pausing the old one, and giving the new one its owners and holds. */
#include <string.h>
#include <unistd.h>

#include "core/mem/records.h"
#include "core/reclaim/leased.h"
#include "core/restore.h"

bool gm_core_had_gpu(const struct gm_journal *journal, const char *name)
{
	struct gm_record_device record;

	for (size_t i = 0; i < gm_journal_count(journal, GM_RECORD_DEVICE); i++) {
		gm_journal_read(journal, GM_RECORD_DEVICE, i, &record, sizeof(record));
		if (!strncmp(record.gpu, name, sizeof(record.gpu)))
			return true;
	}
	return false;
}

struct gm_alloc *gm_alloc_claim(struct gm_core *core, uint64_t handle, void *owner)
{
	struct gm_alloc *alloc = *gm_restored_bucket(&core->leftovers, handle);

	if (!alloc)
		return NULL;
	gm_lock(core);
	alloc->owner = owner;
	alloc->refs++;
	gm_unlock(core);
	return alloc;
}

uint32_t gm_alloc_restore_hold(struct gm_alloc *alloc, enum gm_hold_kind kind)
{
	struct gm_piece *piece;
	uint32_t count;

	gm_lock(alloc->device->core);
	gm_pieces_begin(alloc);
	alloc->attaches += kind != GM_HOLD_FOR_SET;
	alloc->writers += kind == GM_HOLD_WRITER;
	gm_for_each_piece(piece, alloc) {
		if (kind != GM_HOLD_WRITER || !gm_piece_resident(piece))
			continue;
		gm_piece_drop_clean(piece);
		piece->valid = piece->size;
	}
	gm_pieces_end(alloc);
	gm_alloc_set_pins(alloc, alloc->pin, alloc->holds + 1);
	alloc->displaced = !gm_alloc_resident(alloc);
	alloc->device->core->displaced |= alloc->displaced;
	alloc->refs++;
	gm_alloc_changed(alloc);
	count = alloc->count;
	gm_unlock(alloc->device->core);
	return count;
}

void gm_core_claim_reserves(struct gm_core *core, uint64_t owner_id, const void *owner)
{
	struct gm_reserve *reserve;
	struct gm_device *device;

	gm_lock(core);
	gm_for_each_device(device, core)
		LIST_FOREACH(reserve, &device->reserves, link)
			if (reserve->owner_id == owner_id)
				reserve->owner = owner;
	gm_unlock(core);
}

void gm_core_restored(struct gm_core *core, struct gm_restored *restored)
{
	*restored = core->restored;
}

/* These come first, since the slots that are their keys may be given out again. */
static void drop_leftovers(struct gm_core *core)
{
	struct gm_leftovers *left = &core->leftovers;

	for (size_t i = 0; i < left->count; i++) {
		if (left->kept[i].fd < 0)
			continue;
		core->lasting.drop(core->lasting.context, left->kept[i].key);
		close(left->kept[i].fd);
	}
	left->count = 0;
}

/* Drop the references that restoring took, and the reserves of owners who have gone. */
static void free_unclaimed(struct gm_core *core)
{
	struct gm_reserve *reserve, *after;
	struct gm_leftovers *left = &core->leftovers;
	struct gm_device *device;

	for (size_t i = 0; i < left->buckets; i++) {
		if (left->allocs[i])
			gm_alloc_unref(left->allocs[i]);
		if (core->saving.count)
			gm_save_flush(core);
	}
	free(left->allocs);
	left->allocs = NULL;
	gm_for_each_device(device, core) {
		for (reserve = LIST_FIRST(&device->reserves); reserve; reserve = after) {
			after = LIST_NEXT(reserve, link);
			if (reserve->owner_id && !reserve->owner)
				gm_reserve_end(device, reserve);
		}
		gm_reserves_expire(device, gm_now_ms());
	}
}

/* Swap in what is pinned or held but went through staging. What no longer fits loses its pin. */
static void bring_back_unlocks(struct gm_core *core)
{
	struct gm_alloc *alloc = core->displaced ? gm_alloc_after(core, 0) : NULL;

	core->displaced = false;
	while (alloc) {
		uint64_t handle = alloc->handle;

		if (!alloc->displaced) {
			alloc = gm_alloc_following(alloc);
			continue;
		}
		alloc->refs++;
		gm_unlock(core);
		gm_alloc_prefetch(&(struct gm_op){ .own_wait = true }, alloc);
		gm_lock(core);
		alloc->displaced = !gm_alloc_resident(alloc);
		if (alloc->displaced)
			gm_alloc_set_pins(alloc, false, alloc->holds);
		gm_alloc_unref(alloc);
		alloc = gm_alloc_after(core, handle);
	}
}

static void go_on_unlocks(struct gm_core *core)
{
	core->resting = false;
	pthread_cond_broadcast(&core->changed);
	bring_back_unlocks(core);
}

void gm_core_resume(struct gm_core *core)
{
	drop_leftovers(core);
	gm_lock(core);
	core->on_trial = false;
	if (core->restoring) {
		if (core->slide.to)
			gm_save_slide_unlocks(core, core->slide.to, core->slide.from);
		free_unclaimed(core);
		core->restoring = false;
	}
	go_on_unlocks(core);
	gm_unlock(core);
}

/* Finish every upload, and try the failed ones again. */
static int settle_writes(struct gm_op *op, struct gm_device *device)
{
	struct gm_alloc *alloc;
	int step = 0;

	while (gm_frontier_step(op, device, device->issued))
		;
	if (!device->totals.copy_failures || device->lost)
		return 0;
	for (uint64_t handle = 0; step >= 0 && (alloc = gm_device_alloc_after(device, handle));) {
		handle = alloc->handle;
		alloc->refs++;
		for (uint32_t i = 0; step >= 0 && i < alloc->count; i += !step)
			step = gm_writes_step(op, LIST_FIRST(&alloc->pieces[i]->writes));
		gm_alloc_unref(alloc);
	}
	return step < 0 && !device->lost ? -EIO : 0;
}

static int check_staging(struct gm_core *core)
{
	const struct gm_piece *piece;
	int64_t bytes = 0;

	for (struct gm_alloc *alloc = gm_alloc_after(core, 0); alloc;
	     alloc = gm_alloc_following(alloc)) {
		if (alloc->attaches)
			return -EBUSY;
		gm_for_each_piece(piece, alloc)
			if (gm_piece_resident(piece) && !alloc->device->lost)
				bytes += gm_piece_stage_size(piece);
	}
	return bytes > gm_staging_room(core) ? -ENOSPC : 0;
}

/* A step that starts swapping a piece out, pinned or not. Unless @all, only if it is clean. */
static int swap_out_step(struct gm_op *op, struct gm_moves *moves, struct gm_piece *piece, bool all)
{
	if (gm_moves_full(moves) || (piece->motion != GM_STILL && moves->count))
		return gm_moves_step(op, moves, true);
	if (piece->motion == GM_STILL)
		return gm_piece_resident(piece) && (all || piece->stage) ?
			       gm_move_start(op, moves, piece, NULL) :
			       0;
	gm_op_sleep(op, piece->alloc->device->core);
	return 1;
}

static int swap_out(struct gm_op *op, struct gm_device *device, bool all)
{
	struct gm_alloc *alloc;
	struct gm_moves moves;
	int step = 0, late;

	gm_moves_init(&moves);
	for (uint64_t handle = 0; step >= 0 && (alloc = gm_device_alloc_after(device, handle));) {
		handle = alloc->handle;
		alloc->refs++;
		alloc->displaced = gm_alloc_pinned(alloc);
		device->core->displaced |= alloc->displaced;
		for (uint32_t i = 0; step >= 0 && i < alloc->count; i += !step)
			step = swap_out_step(op, &moves, alloc->pieces[i], all);
		gm_alloc_unref(alloc);
	}
	late = gm_moves_drain(op, &moves);
	return step < 0 ? step : late;
}

static int stage_everything(struct gm_op *op, struct gm_core *core)
{
	struct gm_device *device;
	int err;

	gm_for_each_device(device, core)
		while (device->tally.moving)
			gm_op_sleep(op, core);
	err = check_staging(core);
	gm_for_each_device(device, core)
		if (!err && gm_recall_for_restart(op, device))
			err = -ETIMEDOUT;
	/* A client may have made its lease firm in place of releasing it. */
	err = err ?: check_staging(core);
	/* Clean pieces first, before staging drops their copies for the rest. */
	for (int all = 0; all < 2; all++)
		gm_for_each_device(device, core)
			if (!err && !device->lost)
				err = swap_out(op, device, all);
	return err;
}

int gm_core_pause(struct gm_op *op, struct gm_core *core)
{
	struct gm_device *device;
	int err = 0;

	gm_lock(core);
	core->resting = true;
	while (core->attempts || gm_background_busy(core))
		gm_op_sleep(op, core);
	gm_for_each_device(device, core)
		err = err ?: settle_writes(op, device);
	if (!err && core->lasting.memory_dies)
		err = stage_everything(op, core);
	if (err)
		go_on_unlocks(core);
	gm_unlock(core);
	return err;
}
