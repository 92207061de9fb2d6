// SPDX-License-Identifier: Apache-2.0
/*
 * The order in which pieces are swapped out: those of deleted files first, then the least recently
 * used. The ladder and its dry run both follow gm_victim_next(), so they agree.
 */
#include "core/mem/mem.h"

/* Move the piece to the end of list @lru, unless it is on that list already. */
void gm_victim_enlist(struct gm_piece *piece, enum gm_lru lru)
{
	struct gm_device *device = piece->alloc->device;

	gm_assert_locked(device->core);
	if (lru == piece->lru)
		return;
	if (piece->lru != GM_LRU_NONE)
		TAILQ_REMOVE(&device->lru[piece->lru], piece, lru_link);
	if (lru != GM_LRU_NONE)
		TAILQ_INSERT_TAIL(&device->lru[lru], piece, lru_link);
	piece->lru = lru;
}

enum gm_lru gm_piece_lru(const struct gm_piece *piece)
{
	const struct gm_alloc *alloc = piece->alloc;

	if (!gm_piece_resident(piece) || piece->motion == GM_LEAVING || gm_alloc_pinned(alloc) ||
	    alloc->loading)
		return GM_LRU_NONE;
	return alloc->deleted ? GM_LRU_DELETED : GM_LRU_NAMED;
}

void gm_piece_touch(struct gm_piece *piece)
{
	enum gm_lru lru = piece->lru;

	piece->alloc->touched = gm_now_ms();
	gm_victim_enlist(piece, GM_LRU_NONE);
	gm_victim_enlist(piece, lru);
}

/* The candidate after @piece, or the first if that is NULL. */
struct gm_piece *gm_victim_next(struct gm_device *device, struct gm_piece *piece)
{
	struct gm_piece *next =
		piece ? TAILQ_NEXT(piece, lru_link) : TAILQ_FIRST(&device->lru[GM_LRU_DELETED]);

	gm_assert_locked(device->core);
	if (next || (piece && piece->lru == GM_LRU_NAMED))
		return next;
	return TAILQ_FIRST(&device->lru[GM_LRU_NAMED]);
}

/* The first piece that can be swapped out now, or NULL. */
struct gm_piece *gm_victim_pick(struct gm_device *device)
{
	int64_t room = gm_staging_room(device->core);
	struct gm_piece *piece = room ? gm_victim_next(device, NULL) : NULL;
	unsigned int skips = 0;

	for (; piece && skips < GM_SKIPS_MOST; piece = gm_victim_next(device, piece)) {
		if (gm_piece_stage_size(piece) > room)
			skips++;
		else if (piece->motion == GM_STILL)
			return piece;
	}
	return NULL;
}
