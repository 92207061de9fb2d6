// SPDX-License-Identifier: Apache-2.0
/* Lists what lies where on a device. The lock is dropped between batches, so others can go on. */
#include "core/mem/mem.h"

#define FIRST_CAPACITY 512

struct list {
	struct gm_map_entry *entries;
	size_t count, capacity;
	bool failed;
};

static void add(struct list *list, struct gm_map_entry entry)
{
	if (list->count == list->capacity) {
		size_t capacity = 2 * list->capacity + FIRST_CAPACITY;
		void *entries = reallocarray(list->entries, capacity, sizeof(entry));

		list->failed |= !entries;
		if (!entries)
			return;
		list->entries = entries;
		list->capacity = capacity;
	}
	list->entries[list->count++] = entry;
}

static void add_extent(struct list *list, enum gm_map_kind kind, const struct gm_extent *extent)
{
	add(list, (struct gm_map_entry){ .kind = kind,
					 .size = (uint32_t)extent->memory.size,
					 .address = extent->memory.address });
}

static void add_piece(struct list *list, const struct gm_piece *piece)
{
	add(list, (struct gm_map_entry){
			  .kind = piece->place.block ? GM_MAP_BLOCK : GM_MAP_EXTENT,
			  .size = (uint32_t)gm_place_size(&piece->place),
			  .address = gm_place_address(&piece->place),
			  .handle = piece->alloc->handle,
			  .used = piece->granted,
			  .uid = piece->alloc->uid,
			  .pinned = gm_alloc_firm(piece->alloc),
			  .deleted = piece->alloc->deleted,
		  });
}

static void gather(struct gm_device *device, struct list *list)
{
	struct gm_walk walk = { .device = device };
	const struct gm_region *region;
	const struct gm_extent *extent;
	const struct gm_alloc *alloc;
	const struct gm_piece *piece;

	gm_lock(device->core);
	while ((alloc = gm_walk_next_unlocks(&walk)))
		gm_for_each_piece(piece, alloc)
			if (gm_piece_resident(piece))
				add_piece(list, piece);
	TAILQ_FOREACH(region, &device->regions, link)
		add_extent(list, GM_MAP_REGION, region->extent);
	TAILQ_FOREACH(extent, &device->spare, link)
		add_extent(list, GM_MAP_SPARE, extent);
	gm_unlock(device->core);
}

static int in_map_order(const void *left, const void *right)
{
	const struct gm_map_entry *a = left, *b = right;
	int a_part = a->kind == GM_MAP_BLOCK ? GM_MAP_REGION : (int)a->kind;
	int b_part = b->kind == GM_MAP_BLOCK ? GM_MAP_REGION : (int)b->kind;

	if (a_part != b_part)
		return a_part - b_part;
	if (a->kind == GM_MAP_EXTENT && a->handle != b->handle)
		return a->handle > b->handle ? 1 : -1;
	if (a->address != b->address)
		return a->address > b->address ? 1 : -1;
	return (int)a->kind - (int)b->kind;
}

/* A block that moved while it was gathered may lie outside every region, or on another block. */
static void drop_stale_blocks(struct list *list)
{
	uint64_t from = 0, to = 0;
	size_t kept = 0;

	for (size_t i = 0; i < list->count; i++) {
		const struct gm_map_entry *entry = &list->entries[i];

		if (entry->kind == GM_MAP_REGION) {
			from = entry->address;
			to = from + entry->size;
		} else if (entry->kind == GM_MAP_BLOCK) {
			if (entry->address < from || entry->address + entry->size > to)
				continue;
			from = entry->address + entry->size;
		}
		list->entries[kept++] = *entry;
	}
	list->count = kept;
}

ssize_t gm_device_map(struct gm_device *device, struct gm_map_entry **entries)
{
	struct list list = { 0 };

	gather(device, &list);
	if (list.failed) {
		free(list.entries);
		return -ENOMEM;
	}
	if (list.count)
		qsort(list.entries, list.count, sizeof(*list.entries), in_map_order);
	drop_stale_blocks(&list);
	*entries = list.entries;
	return (ssize_t)list.count;
}
