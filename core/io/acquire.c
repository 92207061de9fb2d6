// SPDX-License-Identifier: Apache-2.0
/*
 * Mapping leases. However many there are, they are one request in the queue, hold nothing while
 * they wait, and then share one turn.
 *
 * With hundreds of files, the driver's calls for each take half as long as the copies. Two things
 * hide them behind the copies: small files are swapped in between large ones, and each file is
 * offered to the client as it arrives, so that the client can map it meanwhile.
 */
#include "core/io/io.h"
#include "core/reclaim/leased.h"

/**
 * struct acquire - @set and @outer are by handle, each allocation once, and have none in common.
 * @order: NULL, or as in struct gm_claim
 */
struct acquire {
	struct gm_lease_request *request;
	struct gm_alloc **set, **outer, **order;
	size_t count, outer_count;
};

static int check_revoked(struct gm_lease_request *request)
{
	for (request->failed = 0; request->failed < request->count; request->failed++)
		if (request->leases[request->failed]->revoked)
			return -ESTALE;
	request->failed = 0;
	return 0;
}

static int64_t bytes_on(struct gm_alloc *const *set, size_t count, const struct gm_device *device)
{
	int64_t bytes = 0;

	for (size_t i = 0; i < count; i++)
		bytes += set[i]->device == device ? gm_alloc_mapped_size(set[i]) : 0;
	return bytes;
}

/* Refuse what would not fit even on an empty device. */
static int check_size(struct gm_claim *claim, const struct acquire *acquire)
{
	for (size_t i = 0; i < acquire->count; i++) {
		struct gm_device *device = acquire->set[i]->device;
		int64_t bytes;

		if (i && device == acquire->set[i - 1]->device)
			continue;
		bytes = bytes_on(acquire->set, acquire->count, device) +
			bytes_on(acquire->outer, acquire->outer_count, device);
		if (bytes > device->limit) {
			claim->device = device;
			return gm_claim_refuse(claim, (uint64_t)bytes);
		}
	}
	return 0;
}

/* A file that is on its way out goes first, or overlapping uses would keep it mapped for ever. */
static bool is_leaving(const struct gm_claim *claim, const struct gm_leased *file)
{
	bool late = gm_now_ms() < claim->lessee->late_until && gm_queue_may_wait(claim);

	if (file->bars || file->alloc->device->bars || (file->expelled && !file->overdue))
		return true;
	return file->recalled && (!file->overdue || late);
}

static int check_free_to_map(struct gm_claim *claim)
{
	for (size_t i = 0; i < claim->count && !claim->nested; i++) {
		struct gm_alloc *alloc = claim->set[i];

		if (!claim->lessee->paused && !is_leaving(claim, gm_leased_find(alloc)))
			continue;
		claim->device = alloc->device;
		claim->asked = (uint64_t)bytes_on(claim->set, claim->count, alloc->device);
		claim->wait.growth = 0;
		claim->wait.recall = (struct gm_recall_wait){
			.unmapped_bytes = alloc->device->unmapped_bytes,
			.look_at = gm_now_ms() + GM_LEASE_IDLE_MS,
			.awaiting = true,
			.brief = !claim->lessee->paused,
		};
		return -ENOSPC;
	}
	return 0;
}

static int prepare(struct gm_op *op, struct gm_leased *file)
{
	int err = gm_alloc_trim(op, file->alloc);

	if (err)
		return err;
	/* It counts as mapped first, so that the pieces stay where they are while they are zeroed.
	 */
	file->preparing = true;
	gm_leased_update(file);
	return gm_alloc_expose(op, file->alloc);
}

/*
 * A file with a tail is left for later, since trimming it would take room from the claim. So is one
 * that cannot be prepared: the request tries again, and reports the error.
 */
static void offer(struct gm_claim *claim, struct gm_alloc *alloc)
{
	struct gm_leased *file = gm_leased_find(alloc);
	struct gm_lease *lease;

	if (file->mapped || !alloc->count || gm_piece_last(alloc)->has_tail ||
	    prepare(claim->op, file))
		return;
	LIST_FOREACH(lease, &file->leases, of_file)
		if (lease->lessee == claim->lessee && lease->requests)
			file->offered = lease;
	if (file->offered)
		claim->lessee->ops->offer(file->offered->cookie);
}

