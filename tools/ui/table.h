/* SPDX-License-Identifier: Apache-2.0 */
/* Listings: rows and columns, as a table for people or as JSON, and the options that choose. */
#ifndef GM_TOOLS_UI_TABLE_H
#define GM_TOOLS_UI_TABLE_H

#include <getopt.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GM_MAX_COLUMNS 64

enum gm_cell_type {
	GM_CELL_TEXT,
	GM_CELL_ADDRESS, /* text, which is sorted by its number from low to high */
	GM_CELL_NUMBERS, /* text: numbers with commas between */
	GM_CELL_FLAG,
	GM_CELL_NUMBER,
	GM_CELL_BYTES,
	GM_CELL_PERCENT,
	GM_CELL_MS,
};

/** struct gm_column - @key is its name in JSON; options take either name. */
struct gm_column {
	const char *heading, *key;
	enum gm_cell_type type;
	const char *help;
};

/** struct gm_cell - @text, if it is NULL, and @absent both leave a cell empty. */
struct gm_cell {
	const char *text;
	const char *exact; /* what JSON shows, if not @text */
	uint64_t number;
	const char *colour; /* by libsmartcols's name for it, or NULL */
	bool absent;
};

/**
 * struct gm_table - a kind of listing.
 * @name: of the array in JSON
 * @columns: up to one with no heading
 * @defaults: as for --output. JSON has every column by default.
 * @cell: a row's value. Text must last as long as the row.
 */
struct gm_table {
	const char *name;
	const struct gm_column *columns;
	const char *defaults;
	struct gm_cell (*cell)(const void *row, unsigned int column);
};

/**
 * struct gm_listing - how to print one. Set @table, and @depth for a tree; the options do the rest.
 * @vertical: a line for each cell, unless the options ask for a form that scripts read
 * @tie: orders rows that --sort does not; without it, those of an array keep their order
 * @depth: the rows are in depth-first order, and column 0 shows the tree
 */
struct gm_listing {
	const struct gm_table *table;
	unsigned int (*depth)(const void *row);
	int (*tie)(const void *left, const void *right);
	bool vertical, json, bytes, no_headings, raw, reverse;
	const char *output;
	const struct gm_column *sort;
};

#define GM_LISTING_LETTERS "Jbo:ns:"
#define GM_OPTION_RAW 0x100
#define GM_OPTION_REVERSE 0x101
#define GM_OPTION_OWN 0x200 /* and on: a command's own options that have no letter */

/* clang-format off */
#define GM_LISTING_OPTIONS \
	{ "json", no_argument, NULL, 'J' }, \
	{ "bytes", no_argument, NULL, 'b' }, \
	{ "output", required_argument, NULL, 'o' }, \
	{ "noheadings", no_argument, NULL, 'n' }, \
	{ "sort", required_argument, NULL, 's' }, \
	{ "reverse", no_argument, NULL, GM_OPTION_REVERSE }, \
	{ "raw", no_argument, NULL, GM_OPTION_RAW }
/* clang-format on */

/** gm_listing_option() - apply one of those options. A bad column is a usage error. */
void gm_listing_option(struct gm_listing *listing, int option);

/** gm_table_help() - describe those options, and the columns. */
void gm_table_help(const struct gm_table *table);

/** gm_listing_compare() - for qsort_r() on pointers to rows. Figures go from large to small. */
int gm_listing_compare(const void *left, const void *right, void *listing);

/** gm_listing_print() - print @rows, which are sorted first if --sort asks and this is no tree. */
void gm_listing_print(struct gm_listing *listing, const void **rows, size_t count);

/** gm_listing_print_array() - the same for rows of @size bytes each. */
void gm_listing_print_array(struct gm_listing *listing, const void *array, size_t count,
			    size_t size);

/** gm_listing_text() - a cell as people read it, not yet escaped, for the caller to free. */
char *gm_listing_text(const struct gm_listing *listing, const void *row, unsigned int column);

#endif
