// SPDX-License-Identifier: Apache-2.0
#include "tools/cmd/files.h"

#include <inttypes.h>
#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/size.h"
#include "tools/cmd/commands.h"
#include "tools/cmd/record.h"
#include "tools/ui/text.h"

enum {
	KEY_END = 1,
	KEY_SLASH,
	KEY_ESCAPE
};

static const char *const state_names[] = {
	[GPUMEM_RESIDENT] = "resident",
	[GPUMEM_PARTIAL] = "partial",
	[GPUMEM_SWAPPED] = "swapped",
};

struct reader {
	const struct gm_target *target;
	struct gm_files *files;
	unsigned int device;
	char prefix[16]; /* "devN/" */
	char handle[17]; /* of a target that is a file: it may be listed under another name */
};

static void append(struct gm_files *files, const struct gm_file_row *row)
{
	files->rows = gm_grow(files->rows, files->count, sizeof(*row));
	files->rows[files->count++] = *row;
}

static void add(struct reader *reader, struct gm_file_row *row, const char *path)
{
	const char *root = gpumem_root(reader->target->mount);
	size_t name_size = sizeof(reader->prefix) + strlen(path);
	char *end;

	row->path = gm_need(malloc(strlen(root) + 1 + name_size +
				   (row->deleted ? name_size + sizeof(GM_DELETED_MARK) : 0)));
	end = stpcpy(stpcpy(row->path, root), "/");
	row->name = row->label = end;
	end = stpcpy(stpcpy(end, reader->prefix), path) + 1;
	if (row->deleted) {
		row->label = end;
		stpcpy(stpcpy(stpcpy(end, reader->prefix), path), GM_DELETED_MARK);
	}
	row->device = reader->device;
	append(reader->files, row);
}

static void take_member(struct gm_file_row *row, const char *key, const char *value)
{
	GM_RECORD_NUMBER(row, size, key, value);
	GM_RECORD_NUMBER(row, resident_bytes, key, value);
	GM_RECORD_NUMBER(row, generation, key, value);
	GM_RECORD_NUMBER(row, idle_ms, key, value);
	GM_RECORD_NUMBER(row, pin, key, value);
	GM_RECORD_NUMBER(row, pins, key, value);
	GM_RECORD_NUMBER(row, attaches, key, value);
	GM_RECORD_NUMBER(row, deleted, key, value);
	GM_RECORD_NUMBER(row, leases, key, value);
	GM_RECORD_NUMBER(row, temporary, key, value);
	GM_RECORD_NUMBER(row, uid, key, value);
	GM_RECORD_NUMBER(row, program, key, value);
	GM_RECORD_NUMBER(row, swappable, key, value);
	GM_RECORD_NUMBER(row, address, key, value);
	GM_RECORD_NUMBER(row, sequence, key, value);
	if (!strcmp(key, "handle"))
		memcpy(row->handle, value, strnlen(value, sizeof(row->handle) - 1));
	if (!strcmp(key, "state"))
		while (row->state < GPUMEM_SWAPPED && strcmp(value, state_names[row->state]) != 0)
			row->state++;
}

static void take_line(char *line, void *context)
{
	struct reader *reader = context;
	const char *key, *path = NULL, *holders = "", *allocator = "", *reason = "";
	struct gm_file_row row = { 0 };
	char *value, *holds = NULL, *sources = NULL;

	while (gm_record_next(&line, &key, &value)) {
		if (!strcmp(key, "path"))
			path = value;
		else if (!strcmp(key, "holders"))
			holders = value;
		else if (!strcmp(key, "holds"))
			holds = value;
		else if (!strcmp(key, "allocator"))
			allocator = value;
		else if (!strcmp(key, "reason"))
			reason = value;
		else if (!strcmp(key, "sources"))
			sources = value;
		else
			take_member(&row, key, value);
	}
	if (*reader->handle && !strcmp(reader->handle, row.handle)) {
		path = reader->target->within;
		*reader->handle = '\0';
	} else if (!path || !gm_target_covers(reader->target, reader->device, path)) {
		return;
	}
	row.allocator = *allocator ? gm_format("%s", allocator) : NULL;
	row.reason = *reason ? gm_format("%s", reason) : NULL;
	row.sources = sources ? gm_format("%s", sources) : NULL;
	row.address_text = row.address ? gm_format("0x%" PRIx64, row.address) : NULL;
	row.holds = gm_holds_parse(holds, holders, row.attaches ? GM_HELD_ATTACHED : GM_HELD_OPEN);
	add(reader, &row, path);
}

