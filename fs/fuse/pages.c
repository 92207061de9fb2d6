// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/pages.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#include "fs/daemon/hash.h"

#define GROUP_BYTES (256u << 10)
#define GROUP_PAGES 64 /* of 4 KiB; fewer are used where pages are larger */

struct gm_page_group {
	uint64_t index; /* its offset, in groups */
	struct gm_pages *pages;
	uint64_t stamps[GROUP_PAGES];
	uint64_t has_snapshot; /* a bit for each page */
	char *snapshots; /* mapped, so that freeing them shrinks the daemon */
	gm_slot *slots; /* of each snapshot, with a journal */
	uid_t payer;
	TAILQ_ENTRY(gm_page_group) by_age;
	UT_hash_handle hh;
};

static struct gm_page_group *group_at(const struct gm_pages *pages, uint64_t offset)
{
	uint64_t index = offset / GROUP_BYTES;
	struct gm_page_group *group;

	HASH_FIND(hh, pages->groups, &index, sizeof(index), group);
	return group;
}

static uint64_t next_group(uint64_t offset)
{
	return (offset / GROUP_BYTES + 1) * GROUP_BYTES;
}

static unsigned int page_of(const struct gm_pages *pages, uint64_t offset)
{
	return (unsigned int)(offset % GROUP_BYTES / pages->pool->page_size);
}

/* A bit for each page of the range that lies in the same group as @from. */
static uint64_t mask_of(const struct gm_pages *pages, uint64_t from, uint64_t to)
{
	unsigned int last = page_of(pages, MIN(to, next_group(from)) - 1);

	return UINT64_MAX >> (GROUP_PAGES - 1 - last) & UINT64_MAX << page_of(pages, from);
}

static struct gm_page_group *add_group(struct gm_pages *pages, uint64_t offset)
{
	struct gm_page_group *group = calloc(1, sizeof(*group));

	if (!group)
		return NULL;
	group->index = offset / GROUP_BYTES;
	group->pages = pages;
	if (GM_HASH_ADD(pages->groups, index, group))
		return group;
	free(group);
	return NULL;
}

int gm_pages_stamp(struct gm_pages *pages, uint64_t from, uint64_t to, uint64_t stamp)
{
	for (; from < to; from = next_group(from)) {
		struct gm_page_group *group = group_at(pages, from) ?: add_group(pages, from);
		uint64_t mask = mask_of(pages, from, to);

		if (!group)
			return -ENOMEM;
		for (unsigned int i = 0; i < GROUP_PAGES; i++)
			if (mask >> i & 1)
				group->stamps[i] = MAX(group->stamps[i], stamp);
	}
	return 0;
}

uint64_t gm_pages_stamp_at(const struct gm_pages *pages, uint64_t offset)
{
	const struct gm_page_group *group = group_at(pages, offset);

	return MAX(group ? group->stamps[page_of(pages, offset)] : 0, pages->least_stamp);
}

uint64_t gm_pages_find(const struct gm_pages *pages, uint64_t from, uint64_t to, uint64_t after)
{
	if (pages->least_stamp > after)
		return MIN(from, to);
	for (; pages->groups && from < to; from = next_group(from)) {
		const struct gm_page_group *group = group_at(pages, from);
		uint64_t mask = mask_of(pages, from, to);

		for (unsigned int i = 0; group && i < GROUP_PAGES; i++)
			if (mask >> i & 1 && group->stamps[i] > after)
				return MAX(from,
					   group->index * GROUP_BYTES + i * pages->pool->page_size);
	}
	return to;
}

