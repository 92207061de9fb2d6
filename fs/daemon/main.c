// SPDX-License-Identifier: Apache-2.0
/* gpumemfs: GPU memory as files. This is the order in which the parts start and stop. */
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "fs/attach/socket.h"
#include "fs/daemon/daemon.h"
#include "fs/daemon/log.h"
#include "fs/fuse/chardev.h"
#include "fs/fuse/invalidate.h"
#include "fs/fuse/mount.h"
#include "fs/fuse/workers.h"
#include "fs/fuse/cache.h"

#define EXIT_USAGE 2
#define TRIM_INTERVAL_MS 2000 /* longer than the core keeps idle memory and its records of it */
#define ARENAS 4
#define TOP_BYTES (128 << 10)
#define TOP_PAD_BYTES (32 << 10)

static void configure_heap(void)
{
#ifdef __GLIBC__
	/* Each arena keeps free memory at its top, which malloc_trim() leaves: keep it small. */
	mallopt(M_ARENA_MAX, ARENAS);
	mallopt(M_TRIM_THRESHOLD, TOP_BYTES);
	mallopt(M_TOP_PAD, TOP_PAD_BYTES);
	/*
	 * Keep libfuse's per-request chunks in fast bins, or long-lived nodes would fragment them.
	 */
	mallopt(M_MXFAST, 20 * sizeof(size_t));
#endif
}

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

/* How clients reach the daemon, besides the mount. */
struct endpoints {
	struct gm_socket *socket;
	struct gm_chardev *chardev;
};

static int open_endpoints(struct gm_fs *fs, struct endpoints *endpoints)
{
	int err = gm_socket_open(fs, &endpoints->socket);

	if (err)
		return err;
	err = gm_chardev_open(fs, &endpoints->chardev);
	if (err)
		gm_socket_close(endpoints->socket);
	return err;
}

/*
 * Requests that wait for room fail first, and pollers must not be woken through a closed session.
 */
static void close_endpoints(struct gm_fs *fs, const struct endpoints *endpoints)
{
	gm_core_stop(fs->core);
	gm_caches_stop(&fs->caches);
	gm_events_stop(fs->events);
	gm_chardev_close(endpoints->chardev);
	gm_socket_close(endpoints->socket);
	gm_task_stop(&fs->tree.invalidator);
}

/* This closes the endpoints before it stops the workers, which detaching and invalidating need. */
static int serve(struct gm_daemon *daemon, struct gm_fs *fs, const struct endpoints *endpoints)
{
	struct gm_workers *workers = NULL;
	int err = gm_workers_start(fs->session, fs, &workers), late;

	if (!err)
		err = gm_invalidator_start(fs);
	if (!err)
		err = gm_socket_serve(endpoints->socket);
	if (!err)
		err = gm_chardev_serve(endpoints->chardev);
	if (err) {
		gm_log(LOG_ERR, "cannot start the workers: %s", strerror(-err));
	} else {
		gm_daemon_ready(daemon);
		for (bool due = false;
		     !gm_daemon_wait(daemon, gm_workers_ended_fd(workers), TRIM_INTERVAL_MS);)
			trim_heap(&fs->tree, &due);
	}

	close_endpoints(fs, endpoints);
	late = workers ? gm_workers_stop(workers) : 0;
	return late ? gm_fail(late, "cannot read the kernel's requests: %s", strerror(-late)) : err;
}

static int mount_and_serve(struct gm_daemon *daemon, struct gm_fs *fs)
{
	struct endpoints endpoints;
	int err = open_endpoints(fs, &endpoints);

	if (err)
		return err;
	err = gm_mount(fs, fs->mountpoint);
	if (err) {
		close_endpoints(fs, &endpoints);
		return err;
	}
	err = serve(daemon, fs, &endpoints);
	gm_unmount(fs);
	return err;
}

static int run(const struct gm_options *options)
{
	char mountpoint[PATH_MAX];
	struct gm_daemon daemon;
	struct gm_fs fs;
	int err;

	configure_heap();
	if (gm_mount_prepare(options->mountpoint, mountpoint) ||
	    gm_daemon_start(&daemon, options->foreground) || gm_fs_start(&fs, options, mountpoint, NULL))
		return EXIT_FAILURE;

	err = mount_and_serve(&daemon, &fs);
	return gm_fs_stop(&fs) && !err ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv)
{
	struct gm_options options;
	int status = EXIT_SUCCESS;

	gm_log_detect_journal();
	if (gm_options_parse(&options, argc, (const char *const *)argv))
		status = gm_fail(EXIT_USAGE, "%s", options.error);
	else if (options.help)
		gm_options_help(stdout);
	else if (options.version)
		printf("gpumemfs %s (libfuse %s)\n", PACKAGE_VERSION, fuse_pkgversion());
	else
		status = run(&options);
	gm_options_free(&options);
	return status;
}
