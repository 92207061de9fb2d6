// SPDX-License-Identifier: Apache-2.0
/* The columns of a listing of files. */
#include <pwd.h>

#include "tools/cmd/files.h"
#include "tools/ui/heap.h"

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

/* Only all of a file is 100%, and only none of it is 0%. */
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
		return (struct gm_cell){ .text = gm_file_states[row->state],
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
	default:
		return (struct gm_cell){ .text = row->holders };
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
	[GM_FILE_SHARE] = { "RES%", "resident_percent", GM_CELL_PERCENT, "the same as a share" },
	[GM_FILE_STATE] = { "STATE", "state", GM_CELL_TEXT, "resident, partial or swapped" },
	[GM_FILE_PIN] = { "PIN", "pin", GM_CELL_FLAG, "whether its own pin is set" },
	[GM_FILE_PINS] = { "PINS", "pins", GM_CELL_NUMBER, "that pin, attaches and working sets" },
	[GM_FILE_ATTACHES] = { "ATTACHES", "attaches", GM_CELL_NUMBER, "how often it is attached" },
	[GM_FILE_DELETED] = { "DELETED", "deleted", GM_CELL_FLAG, "whether it has lost its name" },
	[GM_FILE_GENERATION] = { "GENERATION", "generation", GM_CELL_NUMBER,
				 "rises when the size changes" },
	[GM_FILE_HANDLE] = { "HANDLE", "handle", GM_CELL_TEXT, "fixed for the file's life" },
	[GM_FILE_OWNER] = { "OWNER", "owner", GM_CELL_TEXT, "the owner's name" },
	[GM_FILE_UID] = { "UID", "uid", GM_CELL_NUMBER, "the owner's number" },
	[GM_FILE_IDLE] = { "IDLE", "idle_ms", GM_CELL_MS, "since it was read, written or held" },
	[GM_FILE_HOLDERS] = { "HOLDERS", "holders", GM_CELL_NUMBERS,
			      "the processes that have it open, attached or in a working set" },
};

const struct gm_table gm_file_table = { "files", columns,
					"SIZE,RES%,STATE,PIN,GENERATION,OWNER,IDLE,HOLDERS,NAME",
					file_cell };
