// SPDX-License-Identifier: Apache-2.0
/* The supervisor: runs each case in a child, cleans up after it and prints TAP. */
#include <err.h>
#include <errno.h>
#include <fnmatch.h>
#include <ftw.h>
#include <mntent.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/harness_case.h"

enum {
	EXIT_USAGE = 2,
	EXIT_SKIP = 4
};

struct session {
	const char *pattern;
	unsigned int selected, passed, failed, skipped;
};

/* One case with one variant. */
struct run {
	const struct th_case *test;
	const void *variant;
	char name[256];
};

static struct th_case *cases, **last_case = &cases;

void th_add_case(struct th_case *test)
{
	*last_case = test;
	last_case = &test->next;
}

void th_add_variant(struct th_variant *variant)
{
	struct th_variant **last = &variant->fixture->variants;

	while (*last)
		last = &(*last)->next;
	*last = variant;
}

/* MNT_FORCE aborts the FUSE connection, which frees a daemon or client that SIGKILL cannot. */
static bool unmount(char *path)
{
	char *argv[] = { "fusermount3", "-uzq", path, NULL };
	int status;
	pid_t pid;

	if (!umount2(path, MNT_FORCE | MNT_DETACH))
		return true;
	return !posix_spawnp(&pid, argv[0], NULL, NULL, argv, environ) &&
	       waitpid(pid, &status, 0) == pid && !status;
}

static bool belongs_to_case(const struct th_report *report, const char *path)
{
	size_t length = strlen(report->scratch);

	for (unsigned int i = 0; i < report->nr_mounts && i < TH_MAX_MOUNTS; i++)
		if (!strcmp(path, report->mounts[i]))
			return true;
	return !strncmp(path, report->scratch, length) && (!path[length] || path[length] == '/');
}

static bool unmount_one(const struct th_report *report)
{
	FILE *table = setmntent("/proc/self/mounts", "re");
	struct mntent *entry;
	bool done = false;

	if (!table)
		return false;
	while (!done && (entry = getmntent(table)))
		done = belongs_to_case(report, entry->mnt_dir) && unmount(entry->mnt_dir);
	endmntent(table);
	return done;
}

static int remove_entry(const char *path, const struct stat *st __attribute__((unused)),
			int type __attribute__((unused)), struct FTW *at __attribute__((unused)))
{
	if (remove(path))
		warn("cannot remove %s", path);
	return 0;
}

static void make_scratch(struct th_report *report)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/gpumem-test.XXXXXX", getenv("TMPDIR") ?: "/tmp");
	/* Searchable by all, for cases that change their user. */
	if (!mkdtemp(path) || chmod(path, 0755) || !realpath(path, report->scratch))
		err(EXIT_FAILURE, "cannot make %s", path);
}

/* Return: SIGCHLD once @pid has ended, a signal that tells us to stop, or -1 on timeout. */
static int await_case(pid_t pid, const sigset_t *signals, unsigned int seconds)
{
	struct timespec timeout = { .tv_sec = seconds };

	for (;;) {
		int signo = sigtimedwait(signals, NULL, &timeout);
		siginfo_t info = { 0 };

		if (signo < 0 && errno == EINTR)
			continue;
		if (signo != SIGCHLD)
			return signo;
		/* Left unreaped, so that its group's number stays ours to kill. */
		if (waitid(P_PID, pid, &info, WEXITED | WNOHANG | WNOWAIT) || info.si_pid)
			return signo;
	}
}

static bool ended_well(const struct th_report *report, int status)
{
	if (WIFSIGNALED(status))
		printf("# killed by signal: %s\n", strsignal(WTERMSIG(status)));
	else if (status)
		printf("# exited with status %d\n", WEXITSTATUS(status));
	else if (!report->finished)
		printf("# exited before its end\n");
	return !status && report->finished && !report->failed;
}

