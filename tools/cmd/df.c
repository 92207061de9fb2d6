// SPDX-License-Identifier: Apache-2.0
/* gpumem df. */
#include "tools/cmd/commands.h"
#include "tools/cmd/target.h"
#include "tools/cmd/users.h"
#include "tools/ui/table.h"
#include "tools/ui/text.h"

static const char help[] =
	"Usage: gpumem df [OPTION]... [PATH]...\n"
	"Show how each device's memory is used.\n"
	"\n"
	"  gpumem df -o +NAME,UUID\n"
	"  gpumem df -nbo FREE dev0          what a new program could get\n"
	"  gpumem df --users -s held         who keeps the most on the GPU\n"
	"\n"
	"      --users           a row for each user; --users --help lists its columns\n";

/* clang-format off */
#define COLUMNS(TEXT, BYTES, NUMBER) \
	TEXT("DEVICE", device, "devN") \
	TEXT("NAME", name, "the GPU's model") \
	TEXT("UUID", uuid, "the GPU's UUID") \
	TEXT("STATUS", status, "ok or lost") \
	NUMBER("FILES", files, "the number of files") \
	BYTES("LIMIT", limit_bytes, "the most that files may take") \
	BYTES("RESIDENT", used_bytes, "the GPU memory that files use") \
	BYTES("HELD", held_bytes, "the part of RESIDENT that cannot be swapped out: pinned or attached") \
	BYTES("PINNED", pinned_bytes, "another name for HELD") \
	BYTES("LEASED", leased_bytes, "the part of RESIDENT that only swappable buffers have mapped") \
	BYTES("OVERDUE", overdue_bytes, "the part of LEASED that was recalled and not given back in time") \
	BYTES("SWAPPED", swapped_bytes, "data that is only on the host") \
	BYTES("STAGING", staging_bytes, "host memory for swap: SWAPPED, and copies of resident data") \
	BYTES("DELETED", deleted_bytes, "files that are deleted, but still open or attached") \
	BYTES("SPARE", spare_bytes, "taken from the driver, but given to no file") \
	BYTES("AVAIL", available_bytes, "what files could get with no eviction") \
	BYTES("RESERVED", reserved_bytes, "memory that evict --hold keeps free") \
	BYTES("TOTAL", total_bytes, "the whole GPU's memory") \
	BYTES("OTHER", other_bytes, "GPU memory that other programs and the daemon's context use") \
	BYTES("FREE", free_bytes, "what the driver has free")

#define TEXT(heading, key, help) { heading, #key, GM_CELL_TEXT, help },
#define BYTES(heading, key, help) { heading, #key, GM_CELL_BYTES, help },
#define NUMBER(heading, key, help) { heading, #key, GM_CELL_NUMBER, help },
static const struct gm_column columns[] = { COLUMNS(TEXT, BYTES, NUMBER) { 0 } };

#define TEXT_CELL(heading, key, help) { .text = usage->key },
#define NUMBER_CELL(heading, key, help) { .number = usage->key },
/* clang-format on */

static struct gm_cell usage_cell(const void *row, unsigned int column)
{
	const struct gm_usage *usage = row;
	const struct gm_cell cells[] = { COLUMNS(TEXT_CELL, NUMBER_CELL, NUMBER_CELL) };

	return cells[column];
}

static const struct gm_table table = {
	"devices", columns, "DEVICE,LIMIT,HELD,RESIDENT,SWAPPED,DELETED,SPARE,AVAIL,OTHER,FREE",
	usage_cell
};

struct devices {
	struct gm_usage *rows;
	size_t count;
};

static bool read_devices(struct gm_target *target, void *context)
{
	struct devices *devices = context;

	for (unsigned int device = target->first; device < target->end; device++) {
		devices->rows = gm_grow(devices->rows, devices->count, sizeof(*devices->rows));
		if (!gm_usage_read(target, device, &devices->rows[devices->count]))
			return false;
		devices->count++;
	}
	return true;
}

int gm_command_df(int argc, char **argv)
{
	static const struct option options[] = { { "users", no_argument, NULL, GM_OPTION_OWN },
						 GM_LISTING_OPTIONS,
						 GM_LAST_OPTIONS };
	struct gm_syntax syntax = {
		.letters = GM_LISTING_LETTERS, .options = options, .help = help, .table = &table
	};
	struct gm_listing listing = { .table = &table };
	struct devices devices = { 0 };
	bool good;

	/* --users decides which columns there are, so it is looked for first. */
	for (int option; (option = gm_next_option(argc, argv, &syntax));)
		if (option == GM_OPTION_OWN)
			listing.table = syntax.table = &gm_user_table;
	optind = 0;
	for (int option; (option = gm_next_option(argc, argv, &syntax));)
		gm_listing_option(&listing, option);
	if (listing.table == &gm_user_table)
		return gm_exit_status(gm_users_print(&listing, argv + optind));
	good = gm_targets_visit(argv + optind, read_devices, &devices);
	if (devices.count)
		gm_listing_print_array(&listing, devices.rows, devices.count,
				       sizeof(*devices.rows));
	free(devices.rows);
	return gm_exit_status(good);
}
