// SPDX-License-Identifier: Apache-2.0
#include "tools/ui/table.h"

#include <inttypes.h>
#include <libsmartcols.h>
#include <string.h>

#include "common/json.h"
#include "tools/cmd/commands.h"
#include "tools/ui/text.h"

#define LONG_TABLE 2000 /* rows */

struct selection {
	unsigned int columns[GM_MAX_COLUMNS];
	size_t count;
};

static bool is_called(const char *own, const char *name, size_t length)
{
	return !strncasecmp(own, name, length) && !own[length];
}

static unsigned int find_column(const struct gm_table *table, const char *name, size_t length)
{
	for (unsigned int i = 0; table->columns[i].heading; i++)
		if (is_called(table->columns[i].heading, name, length) ||
		    is_called(table->columns[i].key, name, length))
			return i;
	gm_usage_error("unknown column '%.*s'", (int)length, name);
}

static void select_named(const struct gm_table *table, const char *names,
			 struct selection *selection)
{
	do {
		size_t length = strcspn(names, ",");

		if (selection->count == GM_MAX_COLUMNS)
			gm_usage_error("more than the limit of %d columns", GM_MAX_COLUMNS);
		selection->columns[selection->count++] = find_column(table, names, length);
		names += length;
	} while (*names++);
}

static struct selection select_columns(const struct gm_listing *listing)
{
	const struct gm_table *table = listing->table;
	const char *output = listing->output;
	struct selection selection = { 0 };

	if (output && *output != '+') {
		select_named(table, output, &selection);
	} else if (listing->json) {
		for (unsigned int i = 0; table->columns[i].heading; i++)
			selection.columns[selection.count++] = i;
	} else {
		select_named(table, table->defaults, &selection);
		if (output)
			select_named(table, output + 1, &selection);
	}
	return selection;
}

void gm_listing_option(struct gm_listing *listing, int option)
{
	const struct gm_table *table = listing->table;

	listing->json |= option == 'J';
	listing->bytes |= option == 'b';
	listing->no_headings |= option == 'n';
	listing->raw |= option == GM_OPTION_RAW;
	listing->reverse |= option == GM_OPTION_REVERSE;
	if (option == 's')
		listing->sort = &table->columns[find_column(table, optarg, strlen(optarg))];
	if (option == 'o') {
		listing->output = optarg;
		select_named(table, optarg + (*optarg == '+'), &(struct selection){ 0 });
	}
}

void gm_table_help(const struct gm_table *table)
{
	fputs("\nListing:\n"
	      "  -J, --json            print JSON, with every column and with sizes in bytes\n"
	      "  -b, --bytes           print sizes in bytes\n"
	      "  -o, --output COLUMNS  print these columns; a leading + adds them to the default\n"
	      "  -n, --noheadings      leave out the headings\n"
	      "  -s, --sort COLUMN     sort by COLUMN; numbers go from large to small\n"
	      "      --reverse         reverse the order\n"
	      "      --raw             separate cells with one space, and escape spaces in them\n"
	      "\nColumns:\n",
	      stdout);
	for (const struct gm_column *column = table->columns; column->heading; column++)
		printf("  %-11s %s\n", column->heading, column->help);
}

static bool is_figure(const struct gm_column *column)
{
	return column->type >= GM_CELL_NUMBER;
}

static int compare_cells(const struct gm_table *table, unsigned int column, const void *left,
			 const void *right)
{
	struct gm_cell a = table->cell(left, column), b = table->cell(right, column);

	if (table->columns[column].type == GM_CELL_ADDRESS)
		return (a.number > b.number) - (a.number < b.number);
	if (table->columns[column].type >= GM_CELL_FLAG)
		return (a.number < b.number) - (a.number > b.number);
	return strverscmp(a.text ?: "", b.text ?: "");
}

int gm_listing_compare(const void *left, const void *right, void *context)
{
	const struct gm_listing *listing = context;
	const struct gm_table *table = listing->table;
	const void *a = *(const void *const *)left, *b = *(const void *const *)right;
	int order = listing->sort ? compare_cells(table, listing->sort - table->columns, a, b) : 0;

	if (!order)
		order = listing->tie ? listing->tie(a, b) : (a > b) - (a < b);
	return listing->reverse ? -order : order;
}

static bool is_absent(const struct gm_column *column, struct gm_cell cell)
{
	return cell.absent || (column->type <= GM_CELL_NUMBERS && !cell.text);
}

