// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/swap.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

#include "common/path.h"
#include "common/size.h"
#include "fs/daemon/log.h"
#include "fs/supervise/keeper.h"

static void lower_to_file(uint64_t *limit, const char *root, const char *group, const char *name)
{
	char path[PATH_MAX], line[32];
	uint64_t bytes;
	FILE *file;

	if (snprintf(path, sizeof(path), "%s%s/%s", root, group, name) >= (int)sizeof(path))
		return;
	file = fopen(path, "re");
	if (!file)
		return;
	if (fgets(line, sizeof(line), file)) {
		line[strcspn(line, "\n")] = '\0';
		if (!gm_count_parse(line, &bytes) && bytes && bytes < *limit)
			*limit = bytes;
	}
	fclose(file);
}

/* A cgroup is limited by all its ancestors too. This truncates @group as it climbs. */
static void lower_to_group(uint64_t *limit, const char *root, char *group, const char *name)
{
	for (char *end = strchr(group, '\0'); end; end = strrchr(group, '/')) {
		*end = '\0';
		lower_to_file(limit, root, group, name);
	}
}

/* The machine's memory, or less if a cgroup of either version says so. */
static uint64_t host_memory(void)
{
	uint64_t limit = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
	FILE *groups = fopen("/proc/self/cgroup", "re");
	char line[PATH_MAX];

	if (!groups)
		return limit;
	while (fgets(line, sizeof(line), groups)) {
		line[strcspn(line, "\n")] = '\0';
		if (!fnmatch("0::/*", line, 0))
			lower_to_group(&limit, "/sys/fs/cgroup", strchr(line, '/'), "memory.max");
		else if (!fnmatch("*:memory:/*", line, 0))
			lower_to_group(&limit, "/sys/fs/cgroup/memory", strchr(line, '/'),
				       "memory.limit_in_bytes");
	}
	fclose(groups);
	return limit;
}

/* What does not exist yet, such as DIR/dev0, is judged by its nearest ancestor that does. */
static bool lies_under(const char *dir, const char *mountpoint)
{
	char real[PATH_MAX];

	return gm_path_resolve(dir, real) && gm_path_within(real, mountpoint);
}

/* Swapping to the host frees nothing on a GPU whose memory is the host's. */
static bool off_by_default(const struct gm_fs *fs)
{
	if (fs->options->swap || fs->options->swap_dir)
		return false;
	for (unsigned int i = 0; i < fs->device_count; i++)
		if (!fs->devices[i].gpu->integrated)
			return false;
	return true;
}

int gm_swap_sizes(const struct gm_options *options, uint64_t *limit, uint64_t *warm)
{
	uint64_t memory = host_memory();
	struct gm_size_text unchanged = gm_size_format(*warm);
	const char *text = options->swap_warm ?: unchanged.text;

	if (options->swap)
		gm_size_parse(options->swap, memory, limit);
	if (options->swap_warm)
		gm_size_parse(options->swap_warm, memory, warm);
	if (*warm && options->swap_dir)
		return gm_fail(
			-EINVAL,
			"swap_warm=%s: the driver cannot register the files of swap_dir=; give only one",
			text);
	if (*warm > *limit)
		return gm_fail(
			-EINVAL,
			"swap_warm=%s: that is more than the swap limit, %s; give less, or raise swap=",
			text, gm_size_format(*limit).text);
	if (*warm > memory)
		return gm_fail(-EINVAL, "swap_warm=%s: that is more than the host's memory, %s",
			       text, gm_size_format(memory).text);
	return 0;
}

/*
 * The directory always looks empty, so it may well have been removed since the mount began. After a
 * crash a refusal would end the mount, so we then go on with the one that the last daemon had open.
 */
static int open_swap_dir(struct gm_fs *fs, const char *dir)
{
	struct gm_keeper *keeper = fs->supervision.keeper;
	int fd = open(dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC), err;

	if (fd >= 0 && !faccessat(fd, ".", W_OK | X_OK, 0)) {
		fs->swap_dir = fd;
		err = gm_keeper_keep(keeper, GM_KEPT_MOUNT, GM_KEY_SWAP_DIR, fd);
		return err ? gm_fail(err, "cannot keep swap_dir: %s", strerror(-err)) : 0;
	}
	err = errno;
	if (fd >= 0)
		close(fd);
	fd = fs->supervision.planned ? -1 : gm_keeper_take(keeper, GM_KEPT_MOUNT, GM_KEY_SWAP_DIR);
	if (fd < 0)
		return gm_fail(-err, "swap_dir=%s: %s; it takes a writable directory", dir,
			       strerror(err));
	fs->swap_dir = fd;
	gm_log(LOG_WARNING,
	       "swap_dir=%s: %s; swapping out may fail until you repair it and run 'gpumem restart'",
	       dir, strerror(err));
	return 0;
}

int gm_swap_configure(struct gm_fs *fs, const char *mountpoint)
{
	const char *dir = fs->options->swap_dir;
	int err;

	fs->swap_limit = off_by_default(fs) ? 0 : host_memory() / 2;
	err = gm_swap_sizes(fs->options, &fs->swap_limit, &fs->swap_warm);
	/* Our cgroup's limit has fallen. After a crash a refusal would end the mount. */
	if (err && fs->restored && !fs->supervision.planned) {
		gm_log(LOG_WARNING, "going on with swap_warm=0");
		fs->swap_warm = 0;
		err = 0;
	}
	if (err || !dir)
		return err;
	if (lies_under(dir, mountpoint))
		return gm_fail(-EINVAL, "swap_dir=%s: it is under our own mount; choose another",
			       dir);
	return open_swap_dir(fs, dir);
}

void gm_swap_announce(const struct gm_fs *fs)
{
	if (fs->swap_limit)
		gm_log(LOG_INFO, "swap: limit %s, in %s", gm_size_format(fs->swap_limit).text,
		       fs->options->swap_dir ? fs->options->swap_dir : "host memory");
	else if (off_by_default(fs))
		gm_log(LOG_INFO,
		       "swap: off, since the GPU shares the host's memory; swap_dir= turns it on");
	else
		gm_log(LOG_INFO, "swap: limit 0, so it is off");
	if (fs->swap_warm)
		gm_log(LOG_INFO, "swap: keeping %s registered ahead",
		       gm_size_format(fs->swap_warm).text);
}
