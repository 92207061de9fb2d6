// SPDX-License-Identifier: Apache-2.0
/*
 * Putting a finished file or folder in the place of an older one. The new files first get the
 * settings of those that they replace. One rename then does the rest; see fs/tree/merge.h.
 */
#include <dirent.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <linux/limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "common/stamp.h"
#include "lib/internal.h"

#define PRIORITY "user.gpumem.priority"
#define MAX_DEPTH 128 /* the daemon's own limit for a merge */

/* A new file that has no room to be pinned until the old version has gone. */
struct late_pin {
	struct late_pin *next;
	char path[];
};

struct replacement {
	unsigned int flags;
	char new[PATH_MAX], old[PATH_MAX]; /* the pair that is being visited */
	struct late_pin *late_pins;
	char names[XATTR_LIST_MAX], value[XATTR_SIZE_MAX];
};

static int cannot_carry(const struct replacement *job, const char *what)
{
	char text[128];
	int err = gm_errno();

	return gm_error_say(err, job->old, "cannot give its %s to the new version: %s", what,
			    strerror_r(-err, text, sizeof(text)));
}

static int changed_meanwhile(const char *path)
{
	return gm_error_say(-EAGAIN, path, "another program has just changed it; try again");
}

/* Setting one of these may need rights that the caller lacks, so an equal value is left alone. */
static int carry_setting(const struct replacement *job, const char *from, const char *name)
{
	char old[32], new[sizeof(old)];
	ssize_t size = getxattr(from, name, old, sizeof(old));

	if (size <= 0 ||
	    (getxattr(job->new, name, new, sizeof(new)) == size && !memcmp(old, new, (size_t)size)))
		return 0;
	if (!setxattr(job->new, name, old, (size_t)size, 0))
		return 0;
	/* The rename passes a raised priority on to a file that has none. */
	if (errno == EPERM && !strcmp(name, PRIORITY) && !removexattr(job->new, name))
		return 0;
	return cannot_carry(job, name);
}

static int carry_pin(struct replacement *job, const struct gpumem_stat *old)
{
	int err = old->pin ? gpumem_pin(job->new) : gpumem_unpin(job->new);
	size_t size = strlen(job->old) + 1;
	struct late_pin *late;

	if (err == -ENOSPC && old->attaches)
		return gm_error_say(err, job->old,
				    "it is pinned and in use, and there is no room to pin its new "
				    "version too; unpin it, or see gpumem who");
	if (err != -ENOSPC)
		return err;
	late = malloc(sizeof(*late) + size);
	if (!late)
		return gm_error(-ENOMEM, job->old);
	memcpy(late->path, job->old, size);
	late->next = job->late_pins;
	job->late_pins = late;
	return 0;
}

/* Only root can give a file away, and only a member can give it to a group. */
static bool carry_owner(const char *path, const struct stat *old)
{
	return !chown(path, old->st_uid, old->st_gid) || !chown(path, (uid_t)-1, old->st_gid) ||
	       errno == EPERM || errno == EINVAL; /* not in our user namespace */
}

/* @from is the old file, and @old its status. */
static int carry_file(struct replacement *job, const char *from, const struct stat *old)
{
	struct gpumem_stat settings;
	int err = gpumem_stat(from, &settings);

	/* A file that we may not read shows us only its mode and owner. */
	if (err && err != -EACCES)
		return err == -ENOENT ? 0 : err;
	if (!err) {
		if (chmod(job->new, S_IRUSR | S_IWUSR))
			return cannot_carry(job, "mode");
		err = carry_setting(job, from, PRIORITY);
		if (!err && !(job->flags & GPUMEM_REPLACE_SHARE))
			err = gpumem_share(job->new, (int)settings.shared);
		if (!err && !(job->flags & GPUMEM_REPLACE_PIN))
			err = carry_pin(job, &settings);
		if (err)
			return err;
	}
	if (!carry_owner(job->new, old) || chmod(job->new, old->st_mode & ACCESSPERMS))
		return cannot_carry(job, "owner and mode");
	return 0;
}

