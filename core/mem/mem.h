/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What the core's files share. Everything here is called with gm_core.lock held, and returns with
 * it held. A function that takes a gm_op or a gm_claim, or is marked "unlocks", may drop it
 * meanwhile.
 *
 * A "step" returns 0 if there was nothing to do, and then has not dropped the lock; 1 if it did
 * something, and the caller must look again; or a negative errno.
 */
#ifndef GM_CORE_MEM_MEM_H
#define GM_CORE_MEM_MEM_H

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/clock.h"
#include "core/mem/types.h"

#define gm_for_each_piece(piece, alloc) \
	for (uint32_t at_ = 0; at_ < (alloc)->count && ((piece) = (alloc)->pieces[at_]); at_++)

#define gm_for_each_alloc(alloc, device)                          \
	for ((alloc) = gm_device_alloc_after(device, 0); (alloc); \
	     (alloc) = gm_device_alloc_after(device, (alloc)->handle))

/* The devices that lie on @device's GPU, itself included. */
#define gm_for_each_sibling(sibling, device)                                            \
	for ((sibling) = (device)->core->devices;                                       \
	     (sibling) < (device)->core->devices + (device)->core->config.device_count; \
	     (sibling)++)                                                               \
		if ((sibling)->gpu == (device)->gpu)

static inline uint64_t gm_round_up(uint64_t value, uint64_t unit)
{
	return (value + unit - 1) & ~(unit - 1);
}

static inline int64_t gm_round_down(int64_t value, uint64_t unit)
{
	return value & -(int64_t)unit;
}

static inline void gm_lock(struct gm_core *core)
{
	pthread_mutex_lock(&core->lock);
}

static inline void gm_unlock(struct gm_core *core)
{
	pthread_mutex_unlock(&core->lock);
}

/* wait.c */
uint64_t gm_now_ms(void);
void gm_wait_ms(struct gm_core *core, pthread_cond_t *cond, uint64_t ms); /* unlocks */
bool gm_op_park(struct gm_op *op, struct gm_core *core);
void gm_op_sleep(struct gm_op *op, struct gm_core *core);
int gm_gate_enter(struct gm_op *op, struct gm_core *core, bool *gate);
void gm_gate_leave(struct gm_core *core, bool *gate);

/* device.c */
void gm_device_notify(struct gm_device *device, enum gm_event_kind kind, uint64_t bytes);
int gm_device_check(struct gm_device *device, int err);
int gm_device_use(struct gm_op *op, struct gm_device *device);
void gm_device_unuse(struct gm_device *device);
void gm_device_close(struct gm_device *device); /* unlocks */
bool gm_gpu_vacant(const struct gm_device *device);
void gm_gpu_give_up(struct gm_op *op, struct gm_device *device);
void gm_device_refresh(struct gm_device *device); /* unlocks */
void gm_device_probe(struct gm_op *op, struct gm_device *device);
int gm_device_measure(struct gm_device *device, int64_t *ceiling); /* driver_lock only */
int gm_device_ask_free(struct gm_device *device, uint64_t *bytes); /* unlocks */

/* The most that the device may hold now. */
static inline int64_t gm_device_cap(const struct gm_device *device)
{
	return MIN(MIN(device->limit, device->reserve_cap), device->ceiling);
}

static inline uint64_t gm_device_extent_max(const struct gm_device *device)
{
	uint64_t most = MIN(GM_EXTENT_MAX, (uint64_t)device->limit / 16);

	return MAX((uint64_t)gm_round_down((int64_t)most, device->granule), device->granule);
}

/* Room in regions that no piece has. */
static inline int64_t gm_device_holes(const struct gm_device *device)
{
	return device->region_bytes - device->block_bytes + device->retired_bytes;
}

/* Whether a lowered limit forbids growth, even into memory that we already hold. */
static inline bool gm_device_overfull(const struct gm_device *device)
{
	return device->bytes - device->spare_bytes - device->scratch_bytes > device->limit;
}

