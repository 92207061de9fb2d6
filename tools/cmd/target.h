/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What a command's argument names, and the daemon's figures for it. A function that returns bool
 * has reported its failure.
 */
#ifndef GM_TOOLS_CMD_TARGET_H
#define GM_TOOLS_CMD_TARGET_H

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>

#include "include/gpumem.h"

/**
 * struct gm_target - a whole mount, a device, a directory or a file.
 * @path: absolute, with links resolved. It need not exist: a deleted file may still be held.
 * @within: the end of @path, after "devN/"; empty for a device or the mount
 * @first: the devices that it covers, up to @end
 */
struct gm_target {
	struct gpumem *mount;
	char *path;
	const char *within;
	unsigned int first, end;
};

/**
 * gm_target_open() - @argument is a path, or NULL for the default mount. Within that mount, devN,
 * devN/PATH, N and a GPU's UUID will do too.
 */
bool gm_target_open(struct gm_target *target, const char *argument);
void gm_target_close(struct gm_target *target);

/** gm_target_expand() - @argument, or the path that it is short for. The caller frees it. */
char *gm_target_expand(const char *argument);

/** gm_target_covers() - whether a file, by its path within its device, is the target or in it. */
bool gm_target_covers(const struct gm_target *target, unsigned int device, const char *path);

/** gm_target_is_device() - whether it is one devN. */
bool gm_target_is_device(const struct gm_target *target);

/**
 * gm_targets_visit() - call @visit for each of the NULL-ended @arguments, or for the default mount
 * if there is none. One failure does not stop the rest.
 */
bool gm_targets_visit(char **arguments, bool (*visit)(struct gm_target *target, void *context),
		      void *context);

/** gm_target_fail() - report errno for @path, with the remedy for a dead mount. Return: false. */
bool gm_target_fail(const char *path);

/**
 * gm_target_read() - call @take for each line of the file sys/dev@device/@name. The line is @take's
 * to change, until it returns.
 */
bool gm_target_read(const struct gm_target *target, unsigned int device, const char *name,
		    void (*take)(char *line, void *context), void *context);

/** gm_target_ioctl() - one call on a control descriptor of its own. Return: 0 or -errno. */
int gm_target_ioctl(const struct gm_target *target, unsigned long request, void *argument);

/** gm_target_is_program() - whether it is a process's directory. It reports nothing. */
bool gm_target_is_program(const struct gm_target *target);

/** gm_target_shares_pids() - whether its daemon numbers processes as we do. */
bool gm_target_shares_pids(const struct gm_target *target);

/** gm_is_foreign_namespace() - whether gpumem_ioc_info.pid_namespace is known not to be ours. */
bool gm_is_foreign_namespace(uint64_t pid_namespace);

/** struct gm_usage - a device's figures, under their names in sys/devN. */
struct gm_usage {
	unsigned int index;
	char device[16], name[128], uuid[48], status[16];
	uint64_t limit_bytes, device_bytes, used_bytes, pinned_bytes, swapped_bytes, deleted_bytes;
	uint64_t spare_bytes, staging_bytes, swap_limit_bytes, reserved_bytes, files, waiters;
	uint64_t leased_bytes, overdue_bytes;
	uint64_t swap_in_bytes, swap_out_bytes, compacted_bytes;
	uint64_t total_bytes, free_bytes, other_bytes; /* of the whole GPU */
	uint64_t held_bytes; /* the same as pinned_bytes, which counts attached memory too */
	uint64_t available_bytes; /* as df shows it */
};

bool gm_usage_read(const struct gm_target *target, unsigned int device, struct gm_usage *usage);

/**
 * gm_driver_adopt() - prepare to use the same driver as the daemon: put its library's name in
 * @path, and its settings in the environment. Emulated GPUs are defined by those settings.
 *
 * Return: false, with the cause in gpumem_error(), if the mount does not say.
 */
bool gm_driver_adopt(struct gpumem *mount, char path[PATH_MAX]);

#endif