/* The daemon carries a directory's owner and mode. Attributes that the new one has, stay. */
static int carry_folder(struct replacement *job)
{
	ssize_t length = listxattr(job->old, job->names, sizeof(job->names));
	int err;

	for (const char *name = job->names; name - job->names < length; name += strlen(name) + 1) {
		ssize_t size = getxattr(job->old, name, job->value, sizeof(job->value));

		if (size >= 0 ? setxattr(job->new, name, job->value, (size_t)size, XATTR_CREATE) &&
					errno != EEXIST :
				errno != ENODATA)
			return cannot_carry(job, name);
	}
	err = carry_setting(job, job->old, "user.gpumem.pin");
	if (!err)
		err = carry_setting(job, job->old, "user.gpumem.share");
	return err ?: carry_setting(job, job->old, PRIORITY);
}

static int append(char path[PATH_MAX], size_t length, const char *name)
{
	if ((size_t)snprintf(path + length, PATH_MAX - length, "/%s", name) >= PATH_MAX - length)
		return gm_error(-ENAMETOOLONG, path);
	return 0;
}

static int is_shard(const struct dirent *entry)
{
	return entry->d_type == DT_REG && !fnmatch("*.safetensors", entry->d_name, 0);
}

/* Return: the path of a loaded shard that the new folder lacks, which the caller frees; or NULL. */
static char *find_dropped_shard(const struct replacement *job)
{
	struct dirent **entries;
	int count = scandir(job->old, &entries, is_shard, alphasort);
	char path[PATH_MAX + 1 + NAME_MAX], *found = NULL;
	struct stat new;

	for (int i = 0; i < count; i++) {
		snprintf(path, sizeof(path), "%s/%s", job->new, entries[i]->d_name);
		if (!found && lstat(path, &new)) {
			snprintf(path, sizeof(path), "%s/%s", job->old, entries[i]->d_name);
			if (getxattr(path, GM_STAMP, NULL, 0) > 0)
				found = strdup(path);
		}
		free(entries[i]);
	}
	if (count >= 0)
		free(entries);
	return found;
}

static int visit(struct replacement *job, mode_t type, bool may_exist, unsigned int depth);

/* When a model is cut into other shards, their names change. The new ones replace @dropped. */
static int visit_entry(struct replacement *job, const struct dirent *entry, bool may_exist,
		       const char *dropped, unsigned int depth)
{
	struct stat old;

	if (dropped && is_shard(entry) && lstat(job->old, &old) && !lstat(dropped, &old))
		return carry_file(job, dropped, &old);
	return visit(job, DTTOIF(entry->d_type), may_exist, depth);
}

static int visit_entries(struct replacement *job, bool exists, unsigned int depth)
{
	size_t new_length = strlen(job->new), old_length = strlen(job->old);
	struct dirent **entries;
	int count, err = 0;
	char *dropped;

	if (depth > MAX_DEPTH)
		return gm_error_say(-ENAMETOOLONG, job->old, "folders nest more than %d deep",
				    MAX_DEPTH);
	count = scandir(job->new, &entries, NULL, NULL);
	if (count < 0)
		return gm_error(gm_errno(), job->new);
	dropped = exists ? find_dropped_shard(job) : NULL;
	for (int i = 0; i < count; i++) {
		const char *name = entries[i]->d_name;

		if (!err && strcmp(name, ".") != 0 && strcmp(name, "..") != 0) {
			err = append(job->new, new_length, name);
			if (!err)
				err = append(job->old, old_length, name);
			if (!err)
				err = visit_entry(job, entries[i], exists, dropped, depth + 1);
		}
		free(entries[i]);
	}
	free(entries);
	free(dropped);
	return err;
}