/* fence.c */
uint64_t gm_frontier(const struct gm_device *device);
int gm_frontier_step(struct gm_op *op, struct gm_device *device, uint64_t number);
struct gm_copy *gm_copy_new(struct gm_piece *piece);
struct gm_copy *gm_copy_new_write(struct gm_piece *piece, uint32_t from, uint32_t to);
void gm_copy_set_buffer(struct gm_copy *copy, struct gm_buffer *buffer, const char *data);
int gm_copy_submit(struct gm_copy *copy); /* unlocks */
int gm_copy_promise(struct gm_copy *copy); /* unlocks */
void gm_copy_end(struct gm_copy *copy, int err);
bool gm_copy_poll(struct gm_copy *copy); /* unlocks */
int gm_copy_wait(struct gm_op *op, struct gm_copy *copy);
int gm_copy_finish(struct gm_op *op, struct gm_copy *copy);
void gm_copy_put(struct gm_copy *copy);
void gm_copies_reap(struct gm_op *op, struct gm_device *device, unsigned int uploads);
struct gm_copy *gm_writes_find(const struct gm_piece *piece, uint32_t from, uint32_t to);
int gm_writes_step(struct gm_op *op, struct gm_copy *write);
int gm_writes_settle(struct gm_op *op, struct gm_piece *piece);
void gm_writes_forget(struct gm_piece *piece);

/* buffer.c */
struct gm_buffer *gm_buffer_take(struct gm_core *core, size_t likely_size); /* unlocks */
struct gm_buffer *gm_buffer_get(struct gm_buffer *buffer); /* needs no lock */
void gm_buffers_release(struct gm_core *core, uint64_t freed_by); /* with no lock */

/* extent.c */
int gm_extent_create(struct gm_op *op, struct gm_device *device, uint64_t size, bool scratch,
		     struct gm_extent **extent);
void gm_extent_free(struct gm_device *device, struct gm_extent *extent, uint64_t last_use);
struct gm_extent *gm_spare_find(struct gm_device *device, uint64_t least, uint64_t most);
void gm_spare_take(struct gm_device *device, struct gm_extent *extent);
int gm_spare_step(struct gm_op *op, struct gm_device *device, uint64_t freed_by);
void gm_scratch_end(struct gm_op *op, struct gm_device *device, uint64_t size);

/* place.c */
unsigned int gm_size_class(uint64_t size);
int gm_region_add(struct gm_device *device, struct gm_extent *extent, struct gm_region **region);
void gm_region_drop_if_empty(struct gm_device *device, struct gm_region *region);
int gm_regions_step(struct gm_op *op, struct gm_device *device);
int gm_place_block(struct gm_device *device, struct gm_region *region, uint64_t size,
		   struct gm_place *place);
void gm_place_extent(struct gm_device *device, struct gm_extent *extent, struct gm_place *place);
int gm_place_resize(struct gm_device *device, struct gm_place *place, uint64_t size);
bool gm_place_annex_region(struct gm_device *device, struct gm_place *place);
void gm_place_free(struct gm_device *device, struct gm_place *place, uint64_t last_use);

static inline struct gm_region *gm_block_region(const struct gm_range *block)
{
	return (struct gm_region *)block->span;
}

static inline struct gm_extent *gm_place_base(const struct gm_place *place)
{
	return place->block ? gm_block_region(place->block)->extent : place->extent;
}

static inline uint64_t gm_place_address(const struct gm_place *place)
{
	return gm_place_base(place)->memory.address + (place->block ? place->block->offset : 0);
}

static inline uint64_t gm_place_size(const struct gm_place *place)
{
	return place->block ? place->block->size : place->extent->memory.size;
}

/* staging.c */
int64_t gm_staging_room(const struct gm_core *core);
int gm_stage_new(struct gm_op *op, struct gm_device *device, uint32_t size,
		 struct gm_stage **stage);
void gm_stage_shrink(struct gm_op *op, struct gm_piece *piece);
void gm_stage_set_clean(struct gm_stage *stage, struct gm_piece *piece);
void gm_stage_free(struct gm_stage *stage);
void gm_stage_put(struct gm_stage *stage);
int gm_chunk_create(struct gm_core *core, size_t size, struct gm_chunk **chunk); /* unlocks */
int gm_chunk_prepare(struct gm_op *op, struct gm_device *device, struct gm_chunk *chunk);
void gm_chunk_destroy(struct gm_core *core, struct gm_chunk *chunk); /* unlocks */
int gm_chunks_step(struct gm_device *device, uint64_t freed_by); /* unlocks */

/* warm.c */
int gm_warm_start(struct gm_core *core); /* with no lock */
uint64_t gm_warm_bytes(const struct gm_core *core);
int gm_warm_take(struct gm_core *core, struct gm_stage *stage);
void gm_warm_put(struct gm_core *core, struct gm_stage *stage);
int gm_warm_release_step(struct gm_core *core, uint64_t keep, uint64_t freed_by); /* unlocks */
void gm_warm_leave(struct gm_device *device);

