// SPDX-License-Identifier: Apache-2.0
/*
 * Laying a file out anew, as when its start moves. The bytes are copied into new stages in their
 * new layout, and the allocation then changes over without dropping the lock.
 */
#include "core/io/io.h"
#include "core/lease.h"

/* Copy the file's bytes that lie in [@position, @position + stage->size) under the new @start. */
static int fill(struct gm_op *op, struct gm_alloc *alloc, uint32_t start, uint64_t position,
		struct gm_stage *stage)
{
	struct gm_core *core = alloc->device->core;
	uint64_t end = MIN(position + stage->size, start + alloc->size);
	char *data;
	int err = 0;

	while (stage->sealed)
		gm_op_sleep(op, core);
	data = gm_stage_get(stage);
	if (!position)
		memset(data, 0, start);
	for (uint64_t at = MAX(position, start), size; !err && at < end; at += size) {
		struct gm_buffer *buffer;

		size = MIN(GM_IO_MAX, end - at);
		err = op->cancelled ? -EINTR : gm_fetch(op, alloc, at - start, size, &buffer);
		if (err)
			break;
		gm_unlock(core);
		memcpy(data + (at - position), buffer->host.base, size);
		gm_buffer_put(buffer);
		gm_lock(core);
	}
	gm_stage_put(stage);
	return err;
}

/* With its gate: put it all in staging, from @start on, with room for what it is growing to. */
int gm_alloc_restage(struct gm_op *op, struct gm_alloc *alloc, uint32_t start)
{
	uint64_t span = gm_grant_for(alloc->device, start + MAX(alloc->size, alloc->growing));
	uint64_t most = gm_device_extent_max(alloc->device);
	uint32_t count = (uint32_t)((span + most - 1) / most);
	struct gm_stage **stages = calloc(count, sizeof(struct gm_stage *));
	int err = stages ? gm_account_charge(op, alloc, span) : -ENOMEM;

	gm_op_park(op, alloc->device->core);
	for (uint32_t i = 0; i < count && !err; i++)
		err = gm_stage_new(op, alloc->device, (uint32_t)MIN(most, span - i * most),
				   &stages[i]);
	if (err == -ENOSPC)
		gm_op_refuse(op, alloc->device, GM_CAUSE_STAGING, span);
	for (uint32_t i = 0; i < count && !err; i++)
		err = fill(op, alloc, start, i * most, stages[i]);
	gm_pieces_await(op, alloc, 0);
	if (!err)
		err = gm_pieces_replace(alloc, start, stages, count);
	for (uint32_t i = 0; stages && err && i < count; i++)
		gm_stage_free(stages[i]);
	free(stages);
	gm_account_settle(alloc);
	return err;
}

static ssize_t try_move_start(struct gm_claim *claim, struct gm_alloc *alloc, const void *request)
{
	uint32_t start = *(const uint32_t *)request;
	int err = gm_alloc_check(alloc, 0);

	claim->optional = true;
	if (err || start >= alloc->device->granule)
		return err ?: -EINVAL;
	if (start == alloc->start)
		return 0;
	if (gm_alloc_size_fixed(alloc) || gm_alloc_pinned(alloc))
		return -EBUSY;
	err = alloc->size ? gm_alloc_restage(claim->op, alloc, start) : 0;
	if (!err) {
		alloc->start = start;
		alloc->version++;
		gm_alloc_changed(alloc);
	}
	return err;
}

int gm_alloc_move_start(struct gm_op *op, struct gm_alloc *alloc, uint32_t start)
{
	return gm_alloc_request(op, alloc, try_move_start, &start);
}
