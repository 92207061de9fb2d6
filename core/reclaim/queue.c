// SPDX-License-Identifier: Apache-2.0
/*
 * The queue of requests that wait for room.
 *
 * There is one for all devices, in order of priority and then of arrival, so that requests for
 * several devices cannot block each other. A waiter holds no gate and no memory. Instead it
 * reserves: a later request that would use up room that the waiter needs is held back, and joins
 * the queue behind it. A request that cannot wait, or no longer can, is never held back.
 *
 * Reserving only helps if the holds in the waiter's way end. If they have not after recall_ms, the
 * waiter pauses, which lets others pass, and each pause is twice as long as the one before.
 *
 * A waiter that counts on leases need not pause, since turns end; and what it will not need of
 * their memory is there for later requests. One that is stalled by an overdue lease reserves
 * nothing.
 *
 * One sleeping waiter, the dispatcher, listens for gm_core.room and wakes only those for whom
 * something has improved. A failed attempt improves nothing, so waiters do not wake each other.
 */
#include "core/reclaim/leased.h"

#define POLL_MS 100 /* to notice room that nobody announces, such as on the swap_dir's disk */
#define REST_FIRST_MS 500
#define REST_MOST_MS 8000

/** struct room - bytes of the two kinds that eviction cannot make more of. */
struct room {
	int64_t firm; /* on the device, safe from eviction */
	int64_t total; /* on the device and in staging together; a swap changes nothing here */
	int64_t recallable; /* of what is reserved: the most that a waiter expects from leases */
};

static struct room room_on(const struct gm_device *device)
{
	int64_t cap = gm_round_down(gm_device_cap(device), device->granule);

	return (struct room){ .firm = cap - device->tally.pinned,
			      .total = cap - device->tally.used + gm_staging_room(device->core) };
}

/* A number that rises when room comes free, and that no failed attempt raises. */
static int64_t prospects(const struct gm_device *device)
{
	struct room room = room_on(device);

	return room.firm + room.total;
}

/* What the claim needs, at least for the moment in which it is served. */
static struct room demand_on(const struct gm_claim *claim, const struct gm_device *device)
{
	int64_t growth = device == claim->device ? claim->wait.growth : 0;
	struct room demand = { .firm = growth, .total = growth };

	for (size_t i = 0; i < claim->count && !claim->wait.growth; i++) {
		const struct gm_alloc *alloc = claim->set[i];

		if (alloc->device == device && !gm_alloc_pinned(alloc))
			demand.firm += gm_alloc_granted(alloc);
	}
	return demand;
}

static bool precedes(const struct gm_claim *a, const struct gm_claim *b)
{
	if (gm_claim_priority(a) != gm_claim_priority(b))
		return gm_claim_priority(a) > gm_claim_priority(b);
	return a->op->arrival < b->op->arrival;
}

/* What leases have given up on the waiter's device since its last attempt. */
static int64_t unmapped_since(const struct gm_claim *waiter)
{
	return waiter->device->unmapped_bytes - waiter->wait.recall.unmapped_bytes;
}

static bool reserves(const struct gm_claim *waiter, bool against_late)
{
	const struct gm_waiter *wait = &waiter->wait;

	if (waiter->lessee && waiter->lessee->paused)
		return false;
	if (wait->recall.stalled)
		return against_late || unmapped_since(waiter);
	return !wait->paused;
}

/* Add to @reserved what a waiter keeps from later requests on @device. */
static void reserve(struct room *reserved, const struct gm_claim *waiter,
		    const struct gm_device *device, bool against_late)
{
	struct room demand;

	if (!reserves(waiter, against_late) ||
	    (waiter->wait.placed && waiter->wait.placed >= device))
		return;
	demand = demand_on(waiter, device);
	if (demand.firm > gm_device_cap(device))
		return;
	reserved->firm += demand.firm;
	reserved->total += demand.total;
	if (device == waiter->device)
		reserved->recallable = MAX(reserved->recallable,
					   waiter->wait.recall.counted - unmapped_since(waiter));
}

