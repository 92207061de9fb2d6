/* SPDX-License-Identifier: Apache-2.0 */
/* The path of the attach socket. The library and gpumem doctor share this, so that they agree. */
#ifndef GM_INCLUDE_ADDRESS_H
#define GM_INCLUDE_ADDRESS_H

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

/**
 * gm_wire_address() - the socket's address: the path that the daemon has @named, unless
 * GPUMEM_SOCKET overrides it or its folder.
 *
 * Return: 0, or -ENAMETOOLONG, in which case the address has as much of the path as fits.
 */
static inline int gm_wire_address(const char *named, struct sockaddr_un *address)
{
	const char *chosen = secure_getenv("GPUMEM_SOCKET");
	const size_t size = sizeof(address->sun_path);
	struct stat st;
	int length;

	*address = (struct sockaddr_un){ .sun_family = AF_UNIX };
	if (!chosen || !*chosen)
		length = snprintf(address->sun_path, size, "%s", named);
	else if (!stat(chosen, &st) && S_ISDIR(st.st_mode))
		length = snprintf(address->sun_path, size, "%s/%s", chosen, basename(named));
	else
		length = snprintf(address->sun_path, size, "%s", chosen);
	return (size_t)length < size ? 0 : -ENAMETOOLONG;
}

#endif
