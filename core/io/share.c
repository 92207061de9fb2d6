// SPDX-License-Identifier: Apache-2.0
/*
 * Attaching: readying an allocation for another process to map.
 *
 * That process sees whole extents, so they must be the allocation's alone and hold nothing but its
 * bytes and zeros. It can keep them for ever, so they are never used for another.
 */
#include "core/mem/mem.h"

static void set_attaches(struct gm_alloc *alloc, int change, bool writable)
{
	gm_pieces_begin(alloc);
	alloc->attaches += (uint32_t)change;
	gm_pieces_end(alloc);
	gm_alloc_set_pins(alloc, alloc->pin, alloc->holds + (uint32_t)change);
	alloc->touched = gm_now_ms();
	if (writable) {
		alloc->writers += (uint32_t)change;
		alloc->version++;
	}
}

/* A tail that the driver gives no room to trim is exported as zeros. */
static int trim(struct gm_op *op, struct gm_alloc *alloc)
{
	int step = 1;

	while (alloc->count) {
		struct gm_piece *last = gm_piece_last(alloc);

		gm_pieces_await(op, alloc, 0);
		if (!last->has_tail || step == -ENOSPC)
			break;
		step = gm_piece_trim(op, last);
		if (step < 0 && step != -ENOSPC)
			return step;
	}
	return 0;
}

/* The zeros are not counted as written, which leaves a clean copy clean. */
static int zero_rest(struct gm_op *op, struct gm_piece *piece)
{
	struct gm_copy *copy;
	int err = gm_writes_settle(op, piece);

	if (err || piece->zeroed || piece->valid == piece->size)
		return err;
	copy = gm_copy_new_write(piece, piece->valid, piece->size);
	if (!copy)
		return -ENOMEM;
	copy->transfer.kind = GM_ZERO;
	gm_copy_submit(copy);
	err = gm_copy_finish(op, copy);
	piece->zeroed = !err;
	return err;
}

static void hand_over(struct gm_alloc *alloc, bool writable)
{
	struct gm_piece *piece;

	gm_for_each_piece(piece, alloc) {
		piece->place.extent->doomed = true;
		if (writable) {
			gm_piece_drop_clean(piece);
			piece->valid = piece->size;
		}
	}
	alloc->exported = true;
	alloc->refs++;
	set_attaches(alloc, 1, writable);
}

static int try_attach(struct gm_claim *claim, struct gm_alloc *alloc, uint64_t generation,
		      bool writable)
{
	struct gm_piece *piece;
	int err = gm_alloc_check(alloc, generation);

	if (!err)
		err = gm_alloc_leave_region(claim, alloc);
	if (!err)
		err = gm_set_load(claim, &alloc, 1, true);
	if (!err)
		err = trim(claim->op, alloc);
	if (err)
		return err;
	/* Counted as attached, its pieces stay where they are while they are zeroed. */
	set_attaches(alloc, 1, false);
	gm_for_each_piece(piece, alloc)
		if (!err)
			err = zero_rest(claim->op, piece);
	if (!err)
		hand_over(alloc, writable);
	set_attaches(alloc, -1, false);
	return err ? err : (int)alloc->count;
}

int gm_alloc_attach(struct gm_op *op, struct gm_alloc *alloc, uint64_t generation, bool writable)
{
	struct gm_core *core = alloc->device->core;
	uint64_t began_ns = gm_now_ns();
	struct gm_claim claim;
	int result;

	gm_lock(core);
	gm_claim_init(&claim, op, alloc->device);
	do {
		result = gm_gate_enter(op, core, &alloc->gate);
		if (result)
			continue;
		result = try_attach(&claim, alloc, generation, writable);
		gm_alloc_shield(alloc, false);
		gm_gate_leave(core, &alloc->gate);
	} while (gm_reclaim_retry(&claim, &result));
	if (result >= 0)
		gm_latency_record(alloc->device, GM_LATENCY_ATTACH, began_ns);
	gm_unlock(core);
	return result;
}

uint64_t gm_alloc_span(struct gm_alloc *alloc)
{
	struct gm_piece *piece;
	uint64_t span = 0;

	gm_lock(alloc->device->core);
	gm_for_each_piece(piece, alloc)
		span += piece->size;
	gm_unlock(alloc->device->core);
	return span;
}

int gm_alloc_export(struct gm_alloc *alloc, unsigned int index, int *fd, uint64_t *size)
{
	struct gm_device *device = alloc->device;
	int err = -EINVAL;

	gm_lock(device->core);
	if (alloc->attaches && index < alloc->count) {
		struct gm_memory memory = alloc->pieces[index]->place.extent->memory;

		*size = memory.size;
		gm_unlock(device->core);
		err = device->core->config.backend->export(device->gpu, &memory, fd);
		gm_lock(device->core);
		err = gm_device_check(device, err);
	}
	gm_unlock(device->core);
	return err;
}

uint64_t gm_alloc_detach(struct gm_alloc *alloc, bool writable)
{
	struct gm_core *core = alloc->device->core;
	uint64_t version;

	gm_lock(core);
	set_attaches(alloc, -1, writable);
	/* Whatever the writers left past the end must not appear when the file grows. */
	if (writable && !alloc->writers && alloc->count) {
		struct gm_piece *last = gm_piece_last(alloc);

		last->valid = (uint32_t)(gm_alloc_end(alloc) - last->offset);
		last->zeroed = false;
	}
	version = alloc->version;
	gm_alloc_unref(alloc);
	gm_unlock(core);
	return version;
}
