// SPDX-License-Identifier: Apache-2.0
/*
 * Packing staging, which makes swap_limit bound the memory really taken and not only the data.
 *
 * Freed and truncated stages leave gaps in their chunks. Before a new chunk would take the mapped
 * bytes past the bound, the chunk with the largest share of gaps is packed: its stages slide to its
 * start, and its end is unmapped. That needs no memory, so it always works. If little is left in
 * the chunk, its stages move to other chunks instead, so that tiny mappings do not pile up.
 *
 * One chunk is packed at a time, and no swap starts in it meanwhile. Reads and writes wait only
 * while their own stage is copied. The packer itself waits only for copies that are running, and
 * for reads and writes under way, so any request may pack whatever gates it holds.
 */
#include "core/mem/mem.h"

#define SLACK_SHARE 16 /* gaps may add this fraction of the limit */
#define SLACK_UNITS 2 /* and so many shared chunks: the one being filled, and the next */
#define IDLE_SHARE 4 /* with no pressure, a chunk is packed once this fraction is gaps */

/* The most that may be mapped for @staged bytes. A packer may use one shared chunk more. */
int64_t gm_staging_bound(const struct gm_core *core, int64_t staged)
{
	return staged + (int64_t)(core->config.swap_limit / SLACK_SHARE +
				  SLACK_UNITS * core->shared_chunk_size);
}

static int64_t current_bound(const struct gm_core *core)
{
	return gm_staging_bound(core, gm_staging_limit(core));
}

/* What packing the chunk would unmap. */
static int64_t gaps(const struct gm_core *core, const struct gm_chunk *chunk)
{
	return (int64_t)chunk->host.size -
	       (int64_t)gm_round_up((uint64_t)chunk->staged, core->page_size);
}

/* Of the chunks in @list that have not shrunk after @freed_by, and @best: the most wasteful. */
static struct gm_chunk *most_wasteful(struct gm_core *core, struct gm_chunk_list *list,
				      uint64_t freed_by, struct gm_chunk *best)
{
	struct gm_chunk *chunk;

	TAILQ_FOREACH(chunk, list, link) {
		if (!chunk->span.used || gaps(core, chunk) <= 0 || chunk->freed_at > freed_by ||
		    chunk == core->filling || chunk == core->warm.registering)
			continue;
		if (!best || gaps(core, chunk) * (int64_t)best->host.size >
				     gaps(core, best) * (int64_t)chunk->host.size)
			best = chunk;
	}
	return best;
}

/* Open a chunk for stages that are leaving another. Return NULL if there is no memory for it. */
static struct gm_chunk *add_chunk_unlocks(struct gm_device *device, size_t size)
{
	struct gm_core *core = device->core;
	struct gm_chunk *chunk = gm_chunk_reuse(device, size);

	/* It is not registered yet, since that would open a GPU that may have been told to close.
	 */
	if (!chunk && gm_chunk_create_unlocks(core, size, false, &chunk))
		return NULL;
	chunk->device = device;
	chunk->host.in_parts = true;
	if (!gm_chunk_open(core, chunk))
		return chunk;
	gm_chunk_destroy_unlocks(core, chunk);
	return NULL;
}

/* Room for the stage in another chunk, or NULL. */
static struct gm_range *find_range_unlocks(struct gm_stage *stage)
{
	struct gm_core *core = stage->device->core;
	struct gm_range *range = NULL;
	struct gm_chunk *chunk;

	if (gm_range_alloc(core->stage_ranges, stage->size, &range) != -ENOSPC ||
	    core->mapped_bytes > current_bound(core))
		return range;
	chunk = add_chunk_unlocks(stage->device, core->shared_chunk_size);
	if (!chunk)
		return NULL;
	core->filling = chunk;
	gm_range_alloc_last(core->stage_ranges, &chunk->span, stage->size, &range);
	gm_chunk_idle_if_empty(core, chunk);
	return range;
}

