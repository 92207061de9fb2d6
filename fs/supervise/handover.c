// SPDX-License-Identifier: Apache-2.0
/*
 * One sequence serves every start: the first, one after a crash, a restart and a takeover. The
 * successor is a child or another supervisor, and so is the predecessor, if there is one.
 *
 * Until the commit the old daemon is only stopped, with SIGSTOP, so that it can go on if the
 * successor fails. At the commit it is killed: what it leaves is at every moment fit to be
 * restored.
 */
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/clock.h"
#include "fs/daemon/log.h"
#include "fs/supervise/supervisor.h"

#define HELLO_SECONDS 20
#define STEP_SECONDS 120 /* for loading a driver, or copying a GPU's memory to staging */
#define FOR_EVER 0
#define OWN_DESCRIPTORS 32

__attribute__((format(printf, 2, 3))) static int fail(struct gm_supervisor *supervisor,
						      const char *format, ...)
{
	va_list args;

	va_start(args, format);
	vsnprintf(supervisor->why, sizeof(supervisor->why), format, args);
	va_end(args);
	return -ECANCELED;
}

int gm_supervisor_fd(const struct gm_supervisor *supervisor, enum gm_mount_key key)
{
	const struct gm_stored *stored =
		gm_store_find(&supervisor->store, (struct gm_sv_name){ GM_KEPT_MOUNT, key });

	return stored ? stored->fd : -1;
}

/* Waiting */

/* Return: whether the message was one that the daemon sends unasked. */
static bool attend(struct gm_supervisor *supervisor, int type)
{
	const struct gm_message *message = &supervisor->message;

	if (type == GM_SV_KEEP || type == GM_SV_DROP)
		type = gm_store_apply(&supervisor->store, message) ?: type;
	if (type == GM_SV_REPLACE) {
		gm_log(LOG_NOTICE, "restarting the daemon: %s", message->text);
		supervisor->replace = message->header;
	} else if (type == GM_SV_DYING || type == -EPIPE) {
		supervisor->daemon.dying = true;
		return false;
	} else if (type < 0 && type != -EAGAIN) {
		gm_log(LOG_ERR, "a message from the daemon was lost: %s", strerror(-type));
	} else {
		return type == GM_SV_KEEP || type == GM_SV_DROP || type == GM_SV_SYNC;
	}
	return true;
}

static void drain(struct gm_supervisor *supervisor)
{
	int type;

	do {
		type = gm_message_receive(supervisor->daemon.channel, &supervisor->message,
					  MSG_DONTWAIT);
		attend(supervisor, type);
	} while (type != -EAGAIN && type != -EPIPE);
}

/* As a container's first process we inherit orphans too. @spared is left for its owner to reap. */
static void reap(struct gm_supervisor *supervisor, pid_t spared)
{
	struct gm_child *daemon = &supervisor->daemon;
	siginfo_t info;
	int status;

	while (!waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) && info.si_pid &&
	       info.si_pid != spared && waitpid(info.si_pid, &status, 0) > 0) {
		if (info.si_pid == daemon->pid) {
			daemon->dying = daemon->exited = true;
			daemon->status = status;
		}
	}
}

bool gm_supervisor_wait(struct gm_supervisor *supervisor, int fd, int timeout_ms)
{
	const struct gm_child *daemon = &supervisor->daemon;
	bool listens = daemon->pid && !daemon->dying && daemon->channel != fd;
	struct pollfd fds[] = { { fd, POLLIN, 0 },
				{ supervisor->process.signals, POLLIN, 0 },
				{ supervisor->children, POLLIN, 0 },
				{ listens ? daemon->channel : -1, POLLIN, 0 } };
	struct signalfd_siginfo signal;

	if (poll(fds, 4, timeout_ms) <= 0)
		return false;
	if (fds[1].revents && read(fds[1].fd, &signal, sizeof(signal)) > 0)
		supervisor->stopping = true;
	if (fds[3].revents)
		drain(supervisor);
	if (fds[2].revents && read(fds[2].fd, &signal, sizeof(signal)) > 0)
		reap(supervisor, supervisor->successor.pid);
	return fds[0].revents;
}

int gm_supervisor_receive(struct gm_supervisor *supervisor, int socket, int seconds)
{
	uint64_t deadline = gm_now_ns() + (uint64_t)seconds * GM_NS_PER_SECOND;
	bool is_daemon = supervisor->daemon.pid && socket == supervisor->daemon.channel;

	while (seconds == FOR_EVER || (!supervisor->stopping && gm_now_ns() < deadline)) {
		int type;

		if (!gm_supervisor_wait(supervisor, socket, 1000))
			continue;
		type = gm_message_receive(socket, &supervisor->message, 0);
		if (!is_daemon || !attend(supervisor, type))
			return type == GM_SV_DYING ? -EPIPE : type;
	}
	return supervisor->stopping ? -ECANCELED : -ETIMEDOUT;
}

