/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The subcommands of gpumem. Each is called like main(), with its own name in argv[0], and
 * returns the exit status.
 */
#ifndef GM_TOOLS_COMMANDS_H
#define GM_TOOLS_COMMANDS_H

#include <stdlib.h>

#define GM_EXIT_USAGE 2

int gm_command_load(int argc, char **argv);
int gm_command_plan(int argc, char **argv);
int gm_command_run(int argc, char **argv);

#endif
