// SPDX-License-Identifier: Apache-2.0
/*
 * gpumem load: building the new version in a temporary directory, and swapping it for the old one.
 * An unchanged file is hard-linked into the new folder, so it keeps its memory and its generation.
 */
#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <linux/limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "tools/load/load.h"

/* Marks on a directory of the old folder. One with both is dropped if nothing is left in it. */
enum {
	EXTRA = 1, /* the source lacks it */
	LOST_ENTRIES = 2,
};

struct tree {
	struct gm_load *load;
	struct gm_load_list *list;
	char scratch[PATH_MAX]; /* a directory that is deleted when this process ends */
	char top[PATH_MAX]; /* in @scratch: what becomes the target */
	struct stat old; /* of the target; all zeros if there is none */
	bool differs;
};

static bool compare(struct tree *tree)
{
	struct gm_load *load = tree->load;
	const struct stat *top = &tree->list->items[0].stat;
	char path[PATH_MAX];

	if (lstat(load->target, &tree->old) && errno != ENOENT)
		return gm_load_fail(load->target, "%m");
	if (tree->old.st_dev == top->st_dev && tree->old.st_ino == top->st_ino)
		return gm_load_fail(load->target, "is its own source");
	if (tree->old.st_mode && S_ISDIR(tree->old.st_mode) != S_ISDIR(top->st_mode))
		return gm_load_fail(load->target, "a file and a folder cannot replace each other; "
						  "remove it, or choose another name");

	for (size_t i = 0; i < tree->list->count; i++) {
		struct gm_load_item *item = &tree->list->items[i];

		if (!gm_load_join(path, load->target, item->name))
			return false;
		item->unchanged =
			tree->old.st_mode && !load->force && gm_load_is_unchanged(item, path);
		tree->differs |= !item->unchanged;
		if (!item->unchanged && S_ISREG(item->stat.st_mode))
			load->total_bytes += (uint64_t)item->stat.st_size;
	}
	return true;
}

/* What is made in @to gets the pin, sharing and group that it would have got in @from. */
static bool inherit(const char *from, const char *to)
{
	static const char *const names[] = { "user.gpumem.pin", "user.gpumem.share" };
	struct stat found, own;
	char value[16];

	if (stat(from, &found) || !S_ISDIR(found.st_mode))
		return true;
	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++) {
		ssize_t size = getxattr(from, names[i], value, sizeof(value));

		if (size > 0 && setxattr(to, names[i], value, (size_t)size, 0))
			return gm_load_fail(from, "cannot pass on its %s: %m", names[i]);
	}
	/* Someone outside the group cannot do this, and keeps their own. */
	if ((found.st_mode & S_ISGID) && !chown(to, (uid_t)-1, found.st_gid) && !stat(to, &own))
		chmod(to, own.st_mode | S_ISGID);
	return true;
}

static void cut_last_name(char *path)
{
	char *slash = strrchr(path, '/');

	if (slash)
		*slash = '\0';
	else
		memcpy(path, ".", sizeof("."));
}

/* The daemon creates our temporary directory when we allocate the first temporary file. */
static bool make_scratch(struct tree *tree)
{
	struct gm_load *load = tree->load;
	char parent[PATH_MAX];
	uint64_t handle;
	int err;

	if (!gm_load_join(parent, load->target, ""))
		return false;
	cut_last_name(parent);
	if (gpumem_device_of_path(load->mount, parent) < 0)
		return gm_load_fail(load->target, "is a device's own folder; load into it instead");
	if (access(parent, W_OK))
		return gm_load_fail(parent, "cannot load into it: %m%s",
				    errno == ENOENT ? "; make the folder first" : "");

	err = gpumem_temp_new(load->mount, load->device, 0, 0, 0, &handle);
	if (!err)
		err = gpumem_temp_path(load->mount, handle, tree->top, sizeof(tree->top));
	if (!gm_load_check(err, load->target) || !gm_load_join(tree->scratch, tree->top, ".load"))
		return false;
	if (mkdir(tree->scratch, 0700))
		return gm_load_fail(tree->scratch, "%m");
	return gm_load_check(gpumem_temp_free(load->mount, handle), load->target) &&
	       gm_load_join(tree->top, tree->scratch, "/new") && inherit(parent, tree->scratch);
}

static bool copy_attributes(const char *from, const char *to)
{
	static char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
	ssize_t length = listxattr(from, names, sizeof(names));

	for (const char *name = names; name - names < length; name += strlen(name) + 1) {
		ssize_t size = getxattr(from, name, value, sizeof(value));

		if (size < 0 ? errno != ENODATA : setxattr(to, name, value, (size_t)size, 0))
			return gm_load_fail(from, "cannot pass on its %s: %m", name);
	}
	return true;
}

/* Only root can give a folder away, and only a member can give it to a group. */
static bool copy_owner(const struct stat *from, const char *to)
{
	return !chown(to, from->st_uid, from->st_gid) || !chown(to, (uid_t)-1, from->st_gid) ||
	       errno == EPERM || errno == EINVAL; /* not in our user namespace */
}

