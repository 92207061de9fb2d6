// SPDX-License-Identifier: Apache-2.0
/* The table of rows that the readers fill and the writers print. */
#include <err.h>
#include <inttypes.h>
#include <stdarg.h>
#include <string.h>

#include "tools/plan.h"

#define MAX_MESSAGE 1024

void plan_die(const char *source, unsigned int line, const char *format, ...)
{
	char message[MAX_MESSAGE], place[16] = "";
	size_t length;
	va_list args;

	if (line)
		snprintf(place, sizeof(place), ":%u", line);
	snprintf(message, sizeof(message) / 2, "%s%s: ", source, place);
	length = strlen(message);
	va_start(args, format);
	vsnprintf(message + length, sizeof(message) - length, format, args);
	va_end(args);

	fputs("gpumem: ", stderr);
	for (const unsigned char *c = (unsigned char *)message; *c; c++)
		fprintf(stderr, *c < ' ' || *c == 0x7f ? "\\x%02x" : "%c", *c);
	fputc('\n', stderr);
	exit(EXIT_FAILURE);
}

void *plan_need(void *pointer)
{
	if (!pointer)
		errx(EXIT_FAILURE, "out of memory");
	return pointer;
}

void plan_add_row(struct plan_table *table, const struct plan_row *row)
{
	if (table->count == table->capacity) {
		table->capacity = 2 * table->capacity + 1;
		table->rows = plan_need(reallocarray(table->rows, table->capacity, sizeof(*row)));
	}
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
