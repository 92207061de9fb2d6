/* SPDX-License-Identifier: Apache-2.0 */
/* The command line. Parsing needs only libc, keeps no state, and neither prints nor exits. */
#ifndef GM_FS_DAEMON_OPTIONS_H
#define GM_FS_DAEMON_OPTIONS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "core/core.h"

#define GM_MAX_FUSE_OPTIONS 64
#define GM_MAX_FIELD 64 /* of one entry in devices= or split=, with its NUL */

/** struct gm_options - what was asked for. Text is NULL, and a count 0, where it was not given. */
struct gm_options {
	const char *source, *mountpoint;
	bool foreground, help, version;

	const char *driver, *devices, *swap_dir, *chardev, *socket, *emu_costs;
	/* Sizes stay text, since a percentage has no value until the hardware is known. */
	const char *size, *user_size, *headroom, *split, *swap, *swap_warm;
	uint64_t wait_ms, linger_ms, emu_memory;
	enum gm_policy policy;
	unsigned int min_sms; /* GM_AUTO_SMS if not given */
	unsigned int copy_streams, threads, emu_devices, nr_inodes, max_open, max_read;
	bool share_readers, sync_copies, emu_strict, noatime, allow_root;

	const char *fuse[GM_MAX_FUSE_OPTIONS]; /* to be handed to libfuse */
	unsigned int fuse_count;

	char *storage;
	char error[640];
};

#define GM_AUTO_SMS UINT32_MAX

/**
 * gm_options_parse() - read a command line. Call gm_options_free() whatever it returns.
 *
 * Return: 0, or -EINVAL or -ENOMEM with the cause in @options->error.
 */
int gm_options_parse(struct gm_options *options, int argc, const char *const *argv);
void gm_options_free(struct gm_options *options);

void gm_options_help(FILE *out);

/**
 * gm_options_field() - take the next entry off the value of devices= or split=.
 * @field: left empty if the entry is too long
 *
 * Return: the ':' or '/' that ended it, or 0 if it was the last.
 */
char gm_options_field(const char **list, char field[GM_MAX_FIELD]);

#endif
