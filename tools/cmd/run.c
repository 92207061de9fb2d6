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
#include "include/gpumem.h"
#include "preload/settings.h"
#include "tools/cmd/commands.h"
#include "tools/cmd/target.h"
#include "tools/ui/text.h"

/* The statuses that shells use. */
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

static const char help[] =
	"Usage: gpumem run [--min-size SIZE] [--keep] [--root DIR] [--] COMMAND [ARGUMENT]...\n"
	"Run a CUDA program with its device allocations as files in devN/COMM-PID/.\n"
	"\n"
	"  --min-size SIZE  leave smaller allocations to the driver (default 2M)\n"
	"  --keep           when it ends, keep the files that it has not freed\n"
	"  --root DIR       the mount (default $GPUMEM_ROOT, else /gpumem)\n"
	"\n"
	"Examples:\n"
	"  gpumem run -- python train.py &  du -sh /gpumem/dev0/python-$!\n"
	"  gpumem run --keep -- ./crashes;  ls -l /gpumem/dev0/crashes-*\n";

static const struct gm_library preload = {
	.built = "preload/.libs/libgpumem-run.so",
	.installed = "libgpumem-run.so",
};

struct request {
	uint64_t min_size;
	const char *root;
	bool keep;
};

static void set(const char *name, const char *value)
{
	if (setenv(name, value, 1))
		err(EXIT_FAILURE, "cannot set %s", name);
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
			warnx("%s turns on PyTorch's expandable segments, which will not be files; remove expandable_segments:True",
			      names[i]);
	}
}

static void prepare(const struct request *request)
{
	char path[PATH_MAX], number[32];
	struct gpumem *mount;

	if (gpumem_open(request->root, &mount) || choose_driver(mount)) {
		gm_warn("%s", gpumem_error());
		exit(EXIT_FAILURE);
	}
	set("GPUMEM_ROOT", gpumem_root(mount));
	gpumem_close(mount);

	gm_locate(&preload, path, sizeof(path));
	if (access(path, R_OK))
		err(EXIT_FAILURE, "%s is needed; reinstall gpumemfs", gm_text_escape(path));
	prepend("LD_PRELOAD", path);
	snprintf(number, sizeof(number), "%" PRIu64, request->min_size);
	set(GM_RUN_MIN_SIZE, number);
	if (request->keep)
		set(GM_RUN_KEEP, "1");
	else
		unsetenv(GM_RUN_KEEP);
	warn_of_expandable_segments();
}

int gm_command_run(int argc, char **argv)
{
	static const struct option options[] = {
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
		if (option == 'r')
			request.root = optarg;
		if (option == 'm' && gm_size_parse(optarg, 0, &request.min_size))
			gm_usage_error("--min-size takes a size, such as 2M");
	}
	if (optind == argc)
		gm_usage_error("run needs a command, as in 'gpumem run -- python train.py'");
	prepare(&request);
	execvp(argv[optind], argv + optind);
	cause = errno;
	gm_warn("cannot run %s: %s", argv[optind], strerror(cause));
	return cause == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN;
}
