// SPDX-License-Identifier: Apache-2.0
/* gpumem load: the command line, and what is printed. */
#include "tools/load/load.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/clock.h"
#include "common/size.h"
#include "tools/cmd/commands.h"
#include "tools/cmd/target.h"
#include "tools/ui/text.h"

#define DEFAULT_JOBS 8
#define REDRAW_SECONDS 0.1

static const char help[] =
	"Usage: gpumem load [OPTION]... SOURCE... DEST\n"
	"Copy files and folders into GPU memory, faster than cp. Each gets its name only once\n"
	"it is whole. Links are followed, and what has not changed since the last load is skipped.\n"
	"\n"
	"      --pin        pin what is loaded, or fail if it does not fit\n"
	"      --share      let anyone who can read the files attach them\n"
	"      --force      load even what seems unchanged\n"
	"      --delete     remove from a folder all that its source lacks, whoever put it there\n"
	"  -T, --no-target-directory\n"
	"                   DEST is the name of the copy, even if it is a folder already\n"
	"  -j, --jobs N     read with up to N threads, from 1 to 32 (default 8)\n"
	"  -q, --quiet      print only errors\n"
	"\n"
	"Examples:\n"
	"  gpumem load --pin ~/models/gpt2 /gpumem/dev0/\n"
	"  gpumem load ~/.cache/huggingface/hub/models--openai-community--gpt2 /gpumem/dev0/\n"
	"  gpumem load -T checkpoints/step-9000 /gpumem/dev0/policy\n";

atomic_int gm_load_signal;
atomic_bool gm_load_failed;

bool gm_load_fail(const char *path, const char *format, ...)
{
	char message[2 * PATH_MAX];
	va_list args;

	if (atomic_exchange(&gm_load_failed, true))
		return false;
	va_start(args, format);
	vsnprintf(message, sizeof(message), format, args);
	va_end(args);
	return gm_warn("%s: %s", path, message);
}

/* libgpumem's message without its leading path, which may be that of our temporary copy. */
static const char *cause_of(const char *message, const char *path)
{
	char *ending = gm_format("/%s: ", basename(path));
	const char *mark = strstr(message, ending) ? ending : ": ", *found = strstr(message, mark);
	size_t skipped = found ? (size_t)(found - message) + strlen(mark) : 0;

	free(ending);
	return message + skipped;
}

bool gm_load_check(int err, const char *path)
{
	return err >= 0 ||
	       (!gm_load_signal && gm_load_fail(path, "%s", cause_of(gpumem_error(), path)));
}

bool gm_load_join(char path[PATH_MAX], const char *a, const char *b)
{
	return snprintf(path, PATH_MAX, "%s%s", a, b) < PATH_MAX ||
	       gm_load_fail(a, "%s", strerror(ENAMETOOLONG));
}

static struct gm_size_text rate(const struct gm_load *load)
{
	return gm_size_format((uint64_t)((double)load->done_bytes / (gm_now() - load->began)));
}

void gm_load_progress(struct gm_load *load)
{
	uint64_t done = load->done_bytes;
	char *line;

	if (load->quiet || gm_now() - load->drawn < REDRAW_SECONDS)
		return;
	load->drawn = gm_now();
	line = gm_format("%s: %.0f%%, %s of %s, %s/s", load->target,
			 100.0 * (double)done / (double)load->total_bytes,
			 gm_size_format(done).text, gm_size_format(load->total_bytes).text,
			 rate(load).text);
	gm_text_status(line);
	free(line);
}

static void summarize(const struct gm_load *load, const struct gm_load_list *list)
{
	size_t loaded = 0, unchanged = 0;

	for (size_t i = 0; i < list->count; i++) {
		if (S_ISREG(list->items[i].stat.st_mode))
			++*(list->items[i].unchanged ? &unchanged : &loaded);
	}
	gm_text_put(load->target, stdout);
	printf(": %zu loaded", loaded);
	if (loaded)
		printf(" (%s at %s/s)", gm_size_format(load->done_bytes).text, rate(load).text);
	printf(", %zu unchanged\n", unchanged);
	fflush(stdout);
}

static bool is_directory(const char *path)
{
	struct stat found;

	return !stat(path, &found) && S_ISDIR(found.st_mode);
}

static bool load_source(struct gm_load *load, const char *given, const char *source,
			const char *target)
{
	int device = gpumem_device_of_path(load->mount, target);
	struct gm_load_list list;
	char real[PATH_MAX];
	bool ok;

	if (!gm_load_check(device, target))
		return false;
	load->device = (unsigned int)device;
	/* It is the folder that gets replaced, not a link to it or its "." entry. */
	load->target = is_directory(target) && realpath(target, real) ? real : target;
	load->total_bytes = 0;
	load->done_bytes = 0;
	load->began = load->drawn = gm_now();
	ok = gm_load_list(source, &list) && gm_load_tree(load, &list, given);
	gm_text_status(NULL);
	if (ok && !load->quiet)
		summarize(load, &list);
	gm_load_list_free(&list);
	load->target = NULL;
	return ok;
}

