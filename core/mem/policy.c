// SPDX-License-Identifier: Apache-2.0
/*
 * The adaptive policy: which of the orders in victim.c a device follows.
 *
 * A use is a request that brings a whole file onto the device. Reads and writes are not uses, since
 * they never swap anything in: they only make a piece recent. Time on a device is the amount of
 * data used on it, and each file remembers its gap: the mean time between its latest uses.
 *
 * No one order is safe, so each use is also played through a simulated device for every order. The
 * real device follows the order that has lately swapped in least, and LRU when none beats it.
 *
 * Changing orders has a cost that those simulations do not show, because the device then holds what
 * the previous order kept. One more simulation therefore changes orders as the device does. Once it
 * has swapped in more than LRU's by over ALLOWANCE, the other orders lose their lead, and must make
 * up for that debt several times over to regain it.
 *
 * The simulations see every large file, and an even sample of the small ones, each of which stands
 * for the files that were passed over. Their cost therefore does not grow with the number of files.
 */
#include "core/mem/mem.h"

#define USES_AVERAGED 7 /* the newest gap counts as one in at most this many */
#define STRIDES 251 /* samples in a device of small files; a prime, so no pattern keeps step */
#define MEMORY_ROOMS 16 /* an order's cost fades while this many times the room is at stake */
#define ALLOWANCE 0.05
#define DEBT_WEIGHT 4
#define FOLLOWER GM_ORDERS /* the simulation that changes orders */

static int64_t footprint(const struct gm_alloc *alloc)
{
	const struct gm_piece *last = gm_piece_last(alloc);

	return (int64_t)(last->offset + last->granted);
}

/* A file of this size is always in the sample, and one of a tenth the size one time in ten. */
static int64_t stride(const struct gm_device *device)
{
	return MAX(device->limit / STRIDES, GM_RANGE_ALIGN);
}

static int64_t unpinned_room(const struct gm_device *device)
{
	return MAX(gm_device_cap(device) - gm_device_firm_bytes(device), 0);
}

static uint64_t bytes_to_time(const struct gm_device *device, int64_t bytes)
{
	double limits = bytes < device->limit ? (double)bytes / (double)device->limit : 1;

	return (uint64_t)(limits * (double)GM_TIME_OF_LIMIT);
}

/* The simulations */

static bool in_sample(const struct gm_alloc *alloc)
{
	return alloc->first.sampled || footprint(alloc) >= stride(alloc->device);
}

/* Small files count a little extra, so that a set of them that just overflows never seems to fit.
 */
static int64_t sample_weight(const struct gm_alloc *alloc)
{
	int64_t bytes = footprint(alloc), least = stride(alloc->device);

	return bytes >= least ? bytes : least + least / 64;
}

static struct gm_sample *sample_find(struct gm_policy_state *policy, const struct gm_alloc *alloc)
{
	for (unsigned int i = 0; i < policy->count; i++)
		if (policy->samples[i].alloc == alloc)
			return &policy->samples[i];
	return NULL;
}

static void sample_remove(struct gm_policy_state *policy, struct gm_sample *sample)
{
	sample->alloc->first.simulated = false;
	*sample = policy->samples[--policy->count];
}

static bool sample_is_held(const struct gm_sample *sample)
{
	for (int i = 0; i <= FOLLOWER; i++)
		if (sample->held[i])
			return true;
	return false;
}

static int64_t sample_rank(const struct gm_sample *sample, enum gm_order order)
{
	return gm_victim_rank(gm_piece_last(sample->alloc), order);
}

/* A full table gives up a file that no simulation holds, or else the least recently used. */
static struct gm_sample *sample_add(struct gm_policy_state *policy, struct gm_alloc *alloc)
{
	if (policy->count == GM_SAMPLES_MOST) {
		struct gm_sample *worst = policy->samples;

		for (unsigned int i = 1; i < policy->count && sample_is_held(worst); i++) {
			struct gm_sample *sample = &policy->samples[i];

			if (!sample_is_held(sample) ||
			    sample_rank(sample, GM_ORDER_LRU) > sample_rank(worst, GM_ORDER_LRU))
				worst = sample;
		}
		sample_remove(policy, worst);
	}
	alloc->first.simulated = true;
	policy->samples[policy->count] = (struct gm_sample){ .alloc = alloc };
	return &policy->samples[policy->count++];
}