/* piece.c */
void gm_piece_count(const struct gm_piece *piece, struct gm_tally *tally, int sign);
uint32_t gm_piece_needs(const struct gm_piece *piece);
enum gm_lru gm_piece_lru(const struct gm_piece *piece);
void gm_piece_begin(struct gm_piece *piece);
void gm_piece_end(struct gm_piece *piece);
void gm_pieces_begin(struct gm_alloc *alloc);
void gm_pieces_end(struct gm_alloc *alloc);
int gm_piece_append(struct gm_alloc *alloc, struct gm_place *place, struct gm_stage *stage);
void gm_piece_drop_last(struct gm_alloc *alloc);
void gm_piece_set_place(struct gm_piece *piece, const struct gm_place *place);
void gm_piece_drop_clean(struct gm_piece *piece);
void gm_piece_touch(struct gm_piece *piece);
struct gm_piece *gm_lru_next(struct gm_device *device, struct gm_piece *piece);
struct gm_piece *gm_lru_victim(struct gm_device *device);
struct gm_piece *gm_piece_at(const struct gm_alloc *alloc, uint64_t position);
bool gm_pieces_moving(const struct gm_alloc *alloc, uint64_t from);
void gm_pieces_await(struct gm_op *op, struct gm_alloc *alloc, uint64_t from);

static inline struct gm_piece *gm_piece_last(const struct gm_alloc *alloc)
{
	return alloc->count ? alloc->pieces[alloc->count - 1] : NULL;
}

static inline bool gm_piece_resident(const struct gm_piece *piece)
{
	return piece->place.extent || piece->place.block;
}

/* What the piece takes of staging once it is swapped out. */
static inline uint32_t gm_piece_stage_size(const struct gm_piece *piece)
{
	return piece->stage ? piece->stage->size : piece->granted;
}

/* alloc.c */

/** struct gm_walk - a place among a device's allocations. Set @device, and zero the rest. */
struct gm_walk {
	struct gm_device *device;
	uint64_t handle, visited;
};

struct gm_alloc *gm_alloc_after(struct gm_core *core, uint64_t handle);
struct gm_alloc *gm_device_alloc_after(struct gm_device *device, uint64_t handle);
struct gm_alloc *gm_walk_next(struct gm_walk *walk); /* unlocks */
void gm_alloc_notify(struct gm_alloc *alloc, enum gm_event_kind kind, uint64_t bytes);
void gm_alloc_set_size(struct gm_alloc *alloc, uint64_t size);
void gm_alloc_set_pins(struct gm_alloc *alloc, bool pin, uint32_t holds);
void gm_alloc_unref(struct gm_alloc *alloc);
int gm_alloc_check(const struct gm_alloc *alloc, uint64_t generation);
bool gm_device_discard_one(struct gm_device *device);

static inline bool gm_alloc_pinned(const struct gm_alloc *alloc)
{
	return alloc->pin || alloc->holds;
}

/* Where the bytes that need memory end, counted like a piece's offset. */
static inline uint64_t gm_alloc_end(const struct gm_alloc *alloc)
{
	uint64_t size = MAX(alloc->size, alloc->growing);

	return size ? alloc->start + size : 0;
}

/* account.c */
int gm_account_charge(struct gm_alloc *alloc, uint64_t bytes);
void gm_account_settle(struct gm_alloc *alloc);
bool gm_account_is_settled(const struct gm_alloc *alloc);
int gm_account_transfer(struct gm_alloc *alloc, uid_t uid);

/* resize.c: with the allocation's gate */
int gm_alloc_grow(struct gm_claim *claim, struct gm_alloc *alloc, uint64_t size);
void gm_alloc_commit(struct gm_op *op, struct gm_alloc *alloc, uint64_t size);
int gm_alloc_leave_region(struct gm_claim *claim, struct gm_alloc *alloc);

/* move.c */
void gm_moves_init(struct gm_moves *moves);
int gm_move_start(struct gm_op *op, struct gm_moves *moves, struct gm_piece *piece,
		  struct gm_place *place);
int gm_move_now(struct gm_op *op, struct gm_piece *piece, struct gm_place *place);
bool gm_moves_full(const struct gm_moves *moves);
int gm_moves_step(struct gm_op *op, struct gm_moves *moves, bool wait);
int gm_moves_drain(struct gm_op *op, struct gm_moves *moves);

/* compact.c */
int gm_piece_trim(struct gm_op *op, struct gm_piece *piece);
int gm_compact_step(struct gm_op *op, struct gm_device *device, uint64_t pass);
int gm_compact_all(struct gm_op *op, struct gm_device *device);
int gm_compact_lone(struct gm_op *op, struct gm_alloc *alloc);

