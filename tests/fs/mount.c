// SPDX-License-Identifier: Apache-2.0
#include <mntent.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/wait.h>

#include "tests/fs/mount.h"

/* mount.sh and mount.py look for the same words. */
static const char *const complaints[] = { "Sanitizer", "runtime error:", "gpumem-emu:" };

static const char *running_log;
static pid_t running_case;

static void show_log(const char *path)
{
	char *text = text_read(path), *rest;

	for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
		fprintf(stderr, "# daemon: %s\n", line);
}

/* A failed assertion leaves the case with its daemon running. */
static void show_running_log(void)
{
	if (running_log && getpid() == running_case)
		show_log(running_log);
}

static void prepare(struct mount *mount)
{
	static unsigned int count;

	if (access("/dev/fuse", R_OK | W_OK))
		th_skip("no FUSE: /dev/fuse: %m");
	if (!running_case) {
		running_case = getpid();
		atexit(show_running_log);
	}
	if (mount->root)
		return;
	mount->root = th_format("%s/mount%u", th_scratch(), count++);
	mount->log = th_format("%s.log", mount->root);
	mount->control = th_format("%s.control", mount->root);
	ASSERT_OK(mkdir(mount->root, 0755));
	ASSERT_TRUE(mount->emu = gm_emu_control_open(mount->control));
}

struct gm_emu_control *mount_emulator(struct mount *mount)
{
	if (th_on_gpu())
		th_skip("only for the emulator");
	prepare(mount);
	return mount->emu;
}

static void spawn(struct mount *mount, const char *options)
{
	const char *daemon = th_format("%s/%s", th_build_dir(), mount->daemon ?: "fs/gpumemfs");
	const char *driver = th_on_gpu() ? "cuda" : mount->fast ? "emu" : "emu,emu_strict";
	int log = file_open(mount->log, O_WRONLY | O_CREAT | O_TRUNC | O_APPEND);

	options = th_format("driver=%s,chardev=none,socket=%s.socket%s%s", driver, mount->root,
			    *options ? "," : "", options);
	mount->pid = child_start();
	if (!mount->pid) {
		dup2(log, STDOUT_FILENO);
		dup2(log, STDERR_FILENO);
		setenv("GPUMEM_EMU_CONTROL", mount->control, 1);
		execl(daemon, daemon, mount->root, "-f", "-o", options, NULL);
		perror(daemon);
		_exit(127);
	}
	close(log);
	running_log = mount->log;
}

static bool has_exited(const struct mount *mount)
{
	siginfo_t info = { 0 };

	ASSERT_OK(waitid(P_PID, mount->pid, &info, WEXITED | WNOHANG | WNOWAIT));
	return info.si_pid;
}

static void reap(struct mount *mount, int expected)
{
	bool clean = true;
	int status;

	ASSERT_TRUE(EVENTUALLY(has_exited(mount)));
	status = child_result(mount->pid);
	mount->pid = 0;
	running_log = NULL;
	for (size_t i = 0; i < ARRAY_SIZE(complaints); i++)
		clean &= !strstr(mount_log(mount), complaints[i]);
	EXPECT_TRUE(clean && (expected ? status == 1 || status == 2 : !status))
	{
		TH_LOG("the daemon's status was %d", status);
		show_log(mount->log);
	}
	EXPECT_EQ(0, mount->emu->violations);
	EXPECT_FALSE(mount_present(mount));
}

bool mount_try(struct mount *mount, const char *options)
{
	struct statvfs st;
	const char *sys;

	if (strstr(options, "emu_"))
		mount_emulator(mount);
	prepare(mount);
	sys = th_format("%s/sys", mount->root);
	ASSERT_OK(chdir("/"));
	spawn(mount, options);
	/* Unlike stat, this is not answered from what the kernel remembers of a dead mount. */
	ASSERT_TRUE(EVENTUALLY(!statvfs(sys, &st) || has_exited(mount)));
	if (has_exited(mount)) {
		reap(mount, EXIT_FAILURE);
		return false;
	}
	ASSERT_OK(chdir(mount->root));
	return true;
}

