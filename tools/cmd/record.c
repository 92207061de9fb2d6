// SPDX-License-Identifier: Apache-2.0
#include "tools/cmd/record.h"

#include <stdlib.h>
#include <string.h>

/* The number in the @count hex digits at @text, or 0. */
static unsigned int read_hex(const char *text, size_t count)
{
	char digits[5] = "";

	memcpy(digits, text, strnlen(text, count));
	if (strspn(digits, "0123456789abcdef") < count)
		return 0;
	return (unsigned int)strtoul(digits, NULL, 16);
}

/* Undo the escape at @from. Return: what follows it, or NULL. */
static char *unescape(char *from, char **to)
{
	unsigned int code = from[1] == 'u' ? read_hex(from + 2, 4) : 0;
	int more = code < 0x80 ? 0 : code < 0x800 ? 1 : 2;

	if (from[1] == '"' || from[1] == '\\') {
		*(*to)++ = from[1];
		return from + 2;
	}
	if (!code)
		return NULL;
	*(*to)++ = (char)(more ? 0xff80u >> more | code >> 6 * more : code);
	while (more--)
		*(*to)++ = (char)(0x80 | (code >> 6 * more & 0x3f));
	return from + 6;
}

static void unhex(char *text)
{
	const char *from = text;

	while ((*text++ = (char)read_hex(from, 2)))
		from += 2;
}

/* Decode the string that begins at @from, behind its quote. Return: what follows it, or NULL. */
static char *read_string(char *from)
{
	char *to = from;

	while (from && *from != '"') {
		if (!*from)
			return NULL;
		if (*from == '\\')
			from = unescape(from, &to);
		else
			*to++ = *from++;
	}
	*to = '\0';
	return from ? from + 1 : NULL;
}

bool gm_record_next(char **cursor, const char **key, char **value)
{
	char *at = *cursor;

	while (*at == '{' || *at == ',' || *at == ' ')
		at++;
	*key = at + 1;
	at = *at == '"' ? read_string(at + 1) : NULL;
	if (!at || *at++ != ':')
		return false;
	while (*at == ' ')
		at++;
	*value = at + (*at == '"' || *at == '[');
	if (*at == '"') {
		at = read_string(*value);
	} else {
		at = *at == '[' ? strchr(at, ']') : strpbrk(at, ",}");
		if (at)
			*at++ = '\0';
	}
	if (at && !strcmp(*key, "path_hex")) {
		*key = "path";
		unhex(*value);
	}
	*cursor = at;
	return at;
}

uint64_t gm_record_number(const char *value)
{
	return *value == 't' ? 1 : strtoull(value, NULL, 10);
}