/* Return: 0 if @type, which came from @who, is the @wanted one. */
static int check(struct gm_supervisor *supervisor, int type, int wanted, const char *who)
{
	if (type == wanted)
		return 0;
	if (type == GM_SV_FAILED)
		return fail(supervisor, "%s", supervisor->message.text);
	if (type == -EPIPE) {
		fail(supervisor, "%s has gone", who);
		return type;
	}
	if (type == -ETIMEDOUT)
		return fail(supervisor, "%s gave no answer in time", who);
	if (type == -ECANCELED)
		return fail(supervisor, "the supervisor was told to stop");
	if (type < 0)
		return fail(supervisor, "cannot read from %s: %s", who, strerror(-type));
	gm_message_discard(&supervisor->message);
	return fail(supervisor, "%s sent message %d in place of %d", who, type, wanted);
}

/* A send that fails is not reported: the answer that does not come says more. */
static int expect(struct gm_supervisor *supervisor, int successor, int wanted, int seconds)
{
	bool is_first = !supervisor->device;
	int type = gm_supervisor_receive(supervisor, successor, is_first ? FOR_EVER : seconds);

	return check(supervisor, type, wanted, "the new daemon");
}

/* The predecessor */

static int inherit(struct gm_supervisor *supervisor, int wanted, int seconds)
{
	int type;

	do
		type = gm_supervisor_receive(supervisor, supervisor->predecessor, seconds);
	while (type == GM_SV_KEEP && !gm_store_apply(&supervisor->store, &supervisor->message));
	return check(supervisor, type == GM_SV_KEEP ? -ENOMEM : type, wanted,
		     "the old supervisor") ?
		       -ECANCELED :
		       0;
}

int gm_handover_begin(struct gm_supervisor *supervisor, dev_t device)
{
	supervisor->device = device;
	gm_message_send(supervisor->predecessor,
			(struct gm_sv_header){ .type = GM_SV_TAKEOVER, .value = device }, NULL);
	return inherit(supervisor, GM_SV_START, 3 * STEP_SECONDS); /* it may be in a restart */
}

void gm_supervisor_bury(struct gm_supervisor *supervisor)
{
	if (!supervisor->daemon.pid)
		return;
	gm_child_signal(&supervisor->daemon, SIGKILL);
	drain(supervisor);
	gm_child_forget(&supervisor->daemon);
	supervisor->replace.type = 0;
}

/* @flags: out, those for GM_SV_RESTORE. */
static int pause_predecessor(struct gm_supervisor *supervisor, uint32_t *flags)
{
	const struct gm_sv_header pause = { .type = GM_SV_PAUSE, .value = ++supervisor->pauses };
	struct gm_child *daemon = &supervisor->daemon;
	int type = -EPIPE;

	if (supervisor->predecessor >= 0) {
		gm_message_say(supervisor->predecessor, GM_SV_HELLO, NULL);
		type = inherit(supervisor, GM_SV_RESTORE, 2 * STEP_SECONDS);
		*flags = supervisor->message.header.flags;
		return type;
	}
	if (daemon->pid && !daemon->dying) {
		gm_message_send(daemon->channel, pause, NULL);
		do
			type = gm_supervisor_receive(supervisor, daemon->channel, STEP_SECONDS);
		while (type > 0 && supervisor->message.header.value != pause.value);
	}
	if (type == GM_SV_PAUSED) {
		*flags = supervisor->message.header.flags & GM_SV_FAULT ? 0 : GM_SV_PLANNED;
		gm_child_signal(daemon, SIGSTOP);
		drain(supervisor);
	} else if (type == -EPIPE) {
		gm_supervisor_bury(supervisor);
	} else {
		return check(supervisor, type, GM_SV_PAUSED, "the old daemon");
	}
	return 0;
}

/* Once another supervisor has been told, only its answer says whose the mount is. */
static int end_predecessor(struct gm_supervisor *supervisor)
{
	int err = 0;

	gm_supervisor_bury(supervisor);
	if (supervisor->predecessor < 0)
		return 0;
	gm_message_say(supervisor->predecessor, GM_SV_READY, NULL);
	err = inherit(supervisor, GM_SV_COMMIT, FOR_EVER);
	if (!err) {
		close(supervisor->predecessor);
		supervisor->predecessor = -1;
	}
	return err;
}

