// SPDX-License-Identifier: Apache-2.0
#include "plan/util.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define FIRST_CAPACITY 4
#define RADIX_BITS 8
#define RADIX (1 << RADIX_BITS)
#define FEW_ITEMS 48

int gm_plan_grow(void *array, size_t count, size_t size)
{
	void *memory;

	memcpy(&memory, array, sizeof(memory));
	if (memory && (count < FIRST_CAPACITY || (count & (count - 1))))
		return 0;
	memory = reallocarray(memory, max64(2 * count, FIRST_CAPACITY), size);
	if (!memory)
		return -ENOMEM;
	memcpy(array, &memory, sizeof(memory));
	return 0;
}

static void insertion_sort(struct gm_plan_keyed *items, size_t count)
{
	for (size_t i = 1; i < count; i++) {
		struct gm_plan_keyed item = items[i];
		size_t at = i;

		for (; at && items[at - 1].key > item.key; at--)
			items[at] = items[at - 1];
		items[at] = item;
	}
}

/*
 * Radix sort from the highest bits in which the keys differ. After a pass or two each bucket fits
 * in the cache, so a large input costs little more for each item than a small one.
 */
static void radix_sort(struct gm_plan_keyed *items, struct gm_plan_keyed *spare, size_t count)
{
	uint32_t next[RADIX + 1];
	uint64_t differing = 0;
	int shift;

	if (count <= FEW_ITEMS) {
		insertion_sort(items, count);
		return;
	}
	for (size_t i = 1; i < count; i++)
		differing |= items[i].key ^ items[0].key;
	if (!differing)
		return;
	shift = differing < RADIX ? 0 : 64 - RADIX_BITS - __builtin_clzll(differing);

	memset(next, 0, sizeof(next));
	for (size_t i = 0; i < count; i++)
		next[(items[i].key >> shift) % RADIX + 1]++;
	for (int digit = 0; digit < RADIX; digit++)
		next[digit + 1] += next[digit];
	for (size_t i = 0; i < count; i++)
		spare[next[(items[i].key >> shift) % RADIX]++] = items[i];
	memcpy(items, spare, count * sizeof(*items));

	for (uint32_t digit = 0, start = 0; shift && digit < RADIX; start = next[digit++])
		radix_sort(items + start, spare, next[digit] - start);
}

int gm_plan_sort(struct gm_plan_keyed *items, size_t count)
{
	struct gm_plan_keyed *spare = NULL;

	if (count > FEW_ITEMS) {
		spare = malloc(count * sizeof(*spare));
		if (!spare)
			return -ENOMEM;
	}
	radix_sort(items, spare, count);
	free(spare);
	return 0;
}
