// SPDX-License-Identifier: Apache-2.0
/* The audit: work every counter and list out again from the objects, and compare. */
#include "core/reclaim/leased.h"

#define CHECK(condition)                   \
	do {                               \
		if (!(condition))          \
			return #condition; \
	} while (0)

/** struct sums - what a device's allocations add up to. */
struct sums {
	struct gm_tally tally;
	uint64_t files, requested, finalized, listed, simulated, tails, extents;
	int64_t extent_bytes, block_bytes, staging_bytes, clean_bytes;
};

static const char *audit_piece(const struct gm_piece *piece, struct sums *sums)
{
	const struct gm_alloc *alloc = piece->alloc;
	const struct gm_core *core = alloc->device->core;
	bool resident = gm_piece_resident(piece);

	CHECK(!gm_piece_lost(piece) || gm_alloc_damaged(alloc));
	CHECK(resident || !gm_alloc_pinned(alloc) || alloc->displaced);
	CHECK(gm_save_is_current(core, &piece->saved, GM_RECORD_PIECE));
	CHECK(!resident ||
	      gm_save_is_current(core, &gm_place_base(&piece->place)->saved, GM_RECORD_EXTENT));
	CHECK(piece->granted && piece->granted == gm_piece_needs(piece));
	CHECK(piece->valid <= piece->size);
	CHECK(piece->lru == gm_piece_lru(piece));
	CHECK(!piece->small || (alloc->count == 1 && !alloc->attaches && !alloc->mapped));
	CHECK(!resident || piece->size == gm_place_size(&piece->place));
	CHECK(!resident || piece->small == (piece->place.block != NULL));
	CHECK(!piece->place.block || piece->place.block->owner == piece);
	if (piece->stage) {
		CHECK(!alloc->writers && piece->stage->piece == piece);
		CHECK(gm_save_is_current(core, &gm_stage_chunk(piece->stage)->saved,
					 GM_RECORD_CHUNK));
		CHECK(piece->stage->size >= piece->valid);
		CHECK(resident || piece->stage->size == piece->size);
		CHECK(piece->stage->owned && piece->stage->range->owner == piece->stage);
		CHECK(piece->stage->clean == (resident && !alloc->device->lost ? piece : NULL));
		sums->staging_bytes += piece->stage->size;
		sums->clean_bytes += piece->stage->clean ? piece->stage->size : 0;
	}
	gm_piece_count(piece, &sums->tally, 1);
	sums->listed += piece->lru != GM_LRU_NONE;
	sums->tails += piece->has_tail;
	sums->extents += piece->place.extent != NULL;
	if (resident)
		*(piece->small ? &sums->block_bytes : &sums->extent_bytes) += piece->size;
	return NULL;
}

static const char *audit_alloc(const struct gm_alloc *alloc, struct sums *sums)
{
	struct gm_piece *piece;
	uint64_t offset = 0;

	CHECK(alloc->refs && alloc->refs >= alloc->holds);
	CHECK(alloc->holds >= alloc->attaches);
	CHECK(alloc->leased ? gm_leased_find(alloc) != NULL :
			      !alloc->mapped && alloc->attaches >= alloc->writers);
	CHECK(!alloc->gate && !alloc->growing && !alloc->loading);
	CHECK(gm_save_is_current(alloc->device->core, &alloc->saved, GM_RECORD_ALLOC));
	gm_for_each_piece(piece, alloc) {
		const char *problem = audit_piece(piece, sums);

		if (problem)
			return problem;
		CHECK(piece->alloc == alloc && piece->offset == offset);
		offset += piece->size;
	}
	CHECK(offset >= gm_alloc_end(alloc));
	CHECK(!alloc->count || alloc->pieces[0] == &alloc->first);
	sums->simulated += alloc->first.simulated;
	sums->files++;
	sums->requested += alloc->size;
	sums->finalized += alloc->finalized;
	return NULL;
}

/* Each list is in order of age, and a walk in any order meets each of their pieces once. */
static const char *audit_victims(struct gm_device *device, const struct sums *sums)
{
	const struct gm_piece *piece, *next;
	uint64_t listed = 0;

	for (unsigned int i = 0; i < GM_LRU_NONE; i++) {
		TAILQ_FOREACH(piece, &device->lru[i], lru_link) {
			next = TAILQ_NEXT(piece, lru_link);
			CHECK(piece->lru == i);
			CHECK(!next || (int64_t)(next->touched_at - piece->touched_at) > 0);
			listed++;
		}
	}
	CHECK(listed == sums->listed);
	for (enum gm_order order = 0; order < GM_ORDERS; order++) {
		struct gm_victims victims;

		gm_victims_begin(&victims, device);
		victims.order = order;
		listed = 0;
		for (piece = gm_victims_next(&victims); piece; piece = next, listed++) {
			next = gm_victims_next(&victims);
			CHECK(!next || !next->alloc->deleted || piece->alloc->deleted);
			if (next && !piece->alloc->deleted && order == GM_ORDER_LRU)
				CHECK(gm_victim_rank(piece, order) > gm_victim_rank(next, order));
		}
		CHECK(listed == sums->listed);
	}
	return NULL;
}