/* What the waiters before @claim reserve on its device. */
static struct room reserved_before(const struct gm_claim *claim)
{
	bool late = claim->lessee && gm_now_ms() < claim->lessee->late_until;
	struct room reserved = { 0 };
	const struct gm_claim *other;

	TAILQ_FOREACH(other, &claim->device->core->queue, wait.link) {
		if (!precedes(other, claim))
			break;
		reserve(&reserved, other, claim->device, late);
	}
	return reserved;
}

/*
 * Whether a firm hold would prolong others' holds, which might else end. Overlapping ones would
 * starve a waiter. Add to @bytes what it would put out of a recall's reach.
 */
static bool prolongs(const struct gm_claim *claim, int64_t *bytes)
{
	bool any = false;

	for (size_t i = 0; i < claim->count && !claim->wait.growth && !claim->lessee; i++) {
		const struct gm_alloc *alloc = claim->set[i];

		if (alloc->device != claim->device || !gm_alloc_pinned(alloc) || alloc->pin)
			continue;
		any |= alloc->count > 0;
		*bytes += gm_alloc_firm(alloc) ? 0 : gm_alloc_granted(alloc);
	}
	return any;
}

/* Whether granting @claim would leave less than is @reserved. */
static bool must_yield(const struct gm_claim *claim, struct room reserved)
{
	const struct gm_device *device = claim->device;
	struct room own = demand_on(claim, device), room = room_on(device);
	/* With no swap, nothing could be evicted anyway, so a hold takes nothing away. */
	bool holds = claim->wait.holds && gm_staging_limit(device->core) &&
		     (prolongs(claim, &own.firm) || own.firm);

	if (claim->nested)
		return false;
	return (holds && reserved.firm &&
		own.firm + reserved.firm > room.firm + reserved.recallable) ||
	       (own.total && reserved.total && own.total + reserved.total > room.total);
}

static uint64_t allowed_ms(const struct gm_claim *claim)
{
	const struct gm_op *op = claim->op;

	return MIN(op->own_wait ? op->wait_ms : claim->device->core->config.wait_ms,
		   UINT64_MAX / 2);
}

bool gm_queue_may_wait(const struct gm_claim *claim)
{
	if (claim->hopeless || claim->optional || claim->op->cannot_wait)
		return false;
	return claim->wait.deadline ? gm_now_ms() < claim->wait.deadline : allowed_ms(claim) > 0;
}

/* Even a request whose time is up waits for idle leases to answer, though not again and again. */
static uint64_t wait_until(const struct gm_claim *claim)
{
	const struct gm_waiter *wait = &claim->wait;
	uint64_t most = wait->deadline + 3 * claim->device->core->config.recall_ms + REST_FIRST_MS;

	if (claim->hopeless || claim->optional || claim->op->cannot_wait)
		return 0;
	return MAX(wait->deadline, wait->recall.brief ? MIN(wait->recall.look_at, most) : 0);
}

int gm_queue_admit(struct gm_claim *claim, uint64_t growth, bool holds)
{
	struct gm_waiter *wait = &claim->wait;
	struct gm_core *core = claim->device->core;

	gm_assert_locked(core);
	wait->growth = (int64_t)growth;
	wait->holds = holds;
	if (wait->placed == claim->device)
		wait->placed = NULL;
	wait->held_back = !TAILQ_EMPTY(&core->queue) && !core->stopping &&
			  gm_queue_may_wait(claim) && must_yield(claim, reserved_before(claim));
	return wait->held_back ? -ENOSPC : 0;
}

void gm_queue_placed(struct gm_claim *claim)
{
	claim->wait.placed = claim->device;
	if (claim->wait.counted_by)
		pthread_cond_broadcast(&claim->device->core->room);
}

static void count_waiter(struct gm_waiter *wait, struct gm_device *device)
{
	if (wait->counted_by)
		wait->counted_by->totals.waiters--;
	if (device)
		device->totals.waiters++;
	wait->counted_by = device;
}

