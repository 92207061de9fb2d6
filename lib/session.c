// SPDX-License-Identifier: Apache-2.0
/*
 * A session is a client's connection to one instance of the daemon. When another daemon takes the
 * mount over, new calls get a new session, and objects made in the old session keep it until they
 * are freed.
 *
 * The control descriptor makes the mount busy, so it is opened only for the calls that need it. A
 * client that merely attaches files does not stand in the way of umount.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "lib/internal.h"

#define MAX_DEVICES (GPUMEM_IOC_HANDLE_DEVICE(UINT64_MAX) + 1)
#define TERMINATE(text) ((text)[sizeof(text) - 1] = '\0')

void gm_session_put(struct gm_session *session)
{
	bool last;

	if (!session)
		return;
	gm_process_lock();
	last = !--session->refs;
	gm_process_unlock();
	if (!last)
		return;
	if (session->subscription)
		session->unsubscribe(session->subscription);
	gm_fd_close(&session->socket);
	gm_fd_close(&session->control);
	free(session->uuids);
	free(session->granules);
	free(session);
}

static int read_devices(struct gm_session *session, int fd)
{
	if (!session->info.devices || session->info.devices > MAX_DEVICES)
		return -EPROTO;
	session->uuids = calloc(session->info.devices, sizeof(*session->uuids));
	session->granules = calloc(session->info.devices, sizeof(*session->granules));
	if (!session->uuids || !session->granules)
		return -ENOMEM;
	for (unsigned int i = 0; i < session->info.devices; i++) {
		struct gpumem_ioc_device device = { .device = i };
		int err = gm_fd_ioctl(fd, GPUMEM_IOC_DEVICE, &device);

		if (err)
			return err;
		if (!device.granularity || device.granularity > UINT32_MAX)
			return -EPROTO;
		session->granules[i] = device.granularity;
		memcpy(session->uuids[i], device.uuid, GM_UUID_SIZE - 1);
	}
	return 0;
}

static int describe(struct gm_session *session, const char *root)
{
	struct gm_fd fd;
	struct stat st;
	int err = gm_fd_open(&fd, root, O_RDONLY, 0);

	if (err)
		return err;
	err = gm_fd_ioctl(fd.number, GPUMEM_IOC_INFO, &session->info);
	if (!err)
		err = fstat(fd.number, &st) ? gm_errno() : read_devices(session, fd.number);
	if (!err)
		session->device = st.st_dev;
	gm_fd_close(&fd);
	TERMINATE(session->info.driver);
	TERMINATE(session->info.socket);
	TERMINATE(session->info.driver_path);
	TERMINATE(session->info.emu_settings);
	return err;
}

static bool is_usable(const struct gm_session *session)
{
	return session && session->epoch == gm_process_epoch() && !session->broken;
}

/*
 * Takes ownership of @fresh. Return: a reference to it, or to the current session if that is with
 * the same daemon.
 */
static struct gm_session *install(struct gpumem *mount, struct gm_session *fresh)
{
	struct gm_session *spare = fresh, *session;

	gm_process_lock();
	if (!is_usable(mount->session) || mount->session->info.instance != fresh->info.instance) {
		spare = mount->session;
		mount->session = fresh;
	}
	session = mount->session;
	session->refs++;
	gm_process_unlock();
	gm_session_put(spare);
	return session;
}

int gm_session_get(struct gpumem *mount, bool verify, struct gm_session **session)
{
	struct gm_session *fresh;
	int err;

	gm_process_lock();
	*session = !verify && is_usable(mount->session) ? mount->session : NULL;
	if (*session)
		(*session)->refs++;
	gm_process_unlock();
	if (*session)
		return 0;

	fresh = calloc(1, sizeof(*fresh));
	if (!fresh)
		return gm_error(-ENOMEM, mount->root);
	fresh->refs = 1;
	fresh->epoch = gm_process_epoch();
	fresh->control = fresh->socket = GM_FD_CLOSED;
	err = describe(fresh, mount->root);
	if (err) {
		gm_session_put(fresh);
		/* The mount is gone, and the path is now an ordinary folder or does not exist. */
		return gm_error(err == -ENOTTY || err == -ENOENT ? -ENOTCONN : err, mount->root);
	}
	*session = install(mount, fresh);
	return 0;
}

