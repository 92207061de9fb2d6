// SPDX-License-Identifier: Apache-2.0
/*
 * Accounts: what each user has on a device, and the two limits on that.
 *
 * GM_USER_SIZE limits the bytes of the allocations that a user owns, on the device and in staging
 * together. Growing drops the lock, so an allocation is charged before it grows, and the charge is
 * corrected ("settled") afterwards.
 *
 * GM_USER_HOLD limits the bytes of the allocations that a user holds, whoever owns them. So a user
 * cannot get around it through shared files, nor use up the limit of a file's owner. A hold is
 * charged before it waits for room, so that requests under way cannot pass the limit together.
 * Admins have no limits, and their holds count for the allocation's owner.
 */
#include "core/mem/mem.h"

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))
#define SURVEY_MOST 16384 /* holds that gm_device_largest_held() looks at */

/** struct gm_hold - all the holds that one user has on one allocation. */
struct gm_hold {
	RB_ENTRY(gm_hold) node;
	struct gm_alloc *alloc;
	uid_t uid;
	unsigned int count : 31;
	unsigned int has_pin : 1; /* one of @count is the allocation's own pin */
	unsigned int overdue; /* so many of @count are overdue leases, which no limit refused */
};

static int account_compare(const struct gm_account *a, const struct gm_account *b)
{
	return ORDER(a->uid, b->uid);
}

static int hold_compare(const struct gm_hold *a, const struct gm_hold *b)
{
	return ORDER(a->alloc->handle, b->alloc->handle) ?: ORDER(a->uid, b->uid);
}

/* NOLINTBEGIN */
RB_GENERATE_INTERNAL(gm_accounts, gm_account, node, account_compare, __attribute__((unused)) static)
RB_GENERATE_INTERNAL(gm_holds, gm_hold, node, hold_compare, __attribute__((unused)) static)
/* NOLINTEND */

static struct gm_account blank_account(uid_t uid)
{
	return (struct gm_account){ .uid = uid, .limits = { GM_LIMIT_DEFAULT, GM_LIMIT_DEFAULT } };
}

struct gm_account *gm_account_get(struct gm_device *device, uid_t uid)
{
	struct gm_account *account = gm_account_find(device, uid);

	if (account)
		return account;
	account = malloc(sizeof(*account));
	if (!account)
		return NULL;
	*account = blank_account(uid);
	account->device = device->index;
	RB_INSERT(gm_accounts, &device->accounts, account);
	return account;
}

static bool is_unused(const struct gm_account *account)
{
	return !account->files && !account->holds &&
	       account->limits[GM_USER_SIZE] == GM_LIMIT_DEFAULT &&
	       account->limits[GM_USER_HOLD] == GM_LIMIT_DEFAULT;
}

static void account_drop_if_unused(struct gm_device *device, struct gm_account *account)
{
	if (!is_unused(account))
		return;
	gm_save_leave(device->core, &account->saved);
	RB_REMOVE(gm_accounts, &device->accounts, account);
	free(account);
}

static bool is_admin(const struct gm_device *device, uid_t uid)
{
	return !uid || uid == device->core->config.admin;
}

static uint64_t limit_of(const struct gm_device *device, const struct gm_account *account,
			 enum gm_user_limit kind)
{
	if (is_admin(device, account->uid))
		return GM_LIMIT_NONE;
	return account->limits[kind] == GM_LIMIT_DEFAULT ? device->user_limits[kind] :
							   account->limits[kind];
}

/* Return -EDQUOT, with the figures in @op, unless @uid may have @more bytes. */
static int check_limit(struct gm_op *op, struct gm_device *device, uid_t uid,
		       enum gm_user_limit kind, uint64_t more)
{
	const struct gm_account *account = gm_account_find(device, uid);
	uint64_t limit = limit_of(device, account, kind), has = (uint64_t)account->bytes[kind];

	if (!more || has + more <= limit)
		return 0;
	op->refusal = (struct gm_refusal){
		.cause = kind == GM_USER_SIZE ? GM_CAUSE_USER_SIZE : GM_CAUSE_USER_HOLD,
		.device = device->index,
		.uid = uid,
		.asked = more,
		.used = has,
		.limit = limit,
	};
	return -EDQUOT;
}

/* The hold on @alloc that follows @hold, or with NULL its first; or NULL. */
static struct gm_hold *next_hold(struct gm_alloc *alloc, struct gm_hold *hold)
{
	hold = hold ? RB_NEXT(gm_holds, NULL, hold) :
		      RB_NFIND(gm_holds, &alloc->device->holds,
			       &(struct gm_hold){ .alloc = alloc });
	return hold && hold->alloc == alloc ? hold : NULL;
}

