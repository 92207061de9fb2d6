// SPDX-License-Identifier: Apache-2.0
/* Reads lifetimes from CSV: minimalloc's format, however a person or a spreadsheet saved it. */
#include <csv.h>
#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <string.h>

#include "common/fnv.h"
#include "common/size.h"
#include "tools/plan/plan.h"

#define SEPARATORS ",;\t| "
#define MAX_TITLE_LINES 100
#define MAX_COLUMNS 16384
#define NO_BREAK_SPACE "\xc2\xa0"

enum column {
	ID,
	LOWER,
	UPPER,
	SIZE,
	ALIGNMENT,
	OFFSET,
	GAPS,
	HINT,
	COLUMNS
};

#define REQUIRED_COLUMNS (SIZE + 1)

/* The first spelling of each is the usual one. */
static const char *const spellings[COLUMNS][3] = {
	[ID] = { "id", "buffer", "buffer_id" },
	[LOWER] = { "lower", "begin", "start" },
	[UPPER] = { "upper", "end" },
	[SIZE] = { "size" },
	[ALIGNMENT] = { "alignment" },
	[OFFSET] = { "offset" },
	[GAPS] = { "gaps" },
	[HINT] = { "hint" },
};

struct reader {
	struct plan_table *table;
	char separator;
	void (*take_record)(struct reader *reader);
	bool stop;

	unsigned int line; /* where the parser is */
	unsigned int record_line; /* where the current record began */
	struct obstack scratch;
	char **cells;
	int cell_count;

	/* From the header, or from the record that came closest to being one. */
	unsigned int header_line;
	int column_count, required_found;
	int index[COLUMNS]; /* of each column's cell, or -1 */
	const char *name[COLUMNS]; /* as it was spelled */
	const char *repeated;
};

#define DIE(reader, ...) plan_die((reader)->table->source, (reader)->record_line, __VA_ARGS__)

static char *trim(char *text)
{
	size_t mark = strlen(NO_BREAK_SPACE), length;

	while (isspace((unsigned char)*text) || !strncmp(text, NO_BREAK_SPACE, mark))
		text += *text == NO_BREAK_SPACE[0] ? mark : 1;
	for (length = strlen(text); length; text[length] = '\0') {
		if (isspace((unsigned char)text[length - 1]))
			length--;
		else if (length >= mark && !strcmp(text + length - mark, NO_BREAK_SPACE))
			length -= mark;
		else
			break;
	}
	return text;
}

static void on_cell(void *bytes, size_t size, void *data)
{
	struct reader *reader = data;

	/* Where spaces separate the cells, any number of them is one separator. */
	if (!size && reader->separator == ' ')
		return;
	if (reader->cell_count == MAX_COLUMNS)
		DIE(reader, "more than the limit of %d columns", MAX_COLUMNS);
	reader->cells[reader->cell_count++] =
		obstack_copy0(&reader->scratch, size ? bytes : "", size);
}

static void on_record(int terminator, void *data)
{
	struct reader *reader = data;
	char *first = reader->cell_count ? reader->cells[0] : NULL;

	(void)terminator;
	while (reader->cell_count && !*trim(reader->cells[reader->cell_count - 1]))
		reader->cell_count--;
	if (reader->cell_count && !reader->stop)
		reader->take_record(reader);
	if (first)
		obstack_free(&reader->scratch, first);
	reader->cell_count = 0;
	reader->record_line = reader->line + 1;
}

/* libcsv does not count lines, so it gets them one at a time. */
static void parse(struct reader *reader, const char *text, unsigned int last_line)
{
	struct csv_parser parser;

	csv_init(&parser, CSV_REPALL_NL | CSV_STRICT_FINI);
	csv_set_delim(&parser, reader->separator);
	csv_set_blk_size(&parser, 1 << 16);
	reader->stop = false;
	reader->record_line = 1;
	for (reader->line = 1; *text && !reader->stop && reader->line <= last_line;
	     reader->line++) {
		size_t length = strcspn(text, "\r\n");
		const char *end = text[length] == '\r' && text[length + 1] != '\n' ? "\r" : "\n";

		if (csv_parse(&parser, text, length, on_cell, on_record, reader) != length ||
		    csv_parse(&parser, end, 1, on_cell, on_record, reader) != 1)
			DIE(reader, "%s", csv_strerror(csv_error(&parser)));
		text += length;
		text += !strncmp(text, "\r\n", 2) ? 2 : !!*text;
	}
	if (reader->record_line != reader->line && last_line == UINT_MAX)
		DIE(reader, "a quote is never closed");
	reader->cell_count = 0;
	csv_free(&parser);
}

