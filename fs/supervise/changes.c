// SPDX-License-Identifier: Apache-2.0
#include "fs/supervise/changes.h"

#include <errno.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/daemon/log.h"
#include "include/supervisor.h"

#define FOR_EACH_WORD(word, options, from) \
	for (const char *word = (from); word < (options)->storage_end; word += strlen(word) + 1)

static void put(const char *text, FILE *out)
{
	for (; *text; text++) {
		if (strchr(",\\\"", *text))
			fputc('\\', out);
		fputc(*text, out);
	}
}

/* Return: 0, or an error after freeing *@list. */
static int finish(FILE *out, char **list)
{
	int err = !out || fclose(out) ? -ENOMEM : 0;

	if (!err && strlen(*list) > GM_SV_TEXT_MAX - 1)
		err = -E2BIG;
	if (!err)
		return 0;
	free(*list);
	*list = NULL;
	if (err == -E2BIG)
		return gm_fail(err, "a supervised mount's options must be under %d bytes in all",
			       GM_SV_TEXT_MAX);
	return gm_fail(err, "cannot start: %s", strerror(-err));
}

static bool is_relative_path(const char *word)
{
	if (!fnmatch("*=/*", word, 0) && strchr(word, '=')[1] == '/')
		return false;
	return !fnmatch("driver=*/*", word, 0) || !fnmatch("swap_dir=*", word, 0) ||
	       !fnmatch("socket=*", word, 0) || !fnmatch("private_socket=*", word, 0) ||
	       (!fnmatch("emu_costs=*", word, 0) && strcmp(word, "emu_costs=h100") != 0);
}

static void put_resolved(const char *word, FILE *out)
{
	char here[PATH_MAX];

	if (is_relative_path(word) && getcwd(here, sizeof(here))) {
		const char *value = strchr(word, '=') + 1;

		fwrite(word, 1, (size_t)(value - word), out);
		put(here, out);
		fputc('/', out);
		word = value;
	}
	put(word, out);
}

char *gm_changes_list(const struct gm_options *options, bool is_takeover)
{
	char *list = NULL;
	size_t size;
	FILE *out = open_memstream(&list, &size);

	if (out) {
		fputs("supervise", out);
		FOR_EACH_WORD(word, options, options->storage)
		{
			if (is_takeover && !fnmatch("private_socket=*", word, 0))
				continue;
			fputc(',', out);
			put_resolved(word, out);
		}
		/* What the command line can say without -o */
		if (options->threads)
			fprintf(out, ",threads=%u", options->threads);
		for (unsigned int i = 0; i < options->fuse_count; i++)
			if (!strcmp(options->fuse[i], "debug"))
				fputs(",debug", out);
		if (!is_takeover) {
			fputs(",fsname=", out);
			put(options->source, out);
		}
	}
	finish(out, &list);
	return list;
}

static int parse(struct gm_options *options, const char *list, const char *mountpoint)
{
	const char *argv[] = { PACKAGE, "-o", "supervise", "-o", list, "--", mountpoint };
	int err = gm_options_parse(options, sizeof(argv) / sizeof(*argv), argv);

	return err ? gm_fail(err, "%s", options->error) : 0;
}

/* Whether a word of @options, from @from on, sets the same option as @word. */
static bool is_overridden(const char *word, const struct gm_options *options, const char *from)
{
	size_t length = strcspn(word, "=");

	FOR_EACH_WORD(other, options, from)
	if (strcspn(other, "=") == length && !strncmp(word, other, length))
		return true;
	return false;
}

static void put_words(const struct gm_options *options, const struct gm_options *later, FILE *out)
{
	FOR_EACH_WORD(word, options, options->storage)
	{
		if (gm_options_kind(word) == GM_WORD_IGNORED ||
		    is_overridden(word, options, word + strlen(word) + 1) ||
		    (later && is_overridden(word, later, later->storage)))
			continue;
		put(word, out);
		fputc(',', out);
	}
}

/* A live option's value has been parsed, and so has nothing that needs a backslash. */
static int sort_changes(struct gm_merged *merged, const struct gm_options *before,
			const struct gm_options *asked)
{
	size_t size;
	FILE *out;

	FOR_EACH_WORD(word, asked, asked->storage)
	if (gm_options_kind(word) == GM_WORD_FIXED && !gm_options_agree(before, asked, word))
		return gm_fail(-EINVAL, "%.200s: only a new mount can change %.*s", word,
			       (int)strcspn(word, "="), word);
	merged->resizes = asked->size;
	out = open_memstream(&merged->live, &size);
	FOR_EACH_WORD(word, asked, asked->storage)
	if (out && gm_options_kind(word) == GM_WORD_LIVE)
		fprintf(out, "%s%s", ftell(out) ? "," : "", word);
	if (finish(out, &merged->live))
		return -ENOMEM;
	if (!size) {
		free(merged->live);
		merged->live = NULL;
	}
	return 0;
}

int gm_changes_merge(struct gm_merged *merged, const char *before, const char *changes,
		     const char *mountpoint)
{
	struct gm_options old = { 0 }, asked = { 0 };
	int err = parse(&old, before ?: "", mountpoint) ?: parse(&asked, changes, mountpoint);
	size_t size;
	FILE *out;

	*merged = (struct gm_merged){ 0 };
	if (!err && before)
		err = sort_changes(merged, &old, &asked);
	if (!err) {
		out = open_memstream(&merged->list, &size);
		if (out) {
			put_words(&old, &asked, out);
			put_words(&asked, NULL, out);
		}
		err = finish(out, &merged->list) ?:
						   parse(&merged->options, merged->list, mountpoint);
	}
	gm_options_free(&old);
	gm_options_free(&asked);
	return err;
}

void gm_changes_free(struct gm_merged *merged)
{
	gm_options_free(&merged->options);
	free(merged->list);
	free(merged->live);
}
