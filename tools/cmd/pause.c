// SPDX-License-Identifier: Apache-2.0
/* gpumem pause and gpumem resume. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/size.h"
#include "include/gpumem_ioctl.h"
#include "tools/cmd/commands.h"
#include "tools/cmd/files.h"
#include "tools/ui/text.h"

#define POLL_US 20000
#define STALL_NS (10000 * GM_NS_PER_MS) /* without progress in swapping out */
#define MAX_ANCESTORS 4096

static const char pause_help[] =
	"Usage: gpumem pause DIRECTORY|PID...\n"
	"Swap out a program under gpumem run --swappable, and keep it off the GPU until\n"
	"gpumem resume. Its next use of the GPU waits. A PID stands for its descendants too.\n"
	"\n"
	"  gpumem pause dev0/python-1234\n"
	"  gpumem pause 1234\n";

static const char resume_help[] = "Usage: gpumem resume DIRECTORY|PID...\n"
				  "Let a paused program use the GPU again.\n"
				  "\n"
				  "  gpumem resume 1234\n";

/** struct job - one argument. @whole: its mount. @done: the processes that the daemon accepted. */
struct job {
	const char *argument;
	unsigned long command;
	struct gm_target whole;
	struct gm_holds *done;
};

static bool refuse(const struct job *job, const char *name, int err)
{
	const char *why = strerror(-err);

	if (err == -ESRCH)
		why = "no such process uses the mount";
	else if (err == -EOPNOTSUPP)
		why = "its memory is not swappable; start it with 'gpumem run --swappable'";
	else if (err == -EPERM)
		why = "only its own user, root or the mounting user may";
	else if (err == -ENOTDIR)
		why = "not a program's directory, such as dev0/python-1234";
	else if (err == -ENOTTY)
		why = "the daemon is too old; restart it";
	return gm_warn("%s: cannot %s it: %s", name,
		       job->command == GPUMEM_IOC_PAUSE ? "pause" : "resume", why);
}

static int steer(struct job *job, struct gpumem_ioc_pause *request)
{
	int err = gm_target_ioctl(&job->whole, job->command, request);

	if (!err)
		gm_holds_add(&job->done, (struct gm_hold){ .pid = (pid_t)request->pid });
	return err;
}

static bool steer_directory(struct job *job, const struct gm_target *target)
{
	struct gpumem_ioc_pause request = { .device = target->first };
	int err = -ENOTDIR;

	if (*target->within && !strchr(target->within, '/') &&
	    strlen(target->within) < sizeof(request.directory)) {
		stpcpy(request.directory, target->within);
		err = steer(job, &request);
	}
	return !err || refuse(job, job->argument, err);
}

static pid_t parent_of(pid_t pid)
{
	char *path = gm_format("/proc/%d/status", pid), line[128];
	FILE *status = fopen(path, "re");
	pid_t parent = 0;

	while (status && !parent && fgets(line, sizeof(line), status))
		if (!strncmp(line, "PPid:", strlen("PPid:")))
			parent = (pid_t)strtol(line + strlen("PPid:"), NULL, 10);
	if (status)
		fclose(status);
	free(path);
	return parent;
}

static bool descends_from(pid_t pid, pid_t ancestor)
{
	for (int i = 0; pid && i < MAX_ANCESTORS; i++)
		if ((pid = parent_of(pid)) == ancestor)
			return true;
	return false;
}

/* A server often leaves the GPU to its workers, so @pid itself need not be swappable. */
static bool steer_family(struct job *job, pid_t pid)
{
	struct gm_holds *lessees = NULL;
	struct gm_files files = { 0 };
	bool good;
	int own;

	if (!gm_target_shares_pids(&job->whole))
		return false;
	own = steer(job, &(struct gpumem_ioc_pause){ .pid = (uint32_t)pid });
	good = gm_files_read(&job->whole, &files);
	for (size_t i = 0; i < files.count; i++) {
		const struct gm_holds *holds = files.rows[i].leases ? files.rows[i].holds : NULL;

		for (size_t j = 0; holds && j < holds->count; j++)
			gm_holds_add(&lessees, holds->list[j]);
	}
	for (size_t i = 0; lessees && i < lessees->count; i++) {
		struct gpumem_ioc_pause request = { .pid = (uint32_t)lessees->list[i].pid };
		int err = descends_from((pid_t)request.pid, pid) ? steer(job, &request) : 0;
		char name[32];

		snprintf(name, sizeof(name), "its descendant %u", request.pid);
		if (err && err != -ESRCH && err != -EOPNOTSUPP)
			good = refuse(job, name, err);
	}
	gm_holds_free(lessees);
	gm_files_free(&files);
	if (own && (!job->done || (own != -ESRCH && own != -EOPNOTSUPP)))
		return refuse(job, job->argument, own);
	return good;
}

