/* SPDX-License-Identifier: Apache-2.0 */
/* Per-user limits on the daemon's own resources, so that no user can starve the others. */
#ifndef GM_FS_DAEMON_QUOTA_H
#define GM_FS_DAEMON_QUOTA_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#include "common/lock.h"
#include "fs/daemon/options.h"

/* Limits for the whole mount. One user may have a quarter of each. */
#define GM_MAX_PARKED 4096u
#define GM_MAX_TEXT_BYTES (512u << 20) /* stored xattrs and symbolic links */

enum gm_quota {
	GM_QUOTA_NAMES,
	GM_QUOTA_TEXT, /* in bytes */
	GM_QUOTA_FILES, /* open ones */
	GM_QUOTA_CONNECTIONS,
	GM_QUOTA_PEERS, /* processes that the daemon has a pidfd for */
	GM_QUOTA_PARKED, /* FUSE requests that wait on a thread of their own */
	GM_QUOTA_WAITS, /* requests that may keep a thread for as long as their caller likes */
	GM_QUOTA_STREAMS, /* open files in sys/ that are read line by line, and so have a buffer */
	GM_QUOTA_SNAPSHOTS, /* 4 KiB pages of snapshots of the other open files in sys/ */
	GM_QUOTA_MAPPED, /* bytes kept of cached pages while a GPU may write their file */
	GM_QUOTA_TICKETS,
	GM_QUOTA_HOLDS, /* attachments, working sets and their members */
	GM_QUOTAS
};

/**
 * struct gm_limit - the limits on one resource.
 * @each: for one user
 * @all_users: for all users but the admins together, since one person may have many ids
 * @exempts_admins: root and the mounting user have no limit but the mount's own
 */
struct gm_limit {
	uint64_t each, all_users;
	bool exempts_admins;
};

struct gm_quotas {
	struct gm_limit limits[GM_QUOTAS];
	uid_t admin; /* besides root */
	bool restoring; /* what users had before a restart is theirs, whatever the limits now are */
	struct gm_mutex lock; /* guards the rest */
	struct gm_quota_account *accounts; /* by uid, for users who have taken something */
	uint64_t all_users[GM_QUOTAS];
};

void gm_quotas_init(struct gm_quotas *quotas, const struct gm_options *options, uid_t admin);

/** gm_quota_take() - Return: 0, -EDQUOT or -ENOMEM. */
int gm_quota_take(struct gm_quotas *quotas, uid_t uid, enum gm_quota quota, uint64_t count);
void gm_quota_give(struct gm_quotas *quotas, uid_t uid, enum gm_quota quota, uint64_t count);

/** gm_quota_has_room() - whether the user could take one more, as things stand. */
bool gm_quota_has_room(struct gm_quotas *quotas, uid_t uid, enum gm_quota quota);

/** gm_quota_last_refused() - what this thread was last refused since it asked, or GM_QUOTAS. */
enum gm_quota gm_quota_last_refused(void);

#endif
