// SPDX-License-Identifier: Apache-2.0
/*
 * Rebuilding a core from its journal. Every record is checked before it is used, no data is copied,
 * and neither the journal nor the keeper is changed: restart.c does that when the core resumes.
 *
 * Only the pieces say what is in use. Regions, holes, tallies and lists follow from them, and what
 * a request had only set aside, such as the target of an unfinished move, is free again.
 */
#include <unistd.h>

#include "core/restore.h"

#define IMPORT_TRIES 3
#define PREFETCH_AHEAD 8

/** struct source - an extent's record, and what has become of it. */
struct source {
	struct gm_extent *extent; /* once imported */
	struct gm_region *region;
	bool tried;
};

/** struct part - a piece's record, and the memory that has been found for it. */
struct part {
	struct gm_record_piece record;
	gm_slot slot;
	struct gm_alloc *alloc;
	struct gm_place place;
	struct gm_stage *stage;
};

struct order {
	uint64_t major, minor;
	struct part *part;
};

/** struct restore - @allocs, @sources and @chunks go by the records' indexes. */
struct restore {
	struct gm_core *core;
	struct gm_journal *journal;
	struct gm_alloc **allocs;
	struct source *sources;
	struct gm_chunk **chunks;
	struct part *parts;
	struct order *order;
	size_t part_count;
	const char *why;
};

#define for_each_record(restore, type, record, slot_, i)                                        \
	for (size_t i = 0;                                                                      \
	     i < gm_journal_count((restore)->journal, type) &&                                  \
	     ((slot_) = gm_journal_read((restore)->journal, type, i, &(record), sizeof(record)) \
				.slot);                                                         \
	     i++)

static int fail(struct restore *restore, int err, const char *why)
{
	restore->why = why;
	return err;
}

static int damaged(struct restore *restore, const char *why)
{
	return fail(restore, -EUCLEAN, why);
}

/* Have a record removed that no object stands for. */
static int discard(struct restore *restore, gm_slot slot)
{
	struct gm_saved saved;
	int err = gm_save_adopt(restore->core, &saved, slot);

	if (!err)
		gm_save_leave(restore->core, &saved);
	return err;
}

static int by_key(const void *left, const void *right)
{
	const struct gm_kept *a = left, *b = right;

	return (a->key > b->key) - (a->key < b->key);
}

/* The descriptor for the record in @slot, or NULL. Whoever uses it clears its key's entry. */
static struct gm_kept *find_kept(struct restore *restore, gm_slot slot)
{
	struct gm_leftovers *left = &restore->core->leftovers;

	return bsearch(&(struct gm_kept){ .key = slot }, left->kept, left->count,
		       sizeof(*left->kept), by_key);
}

/* Each record is rewritten in its slot, whose number other records name, so it must fit there. */
static int check_types(struct restore *restore)
{
	const struct gm_journal *journal = restore->journal;

	for (unsigned int type = GM_RECORDS_CORE; type < GM_RECORDS_TREE; type++) {
		for (size_t i = 0; i < gm_journal_count(journal, type); i++) {
			if (type >= GM_CORE_RECORDS_END)
				return damaged(restore, "a record is of an unknown type");
			if (gm_journal_read(journal, type, i, NULL, 0).size < gm_save_size(type))
				return damaged(restore, "a record is too short");
		}
	}
	return 0;
}

static int read_core(struct restore *restore)
{
	struct gm_core *core = restore->core;
	struct gm_record_core record;
	gm_slot slot, found = 0;

	for_each_record(restore, GM_RECORD_CORE, record, slot, i) {
		if (i || record.generation > INT64_MAX)
			return damaged(restore, "the core's record is wrong");
		core->generation = MAX(core->generation, record.generation);
		found = slot;
	}
	return gm_save_adopt(core, &core->saved, found);
}

