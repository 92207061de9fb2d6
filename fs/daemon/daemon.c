// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/daemon.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/daemon/log.h"

/* Otherwise one of our own descriptors would take a closed stream's number. */
static void open_standard_streams(void)
{
	int fd;

	do
		fd = open("/dev/null", O_RDWR);
	while (fd >= 0 && fd <= STDERR_FILENO);
	if (fd >= 0)
		close(fd);
}

/* Driver handles, staging files and clients each take descriptors. */
static void raise_file_limit(void)
{
	struct rlimit limit;

	if (getrlimit(RLIMIT_NOFILE, &limit))
		return;
	limit.rlim_cur = limit.rlim_max;
	setrlimit(RLIMIT_NOFILE, &limit);
}

static int await_child(pid_t child, int pipe)
{
	char ready;
	int status;

	if (TEMP_FAILURE_RETRY(read(pipe, &ready, 1)) == 1)
		return EXIT_SUCCESS;
	/* A child that exited has logged its own error. */
	if (waitpid(child, &status, 0) == child && WIFSIGNALED(status))
		gm_log(LOG_ERR, "the daemon died while starting: %s", strsignal(WTERMSIG(status)));
	return EXIT_FAILURE;
}

static int go_to_background(struct gm_daemon *daemon)
{
	int ends[2];
	pid_t child;

	if (pipe2(ends, O_CLOEXEC))
		return -errno;
	child = fork();
	if (child < 0)
		return -errno;
	if (child) {
		close(ends[1]);
		_exit(await_child(child, ends[0]));
	}
	close(ends[0]);
	daemon->parent = ends[1];
	setsid();
	return 0;
}

/* Every thread inherits the mask, the driver's too, so these signals reach only the signalfd. */
static int catch_signals(struct gm_daemon *daemon)
{
	struct sigaction hangup;
	sigset_t stop;

	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
	sigemptyset(&stop);
	sigaddset(&stop, SIGTERM);
	sigaddset(&stop, SIGINT);
	if (!sigaction(SIGHUP, NULL, &hangup) && hangup.sa_handler != SIG_IGN) /* as under nohup */
		sigaddset(&stop, SIGHUP);
	sigprocmask(SIG_BLOCK, &stop, NULL);
	daemon->signals = signalfd(-1, &stop, SFD_CLOEXEC);
	return daemon->signals < 0 ? -errno : 0;
}

int gm_daemon_start(struct gm_daemon *daemon, bool foreground)
{
	int err = 0;

	daemon->parent = -1;
	daemon->foreground = foreground;
	open_standard_streams();
	raise_file_limit();
	if (!foreground)
		err = go_to_background(daemon);
	if (!err)
		err = catch_signals(daemon);
	return err ? gm_fail(err, "cannot start the daemon: %s", strerror(-err)) : 0;
}

/*
 * The protocol of sd_notify(3) is one datagram. Sending it here, and not through an optional
 * libsystemd, means that no build installs a Type=notify unit that would never start.
 */
static int send_to(const char *name, const char *message)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	size_t length = strlen(name);
	int fd, err = 0;

	if (*name != '/' && *name != '@')
		return -EAFNOSUPPORT;
	if (length >= sizeof(address.sun_path))
		return -ENAMETOOLONG;
	memcpy(address.sun_path, name, length);
	if (*name == '@') /* the abstract namespace */
		*address.sun_path = '\0';

	fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	if (fd < 0)
		return -errno;
	if (sendto(fd, message, strlen(message), 0, (struct sockaddr *)&address,
		   offsetof(struct sockaddr_un, sun_path) + length) < 0)
		err = -errno;
	close(fd);
	return err;
}

/* An upgrade may leave the daemon running, so "systemctl status" says which version that is. */
static void notify_ready(const char *version)
{
	const char *name = secure_getenv("NOTIFY_SOCKET");
	char message[128];
	int err;

	snprintf(message, sizeof(message), "READY=1\nSTATUS=Version %.64s is serving\n", version);
	err = name && *name ? send_to(name, message) : 0;
	if (err)
		gm_log(LOG_WARNING, "cannot report readiness to NOTIFY_SOCKET=%s: %s", name,
		       strerror(-err));
}

void gm_daemon_detach(void)
{
	int null = open("/dev/null", O_RDWR | O_CLOEXEC);

	gm_log_to_syslog();
	if (chdir("/"))
		gm_log(LOG_WARNING, "cannot leave the working directory: %s", strerror(errno));
	if (null >= 0) {
		for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
			dup2(null, fd);
		close(null);
	}
}

void gm_daemon_ready(struct gm_daemon *daemon, const char *version)
{
	/* A daemon that forked is not systemd's service, even if it inherited NOTIFY_SOCKET. */
	if (daemon->foreground)
		notify_ready(version);
	if (daemon->parent < 0)
		return;
	gm_daemon_detach();
	if (write(daemon->parent, "", 1) != 1)
		gm_log(LOG_NOTICE, "mounted, though the command that asked for it has gone");
	close(daemon->parent);
	daemon->parent = -1;
}
