// SPDX-License-Identifier: Apache-2.0
/* gpumem load: running the Python package, for sources that must be downloaded or converted. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tools/load/load.h"
#include "tools/ui/text.h"

#define CANNOT_RUN 127
#define NO_PACKAGE 126

/*
 * As "python3 -m gpumem", with two differences. It does not import from the working directory,
 * which may be a downloaded model's, and its exit status tells when the package is missing or too
 * old.
 */
static char program[] = "import sys\n"
			"sys.path[:] = filter(None, sys.path)\n"
			"import importlib.util as util, runpy\n"
			"if not (util.find_spec('gpumem') and util.find_spec('gpumem.__main__')):\n"
			"    sys.exit(126)\n"
			"runpy.run_module('gpumem', run_name='__main__', alter_sys=True)\n";

struct command {
	char **words;
	size_t count;
};

bool gm_load_is_hub_name(const char *given)
{
	return !strncmp(given, "hf:", strlen("hf:")) && access(given, F_OK);
}

static void add(struct command *command, const char *option, const char *value)
{
	command->words = gm_grow(command->words, command->count, sizeof(*command->words));
	command->words[command->count++] = value ? gm_format("%s%s", option, value) : NULL;
}

static void add_options(struct command *command, const struct gm_load *load)
{
	const struct {
		const char *name;
		bool given;
	} switches[] = { { "pin", load->pin },
			 { "share", load->share },
			 { "force", load->force },
			 { "delete", load->delete },
			 { "quiet", load->quiet } };

	for (size_t i = 0; i < sizeof(switches) / sizeof(*switches); i++)
		if (switches[i].given)
			add(command, "--", switches[i].name);
	if (load->dtype)
		add(command, "--dtype=", load->dtype);
	for (size_t i = 0; i < load->include.count; i++)
		add(command, "--include=", load->include.list[i]);
	for (size_t i = 0; i < load->exclude.count; i++)
		add(command, "--exclude=", load->exclude.list[i]);
}

/* Return: the wait status, or -1. The child ends with us, even if we get SIGKILL. */
static int run(char **words, bool quiet)
{
	pid_t parent = getpid(), child = fork();
	int status = -1;

	if (!child) {
		/* Even with --quiet, the package prints the path of the copy. */
		if (quiet)
			dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO);
		if (!prctl(PR_SET_PDEATHSIG, SIGKILL) && getppid() == parent)
			execvp(words[0], words);
		_exit(CANNOT_RUN);
	}
	while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR)
		kill(child, SIGTERM);
	return status;
}

static bool report(int status, const char *python, const char *given)
{
	if (status < 0)
		return gm_load_fail(given, "cannot start %s: %m", python);
	if (gm_load_signal)
		return false;
	if (WIFSIGNALED(status))
		return gm_load_fail(given, "%s was ended: %s", python, strsignal(WTERMSIG(status)));
	if (WEXITSTATUS(status) == CANNOT_RUN)
		return gm_load_fail(given,
				    "hf: and --dtype need Python, and %s cannot be run; "
				    "install it, or set PYTHON",
				    python);
	if (WEXITSTATUS(status) == NO_PACKAGE)
		return gm_load_fail(given,
				    "hf: and --dtype need the Python package gpumem, which "
				    "is missing or too old in %s; install it, or set PYTHON",
				    python);
	return !status; /* any other error has been printed */
}

bool gm_load_with_python(const struct gm_load *load, const char *given, const char *target)
{
	const char *chosen = getenv("PYTHON"), *python = chosen && *chosen ? chosen : "python3";
	struct command command = { 0 };
	bool ok;

	add(&command, "", python);
	add(&command, "", "-c");
	add(&command, "", program);
	add(&command, "", "load");
	add_options(&command, load);
	add(&command, "", "--");
	add(&command, "", given);
	add(&command, "", target);
	add(&command, "", NULL);
	ok = report(run(command.words, load->quiet), python, given);
	for (size_t i = 0; i < command.count; i++)
		free(command.words[i]);
	free(command.words);
	return ok;
}