static void insert(struct gm_claim *claim)
{
	struct gm_core *core = claim->device->core;
	struct gm_claim *before = TAILQ_LAST(&core->queue, gm_queue);

	while (before && precedes(claim, before))
		before = TAILQ_PREV(before, gm_queue, wait.link);
	if (before)
		TAILQ_INSERT_AFTER(&core->queue, before, claim, wait.link);
	else
		TAILQ_INSERT_HEAD(&core->queue, claim, wait.link);
}

static void enqueue(struct gm_claim *claim)
{
	struct gm_core *core = claim->device->core;

	insert(claim);
	pthread_cond_init(&claim->wait.wake, NULL);
	claim->wait.began_ns = gm_now_ns();
	claim->wait.switch_at = gm_now_ms() + core->config.recall_ms;
	claim->wait.pause_ms = core->config.recall_ms;
}

void gm_queue_reorder(struct gm_core *core, const struct gm_lessee *lessee)
{
	struct gm_claim *claim, *earlier;

	/* From the back, so that each is inserted among waiters that are in order. */
	for (claim = TAILQ_LAST(&core->queue, gm_queue); claim; claim = earlier) {
		earlier = TAILQ_PREV(claim, gm_queue, wait.link);
		if (claim->lessee == lessee) {
			TAILQ_REMOVE(&core->queue, claim, wait.link);
			insert(claim);
		}
	}
	pthread_cond_broadcast(&core->room);
}

void gm_queue_nudge(struct gm_core *core)
{
	struct gm_claim *claim;

	TAILQ_FOREACH(claim, &core->queue, wait.link)
		claim->wait.polled |= claim->device->leased_files > 0;
	pthread_cond_broadcast(&core->room);
}

void gm_queue_leave(struct gm_claim *claim, bool served)
{
	struct gm_core *core = claim->device->core;
	struct gm_claim *later = claim;

	if (!claim->wait.counted_by)
		return;
	/* The queue is moving, so those behind have no reason yet to pause. */
	while (served && (later = TAILQ_NEXT(later, wait.link)))
		if (!later->wait.paused && later->device == claim->device)
			later->wait.switch_at = gm_now_ms() + core->config.recall_ms;
	TAILQ_REMOVE(&core->queue, claim, wait.link);
	gm_latency_record(claim->wait.counted_by, GM_LATENCY_WAIT, claim->wait.began_ns);
	count_waiter(&claim->wait, NULL);
	pthread_cond_destroy(&claim->wait.wake);
	pthread_cond_broadcast(&core->room);
}

static void pause_or_resume(struct gm_core *core, struct gm_waiter *wait, uint64_t now)
{
	wait->paused = !wait->paused && !wait->recall.counted && !wait->recall.stalled;
	if (wait->paused)
		wait->pause_ms *= 2;
	wait->switch_at = now + (wait->paused ? wait->pause_ms : core->config.recall_ms);
	pthread_cond_broadcast(&core->room);
}

static bool has_improved(const struct gm_claim *claim)
{
	const struct gm_recall_wait *recall = &claim->wait.recall;

	if (recall->look_at && gm_now_ms() >= recall->look_at)
		return true;
	/* Hundreds of files may be released one by one, and only the last matters. */
	if (recall->awaiting && !recall->stalled)
		return unmapped_since(claim) >= MAX(recall->counted, 1);
	return prospects(claim->device) > claim->wait.prospects ||
	       (recall->stalled && unmapped_since(claim));
}

/* Whether the waiter's sleep should end. */
static bool is_ready(const struct gm_claim *claim, struct room reserved)
{
	const struct gm_device *device = claim->device;
	const struct gm_waiter *wait = &claim->wait;

	if (claim->op->cancelled || device->core->stopping || device->lost)
		return true;
	if (claim->lessee && claim->lessee->changes != wait->lessee_changes)
		return true;
	return (wait->polled || wait->held_back || has_improved(claim)) &&
	       (!gm_queue_may_wait(claim) || !must_yield(claim, reserved));
}

