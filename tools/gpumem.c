// SPDX-License-Identifier: Apache-2.0
/* The gpumem command: finds the subcommand and runs it. */
#include <err.h>
#include <locale.h>
#include <stdio.h>
#include <string.h>

#include "include/gpumem.h"
#include "tools/cmd/commands.h"
#include "tools/ui/text.h"

static const struct command {
	const char *name;
	int (*run)(int argc, char **argv);
	const char *summary;
} commands[] = {
	{ "ls", gm_command_ls, "list files, their state and who uses them" },
	{ "stat", gm_command_stat, "describe a file" },
	{ "df", gm_command_df, "show how each device's memory is used" },
	{ "who", gm_command_who, "list the processes that use files or the GPU" },
	{ "top", gm_command_top, "watch devices and files, full screen" },
	{ "map", gm_command_map, "draw a device's extents, regions and holes" },
	{ "events", gm_command_events, "follow events, or record buffers' lifetimes" },
	{ "pin", gm_command_pin, "keep files on the device" },
	{ "unpin", gm_command_unpin, "let files be swapped out again" },
	{ "prefetch", gm_command_prefetch, "bring files to the device" },
	{ "evict", gm_command_evict, "swap files out, or make room for another program" },
	{ "pause", gm_command_pause, "keep a swappable program off the GPU" },
	{ "resume", gm_command_resume, "let a paused program go on" },
	{ "rm", gm_command_rm, "delete files, and wait for their memory" },
	{ "compact", gm_command_compact, "give spare memory back to the driver" },
	{ "load", gm_command_load, "copy files and folders in, atomically and faster than cp" },
	{ "run", gm_command_run, "run a program with its device allocations as files" },
	{ "plan", gm_command_plan, "choose offsets in one arena for buffers of known lifetime" },
	{ "restart", gm_command_restart, "hand a supervised mount over to the installed daemon" },
	{ "cdi", gm_command_cdi, "describe the mount to podman and Docker" },
	{ "doctor", gm_command_doctor, "check the machine and the mount" },
	{ 0 },
};

static void usage(FILE *out)
{
	fputs("Usage: gpumem COMMAND [ARGUMENT]...\n\nCommands:\n", out);
	for (const struct command *c = commands; c->name; c++)
		fprintf(out, "  %-10s %s\n", c->name, c->summary);
	fputs("\nThe mount is found from a path, from GPUMEM_ROOT, or else at /gpumem.\n"
	      "'gpumem COMMAND --help' describes one command, with examples.\n",
	      out);
}

static int dispatch(int argc, char **argv)
{
	static char help[] = "--help";

	if (argc == 2 && !strcmp(argv[0], "help")) {
		argv[0] = argv[1];
		argv[1] = help;
	}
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
	gm_warn("unknown command '%s'; 'gpumem --help' lists them", argv[0]);
	return GM_EXIT_USAGE;
}

int main(int argc, char **argv)
{
	int status;

	if (argc < 2) {
		usage(stderr);
		return GM_EXIT_USAGE;
	}
	setlocale(LC_CTYPE, "");
	status = dispatch(argc - 1, argv + 1);
	/* A full disk must not pass for success. */
	if ((fflush(stdout) || ferror(stdout)) && status == EXIT_SUCCESS) {
		warn("cannot write to standard output");
		return EXIT_FAILURE;
	}
	return status;
}
