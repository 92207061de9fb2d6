/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Tickets. A client gets a one-use secret from an ioctl on an open file, and shows it on the attach
 * socket as proof that the kernel allowed the open. A ticket does not keep its file alive.
 */
#ifndef GM_FS_ATTACH_TICKET_H
#define GM_FS_ATTACH_TICKET_H

#include "fs/daemon/quota.h"
#include "fs/daemon/records.h"

#include <stdbool.h>
#include <stdint.h>

#define GM_SECRET_SIZE 16

struct gm_right {
	uint64_t handle;
	bool writable;
};

struct gm_tickets {
	struct gm_quotas *quotas;
	struct gm_journal *journal;
	struct gm_mutex lock;
	struct gm_ticket *table; /* by secret, and from old to new */
};

/** gm_ticket_issue() - Return: 0, -EDQUOT, -ENOSPC or -ENOMEM. */
int gm_ticket_issue(struct gm_tickets *tickets, uid_t uid, struct gm_right right,
		    uint8_t secret[GM_SECRET_SIZE]);

/** gm_ticket_redeem() - use one up. The caller drops its @slot. Return: 0 or -EACCES. */
int gm_ticket_redeem(struct gm_tickets *tickets, const uint8_t secret[GM_SECRET_SIZE],
		     struct gm_right *right, gm_slot *slot);

/** gm_tickets_restore() - it fails as gm_records_each(). */
int gm_tickets_restore(struct gm_tickets *tickets);

void gm_tickets_clear(struct gm_tickets *tickets);

#endif
