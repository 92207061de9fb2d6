// SPDX-License-Identifier: Apache-2.0
/* Finding records: by the id that a caller was given, and by address. */
#include <search.h>
#include <stdlib.h>

#include "cuda/emu/emu.h"

/* An id is a slot's index in its low half and a serial number, never 0, in its high half. */
struct slot {
	uint64_t id;
	void *object;
	enum emu_id_kind kind;
	uint32_t next_free;
};

static struct slot *slots;
static uint32_t slot_count, first_free, serial;

static bool grow(void)
{
	uint32_t count = slot_count ? 2 * slot_count : 64;
	struct slot *grown = reallocarray(slots, count, sizeof(*slots));

	if (!grown)
		return false;
	for (slots = grown; slot_count < count; slot_count++)
		slots[slot_count] = (struct slot){ .next_free = slot_count + 1 };
	return true;
}

uint64_t emu_id_add(enum emu_id_kind kind, void *object)
{
	struct slot *slot;

	if (first_free == slot_count && !grow())
		return 0;
	serial = serial % UINT32_MAX + 1;
	slot = &slots[first_free];
	slot->id = (uint64_t)serial << 32 | first_free;
	slot->object = object;
	slot->kind = kind;
	first_free = slot->next_free;
	return slot->id;
}

void *emu_id_find(enum emu_id_kind kind, uint64_t id)
{
	uint32_t index = (uint32_t)id;

	if (index >= slot_count || slots[index].id != id || slots[index].kind != kind)
		return NULL;
	return slots[index].object;
}

void emu_id_remove(uint64_t id)
{
	slots[(uint32_t)id] = (struct slot){ .next_free = first_free };
	first_free = (uint32_t)id;
}

/* Members never overlap, so calling an overlap equal still orders them. */
static int compare(const void *left, const void *right)
{
	const struct emu_span *a = left, *b = right;

	if (a->start < b->start)
		return b->start - a->start >= a->size ? -1 : 0;
	return a->start - b->start >= b->size;
}

bool emu_span_add(void **tree, struct emu_span *span)
{
	return tsearch(span, tree, compare) != NULL;
}

void *emu_span_find(void *const *tree, uint64_t start, uint64_t size)
{
	void **node = (void **)tfind(&(struct emu_span){ start, size }, tree, compare);

	return node ? *node : NULL;
}

void emu_span_remove(void **tree, struct emu_span *span)
{
	tdelete(span, tree, compare);
}
