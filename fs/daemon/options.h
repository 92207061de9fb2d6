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
#define GM_MAX_USER_OPTIONS 64 /* in one command line, or in one write to sys/options */

/** struct gm_user_option - user_size.UID=@value or user_hold.UID=@value. */
struct gm_user_option {
	uid_t uid;
	enum gm_user_limit kind;
	const char *value; /* a size, "none" or "default" */
};

enum gm_delete_mode {
	GM_DELETE_KEEP,
	GM_DELETE_KILL,
};

/** struct gm_options - what was asked for. Text is NULL, and a count 0, where it was not given. */
struct gm_options {
	const char *source, *mountpoint;
	bool foreground, help, version;

	const char *driver, *devices, *swap_dir, *chardev, *socket, *emu_costs;
	const char *private_socket;
	bool supervise, takeover;
	unsigned int max_crashes;
	/* Sizes stay text, since a percentage has no value until the hardware is known. */
	const char *size, *user_size, *user_hold, *headroom, *split, *swap, *swap_warm;
	uint64_t wait_ms, linger_ms, recall_ms, turn_ms, emu_memory;
	enum gm_policy policy;
	enum gm_delete_mode delete_mode;
	unsigned int min_sms; /* GM_AUTO_SMS if not given */
	unsigned int copy_streams, threads, emu_devices, nr_inodes, max_open, max_read;
	bool share_readers, sync_copies, emu_strict, noatime, allow_root;

	struct gm_user_option users[GM_MAX_USER_OPTIONS];
	unsigned int user_count;

	const char *fuse[GM_MAX_FUSE_OPTIONS]; /* to be handed to libfuse */
	unsigned int fuse_count;

	char *storage; /* every word that followed -o, each with its NUL, up to @storage_end */
	const char *storage_end;
	char error[768];
};

#define GM_AUTO_SMS UINT32_MAX

/**
 * gm_options_parse() - read a command line. Call gm_options_free() whatever it returns.
 *
 * Return: 0, or -EINVAL or -ENOMEM with the cause in @options->error.
 */
int gm_options_parse(struct gm_options *options, int argc, const char *const *argv);
void gm_options_free(struct gm_options *options);

/**
 * gm_options_change() - read a write to sys/options: name=value, or several with commas or newlines
 * between. @options then points into @text, which is changed.
 *
 * Return: 0, or -EINVAL with the cause in @options->error.
 */
int gm_options_change(struct gm_options *options, char *text);

enum gm_word_kind {
	GM_WORD_IGNORED,
	GM_WORD_LIVE, /* sys/options can change it */
	GM_WORD_RESTART, /* a restart can */
	GM_WORD_FIXED, /* only a new mount can */
};

/** gm_options_kind() - that of a word which has been parsed. */
enum gm_word_kind gm_options_kind(const char *word);

/** gm_options_agree() - whether @word, which made @asked, asks for what @options already have. */
bool gm_options_agree(const struct gm_options *options, const struct gm_options *asked,
		      const char *word);

/** gm_options_drop_sizes() - unset the sizes that sys/options can change, and empty @users. */
void gm_options_drop_sizes(struct gm_options *options);

/* Print the value in force of an option that depends on the hardware, or return false. */
typedef bool gm_resolve_fn(void *context, const char *name, FILE *out);

/** gm_options_print() - print a line of "name value" for every option. */
void gm_options_print(const struct gm_options *options, gm_resolve_fn *resolve, void *context,
		      FILE *out);

void gm_options_help(FILE *out);

/** gm_options_threads() - threads=, or its default on this machine. */
unsigned int gm_options_threads(const struct gm_options *options);

/**
 * gm_options_field() - take the next entry off the value of devices= or split=.
 * @field: left empty if the entry is too long
 *
 * Return: the ':' or '/' that ended it, or 0 if it was the last.
 */
char gm_options_field(const char **list, char field[GM_MAX_FIELD]);

#endif
