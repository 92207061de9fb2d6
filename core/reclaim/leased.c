// SPDX-License-Identifier: Apache-2.0
/*
 * The state of leases: mapped, used, recalled and overdue.
 *
 * Clients count their own uses, and we sample the counts: on each tick of the idle thread, and
 * before each decision. All that we take from a sample is that the lease was used since the one
 * before. A client that lies therefore gains no more than one that really is busy.
 */
#include "core/reclaim/leased.h"

static int leased_compare(const struct gm_leased *a, const struct gm_leased *b)
{
	return (a->alloc->handle > b->alloc->handle) - (a->alloc->handle < b->alloc->handle);
}

/* NOLINTNEXTLINE */
RB_GENERATE_INTERNAL(gm_leased_tree, gm_leased, node, leased_compare,
		     __attribute__((unused)) static)

/* Return NULL if it has no leases. */
struct gm_leased *gm_leased_find(const struct gm_alloc *alloc)
{
	struct gm_leased key = { .alloc = (struct gm_alloc *)alloc };

	gm_assert_locked(alloc->device->core);
	return alloc->leased ? RB_FIND(gm_leased_tree, &alloc->device->leased, &key) : NULL;
}

struct gm_leased *gm_leased_next(struct gm_device *device, struct gm_leased *file)
{
	return file ? RB_NEXT(gm_leased_tree, NULL, file) : RB_MIN(gm_leased_tree, &device->leased);
}

/* Find or make it, and keep it until gm_leased_put(). Return NULL if there is no memory. */
struct gm_leased *gm_leased_get(struct gm_alloc *alloc)
{
	struct gm_leased *file = gm_leased_find(alloc);

	if (!file) {
		file = calloc(1, sizeof(*file));
		if (!file)
			return NULL;
		file->alloc = alloc;
		alloc->refs++;
		alloc->leased = true;
		RB_INSERT(gm_leased_tree, &alloc->device->leased, file);
		alloc->device->leased_files++;
	}
	file->users++;
	return file;
}

void gm_leased_put(struct gm_leased *file)
{
	struct gm_alloc *alloc = file->alloc;

	if (--file->users || !LIST_EMPTY(&file->leases))
		return;
	RB_REMOVE(gm_leased_tree, &alloc->device->leased, file);
	alloc->device->leased_files--;
	alloc->leased = false;
	free(file);
	gm_alloc_unref(alloc);
}

/* Tell the allocation whether it is mapped. Being unmapped is not a use, so it keeps its rank. */
void gm_leased_update(struct gm_leased *file)
{
	struct gm_alloc *alloc = file->alloc;
	struct gm_device *device = alloc->device;
	bool mapped = file->mapped || file->preparing;
	struct gm_piece *piece;

	if (mapped == alloc->mapped)
		return;
	gm_pieces_begin(alloc);
	alloc->mapped = mapped;
	gm_for_each_piece(piece, alloc) {
		uint64_t touched_at = piece->touched_at;

		gm_piece_end(piece);
		if (mapped)
			gm_victim_renew(piece);
		else
			gm_victim_backdate(piece, touched_at);
	}
	if (mapped)
		return;
	device->unmapped_bytes += gm_alloc_granted(alloc);
	if (file->expelled)
		pthread_cond_broadcast(&device->core->tick);
	pthread_cond_broadcast(&device->core->room);
	pthread_cond_broadcast(&device->core->changed);
}

/* Recalls */

void gm_lease_recall(struct gm_lease *lease)
{
	struct gm_lessee *lessee = lease->lessee;
	struct gm_alloc *alloc;

	if (!lease->mapped || lease->recalled_ns)
		return;
	alloc = lease->file->alloc;
	lease->recalled_ns = gm_now_ns();
	lease->file->recalled++;
	alloc->device->totals.recalls++;
	gm_alloc_notify_by(alloc, GM_EVENT_RECALL, alloc->size, lessee->pid);
	lessee->ops->recall(lease->cookie, lease->serial, (uint32_t)lessee->core->config.recall_ms);
}

void gm_leased_recall(struct gm_leased *file)
{
	struct gm_lease *lease;

	LIST_FOREACH(lease, &file->leases, of_file)
		gm_lease_recall(lease);
}

static void check_overdue(struct gm_lease *lease, uint64_t now_ns)
{
	struct gm_alloc *alloc = lease->file->alloc;
	struct gm_core *core = alloc->device->core;

	if (!lease->recalled_ns || lease->overdue ||
	    now_ns - lease->recalled_ns < core->config.recall_ms * GM_NS_PER_MS)
		return;
	lease->overdue = true;
	lease->file->overdue++;
	lease->lessee->overdue++;
	lease->charged = !gm_account_add_overdue(alloc, lease->lessee->uid);
	alloc->device->totals.overdue_recalls++;
	gm_alloc_notify_by(alloc, GM_EVENT_OVERDUE, alloc->size, lease->lessee->pid);
	pthread_cond_broadcast(&core->changed);
}

/*
 * A waiter that needs two slow clients' memory would starve if each came back as soon as it had
 * left. So one that answers late is held back for a while, twice as long each time.
 */
static void note_late(struct gm_lessee *lessee, uint64_t took_ms)
{
	uint64_t now = gm_now_ms();
	struct gm_claim *claim;

	if (now < lessee->late_until)
		return;
	TAILQ_FOREACH(claim, &lessee->core->queue, wait.link) {
		if (!claim->wait.recall.stalled)
			continue;
		claim->wait.late_ms = MAX(2 * claim->wait.late_ms, took_ms);
		lessee->late_until = MAX(lessee->late_until, now + claim->wait.late_ms);
	}
}