/* If @old exists, the new folder gets its attributes, owner and mode. */
static bool make_folder(const char *path, const char *old, mode_t mode)
{
	struct stat found;

	if (mkdir(path, (mode & ACCESSPERMS) | S_IRWXU))
		return gm_load_fail(old, "%m");
	if (lstat(old, &found) || !S_ISDIR(found.st_mode))
		return true;
	if (!copy_attributes(old, path) || !inherit(old, path))
		return false;
	if (!copy_owner(&found, path) || chmod(path, found.st_mode & ALLPERMS))
		return gm_load_fail(old, "%m");
	return true;
}

static bool keep(const char *old, const char *path)
{
	return !link(old, path) || gm_load_fail(old, "cannot carry it into the new folder: %m");
}

static bool build(struct tree *tree)
{
	char old[PATH_MAX], path[PATH_MAX];
	bool ok = true;

	for (size_t i = 0; ok && i < tree->list->count; i++) {
		const struct gm_load_item *item = &tree->list->items[i];

		if (gm_load_signal || !gm_load_join(old, tree->load->target, item->name) ||
		    !gm_load_join(path, tree->top, item->name))
			return false;
		if (S_ISDIR(item->stat.st_mode))
			ok = make_folder(path, old, item->stat.st_mode);
		else if (item->unchanged)
			ok = keep(old, path);
	}
	return ok && gm_load_files(tree->load, tree->list, tree->top);
}

/* Calls @visit for all under @top, without following links, until it fails. */
static bool walk(struct tree *tree, const char *top, bool (*visit)(struct tree *, FTSENT *))
{
	FTS *fts = fts_open((char *[]){ (char *)top, NULL }, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
	bool ok = true;
	FTSENT *entry;

	if (!fts)
		return gm_load_fail(top, "%m");
	while (ok && (entry = fts_read(fts)))
		ok = visit(tree, entry);
	fts_close(fts);
	return ok;
}

/*
 * An entry of the old folder that the source lacks. One that came from the source before, such as
 * a shard of an older version, goes. Anything else is somebody's data, and stays unless --delete.
 */
static bool settle_extra(struct tree *tree, FTSENT *entry)
{
	const char *old = entry->fts_path, *name = old + strlen(tree->load->target);
	char path[PATH_MAX];
	struct stat new;

	if (entry->fts_info == FTS_DNR || entry->fts_info == FTS_NS || entry->fts_info == FTS_ERR)
		return gm_load_fail(old, "%s", strerror(entry->fts_errno));
	if (!gm_load_join(path, tree->top, name))
		return false;
	if (entry->fts_info == FTS_DP) {
		if (entry->fts_number == (EXTRA | LOST_ENTRIES) && !rmdir(path))
			entry->fts_parent->fts_number |= LOST_ENTRIES;
		return true;
	}
	if (!lstat(path, &new))
		return true;
	if (tree->load->delete || gm_load_is_leftover(old, entry->fts_statp, name)) {
		entry->fts_parent->fts_number |= LOST_ENTRIES;
		tree->differs = true;
		return true;
	}
	entry->fts_number = EXTRA;
	return entry->fts_info == FTS_D ? make_folder(path, old, 0) : keep(old, path);
}

static bool remove_entry(struct tree *tree, FTSENT *entry)
{
	(void)tree;
	if (entry->fts_info == FTS_D)
		chmod(entry->fts_path, S_IRWXU);
	else
		remove(entry->fts_path); /* what we may not remove of the old folder stays here */
	return true;
}

/*
 * Pinning may fail, so it comes before the swap. It may also take long, so it comes before the last
 * look at the old folder: a file that is made there after that goes with it.
 */
static bool apply_options(const struct tree *tree)
{
	const struct gm_load *load = tree->load;
	char path[PATH_MAX];

	for (size_t i = 0; i < tree->list->count; i++) {
		const struct gm_load_item *item = &tree->list->items[i];

		if (!item->unchanged || !S_ISREG(item->stat.st_mode))
			continue;
		if (!gm_load_join(path, load->target, item->name) ||
		    (load->pin && !gm_load_check(gpumem_pin(path), path)) ||
		    (load->share && !gm_load_check(gpumem_share(path, 1), path)))
			return false;
	}
	return true;
}

static bool swap_in(struct tree *tree, const char *given)
{
	bool folder = S_ISDIR(tree->list->items[0].stat.st_mode);
	unsigned int flags = folder && tree->old.st_mode ? RENAME_EXCHANGE : 0;
	const char *target = tree->load->target;

	if (folder && gm_load_stamp_folder(tree->top, given))
		return gm_load_fail(target, "cannot set its attributes: %m");
	if (gm_load_signal)
		return false;
	if (renameat2(AT_FDCWD, tree->top, AT_FDCWD, target, flags))
		return gm_load_fail(target, "cannot put it in place: %m");
	return true;
}

bool gm_load_tree(struct gm_load *load, struct gm_load_list *list, const char *given)
{
	struct tree tree = { .load = load, .list = list };
	bool ok = compare(&tree) && make_scratch(&tree) && build(&tree) && apply_options(&tree) &&
		  (!S_ISDIR(tree.old.st_mode) || walk(&tree, load->target, settle_extra)) &&
		  (!tree.differs || swap_in(&tree, given));

	if (*tree.scratch)
		walk(&tree, tree.scratch, remove_entry);
	return ok;
}
