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
	"       gpumem load [OPTION]... hf:OWNER/NAME [DEST]\n"
	"Copy files and folders into GPU memory, faster than cp. Each gets its name only once\n"
	"it is whole. Links are followed, and what has not changed since the last load is skipped.\n"
	"hf:OWNER/NAME is a model on the Hugging Face Hub; DEST defaults to dev0/models/OWNER/NAME.\n"
	"\n"
	"      --pin        pin what is loaded, or fail if it does not fit\n"
	"      --share      let anyone who can read the files attach them\n"
	"      --force      load even what seems unchanged\n"
	"      --delete     remove from a folder all that its source lacks, whoever put it there\n"
	"      --include PATTERN\n"
	"                   of a folder, load only the files that match a PATTERN\n"
	"      --exclude PATTERN\n"
	"                   leave out the files that match, even if they are included\n"
	"      --dtype TYPE convert floating-point weights, to float16 or bfloat16 for example\n"
	"  -T, --no-target-directory\n"
	"                   DEST is the name of the copy, even if it is a folder already\n"
	"  -j, --jobs N     read with up to N threads, from 1 to 32 (default 8)\n"
	"  -q, --quiet      print only errors\n"
	"\n"
	"Examples:\n"
	"  gpumem load --pin ~/models/gpt2 /gpumem/dev0/\n"
	"  gpumem load ~/.cache/huggingface/hub/models--openai-community--gpt2 /gpumem/dev0/\n"
	"  gpumem load -T checkpoints/step-9000 /gpumem/dev0/policy\n"
	"  gpumem load --dtype bfloat16 hf:openai-community/gpt2\n"
	"\n"
	"hf: and --dtype need the Python package gpumem, in $PYTHON or else python3.\n";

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

static void summarize(const struct gm_load *load, const struct gm_load_list *list,
		      const char *given)
{
	size_t loaded = 0, unchanged = 0;
	char real[PATH_MAX];

	for (size_t i = 0; i < list->count; i++) {
		if (S_ISREG(list->items[i].stat.st_mode))
			++*(list->items[i].unchanged ? &unchanged : &loaded);
	}
	gm_text_put(load->target, stdout);
	printf(": %zu loaded", loaded);
	if (loaded)
		printf(" (%s at %s/s)", gm_size_format(load->done_bytes).text, rate(load).text);
	printf(", %zu unchanged", unchanged);
	if (loaded && *load->origin && !(realpath(given, real) && !strcmp(real, load->origin))) {
		fputs("; it replaces a copy of ", stdout);
		gm_text_put(load->origin, stdout);
	}
	putchar('\n');
	fflush(stdout);
}

static bool is_directory(const char *path)
{
	struct stat found;

	return !stat(path, &found) && S_ISDIR(found.st_mode);
}

static bool check_selection(const struct gm_load *load, const struct gm_load_list *list)
{
	const struct gm_load_item *top = &list->items[0];

	if (!load->include.count && !load->exclude.count)
		return true;
	if (!S_ISDIR(top->stat.st_mode))
		return gm_load_fail(top->source,
				    "is a file; --include and --exclude need a folder");
	for (size_t i = 0; i < list->count; i++)
		if (S_ISREG(list->items[i].stat.st_mode))
			return true;
	return gm_load_fail(top->source, "--include and --exclude leave none of its files");
}

static bool needs_python(const struct gm_load *load, const char *given)
{
	return load->dtype || gm_load_is_hub_name(given);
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
	if (needs_python(load, given))
		return gm_load_with_python(load, gm_load_is_hub_name(given) ? given : source,
					   target);
	load->device = (unsigned int)device;
	/* It is the folder that gets replaced, not a link to it or its "." entry. */
	load->target = is_directory(target) && realpath(target, real) ? real : target;
	load->total_bytes = 0;
	load->done_bytes = 0;
	load->began = load->drawn = gm_now();
	*load->origin = '\0';
	if (load->target == real)
		gm_load_origin(real, load->origin);
	ok = gm_load_list(load, source, &list) && check_selection(load, &list) &&
	     gm_load_tree(load, &list, given);
	gm_text_status(NULL);
	if (ok && !load->quiet)
		summarize(load, &list, given);
	gm_load_list_free(&list);
	load->target = NULL;
	return ok;
}

