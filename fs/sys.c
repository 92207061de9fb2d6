// SPDX-License-Identifier: Apache-2.0
#include "fs/sys.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "fs/devices.h"
#include "fs/size.h"

static const struct gm_sys_file *const files[] = {
	&gm_sys_info,
	&gm_sys_stats,
	&gm_sys_limit,
	NULL,
};

struct gm_sys_handle {
	pthread_mutex_t lock; /* taken before the tree's; guards the rest */
	char *text;
	size_t size;
};

/* The tree is not served yet, so the node can be adjusted without the lock. */
static int add(struct gm_fs *fs, struct gm_node *dir, const char *name, struct gm_node_spec spec,
	       struct gm_node **node)
{
	struct gm_op op = { 0 };

	spec.uid = fs->uid;
	spec.gid = fs->gid;
	return gm_node_create(&op, &fs->tree, dir, name, &spec, node);
}

static int add_dir(struct gm_fs *fs, struct gm_node *dir, const char *name, struct gm_node **node)
{
	return add(fs, dir, name, (struct gm_node_spec){ S_IFDIR | 0555, .fixed = true }, node);
}

static int add_files(struct gm_fs *fs, struct gm_node *dir)
{
	struct gm_node *node;
	int err = 0;

	for (const struct gm_sys_file *const *file = files; !err && *file; file++) {
		struct gm_node_spec spec = {
			.mode = S_IFREG | ((*file)->store ? 0644 : 0444),
			.fixed = true,
			.sys = *file,
		};

		if ((*file)->per_device == (dir->device != GM_NO_DEVICE))
			err = add(fs, dir, (*file)->name, spec, &node);
	}
	return err;
}

static int add_device(struct gm_fs *fs, unsigned int index, struct gm_node *sys,
		      struct gm_node *by_uuid)
{
	struct gm_fs_device *device = &fs->devices[index];
	char target[32];
	const char *name = target + strlen("../../");
	struct gm_node_spec link = { S_IFLNK | 0777, .fixed = true, .target = target };
	struct gm_node_spec top = { .mode = S_IFDIR | (fs->uid ? 0755 : 01777) };
	struct gm_node *node;
	int err;

	snprintf(target, sizeof(target), "../../dev%u", index);
	err = add(fs, fs->tree.root, name, top, &device->dir);
	if (err)
		return err;
	device->dir->device = (uint16_t)index;
	device->dir->share_readers = fs->options->share_readers;

	err = add_dir(fs, sys, name, &node);
	if (err)
		return err;
	node->device = (uint16_t)index;
	err = add_files(fs, node);

	if (!err && gm_devices_first(fs, device->gpu->ordinal) == index)
		err = add(fs, by_uuid, device->gpu->uuid, link, &node);
	return err;
}

int gm_sys_populate(struct gm_fs *fs)
{
	struct gm_node *sys, *by_uuid;
	int err = add_dir(fs, fs->tree.root, "sys", &sys);

	if (!err)
		err = add_dir(fs, sys, "by-uuid", &by_uuid);
	if (!err)
		err = add_files(fs, sys);
	/* Backwards, since listings begin with the newest. */
	for (unsigned int i = fs->device_count; !err && i--;)
		err = add_device(fs, i, sys, by_uuid);
	return err;
}

int gm_sys_open(struct gm_file *file)
{
	/* The kernel lets root open anything. */
	if ((file->flags & O_ACCMODE) != O_RDONLY && !file->node->sys->store)
		return -EACCES;
	file->sys = calloc(1, sizeof(*file->sys));
	if (!file->sys)
		return -ENOMEM;
	pthread_mutex_init(&file->sys->lock, NULL);
	return 0;
}

void gm_sys_close(struct gm_file *file)
{
	pthread_mutex_destroy(&file->sys->lock);
	free(file->sys->text);
	free(file->sys);
}

static int refresh(struct gm_fs *fs, const struct gm_file *file, struct gm_sys_handle *handle)
{
	char *text = NULL;
	size_t size;
	FILE *out = open_memstream(&text, &size);
	int failed;

	if (!out)
		return -ENOMEM;
	file->node->sys->show(fs, file, out);
	failed = ferror(out);
	if (fclose(out) || failed || !text) {
		free(text);
		return -ENOMEM;
	}
	free(handle->text);
	handle->text = text;
	handle->size = size;
	return 0;
}

ssize_t gm_sys_read(struct gm_fs *fs, struct gm_file *file, uint64_t offset, char *data,
		    size_t size)
{
	struct gm_sys_handle *handle = file->sys;
	ssize_t result = 0;

	pthread_mutex_lock(&handle->lock);
	if (!offset || !handle->text)
		result = refresh(fs, file, handle);
	if (!result && offset < handle->size) {
		result = (ssize_t)MIN(size, handle->size - offset);
		memcpy(data, handle->text + offset, (size_t)result);
	}
	pthread_mutex_unlock(&handle->lock);
	return result;
}

ssize_t gm_sys_write(struct gm_op *op, struct gm_fs *fs, struct gm_file *file, const char *data,
		     size_t size)
{
	char text[GM_MAX_FIELD];
	int err = gm_value_to_text(text, sizeof(text), data, size);

	if (!err)
		err = file->node->sys->store(op, fs, file, text);
	return err ? err : (ssize_t)size;
}
