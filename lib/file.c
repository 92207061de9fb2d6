// SPDX-License-Identifier: Apache-2.0
/* Operations on a file that need only its path, and no client. */
#include <fcntl.h>
#include <libgen.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/inotify.h>
#include <sys/stat.h>
#include <unistd.h>

#include "lib/internal.h"

/* inotify reports only new names in the folder. gpumem_wait() polls this often for the rest. */
#define RECHECK_MS 50

int gm_file_open(struct gm_fd *fd, const char *path, int flags)
{
	int err = gm_fd_open(fd, path, flags, 0);

	if (err == -ENOENT)
		return gm_error_say(
			err, path,
			"no such file; check the path, or copy it there with gpumem load");
	return gm_error(err, path);
}

/* Check before sending an ioctl, because a device might give its number another meaning. */
static int check_kind(int fd, const char *name)
{
	struct stat st;

	if (fstat(fd, &st))
		return gm_error(gm_errno(), name);
	if (S_ISDIR(st.st_mode))
		return gm_error(-EISDIR, name);
	if (!S_ISREG(st.st_mode))
		return gm_error_say(-ENODEV, name,
				    "not a regular file; name one in a gpumemfs mount");
	return 0;
}

/* Only the kernel knows who may write a file, so the daemon checks the descriptor's open mode. */
static int ask_as_writer(int fd, unsigned long request, void *argument)
{
	struct gm_fd writable;
	char path[32];
	int err;

	snprintf(path, sizeof(path), GM_FD_PATH, fd);
	if (gm_fd_open(&writable, path, O_RDWR, 0))
		return -EACCES;
	err = gm_fd_ioctl(writable.number, request, argument);
	gm_fd_close(&writable);
	return err;
}

int gm_file_ioctl(int fd, const char *name, unsigned long request, void *argument)
{
	int err = check_kind(fd, name);

	if (err)
		return err;
	err = gm_fd_ioctl(fd, request, argument);
	if (err == -EACCES)
		err = ask_as_writer(fd, request, argument);

	if (err == -ENOTTY || err == -ENOSYS || err == -EOPNOTSUPP)
		return gm_error_say(-ENODEV, name,
				    "not a file on a device of a gpumemfs mount; copy it to one, "
				    "such as /gpumem/dev0");
	if (err == -EACCES && request == GPUMEM_IOC_TICKET)
		return gm_error_say(err, name,
				    "attaching needs write access, as a GPU mapping cannot be kept "
				    "read-only; the owner can allow readers with setfattr -n "
				    "user.gpumem.share -v readers, or mount with share=readers");
	if (err == -EACCES || err == -EPERM)
		return gm_error_say(err, name, "only %s may do this; ask its owner",
				    err == -EPERM ? "the owner" : "those who can write it");
	if (err == -EBADF)
		return gm_error_say(err, name, "it is not open for writing; open it with O_RDWR");
	if (err == -EINVAL && request == GPUMEM_IOC_SET_START)
		return gm_error_say(err, name, GM_START_TOO_LARGE);
	return gm_error(err, name);
}

static int ask(const char *path, unsigned long request, void *argument)
{
	struct gm_fd fd;
	int err = gm_file_open(&fd, path, O_RDONLY);

	if (err)
		return err;
	err = gm_file_ioctl(fd.number, path, request, argument);
	gm_fd_close(&fd);
	return err;
}

void gm_stat_convert(struct gpumem_stat *to, const struct gpumem_ioc_stat *from)
{
	*to = (struct gpumem_stat){
		.handle = from->handle,
		.generation = from->generation,
		.size = from->size,
		.granted = from->granted,
		.resident_bytes = from->resident_bytes,
		.idle_ms = from->idle_ms,
		.device = from->device,
		.start = from->start,
		.state = from->state,
		.pin = !!(from->status & GPUMEM_IOC_STATUS_PIN),
		.pins = from->pins,
		.attaches = from->attaches,
		.writers = from->writers,
		.shared = !!(from->status & GPUMEM_IOC_STATUS_SHARED),
		.version = from->version,
		.deleted = !!(from->status & GPUMEM_IOC_STATUS_DELETED),
	};
}

