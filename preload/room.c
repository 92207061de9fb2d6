// SPDX-License-Identifier: Apache-2.0
/* How much memory the program can get, and getting the daemon to leave some to the driver. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "preload/preload.h"

#define MAX_TRIES 4
/* The first guess at what a context or an array needs. Each try doubles it. */
#define GUESS (UINT64_C(256) << 20)
#define TURN_WAIT_MS 30000
#define SETTLE_NS (20 * GM_NS_PER_MS)

int gm_current_gpu(void)
{
	CUdevice device;

	return GM_REAL(cuCtxGetDevice, &device) ? -1 : device;
}

int gm_room_announce(unsigned int device, uint64_t *used)
{
	struct gpumem_ioc_program program = {
		.flags = gm_run.swappable ? GPUMEM_IOC_SWAPPABLE : 0,
		.device = device,
		.priority = gm_run.priority,
		.group = gm_run.group,
		.limit = gm_run.limit,
	};
	int err = gpumem_private_control(gm_session_open(), device, GPUMEM_IOC_PROGRAM, &program);

	*used = program.used;
	return err;
}

static int64_t figure(const struct gpumem_device *device, const char *key)
{
	uint64_t value = 0;

	gpumem_device_number(device, key, &value);
	return (int64_t)value;
}

/* Return: how much of it is not held firmly, and so counts among what the daemon could swap out. */
static int64_t count_own(unsigned int device, uint64_t *own)
{
	const struct gm_file *file;
	uint64_t loose = 0;

	*own = 0;
	if (gm_run.forked)
		return 0;
	gm_lock();
	gm_for_each_file(file)
	{
		if (GPUMEM_IOC_HANDLE_DEVICE(file->handle) != device)
			continue;
		*own += file->granted;
		loose += file->firm ? 0 : file->granted;
	}
	gm_unlock();
	return (int64_t)loose;
}

/*
 * What is free on the GPU or the device's own. Only the daemon can add those two up, since a swap
 * may come between our asking the driver and our asking the daemon.
 */
static int64_t reachable(unsigned int device)
{
	static const char key[] = "\nreachable_bytes ";
	char text[PATH_MAX];
	const char *line;
	ssize_t size;
	int fd;

	snprintf(text, sizeof(text), "%s/sys/dev%u/memory", gpumem_root(gm_session_open()), device);
	fd = TEMP_FAILURE_RETRY(open(text, O_RDONLY | O_CLOEXEC));
	size = fd < 0 ? 0 : TEMP_FAILURE_RETRY(read(fd, text, sizeof(text) - 1));
	if (fd >= 0)
		close(fd);
	text[MAX(size, 0)] = '\0';
	line = strstr(text, key);
	return line ? strtoll(line + strlen(key), NULL, 10) : INT64_MAX;
}

static void reckon(const struct gpumem_device *stats, int64_t reach, int64_t loose,
		   struct gm_budget *budget)
{
	const int64_t used = figure(stats, "used_bytes");
	const int64_t vacant =
		MIN(figure(stats, "limit_bytes"), reach - figure(stats, "headroom_bytes")) - used;
	const int64_t cold =
		MIN(used - figure(stats, "pinned_bytes") - loose,
		    figure(stats, "swap_limit_bytes") - figure(stats, "swapped_bytes"));
	const char *quota = gm_run.swappable ? "user_size_available_bytes" : "user_available_bytes";
	int64_t bytes = MAX(0, vacant + cold);

	budget->granule = MAX(1, figure(stats, "granularity"));
	budget->capacity = MAX(0, vacant + used);
	if (gpumem_device_text(stats, quota))
		bytes = MIN(bytes, figure(stats, quota) & -budget->granule);
	budget->free = bytes;
}

int gm_budget_read(unsigned int device, struct gm_budget *budget)
{
	struct gpumem_device *stats;
	uint64_t used;
	int err = gpumem_device_read(gm_session_open(), device, &stats);

	if (err < 0)
		return err;
	reckon(stats, reachable(device), count_own(device, &budget->own), budget);
	gpumem_device_free(stats);
	budget->allowed = UINT64_MAX;
	if (!gm_run.limit)
		return 0;
	used = gm_room_announce(device, &used) ? budget->own : used;
	budget->allowed = (gm_run.limit - MIN(used, gm_run.limit)) & -budget->granule;
	budget->free = MIN(budget->free, budget->allowed);
	return 0;
}

int gm_budget_of_gpu(int ordinal, struct gm_budget *budget)
{
	struct gpumem *mount = gm_session_mount();
	const int device = mount ? gpumem_device_of_ordinal(mount, ordinal) : -ENODEV;

	if (device < 0)
		return device;
	return gm_budget_read((unsigned int)device, budget) ?: device;
}

/*
 * Only an admin may ask the daemon to free memory. Anyone may have a file brought in and then
 * evicted, which frees as much, and keeps to the user's limits and to other programs' turns.
 */
static bool pass_through(struct gpumem *mount, unsigned int device, uint64_t size)
{
	struct gpumem_ioc_file file = { 0 };
	struct gpumem_set *set;
	uint64_t handle;
	int err = gpumem_temp_new(mount, device, 1, size, 0, &handle);

	if (err)
		return false;
	err = gpumem_set_pin(mount, &handle, NULL, 1,
			     gm_run.swappable ? TURN_WAIT_MS : GPUMEM_MOUNT_WAIT, &set);
	if (!err) {
		gpumem_set_unpin(set);
		file.handle = handle;
		gpumem_private_control(mount, device, GPUMEM_IOC_EVICT, &file);
	}
	gpumem_temp_free(mount, handle);
	return !err || err == -EINTR;
}

bool gm_room_make(int ordinal, uint64_t size, unsigned int tries)
{
	struct gm_budget budget;
	const int device =
		tries < MAX_TRIES && ordinal >= 0 ? gm_budget_of_gpu(ordinal, &budget) : -ENODEV;

	if (device < 0 || !budget.free)
		return false;
	/* Part of what the driver can give lies outside the device's limit, or in the headroom. */
	size = roundup(MIN(size ?: GUESS << tries, budget.free), budget.granule);
	if (!pass_through(gm_session_mount(), (unsigned int)device, size))
		return false;
	if (tries)
		nanosleep(&(struct timespec){ .tv_nsec = (long)(SETTLE_NS << tries) }, NULL);
	return true;
}
