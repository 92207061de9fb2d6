// SPDX-License-Identifier: Apache-2.0
#include <curses.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "tools/cmd/top.h"
#include "tools/ui/picture.h"
#include "tools/ui/text.h"

#define FIELDS (int)(sizeof(fields) / sizeof(fields[0]))
#define DEVICE_LINES 3

/** struct field - a column, which is shown on screens from @needs wide. The last takes the rest. */
static const struct field {
	enum gm_file_column column;
	int width, needs;
} fields[] = {
	{ GM_FILE_SIZE, 6, 0 },	  { GM_FILE_RESIDENT, 9, 110 },	   { GM_FILE_SHARE, 5, 0 },
	{ GM_FILE_STATE, 8, 60 }, { GM_FILE_PIN, 4, 0 },	   { GM_FILE_IDLE, 5, 50 },
	{ GM_FILE_OWNER, 8, 90 }, { GM_FILE_GENERATION, 16, 140 }, { GM_FILE_SLEEPERS, 8, 120 },
	{ GM_FILE_HOLD, 8, 80 },  { GM_FILE_HOLDERS, 8, 70 },	   { GM_FILE_NAME, 0, 0 },
};

static int colour_of(enum gm_paint paint)
{
	return COLOR_PAIR(paint + 1);
}

void gm_top_colours(void)
{
	if (!gm_text_colour() || start_color() == ERR || use_default_colors() == ERR)
		return;
	for (enum gm_paint paint = 0; paint < GM_PAINTS; paint++)
		init_pair((short)(paint + 1), gm_palette[paint].terminal, -1);
}

/* Add @text in exactly @width columns, or in as many as the line has left. */
static void add_fitted(const char *text, int width)
{
	char *fitted = gm_text_fit(text, MIN(width, COLS - getcurx(stdscr)));

	addstr(fitted);
	free(fitted);
}

static void draw_line(int y, int attributes, char *text)
{
	move(y, 0);
	attrset(attributes);
	add_fitted(text, COLS);
	attrset(A_NORMAL);
	free(text);
}

static void draw_bar(int y, const struct gm_usage *usage)
{
	struct gm_segment segments[GM_PAINTS];
	struct gm_strip strip = gm_strip_of_usage(usage, segments);
	int width = COLS - 20;

	move(y, 0);
	attrset(A_BOLD);
	add_fitted(usage->device, 6);
	for (int x = 0; x < width; x++) {
		enum gm_paint paint = gm_strip_paint(&strip, strip.size * x / width,
						     strip.size * (x + 1) / width);

		attrset(colour_of(paint));
		addstr(gm_paint_glyph(paint));
	}
	attrset(A_BOLD);
	printw(" %5s / %s", GM_SIZE(usage->used_bytes), GM_SIZE(usage->limit_bytes));
	attrset(A_NORMAL);
}

/* A figure that does not fit on the line is left out. */
static void add_figure(enum gm_paint paint, const char *name, uint64_t bytes)
{
	char *text = gm_format(" %s %s  ", name, GM_SIZE(bytes));

	if (getcurx(stdscr) + (int)strlen(text) + 1 < COLS) {
		attrset(colour_of(paint));
		addstr(gm_paint_glyph(paint));
		attrset(A_NORMAL);
		addstr(text);
	}
	free(text);
}

static void draw_figures(int y, const struct gm_top_device *device)
{
	const struct gm_usage *usage = &device->usage;

	move(y, 6);
	add_figure(GM_PAINT_HELD, "held", usage->held_bytes);
	add_figure(GM_PAINT_RESIDENT, "evictable", usage->used_bytes - usage->held_bytes);
	add_figure(GM_PAINT_SPARE, "spare", usage->spare_bytes);
	add_figure(GM_PAINT_FREE, "avail", usage->available_bytes);
	add_figure(GM_PAINT_TAKEN, "others", usage->other_bytes);
	draw_line(
		y + 1, A_NORMAL,
		gm_format(
			"      swapped %s  in %s/s  out %s/s  deleted %s  leased %s  waiting %" PRIu64
			"%s%s",
			GM_SIZE(usage->swapped_bytes), GM_SIZE(device->in_rate),
			GM_SIZE(device->out_rate), GM_SIZE(usage->deleted_bytes),
			GM_SIZE(usage->leased_bytes), usage->waiters,
			usage->overdue_bytes ? "  OVERDUE" : "",
			strcmp(usage->status, "ok") ? "  THE GPU IS LOST" : ""));
}