static char *cell_text(const struct gm_listing *listing, const struct gm_column *column,
		       struct gm_cell cell)
{
	if (is_absent(column, cell) || (cell.text && !*cell.text))
		return gm_need(strdup("-"));
	if (cell.text)
		return gm_need(strdup(cell.text));
	if (column->type == GM_CELL_FLAG)
		return gm_need(strdup(cell.number ? "yes" : "no"));
	if (column->type == GM_CELL_MS)
		return gm_need(strdup(gm_brief_time(cell.number).text));
	if (column->type == GM_CELL_BYTES && !listing->bytes)
		return gm_need(strdup(gm_brief_size(cell.number).text));
	return gm_format("%" PRIu64 "%s", cell.number, column->type == GM_CELL_PERCENT ? "%" : "");
}

char *gm_listing_text(const struct gm_listing *listing, const void *row, unsigned int column)
{
	return cell_text(listing, &listing->table->columns[column],
			 listing->table->cell(row, column));
}

/* In raw output libsmartcols does the escaping, and includes spaces. */
static char *safe_text(const struct gm_listing *listing, const struct gm_column *column,
		       struct gm_cell cell)
{
	if (cell.text && *cell.text && !listing->raw)
		return gm_text_escape(cell.text);
	return cell_text(listing, column, cell);
}

static void put_json_cell(const struct gm_column *column, struct gm_cell cell)
{
	putchar_unlocked('"');
	fputs_unlocked(column->key, stdout);
	fputs_unlocked("\": ", stdout);
	if (is_absent(column, cell))
		fputs_unlocked("null", stdout);
	else if (column->type == GM_CELL_TEXT || column->type == GM_CELL_ADDRESS)
		gm_json_text(stdout, column->key, cell.exact ?: cell.text, " ");
	else if (column->type == GM_CELL_NUMBERS)
		printf("[%s]", cell.text);
	else if (column->type == GM_CELL_FLAG)
		fputs_unlocked(cell.number ? "true" : "false", stdout);
	else
		printf("%" PRIu64, cell.number);
}

static unsigned int depth_of(const struct gm_listing *listing, const void *row)
{
	return listing->depth ? listing->depth(row) : 0;
}

/* libsmartcols would pass on bytes that are not UTF-8, which no JSON parser takes. */
static void print_json(const struct gm_listing *listing, const void **rows, size_t count)
{
	const struct gm_table *table = listing->table;
	struct selection selection = select_columns(listing);

	printf("{\"%s\": [", table->name);
	for (size_t i = 0; i < count; i++) {
		unsigned int depth = depth_of(listing, rows[i]);
		unsigned int next = i + 1 < count ? depth_of(listing, rows[i + 1]) : 0;

		printf("\n%*s{", 2 + 2 * (int)depth, "");
		for (size_t at = 0; at < selection.count; at++) {
			unsigned int column = selection.columns[at];

			fputs_unlocked(at ? ", " : "", stdout);
			put_json_cell(&table->columns[column], table->cell(rows[i], column));
		}
		fputs(next > depth ? ", \"children\": [" : "}", stdout);
		for (unsigned int level = depth; level > next; level--)
			fputs("]}", stdout);
		fputs(next <= depth && i + 1 < count ? "," : "", stdout);
	}
	puts("\n]}");
}

static struct libscols_table *layout_new(const struct gm_listing *listing,
					 const struct selection *selection)
{
	struct libscols_table *layout = gm_need(scols_new_table());

	scols_table_enable_colors(layout, gm_text_colour() && !listing->raw);
	scols_table_enable_noheadings(layout, listing->no_headings);
	scols_table_enable_raw(layout, listing->raw);
	scols_table_enable_noencoding(layout, true);
	/* Otherwise it would cut names, and drop columns, to fit the terminal. */
	scols_table_set_termforce(layout, SCOLS_TERMFORCE_NEVER);
	for (size_t i = 0; i < selection->count; i++) {
		const struct gm_column *column = &listing->table->columns[selection->columns[i]];
		int flags = is_figure(column) ? SCOLS_FL_RIGHT : 0;

		if (listing->depth && !selection->columns[i])
			flags |= SCOLS_FL_TREE;
		scols_cell_set_color(scols_column_get_header(gm_need(scols_table_new_column(
					     layout, column->heading, 0, flags))),
				     "bold");
	}
	return layout;
}