/* A file is marked as loading once its device's dry run has passed. The last needs no offer. */
static void offer_arrivals(struct gm_claim *claim)
{
	while (claim->offered + 1 < claim->count && claim->order[claim->offered]->loading &&
	       gm_alloc_resident(claim->order[claim->offered]))
		offer(claim, claim->order[claim->offered++]);
}

static int load(struct gm_claim *claim)
{
	int err = 0;

	for (size_t i = 0; i < claim->count && !err; i++) {
		claim->device = claim->set[i]->device;
		err = gm_alloc_leave_region(claim, claim->set[i]);
	}
	if (err)
		return err;
	claim->offered = 0;
	claim->progress = claim->order ? offer_arrivals : NULL;
	err = gm_set_load_all(claim, true);
	claim->progress = NULL;
	for (size_t i = 0; i < claim->offered; i++)
		gm_leased_find(claim->order[i])->offered = NULL;
	return err;
}

/*
 * The files of one request share a turn, so that a program that has lost a few of them cannot lose
 * the rest as soon as it is back. One that only adds a file while others wait gets no new turn.
 */
static void begin_turn(const struct gm_claim *claim)
{
	const struct gm_leased *newest = NULL;
	uint64_t from = gm_now_ms(), arrival = claim->op->arrival;
	bool comes_in = false;

	for (size_t i = 0; i < claim->count; i++) {
		const struct gm_leased *file = gm_leased_find(claim->set[i]);
		const bool was_in = file->mapped && !file->taken;

		comes_in |= !was_in;
		if (was_in && (!newest || file->turn_from > newest->turn_from))
			newest = file;
	}
	if (!comes_in)
		return;
	if (newest && !claim->wait.counted_by && !TAILQ_EMPTY(&claim->device->core->queue)) {
		from = newest->turn_from;
		arrival = newest->turn_arrival;
	}
	for (size_t i = 0; i < claim->count; i++) {
		struct gm_leased *file = gm_leased_find(claim->set[i]);

		file->turn_from = from;
		file->turn_arrival = arrival;
	}
}

static void map(struct gm_lease *lease)
{
	if (lease->writable && !lease->mapped)
		gm_alloc_count_writer(lease->file->alloc);
	lease->serial++;
	gm_lease_set_mapped(lease, true);
}

/* The request that made the offer has the file's gate, and is done with the file for now. */
int gm_lease_take(struct gm_lease *lease)
{
	struct gm_core *core = lease->lessee->core;
	bool stands;

	gm_lock(core);
	stands = !lease->revoked && !lease->lessee->paused && lease->file->offered == lease;
	if (stands) {
		lease->file->offered = NULL;
		lease->file->taken = true;
		map(lease);
	}
	gm_unlock(core);
	return stands ? 0 : -EAGAIN;
}

static void grant(const struct gm_claim *claim, const struct gm_lease_request *request)
{
	begin_turn(claim);
	for (size_t i = 0; i < request->count; i++) {
		struct gm_lease *lease = request->leases[i];

		lease->priority = claim->op->priority;
		map(lease);
		/* It was paused meanwhile, or this is a nested use. */
		lease->file->expelled |= claim->lessee->paused;
		if (claim->lessee->paused || (lease->file->recalled && !lease->file->overdue))
			gm_lease_recall(lease);
	}
}

static ssize_t try_acquire(struct gm_claim *claim, struct gm_alloc *first, const void *context)
{
	const struct acquire *acquire = context;
	struct gm_lease_request *request = acquire->request;
	int err;

	(void)first;
	claim->lessee = request->leases[0]->lessee;
	claim->outer = acquire->outer;
	claim->outer_count = acquire->outer_count;
	claim->nested = request->nested;
	claim->order = acquire->order;
	claim->wait.lessee_changes = claim->lessee->changes;
	for (size_t i = 0; i < claim->count; i++)
		if (!i || claim->set[i]->device != claim->set[i - 1]->device)
			gm_leases_refresh(claim->set[i]->device);
	err = check_revoked(request) ?: check_size(claim, acquire) ?: check_free_to_map(claim);
	if (err)
		return err;

	err = load(claim);
	for (size_t i = 0; i < claim->count && !err; i++)
		err = prepare(claim->op, gm_leased_find(claim->set[i]));
	if (!err)
		err = check_revoked(request);
	if (!err)
		grant(claim, request);
	for (size_t i = 0; i < claim->count; i++) {
		struct gm_leased *file = gm_leased_find(claim->set[i]);

		file->preparing = file->taken = false;
		gm_leased_update(file);
	}
	if (err)
		gm_set_unload(claim->op, claim->set, claim->count);
	if (err == -ENOSPC && claim->nested && gm_claim_deadlocked(claim)) {
		gm_op_refuse(claim->op, claim->device, GM_CAUSE_DEADLOCK, claim->asked);
		return -EDEADLK;
	}
	return err;
}