static uid_t payer_of(const struct gm_alloc *alloc, uid_t holder)
{
	return is_admin(alloc->device, holder) ? alloc->uid : holder;
}

static int64_t charged_bytes(const struct gm_alloc *alloc)
{
	return (int64_t)alloc->charge * GM_RANGE_ALIGN;
}

/* The one place where accounts' bytes change: call it with -1, make a change, call it with 1. */
static void count_charge(struct gm_alloc *alloc, int sign)
{
	struct gm_account *owner = gm_account_find(alloc->device, alloc->uid);
	int64_t bytes = sign * charged_bytes(alloc);
	bool owner_pays = false;

	for (struct gm_hold *hold = NULL; (hold = next_hold(alloc, hold));) {
		if (payer_of(alloc, hold->uid) == alloc->uid)
			owner_pays = true;
		else
			gm_account_find(alloc->device, hold->uid)->bytes[GM_USER_HOLD] += bytes;
	}
	owner->bytes[GM_USER_HOLD] += owner_pays ? bytes : 0;
	owner->bytes[GM_USER_SIZE] += bytes;
}

/* Add the allocation to its accounts, or with a @sign of -1 take it off them. */
void gm_account_count(struct gm_alloc *alloc, int sign)
{
	struct gm_account *owner = gm_account_find(alloc->device, alloc->uid);
	const struct gm_piece *piece;

	owner->files += sign;
	count_charge(alloc, sign);
	gm_for_each_piece(piece, alloc)
		gm_piece_count(piece, &owner->tally, sign);
}

/* Owning */

/* Count a new allocation for its owner. Return 0 or -ENOMEM. */
int gm_account_enter(struct gm_alloc *alloc)
{
	if (!gm_account_get(alloc->device, alloc->uid))
		return -ENOMEM;
	gm_account_count(alloc, 1);
	return 0;
}

static void hold_free(struct gm_hold *hold)
{
	struct gm_device *device = hold->alloc->device;
	struct gm_account *account = gm_account_find(device, hold->uid);

	count_charge(hold->alloc, -1);
	RB_REMOVE(gm_holds, &device->holds, hold);
	count_charge(hold->alloc, 1);
	account->holds--;
	account_drop_if_unused(device, account);
	free(hold);
}

/* The allocation is being freed. */
void gm_account_leave(struct gm_alloc *alloc)
{
	for (struct gm_hold *hold; (hold = next_hold(alloc, NULL));)
		hold_free(hold);
	gm_account_count(alloc, -1);
	account_drop_if_unused(alloc->device, gm_account_find(alloc->device, alloc->uid));
}

/* Give it to another user, even past that user's limits. Return 0 or -ENOMEM. */
int gm_account_transfer(struct gm_alloc *alloc, uid_t uid)
{
	struct gm_account *old = gm_account_find(alloc->device, alloc->uid);

	if (uid == alloc->uid)
		return 0;
	if (!gm_account_get(alloc->device, uid))
		return -ENOMEM;
	gm_account_count(alloc, -1);
	alloc->uid = uid;
	gm_alloc_changed(alloc);
	gm_account_count(alloc, 1);
	account_drop_if_unused(alloc->device, old);
	return 0;
}

static uint32_t charge_for(uint64_t bytes)
{
	return (uint32_t)MIN(bytes / GM_RANGE_ALIGN, UINT32_MAX);
}

static void set_charge(struct gm_alloc *alloc, uint64_t bytes)
{
	if (alloc->charge == charge_for(bytes))
		return;
	count_charge(alloc, -1);
	alloc->charge = charge_for(bytes);
	count_charge(alloc, 1);
}

/* The allocation is about to take @bytes in all. Return 0 or -EDQUOT. */
int gm_account_charge(struct gm_op *op, struct gm_alloc *alloc, uint64_t bytes)
{
	uint64_t more = bytes - (uint64_t)charged_bytes(alloc);
	int err;

	if ((int64_t)bytes <= charged_bytes(alloc))
		return 0;
	err = check_limit(op, alloc->device, alloc->uid, GM_USER_SIZE, more);
	for (struct gm_hold *hold = NULL; !err && (hold = next_hold(alloc, hold));)
		err = check_limit(op, alloc->device, payer_of(alloc, hold->uid), GM_USER_HOLD,
				  more);
	if (!err)
		set_charge(alloc, bytes);
	return err;
}

/* Set its charge to what it really has. */
void gm_account_settle(struct gm_alloc *alloc)
{
	set_charge(alloc, (uint64_t)gm_alloc_granted(alloc));
}