/* claim.c */
void gm_claim_init(struct gm_claim *claim, struct gm_op *op, struct gm_device *device);
int64_t gm_claim_room(const struct gm_claim *claim);
void gm_claim_set(struct gm_claim *claim, int64_t bytes);
int gm_claim_gate(struct gm_claim *claim, uint64_t bytes);
int gm_claim_open(struct gm_claim *claim, uint64_t bytes, bool may_spill);
int gm_claim_open_block(struct gm_claim *claim, uint64_t size);
int gm_claim_extent(struct gm_claim *claim, uint64_t least, uint64_t most, struct gm_place *place);
int gm_claim_block(struct gm_claim *claim, uint64_t size, struct gm_place *place);
int gm_claim_drain(struct gm_claim *claim);
int gm_claim_close(struct gm_claim *claim, int err);

/* paper.c */
struct gm_paper {
	struct gm_device *device;
	int64_t whole, holes, staging;
	struct gm_piece *victim; /* the next */
	unsigned int skips;
};

void gm_paper_begin(struct gm_paper *paper, const struct gm_claim *claim);
bool gm_paper_evict_piece(struct gm_paper *paper, const struct gm_piece *piece);
int64_t gm_paper_room(const struct gm_paper *paper);
int64_t gm_paper_take_some(struct gm_paper *paper, int64_t bytes);
bool gm_paper_take(struct gm_paper *paper, int64_t bytes, bool small);

/* reclaim.c */

/** struct gm_need - the place that is wanted next. A size of 0 only sheds an excess. */
struct gm_need {
	uint64_t size;
	uint64_t most; /* a spare extent up to this size will do too */
	bool small;
};

int64_t gm_reclaim_whole(const struct gm_claim *claim);
int64_t gm_reclaim_holes(const struct gm_claim *claim);
bool gm_reclaim_await_others(struct gm_claim *claim);
int gm_reclaim(struct gm_claim *claim, struct gm_need need);
bool gm_reclaim_retry(struct gm_claim *claim, int *err);
void gm_reclaim_shed(struct gm_op *op, struct gm_device *device);

/* reserve.c */
struct gm_reserve *gm_reserve_new(struct gm_device *device, uint64_t bytes, const void *owner);
void gm_reserve_set_cap(struct gm_device *device, struct gm_reserve *reserve, int64_t cap);
void gm_reserve_end(struct gm_device *device, struct gm_reserve *reserve);
void gm_reserves_expire(struct gm_device *device, uint64_t now);
void gm_reserves_charge_context(struct gm_device *device, int64_t bytes);

/* stats.c */
void gm_latency_record(struct gm_device *device, enum gm_latency kind, uint64_t began_ns);

/* residency.c */
int gm_set_load(struct gm_claim *claim, struct gm_alloc *const *set, size_t count, bool to_pin);
void gm_alloc_shield(struct gm_alloc *alloc, bool shielded);

/* read.c */
int gm_read_gather(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size,
		   struct gm_buffer *buffer, struct gm_copy **last);
int gm_read_into(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size,
		 struct gm_buffer **buffer);

/* window.c */
bool gm_cursor_advance(struct gm_cursor *cursor, const struct gm_alloc *alloc, uint64_t offset,
		       size_t size);
void gm_windows_fill(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset);
struct gm_buffer *gm_windows_read(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset,
				  struct iovec *iov);
void gm_windows_drop(struct gm_core *core, const struct gm_alloc *alloc, uint64_t made_by);

/* write.c */

/**
 * struct gm_source - where a write's bytes come from.
 * @fill: store up to @size bytes, from @done on, at @from in a piece that is still. Return how
 *	many, or 0 to be called again after the lock was dropped.
 */
struct gm_source {
	ssize_t (*fill)(struct gm_op *op, const struct gm_source *source, uint64_t done,
			struct gm_piece *piece, uint32_t from, size_t size);
	struct gm_buffer *buffer;
	const char *data;
	struct gm_alloc *alloc;
	uint64_t offset;
};

ssize_t gm_write_from(struct gm_op *op, struct gm_alloc *alloc, uint64_t offset, size_t size,
		      const struct gm_source *source);
ssize_t gm_write_piece(struct gm_op *op, struct gm_piece *piece, uint32_t from, size_t size,
		       struct gm_buffer *buffer, const char *data);
int gm_write_prepare(struct gm_op *op, struct gm_piece *piece, uint32_t from, uint32_t to);

/* keeper.c */
int gm_keeper_start(struct gm_device *device); /* with no lock */
void gm_keeper_release(struct gm_op *op, struct gm_device *device, uint64_t freed_by);

#endif
