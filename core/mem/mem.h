/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The bottom of the core: where bytes lie, and how they move. It carries out what reclaim/ and io/
 * decide, and calls neither.
 *
 * In all three folders, a function is called with gm_core.lock held unless it says otherwise or is
 * declared in core.h. It may drop the lock for a while only if it takes a gm_op or a gm_claim, or
 * if its name ends in _unlocks. Whatever the caller looked up before may then have changed.
 *
 * A "step" does one unit of work. It returns 0 if there was nothing to do, and then has not dropped
 * the lock; 1 if it did something, and the caller must look again; or a negative errno.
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

#define gm_for_each_device(device, core)                                                           \
	for ((device) = (core)->devices; (device) < (core)->devices + (core)->config.device_count; \
	     (device)++)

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

/* save.c */
int gm_save_adopt(struct gm_core *core, struct gm_saved *saved, gm_slot slot);
int gm_save_enter(struct gm_core *core, struct gm_saved *saved, enum gm_core_record type);
void gm_save_mark(struct gm_core *core, struct gm_saved *saved, enum gm_core_record type);
void gm_save_leave(struct gm_core *core, struct gm_saved *saved);
void gm_save_flush(struct gm_core *core);
size_t gm_save_size(enum gm_core_record type);
bool gm_save_is_current(const struct gm_core *core, const struct gm_saved *saved,
			enum gm_core_record type);
int gm_save_keep(struct gm_core *core, gm_slot slot, int fd);
void gm_save_drop(struct gm_core *core, gm_slot slot);
void gm_save_slide_unlocks(struct gm_core *core, char *to, const char *from);

/* Follow any change to what an object's record holds with this, before the lock is dropped. */
static inline void gm_changed(struct gm_core *core, struct gm_saved *saved,
			      enum gm_core_record type)
{
	if (saved->counted && !saved->marked)
		gm_save_mark(core, saved, type);
}

static inline void gm_alloc_changed(struct gm_alloc *alloc)
{
	gm_changed(alloc->device->core, &alloc->saved, GM_RECORD_ALLOC);
}

static inline void gm_piece_changed(struct gm_piece *piece)
{
	gm_changed(piece->alloc->device->core, &piece->saved, GM_RECORD_PIECE);
}

static inline void gm_device_changed(struct gm_device *device)
{
	gm_changed(device->core, &device->saved, GM_RECORD_DEVICE);
}

static inline void gm_lock(struct gm_core *core)
{
	gm_mutex_lock(&core->lock);
}

static inline void gm_unlock(struct gm_core *core)
{
	if (core->saving.count)
		gm_save_flush(core);
	gm_mutex_unlock(&core->lock);
}

static inline void gm_assert_locked(const struct gm_core *core)
{
	gm_assert_held(&core->lock);
}

/* A call of the back end may take seconds, so none is made under the core's lock. */
static inline const struct gm_backend *gm_backend(const struct gm_core *core)
{
	gm_assert_not_held(&core->lock);
	return core->config.backend;
}

static inline bool gm_background_busy(const struct gm_core *core)
{
	for (unsigned int i = 0; i < core->config.device_count; i++)
		if (core->devices[i].idle_busy)
			return true;
	return core->warm.busy;
}

/* wait.c */
uint64_t gm_now_ms(void);
void gm_wait_ms_unlocks(struct gm_core *core, pthread_cond_t *cond, uint64_t ms);
bool gm_op_park(struct gm_op *op, struct gm_core *core);
void gm_op_sleep(struct gm_op *op, struct gm_core *core);
int gm_gate_enter(struct gm_op *op, struct gm_core *core, bool *gate);
void gm_gate_leave(struct gm_core *core, bool *gate);

/* device.c */
void gm_device_notify(struct gm_device *device, enum gm_event_kind kind, uint64_t bytes);
int gm_device_check(struct gm_device *device, int err);
int gm_device_use(struct gm_op *op, struct gm_device *device);
void gm_device_unuse(struct gm_device *device);
void gm_device_close_unlocks(struct gm_device *device);
void gm_device_refresh_unlocks(struct gm_device *device);
void gm_device_probe(struct gm_op *op, struct gm_device *device);
int gm_device_ask_free_unlocks(struct gm_device *device, uint64_t *bytes);
struct gm_reserve *gm_reserve_new(struct gm_device *device, uint64_t bytes, const void *owner,
				  uint64_t owner_id);
