/* SPDX-License-Identifier: Apache-2.0 */
/*
 * What the daemon knows of one file's pages in the kernel's cache. cache.c holds its lock over
 * every call here. Ranges are in bytes, [@from, @to), and stand for all the pages that they touch.
 *
 * A page has a stamp, the logical time at which the kernel was given it, or 0 if it was not. It may
 * also have a snapshot of the bytes that it was given. Records are made for 256 KiB at a time, and
 * take a 400th of that without snapshots.
 *
 * The journal keeps the snapshots but no stamps. After a restart every page is taken to have been
 * given to the kernel, with the stamp GM_STAMP_UNKNOWN, until the whole file is forgotten.
 */
#ifndef GM_FS_FUSE_PAGES_H
#define GM_FS_FUSE_PAGES_H

#include <sys/queue.h>

#include "fs/daemon/quota.h"
#include "fs/daemon/records.h"

#define GM_STAMP_UNKNOWN 1

/** struct gm_page_pool - the snapshots of all files, oldest first, and who pays for them. */
struct gm_page_pool {
	struct gm_quotas *quotas;
	uint64_t page_size;
	struct gm_batch batch;
	TAILQ_HEAD(, gm_page_group) snapshots;
};

struct gm_pages {
	struct gm_page_pool *pool;
	struct gm_page_group *groups;
	uint64_t node; /* its number */
	uint64_t least_stamp; /* of every page */
};

/** gm_pages_stamp() - raise the stamps to @stamp. Return: 0 or -ENOMEM. */
int gm_pages_stamp(struct gm_pages *pages, uint64_t from, uint64_t to, uint64_t stamp);
uint64_t gm_pages_stamp_at(const struct gm_pages *pages, uint64_t offset);

/** gm_pages_find() - the first offset whose page has a stamp above @after, or else @to. */
uint64_t gm_pages_find(const struct gm_pages *pages, uint64_t from, uint64_t to, uint64_t after);

/** gm_pages_forget() - drop the records of the pages whose stamps are below @before. */
void gm_pages_forget(struct gm_pages *pages, uint64_t from, uint64_t to, uint64_t before);

/**
 * gm_pages_add_snapshots() - give stamped pages snapshots, for gm_pages_remember() to fill.
 *
 * Return: 0, -EDQUOT past @payer's quota, or -ENOMEM. Some may have been added even so.
 */
int gm_pages_add_snapshots(struct gm_pages *pages, uint64_t from, uint64_t to, uid_t payer);
void gm_pages_drop_snapshots(struct gm_pages *pages, uint64_t from, uint64_t to);

/** gm_pages_remember() - copy bytes, or zeros for no @data, into whatever snapshots cover them. */
void gm_pages_remember(struct gm_pages *pages, uint64_t offset, const char *data, size_t size);

/** gm_pages_restore() - add the snapshot in @record. Return: 0, -EUCLEAN or -ENOMEM. */
int gm_pages_restore(struct gm_pages *pages, struct gm_record record);

/** gm_pages_snapshot() - the snapshot from @offset to the end of its page, or NULL. */
const char *gm_pages_snapshot(const struct gm_pages *pages, uint64_t offset);

/**
 * gm_page_pool_victim() - if @payer has used over half of the quota, choose that user's oldest
 * snapshots. The next call chooses others.
 *
 * Return: their file, or NULL.
 */
struct gm_pages *gm_page_pool_victim(struct gm_page_pool *pool, uid_t payer, uint64_t *from,
				     uint64_t *to);

#endif
