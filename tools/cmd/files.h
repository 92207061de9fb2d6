/* SPDX-License-Identifier: Apache-2.0 */
/* The files of a mount, as the daemon lists them, and their columns in a listing. */
#ifndef GM_TOOLS_CMD_FILES_H
#define GM_TOOLS_CMD_FILES_H

#include <sys/types.h>

#include "tools/cmd/holds.h"
#include "tools/cmd/target.h"
#include "tools/ui/table.h"

#define GM_DELETED_MARK " (deleted)"
#define GM_WEIGHTS "*.@(safetensors|bin|pt|pth|ckpt|gguf|onnx|h5|msgpack)" /* for FNM_EXTMATCH */

/**
 * struct gm_file_row - a file, or in a tree a directory with the sums of what is in it.
 * @path: absolute. It is one allocation with the next two.
 * @name: the same from "devN" on
 * @label: what a table shows: @name, which is marked if the file is deleted
 * @holds: NULL if there are none
 * @program: the process under `gpumem run` that allocated it, or 0
 * @allocator: NULL if it is not known, as is @reason
 * @sources: NULL unless it is a derived file, whose unlink alone is no deletion; else their handles
 * @swappable: it is the memory of a swappable program
 */
struct gm_file_row {
	char *path;
	const char *name, *label;
	struct gm_holds *holds;
	uint64_t size, resident_bytes, generation, idle_ms, address, sequence;
	char *allocator, *reason, *address_text, *sources;
	pid_t program;
	char handle[17];
	bool pin, deleted, temporary, swappable, directory;
	unsigned int device, state, pins, attaches, leases, depth;
	uid_t uid;
};

struct gm_files {
	struct gm_file_row *rows;
	size_t count;
};

enum gm_file_column {
	GM_FILE_NAME,
	GM_FILE_PATH,
	GM_FILE_DEVICE,
	GM_FILE_SIZE,
	GM_FILE_RESIDENT,
	GM_FILE_SHARE,
	GM_FILE_STATE,
	GM_FILE_PIN,
	GM_FILE_PINS,
	GM_FILE_ATTACHES,
	GM_FILE_DELETED,
	GM_FILE_GENERATION,
	GM_FILE_HANDLE,
	GM_FILE_OWNER,
	GM_FILE_UID,
	GM_FILE_IDLE,
	GM_FILE_HOLDERS,
	GM_FILE_HOLD,
	GM_FILE_SLEEPERS,
	GM_FILE_LEASES,
	GM_FILE_ADDRESS,
	GM_FILE_SEQUENCE,
	GM_FILE_ALLOCATOR,
	GM_FILE_COLUMNS
};

extern const struct gm_table gm_file_table;

/** gm_files_read() - add the files that @target covers to the struct gm_files @files. */
bool gm_files_read(struct gm_target *target, void *files);

/** gm_files_sort() - sort by name, and drop the duplicates that overlapping targets give. */
void gm_files_sort(struct gm_files *files);

/** gm_files_find() - the row with this handle, or NULL. @files must be in the daemon's order. */
const struct gm_file_row *gm_files_find(const struct gm_files *files, const char *handle);

void gm_file_row_free(struct gm_file_row *row);
void gm_files_free(struct gm_files *files);

/** gm_user_name() - the user's name, or the uid if there is none. The string is never freed. */
const char *gm_user_name(uid_t uid);

#define GM_ANY_USER ((uid_t)-1)

/** gm_user_parse() - the uid for the name or number given to --user. A mistake is a usage error. */
uid_t gm_user_parse(const char *text);

#endif
