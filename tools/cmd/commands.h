/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The subcommands of gpumem. Each is called like main(), with its own name in argv[0], and
 * returns the exit status.
 */
#ifndef GM_TOOLS_CMD_COMMANDS_H
#define GM_TOOLS_CMD_COMMANDS_H

#include <getopt.h>
#include <stdbool.h>
#include <stdlib.h>

#define GM_EXIT_USAGE 2

int gm_command_cdi(int argc, char **argv);
int gm_command_compact(int argc, char **argv);
int gm_command_df(int argc, char **argv);
int gm_command_doctor(int argc, char **argv);
int gm_command_events(int argc, char **argv);
int gm_command_evict(int argc, char **argv);
int gm_command_load(int argc, char **argv);
int gm_command_ls(int argc, char **argv);
int gm_command_map(int argc, char **argv);
int gm_command_pause(int argc, char **argv);
int gm_command_pin(int argc, char **argv);
int gm_command_plan(int argc, char **argv);
int gm_command_prefetch(int argc, char **argv);
int gm_command_rm(int argc, char **argv);
int gm_command_restart(int argc, char **argv);
int gm_command_resume(int argc, char **argv);
int gm_command_run(int argc, char **argv);
int gm_command_stat(int argc, char **argv);
int gm_command_top(int argc, char **argv);
int gm_command_unpin(int argc, char **argv);
int gm_command_who(int argc, char **argv);

static inline int gm_exit_status(bool good)
{
	return good ? EXIT_SUCCESS : EXIT_FAILURE;
}

/* clang-format off */
#define GM_LAST_OPTIONS { "help", no_argument, NULL, 'h' }, { 0 }
/* clang-format on */

/**
 * struct gm_syntax - a command's options, as for getopt_long().
 * @options: they end with GM_LAST_OPTIONS
 * @table: NULL, or the listing whose options and columns follow @help
 * @in_order: the first operand ends the options
 * @one_dash: long options may have one dash too
 */
struct gm_syntax {
	const char *letters;
	const struct option *options;
	const char *help;
	const struct gm_table *table;
	bool in_order, one_dash;
};

/** gm_next_option() - Return: the next option, or 0. It exits after --help or a mistake. */
int gm_next_option(int argc, char **argv, const struct gm_syntax *syntax);

/** gm_usage_error() - report a mistake on the command line, point to --help, and exit. */
_Noreturn void gm_usage_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/** gm_duration_parse() - read 10, 500ms, 1m30s or inf. Return: NULL, or what was expected. */
const char *gm_duration_parse(const char *text, double *seconds);

#endif