void gm_reserve_set_cap(struct gm_device *device, struct gm_reserve *reserve, int64_t cap);
void gm_reserve_end(struct gm_device *device, struct gm_reserve *reserve);
void gm_reserves_expire(struct gm_device *device, uint64_t now);
void gm_latency_record(struct gm_device *device, enum gm_latency kind, uint64_t began_ns);
void gm_warm_leave(struct gm_device *device);

/* The most that the device could hold without eating into the headroom. */
static inline int64_t gm_device_ceiling(const struct gm_device *device)
{
	return MAX(0, device->reach - (int64_t)device->headroom);
}

/* The most that the device may hold now. */
static inline int64_t gm_device_cap(const struct gm_device *device)
{
	return MIN(MIN(device->limit, device->reserve_cap), gm_device_ceiling(device));
}

static inline uint64_t gm_device_extent_max(const struct gm_device *device)
{
	uint64_t most = MIN(GM_EXTENT_MAX, (uint64_t)device->limit / 16);

	return MAX((uint64_t)gm_round_down((int64_t)most, device->granule), device->granule);
}

static inline int64_t gm_device_firm_bytes(const struct gm_device *device)
{
	return device->tally.pinned - device->tally.leased;
}

/* Bytes in regions that belong to no piece. */
static inline int64_t gm_device_holes(const struct gm_device *device)
{
	return device->region_bytes - device->block_bytes + device->retired_bytes;
}

/* Whether a lowered limit forbids growth, even into memory that we already hold. */
static inline bool gm_device_overfull(const struct gm_device *device)
{
	return device->bytes - device->spare_bytes - device->scratch_bytes > device->limit;
}

/* copies.c */
uint64_t gm_frontier(const struct gm_device *device);
int gm_frontier_step(struct gm_op *op, struct gm_device *device, uint64_t number);
struct gm_copy *gm_copy_new_move(struct gm_device *device);
struct gm_copy *gm_copy_new(struct gm_piece *piece);
struct gm_copy *gm_copy_new_write(struct gm_piece *piece, uint32_t from, uint32_t to);
void gm_copy_set_buffer(struct gm_copy *copy, struct gm_buffer *buffer, const char *data);
int gm_copy_submit_unlocks(struct gm_copy *copy);
int gm_copy_submit_async_unlocks(struct gm_copy *copy);
void gm_copy_end(struct gm_copy *copy, int err);
bool gm_copy_poll_unlocks(struct gm_copy *copy);
int gm_copy_wait(struct gm_op *op, struct gm_copy *copy);
int gm_copy_finish(struct gm_op *op, struct gm_copy *copy);
void gm_copy_put(struct gm_copy *copy);
void gm_copies_reap(struct gm_op *op, struct gm_device *device, unsigned int uploads);
struct gm_copy *gm_writes_find(const struct gm_piece *piece, uint32_t from, uint32_t to);
int gm_writes_step(struct gm_op *op, struct gm_copy *write);
int gm_writes_settle(struct gm_op *op, struct gm_piece *piece);
void gm_writes_forget(struct gm_piece *piece);

/* buffer.c */
struct gm_buffer *gm_buffer_take_unlocks(struct gm_core *core, size_t likely_size);
struct gm_buffer *gm_buffer_get(struct gm_buffer *buffer); /* needs no lock */
void gm_buffers_release(struct gm_core *core, uint64_t freed_by); /* with no lock */

/* extent.c */
int gm_extent_create(struct gm_op *op, struct gm_device *device, uint64_t size, bool scratch,
		     struct gm_extent **extent);
int gm_extent_import_unlocks(struct gm_device *device, int fd, uint64_t size, gm_slot slot,
			     struct gm_extent **extent);
void gm_extent_forbid_reuse(struct gm_device *device, struct gm_extent *extent);
struct gm_extent *gm_spare_find(struct gm_device *device, uint64_t least, uint64_t most);
void gm_spare_take(struct gm_device *device, struct gm_extent *extent);
int gm_spare_step(struct gm_op *op, struct gm_device *device, uint64_t freed_by);
void gm_scratch_end(struct gm_op *op, struct gm_device *device, uint64_t size);
unsigned int gm_size_class(uint64_t size);
int gm_region_add(struct gm_device *device, struct gm_extent *extent, struct gm_region **region);
void gm_region_drop_if_empty(struct gm_device *device, struct gm_region *region);
int gm_regions_step(struct gm_op *op, struct gm_device *device);
int gm_place_block(struct gm_device *device, struct gm_region *region, uint64_t size,
		   struct gm_place *place);
