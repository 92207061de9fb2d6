// SPDX-License-Identifier: Apache-2.0
/*
 * A change is parsed into a copy of the options, checked as a whole, and only then applied. Sizes
 * may be percentages, so they are worked out as they are written, and from then on only the core
 * knows them. The other options stay in gm_fs.settings.
 *
 * To make another option live, mark it so in the table of options.c. Then read it with
 * gm_settings_get(), or hand it to the core in apply().
 */
#include "fs/daemon/settings.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "common/size.h"
#include "core/lease.h"
#include "fs/daemon/devices.h"
#include "fs/daemon/log.h"
#include "fs/daemon/swap.h"

static const char *const limit_names[] = {
	[GM_USER_SIZE] = "user_size", [GM_USER_HOLD] = "user_hold"
};

#define MAX_CHANGES (32u << 10)

/**
 * struct gm_changes - the options that have been changed since the mount, for the journal. The core
 * keeps the limits of single users itself.
 * @text: a line for each
 * @restored: the options as mounted, with the changes up to the restart; they point into @words
 */
struct gm_changes {
	gm_slot slot;
	char text[MAX_CHANGES], words[MAX_CHANGES], asked[MAX_CHANGES];
	struct gm_options restored;
};

static int restore_changes(void *context, struct gm_record record)
{
	const char *text = gm_record_text(record, 0);
	struct gm_changes *changes = context;

	if (!text || record.size > MAX_CHANGES)
		return -EUCLEAN;
	changes->slot = record.slot;
	stpcpy(changes->text, text);
	stpcpy(changes->words, text);
	if (*text && gm_options_change(&changes->restored, changes->words))
		return gm_fail(-EINVAL, "sys/options: %s", changes->restored.error);
	return 0;
}

int gm_settings_restore(struct gm_fs *fs)
{
	const char *asked = fs->supervision.live_changes;
	int err;

	if (!fs->supervision.journal)
		return 0;
	fs->changes = calloc(1, sizeof(*fs->changes));
	if (!fs->changes)
		return gm_fail(-ENOMEM, "cannot start: %s", strerror(ENOMEM));
	fs->changes->restored = *fs->options;
	if (fs->restored)
		fs->changes->restored.user_count = 0;
	fs->options = &fs->changes->restored;
	err = gm_records_each(fs->supervision.journal, GM_RECORD_OPTIONS, restore_changes,
			      fs->changes);
	if (err || !asked)
		return err;
	/* What this restart asks for wins, and is checked while it can still be refused. */
	snprintf(fs->changes->asked, MAX_CHANGES, "%s", asked);
	if (gm_options_change(&fs->changes->restored, fs->changes->asked))
		return gm_fail(-EINVAL, "%s", fs->changes->restored.error);
	return 0;
}

/* Replace the line for the option that the first @size bytes of @word set. */
static void note_change(char *text, const char *word, size_t size)
{
	size_t name = strcspn(word, "="), used;

	if (memchr(word, '.', name))
		return;
	for (char *line = text; *line;) {
		char *end = strchrnul(line, '\n'), *next = end + !!*end;

		if (strncmp(line, word, name + 1) != 0)
			line = next;
		else
			memmove(line, next, strlen(next) + 1);
	}
	used = strlen(text);
	used -= used && text[used - 1] == '\n';
	snprintf(text + used, MAX_CHANGES - used, "%s%.*s", used ? "\n" : "", (int)size, word);
}

static int save_changes(struct gm_fs *fs, const char *text)
{
	struct gm_journal *journal = fs->supervision.journal;
	struct gm_changes *changes = fs->changes;
	size_t size;
	int err;

	if (!changes)
		return 0;
	for (; *text; text += size + !!text[size]) {
		size = strcspn(text, ",\n");
		if (size)
			note_change(changes->text, text, size);
	}
	size = strlen(changes->text) + 1;
	gm_journal_begin(journal);
	err = gm_journal_fit(journal, size, &changes->slot);
	if (!err)
		gm_journal_put(journal, changes->slot, GM_RECORD_OPTIONS, changes->text, size, NULL,
			       0);
	gm_journal_commit(journal);
	return err;
}

struct gm_options gm_settings_get(struct gm_fs *fs)
{
	struct gm_options options;

