// SPDX-License-Identifier: Apache-2.0
/* Opening the device opens sys/ctl's node, and every later request goes to the same handlers. */
#include "fs/fuse/chardev.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "fs/daemon/log.h"
#include "fs/fuse/ops.h"

#include <cuse_lowlevel.h>

#define DEFAULT_NAME "gpumem"
#define MAX_WRITE 32768u /* it bounds an ioctl's data too */

struct gm_chardev {
	struct gm_fs *fs;
	struct fuse_session *session;
	struct gm_door door;
	struct gm_workers *workers;
};

static struct fuse_lowlevel_ops shared;

static void op_init(void *context, struct fuse_conn_info *conn)
{
	conn->max_write = MAX_WRITE;
}

static void op_open(fuse_req_t req, struct fuse_file_info *info)
{
	struct gm_fs *fs = gm_req_fs(req);

	if (gm_fs_serves(fs, gm_req_caller(req).uid))
		gm_ops_open(req, fs->ctl, info);
	else
		gm_reply_status(req, -EACCES);
}

static void op_release(fuse_req_t req, struct fuse_file_info *info)
{
	shared.release(req, 0, info);
}

static void op_read(fuse_req_t req, size_t size, off_t offset, struct fuse_file_info *info)
{
	shared.read(req, 0, size, offset, info);
}

static void op_write(fuse_req_t req, const char *data, size_t size, off_t offset,
		     struct fuse_file_info *info)
{
	gm_reply_status(req, -EINVAL);
}

static void op_ioctl(fuse_req_t req, int command, void *address, struct fuse_file_info *info,
		     unsigned int flags, const void *in, size_t in_size, size_t out_size)
{
	shared.ioctl(req, 0, (unsigned int)command, address, info, flags, in, in_size, out_size);
}

static void op_poll(fuse_req_t req, struct fuse_file_info *info, struct fuse_pollhandle *waiter)
{
	shared.poll(req, 0, info, waiter);
}

static struct fuse_session *new_session(struct gm_fs *fs, const char *name)
{
	static const struct cuse_lowlevel_ops ops = {
		.init = op_init,
		.open = op_open,
		.release = op_release,
		.read = op_read,
		.write = op_write,
		.ioctl = op_ioctl,
		.poll = op_poll,
	};
	char setting[sizeof("DEVNAME=") + GM_MAX_FIELD], *argv[] = { PACKAGE, NULL };
	const char *settings[] = { setting };
	const struct cuse_info info = { .dev_info_argc = 1, .dev_info_argv = settings };
	struct fuse_args args = FUSE_ARGS_INIT(1, argv);
	struct fuse_session *session;

	gm_ops_init_files(&shared);
	snprintf(setting, sizeof(setting), "DEVNAME=%s", name);
	session = cuse_lowlevel_new(&args, &info, &ops, fs);
	fuse_opt_free_args(&args);
	return session;
}

/* The kernel creates the device when we answer CUSE_INIT, and hangs up if the name is in use. */
static int answer_init(struct gm_chardev *chardev)
{
	struct gm_keeper *keeper = chardev->fs->supervision.keeper;
	struct pollfd channel = { .fd = fuse_session_fd(chardev->session) };

	if (gm_door_open(&chardev->door, chardev->session, keeper) ||
	    gm_door_greet(&chardev->door, chardev->session))
		return -EIO;
	if (poll(&channel, 1, 0))
		return -EEXIST;
	return gm_door_keep(&chardev->door, keeper, GM_KEY_CUSE);
}

/* Return: -ENOENT if the first daemon made no device. */
static int adopt(struct gm_chardev *chardev, const char *name)
{
	int err = gm_door_take(&chardev->door, chardev->fs->supervision.keeper, GM_KEY_CUSE);

	if (err)
		return err;
	chardev->session = new_session(chardev->fs, name);
	return gm_door_replay(&chardev->door, chardev->session);
}

static int create(struct gm_chardev *chardev, const char *name)
{
	int fd = open("/dev/cuse", O_RDWR | O_CLOEXEC);
	char path[32];

	if (fd < 0)
		return -errno;
	/* libfuse's own way to open it would also take over our signals, and fork. */
	snprintf(path, sizeof(path), "/dev/fd/%d", fd);
	chardev->session = new_session(chardev->fs, name);
	if (chardev->session && !fuse_session_mount(chardev->session, path))
		return answer_init(chardev);
	close(fd);
	return -EIO;
}

/* The kernel makes the node 0600. We check the user at each open instead. */
static void open_to_all(const char *name)
{
	char path[sizeof("/dev/") + GM_MAX_FIELD];
	struct stat st;

	snprintf(path, sizeof(path), "/dev/%s", name);
	if (!lstat(path, &st) && S_ISCHR(st.st_mode) && chmod(path, 0666))
		gm_log(LOG_NOTICE, "%s: cannot let users open it: %s", path, strerror(errno));
}

/* Return: whether @name was a device before we came, perhaps of another kind. */
static bool is_taken(const char *name)
{
	char path[sizeof("/dev/") + GM_MAX_FIELD];

	snprintf(path, sizeof(path), "/dev/%s", name);
	return !access(path, F_OK);
}

static int report_failure(const char *name, bool asked, int err)
{
	if (asked && err == -EEXIST)
		return gm_fail(err, "chardev=%s: there is such a device; choose another name",
			       name);
	if (asked)
		return gm_fail(err,
			       "chardev=%s: /dev/cuse: %s; load the cuse module, or use sys/ctl",
			       name, strerror(-err));
	if (err == -EEXIST)
		gm_log(LOG_NOTICE, "/dev/%s is another mount's; use sys/ctl, or chardev=NAME",
		       name);
	return 0;
}

int gm_chardev_open(struct gm_fs *fs, struct gm_chardev **out)
{
	const char *asked = fs->options->chardev, *name = asked ? asked : DEFAULT_NAME;
	struct gm_chardev *chardev;
	bool taken = is_taken(name);
	int err;

	*out = NULL;
	if (!strcmp(name, "none"))
		return 0;
	chardev = calloc(1, sizeof(*chardev));
	if (!chardev)
		return gm_fail(-ENOMEM, "cannot start: %s", strerror(ENOMEM));
	chardev->fs = fs;
	if (fs->restored)
		err = adopt(chardev, name);
	else
		err = taken ? -EEXIST : create(chardev, name);
	if (err) {
		gm_chardev_close(chardev);
		if (fs->restored)
			return err == -ENOENT ? 0 : err;
		return report_failure(name, asked, err);
	}
	if (!fs->restored)
		open_to_all(name);
	fs->chardev = name;
	*out = chardev;
	return 0;
}

int gm_chardev_serve(struct gm_chardev *chardev)
{
	if (!chardev)
		return 0;
	return gm_workers_start(chardev->session, &chardev->door, chardev->fs, &chardev->workers);
}

struct gm_door *gm_chardev_door(struct gm_chardev *chardev)
{
	return chardev ? &chardev->door : NULL;
}

void gm_chardev_pause(struct gm_chardev *chardev, bool paused)
{
	if (chardev)
		gm_workers_pause(chardev->workers, paused);
}

void gm_chardev_close(struct gm_chardev *chardev)
{
	if (!chardev)
		return;
	if (chardev->workers)
		gm_workers_stop(chardev->workers);
	if (chardev->session)
		fuse_session_destroy(chardev->session);
	gm_door_close(&chardev->door);
	free(chardev);
}
