// SPDX-License-Identifier: Apache-2.0
/* The fixed part of the tree: each devN, and sys/ with all that is in it. */
#include <errno.h>
#include <string.h>

#include "fs/daemon/devices.h"
#include "fs/sys/sys.h"

static const struct gm_sys_file *const files[] = {
	&gm_sys_info,  &gm_sys_stats,  &gm_sys_limit, &gm_sys_allocations, &gm_sys_events,
	&gm_sys_ctl,   &gm_sys_memory, &gm_sys_map,   &gm_sys_metrics,	   &gm_sys_options,
	&gm_sys_users, &gm_sys_daemon, NULL,
};

static mode_t mode_of(const struct gm_sys_file *kind)
{
	if (kind == &gm_sys_ctl)
		return 0666; /* as a device would be, though it takes no writes */
	return kind->store ? 0644 : 0444;
}

/* Return: 0, with *@node NULL if it is missing and @only_find is set. */
static int add(struct gm_fs *fs, struct gm_node *dir, const char *name, struct gm_node_spec spec,
	       bool only_find, struct gm_node **node)
{
	struct gm_op op = { 0 };
	struct gm_entry *entry;

	gm_tree_lock(&fs->tree);
	*node = gm_dir_find(dir, name, &entry) ? NULL : entry->node;
	gm_tree_unlock(&fs->tree);
	if (*node && ((*node)->type != (spec.mode & S_IFMT) || (*node)->fixed != spec.fixed))
		return -EUCLEAN;
	if (*node && S_ISREG(spec.mode))
		(*node)->sys = spec.sys;
	if (*node || only_find)
		return *node || !S_ISDIR(spec.mode) ? 0 : -ENODEV;
	spec.uid = fs->uid;
	spec.gid = fs->gid;
	return gm_node_create(&op, &fs->tree, dir, name, &spec, node);
}

static int add_dir(struct gm_fs *fs, struct gm_node *dir, const char *name, bool only_find,
		   struct gm_node **node)
{
	return add(fs, dir, name, (struct gm_node_spec){ S_IFDIR | 0555, .fixed = true }, only_find,
		   node);
}

static int add_files(struct gm_fs *fs, struct gm_node *dir, bool only_find)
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
			err = add(fs, dir, (*file)->name, spec, only_find,
				  *file == &gm_sys_ctl ? &fs->ctl : &node);
	}
	return err;
}

static void assign(struct gm_fs *fs, struct gm_node *dir, unsigned int device)
{
	gm_tree_lock(&fs->tree);
	if (dir->device == GM_NO_DEVICE) {
		GM_NODE_SET(&fs->tree, dir, device, (uint16_t)device);
		GM_NODE_SET(&fs->tree, dir, share_readers,
			    !dir->fixed && fs->options->share_readers);
	}
	gm_tree_unlock(&fs->tree);
}

static int add_device(struct gm_fs *fs, unsigned int index, struct gm_node *sys,
		      struct gm_node *by_uuid, bool only_find)
{
	struct gm_fs_device *device = &fs->devices[index];
	char target[32];
	const char *name = target + strlen("../../");
	struct gm_node_spec link = { S_IFLNK | 0777, .fixed = true, .target = target };
	struct gm_node_spec top = { .mode = S_IFDIR | (fs->uid ? 0755 : 01777) };
	struct gm_node *node;
	int err;

	snprintf(target, sizeof(target), "../../dev%u", index);
	err = add(fs, fs->tree.root, name, top, only_find, &device->dir);
	if (err)
		return err;
	assign(fs, device->dir, index);

	err = add_dir(fs, sys, name, only_find, &node);
	if (err)
		return err;
	assign(fs, node, index);
	err = add_files(fs, node, only_find);

	if (!err && gm_devices_first(fs, device->gpu->ordinal) == index)
		err = add(fs, by_uuid, device->gpu->uuid, link, only_find, &node);
	return err;
}

int gm_sys_populate(struct gm_fs *fs, bool only_find)
{
	struct gm_node *sys, *by_uuid;
	int err = add_dir(fs, fs->tree.root, "sys", only_find, &sys);

	if (!err)
		err = add_dir(fs, sys, "by-uuid", only_find, &by_uuid);
	if (!err)
		err = add_files(fs, sys, only_find);
	/* Backwards, since listings begin with the newest. */
	for (unsigned int i = fs->device_count; !err && i--;)
		err = add_device(fs, i, sys, by_uuid, only_find);
	return err;
}
