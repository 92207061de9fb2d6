/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Objects by index. The kernel is given indexes, since they mean the same to the next daemon.
 *
 * The owner's lock guards a table, but an object that cannot be removed meanwhile can be looked up
 * without it. The lowest free index is used first, so that a table shrinks with its contents.
 */
#ifndef GM_FS_DAEMON_TABLE_H
#define GM_FS_DAEMON_TABLE_H

#include <stdint.h>

struct gm_table {
	struct gm_table_part **parts;
	struct gm_table_part *spare;
	uint32_t first_open, part_count; /* the parts before @first_open are full */
};

/** gm_table_add() - Return: 0 or -ENOMEM. *@index is never 0. */
int gm_table_add(struct gm_table *table, void *object, uint32_t *index);

/** gm_table_set() - add an object under an index. Return: 0, -ENOMEM, or -EUCLEAN if it is used. */
int gm_table_set(struct gm_table *table, void *object, uint32_t index);

void gm_table_remove(struct gm_table *table, uint32_t index);

/** gm_table_get() - the object, or NULL. */
void *gm_table_get(const struct gm_table *table, uint32_t index);

/** gm_table_next() - the object with the lowest index above *@index, which is moved on; or NULL. */
void *gm_table_next(const struct gm_table *table, uint32_t *index);

void gm_table_destroy(struct gm_table *table);

#endif
