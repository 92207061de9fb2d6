/* SPDX-License-Identifier: Apache-2.0 */
/* Reaching a mount's supervisor, for a restart or a takeover. */
#ifndef GM_COMMON_PRIVATE_SOCKET_H
#define GM_COMMON_PRIVATE_SOCKET_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

/** gm_daemon_fact() - the value of @key in @root/sys/daemon. Return: 0, -ENOENT or another error.
 */
int gm_daemon_fact(const char *root, const char *key, char *value, size_t size);

/**
 * gm_private_connect() - connect to the private socket at @path, or if that is NULL to the one that
 * the mount at @root names.
 *
 * Return: the socket, or a negative errno with cause and remedy in @why.
 */
int gm_private_connect(const char *root, const char *path, char *why, size_t why_size);

/** gm_peer_uid() - the user at the other end of a socket, or -1. */
uid_t gm_peer_uid(int socket);

#endif