static int read_devices(struct restore *restore)
{
	struct gm_core *core = restore->core;
	size_t count = gm_journal_count(restore->journal, GM_RECORD_DEVICE);
	struct gm_record_device record;
	gm_slot slot;
	int err = 0;

	if (count && count != core->config.device_count)
		return fail(restore, -EINVAL, "it has another number of devices");
	for_each_record(restore, GM_RECORD_DEVICE, record, slot, i) {
		struct gm_device *device = gm_core_device(core, record.index);

		if (!device || device->saved.counted ||
		    MAX(record.limit, record.headroom) > GM_BYTES_MAX)
			return damaged(restore, "a device's record is wrong");
		if (record.granule != device->granule ||
		    strncmp(record.gpu, core->config.backend->name(device->gpu),
			    sizeof(record.gpu)) != 0)
			return fail(restore, -EINVAL, "one of its devices is on another GPU");
		/* A setting that was changed for this restart replaces what was in force. */
		if (record.given_limit == device->given.limit)
			device->limit = (int64_t)record.limit;
		if (record.given_headroom == device->given.headroom)
			device->headroom = record.headroom;
		device->user_limits[GM_USER_SIZE] = record.user_size;
		device->user_limits[GM_USER_HOLD] = record.user_hold;
		if (gm_save_adopt(core, &device->saved, slot))
			return -ENOMEM;
	}
	for (unsigned int i = 0; i < core->config.device_count && !err; i++)
		err = gm_save_enter(core, &core->devices[i].saved, GM_RECORD_DEVICE);
	return err;
}

static int read_users(struct restore *restore)
{
	struct gm_record_user record;
	gm_slot slot;

	for_each_record(restore, GM_RECORD_USER, record, slot, i) {
		struct gm_device *device = gm_core_device(restore->core, record.device);
		struct gm_account *account;

		if (!device || gm_account_find(device, record.uid))
			return damaged(restore, "a user's record is wrong");
		account = gm_account_get(device, record.uid);
		if (!account || gm_save_adopt(restore->core, &account->saved, slot))
			return -ENOMEM;
		account->limits[GM_USER_SIZE] = record.size;
		account->limits[GM_USER_HOLD] = record.hold;
	}
	return 0;
}

static int read_reserves(struct restore *restore)
{
	struct gm_record_reserve record;
	gm_slot slot;

	for_each_record(restore, GM_RECORD_RESERVE, record, slot, i) {
		struct gm_device *device = gm_core_device(restore->core, record.device);
		struct gm_reserve *reserve;

		if (!device || record.cap > 2 * GM_BYTES_MAX)
			return damaged(restore, "a reserve's record is wrong");
		reserve = gm_reserve_new(device, record.bytes, NULL, record.owner_id);
		if (!reserve)
			return -ENOMEM;
		reserve->saved.slot = slot;
		/* One whose room was still being made has expired: its request comes again. */
		reserve->until = record.until ?: 1;
		gm_reserve_set_cap(device, reserve, (int64_t)record.cap);
		reserve->has_context = record.has_context;
	}
	return 0;
}

static int by_order(const void *left, const void *right)
{
	const struct order *a = left, *b = right;

	return ((a->major > b->major) - (a->major < b->major)) ?:
		       (a->minor > b->minor) - (a->minor < b->minor);
}

static int make_alloc(struct restore *restore, const struct gm_record_alloc *record,
		      struct gm_alloc **alloc)
{
	struct gm_device *device =
		gm_core_device(restore->core, (unsigned int)(record->handle >> GM_HANDLE_BITS));

	if (!device || !(record->handle << (64 - GM_HANDLE_BITS)) || record->size > GM_BYTES_MAX ||
	    record->start >= device->granule || record->flags & ~GM_ALLOC_FLAGS ||
	    record->generation > restore->core->generation)
		return damaged(restore, "a file's record is wrong");
	*alloc = gm_alloc_blank(device, record->uid);
	if (!*alloc)
		return -ENOMEM;
	(*alloc)->handle = record->handle;
	return 0;
}

/* In order of handle, which spares each insertion most of its cache misses. */
static int enter_allocs(struct restore *restore, size_t count)
{
	qsort(restore->order, count, sizeof(*restore->order), by_order);
	for (size_t i = 0; i < count; i++) {
		struct gm_alloc *alloc = restore->allocs[restore->order[i].minor];
		const struct order *ahead = &restore->order[MIN(i + PREFETCH_AHEAD, count - 1)];
		int err = gm_alloc_enter(restore->core, alloc);

		__builtin_prefetch(restore->allocs[ahead->minor]);
		__builtin_prefetch(&restore->allocs[ahead->minor]->saved);
		if (err)
			return err == -EEXIST ? damaged(restore, "two files have one handle") : err;
		*gm_restored_bucket(&restore->core->leftovers, alloc->handle) = alloc;
	}
	return 0;
}