int gpumem_stat(const char *path, struct gpumem_stat *stat)
{
	struct gpumem_ioc_stat answer = { 0 };
	int err = ask(path, GPUMEM_IOC_STAT, &answer);

	if (!err)
		gm_stat_convert(stat, &answer);
	return err;
}

int gpumem_stat_fd(int fd, struct gpumem_stat *stat)
{
	struct gpumem_ioc_stat answer = { 0 };
	char name[32];
	int err;

	snprintf(name, sizeof(name), "descriptor %d", fd);
	err = gm_file_ioctl(fd, name, GPUMEM_IOC_STAT, &answer);
	if (!err)
		gm_stat_convert(stat, &answer);
	return err;
}

int gpumem_pin(const char *path)
{
	return ask(path, GPUMEM_IOC_PIN, &(struct gpumem_ioc_file){ 0 });
}

int gpumem_unpin(const char *path)
{
	return ask(path, GPUMEM_IOC_UNPIN, &(struct gpumem_ioc_file){ 0 });
}

int gpumem_prefetch(const char *path)
{
	return ask(path, GPUMEM_IOC_PREFETCH, &(struct gpumem_ioc_file){ 0 });
}

int gpumem_evict(const char *path)
{
	return ask(path, GPUMEM_IOC_EVICT, &(struct gpumem_ioc_file){ 0 });
}

int gpumem_share(const char *path, int readers)
{
	return ask(path, GPUMEM_IOC_SHARE, &(struct gpumem_ioc_file){ .value = !!readers });
}

/* Errors are ignored: without the watch, polling still finds the change. */
static void watch_folder(struct gm_fd *watch, const char *path)
{
	char copy[PATH_MAX];

	if (watch->number < 0) {
		gm_process_lock();
		gm_fd_adopt(watch, inotify_init1(IN_CLOEXEC | IN_NONBLOCK));
		gm_process_unlock();
	}
	snprintf(copy, sizeof(copy), "%s", path);
	inotify_add_watch(watch->number, dirname(copy), IN_CREATE | IN_MOVED_TO);
}

static int pause_for(const struct gm_fd *watch, int ms, const sigset_t *signals)
{
	const struct timespec span = { .tv_nsec = ms * 1000000L };
	struct pollfd ready = { .fd = watch->number, .events = POLLIN };
	char events[4096];

	if (ppoll(&ready, 1, &span, signals) < 0)
		return -errno;
	if (ready.revents && read(watch->number, events, sizeof(events)) < 0)
		return -errno;
	return 0;
}

static int watch_and_wait(const char *path, uint64_t generation, uint64_t deadline,
			  const sigset_t *signals, struct gpumem_stat *stat)
{
	struct gm_fd watch = GM_FD_CLOSED;
	int err;

	/* Check once before adding a watch, which is slow to close, and again right after. */
	for (int pause = 0;; pause = gm_deadline_left(deadline, RECHECK_MS)) {
		err = gpumem_stat(path, stat);
		if (err ? err != -ENOENT && err != -ENOTCONN : stat->generation != generation)
			break;
		if (!gm_deadline_left(deadline, 1)) {
			err = gm_error_say(-ETIMEDOUT, path, "no new generation came in time");
			break;
		}
		watch_folder(&watch, path);
		err = gm_error(pause_for(&watch, pause, signals), path);
		if (err)
			break;
	}
	gm_fd_close(&watch);
	return err;
}

int gpumem_wait(const char *path, uint64_t generation, int timeout_ms, uint64_t *next)
{
	uint64_t deadline = gm_deadline(timeout_ms);
	struct gpumem_stat stat = { 0 };
	char root[PATH_MAX];
	sigset_t all, usual;
	int err = gpumem_find(path, root, sizeof(root));

	if (err && err != -ENOTCONN)
		return err;
	/* Block signals outside the poll, or one that arrived there would not end the wait. */
	sigfillset(&all);
	pthread_sigmask(SIG_BLOCK, &all, &usual);
	err = watch_and_wait(path, generation, deadline, &usual, &stat);
	pthread_sigmask(SIG_SETMASK, &usual, NULL);
	if (!err && next)
		*next = stat.generation;
	return err;
}
