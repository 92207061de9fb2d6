// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/guard.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/core.h"
#include "fs/fuse/compat.h"
#include "fs/supervise/message.h"

#define NAME "gpumem-guard"
#define RETRY_MILLISECONDS 10

struct gm_guard {
	pid_t pid;
	atomic_bool armed;
};

/* So that a search for the daemon, by name or by command line, does not find and kill us too. */
static void rename_process(void)
{
	int fd = open("/proc/self/cmdline", O_RDONLY);
	size_t length = 0;
	char part[256];

	for (ssize_t got; fd >= 0 && (got = read(fd, part, sizeof(part))) > 0;)
		length += (size_t)got;
	if (length)
		strncpy(program_invocation_name, NAME, length - 1);
	prctl(PR_SET_NAME, NAME);
}

static void await_death(pid_t daemon)
{
	siginfo_t info;
	sigset_t set;

	sigfillset(&set);
	sigprocmask(SIG_SETMASK, &set, NULL);
	sigemptyset(&set);
	sigaddset(&set, SIGUSR1);
	prctl(PR_SET_PDEATHSIG, SIGUSR1);
	while (getppid() == daemon && (sigwaitinfo(&set, &info) < 0 || info.si_pid != daemon))
		;
}

static void refuse_waiting(int device)
{
	static union {
		struct gm_request_head head;
		char room[GM_BUFFER_SIZE];
	} request;
	struct pollfd ready = { .fd = device, .events = POLLIN };

	if (poll(&ready, 1, RETRY_MILLISECONDS) > 0 && read(device, &request, sizeof(request)) > 0)
		gm_compat_refuse(device, &request.head, -ENOTCONN);
}

/* Return: whether the supervisor lives, and so will have the requests answered. */
static bool is_dismissed(int channel)
{
	static struct gm_message message;
	int type;

	gm_message_say(channel, GM_SV_DYING, NULL);
	do
		type = gm_message_receive(channel, &message, 0);
	while (type > 0 && type != GM_SV_DISMISS);
	return type == GM_SV_DISMISS;
}

static void run(const struct gm_guard *guard, int device, const struct gm_slots *slots, int channel,
		pid_t daemon)
{
	rename_process();
	if (dup2(device, 0) < 0 || (channel >= 0 && dup2(channel, 1) < 0) || chdir("/"))
		return;
	closefrom(channel >= 0 ? 2 : 1);
	await_death(daemon);
	if ((channel >= 0 && is_dismissed(1)) || !guard->armed)
		return;
	/* A worker may live long enough to read one more, so the slots are gone over each time. */
	while (getppid() == daemon) {
		gm_slots_refuse(slots, 0, -ENOTCONN);
		refuse_waiting(0);
	}
	close(0);
}

int gm_guard_start(int device, const struct gm_slots *slots, int channel, struct gm_guard **out)
{
	struct gm_guard *guard = mmap(NULL, sizeof(*guard), PROT_READ | PROT_WRITE,
				      MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t daemon = getpid(), child;
	int err;

	if (guard == MAP_FAILED)
		return -errno;
	guard->armed = channel < 0;
	child = fork();
	if (!child) {
		run(guard, device, slots, channel, daemon);
		_exit(0);
	}
	if (child < 0) {
		err = -errno;
		munmap(guard, sizeof(*guard));
		return err;
	}
	guard->pid = child;
	*out = guard;
	return 0;
}

void gm_guard_arm(struct gm_guard *guard)
{
	guard->armed = true;
}

void gm_guard_stop(struct gm_guard *guard)
{
	/* Unless it has been killed and, with SIGCHLD ignored, its pid is free again. */
	if (!waitpid(guard->pid, NULL, WNOHANG)) {
		kill(guard->pid, SIGKILL);
		waitpid(guard->pid, NULL, 0);
	}
	munmap(guard, sizeof(*guard));
}