int gm_place_block_at(struct gm_device *device, struct gm_region *region, uint64_t offset,
		      uint64_t size, struct gm_place *place);
void gm_place_extent(struct gm_device *device, struct gm_extent *extent, struct gm_place *place);
int gm_place_resize(struct gm_device *device, struct gm_place *place, uint64_t size);
bool gm_place_take_over_region(struct gm_device *device, struct gm_place *place);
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

/* chunk.c */
int gm_chunk_create_unlocks(struct gm_core *core, size_t size, bool in_memory,
			    struct gm_chunk **chunk);
int gm_chunk_restore(struct gm_core *core, struct gm_device *device,
		     const struct gm_record_chunk *record, gm_slot slot, int fd,
		     struct gm_chunk **chunk);
int gm_chunk_prepare(struct gm_op *op, struct gm_device *device, struct gm_chunk *chunk);
void gm_chunk_destroy_unlocks(struct gm_core *core, struct gm_chunk *chunk);
void gm_chunk_cut_unlocks(struct gm_core *core, struct gm_chunk *chunk);
int gm_chunk_open(struct gm_core *core, struct gm_chunk *chunk);
void gm_chunk_close(struct gm_core *core, struct gm_chunk *chunk);
void gm_chunk_idle_if_empty(struct gm_core *core, struct gm_chunk *chunk);
struct gm_chunk *gm_chunk_reuse(struct gm_device *device, size_t size);
void gm_chunk_count(struct gm_chunk *chunk, int64_t bytes);
int gm_chunks_step_unlocks(struct gm_device *device, uint64_t freed_by);
int gm_chunks_drop_step_unlocks(struct gm_core *core);
uint64_t gm_warm_unused(const struct gm_warm *warm, bool registered);
int gm_warm_release_step_unlocks(struct gm_core *core, uint64_t keep, uint64_t freed_by);
void gm_stage_set_range(struct gm_stage *stage, struct gm_range *range);
void gm_stage_release_if_unused(struct gm_stage *stage);
void gm_stage_put(struct gm_stage *stage);

static inline struct gm_ranges *gm_chunk_ranges(struct gm_core *core, const struct gm_chunk *chunk)
{
	return chunk->device ? core->stage_ranges : core->warm.ranges;
}

static inline bool gm_chunk_off_disk(const struct gm_core *core, const struct gm_chunk *chunk)
{
	return core->config.swap_dir >= 0 && !chunk->host.file_backed;
}

static inline struct gm_chunk *gm_stage_chunk(const struct gm_stage *stage)
{
	return (struct gm_chunk *)stage->range->span;
}

static inline char *gm_stage_data(const struct gm_stage *stage)
{
	return gm_stage_chunk(stage)->host.base + stage->range->offset;
}

/* Keep the bytes of a stage that is not sealed where they are, until gm_stage_put(). */
static inline char *gm_stage_get(struct gm_stage *stage)
{
	stage->users++;
	return gm_stage_data(stage);
}

/* pack.c */
int64_t gm_staging_bound(const struct gm_core *core, int64_t staged);
int gm_pack_step(struct gm_op *op, struct gm_core *core);
int gm_pack_for_step(struct gm_op *op, struct gm_core *core, size_t size);
void gm_pack_to_bound(struct gm_op *op, struct gm_core *core);
int gm_pack_idle_step(struct gm_op *op, struct gm_core *core, uint64_t freed_by);
int gm_pack_to_disk_step(struct gm_op *op, struct gm_core *core);

/* staging.c */
int64_t gm_staging_room(const struct gm_core *core);
void gm_staging_overdraw(struct gm_device *device, int64_t bytes);
void gm_staging_repay(struct gm_device *device);
void gm_staging_set_limit(struct gm_op *op, struct gm_core *core, uint64_t limit);
void gm_staging_settle(struct gm_op *op, struct gm_core *core);
int gm_stage_new(struct gm_op *op, struct gm_device *device, uint32_t size,
		 struct gm_stage **stage);
int gm_stage_restore(struct gm_device *device, struct gm_chunk *chunk, uint32_t offset,
		     uint32_t size, struct gm_stage **stage);
void gm_stage_shrink(struct gm_stage *stage, uint32_t size);
void gm_stage_free(struct gm_stage *stage);
void gm_piece_drop_clean(struct gm_piece *piece);

/* The most that may be staged now. */
static inline int64_t gm_staging_limit(const struct gm_core *core)
{
	return (int64_t)core->config.swap_limit + core->overdraft;
}