/* Holding */

static struct gm_hold *hold_find(struct gm_alloc *alloc, uid_t uid)
{
	return RB_FIND(gm_holds, &alloc->device->holds,
		       (&(struct gm_hold){ .alloc = alloc, .uid = uid }));
}

static bool pays_already(struct gm_alloc *alloc, uid_t uid)
{
	for (struct gm_hold *hold = NULL; (hold = next_hold(alloc, hold));)
		if (payer_of(alloc, hold->uid) == uid)
			return true;
	return false;
}

static int hold_new(struct gm_op *op, struct gm_alloc *alloc, bool forced)
{
	uint64_t more = forced || pays_already(alloc, op->uid) ? 0 : (uint64_t)charged_bytes(alloc);
	struct gm_account *account = gm_account_get(alloc->device, op->uid);
	struct gm_hold *hold;
	int err;

	if (!account)
		return -ENOMEM;
	err = check_limit(op, alloc->device, op->uid, GM_USER_HOLD, more);
	hold = err ? NULL : malloc(sizeof(*hold));
	if (!hold) {
		account_drop_if_unused(alloc->device, account);
		return err ?: -ENOMEM;
	}
	*hold = (struct gm_hold){ .alloc = alloc, .uid = op->uid, .count = 1 };
	account->holds++;
	count_charge(alloc, -1);
	RB_INSERT(gm_holds, &alloc->device->holds, hold);
	count_charge(alloc, 1);
	return 0;
}

static int charge_hold(struct gm_op *op, struct gm_alloc *alloc, bool forced)
{
	struct gm_hold *hold;
	int err = 0;

	gm_lock(alloc->device->core);
	hold = hold_find(alloc, op->uid);
	if (hold && hold->count == hold->overdue && !forced) {
		count_charge(alloc, -1);
		err = check_limit(op, alloc->device, op->uid, GM_USER_HOLD,
				  (uint64_t)charged_bytes(alloc));
		count_charge(alloc, 1);
	}
	if (!hold)
		err = hold_new(op, alloc, forced);
	else if (!err)
		hold->count++;
	gm_unlock(alloc->device->core);
	return err;
}

int gm_alloc_charge_hold(struct gm_op *op, struct gm_alloc *alloc)
{
	return charge_hold(op, alloc, false);
}

int gm_alloc_restore_charge(struct gm_alloc *alloc, uid_t uid)
{
	return charge_hold(&(struct gm_op){ .uid = uid }, alloc, true);
}

static void hold_put(struct gm_hold *hold)
{
	if (!--hold->count)
		hold_free(hold);
}

void gm_alloc_refund_hold(struct gm_alloc *alloc, uid_t uid)
{
	gm_lock(alloc->device->core);
	hold_put(hold_find(alloc, uid));
	gm_unlock(alloc->device->core);
}

/* Count an overdue lease as a hold of @uid, even past the limit. Return 0 or -ENOMEM. */
int gm_account_add_overdue(struct gm_alloc *alloc, uid_t uid)
{
	struct gm_hold *hold = hold_find(alloc, uid);

	if (hold)
		hold->count++;
	else if (hold_new(&(struct gm_op){ .uid = uid }, alloc, true))
		return -ENOMEM;
	hold_find(alloc, uid)->overdue++;
	return 0;
}

void gm_account_drop_overdue(struct gm_alloc *alloc, uid_t uid)
{
	struct gm_hold *hold = hold_find(alloc, uid);

	hold->overdue--;
	hold_put(hold);
}

/* @uid, who has been charged for a hold, is about to set the pin: keep charging for that. */
void gm_account_pin(struct gm_alloc *alloc, uid_t uid)
{
	struct gm_hold *hold = hold_find(alloc, uid);

	if (alloc->pin)
		return;
	hold->has_pin = true;
	hold->count++;
	alloc->pin_uid = uid;
}

/* The same for an allocation that is being restored, and has no holds. Return 0 or -ENOMEM. */
int gm_account_restore_pin(struct gm_alloc *alloc, uid_t uid)
{
	int err = hold_new(&(struct gm_op){ .uid = uid }, alloc, false);

	if (err)
		return err;
	gm_account_pin(alloc, uid);
	hold_put(hold_find(alloc, uid));
	return 0;
}

/* The pin is being cleared: refund whoever set it. */
void gm_account_unpin(struct gm_alloc *alloc)
{
	for (struct gm_hold *hold = NULL; (hold = next_hold(alloc, hold));) {
		if (hold->has_pin) {
			hold->has_pin = false;
			hold_put(hold);
			return;
		}
	}
}