static void drop_snapshots(struct gm_page_group *group, uint64_t mask)
{
	struct gm_page_pool *pool = group->pages->pool;

	for (unsigned int i = 0; group->slots && i < GROUP_PAGES; i++) {
		if (mask >> i & 1) {
			gm_batch_drop(&pool->batch, group->slots[i]);
			group->slots[i] = 0;
		}
	}
	gm_batch_commit(&pool->batch);
	group->has_snapshot &= ~mask;
	if (group->has_snapshot || !group->snapshots)
		return;
	munmap(group->snapshots, GROUP_BYTES);
	group->snapshots = NULL;
	free(group->slots);
	group->slots = NULL;
	TAILQ_REMOVE(&pool->snapshots, group, by_age);
	gm_quota_give(pool->quotas, group->payer, GM_QUOTA_MAPPED, GROUP_BYTES);
}

static void forget(struct gm_page_group *group, uint64_t from, uint64_t to, uint64_t before)
{
	uint64_t mask, kept = 0;

	from = MAX(from, group->index * GROUP_BYTES);
	if (from >= to || from / GROUP_BYTES != group->index)
		return;
	mask = mask_of(group->pages, from, to);
	for (unsigned int i = 0; i < GROUP_PAGES; i++) {
		if (mask >> i & 1 && group->stamps[i] < before)
			group->stamps[i] = 0;
		kept |= (uint64_t)(group->stamps[i] != 0) << i;
	}
	drop_snapshots(group, ~kept);
	if (kept)
		return;
	HASH_DEL(group->pages->groups, group); /* NOLINT(clang-analyzer-*) */
	free(group);
}

void gm_pages_forget(struct gm_pages *pages, uint64_t from, uint64_t to, uint64_t before)
{
	struct gm_page_group *group, *next;

	if (!from && to == UINT64_MAX)
		pages->least_stamp = 0;
	/* Walk the range or the table, whichever is shorter. */
	if ((to - from) / GROUP_BYTES >= HASH_COUNT(pages->groups)) {
		HASH_ITER(hh, pages->groups, group, next)
			forget(group, from, to, before);
		return;
	}
	for (; from < to; from = next_group(from)) {
		group = group_at(pages, from);
		if (group)
			forget(group, from, to, before);
	}
}

