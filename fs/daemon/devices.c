// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/devices.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/param.h>

#include "common/size.h"
#include "core/restart.h"
#include "fs/daemon/log.h"

#define MIB (1ull << 20)
#define DEFAULT_MIN_SMS 8u
#define UUID_PREFIX 4 /* the length of "GPU-" or "MIG-" */

static unsigned int gpu_count(const struct gm_fs *fs)
{
	return gm_cuda_describe(fs->cuda)->gpu_count;
}

static const struct gm_gpu_info *describe(const struct gm_fs *fs, unsigned int ordinal)
{
	return gm_gpu_describe(gm_cuda_gpu(fs->cuda, ordinal));
}

unsigned int gm_devices_first(const struct gm_fs *fs, unsigned int ordinal)
{
	for (unsigned int i = 0; i < fs->device_count; i++)
		if (fs->devices[i].gpu->ordinal == ordinal)
			return i;
	return GM_NO_DEVICE;
}

/* Limits */

/* @text is a size that the option parser has checked. */
static uint64_t size_on(const struct gm_gpu_info *gpu, const char *text)
{
	uint64_t bytes = 0;

	gm_size_parse(text, gpu->memory, &bytes);
	return bytes;
}

/* @claimed: the sum of the limits in size= or split=. The default headroom shrinks to fit them. */
static uint64_t headroom_of(const struct gm_fs *fs, const struct gm_gpu_info *gpu, uint64_t claimed)
{
	uint64_t usual = gpu->memory < 2048 * MIB ? 225 * MIB : MAX(300 * MIB, gpu->memory / 20);

	if (fs->options->headroom)
		return size_on(gpu, fs->options->headroom);
	if (!claimed)
		return usual;
	/* Round the limits up, since the driver allocates whole granules. */
	return MIN(usual, gpu->memory - MIN(gpu->memory, roundup(claimed, gpu->granularity)));
}

int gm_devices_check_headroom(const struct gm_gpu_info *gpu, uint64_t headroom)
{
	if (headroom + gpu->granularity > gpu->memory)
		return gm_fail(
			-EINVAL,
			"a headroom of %s leaves nothing of the %s of GPU %u; lower it with headroom=",
			gm_size_format(headroom).text, gm_size_format(gpu->memory).text,
			gpu->ordinal);
	return 0;
}

static int append(struct gm_fs *fs, const struct gm_gpu_info *gpu, uint64_t limit, bool is_virtual)
{
	struct gm_fs_device *devices;

	if (fs->device_count == GM_MAX_DEVICES)
		return gm_fail(-EINVAL, "split: more than %u devices", GM_MAX_DEVICES);
	devices = reallocarray(fs->devices, fs->device_count + 1, sizeof(*devices));
	if (!devices)
		return gm_fail(-ENOMEM, "out of memory");
	fs->devices = devices;
	devices[fs->device_count++] = (struct gm_fs_device){
		.config = { gm_cuda_gpu(fs->cuda, gpu->ordinal), gpu->granularity, .limit = limit },
		.gpu = gpu,
		.is_virtual = is_virtual,
	};
	return 0;
}

/* Add a device with the limit @text, and count that in *@claimed. */
static int append_sized(struct gm_fs *fs, const struct gm_gpu_info *gpu, const char *text,
			uint64_t *claimed)
{
	const char *split = fs->options->split;
	const char *option = split ? "split" : "size", *value = split ? split : text;
	uint64_t limit = size_on(gpu, text);

	if (limit < gpu->granularity)
		return gm_fail(-EINVAL, "%s=%s: a limit must be at least one granule, %s", option,
			       value, gm_size_format(gpu->granularity).text);
	*claimed += limit;
	if (*claimed > gpu->memory)
		return gm_fail(
			-EINVAL,
			"%s=%s: that is more than the %s of GPU %u (%s); give less, or a share such as 80%%",
			option, value, gm_size_format(gpu->memory).text, gpu->ordinal, gpu->name);
	return append(fs, gpu, limit, split != NULL);
}

/* Add one GPU's devices. *@split is what is left of split=, or NULL. */
static int add_gpu(struct gm_fs *fs, const struct gm_gpu_info *gpu, const char **split)
{
	unsigned int first = fs->device_count;
	char field[GM_MAX_FIELD], end = ':';
	uint64_t claimed = 0, headroom;
	int err = 0;

	if (fs->options->size)
		err = append_sized(fs, gpu, fs->options->size, &claimed);
	while (!err && *split && end == ':') {
		end = gm_options_field(split, field);
		if (!end)
			*split = NULL;
		err = append_sized(fs, gpu, field, &claimed);
	}
	if (err)
		return err;

	headroom = headroom_of(fs, gpu, claimed);
	err = gm_devices_check_headroom(gpu, headroom);
	if (!err && !claimed)
		err = append(fs, gpu, (gpu->memory - headroom) & ~(gpu->granularity - 1), false);
	for (unsigned int i = first; i < fs->device_count; i++)
		fs->devices[i].config.headroom = headroom;
	return err;
}

/* Which GPUs */

/* As in CUDA_VISIBLE_DEVICES, the beginning of a UUID will do. */
static bool has_name(const struct gm_gpu_info *gpu, const char *name)
{
	uint64_t ordinal;

	if (!gm_count_parse(name, &ordinal))
		return ordinal == gpu->ordinal;
	if (!strncasecmp(name, gpu->uuid, UUID_PREFIX))
		name += UUID_PREFIX;
	return *name && !strncasecmp(name, gpu->uuid + UUID_PREFIX, strlen(name));
}

