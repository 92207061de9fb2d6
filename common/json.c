// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/json.h"

#include <stdbool.h>
#include <stdint.h>

#include "common/utf8.h"

/* Besides what JSON demands: what drives a terminal, and what some readers take for a newline. */
static bool needs_escape(uint32_t code)
{
	return code < ' ' || (code >= 0x7f && code < 0xa0) || code == 0x2028 || code == 0x2029;
}

void gm_json_path(FILE *out, const char *path)
{
	const char *at = path;
	bool exact = true;

	fputs_unlocked("\"path\":\"", out);
	while (*at) {
		uint32_t code;
		size_t length = gm_utf8_decode(at, &code);
		bool malformed = code == GM_UTF8_MALFORMED;

		if (malformed || needs_escape(code)) {
			fprintf(out, "\\u%04x", malformed ? 0xfffd : code);
			exact &= !malformed;
			at += length;
			continue;
		}
		if (code == '"' || code == '\\')
			fputc_unlocked('\\', out);
		while (length--)
			fputc_unlocked(*at++, out);
	}
	if (!exact) {
		fputs_unlocked("\",\"path_hex\":\"", out);
		for (at = path; *at; at++)
			fprintf(out, "%02x", *at & 0xff);
	}
	fputc_unlocked('"', out);
}
