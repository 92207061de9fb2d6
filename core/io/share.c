// SPDX-License-Identifier: Apache-2.0
/*
 * Attaching: preparing an allocation for another process to map.
 *
 * That process sees whole extents, so they must belong to this allocation alone, and hold nothing
 * but its bytes and zeros. A mapping cannot be revoked, so they are never reused for another file.
 */
#include <fcntl.h>

#include "core/io/io.h"

void gm_alloc_set_attaches(struct gm_alloc *alloc, int change)
{
	gm_pieces_begin(alloc);
	alloc->attaches += (uint32_t)change;
	gm_pieces_end(alloc);
	gm_alloc_set_pins(alloc, alloc->pin, alloc->holds + (uint32_t)change);
	alloc->touched = gm_now_ms();
}

/* Trim the last piece. If the driver has no memory for that, the tail is exported as zeros. */
int gm_alloc_trim(struct gm_op *op, struct gm_alloc *alloc)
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

/* Zero what was never written. That does not count as a write, so a clean copy stays valid. */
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
	gm_copy_submit_unlocks(copy);
	err = gm_copy_finish(op, copy);
	piece->zeroed = !err;
	return err;
}

static int zero_unwritten(struct gm_op *op, struct gm_alloc *alloc)
{
	struct gm_piece *piece;
	int err = 0;

	gm_for_each_piece(piece, alloc)
		if (!err)
			err = zero_rest(op, piece);
	return err;
}

/* Make the extents fit for a client to map. Something must keep them in place already. */
int gm_alloc_expose(struct gm_op *op, struct gm_alloc *alloc)
{
	int err = zero_unwritten(op, alloc);
	struct gm_piece *piece;

	if (err)
		return err;
	gm_for_each_piece(piece, alloc)
		gm_extent_forbid_reuse(alloc->device, piece->place.extent);
	alloc->exported = true;
	gm_alloc_changed(alloc);
	return 0;
}

static ssize_t try_isolate(struct gm_claim *claim, struct gm_alloc *alloc, const void *generation)
{
	return gm_alloc_check(alloc, *(const uint64_t *)generation) ?:
		       gm_alloc_leave_region(claim, alloc);
}

int gm_alloc_isolate(struct gm_op *op, struct gm_alloc *alloc, uint64_t generation)
{
	return gm_alloc_request(op, alloc, try_isolate, &generation);
}

static ssize_t attach(struct gm_claim *claim, struct gm_alloc *alloc, const void *generation)
{
	ssize_t err = try_isolate(claim, alloc, generation);

	if (!err)
		err = gm_set_load(claim, &alloc, 1, true);
	if (!err)
		err = gm_alloc_trim(claim->op, alloc);
	if (err)
		return err;
	/* Count the attach first, so that the pieces stay where they are while they are zeroed. */
	gm_alloc_set_attaches(alloc, 1);
	err = gm_alloc_expose(claim->op, alloc);
	if (err) {
		gm_alloc_set_attaches(alloc, -1);
		return err;
	}
	alloc->refs++;
	return alloc->count;
}

static ssize_t try_attach(struct gm_claim *claim, struct gm_alloc *alloc, const void *generation)
{
	ssize_t result = attach(claim, alloc, generation);

	if (result < 0)
		gm_set_unload(claim->op, &alloc, 1);
	return result;
}

int gm_alloc_attach(struct gm_op *op, struct gm_alloc *alloc, uint64_t generation)
{
	uint64_t began_ns = gm_now_ns();
	int result;

	gm_lock(alloc->device->core);
	result = (int)gm_claim_run(op, &alloc, 1, try_attach, &generation);
	if (result >= 0)
		gm_latency_record(alloc->device, GM_LATENCY_ATTACH, began_ns);
	gm_unlock(alloc->device->core);
	return result;
}

void gm_alloc_count_writer(struct gm_alloc *alloc)
{
	struct gm_piece *piece;

	gm_for_each_piece(piece, alloc) {
		gm_piece_drop_clean(piece);
		piece->valid = piece->size;
		gm_piece_changed(piece);
	}
	alloc->writers++;
	alloc->version++;
	gm_alloc_changed(alloc);
}

void gm_alloc_drop_writer(struct gm_alloc *alloc)
{
	struct gm_piece *last = gm_piece_last(alloc);

	alloc->writers--;
	alloc->version++;
	gm_alloc_changed(alloc);
	/* Whatever the writers left past the end must not appear when the file grows. */
	if (!alloc->writers && last) {
		last->valid = (uint32_t)(gm_alloc_end(alloc) - last->offset);
		last->zeroed = false;
		gm_piece_changed(last);
	}
}

static ssize_t try_add_writer(struct gm_claim *claim, struct gm_alloc *alloc, const void *unused)
{
	/* A writer that has detached since may have left bytes past the end. */
	int err = gm_alloc_resident(alloc) ? zero_unwritten(claim->op, alloc) : -EIO;

	(void)unused;
	if (!err)
		gm_alloc_count_writer(alloc);
	return err;
}

int gm_alloc_add_writer(struct gm_op *op, struct gm_alloc *alloc)
{
	return gm_alloc_request(op, alloc, try_add_writer, NULL);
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

static int export_unlocks(struct gm_device *device, const struct gm_extent *extent, int *fd,
			  uint64_t *size)
{
	struct gm_memory memory;
	int err;

	/* A restart has lost or replaced the memory that was attached. */
	if (!extent || !extent->no_reuse)
		return -EIO;
	memory = extent->memory;
	*size = memory.size;
	if (extent->fd >= 0) {
		*fd = fcntl(extent->fd, F_DUPFD_CLOEXEC, 0);
		return *fd < 0 ? -ENOMEM : 0;
	}
	gm_unlock(device->core);
	err = gm_backend(device->core)->export(device->gpu, &memory, fd);
	gm_lock(device->core);
	return gm_device_check(device, err);
}

int gm_alloc_export(struct gm_alloc *alloc, unsigned int index, int *fd, uint64_t *size)
{
	struct gm_device *device = alloc->device;
	int err = -EINVAL;

	gm_lock(device->core);
	if ((alloc->attaches || alloc->mapped) && index < alloc->count)
		err = export_unlocks(device, alloc->pieces[index]->place.extent, fd, size);
	gm_unlock(device->core);
	return err;
}

uint64_t gm_alloc_detach(struct gm_alloc *alloc, bool writable)
{
	struct gm_core *core = alloc->device->core;
	uint64_t version;

	gm_lock(core);
	gm_alloc_set_attaches(alloc, -1);
	if (writable)
		gm_alloc_drop_writer(alloc);
	version = alloc->version;
	gm_alloc_unref(alloc);
	gm_unlock(core);
	return version;
}
