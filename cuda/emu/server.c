// SPDX-License-Identifier: Apache-2.0
/* The server's side of machine.h: a thread that answers clients, and never waits for any one. */
#include <inttypes.h>
#include <poll.h>
#include <string.h>
#include <sys/random.h>

#include "cuda/emu/machine.h"

#define MAX_WAITING 64
#define RETRY_NS 10000000

static uint64_t machine;
static int listener = -1;

static void reply(int client)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
	struct emu_question question;
	struct msghdr message = {
		.msg_iov = &(struct iovec){ &question, sizeof(question) },
		.msg_iovlen = 1,
		.msg_control = control,
		/* CMSG_SPACE() would admit a second descriptor. */
		.msg_controllen = CMSG_LEN(sizeof(int)),
	};
	ssize_t size = recvmsg(client, &message, MSG_CMSG_CLOEXEC);
	const struct cmsghdr *header = size < 0 ? NULL : CMSG_FIRSTHDR(&message);
	struct emu_answer answer = { .verdict = EMU_UNCOUNTED };
	struct ucred peer;
	int fd = -1;

	if (header && header->cmsg_type == SCM_RIGHTS && header->cmsg_len == CMSG_LEN(sizeof(fd)))
		memcpy(&fd, CMSG_DATA(header), sizeof(fd));
	if (size == sizeof(question) && question.machine == machine &&
	    !getsockopt(client, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) })) {
		emu_lock();
		emu_usage_answer(&question, peer.pid, fd, &answer);
		emu_unlock();
	}
	/* Close before answering, so that the client's descriptor is the file's last reference. */
	if (fd >= 0)
		close(fd);
	send(client, &answer, emu_answer_size(&answer), MSG_NOSIGNAL);
}

/* @waiting has the oldest connection first. */
static void hang_up(struct pollfd *waiting, size_t *count, size_t index)
{
	close(waiting[index].fd);
	memmove(&waiting[index], &waiting[index + 1], (--*count - index) * sizeof(*waiting));
}

static void admit(struct pollfd *waiting, size_t *count)
{
	int client = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);

	if (client < 0) {
		emu_sleep_until(emu_now() + RETRY_NS); /* out of descriptors, most likely */
		return;
	}
	if (*count == MAX_WAITING)
		hang_up(waiting, count, 0);
	waiting[(*count)++] = (struct pollfd){ .fd = client, .events = POLLIN };
}

static void *serve(void *unused __attribute__((unused)))
{
	struct pollfd polled[1 + MAX_WAITING] = { { .fd = listener, .events = POLLIN } };
	struct pollfd *waiting = polled + 1;
	size_t count = 0;

	pthread_setname_np(pthread_self(), "gpumem-emu-srv");
	for (;;) {
		if (poll(polled, 1 + count, -1) < 0) {
			emu_sleep_until(emu_now() + RETRY_NS);
			continue;
		}
		for (size_t i = count; i--;) {
			if (waiting[i].revents) {
				reply(waiting[i].fd);
				hang_up(waiting, &count, i);
			}
		}
		if (polled[0].revents)
			admit(waiting, &count);
	}
	return NULL;
}

/* Return: 0 or an errno. */
static int become_server(void)
{
	struct sockaddr_un address;
	int err;

	if (!emu_usage_open() || getrandom(&machine, sizeof(machine), 0) < 0)
		return errno;
	machine = machine >> 1 | 1; /* a setting is a positive int64_t */
	listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (listener < 0)
		return errno;
	if (bind(listener, (struct sockaddr *)&address, emu_machine_address(machine, &address)) ||
	    listen(listener, SOMAXCONN))
		err = errno;
	else
		err = emu_thread_start(serve, NULL);
	if (err) {
		close(listener);
		listener = -1;
	}
	return err;
}

static void describe(char *text, size_t size)
{
	size_t used = 0;

	if (listener >= 0)
		used += snprintf(text, size, "GPUMEM_EMU_MACHINE=%" PRIu64 "\n", machine);
	if (!emu.slowdown)
		return;
	used += snprintf(
		text + used, size - used,
		"GPUMEM_EMU_SLOWDOWN=%" PRId64 "\nGPUMEM_EMU_COST_LIST=", (int64_t)emu.slowdown);
	for (int i = 0; i < EMU_COSTS; i++)
		used += snprintf(text + used, size - used, "%" PRId64 "%c", (int64_t)emu.costs[i],
				 i + 1 < EMU_COSTS ? ',' : '\n');
}

const char *gpumem_emu_share(void)
{
	static char settings[512];

	if (!emu.started || emu.forked)
		return "";
	emu_lock();
	if (!emu.serving) {
		int err = become_server();

		if (err)
			emu_complain("each process will have the GPUs' memory to itself: %s",
				     err == EMFILE ? "out of descriptors or inotify instances" :
						     strerror(err));
		emu.serving = true;
		emu_client_join(0);
		describe(settings, sizeof(settings));
	}
	emu_unlock();
	return settings;
}
