// SPDX-License-Identifier: Apache-2.0
/*
 * Reclaim on paper: a dry run, so that a request that cannot succeed evicts nothing. It follows the
 * order of eviction, and counts room in regions only by whole granules, as the driver would.
 */
#include "core/mem/mem.h"

void gm_paper_begin(struct gm_paper *paper, const struct gm_claim *claim)
{
	paper->device = claim->device;
	paper->whole = gm_reclaim_whole(claim);
	paper->holes = gm_reclaim_holes(claim);
	paper->staging = gm_staging_room(claim->device->core);
	paper->victim = gm_lru_next(claim->device, NULL);
	paper->skips = 0;
}

/* Return: whether staging has room for it. */
bool gm_paper_evict_piece(struct gm_paper *paper, const struct gm_piece *piece)
{
	if (gm_piece_stage_size(piece) > paper->staging)
		return false;
	paper->staging -= gm_piece_stage_size(piece);
	/* Its tail is counted already. */
	*(piece->small ? &paper->holes : &paper->whole) += piece->granted;
	return true;
}

static bool paper_evict(struct gm_paper *paper)
{
	while (paper->victim && paper->staging && paper->skips < GM_SKIPS_MOST) {
		struct gm_piece *piece = paper->victim;

		paper->victim = gm_lru_next(paper->device, piece);
		if (gm_paper_evict_piece(paper, piece))
			return true;
		paper->skips++;
	}
	return false;
}

int64_t gm_paper_room(const struct gm_paper *paper)
{
	return paper->whole + gm_round_down(paper->holes, paper->device->granule);
}

/* Take as much of @bytes as can be had in extents. */
int64_t gm_paper_take_some(struct gm_paper *paper, int64_t bytes)
{
	while (gm_paper_room(paper) < bytes && paper_evict(paper))
		;
	bytes = MAX(0, MIN(bytes, gm_paper_room(paper)));
	paper->whole -= bytes;
	return bytes;
}

bool gm_paper_take(struct gm_paper *paper, int64_t bytes, bool small)
{
	if (!small)
		return gm_paper_take_some(paper, bytes) == bytes;
	while (paper->whole + paper->holes < bytes)
		if (!paper_evict(paper))
			return false;
	paper->holes -= bytes;
	return true;
}
