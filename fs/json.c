// SPDX-License-Identifier: Apache-2.0
#include "fs/json.h"

#include <stdbool.h>
#include <stdint.h>

/* Return: the length of the character at @text, or 0 if it is not well-formed UTF-8. */
static size_t decode(const unsigned char *text, uint32_t *code)
{
	static const uint32_t least[] = { 0, 0, 0x80, 0x800, 0x10000 };
	size_t length = *text >= 0xf0 ? 4 : *text >= 0xe0 ? 3 : 2;

	*code = *text;
	if (*text < 0x80)
		return 1;
	if (*text < 0xc0 || *text >= 0xf8)
		return 0;
	*code &= 0x7fu >> length;
	for (size_t i = 1; i < length; i++) {
		if ((text[i] & 0xc0) != 0x80)
			return 0;
		*code = *code << 6 | (text[i] & 0x3f);
	}
	if (*code < least[length] || *code > 0x10ffff || (*code >= 0xd800 && *code < 0xe000))
		return 0;
	return length;
}

/* Besides what JSON demands: what drives a terminal, and what some readers take for a newline. */
static bool needs_escape(uint32_t code)
{
	return code < ' ' || (code >= 0x7f && code < 0xa0) || code == 0x2028 || code == 0x2029;
}

void gm_json_path(FILE *out, const char *path)
{
	const unsigned char *at = (const unsigned char *)path;
	bool exact = true;

	fputs_unlocked("\"path\":\"", out);
	while (*at) {
		uint32_t code;
		size_t length = decode(at, &code);

		if (!length || needs_escape(code)) {
			fprintf(out, "\\u%04x", length ? code : 0xfffd);
			exact &= length > 0;
			at += length ? length : 1;
			continue;
		}
		if (code == '"' || code == '\\')
			fputc_unlocked('\\', out);
		while (length--)
			fputc_unlocked(*at++, out);
	}
	if (!exact) {
		fputs_unlocked("\",\"path_hex\":\"", out);
		for (at = (const unsigned char *)path; *at; at++)
			fprintf(out, "%02x", *at);
	}
	fputc_unlocked('"', out);
}
