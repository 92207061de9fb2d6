// SPDX-License-Identifier: Apache-2.0
/*
 * The order in which pieces are swapped out: those of deleted files first, the least recently used
 * first, and then the others by rank. The ladder and its dry run both follow gm_victims_next(), so
 * they agree. gm_victim_fit() may reorder the pieces of the file whose turn it is.
 *
 * A rank follows from a piece's age and its file's gap, in one of three ways, between which
 * policy.c chooses. Pieces with about the same gap share a list, in order of age. Under each of the
 * three, the highest rank of such a list is at one of its ends. The next victim is therefore found
 * among the ends of a fixed number of lists, and a change of order moves nothing.
 */
#include "core/mem/mem.h"

#define RUN_MOST 64 /* pieces among which gm_victim_fit() chooses */
#define SPLIT_BELOW 32 /* pieces in a file; attaching pays for each one */
#define EXCESS_SHARE 16 /* an excess of less than one part in this many is not worth an extent */

static void list_remove(struct gm_piece *piece)
{
	if (piece->lru != GM_LRU_NONE)
		TAILQ_REMOVE(&piece->alloc->device->lru[piece->lru], piece, lru_link);
}

/* No two pieces get the same time, so the lists merge into the exact order of LRU. */
static void list_append(struct gm_piece *piece, enum gm_lru lru)
{
	struct gm_device *device = piece->alloc->device;

	piece->lru = lru;
	piece->touched_at = ++device->policy.clock;
	if (lru != GM_LRU_NONE)
		TAILQ_INSERT_TAIL(&device->lru[lru], piece, lru_link);
}

/* Move the piece to the end of list @lru, unless it is on that list already. */
void gm_victim_enlist(struct gm_piece *piece, enum gm_lru lru)
{
	gm_assert_locked(piece->alloc->device->core);
	if (lru == piece->lru)
		return;
	list_remove(piece);
	if (lru == GM_LRU_NONE)
		piece->lru = lru;
	else
		list_append(piece, lru);
}

/* The gap to expect, or 0 for a file that is yet to be used, or prefetched for a hold to come. */
static unsigned int piece_gap(const struct gm_piece *piece)
{
	const struct gm_piece *first = &piece->alloc->first;

	return first->prefetched && first->followed ? 0 : piece->gap;
}

/* Two lists for each doubling of the gap. */
static unsigned int gap_class(unsigned int gap)
{
	unsigned int shift = gap < 4 ? 0 : 30 - (unsigned int)__builtin_clz(gap);

	return 2 * shift + (gap >> shift);
}

enum gm_lru gm_piece_lru(const struct gm_piece *piece)
{
	const struct gm_alloc *alloc = piece->alloc;

	if (!gm_piece_resident(piece) || piece->motion == GM_LEAVING || gm_alloc_pinned(alloc) ||
	    alloc->loading)
		return GM_LRU_NONE;
	return alloc->deleted ? GM_LRU_DELETED : GM_LRU_NAMED + gap_class(piece_gap(piece));
}

/* Make it the most recent piece. Its gap may have changed. */
void gm_victim_renew(struct gm_piece *piece)
{
	gm_assert_locked(piece->alloc->device->core);
	list_remove(piece);
	list_append(piece, piece->lru == GM_LRU_NONE ? GM_LRU_NONE : gm_piece_lru(piece));
}

/* The piece has just joined a list as the newest. Put it back where its earlier time belongs. */
void gm_victim_backdate(struct gm_piece *piece, uint64_t touched_at)
{
	struct gm_piece_list *list;
	struct gm_piece *later;

	if (piece->lru == GM_LRU_NONE)
		return;
	list = &piece->alloc->device->lru[piece->lru];
	TAILQ_FOREACH(later, list, lru_link)
		if ((int64_t)(later->touched_at - touched_at) > 0)
			break;
	piece->touched_at = touched_at;
	if (later && later != piece) {
		TAILQ_REMOVE(list, piece, lru_link);
		TAILQ_INSERT_BEFORE(later, piece, lru_link);
	}
}

void gm_piece_touch(struct gm_piece *piece)
{
	piece->alloc->touched = gm_now_ms();
	gm_victim_renew(piece);
}

/*
 * The highest rank leaves first. Ages are counted up to the device's latest use, so nothing that a
 * request does while it makes room changes a rank. What was touched since has a negative age.
 */
int64_t gm_victim_rank(const struct gm_piece *piece, enum gm_order order)
{
	/* The clock wraps. Dropping the top bits keeps the sums below from overflowing. */
	int64_t age = (int64_t)((piece->alloc->device->policy.now - piece->touched_at) << 2) / 4;
	int64_t gap = (int64_t)(piece_gap(piece) * GM_GAP_UNIT);

	if (order == GM_ORDER_CYCLE && gap)
		return MAX(gap - age, age - gap);
	return order == GM_ORDER_RARE ? age + gap : age;
}

enum gm_order gm_victim_order(const struct gm_device *device)
{
	return device->core->policy == GM_POLICY_LRU ? GM_ORDER_LRU : device->policy.leader;
}

void gm_victims_begin(struct gm_victims *victims, struct gm_device *device)
{
	gm_assert_locked(device->core);
	victims->order = gm_victim_order(device);
	for (int i = 0; i < GM_LRU_NONE; i++) {
		victims->oldest[i] = TAILQ_FIRST(&device->lru[i]);
		victims->newest[i] = TAILQ_LAST(&device->lru[i], gm_piece_list);
	}
}

