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
	gm_slot slot;
	uint64_t issued;
	UT_hash_handle hh;
};

static void destroy(struct gm_tickets *tickets, struct gm_ticket *ticket)
{
	HASH_DEL(tickets->table,
		 ticket); /* NOLINT(clang-analyzer-unix.Malloc): the head moves on */
	gm_quota_give(tickets->quotas, ticket->uid, GM_QUOTA_TICKETS, 1);
	if (ticket->slot)
		gm_journal_unset(tickets->journal, ticket->slot);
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
	int err = gm_quota_take(tickets->quotas, ticket->uid, GM_QUOTA_TICKETS, 1);

	if (err || GM_HASH_ADD(tickets->table, secret, ticket))
		return err;
	gm_quota_give(tickets->quotas, ticket->uid, GM_QUOTA_TICKETS, 1);
	return -ENOMEM;
}

static int save(struct gm_tickets *tickets, struct gm_ticket *ticket)
{
	struct gm_ticket_record record = { .handle = ticket->right.handle,
					   .issued = ticket->issued,
					   .uid = ticket->uid,
					   .writable = ticket->right.writable };
	int err = gm_journal_reserve(tickets->journal, sizeof(record), &ticket->slot);

	memcpy(record.secret, ticket->secret, sizeof(record.secret));
	if (!err)
		gm_journal_set(tickets->journal, ticket->slot, GM_RECORD_TICKET, &record,
			       sizeof(record));
	return err;
}

static int restore(void *context, struct gm_record record)
{
	const struct gm_ticket_record saved = GM_RECORD_HEAD(gm_ticket_record, record);
	struct gm_ticket *ticket = malloc(sizeof(*ticket));
	int err;

	if (!ticket)
		return -ENOMEM;
	*ticket = (struct gm_ticket){ .right = { saved.handle, saved.writable },
				      .uid = saved.uid,
				      .slot = record.slot,
				      .issued = saved.issued };
	memcpy(ticket->secret, saved.secret, sizeof(ticket->secret));
	err = add(context, ticket);
	if (err)
		free(ticket);
	return err;
}

static int oldest_first(const struct gm_ticket *a, const struct gm_ticket *b)
{
	return (a->issued > b->issued) - (a->issued < b->issued);
}

int gm_tickets_restore(struct gm_tickets *tickets)
{
	int err = gm_records_each(tickets->journal, GM_RECORD_TICKET, restore, tickets);

	HASH_SORT(tickets->table, oldest_first);
	return err;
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
	ticket->issued = expire(tickets);
	err = add(tickets, ticket);
	if (err)
		free(ticket);
	else if ((err = save(tickets, ticket)))
		destroy(tickets, ticket);
	gm_mutex_unlock(&tickets->lock);
	return err;
}

int gm_ticket_redeem(struct gm_tickets *tickets, const uint8_t secret[GM_SECRET_SIZE],
		     struct gm_right *right, gm_slot *slot)
{
	struct gm_ticket *ticket;
	int err = -EACCES;

	gm_mutex_lock(&tickets->lock);
	expire(tickets);
	HASH_FIND(hh, tickets->table, secret, GM_SECRET_SIZE, ticket);
	if (ticket) {
		*right = ticket->right;
		*slot = ticket->slot;
		ticket->slot = 0;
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
