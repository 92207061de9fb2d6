// SPDX-License-Identifier: Apache-2.0
/*
 * A program in a build tree or a moved bundle must get the library that was built with it, not an
 * installed one, so the search starts from the executable.
 */
#include "cuda/locate.h"

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define SELF "/proc/self/exe"
#define LEVELS 4 /* from tests/AREA/.libs/PROGRAM to the top of a build tree */

/*
 * The search may climb into a directory that anyone can write to, such as /tmp. Code from there is
 * trusted only as far as the program itself: it must have the same owner.
 */
static bool find_in(const char *directory, const char *between, const char *name, uid_t owner,
		    char *path, size_t size)
{
	int length = snprintf(path, size, "%s%s%s", directory, between, name);
	struct stat file;

	return (size_t)length < size && !stat(path, &file) && file.st_uid == owner;
}

static bool find_beside_program(const struct gm_library *library, char *path, size_t size)
{
	char directory[PATH_MAX] = "";
	struct stat program;

	/* Not realpath(): after an upgrade the program's own name may lead nowhere. */
	if (readlink(SELF, directory, sizeof(directory) - 1) < 0 || stat(SELF, &program))
		return false;
	for (int level = 0; level < LEVELS; level++) {
		char *slash = strrchr(directory, '/');

		if (!slash)
			break;
		*slash = '\0';
		/* A build tree, or a prefix, wherever it is now. */
		if (find_in(directory, "/", library->built, program.st_uid, path, size) ||
		    find_in(directory, "/lib/" PACKAGE "/", library->installed, program.st_uid,
			    path, size))
			return true;
	}
	return false;
}

void gm_locate(const struct gm_library *library, char *path, size_t size)
{
	const char *chosen = library->variable ? secure_getenv(library->variable) : NULL;

	if (chosen && *chosen)
		snprintf(path, size, "%s", chosen);
	else if (!find_beside_program(library, path, size))
		snprintf(path, size, PKGLIBDIR "/%s", library->installed);
}