static int fill_alloc(struct gm_alloc *alloc, const struct gm_record_alloc *record, gm_slot slot)
{
	int err;

	alloc->saved.slot = slot;
	alloc->generation = record->generation;
	alloc->version = record->version + !!(record->flags & GM_ALLOC_WRITABLE);
	alloc->size = record->size;
	alloc->device->totals.requested_bytes += record->size;
	alloc->start = record->start;
	alloc->errors = record->errors;
	alloc->deleted = record->flags & GM_ALLOC_DELETED;
	alloc->discarded = record->flags & GM_ALLOC_DISCARDED;
	alloc->exported = record->flags & GM_ALLOC_EXPORTED;
	gm_alloc_set_finalized(alloc, record->flags & GM_ALLOC_FINALIZED);
	if (!(record->flags & GM_ALLOC_PIN))
		return 0;
	err = gm_account_restore_pin(alloc, record->pin_uid);
	if (!err)
		gm_alloc_set_pins(alloc, true, 0);
	return err;
}

static int read_allocs(struct restore *restore)
{
	size_t count = gm_journal_count(restore->journal, GM_RECORD_ALLOC);
	struct gm_record_alloc record;
	gm_slot slot;
	int err = 0;

	for_each_record(restore, GM_RECORD_ALLOC, record, slot, i) {
		err = err ?: make_alloc(restore, &record, &restore->allocs[i]);
		restore->order[i] = (struct order){ record.handle, i, NULL };
	}
	err = err ?: enter_allocs(restore, count);
	for (size_t i = 0; err && i < count; i++)
		if (restore->allocs[i] && !restore->allocs[i]->refs)
			free(restore->allocs[i]);
	for_each_record(restore, GM_RECORD_ALLOC, record, slot, i)
		err = err ?: fill_alloc(restore->allocs[i], &record, slot);
	return err;
}

static int read_chunks(struct restore *restore)
{
	struct gm_core *core = restore->core;
	struct gm_record_chunk record;
	gm_slot slot;

	for_each_record(restore, GM_RECORD_CHUNK, record, slot, i) {
		bool warm = record.device == GM_CHUNK_WARM;
		struct gm_device *device = gm_core_device(core, warm ? 0 : record.device);
		struct gm_kept *kept = find_kept(restore, slot);
		int err;

		if (!device || !record.size || record.size % GM_RANGE_ALIGN)
			return damaged(restore, "a record of staging is wrong");
		/* It was being unmapped. */
		if (!kept) {
			err = discard(restore, slot);
		} else {
			err = gm_chunk_restore(core, warm && core->config.swap_warm ? NULL : device,
					       &record, slot, kept->fd, &restore->chunks[i]);
			close(kept->fd);
			kept->fd = -1;
		}
		if (err)
			return fail(restore, err, "its staging cannot be mapped");
	}
	return 0;
}

static struct gm_chunk *find_chunk(struct restore *restore, gm_slot slot)
{
	ssize_t index = gm_journal_find(restore->journal, GM_RECORD_CHUNK, slot);

	return index < 0 ? NULL : restore->chunks[index];
}

static bool chunk_has(const struct gm_chunk *chunk, uint64_t offset, uint64_t size)
{
	return chunk && offset + size <= chunk->host.size;
}

static int read_slide(struct restore *restore)
{
	struct gm_slide *slide = &restore->core->slide;
	struct gm_record_slide record;
	gm_slot slot, found = 0;

	for_each_record(restore, GM_RECORD_SLIDE, record, slot, i) {
		struct gm_chunk *from = find_chunk(restore, record.from_chunk);
		struct gm_chunk *to = find_chunk(restore, record.to_chunk);

		found = slot;
		if (!i && record.done == record.size)
			continue;
		if (i || record.done > record.size || !chunk_has(from, record.from, record.size) ||
		    !chunk_has(to, record.to, record.size) ||
		    (from == to && record.from <= record.to))
			return damaged(restore, "the record of packing is wrong");
		slide->record = record;
		slide->from = from->host.base + record.from;
		slide->to = to->host.base + record.to;
	}
	return gm_save_adopt(restore->core, &slide->saved, found);
}

