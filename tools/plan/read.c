// SPDX-License-Identifier: Apache-2.0
/* Loads the input as text, and hands it to the reader for its format. */
#include <errno.h>
#include <iconv.h>
#include <string.h>
#include <sys/stat.h>

#include "tools/plan/plan.h"

#define MAX_INPUT ((size_t)1 << 30)
#define READ_SIZE ((size_t)1 << 16)
#define UTF8_MARK "\xef\xbb\xbf"

struct text {
	char *bytes;
	size_t size;
};

static bool is_utf16(struct text text)
{
	return text.size >= 2 &&
	       (!memcmp(text.bytes, "\xff\xfe", 2) || !memcmp(text.bytes, "\xfe\xff", 2));
}

static void check_size(const char *source, uint64_t size)
{
	if (size > MAX_INPUT)
		plan_die(source, 0, "the input is larger than the limit of 1 GiB");
}

static void check_is_text(const char *source, const char *bytes, size_t size)
{
	if (memchr(bytes, '\0', size))
		plan_die(source, 0,
			 "not text: it holds a NUL byte; save it as CSV or JSON in UTF-8");
}

/* There is always room for a NUL after the bytes. */
static struct text load(const char *source, FILE *in)
{
	struct text text = { 0 };
	size_t capacity = 0, got;
	struct stat status;

	if (!fstat(fileno(in), &status))
		check_size(source, status.st_size);
	do {
		if (capacity - text.size <= READ_SIZE) {
			capacity = 2 * (capacity + READ_SIZE);
			text.bytes = gm_need(realloc(text.bytes, capacity));
		}
		got = fread(text.bytes + text.size, 1, READ_SIZE, in);
		if (ferror(in))
			plan_die(source, 0, "cannot read it: %s", strerror(errno));
		text.size += got;
		check_size(source, text.size);
		if (!is_utf16(text))
			check_is_text(source, text.bytes + text.size - got, got);
	} while (got == READ_SIZE);
	return text;
}

static struct text from_utf16(const char *source, struct text wide)
{
	iconv_t converter = iconv_open("UTF-8", "UTF-16");
	size_t room = 2 * wide.size;
	struct text text = { .bytes = gm_need(malloc(room + 1)) };
	char *in = wide.bytes, *out = text.bytes;

	if ((intptr_t)converter == -1 || iconv(converter, &in, &wide.size, &out, &room) == SIZE_MAX)
		plan_die(source, 0, "cannot read it as UTF-16: %s", strerror(errno));
	iconv_close(converter);
	free(wide.bytes);
	text.size = out - text.bytes;
	check_is_text(source, text.bytes, text.size);
	return text;
}

/* A CSV file's title may start with a bracket, so the file's name overrides its contents. */
static bool is_json(const char *source, const char *text)
{
	const char *extension = strrchr(source, '.');
	char first = text[strspn(text, " \t\r\n")];

	if (extension && !strcasecmp(extension, ".csv"))
		return false;
	return first == '{' || first == '[' ||
	       (first && extension && !strcasecmp(extension, ".json"));
}

char *plan_load(struct plan_table *table, const char *path)
{
	FILE *in = path ? fopen(path, "re") : stdin;
	struct text text;

	table->source = path ?: "standard input";
	if (!in)
		plan_die(table->source, 0, "cannot open it: %s", strerror(errno));
	text = load(table->source, in);
	if (path)
		fclose(in);
	if (is_utf16(text))
		text = from_utf16(table->source, text);
	text.bytes[text.size] = '\0';
	return text.bytes;
}

void plan_read(struct plan_table *table, const char *text, const struct plan_selection *selection)
{
	while (!strncmp(text, UTF8_MARK, strlen(UTF8_MARK)))
		text += strlen(UTF8_MARK);
	if (is_json(table->source, text))
		plan_read_json(table, text, selection);
	else if (selection->constants || selection->only)
		plan_die(table->source, 0, "--constants and --only need a JSON schedule, not CSV");
	else
		plan_read_csv(table, text);
}
