// SPDX-License-Identifier: Apache-2.0
/*
 * gpumem run: set up the environment, then become the command. With no process in between, its
 * exit status and signals need no passing on.
 */
#include <err.h>
#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/size.h"
#include "cuda/locate.h"
#include "include/gpumem_ioctl.h"
#include "include/program.h"
#include "preload/settings.h"
#include "tools/cmd/commands.h"
#include "tools/cmd/target.h"
#include "tools/ui/text.h"

/* The statuses that shells use. */
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

#define MAX_PRIORITY 100

static const char help[] =
	"Usage: gpumem run [OPTION]... [--] COMMAND [ARGUMENT]...\n"
	"Run a CUDA program with its device allocations as files in devN/COMM-PID/.\n"
	"\n"
	"  --all            make files of every kind and size of allocation\n"
	"  --swappable      --all, and give up the GPU when others need it (experimental)\n"
	"  --limit SIZE     --all, and cap the program and its children on each GPU\n"
	"  --priority N     go before programs of lower priority (default 0)\n"
	"  --recall-always  --swappable, and unmap everything after each call (for tests)\n"
	"  --min-size SIZE  smaller allocations get no file of their own (default 2M)\n"
	"  --keep           when it ends, keep the files that it has not freed\n"
	"  --root DIR       the mount (default $GPUMEM_ROOT, else /gpumem)\n"
	"\n"
	"Examples:\n"
	"  gpumem run -- python train.py &  du -sh /gpumem/dev0/python-$!\n"
	"  gpumem run --swappable -- python main.py &\n"
	"  gpumem run --keep -- ./crashes;  ls -l /gpumem/dev0/crashes-*\n";

static const struct gm_library preload = {
	.built = "preload/.libs/libgpumem-run.so",
	.installed = "libgpumem-run.so",
};

struct request {
	uint64_t min_size, limit, group;
	int64_t priority;
	const char *root;
	bool keep, all, swappable, recall_always;
};

static void set(const char *name, const char *value)
{
	if (setenv(name, value, 1))
		err(EXIT_FAILURE, "cannot set %s", name);
}

static void set_number(const char *name, uint64_t number, bool wanted)
{
	char text[32];

	snprintf(text, sizeof(text), "%" PRIu64, number);
	if (wanted)
		set(name, text);
	else
		unsetenv(name);
}

static void prepend(const char *name, const char *path)
{
	const char *old = getenv(name);
	char *list;

	if (strpbrk(path, ": "))
		errx(EXIT_FAILURE,
		     "%s: %s cannot hold a path with a space or a colon; install elsewhere",
		     gm_text_escape(path), name);
	list = gm_format("%s%s%s", path, old && *old ? ":" : "", old ? old : "");
	set(name, list);
	free(list);
}

/* The program must use the driver that the daemon does, or it could not map the files. */
static int choose_driver(struct gpumem *mount)
{
	char path[PATH_MAX];

	if (!gm_driver_adopt(mount, path))
		return -1;
	/* LD_PRELOAD overrides a program's RPATH; LD_LIBRARY_PATH serves dlopen() by name. */
	if (strchr(path, '/')) {
		prepend("LD_PRELOAD", path);
		prepend("LD_LIBRARY_PATH", dirname(path));
	}
	return 0;
}

static void warn_of_expandable_segments(void)
{
	static const char *const names[] = { "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF" };

	for (size_t i = 0; i < sizeof(names) / sizeof(names[0]); i++) {
		const char *value = getenv(names[i]);

		value = value ? strstr(value, "expandable_segments") : NULL;
		if (!value)
			continue;
		value += strlen("expandable_segments");
		if (!strncasecmp(value + strspn(value, ": "), "true", strlen("true")))
			warnx("%s turns on PyTorch's expandable segments, which will not be files; add --all, or remove expandable_segments:True",
			      names[i]);
	}
}

/* A run inside a run with a limit is one of its children, and can only lower that limit. */
static void join_group(struct request *request)
{
	const char *limit = getenv(GM_RUN_LIMIT), *group = getenv(GM_RUN_GROUP);
	uint64_t outer;

	if (limit && group && !gm_count_parse(limit, &outer) &&
	    !gm_count_parse(group, &request->group))
		request->limit = request->limit && request->limit < outer ? request->limit : outer;
	else if (request->limit && getentropy(&request->group, sizeof(request->group)))
		err(EXIT_FAILURE, "cannot get a random number");
}

