// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/serve.h"

#include <malloc.h>
#include <poll.h>
#include <string.h>

#include "fs/daemon/log.h"
#include "fs/fuse/cache.h"
#include "fs/fuse/invalidate.h"
#include "fs/fuse/mount.h"

#define TRIM_INTERVAL_MS 2000 /* longer than the core keeps idle memory and its records of it */

/*
 * Give free heap back to the system. That visits every free chunk, so it is done only once half of
 * the names have gone, and one interval later (@due), when the core has freed its records too.
 */
static void trim_heap(struct gm_tree *tree, bool *due)
{
	bool trim = *due;

	gm_tree_lock(tree);
	*due = tree->entries <= tree->peak_entries / 2;
	if (*due)
		tree->peak_entries = tree->entries;
	gm_tree_unlock(tree);
#ifdef __GLIBC__
	if (trim)
		malloc_trim(0);
#endif
}

/*
 * Requests that wait for room fail first, and pollers must not be woken through a closed session.
 */
static void close_endpoints(const struct gm_server *server)
{
	struct gm_fs *fs = server->fs;

	gm_core_stop(fs->core);
	gm_caches_stop(&fs->caches);
	gm_events_stop(fs->events);
	gm_chardev_close(server->chardev);
	gm_socket_close(server->socket);
	gm_task_stop(&fs->tree.invalidator);
}

int gm_server_open(struct gm_server *server, struct gm_fs *fs)
{
	int err;

	*server = (struct gm_server){ .fs = fs };
	err = gm_socket_open(fs, &server->socket);
	if (err)
		return err;
	err = gm_chardev_open(fs, &server->chardev);
	if (!err)
		err = fs->restored ? gm_mount_adopt(fs) : gm_mount(fs, fs->mountpoint);
	if (err && !fs->restored)
		close_endpoints(server);
	return err;
}

int gm_server_start(struct gm_server *server)
{
	struct gm_fs *fs = server->fs;
	int err = gm_workers_start(fs->session, &fs->door, fs, &server->workers);

	if (!err)
		err = gm_invalidator_start(fs);
	if (!err)
		err = gm_socket_serve(server->socket);
	if (!err)
		err = gm_chardev_serve(server->chardev);
	return err ? gm_fail(err, "cannot start the workers: %s", strerror(-err)) : 0;
}

int gm_server_wait(struct gm_server *server, const int *fds, int count)
{
	struct pollfd all[GM_SERVER_WAITS + 1] = { { gm_workers_ended_fd(server->workers), POLLIN,
						     0 } };

	for (int i = 0; i < count; i++)
		all[i + 1] = (struct pollfd){ fds[i], POLLIN, 0 };
	for (bool due = false; poll(all, (nfds_t)count + 1, TRIM_INTERVAL_MS) <= 0;)
		trim_heap(&server->fs->tree, &due);
	for (int i = 0; i < count && !all[0].revents; i++)
		if (all[i + 1].revents)
			return fds[i];
	return -1;
}

void gm_server_pause(struct gm_server *server, bool paused)
{
	gm_socket_pause(server->socket, paused);
	gm_chardev_pause(server->chardev, paused);
	gm_workers_pause(server->workers, paused);
}

/* This closes the endpoints before it stops the workers, which detaching and invalidating need. */
int gm_server_close(struct gm_server *server)
{
	int err;

	close_endpoints(server);
	err = server->workers ? gm_workers_stop(server->workers) : 0;
	gm_unmount(server->fs);
	return err ? gm_fail(err, "cannot read the kernel's requests: %s", strerror(-err)) : 0;
}
