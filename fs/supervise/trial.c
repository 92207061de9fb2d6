// SPDX-License-Identifier: Apache-2.0
#include "fs/supervise/trial.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "fs/supervise/message.h"

#define GPU_PREFIX "/dev/nvidia"

static struct gm_cuda *load_in_child(const struct gm_cuda_config *config)
{
	struct gm_cuda *cuda;
	char why[1024];

	prctl(PR_SET_PDEATHSIG, SIGKILL);
	if (gm_cuda_load(config, &cuda, why, sizeof(why)))
		_exit(1);
	return cuda;
}

static bool has_opened_a_gpu(void)
{
	bool found = false;
	glob_t links;

	glob("/proc/self/fd/*", GLOB_NOSORT, NULL, &links);
	for (size_t i = 0; !found && i < links.gl_pathc; i++) {
		char path[64] = "";

		found = readlink(links.gl_pathv[i], path, sizeof(path) - 1) > 0 &&
			!fnmatch(GPU_PREFIX "*", path, 0);
	}
	globfree(&links);
	return found;
}

static void send_one(int socket, uint64_t kind, uint64_t key, int fd)
{
	if (fd >= 0)
		gm_message_send_kept(socket, GM_SV_KEEP, &(struct gm_sv_name){ kind, key }, &fd, 1);
}

/* The GPUs are opened anew: a copy of the driver's own descriptor would keep its context alive. */
static _Noreturn void export_and_die(const struct gm_cuda_config *config, int socket)
{
	glob_t gpus = { 0 };

	send_one(socket, GM_KEPT_CORE, 0, gm_cuda_trial_export(load_in_child(config)));
	if (has_opened_a_gpu())
		glob(GPU_PREFIX "[0-9]*", 0, NULL, &gpus);
	for (size_t i = 0; i < gpus.gl_pathc; i++)
		send_one(socket, GM_KEPT_GPU,
			 strtoul(gpus.gl_pathv[i] + strlen(GPU_PREFIX), NULL, 10),
			 open(gpus.gl_pathv[i], O_RDWR | O_CLOEXEC));
	raise(SIGKILL);
	_exit(1);
}

/* Return: the memory of an exporter that has gone, or -1. */
static int get_orphan(const struct gm_cuda_config *config, struct gm_keeper *keeper)
{
	struct gm_message message;
	int ends[2], memory = -1;
	pid_t child;

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
		return -1;
	child = fork();
	if (!child)
		export_and_die(config, ends[1]);
	close(ends[1]);
	while (gm_message_receive(ends[0], &message, 0) == GM_SV_KEEP) {
		if (message.names->kind == GM_KEPT_CORE) {
			memory = *message.fds;
			continue;
		}
		gm_keeper_keep(keeper, GM_KEPT_GPU, message.names->key, *message.fds);
		gm_message_discard(&message);
	}
	close(ends[0]);
	if (child > 0)
		waitpid(child, NULL, 0);
	return memory;
}

bool gm_trial_run(const struct gm_cuda_config *config, struct gm_keeper *keeper)
{
	int memory = get_orphan(config, keeper), status;
	pid_t child;

	if (memory < 0)
		return false;
	child = fork();
	if (!child)
		_exit(!gm_cuda_trial_check(load_in_child(config), memory));
	close(memory);
	return child > 0 && waitpid(child, &status, 0) == child && !status;
}