static bool piece_is_sound(const struct gm_record_piece *record, const struct gm_device *device)
{
	bool small = record->flags & GM_PIECE_SMALL;

	return record->size && record->size <= (small ? device->granule : GM_EXTENT_MAX) &&
	       record->size % (small ? GM_RANGE_ALIGN : device->granule) == 0 &&
	       record->valid <= record->size && !(record->flags & ~GM_PIECE_FLAGS) &&
	       (small ? !record->offset : !record->extent_offset) &&
	       (record->extent_offset | record->chunk_offset | record->stage_size) %
			       GM_RANGE_ALIGN ==
		       0;
}

static int read_pieces(struct restore *restore)
{
	struct gm_record_piece record;
	gm_slot slot;

	for_each_record(restore, GM_RECORD_PIECE, record, slot, i) {
		ssize_t index = gm_journal_find(restore->journal, GM_RECORD_ALLOC, record.alloc);
		struct gm_alloc *alloc = index < 0 ? NULL : restore->allocs[index];

		if (!alloc || !piece_is_sound(&record, alloc->device))
			return damaged(restore, "a piece's record is wrong");
		/* What lies past the end belongs to a write or a resize that never returned. */
		if (record.offset >= gm_alloc_end(alloc)) {
			if (discard(restore, slot))
				return -ENOMEM;
			continue;
		}
		/* A lost GPU keeps a clean copy even after its piece has outgrown it. */
		if (record.stage_size < record.size)
			record.chunk = 0;
		record.valid = (uint32_t)MIN(record.valid, gm_alloc_end(alloc) - record.offset);
		if (record.flags & GM_PIECE_UNSYNCED && !alloc->lost_writes) {
			alloc->lost_writes = true;
			alloc->errors++;
			alloc->version++;
		}
		restore->parts[restore->part_count++] =
			(struct part){ .record = record, .slot = slot, .alloc = alloc };
	}
	return 0;
}

/* Call @act for each part, in the order that @rank gives it, but not if that has a major of 0. */
static int each_part(struct restore *restore, struct order (*rank)(struct part *part),
		     int (*act)(struct restore *restore, struct part *part))
{
	size_t count = 0;
	int err = 0;

	for (size_t i = 0; i < restore->part_count; i++) {
		restore->order[count] = rank(&restore->parts[i]);
		count += !!restore->order[count].major;
	}
	qsort(restore->order, count, sizeof(*restore->order), by_order);
	for (size_t i = 0; i < count && !err; i++)
		err = act(restore, restore->order[i].part);
	return err;
}

static struct order by_place(struct part *part)
{
	return (struct order){ part->record.extent, part->record.extent_offset, part };
}

static struct order by_stage(struct part *part)
{
	return (struct order){ part->record.chunk, part->record.chunk_offset, part };
}

static struct order by_file(struct part *part)
{
	return (struct order){ part->record.alloc, part->record.offset, part };
}

/* Import the extent of @part, which is the first to need it. If that fails, it stays NULL. */
static int import_unlocks(struct restore *restore, const struct part *part,
			  const struct gm_record_extent *record, struct source *source)
{
	struct gm_device *device = part->alloc->device;
	struct gm_kept *kept = find_kept(restore, part->record.extent);
	int err = -EIO;

	source->tried = true;
	for (int tries = 0; kept && err && tries < IMPORT_TRIES; tries++)
		err = gm_extent_import_unlocks(device, kept->fd, record->size, part->record.extent,
					       &source->extent);
	if (err)
		return restore->core->lasting.lossless ?
			       fail(restore, -EIO, "the driver cannot import its GPU memory") :
			       0;
	kept->fd = -1;
	source->extent->no_reuse = record->exported;
	if (!(part->record.flags & GM_PIECE_SMALL))
		return 0;
	return gm_region_add(device, source->extent, &source->region);
}

