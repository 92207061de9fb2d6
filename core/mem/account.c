// SPDX-License-Identifier: Apache-2.0
/*
 * Accounts: the bytes that each user's allocations take, on the device and in staging together.
 * They are kept only if the device has a user_limit. Growing drops the lock, so an allocation is
 * charged before it grows, and the charge is corrected ("settled") afterwards.
 */
#include "core/mem/mem.h"

struct gm_account {
	RB_ENTRY(gm_account) node;
	uid_t uid;
	uint64_t bytes; /* never 0 */
};

static int account_compare(const struct gm_account *a, const struct gm_account *b)
{
	return (a->uid > b->uid) - (a->uid < b->uid);
}

/* NOLINTNEXTLINE */
RB_GENERATE_INTERNAL(gm_accounts, gm_account, node, account_compare, __attribute__((unused)) static)

static struct gm_account *account_find(struct gm_device *device, uid_t uid)
{
	gm_assert_locked(device->core);
	return RB_FIND(gm_accounts, &device->accounts, &(struct gm_account){ .uid = uid });
}

static int account_add(struct gm_device *device, uid_t uid, int64_t change)
{
	struct gm_account *account = change ? account_find(device, uid) : NULL;

	if (!change)
		return 0;
	if (!account) {
		account = calloc(1, sizeof(*account));
		if (!account)
			return -ENOMEM;
		account->uid = uid;
		RB_INSERT(gm_accounts, &device->accounts, account);
	}
	account->bytes += (uint64_t)change;
	if (!account->bytes) {
		RB_REMOVE(gm_accounts, &device->accounts, account);
		free(account);
	}
	return 0;
}

static int64_t charged_bytes(const struct gm_alloc *alloc)
{
	return (int64_t)alloc->charge * GM_RANGE_ALIGN;
}

static int set_charge(struct gm_alloc *alloc, uint64_t bytes)
{
	uint32_t charge = (uint32_t)MIN(bytes / GM_RANGE_ALIGN, UINT32_MAX);
	int err = account_add(alloc->device, alloc->uid,
			      (int64_t)charge * GM_RANGE_ALIGN - charged_bytes(alloc));

	if (!err)
		alloc->charge = charge;
	return err;
}

/* The allocation is about to take @bytes in all. Return 0, -EDQUOT or -ENOMEM. */
int gm_account_charge(struct gm_alloc *alloc, uint64_t bytes)
{
	struct gm_device *device = alloc->device;
	const struct gm_account *account;
	uint64_t others;

	if (!device->user_limit || (int64_t)bytes <= charged_bytes(alloc))
		return 0;
	account = account_find(device, alloc->uid);
	others = account ? account->bytes - (uint64_t)charged_bytes(alloc) : 0;
	if (alloc->uid && alloc->uid != device->core->config.admin &&
	    others + bytes > device->user_limit)
		return -EDQUOT;
	return set_charge(alloc, bytes);
}

static uint64_t granted_bytes(const struct gm_alloc *alloc)
{
	const struct gm_piece *last = gm_piece_last(alloc);

	return last && alloc->device->user_limit ? last->offset + last->granted : 0;
}

/* Set its charge to what it has. This cannot fail, since a user with memory has an account. */
void gm_account_settle(struct gm_alloc *alloc)
{
	set_charge(alloc, granted_bytes(alloc));
}

bool gm_account_is_settled(const struct gm_alloc *alloc)
{
	return alloc->charge == MIN(granted_bytes(alloc) / GM_RANGE_ALIGN, UINT32_MAX);
}

/* Move its charge to another user, even past the limit. Return 0 or -ENOMEM. */
int gm_account_transfer(struct gm_alloc *alloc, uid_t uid)
{
	int err = account_add(alloc->device, uid, charged_bytes(alloc));

	if (err)
		return err;
	account_add(alloc->device, alloc->uid, -charged_bytes(alloc));
	alloc->uid = uid;
	return 0;
}
