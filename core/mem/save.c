// SPDX-License-Identifier: Apache-2.0
/*
 * Writing the core's state to the journal.
 *
 * Whatever changes an object's lasting state marks the object, and gm_unlock() writes all that are
 * marked as one transaction. Nothing reaches the driver, staging or a caller before the lock is
 * dropped. So the journal always holds a state that other threads could have seen, and is never
 * behind the memory: a move is recorded after its copy, and before its source is reused or
 * released. The audit compares every record with its object, and so finds a change that was not
 * marked.
 *
 * An object gets its slot, and room on the list of marks, when it is made. Marking cannot fail.
 */
#include <stdio.h>

#include "core/mem/mem.h"

#define OBJECT(type, saved_) ((const type *)((const char *)(saved_)-offsetof(type, saved)))

union record {
	struct gm_record_core core;
	struct gm_record_device device;
	struct gm_record_user user;
	struct gm_record_reserve reserve;
	struct gm_record_alloc alloc;
	struct gm_record_piece piece;
	struct gm_record_extent extent;
	struct gm_record_chunk chunk;
	struct gm_record_slide slide;
};

static void describe_core(const struct gm_saved *saved, union record *record)
{
	record->core.generation = OBJECT(struct gm_core, saved)->generation;
}

static void describe_device(const struct gm_saved *saved, union record *record)
{
	const struct gm_device *device = OBJECT(struct gm_device, saved);

	record->device = (struct gm_record_device){
		.index = device->index,
		.granule = (uint32_t)device->granule,
		.limit = (uint64_t)device->limit,
		.given_limit = device->given.limit,
		.headroom = device->headroom,
		.given_headroom = device->given.headroom,
		.user_size = device->user_limits[GM_USER_SIZE],
		.user_hold = device->user_limits[GM_USER_HOLD],
	};
	snprintf(record->device.gpu, sizeof(record->device.gpu), "%s",
		 device->core->config.backend->name(device->gpu));
}

static void describe_user(const struct gm_saved *saved, union record *record)
{
	const struct gm_account *account = OBJECT(struct gm_account, saved);

	record->user = (struct gm_record_user){ account->device, account->uid,
						account->limits[GM_USER_SIZE],
						account->limits[GM_USER_HOLD] };
}

static void describe_reserve(const struct gm_saved *saved, union record *record)
{
	const struct gm_reserve *reserve = OBJECT(struct gm_reserve, saved);

	record->reserve = (struct gm_record_reserve){
		.device = reserve->device,
		.has_context = reserve->has_context,
		.owner_id = reserve->owner_id,
		.bytes = reserve->bytes,
		.cap = (uint64_t)reserve->cap,
		.until = reserve->until,
	};
}

static void describe_alloc(const struct gm_saved *saved, union record *record)
{
	const struct gm_alloc *alloc = OBJECT(struct gm_alloc, saved);

	record->alloc = (struct gm_record_alloc){
		.handle = alloc->handle,
		.generation = alloc->generation,
		.version = alloc->version,
		.size = alloc->size,
		.start = alloc->start,
		.uid = alloc->uid,
		.pin_uid = alloc->pin ? alloc->pin_uid : 0,
		.errors = alloc->errors,
		.flags = (alloc->pin ? GM_ALLOC_PIN : 0) | (alloc->deleted ? GM_ALLOC_DELETED : 0) |
			 (alloc->finalized ? GM_ALLOC_FINALIZED : 0) |
			 (alloc->discarded ? GM_ALLOC_DISCARDED : 0) |
			 (alloc->exported ? GM_ALLOC_EXPORTED : 0) |
			 (alloc->writers ? GM_ALLOC_WRITABLE : 0),
	};
}