static int add_named(struct gm_fs *fs, const char *name, const char **split)
{
	const struct gm_gpu_info *gpu = NULL;

	for (unsigned int i = 0; i < gpu_count(fs); i++) {
		if (!has_name(describe(fs, i), name))
			continue;
		if (gpu)
			return gm_fail(-EINVAL, "devices: several UUIDs begin with %s", name);
		gpu = describe(fs, i);
	}
	if (!gpu)
		return gm_fail(-ENODEV,
			       "devices: unknown GPU %s; give an ordinal below %u, or a UUID", name,
			       gpu_count(fs));
	if (gm_devices_first(fs, gpu->ordinal) != GM_NO_DEVICE)
		return gm_fail(-EINVAL, "devices: GPU %s is named twice; split= divides a GPU",
			       name);
	if (gpu->unusable)
		return gm_fail(-ENODEV, "devices: cannot use GPU %s (%s): it lacks %s", name,
			       gpu->name, gpu->unusable);
	return add_gpu(fs, gpu, split);
}

static int add_all_named(struct gm_fs *fs, const char **split)
{
	const char *list = fs->options->devices;
	char name[GM_MAX_FIELD], more;
	int err;

	do {
		more = gm_options_field(&list, name);
		err = add_named(fs, name, split);
	} while (!err && more);
	return err;
}

unsigned int gm_devices_min_sms(const struct gm_fs *fs)
{
	unsigned int best = 0;

	if (fs->options->min_sms != GM_AUTO_SMS)
		return fs->options->min_sms;
	for (unsigned int i = 0; i < gpu_count(fs); i++)
		if (!describe(fs, i)->unusable && !describe(fs, i)->exclusive)
			best = MAX(best, describe(fs, i)->sms);
	return MIN(best, DEFAULT_MIN_SMS);
}

static int add_all_usable(struct gm_fs *fs, const char **split)
{
	unsigned int sms = gm_devices_min_sms(fs);
	int err = 0;

	for (unsigned int i = 0; !err && i < gpu_count(fs); i++) {
		const struct gm_gpu_info *gpu = describe(fs, i);

		if (gpu->unusable)
			gm_log(LOG_NOTICE, "skipping GPU %u (%s): it lacks %s", i, gpu->name,
			       gpu->unusable);
		else if (gpu->exclusive)
			gm_log(LOG_NOTICE,
			       "skipping GPU %u (%s): in exclusive mode we would lock others out",
			       i, gpu->name);
		else if (gpu->sms < sms)
			gm_log(LOG_NOTICE, "skipping GPU %u (%s): it has %u SMs, and min_sms is %u",
			       i, gpu->name, gpu->sms, sms);
		else
			err = add_gpu(fs, gpu, split);
	}
	if (!err && !fs->device_count)
		return gm_fail(-ENODEV, "no usable GPU; devices= takes one that was skipped");
	return err;
}

/* Compute modes may have changed since the mount began, but the files are where they were. */
static int add_all_as_before(struct gm_fs *fs, const char **split)
{
	int err = 0;

	for (unsigned int i = 0; !err && i < gpu_count(fs); i++) {
		const struct gm_gpu_info *gpu = describe(fs, i);

		if (!gpu->unusable && gm_core_had_gpu(fs->supervision.journal, gpu->uuid))
			err = add_gpu(fs, gpu, split);
	}
	if (!err && !fs->device_count)
		return gm_fail(-ENODEV, "none of the mount's GPUs can be used");
	return err;
}

int gm_devices_choose(struct gm_fs *fs)
{
	const char *split = fs->options->split;
	int err;

	if (fs->options->devices)
		err = add_all_named(fs, &split);
	else
		err = fs->restored ? add_all_as_before(fs, &split) : add_all_usable(fs, &split);
	if (!err && split)
		return gm_fail(-EINVAL, "split=%s: it lists more GPUs than are in use",
			       fs->options->split);
	return err;
}

static void warn_if_full(const struct gm_fs_device *device, unsigned int index)
{
	uint64_t free_bytes;

	if (gm_gpu_probe(device->config.gpu, &free_bytes))
		gm_log(LOG_WARNING, "dev%u: cannot read the GPU's free memory; it may be full",
		       index);
	else if (free_bytes < device->config.headroom + device->config.granularity)
		gm_log(LOG_WARNING,
		       "dev%u: the GPU is full: other programs leave %s free, and the headroom is %s",
		       index, gm_size_format(free_bytes).text,
		       gm_size_format(device->config.headroom).text);
}

void gm_devices_announce(const struct gm_fs *fs)
{
	for (unsigned int i = 0; i < fs->device_count; i++) {
		const struct gm_fs_device *device = &fs->devices[i];

		gm_log(LOG_INFO, "dev%u: %s (GPU %u, %s), limit %s", i, device->gpu->name,
		       device->gpu->ordinal, gm_size_format(device->gpu->memory).text,
		       gm_size_format(device->config.limit).text);
		/* After a restart, it may be our own files that fill it. */
		if (!fs->restored && gm_devices_first(fs, device->gpu->ordinal) == i)
			warn_if_full(device, i);
	}
}
