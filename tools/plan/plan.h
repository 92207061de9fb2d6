/* SPDX-License-Identifier: Apache-2.0 */
/* What the parts of "gpumem plan" share. On any failure they print the cause and exit. */
#ifndef GM_TOOLS_PLAN_PLAN_H
#define GM_TOOLS_PLAN_PLAN_H

#include <obstack.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "include/gpumem_plan.h"
#include "tools/ui/text.h"

#define obstack_chunk_alloc malloc
#define obstack_chunk_free free

/* A line of the output. Rows that share space have the same buffer. */
struct plan_row {
	const char *id;
	const char *cells; /* as CSV, each followed by a comma, without the offset */
	int64_t lower, upper;
	uint64_t size;
	uint64_t offset; /* or GPUMEM_PLAN_NONE */
	int buffer;
	int shares; /* the row whose space it uses, or -1 */
	unsigned int line; /* in a CSV input, or 0 */
};

struct plan_table {
	const char *source; /* the input's name, for messages */
	struct gpumem_plan *plan;
	const char *header; /* in the form of a row's cells */
	bool is_blank; /* the input has not even a header */
	bool has_offsets; /* the input has an offset column */
	struct plan_row *rows;
	size_t count;
	struct obstack strings;
};

/* Which of a schedule's buffers to plan. */
struct plan_selection {
	bool constants;
	char *only; /* names between commas, or NULL for all */
};

/**
 * plan_die() - print a message with control characters escaped, and exit with status 1
 * @source: the file at fault
 * @line: its line, or 0
 * @format: as for printf()
 */
_Noreturn void plan_die(const char *source, unsigned int line, const char *format, ...)
	__attribute__((format(printf, 3, 4)));

/** plan_add_row() - append @row, whose strings are in @table's obstack */
void plan_add_row(struct plan_table *table, const struct plan_row *row);

/**
 * plan_add_cell() - append @text and a comma to the string growing in @strings, quoted if need be
 */
void plan_add_cell(struct obstack *strings, const char *text);

/** plan_add_number() - plan_add_cell() for @number */
void plan_add_number(struct obstack *strings, int64_t number);

/** plan_finish_cells() - end the string growing in @strings, and return it */
const char *plan_finish_cells(struct obstack *strings);

/** plan_load() - return the text at @path, or on standard input if NULL; the caller frees it */
char *plan_load(struct plan_table *table, const char *path);

/** plan_read() - fill @table and its plan from @text, in either format */
void plan_read(struct plan_table *table, const char *text, const struct plan_selection *selection);
void plan_read_csv(struct plan_table *table, const char *text);
void plan_read_json(struct plan_table *table, const char *text,
		    const struct plan_selection *selection);

/* The outputs. Every row has its offset by now. */
typedef void plan_writer(FILE *out, const struct plan_table *table);
plan_writer plan_write_csv, plan_write_trace, plan_write_svg;

/** plan_write() - write to @path, or standard output for "-", keeping the old file on failure */
void plan_write(const char *path, plan_writer *writer, const struct plan_table *table);

/** plan_heap_size() - where the highest row ends */
uint64_t plan_heap_size(const struct plan_table *table);

/** plan_check_arena() - exit unless @path is a free name on a gpumemfs mount */
void plan_check_arena(const char *path);

/** plan_create_arena() - make a new file of @size bytes at @path, or exit and leave nothing */
void plan_create_arena(const char *path, uint64_t size);

#endif
