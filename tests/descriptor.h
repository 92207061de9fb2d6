/* SPDX-License-Identifier: Apache-2.0 */
#ifndef GM_TESTS_DESCRIPTOR_H
#define GM_TESTS_DESCRIPTOR_H

#include <stdbool.h>
#include <string.h>
#include <sys/socket.h>

/* Send *@fd through @socket, or receive it if it is negative. Return: whether that worked. */
static inline bool pass_descriptor(int socket, int *fd)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = { 0 };
	struct iovec byte = { &(char){ 0 }, 1 };
	struct msghdr message = { .msg_iov = &byte,
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = sizeof(control) };
	struct cmsghdr *header = (struct cmsghdr *)control;

	if (*fd < 0) {
		if (recvmsg(socket, &message, 0) != 1)
			return false;
		memcpy(fd, CMSG_DATA(header), sizeof(*fd));
		return true;
	}
	header->cmsg_len = CMSG_LEN(sizeof(*fd));
	header->cmsg_level = SOL_SOCKET;
	header->cmsg_type = SCM_RIGHTS;
	memcpy(CMSG_DATA(header), fd, sizeof(*fd));
	return sendmsg(socket, &message, 0) == 1;
}

#endif
