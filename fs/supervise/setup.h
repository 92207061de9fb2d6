/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The setup: what a daemon must know before it loads the driver and reads the journal. It is a
 * memfd, which each daemon replaces whole, with this struct and then the list of options.
 */
#ifndef GM_FS_SUPERVISE_SETUP_H
#define GM_FS_SUPERVISE_SETUP_H

#include "fs/supervise/keeper.h"

#define GM_SETUP_VERSION 1
#define GM_SETUP_MEMORY_DIES 1u
#define GM_SETUP_DIRECT_IO 2u

/** struct gm_setup - @pid_namespace is the inode number of the one in which it was mounted. */
struct gm_setup {
	uint32_t version, flags;
	uint64_t instance, restarts, pid_namespace;
};

/**
 * gm_setup_take() - read the predecessor's. The caller frees *@list.
 *
 * Return: 0, -ENOENT for a new mount, or an error that it has logged.
 */
int gm_setup_take(struct gm_keeper *keeper, struct gm_setup *setup, char **list);
int gm_setup_keep(struct gm_keeper *keeper, const struct gm_setup *setup, const char *list);

#endif