static const char *audit_samples(const struct gm_device *device, const struct sums *sums)
{
	const struct gm_policy_state *policy = &device->policy;

	CHECK(policy->count == sums->simulated);
	for (unsigned int i = 0; i < policy->count; i++) {
		const struct gm_sample *sample = &policy->samples[i];

		CHECK(sample->alloc->count && sample->alloc->first.simulated);
		for (int simulation = 0; simulation <= GM_ORDERS; simulation++)
			CHECK(sample->held[simulation] >= 0 &&
			      sample->held[simulation] <= sample->weight);
	}
	return NULL;
}

static const char *audit_lists(struct gm_device *device, const struct sums *sums)
{
	uint64_t tails = 0, finalized = 0, uploads = 0;
	const struct gm_alloc *alloc;
	const struct gm_copy *copy;
	struct gm_piece *piece;

	TAILQ_FOREACH(piece, &device->tails, tail_link)
		tails++;
	TAILQ_FOREACH(alloc, &device->finalized, final_link)
		finalized++;
	TAILQ_FOREACH(copy, &device->copies, order)
		uploads += !!copy->to;
	CHECK(tails == sums->tails);
	CHECK(finalized == sums->finalized);
	CHECK(uploads == device->uploads);
	return NULL;
}

static const char *audit_memory(const struct gm_device *device, const struct sums *sums)
{
	int64_t region_bytes = 0, block_bytes = 0, retired_bytes = 0, spare_bytes = 0;
	uint64_t regions = 0, spares = 0;
	const struct gm_region *region;
	const struct gm_extent *extent;

	TAILQ_FOREACH(region, &device->regions, link) {
		CHECK(region->span.used && !region->span.closed);
		regions++;
		region_bytes += (int64_t)region->span.size;
		block_bytes += (int64_t)region->span.used;
		retired_bytes += (int64_t)region->retired_bytes;
	}
	TAILQ_FOREACH(extent, &device->spare, link) {
		spares++;
		spare_bytes += (int64_t)extent->memory.size;
	}
	CHECK(regions == device->region_count && region_bytes == device->region_bytes);
	CHECK(block_bytes == device->block_bytes && retired_bytes == device->retired_bytes);
	CHECK(block_bytes == sums->block_bytes + retired_bytes);
	CHECK(spare_bytes == device->spare_bytes);
	CHECK(device->bytes == sums->extent_bytes + region_bytes + spare_bytes);
	CHECK(device->extents == sums->extents + regions + spares);
	CHECK(device->users >= device->extents && (device->open || !device->users));
	return device->blocks ? gm_ranges_audit(device->blocks) : NULL;
}

static const char *audit_leased(const struct gm_leased *file)
{
	unsigned int mapped = 0, writers = 0, recalled = 0, overdue = 0;
	const struct gm_alloc *alloc = file->alloc;
	const struct gm_lease *lease;

	LIST_FOREACH(lease, &file->leases, of_file) {
		CHECK(lease->file == file && !lease->requests);
		CHECK(lease->mapped || (!lease->recalled_ns && !lease->revoked));
		CHECK(lease->recalled_ns || (!lease->overdue && !lease->acknowledged));
		CHECK(!lease->overdue || lease->lessee->overdue);
		mapped += lease->mapped;
		writers += lease->mapped && lease->writable;
		recalled += lease->recalled_ns != 0;
		overdue += lease->overdue;
	}
	CHECK(mapped == file->mapped && recalled == file->recalled && overdue == file->overdue);
	CHECK(alloc->leased && alloc->mapped == (mapped > 0) && !LIST_EMPTY(&file->leases));
	CHECK(alloc->writers >= writers && alloc->writers - writers <= alloc->attaches);
	CHECK(!file->users && !file->bars && !file->preparing && !file->offered && !file->taken);
	return NULL;
}

static const char *audit_leases(struct gm_device *device)
{
	struct gm_leased *file;
	size_t files = 0;

	gm_for_each_leased(file, device)
	{
		const char *problem = audit_leased(file);

		if (problem)
			return problem;
		files++;
	}
	CHECK(files == device->leased_files && !device->bars);
	return NULL;
}