/* Swap out of one simulated device until the rest fits beside what is really pinned. */
static void simulation_shed(struct gm_device *device, int simulation, const struct gm_sample *keep)
{
	struct gm_policy_state *policy = &device->policy;
	enum gm_order order = simulation == FOLLOWER ? policy->leader : (enum gm_order)simulation;
	struct gm_sample *const end = policy->samples + policy->count;
	int64_t excess = -unpinned_room(device);

	for (const struct gm_sample *sample = policy->samples; sample < end; sample++)
		excess += gm_alloc_firm(sample->alloc) ? 0 : sample->held[simulation];
	while (excess > 0) {
		struct gm_sample *victim = NULL;
		int64_t highest = INT64_MIN, taken;

		for (struct gm_sample *sample = policy->samples; sample < end; sample++) {
			if (!sample->held[simulation] || sample == keep ||
			    gm_alloc_firm(sample->alloc) || sample->alloc->loading)
				continue;
			if (sample_rank(sample, order) > highest) {
				highest = sample_rank(sample, order);
				victim = sample;
			}
		}
		if (!victim)
			return;
		taken = MIN(excess, victim->held[simulation]);
		victim->held[simulation] -= taken;
		excess -= taken;
	}
}

/* The file's sample, at the file's present size. What it has grown by needed no swap-in. */
static struct gm_sample *sample_update(struct gm_alloc *alloc)
{
	struct gm_policy_state *policy = &alloc->device->policy;
	struct gm_sample *sample = sample_find(policy, alloc) ?: sample_add(policy, alloc);
	int64_t weight = sample_weight(alloc), grown = weight - sample->weight;

	/* A file that was used before, and is not in the table, was swapped out everywhere. */
	if (sample->weight || !alloc->first.uses)
		for (int i = 0; i <= FOLLOWER; i++)
			sample->held[i] = MAX(sample->held[i] + grown, 0);
	sample->weight = weight;
	return sample;
}

/* Choose the leader, now that each simulation has swapped in @missed. */
static void judge(struct gm_device *device, const int64_t missed[FOLLOWER + 1], int64_t weight)
{
	struct gm_policy_state *policy = &device->policy;
	double room = (double)MAX(unpinned_room(device), weight), best;
	int64_t least = INT64_MAX, most = 0;

	for (int i = 0; i < GM_ORDERS; i++) {
		least = MIN(least, missed[i]);
		most = MAX(most, missed[i]);
	}
	/* Only a use on which the orders differ is evidence, and only evidence makes old costs
	 * fade. */
	for (int i = 0; i < GM_ORDERS; i++) {
		policy->costs[i] /= 1 + (double)(most - least) / (MEMORY_ROOMS * room);
		policy->costs[i] += (double)(missed[i] - least);
	}
	/* Past gains excuse a loss of one room at most. */
	policy->debt += (double)missed[FOLLOWER] - (1 + ALLOWANCE) * (double)missed[GM_ORDER_LRU];
	policy->debt = MAX(policy->debt, -room);
	if (policy->debt > 0 && missed[FOLLOWER] > missed[GM_ORDER_LRU])
		for (int i = 0; i < GM_ORDERS; i++)
			policy->costs[i] = MAX(policy->costs[i], policy->costs[GM_ORDER_LRU]);

	policy->leader = GM_ORDER_LRU;
	best = policy->costs[GM_ORDER_LRU] - DEBT_WEIGHT * MAX(policy->debt, 0);
	for (int i = GM_ORDER_LRU + 1; i < GM_ORDERS; i++) {
		if (policy->costs[i] < best) {
			best = policy->costs[i];
			policy->leader = (enum gm_order)i;
		}
	}
}

static void simulate_use(struct gm_sample *sample)
{
	struct gm_device *device = sample->alloc->device;
	int64_t missed[FOLLOWER + 1];

	for (int i = 0; i <= FOLLOWER; i++) {
		missed[i] = sample->weight - sample->held[i];
		sample->held[i] = sample->weight;
		simulation_shed(device, i, sample);
	}
	judge(device, missed, sample->weight);
}

/* A file's history */

