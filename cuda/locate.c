// SPDX-License-Identifier: Apache-2.0
/*
 * Finding the emulator. A program in a build tree or a moved bundle must get the copy that was
 * built with it, not an installed one, so the search starts from the executable.
 */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cuda/internal.h"

#define SELF "/proc/self/exe"
#define LEVELS 4 /* from tests/AREA/.libs/PROGRAM to the top of a build tree */

static const char *const layouts[] = {
	"cuda/emu/.libs", /* a build tree */
	"lib/" PACKAGE "/emu", /* a prefix, wherever it is now */
};

/*
 * The search may climb into a directory that anyone can write to, such as /tmp. Code from there is
 * trusted only as far as the program itself: it must have the same owner.
 */
static bool find_in(const char *directory, uid_t owner, char *path, size_t size)
{
	for (size_t i = 0; i < sizeof(layouts) / sizeof(*layouts); i++) {
		int length = snprintf(path, size, "%s/%s/" GM_DRIVER_NAME, directory, layouts[i]);
		struct stat file;

		if ((size_t)length < size && !stat(path, &file) && file.st_uid == owner)
			return true;
	}
	return false;
}

static bool find_beside_program(char *path, size_t size)
{
	char directory[PATH_MAX];
	struct stat program;

	if (!realpath(SELF, directory) || stat(SELF, &program))
		return false;
	for (int level = 0; level < LEVELS; level++) {
		char *slash = strrchr(directory, '/');

		if (!slash)
			break;
		*slash = '\0';
		if (find_in(directory, program.st_uid, path, size))
			return true;
	}
	return false;
}

void gm_emu_locate(char *path, size_t size)
{
	const char *chosen = secure_getenv("GPUMEM_EMU_LIBRARY");

	if (chosen && *chosen)
		snprintf(path, size, "%s", chosen);
	else if (!find_beside_program(path, size))
		snprintf(path, size, "%s", PKGLIBDIR "/emu/" GM_DRIVER_NAME);
}