static bool is_device(const struct gm_load *load, const char *folder)
{
	char *parent = gm_format("%s/..", folder);
	bool found = gpumem_device_of_path(load->mount, folder) >= 0 &&
		     gpumem_device_of_path(load->mount, parent) < 0;

	free(parent);
	return found;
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
		/* On a device, the Python package names the copy: models/OWNER/NAME. */
		if (gm_load_is_hub_name(sources[i]) && is_device(load, folder)) {
			*name = '\0';
			loaded += gm_load_with_python(load, sources[i], folder);
			continue;
		}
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
static bool load_all(struct gm_load *load, char **sources, int count, char *dest)
{
	char source[PATH_MAX], name[NAME_MAX + 1];
	bool slash = false;

	for (size_t end = strlen(dest); end > 1 && dest[end - 1] == '/'; end--) {
		dest[end - 1] = '\0';
		slash = true;
	}
	if (!load->exact && is_directory(dest) &&
	    (count > 1 || !gm_load_came_from(dest, sources[0])))
		return load_into(load, sources, count, dest);
	if (count > 1 || (slash && !is_directory(sources[0]) && !gm_load_is_hub_name(sources[0])))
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

static void add_pattern(struct gm_load_patterns *patterns, char *pattern)
{
	if (!*pattern)
		gm_usage_error("--include and --exclude take a pattern, such as '*.json'");
	patterns->list = gm_grow(patterns->list, patterns->count, sizeof(*patterns->list));
	patterns->list[patterns->count++] = pattern;
}

static void parse(int argc, char **argv, struct gm_load *load)
{
	static const struct option options[] = {
		{ "pin", no_argument, NULL, 'p' },
		{ "share", no_argument, NULL, 's' },
		{ "force", no_argument, NULL, 'f' },
		{ "delete", no_argument, NULL, 'd' },
		{ "no-target-directory", no_argument, NULL, 'T' },
		{ "jobs", required_argument, NULL, 'j' },
		{ "quiet", no_argument, NULL, 'q' },
		{ "include", required_argument, NULL, 'i' },
		{ "exclude", required_argument, NULL, 'x' },
		{ "dtype", required_argument, NULL, 't' },
		GM_LAST_OPTIONS,
	};
	static const struct gm_syntax syntax = { .letters = "Tj:q",
						 .options = options,
						 .help = help };
	uint64_t jobs = 0;
	int option;

	while ((option = gm_next_option(argc, argv, &syntax))) {
		load->pin |= option == 'p';
		load->share |= option == 's';
		load->force |= option == 'f';
		load->delete |= option == 'd';
		load->quiet |= option == 'q';
		load->exact |= option == 'T';
		if (option == 't')
			load->dtype = optarg;
		if (option == 'i' || option == 'x')
			add_pattern(option == 'i' ? &load->include : &load->exclude, optarg);
		if (option == 'j' &&
		    (gm_count_parse(optarg, &jobs) || !jobs || jobs > GM_LOAD_MAX_JOBS))
			gm_usage_error("--jobs takes a number from 1 to %d", GM_LOAD_MAX_JOBS);
	}
	load->jobs = jobs ? (unsigned int)jobs : DEFAULT_JOBS;
	if (argc == optind ||
	    (argc - optind == 1 && (load->exact || !gm_load_is_hub_name(argv[optind]))))
		gm_usage_error("load needs a source and a destination");
	if (load->exact && argc - optind > 2)
		gm_usage_error("-T takes one source");
	if (argc - optind > 1 && gm_load_is_hub_name(argv[argc - 1]))
		gm_usage_error(
			"the last of several arguments is the destination, which cannot be hf:");
	for (int i = optind; jobs && i < argc; i++)
		if (needs_python(load, argv[i]))
			gm_usage_error("--jobs does not apply to hf: or --dtype");
}

static bool load_arguments(struct gm_load *load, char **arguments, int count)
{
	char *dest;
	bool ok;

	if (count == 1)
		return gm_load_with_python(load, arguments[0], NULL);
	dest = gm_target_expand(arguments[count - 1]);
	ok = gm_load_check(gpumem_open(dest, &load->mount), dest);
	if (ok) {
		ok = load_all(load, arguments, count - 1, dest);
		gm_load_upload_end(load);
		gpumem_close(load->mount);
	}
	free(dest);
	return ok;
}

int gm_command_load(int argc, char **argv)
{
	struct gm_load load = { .umask = umask(0) };
	bool ok;

	umask(load.umask);
	parse(argc, argv, &load);
	catch_signals();
	ok = load_arguments(&load, argv + optind, argc - optind);
	free(load.include.list);
	free(load.exclude.list);
	if (gm_load_signal)
		raise(gm_load_signal);
	return gm_exit_status(ok);
}