static const char *identify(const char *cell, enum column *column)
{
	cell += strspn(cell, "# ");
	for (*column = 0; *column < COLUMNS; (*column)++)
		for (int i = 0; i < 3 && spellings[*column][i]; i++)
			if (!strcasecmp(cell, spellings[*column][i]))
				return spellings[*column][i];
	return NULL;
}

static void try_header(struct reader *reader)
{
	struct reader found = *reader;
	enum column column;

	memset(found.index, -1, sizeof(found.index));
	found.required_found = 0;
	found.repeated = NULL;
	for (int i = 0; i < reader->cell_count; i++) {
		const char *name = identify(trim(reader->cells[i]), &column);

		if (!name)
			continue;
		if (found.index[column] >= 0)
			found.repeated = spellings[column][0];
		else if (column < REQUIRED_COLUMNS)
			found.required_found++;
		found.index[column] = i;
		found.name[column] = name;
	}
	found.header_line = reader->record_line;
	found.column_count = reader->cell_count;
	found.stop = found.required_found == REQUIRED_COLUMNS;
	if (found.required_found > reader->required_found)
		*reader = found;
}

/* Choose the separator by trying each until one of the first lines parses as a header. */
static void find_header(struct reader *reader, const char *text)
{
	const char *source = reader->table->source;

	reader->take_record = try_header;
	for (const char *separator = SEPARATORS; *separator && !reader->stop; separator++) {
		reader->separator = *separator;
		parse(reader, text, MAX_TITLE_LINES);
	}
	if (!reader->required_found)
		plan_die(source, 0,
			 "none of the first %d lines is a header such as id,lower,upper,size",
			 MAX_TITLE_LINES);
	for (enum column column = 0; column < REQUIRED_COLUMNS; column++)
		if (reader->index[column] < 0)
			plan_die(source, reader->header_line, "the header has no '%s' column",
				 spellings[column][0]);
	if (reader->repeated)
		plan_die(source, reader->header_line, "the header has two '%s' columns",
			 reader->repeated);
}

static const char *cell(const struct reader *reader, enum column column)
{
	int index = reader->index[column];

	return index >= 0 && index < reader->cell_count ? reader->cells[index] : "";
}

/* The length of a thousands separator and its three digits at @text, or 0. */
static size_t match_group(const char *text)
{
	static const char *const marks[] = { ",", "'", " ", "_", NO_BREAK_SPACE, "\xe2\x80\xaf" };

	for (size_t i = 0; i < sizeof(marks) / sizeof(*marks); i++) {
		size_t length = strlen(marks[i]);

		if (!strncmp(text, marks[i], length) && strspn(text + length, "0123456789") == 3)
			return length + 3;
	}
	return 0;
}

/*
 * Takes 1024, 1,024 and 1024.0. Where the comma is not the separator it may be the decimal mark,
 * so there 1,024 is refused, as 1.024 always is.
 */
static int parse_integer(const char *text, char separator, int64_t *value)
{
	int sign = *text == '-' ? -1 : 1;
	const char *digits = text + (*text == '-' || *text == '+');
	const char *end = digits + strspn(digits, "0123456789"), *groups = end;
	size_t zeros;

	if (end == digits)
		return -EINVAL;
	while (*end && groups - digits <= 3 && match_group(end))
		end += match_group(end);
	if (*groups == ',' && end == groups + 4 && !*end && separator != ',')
		return -EINVAL;
	zeros = *end == '.' || *end == ',' ? strspn(end + 1, "0") : 0;
	if (*end && (!zeros || zeros == 3 || end[1 + zeros]))
		return -EINVAL;
	for (*value = 0; digits < end; digits++)
		if (isdigit((unsigned char)*digits) &&
		    (__builtin_mul_overflow(*value, 10, value) ||
		     __builtin_add_overflow(*value, sign * (*digits - '0'), value)))
			return -ERANGE;
	return 0;
}

/*
 * Takes 1.024e+03, as NumPy writes it, and 5E+00. But 1.02E+03 is -EDOM, as a spreadsheet may have
 * rounded it.
 */
