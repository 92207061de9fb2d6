// SPDX-License-Identifier: Apache-2.0
/* Read only status and comm: other files in /proc can block on a client that waits for us. */
#include "fs/daemon/process.h"

#include <errno.h>
#include <linux/capability.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE *open_proc(pid_t pid, const char *name)
{
	char path[64];

	snprintf(path, sizeof(path), "/proc/%d/%s", pid, name);
	return fopen(path, "re");
}

/* Return: the line that begins with @key, for the caller to free, or NULL. */
static char *status_line(pid_t thread, const char *key)
{
	FILE *status = open_proc(thread, "status");
	bool found = false;
	char *line = NULL;
	size_t size = 0;

	if (!status)
		return NULL;
	while (!found && getline(&line, &size, status) > 0)
		found = !strncmp(line, key, strlen(key));
	fclose(status);
	if (found)
		return line;
	free(line);
	return NULL;
}

/* Signal 0 only tests whether the thread exists. */
static bool has_thread(pid_t pid, pid_t thread)
{
	return pid > 0 && (!tgkill(pid, thread, 0) || errno == EPERM);
}

/* This runs for every open, and reading /proc would double its cost, so try two guesses first. */
pid_t gm_process_of(pid_t thread)
{
	static __thread pid_t last;
	char *line;

	if (!thread || has_thread(thread, thread))
		return thread;
	if (has_thread(last, thread))
		return last;
	line = status_line(thread, "Tgid:");
	last = line ? (pid_t)strtol(line + strlen("Tgid:"), NULL, 10) : 0;
	free(line);
	return has_thread(last, thread) ? last : 0;
}

bool gm_process_exists(pid_t pid)
{
	return has_thread(pid, pid);
}

void gm_process_name(pid_t pid, char name[GM_COMM_SIZE])
{
	FILE *comm = open_proc(pid, "comm");
	size_t length = comm ? fread(name, 1, GM_COMM_SIZE, comm) : 0;

	if (comm)
		fclose(comm);
	if (length < 2) {
		snprintf(name, GM_COMM_SIZE, "unknown");
		return;
	}
	name[length - 1] = '\0'; /* in place of the newline */
	for (char *c = name; *c; c++)
		if (*c <= ' ' || *c > '~' || *c == '/' || (c == name && strchr(".-", *c)))
			*c = '_';
}

bool gm_process_in_group(pid_t thread, gid_t gid)
{
	char *line = status_line(thread, "Groups:"), word[16];
	bool found;

	if (!line)
		return false;
	if (line[strlen("Groups:")] == '\t')
		line[strlen("Groups:")] = ' ';
	snprintf(word, sizeof(word), " %u ", gid);
	found = strstr(line, word);
	free(line);
	return found;
}

bool gm_process_credentials(pid_t thread, struct gm_credentials *credentials)
{
	char *ids = status_line(thread, "Uid:"), *capabilities = status_line(thread, "CapEff:");
	bool found = ids && capabilities;

	if (found) {
		char *at = ids + strlen("Uid:");

		credentials->real = (uid_t)strtoul(at, &at, 10);
		credentials->effective = (uid_t)strtoul(at, &at, 10);
		credentials->saved = (uid_t)strtoul(at, &at, 10);
		credentials->has_cap_kill =
			strtoull(capabilities + strlen("CapEff:"), NULL, 16) >> CAP_KILL & 1;
		found = *at == '\t'; /* a fourth ID follows */
	}
	free(ids);
	free(capabilities);
	return found;
}

static uint64_t signal_bit(int number)
{
	return 1ull << (number - 1);
}

bool gm_process_is_signalled(pid_t thread)
{
	const uint64_t harmless = signal_bit(SIGSTOP) | signal_bit(SIGTSTP) | signal_bit(SIGTTIN) |
				  signal_bit(SIGTTOU) | signal_bit(SIGCONT) | signal_bit(SIGCHLD) |
				  signal_bit(SIGURG) | signal_bit(SIGWINCH);
	static const char *const keys[] = { "SigPnd:", "ShdPnd:", "SigBlk:", "SigIgn:", "SigCgt:" };
	enum {
		OWN,
		SHARED,
		BLOCKED,
		IGNORED,
		CAUGHT,
		SETS
	};
	FILE *status = open_proc(thread, "status");
	uint64_t sets[SETS] = { 0 };
	unsigned int found = 0;
	char *line = NULL;
	size_t size = 0;

	if (!status)
		return true;
	while (found < SETS && getline(&line, &size, status) > 0) {
		size_t length = strlen(keys[found]);

		if (!strncmp(line, keys[found], length))
			sets[found++] = strtoull(line + length, NULL, 16);
	}
	free(line);
	fclose(status);
	return found < SETS || (sets[OWN] | sets[SHARED]) & ~sets[BLOCKED] & ~sets[IGNORED] &
				       (sets[CAUGHT] | ~harmless);
}
