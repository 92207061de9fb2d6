// SPDX-License-Identifier: Apache-2.0
#include "tools/ui/picture.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "tools/cmd/record.h"
#include "tools/ui/text.h"

#define PLURAL(count) (count), (count) == 1 ? "" : "s"

const struct gm_palette gm_palette[GM_PAINTS] = {
	[GM_PAINT_HELD] = { "held", "█", "#", "#7a4fc4", 5 },
	[GM_PAINT_RESIDENT] = { "resident", "▓", "=", "#2a9d74", 2 },
	[GM_PAINT_DELETED] = { "deleted", "▒", "x", "#d6493c", 1 },
	[GM_PAINT_SPARE] = { "spare", "░", "-", "#f2d38b", 3 },
	[GM_PAINT_FREE] = { "free", "·", ".", "#e9ecef", 7 },
	[GM_PAINT_TAKEN] = { "other programs", "×", "/", "#8a94a0", 4 },
};

struct entry {
	const char *kind, *handle;
	uint64_t size, used, pinned, deleted;
};

struct reader {
	struct gm_picture *picture;
	char handle[17]; /* of the last extent */
	bool failed;
};

const char *gm_paint_glyph(enum gm_paint paint)
{
	return gm_text_unicode() ? gm_palette[paint].unicode : gm_palette[paint].ascii;
}

struct gm_strip gm_strip_of_usage(const struct gm_usage *usage,
				  struct gm_segment segments[GM_PAINTS])
{
	uint64_t reach = MAX(usage->used_bytes + usage->available_bytes, usage->device_bytes);
	const uint64_t ends[GM_PAINTS] = {
		[GM_PAINT_HELD] = usage->held_bytes,
		[GM_PAINT_RESIDENT] = usage->used_bytes,
		[GM_PAINT_SPARE] = usage->device_bytes,
		[GM_PAINT_FREE] = MIN(reach, usage->limit_bytes),
		[GM_PAINT_TAKEN] = usage->limit_bytes,
	};
	struct gm_strip strip = { .segments = segments };

	for (enum gm_paint paint = 0; paint < GM_PAINTS; paint++) {
		if (ends[paint] <= strip.size)
			continue;
		segments[strip.count++] =
			(struct gm_segment){ ends[paint] - strip.size, .paint = paint };
		strip.size = ends[paint];
	}
	return strip;
}

enum gm_paint gm_strip_paint(const struct gm_strip *strip, uint64_t from, uint64_t to)
{
	uint64_t bytes[GM_PAINTS] = { 0 }, at = 0;
	enum gm_paint most = GM_PAINT_FREE;

	for (size_t i = 0; i < strip->count && at < to; at += strip->segments[i++].size) {
		const struct gm_segment *segment = &strip->segments[i];

		if (at + segment->size > from)
			bytes[segment->paint] += MIN(to, at + segment->size) - MAX(from, at);
		if (bytes[segment->paint] > bytes[most])
			most = segment->paint;
	}
	return most;
}

static struct gm_strip *last_strip(struct gm_section *section, bool anew)
{
	if (anew || !section->count) {
		section->strips =
			gm_grow(section->strips, section->count, sizeof(*section->strips));
		section->strips[section->count++] = (struct gm_strip){ 0 };
	}
	return &section->strips[section->count - 1];
}

static void extend(struct gm_strip *strip, struct gm_segment segment)
{
	if (!segment.size)
		return;
	strip->segments = gm_grow(strip->segments, strip->count, sizeof(segment));
	strip->segments[strip->count++] = segment;
	strip->size += segment.size;
}

/* What an entry does not use, which is all of a hole, is spare. */
static void add_entry(struct reader *reader, const struct entry *entry, struct gm_strip *strip,
		      bool is_extent)
{
	struct gm_segment used = {
		.size = MIN(entry->used, entry->size),
		.file = gm_files_find(&reader->picture->files, entry->handle),
		.paint = entry->deleted ? GM_PAINT_DELETED :
			 entry->pinned	? GM_PAINT_HELD :
					  GM_PAINT_RESIDENT,
		.starts_extent = is_extent,
	};

	extend(strip, used);
	extend(strip, (struct gm_segment){ entry->size - used.size, used.file, GM_PAINT_SPARE,
					   is_extent && !used.size });
}

static void take_entry(struct reader *reader, const struct entry *entry)
{
	struct gm_section *sections = reader->picture->sections;

	if (!strcmp(entry->kind, "extent")) {
		bool anew = strcmp(entry->handle, reader->handle) != 0;

		add_entry(reader, entry, last_strip(&sections[GM_SECTION_EXTENTS], anew), true);
		snprintf(reader->handle, sizeof(reader->handle), "%s", entry->handle);
	} else if (!strcmp(entry->kind, "region")) {
		last_strip(&sections[GM_SECTION_REGIONS], true);
	} else if (!strcmp(entry->kind, "block") || !strcmp(entry->kind, "hole")) {
		add_entry(reader, entry, last_strip(&sections[GM_SECTION_REGIONS], false), false);
	} else if (!strcmp(entry->kind, "spare")) {
		add_entry(reader, entry, last_strip(&sections[GM_SECTION_SPARE], false), true);
	}
	reader->failed |= !strcmp(entry->kind, "error");
}

