// SPDX-License-Identifier: Apache-2.0
#include "fs/attach/ticket.h"

#include <errno.h>
#include <sys/random.h>

#include "common/clock.h"
#include "fs/daemon/hash.h"
#include "include/gpumem_ioctl.h"

struct gm_ticket {
	uint8_t secret[GM_SECRET_SIZE];
	struct gm_right right;
	uid_t uid;
	uint64_t issued;
	UT_hash_handle hh;
};

static void destroy(struct gm_tickets *tickets, struct gm_ticket *ticket)
{
	HASH_DEL(tickets->table,
		 ticket); /* NOLINT(clang-analyzer-unix.Malloc): the head moves on */
	gm_quota_give(tickets->quotas, ticket->uid, GM_QUOTA_TICKETS, 1);
	free(ticket);
}

/* Return: the time, in seconds. */
static uint64_t expire(struct gm_tickets *tickets)
{
	uint64_t now = gm_now_ns() / GM_NS_PER_SECOND;

	while (tickets->table && now - tickets->table->issued > GPUMEM_IOC_TICKET_SECONDS)
		destroy(tickets, tickets->table);
	return now;
}

static int add(struct gm_tickets *tickets, struct gm_ticket *ticket)
{
	int err;

	ticket->issued = expire(tickets);
	err = gm_quota_take(tickets->quotas, ticket->uid, GM_QUOTA_TICKETS, 1);
	if (err || GM_HASH_ADD(tickets->table, secret, ticket))
		return err;
	gm_quota_give(tickets->quotas, ticket->uid, GM_QUOTA_TICKETS, 1);
	return -ENOMEM;
}

int gm_ticket_issue(struct gm_tickets *tickets, uid_t uid, struct gm_right right,
		    uint8_t secret[GM_SECRET_SIZE])
{
	struct gm_ticket *ticket;
	int err;

	if (getrandom(secret, GM_SECRET_SIZE, 0) < 0)
		return -errno;
	ticket = malloc(sizeof(*ticket));
	if (!ticket)
		return -ENOMEM;
	*ticket = (struct gm_ticket){ .right = right, .uid = uid };
	memcpy(ticket->secret, secret, GM_SECRET_SIZE);

	gm_mutex_lock(&tickets->lock);
	err = add(tickets, ticket);
	gm_mutex_unlock(&tickets->lock);
	if (err)
		free(ticket);
	return err;
}

int gm_ticket_redeem(struct gm_tickets *tickets, const uint8_t secret[GM_SECRET_SIZE],
		     struct gm_right *right)
{
	struct gm_ticket *ticket;
	int err = -EACCES;

	gm_mutex_lock(&tickets->lock);
	expire(tickets);
	HASH_FIND(hh, tickets->table, secret, GM_SECRET_SIZE, ticket);
	if (ticket) {
		*right = ticket->right;
		destroy(tickets, ticket);
		err = 0;
	}
	gm_mutex_unlock(&tickets->lock);
	return err;
}

void gm_tickets_clear(struct gm_tickets *tickets)
{
	while (tickets->table)
		destroy(tickets, tickets->table);
}