	gm_mutex_lock(&fs->settings_lock);
	options = fs->settings;
	gm_mutex_unlock(&fs->settings_lock);
	return options;
}

/* Changing */

/* @text has been checked. A percentage is of @whole. */
static uint64_t bytes_of(const char *text, uint64_t whole)
{
	uint64_t bytes = !strcmp(text, "default") ? GM_LIMIT_DEFAULT : GM_LIMIT_NONE;

	gm_size_parse(text, whole, &bytes);
	return bytes;
}

static int check(const struct gm_fs *fs, const struct gm_options *options)
{
	int err = 0;

	for (unsigned int i = 0; i < options->user_count; i++)
		if (gm_fs_is_admin(fs, options->users[i].uid))
			return gm_fail(-EINVAL, "%s.%u: root and the mounting user have no limits",
				       limit_names[options->users[i].kind], options->users[i].uid);
	for (unsigned int i = 0; !err && options->headroom && i < fs->device_count; i++) {
		const struct gm_gpu_info *gpu = fs->devices[i].gpu;

		err = gm_devices_check_headroom(gpu, bytes_of(options->headroom, gpu->memory));
	}
	return err;
}

static int set_user_limit(struct gm_fs *fs, struct gm_user_option option)
{
	int err = 0;

	for (unsigned int i = 0; !err && option.value && i < fs->device_count; i++)
		err = gm_device_set_user_limit(fs->devices[i].core, option.uid, option.kind,
					       bytes_of(option.value, fs->devices[i].config.limit));
	return err;
}

static int apply(struct gm_fs *fs, const struct gm_options *options)
{
	int err = 0;

	for (unsigned int i = 0; !err && i < options->user_count; i++)
		err = set_user_limit(fs, options->users[i]);
	if (err)
		return err;
	set_user_limit(fs,
		       (struct gm_user_option){ GM_EVERY_USER, GM_USER_SIZE, options->user_size });
	set_user_limit(fs,
		       (struct gm_user_option){ GM_EVERY_USER, GM_USER_HOLD, options->user_hold });
	gm_core_set_times(fs->core, options->wait_ms, options->linger_ms);
	gm_core_set_lease_times(fs->core, options->recall_ms, options->turn_ms);
	gm_core_set_policy(fs->core, options->policy);

	gm_mutex_lock(&fs->settings_lock);
	fs->settings = *options;
	gm_options_drop_sizes(&fs->settings); /* their text does not last */
	gm_mutex_unlock(&fs->settings_lock);
	return 0;
}

int gm_settings_start(struct gm_fs *fs)
{
	int err;

	gm_mutex_init(&fs->settings_lock, GM_RANK_SETTINGS);
	gm_mutex_init(&fs->changing_lock, GM_RANK_CHANGING);
	err = check(fs, fs->options);
	if (err)
		return err;
	err = apply(fs, fs->options);
	return err ? gm_fail(err, "cannot start: %s", strerror(-err)) : 0;
}

static int change_swap(struct gm_op *op, struct gm_fs *fs, const struct gm_options *options)
{
	struct gm_stats stats;

	if (!options->swap && !options->swap_warm)
		return 0;
	gm_device_stats(fs->devices[0].core, &stats);
	return gm_swap_sizes(options, &stats.swap_limit_bytes, &stats.swap_warm_bytes) ?:
		       gm_core_set_swap(op, fs->core, stats.swap_limit_bytes,
					stats.swap_warm_bytes);
}

static int change(struct gm_op *op, struct gm_fs *fs, char *text)
{
	struct gm_options options = gm_settings_get(fs);
	int err;

	if (gm_options_change(&options, text))
		return gm_fail(-EINVAL, "sys/options: %s", options.error);
	err = check(fs, &options) ?: change_swap(op, fs, &options) ?: apply(fs, &options);
	for (unsigned int i = 0; !err && options.headroom && i < fs->device_count; i++)
		gm_device_set_headroom(op, fs->devices[i].core,
				       bytes_of(options.headroom, fs->devices[i].gpu->memory));
	return err;
}

