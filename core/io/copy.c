// SPDX-License-Identifier: Apache-2.0
/* Copying between allocations: on the GPUs where both sides are there, else through the host. */
#include "core/io/io.h"

/* Short enough not to hold up other copies on the same stream for long. */
#define MOVE_MOST (32 * GM_MIB)

static bool can_move(const struct gm_piece *target, const struct gm_piece *source, uint32_t from)
{
	const struct gm_device *to = target->alloc->device, *at = source->alloc->device;

	if (!gm_piece_resident(target) || !gm_piece_resident(source) || from >= source->valid)
		return false;
	return !at->lost &&
	       (to->gpu == at->gpu || to->core->config.backend->reaches(to->gpu, at->gpu));
}

static int move_bytes(struct gm_op *op, struct gm_piece *target, uint32_t to,
		      struct gm_piece *source, uint32_t from, uint32_t size)
{
	/* The source may be on another device. A copy numbered there keeps its memory mapped. */
	struct gm_copy *guard = gm_copy_new(source), *copy;
	int err = -ENOMEM;

	if (!guard)
		return err;
	guard->transfer.size = size;
	copy = gm_copy_new_write(target, to, to + size);
	if (copy) {
		copy->transfer.kind = GM_MOVE;
		copy->transfer.source = gm_place_address(&source->place) + from;
		copy->transfer.source_gpu = guard->device->gpu;
		copy->transfer.source_memory = &gm_place_base(&source->place)->memory;
		gm_copy_submit_unlocks(copy);
		err = gm_copy_finish(op, copy);
	}
	gm_copy_end(guard, 0);
	gm_copy_put(guard);
	return err;
}

static ssize_t fill_through_host(struct gm_op *op, struct gm_alloc *source, uint64_t offset,
				 struct gm_piece *target, uint32_t to, size_t size)
{
	struct gm_buffer *buffer;
	ssize_t got;

	size = MIN(size, GM_IO_MAX);
	got = gm_fetch(op, source, offset, size, &buffer);
	/* We hold no gate on the source, so it may have shrunk or been discarded. */
	if (got == -ENODATA)
		got = gm_alloc_check(source, 0) ?: -ENODATA;
	/* The target's gate keeps its piece from going away, but not from moving. */
	while (!got) {
		if (target->motion != GM_STILL)
			gm_op_sleep(op, source->device->core);
		else
			got = gm_write_piece(op, target, to, size, buffer, buffer->host.base);
	}
	gm_buffer_put(buffer);
	return got;
}

static ssize_t fill_from_alloc(struct gm_op *op, const struct gm_source *source, uint64_t done,
			       struct gm_piece *target, uint32_t to, size_t size)
{
	uint64_t position = source->alloc->start + source->offset + done;
	struct gm_piece *piece = gm_piece_at(source->alloc, position);
	uint32_t from = piece ? (uint32_t)(position - piece->offset) : 0;
	int step;

	if (!piece || !can_move(target, piece, from))
		return fill_through_host(op, source->alloc, source->offset + done, target, to,
					 size);
	size = MIN(MIN(size, MOVE_MOST), piece->valid - from);
	gm_piece_touch(piece);
	step = gm_writes_step(op, gm_writes_find(piece, from, from + (uint32_t)size));
	if (!step)
		step = gm_write_prepare(op, target, to, to + (uint32_t)size);
	if (step)
		return MIN(step, 0);
	step = move_bytes(op, target, to, piece, from, (uint32_t)size);
	return step ? step : (ssize_t)size;
}

static void inherit_start(struct gm_op *op, struct gm_alloc *target, struct gm_alloc *source)
{
	uint32_t start;

	gm_lock(source->device->core);
	start = target->start ? 0 : source->start;
	gm_unlock(source->device->core);
	if (start)
		gm_alloc_suggest_start(op, target, start);
}

ssize_t gm_alloc_copy(struct gm_op *op, struct gm_alloc *target, uint64_t target_offset,
		      struct gm_alloc *source, uint64_t source_offset, size_t size)
{
	struct gm_source from = { .fill = fill_from_alloc, .alloc = source };
	struct gm_core *core = target->device->core;
	size_t done = 0;
	ssize_t got;

	if (target == source &&
	    MAX(target_offset, source_offset) - MIN(target_offset, source_offset) < size)
		return -EINVAL;
	if (target_offset == source_offset)
		inherit_start(op, target, source);

	gm_lock(core);
	if (size > GM_IO_MAX && source->size > GM_IO_MAX)
		gm_op_park(op, core);
	got = gm_alloc_check(source, 0);
	while (got >= 0 && done < size && source_offset + done < source->size) {
		size_t part = MIN(size - done, gm_device_extent_max(target->device));

		from.offset = source_offset + done;
		part = MIN(part, source->size - from.offset);
		got = gm_write_from(op, target, target_offset + done, part, &from);
		done += (size_t)MAX(got, 0);
		if (got == -ENODATA)
			got = 0;
		else if (got != (ssize_t)part || op->cancelled)
			break;
	}
	gm_unlock(core);
	return done ? (ssize_t)done : got;
}
