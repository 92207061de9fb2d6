/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Leases: attaches that the core may ask a client to give up. The rules of core.h hold here too.
 *
 * Mapped or not, a lease keeps its allocation alive and fixes its size. While it is mapped it is an
 * attach, so gm_alloc_export() and gm_alloc_span() work. It is not charged against GM_USER_HOLD
 * unless it is overdue: still mapped recall_ms after it was recalled.
 *
 * A lease's serial starts at 1 if it is made from an attach and at 0 if not, and rises by 1 with
 * each gm_lease_acquire() or gm_lease_take() that succeeds.
 */
#ifndef GM_CORE_LEASE_H
#define GM_CORE_LEASE_H

#include "core/core.h"

#define GM_LEASE_IDLE_MS 200 /* a lease that has been unused for this long is idle */
#define GM_TURN_AUTO UINT64_MAX

struct gm_lessee;
struct gm_lease;

/** struct gm_usage - what a client says about a lease. None of it is trusted. */
struct gm_usage {
	uint32_t uses; /* under way */
	uint64_t ended; /* uses so far */
	uint64_t last_ns; /* when the last one ended */
};

/**
 * struct gm_lessee_ops - how the core reaches a client. All are called under the core's lock, from
 * any thread, so they must neither sleep nor call the core. None is called for a lease once
 * gm_lease_free() or gm_lease_make_firm() has returned.
 * @recall: ask the client to unmap the lease. It is called once, and stands until the release.
 * @usage: read the client's figures for a mapped lease
 * @offer: tell the client that gm_lease_take() would succeed
 */
struct gm_lessee_ops {
	void (*recall)(void *cookie, uint64_t serial, uint32_t patience_ms);
	void (*usage)(void *cookie, struct gm_usage *usage);
	void (*offer)(void *cookie);
};

/** gm_core_set_lease_times() - change recall_ms, and the length of a turn or GM_TURN_AUTO. */
void gm_core_set_lease_times(struct gm_core *core, uint64_t recall_ms, uint64_t turn_ms);

/* Lessees */

/** gm_lessee_new() - one client. @pid only names it, in events and refusals. Return: or NULL. */
struct gm_lessee *gm_lessee_new(struct gm_core *core, const struct gm_lessee_ops *ops, uid_t uid,
				pid_t pid);

/** gm_lessee_free() - after all its leases. NULL is allowed. */
void gm_lessee_free(struct gm_lessee *lessee);

/**
 * gm_lessee_pause() - keep a client off the devices, or let it back. Pausing recalls its leases and
 * returns; each file is swapped out once nobody has it mapped. Its requests wait meanwhile, but for
 * nested ones, and hold nobody back.
 */
void gm_lessee_pause(struct gm_lessee *lessee, bool paused);

/** gm_lessee_demote() - from now on the client ranks below every other. */
void gm_lessee_demote(struct gm_lessee *lessee);

/* Leases */

/**
 * struct gm_lease_terms - how to make a lease.
 * @cookie: passed to struct gm_lessee_ops
 * @priority: its file's, until a request for it brings another
 * @attached: the caller has an attach, writable if @writable, which becomes the mapped lease. The
 *	caller then neither detaches it nor keeps it charged: see gm_alloc_refund_hold().
 */
struct gm_lease_terms {
	void *cookie;
	int priority;
	bool writable, attached;
};

/** gm_lease_new() - it needs no room. Return: 0, -ESTALE if @alloc was discarded, or -ENOMEM. */
int gm_lease_new(struct gm_op *op, struct gm_lessee *lessee, struct gm_alloc *alloc,
		 const struct gm_lease_terms *terms, struct gm_lease **lease);

/**
 * gm_lease_restore() - gm_lease_new() for one from before a restart, before gm_core_resume(). If it
 * is mapped, gm_alloc_restore_hold() comes first, and @terms->attached is set.
 * @alloc: NULL for one that was revoked and is not mapped
 */
int gm_lease_restore(struct gm_lessee *lessee, struct gm_alloc *alloc,
		     const struct gm_lease_terms *terms, uint64_t serial, struct gm_lease **lease);

/** gm_lease_free() - end it, mapped or not. No gm_lease_acquire() may still name it. */
void gm_lease_free(struct gm_lease *lease);