/* The daemon lists only the caller's own files, but describes any that the caller can open. */
static void add_unlisted(struct reader *reader, const struct gpumem_stat *stat, uid_t uid)
{
	struct gm_file_row row = {
		.size = stat->size,
		.resident_bytes = stat->resident_bytes,
		.generation = stat->generation,
		.idle_ms = stat->idle_ms,
		.pin = stat->pin,
		.state = stat->state < GPUMEM_SWAPPED ? stat->state : GPUMEM_SWAPPED,
		.pins = stat->pins,
		.attaches = stat->attaches,
		.uid = uid,
	};

	memcpy(row.handle, reader->handle, sizeof(row.handle));
	add(reader, &row, reader->target->within);
}

bool gm_files_read(struct gm_target *target, void *context)
{
	struct reader reader = { .target = target, .files = context };
	size_t before = reader.files->count;
	struct gpumem_stat file = { 0 };
	bool good = true;
	struct stat st = { 0 };
	int err = 0;

	if (!stat(target->path, &st) && !S_ISDIR(st.st_mode)) {
		err = gpumem_stat(target->path, &file);
		if (!err)
			snprintf(reader.handle, sizeof(reader.handle), "%016" PRIx64, file.handle);
	}
	for (reader.device = target->first; good && reader.device < target->end; reader.device++) {
		snprintf(reader.prefix, sizeof(reader.prefix), "dev%u/", reader.device);
		good = gm_target_read(target, reader.device, "allocations", take_line, &reader);
	}
	reader.device = target->first;
	if (good && *reader.handle)
		add_unlisted(&reader, &file, st.st_uid);
	if (!good || reader.files->count > before)
		return good;
	if (err)
		return gm_warn("%s", gpumem_error());
	return !stat(target->path, &st) || gm_target_fail(target->path);
}

struct ranked {
	char *key;
	struct gm_file_row *row;
};

/*
 * A key that strcmp() puts in natural order. A slash sorts before all else, so that a directory
 * stays together, and each number is prefixed with its length. The handle comes last.
 */
static char *sort_key(const struct gm_file_row *row)
{
	char *key = gm_need(malloc(3 * strlen(row->path) + 1 + sizeof(row->handle))), *end = key;
	bool in_number = false;

	for (const char *at = row->path; *at; at++) {
		bool digit = *at >= '0' && *at <= '9';

		if (digit && !in_number) {
			*end++ = '0';
			*end++ = (char)strspn(at, "0123456789");
		} else if ((unsigned char)*at <= KEY_ESCAPE) {
			*end++ = KEY_ESCAPE;
		}
		*end++ = (char)(*at == '/' ? KEY_SLASH : *at);
		in_number = digit;
	}
	*end++ = KEY_END;
	end = mempcpy(end, row->handle, sizeof(row->handle));
	return gm_need(realloc(key, (size_t)(end - key)));
}

static int by_key(const void *left, const void *right)
{
	return strcmp(((const struct ranked *)left)->key, ((const struct ranked *)right)->key);
}

void gm_files_sort(struct gm_files *files)
{
	struct ranked *ranks = gm_need(calloc(files->count + 1, sizeof(*ranks)));
	struct gm_files sorted = { 0 };

	for (size_t i = 0; i < files->count; i++)
		ranks[i] = (struct ranked){ sort_key(&files->rows[i]), &files->rows[i] };
	qsort(ranks, files->count, sizeof(*ranks), by_key);
	for (size_t i = 0; i < files->count; i++) {
		if (i + 1 < files->count && !by_key(&ranks[i], &ranks[i + 1]))
			gm_file_row_free(ranks[i].row);
		else
			append(&sorted, ranks[i].row);
		free(ranks[i].key);
	}
	free(ranks);
	free(files->rows);
	*files = sorted;
}

