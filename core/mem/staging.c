// SPDX-License-Identifier: Apache-2.0
/*
 * Staging: host memory for swapped data. One piece's part of it is a stage.
 *
 * A stage is cut from warm staging (warm.c) or from a gap in another chunk, if there is one.
 * Otherwise a large stage gets a chunk of its own, and small ones share a new chunk. swap_limit
 * counts the stages' sizes, and clean copies are dropped to stay within it. pack.c keeps the chunks
 * from being much larger.
 *
 * An overdraft is data staged beyond the limit. A device runs one up to exchange pieces
 * (reclaim/exchange.c), and lowering the limit can leave one that is no device's. Whatever staging
 * comes free pays it back first, so there is no room for anything else while it lasts.
 */
#include "core/mem/mem.h"

/* What could be staged now, by dropping every clean copy. */
int64_t gm_staging_room(const struct gm_core *core)
{
	return gm_staging_limit(core) - core->staging_bytes + core->clean_bytes;
}

static void staging_count(struct gm_device *device, int64_t bytes)
{
	device->staging_bytes += bytes;
	device->core->staging_bytes += bytes;
}

static void stage_disown(struct gm_stage *stage)
{
	if (stage->piece)
		gm_piece_changed(stage->piece);
	stage->piece = NULL;
	gm_stage_set_clean(stage, NULL);
	staging_count(stage->device, -(int64_t)stage->size);
	gm_chunk_count(gm_stage_chunk(stage), -(int64_t)stage->size);
	stage->owned = false;
	gm_stage_release_if_unused(stage);
}

/* Drop the newest clean copy: its piece is the least likely to be evicted soon. */
static bool drop_one_clean(struct gm_core *core)
{
	struct gm_stage *stage = TAILQ_LAST(&core->clean, gm_stage_list);

	if (!stage)
		return false;
	stage->clean->stage = NULL;
	stage_disown(stage);
	return true;
}

static void drop_clean_to_limit(struct gm_core *core)
{
	while (core->staging_bytes > gm_staging_limit(core) && drop_one_clean(core))
		;
}

static void raise_overdraft(struct gm_core *core, int64_t bytes)
{
	core->overdraft += bytes;
	core->mapped_most = MAX(core->mapped_most, gm_staging_bound(core, gm_staging_limit(core)));
}

/* Raise the limit by @bytes, until staging next comes free. */
void gm_staging_overdraw(struct gm_device *device, int64_t bytes)
{
	device->overdraft += bytes;
	raise_overdraft(device->core, bytes);
}

static int64_t repay_device(struct gm_device *device, int64_t bytes)
{
	int64_t paid = MIN(device->overdraft, bytes);

	device->overdraft -= paid;
	return bytes - paid;
}

/* Staging may have come free on @device: pay back its overdraft first, and then any other. */
void gm_staging_repay(struct gm_device *device)
{
	struct gm_core *core = device->core;
	int64_t bytes = MIN(core->overdraft, gm_staging_room(core));

	if (bytes <= 0)
		return;
	core->overdraft -= bytes;
	bytes = repay_device(device, bytes);
	for (unsigned int i = 0; i < core->config.device_count && bytes; i++)
		bytes = repay_device(&core->devices[i], bytes);
	drop_clean_to_limit(core);
}

/* Data that is only in staging stays there, as an overdraft if the new limit is below it. */
void gm_staging_set_limit(struct gm_op *op, struct gm_core *core, uint64_t limit)
{
	core->config.swap_limit = MIN(limit, GM_BYTES_MAX);
	raise_overdraft(core, MAX(0, -gm_staging_room(core)));
	gm_staging_repay(&core->devices[0]);
	drop_clean_to_limit(core);
	pthread_cond_broadcast(&core->room);
	gm_pack_to_bound(op, core);
}

/* Drop a resident piece's clean copy. No tally counts it, so this needs no gm_piece_begin(). */
void gm_piece_drop_clean(struct gm_piece *piece)
{
	struct gm_stage *stage = piece->stage;

	piece->stage = NULL;
	gm_stage_free(stage);
}

/** struct search - the state of finding memory for one stage. */
struct search {
	struct gm_stage *stage;
	size_t size; /* of the chunk that it would add */
	bool in_memory; /* that chunk is to go there, because the disk is full */
};

/* Whether stages of this size share chunks. */
static bool is_small(const struct gm_core *core, size_t size)
{
	return size < core->shared_chunk_size / 4;
}

static size_t chunk_size_for(const struct gm_core *core, size_t size)
{
	if (is_small(core, size))
		size = MAX(size, MIN(core->shared_chunk_size, core->config.swap_limit));
	return gm_round_up(size, core->page_size);
}

/* A step that frees some of swap_dir's disk. @unplaced is staging that has no chunk yet. */
static int free_disk_step(struct gm_op *op, struct gm_core *core, int64_t unplaced)
{
	int64_t gaps = core->mapped_bytes - core->staging_bytes + unplaced;

	if (gm_chunks_drop_step_unlocks(core) || drop_one_clean(core))
		return 1;
	/* Or every refused request would copy a chunk for a few pages. */
	return gaps >= (int64_t)core->shared_chunk_size / 16 ? gm_pack_step(op, core) : 0;
}

/* After an exchange: move to the disk what had to wait in memory, and get within the bound. */
void gm_staging_settle(struct gm_op *op, struct gm_core *core)
{
	int step;

	do {
		step = gm_pack_to_disk_step(op, core);
		if (step == -ENOSPC)
			step = free_disk_step(op, core, 0);
	} while (step > 0);
	gm_pack_to_bound(op, core);
}