static void print_table(const struct gm_listing *listing, const void **rows, size_t count)
{
	const struct gm_table *table = listing->table;
	struct selection selection = select_columns(listing);
	struct libscols_table *layout = layout_new(listing, &selection);
	struct libscols_line *line = NULL;
	bool colour = scols_table_colors_wanted(layout);
	unsigned int level = 0; /* of a child of @line */

	for (size_t i = 0; i < count; i++) {
		for (; level > depth_of(listing, rows[i]); level--)
			line = scols_line_get_parent(line);
		level++;
		line = gm_need(scols_table_new_line(layout, line));
		for (size_t at = 0; at < selection.count; at++) {
			unsigned int column = selection.columns[at];
			struct gm_cell cell = table->cell(rows[i], column);

			scols_line_refer_data(line, at,
					      safe_text(listing, &table->columns[column], cell));
			if (colour && cell.colour)
				scols_cell_set_color(scols_line_get_cell(line, at), cell.colour);
		}
	}
	scols_print_table(layout);
	scols_unref_table(layout);
}

static void put_cell(const struct gm_column *column, const char *text, int width, bool last)
{
	int padding = width - gm_text_columns(text);

	for (; is_figure(column) && padding > 0; padding--)
		putchar_unlocked(' ');
	fputs_unlocked(text, stdout);
	for (; !last && padding > 0; padding--)
		putchar_unlocked(' ');
	putchar_unlocked(last ? '\n' : ' ');
}

/* print_table() without libsmartcols or colour: that library takes 0.5 s over 100,000 rows. */
static void print_long_table(const struct gm_listing *listing, const void **rows, size_t count)
{
	const struct gm_table *table = listing->table;
	struct selection selection = select_columns(listing);
	char **texts = gm_need(calloc(count + 1, selection.count * sizeof(*texts))), **text = texts;
	size_t first = listing->no_headings;
	int widths[GM_MAX_COLUMNS] = { 0 };

	for (size_t i = first; i <= count; i++) {
		for (size_t at = 0; at < selection.count; at++, text++) {
			unsigned int index = selection.columns[at];
			const struct gm_column *column = &table->columns[index];
			int width;

			*text = i ? safe_text(listing, column, table->cell(rows[i - 1], index)) :
				    gm_need(strdup(column->heading));
			width = gm_text_columns(*text);
			widths[at] = width > widths[at] ? width : widths[at];
		}
	}
	text = texts;
	for (size_t i = first; i <= count; i++) {
		for (size_t at = 0; at < selection.count; at++, text++) {
			put_cell(&table->columns[selection.columns[at]], *text, widths[at],
				 at + 1 == selection.count);
			free(*text);
		}
	}
	free(texts);
}

static void print_vertical(const struct gm_listing *listing, const void **rows, size_t count)
{
	const struct gm_table *table = listing->table;
	struct selection selection = select_columns(listing);

	for (size_t i = 0; i < count; i++) {
		fputs(i ? "\n" : "", stdout);
		for (size_t at = 0; at < selection.count; at++) {
			const struct gm_column *column = &table->columns[selection.columns[at]];
			struct gm_cell cell = table->cell(rows[i], selection.columns[at]);
			char *text = safe_text(listing, column, cell);

			printf("%10s: %s", column->heading, text);
			if (column->type == GM_CELL_BYTES && !listing->bytes && cell.number >= 1000)
				printf(" (%" PRIu64 " bytes)", cell.number);
			putchar('\n');
			free(text);
		}
	}
}

void gm_listing_print(struct gm_listing *listing, const void **rows, size_t count)
{
	if ((listing->sort || listing->reverse) && !listing->depth)
		qsort_r(rows, count, sizeof(*rows), gm_listing_compare, listing);
	if (listing->json)
		print_json(listing, rows, count);
	else if (listing->vertical && !listing->raw && !listing->no_headings)
		print_vertical(listing, rows, count);
	else if (count > LONG_TABLE && !listing->raw && !listing->depth)
		print_long_table(listing, rows, count);
	else
		print_table(listing, rows, count);
}

void gm_listing_print_array(struct gm_listing *listing, const void *array, size_t count,
			    size_t size)
{
	const void **rows = gm_need(calloc(count + 1, sizeof(*rows)));

	for (size_t i = 0; i < count; i++)
		rows[i] = (const char *)array + i * size;
	gm_listing_print(listing, rows, count);
	free(rows);
}
