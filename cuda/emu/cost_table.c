// SPDX-License-Identifier: Apache-2.0
/* What a GPU's calls cost: the built-in figures, and files of "name value" lines. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda/emu/emu.h"

#define MAX_FILE 65536
#define BLANKS " \t\r"
#define DIGITS "0123456789"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static const char *const names[EMU_COSTS] = {
	[EMU_COST_INIT] = "init_us",
	[EMU_COST_CONTEXT] = "context_us",
	[EMU_COST_CONTEXT_RELEASE] = "context_release_us",
	[EMU_COST_CREATE] = "create_us",
	[EMU_COST_MAP] = "map_us",
	[EMU_COST_SET_ACCESS] = "set_access_us",
	[EMU_COST_UNMAP] = "unmap_us",
	[EMU_COST_RELEASE] = "release_us",
	[EMU_COST_EXPORT] = "export_us",
	[EMU_COST_IMPORT] = "import_us",
	[EMU_COST_REGISTER] = "register_us_per_gib",
	[EMU_COST_UNREGISTER] = "unregister_us_per_gib",
	[EMU_COST_SUBMIT] = "copy_submit_us",
	[EMU_COST_UPLOAD] = "upload_mib_s",
	[EMU_COST_DOWNLOAD] = "download_mib_s",
};

/* docs/emulator.md says where these come from. */
static const char h100[] = "init_us 200000\n"
			   "context_us 300000\n"
			   "context_release_us 100000\n"
			   "create_us 100\n"
			   "map_us 1.5\n"
			   "set_access_us 50\n"
			   "unmap_us 30\n"
			   "release_us 35\n"
			   "export_us 50\n"
			   "import_us 50\n"
			   "register_us_per_gib 250000\n"
			   "unregister_us_per_gib 100000\n"
			   "copy_submit_us 7\n"
			   "upload_mib_s 50500\n"
			   "download_mib_s 50500\n";

/* strtod() would follow the program's locale. Return: thousandths, or -1. */
static int64_t parse_value(const char *text)
{
	size_t whole = strspn(text, DIGITS);
	const char *fraction = text + whole + (text[whole] == '.');
	size_t places = strspn(fraction, DIGITS);
	int64_t value = 0;

	if (fraction[places] || whole + places == 0)
		return -1;
	for (size_t i = 0; i < whole && value <= EMU_MAX_COST; i++)
		value = value * 10 + (text[i] - '0');
	for (size_t i = 0; i < 3; i++)
		value = value * 10 + (i < places ? fraction[i] - '0' : 0);
	return value <= EMU_MAX_COST ? value : -1;
}

static bool parse_line(char *line, const char *where, int64_t costs[EMU_COSTS], bool *seen)
{
	char *rest;
	const char *name = strtok_r(line, BLANKS, &rest);
	const char *value = name ? strtok_r(NULL, BLANKS, &rest) : NULL;
	int cost = 0;

	if (!name)
		return true;
	while (cost < EMU_COSTS && strcmp(name, names[cost]) != 0)
		cost++;
	if (cost == EMU_COSTS)
		return emu_complain("%s: unknown name '%.40s'; a line is like 'create_us 1.5'",
				    where, name);
	if (seen[cost])
		return emu_complain("%s: %s is given twice", where, name);
	if (!value || strtok_r(NULL, BLANKS, &rest))
		return emu_complain("%s: %s takes one value", where, name);
	seen[cost] = true;
	costs[cost] = parse_value(value);
	if (costs[cost] < 0)
		return emu_complain("%s: %s takes a number such as 1.5, up to %d, not '%.40s'",
				    where, name, (int)(EMU_MAX_COST / 1000), value);
	if (!costs[cost] && (cost == EMU_COST_UPLOAD || cost == EMU_COST_DOWNLOAD))
		return emu_complain("%s: %s cannot be 0; leave it out for no limit", where, name);
	return true;
}

/* @text has @size bytes and then a NUL. The parser overwrites it. */
static bool parse(char *text, size_t size, const char *source, int64_t costs[EMU_COSTS])
{
	bool seen[EMU_COSTS] = { 0 };
	char where[320];

	if (strlen(text) != size)
		return emu_complain("%.256s: it has a NUL byte; save it as UTF-8 text", source);
	if (!strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)))
		text += strlen(BYTE_ORDER_MARK);
	memset(costs, 0, EMU_COSTS * sizeof(*costs));
	for (int number = 1; text; number++) {
		char *line = strsep(&text, "\n");
		const char *cr = strchr(line, '\r');

		snprintf(where, sizeof(where), "%.256s, line %d", source, number);
		/* Refuse bare CR line endings: one comment would hide all later lines. */
		if (cr && cr[strspn(cr, BLANKS)])
			return emu_complain("%s: lines must end with LF or CRLF, not CR", where);
		if (!parse_line(strsep(&line, "#"), where, costs, seen))
			return false;
	}
	/* Refuse a file with no costs, which is what a failed probe leaves. */
	return memchr(seen, true, sizeof(seen)) || emu_complain("%.256s: it has no costs", source);
}

/* Read @source into @text. Return: its size, which is above MAX_FILE if too large; or -errno. */
static ssize_t load(const char *source, char *text)
{
	FILE *file;
	ssize_t size;

	if (!strcmp(source, "h100"))
		return stpcpy(text, h100) - text;
	file = fopen(source, "re");
	if (!file)
		return -errno;
	size = (ssize_t)fread(text, 1, MAX_FILE + 1, file);
	if (ferror(file))
		size = -errno;
	fclose(file);
	return size;
}

bool emu_cost_table_read(const char *source, int64_t costs[EMU_COSTS])
{
	char *text = calloc(1, MAX_FILE + 2);
	ssize_t size = text ? load(source, text) : -ENOMEM;
	bool good;

	if (size < 0)
		good = emu_complain("%.256s: %s; the costs are h100, or a file of them", source,
				    strerror((int)-size));
	else if (size > MAX_FILE)
		good = emu_complain("%.256s: a file of costs has at most %d bytes", source,
				    MAX_FILE);
	else
		good = parse(text, size, source, costs);
	free(text);
	return good;
}
