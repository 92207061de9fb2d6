// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/table.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/param.h>

#define PART_SIZE 16384u
#define MAX_PARTS (UINT32_MAX / PART_SIZE)

/* Index 1 is the first place of the first part. */
struct gm_table_part {
	uint32_t count;
	uint64_t used[PART_SIZE / 64];
	void *objects[PART_SIZE];
};

static struct gm_table_part *part_of(const struct gm_table *table, uint32_t index)
{
	uint32_t number = (index - 1) / PART_SIZE;

	return table->parts && number < MAX_PARTS ? table->parts[number] : NULL;
}

static struct gm_table_part *have_part(struct gm_table *table, uint32_t number)
{
	/* The list is never moved, for those who read without the lock. Little of it is touched. */
	if (!table->parts)
		table->parts = calloc(MAX_PARTS, sizeof(struct gm_table_part *));
	if (!table->parts || number >= MAX_PARTS)
		return NULL;
	if (!table->parts[number]) {
		table->parts[number] = table->spare ?: calloc(1, sizeof(struct gm_table_part));
		table->spare = NULL;
		table->part_count = MAX(table->part_count, number + 1);
	}
	return table->parts[number];
}

int gm_table_set(struct gm_table *table, void *object, uint32_t index)
{
	uint32_t place = (index - 1) % PART_SIZE;
	struct gm_table_part *part;

	if (!index || gm_table_get(table, index))
		return -EUCLEAN;
	part = have_part(table, (index - 1) / PART_SIZE);
	if (!part)
		return -ENOMEM;
	part->objects[place] = object;
	part->used[place / 64] |= (uint64_t)1 << place % 64;
	part->count++;
	return 0;
}

int gm_table_add(struct gm_table *table, void *object, uint32_t *index)
{
	struct gm_table_part *part;
	uint32_t word = 0;

	while ((part = have_part(table, table->first_open)) && part->count == PART_SIZE)
		table->first_open++;
	if (!part)
		return -ENOMEM;
	while (!~part->used[word])
		word++;
	*index = table->first_open * PART_SIZE + word * 64 +
		 (uint32_t)__builtin_ctzll(~part->used[word]) + 1;
	return gm_table_set(table, object, *index);
}

void gm_table_remove(struct gm_table *table, uint32_t index)
{
	uint32_t number = (index - 1) / PART_SIZE, place = (index - 1) % PART_SIZE;
	struct gm_table_part *part = table->parts[number];

	part->objects[place] = NULL;
	part->used[place / 64] &= ~((uint64_t)1 << place % 64);
	table->first_open = MIN(table->first_open, number);
	if (--part->count)
		return;
	free(table->spare);
	table->spare = part;
	table->parts[number] = NULL;
}

void *gm_table_get(const struct gm_table *table, uint32_t index)
{
	const struct gm_table_part *part = part_of(table, index);

	return part ? part->objects[(index - 1) % PART_SIZE] : NULL;
}

void *gm_table_next(const struct gm_table *table, uint32_t *index)
{
	void *object = NULL;

	while (!object && *index < table->part_count * PART_SIZE)
		object = gm_table_get(table, ++*index);
	return object;
}

void gm_table_destroy(struct gm_table *table)
{
	for (uint32_t i = 0; i < table->part_count; i++)
		free(table->parts[i]);
	free(table->spare);
	free(table->parts);
	*table = (struct gm_table){ 0 };
}