/* Take every allocation off its accounts, see that nothing is left, and put them back. */
static bool accounts_add_up(struct gm_device *device)
{
	struct gm_alloc *alloc;
	bool good = true;

	gm_for_each_alloc(alloc, device) {
		good &= gm_account_is_settled(alloc);
		gm_account_count(alloc, -1);
	}
	good &= gm_accounts_are_zero(device);
	gm_for_each_alloc(alloc, device)
		gm_account_count(alloc, 1);
	return good;
}

static const char *audit_device(struct gm_device *device, struct sums *sums)
{
	const struct gm_reserve *reserve;
	const struct gm_alloc *alloc;
	const char *problem;

	CHECK(gm_save_is_current(device->core, &device->saved, GM_RECORD_DEVICE));
	LIST_FOREACH(reserve, &device->reserves, link)
		CHECK(gm_save_is_current(device->core, &reserve->saved, GM_RECORD_RESERVE));
	gm_for_each_alloc(alloc, device) {
		problem = audit_alloc(alloc, sums);
		if (problem)
			return problem;
	}
	CHECK(!memcmp(&sums->tally, &device->tally, sizeof(sums->tally)));
	CHECK(sums->files == device->totals.files);
	CHECK(accounts_add_up(device));
	CHECK(sums->requested == device->totals.requested_bytes);
	CHECK(sums->staging_bytes == device->staging_bytes);
	CHECK(!device->creating_bytes && !device->gate_claim && !device->draining);
	CHECK(!device->gate && !device->claims && !device->claimed && !device->scratch_bytes);
	problem = audit_lists(device, sums) ?: audit_victims(device, sums) ?: audit_leases(device);
	return problem ?: audit_samples(device, sums) ?: audit_memory(device, sums);
}

/* Add the sizes of the chunks in @list to *@mapped, and of their stages to *@staged. */
static const char *audit_chunks(const struct gm_chunk_list *list, int64_t *mapped, int64_t *staged)
{
	const struct gm_chunk *chunk;

	TAILQ_FOREACH(chunk, list, link) {
		int64_t bytes = 0;

		for (const struct gm_range *range = chunk->span.first; range; range = range->next) {
			const struct gm_stage *stage = range->hole ? NULL : range->owner;

			CHECK(!stage || (stage->size <= range->size && !stage->sealed));
			bytes += stage && stage->owned ? stage->size : 0;
		}
		CHECK(bytes == chunk->staged && chunk->span.size == chunk->host.size);
		*mapped += (int64_t)chunk->host.size;
		*staged += bytes;
	}
	return NULL;
}

static const char *audit_staging(const struct gm_core *core)
{
	int64_t mapped = 0, staged = 0, overdraft = 0;
	const char *problem = audit_chunks(&core->chunks, &mapped, &staged);

	if (!problem)
		problem = audit_chunks(&core->warm.chunks, &mapped, &staged);
	for (unsigned int i = 0; i < core->config.device_count && !problem; i++) {
		problem = audit_chunks(&core->devices[i].idle_chunks, &mapped, &staged);
		overdraft += core->devices[i].overdraft;
	}
	if (problem)
		return problem;
	CHECK(mapped == core->mapped_bytes && staged == core->staging_bytes);
	CHECK(!core->packing && !core->unlisted_chunks);
	CHECK(staged <= gm_staging_limit(core) && overdraft <= core->overdraft);
	CHECK(!core->overdraft || !gm_staging_room(core));
	CHECK(mapped <= core->mapped_most + (int64_t)core->shared_chunk_size);
	if (!core->stage_ranges || !core->warm.ranges)
		return NULL;
	return gm_ranges_audit(core->stage_ranges) ?: gm_ranges_audit(core->warm.ranges);
}

static const char *audit_core(struct gm_core *core)
{
	int64_t staging_bytes = 0, clean_bytes = 0;

	for (unsigned int i = 0; i < core->config.device_count; i++) {
		struct sums sums = { 0 };
		const char *problem = audit_device(&core->devices[i], &sums);

		if (problem)
			return problem;
		staging_bytes += sums.staging_bytes;
		clean_bytes += sums.clean_bytes;
	}
	CHECK(staging_bytes == core->staging_bytes && clean_bytes == core->clean_bytes);
	CHECK(TAILQ_EMPTY(&core->queue) && !core->dispatcher);
	CHECK(gm_save_is_current(core, &core->saved, GM_RECORD_CORE));
	return audit_staging(core);
}

const char *gm_core_audit(struct gm_core *core)
{
	const char *problem;

	gm_lock(core);
	while (gm_background_busy(core))
		gm_cond_wait(&core->changed, &core->lock);
	problem = audit_core(core);
	gm_unlock(core);
	return problem;
}