static int parse_scientific(const char *text, int64_t *value)
{
	char digits[32] = "", plain[sizeof(digits) + 4], whole[3];
	int end = 0, exponent;

	if (sscanf(text, "%2[-0-9].%30[0-9]%*1[eE]%n", whole, digits, &end) != 2)
		(void)sscanf(text, "%2[-0-9]%*1[eE]%n", whole, &end);
	if (!end || parse_integer(text + end, ',', value) || *value < 0)
		return -EINVAL;
	if (*value > (int64_t)strlen(digits))
		return -EDOM;
	exponent = (int)*value;
	if (digits[exponent + strspn(digits + exponent, "0")])
		return -EINVAL;
	snprintf(plain, sizeof(plain), "%s%.*s", whole, exponent, digits);
	return parse_integer(plain, ',', value);
}

static int64_t read_number(const struct reader *reader, enum column column)
{
	const char *text = cell(reader, column), *name = reader->name[column];
	bool is_bytes = column != LOWER && column != UPPER;
	int64_t value = 0;
	uint64_t bytes;
	int ret;

	if (!*text)
		DIE(reader, "the %s is missing", name);
	ret = parse_integer(text, reader->separator, &value);
	if (ret == -EINVAL)
		ret = parse_scientific(text, &value);
	if (ret == -EINVAL && is_bytes && isalpha((unsigned char)text[strlen(text) - 1])) {
		ret = gm_size_parse(text, 0, &bytes);
		if (!ret && __builtin_add_overflow(bytes, 0, &value))
			ret = -ERANGE;
	}
	if (ret == -ERANGE)
		DIE(reader, "overflow: the %s '%.80s' does not fit in 63 bits", name, text);
	if (ret == -EDOM)
		DIE(reader, "the %s '%.80s' may have been rounded; write it in plain digits", name,
		    text);
	if (ret)
		DIE(reader, "the %s '%.80s' is not a whole number; write it in plain digits", name,
		    text);
	if (is_bytes && value < 0)
		DIE(reader, "the %s is negative (%.80s)", name, text);
	return value;
}

/* Under the heading "end", a lifetime or a gap includes its last time. */
static int64_t exclusive(const struct reader *reader, int64_t upper)
{
	if (__builtin_add_overflow(upper, !strcmp(reader->name[UPPER], "end"), &upper))
		DIE(reader, "overflow: the time after the end does not fit in 63 bits");
	return upper;
}

static void check(const struct reader *reader, int ret)
{
	if (ret < 0)
		DIE(reader, "buffer '%.200s': %s", cell(reader, ID),
		    gpumem_plan_error(reader->table->plan));
}

/* Reads @mark, unless it is NUL, and then a number. */
static bool scan(const char **text, char mark, int64_t *value)
{
	const char *start = *text + !!mark;
	char *end;

	if ((mark && **text != mark) || !isdigit((unsigned char)start[*start == '-']))
		return false;
	errno = 0;
	*value = strtoll(start, &end, 10);
	*text = end;
	return !errno;
}

static void read_gaps(const struct reader *reader, int buffer)
{
	for (const char *text = cell(reader, GAPS); *text; text += strspn(text, " ")) {
		int64_t lower, upper, from = 0, to = 0;
		const char *start = text;

		if (!scan(&text, '\0', &lower) || !scan(&text, '-', &upper) ||
		    (*text == '@' && !(scan(&text, '@', &from) && scan(&text, ':', &to))) ||
		    (*text && *text != ' '))
			DIE(reader, "the gap '%.*s' is neither LOWER-UPPER nor LOWER-UPPER@FROM:TO",
			    (int)strcspn(start, " "), start);
		check(reader, gpumem_plan_add_gap(reader->table->plan, buffer, lower,
						  exclusive(reader, upper), from, to));
	}
}

/* Copy the cells to the output, leaving out the offset and writing numbers as plain digits. */
static const char *echo_cells(const struct reader *reader, bool is_header, const int64_t *numbers)
{
	struct obstack *strings = &reader->table->strings;

	for (int i = 0; i < reader->column_count; i++) {
		const char *text = i < reader->cell_count ? reader->cells[i] : "";
		enum column column = 0;

		while (column < COLUMNS && reader->index[column] != i)
			column++;
		if (column == OFFSET)
			continue;
		if (is_header && column != COLUMNS)
			plan_add_cell(strings, reader->name[column]);
		else if (column >= LOWER && column <= ALIGNMENT && *text)
			plan_add_number(strings, numbers[column]);
		else
			plan_add_cell(strings, text);
	}
	return plan_finish_cells(strings);
}

