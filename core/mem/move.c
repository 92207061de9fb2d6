// SPDX-License-Identifier: Apache-2.0
/*
 * Moving a piece: out to staging, in from there, or within the device.
 *
 * All three take the same steps. The piece is marked as moving, which keeps writers away; its
 * pending writes finish; the copy starts; and once that has succeeded, the piece switches to its
 * new location. Until then readers use the old bytes, so a move that fails loses nothing.
 */
#include "core/mem/mem.h"

/* Two extents in flight keep the link busy while the next is prepared. Blocks need more. */
#define AHEAD_PIECES 2
#define AHEAD_BYTES (16 * GM_MIB)
#define AHEAD_MOST 256
#define LINK_MEMORY (4096.0 * GM_MIB) /* older swaps fade while this much is moved */

void gm_moves_init(struct gm_moves *moves)
{
	*moves = (struct gm_moves){ 0 };
	STAILQ_INIT(&moves->list);
}

bool gm_moves_full(const struct gm_moves *moves)
{
	return moves->count >= AHEAD_MOST ||
	       (moves->count >= AHEAD_PIECES && moves->bytes >= AHEAD_BYTES);
}

/* The stage that the move copies to or from, or NULL. */
static struct gm_stage *move_stage(const struct gm_move *move)
{
	return move->piece->motion == GM_ARRIVING ? move->piece->stage : move->stage;
}

/* No swap may start in a chunk that is being packed. */
static void await_packer(struct gm_op *op, const struct gm_stage *stage)
{
	struct gm_core *core = stage->device->core;

	while (stage->sealed || gm_stage_chunk(stage) == core->packing)
		gm_op_sleep(op, core);
}

static void use_stage(struct gm_copy *copy, struct gm_stage *stage, uint32_t from)
{
	copy->transfer.host = &gm_stage_chunk(stage)->host;
	copy->transfer.data = gm_stage_data(stage) + from;
	stage->swap = copy;
}

static void move_describe(const struct gm_move *move, struct gm_transfer *transfer)
{
	const struct gm_piece *piece = move->piece;

	transfer->size = piece->valid;
	if (piece->motion == GM_SHIFTING) {
		transfer->kind = GM_MOVE;
		transfer->address = gm_place_address(&move->place);
		transfer->source = gm_place_address(&piece->place);
		transfer->source_gpu = piece->alloc->device->gpu;
		transfer->source_memory = &gm_place_base(&piece->place)->memory;
		return;
	}
	transfer->kind = move->stage ? GM_SWAP_OUT : GM_SWAP_IN;
	transfer->address = gm_place_address(move->stage ? &piece->place : &move->place);
	use_stage(move->copy, move_stage(move), 0);
}

static int move_submit(struct gm_op *op, struct gm_move *move)
{
	struct gm_piece *piece = move->piece;
	int err = 0;

	if (piece->motion == GM_LEAVING)
		err = gm_stage_new(op, piece->alloc->device, piece->granted, &move->stage);
	if (!err)
		err = gm_writes_settle(op, piece);
	if (err || !piece->valid)
		return err;
	/* Park now, because with sync_copies the submission itself waits for the copy. */
	if (piece->motion != GM_SHIFTING) {
		gm_op_park(op, piece->alloc->device->core);
		await_packer(op, move_stage(move));
	}
	move->copy = gm_copy_new_move(piece->alloc->device);
	if (!move->copy)
		return -ENOMEM;
	move_describe(move, &move->copy->transfer);
	move->copy->transfer.request = op;
	move->submitted_ns = gm_now_ns();
	return gm_copy_submit_unlocks(move->copy);
}

static void measure_link(const struct gm_move *move)
{
	const struct gm_piece *piece = move->piece;
	struct gm_link *link = &piece->alloc->device->links[piece->motion == GM_LEAVING];
	double kept = 1 - piece->valid / LINK_MEMORY;
	uint64_t now = gm_now_ns();

	link->bytes = link->bytes * kept + piece->valid;
	link->ns = link->ns * kept + (double)(now - MAX(move->submitted_ns, link->ended_ns));
	link->ended_ns = now;
}

static void move_commit(struct gm_move *move)
{
	struct gm_piece *piece = move->piece;
	struct gm_stats *totals = &piece->alloc->device->totals;

	if (move->copy && piece->motion != GM_SHIFTING && !piece->small)
		measure_link(move);
	if (piece->motion == GM_LEAVING) {
		piece->stage = move->stage;
		totals->swap_out_bytes += piece->valid;
		gm_latency_record(piece->alloc->device, GM_LATENCY_SWAP_OUT, move->began_ns);
		gm_alloc_notify(piece->alloc, GM_EVENT_SWAP_OUT, piece->granted);
	} else if (piece->motion == GM_ARRIVING) {
		totals->swap_in_bytes += piece->valid;
		gm_latency_record(piece->alloc->device, GM_LATENCY_SWAP_IN, move->began_ns);
		gm_alloc_notify(piece->alloc, GM_EVENT_SWAP_IN, piece->granted);
	}
	gm_piece_set_place(piece, &move->place);
}

