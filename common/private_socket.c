// SPDX-License-Identifier: Apache-2.0
#include "common/private_socket.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

int gm_daemon_fact(const char *root, const char *key, char *value, size_t size)
{
	char path[PATH_MAX + sizeof("/sys/daemon")], line[256];
	size_t length = strlen(key);
	int err = -ENOENT;
	FILE *file;

	snprintf(path, sizeof(path), "%s/sys/daemon", root);
	file = fopen(path, "re");
	if (!file)
		return -errno;
	while (err && fgets(line, sizeof(line), file)) {
		if (strncmp(line, key, length) != 0 || line[length] != ' ')
			continue;
		line[strcspn(line, "\n")] = '\0';
		snprintf(value, size, "%s", line + length + 1);
		err = 0;
	}
	if (ferror(file))
		err = -errno;
	fclose(file);
	return err;
}

static int connect_to(const char *path)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };
	int fd, err;

	if (strlen(path) >= sizeof(address.sun_path))
		return -ENAMETOOLONG;
	memcpy(address.sun_path, path, strlen(path));
	fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
	if (fd < 0)
		return -errno;
	if (!connect(fd, (struct sockaddr *)&address, sizeof(address)))
		return fd;
	err = -errno;
	close(fd);
	return err;
}

int gm_private_connect(const char *root, const char *path, char *why, size_t why_size)
{
	char named[256];
	int fd = gm_daemon_fact(root, "private_socket", named, sizeof(named));

	if (fd == -ENOENT)
		snprintf(why, why_size,
			 "it is not supervised; that takes mounting with -o supervise");
	else if (fd)
		snprintf(why, why_size, "sys/daemon: %s", strerror(-fd));
	if (fd)
		return fd;
	fd = connect_to(path ?: named);
	if (fd < 0)
		snprintf(why, why_size, "cannot reach its supervisor at %s: %s; %s", path ?: named,
			 strerror(-fd),
			 fd == -EACCES ? "only root and the user who mounted it can" :
					 "a container needs that folder from the host");
	return fd;
}

uid_t gm_peer_uid(int socket)
{
	struct ucred peer = { .uid = (uid_t)-1 };

	getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof(peer) });
	return peer.uid;
}
