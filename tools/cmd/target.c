// SPDX-License-Identifier: Apache-2.0
#include "tools/cmd/target.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/path.h"
#include "include/gpumem_ioctl.h"
#include "tools/cmd/record.h"
#include "tools/ui/text.h"

#define READ_SIZE 65536
#define DIGITS "0123456789"

/* Return: the length of the devN that begins @path, or 0. */
static size_t device_prefix(const char *path)
{
	size_t length = strncmp(path, "dev", 3) ? 0 : 3 + strspn(path + 3, DIGITS);

	return length > 3 && (!path[length] || path[length] == '/') ? length : 0;
}

static bool is_uuid(const char *argument)
{
	return !strncmp(argument, "GPU-", 4) || !strncmp(argument, "MIG-", 4);
}

/* In a mount, a bare number is more likely a file that has gone than a whole device. */
static bool is_shorthand(const char *argument, bool in_mount)
{
	return device_prefix(argument) || is_uuid(argument) ||
	       (!in_mount && *argument && !argument[strspn(argument, DIGITS)]);
}

/* Return: the path that a shorthand stands for. */
static char *expand(struct gpumem *mount, const char *argument)
{
	const char *before = *argument == 'd' ? "" : is_uuid(argument) ? "sys/by-uuid/" : "dev";

	return gm_format("%s/%s%s", gpumem_root(mount), before, argument);
}

/* As realpath(), but the end of @path need not exist. */
static char *resolve(const char *path)
{
	char real[PATH_MAX];
	const char *rest = gm_path_resolve(path, real);

	return rest ? gm_format("%s%s%s", real, *rest ? "/" : "", rest) : NULL;
}

static bool locate(struct gm_target *target, const char *argument)
{
	const char *root = gpumem_root(target->mount), *rest;
	int count = gpumem_device_count(target->mount);
	unsigned long device;
	size_t prefix;

	if (count < 0)
		return gm_warn("%s", gpumem_error());
	rest = gm_path_within(target->path, root) ? target->path + strlen(root) : "?";
	target->end = (unsigned int)count;
	target->within = "";
	if (!*rest++)
		return true;
	prefix = device_prefix(rest);
	device = prefix ? strtoul(rest + 3, NULL, 10) : ULONG_MAX;
	if (device >= target->end)
		return gm_warn("%s: not on a device of %s; 'gpumem df' lists them", argument, root);
	target->first = (unsigned int)device;
	target->end = target->first + 1;
	target->within = rest + prefix + !!rest[prefix];
	return true;
}

/* *@expanded is NULL unless @argument is a shorthand. */
static int open_mount(const char *argument, struct gpumem **mount, char **expanded)
{
	int err = gpumem_open(argument, mount);

	*expanded = NULL;
	if (argument && is_shorthand(argument, !err) && access(argument, F_OK)) {
		if (err == -ENODEV || err == -ENOENT)
			err = gpumem_open(NULL, mount);
		*expanded = err ? NULL : expand(*mount, argument);
	}
	return err;
}

char *gm_target_expand(const char *argument)
{
	struct gpumem *mount;
	char *expanded;

	if (!open_mount(argument, &mount, &expanded))
		gpumem_close(mount);
	return expanded ?: gm_need(strdup(argument));
}

bool gm_target_open(struct gm_target *target, const char *argument)
{
	char *expanded;

	if (open_mount(argument, &target->mount, &expanded))
		return gm_warn("%s", gpumem_error());
	target->first = 0;
	argument = argument ?: gpumem_root(target->mount);
	target->path = resolve(expanded ?: argument);
	free(expanded);
	if (target->path ? locate(target, argument) : gm_target_fail(argument))
		return true;
	gm_target_close(target);
	return false;
}

void gm_target_close(struct gm_target *target)
{
	free(target->path);
	gpumem_close(target->mount);
}

bool gm_target_covers(const struct gm_target *target, unsigned int device, const char *path)
{
	if (device < target->first || device >= target->end)
		return false;
	return !*target->within || gm_path_within(path, target->within);
}

bool gm_target_is_device(const struct gm_target *target)
{
	return !*target->within && strcmp(target->path, gpumem_root(target->mount)) != 0;
}

bool gm_targets_visit(char **arguments, bool (*visit)(struct gm_target *target, void *context),
		      void *context)
{
	struct gm_target target;
	bool good = true;

	do {
		if (!gm_target_open(&target, *arguments)) {
			good = false;
			continue;
		}
		good &= visit(&target, context);
		gm_target_close(&target);
	} while (*arguments && *++arguments);
	return good;
}

bool gm_target_fail(const char *path)
{
	bool dead = errno == ENOTCONN || errno == ECONNABORTED;

	return gm_warn("%s: %s", path,
		       dead ? "the daemon has gone; start gpumemfs there again" : strerror(errno));
}

bool gm_target_read(const struct gm_target *target, unsigned int device, const char *name,
		    void (*take)(char *line, void *context), void *context)
{
	char *path = gm_format("%s/sys/dev%u/%s", gpumem_root(target->mount), device, name);
	char buffer[READ_SIZE], *line = NULL;
	FILE *file = fopen(path, "re");
	bool good = file;
	size_t size = 0;

	if (file) {
		setvbuf(file, buffer, _IOFBF, sizeof(buffer));
		while (getline(&line, &size, file) > 0)
			take(line, context);
		good = !ferror(file);
	}
	if (!good)
		gm_target_fail(path);
	if (file)
		fclose(file);
	free(line);
	free(path);
	return good;
}

