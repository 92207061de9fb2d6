// SPDX-License-Identifier: Apache-2.0
/*
 * A client's side of the protocol in machine.h. A client also counts its own memory, and uses only
 * that count if the server cannot be reached or has exited.
 *
 * The server keeps each charge for as long as a memfd exists. For memory that can be exported, that
 * is the memfd of the memory itself, so the charge follows it into other processes. Any other
 * charge uses a "token": an empty memfd that one mapping keeps alive. Exportable memory uses a
 * token too if the server belongs to another user, who must not be able to read it.
 */
#include <poll.h>
#include <string.h>

#include "cuda/emu/machine.h"

#define NS_PER_MS 1000000
#define PATIENCE_NS ((uint64_t)2 * EMU_NS_PER_SECOND)
#define ABSENCE_NS ((uint64_t)10 * EMU_NS_PER_SECOND)

static uint64_t machine;
static uint64_t absent_until; /* after a timeout, do not ask the server before this time */
static LIST_HEAD(, emu_charge) charges;

static int call_server(void)
{
	struct sockaddr_un address;
	int server;

	if (!machine || emu_now() < absent_until)
		return -1;
	server = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (server < 0 ||
	    !connect(server, (struct sockaddr *)&address, emu_machine_address(machine, &address)))
		return server;
	close(server);
	return -1;
}

static bool send_question(int server, struct emu_question *question, int fd)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(fd))] = { 0 };
	struct msghdr message = { .msg_iov = &(struct iovec){ question, sizeof(*question) },
				  .msg_iovlen = 1 };

	question->machine = machine;
	if (fd >= 0) {
		struct cmsghdr *header = (struct cmsghdr *)control;

		message.msg_control = control;
		message.msg_controllen = sizeof(control);
		header->cmsg_len = CMSG_LEN(sizeof(fd));
		header->cmsg_level = SOL_SOCKET;
		header->cmsg_type = SCM_RIGHTS;
		memcpy(CMSG_DATA(header), &fd, sizeof(fd));
	}
	return sendmsg(server, &message, MSG_NOSIGNAL) == sizeof(*question);
}

static bool await_answer(int server)
{
	const uint64_t deadline = emu_now() + PATIENCE_NS;

	for (uint64_t now = emu_now(); now < deadline; now = emu_now())
		if (poll(&(struct pollfd){ .fd = server, .events = POLLIN }, 1,
			 (int)((deadline - now) / NS_PER_MS) + 1) > 0)
			return true;
	absent_until = emu_now() + ABSENCE_NS;
	return false;
}

/* Send one question and wait for the answer. Closes @server. */
static enum emu_verdict ask(int server, struct emu_question question, int fd,
			    struct emu_answer *answer)
{
	ssize_t size = -1;

	if (server < 0)
		return EMU_UNCOUNTED;
	if (send_question(server, &question, fd) && await_answer(server))
		size = recv(server, answer, sizeof(*answer), 0);
	close(server);
	if (size < (ssize_t)offsetof(struct emu_answer, processes) ||
	    answer->count > EMU_MAX_PROCESSES || (size_t)size != emu_answer_size(answer))
		return EMU_UNCOUNTED;
	return answer->verdict;
}

static bool inquire(const struct emu_device *device, enum emu_topic topic,
		    struct emu_answer *answer)
{
	const struct emu_question question = { .topic = topic, .device = device->index };

	return ask(call_server(), question, -1, answer) == EMU_COUNTED;
}

uint64_t emu_client_room(const struct emu_device *device)
{
	struct emu_answer answer;

	return inquire(device, EMU_ASK_ROOM, &answer) ? answer.room : UINT64_MAX;
}

unsigned int emu_client_processes(const struct emu_device *device,
				  nvmlProcessInfo_t list[EMU_MAX_PROCESSES])
{
	struct emu_answer answer;

	if (!inquire(device, EMU_ASK_PROCESSES, &answer))
		return emu_usage_processes(device, list);
	memcpy(list, answer.processes, answer.count * sizeof(*list));
	return answer.count;
}

static bool is_trusted(int server)
{
	struct ucred peer;

	return !getsockopt(server, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) }) &&
	       (!peer.uid || peer.uid == geteuid());
}

/* Return: the token's descriptor, or -1. */
static int make_token(struct emu_charge *charge)
{
	int fd = emu_memory_file(0);
	void *token = fd < 0 ? MAP_FAILED : mmap(NULL, emu.page, PROT_NONE, MAP_SHARED, fd, 0);

	if (token != MAP_FAILED) {
		madvise(token, emu.page, MADV_DONTFORK);
		charge->token = token;
	}
	return fd;
}

static void drop_token(struct emu_charge *charge)
{
	if (charge->token)
		munmap(charge->token, emu.page);
	charge->token = NULL;
}

static enum emu_verdict declare(struct emu_charge *charge, bool taken)
{
	const struct emu_question question = {
		.topic = EMU_ASK_CHARGE,
		.device = charge->device->index,
		.bytes = charge->bytes,
		.context = charge->context,
		.taken = taken,
	};
	int server = call_server(), token;
	struct emu_answer answer;
	enum emu_verdict verdict;

	if (server < 0)
		return EMU_UNCOUNTED;
	if (charge->fd && *charge->fd >= 0 && !charge->filed_with && is_trusted(server)) {
		verdict = ask(server, question, *charge->fd, &answer);
		charge->filed_with = verdict == EMU_COUNTED ? machine : 0;
		return verdict;
	}
	token = make_token(charge);
	verdict = ask(server, question, token, &answer);
	if (token >= 0)
		close(token);
	return verdict;
}

bool emu_client_charge(struct emu_charge *charge)
{
	if (declare(charge, false) == EMU_REFUSED) {
		drop_token(charge);
		return false;
	}
	LIST_INSERT_HEAD(&charges, charge, link);
	return true;
}

void emu_client_refund(struct emu_charge *charge)
{
	drop_token(charge);
	LIST_REMOVE(charge, link);
}

bool emu_client_follows_file(const struct emu_charge *charge)
{
	return machine && charge->filed_with == machine;
}

void emu_client_join(uint64_t number)
{
	struct emu_charge *charge;

	if (number == machine)
		return;
	machine = number;
	absent_until = 0;
	LIST_FOREACH(charge, &charges, link) {
		drop_token(charge);
		if (!emu_client_follows_file(charge))
			declare(charge, true);
	}
}