void mount_excuse_libfuse(void)
{
	const char *path = th_format("%s/suppressions", th_scratch());

	dprintf(file_open(path, O_WRONLY | O_CREAT | O_TRUNC), "leak:fuse_session_mount\n");
	setenv("LSAN_OPTIONS", th_format("suppressions=%s:print_suppressions=0", path), 1);
}

void mount_start(struct mount *mount, const char *options)
{
	ASSERT_TRUE(mount_try(mount, options)) show_log(mount->log);
}

void mount_finish(struct mount *mount)
{
	ASSERT_OK(chdir("/"));
	reap(mount, EXIT_SUCCESS);
}

void mount_stop(struct mount *mount)
{
	if (!mount->pid)
		return;
	ASSERT_OK(kill(mount->pid, SIGTERM));
	mount_finish(mount);
}

bool mount_unmount(struct mount *mount)
{
	ASSERT_OK(chdir("/"));
	if (!geteuid())
		return !umount(mount->root);
	return !child_result(
		IN_CHILD(execlp("fusermount3", "fusermount3", "-uq", mount->root, NULL)));
}

bool mount_present(const struct mount *mount)
{
	FILE *table = setmntent("/proc/self/mounts", "re");
	const struct mntent *entry;
	bool found = false;

	ASSERT_TRUE(table);
	while (!found && (entry = getmntent(table)))
		found = !strcmp(entry->mnt_dir, mount->root);
	endmntent(table);
	return found;
}

int64_t mount_daemon_figure(const char *key)
{
	const char *line = strstr(text_read("sys/daemon"), th_format("%s ", key));

	ASSERT_TRUE(line);
	return strtoll(line + strlen(key), NULL, 10);
}

static void replace_daemon(int number)
{
	int64_t restarts = mount_daemon_figure("restarts");

	ASSERT_OK(kill((pid_t)mount_daemon_figure("pid"), number));
	ASSERT_TRUE(EVENTUALLY(mount_daemon_figure("restarts") > restarts));
}

void mount_crash(void)
{
	replace_daemon(SIGKILL);
}

void mount_restart(void)
{
	replace_daemon(SIGTERM);
}

void mount_look_up_again(const char *path)
{
	int fd;

	ASSERT_EQ(0, file_make("dev0/stale", 0, 1));
	fd = file_open("dev0/stale", O_PATH);
	ASSERT_OK(unlink("dev0/stale"));
	EXPECT_ERRNO(ESTALE, open(th_format("/proc/self/fd/%d", fd), O_RDONLY));
	EXPECT_ERRNO(EEXIST, open(path, O_CREAT | O_EXCL, 0600));
	close(fd);
}

const char *mount_log(const struct mount *mount)
{
	return text_read(mount->log);
}

/* Return: the rest of the line of the file at @path that begins with the word @key, or NULL. */
static const char *lookup(const char *path, const char *key)
{
	char *text = text_read(path), *rest;
	size_t length = strlen(key);

	for (char *line = strtok_r(text, "\n", &rest); line; line = strtok_r(NULL, "\n", &rest))
		if (!strncmp(line, key, length) && strchr(" \t", line[length]))
			return line + length + strspn(line + length, " \t");
	return NULL;
}

static uint64_t lookup_number(const char *path, const char *key)
{
	const char *value = lookup(path, key);

	ASSERT_TRUE(value) TH_LOG("%s has no %s", path, key);
	return strtoull(value, NULL, 10);
}

uint64_t mount_stat(unsigned int device, const char *key)
{
	return lookup_number(th_format("sys/dev%u/stats", device), key);
}

const char *mount_info(unsigned int device, const char *key)
{
	return lookup(th_format("sys/dev%u/info", device), key);
}

uint64_t mount_daemon_status(const struct mount *mount, const char *key)
{
	return lookup_number(th_format("/proc/%d/status", mount->pid), key);
}
