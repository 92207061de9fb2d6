// SPDX-License-Identifier: Apache-2.0
#include "fs/supervise/supervisor.h"

#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <sys/auxv.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/private_socket.h"
#include "fs/daemon/listener.h"
#include "fs/daemon/log.h"
#include "fs/fuse/mount.h"
#include "fs/supervise/changes.h"

#define SOON_NS GM_NS_PER_SECOND /* a daemon that has served for longer ends a run of crashes */
#define BACKOFF_MS 25

/* Crashes */

/* Return: whether there is to be another daemon. */
static bool count_crash(struct gm_supervisor *supervisor, bool soon)
{
	supervisor->crashes = soon ? supervisor->crashes + 1 : 1;
	return supervisor->crashes < supervisor->max_crashes;
}

static bool is_young(const struct gm_supervisor *supervisor)
{
	return gm_now_ns() - supervisor->serving_since < SOON_NS;
}

static bool is_unmounted(const struct gm_supervisor *supervisor)
{
	return poll(&(struct pollfd){ .fd = gm_supervisor_fd(supervisor, GM_KEY_FUSE) }, 1, 0) > 0;
}

/* Return: false if the daemon keeps dying. */
static bool revive(struct gm_supervisor *supervisor)
{
	bool soon = is_young(supervisor);

	gm_supervisor_bury(supervisor);
	gm_log(LOG_ERR, "the daemon %s", gm_child_fate(&supervisor->daemon));
	for (int failures = 1; count_crash(supervisor, soon); failures++) {
		if (!gm_supervisor_restart(supervisor, true, NULL))
			return true;
		if (supervisor->stopping || is_unmounted(supervisor))
			return true;
		gm_supervisor_bury(supervisor);
		gm_supervisor_wait(supervisor, -1, 0); /* for the signal of its end */
		gm_supervisor_wait(supervisor, -1, failures < 40 ? failures * BACKOFF_MS : 1000);
		soon = true;
	}
	return gm_fail(false,
		       "ending the mount, since the daemon has died %" PRIu64 " times in a row",
		       supervisor->crashes);
}

static void replace(struct gm_supervisor *supervisor)
{
	bool is_fault = supervisor->replace.flags & GM_SV_FAULT;

	supervisor->replace.type = 0;
	if (!is_fault || count_crash(supervisor, is_young(supervisor)))
		gm_supervisor_restart(supervisor, is_fault, NULL);
	else
		gm_log(LOG_ERR, "not restarting it, since that has not helped");
}

