// SPDX-License-Identifier: Apache-2.0
/*
 * gpumem load: building the new version in a temporary directory, and swapping it for the old one.
 * An unchanged file is not copied again, so it keeps its memory and its generation.
 */
#include <errno.h>
#include <ftw.h>
#include <stdlib.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "tools/load/load.h"
#include "tools/ui/text.h"

#define PRIORITY "user.gpumem.priority"

struct tree {
	struct gm_load *load;
	struct gm_load_list *list;
	struct gm_load_list old; /* what the target holds */
	char scratch[PATH_MAX]; /* a directory that is deleted when this process ends */
	char top[PATH_MAX]; /* in @scratch: what becomes the target */
	bool differs;
};

static bool check_target(const struct tree *tree)
{
	const struct stat *top = &tree->list->items[0].stat;
	const char *target = tree->load->target;
	struct stat old;

	if (lstat(target, &old))
		return errno == ENOENT || gm_load_fail(target, "%m");
	if (old.st_dev == top->st_dev && old.st_ino == top->st_ino)
		return gm_load_fail(target, "is its own source");
	if (S_ISDIR(old.st_mode) != S_ISDIR(top->st_mode))
		return gm_load_fail(target, "a file and a folder cannot replace each other; "
					    "remove it, or choose another name");
	return true;
}

static void compare(struct tree *tree)
{
	struct gm_load *load = tree->load;

	for (size_t i = 0; i < tree->list->count; i++) {
		struct gm_load_item *item = &tree->list->items[i];
		const struct gm_load_item *old = gm_load_find(&tree->old, item->name);

		item->unchanged = old && !load->force && gm_load_is_copy(old, item);
		tree->differs |= !item->unchanged;
		if (!item->unchanged && S_ISREG(item->stat.st_mode))
			load->total_bytes += (uint64_t)item->stat.st_size;
	}
	/* A file that came from the source before, such as an older version's shard, must go. */
	tree->differs |= load->delete;
	for (size_t i = 0; !tree->differs && i < tree->old.count; i++)
		tree->differs = !gm_load_find(tree->list, tree->old.items[i].name) &&
				gm_load_is_loaded(&tree->old.items[i]);
}

/* What is made in @to gets the pin, sharing, priority and group that it would have got in @from. */
static bool inherit(const char *from, const char *to)
{
	static const char *const names[] = { "user.gpumem.pin", "user.gpumem.share", PRIORITY };
	struct stat found, own;
	char value[16], present[sizeof(value)];

	if (stat(from, &found) || !S_ISDIR(found.st_mode))
		return true;
	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++) {
		ssize_t size = getxattr(from, names[i], value, sizeof(value));

		/* Only an admin may set some values, even one that is there already. */
		if (size <= 0 || (getxattr(to, names[i], present, sizeof(present)) == size &&
				  !memcmp(value, present, (size_t)size)))
			continue;
		/* A raised priority is left to the daemon, which gives it at the rename. */
		if (setxattr(to, names[i], value, (size_t)size, 0) &&
		    (errno != EPERM || strcmp(names[i], PRIORITY) != 0 ||
		     removexattr(to, PRIORITY)))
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

static bool make_scratch(struct tree *tree)
{
	struct gm_load *load = tree->load;
	char parent[PATH_MAX];

	if (!gm_load_join(parent, load->target, ""))
		return false;
	cut_last_name(parent);
	if (gpumem_device_of_path(load->mount, parent) < 0)
		return gm_load_fail(load->target, "is a device's own folder; load into it instead");
	if (access(parent, W_OK))
		return gm_load_fail(parent, "cannot load into it: %m%s",
				    errno == ENOENT ? "; make the folder first" : "");

	if (!gm_load_check(gpumem_temp_dir(load->mount, load->device, tree->top, sizeof(tree->top)),
			   load->target) ||
	    !gm_load_join(tree->scratch, tree->top, "/load-XXXXXX"))
		return false;
	if (!mkdtemp(tree->scratch))
		return gm_load_fail(tree->top, "%m");
	return gm_load_join(tree->top, tree->scratch, "/new") && inherit(parent, tree->scratch);
}

static bool make_folder(const char *path, const char *old, mode_t mode)
{
	if (mkdir(path, (mode & ACCESSPERMS) | S_IRWXU))
		return gm_load_fail(old, "%m");
	return inherit(old, path);
}

/* This link tells the daemon to keep the old file, provided that it still has this stamp. */
static bool keep(const struct gm_load_item *item, const char *path)
{
	char stamp[GM_STAMP_SIZE];

	gm_load_stamp_text(stamp, item);
	return !symlink(stamp, path) || gm_load_fail(item->source, "cannot store it: %m");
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
			ok = keep(item, path);
	}
	return ok && gm_load_files(tree->load, tree->list, tree->top);
}

/* --pin and --share apply to unchanged files too. Pinning may fail, so it precedes the swap. */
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

/* Another load may have put a model in the target while we copied. */
static bool check_model_again(struct tree *tree, const char *given)
{
	struct gm_load *load = tree->load;
	struct stat now;

	if (lstat(load->target, &now) ||
	    (tree->old.count && now.st_ino == tree->old.items[0].stat.st_ino))
		return true;
	gm_load_list_free(&tree->old);
	gm_load_list_target(load->target, &tree->old);
	if (S_ISDIR(now.st_mode))
		gm_load_origin(load->target, load->origin);
	return gm_load_check_model(load, given, tree->list, &tree->old);
}

static bool swap_in(struct tree *tree, const char *given)
{
	const struct gm_load *load = tree->load;
	unsigned int flags = (load->delete ? GPUMEM_REPLACE_DELETE : 0) |
			     (load->pin ? GPUMEM_REPLACE_PIN : 0) |
			     (load->share ? GPUMEM_REPLACE_SHARE : 0);

	if (S_ISDIR(tree->list->items[0].stat.st_mode) && gm_load_stamp_folder(tree->top, given))
		return gm_load_fail(load->target, "cannot set its attributes: %m");
	if (!gm_load_check_source(load, tree->list, tree->top) || !check_model_again(tree, given) ||
	    gm_load_signal)
		return false;
	if (!gpumem_replace(tree->top, load->target, flags))
		return true;
	/* The library's message begins with the path at fault, which may lie within the target. */
	gm_load_failed = true;
	return gm_warn("%s", gpumem_error());
}

static int remove_entry(const char *path, const struct stat *stat, int type, struct FTW *place)
{
	(void)stat, (void)type, (void)place;
	remove(path);
	return 0;
}

bool gm_load_tree(struct gm_load *load, struct gm_load_list *list, const char *given)
{
	struct tree tree = { .load = load, .list = list };
	bool ok = check_target(&tree) && make_scratch(&tree);

	if (ok) {
		gm_load_watch(list);
		gm_load_list_target(load->target, &tree.old);
		compare(&tree);
		ok = (!tree.differs ||
		      (gm_load_check_model(load, given, list, &tree.old) && build(&tree))) &&
		     apply_options(&tree) && (!tree.differs || swap_in(&tree, given));
	}
	/* The daemon would do this when we exit, but the next source may need the room. */
	if (*tree.scratch)
		nftw(tree.scratch, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
	gm_load_list_free(&tree.old);
	return ok;
}