static void add_buffer(struct reader *reader)
{
	struct plan_table *table = reader->table;
	struct plan_row row = { .shares = -1, .line = reader->record_line };
	const char *id = cell(reader, ID);
	int64_t numbers[ALIGNMENT + 1] = { 0 };

	for (enum column column = LOWER; column <= SIZE; column++)
		numbers[column] = read_number(reader, column);
	if (!*id)
		DIE(reader, "the %s is missing", reader->name[ID]);
	row.lower = numbers[LOWER];
	row.upper = exclusive(reader, numbers[UPPER]);
	row.size = numbers[SIZE];
	row.offset = GPUMEM_PLAN_NONE;
	if (*cell(reader, OFFSET))
		row.offset = read_number(reader, OFFSET);
	row.buffer = gpumem_plan_add_buffer(table->plan, row.lower, row.upper, row.size);
	check(reader, row.buffer);
	if (*cell(reader, ALIGNMENT)) {
		numbers[ALIGNMENT] = read_number(reader, ALIGNMENT);
		check(reader,
		      gpumem_plan_align_buffer(table->plan, row.buffer, numbers[ALIGNMENT]));
	}
	read_gaps(reader, row.buffer);
	row.id = obstack_copy0(&table->strings, id, strlen(id));
	row.cells = echo_cells(reader, false, numbers);
	plan_add_row(table, &row);
}

/* Joining two files leaves a second header among the rows. */
static bool repeats_header(const struct reader *reader)
{
	for (enum column column = 0; column < REQUIRED_COLUMNS; column++)
		if (strcasecmp(cell(reader, column), reader->name[column]) != 0)
			return false;
	return true;
}

static void take_row(struct reader *reader)
{
	if (reader->record_line < reader->header_line)
		return;
	for (int i = 0; i < reader->cell_count; i++)
		reader->cells[i] = trim(reader->cells[i]);
	if (reader->record_line == reader->header_line)
		reader->table->header = echo_cells(reader, true, NULL);
	else if (reader->cell_count > reader->column_count)
		DIE(reader, "the row has %d cells, but the header has %d", reader->cell_count,
		    reader->column_count);
	else if (!repeats_header(reader))
		add_buffer(reader);
}

/* Find duplicate ids. Open addressing, as a chained table would take longer than the planning. */
static void check_ids(const struct plan_table *table)
{
	size_t size = 2 * table->count + 1;
	struct slot {
		uint32_t line, tag;
		const char *id;
	} *slots = gm_need(calloc(size, sizeof(*slots)));

	for (const struct plan_row *row = table->rows; row < table->rows + table->count; row++) {
		uint64_t hash = gm_fnv(row->id);
		size_t at = hash % size;

		for (; slots[at].id; at = (at + 1) % size)
			if (slots[at].tag == (uint32_t)hash && !strcmp(slots[at].id, row->id))
				plan_die(table->source, row->line,
					 "the id '%.200s' is repeated from line %u", row->id,
					 slots[at].line);
		slots[at] = (struct slot){ row->line, (uint32_t)hash, row->id };
	}
	free(slots);
}

/* A spreadsheet's final row of totals would otherwise be read as one huge buffer. */
static void check_for_totals(const struct plan_table *table)
{
	const struct plan_row *last = &table->rows[table->count - 1];
	uint64_t sum = 0;

	for (const struct plan_row *row = table->rows; row < last; row++)
		sum += row->size;
	if (table->count > 2 && sum && last->size == sum && strcasestr(last->id, "total"))
		plan_die(table->source, last->line,
			 "'%.200s' looks like a row of totals; remove it, or rename the buffer",
			 last->id);
}

void plan_read_csv(struct plan_table *table, const char *text)
{
	struct reader reader = { .table = table };

	table->header = "id,lower,upper,size,";
	table->is_blank = !text[strspn(text, SEPARATORS "\r\n")];
	if (table->is_blank)
		return;
	reader.cells = gm_need(calloc(MAX_COLUMNS, sizeof(*reader.cells)));
	obstack_init(&reader.scratch);
	find_header(&reader, text);
	table->has_offsets = reader.index[OFFSET] >= 0;
	reader.take_record = take_row;
	parse(&reader, text, UINT_MAX);
	obstack_free(&reader.scratch, NULL);
	free(reader.cells);
	if (table->count) {
		check_ids(table);
		check_for_totals(table);
	}
}
