// SPDX-License-Identifier: Apache-2.0
#include "tests/ipc/rig.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>

void *ask(int fd, unsigned long command, void *arg)
{
	ASSERT_OK(ioctl(fd, command, arg)) TH_LOG("in ioctl %#lx", command);
	return arg;
}

static bool on_cuse(void)
{
	const char *door = getenv("GPUMEM_TEST_DOOR");

	return door && !strcmp(door, "cuse");
}

const char *door_options(const char *options)
{
	return on_cuse() ? th_format("%s,chardev=gpumem", options) : options;
}

int door_open(void)
{
	return file_open(on_cuse() ? "/dev/gpumem" : "sys/ctl", O_RDWR);
}

uint64_t temp_new(int ctl, uint64_t size)
{
	return ASK(ctl, ALLOC, alloc, .count = 1, .size = size).handle;
}

const char *temp_dir(int ctl)
{
	struct gpumem_ioc_directory directory = ASK(ctl, DIRECTORY, directory);

	return th_format("dev0/%s", directory.name);
}

const char *temp_path(int ctl, uint64_t handle)
{
	return th_format("%s/%016" PRIx64, temp_dir(ctl), handle);
}

uint64_t handle_make(const char *path, size_t size, unsigned int seed)
{
	ASSERT_EQ(0, file_make(path, size, seed));
	return strtoull(attr_get(path, "handle"), NULL, 16);
}

struct gpumem_ioc_stat handle_stat(int ctl, uint64_t handle)
{
	return ASK(ctl, STAT, stat, .handle = handle);
}

bool is_in_state(pid_t pid, const char *state)
{
	char path[64], text[128] = "";
	int fd;

	snprintf(path, sizeof(path), "/proc/%d/stat", pid);
	fd = open(path, O_RDONLY);
	return fd >= 0 && !close_after(fd, read(fd, text, sizeof(text) - 1) <= 0) &&
	       strstr(text, state);
}

bool exists(const char *path)
{
	struct stat st;

	return !lstat(path, &st);
}

int wire_try(int *wire)
{
	int root = file_open(".", O_RDONLY);
	struct gpumem_ioc_info info = ASK(root, INFO, info);
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	struct gm_wire_reply greeting;

	close(root);
	memcpy(address.sun_path, info.socket, sizeof(address.sun_path));
	*wire = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	ASSERT_OK(connect(*wire, (struct sockaddr *)&address, sizeof(address)));
	greeting = wire_reply(*wire, NULL);
	ASSERT_EQ(GM_WIRE_GREETING, greeting.op);
	ASSERT_EQ(info.instance, greeting.instance);
	return -greeting.error;
}

int wire_open(void)
{
	int wire;

	ASSERT_EQ(0, wire_try(&wire));
	return wire;
}

void wire_send(int wire, struct gm_wire_request request, const struct gm_wire_wish *items)
{
	struct iovec parts[] = {
		{ &request, sizeof(request) },
		{ (void *)items, items ? request.count * sizeof(*items) : 0 },
	};

	request.version = GM_WIRE_VERSION;
	ASSERT_OK(writev(wire, parts, 2));
}

struct gm_wire_reply wire_reply(int wire, int *fds)
{
	union {
		struct cmsghdr header;
		char space[CMSG_SPACE(GM_WIRE_MAX_FDS * sizeof(int))];
	} control;
	struct gm_wire_reply reply;
	struct msghdr message = {
		.msg_iov = &(struct iovec){ &reply, sizeof(reply) },
		.msg_iovlen = 1,
		.msg_control = &control,
		.msg_controllen = sizeof(control),
	};

	ASSERT_EQ(sizeof(reply), recvmsg(wire, &message, MSG_CMSG_CLOEXEC));
	ASSERT_EQ(reply.count ? CMSG_SPACE(reply.count * sizeof(int)) : 0, message.msg_controllen);
	for (uint32_t i = 0; i < reply.count; i++) {
		int fd;

		memcpy(&fd, control.space + CMSG_LEN(i * sizeof(int)), sizeof(fd));
		if (fds)
			fds[i] = fd;
		else
			close(fd);
	}
	return reply;
}

struct gm_wire_reply wire_redeem(int wire, struct gpumem_ioc_ticket ticket)
{
	struct gm_wire_request request = { .op = GM_WIRE_REDEEM };

	memcpy(request.secret, ticket.secret, sizeof(request.secret));
	wire_send(wire, request, NULL);
	return wire_reply(wire, NULL);
}

uint64_t wire_claim(int wire, const char *path, bool writable)
{
	int fd = file_open(path, writable ? O_RDWR : O_RDONLY);
	struct gm_wire_reply reply = wire_redeem(
		wire, ASK(fd, TICKET, ticket, .flags = writable ? GPUMEM_IOC_WRITABLE : 0));

	close(fd);
	ASSERT_EQ(0, reply.error);
	return reply.id;
}

int wire_acquire(int wire, struct gm_wire_wish item)
{
	wire_send(wire, (struct gm_wire_request){ .op = GM_WIRE_ACQUIRE, .count = 1 }, &item);
	return -wire_reply(wire, NULL).error;
}

uint64_t wire_attach(int wire, const char *path, bool writable)
{
	uint64_t id = wire_claim(wire, path, writable);

	ASSERT_EQ(0, wire_acquire(wire, (struct gm_wire_wish){ .id = id }));
	return id;
}