static int visit(struct replacement *job, mode_t type, bool may_exist, unsigned int depth)
{
	struct stat old;
	bool exists;

	if (S_ISLNK(type))
		return may_exist ? 0 : changed_meanwhile(job->old);
	exists = may_exist && !lstat(job->old, &old) && (old.st_mode & S_IFMT) == type;
	if (S_ISDIR(type))
		return (exists ? carry_folder(job) : 0) ?: visit_entries(job, exists, depth);
	return exists && S_ISREG(type) ? carry_file(job, job->old, &old) : 0;
}

static int explain(int err, const char *path, bool merging)
{
	if (err == -EXDEV)
		return gm_error_say(err, path, "not on the same device as its new version");
	if (!merging)
		return gm_error_making(err, path);
	if (err == -EAGAIN || err == -ENOENT)
		return changed_meanwhile(path);
	if (err == -ENOTEMPTY)
		return gm_error_say(err, path,
				    "a name in it is a file in one version and a folder in the "
				    "other, and holds data that was not loaded; move that away");
	return gm_error(err, path);
}

static int rename_in(const char *staged, const char *path, unsigned int how, unsigned int flags)
{
	const char *mode = flags & GPUMEM_REPLACE_DELETE ? "delete" : "keep";

	if (how == RENAME_EXCHANGE &&
	    setxattr(staged, "user.gpumem.merge", mode, strlen(mode), 0)) {
		if (errno != EINVAL)
			return gm_error(gm_errno(), staged);
		return gm_error_say(
			-EINVAL, path,
			"its new version is not a temporary, or the daemon is too old to "
			"replace a folder; restart gpumemfs, or remove the folder first");
	}
	if (!renameat2(AT_FDCWD, staged, AT_FDCWD, path, how))
		return 0;
	if (errno == EEXIST)
		return changed_meanwhile(path);
	return explain(gm_errno(), path, how == RENAME_EXCHANGE);
}

/* Frees the list. It pins only if @err, the result so far, is 0. */
static int pin_late(struct late_pin *late, int err)
{
	const bool replaced = !err;

	for (struct late_pin *next; late; late = next) {
		int failure = replaced ? gpumem_pin(late->path) : 0;

		if (failure)
			err = gm_error_say(
				failure, late->path,
				"the new version is in place, but could not be pinned as "
				"the old one was; see gpumem df");
		next = late->next;
		free(late);
	}
	return err;
}

int gpumem_replace(const char *staged, const char *path, unsigned int flags)
{
	const unsigned int known =
		GPUMEM_REPLACE_DELETE | GPUMEM_REPLACE_PIN | GPUMEM_REPLACE_SHARE;
	int err = gm_error_flags(flags, known, path);
	struct replacement *job;
	unsigned int how = 0;
	struct stat new, old;
	bool exists;

	if (err)
		return err;
	if (lstat(staged, &new))
		return gm_error(gm_errno(), staged);
	if (!S_ISREG(new.st_mode) && !S_ISDIR(new.st_mode))
		return gm_error_say(-EINVAL, staged, "neither a regular file nor a folder");
	exists = !lstat(path, &old);
	if (!exists && errno != ENOENT)
		return gm_error(gm_errno(), path);
	if (exists && S_ISDIR(old.st_mode) != S_ISDIR(new.st_mode))
		return gm_error_say(S_ISDIR(old.st_mode) ? -EISDIR : -ENOTDIR, path,
				    "a file and a folder cannot replace each other; remove it, or "
				    "choose another name");
	if (S_ISDIR(new.st_mode))
		how = exists ? RENAME_EXCHANGE : RENAME_NOREPLACE;

	job = malloc(sizeof(*job));
	if (!job)
		return gm_error(-ENOMEM, path);
	job->flags = flags;
	job->late_pins = NULL;
	snprintf(job->new, PATH_MAX, "%s", staged);
	snprintf(job->old, PATH_MAX, "%s", path);
	err = visit(job, new.st_mode &S_IFMT, exists, 0) ?: rename_in(staged, path, how, flags);
	err = pin_late(job->late_pins, err);
	free(job);
	return err;
}
