// SPDX-License-Identifier: Apache-2.0
#include "fs/sys/sys.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "common/size.h"
#include "fs/daemon/devices.h"
#include "fs/ioctl/ioctl.h"

/* Bytes kept after a read, since shells read a block and then seek back into it. */
#define LOOK_BACK 8192
#define QUOTA_PAGE 4096
#define LARGE_SNAPSHOTS 4 /* one user may always have this many, however large */

static const struct gm_sys_file *const files[] = {
	&gm_sys_info,	 &gm_sys_stats,	  &gm_sys_limit,  &gm_sys_allocations,
	&gm_sys_events,	 &gm_sys_ctl,	  &gm_sys_memory, &gm_sys_map,
	&gm_sys_metrics, &gm_sys_options, &gm_sys_users,  NULL,
};

static mode_t mode_of(const struct gm_sys_file *kind)
{
	if (kind == &gm_sys_ctl)
		return 0666; /* as a device would be, though it takes no writes */
	return kind->store ? 0644 : 0444;
}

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
			.mode = S_IFREG | mode_of(*file),
			.fixed = true,
			.sys = *file,
		};

		if ((*file)->per_device == (dir->device != GM_NO_DEVICE))
			err = add(fs, dir, (*file)->name, spec,
				  *file == &gm_sys_ctl ? &fs->ctl : &node);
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

int gm_sys_open(struct gm_fs *fs, struct gm_file *file)
{
	const struct gm_sys_file *kind = file->node->sys;
	struct gm_sys_handle *handle;

	/* The kernel lets root open anything. */
	if ((file->flags & O_ACCMODE) != O_RDONLY && !(mode_of(kind) & S_IWUSR))
		return -EACCES;
	handle = calloc(1, sizeof(*handle));
	if (!handle)
		return -ENOMEM;
	if (kind->next && gm_quota_take(&fs->quotas, file->uid, GM_QUOTA_STREAMS, 1)) {
		free(handle);
		return -ENFILE;
	}
	file->sys = handle;
	gm_mutex_init(&handle->lock, GM_RANK_SYS_FILE);
	handle->reader.uid = file->uid;
	handle->reader.sees_all = gm_fs_is_admin(fs, file->uid);
	if (kind->rewind)
		kind->rewind(fs, file);
	if (kind != &gm_sys_ctl)
		return 0;
	gm_events_seek(fs->events, &handle->reader, false);
	handle->client = gm_client_new(fs);
	return handle->client ? 0 : -ENOMEM;
}

/* Charge the reader's quota for a snapshot of @size bytes, in place of the file's current one. */
static int charge(struct gm_fs *fs, const struct gm_file *file, size_t size)
{
	unsigned int most =
		(unsigned int)fs->quotas.limits[GM_QUOTA_SNAPSHOTS].each / LARGE_SNAPSHOTS;
	unsigned int pages = (unsigned int)MIN(howmany(size, QUOTA_PAGE), most),
		     had = file->sys->pages;
	int err = 0;

	if (pages > had)
		err = gm_quota_take(&fs->quotas, file->uid, GM_QUOTA_SNAPSHOTS, pages - had);
	else if (pages < had)
		gm_quota_give(&fs->quotas, file->uid, GM_QUOTA_SNAPSHOTS, had - pages);
	if (!err)
		file->sys->pages = pages;
	return err;
}

void gm_sys_close(struct gm_fs *fs, struct gm_file *file)
{
	charge(fs, file, 0);
	gm_events_leave(fs->events, &file->sys->reader);
	if (file->sys->client)
		gm_client_free(fs, file->sys->client);
	if (file->node->sys->next)
		gm_quota_give(&fs->quotas, file->uid, GM_QUOTA_STREAMS, 1);
	free(file->sys->text);
	free(file->sys);
}

static uint64_t end_of(const struct gm_sys_handle *handle)
{
	return handle->base + handle->size;
}

