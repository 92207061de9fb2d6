// SPDX-License-Identifier: Apache-2.0
/* Draws a plan: time runs to the right, and offsets upwards. */
#include <inttypes.h>
#include <string.h>

#include "common/size.h"
#include "tools/plan/plan.h"

#define LEFT 90
#define TOP 50
#define WIDTH 1080
#define HEIGHT 620
#define MARGIN 50
#define MAX_TICKS 8
#define CHARACTER_WIDTH 7
#define LINE_HEIGHT 13

struct canvas {
	FILE *out;
	int64_t start;
	uint64_t duration, heap_size;
};

static double x_of(const struct canvas *canvas, int64_t time)
{
	return LEFT +
	       WIDTH * (double)((uint64_t)time - canvas->start) / (double)(canvas->duration ?: 1);
}

static double y_of(const struct canvas *canvas, uint64_t offset)
{
	return TOP + HEIGHT - HEIGHT * (double)offset / (double)(canvas->heap_size ?: 1);
}

/* Also writes @label inside, if it fits. Return: whether it did. */
static bool draw_box(const struct canvas *canvas, int64_t lower, int64_t upper, uint64_t bottom,
		     uint64_t top, const char *label)
{
	double x = x_of(canvas, lower), width = x_of(canvas, upper) - x;
	double y = y_of(canvas, top), height = y_of(canvas, bottom) - y;

	if (lower == upper || bottom == top)
		return false;
	/* A thin box gets no outline, which would hide it. */
	fprintf(canvas->out, "<rect x=\"%.3f\" y=\"%.3f\" width=\"%.3f\" height=\"%.3f\"%s/>", x, y,
		width, height, width < 2 || height < 2 ? "" : " stroke=\"#333\"");
	if (!label || height < LINE_HEIGHT || width < (double)(strlen(label) * CHARACTER_WIDTH + 4))
		return false;
	fprintf(canvas->out, "<text x=\"%.1f\" y=\"%.1f\" fill=\"#000\">", x + width / 2,
		y + height / 2 + 4);
	gm_text_put_xml(label, canvas->out);
	fputs("</text>", canvas->out);
	return true;
}

static void draw_row(const struct canvas *canvas, const struct plan_table *table,
		     const struct plan_row *row)
{
	static const char *const colours[] = { "#8dd3c7", "#fdb462", "#bebada", "#fb8072",
					       "#80b1d3", "#b3de69", "#fccde5", "#ffed6f",
					       "#bc80bd", "#ccebc5", "#e5c494" };
	uint64_t bottom = row->offset, top = bottom + row->size, from, to;
	int64_t time = row->lower, lower, upper;
	const char *label = row->id;

	fprintf(canvas->out, "<g fill=\"%s\"><title>",
		colours[row->buffer % (sizeof(colours) / sizeof(*colours))]);
	gm_text_put_xml(row->id, canvas->out);
	fprintf(canvas->out, ": %" PRIu64 " bytes at %" PRIu64 ", live [%" PRId64 ", %" PRId64 ")",
		row->size, row->offset, row->lower, row->upper);
	fputs("</title>", canvas->out);
	for (int n = 0;
	     !gpumem_plan_get_gap(table->plan, row->buffer, n, &lower, &upper, &from, &to); n++) {
		if (draw_box(canvas, time, lower, bottom, top, label))
			label = NULL;
		draw_box(canvas, lower, upper, bottom + from, bottom + to, NULL);
		time = upper;
	}
	draw_box(canvas, time, row->upper, bottom, top, label);
	fputs("</g>\n", canvas->out);
}

static void draw_time_axis(const struct canvas *canvas)
{
	uint64_t step = 1, first;

	/* 1, 2, 5, 10, 20, ... */
	for (int i = 0; canvas->duration / step > MAX_TICKS; i++)
		step = i % 3 == 1 ? step / 2 * 5 : step * 2;
	first = (step - canvas->start % (int64_t)step) % step;
	for (uint64_t i = 0; i <= (canvas->duration - first) / step; i++) {
		int64_t time = (int64_t)(canvas->start + first + i * step);
		double x = x_of(canvas, time);

		fprintf(canvas->out,
			"<path d=\"M%.1f %dv5\" stroke=\"#000\"/>"
			"<text x=\"%.1f\" y=\"%d\">%" PRId64 "</text>\n",
			x, TOP + HEIGHT, x, TOP + HEIGHT + 18, time);
	}
	fprintf(canvas->out, "<text x=\"%d\" y=\"%d\">time</text>\n", LEFT + WIDTH / 2,
		TOP + HEIGHT + 38);
}

static void draw_offset_axis(const struct canvas *canvas)
{
	int shift = 0;

	while (canvas->heap_size >> shift > MAX_TICKS)
		shift++;
	for (uint64_t i = 0; i <= canvas->heap_size >> shift; i++) {
		double y = y_of(canvas, i << shift);

		fprintf(canvas->out,
			"<path d=\"M%d %.1fh-5\" stroke=\"#000\"/>"
			"<text x=\"%d\" y=\"%.1f\" text-anchor=\"end\">%s</text>\n",
			LEFT, y, LEFT - 8, y + 4, gm_size_format(i << shift).text);
	}
	fprintf(canvas->out, "<text transform=\"translate(16 %d) rotate(-90)\">offset</text>\n",
		TOP + HEIGHT / 2);
}

static void draw_frame(const struct canvas *canvas, const struct plan_table *table)
{
	uint64_t bound = gpumem_plan_lower_bound(table->plan);

	draw_time_axis(canvas);
	draw_offset_axis(canvas);
	fprintf(canvas->out,
		"<path d=\"M%d %dv%dh%d\" fill=\"none\" stroke=\"#000\"/>\n"
		"<path d=\"M%d %.1fh%d\" stroke=\"#c00\" stroke-width=\"1.5\" "
		"stroke-dasharray=\"6 4\"/>\n"
		"<text x=\"%d\" y=\"%d\" font-size=\"15\">Heap of %" PRIu64 " bytes; "
		"<tspan fill=\"#c00\">lower bound %" PRIu64 "</tspan></text>\n",
		LEFT, TOP, HEIGHT, WIDTH, LEFT, y_of(canvas, bound), WIDTH, LEFT + WIDTH / 2,
		TOP - 20, canvas->heap_size, bound);
}

void plan_write_svg(FILE *out, const struct plan_table *table)
{
	struct canvas canvas = { .out = out, .heap_size = plan_heap_size(table) };
	int width = LEFT + WIDTH + MARGIN, height = TOP + HEIGHT + MARGIN;
	int64_t end = 0;

	for (size_t i = 0; i < table->count; i++) {
		if (!i || table->rows[i].lower < canvas.start)
			canvas.start = table->rows[i].lower;
		if (!i || table->rows[i].upper > end)
			end = table->rows[i].upper;
	}
	canvas.duration = (uint64_t)end - canvas.start;
	fprintf(out,
		"<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"%d\" height=\"%d\" "
		"viewBox=\"0 0 %d %d\" font-family=\"sans-serif\" font-size=\"11\" "
		"text-anchor=\"middle\" stroke-width=\"0.5\">\n"
		"<path d=\"M0 0h%dv%dH0z\" fill=\"#fff\"/>\n",
		width, height, width, height, width, height);
	for (size_t i = 0; i < table->count; i++)
		draw_row(&canvas, table, &table->rows[i]);
	draw_frame(&canvas, table);
	fputs("</svg>\n", out);
}
