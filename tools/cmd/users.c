// SPDX-License-Identifier: Apache-2.0
/* gpumem df --users: the lines of sys/devN/users, as a listing. */
#include "tools/cmd/users.h"

#include <stdlib.h>

#include "tools/cmd/files.h"
#include "tools/cmd/record.h"
#include "tools/ui/heap.h"

struct user {
	char device[16];
	uid_t uid;
	uint64_t files, resident_bytes, swapped_bytes, held_bytes;
	uint64_t size_limit_bytes, hold_limit_bytes; /* UINT64_MAX for none */
};

struct users {
	struct user *rows;
	size_t count;
	unsigned int device; /* the one being read */
};

static const struct gm_column columns[] = {
	{ "DEVICE", "device", GM_CELL_TEXT, "devN" },
	{ "USER", "user", GM_CELL_TEXT, "the user's name" },
	{ "UID", "uid", GM_CELL_NUMBER, "the user ID" },
	{ "FILES", "files", GM_CELL_NUMBER, "the number of files that the user owns" },
	{ "RESIDENT", "resident_bytes", GM_CELL_BYTES, "the GPU memory that those files use" },
	{ "SWAPPED", "swapped_bytes", GM_CELL_BYTES, "their data that is only on the host" },
	{ "HELD", "held_bytes", GM_CELL_BYTES, "what the user has pinned or attached" },
	{ "MAXSIZE", "size_limit_bytes", GM_CELL_BYTES,
	  "user_size=: the limit on RESIDENT + SWAPPED" },
	{ "MAXHELD", "hold_limit_bytes", GM_CELL_BYTES, "user_hold=: the limit on HELD" },
	{ 0 },
};

static struct gm_cell user_cell(const void *row, unsigned int column)
{
	const struct user *user = row;
	const struct gm_cell cells[] = {
		{ .text = user->device },
		{ .text = gm_user_name(user->uid) },
		{ .number = user->uid },
		{ .number = user->files },
		{ .number = user->resident_bytes },
		{ .number = user->swapped_bytes },
		{ .number = user->held_bytes },
		{ .number = user->size_limit_bytes,
		  .absent = user->size_limit_bytes == UINT64_MAX },
		{ .number = user->hold_limit_bytes,
		  .absent = user->hold_limit_bytes == UINT64_MAX },
	};

	return cells[column];
}

const struct gm_table gm_user_table = { "users", columns,
					"DEVICE,USER,FILES,RESIDENT,SWAPPED,HELD,MAXSIZE,MAXHELD",
					user_cell };

static void take_line(char *line, void *context)
{
	struct user user = { .size_limit_bytes = UINT64_MAX, .hold_limit_bytes = UINT64_MAX };
	struct users *users = context;
	const char *key;
	char *value;

	while (gm_record_next(&line, &key, &value)) {
		if (!strcmp(value, "null"))
			continue;
		GM_RECORD_NUMBER(&user, uid, key, value);
		GM_RECORD_NUMBER(&user, files, key, value);
		GM_RECORD_NUMBER(&user, resident_bytes, key, value);
		GM_RECORD_NUMBER(&user, swapped_bytes, key, value);
		GM_RECORD_NUMBER(&user, held_bytes, key, value);
		GM_RECORD_NUMBER(&user, size_limit_bytes, key, value);
		GM_RECORD_NUMBER(&user, hold_limit_bytes, key, value);
	}
	snprintf(user.device, sizeof(user.device), "dev%u", users->device);
	users->rows = gm_grow(users->rows, users->count, sizeof(user));
	users->rows[users->count++] = user;
}

static bool read_users(struct gm_target *target, void *context)
{
	struct users *users = context;

	for (users->device = target->first; users->device < target->end; users->device++)
		if (!gm_target_read(target, users->device, "users", take_line, users))
			return false;
	return true;
}

bool gm_users_print(struct gm_listing *listing, char **paths)
{
	struct users users = { 0 };
	bool good = gm_targets_visit(paths, read_users, &users);

	if (good || users.count)
		gm_listing_print_array(listing, users.rows, users.count, sizeof(*users.rows));
	free(users.rows);
	return good;
}