static void end_recall(struct gm_lease *lease)
{
	struct gm_leased *file = lease->file;

	gm_latency_record(file->alloc->device, GM_LATENCY_RECALL, lease->recalled_ns);
	if (lease->overdue)
		note_late(lease->lessee, (gm_now_ns() - lease->recalled_ns) / GM_NS_PER_MS);
	if (lease->charged)
		gm_account_drop_overdue(file->alloc, lease->lessee->uid);
	file->recalled--;
	file->overdue -= lease->overdue;
	lease->lessee->overdue -= lease->overdue;
	lease->recalled_ns = 0;
	lease->acknowledged = lease->overdue = lease->charged = false;
}

/* Uses */

static void sample(struct gm_lease *lease, uint64_t now_ns)
{
	struct gm_usage usage = { 0 };

	lease->lessee->ops->usage(lease->cookie, &usage);
	if (usage.uses || usage.ended != lease->ended) {
		/* The client's clock may be that of another time namespace. */
		lease->used_ns =
			usage.uses ? now_ns : MIN(MAX(usage.last_ns, lease->sampled_ns), now_ns);
		lease->untold = true;
	}
	lease->in_use = usage.uses;
	lease->ended = usage.ended;
	lease->sampled_ns = now_ns;
}

/* Read the client's figures for a mapped lease. */
void gm_lease_sample(struct gm_lease *lease)
{
	sample(lease, gm_now_ns());
}

enum gm_lease_state gm_lease_state(const struct gm_lease *lease)
{
	if (!lease->mapped)
		return lease->requests ? GM_LEASE_WAITING : GM_LEASE_UNMAPPED;
	if (lease->in_use || gm_now_ns() - lease->used_ns < GM_LEASE_IDLE_MS * GM_NS_PER_MS)
		return GM_LEASE_IN_USE;
	return GM_LEASE_IDLE;
}

/* Mapping it, even again, counts as a use. The caller sees to the writers. */
void gm_lease_set_mapped(struct gm_lease *lease, bool mapped)
{
	struct gm_leased *file = lease->file;
	uint64_t now_ns = gm_now_ns();

	sample(lease, now_ns);
	if (lease->untold && !mapped)
		gm_policy_use(&file->alloc, 1, false);
	lease->untold = false;
	if (mapped)
		lease->used_ns = now_ns;
	else if (lease->recalled_ns)
		end_recall(lease);
	file->mapped += (unsigned int)(mapped - lease->mapped);
	lease->mapped = mapped;
	lease->in_use &= mapped;
	file->alloc->touched = gm_now_ms();
	gm_leased_update(file);
}

struct use {
	uint64_t ns;
	struct gm_alloc *alloc;
};

static int by_time(const void *left, const void *right)
{
	const struct use *a = left, *b = right;

	return (a->ns > b->ns) - (a->ns < b->ns);
}

/* Files that were last used at the same moment were used as one set. */
static void tell_policy(struct use *uses, size_t count)
{
	struct gm_alloc **set = count ? calloc(count, sizeof(struct gm_alloc *)) : NULL;
	size_t size = 0;

	if (!set)
		return;
	qsort(uses, count, sizeof(*uses), by_time);
	for (size_t i = 0; i < count; i++) {
		set[size++] = uses[i].alloc;
		if (i + 1 == count || uses[i + 1].ns != uses[i].ns) {
			gm_policy_use(set, size, false);
			size = 0;
		}
	}
	free(set);
}

/* Bring every mapped lease on the device up to date. */
void gm_leases_refresh(struct gm_device *device)
{
	struct use *uses =
		device->leased_files ? calloc(device->leased_files, sizeof(*uses)) : NULL;
	uint64_t now_ns = gm_now_ns();
	struct gm_leased *file;
	struct gm_lease *lease;
	size_t count = 0;

	gm_for_each_leased(file, device)
	{
		uint64_t used_ns = 0;

		gm_for_each_mapped(lease, file)
		{
			sample(lease, now_ns);
			check_overdue(lease, now_ns);
			if (lease->untold)
				used_ns = MAX(used_ns, lease->used_ns);
			lease->untold = false;
		}
		if (used_ns)
			file->alloc->touched = gm_now_ms();
		if (used_ns && uses)
			uses[count++] = (struct use){ used_ns, file->alloc };
	}
	if (uses)
		tell_policy(uses, count);
	free(uses);
}

int64_t gm_device_overdue_bytes(struct gm_device *device)
{
	struct gm_leased *file;
	int64_t bytes = 0;

	gm_for_each_leased(file, device) if (file->overdue && gm_leased_recallable(file)) bytes +=
		gm_alloc_granted(file->alloc);
	return bytes;
}

/* Name in @op's refusal the lease that is most in the way: of @only, or with NULL of any file. */
void gm_leases_blame(struct gm_op *op, struct gm_device *device, const struct gm_alloc *only)
{
	struct gm_refusal *refusal = &op->refusal;
	struct gm_leased *file;
	struct gm_lease *lease;
	int64_t worst = 0;

	gm_for_each_leased(file, device)
	{
		if (!gm_leased_recallable(file) || (only && file->alloc != only))
			continue;
		gm_for_each_mapped(lease, file)
		{
			int64_t weight = gm_alloc_granted(file->alloc) +
					 (lease->overdue ? (int64_t)GM_BYTES_MAX : 0);

			if (weight <= worst || (lease->requests && !lease->overdue))
				continue;
			worst = weight;
			refusal->lease.handle = file->alloc->handle;
			refusal->lease.pid = lease->lessee->pid;
			refusal->lease.overdue = lease->overdue;
			refusal->lease.acknowledged = lease->acknowledged;
			refusal->lease.recalled_ms =
				lease->overdue ? (gm_now_ns() - lease->recalled_ns) / GM_NS_PER_MS :
						 0;
		}
	}
}
