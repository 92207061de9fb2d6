/* SPDX-License-Identifier: Apache-2.0 */
/*
 * gpumem load. Each source is listed (list.c), copied into this process's temporary directory on
 * the mount (tree.c, files.c, upload.c), and then renamed into place. The daemon deletes that
 * directory when the process ends, even by SIGKILL, so a partial copy never remains.
 *
 * A function that returns false has already printed the error.
 */
#ifndef GM_TOOLS_LOAD_LOAD_H
#define GM_TOOLS_LOAD_LOAD_H

#include <limits.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/stat.h>

#include "common/stamp.h"
#include "include/gpumem.h"

#define GM_LOAD_MAX_JOBS 32
/* Smaller files go through write(). Attaching them is slower, and takes 2 MiB or more for each. */
#define GM_LOAD_SMALL_FILE (8 << 20)

/** struct gm_load_item - a regular file or a directory to be loaded. */
struct gm_load_item {
	char *source;
	const char *name; /* the end of @source: "" for the top, else "/a/b" */
	struct stat stat;
	bool unchanged; /* the target has a copy of it already */
	bool has_writer; /* it was open for writing, so its times may not show a change */
};

/** struct gm_load_list - one source's items, sorted by name. */
struct gm_load_list {
	struct gm_load_item *items;
	size_t count;
};

/** struct gm_load_patterns - the values of --include or of --exclude. */
struct gm_load_patterns {
	char **list;
	size_t count;
};

struct gm_load {
	struct gpumem *mount;
	unsigned int device;
	unsigned int jobs;
	bool pin, share, force, delete, quiet;
	bool exact; /* -T */
	char *dtype;
	struct gm_load_patterns include, exclude;
	mode_t umask;

	struct gpumem_stage *stages[GM_LOAD_MAX_JOBS][2]; /* made when first needed */

	/* These describe the source that is being loaded. */
	const char *target;
	char origin[PATH_MAX]; /* where @target came from before, or "" */
	uint64_t total_bytes;
	_Atomic uint64_t done_bytes;
	double began, drawn;
};

/** The signal that asked us to stop, or 0. */
extern atomic_int gm_load_signal;

/** Whether loading the current source has failed. */
extern atomic_bool gm_load_failed;

/** gm_load_fail() - print "@path: message", unless this source already failed. Return: false. */
bool gm_load_fail(const char *path, const char *format, ...) __attribute__((format(printf, 2, 3)));

/** gm_load_check() - if @err, from libgpumem, is an error, report it as one of @path's. */
bool gm_load_check(int err, const char *path);

/** gm_load_join() - concatenate @a and @b into @path. */
bool gm_load_join(char path[PATH_MAX], const char *a, const char *b);

/** gm_load_progress() - redraw the progress line, if there is one and it is due. */
void gm_load_progress(struct gm_load *load);

/**
 * gm_load_resolve() - what to read for the argument @given, and the name that it gets in a folder.
 *
 * A model's folder in a Hugging Face cache stands for its main snapshot.
 */
bool gm_load_resolve(const char *given, char source[PATH_MAX], char name[NAME_MAX + 1]);

/** gm_load_list() - list what is wanted of @source, following links. Always free the list. */
bool gm_load_list(const struct gm_load *load, const char *source, struct gm_load_list *list);

/** gm_load_list_target() - list the readable files and folders of @target, which need not exist. */
void gm_load_list_target(const char *target, struct gm_load_list *list);
void gm_load_list_free(struct gm_load_list *list);

/** gm_load_find() - the item with this @name, or NULL. */
const struct gm_load_item *gm_load_find(const struct gm_load_list *list, const char *name);

/** gm_load_watch() - before the files of @list are read: make sure that a change will show. */
void gm_load_watch(struct gm_load_list *list);

/** gm_load_check_file() - fail unless @fd is the file that was listed, and has not changed. */
bool gm_load_check_file(const struct gm_load_item *item, int fd);

