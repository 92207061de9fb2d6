/* SPDX-License-Identifier: Apache-2.0 */
/* A mount's share of the state of cache.c, for struct gm_fs to hold. */
#ifndef GM_FS_FUSE_CACHES_H
#define GM_FS_FUSE_CACHES_H

#include "fs/fuse/pages.h"

struct fuse_session;

/** struct gm_caches - the state of a mount. @session is set while it is mounted. */
struct gm_caches {
	struct fuse_session *session;
	struct gm_mutex lock; /* guards the rest, and every struct gm_cache and gm_cache_io */
	pthread_cond_t changed; /* a notification has ended, or been answered */
	struct gm_cache *files; /* those that are open or attached */
	struct gm_page_pool pool;
	LIST_HEAD(, gm_retrieval) retrievals;
	uint64_t clock;
	unsigned int notifying;
	bool stopping;
	bool unknown; /* the kernel may have pages that a predecessor gave it */
};

#endif