static int handle_order(const void *handle, const void *row)
{
	return strcmp(handle, ((const struct gm_file_row *)row)->handle);
}

const struct gm_file_row *gm_files_find(const struct gm_files *files, const char *handle)
{
	if (!files->count)
		return NULL;
	return bsearch(handle, files->rows, files->count, sizeof(*files->rows), handle_order);
}

void gm_file_row_free(struct gm_file_row *row)
{
	free(row->path);
	free(row->allocator);
	free(row->reason);
	free(row->sources);
	free(row->address_text);
	gm_holds_free(row->holds);
}

void gm_files_free(struct gm_files *files)
{
	for (size_t i = 0; i < files->count; i++)
		gm_file_row_free(&files->rows[i]);
	free(files->rows);
	*files = (struct gm_files){ 0 };
}

/* The columns of a listing */

const char *gm_user_name(uid_t uid)
{
	static struct user {
		uid_t uid;
		char *name;
	} * users;
	static size_t count;
	const struct passwd *entry;

	for (size_t i = 0; i < count; i++)
		if (users[i].uid == uid)
			return users[i].name;
	entry = getpwuid(uid);
	users = gm_grow(users, count, sizeof(*users));
	users[count].uid = uid;
	users[count].name = entry ? gm_format("%s", entry->pw_name) : gm_format("%u", uid);
	return users[count++].name;
}

uid_t gm_user_parse(const char *text)
{
	const struct passwd *entry = getpwnam(text);
	uint64_t number;

	if (entry)
		return entry->pw_uid;
	if (gm_count_parse(text, &number) || number >= GM_ANY_USER)
		gm_usage_error("--user '%s': there is no such user", text);
	return (uid_t)number;
}

/* Round so that 100% means the whole file, and 0% none of it. */
static uint64_t resident_share(const struct gm_file_row *row)
{
	if (row->resident_bytes >= row->size)
		return 100;
	return (uint64_t)((unsigned __int128)row->resident_bytes * 100 / row->size) ?:
		       !!row->resident_bytes;
}

static struct gm_cell own_cell(const struct gm_file_row *row, unsigned int column)
{
	static const char *const colours[] = { "green", "brown", "blue" };

	switch (column) {
	case GM_FILE_STATE:
		return (struct gm_cell){ .text = state_names[row->state],
					 .colour = colours[row->state] };
	case GM_FILE_PIN:
		return (struct gm_cell){ .number = row->pin,
					 .colour = row->pin ? "magenta" : NULL };
	case GM_FILE_PINS:
		return (struct gm_cell){ .number = row->pins };
	case GM_FILE_ATTACHES:
		return (struct gm_cell){ .number = row->attaches };
	case GM_FILE_DELETED:
		return (struct gm_cell){ .number = row->deleted };
	case GM_FILE_GENERATION:
		return (struct gm_cell){ .number = row->generation };
	case GM_FILE_HANDLE:
		return (struct gm_cell){ .text = row->handle };
	case GM_FILE_OWNER:
		return (struct gm_cell){ .text = gm_user_name(row->uid) };
	case GM_FILE_UID:
		return (struct gm_cell){ .number = row->uid };
	case GM_FILE_LEASES:
		return (struct gm_cell){ .number = row->leases };
	case GM_FILE_ADDRESS:
		return (struct gm_cell){ .text = row->address_text, .number = row->address };
	case GM_FILE_SEQUENCE:
		return (struct gm_cell){ .number = row->sequence, .absent = !row->sequence };
	case GM_FILE_ALLOCATOR:
		return (struct gm_cell){ .text = row->allocator };
	case GM_FILE_HOLD:
		return (struct gm_cell){ .text = row->holds ? row->holds->states : "" };
	case GM_FILE_SLEEPERS:
		return (struct gm_cell){ .text = row->holds ? row->holds->sleepers : "" };
	default:
		return (struct gm_cell){ .text = row->holds ? row->holds->holders : "" };
	}
}

static struct gm_cell file_cell(const void *context, unsigned int column)
{
	const struct gm_file_row *row = context;