/* Commit the move, or after @err undo it. Its copy, if any, has ended. */
static int move_end(struct gm_move *move, int err)
{
	struct gm_piece *piece = move->piece;
	struct gm_alloc *alloc = piece->alloc;

	if (move_stage(move))
		move_stage(move)->swap = NULL;
	gm_piece_begin(piece);
	if (err) {
		gm_place_free(alloc->device, &move->place, 0);
		gm_stage_free(move->stage);
	} else {
		move_commit(move);
	}
	piece->motion = GM_STILL;
	gm_piece_end(piece);
	pthread_cond_broadcast(&alloc->device->core->changed);
	gm_copy_put(move->copy);
	free(move);
	gm_alloc_unref(alloc);
	return err;
}

static void evict_clean(struct gm_piece *piece)
{
	gm_piece_begin(piece);
	gm_piece_set_place(piece, &(struct gm_place){ 0 });
	gm_piece_end(piece);
	gm_alloc_notify(piece->alloc, GM_EVENT_SWAP_OUT, piece->granted);
}

static struct gm_move *move_new(struct gm_piece *piece, const struct gm_place *place)
{
	struct gm_move *move = calloc(1, sizeof(*move));

	if (!move)
		return NULL;
	move->piece = piece;
	move->began_ns = gm_now_ns();
	piece->alloc->refs++;
	gm_piece_begin(piece);
	if (place) {
		move->place = *place;
		piece->motion = gm_piece_resident(piece) ? GM_SHIFTING : GM_ARRIVING;
	} else {
		piece->motion = GM_LEAVING;
	}
	gm_piece_end(piece);
	return move;
}

/* Start moving a piece to @place, which is consumed even on failure; or with NULL, to staging. */
int gm_move_start(struct gm_op *op, struct gm_moves *moves, struct gm_piece *piece,
		  struct gm_place *place)
{
	struct gm_move *move;
	int err;

	if (!place && piece->stage) {
		evict_clean(piece);
		return 0;
	}
	move = move_new(piece, place);
	if (!move) {
		if (place)
			gm_place_free(piece->alloc->device, place, 0);
		return -ENOMEM;
	}
	err = move_submit(op, move);
	if (err || !move->copy)
		return move_end(move, err);
	STAILQ_INSERT_TAIL(&moves->list, move, link);
	moves->count++;
	moves->bytes += move->copy->transfer.size;
	return 0;
}

/* A step that finishes the oldest move; without @wait it may drop the lock and still return 0. */
int gm_moves_step(struct gm_op *op, struct gm_moves *moves, bool wait)
{
	struct gm_move *move = STAILQ_FIRST(&moves->list);
	int err;

	if (!move || (!wait && !gm_copy_poll_unlocks(move->copy)))
		return 0;
	STAILQ_REMOVE_HEAD(&moves->list, link);
	moves->count--;
	moves->bytes -= move->copy->transfer.size;
	err = move_end(move, gm_copy_wait(op, move->copy));
	return err ? err : 1;
}

/* Finish them all. Return the first error. */
int gm_moves_drain(struct gm_op *op, struct gm_moves *moves)
{
	int step, err = 0;

	while ((step = gm_moves_step(op, moves, true)))
		if (step < 0 && !err)
			err = step;
	return err;
}

int gm_move_now(struct gm_op *op, struct gm_piece *piece, struct gm_place *place)
{
	struct gm_moves moves;
	int err;

	gm_moves_init(&moves);
	err = gm_move_start(op, &moves, piece, place);
	return err ? err : gm_moves_drain(op, &moves);
}

static int upload_end(struct gm_op *op, struct gm_piece *piece, uint32_t from, uint64_t address)
{
	struct gm_copy *copy;
	int err;

	await_packer(op, piece->stage);
	copy = gm_copy_new(piece);
	if (!copy)
		return -ENOMEM;
	copy->transfer.kind = GM_SWAP_IN;
	copy->transfer.address = address;
	copy->transfer.size = piece->valid - from;
	use_stage(copy, piece->stage, from);
	err = gm_copy_submit_unlocks(copy) ?: gm_copy_wait(op, copy);
	piece->stage->swap = NULL;
	gm_copy_put(copy);
	if (!err)
		piece->alloc->device->totals.swap_in_bytes += piece->valid - from;
	return err;
}

/*
 * Swap in as much of a swapped piece's end as fills the extent @place, which it takes over even on
 * failure. The caller has the allocation's gate, so nobody else can write or move the piece.
 */
int gm_move_end_in(struct gm_op *op, struct gm_piece *piece, struct gm_place *place)
{
	uint32_t size = (uint32_t)gm_place_size(place), from = piece->size - size;
	int err;

	if (!from)
		return gm_move_now(op, piece, place);
	err = piece->valid > from ? upload_end(op, piece, from, gm_place_address(place)) : 0;
	if (err) {
		gm_place_free(piece->alloc->device, place, 0);
		return err;
	}
	err = gm_piece_split(piece, place);
	if (!err)
		gm_alloc_notify(piece->alloc, GM_EVENT_SWAP_IN, size);
	return err;
}
