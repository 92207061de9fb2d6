// SPDX-License-Identifier: Apache-2.0
#include "fs/daemon/quota.h"

#include <errno.h>
#include <sys/param.h>
#include <sys/resource.h>

#include "fs/daemon/hash.h"
#include "include/gpumem_ioctl.h"
#include "include/protocol.h"

#define MAX_WAITS 256
#define MAX_STREAMS 4096
#define MAX_SNAPSHOT_PAGES 16384
#define MAX_MAPPED_BYTES (64u << 20)
#define SHARES 4 /* one user gets this fraction of a limit of the whole mount */
#define USERS_AT_LIMIT 16 /* how many users can be at any other limit at once */

struct gm_quota_account {
	uid_t uid;
	uint64_t taken[GM_QUOTAS], total;
	UT_hash_handle hh;
};

static __thread enum gm_quota refused = GM_QUOTAS;

static struct gm_limit share_of(uint64_t whole, bool exempts_admins)
{
	return (struct gm_limit){ howmany(whole, SHARES), UINT64_MAX, exempts_admins };
}

static struct gm_limit per_user(uint64_t each)
{
	return (struct gm_limit){ each, USERS_AT_LIMIT * each, false };
}

/* All users together get 1/@part of the daemon's descriptors, and one user half of that. */
static struct gm_limit descriptor_limit(unsigned int part)
{
	struct rlimit files = { RLIM_INFINITY, RLIM_INFINITY };
	struct gm_limit limit;

	getrlimit(RLIMIT_NOFILE, &files);
	limit = per_user(MIN(GM_WIRE_MAX_CONNECTIONS, files.rlim_cur / part / 2));
	limit.all_users = MIN(limit.all_users, files.rlim_cur / part);
	return limit;
}

void gm_quotas_init(struct gm_quotas *quotas, const struct gm_options *options, uid_t admin)
{
	struct gm_limit *limits = quotas->limits;

	*quotas =
		(struct gm_quotas){ .admin = admin, .lock = GM_MUTEX_INITIALIZER(GM_RANK_QUOTAS) };
	limits[GM_QUOTA_NAMES] = share_of(options->nr_inodes, true);
	limits[GM_QUOTA_TEXT] = share_of(GM_MAX_TEXT_BYTES, true);
	limits[GM_QUOTA_PARKED] = share_of(GM_MAX_PARKED, false);
	limits[GM_QUOTA_FILES] = per_user(options->max_open);
	/* The other descriptors are left for the driver, for staging and for root. */
	limits[GM_QUOTA_CONNECTIONS] = descriptor_limit(2);
	limits[GM_QUOTA_PEERS] = descriptor_limit(4);
	limits[GM_QUOTA_WAITS] = per_user(MAX_WAITS);
	limits[GM_QUOTA_STREAMS] = per_user(MAX_STREAMS);
	limits[GM_QUOTA_SNAPSHOTS] = per_user(MAX_SNAPSHOT_PAGES);
	limits[GM_QUOTA_MAPPED] = per_user(MAX_MAPPED_BYTES);
	limits[GM_QUOTA_TICKETS] = per_user(GPUMEM_IOC_MAX_TICKETS);
	limits[GM_QUOTA_HOLDS] = per_user(GPUMEM_IOC_MAX_HOLDS);
}

static struct gm_quota_account *find_account(struct gm_quotas *quotas, uid_t uid)
{
	struct gm_quota_account *account;

	HASH_FIND(hh, quotas->accounts, &uid, sizeof(uid), account);
	return account;
}

static struct gm_quota_account *add_account(struct gm_quotas *quotas, uid_t uid)
{
	struct gm_quota_account *account = calloc(1, sizeof(*account));

	if (!account)
		return NULL;
	account->uid = uid;
	if (GM_HASH_ADD(quotas->accounts, uid, account))
		return account;
	free(account);
	return NULL;
}

static bool is_admin(const struct gm_quotas *quotas, uid_t uid)
{
	return !uid || uid == quotas->admin;
}

static bool is_exempt(const struct gm_quotas *quotas, uid_t uid, enum gm_quota quota)
{
	return quotas->limits[quota].exempts_admins && is_admin(quotas, uid);
}

/* @account: the user's, or NULL if there is none. */
static uint64_t room_of(const struct gm_quotas *quotas, uid_t uid,
			const struct gm_quota_account *account, enum gm_quota quota)
{
	const struct gm_limit *limit = &quotas->limits[quota];
	uint64_t own = limit->each - MIN(limit->each, account ? account->taken[quota] : 0);
	uint64_t shared = limit->all_users - MIN(limit->all_users, quotas->all_users[quota]);

	if (quotas->restoring)
		return UINT64_MAX;
	return is_admin(quotas, uid) ? own : MIN(own, shared);
}

static void add(struct gm_quotas *quotas, struct gm_quota_account *account, enum gm_quota quota,
		uint64_t change)
{
	account->taken[quota] += change;
	account->total += change;
	if (!is_admin(quotas, account->uid))
		quotas->all_users[quota] += change;
}

int gm_quota_take(struct gm_quotas *quotas, uid_t uid, enum gm_quota quota, uint64_t count)
{
	struct gm_quota_account *account;
	int err = 0;

	if (!count || is_exempt(quotas, uid, quota))
		return 0;
	gm_mutex_lock(&quotas->lock);
	account = find_account(quotas, uid);
	if (count > room_of(quotas, uid, account, quota)) {
		refused = quota;
		err = -EDQUOT;
	} else if (account || (account = add_account(quotas, uid))) {
		add(quotas, account, quota, count);
	} else {
		err = -ENOMEM;
	}
	gm_mutex_unlock(&quotas->lock);
	return err;
}

void gm_quota_give(struct gm_quotas *quotas, uid_t uid, enum gm_quota quota, uint64_t count)
{
	struct gm_quota_account *account;

	if (is_exempt(quotas, uid, quota))
		return;
	gm_mutex_lock(&quotas->lock);
	account = find_account(quotas, uid);
	if (account)
		add(quotas, account, quota, -count);
	if (account && !account->total) {
		HASH_DEL(quotas->accounts, account);
		free(account);
	}
	gm_mutex_unlock(&quotas->lock);
}

bool gm_quota_has_room(struct gm_quotas *quotas, uid_t uid, enum gm_quota quota)
{
	bool has_room;

	gm_mutex_lock(&quotas->lock);
	has_room = room_of(quotas, uid, find_account(quotas, uid), quota);
	gm_mutex_unlock(&quotas->lock);
	if (!has_room)
		refused = quota;
	return has_room;
}

enum gm_quota gm_quota_last_refused(void)
{
	enum gm_quota quota = refused;

	refused = GM_QUOTAS;
	return quota;
}