	switch (column) {
	case GM_FILE_NAME:
		return (struct gm_cell){ .text = row->label,
					 .exact = row->name,
					 .colour = row->deleted ? "red" : NULL };
	case GM_FILE_PATH:
		return (struct gm_cell){ .text = row->path };
	case GM_FILE_DEVICE:
		return (struct gm_cell){ .number = row->device };
	case GM_FILE_SIZE:
		return (struct gm_cell){ .number = row->size };
	case GM_FILE_RESIDENT:
		return (struct gm_cell){ .number = row->resident_bytes };
	case GM_FILE_SHARE:
		return (struct gm_cell){ .number = resident_share(row) };
	case GM_FILE_IDLE:
		return (struct gm_cell){ .number = row->idle_ms };
	default:
		return row->directory ? (struct gm_cell){ .absent = true } : own_cell(row, column);
	}
}

static const struct gm_column columns[GM_FILE_COLUMNS + 1] = {
	[GM_FILE_NAME] = { "NAME", "name", GM_CELL_TEXT, "the path within the mount" },
	[GM_FILE_PATH] = { "PATH", "path", GM_CELL_TEXT, "the absolute path" },
	[GM_FILE_DEVICE] = { "DEVICE", "device", GM_CELL_NUMBER, "the N of devN" },
	[GM_FILE_SIZE] = { "SIZE", "size", GM_CELL_BYTES, "the file's size" },
	[GM_FILE_RESIDENT] = { "RESIDENT", "resident_bytes", GM_CELL_BYTES,
			       "how much of it is on the device" },
	[GM_FILE_SHARE] = { "RES%", "resident_percent", GM_CELL_PERCENT,
			    "RESIDENT as a percentage" },
	[GM_FILE_STATE] = { "STATE", "state", GM_CELL_TEXT, "resident, partial or swapped" },
	[GM_FILE_PIN] = { "PIN", "pin", GM_CELL_FLAG, "whether it is pinned" },
	[GM_FILE_PINS] = { "PINS", "pins", GM_CELL_NUMBER,
			   "the count of its pin, attaches and working sets" },
	[GM_FILE_ATTACHES] = { "ATTACHES", "attaches", GM_CELL_NUMBER,
			       "how many attaches it has now" },
	[GM_FILE_DELETED] = { "DELETED", "deleted", GM_CELL_FLAG, "whether it has been deleted" },
	[GM_FILE_GENERATION] = { "GENERATION", "generation", GM_CELL_NUMBER,
				 "rises when the size changes" },
	[GM_FILE_HANDLE] = { "HANDLE", "handle", GM_CELL_TEXT,
			     "an ID that stays the same for the file's life" },
	[GM_FILE_OWNER] = { "OWNER", "owner", GM_CELL_TEXT, "the owner's name" },
	[GM_FILE_UID] = { "UID", "uid", GM_CELL_NUMBER, "the owner's user ID" },
	[GM_FILE_IDLE] = { "IDLE", "idle_ms", GM_CELL_MS,
			   "the time since it was last read, written or held" },
	[GM_FILE_HOLDERS] = { "HOLDERS", "holders", GM_CELL_NUMBERS,
			      "the processes that have it open, attached, leased or in a working set" },
	[GM_FILE_HOLD] = { "HOLD", "hold", GM_CELL_TEXT, "the ways in which processes hold it" },
	[GM_FILE_SLEEPERS] = { "SLEEPERS", "sleepers", GM_CELL_NUMBERS,
			       "the processes that have released it, and may want it back" },
	[GM_FILE_LEASES] = { "LEASES", "leases", GM_CELL_NUMBER,
			     "how many swappable buffers it has, mapped or not" },
	[GM_FILE_ADDRESS] = { "ADDRESS", "address", GM_CELL_ADDRESS,
			      "where its program under gpumem run has it mapped" },
	[GM_FILE_SEQUENCE] = { "SEQUENCE", "sequence", GM_CELL_NUMBER,
			       "1 for that program's first file, and so on" },
	[GM_FILE_ALLOCATOR] = { "ALLOCATOR", "allocator", GM_CELL_TEXT,
				"the call that made it, or shared for small allocations" },
};

const struct gm_table gm_file_table = { "files", columns,
					"SIZE,RES%,STATE,PIN,GENERATION,OWNER,IDLE,HOLDERS,NAME",
					file_cell };