static void resume_predecessor(struct gm_supervisor *supervisor)
{
	const struct gm_child *daemon = &supervisor->daemon;

	if (!daemon->pid || daemon->exited)
		return;
	kill(daemon->pid, SIGCONT);
	gm_message_say(daemon->channel, GM_SV_RESUME, NULL);
}

/* The successor */

static uint64_t room(void)
{
	struct rlimit limit = { 0 };

	getrlimit(RLIMIT_NOFILE, &limit);
	return limit.rlim_cur > OWN_DESCRIPTORS ? limit.rlim_cur - OWN_DESCRIPTORS : 0;
}

static int send_kept(struct gm_supervisor *supervisor, int successor, bool rest)
{
	int err = gm_store_send(&supervisor->store, successor, GM_KEPT_MOUNT, rest);

	if (!err || err == -EPIPE || err == -ECONNRESET)
		return 0;
	return fail(supervisor, "cannot pass the descriptors on: %s", strerror(-err));
}

/* All up to the commit. What the mount itself needs goes first, so that bad options pause nothing.
 */
static int try_successor(struct gm_supervisor *supervisor, int successor, const char *changes)
{
	const struct timeval patience = { HELLO_SECONDS, 0 };
	const struct gm_sv_header start = { .type = GM_SV_START,
					    .flags = supervisor->log_flags,
					    .value = room() };
	struct gm_sv_header restore = { .type = GM_SV_RESTORE };
	int err;

	setsockopt(successor, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience));
	err = send_kept(supervisor, successor, false);
	if (err)
		return err;
	gm_message_send(successor, start, changes);
	err = expect(supervisor, successor, GM_SV_HELLO, HELLO_SECONDS);
	if (!err)
		err = pause_predecessor(supervisor, &restore.flags);
	if (!err)
		err = send_kept(supervisor, successor, true);
	if (err)
		return err;
	gm_message_send(successor, restore, NULL);
	return expect(supervisor, successor, GM_SV_READY, STEP_SECONDS);
}

/* A child that has hung up is given a moment to end by itself, so that we can say how. */
static int abandon(struct gm_supervisor *supervisor, struct gm_child *child, int err)
{
	gm_child_signal(child, err == -EPIPE ? 0 : SIGKILL);
	if (err == -EPIPE)
		fail(supervisor, "%s %s, before it was ready", supervisor->program,
		     gm_child_fate(child));
	gm_child_signal(child, SIGKILL);
	return -ECANCELED;
}

int gm_handover_to_child(struct gm_supervisor *supervisor, int program, const char *changes)
{
	struct gm_child *successor = &supervisor->successor;
	int err = gm_child_start(successor, program, supervisor->program, supervisor->mountpoint);
	uint64_t max_crashes;

	if (err)
		return fail(supervisor, "cannot start a process: %s", strerror(-err));
	err = try_successor(supervisor, successor->channel, changes);
	max_crashes = supervisor->message.header.value;
	if (!err)
		err = end_predecessor(supervisor);
	if (err) {
		err = abandon(supervisor, successor, err);
		gm_child_forget(successor);
		resume_predecessor(supervisor);
		return err;
	}

	supervisor->daemon = *successor;
	successor->pid = 0;
	supervisor->max_crashes = max_crashes;
	gm_message_say(supervisor->daemon.channel, GM_SV_COMMIT, NULL);
	err = expect(supervisor, supervisor->daemon.channel, GM_SV_SERVING, STEP_SECONDS);
	supervisor->serving_since = gm_now_ns();
	if (err && !supervisor->stopping) {
		abandon(supervisor, &supervisor->daemon, err);
		supervisor->daemon.dying = true;
	}
	return err;
}

int gm_supervisor_restart(struct gm_supervisor *supervisor, bool same, const char *changes)
{
	int program = same ? gm_supervisor_fd(supervisor, GM_KEY_PROGRAM) : -1;
	int err = gm_handover_to_child(supervisor, program, changes);

	if (err)
		return gm_fail(err, "cannot start another daemon: %s", supervisor->why);
	gm_log(LOG_NOTICE, "process %d, of version %s, now serves %s", supervisor->daemon.pid,
	       supervisor->message.text, supervisor->mountpoint);
	gm_daemon_ready(&supervisor->process, supervisor->message.text);
	return 0;
}

int gm_handover_to_peer(struct gm_supervisor *supervisor, int socket)
{
	int err = try_successor(supervisor, socket, NULL);

	if (err) {
		resume_predecessor(supervisor);
		return err;
	}
	gm_supervisor_bury(supervisor);
	if (gm_message_say(socket, GM_SV_COMMIT, NULL))
		return fail(supervisor, "the new supervisor has gone");
	return 0;
}
