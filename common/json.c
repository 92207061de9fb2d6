// SPDX-License-Identifier: Apache-2.0
#include "common/json.h"

#include "common/utf8.h"

bool gm_json_text(FILE *out, const char *key, const char *text, const char *space)
{
	const char *at = text;
	bool exact = true;

	fputc_unlocked('"', out);
	while (*at) {
		uint32_t code;
		size_t length = gm_utf8_decode(at, &code);

		if (gm_utf8_is_unsafe(code)) {
			fprintf(out, "\\u%04x", code == GM_UTF8_MALFORMED ? 0xfffd : code);
			exact &= code != GM_UTF8_MALFORMED;
			at += length;
			continue;
		}
		if (code == '"' || code == '\\')
			fputc_unlocked('\\', out);
		while (length--)
			fputc_unlocked(*at++, out);
	}
	if (!exact) {
		fprintf(out, "\",%s\"%s_hex\":%s\"", space, key, space);
		for (at = text; *at; at++)
			fprintf(out, "%02x", *at & 0xff);
	}
	fputc_unlocked('"', out);
	return exact;
}
