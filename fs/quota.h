/* SPDX-License-Identifier: Apache-2.0 */
/* What each user may take of the daemon, so that none can crowd out the others. */
#ifndef GM_FS_QUOTA_H
#define GM_FS_QUOTA_H

#include <pthread.h>
#include <sys/types.h>

enum gm_quota {
	GM_QUOTA_CONNECTIONS,
	GM_QUOTA_WAITS, /* requests that may keep a thread for as long as their caller likes */
	GM_QUOTA_STREAMS, /* open files in sys/ that are read line by line, and so have a buffer */
	GM_QUOTA_COPIES, /* pages of text in the other open files in sys/ */
	GM_QUOTA_TICKETS,
	GM_QUOTA_HOLDS,
	GM_QUOTAS
};

struct gm_quotas {
	unsigned int limits[GM_QUOTAS];
	pthread_mutex_t lock; /* taken last of all */
	struct gm_account *accounts; /* of those who have something */
};

void gm_quotas_init(struct gm_quotas *quotas);

/** gm_quota_take() - Return: 0, -EDQUOT or -ENOMEM. */
int gm_quota_take(struct gm_quotas *quotas, uid_t uid, enum gm_quota quota, unsigned int count);
void gm_quota_give(struct gm_quotas *quotas, uid_t uid, enum gm_quota quota, unsigned int count);

#endif
