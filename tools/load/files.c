// SPDX-License-Identifier: Apache-2.0
/*
 * gpumem load: making the new folder's files. Large ones go one at a time, each shared among the
 * threads. Small ones cost mostly round trips to the daemon, so each thread takes whole files.
 *
 * The kernel does not cache names in a temporary directory, so each component of a path costs two
 * requests to the daemon. Files are therefore opened relative to a descriptor of their folder.
 */
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "tools/load/load.h"

#define FILES_PER_THREAD 8 /* with fewer, starting a thread costs more than it saves */

struct batch {
	struct gm_load *load;
	const struct gm_load_list *list;
	const char *top;
	bool small;
	atomic_size_t next; /* the first item that no thread has taken */
};

/* The folder that a thread last made a file in. */
struct folder {
	char path[PATH_MAX];
	int fd;
};

static bool belongs(const struct batch *batch, const struct gm_load_item *item)
{
	return S_ISREG(item->stat.st_mode) && !item->unchanged &&
	       (item->stat.st_size < GM_LOAD_SMALL_FILE) == batch->small;
}

static bool enter_folder(struct folder *folder, const struct gm_load_copy *copy)
{
	size_t length = (size_t)(strrchr(copy->path, '/') - copy->path);

	if (!strncmp(folder->path, copy->path, length) && !folder->path[length])
		return true;
	if (folder->fd >= 0)
		close(folder->fd);
	memcpy(folder->path, copy->path, length);
	folder->path[length] = '\0';
	folder->fd = open(folder->path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	return folder->fd >= 0 || gm_load_fail(copy->item->source, "cannot store it: %m");
}

static bool set_attributes(const struct gm_load_copy *copy, int fd, mode_t mode)
{
	if (copy->load->share && !gm_load_check(gpumem_share(copy->path, 1), copy->item->source))
		return false;
	if (gm_load_stamp_file(fd, copy->item) || (mode != copy->mode && fchmod(fd, mode)))
		return gm_load_fail(copy->item->source,
				    "cannot set the attributes of its copy: %m");
	return true;
}

static void make_file(struct gm_load_copy *copy, struct folder *folder)
{
	mode_t mode = copy->item->stat.st_mode & ACCESSPERMS & ~copy->load->umask;
	int fd;

	if (!enter_folder(folder, copy))
		return;
	copy->folder = folder->fd;
	copy->mode = mode | S_IRUSR | S_IWUSR;
	fd = gm_load_upload(copy);
	if (fd < 0)
		return;
	set_attributes(copy, fd, mode);
	if (close(fd))
		gm_load_fail(copy->item->source, "cannot store it: %m");
}

static void make_files(void *context, unsigned int thread)
{
	struct batch *batch = context;
	struct folder folder = { .fd = -1 };
	char path[PATH_MAX];
	struct gm_load_copy copy = { .load = batch->load, .path = path, .thread = thread };

	while (!gm_load_failed && !gm_load_signal) {
		size_t i = batch->next++;

		if (i >= batch->list->count)
			break;
		copy.item = &batch->list->items[i];
		if (belongs(batch, copy.item) && gm_load_join(path, batch->top, copy.item->name))
			make_file(&copy, &folder);
	}
	if (folder.fd >= 0)
		close(folder.fd);
}

bool gm_load_files(struct gm_load *load, const struct gm_load_list *list, const char *top)
{
	struct batch large = { load, list, top, .small = false };
	struct batch small = { load, list, top, .small = true };
	size_t count = 0;

	for (size_t i = 0; i < list->count; i++)
		count += belongs(&small, &list->items[i]);
	return gm_load_run_workers(1, make_files, &large) &&
	       gm_load_run_workers((unsigned int)MIN(load->jobs, count / FILES_PER_THREAD + 1),
				   make_files, &small);
}
