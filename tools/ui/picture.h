/* SPDX-License-Identifier: Apache-2.0 */
/* A device's memory as bars (strips) of coloured segments, for a terminal or for SVG. */
#ifndef GM_TOOLS_UI_PICTURE_H
#define GM_TOOLS_UI_PICTURE_H

#include "tools/cmd/files.h"

enum gm_paint {
	GM_PAINT_HELD,
	GM_PAINT_RESIDENT,
	GM_PAINT_DELETED,
	GM_PAINT_SPARE,
	GM_PAINT_FREE,
	GM_PAINT_TAKEN, /* within the limit, but in use by other programs */
	GM_PAINTS
};

/** struct gm_palette - @terminal is a colour's number, as in ANSI and curses. */
struct gm_palette {
	const char *name, *unicode, *ascii, *rgb;
	short terminal;
};

extern const struct gm_palette gm_palette[GM_PAINTS];

/** gm_paint_glyph() - the character for a cell, in the locale's encoding. */
const char *gm_paint_glyph(enum gm_paint paint);

/** struct gm_segment - part of a strip. @file is NULL if it has none, or another user's. */
struct gm_segment {
	uint64_t size;
	const struct gm_file_row *file;
	enum gm_paint paint;
	bool starts_extent;
};

/** struct gm_strip - a file's extents, one region, or the spare extents. */
struct gm_strip {
	char *label;
	uint64_t size;
	struct gm_segment *segments;
	size_t count;
};

/** gm_strip_of_usage() - the device's limit, divided up. @segments is where it keeps them. */
struct gm_strip gm_strip_of_usage(const struct gm_usage *usage,
				  struct gm_segment segments[GM_PAINTS]);

/** gm_strip_paint() - what most of the bytes from @from to @to are. */
enum gm_paint gm_strip_paint(const struct gm_strip *strip, uint64_t from, uint64_t to);

/** struct gm_section - strips, largest first, that share a scale. The first @shown are drawn. */
struct gm_section {
	char *title;
	char *rest; /* says what is not shown, or NULL */
	struct gm_strip *strips;
	size_t count, shown;
};

enum {
	GM_SECTION_EXTENTS,
	GM_SECTION_REGIONS,
	GM_SECTION_SPARE,
	GM_SECTIONS
};

struct gm_picture {
	struct gm_usage usage;
	char *title;
	struct gm_section sections[GM_SECTIONS];
	struct gm_files files;
};

/**
 * gm_picture_read() - Return: false after reporting a failure. Free the picture either way.
 * @most: strips to show in each section
 */
bool gm_picture_read(struct gm_picture *picture, const struct gm_target *target,
		     unsigned int device, size_t most);
void gm_picture_free(struct gm_picture *picture);

/** gm_pictures_draw_svg() - one image, with the pictures one below another. */
void gm_pictures_draw_svg(const struct gm_picture *pictures, size_t count, FILE *out);

#endif