/**
 * gm_lease_make_firm() - the same, but if it is mapped the caller is left with an ordinary attach,
 * and must have called gm_alloc_charge_hold() first.
 */
void gm_lease_make_firm(struct gm_lease *lease);

/**
 * struct gm_lease_request - leases to be mapped together, in any state. All have one lessee.
 * @leases: each listed once; two may be on one allocation
 * @outer: attached allocations that the client keeps mapped until this returns. The caller has a
 *	reference to each. They count towards whether the request could ever fit.
 * @nested: one of them is leased, so the request is never held back
 * @offers: offer each lease as its file arrives, while the others are being swapped in
 * @failed: out: after -ESTALE, the index of the lease that was revoked
 */
struct gm_lease_request {
	struct gm_lease *const *leases;
	size_t count;
	struct gm_alloc *const *outer;
	size_t outer_count;
	bool nested, offers;
	size_t failed;
};

/**
 * gm_lease_acquire() - map them all or none. Several calls may name one lease at once, and it may
 * be released meanwhile. @op->priority becomes the priority of the leases.
 *
 * Return: 0; -ENOSPC, at once if they could never fit; -EDEADLK; -ESTALE; -EDQUOT; -EINTR;
 * -ESHUTDOWN; -EIO or -ENOMEM. @op->refusal explains -ENOSPC, -EDEADLK and -EDQUOT.
 */
int gm_lease_acquire(struct gm_op *op, struct gm_lease_request *request);

/**
 * gm_lease_take() - map a lease that was offered, without waiting. That counts as a
 * gm_lease_acquire() of its own, whatever becomes of the one that made the offer.
 *
 * Return: 0, or -EAGAIN if no offer stands.
 */
int gm_lease_take(struct gm_lease *lease);

/**
 * gm_lease_release() - the client has unmapped it, recalled or not.
 * @serial: the low bits of the client's count
 * @version: if not NULL, receives the version of the contents afterwards
 *
 * Return: 0, -EBADF if it is not mapped, or with no change -EAGAIN if @serial is not the lease's.
 */
int gm_lease_release(struct gm_lease *lease, uint32_t serial, uint64_t *version);

/** gm_lease_acknowledge() - the client has seen the recall. Without one, this does nothing. */
void gm_lease_acknowledge(struct gm_lease *lease);

/**
 * gm_lease_revoke() - recall it for good, and return. Requests for it fail with -ESTALE, waiting
 * ones too. It drops its reference to the allocation as soon as it is not mapped.
 */
void gm_lease_revoke(struct gm_lease *lease);

/**
 * gm_lease_expel() - recall it and return. Its file is swapped out once nobody has it mapped, and
 * from now on its client ranks below every other.
 */
void gm_lease_expel(struct gm_lease *lease);

enum gm_lease_state {
	GM_LEASE_UNMAPPED, /* its file may still be resident */
	GM_LEASE_WAITING, /* not mapped, and asked for */
	GM_LEASE_IDLE,
	GM_LEASE_IN_USE, /* now, or within GM_LEASE_IDLE_MS */
};

/**
 * struct gm_lease_stat - one lease.
 * @span: the most that it can ever map
 * @extents: while it is mapped, how many there are to export
 * @idle_ms: since its last use
 * @recalled_ms: since the recall, if @recalled
 */
struct gm_lease_stat {
	enum gm_lease_state state;
	uint64_t serial, span, idle_ms, recalled_ms;
	uint32_t extents;
	int priority;
	bool mapped, recalled, acknowledged, overdue, revoked, paused;
};

void gm_lease_stat(struct gm_lease *lease, struct gm_lease_stat *stat);

/* Leased allocations */

/** gm_alloc_set_priority() - change the priority of its leases, if it has any. */
void gm_alloc_set_priority(struct gm_alloc *alloc, int priority);

/**
 * gm_alloc_move_start() - as gm_alloc_set_start(), but stored bytes move, all or nothing, and the
 * generation stays. They move through staging, so it needs no room on the device.
 *
 * Return: 0, -EINVAL, -EBUSY while it is held or leased, -ENOSPC if staging is short, -EDQUOT,
 * -ESTALE, -EINTR, -EIO or -ENOMEM.
 */
int gm_alloc_move_start(struct gm_op *op, struct gm_alloc *alloc, uint32_t start);

#endif