int gm_target_ioctl(const struct gm_target *target, unsigned long request, void *argument)
{
	char *path = gm_format("%s/sys/ctl", gpumem_root(target->mount));
	bool read_only = request == GPUMEM_IOC_INFO || request == GPUMEM_IOC_DEVICE;
	int fd = open(path, (read_only ? O_RDONLY : O_RDWR) | O_CLOEXEC);
	int err = fd < 0 || ioctl(fd, request, argument) ? -errno : 0;

	if (fd >= 0)
		close(fd);
	free(path);
	return err;
}

bool gm_target_is_program(const struct gm_target *target)
{
	struct gpumem_ioc_pause request = { GPUMEM_IOC_DRY_RUN, .device = target->first };
	int err;

	if (strchr(target->within, '/'))
		return false;
	snprintf(request.directory, sizeof(request.directory), "%s", target->within);
	err = gm_target_ioctl(target, GPUMEM_IOC_RESUME, &request);
	return !err || err == -ESRCH || err == -EPERM;
}

bool gm_target_shares_pids(const struct gm_target *target)
{
	struct gpumem_ioc_info info = { 0 };

	gm_target_ioctl(target, GPUMEM_IOC_INFO, &info);
	return !gm_is_foreign_namespace(info.pid_namespace) ||
	       gm_warn("%s: its process IDs are of another PID namespace; run this where the daemon runs",
		       target->path);
}

bool gm_is_foreign_namespace(uint64_t pid_namespace)
{
	struct stat ours;

	return pid_namespace && !stat("/proc/self/ns/pid", &ours) && ours.st_ino != pid_namespace;
}

static void take_figure(char *line, void *context)
{
	struct gm_usage *usage = context;
	const char *key = strsep(&line, " ");

	if (!line)
		return;
	line[strcspn(line, "\n")] = '\0';
#define TEXT(name)               \
	if (!strcmp(key, #name)) \
	snprintf(usage->name, sizeof(usage->name), "%s", line)
	TEXT(name);
	TEXT(uuid);
	TEXT(status);
	GM_RECORD_NUMBER(usage, limit_bytes, key, line);
	GM_RECORD_NUMBER(usage, device_bytes, key, line);
	GM_RECORD_NUMBER(usage, used_bytes, key, line);
	GM_RECORD_NUMBER(usage, pinned_bytes, key, line);
	GM_RECORD_NUMBER(usage, leased_bytes, key, line);
	GM_RECORD_NUMBER(usage, overdue_bytes, key, line);
	GM_RECORD_NUMBER(usage, swapped_bytes, key, line);
	GM_RECORD_NUMBER(usage, deleted_bytes, key, line);
	GM_RECORD_NUMBER(usage, spare_bytes, key, line);
	GM_RECORD_NUMBER(usage, staging_bytes, key, line);
	GM_RECORD_NUMBER(usage, swap_limit_bytes, key, line);
	GM_RECORD_NUMBER(usage, reserved_bytes, key, line);
	GM_RECORD_NUMBER(usage, files, key, line);
	GM_RECORD_NUMBER(usage, waiters, key, line);
	GM_RECORD_NUMBER(usage, swap_in_bytes, key, line);
	GM_RECORD_NUMBER(usage, swap_out_bytes, key, line);
	GM_RECORD_NUMBER(usage, compacted_bytes, key, line);
	GM_RECORD_NUMBER(usage, total_bytes, key, line);
	GM_RECORD_NUMBER(usage, free_bytes, key, line);
	GM_RECORD_NUMBER(usage, other_bytes, key, line);
#undef TEXT
}

bool gm_usage_read(const struct gm_target *target, unsigned int device, struct gm_usage *usage)
{
	char *path = gm_format("%s/dev%u", gpumem_root(target->mount), device);
	struct statvfs space;
	bool good = !statvfs(path, &space) || gm_target_fail(path);

	free(path);
	if (!good)
		return false;
	*usage = (struct gm_usage){ device, .available_bytes = space.f_bavail * space.f_frsize };
	snprintf(usage->device, sizeof(usage->device), "dev%u", device);
	good = gm_target_read(target, device, "info", take_figure, usage) &&
	       gm_target_read(target, device, "stats", take_figure, usage) &&
	       gm_target_read(target, device, "memory", take_figure, usage);
	usage->held_bytes = usage->pinned_bytes;
	return good;
}

bool gm_driver_adopt(struct gpumem *mount, char path[PATH_MAX])
{
	char settings[4096], *rest = settings, *value;

	if (gpumem_driver_path(mount, path, PATH_MAX) < 0 ||
	    gpumem_driver_settings(mount, settings, sizeof(settings)))
		return false;
	while ((value = strsep(&rest, " "))) {
		const char *name = strsep(&value, "=");

		if (value && setenv(name, value, true))
			err(EXIT_FAILURE, "cannot set %s", name);
	}
	return true;
}
