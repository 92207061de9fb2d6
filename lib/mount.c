// SPDX-License-Identifier: Apache-2.0
/* Finding a mount, and the life of a struct gpumem. */
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/path.h"
#include "lib/internal.h"

#define DEFAULT_ROOT "/gpumem"
#define DEFAULT_FREE_LIMIT ((uint64_t)1 << 30)

#ifndef FUSE_SUPER_MAGIC
#define FUSE_SUPER_MAGIC 0x65735546
#endif

static LIST_HEAD(, gpumem) primaries; /* under the lock; it holds no references */

int gm_mount_resolve(const char *path, char real[PATH_MAX])
{
	return gm_path_resolve(path, real) ? 0 : gm_errno();
}

/* Shorten @path to the mount point of its file system. */
static int climb(char *path)
{
	struct stat inside, above;
	char *slash;

	if (stat(path, &inside))
		return gm_errno();
	while ((slash = strrchr(path, '/')) != path) {
		*slash = '\0';
		if (stat(path, &above) || above.st_dev != inside.st_dev) {
			*slash = '/';
			break;
		}
	}
	return 0;
}

static int answers_as_ours(const char *root)
{
	struct gpumem_ioc_device device = { 0 };
	struct gm_fd fd;
	int err = gm_fd_open(&fd, root, O_RDONLY, 0);

	if (err)
		return err;
	err = gm_fd_ioctl(fd.number, GPUMEM_IOC_DEVICE, &device);
	gm_fd_close(&fd);
	return err && err != -ENOTCONN ? -ENODEV : err;
}

static int find_root(const char *path, char root[PATH_MAX])
{
	struct statfs kind;
	int err = gm_mount_resolve(path, root);

	if (err)
		return err;
	if (statfs(root, &kind))
		return gm_errno();
	if (kind.f_type != FUSE_SUPER_MAGIC)
		return -ENODEV;
	return climb(root) ?: answers_as_ours(root);
}

/* Whether @path is textually under @root, although nothing is mounted there. */
static bool awaits_mount(const char *path, const char *root)
{
	size_t length = strlen(root);
	char found[PATH_MAX];

	length -= root[length - 1] == '/';
	return !strncmp(path, root, length) && (!path[length] || path[length] == '/') &&
	       find_root(root, found) == -ENODEV;
}

int gpumem_find(const char *path, char *root, size_t size)
{
	const char *chosen = secure_getenv("GPUMEM_ROOT");
	const char *usual = chosen && *chosen ? chosen : DEFAULT_ROOT, *start = path ?: usual;
	char found[PATH_MAX];
	int err = find_root(start, found);

	if (err == -ENODEV && !path)
		return gm_error_say(err, start,
				    "gpumemfs is not mounted there; mount it with gpumemfs DIR, or "
				    "name the mount in GPUMEM_ROOT");
	if (err == -ENODEV && awaits_mount(start, usual))
		return gm_error_say(err, start, "gpumemfs is not mounted; run gpumemfs %s first",
				    usual);
	return gm_error(err, start) ?: gm_text_copy(root, size, found);
}

/* A line of mountinfo escapes the spaces in its fields, and ends with the filesystem's options. */
static bool names_owner(const char *line, uid_t owner)
{
	const char *options = strrchr(line, ' ');
	char wanted[32];

	snprintf(wanted, sizeof(wanted), ",user_id=%u,", owner);
	return options && strstr(options, wanted);
}

bool gm_mount_is_trusted(dev_t device)
{
	FILE *table = fopen("/proc/self/mountinfo", "re");
	unsigned int high, low;
	bool trusted = false;
	char *line = NULL;
	size_t size = 0;

	if (!table)
		return false;
	while (!trusted && getline(&line, &size, table) > 0)
		trusted = sscanf(line, "%*u %*u %u:%u", &high, &low) == 2 &&
			  makedev(high, low) == device &&
			  (names_owner(line, 0) || names_owner(line, geteuid()));
	free(line);
	fclose(table);
	return trusted;
}

int gpumem_open(const char *path, struct gpumem **result)
{
	struct gpumem *mount;
	char root[PATH_MAX];
	int err = gpumem_find(path, root, sizeof(root));

	if (err)
		return err;
	mount = calloc(1, sizeof(*mount) + strlen(root) + 1);
	if (!mount)
		return gm_error(-ENOMEM, root);
	memcpy(mount->root, root, strlen(root));
	mount->refs = 1;
	TAILQ_INIT(&mount->deferred.buffers);
	mount->deferred.limit = DEFAULT_FREE_LIMIT;
	mount->deferred.epoch = gm_process_epoch();
	*result = mount;
	return 0;
}

int gpumem_open_primary(const char *path, struct gpumem **result)
{
	struct gpumem *fresh, *mount;
	int err = gpumem_open(path, &fresh);

	if (err)
		return err;
	gm_process_lock();
	LIST_FOREACH(mount, &primaries, link)
		if (!strcmp(mount->root, fresh->root))
			break;
	if (mount) {
		mount->refs++;
	} else {
		fresh->primary = true;
		LIST_INSERT_HEAD(&primaries, fresh, link);
	}
	gm_process_unlock();
	*result = mount ?: fresh;
	if (mount)
		gm_mount_put(fresh);
	return 0;
}

void gm_mount_get(struct gpumem *mount)
{
	gm_process_lock();
	mount->refs++;
	gm_process_unlock();
}

void gm_mount_put(struct gpumem *mount)
{
	bool last;

	gm_process_lock();
	last = !--mount->refs;
	if (last && mount->primary)
		LIST_REMOVE(mount, link);
	gm_process_unlock();
	if (!last)
		return;
	gm_session_put(mount->session);
	gm_cuda_end(mount->cuda);
	free(mount);
}

void gpumem_close(struct gpumem *mount)
{
	if (!mount)
		return;
	gpumem_flush(mount);
	gm_mount_put(mount);
}

const char *gpumem_root(const struct gpumem *mount)
{
	return mount->root;
}
