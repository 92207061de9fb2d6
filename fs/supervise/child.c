// SPDX-License-Identifier: Apache-2.0
#include "fs/supervise/child.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/clock.h"
#include "fs/supervise/message.h"

#define LOOK_MICROSECONDS 500
#define LOOKS_WHILE_BLOCKED 50
#define PATIENCE_NS (10 * GM_NS_PER_SECOND)

static _Noreturn void execute(int channel, int program, const char *path, const char *mountpoint)
{
	char *argv[] = { (char *)path, "--supervised", (char *)mountpoint, NULL };
	char why[PATH_MAX + 128];
	sigset_t children;

	prctl(PR_SET_PDEATHSIG, SIGKILL);
	sigemptyset(&children);
	sigaddset(&children, SIGCHLD);
	sigprocmask(SIG_UNBLOCK, &children, NULL);
	if (program >= 0)
		program = fcntl(program, F_DUPFD_CLOEXEC, GM_SV_CHANNEL + 1);
	dup2(channel, GM_SV_CHANNEL);
	fcntl(GM_SV_CHANNEL, F_SETFD, 0);
	if (program >= 0)
		fexecve(program, argv, environ);
	execv(path, argv);
	snprintf(why, sizeof(why), "cannot run %s: %s", path, strerror(errno));
	gm_message_say(GM_SV_CHANNEL, GM_SV_FAILED, why);
	_exit(1);
}

int gm_child_start(struct gm_child *child, int program, const char *path, const char *mountpoint)
{
	int ends[2], err;
	pid_t pid;

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
		return -errno;
	pid = fork();
	if (!pid)
		execute(ends[1], program, path, mountpoint);
	err = pid < 0 ? -errno : 0;
	close(ends[1]);
	if (err)
		close(ends[0]);
	else
		*child = (struct gm_child){ pid, .channel = ends[0] };
	return err;
}

/* Return: the letter that ps shows, or 'X' if the thread has gone. */
static char state_of(const char *path)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	char text[64] = "", *name_end;

	if (fd >= 0) {
		(void)!read(fd, text, sizeof(text) - 1);
		close(fd);
	}
	name_end = strrchr(text, ')');
	return name_end && name_end[1] ? name_end[2] : 'X';
}

/* Whether each thread has stopped, has ended, or waits in the kernel past any signal. */
static bool is_blocked(pid_t pid)
{
	char pattern[64];
	glob_t threads;
	bool blocked;

	snprintf(pattern, sizeof(pattern), "/proc/%d/task/*/stat", pid);
	blocked = !glob(pattern, GLOB_NOSORT, NULL, &threads);
	for (size_t i = 0; blocked && i < threads.gl_pathc; i++)
		blocked = strchr("TtZXD", state_of(threads.gl_pathv[i]));
	globfree(&threads);
	return blocked;
}

/*
 * wait() may never tell. A thread that invalidates can wait in the kernel for a request that only
 * the successor will answer; see fs/fuse/guard.h. It meets the signal before it does anything else.
 */
void gm_child_signal(struct gm_child *child, int signal)
{
	uint64_t deadline = gm_now_ns() + PATIENCE_NS;
	int flags = WNOHANG | (signal == SIGSTOP ? WUNTRACED : 0), status;

	if (child->exited)
		return;
	kill(child->pid, signal);
	for (int looks = 0; looks < LOOKS_WHILE_BLOCKED && gm_now_ns() < deadline;) {
		if (waitpid(child->pid, &status, flags) == child->pid) {
			child->exited = !WIFSTOPPED(status);
			child->status = status;
			return;
		}
		usleep(LOOK_MICROSECONDS);
		looks = is_blocked(child->pid) ? looks + 1 : 0;
	}
}

void gm_child_forget(struct gm_child *child)
{
	fcntl(child->channel, F_SETFL, O_NONBLOCK);
	gm_message_say(child->channel, GM_SV_DISMISS, NULL);
	close(child->channel);
	child->pid = 0;
}

const char *gm_child_fate(const struct gm_child *child)
{
	static char text[80];

	if (!child->exited)
		return "died";
	if (WIFSIGNALED(child->status))
		snprintf(text, sizeof(text), "died: %s", strsignal(WTERMSIG(child->status)));
	else
		snprintf(text, sizeof(text), "exited with status %d", WEXITSTATUS(child->status));
	return text;
}