static void take_line(char *line, void *reader)
{
	struct entry entry = { "", .handle = "" };
	const char *key;
	char *value;

	while (gm_record_next(&line, &key, &value)) {
		if (!strcmp(key, "kind"))
			entry.kind = value;
		if (!strcmp(key, "handle"))
			entry.handle = value;
		GM_RECORD_NUMBER(&entry, size, key, value);
		GM_RECORD_NUMBER(&entry, used, key, value);
		GM_RECORD_NUMBER(&entry, pinned, key, value);
		GM_RECORD_NUMBER(&entry, deleted, key, value);
	}
	take_entry(reader, &entry);
}

struct sums {
	uint64_t size, spare;
	size_t extents, used, holes;
};

static struct sums sum_up(const struct gm_strip *strips, size_t count)
{
	struct sums sums = { 0 };

	for (size_t i = 0; i < count; i++) {
		sums.size += strips[i].size;
		for (size_t at = 0; at < strips[i].count; at++) {
			const struct gm_segment *segment = &strips[i].segments[at];
			bool spare = segment->paint == GM_PAINT_SPARE;

			sums.extents += segment->starts_extent;
			sums.spare += spare ? segment->size : 0;
			++*(spare ? &sums.holes : &sums.used);
		}
	}
	return sums;
}

static char *strip_label(const struct gm_strip *strip, int section)
{
	const struct gm_file_row *file = strip->count ? strip->segments[0].file : NULL;
	struct sums sums = sum_up(strip, 1);

	if (section == GM_SECTION_REGIONS)
		return gm_format("%zu file%s, %zu hole%s", PLURAL(sums.used), PLURAL(sums.holes));
	if (section == GM_SECTION_SPARE)
		return gm_format("%zu extent%s", PLURAL(sums.extents));
	return gm_format("%s", file ? strchr(file->label, '/') + 1 : "(not visible to you)");
}

static char *section_title(const struct gm_section *section, int kind)
{
	struct sums sums = sum_up(section->strips, section->count);

	if (kind == GM_SECTION_REGIONS)
		return gm_format("Small files: %s in %zu region%s, of which %s is holes",
				 GM_SIZE(sums.size), PLURAL(section->count), GM_SIZE(sums.spare));
	if (kind == GM_SECTION_SPARE)
		return gm_format("Freed, and on its way back to the driver: %s",
				 GM_SIZE(sums.size));
	return gm_format("Large files: %s in %zu extent%s", GM_SIZE(sums.size),
			 PLURAL(sums.extents));
}

static int by_size(const void *left, const void *right)
{
	const struct gm_strip *a = left, *b = right;

	return (a->size < b->size) - (a->size > b->size) ?: strverscmp(a->label, b->label);
}

static void finish_section(struct gm_section *section, int kind, size_t most)
{
	if (!section->count)
		return;
	for (size_t i = 0; i < section->count; i++)
		section->strips[i].label = strip_label(&section->strips[i], kind);
	qsort(section->strips, section->count, sizeof(*section->strips), by_size);
	section->title = section_title(section, kind);
	section->shown = MIN(section->count, most);
	if (section->shown < section->count)
		section->rest = gm_format(
			"and %zu more, with %s; --all shows them", section->count - most,
			GM_SIZE(sum_up(section->strips + most, section->count - most).size));
}

bool gm_picture_read(struct gm_picture *picture, const struct gm_target *target,
		     unsigned int device, size_t most)
{
	const struct gm_usage *usage = &picture->usage;
	struct reader reader = { .picture = picture };
	struct gm_target one = *target;

	*picture = (struct gm_picture){ 0 };
	one.first = device;
	one.end = device + 1;
	if (!gm_usage_read(target, device, &picture->usage) ||
	    !gm_files_read(&one, &picture->files) ||
	    !gm_target_read(target, device, "map", take_line, &reader))
		return false;
	if (reader.failed)
		return gm_warn("%s: the daemon is out of host memory", usage->device);
	picture->title = gm_format("%s  %s  %s of %s used, %s swapped out", usage->device,
				   usage->name, GM_SIZE(usage->used_bytes),
				   GM_SIZE(usage->limit_bytes), GM_SIZE(usage->swapped_bytes));
	for (int i = 0; i < GM_SECTIONS; i++)
		finish_section(&picture->sections[i], i, most);
	return true;
}

void gm_picture_free(struct gm_picture *picture)
{
	for (int kind = 0; kind < GM_SECTIONS; kind++) {
		struct gm_section *section = &picture->sections[kind];

		for (size_t i = 0; i < section->count; i++) {
			free(section->strips[i].label);
			free(section->strips[i].segments);
		}
		free(section->strips);
		free(section->title);
		free(section->rest);
	}
	free(picture->title);
	gm_files_free(&picture->files);
}
