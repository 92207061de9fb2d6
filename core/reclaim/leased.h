/* SPDX-License-Identifier: Apache-2.0 */
/* The objects behind core/lease.h, and how room is taken from them. */
#ifndef GM_CORE_RECLAIM_LEASED_H
#define GM_CORE_RECLAIM_LEASED_H

#include "core/lease.h"
#include "core/reclaim/reclaim.h"

struct gm_lessee {
	struct gm_core *core;
	const struct gm_lessee_ops *ops;
	LIST_HEAD(, gm_lease) leases;
	uid_t uid;
	pid_t pid;
	unsigned int overdue; /* of its leases */
	uint64_t late_until; /* it answered late, so until then even stalled waiters hold it back */
	uint64_t changes; /* rises when its waiting requests have to look again */
	bool paused, demoted;
};

struct gm_lease {
	struct gm_lessee *lessee;
	struct gm_leased *file; /* NULL once it is revoked and not mapped */
	LIST_ENTRY(gm_lease) of_lessee, of_file;
	void *cookie;
	uint64_t serial;
	uint64_t recalled_ns; /* 0 unless a recall stands */
	uint64_t ended, sampled_ns, used_ns; /* the client's count, when we read it, its last use */
	unsigned int requests; /* that ask for it now */
	int priority;
	bool writable, mapped, in_use, acknowledged, overdue, revoked;
	bool untold; /* the policy is yet to hear of its last use */
	bool charged; /* it is overdue, and counts against GM_USER_HOLD */
};

/** struct gm_leased - an allocation that has leases. It has one reference to the allocation. */
struct gm_leased {
	RB_ENTRY(gm_leased) node;
	struct gm_alloc *alloc;
	LIST_HEAD(, gm_lease) leases;
	unsigned int mapped, recalled, overdue; /* of @leases */
	unsigned int users; /* requests that keep this object, even with no lease */
	unsigned int bars; /* evictions under way, which keep it from being mapped anew */
	uint64_t turn_from; /* when its turn began */
	uint64_t turn_arrival; /* of the request that began it. Earlier ones owe it no turn. */
	uint64_t mark; /* from gm_core.marks, for a walk that has to recognize it */
	struct gm_lease *offered; /* may be mapped ahead of the request that is preparing it */
	bool preparing; /* a request is about to map it */
	bool taken; /* it was mapped ahead of that request */
	bool expelled; /* it is to be swapped out as soon as it is not mapped */
};

#define gm_for_each_leased(file, device) \
	for ((file) = gm_leased_next(device, NULL); (file); (file) = gm_leased_next(device, file))

#define gm_for_each_mapped(lease, file)               \
	LIST_FOREACH(lease, &(file)->leases, of_file) \
		if ((lease)->mapped)

/* Whether only leases keep it on the device, so that a recall can free its memory. */
static inline bool gm_leased_recallable(const struct gm_leased *file)
{
	return file->mapped && !gm_alloc_firm(file->alloc);
}

static inline int gm_claim_priority(const struct gm_claim *claim)
{
	return claim->lessee && claim->lessee->demoted ? INT32_MIN : claim->op->priority;
}

/* leased.c */
struct gm_leased *gm_leased_find(const struct gm_alloc *alloc);
struct gm_leased *gm_leased_next(struct gm_device *device, struct gm_leased *file);
struct gm_leased *gm_leased_get(struct gm_alloc *alloc);
void gm_leased_put(struct gm_leased *file);
void gm_leased_update(struct gm_leased *file);
void gm_leased_recall(struct gm_leased *file);
void gm_lease_recall(struct gm_lease *lease);
void gm_lease_set_mapped(struct gm_lease *lease, bool mapped);
void gm_lease_sample(struct gm_lease *lease);
enum gm_lease_state gm_lease_state(const struct gm_lease *lease);
int64_t gm_device_overdue_bytes(struct gm_device *device);
void gm_leases_refresh(struct gm_device *device);
void gm_leases_blame(struct gm_op *op, struct gm_device *device, const struct gm_alloc *only);

/* candidates.c */

/* The first is taken first. */
enum gm_rung {
	GM_RUNG_IDLE, /* among the files that nobody holds, in the policy's order */
	GM_RUNG_RESERVE, /* idle, but after those, since the request has made its choice before */
	GM_RUNG_RECALLED, /* in use, and on its way out anyway */
	GM_RUNG_TURN, /* in use: by priority, and then by when its turn ends */
	GM_RUNG_OUTER, /* its client waits for room inside a use of it */
	GM_RUNG_DOUBTFUL, /* its client has left another recall unanswered */
	GM_RUNG_SUPERIOR, /* in use at a higher priority, so it may never come free */
};

struct gm_candidate {
	struct gm_leased *file;
	enum gm_rung rung;
	int priority;
	int64_t rank, bytes;
	uint64_t idle_at, ready_at; /* when it will be idle, and when it may be recalled */
	uint64_t overdue_at; /* if it has been recalled */
	bool doubtful;
};

/** struct gm_recall_plan - the leased files that a dry run may take, in order. */
struct gm_recall_plan {
	struct gm_candidate *candidates;
	size_t count, taken; /* the first @taken are chosen */
	uint32_t next_piece; /* of the last of those */
};

/** enum gm_urge - which leases a claim may recall. */
enum gm_urge {
	GM_URGE_SPILL, /* only idle ones, since staging will do otherwise */
	GM_URGE_NEED, /* those that priorities and turns allow */
	GM_URGE_SHED, /* any: the device is over its cap */
};

int gm_recall_plan_begin(struct gm_recall_plan *plan, const struct gm_claim *claim,
			 enum gm_urge urge);
const struct gm_piece *gm_recall_plan_next(struct gm_recall_plan *plan, struct gm_victims *victims);
const struct gm_piece *gm_recall_plan_rest(struct gm_recall_plan *plan);

/* recall.c */
typedef bool gm_fits_fn(struct gm_dry_run *dry_run, const void *need);

int gm_recall_for(struct gm_claim *claim, enum gm_urge urge, gm_fits_fn *fits, const void *need);

/* nested.c */
bool gm_claim_deadlocked(struct gm_claim *claim);

/* expel.c */
int gm_recall_all(struct gm_op *op, struct gm_device *device, struct gm_leased *only);
int gm_recall_for_restart(struct gm_op *op, struct gm_device *device);

#endif