/* A step that deals with a full disk. Return -ENOSPC once nothing more can be done. */
static int disk_full_step(struct gm_op *op, struct search *search)
{
	struct gm_core *core = search->stage->device->core;
	size_t least = gm_round_up(search->stage->size, core->page_size);
	int step = free_disk_step(op, core, search->stage->size);

	if (step)
		return step;
	if (search->size > MAX(least, core->shared_chunk_size / 4)) {
		search->size = MAX(least, core->shared_chunk_size / 4);
		return 1;
	}
	search->in_memory = core->off_disk_bytes + (int64_t)search->size <= op->off_disk_most;
	if (search->in_memory)
		return 1;
	op->swap_dir_full = true;
	return -ENOSPC;
}

/* A step that maps a chunk for the search, or brings that closer. */
static int new_chunk_step(struct gm_op *op, struct search *search, struct gm_chunk **chunk)
{
	struct gm_device *device = search->stage->device;
	struct gm_core *core = device->core;
	int step = gm_op_park(op, core);

	if (!step && core->mapped_bytes + (int64_t)search->size > gm_staging_limit(core))
		step = gm_chunks_drop_step_unlocks(core);
	if (!step)
		step = gm_pack_for_step(op, core, search->size);
	if (step)
		return step;
	step = gm_chunk_create_unlocks(core, search->size, search->in_memory, chunk);
	if (step)
		return step == -ENOSPC ? disk_full_step(op, search) : step;
	(*chunk)->device = device;
	(*chunk)->host.in_parts = true;
	step = gm_chunk_prepare(op, device, *chunk);
	if (step >= 0)
		return 1;
	gm_chunk_destroy_unlocks(core, *chunk);
	*chunk = NULL;
	return step;
}

static int range_in_chunk_unlocks(struct gm_core *core, struct gm_chunk *chunk, size_t size,
				  struct gm_range **range)
{
	int err = gm_chunk_open(core, chunk);

	if (err) {
		gm_chunk_destroy_unlocks(core, chunk);
		return err;
	}
	if (is_small(core, size))
		core->filling = chunk;
	err = gm_range_alloc_last(core->stage_ranges, &chunk->span, size, range);
	gm_chunk_idle_if_empty(core, chunk);
	return err;
}

static int find_range(struct gm_op *op, struct gm_stage *stage, struct gm_range **range)
{
	struct gm_core *core = stage->device->core;
	struct search search = { stage, chunk_size_for(core, stage->size), false };
	int step;

	do {
		struct gm_chunk *chunk;

		/* What an exchange left in memory goes to the disk before any new data does. */
		step = op->off_disk_most ? 0 : gm_pack_to_disk_step(op, core);
		if (step == -ENOSPC)
			step = disk_full_step(op, &search);
		if (step)
			continue;
		step = gm_range_alloc(core->warm.ranges, stage->size, range);
		if (step == -ENOSPC)
			step = gm_range_alloc(core->stage_ranges, stage->size, range);
		if (step != -ENOSPC)
			break;
		chunk = gm_chunk_reuse(stage->device, search.size);
		if (!chunk)
			step = new_chunk_step(op, &search, &chunk);
		if (chunk)
			return range_in_chunk_unlocks(core, chunk, stage->size, range);
	} while (step > 0);
	return step;
}

/* Return: 0, -ENOSPC if the limit or the disk is reached, -ENOMEM or -EIO. */
int gm_stage_new(struct gm_op *op, struct gm_device *device, uint32_t size,
		 struct gm_stage **result)
{
	struct gm_core *core = device->core;
	struct gm_stage *stage;
	struct gm_range *range;
	int err;

	gm_assert_locked(core);
	op->swap_dir_full = false;
	if (size > gm_staging_room(core))
		return -ENOSPC;
	stage = calloc(1, sizeof(*stage));
	if (!stage)
		return -ENOMEM;
	*stage = (struct gm_stage){ .device = device, .size = size, .owned = true };
	staging_count(device, size);
	drop_clean_to_limit(core);

	err = find_range(op, stage, &range);
	if (err) {
		staging_count(device, -(int64_t)size);
		gm_staging_repay(device);
		free(stage);
		return err;
	}
	gm_stage_set_range(stage, range);
	*result = stage;
	return 0;
}

/* The stage at @offset, past all others of @chunk. Return: 0, -ENOSPC or -ENOMEM. */
int gm_stage_restore(struct gm_device *device, struct gm_chunk *chunk, uint32_t offset,
		     uint32_t size, struct gm_stage **result)
{
	struct gm_ranges *ranges = gm_chunk_ranges(device->core, chunk);
	struct gm_stage *stage = calloc(1, sizeof(*stage));
	struct gm_range *range;
	int err = stage ? gm_range_alloc_at(ranges, &chunk->span, offset, size, &range) : -ENOMEM;

	if (err) {
		free(stage);
		return err;
	}
	*stage = (struct gm_stage){ .device = device, .size = size, .owned = true };
	staging_count(device, size);
	gm_stage_set_range(stage, range);
	*result = stage;
	return 0;
}

/* Count no more than @size of the stage from now on. The packer gives the rest back. */
void gm_stage_shrink(struct gm_stage *stage, uint32_t size)
{
	int64_t change = (int64_t)size - stage->size;

	if (change >= 0)
		return;
	stage->size = size;
	staging_count(stage->device, change);
	gm_chunk_count(gm_stage_chunk(stage), change);
	gm_staging_repay(stage->device);
}

/* No piece has it any more. It stops counting at once, though a reader may keep it a moment. */
void gm_stage_free(struct gm_stage *stage)
{
	struct gm_device *device;

	if (!stage)
		return;
	device = stage->device;
	gm_assert_locked(device->core);
	stage_disown(stage);
	gm_staging_repay(device);
}