/* The preload library sends the same, but a refusal then would be too late. */
static void check_daemon(struct gpumem *mount, const struct request *request)
{
	struct gpumem_ioc_program program = {
		.priority = request->priority,
		.group = request->group,
		.limit = request->limit,
	};
	int result;

	if (!request->limit && !request->priority)
		return;
	result = gpumem_private_control(mount, 0, GPUMEM_IOC_PROGRAM, &program);
	if (result == -EPERM)
		errx(EXIT_FAILURE, "only root or the mounting user may use a --priority above 0");
	if (result) {
		gm_warn("--limit and --priority cannot be used: %s", gpumem_error());
		exit(EXIT_FAILURE);
	}
}

static void pass_options(const struct request *request)
{
	const bool swappable = request->swappable || request->recall_always;
	const bool all = request->all || swappable || request->limit;

	set_number(GM_RUN_MIN_SIZE, request->min_size, true);
	set_number(GM_RUN_KEEP, 1, request->keep);
	set_number(GM_RUN_ALL, 1, all);
	set_number(GM_RUN_SWAPPABLE, 1, swappable);
	set_number(GM_RUN_RECALL_ALWAYS, 1, request->recall_always);
	set_number(GM_RUN_LIMIT, request->limit, request->limit);
	set_number(GM_RUN_GROUP, request->group, request->limit);
	set_number(GM_RUN_PRIORITY, (uint64_t)request->priority, request->priority);
	if (!all)
		warn_of_expandable_segments();
}

static void prepare(const struct request *request)
{
	char path[PATH_MAX];
	struct gpumem *mount;

	if (gpumem_open(request->root, &mount) || choose_driver(mount)) {
		gm_warn("%s", gpumem_error());
		exit(EXIT_FAILURE);
	}
	set("GPUMEM_ROOT", gpumem_root(mount));
	check_daemon(mount, request);
	gpumem_close(mount);

	gm_locate(&preload, path, sizeof(path));
	if (access(path, R_OK))
		err(EXIT_FAILURE, "%s is needed; reinstall gpumemfs", gm_text_escape(path));
	prepend("LD_PRELOAD", path);
	pass_options(request);
}

static int64_t parse_priority(const char *text)
{
	uint64_t size;

	if (gm_count_parse(text + (*text == '-'), &size) || size > MAX_PRIORITY)
		gm_usage_error("--priority takes a whole number from -%d to %d", MAX_PRIORITY,
			       MAX_PRIORITY);
	return *text == '-' ? -(int64_t)size : (int64_t)size;
}

int gm_command_run(int argc, char **argv)
{
	static const struct option options[] = {
		{ "all", no_argument, NULL, 'a' },
		{ "swappable", no_argument, NULL, 's' },
		{ "limit", required_argument, NULL, 'l' },
		{ "priority", required_argument, NULL, 'p' },
		{ "recall-always", no_argument, NULL, 'R' },
		{ "min-size", required_argument, NULL, 'm' },
		{ "keep", no_argument, NULL, 'k' },
		{ "root", required_argument, NULL, 'r' },
		GM_LAST_OPTIONS,
	};
	static const struct gm_syntax syntax = {
		.letters = "", .options = options, .help = help, .in_order = true
	};
	struct request request = { .min_size = GM_RUN_MIN_SIZE_DEFAULT };
	int option, cause;

	while ((option = gm_next_option(argc, argv, &syntax))) {
		request.keep |= option == 'k';
		request.all |= option == 'a';
		request.swappable |= option == 's';
		request.recall_always |= option == 'R';
		if (option == 'p')
			request.priority = parse_priority(optarg);
		if (option == 'l' && (gm_size_parse(optarg, 0, &request.limit) || !request.limit))
			gm_usage_error("--limit takes a size above 0, such as 8G");
		if (option == 'r')
			request.root = optarg;
		if (option == 'm' && gm_size_parse(optarg, 0, &request.min_size))
			gm_usage_error("--min-size takes a size, such as 2M");
	}
	if (optind == argc)
		gm_usage_error("run needs a command, as in 'gpumem run -- python train.py'");
	join_group(&request);
	prepare(&request);
	execvp(argv[optind], argv + optind);
	cause = errno;
	gm_warn("cannot run %s: %s", argv[optind], strerror(cause));
	return cause == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}
