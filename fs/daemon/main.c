// SPDX-License-Identifier: Apache-2.0
/* gpumemfs: GPU memory as files. It runs as a daemon, as a supervisor, or as a supervisor's daemon.
 */
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#include "fs/daemon/daemon.h"
#include "fs/daemon/log.h"
#include "fs/daemon/serve.h"
#include "fs/fuse/compat.h"
#include "fs/fuse/mount.h"
#include "fs/supervise/supervised.h"
#include "fs/supervise/supervisor.h"

#define EXIT_USAGE 2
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

static int run(const struct gm_options *options)
{
	char mountpoint[PATH_MAX];
	struct gm_server server;
	struct gm_daemon daemon;
	struct gm_fs fs;
	int err;

	if (gm_mount_prepare(options->mountpoint, mountpoint, false) ||
	    gm_daemon_start(&daemon, options->foreground) ||
	    gm_fs_start(&fs, options, mountpoint, NULL))
		return EXIT_FAILURE;

	err = gm_server_open(&server, &fs);
	if (!err) {
		err = gm_server_start(&server);
		if (!err) {
			gm_daemon_ready(&daemon, PACKAGE_VERSION);
			gm_server_wait(&server, &daemon.signals, 1);
		}
		err = gm_server_close(&server) ?: err;
	}
	return gm_fs_stop(&fs) && !err ? EXIT_SUCCESS : EXIT_FAILURE;
}

int main(int argc, char **argv)
{
	struct gm_options options;
	int status = EXIT_SUCCESS;

	configure_heap();
	gm_log_detect_journal();
	if (argc == 3 && !strcmp(argv[1], "--supervised"))
		return gm_supervised_main(argv[2]);
	if (gm_options_parse(&options, argc, (const char *const *)argv))
		status = gm_fail(EXIT_USAGE, "%s", options.error);
	else if (options.help)
		gm_options_help(stdout);
	else if (options.version)
		printf("gpumemfs %s (libfuse %s)\n", PACKAGE_VERSION, fuse_pkgversion());
	else
		status = options.supervise ? gm_supervise(&options) : run(&options);
	gm_options_free(&options);
	return status;
}
