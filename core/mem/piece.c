// SPDX-License-Identifier: Apache-2.0
/*
 * Pieces, and the counters and lists that follow from their state.
 *
 * Nothing else adds to a tally or puts a piece on a list. To change a piece, or a fact about its
 * allocation that bears on it, call gm_piece_begin(), change it, and call gm_piece_end(), all
 * without dropping the lock.
 */
#include "core/mem/mem.h"

static uint32_t piece_tail(const struct gm_piece *piece)
{
	bool fixed = !gm_piece_resident(piece) || piece->alloc->attaches || piece->alloc->mapped;

	return fixed || piece->motion == GM_LEAVING ? 0 : piece->size - piece->granted;
}

void gm_piece_count(const struct gm_piece *piece, struct gm_tally *tally, int sign)
{
	int64_t granted = sign * (int64_t)piece->granted;

	if (piece->alloc->deleted)
		tally->deleted += granted;
	if (piece->motion != GM_STILL)
		tally->moving += sign;
	if (!gm_piece_resident(piece)) {
		tally->swapped += piece->stage ? granted : 0;
		return;
	}
	tally->used += granted;
	if (gm_alloc_pinned(piece->alloc))
		tally->pinned += granted;
	if (piece->alloc->mapped && !gm_alloc_firm(piece->alloc))
		tally->leased += granted;
	if (piece->motion == GM_LEAVING)
		tally->leaving[piece->small] += sign * (int64_t)piece->size;
	tally->tails[piece->small] += sign * (int64_t)piece_tail(piece);
}

/* How much of the piece its allocation needs. */
uint32_t gm_piece_needs(const struct gm_piece *piece)
{
	uint64_t unit = piece->small ? GM_RANGE_ALIGN : piece->alloc->device->granule;
	uint64_t end = gm_alloc_end(piece->alloc);

	if (end <= piece->offset)
		return 0;
	return (uint32_t)MIN(piece->size, gm_round_up(end - piece->offset, unit));
}

static void piece_list(struct gm_piece *piece, enum gm_lru lru, bool has_tail)
{
	struct gm_device *device = piece->alloc->device;

	gm_victim_enlist(piece, lru);
	if (has_tail && !piece->has_tail)
		TAILQ_INSERT_TAIL(&device->tails, piece, tail_link);
	else if (!has_tail && piece->has_tail)
		TAILQ_REMOVE(&device->tails, piece, tail_link);
	piece->has_tail = has_tail;
}

static void piece_tally(const struct gm_piece *piece, int sign)
{
	struct gm_device *device = piece->alloc->device;

	gm_piece_count(piece, &device->tally, sign);
	gm_piece_count(piece, &gm_account_find(device, piece->alloc->uid)->tally, sign);
}

void gm_piece_begin(struct gm_piece *piece)
{
	gm_assert_locked(piece->alloc->device->core);
	piece_tally(piece, -1);
}

void gm_piece_end(struct gm_piece *piece)
{
	struct gm_device *device = piece->alloc->device;
	bool resident = gm_piece_resident(piece);
	uint32_t was_granted = piece->granted;

	gm_assert_locked(piece->alloc->device->core);
	if (resident)
		piece->size = (uint32_t)gm_place_size(&piece->place);
	piece->granted = gm_piece_needs(piece);
	if (!resident)
		piece->size = piece->granted;
	/* A clean copy must cover whatever the piece may grow into without a write. */
	if (resident && piece->stage && piece->stage->size != piece->size && !device->lost)
		gm_piece_drop_clean(piece);
	if (piece->stage) {
		piece->stage->piece = piece;
		gm_stage_set_clean(piece->stage, resident && !device->lost ? piece : NULL);
		if (resident)
			gm_staging_repay(device);
		else
			gm_stage_shrink(piece->stage, piece->size);
	}
	gm_piece_changed(piece);
	piece->fetched &= piece->alloc->loading;
	piece_list(piece, gm_piece_lru(piece), piece_tail(piece));
	piece_tally(piece, 1);
	if (piece->granted > was_granted)
		gm_policy_grow(piece->alloc, piece->granted - was_granted);
}

