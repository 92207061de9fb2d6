// SPDX-License-Identifier: Apache-2.0
/*
 * A file's name on its way from the daemon through sys/ to the command's output, with Jansson as
 * the judge of JSON. The input also serves as a line from sys/, and as a duration.
 */
#include <jansson.h>
#include <locale.h>

#include "common/json.h"
#include "tests/fuzz/fuzz.h"
#include "tools/cmd/commands.h"
#include "tools/cmd/holds.h"
#include "tools/cmd/record.h"
#include "tools/ui/text.h"

static void check_json(const char *line, const char *path, bool exact)
{
	json_t *parsed = json_loads(line, 0, NULL), *as_text = json_string(path);

	REQUIRE(parsed && json_is_string(json_object_get(parsed, "path")));
	REQUIRE(exact == (as_text != NULL)); /* it is UTF-8 */
	REQUIRE(!exact || json_equal(json_object_get(parsed, "path"), as_text));
	for (; *line; line++)
		REQUIRE((unsigned char)*line >= ' ');
	json_decref(as_text);
	json_decref(parsed);
}

static void check_listing(const char *path)
{
	const char *key, *found = NULL;
	char *line, *cursor, *value;
	bool exact = true;
	uint64_t number = 0;
	size_t size;
	FILE *out = open_memstream(&line, &size);

	fputs("{\"path\":", out);
	gm_json_text(out, "path", path, "");
	fputs(",\"holders\":[1,2],\"size\":7}", out);
	REQUIRE(!fclose(out));
	cursor = fuzz_string(line, size);
	for (char *at = cursor; gm_record_next(&at, &key, &value);) {
		if (!strcmp(key, "path")) {
			exact = !found;
			found = value;
		} else if (!strcmp(key, "size")) {
			number = gm_record_number(value);
		}
	}
	REQUIRE(found && !strcmp(found, path) && number == 7);
	check_json(line, path, exact);
	free(cursor);
	free(line);
}

static void check_output(const char *path)
{
	size_t size;
	char *line;
	FILE *out = open_memstream(&line, &size);
	bool exact;

	fputs("{\"path\":", out);
	exact = gm_json_text(out, "path", path, " ");
	fputc('}', out);
	REQUIRE(!fclose(out));
	check_json(line, path, exact);
	free(line);
}

/* Nothing drives the terminal, and nothing is lost. */
static void check_escape(const char *path, int width)
{
	char *safe = gm_text_escape(path), *fitted = gm_text_fit(path, width);

	for (const char *c = safe; *c; c++, path++) {
		REQUIRE((unsigned char)*c >= ' ' && *c != 0x7f);
		if (*c == '\\') {
			REQUIRE(c[1] == 'x');
			REQUIRE(strtoul((char[]){ c[2], c[3], '\0' }, NULL, 16) == (uint8_t)*path);
			c += 3;
		} else {
			REQUIRE(*c == *path);
		}
	}
	REQUIRE(!*path);
	REQUIRE(gm_text_columns(fitted) == width);
	free(fitted);
	free(safe);
}

static void check_any_line(char *line)
{
	const char *end = strchr(line, '\0'), *key;
	char *value;

	for (char *at = line, *before = at; gm_record_next(&at, &key, &value); before = at)
		REQUIRE(before < at && at <= end && strchr(value, '\0') <= end);
}

static void check_holds(const char *text)
{
	char *objects = fuzz_string(text, strlen(text));
	struct gm_holds *holds = gm_holds_parse(objects, text, GM_HELD_OPEN);

	for (size_t i = 0; holds && i < holds->count; i++)
		REQUIRE(holds->list[i].pid > (i ? holds->list[i - 1].pid : 0));
	REQUIRE(!holds || (*holds->states && (*holds->holders || *holds->sleepers)));
	gm_holds_free(holds);
	free(objects);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static locale_t locales[2];
	char *text = fuzz_string(data, size);
	double seconds;

	if (!locales[0]) {
		locales[0] = newlocale(LC_CTYPE_MASK, "C", NULL);
		locales[1] = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL) ?: locales[0];
	}
	check_listing(text);
	check_output(text);
	for (size_t i = 0; i < COUNT(locales); i++) {
		uselocale(locales[i]);
		check_escape(text, (int)(size % 23));
	}
	uselocale(LC_GLOBAL_LOCALE);
	REQUIRE(gm_duration_parse(text, &seconds) || seconds >= 0);
	check_holds(text);
	check_any_line(text);
	free(text);
	return 0;
}
