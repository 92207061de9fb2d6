/* SPDX-License-Identifier: Apache-2.0 */
/* Resolving and comparing paths. */
#ifndef GM_COMMON_PATH_H
#define GM_COMMON_PATH_H

#include <errno.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/** gm_path_within() - whether @path is @top or lies under it, going by their text. */
static inline bool gm_path_within(const char *path, const char *top)
{
	size_t length = strlen(top);

	return !strncmp(path, top, length) && (!path[length] || path[length] == '/');
}

/**
 * gm_path_resolve() - realpath() of @path, or of its nearest ancestor that exists.
 *
 * Return: the rest of @path, which does not exist and may be empty; or NULL, with errno set.
 */
static inline const char *gm_path_resolve(const char *path, char real[PATH_MAX])
{
	const char *rest = "", *top = *path == '/' ? "/" : ".";
	char head[PATH_MAX], *slash;

	if (!*path || snprintf(head, sizeof(head), "%s", path) >= PATH_MAX) {
		errno = *path ? ENAMETOOLONG : ENOENT;
		return NULL;
	}
	while (!realpath(*head ? head : top, real)) {
		if (errno != ENOENT || !*head)
			return NULL;
		slash = strrchr(head, '/');
		rest = slash ? path + (slash - head) + 1 : path;
		*(slash ?: head) = '\0';
	}
	return rest;
}

#endif
