/* SPDX-License-Identifier: Apache-2.0 */
/* Users' text in JSON. Listings are long, so they are printed and never built as objects. */
#ifndef GM_COMMON_JSON_H
#define GM_COMMON_JSON_H

#include <stdbool.h>
#include <stdio.h>

/**
 * gm_json_text() - print @text as the value of the member @key, whose name the caller has printed.
 * @space: what to print after a comma or a colon
 *
 * Return: false if @text is not UTF-8. Each bad byte has then become U+FFFD, and a second member,
 * KEY_hex, follows with the exact bytes.
 */
bool gm_json_text(FILE *out, const char *key, const char *text, const char *space);

#endif