/** struct remains - what a paused process still has on the GPU, in bytes. */
struct remains {
	uint64_t mapped, leaving, overdue, firm;
};

static void count(struct remains *remains, const struct gm_file_row *file, pid_t pid)
{
	for (size_t i = 0; file->holds && i < file->holds->count; i++) {
		const enum gm_hold_state state = file->holds->list[i].state;

		if (file->holds->list[i].pid != pid)
			continue;
		if (state == GM_HELD_OVERDUE)
			remains->overdue += file->size;
		else if (state == GM_HELD_IN_USE || state == GM_HELD_IDLE)
			remains->mapped += file->size;
		else if (state == GM_HELD_ATTACHED || state == GM_HELD_SET ||
			 (file->program == pid && file->pins))
			remains->firm += file->size;
		else if (state == GM_HELD_PAUSED && file->program == pid)
			remains->leaving += file->resident_bytes;
	}
}

static bool read_remains(struct job *job, pid_t pid, struct remains *remains)
{
	struct gm_files files = { 0 };
	bool good = gm_files_read(&job->whole, &files);

	*remains = (struct remains){ 0 };
	for (size_t i = 0; i < files.count; i++)
		count(remains, &files.rows[i], pid);
	gm_files_free(&files);
	return good;
}

static bool stays(pid_t pid, uint64_t bytes, const char *why)
{
	return !bytes || gm_warn("process %d is paused, but %s of it is still on the GPU: %s", pid,
				 gm_brief_size(bytes).text, why);
}

/* What is mapped becomes overdue after recall=, unless somebody has resumed the process. */
static bool await_swap(struct job *job, pid_t pid)
{
	struct remains now, last = { 0 };
	uint64_t since_ns = gm_now_ns();
	bool good;

	for (;; last = now) {
		if (!read_remains(job, pid, &now))
			return false;
		if (now.mapped != last.mapped || now.leaving != last.leaving)
			since_ns = gm_now_ns();
		if ((!now.mapped && !now.leaving) || gm_now_ns() - since_ns > STALL_NS)
			break;
		usleep(POLL_US);
	}
	good = stays(pid, now.overdue + now.mapped,
		     "it has not answered the recall; it is in a long use, or stopped");
	good &= stays(pid, now.leaving, "it is being written, or staging is full (swap=)");
	good &= stays(pid, now.firm, "that is pinned or held firmly; 'gpumem who' says why");
	return good;
}

static bool treat(const char *argument, unsigned long command)
{
	const bool by_pid = *argument && !argument[strspn(argument, "0123456789")];
	struct job job = { argument, .command = command };
	struct gm_target target;
	uint64_t pid = 0;
	bool good;

	if (by_pid && (gm_count_parse(argument, &pid) || !pid || pid > INT_MAX))
		return refuse(&job, argument, -ESRCH);
	if (!gm_target_open(&target, by_pid ? NULL : argument))
		return false;
	good = gm_target_open(&job.whole, gpumem_root(target.mount));
	if (good) {
		good = by_pid ? steer_family(&job, (pid_t)pid) : steer_directory(&job, &target);
		for (size_t i = 0; command == GPUMEM_IOC_PAUSE && job.done && i < job.done->count;
		     i++)
			good &= await_swap(&job, job.done->list[i].pid);
		gm_holds_free(job.done);
		gm_target_close(&job.whole);
	}
	gm_target_close(&target);
	return good;
}

static int run(int argc, char **argv, const char *help, unsigned long command)
{
	static const struct option options[] = { GM_LAST_OPTIONS };
	struct gm_syntax syntax = { .letters = "", .options = options, .help = help };
	bool good = true;

	gm_next_option(argc, argv, &syntax);
	if (optind == argc)
		gm_usage_error("name a program's directory or process ID");
	for (int i = optind; i < argc; i++)
		good &= treat(argv[i], command);
	return gm_exit_status(good);
}

int gm_command_pause(int argc, char **argv)
{
	return run(argc, argv, pause_help, GPUMEM_IOC_PAUSE);
}

int gm_command_resume(int argc, char **argv)
{
	return run(argc, argv, resume_help, GPUMEM_IOC_RESUME);
}