bool gm_session_has(const struct gm_fd *kept)
{
	bool open;

	gm_process_lock();
	open = kept->number >= 0;
	gm_process_unlock();
	return open;
}

void gm_session_keep(struct gm_fd *kept, struct gm_fd *fresh)
{
	gm_process_lock();
	if (kept->number < 0)
		gm_fd_move(kept, fresh);
	gm_process_unlock();
}

static int open_control(const struct gpumem *mount, struct gm_session *session)
{
	struct gpumem_ioc_info info = { 0 };
	struct gm_name path;
	struct gm_fd fd;
	int err;

	snprintf(path.text, sizeof(path.text), "%s/sys/ctl", mount->root);
	err = gm_fd_open(&fd, path.text, O_RDWR, 0);
	if (err == -EROFS)
		err = gm_fd_open(&fd, path.text, O_RDONLY, 0);
	if (err == -ENOENT || err == -ENOTDIR)
		return gm_error_say(-ENOTCONN, path.text,
				    "it is missing; mount gpumemfs again, or bind the whole mount "
				    "and not a part");
	if (!err)
		err = gm_fd_ioctl(fd.number, GPUMEM_IOC_INFO, &info);
	if (!err && info.instance != session->info.instance)
		err = -ENOTCONN;
	if (!err)
		gm_session_keep(&session->control, &fd);
	gm_fd_close(&fd);
	return gm_error(err, path.text);
}

int gm_session_ioctl(struct gm_session *session, unsigned long request, void *argument)
{
	int err;

	gm_use_pause();
	err = gm_fd_ioctl(session->control.number, request, argument);
	gm_use_resume();
	/* EBADF means a read-only descriptor, which we have only on a read-only mount. */
	return err == -EBADF ? -EROFS : err;
}

static const char *refusal(int err, unsigned long request)
{
	bool allocates = request == GPUMEM_IOC_ALLOC || request == GPUMEM_IOC_DIRECTORY;

	switch (-err) {
	case ENODEV:
		return GM_NO_SUCH_DEVICE;
	case ENOENT:
		return "there is no such allocation; it may have been freed, deleted or swept";
	case EACCES:
		return allocates ? NULL : "it is another user's; open it by its path";
	case EPERM:
		return request == GPUMEM_IOC_EVICT_DEVICE || request == GPUMEM_IOC_COMPACT ?
			       "only root and the mounting user may do this" :
			       "it is not a temporary of this client's; remove it by its path";
	case EINVAL:
		return allocates ? GM_START_TOO_LARGE : NULL;
	case EOVERFLOW:
		return "the size needs more than 63 bits; check the count and the size";
	default:
		return NULL;
	}
}

int gm_session_explain(int err, unsigned long request, const char *name)
{
	const char *text = refusal(err, request);

	return text ? gm_error_say(err, name, "%s", text) : gm_error(err, name);
}

int gm_control(struct gpumem *mount, const char *name, unsigned long request, void *argument,
	       struct gm_session **used)
{
	for (bool again = false;; again = true) {
		struct gm_session *session;
		int err = gm_session_get(mount, again, &session);

		if (err)
			return err;
		if (!gm_session_has(&session->control))
			err = open_control(mount, session);
		if (!err)
			err = gm_session_explain(gm_session_ioctl(session, request, argument),
						 request, name);
		if (!err && used)
			*used = session;
		else
			gm_session_put(session);
		if (err != -ENOTCONN || again)
			return err;
	}
}

bool gm_timeout_is_own(int timeout_ms, uint32_t *own_ms)
{
	if (timeout_ms == GPUMEM_MOUNT_WAIT)
		return false;
	*own_ms = timeout_ms < 0 ? UINT32_MAX : (uint32_t)timeout_ms;
	return true;
}