int gm_settings_change(struct gm_op *op, struct gm_fs *fs, const char *text)
{
	char *copy = strdup(text);
	int err;

	if (!copy)
		return -ENOMEM;
	gm_mutex_lock(&fs->changing_lock);
	err = change(op, fs, copy) ?: save_changes(fs, text);
	if (!err)
		gm_log(LOG_NOTICE, "sys/options: set %s", text);
	gm_mutex_unlock(&fs->changing_lock);
	free(copy);
	return err;
}

/* Printing */

/** struct figure - a value that each device has: a user's limit, or else a member of gm_stats. */
struct figure {
	size_t offset;
	uid_t uid; /* 0 for a member of gm_stats */
	enum gm_user_limit kind;
};

static uint64_t figure_of(struct gm_device *device, struct figure figure)
{
	struct gm_user_stats user;
	struct gm_stats stats;
	uint64_t value;

	if (figure.uid) {
		gm_device_user(device, figure.uid, &user);
		return user.limits[figure.kind];
	}
	gm_device_stats(device, &stats);
	memcpy(&value, (const char *)&stats + figure.offset, sizeof(value));
	return value;
}

/* Print one value if all devices agree, and otherwise each device's, with ':' between. */
static void print_figure(const struct gm_fs *fs, struct figure figure, FILE *out)
{
	uint64_t first = figure_of(fs->devices[0].core, figure);
	unsigned int count = 1;

	for (unsigned int i = 1; i < fs->device_count; i++)
		if (figure_of(fs->devices[i].core, figure) != first)
			count = fs->device_count;
	for (unsigned int i = 0; i < count; i++) {
		uint64_t value = figure_of(fs->devices[i].core, figure);

		fputs(i ? ":" : "", out);
		if (value == GM_LIMIT_NONE)
			fputs("none", out);
		else
			fprintf(out, "%" PRIu64, value);
	}
}

static void print_gpus(const struct gm_fs *fs, FILE *out)
{
	for (unsigned int i = 0; i < fs->device_count; i++)
		if (gm_devices_first(fs, fs->devices[i].gpu->ordinal) == i)
			fprintf(out, "%s%u", i ? ":" : "", fs->devices[i].gpu->ordinal);
}

static bool resolve(void *context, const char *name, FILE *out)
{
	static const struct {
		const char *name;
		struct figure figure;
	} sizes[] = {
		{ "size", { .offset = offsetof(struct gm_stats, limit_bytes) } },
		{ "headroom", { .offset = offsetof(struct gm_stats, headroom_bytes) } },
		{ "swap", { .offset = offsetof(struct gm_stats, swap_limit_bytes) } },
		{ "swap_warm", { .offset = offsetof(struct gm_stats, swap_warm_bytes) } },
		{ "user_size", { .uid = GM_EVERY_USER, .kind = GM_USER_SIZE } },
		{ "user_hold", { .uid = GM_EVERY_USER, .kind = GM_USER_HOLD } },
	};
	const struct gm_fs *fs = context;

	for (size_t i = 0; i < sizeof(sizes) / sizeof(sizes[0]); i++) {
		if (!strcmp(name, sizes[i].name)) {
			print_figure(fs, sizes[i].figure, out);
			return true;
		}
	}
	if (!strcmp(name, "devices"))
		print_gpus(fs, out);
	else if (!strcmp(name, "min_sms"))
		fprintf(out, "%u", gm_devices_min_sms(fs));
	else
		return false;
	return true;
}

void gm_settings_print(struct gm_fs *fs, FILE *out)
{
	struct gm_options options = gm_settings_get(fs);
	struct gm_user_stats user;

	if (!strcmp(options.driver, "auto"))
		options.driver = gm_cuda_describe(fs->cuda)->kind;
	options.socket = fs->socket;
	options.chardev = fs->chardev;
	if (options.supervise)
		options.private_socket = fs->supervision.private_socket;
	options.threads = fs->threads;
	gm_options_print(&options, resolve, fs, out);

	for (uint64_t from = 0; gm_device_next_user(fs->devices[0].core, from, &user);
	     from = (uint64_t)user.uid + 1) {
		for (enum gm_user_limit kind = 0; kind < GM_USER_LIMITS; kind++) {
			if (!user.has_own_limit[kind])
				continue;
			fprintf(out, "%s.%u ", limit_names[kind], user.uid);
			print_figure(fs, (struct figure){ .uid = user.uid, .kind = kind }, out);
			fputc('\n', out);
		}
	}
}
