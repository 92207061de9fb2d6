// SPDX-License-Identifier: Apache-2.0
#include "fs/quota.h"

#include <errno.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "fs/hash.h"
#include "lib/gpumem_ioctl.h"
#include "lib/protocol.h"

#define MAX_WAITS 256 /* well below GM_MAX_PARKED, which all users share */
#define MAX_STREAMS 4096
#define MAX_COPIES 16384
#define DESCRIPTOR_SHARE 4 /* one user's connections may take a quarter of them */

struct gm_account {
	uid_t uid;
	unsigned int taken[GM_QUOTAS], total;
	UT_hash_handle hh;
};

void gm_quotas_init(struct gm_quotas *quotas)
{
	struct rlimit files = { RLIM_INFINITY, RLIM_INFINITY };

	getrlimit(RLIMIT_NOFILE, &files);
	*quotas = (struct gm_quotas){ .lock = PTHREAD_MUTEX_INITIALIZER };
	quotas->limits[GM_QUOTA_CONNECTIONS] =
		(unsigned int)MIN(GM_WIRE_MAX_CONNECTIONS, files.rlim_cur / DESCRIPTOR_SHARE);
	quotas->limits[GM_QUOTA_WAITS] = MAX_WAITS;
	quotas->limits[GM_QUOTA_STREAMS] = MAX_STREAMS;
	quotas->limits[GM_QUOTA_COPIES] = MAX_COPIES;
	quotas->limits[GM_QUOTA_TICKETS] = GPUMEM_IOC_MAX_TICKETS;
	quotas->limits[GM_QUOTA_HOLDS] = GPUMEM_IOC_MAX_HOLDS;
}

static struct gm_account *find_account(struct gm_quotas *quotas, uid_t uid)
{
	struct gm_account *account;

	HASH_FIND(hh, quotas->accounts, &uid, sizeof(uid), account);
	return account;
}

static struct gm_account *add_account(struct gm_quotas *quotas, uid_t uid)
{
	struct gm_account *account = calloc(1, sizeof(*account));

	if (!account)
		return NULL;
	account->uid = uid;
	if (GM_HASH_ADD(quotas->accounts, uid, account))
		return account;
	free(account);
	return NULL;
}

int gm_quota_take(struct gm_quotas *quotas, uid_t uid, enum gm_quota quota, unsigned int count)
{
	struct gm_account *account;
	int err = 0;

	if (!count)
		return 0;
	pthread_mutex_lock(&quotas->lock);
	account = find_account(quotas, uid);
	if (count > quotas->limits[quota] - (account ? account->taken[quota] : 0)) {
		err = -EDQUOT;
	} else if (account || (account = add_account(quotas, uid))) {
		account->taken[quota] += count;
		account->total += count;
	} else {
		err = -ENOMEM;
	}
	pthread_mutex_unlock(&quotas->lock);
	return err;
}

void gm_quota_give(struct gm_quotas *quotas, uid_t uid, enum gm_quota quota, unsigned int count)
{
	struct gm_account *account;

	pthread_mutex_lock(&quotas->lock);
	account = find_account(quotas, uid);
	if (account) {
		account->taken[quota] -= count;
		account->total -= count;
	}
	if (account && !account->total) {
		HASH_DEL(quotas->accounts, account);
		free(account);
	}
	pthread_mutex_unlock(&quotas->lock);
}