static bool load_into(struct gm_load *load, char **sources, int count, const char *folder)
{
	char(*names)[NAME_MAX + 1] = gm_need(calloc((size_t)count, sizeof(*names)));
	char source[PATH_MAX], prefix[PATH_MAX], target[PATH_MAX];
	int loaded = 0;

	for (int i = 0; i < count && !gm_load_signal; i++) {
		char *name = names[loaded];
		int twin = 0;

		gm_load_failed = false;
		if (!gm_load_resolve(sources[i], source, name) ||
		    !gm_load_join(prefix, folder, "/") || !gm_load_join(target, prefix, name))
			continue;
		while (strcmp(names[twin], name) != 0)
			twin++;
		if (twin < loaded)
			gm_load_fail(sources[i],
				     "would replace an earlier source of the same name");
		else
			loaded += load_source(load, sources[i], source, target);
	}
	free(names);
	return loaded == count;
}

/* Names copies as cp does, except that reloading a folder updates it where cp would nest it. */
static bool load_all(struct gm_load *load, char **sources, int count, char *dest, bool exact)
{
	char source[PATH_MAX], name[NAME_MAX + 1];
	bool slash = false;

	for (size_t end = strlen(dest); end > 1 && dest[end - 1] == '/'; end--) {
		dest[end - 1] = '\0';
		slash = true;
	}
	if (!exact && is_directory(dest) && (count > 1 || !gm_load_came_from(dest, sources[0])))
		return load_into(load, sources, count, dest);
	if (count > 1 || (slash && !is_directory(sources[0])))
		return gm_load_fail(dest, "is not a folder; make it first");
	return gm_load_resolve(sources[0], source, name) &&
	       load_source(load, sources[0], source, dest);
}

static void on_signal(int number)
{
	gm_load_signal = number;
}

/* A second signal kills the process at once. The daemon then deletes the partial copy. */
static void catch_signals(void)
{
	static const int signals[] = { SIGINT, SIGTERM, SIGHUP };
	const struct sigaction action = { .sa_handler = on_signal, .sa_flags = SA_RESETHAND };

	for (size_t i = 0; i < sizeof(signals) / sizeof(*signals); i++) {
		struct sigaction old;

		if (!sigaction(signals[i], NULL, &old) && old.sa_handler != SIG_IGN)
			sigaction(signals[i], &action, NULL);
	}
}

/* Return: whether DEST is the exact name of the copy. */
static bool parse(int argc, char **argv, struct gm_load *load)
{
	static const struct option options[] = {
		{ "pin", no_argument, NULL, 'p' },
		{ "share", no_argument, NULL, 's' },
		{ "force", no_argument, NULL, 'f' },
		{ "delete", no_argument, NULL, 'd' },
		{ "no-target-directory", no_argument, NULL, 'T' },
		{ "jobs", required_argument, NULL, 'j' },
		{ "quiet", no_argument, NULL, 'q' },
		GM_LAST_OPTIONS,
	};
	static const struct gm_syntax syntax = { .letters = "Tj:q",
						 .options = options,
						 .help = help };
	uint64_t jobs = DEFAULT_JOBS;
	bool exact = false;
	int option;

	while ((option = gm_next_option(argc, argv, &syntax))) {
		load->pin |= option == 'p';
		load->share |= option == 's';
		load->force |= option == 'f';
		load->delete |= option == 'd';
		load->quiet |= option == 'q';
		exact |= option == 'T';
		if (option == 'j' &&
		    (gm_count_parse(optarg, &jobs) || !jobs || jobs > GM_LOAD_MAX_JOBS))
			gm_usage_error("--jobs takes a number from 1 to %d", GM_LOAD_MAX_JOBS);
	}
	load->jobs = (unsigned int)jobs;
	if (argc - optind < 2)
		gm_usage_error("load needs a source and a destination");
	if (exact && argc - optind > 2)
		gm_usage_error("-T takes one source");
	return exact;
}

int gm_command_load(int argc, char **argv)
{
	struct gm_load load = { .umask = umask(0) };
	bool exact, ok;
	char *dest;

	umask(load.umask);
	exact = parse(argc, argv, &load);
	dest = gm_target_expand(argv[argc - 1]);
	ok = gm_load_check(gpumem_open(dest, &load.mount), dest);
	if (ok) {
		catch_signals();
		ok = load_all(&load, argv + optind, argc - optind - 1, dest, exact);
		gm_load_upload_end(&load);
		gpumem_close(load.mount);
	}
	free(dest);
	if (gm_load_signal)
		raise(gm_load_signal);
	return gm_exit_status(ok);
}