/* Return once no swap, read or write uses the stage, and none can begin to. */
static void seal(struct gm_op *op, struct gm_stage *stage)
{
	struct gm_core *core = stage->device->core;

	if (stage->swap) {
		stage->swap->refs++;
		gm_copy_finish(op, stage->swap);
	}
	stage->sealed = true;
	while (stage->users)
		gm_cond_wait(&core->changed, &core->lock);
}

/* Move a sealed stage to @target, or without one down over the gap before it. */
static void move_stage_unlocks(struct gm_stage *stage, struct gm_range *target)
{
	struct gm_core *core = stage->device->core;
	const char *from = gm_stage_data(stage);
	struct gm_record_slide slide = {
		.from_chunk = gm_stage_chunk(stage)->saved.slot,
		.from = (uint32_t)stage->range->offset,
		.size = stage->size,
	};
	char *to;

	if (target)
		gm_stage_set_range(stage, target);
	else
		gm_range_slide(gm_chunk_ranges(core, gm_stage_chunk(stage)), stage->range);
	to = gm_stage_data(stage);
	if (to == from)
		return;
	if (!core->lasting.journal) {
		gm_unlock(core);
		memmove(to, from, slide.size);
		gm_lock(core);
		return;
	}
	slide.to_chunk = gm_stage_chunk(stage)->saved.slot;
	slide.to = (uint32_t)stage->range->offset;
	core->slide.record = slide;
	gm_changed(core, &core->slide.saved, GM_RECORD_SLIDE);
	if (stage->piece)
		gm_piece_changed(stage->piece);
	gm_save_slide_unlocks(core, to, from);
}

static struct gm_stage *first_stage_from(const struct gm_range *range)
{
	if (range && range->hole)
		range = range->next;
	return range ? range->owner : NULL;
}

/* Pack the stage that is gm_core.packing_stage, and make the next one in its chunk that. */
static int pack_stage(struct gm_op *op, struct gm_core *core, bool empty_it)
{
	struct gm_ranges *ranges = gm_chunk_ranges(core, core->packing);
	struct gm_stage *stage = core->packing_stage;
	struct gm_range *range = stage->range, *target = NULL;
	int err;

	seal(op, stage);
	err = gm_range_resize(ranges, range, stage->size);
	if (stage->owned && empty_it)
		target = find_range_unlocks(stage);
	if (target || stage->owned)
		move_stage_unlocks(stage, target);
	core->packing_stage = first_stage_from(range->next);
	if (target)
		gm_range_free(ranges, range);
	stage->sealed = false;
	gm_stage_release_if_unused(stage);
	pthread_cond_broadcast(&core->changed);
	return err;
}

static int pack(struct gm_op *op, struct gm_core *core, struct gm_chunk *chunk, bool empty_it)
{
	struct gm_ranges *ranges = gm_chunk_ranges(core, chunk);
	int err = 0;

	core->packing = chunk;
	gm_span_set_closed(ranges, &chunk->span, true);
	core->packing_stage = first_stage_from(chunk->span.first);
	gm_op_park(op, core);
	while (core->packing_stage)
		err = pack_stage(op, core, empty_it) ?: err;
	gm_chunk_cut_unlocks(core, chunk);
	gm_span_set_closed(ranges, &chunk->span, false);
	core->packing = NULL;
	pthread_cond_broadcast(&core->changed);
	if (!chunk->span.used) {
		gm_chunk_close(core, chunk);
		gm_chunk_destroy_unlocks(core, chunk);
	}
	return err ? err : 1;
}

static int pack_or_empty(struct gm_op *op, struct gm_core *core, struct gm_chunk *chunk)
{
	return pack(op, core, chunk,
		    chunk != core->filling && (size_t)chunk->staged <= core->shared_chunk_size / 2);
}