/* Many devices get a line each, and never more than half of the screen. Return: the next line. */
static int draw_devices(const struct gm_top *top)
{
	int count = (int)(top->target->end - top->target->first), y = 0;
	bool roomy = count * DEVICE_LINES <= LINES / 2;

	for (int i = 0; i < count && y < LINES / 2; i++, y += roomy ? DEVICE_LINES : 1) {
		draw_bar(y, &top->devices[i].usage);
		if (roomy)
			draw_figures(y + 1, &top->devices[i]);
	}
	return y + 1;
}

static void add_field(const struct field *field, char *text)
{
	bool right = gm_file_table.columns[field->column].type >= GM_CELL_NUMBER;
	char *aligned = gm_format("%*s", right ? field->width : 0, text);

	add_fitted(aligned, field->width ?: COLS);
	if (field->width)
		addch(' ');
	free(aligned);
	free(text);
}

static void draw_headings(int y, const struct gm_listing *listing)
{
	move(y, 0);
	for (const struct field *field = fields; field < fields + FIELDS; field++) {
		const struct gm_column *column = &gm_file_table.columns[field->column];

		if (COLS < field->needs)
			continue;
		attrset(column == listing->sort ? A_BOLD | A_UNDERLINE : A_UNDERLINE);
		add_field(field, gm_format("%s", column->heading));
	}
	attrset(A_NORMAL);
}

static void draw_file(int y, const struct gm_top *top, size_t index)
{
	const struct gm_file_row *row = top->rows[index];
	int attributes = row->deleted	     ? colour_of(GM_PAINT_DELETED) :
			 row->pins	     ? colour_of(GM_PAINT_HELD) :
			 row->resident_bytes ? (int)A_NORMAL :
					       (int)A_DIM;

	move(y, 0);
	attrset(index == top->selected ? (int)(A_REVERSE | A_BOLD) : attributes);
	for (const struct field *field = fields; field < fields + FIELDS; field++)
		if (COLS >= field->needs)
			add_field(field, gm_listing_text(&top->listing, row, field->column));
	attrset(A_NORMAL);
}

static void draw_footer(const struct gm_top *top)
{
	char *keys;

	if (top->message) {
		draw_line(LINES - 1, A_BOLD, gm_format("%s", top->message));
		return;
	}
	keys = gm_format(
		"s sort (%s)  r reverse  p pin  e evict  f fetch  d delete  q quit  %zu/%zu",
		top->listing.sort->heading, top->selected + !!top->files.count, top->files.count);
	draw_line(LINES - 1, A_NORMAL, keys);
}

void gm_top_draw(struct gm_top *top)
{
	int y;

	erase();
	y = draw_devices(top);
	top->page = (size_t)MAX(1, LINES - y - 2);
	top->first = MIN(top->first, top->files.count - MIN(top->files.count, top->page));
	top->first = MIN(top->first, top->selected);
	if (top->selected >= top->first + top->page)
		top->first = top->selected + 1 - top->page;
	draw_headings(y++, &top->listing);
	for (size_t i = top->first; i < top->files.count && y < LINES - 1; i++)
		draw_file(y++, top, i);
	draw_footer(top);
	refresh();
}

void gm_top_sort_next(struct gm_top *top, int step)
{
	int at = 0;

	while (at < FIELDS && &gm_file_table.columns[fields[at].column] != top->listing.sort)
		at++;
	do
		at = (at + FIELDS + step) % FIELDS;
	while (COLS < fields[at].needs);
	top->listing.sort = &gm_file_table.columns[fields[at].column];
}