static void describe_piece(const struct gm_saved *saved, union record *record)
{
	const struct gm_piece *piece = OBJECT(struct gm_piece, saved);
	struct gm_record_piece *to = &record->piece;
	const struct gm_copy *write;

	*to = (struct gm_record_piece){
		.offset = piece->offset,
		.alloc = piece->alloc->saved.slot,
		.size = piece->size,
		.valid = piece->valid,
		.flags = piece->small ? GM_PIECE_SMALL : 0,
	};
	LIST_FOREACH(write, &piece->writes, pending) {
		if (!write->acknowledged)
			continue;
		to->flags |= GM_PIECE_UNSYNCED;
		/* Until it ends, the memory past what was valid holds another file's bytes. */
		if (write->to > write->valid_before)
			to->valid = MIN(to->valid, write->valid_before);
	}
	if (gm_piece_resident(piece)) {
		to->extent = gm_place_base(&piece->place)->saved.slot;
		to->extent_offset = piece->place.block ? (uint32_t)piece->place.block->offset : 0;
	}
	if (piece->stage) {
		to->chunk = gm_stage_chunk(piece->stage)->saved.slot;
		to->chunk_offset = (uint32_t)piece->stage->range->offset;
		to->stage_size = piece->stage->size;
	}
}

static void describe_extent(const struct gm_saved *saved, union record *record)
{
	const struct gm_extent *extent = OBJECT(struct gm_extent, saved);

	record->extent = (struct gm_record_extent){
		.device = extent->device,
		.size = (uint32_t)extent->memory.size,
		.exported = extent->no_reuse,
	};
}

static void describe_chunk(const struct gm_saved *saved, union record *record)
{
	const struct gm_chunk *chunk = OBJECT(struct gm_chunk, saved);

	/* When its end is cut off, the span shrinks before the mapping does. */
	record->chunk = (struct gm_record_chunk){
		.device = chunk->device ? chunk->device->index : GM_CHUNK_WARM,
		.size = (uint32_t)(chunk->span.first ? chunk->span.size : chunk->host.size),
		.on_disk = chunk->host.file_backed,
	};
}

static void describe_slide(const struct gm_saved *saved, union record *record)
{
	record->slide = OBJECT(struct gm_slide, saved)->record;
}

#define KIND(type, name) [type] = { describe_##name, sizeof(struct gm_record_##name) }

static const struct {
	void (*describe)(const struct gm_saved *saved, union record *record);
	size_t size;
} kinds[GM_CORE_RECORDS_END] = {
	KIND(GM_RECORD_CORE, core),	KIND(GM_RECORD_DEVICE, device),
	KIND(GM_RECORD_USER, user),	KIND(GM_RECORD_RESERVE, reserve),
	KIND(GM_RECORD_ALLOC, alloc),	KIND(GM_RECORD_PIECE, piece),
	KIND(GM_RECORD_EXTENT, extent), KIND(GM_RECORD_CHUNK, chunk),
	KIND(GM_RECORD_SLIDE, slide),
};

size_t gm_save_size(enum gm_core_record type)
{
	return kinds[type].size;
}

/* Count an object that has the record in @slot, or with 0 none yet. Return 0 or -ENOMEM. */
int gm_save_adopt(struct gm_core *core, struct gm_saved *saved, gm_slot slot)
{
	struct gm_saving *saving = &core->saving;

	gm_assert_locked(core);
	if (saving->objects == saving->room) {
		size_t room = 2 * saving->room + 64;
		struct gm_mark *marks = reallocarray(saving->marks, room, sizeof(*marks));

		if (!marks)
			return -ENOMEM;
		saving->marks = marks;
		saving->room = room;
	}
	saving->objects++;
	*saved = (struct gm_saved){ .slot = slot, .counted = true };
	return 0;
}

/* Let a new object be marked. Return 0, or -ENOMEM, also if the journal is full. */
int gm_save_enter(struct gm_core *core, struct gm_saved *saved, enum gm_core_record type)
{
	struct gm_journal *journal = core->lasting.journal;
	gm_slot slot = 0;

	if (!journal || saved->counted)
		return 0;
	if (gm_save_adopt(core, saved, 0))
		return -ENOMEM;
	if (!core->on_trial && gm_journal_reserve(journal, kinds[type].size, &slot)) {
		core->saving.objects--;
		saved->counted = false;
		return -ENOMEM;
	}
	saved->slot = slot;
	return 0;
}