/* Mark @stage as a copy of the resident @piece, which may be dropped; with NULL, unmark it. */
static inline void gm_stage_set_clean(struct gm_stage *stage, struct gm_piece *piece)
{
	struct gm_core *core = stage->device->core;

	if (piece && !stage->clean) {
		TAILQ_INSERT_TAIL(&core->clean, stage, link);
		core->clean_bytes += stage->size;
	} else if (!piece && stage->clean) {
		TAILQ_REMOVE(&core->clean, stage, link);
		core->clean_bytes -= stage->size;
	}
	stage->clean = piece;
}

/* victim.c */
void gm_victim_enlist(struct gm_piece *piece, enum gm_lru lru);
enum gm_lru gm_piece_lru(const struct gm_piece *piece);
void gm_victim_backdate(struct gm_piece *piece, uint64_t touched_at);
enum gm_order gm_victim_order(const struct gm_device *device);
void gm_victim_renew(struct gm_piece *piece);
void gm_piece_touch(struct gm_piece *piece);
int64_t gm_victim_rank(const struct gm_piece *piece, enum gm_order order);
void gm_victims_begin(struct gm_victims *victims, struct gm_device *device);
struct gm_piece *gm_victims_peek(const struct gm_victims *victims);
struct gm_piece *gm_victims_next(struct gm_victims *victims);
struct gm_piece *gm_victim_pick(struct gm_device *device);
struct gm_piece *gm_victim_fit(struct gm_device *device, int64_t missing);
struct gm_piece *gm_victim_to_split(struct gm_alloc *alloc, int64_t excess, int64_t lacking);

/* policy.c */
void gm_policy_use(struct gm_alloc *const *set, size_t count, bool ahead);
void gm_policy_grow(struct gm_alloc *alloc, uint32_t bytes);
void gm_policy_forget(struct gm_alloc *alloc);

/* piece.c */
void gm_piece_count(const struct gm_piece *piece, struct gm_tally *tally, int sign);
uint32_t gm_piece_needs(const struct gm_piece *piece);
void gm_piece_begin(struct gm_piece *piece);
void gm_piece_end(struct gm_piece *piece);
void gm_pieces_begin(struct gm_alloc *alloc);
void gm_pieces_end(struct gm_alloc *alloc);
int gm_piece_add(struct gm_alloc *alloc, struct gm_place *place, struct gm_piece *model);
int gm_piece_append(struct gm_alloc *alloc, struct gm_place *place, struct gm_stage *stage);
int gm_piece_split(struct gm_piece *piece, struct gm_place *place);
int gm_pieces_replace(struct gm_alloc *alloc, uint32_t start, struct gm_stage *const *stages,
		      uint32_t count);
void gm_piece_drop_last(struct gm_alloc *alloc);
void gm_piece_set_place(struct gm_piece *piece, const struct gm_place *place);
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

/* Whether its bytes did not survive a restart. It can then only be truncated away. */
static inline bool gm_piece_lost(const struct gm_piece *piece)
{
	return !gm_piece_resident(piece) && !piece->stage;
}

static inline bool gm_alloc_resident(const struct gm_alloc *alloc)
{
	const struct gm_piece *piece;

	gm_for_each_piece(piece, alloc)
		if (!gm_piece_resident(piece))
			return false;
	return true;
}

/* Whether it has a lost piece. */
static inline bool gm_alloc_damaged(const struct gm_alloc *alloc)
{
	const struct gm_piece *piece;

	if (!alloc->device->core->restored.lost_files)
		return false;
	gm_for_each_piece(piece, alloc)
		if (gm_piece_lost(piece))
			return true;
	return false;
}

/* What the piece takes of staging once it is swapped out. */
static inline uint32_t gm_piece_stage_size(const struct gm_piece *piece)
{
	return piece->stage ? piece->stage->size : piece->granted;
}

/* alloc.c */

/** struct gm_walk - an iterator over a device's allocations. Set @device, and zero the rest. */
struct gm_walk {
	struct gm_device *device;
	uint64_t handle, visited;
};