static struct gm_piece *victims_take(struct gm_victims *victims, struct gm_piece *piece)
{
	struct gm_piece **oldest = &victims->oldest[piece->lru];
	struct gm_piece **newest = &victims->newest[piece->lru];

	if (*oldest == *newest)
		*oldest = *newest = NULL;
	else if (piece == *oldest)
		*oldest = TAILQ_NEXT(piece, lru_link);
	else
		*newest = TAILQ_PREV(piece, gm_piece_list, lru_link);
	return piece;
}

/* The next piece in the order, or NULL. No piece may have changed since gm_victims_begin(). */
struct gm_piece *gm_victims_peek(const struct gm_victims *victims)
{
	struct gm_piece *best = NULL;
	int64_t highest = INT64_MIN;

	if (victims->oldest[GM_LRU_DELETED])
		return victims->oldest[GM_LRU_DELETED];
	for (int i = GM_LRU_NAMED; i < GM_LRU_NONE; i++) {
		struct gm_piece *ends[] = { victims->oldest[i], victims->newest[i] };

		for (int end = 0; end < 2 && ends[end]; end++) {
			int64_t rank = gm_victim_rank(ends[end], victims->order);

			if (rank > highest) {
				highest = rank;
				best = ends[end];
			}
		}
	}
	return best;
}

struct gm_piece *gm_victims_next(struct gm_victims *victims)
{
	struct gm_piece *piece = gm_victims_peek(victims);

	return piece ? victims_take(victims, piece) : NULL;
}

/* The first piece that can be swapped out now, or NULL. */
struct gm_piece *gm_victim_pick(struct gm_device *device)
{
	int64_t room = gm_staging_room(device->core);
	struct gm_victims victims;
	struct gm_piece *piece;
	unsigned int skips = 0;

	gm_victims_begin(&victims, device);
	while (room && skips < GM_SKIPS_MOST && (piece = gm_victims_next(&victims))) {
		if (gm_piece_stage_size(piece) > room)
			skips++;
		else if (piece->motion == GM_STILL)
			return piece;
	}
	return NULL;
}

/*
 * Fill @run with the next victims, largest first, as long as they are extents of one file that can
 * all be swapped out now, and have at most @bytes together. Return how many there are.
 */
static unsigned int next_run(struct gm_device *device, int64_t bytes,
			     struct gm_piece *run[RUN_MOST])
{
	int64_t room = gm_staging_room(device->core);
	struct gm_victims victims;
	struct gm_piece *piece;
	unsigned int count = 0, at;

	gm_victims_begin(&victims, device);
	while (count < RUN_MOST && (piece = gm_victims_next(&victims))) {
		room -= gm_piece_stage_size(piece);
		bytes -= piece->granted;
		if (room < 0 || bytes < 0 || piece->small || piece->motion != GM_STILL ||
		    (count && piece->alloc != run[0]->alloc))
			break;
		for (at = count++; at && run[at - 1]->granted < piece->granted; at--)
			run[at] = run[at - 1];
		run[at] = piece;
	}
	return count;
}

/*
 * A victim for a request that lacks @missing bytes. A cycle swaps in again whatever leaves beyond
 * the need, in every round. So if the next file's extents are enough, take the largest of a set of
 * them that exceeds @missing by little. A file that grew by doubling has a set for any size.
 *
 * Under the other orders, take the largest of the extents that have to leave anyway. The small ones
 * are then still there for a small request that comes meanwhile.
 *
 * This only reorders victims that come next anyway and that staging can take together, so the room
 * that a dry run found by taking them in order is still there.
 */
struct gm_piece *gm_victim_fit(struct gm_device *device, int64_t missing)
{
	struct gm_piece *run[RUN_MOST], *largest = NULL, *best = NULL;
	bool cycle = gm_victim_order(device) == GM_ORDER_CYCLE;
	unsigned int count = missing > 0 ? next_run(device, cycle ? INT64_MAX : missing, run) : 0;
	int64_t taken = 0, least = INT64_MAX;

	if (!cycle && count)
		return run[0];
	for (unsigned int i = 0; i < count; i++) {
		int64_t total = taken + run[i]->granted;

		if (total < missing) {
			taken = total;
			largest = largest ?: run[i];
		} else if (total < least) {
			least = total;
			best = largest ?: run[i];
		}
	}
	return best ?: gm_victim_pick(device);
}

/*
 * A cycle takes a round to show, and in that round LRU swaps in a whole extent of every file. So a
 * first use splits too if nothing else is swapped out, or each file would swap that extent again.
 */
static bool may_be_in_cycle(const struct gm_alloc *alloc, int64_t lacking)
{
	const struct gm_device *device = alloc->device;

	return gm_victim_order(device) == GM_ORDER_CYCLE ||
	       (device->core->policy != GM_POLICY_LRU && !alloc->first.uses &&
		device->tally.swapped <= lacking);
}

/* A piece to split, or NULL, for a swap-in of @lacking bytes that finds @excess free. */
struct gm_piece *gm_victim_to_split(struct gm_alloc *alloc, int64_t excess, int64_t lacking)
{
	struct gm_piece *piece;

	if (!may_be_in_cycle(alloc, lacking) || alloc->count >= SPLIT_BELOW || excess >= lacking ||
	    excess * EXCESS_SHARE < lacking)
		return NULL;
	gm_for_each_piece(piece, alloc)
		if (!gm_piece_resident(piece) && !piece->small && piece->size > excess)
			return piece;
	return NULL;
}