static bool supervise(const struct run *run, struct th_report *report)
{
	unsigned int seconds = run->test->seconds * th_time_scale();
	sigset_t signals, before;
	int signo, status = 0;
	pid_t pid;

	sigemptyset(&signals);
	sigaddset(&signals, SIGCHLD);
	sigaddset(&signals, SIGHUP);
	sigaddset(&signals, SIGINT);
	sigaddset(&signals, SIGTERM);
	sigprocmask(SIG_BLOCK, &signals, &before);
	make_scratch(report);

	pid = fork();
	if (pid < 0)
		err(EXIT_FAILURE, "fork");
	setpgid(pid, pid);
	if (!pid) {
		sigprocmask(SIG_SETMASK, &before, NULL);
		dup2(STDERR_FILENO, STDOUT_FILENO); /* nothing that a case prints is TAP */
		th_run_case(run->test, run->variant, report);
	}

	signo = await_case(pid, &signals, seconds);
	kill(-pid, SIGKILL);
	while (unmount_one(report))
		;
	waitpid(pid, &status, 0);
	nftw(report->scratch, remove_entry, 16, FTW_DEPTH | FTW_MOUNT | FTW_PHYS);
	sigprocmask(SIG_SETMASK, &before, NULL);

	if (signo == SIGCHLD)
		return ended_well(report, status);
	if (signo > 0)
		raise(signo);
	else
		printf("# timed out after %u s\n", seconds);
	return false;
}

static void execute(struct session *session, const struct run *run)
{
	unsigned int number = session->passed + session->failed + session->skipped + 1;
	struct th_report *report = mmap(NULL, sizeof(*report), PROT_READ | PROT_WRITE,
					MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (report == MAP_FAILED)
		err(EXIT_FAILURE, "mmap");
	if (!supervise(run, report)) {
		session->failed++;
		printf("not ok %u %s\n", number, run->name);
	} else if (*report->skipped) {
		session->skipped++;
		printf("ok %u %s # SKIP %.*s\n", number, run->name,
		       (int)strcspn(report->skipped, "\n"), report->skipped);
	} else {
		session->passed++;
		printf("ok %u %s\n", number, run->name);
	}
	munmap(report, sizeof(*report));
}

static void count(struct session *session, const struct run *run __attribute__((unused)))
{
	session->selected++;
}

static void list(struct session *session __attribute__((unused)), const struct run *run)
{
	puts(run->name);
}

static void for_each_run(struct session *session,
			 void (*visit)(struct session *session, const struct run *run))
{
	for (const struct th_case *test = cases; test; test = test->next) {
		const struct th_fixture *fixture = test->fixture;
		const struct th_variant *variant = fixture ? fixture->variants : NULL;

		do {
			struct run run = { test, variant ? variant->value : NULL, "" };

			snprintf(run.name, sizeof(run.name), "%s%s%s%s%s",
				 fixture ? fixture->name : "", fixture ? "." : "",
				 variant ? variant->name : "", variant ? "." : "", test->name);
			if (!fnmatch(session->pattern, run.name, 0))
				visit(session, &run);
		} while (variant && (variant = variant->next));
	}
}

int th_main(int argc, char **argv)
{
	struct session session = { .pattern = "*" };
	bool only_list = false;
	int option;

	while ((option = getopt(argc, argv, "lr:")) == 'l' || option == 'r') {
		if (option == 'l')
			only_list = true;
		else
			session.pattern = optarg;
	}
	if (option != -1 || optind < argc)
		errx(EXIT_USAGE, "options: -l lists the cases; -r NAME runs one, or a pattern's");

	for_each_run(&session, count);
	if (!session.selected)
		errx(EXIT_USAGE, "no case matches '%s'; -l lists them", session.pattern);
	if (only_list) {
		for_each_run(&session, list);
		return EXIT_SUCCESS;
	}

	setvbuf(stdout, NULL, _IOLBF, 0);
	printf("TAP version 13\n1..%u\n", session.selected);
	for_each_run(&session, execute);
	printf("# Totals: pass:%u fail:%u xfail:0 xpass:0 skip:%u error:0\n", session.passed,
	       session.failed, session.skipped);
	if (session.failed)
		return EXIT_FAILURE;
	return session.passed ? EXIT_SUCCESS : EXIT_SKIP;
}
