// SPDX-License-Identifier: Apache-2.0
/* gpumem map. */
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "tools/cmd/commands.h"
#include "tools/ui/picture.h"
#include "tools/ui/text.h"

#define STRIPS_SHOWN 12
#define LEAST_WIDTH 40
#define MOST_LABEL 48
#define SIZE_COLUMNS 7
#define EXTENT_CELLS 3 /* a narrower extent gets no mark, which would hide it */

static const char help[] =
	"Usage: gpumem map [OPTION]... [DEVICE]...\n"
	"Draw the layout of GPU memory: the extents (driver allocations) of large files, and\n"
	"the regions that small files share, with their unused holes.\n"
	"\n"
	"  gpumem map dev0\n"
	"  gpumem map --svg > map.svg\n"
	"\n"
	"  -a, --all             show every file and region, not only the largest\n"
	"      --svg[=FILE]      draw SVG, to FILE or standard output\n";

enum {
	OPTION_SVG = GM_OPTION_OWN
};

struct album {
	struct gm_picture *pictures;
	size_t count, most;
};

static void put_styled(const char *style, const char *text)
{
	bool colour = gm_text_colour();

	printf("%s%s%s", colour ? style : "", text, colour ? "\033[m" : "");
}

static void put_paint(enum gm_paint paint, const char *glyph)
{
	char style[16];

	snprintf(style, sizeof(style), "\033[3%dm", gm_palette[paint].terminal);
	put_styled(style, glyph);
}

static void put_heading(const char *text)
{
	char *safe = gm_text_escape(text);

	put_styled("\033[1m", safe);
	putchar('\n');
	free(safe);
}

/* Whether an extent other than the first, and wide enough, begins in the cell at @from. */
static bool has_border(const struct gm_strip *strip, uint64_t from, uint64_t cell)
{
	uint64_t at = 0;

	for (size_t i = 0; i < strip->count && at < from + cell; at += strip->segments[i++].size)
		if (i && at >= from && strip->segments[i].starts_extent &&
		    strip->segments[i].size >= EXTENT_CELLS * cell)
			return true;
	return false;
}

/* @whole bytes would take @width cells. */
static void draw_bar(const struct gm_strip *strip, uint64_t whole, int width)
{
	uint64_t cell = MAX(1, howmany(whole, (uint64_t)width));

	for (uint64_t from = 0; from < strip->size; from += cell) {
		enum gm_paint paint = gm_strip_paint(strip, from, from + cell);

		if (has_border(strip, from, cell))
			put_paint(paint, gm_text_unicode() ? "│" : "|");
		else
			put_paint(paint, gm_paint_glyph(paint));
	}
	putchar('\n');
}

static void draw_section(const struct gm_section *section, int width)
{
	int label_width = MIN(MOST_LABEL, width * 3 / 10);

	putchar('\n');
	put_heading(section->title);
	for (size_t i = 0; i < section->shown; i++) {
		const struct gm_strip *strip = &section->strips[i];
		char *label = gm_text_fit(strip->label, label_width);

		printf("%s%*s ", label, SIZE_COLUMNS - 1, gm_brief_size(strip->size).text);
		draw_bar(strip, section->strips[0].size, width - label_width - SIZE_COLUMNS);
		free(label);
	}
	if (section->rest)
		puts(section->rest);
}

static void draw_album(const struct album *album)
{
	int width = MAX(LEAST_WIDTH, gm_text_width(STDOUT_FILENO));

	for (size_t i = 0; i < album->count; i++) {
		const struct gm_picture *picture = &album->pictures[i];
		struct gm_segment segments[GM_PAINTS];
		struct gm_strip usage = gm_strip_of_usage(&picture->usage, segments);

		put_heading(picture->title);
		draw_bar(&usage, usage.size, width);
		for (int kind = 0; kind < GM_SECTIONS; kind++)
			if (picture->sections[kind].count)
				draw_section(&picture->sections[kind], width);
		putchar('\n');
	}
	for (enum gm_paint paint = 0; paint < GM_PAINTS; paint++) {
		put_paint(paint, gm_paint_glyph(paint));
		printf(" %s%s", gm_palette[paint].name, paint + 1 < GM_PAINTS ? "  " : "\n");
	}
}

static bool save_svg(const struct album *album, const char *path)
{
	FILE *out = strcmp(path, "-") ? fopen(path, "we") : stdout;

	if (!out)
		return gm_target_fail(path);
	gm_pictures_draw_svg(album->pictures, album->count, out);
	return out == stdout || !(ferror(out) | fclose(out)) || gm_target_fail(path);
}

static bool add_pictures(struct gm_target *target, void *context)
{
	struct album *album = context;

	if (*target->within)
		return gm_warn("%s: map takes a device, such as dev0", target->path);
	for (unsigned int device = target->first; device < target->end; device++) {
		struct gm_picture picture;

		if (!gm_picture_read(&picture, target, device, album->most)) {
			gm_picture_free(&picture);
			return false;
		}
		album->pictures = gm_grow(album->pictures, album->count, sizeof(picture));
		album->pictures[album->count++] = picture;
	}
	return true;
}

/* As gpumem plan does, take "--svg FILE" too, where FILE cannot be a device. */
static const char *svg_file(char **argv)
{
	const char *next = argv[optind] ?: "", *suffix = strrchr(next, '.');

	if (optarg)
		return optarg;
	return !strcmp(next, "-") || (suffix && !strcasecmp(suffix, ".svg")) ? argv[optind++] : "-";
}

int gm_command_map(int argc, char **argv)
{
	static const struct option options[] = { { "all", no_argument, NULL, 'a' },
						 { "svg", optional_argument, NULL, OPTION_SVG },
						 GM_LAST_OPTIONS };
	struct gm_syntax syntax = { .letters = "a", .options = options, .help = help };
	struct album album = { .most = STRIPS_SHOWN };
	const char *svg = NULL;
	bool good;

	for (int option; (option = gm_next_option(argc, argv, &syntax));) {
		if (option == 'a')
			album.most = SIZE_MAX;
		else
			svg = svg_file(argv);
	}
	good = gm_targets_visit(argv + optind, add_pictures, &album);
	if (album.count && svg)
		good &= save_svg(&album, svg);
	else if (album.count)
		draw_album(&album);
	for (size_t i = 0; i < album.count; i++)
		gm_picture_free(&album.pictures[i]);
	free(album.pictures);
	return gm_exit_status(good);
}