size_t gm_device_largest_held(struct gm_device *device, uint64_t handles[GM_LARGEST_HELD])
{
	const struct gm_alloc *largest[GM_LARGEST_HELD + 1], *last = NULL;
	size_t count = 0, seen = 0;
	struct gm_hold *hold;

	gm_lock(device->core);
	RB_FOREACH(hold, gm_holds, &device->holds) {
		size_t at = count;

		if (++seen > SURVEY_MOST)
			break;
		if (hold->alloc == last || !gm_alloc_firm(hold->alloc) || !hold->alloc->charge)
			continue;
		last = hold->alloc;
		for (; at && largest[at - 1]->charge < last->charge; at--)
			largest[at] = largest[at - 1];
		largest[at] = last;
		count = MIN(count + 1, GM_LARGEST_HELD);
	}
	for (size_t i = 0; i < count; i++)
		handles[i] = largest[i]->handle;
	gm_unlock(device->core);
	return count;
}

/* Figures and limits */

static void describe(const struct gm_device *device, const struct gm_account *account,
		     struct gm_user_stats *stats)
{
	*stats = (struct gm_user_stats){
		.uid = account->uid,
		.files = (uint64_t)account->files,
		.resident_bytes = (uint64_t)account->tally.used,
		.swapped_bytes = (uint64_t)account->tally.swapped,
	};
	for (enum gm_user_limit kind = 0; kind < GM_USER_LIMITS; kind++) {
		stats->charged[kind] = (uint64_t)account->bytes[kind];
		stats->limits[kind] = limit_of(device, account, kind);
		stats->has_own_limit[kind] = account->limits[kind] != GM_LIMIT_DEFAULT;
	}
}

void gm_device_user(struct gm_device *device, uid_t uid, struct gm_user_stats *stats)
{
	const struct gm_account blank = blank_account(uid);

	gm_lock(device->core);
	describe(device, gm_account_find(device, uid) ?: &blank, stats);
	gm_unlock(device->core);
}

bool gm_device_next_user(struct gm_device *device, uint64_t from, struct gm_user_stats *stats)
{
	struct gm_account key = { .uid = (uid_t)from }, *account;

	gm_lock(device->core);
	account = from == key.uid ? RB_NFIND(gm_accounts, &device->accounts, &key) : NULL;
	if (account)
		describe(device, account, stats);
	gm_unlock(device->core);
	return account;
}

static int set_own_limit(struct gm_device *device, uid_t uid, enum gm_user_limit kind,
			 uint64_t bytes)
{
	struct gm_account *account = gm_account_get(device, uid);
	int err;

	if (!account)
		return -ENOMEM;
	err = gm_save_enter(device->core, &account->saved, GM_RECORD_USER);
	if (!err) {
		account->limits[kind] = bytes;
		gm_changed(device->core, &account->saved, GM_RECORD_USER);
	}
	account_drop_if_unused(device, account);
	return err;
}

int gm_device_set_user_limit(struct gm_device *device, uid_t uid, enum gm_user_limit kind,
			     uint64_t bytes)
{
	int err = 0;

	gm_lock(device->core);
	if (uid == GM_EVERY_USER) {
		device->user_limits[kind] = bytes;
		gm_device_changed(device);
	} else {
		err = set_own_limit(device, uid, kind, bytes);
	}
	gm_unlock(device->core);
	return err;
}

bool gm_account_is_settled(struct gm_alloc *alloc)
{
	unsigned int pins = 0;

	for (struct gm_hold *hold = NULL; (hold = next_hold(alloc, hold));)
		pins += hold->has_pin;
	return pins == alloc->pin && alloc->charge == charge_for((uint64_t)gm_alloc_granted(alloc));
}

/* For the audit, which has taken every allocation off: whether the accounts are empty and saved. */
bool gm_accounts_are_zero(struct gm_device *device)
{
	static const struct gm_tally nothing;
	struct gm_account *account;

	RB_FOREACH(account, gm_accounts, &device->accounts)
		if (!gm_save_is_current(device->core, &account->saved, GM_RECORD_USER) ||
		    account->files || account->bytes[GM_USER_SIZE] ||
		    account->bytes[GM_USER_HOLD] ||
		    memcmp(&account->tally, &nothing, sizeof(nothing)) != 0)
			return false;
	return true;
}

/* Free the accounts that only have limits, once no allocation is left. */
void gm_accounts_free(struct gm_device *device)
{
	struct gm_account *account, *next;

	RB_FOREACH_SAFE(account, gm_accounts, &device->accounts, next)
	{
		RB_REMOVE(gm_accounts, &device->accounts, account);
		free(account);
	}
}