/** gm_load_check_source() - once @list has been copied to @top: fail if any of it has changed. */
bool gm_load_check_source(const struct gm_load *load, struct gm_load_list *list, const char *top);

/** gm_load_changed() - report that the source @path changed while it was read. Return: false. */
bool gm_load_changed(const char *path);

/**
 * gm_load_check_model() - fail if @list, the argument @given, must not replace @old, the target's
 * present contents: because it lacks weights, or is another owner's model of the same name.
 */
bool gm_load_check_model(const struct gm_load *load, const char *given,
			 const struct gm_load_list *list, const struct gm_load_list *old);

/** gm_load_start_offset() - the start offset that aligns most of the tensor bytes in @fd, or 0. */
uint32_t gm_load_start_offset(int fd, uint64_t size);

/** gm_load_is_cut_short() - whether @item is a safetensors file that ends before its tensors do. */
bool gm_load_is_cut_short(const struct gm_load_item *item);

/** gm_load_stamp_text() - the stamp that a copy of @item gets. */
void gm_load_stamp_text(char stamp[GM_STAMP_SIZE], const struct gm_load_item *item);

/** gm_load_stamp_file() - mark @fd, whose bytes are written, as @item's copy. Return: 0, or -1. */
int gm_load_stamp_file(int fd, const struct gm_load_item *item);

/** gm_load_stamp_folder() - mark @path as the copy of the argument @given. Return: 0, or -1. */
int gm_load_stamp_folder(const char *path, const char *given);

/** gm_load_is_copy() - whether @old is a copy of @item, and neither has changed since. */
bool gm_load_is_copy(const struct gm_load_item *old, const struct gm_load_item *item);

/** gm_load_is_loaded() - whether a load wrote @old under its name, and nobody modified it since. */
bool gm_load_is_loaded(const struct gm_load_item *old);

/** gm_load_origin() - the source that an earlier load made the directory @target from, or "". */
void gm_load_origin(const char *target, char origin[PATH_MAX]);

/** gm_load_came_from() - whether that source is the argument @given. */
bool gm_load_came_from(const char *target, const char *given);

/** gm_load_is_hub_name() - whether the argument @given is hf:OWNER/NAME, and not a path. */
bool gm_load_is_hub_name(const char *given);

/**
 * gm_load_with_python() - have the Python package load @given, which it can download and convert.
 * @target: the exact path of the copy, a device, or NULL for the default device
 */
bool gm_load_with_python(const struct gm_load *load, const char *given, const char *target);

/**
 * gm_load_tree() - make @load->target hold what is in @list, in one step.
 * @given: the argument that @list came from
 */
bool gm_load_tree(struct gm_load *load, struct gm_load_list *list, const char *given);

/** gm_load_files() - copy the files of @list that have changed into their folders under @top. */
bool gm_load_files(struct gm_load *load, const struct gm_load_list *list, const char *top);

/** struct gm_load_copy - one file that is being copied. */
struct gm_load_copy {
	struct gm_load *load;
	const struct gm_load_item *item;
	const char *path; /* of the copy */
	int folder; /* a descriptor of the directory that contains @path */
	mode_t mode; /* to create it with */
	unsigned int thread; /* 0 is the main thread; only it may copy large files */
};

/**
 * gm_load_upload() - make the new file with its item's bytes, pinned if the options say so.
 *
 * Return: a descriptor for it, whose close() may still report a failed write; or -1.
 */
int gm_load_upload(const struct gm_load_copy *copy);

/**
 * gm_load_run_workers() - call @work on up to @count threads, numbered from 0, which is the
 * caller's.
 *
 * Return: false if the current source has failed, or a signal arrived.
 */
bool gm_load_run_workers(unsigned int count, void (*work)(void *context, unsigned int thread),
			 void *context);

/** gm_load_upload_end() - free the pinned buffers. */
void gm_load_upload_end(struct gm_load *load);

#endif
