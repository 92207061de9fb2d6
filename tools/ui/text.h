/* SPDX-License-Identifier: Apache-2.0 */
/* Printing: names that others chose, escaped so that they cannot drive a terminal, and figures. */
#ifndef GM_TOOLS_UI_TEXT_H
#define GM_TOOLS_UI_TEXT_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include "tools/ui/heap.h"

/** gm_text_unicode() - whether the locale's encoding is UTF-8. */
bool gm_text_unicode(void);

/** gm_text_colour() - whether standard output is a terminal that wants colour. */
bool gm_text_colour(void);

/**
 * gm_text_escape() - a copy for a terminal, which the caller frees. Backslashes, control
 * characters, marks that reorder text and whatever the locale cannot show become \xNN, byte by
 * byte.
 */
char *gm_text_escape(const char *text) __attribute__((returns_nonnull));

/** gm_text_fit() - the same in exactly @width columns: padded, or with its middle left out. */
char *gm_text_fit(const char *text, int width) __attribute__((returns_nonnull));

/** gm_text_columns() - how wide escaped text is on a terminal. */
int gm_text_columns(const char *safe);

/** gm_text_put() - print what gm_text_escape() would give. */
void gm_text_put(const char *text, FILE *out);

/** gm_text_put_xml() - the same, in UTF-8 whatever the locale, for an element or an attribute. */
void gm_text_put_xml(const char *text, FILE *out);

/** gm_text_width() - the columns of the terminal at @fd, or 80 if it is none. */
int gm_text_width(int fd);

/** gm_text_status() - if standard error is a terminal, show a status line; NULL erases it. */
void gm_text_status(const char *text);

/** gm_before_warning - if set, called before a warning is printed, to leave curses. */
extern void (*gm_before_warning)(void);

/** gm_warn() - print "gpumem: " and one escaped line on standard error. Return: false. */
bool gm_warn(const char *format, ...) __attribute__((format(printf, 1, 2)));

/** struct gm_brief - a figure in a few characters. It lasts to the end of the expression. */
struct gm_brief {
	char text[24];
};

/** gm_brief_size() - "0", "512B", "1.5G", "230M". */
struct gm_brief gm_brief_size(uint64_t bytes);
#define GM_SIZE(bytes) gm_brief_size(bytes).text

/** gm_brief_time() - "0s", "59s", "12m", "3h", "20d". */
struct gm_brief gm_brief_time(uint64_t ms);

#endif