/* A step that unmaps some staging that holds no data, or waits for a thread that may. */
int gm_pack_step(struct gm_op *op, struct gm_core *core)
{
	struct gm_chunk *chunk = NULL;

	if (gm_chunks_drop_step_unlocks(core))
		return 1;
	if (!core->packing) {
		chunk = most_wasteful(core, &core->chunks, UINT64_MAX, NULL);
		chunk = most_wasteful(core, &core->warm.chunks, UINT64_MAX, chunk);
	}
	if (chunk)
		return pack_or_empty(op, core, chunk);
	if (core->packing || core->unlisted_chunks || core->warm.registering) {
		gm_op_sleep(op, core);
		return 1;
	}
	if (core->filling && gaps(core, core->filling) > 0)
		return pack_or_empty(op, core, core->filling);
	return 0;
}

/* A step towards being able to map @size more bytes within the bound. */
int gm_pack_for_step(struct gm_op *op, struct gm_core *core, size_t size)
{
	if (core->mapped_bytes + (int64_t)size <= current_bound(core))
		return 0;
	return gm_pack_step(op, core) ?: -ENOSPC;
}

/* Get back within the bound, which falls with the limit and with an overdraft. */
void gm_pack_to_bound(struct gm_op *op, struct gm_core *core)
{
	int step;

	if (core->on_trial)
		return;
	while ((step = gm_pack_for_step(op, core, 0)) > 0)
		;
	if (!step)
		core->mapped_most = current_bound(core);
}

/* A step that packs a chunk which has thinned out, and has been left alone since @freed_by. */
int gm_pack_idle_step(struct gm_op *op, struct gm_core *core, uint64_t freed_by)
{
	int64_t warm = (int64_t)gm_warm_unused(&core->warm, false);
	int64_t wanted = MIN(warm, (int64_t)core->config.swap_warm);
	int64_t surplus = core->mapped_bytes - core->staging_bytes - wanted;
	struct gm_chunk *chunk;

	if (core->packing ||
	    surplus <= core->staging_bytes / IDLE_SHARE + (int64_t)core->shared_chunk_size)
		return 0;
	chunk = most_wasteful(core, &core->warm.chunks, freed_by, NULL);
	if (chunk && gaps(core, chunk) > warm - wanted)
		chunk = NULL;
	chunk = most_wasteful(core, &core->chunks, freed_by, chunk);
	if (!chunk || gaps(core, chunk) < (int64_t)chunk->host.size / IDLE_SHARE)
		return 0;
	return pack_or_empty(op, core, chunk);
}

/*
 * A step that moves a chunk to swap_dir, if an exchange had to put one in memory. Return -ENOSPC if
 * the disk still has no room for it.
 */
int gm_pack_to_disk_step(struct gm_op *op, struct gm_core *core)
{
	struct gm_chunk *chunk, *file;
	size_t size;
	int step;

	if (!core->off_disk_bytes)
		return 0;
	TAILQ_FOREACH(chunk, &core->chunks, link)
		if (gm_chunk_off_disk(core, chunk))
			break;
	if (!chunk || core->packing || gaps(core, chunk) > 0)
		return chunk && !core->packing ? pack(op, core, chunk, false) :
						 gm_pack_step(op, core);
	size = chunk->host.size;
	step = gm_pack_for_step(op, core, size);
	if (step)
		return step;
	/* This keeps the chunk from going away, and other packers out. */
	core->packing = chunk;
	file = add_chunk_unlocks(chunk->device, size);
	if (!file) {
		core->packing = NULL;
		pthread_cond_broadcast(&core->changed);
		gm_chunk_idle_if_empty(core, chunk);
		return -ENOSPC;
	}
	step = pack(op, core, chunk, true);
	/* The stages may have found room elsewhere, and the file may be gone by now. */
	TAILQ_FOREACH(file, &core->chunks, link)
		if (!file->span.used)
			break;
	if (file)
		gm_chunk_idle_if_empty(core, file);
	return step;
}