static int find_place(struct restore *restore, struct part *part)
{
	const struct gm_record_piece *piece = &part->record;
	ssize_t index = gm_journal_find(restore->journal, GM_RECORD_EXTENT, piece->extent);
	struct gm_device *device = part->alloc->device;
	bool small = piece->flags & GM_PIECE_SMALL;
	struct gm_record_extent record;
	struct source *source;
	int err;

	if (index < 0)
		return damaged(restore, "a piece has no extent");
	source = &restore->sources[index];
	gm_journal_read(restore->journal, GM_RECORD_EXTENT, (size_t)index, &record, sizeof(record));
	if (record.device != device->index || record.size % device->granule ||
	    record.size > GM_EXTENT_MAX ||
	    record.size < (uint64_t)piece->extent_offset + piece->size ||
	    (small ? record.exported : record.size != piece->size))
		return damaged(restore, "a piece does not fit its extent");
	if (source->extent && !(small && source->region))
		return damaged(restore, "two pieces overlap");
	err = source->tried ? 0 : import_unlocks(restore, part, &record, source);
	if (err || !source->extent)
		return err;
	if (!small) {
		gm_place_extent(device, source->extent, &part->place);
		return 0;
	}
	err = gm_place_block_at(device, source->region, piece->extent_offset, piece->size,
				&part->place);
	if (err)
		gm_region_drop_if_empty(device, source->region);
	return err == -ENOSPC ? damaged(restore, "two pieces overlap") : err;
}

static int find_stage(struct restore *restore, struct part *part)
{
	const struct gm_record_piece *piece = &part->record;
	struct gm_chunk *chunk = find_chunk(restore, piece->chunk);
	int err;

	if (!chunk)
		return restore->core->lasting.lossless ?
			       fail(restore, -EIO, "some of its staging is missing") :
			       0;
	err = gm_stage_restore(part->alloc->device, chunk, piece->chunk_offset, piece->stage_size,
			       &part->stage);
	return err == -ENOSPC ? damaged(restore, "two pieces overlap in staging") : err;
}

static int add_piece(struct restore *restore, struct part *part)
{
	const struct gm_piece *last = gm_piece_last(part->alloc);
	struct gm_piece model = {
		.stage = part->stage,
		.size = part->record.size,
		.valid = part->record.valid,
		.small = part->record.flags & GM_PIECE_SMALL,
	};
	int err;

	if (part->record.offset != (last ? last->offset + last->size : 0) || (last && last->small))
		return damaged(restore, "a file's pieces do not follow each other");
	err = gm_save_adopt(restore->core, &model.saved, part->slot);
	if (err)
		return err;
	err = gm_piece_add(part->alloc, &part->place, &model);
	part->place = (struct gm_place){ 0 };
	part->stage = NULL;
	return err;
}

static void mark_if_changed(struct gm_core *core, struct gm_saved *saved, enum gm_core_record type)
{
	if (!gm_save_is_current(core, saved, type))
		gm_save_mark(core, saved, type);
}

static int settle_alloc(struct restore *restore, struct gm_alloc *alloc)
{
	const struct gm_piece *last = gm_piece_last(alloc);
	struct gm_restored *restored = &restore->core->restored;
	uint64_t lost_before = restored->lost_bytes;
	struct gm_piece *piece;

	if (gm_alloc_end(alloc) > (last ? last->offset + last->size : 0))
		return damaged(restore, "a file lacks a piece");
	gm_account_settle(alloc);
	gm_for_each_piece(piece, alloc) {
		mark_if_changed(restore->core, &piece->saved, GM_RECORD_PIECE);
		if (gm_piece_lost(piece))
			restored->lost_bytes +=
				MIN(piece->size, gm_alloc_end(alloc) - piece->offset);
	}
	alloc->displaced = alloc->pin && !gm_alloc_resident(alloc);
	restore->core->displaced |= alloc->displaced;
	restored->files++;
	restored->lost_files += restored->lost_bytes != lost_before;
	mark_if_changed(restore->core, &alloc->saved, GM_RECORD_ALLOC);
	return 0;
}

static void settle_users(struct restore *restore)
{
	struct gm_record_user record;
	gm_slot slot;

	for_each_record(restore, GM_RECORD_USER, record, slot, i) {
		struct gm_account *account =
			gm_account_find(gm_core_device(restore->core, record.device), record.uid);

		if (account)
			mark_if_changed(restore->core, &account->saved, GM_RECORD_USER);
	}
}

