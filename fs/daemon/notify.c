// SPDX-License-Identifier: Apache-2.0
/*
 * The protocol of sd_notify(3) is one datagram. Sending it here, and not through an optional
 * libsystemd, means that no build installs a Type=notify unit that would never start.
 */
#include "fs/daemon/notify.h"

#include <errno.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "fs/daemon/log.h"

/* An upgrade leaves the daemon running, so "systemctl status" says which version that is. */
static const char message[] = "READY=1\nSTATUS=Version " PACKAGE_VERSION " is serving\n";

static int send_to(const char *name)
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

void gm_notify_ready(void)
{
	const char *name = secure_getenv("NOTIFY_SOCKET");
	int err = name && *name ? send_to(name) : 0;

	if (err)
		gm_log(LOG_WARNING, "cannot report readiness to NOTIFY_SOCKET=%s: %s", name,
		       strerror(-err));
}