/* The time since the file's last use, in a gap's units. */
static uint32_t time_since_use(const struct gm_alloc *alloc)
{
	uint16_t now = (uint16_t)(alloc->device->policy.now / GM_GAP_UNIT);

	/* used_at wraps, but the last use is no later than the last touch. */
	if (gm_victim_rank(&alloc->first, GM_ORDER_LRU) / (int64_t)GM_GAP_UNIT > GM_GAP_MOST)
		return GM_GAP_MOST;
	return MIN((uint16_t)(now - alloc->used_at), GM_GAP_MOST);
}

/* Move time on by one use of the file. Return its new gap. */
static uint32_t count_use(struct gm_alloc *alloc)
{
	struct gm_device *device = alloc->device;
	struct gm_policy_state *policy = &device->policy;
	struct gm_piece *first = &alloc->first;
	uint32_t gap = first->gap, uses = first->uses;

	/* Uses with nothing between them are one. */
	if (uses && !time_since_use(alloc))
		return gap;
	policy->clock += bytes_to_time(device, footprint(alloc));
	policy->now = policy->clock;
	/* One use shows no gap. Until the second, assume one that LRU could only just bridge. */
	if (uses)
		gap = (gap * (uses - 1) + time_since_use(alloc)) / uses;
	else
		gap = MAX(time_since_use(alloc),
			  bytes_to_time(device, unpinned_room(device)) / GM_GAP_UNIT);
	first->uses = MIN(uses + 1, USES_AVERAGED);
	alloc->used_at = (uint16_t)(policy->now / GM_GAP_UNIT);
	return MAX(gap, 1);
}

static void use_file(struct gm_alloc *alloc, bool ahead)
{
	struct gm_sample *sample;
	struct gm_piece *piece, *first = &alloc->first;
	uint32_t gap;

	gm_assert_locked(alloc->device->core);
	if (!alloc->count || gm_alloc_firm(alloc))
		return;
	sample = in_sample(alloc) ? sample_update(alloc) : NULL;
	gap = first->prefetched && !ahead ? first->gap : count_use(alloc);
	if (first->prefetched || !ahead)
		first->followed = first->prefetched && !ahead;
	first->prefetched = ahead;
	gm_for_each_piece(piece, alloc) {
		piece->gap = gap;
		gm_victim_renew(piece);
	}
	if (sample)
		simulate_use(sample);
}

/*
 * These whole files were wanted on their device, and are there. With @ahead they were only
 * prefetched, and a hold that follows is part of this use.
 */
void gm_policy_use(struct gm_alloc *const *set, size_t count, bool ahead)
{
	const struct gm_policy_state *policy = &set[0]->device->policy;
	uint16_t before = (uint16_t)(policy->now / GM_GAP_UNIT);

	/* Files that the previous request used too go first, so that their two uses are one. */
	for (size_t i = 0; i < count; i++)
		if (set[i]->first.uses && set[i]->used_at == before)
			use_file(set[i], ahead);
	for (size_t i = 0; i < count; i++)
		if (!set[i]->first.uses || set[i]->used_at != before)
			use_file(set[i], ahead);
	/* A set has no order, so none of it was used before the rest. */
	for (size_t i = 0; i < count && count > 1; i++)
		if (!gm_alloc_firm(set[i]))
			set[i]->used_at = (uint16_t)(policy->now / GM_GAP_UNIT);
}

/* The file takes @bytes more than it did. */
void gm_policy_grow(struct gm_alloc *alloc, uint32_t bytes)
{
	struct gm_device *device = alloc->device;
	struct gm_policy_state *policy = &device->policy;
	const struct gm_sample *sample;

	if (!alloc->first.uses)
		alloc->used_at = (uint16_t)(policy->now / GM_GAP_UNIT);
	policy->unsampled_bytes += bytes;
	if (policy->unsampled_bytes < stride(device))
		return;
	policy->unsampled_bytes %= stride(device);
	alloc->first.sampled = true;
	sample = sample_update(alloc);
	for (int i = 0; i <= FOLLOWER; i++)
		simulation_shed(device, i, sample);
}

/* The file has lost its last piece, and with it its history. */
void gm_policy_forget(struct gm_alloc *alloc)
{
	struct gm_policy_state *policy = &alloc->device->policy;

	if (alloc->first.simulated)
		sample_remove(policy, sample_find(policy, alloc));
}

void gm_core_set_policy(struct gm_core *core, enum gm_policy policy)
{
	gm_lock(core);
	core->policy = policy;
	gm_unlock(core);
}
