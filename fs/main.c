// SPDX-License-Identifier: Apache-2.0
/* gpumemfs: GPU memory as files. This is the order in which the parts start and stop. */
#include <stdlib.h>
#include <string.h>

#include "fs/daemon.h"
#include "fs/log.h"
#include "fs/mount.h"
#include "fs/pool.h"

#define EXIT_USAGE 2

static int serve(struct gm_daemon *daemon, struct gm_fs *fs)
{
	struct gm_pool *pool;
	int err = gm_pool_start(fs->session, fs->core, fs->options->threads, &pool);

	if (err)
		return gm_fail(err, "cannot start the workers: %s", strerror(-err));
	gm_daemon_ready(daemon);
	gm_daemon_wait(daemon, gm_pool_ended_fd(pool));

	gm_core_stop(fs->core);
	err = gm_pool_stop(pool);
	return err ? gm_fail(err, "cannot read the kernel's requests: %s", strerror(-err)) : 0;
}

static int run(const struct gm_options *options)
{
	char mountpoint[PATH_MAX];
	struct gm_daemon daemon;
	struct gm_fs fs;
	int err;

	if (gm_mount_prepare(options->mountpoint, mountpoint) ||
	    gm_daemon_start(&daemon, options->foreground) || gm_fs_start(&fs, options, mountpoint))
		return EXIT_FAILURE;

	err = gm_mount(&fs, mountpoint);
	if (!err) {
		err = serve(&daemon, &fs);
		gm_unmount(&fs);
	}
	return gm_fs_stop(&fs) && !err ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv)
{
	struct gm_options options;
	int status = EXIT_SUCCESS;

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
