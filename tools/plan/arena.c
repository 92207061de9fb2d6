// SPDX-License-Identifier: Apache-2.0
/* Allocates the arena. On gpumemfs, setting a file's size allocates its memory. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "include/gpumem.h"
#include "tools/plan/plan.h"

static void check_device(const char *path)
{
	struct gpumem *mount = NULL;
	int device = gpumem_open(path, &mount) ?: gpumem_device_of_path(mount, path);

	gpumem_close(mount);
	if (device == -ENODEV)
		plan_die(path, 0,
			 "not on a gpumemfs device; give a path such as /gpumem/dev0/NAME");
	if (device < 0) {
		gm_warn("%s", gpumem_error());
		exit(EXIT_FAILURE);
	}
}

void plan_check_arena(const char *path)
{
	char *copy = gm_need(strdup(path));
	struct stat status;

	check_device(path);
	if (stat(dirname(copy), &status))
		plan_die(path, 0, "cannot create the arena: %s%s", strerror(errno),
			 errno == ENOENT ? "; make its folder first" : "");
	free(copy);
	if (!lstat(path, &status))
		plan_die(path, 0, "it exists already; remove it or choose another name");
}

void plan_create_arena(const char *path, uint64_t size)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE);

	if (fd < 0)
		plan_die(path, 0, "cannot create the arena: %s", strerror(errno));
	if (!ftruncate(fd, (off_t)size) && !close(fd))
		return;
	gpumem_explain(-errno, path);
	unlink(path);
	plan_die(path, 0, "cannot allocate %" PRIu64 " bytes: %s", size,
		 gpumem_error() + strlen(path) + strlen(": "));
}
