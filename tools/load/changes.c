// SPDX-License-Identifier: Apache-2.0
/*
 * gpumem load: noticing that the source changed while it was copied.
 *
 * The source is listed before the copy and again after it, and the two lists must agree in names,
 * inodes, sizes and times. No program can set a file's ctime, so that shows a rewrite even if size
 * and mtime are put back. Two kinds of write can leave ctime as it is, and are handled apart: one
 * in the same clock tick as the last, and one through a mapping that already exists.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include "tools/load/load.h"
#include "tools/ui/heap.h"

#define TICK_SECONDS 0.011 /* the kernel's clock for file times ticks at least every 10 ms */
#define COARSE_TICK_SECONDS 1.0 /* on file systems that store whole seconds */
#define COMPARE_CHUNK (1u << 20)

bool gm_load_changed(const char *path)
{
	return gm_load_fail(path, "changed while it was read; load it again");
}

static int open_source(const char *path)
{
	return open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
}

/*
 * The kernel refuses a read lease while a file is open or mapped for writing. Only the file's owner
 * may ask. For others, starting writeback makes the next store through a mapping update ctime.
 */
static bool has_writer(const char *path)
{
	int fd = open_source(path);
	struct gpumem_stat status;
	bool found = false;
	struct statfs fs = { 0 };

	if (fd < 0)
		return false;
	/* A writer that opens it just now breaks the lease. SIGIO would kill us; SIGURG is ignored.
	 */
	if (!fcntl(fd, F_SETSIG, SIGURG) && fcntl(fd, F_SETLEASE, F_RDLCK)) {
		found = errno == EAGAIN;
		if (!found)
			sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE);
	}
	if (!fstatfs(fd, &fs) && fs.f_type == NFS_SUPER_MAGIC)
		found = false; /* NFS refuses every lease for which it holds no delegation */
	close(fd);
	/* On one of our own mounts, the writer may be a GPU. */
	return found ||
	       (fs.f_type == FUSE_SUPER_MAGIC && !gpumem_stat(path, &status) && status.writers);
}

/* How long until a write to the file would get a later ctime than it has. */
static double time_to_next_tick(const struct stat *stat, const struct timespec *now)
{
	double tick = TICK_SECONDS + (stat->st_ctim.tv_nsec ? 0 : COARSE_TICK_SECONDS);
	double age = (double)(now->tv_sec - stat->st_ctim.tv_sec) +
		     (double)(now->tv_nsec - stat->st_ctim.tv_nsec) / 1e9;

	return age < -tick ? 0 : tick - age; /* a time in the future is another machine's */
}

void gm_load_watch(struct gm_load_list *list)
{
	struct timespec now;
	double wait = 0;

	for (size_t i = 0; i < list->count; i++) {
		struct gm_load_item *item = &list->items[i];

		item->has_writer = S_ISREG(item->stat.st_mode) && has_writer(item->source);
	}
	clock_gettime(CLOCK_REALTIME, &now);
	for (size_t i = 0; i < list->count; i++)
		wait = MAX(wait, time_to_next_tick(&list->items[i].stat, &now));
	if (wait > 0)
		usleep((useconds_t)(wait * 1e6));
}

static bool is_same_time(const struct timespec *a, const struct timespec *b)
{
	return a->tv_sec == b->tv_sec && a->tv_nsec == b->tv_nsec;
}

/* A folder's own times do not count: they also change with files that are left out. */
static bool is_same(const struct stat *a, const struct stat *b)
{
	if (S_ISDIR(a->st_mode) || S_ISDIR(b->st_mode))
		return S_ISDIR(a->st_mode) && S_ISDIR(b->st_mode);
	return a->st_dev == b->st_dev && a->st_ino == b->st_ino && a->st_size == b->st_size &&
	       is_same_time(&a->st_mtim, &b->st_mtim) && is_same_time(&a->st_ctim, &b->st_ctim);
}

bool gm_load_check_file(const struct gm_load_item *item, int fd)
{
	struct stat now;

	return (!fstat(fd, &now) && is_same(&item->stat, &now)) || gm_load_changed(item->source);
}

static bool have_same_bytes(int a, int b)
{
	char *data = gm_need(malloc(2 * (size_t)COMPARE_CHUNK)), *other = data + COMPARE_CHUNK;
	ssize_t size;

	do
		size = read(a, data, COMPARE_CHUNK);
	while (size > 0 && !gm_load_signal && read(b, other, (size_t)size) == size &&
	       !memcmp(data, other, (size_t)size));
	free(data);
	return !size;
}

static bool check_bytes(const struct gm_load_item *item, const char *folder)
{
	char path[PATH_MAX];
	int source, copy;
	bool same;

	if (!gm_load_join(path, folder, item->name))
		return false;
	source = open_source(item->source);
	copy = open_source(path);
	same = source >= 0 && copy >= 0 && have_same_bytes(source, copy);
	if (source >= 0)
		close(source);
	if (copy >= 0)
		close(copy);
	return same || (!gm_load_signal && gm_load_changed(item->source));
}

static bool check_listing(const struct gm_load_list *list, const struct gm_load_list *now)
{
	for (size_t i = 0; i < list->count; i++) {
		const struct gm_load_item *item = gm_load_find(now, list->items[i].name);

		if (!item || !is_same(&item->stat, &list->items[i].stat))
			return gm_load_changed(list->items[i].source);
	}
	return now->count == list->count || gm_load_changed(list->items[0].source);
}

bool gm_load_check_source(const struct gm_load *load, struct gm_load_list *list, const char *top)
{
	struct gm_load_list now;
	bool ok;

	for (size_t i = 0; i < list->count; i++) {
		const struct gm_load_item *item = &list->items[i];

		if (S_ISREG(item->stat.st_mode) && (item->has_writer || has_writer(item->source)) &&
		    !check_bytes(item, item->unchanged ? load->target : top))
			return false;
	}
	ok = gm_load_list(load, list->items[0].source, &now) && check_listing(list, &now);
	gm_load_list_free(&now);
	return ok;
}