void gm_pieces_begin(struct gm_alloc *alloc)
{
	struct gm_piece *piece;

	gm_for_each_piece(piece, alloc)
		gm_piece_begin(piece);
}

void gm_pieces_end(struct gm_alloc *alloc)
{
	struct gm_piece *piece;

	gm_for_each_piece(piece, alloc)
		gm_piece_end(piece);
}

/* Between begin and end: free the piece's place, and give it @place, which may be empty. */
void gm_piece_set_place(struct gm_piece *piece, const struct gm_place *place)
{
	gm_place_free(piece->alloc->device, &piece->place, piece->last_use);
	piece->place = *place;
	piece->zeroed = false;
	if (gm_piece_resident(piece))
		piece->small = place->block != NULL;
	if (place->block)
		place->block->owner = piece;
}

/* The array doubles when its length reaches a power of two. */
static int pieces_make_room(struct gm_alloc *alloc)
{
	bool inside = alloc->pieces == &alloc->only;
	struct gm_piece **pieces;

	if (!alloc->count || !powerof2(alloc->count))
		return 0;
	pieces = realloc(inside ? NULL : alloc->pieces,
			 sizeof(struct gm_piece *) * 2 * alloc->count);
	if (!pieces)
		return -ENOMEM;
	if (inside)
		pieces[0] = alloc->only;
	alloc->pieces = pieces;
	return 0;
}

/* Add a piece like @model, in @place. It takes over that and the stage, even when it fails. */
int gm_piece_add(struct gm_alloc *alloc, struct gm_place *place, struct gm_piece *model)
{
	const struct gm_piece *last = gm_piece_last(alloc);
	struct gm_core *core = alloc->device->core;
	struct gm_piece *piece = NULL;

	if (!pieces_make_room(alloc) && !gm_save_enter(core, &model->saved, GM_RECORD_PIECE))
		piece = last ? malloc(sizeof(*piece)) : &alloc->first;
	if (!piece) {
		gm_save_leave(core, &model->saved);
		gm_place_free(alloc->device, place, 0);
		gm_stage_free(model->stage);
		return -ENOMEM;
	}
	*piece = *model;
	piece->alloc = alloc;
	piece->offset = last ? last->offset + last->size : 0;
	piece->touched_at = alloc->device->policy.clock;
	piece->lru = GM_LRU_NONE;
	gm_piece_set_place(piece, place);
	alloc->pieces[alloc->count++] = piece;
	gm_piece_end(piece);
	return 0;
}

/* The same for a blank piece that lives in @place or in @stage. */
int gm_piece_append(struct gm_alloc *alloc, struct gm_place *place, struct gm_stage *stage)
{
	return gm_piece_add(alloc, place,
			    &(struct gm_piece){ .stage = stage, .size = stage ? stage->size : 0 });
}

/*
 * Make the end of a swapped piece, whose bytes are in the extent @place now, a piece of its own.
 * The caller has the allocation's gate. It takes over @place, even when it fails.
 */
int gm_piece_split(struct gm_piece *piece, struct gm_place *place)
{
	uint32_t keep = piece->size - (uint32_t)gm_place_size(place), at;
	struct gm_piece *end = calloc(1, sizeof(*end));
	struct gm_alloc *alloc = piece->alloc;

	if (!end || pieces_make_room(alloc) ||
	    gm_save_enter(alloc->device->core, &end->saved, GM_RECORD_PIECE)) {
		free(end);
		gm_place_free(alloc->device, place, 0);
		return -ENOMEM;
	}
	for (at = alloc->count++; alloc->pieces[at - 1] != piece; at--)
		alloc->pieces[at] = alloc->pieces[at - 1];
	alloc->pieces[at] = end;
	end->alloc = alloc;
	end->offset = piece->offset + keep;
	end->granted = piece->size - keep;
	end->valid = MAX(piece->valid, keep) - keep;
	end->gap = piece->gap;
	end->lru = GM_LRU_NONE;
	gm_piece_set_place(end, place);
	gm_piece_end(end);

	gm_piece_begin(piece);
	piece->size = keep;
	piece->valid = MIN(piece->valid, keep);
	gm_piece_end(piece);
	return 0;
}