/*
 * Wake the sleepers that are ready, and return one that is not, or NULL. The nth of those who lack
 * room also tries again at every nth poll, so a long queue costs little more than a short one.
 */
static struct gm_claim *dispatch(struct gm_core *core, uint64_t now)
{
	struct room reserved[GM_MAX_DEVICES]; /* by the waiters so far */
	struct gm_claim *claim, *sleeper = NULL;
	bool poll = now >= core->poll_at;
	uint64_t nth = 0;

	memset(reserved, 0, core->config.device_count * sizeof(reserved[0]));
	if (poll) {
		core->poll_at = now + POLL_MS;
		core->polls++;
	}
	TAILQ_FOREACH(claim, &core->queue, wait.link) {
		if (poll && !claim->wait.held_back && now >= claim->wait.poll_from)
			claim->wait.polled |= core->polls % ++nth == 0;
		if (claim->wait.asleep && is_ready(claim, reserved[claim->device->index]))
			pthread_cond_signal(&claim->wait.wake);
		else if (claim->wait.asleep)
			sleeper = claim;
		for (size_t i = 0; i < claim->count; i++) {
			const struct gm_device *device = claim->set[i]->device;

			if (!i || device != claim->set[i - 1]->device)
				reserve(&reserved[device->index], claim, device, false);
		}
	}
	return sleeper;
}

static void sleep_until_ready(struct gm_claim *claim)
{
	struct gm_core *core = claim->device->core;
	struct gm_waiter *wait = &claim->wait;
	struct gm_claim *next;
	uint64_t now;

	while ((now = gm_now_ms()) < wait_until(claim)) {
		pthread_cond_t *cond = &wait->wake;
		uint64_t until = wait_until(claim);

		if (wait->recall.look_at > now)
			until = MIN(until, wait->recall.look_at);
		if (now >= wait->switch_at)
			pause_or_resume(core, wait, now);
		if (!core->dispatcher || core->dispatcher == claim) {
			core->dispatcher = claim;
			dispatch(core, now);
			cond = &core->room;
			until = MIN(until, core->poll_at);
		}
		if (is_ready(claim, reserved_before(claim)))
			break;
		wait->asleep = true;
		gm_wait_ms_unlocks(core, cond, MIN(until, wait->switch_at) - now);
		wait->asleep = false;
	}
	if (core->dispatcher && core->dispatcher != claim)
		return;
	/* Wake another sleeper to be the dispatcher. */
	core->dispatcher = NULL;
	next = dispatch(core, now);
	if (next)
		pthread_cond_signal(&next->wait.wake);
}

/* No dry run foresees a refusal by the driver, so each such attempt swaps data in and out again. */
static void rest_if_refused(struct gm_claim *claim)
{
	struct gm_waiter *wait = &claim->wait;
	uint64_t longer = MIN(MAX(2 * wait->rest_ms, REST_FIRST_MS), REST_MOST_MS);

	wait->rest_ms = claim->refused_by ? longer : 0;
	wait->poll_from = gm_now_ms() + wait->rest_ms;
}

int gm_queue_wait(struct gm_claim *claim)
{
	struct gm_core *core = claim->device->core;
	struct gm_waiter *wait = &claim->wait;
	struct gm_op *op = claim->op;

	wait->placed = NULL;
	wait->polled = false;
	wait->prospects = prospects(claim->device);
	rest_if_refused(claim);
	if (!wait->deadline)
		wait->deadline = gm_now_ms() + allowed_ms(claim);
	/* One that was only held back gets a last attempt, in which it takes what room there is. */
	if (gm_now_ms() >= wait_until(claim))
		return wait->held_back ? 0 : -ENOSPC;
	if (gm_op_park(op, core) && op->cannot_wait)
		return wait->held_back ? 0 : -ENOSPC;
	if (!wait->counted_by)
		enqueue(claim);
	count_waiter(wait, claim->device);
	wait->paused &= !wait->recall.counted;
	sleep_until_ready(claim);
	if (op->cancelled)
		return -EINTR;
	return core->stopping && !wait->held_back ? -ESHUTDOWN : 0;
}