/* Rebuild the handle's text to begin at offset @from, with @wanted bytes if the file has them. */
static int refill(struct gm_fs *fs, const struct gm_file *file, uint64_t from, size_t wanted)
{
	const struct gm_sys_file *kind = file->node->sys;
	struct gm_sys_handle *handle = file->sys;
	char *text = NULL;
	size_t size;
	int failed, err;
	FILE *out;

	/* Charge first, or a user could have any number of snapshots being built at once. */
	err = kind->estimate ? charge(fs, file, MAX(kind->estimate(fs, file), handle->size)) : 0;
	if (err)
		return err;
	out = open_memstream(&text, &size);
	if (!out)
		return -ENOMEM;
	if (kind->show)
		kind->show(fs, file, out);
	else if (from < end_of(handle))
		fwrite(handle->text + (from - handle->base), 1, end_of(handle) - from, out);
	while (kind->next && (size_t)ftell(out) < wanted && kind->next(fs, file, out))
		continue;
	failed = ferror(out);
	err = fclose(out) || failed || !text ? -ENOMEM : 0;
	if (!err && kind->show)
		err = charge(fs, file, size);
	if (err) {
		free(text);
		return err;
	}
	free(handle->text);
	handle->text = text;
	handle->size = size;
	handle->base = from;
	return 0;
}

/* For a file that is read line by line: generate lines until the text covers this range. */
static int advance(struct gm_fs *fs, const struct gm_file *file, uint64_t offset, size_t size)
{
	struct gm_sys_handle *handle = file->sys;
	uint64_t end;
	int err = 0;

	do {
		end = end_of(handle);
		if (end < offset + size)
			err = refill(fs, file, MIN(offset, end), size);
	} while (!err && end < offset && end_of(handle) > end);
	return err;
}

static size_t take(const struct gm_file *file, uint64_t offset, char *data, size_t size)
{
	struct gm_sys_handle *handle = file->sys;
	const char *newline;

	if (offset >= end_of(handle))
		return 0;
	size = MIN(size, end_of(handle) - offset);
	memcpy(data, handle->text + (offset - handle->base), size);
	newline = file->node->sys->has_events ? memrchr(data, '\n', size) : NULL;
	if (newline)
		size = (size_t)(newline - data) + 1;
	handle->position = offset + size;
	return size;
}

ssize_t gm_sys_read(struct gm_fs *fs, struct gm_file *file, uint64_t offset, char *data,
		    size_t size)
{
	const struct gm_sys_file *kind = file->node->sys;
	struct gm_sys_handle *handle = file->sys;
	ssize_t result = 0;

	gm_mutex_lock(&handle->lock);
	if (kind->next && !kind->rewind)
		offset = handle->position;
	if (kind->rewind && (offset < handle->base || (!offset && handle->position))) {
		kind->rewind(fs, file);
		handle->base = handle->size = handle->position = 0;
	}
	if (kind->next)
		result = advance(fs, file, offset, size);
	else if (!offset || !handle->text)
		result = refill(fs, file, 0, 0);
	if (!result)
		result = (ssize_t)take(file, offset, data, size);
	if (kind->next && handle->position > handle->base + LOOK_BACK)
		refill(fs, file, handle->position - LOOK_BACK, 0);
	gm_mutex_unlock(&handle->lock);
	return result;
}

bool gm_sys_poll(struct gm_fs *fs, struct gm_file *file, struct fuse_pollhandle *waiter)
{
	struct gm_sys_handle *handle = file->sys;
	bool ready;

	gm_mutex_lock(&handle->lock);
	ready = gm_events_poll(fs->events, &handle->reader, waiter) ||
		handle->position < end_of(handle);
	gm_mutex_unlock(&handle->lock);
	return ready;
}

ssize_t gm_sys_write(struct gm_op *op, struct gm_fs *fs, struct gm_file *file, const char *data,
		     size_t size)
{
	char text[GM_MAX_STORE];
	int err = gm_value_to_text(text, file->node->sys->max_store ?: GM_MAX_FIELD, data, size);

	if (!err)
		err = file->node->sys->store ? file->node->sys->store(op, fs, file, text) : -EINVAL;
	return err ? err : (ssize_t)size;
}
