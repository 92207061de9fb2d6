// SPDX-License-Identifier: Apache-2.0
/* The pictures as SVG. Pointing at a segment names its file. */
#include <stdlib.h>
#include <string.h>

#include "tools/ui/picture.h"
#include "tools/ui/text.h"

#define WIDTH 900
#define MARGIN 20
#define LABEL_COLUMNS 34
#define SIZE_RIGHT 325
#define BAR_LEFT 335
#define ROW 22
#define BAR 16
#define GAP 12
#define CHARACTER 7.3

/** struct pen - @y is the top of the next row. */
struct pen {
	FILE *out;
	int y;
};

static void draw_text(const struct pen *pen, int x, const char *attributes, const char *text)
{
	fprintf(pen->out, "<text x=\"%d\" y=\"%d\"%s>", x, pen->y + BAR - 4, attributes);
	gm_text_put_xml(text, pen->out);
	fputs("</text>\n", pen->out);
}

static void draw_line(struct pen *pen, const char *attributes, const char *text)
{
	draw_text(pen, MARGIN, attributes, text);
	pen->y += ROW;
}

static void draw_segment(const struct pen *pen, double x, double width,
			 const struct gm_segment *segment)
{
	/* A thin segment gets no outline, which would hide it. */
	fprintf(pen->out,
		"<rect x=\"%.2f\" y=\"%d\" width=\"%.2f\" height=\"%d\" fill=\"%s\"%s><title>", x,
		pen->y, width, BAR, gm_palette[segment->paint].rgb,
		width < 3 ? "" : " stroke=\"#fff\"");
	fprintf(pen->out, "%s %s%s", gm_brief_size(segment->size).text,
		gm_palette[segment->paint].name, segment->file ? ": " : "");
	gm_text_put_xml(segment->file ? segment->file->name : "", pen->out);
	fputs("</title></rect>\n", pen->out);
}

/* @whole bytes would reach from @x to the right margin. */
static void draw_bar(struct pen *pen, double x, const struct gm_strip *strip, uint64_t whole)
{
	double scale = (WIDTH - MARGIN - x) / (double)(whole ?: 1);

	for (size_t i = 0; i < strip->count; i++) {
		double width = scale * (double)strip->segments[i].size;

		draw_segment(pen, x, width, &strip->segments[i]);
		x += width;
	}
	pen->y += ROW;
}

/* A long label keeps its end, cut between characters. */
static void draw_label(const struct pen *pen, const char *label)
{
	const char *end = label + strlen(label), *start = end;
	char *text;

	for (int columns = 0; start > label && columns < LABEL_COLUMNS;)
		columns += (*--start & 0xc0) != 0x80;
	text = gm_format("%s%s", start > label ? "…" : "", start);
	draw_text(pen, MARGIN, "", text);
	free(text);
}

static void draw_section(struct pen *pen, const struct gm_section *section)
{
	pen->y += GAP;
	draw_line(pen, " font-weight=\"bold\"", section->title);
	for (size_t i = 0; i < section->shown; i++) {
		const struct gm_strip *strip = &section->strips[i];

		draw_label(pen, strip->label);
		draw_text(pen, SIZE_RIGHT, " text-anchor=\"end\"", gm_brief_size(strip->size).text);
		draw_bar(pen, BAR_LEFT, strip, section->strips[0].size);
	}
	if (section->rest)
		draw_line(pen, " fill=\"#666\"", section->rest);
}

static void draw_picture(struct pen *pen, const struct gm_picture *picture)
{
	struct gm_segment segments[GM_PAINTS];
	struct gm_strip usage = gm_strip_of_usage(&picture->usage, segments);

	draw_line(pen, " font-size=\"15\" font-weight=\"bold\"", picture->title);
	draw_bar(pen, MARGIN, &usage, usage.size);
	for (int i = 0; i < GM_SECTIONS; i++)
		if (picture->sections[i].count)
			draw_section(pen, &picture->sections[i]);
	pen->y += GAP;
}

static void draw_legend(struct pen *pen)
{
	int x = MARGIN;

	for (enum gm_paint paint = 0; paint < GM_PAINTS; paint++) {
		fprintf(pen->out, "<path d=\"M%d %dh%dv%dh-%dz\" fill=\"%s\"/>", x, pen->y, BAR,
			BAR, BAR, gm_palette[paint].rgb);
		draw_text(pen, x + ROW, "", gm_palette[paint].name);
		x += 2 * ROW + (int)(CHARACTER * (double)strlen(gm_palette[paint].name));
	}
	pen->y += BAR;
}

/* The height comes first in the file, but is known only once all is drawn. */
void gm_pictures_draw_svg(const struct gm_picture *pictures, size_t count, FILE *out)
{
	char *body = NULL;
	size_t size;
	struct pen pen = { gm_need(open_memstream(&body, &size)), MARGIN };

	for (size_t i = 0; i < count; i++)
		draw_picture(&pen, &pictures[i]);
	draw_legend(&pen);
	gm_need(ferror(pen.out) | fclose(pen.out) ? NULL : body);
	pen.y += MARGIN;
	fprintf(out,
		"<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" "
		"viewBox=\"0 0 %d %d\" font-family=\"monospace\" font-size=\"12\" fill=\"#1f2328\" "
		"xml:space=\"preserve\">\n<path d=\"M0 0h%dv%dH0z\" fill=\"#fff\"/>\n%s</svg>\n",
		WIDTH, pen.y, WIDTH, pen.y, WIDTH, pen.y, body);
	free(body);
}
