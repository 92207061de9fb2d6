// SPDX-License-Identifier: Apache-2.0
#include "tools/ui/text.h"

#include <inttypes.h>
#include <langinfo.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>
#include <wchar.h>

#include "common/utf8.h"

void (*gm_before_warning)(void);

bool gm_text_unicode(void)
{
	return !strcmp(nl_langinfo(CODESET), "UTF-8");
}

bool gm_text_colour(void)
{
	const char *refused = getenv("NO_COLOR"), *terminal = getenv("TERM");

	return isatty(STDOUT_FILENO) && !(refused && *refused) && terminal &&
	       strcmp(terminal, "dumb") != 0;
}

static char *escape(const char *text, bool for_terminal)
{
	char *copy = gm_need(malloc(4 * strlen(text) + 1)), *end = copy;

	while (*text) {
		uint32_t code;
		size_t length = gm_utf8_decode(text, &code);
		bool plain = code != '\\' && !gm_utf8_is_unsafe(code);

		if (plain && code > '~' && for_terminal)
			plain = gm_text_unicode() && wcwidth((wchar_t)code) >= 0;
		for (; length; length--, text++)
			if (plain)
				*end++ = *text;
			else
				end += snprintf(end, sizeof("\\xNN"), "\\x%02x", *text & 0xff);
	}
	*end = '\0';
	return copy;
}

char *gm_text_escape(const char *text)
{
	return escape(text, true);
}

/* Move *@text, which is escaped, over at most @most columns. Return: how many. */
static int advance(const char **text, int most)
{
	int columns = 0;

	while (**text) {
		uint32_t code;
		size_t length = gm_utf8_decode(*text, &code);
		int width = code < 0x80 ? 1 : wcwidth((wchar_t)code);

		if (width > most - columns)
			break;
		columns += width;
		*text += length;
	}
	return columns;
}

int gm_text_columns(const char *safe)
{
	return advance(&safe, INT32_MAX);
}

char *gm_text_fit(const char *text, int width)
{
	char *safe = gm_text_escape(width > 0 ? text : ""), *fitted;
	const char *head = safe, *tail = safe, *end = safe, *mark = "";
	int used = advance(&end, INT32_MAX);

	width = width > 0 ? width : 0;
	if (used > width) {
		mark = gm_text_unicode() ? "…" : "~";
		used += advance(&head, (width - 1) / 3) + 1;
		used -= advance(&tail, used - width);
		if (used > width)
			used -= advance(&tail, 2);
	}
	fitted = gm_format("%.*s%s%s%*s", (int)(head - safe), safe, mark, tail, width - used, "");
	free(safe);
	return fitted;
}

void gm_text_put(const char *text, FILE *out)
{
	char *safe = gm_text_escape(text);

	fputs(safe, out);
	free(safe);
}

void gm_text_put_xml(const char *text, FILE *out)
{
	char *safe = escape(text, false);

	for (const char *c = safe; *c; c++)
		if (strchr("<>&\"'", *c))
			fprintf(out, "&#%d;", *c);
		else
			fputc(*c, out);
	free(safe);
}

int gm_text_width(int fd)
{
	struct winsize window;

	return !ioctl(fd, TIOCGWINSZ, &window) && window.ws_col ? window.ws_col : 80;
}

void gm_text_status(const char *text)
{
	static atomic_bool shown;
	char *line;

	if (!isatty(STDERR_FILENO) || !(atomic_exchange(&shown, !!text) || text))
		return;
	line = gm_text_fit(text ?: "", gm_text_width(STDERR_FILENO) - 1);
	fprintf(stderr, "\r%s\r", line);
	free(line);
}

bool gm_warn(const char *format, ...)
{
	char *text, *safe;
	va_list args;

	va_start(args, format);
	text = gm_vformat(format, args);
	va_end(args);
	safe = gm_text_escape(text);
	if (gm_before_warning)
		gm_before_warning();
	gm_text_status(NULL);
	fprintf(stderr, "gpumem: %s\n", safe);
	free(safe);
	free(text);
	return false;
}

struct gm_brief gm_brief_size(uint64_t bytes)
{
	const char *unit = "BKMGTPE";
	double count = (double)bytes;
	struct gm_brief brief = { "0" };
	int decimals;

	for (; count >= 999.5; count /= 1024)
		unit++;
	decimals = count < 99.95 && (uint64_t)(count * 10 + 0.5) % 10;
	if (bytes)
		snprintf(brief.text, sizeof(brief.text), "%.*f%c", decimals, count, *unit);
	return brief;
}

struct gm_brief gm_brief_time(uint64_t ms)
{
	static const uint64_t seconds[] = { 1, 60, 3600, 86400 };
	struct gm_brief brief;
	int unit = 3;

	while (unit && ms / 1000 < seconds[unit])
		unit--;
	snprintf(brief.text, sizeof(brief.text), "%" PRIu64 "%c", ms / 1000 / seconds[unit],
		 "smhd"[unit]);
	return brief;
}
