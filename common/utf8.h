/* SPDX-License-Identifier: Apache-2.0 */
/* Reading text that may not be UTF-8, whatever the locale. */
#ifndef GM_COMMON_UTF8_H
#define GM_COMMON_UTF8_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define GM_UTF8_MALFORMED UINT32_MAX

/** gm_utf8_decode() - Return: the length of the character at @start; 1 if it is malformed. */
static inline size_t gm_utf8_decode(const char *start, uint32_t *code)
{
	static const uint32_t least[] = { 0, 0, 0x80, 0x800, 0x10000 };
	const unsigned char *text = (const unsigned char *)start;
	size_t length = *text < 0x80 ? 1 : *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : 4;
	uint32_t value = length == 1 ? *text : *text & (0xffu >> (length + 1));

	*code = GM_UTF8_MALFORMED;
	if ((*text & 0xc0) == 0x80 || *text > 0xf4)
		return 1;
	for (size_t i = 1; i < length; i++) {
		if ((text[i] & 0xc0) != 0x80)
			return 1;
		value = value << 6 | (text[i] & 0x3f);
	}
	if (value < least[length] || value > 0x10ffff || (value >= 0xd800 && value < 0xe000))
		return 1;
	*code = value;
	return length;
}

/**
 * gm_utf8_is_unsafe() - whether a character must be escaped before it is printed: a control, a line
 * separator, a mark that reorders text, U+FFFE or U+FFFF (which XML forbids), or a malformed byte.
 */
static inline bool gm_utf8_is_unsafe(uint32_t code)
{
	return code < ' ' || (code >= 0x7f && code < 0xa0) || code == 0x61c ||
	       (code | 1) == 0x200f || (code >= 0x2028 && code <= 0x202e) ||
	       (code >= 0x2066 && code <= 0x2069) || (code | 1) == 0xffff ||
	       code == GM_UTF8_MALFORMED;
}

#endif