static int map_snapshots(struct gm_page_group *group, uid_t payer)
{
	struct gm_page_pool *pool = group->pages->pool;
	int err = gm_quota_take(pool->quotas, payer, GM_QUOTA_MAPPED, GROUP_BYTES);
	char *memory;

	if (err)
		return err;
	memory =
		mmap(NULL, GROUP_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (memory != MAP_FAILED && pool->batch.journal &&
	    !(group->slots = calloc(GROUP_PAGES, sizeof(*group->slots)))) {
		munmap(memory, GROUP_BYTES);
		memory = MAP_FAILED;
	}
	if (memory == MAP_FAILED) {
		gm_quota_give(pool->quotas, payer, GM_QUOTA_MAPPED, GROUP_BYTES);
		return -ENOMEM;
	}
	group->snapshots = memory;
	group->payer = payer;
	TAILQ_INSERT_TAIL(&pool->snapshots, group, by_age);
	return 0;
}

static int add_snapshots(struct gm_page_group *group, uint64_t mask, uid_t payer)
{
	struct gm_page_pool *pool = group->pages->pool;
	int err = group->snapshots ? 0 : map_snapshots(group, payer);

	for (unsigned int i = 0; !err && i < GROUP_PAGES; i++) {
		if (mask >> i & 1 && group->slots && !group->slots[i] &&
		    gm_journal_reserve(pool->batch.journal,
				       sizeof(struct gm_snapshot_record) + pool->page_size,
				       &group->slots[i]))
			return -ENOMEM;
		group->has_snapshot |= mask & (uint64_t)1 << i;
	}
	return err;
}

int gm_pages_add_snapshots(struct gm_pages *pages, uint64_t from, uint64_t to, uid_t payer)
{
	for (; from < to; from = next_group(from)) {
		struct gm_page_group *group = group_at(pages, from);
		int err = group ? add_snapshots(group, mask_of(pages, from, to), payer) : 0;

		if (err)
			return err;
	}
	return 0;
}

void gm_pages_drop_snapshots(struct gm_pages *pages, uint64_t from, uint64_t to)
{
	for (; from < to; from = next_group(from)) {
		struct gm_page_group *group = group_at(pages, from);

		if (group)
			drop_snapshots(group, mask_of(pages, from, to));
	}
}

static void save(const struct gm_page_group *group, uint64_t mask)
{
	struct gm_page_pool *pool = group->pages->pool;

	for (unsigned int i = 0; group->slots && i < GROUP_PAGES; i++) {
		const struct gm_snapshot_record record = {
			.node = group->pages->node,
			.offset = group->index * GROUP_BYTES + i * pool->page_size,
			.payer = group->payer,
		};

		if ((mask & group->has_snapshot) >> i & 1)
			memcpy(gm_batch_put(&pool->batch, group->slots[i], GM_RECORD_SNAPSHOT,
					    &record, sizeof(record), pool->page_size),
			       group->snapshots + i * pool->page_size, pool->page_size);
	}
	gm_batch_commit(&pool->batch);
}

int gm_pages_restore(struct gm_pages *pages, struct gm_record record)
{
	const struct gm_snapshot_record saved = GM_RECORD_HEAD(gm_snapshot_record, record);
	struct gm_page_group *group;
	size_t size;
	const char *bytes = gm_record_tail(record, sizeof(saved), &size);
	int err;

	if (!size || size != pages->pool->page_size || saved.offset % size ||
	    saved.offset > INT64_MAX)
		return -EUCLEAN;
	err = gm_pages_stamp(pages, saved.offset, saved.offset + size, GM_STAMP_UNKNOWN);
	group = group_at(pages, saved.offset);
	if (!err && !group->snapshots)
		err = map_snapshots(group, saved.payer);
	if (err)
		return err;
	group->has_snapshot |= mask_of(pages, saved.offset, saved.offset + size);
	group->slots[page_of(pages, saved.offset)] = record.slot;
	memcpy(group->snapshots + saved.offset % GROUP_BYTES, bytes, size);
	return 0;
}

void gm_pages_remember(struct gm_pages *pages, uint64_t offset, const char *data, size_t size)
{
	for (uint64_t at = offset; at < offset + size; at = next_group(at)) {
		const struct gm_page_group *group = group_at(pages, at);
		size_t part = MIN(offset + size, next_group(at)) - at;

		if (!group || !group->snapshots)
			continue;
		if (data)
			memcpy(group->snapshots + at % GROUP_BYTES, data + (at - offset), part);
		else
			memset(group->snapshots + at % GROUP_BYTES, 0, part);
		save(group, mask_of(pages, at, at + part));
	}
}

const char *gm_pages_snapshot(const struct gm_pages *pages, uint64_t offset)
{
	const struct gm_page_group *group = group_at(pages, offset);

	if (!group || !(group->has_snapshot >> page_of(pages, offset) & 1))
		return NULL;
	return group->snapshots + offset % GROUP_BYTES;
}

struct gm_pages *gm_page_pool_victim(struct gm_page_pool *pool, uid_t payer, uint64_t *from,
				     uint64_t *to)
{
	struct gm_page_group *group, *oldest = NULL;
	uint64_t used = 0;

	TAILQ_FOREACH(group, &pool->snapshots, by_age) {
		if (group->payer != payer)
			continue;
		oldest = oldest ?: group;
		used += GROUP_BYTES;
	}
	if (!oldest || used <= pool->quotas->limits[GM_QUOTA_MAPPED].each / 2)
		return NULL;
	TAILQ_REMOVE(&pool->snapshots, oldest, by_age);
	TAILQ_INSERT_TAIL(&pool->snapshots, oldest, by_age);
	*from = oldest->index * GROUP_BYTES;
	*to = *from + GROUP_BYTES;
	return oldest->pages;
}