void gm_save_mark(struct gm_core *core, struct gm_saved *saved, enum gm_core_record type)
{
	gm_assert_locked(core);
	if (core->saving.reading)
		return;
	saved->marked = true;
	core->saving.marks[core->saving.count++] = (struct gm_mark){ saved, 0, type };
}

/* The object is going away, or has nothing more to record. */
void gm_save_leave(struct gm_core *core, struct gm_saved *saved)
{
	struct gm_saving *saving = &core->saving;
	size_t at = saving->count;

	if (!saved->counted)
		return;
	gm_assert_locked(core);
	if (!saved->marked)
		saving->count++;
	else
		while (saving->marks[--at].saved != saved)
			;
	saving->marks[at] = (struct gm_mark){ .slot = saved->slot };
	*saved = (struct gm_saved){ 0 };
}

static void write_record(struct gm_journal *journal, const struct gm_mark *mark)
{
	gm_slot slot = mark->saved->slot;
	size_t size = kinds[mark->type].size;
	union record record;

	mark->saved->marked = false;
	/* Only what was made before the core resumed has no slot yet. */
	if (!journal || (!slot && gm_journal_fit(journal, size, &slot)))
		return;
	mark->saved->slot = slot;
	kinds[mark->type].describe(mark->saved, &record);
	gm_journal_put(journal, slot, mark->type, &record, size, NULL, 0);
}

void gm_save_flush(struct gm_core *core)
{
	struct gm_journal *journal = core->lasting.journal;
	struct gm_saving *saving = &core->saving;

	if (core->on_trial)
		return;
	gm_journal_begin(journal);
	for (size_t i = 0; i < saving->count; i++) {
		if (saving->marks[i].saved) {
			write_record(journal, &saving->marks[i]);
		} else {
			gm_journal_drop(journal, saving->marks[i].slot);
			saving->objects--;
		}
	}
	gm_journal_commit(journal);
	saving->count = 0;
}

/* Whether the object's record is right, or is about to be written, or there is none to keep. */
bool gm_save_is_current(const struct gm_core *core, const struct gm_saved *saved,
			enum gm_core_record type)
{
	union record record;

	if (!saved->counted || saved->marked)
		return true;
	kinds[type].describe(saved, &record);
	return gm_journal_holds(core->lasting.journal, saved->slot, type, &record,
				kinds[type].size);
}

/* Have @fd kept for an extent or a chunk, with no lock held. Return 0 or -ENOMEM. */
int gm_save_keep(struct gm_core *core, gm_slot slot, int fd)
{
	gm_assert_not_held(&core->lock);
	return core->lasting.keep(core->lasting.context, slot, fd) ? -ENOMEM : 0;
}

/* Undo that. It comes before gm_save_leave(), after which the slot may be another's key. */
void gm_save_drop(struct gm_core *core, gm_slot slot)
{
	gm_assert_not_held(&core->lock);
	if (core->lasting.drop)
		core->lasting.drop(core->lasting.context, slot);
}

/*
 * Carry out the rest of gm_core.slide, between these addresses. No step overwrites its own source,
 * so the one that a crash interrupts can be repeated.
 */
void gm_save_slide_unlocks(struct gm_core *core, char *to, const char *from)
{
	struct gm_record_slide slide = core->slide.record;
	uint32_t most = slide.from_chunk == slide.to_chunk ? slide.from - slide.to : slide.size;
	gm_slot slot = core->slide.saved.slot;

	gm_unlock(core);
	while (slide.done < slide.size) {
		uint32_t size = MIN(most, slide.size - slide.done);

		memcpy(to + slide.done, from + slide.done, size);
		slide.done += size;
		gm_journal_set(core->lasting.journal, slot, GM_RECORD_SLIDE, &slide, sizeof(slide));
	}
	gm_lock(core);
	core->slide.record = slide;
}