/* Mark whatever now differs from its record. */
static int settle_unlocks(struct restore *restore)
{
	struct gm_core *core = restore->core;
	struct gm_record_extent record;
	struct gm_reserve *reserve;
	struct gm_device *device;
	gm_slot slot;
	int err = 0;

	core->saving.reading = false;
	gm_save_mark(core, &core->saved, GM_RECORD_CORE);
	mark_if_changed(core, &core->slide.saved, GM_RECORD_SLIDE);
	gm_for_each_device(device, core) {
		gm_save_mark(core, &device->saved, GM_RECORD_DEVICE);
		LIST_FOREACH(reserve, &device->reserves, link)
			mark_if_changed(core, &reserve->saved, GM_RECORD_RESERVE);
	}
	settle_users(restore);
	for (size_t i = 0; i < gm_journal_count(restore->journal, GM_RECORD_ALLOC) && !err; i++)
		err = settle_alloc(restore, restore->allocs[i]);
	for_each_record(restore, GM_RECORD_EXTENT, record, slot, i) {
		if (restore->sources[i].extent)
			mark_if_changed(core, &restore->sources[i].extent->saved, GM_RECORD_EXTENT);
		else if (!err)
			err = discard(restore, slot);
	}
	core->mapped_most = MAX(core->mapped_most, core->mapped_bytes);
	gm_staging_set_limit(&(struct gm_op){ 0 }, core, core->config.swap_limit);
	return err;
}

/* Free the memory that no piece has taken over. */
static void tidy(struct restore *restore)
{
	struct gm_core *core = restore->core;
	struct gm_chunk *chunk, *next;

	for (size_t i = 0; i < restore->part_count; i++) {
		gm_place_free(restore->parts[i].alloc->device, &restore->parts[i].place, 0);
		gm_stage_free(restore->parts[i].stage);
	}
	for (chunk = TAILQ_FIRST(&core->chunks); chunk; chunk = next) {
		next = TAILQ_NEXT(chunk, link);
		mark_if_changed(core, &chunk->saved, GM_RECORD_CHUNK);
		gm_chunk_idle_if_empty(core, chunk);
	}
}

static int rebuild_unlocks(struct restore *restore)
{
	static int (*const steps[])(struct restore *) = {
		check_types, read_core,	  read_devices, read_users,  read_reserves,
		read_allocs, read_chunks, read_slide,	read_pieces,
	};
	int err = 0;

	for (size_t i = 0; i < sizeof(steps) / sizeof(steps[0]) && !err; i++)
		err = steps[i](restore);
	err = err ?: each_part(restore, by_place, find_place);
	err = err ?: each_part(restore, by_stage, find_stage);
	err = err ?: each_part(restore, by_file, add_piece);
	err = err ?: settle_unlocks(restore);
	tidy(restore);
	return err;
}

static void *table_for(const struct restore *restore, enum gm_core_record type, size_t size)
{
	return calloc(gm_journal_count(restore->journal, type) + 1, size);
}

int gm_core_restore(struct gm_core *core, const char **why)
{
	struct restore restore = { .core = core, .journal = core->lasting.journal };
	struct gm_leftovers *left = &core->leftovers;
	size_t files = gm_journal_count(restore.journal, GM_RECORD_ALLOC);
	int err = -ENOMEM;

	qsort(left->kept, left->count, sizeof(*left->kept), by_key);
	restore.allocs = table_for(&restore, GM_RECORD_ALLOC, sizeof(struct gm_alloc *));
	restore.sources = table_for(&restore, GM_RECORD_EXTENT, sizeof(struct source));
	restore.chunks = table_for(&restore, GM_RECORD_CHUNK, sizeof(struct gm_chunk *));
	restore.parts = table_for(&restore, GM_RECORD_PIECE, sizeof(struct part));
	restore.order = calloc(MAX(files, gm_journal_count(restore.journal, GM_RECORD_PIECE)) + 1,
			       sizeof(struct order));
	left->buckets = 4 * files + 1;
	left->allocs = calloc(left->buckets, sizeof(struct gm_alloc *));
	if (restore.allocs && restore.sources && restore.chunks && restore.parts && restore.order &&
	    left->allocs) {
		gm_lock(core);
		core->saving.reading = true;
		err = rebuild_unlocks(&restore);
		gm_unlock(core);
	}
	free(restore.allocs);
	free(restore.sources);
	free(restore.chunks);
	free(restore.parts);
	free(restore.order);
	if (err)
		*why = restore.why ?: "there is no memory to restore it";
	return err;
}