struct gm_alloc *gm_alloc_after(struct gm_core *core, uint64_t handle);
struct gm_alloc *gm_alloc_following(struct gm_alloc *alloc);
struct gm_alloc *gm_device_alloc_after(struct gm_device *device, uint64_t handle);
struct gm_alloc *gm_walk_next_unlocks(struct gm_walk *walk);
int gm_alloc_enter(struct gm_core *core, struct gm_alloc *alloc);
struct gm_alloc *gm_alloc_blank(struct gm_device *device, uid_t uid);
void gm_alloc_set_finalized(struct gm_alloc *alloc, bool finalized);
void gm_alloc_notify_by(struct gm_alloc *alloc, enum gm_event_kind kind, uint64_t bytes, pid_t pid);
void gm_alloc_set_size(struct gm_alloc *alloc, uint64_t size);
void gm_alloc_set_pins(struct gm_alloc *alloc, bool pin, uint32_t holds);
void gm_alloc_set_loading(struct gm_alloc *alloc, bool loading);
void gm_readahead_drop(struct gm_core *core, struct gm_readahead *entry);
void gm_readaheads_drop(struct gm_core *core, const struct gm_alloc *alloc, uint64_t made_by);
void gm_alloc_unref(struct gm_alloc *alloc);
int gm_alloc_check(const struct gm_alloc *alloc, uint64_t generation);
bool gm_device_discard_one(struct gm_device *device);

static inline void gm_alloc_notify(struct gm_alloc *alloc, enum gm_event_kind kind, uint64_t bytes)
{
	gm_alloc_notify_by(alloc, kind, bytes, 0);
}

/* Whether it is held in a way that no recall can end. */
static inline bool gm_alloc_firm(const struct gm_alloc *alloc)
{
	return alloc->pin || alloc->holds;
}

static inline bool gm_alloc_pinned(const struct gm_alloc *alloc)
{
	return gm_alloc_firm(alloc) || alloc->mapped;
}

static inline bool gm_alloc_size_fixed(const struct gm_alloc *alloc)
{
	return alloc->attaches || alloc->leased;
}

static inline int64_t gm_alloc_granted(const struct gm_alloc *alloc)
{
	const struct gm_piece *last = gm_piece_last(alloc);

	return last ? (int64_t)(last->offset + last->granted) : 0;
}

/* The same once a small file has an extent of its own. */
static inline int64_t gm_alloc_mapped_size(const struct gm_alloc *alloc)
{
	return (int64_t)gm_round_up((uint64_t)gm_alloc_granted(alloc), alloc->device->granule);
}

/* The end of the bytes that need memory, on the same scale as a piece's offset. */
static inline uint64_t gm_alloc_end(const struct gm_alloc *alloc)
{
	uint64_t size = MAX(alloc->size, alloc->growing);

	return size ? alloc->start + size : 0;
}

/* account.c */
struct gm_account *gm_account_get(struct gm_device *device, uid_t uid);
int gm_account_restore_pin(struct gm_alloc *alloc, uid_t uid);
int gm_account_enter(struct gm_alloc *alloc);
void gm_account_leave(struct gm_alloc *alloc);
int gm_account_transfer(struct gm_alloc *alloc, uid_t uid);
int gm_account_charge(struct gm_op *op, struct gm_alloc *alloc, uint64_t bytes);
void gm_account_settle(struct gm_alloc *alloc);
void gm_account_pin(struct gm_alloc *alloc, uid_t uid);
void gm_account_unpin(struct gm_alloc *alloc);
int gm_account_add_overdue(struct gm_alloc *alloc, uid_t uid);
void gm_account_drop_overdue(struct gm_alloc *alloc, uid_t uid);
void gm_account_count(struct gm_alloc *alloc, int sign);
bool gm_account_is_settled(struct gm_alloc *alloc);
bool gm_accounts_are_zero(struct gm_device *device);
void gm_accounts_free(struct gm_device *device);

/* The account of a user who has an allocation, a hold or a limit of their own; otherwise NULL. */
static inline struct gm_account *gm_account_find(struct gm_device *device, uid_t uid)
{
	struct gm_account *at = RB_ROOT(&device->accounts);

	gm_assert_locked(device->core);
	while (at && at->uid != uid)
		at = uid < at->uid ? RB_LEFT(at, node) : RB_RIGHT(at, node);
	return at;
}

/* move.c */
void gm_moves_init(struct gm_moves *moves);
int gm_move_start(struct gm_op *op, struct gm_moves *moves, struct gm_piece *piece,
		  struct gm_place *place);
int gm_move_now(struct gm_op *op, struct gm_piece *piece, struct gm_place *place);
int gm_move_end_in(struct gm_op *op, struct gm_piece *piece, struct gm_place *place);
bool gm_moves_full(const struct gm_moves *moves);
int gm_moves_step(struct gm_op *op, struct gm_moves *moves, bool wait);
int gm_moves_drain(struct gm_op *op, struct gm_moves *moves);

#endif
