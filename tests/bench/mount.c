// SPDX-License-Identifier: Apache-2.0
#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <signal.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/vfs.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/bench/bench.h"
#include "tests/bench/mount.h"

#define MOUNT_SECONDS 120
#define LINE_SIZE 256

static struct bench_mount *mounts;

static pid_t start(const char *const argv[])
{
	pid_t pid;

	fflush(stdout);
	pid = fork();
	if (pid < 0)
		err(EXIT_FAILURE, "fork");
	if (pid)
		return pid;
	/* A daemon then unmounts even if we are killed. */
	prctl(PR_SET_PDEATHSIG, SIGTERM);
	dup2(open("/dev/null", O_WRONLY | O_CLOEXEC), STDOUT_FILENO);
	execvp(argv[0], (char **)argv);
	warn("%s", argv[0]);
	_exit(EXIT_FAILURE);
}

bool bench_run(const char *const argv[])
{
	int status;

	return waitpid(start(argv), &status, 0) > 0 && !status;
}

static void unmount_all(void)
{
	while (mounts)
		bench_unmount(mounts);
}

static void make_top(struct bench_mount *fs, const char *name, const char *parent, const char *dir)
{
	if (!mounts)
		atexit(unmount_all);
	*fs = (struct bench_mount){ .name = name, .next = mounts };
	snprintf(fs->top, sizeof(fs->top), "%s/gpumem-bench.XXXXXX", parent);
	if (!mkdtemp(fs->top))
		err(EXIT_FAILURE, "%s", fs->top);
	snprintf(fs->dir, sizeof(fs->dir), "%s%s", fs->top, dir);
	mounts = fs;
}

static bool is_on(const char *path, long magic)
{
	struct statfs st;

	return !statfs(path, &st) && st.f_type == magic;
}

static void start_daemon(struct bench_mount *fs, const char *const argv[])
{
	double deadline = bench_now() + MOUNT_SECONDS;

	fs->daemon = start(argv);
	while (!is_on(fs->top, FUSE_SUPER_MAGIC)) {
		if (waitpid(fs->daemon, NULL, WNOHANG))
			fs->daemon = 0;
		if (!fs->daemon || bench_now() > deadline)
			errx(EXIT_FAILURE, "%s did not mount", argv[0]);
		usleep(10000);
	}
}

static char *read_value(const char *dir, const char *name, const char *key, char line[LINE_SIZE])
{
	size_t length = strlen(key);
	char path[PATH_MAX];
	FILE *file;

	snprintf(path, sizeof(path), "%s/%s", dir, name);
	file = fopen(path, "re");
	if (!file)
		err(EXIT_FAILURE, "%s", path);
	while (fgets(line, LINE_SIZE, file)) {
		if (strncmp(line, key, length) || !strchr(" \t", line[length]))
			continue;
		fclose(file);
		line[strcspn(line, "\n")] = '\0';
		return line + length + 1;
	}
	errx(EXIT_FAILURE, "%s has no %s", path, key);
}

uint64_t bench_read_number(const char *dir, const char *name, const char *key)
{
	char line[LINE_SIZE];

	return strtoull(read_value(dir, name, key, line), NULL, 10);
}

unsigned int bench_slowdown(const char *name)
{
	static const char mark[] = "modelled, slowed ";
	const char *at = strstr(name, mark);

	return at ? (unsigned int)strtoul(at + strlen(mark), NULL, 10) : 0;
}

unsigned int bench_mount_slowdown(const struct bench_mount *fs)
{
	char name[LINE_SIZE];

	return bench_slowdown(read_value(fs->top, "sys/dev0/info", "name", name));
}

void bench_mount_gpumemfs(struct bench_mount *fs, const char *options)
{
	static char said[LINE_SIZE];
	char program[PATH_MAX], all_options[PATH_MAX], driver[LINE_SIZE], name[LINE_SIZE];
	const char *gpu;

	if (access("/dev/fuse", R_OK | W_OK)) {
		puts("skipped: no /dev/fuse");
		exit(BENCH_SKIPPED);
	}
	snprintf(program, sizeof(program), "%s/fs/gpumemfs",
		 bench_setting("GPUMEM_TEST_BUILDDIR") ?: ".");
	snprintf(all_options, sizeof(all_options), "driver=%s,%s",
		 bench_setting("GPUMEM_TEST_DRIVER") ?: "emu", options);
	make_top(fs, "gpumemfs", "/tmp", "/dev0");
	start_daemon(fs, (const char *[]){ program, fs->top, "-f", "-o", all_options, NULL });
	gpu = read_value(fs->top, "sys/dev0/info", "name", name);
	if (strcmp(gpu, said) != 0)
		printf("driver: %s (%s)\n", read_value(fs->top, "sys/dev0/info", "driver", driver),
		       gpu);
	snprintf(said, sizeof(said), "%s", gpu);
}

void bench_mount_tmpfs(struct bench_mount *fs, const char *size)
{
	char options[32];

	make_top(fs, "tmpfs", "/dev/shm", "");
	snprintf(options, sizeof(options), "size=%s", size);
	fs->mounted = !mount("tmpfs", fs->top, "tmpfs", 0, options);
	if (!is_on(fs->top, TMPFS_MAGIC))
		errx(EXIT_FAILURE, "/dev/shm is not a tmpfs");
}

void bench_mount_vramfs(struct bench_mount *fs, const char *program, const char *size)
{
	make_top(fs, "vramfs", "/tmp", "");
	start_daemon(fs, (const char *[]){ program, fs->top, size, NULL });
}

void bench_unmount(struct bench_mount *fs)
{
	struct bench_mount **link = &mounts;

	while (*link != fs)
		link = &(*link)->next;
	*link = fs->next;

	if (fs->daemon) {
		kill(fs->daemon, SIGTERM);
		waitpid(fs->daemon, NULL, 0);
		/* vramfs leaves its mount behind. */
		bench_run((const char *[]){ "fusermount3", "-uzq", fs->top, NULL });
	}
	if (fs->mounted)
		umount2(fs->top, MNT_DETACH);
	bench_run((const char *[]){ "rm", "-rf", "--one-file-system", fs->top, NULL });
}