/* Return: as revive(). */
static bool supervise(struct gm_supervisor *supervisor)
{
	int listener = gm_supervisor_fd(supervisor, GM_KEY_PRIVATE_SOCKET), client;

	while (!supervisor->stopping && !supervisor->superseded && !is_unmounted(supervisor)) {
		if (!supervisor->daemon.pid || supervisor->daemon.dying) {
			if (!revive(supervisor))
				return false;
		} else if (supervisor->replace.type) {
			replace(supervisor);
		} else if (gm_supervisor_wait(supervisor, listener, -1) &&
			   (client = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0) {
			gm_supervisor_answer(supervisor, client);
			close(client);
		}
	}
	return true;
}

/* The end */

static void let_go(struct gm_supervisor *supervisor, enum gm_mount_key key)
{
	gm_store_remove(&supervisor->store, (struct gm_sv_name){ GM_KEPT_MOUNT, key });
}

static struct sockaddr_un stop_listening(struct gm_supervisor *supervisor, enum gm_mount_key key)
{
	struct sockaddr_un address = gm_listener_address(gm_supervisor_fd(supervisor, key));

	let_go(supervisor, key);
	return address;
}

/* Return: whether the daemon, if there was one, ended well. */
static bool end_mount(struct gm_supervisor *supervisor)
{
	struct sockaddr_un private = stop_listening(supervisor, GM_KEY_PRIVATE_SOCKET);
	struct sockaddr_un public = stop_listening(supervisor, GM_KEY_SOCKET);
	struct gm_child *daemon = &supervisor->daemon;
	/* Once a mount has gone, the kernel gives its number to the next, perhaps at this path. */
	bool is_mounted = !is_unmounted(supervisor);
	bool good = true;

	gm_listener_clear_dead(&private);
	let_go(supervisor, GM_KEY_FUSE);
	let_go(supervisor, GM_KEY_CUSE);
	if (is_mounted)
		gm_mount_remove(supervisor->mountpoint, supervisor->device);
	if (daemon->pid) {
		gm_message_say(daemon->channel, GM_SV_STOP, NULL);
		while (!daemon->dying)
			gm_supervisor_wait(supervisor, -1, -1);
		shutdown(daemon->channel, SHUT_WR); /* its guard is not dismissed */
		while (!daemon->exited)
			gm_supervisor_wait(supervisor, -1, -1);
		good = !daemon->status;
		if (WIFSIGNALED(daemon->status))
			gm_log(LOG_ERR, "the daemon %s", gm_child_fate(daemon));
	}
	gm_listener_clear_dead(&public);
	return good;
}

/* A service manager would start again what exits, and that would take the mount back. */
static void idle(struct gm_supervisor *supervisor)
{
	gm_store_clear(&supervisor->store);
	gm_log(LOG_NOTICE, "%s has been taken over; waiting for a signal", supervisor->mountpoint);
	while (!supervisor->stopping)
		gm_supervisor_wait(supervisor, -1, -1);
}

/* The start */

/* Links are left unresolved, since an upgrade may point one elsewhere. */
static int find_program(char path[PATH_MAX])
{
	const char *name = (const char *)getauxval(AT_EXECFN);
	char here[PATH_MAX] = "";

	if (*name != '/' && !getcwd(here, sizeof(here)))
		return gm_fail(-EIO, "cannot tell where %s is: %s", name, strerror(errno));
	if (snprintf(path, PATH_MAX, "%s%s%s", here, *here ? "/" : "", name) >= PATH_MAX)
		return gm_fail(-ENAMETOOLONG, "%s: %s", name, strerror(ENAMETOOLONG));
	return 0;
}

static int watch_children(struct gm_supervisor *supervisor)
{
	sigset_t set;

	signal(SIGCHLD, SIG_DFL);
	sigemptyset(&set);
	sigaddset(&set, SIGCHLD);
	sigprocmask(SIG_BLOCK, &set, NULL);
	supervisor->children = signalfd(-1, &set, SFD_CLOEXEC);
	return supervisor->children < 0 ? gm_fail(-EIO, "cannot start: %s", strerror(errno)) : 0;
}

static int listen_privately(struct gm_supervisor *supervisor, const struct gm_options *options)
{
	const struct gm_sv_name name = { GM_KEPT_MOUNT, GM_KEY_PRIVATE_SOCKET };
	struct gm_listener listener;
	int err =
		gm_listener_open(&listener, options->private_socket, supervisor->mountpoint, true);

	if (!err && !gm_store_put(&supervisor->store, name, listener.fd))
		err = gm_fail(-ENOMEM, "cannot start: %s", strerror(ENOMEM));
	return err;
}

/* Whoever answers chooses the driver that we load, so it must be ourselves. */
static int join(struct gm_supervisor *supervisor, const struct gm_options *options)
{
	const char *dir = supervisor->mountpoint;
	char why[PATH_MAX + 256];
	int fd = gm_private_connect(dir, options->private_socket, why, sizeof(why));

	if (fd < 0)
		return gm_fail(fd, "cannot take over %s: %s", dir, why);
	supervisor->predecessor = fd;
	if (gm_peer_uid(fd) != getuid())
		return gm_fail(-EPERM, "cannot take over %s: another user mounted it", dir);
	if (gm_handover_begin(supervisor, gm_mount_device(dir)))
		return gm_fail(-ECANCELED, "cannot take over %s: %s", dir, supervisor->why);
	return 0;
}

static int start_daemon(struct gm_supervisor *supervisor, const struct gm_options *options)
{
	bool is_takeover = supervisor->predecessor >= 0;
	char *changes = gm_changes_list(options, is_takeover);
	int err;

	if (!changes)
		return -EINVAL;
	supervisor->log_flags = options->foreground ? 0 : GM_SV_DETACH;
	err = gm_handover_to_child(supervisor, -1, changes);
	free(changes);
	if (err && is_takeover)
		gm_log(LOG_ERR, "cannot take over %s: %s", supervisor->mountpoint, supervisor->why);
	else if (err)
		gm_log(LOG_ERR, "%s", supervisor->why);
	if (supervisor->predecessor >= 0)
		gm_message_say(supervisor->predecessor, GM_SV_FAILED, supervisor->why);
	if (!supervisor->device && supervisor->daemon.pid)
		supervisor->device = gm_mount_device(supervisor->mountpoint);
	if (err && (supervisor->predecessor >= 0 || gm_supervisor_fd(supervisor, GM_KEY_SETUP) < 0))
		return err;

	/* It serves before it says so: after the commit there are files to keep, though it died. */
	if (err && !supervisor->stopping && !revive(supervisor))
		return err;
	gm_daemon_ready(&supervisor->process, PACKAGE_VERSION);
	supervisor->log_flags = options->foreground ? 0 : GM_SV_SYSLOG;
	return 0;
}

static int check_options(const struct gm_options *options)
{
	if (!fnmatch("/dev/fd/[0-9]*", options->mountpoint, FNM_PATHNAME))
		return gm_fail(-EINVAL, "supervise: name a directory, and not a descriptor");
	for (unsigned int i = 0; i < options->fuse_count; i++)
		if (!strcmp(options->fuse[i], "auto_unmount"))
			return gm_fail(
				-EINVAL,
				"auto_unmount would end a supervised mount at its first restart");
	return 0;
}

int gm_supervise(const struct gm_options *options)
{
	static struct gm_supervisor one = { .predecessor = -1 };
	struct gm_supervisor *supervisor = &one;
	char *dir = supervisor->mountpoint;
	int found;
	bool good;

	if (check_options(options) || find_program(supervisor->program))
		return EXIT_FAILURE;
	found = gm_mount_prepare(options->mountpoint, dir, options->takeover);
	if (found < 0 || gm_daemon_start(&supervisor->process, options->foreground) ||
	    watch_children(supervisor) ||
	    (found ? join(supervisor, options) : listen_privately(supervisor, options)))
		return EXIT_FAILURE;

	good = !start_daemon(supervisor, options) && supervise(supervisor);
	if (supervisor->superseded)
		idle(supervisor);
	else if (supervisor->predecessor < 0)
		good &= end_mount(supervisor);
	gm_store_clear(&supervisor->store);
	return good ? EXIT_SUCCESS : EXIT_FAILURE;
}
