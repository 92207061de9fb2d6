// SPDX-License-Identifier: Apache-2.0
/* What clients do with the usual file tools. */
#include <signal.h>
#include <sys/prctl.h>

#include "tests/soak/soak.h"

#define RUN(actor, ...) run_tool(actor, (const char *[]){ __VA_ARGS__, NULL })

static int error_in(const char *said)
{
	static const int known[] = { EIO, ENOMEM, ENOSPC, EDQUOT, EFBIG };

	for (size_t i = 0; i < ARRAY_SIZE(known); i++)
		if (strstr(said, strerror(known[i])))
			return known[i];
	/* After a short write, tar does not go on to learn why. */
	if (strstr(said, "Wrote only"))
		return ENOSPC;
	TH_LOG("%s", said);
	return EPROTO;
}

/* The tool dies with its client. */
static bool run_tool(struct actor *actor, const char *const argv[])
{
	char said[4096];
	FILE *output;
	int ends[2];
	pid_t pid;

	ASSERT_OK(pipe2(ends, O_CLOEXEC));
	pid = child_start();
	if (!pid) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		dup2(ends[1], STDOUT_FILENO);
		dup2(ends[1], STDERR_FILENO);
		setenv("LC_ALL", "C", 1);
		execvp(argv[0], (char **)argv);
		perror(argv[0]);
		_exit(127);
	}
	close(ends[1]);
	ASSERT_TRUE(output = fdopen(ends[0], "r"));
	said[fread(said, 1, sizeof(said) - 1, output)] = '\0';
	fclose(output);
	return stored(actor, child_result(pid) ? error_in(said) : 0);
}

/* Return: a vacancy on @device that is about to become a copy of @from. */
static struct slot *begin_copy(struct actor *actor, struct slot *from, unsigned int device)
{
	struct slot *to = any_vacancy(actor, device, from);

	slot_draft(to, slot_now(from));
	slot_begin(to, BYTES);
	return to;
}

static bool cp(struct actor *actor)
{
	struct slot *from = any_file(actor), *to;

	if (!from)
		return false;
	to = begin_copy(actor, from, below(actor, DEVICES));
	return slot_end(actor, to, RUN(actor, "cp", from->path, to->path));
}

static bool dd(struct actor *actor)
{
	char in[PATH_SIZE + 3], out[PATH_SIZE + 3], block[32];
	struct slot *from = any_file(actor), *to;

	if (!from)
		return false;
	to = begin_copy(actor, from, below(actor, DEVICES));
	snprintf(in, sizeof(in), "if=%s", from->path);
	snprintf(out, sizeof(out), "of=%s", to->path);
	snprintf(block, sizeof(block), "bs=%zu",
		 slot_now(from)->size / 32 + any_size(actor, MAX_SIZE));
	return slot_end(actor, to, RUN(actor, "dd", in, out, block, "conv=fsync", "status=none"));
}

/* To the other device, so that it copies. */
static bool mv(struct actor *actor)
{
	struct slot *from = any_file(actor), *to;
	bool done;

	if (!from)
		return false;
	to = begin_copy(actor, from, (slot_device(actor, from) + 1) % DEVICES);
	slot_draft(from, &no_file);
	slot_begin(from, WHOLE);
	done = RUN(actor, "mv", from->path, to->path);
	slot_end(actor, from, done);
	return slot_end(actor, to, done);
}

/* The archive takes the pin and the state along. What tar cannot read, it replaces with zeros. */
static bool tar(struct actor *actor)
{
	static const char script[] =
		"tar -c --xattrs \"$1\" | tar -x --xattrs --xform \"s,.*,$2,\"";
	struct slot *from = any_file(actor), *to;

	if (!from)
		return false;
	to = begin_copy(actor, from, below(actor, DEVICES));
	slot_begin(to, OR_ZEROS);
	return slot_end(
		actor, to,
		RUN(actor, "bash", "-o", "pipefail", "-c", script, "-", from->path, to->path));
}

const struct action tool_actions[] = {
	{ "cp", cp, 2 }, { "dd", dd, 1 }, { "mv", mv, 2 }, { "tar", tar, 1 }, { NULL },
};