static int by_device_and_size(const void *left, const void *right)
{
	const struct gm_alloc *a = *(struct gm_alloc *const *)left;
	const struct gm_alloc *b = *(struct gm_alloc *const *)right;

	if (a->device != b->device)
		return a->device->index > b->device->index ? 1 : -1;
	if (a->size != b->size)
		return a->size > b->size ? 1 : -1;
	return (a->handle > b->handle) - (a->handle < b->handle);
}

/* Take from either end of the @sorted files, so that any stretch of @order has the mean size. */
static void mix(struct gm_alloc *const *sorted, size_t count, struct gm_alloc **order)
{
	size_t small = 0, large = count;
	int64_t mean = 0, ahead = 0;

	for (size_t i = 0; i < count; i++)
		mean += (int64_t)(sorted[i]->size / count);
	for (size_t i = 0; i < count; i++) {
		order[i] = ahead < 0 ? sorted[--large] : sorted[small++];
		ahead += (int64_t)order[i]->size - mean;
	}
}

/* @space has room for the set twice. */
static void choose_order(struct acquire *acquire, struct gm_alloc **space)
{
	struct gm_alloc **sorted = space + acquire->count;

	memcpy(sorted, acquire->set, acquire->count * sizeof(struct gm_alloc *));
	qsort(sorted, acquire->count, sizeof(struct gm_alloc *), by_device_and_size);
	for (size_t i = 0, end; i < acquire->count; i = end) {
		for (end = i + 1; end < acquire->count && sorted[end]->device == sorted[i]->device;)
			end++;
		mix(sorted + i, end - i, space + i);
	}
	acquire->order = space;
}

/* List the allocations, and keep them even if their leases are revoked. */
static void acquire_begin(struct acquire *acquire)
{
	const struct gm_lease_request *request = acquire->request;
	uint64_t mark = ++request->leases[0]->lessee->core->marks;

	for (size_t i = 0; i < request->count; i++) {
		request->leases[i]->requests++;
		acquire->set[i] = request->leases[i]->file->alloc;
	}
	acquire->count = gm_set_sort(acquire->set, request->count);
	for (size_t i = 0; i < acquire->count; i++)
		gm_leased_get(acquire->set[i])->mark = mark;
	acquire->outer = acquire->set + request->count;
	for (size_t i = 0; i < request->outer_count; i++) {
		const struct gm_leased *file = gm_leased_find(request->outer[i]);

		if (!file || file->mark != mark)
			acquire->outer[acquire->outer_count++] = request->outer[i];
	}
	acquire->outer_count = gm_set_sort(acquire->outer, acquire->outer_count);
}

static void acquire_end(const struct acquire *acquire)
{
	for (size_t i = 0; i < acquire->request->count; i++)
		acquire->request->leases[i]->requests--;
	for (size_t i = 0; i < acquire->count; i++)
		gm_leased_put(gm_leased_find(acquire->set[i]));
}

int gm_lease_acquire(struct gm_op *op, struct gm_lease_request *request)
{
	struct acquire acquire = { .request = request };
	struct gm_core *core;
	int err;

	if (!request->count)
		return 0;
	acquire.set = calloc(3 * request->count + request->outer_count, sizeof(struct gm_alloc *));
	if (!acquire.set)
		return -ENOMEM;
	core = request->leases[0]->lessee->core;
	gm_lock(core);
	err = check_revoked(request);
	if (!err) {
		acquire_begin(&acquire);
		if (request->offers)
			choose_order(&acquire, acquire.outer + request->outer_count);
		err = (int)gm_claim_run(op, acquire.set, acquire.count, try_acquire, &acquire);
		acquire_end(&acquire);
	}
	gm_unlock(core);
	free(acquire.set);
	return err;
}