/* Free the last piece, which must not be moving. */
void gm_piece_drop_last(struct gm_alloc *alloc)
{
	struct gm_piece *piece = alloc->pieces[--alloc->count];

	gm_piece_begin(piece);
	piece_list(piece, GM_LRU_NONE, false);
	gm_writes_forget(piece);
	gm_place_free(alloc->device, &piece->place, piece->last_use);
	gm_stage_free(piece->stage);
	gm_save_leave(alloc->device->core, &piece->saved);
	if (alloc->count)
		free(piece);
	else
		gm_policy_forget(alloc);
	if (!alloc->count && alloc->pieces != &alloc->only) {
		free(alloc->pieces);
		alloc->pieces = &alloc->only;
	}
	pthread_cond_broadcast(&alloc->device->core->room);
}

/*
 * Give the allocation new pieces, which are @stages and hold all its bytes from @start on. None may
 * be moving. Return 0, or -ENOMEM with no change.
 */
int gm_pieces_replace(struct gm_alloc *alloc, uint32_t start, struct gm_stage *const *stages,
		      uint32_t count)
{
	/* As pieces_make_room() expects, the array has room up to the next power of two. */
	struct gm_piece **pieces = calloc(2 * (size_t)count, sizeof(struct gm_piece *));
	struct gm_core *core = alloc->device->core;
	uint32_t made = 0;
	uint64_t offset = 0, end = alloc->size ? start + alloc->size : 0;

	while (pieces && made < count && (pieces[made] = calloc(1, sizeof(**pieces))) &&
	       !gm_save_enter(core, &pieces[made]->saved, GM_RECORD_PIECE))
		made++;
	if (!pieces || made < count) {
		for (uint32_t i = 0; pieces && i <= made && pieces[i]; i++) {
			gm_save_leave(core, &pieces[i]->saved);
			free(pieces[i]);
		}
		free(pieces);
		return -ENOMEM;
	}
	while (alloc->count)
		gm_piece_drop_last(alloc);
	alloc->first.saved = pieces[0]->saved;
	free(pieces[0]);
	pieces[0] = &alloc->first;
	alloc->pieces = pieces;
	alloc->start = start;
	for (uint32_t i = 0; i < count; offset += stages[i++]->size) {
		*pieces[i] = (struct gm_piece){
			.saved = pieces[i]->saved,
			.alloc = alloc,
			.offset = offset,
			.stage = stages[i],
			.touched_at = alloc->device->policy.clock,
			.size = stages[i]->size,
			.valid = (uint32_t)MIN(stages[i]->size, MAX(end, offset) - offset),
			.small = stages[i]->size < alloc->device->granule,
			.lru = GM_LRU_NONE,
		};
		alloc->count++;
		gm_piece_end(pieces[i]);
	}
	return 0;
}

/* The piece that contains @position, which is on the same scale as its offset; or NULL. */
struct gm_piece *gm_piece_at(const struct gm_alloc *alloc, uint64_t position)
{
	uint32_t low = 0, high = alloc->count;

	while (low < high) {
		uint32_t middle = low + (high - low) / 2;
		struct gm_piece *piece = alloc->pieces[middle];

		if (position < piece->offset)
			high = middle;
		else if (position - piece->offset >= piece->size)
			low = middle + 1;
		else
			return piece;
	}
	return NULL;
}

/* Whether the last piece moves, or any that reaches past @from. */
bool gm_pieces_moving(const struct gm_alloc *alloc, uint64_t from)
{
	for (uint32_t i = alloc->count; i--;) {
		if (alloc->pieces[i]->motion != GM_STILL)
			return true;
		if (alloc->pieces[i]->offset < from)
			break;
	}
	return false;
}

void gm_pieces_await(struct gm_op *op, struct gm_alloc *alloc, uint64_t from)
{
	while (gm_pieces_moving(alloc, from))
		gm_op_sleep(op, alloc->device->core);
}
