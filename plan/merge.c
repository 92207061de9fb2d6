// SPDX-License-Identifier: Apache-2.0
/*
 * Two buffers with the same lifetime make a rectangle when stacked, and so do two of the same size
 * of which one starts as the other ends. Merging them, over and over, does not change how many
 * bytes are live at any time, and may shrink a regular problem to almost nothing. It may also rule
 * out every good plan, so each call skips a different sample of the merges.
 *
 * Mixed alignments stand in the way of merging and slow the search down, so half of the calls
 * give every buffer the largest alignment.
 */
#include "plan/merge.h"

#include <errno.h>
#include <stdlib.h>

#define MAX_ROUNDS 64
#define PASS_WORK 4 /* for each buffer */
#define IDLE_WORK 10000
#define MIN_SHARE 8 /* one buffer in this many must merge */
#define SLOTS_PER_BUFFER 4

/* Where a merged buffer is within the buffer that absorbed it, its host. */
struct member {
	uint32_t host;
	uint64_t offset; /* within the host */
};

struct merger {
	const struct gm_plan_timeline *timeline;
	struct gm_plan_problem problem; /* a copy, in which a merged buffer is left empty */
	struct member *members;
	uint32_t *merged, merged_count; /* in the order that they were merged */
	uint32_t *slots; /* a hash table; a collision overwrites, and a later round retries */
	uint64_t unit; /* the alignment of the buffers that may merge */
	uint64_t salt;
	uint64_t reluctance; /* one in this many merges is refused */
};

static bool mergeable(const struct merger *merger, const struct gm_plan_buffer *buffer)
{
	return buffer->size && buffer->lower < buffer->upper && !buffer->gap_count &&
	       buffer->fixed == GM_PLAN_NONE && buffer->alignment == merger->unit;
}

static uint32_t *slot(const struct merger *merger, uint64_t a, uint64_t b, uint32_t round)
{
	uint64_t hash = mix64(mix64(a + merger->salt + round) + b) >> 32;

	return &merger->slots[hash * SLOTS_PER_BUFFER * merger->problem.count >> 32];
}

static bool absorb(struct merger *merger, uint32_t host, uint32_t guest, uint64_t offset)
{
	struct gm_plan_buffer *buffers = merger->problem.buffers;

	if (host == guest || !mergeable(merger, &buffers[host]) ||
	    mix64(merger->salt + guest) % merger->reluctance == 0)
		return false;
	buffers[host].size = offset + buffers[guest].size;
	buffers[host].upper = buffers[guest].upper;
	buffers[guest].size = 0;
	merger->members[guest] = (struct member){ host, offset };
	merger->merged[merger->merged_count++] = guest;
	return true;
}

static void stack_equal_lifetimes(struct merger *merger, uint32_t round)
{
	const struct gm_plan_buffer *buffers = merger->problem.buffers;

	for (uint32_t i = 0; i < merger->problem.count; i++) {
		uint32_t *host = slot(merger, buffers[i].lower, buffers[i].upper, round);

		if (!mergeable(merger, &buffers[i]))
			continue;
		if (buffers[*host].lower != buffers[i].lower ||
		    buffers[*host].upper != buffers[i].upper ||
		    !absorb(merger, *host, i, align_up(buffers[*host].size, merger->unit)))
			*host = i;
	}
}

static void chain_equal_sizes(struct merger *merger, uint32_t round)
{
	const struct gm_plan_buffer *buffers = merger->problem.buffers;

	for (uint32_t i = 0; i < merger->problem.count; i++)
		if (mergeable(merger, &buffers[i]))
			*slot(merger, buffers[i].size, buffers[i].upper, round) = i;
	for (uint32_t i = 0; i < merger->problem.count; i++) {
		uint32_t host = *slot(merger, buffers[i].size, buffers[i].lower, round);

		if (mergeable(merger, &buffers[i]) && buffers[host].size == buffers[i].size &&
		    buffers[host].upper == buffers[i].lower && absorb(merger, host, i, 0))
			*slot(merger, buffers[host].size, buffers[host].upper, round) = host;
	}
}

/* Return: whether any alignment was raised. */
static bool copy_buffers(struct merger *merger)
{
	const struct gm_plan_problem *whole = merger->timeline->problem;
	uint64_t most = (GM_PLAN_MAX_BYTES - whole->total - whole->highest_fixed) / whole->count;
	bool realigned = false;

	merger->unit = merger->timeline->unit;
	for (uint32_t i = 0; i < whole->count && merger->salt % 2; i++)
		if (whole->buffers[i].alignment <= most)
			merger->unit = max64(merger->unit, whole->buffers[i].alignment);
	for (uint32_t i = 0; i < whole->count; i++) {
		struct gm_plan_buffer *buffer = &merger->problem.buffers[i];

		*buffer = whole->buffers[i];
		if (buffer->fixed == GM_PLAN_NONE && buffer->alignment < merger->unit &&
		    merger->unit % buffer->alignment == 0) {
			buffer->alignment = merger->unit;
			realigned = true;
		}
	}
	return realigned;
}

static int merge_and_search(struct merger *merger, struct gm_plan_attempt *attempt)
{
	uint32_t count = merger->problem.count, before;
	bool realigned = copy_buffers(merger);
	int verdict;

	for (uint32_t round = 0; round < MAX_ROUNDS; round++) {
		before = merger->merged_count;
		chain_equal_sizes(merger, round);
		stack_equal_lifetimes(merger, round);
		attempt->work += PASS_WORK * (uint64_t)count;
		if (merger->merged_count == before)
			break;
	}
	/* Too few merges: this would only repeat the main search, so let other tactics run. */
	if (!realigned && merger->merged_count < count / MIN_SHARE) {
		attempt->work += IDLE_WORK * (uint64_t)count;
		return GM_PLAN_UNDECIDED;
	}
	verdict = gm_plan_search_briefly(&merger->problem, attempt, merger->salt);
	while (verdict == GM_PLAN_FOUND && merger->merged_count) {
		uint32_t guest = merger->merged[--merger->merged_count];
		const struct member *member = &merger->members[guest];

		attempt->offsets[guest] = attempt->offsets[member->host] + member->offset;
	}
	return verdict;
}

int gm_plan_merge(const struct gm_plan_timeline *timeline, struct gm_plan_attempt *attempt,
		  uint64_t seed)
{
	uint32_t count = timeline->problem->count;
	struct merger merger = {
		.timeline = timeline,
		.problem.count = count,
		.salt = mix64(seed),
		.reluctance = UINT64_C(4) << seed % 8,
	};
	int verdict = -ENOMEM;

	if (GM_PLAN_ALLOC(merger.problem.buffers, count) && GM_PLAN_ALLOC(merger.members, count) &&
	    GM_PLAN_ALLOC(merger.merged, count) &&
	    GM_PLAN_ALLOC(merger.slots, SLOTS_PER_BUFFER * count))
		verdict = merge_and_search(&merger, attempt);
	free(merger.problem.buffers);
	free(merger.members);
	free(merger.merged);
	free(merger.slots);
	return verdict;
}
