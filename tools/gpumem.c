// SPDX-License-Identifier: Apache-2.0
/* The gpumem command: finds the subcommand and runs it. */
#include <err.h>
#include <stdio.h>
#include <string.h>

#include "lib/gpumem.h"
#include "tools/commands.h"

static const struct command {
	const char *name;
	int (*run)(int argc, char **argv);
	const char *summary;
} commands[] = {
	{ "load", gm_command_load, "copy files and folders in, atomically and faster than cp" },
	{ "run", gm_command_run, "run a program with its device allocations as files" },
	{ "plan", gm_command_plan, "choose offsets in one arena for buffers of known lifetime" },
	{ 0 },
};

static void usage(FILE *out)
{
	fputs("Usage: gpumem COMMAND [ARGUMENT]...\n\nCommands:\n", out);
	for (const struct command *c = commands; c->name; c++)
		fprintf(out, "  %-10s %s\n", c->name, c->summary);
	fputs("\n'gpumem COMMAND --help' describes one command.\n", out);
}

static int dispatch(int argc, char **argv)
{
	if (!strcmp(argv[0], "--help") || !strcmp(argv[0], "-h") || !strcmp(argv[0], "help")) {
		usage(stdout);
		return EXIT_SUCCESS;
	}
	if (!strcmp(argv[0], "--version") || !strcmp(argv[0], "-V")) {
		printf("gpumem %s\n", gpumem_version());
		return EXIT_SUCCESS;
	}
	for (const struct command *c = commands; c->name; c++)
		if (!strcmp(argv[0], c->name))
			return c->run(argc, argv);
	warnx("unknown command '%s'; 'gpumem --help' lists them", argv[0]);
	return GM_EXIT_USAGE;
}

int main(int argc, char **argv)
{
	int status;

	if (argc < 2) {
		usage(stderr);
		return GM_EXIT_USAGE;
	}
	status = dispatch(argc - 1, argv + 1);
	/* A full disk must not pass for success. */
	if ((fflush(stdout) || ferror(stdout)) && status == EXIT_SUCCESS) {
		warn("cannot write to standard output");
		return EXIT_FAILURE;
	}
	return status;
}
