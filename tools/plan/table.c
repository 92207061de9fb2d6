// SPDX-License-Identifier: Apache-2.0
/* The table of rows that the readers fill and the writers print. */
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

#include "tools/plan/plan.h"

#define MAX_MESSAGE 1024

void plan_die(const char *source, unsigned int line, const char *format, ...)
{
	char message[MAX_MESSAGE], place[16] = "";
	va_list args;

	if (line)
		snprintf(place, sizeof(place), ":%u", line);
	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	gm_warn("%s%s: %s", source, place, message);
	exit(EXIT_FAILURE);
}

void plan_add_row(struct plan_table *table, const struct plan_row *row)
{
	table->rows = gm_grow(table->rows, table->count, sizeof(*row));
	table->rows[table->count++] = *row;
}

void plan_add_cell(struct obstack *strings, const char *text)
{
	size_t length = strlen(text);

	if (!strpbrk(text, ",\"\r\n") &&
	    !(length && (strchr(" \t", text[0]) || strchr(" \t", text[length - 1])))) {
		obstack_grow(strings, text, length);
	} else {
		obstack_1grow(strings, '"');
		for (; *text; text++) {
			if (*text == '"')
				obstack_1grow(strings, '"');
			obstack_1grow(strings, *text);
		}
		obstack_1grow(strings, '"');
	}
	obstack_1grow(strings, ',');
}

void plan_add_number(struct obstack *strings, int64_t number)
{
	char text[24];
	int length = snprintf(text, sizeof(text), "%" PRId64 ",", number);

	obstack_grow(strings, text, length);
}

const char *plan_finish_cells(struct obstack *strings)
{
	obstack_1grow(strings, '\0');
	return obstack_finish(strings);
}

uint64_t plan_heap_size(const struct plan_table *table)
{
	uint64_t size = 0;

	for (size_t i = 0; i < table->count; i++)
		if (size < table->rows[i].offset + table->rows[i].size)
			size = table->rows[i].offset + table->rows[i].size;
	return size;
}
