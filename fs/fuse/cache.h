/* SPDX-License-Identifier: Apache-2.0 */
/*
 * Keeping the kernel's page cache from undoing writes.
 *
 * The kernel writes a page back whole, however few bytes a mapping stored in it. If the file has
 * changed since the page was read, that would bring the old bytes back. Only a file that is open
 * O_RDWR can have dirty pages, and opening drops what was cached, so pages are tracked only then.
 *
 * - A write that finds cached pages under it has the kernel drop them before it is answered.
 *   Until they have gone, their write-backs leave out the bytes that it wrote.
 * - The daemon cannot see what a GPU writes. So while a file is attached for writing it keeps a
 *   snapshot of each page that the kernel reads, and writes back only the bytes that differ.
 *
 * Call everything here without the tree's lock. A call that has to wait parks its worker.
 */
#ifndef GM_FS_FUSE_CACHE_H
#define GM_FS_FUSE_CACHE_H

#include <sys/uio.h>

#include "fs/fuse/caches.h"

struct gm_node;

void gm_caches_init(struct gm_caches *caches, struct gm_quotas *quotas, struct gm_journal *journal);

/** gm_caches_restore() - once the open files are restored. It fails as gm_records_each(). */
int gm_caches_restore(struct gm_caches *caches);

/** gm_cache_restore_attach() - count an attach from before a restart. Return: 0 or -ENOMEM. */
int gm_cache_restore_attach(struct gm_caches *caches, const struct gm_node *node, bool writable);

/**
 * gm_caches_refresh() - after a restart, have the kernel drop the pages that it may have. Until
 * then every write to a file that is open O_RDWR does that for its own range. Not for workers.
 */
void gm_caches_refresh(struct gm_caches *caches);

/** gm_caches_stop() - tell the kernel nothing more. Call it while the workers still serve. */
void gm_caches_stop(struct gm_caches *caches);

/** gm_caches_retrieved() - pass on the kernel's answer to FUSE_NOTIFY_RETRIEVE. */
void gm_caches_retrieved(struct gm_caches *caches, void *cookie, const char *data, size_t size);

/** gm_cache_open() - the cache of a user's file, or NULL for want of memory. @flags: of open(). */
struct gm_cache *gm_cache_open(struct gm_caches *caches, const struct gm_node *node, int flags);
void gm_cache_close(struct gm_cache *cache, int flags);

/**
 * gm_cache_attach() - before a GPU is given the file: write back and drop its cached pages.
 *
 * Return: 0, or -ENOMEM or -ESHUTDOWN, after which gm_cache_detach() must not be called.
 */
int gm_cache_attach(struct gm_caches *caches, const struct gm_node *node, bool writable);

/** gm_cache_detach() - once the GPU has let go: mappings show what it wrote from here on. */
void gm_cache_detach(struct gm_caches *caches, const struct gm_node *node, bool writable);

/** gm_cache_truncated() - the kernel is about to drop the pages beyond a file's new @size. */
void gm_cache_truncated(struct gm_caches *caches, const struct gm_node *node, uint64_t size);

enum gm_cache_io_kind {
	GM_CACHE_FILL, /* a read into the page cache */
	GM_CACHE_WRITE, /* a change that goes around it */
	GM_CACHE_WRITE_THROUGH, /* a write that the kernel has copied into it first */
	GM_CACHE_WRITE_BACK, /* of dirty pages */
};

/** struct gm_cache_io - one request. Fill in the members up to @to, and zero the rest. */
struct gm_cache_io {
	struct gm_cache *cache;
	enum gm_cache_io_kind kind;
	uid_t uid; /* pays for snapshots, and for the thread if it waits */
	uint64_t from, to;
	uint64_t began, written; /* logical times; from @written on, the range is the stale bytes */
	bool added_snapshots;
	struct {
		pthread_t thread; /* tells the kernel of a new @size */
		uint64_t size;
		bool started;
		_Atomic bool done;
	} extender;
	TAILQ_ENTRY(gm_cache_io) link;
};

/** gm_cache_enter() - list a request. It does not wait. */
void gm_cache_enter(struct gm_cache_io *io);

/**
 * gm_cache_wait() - keep writes and write-backs that overlap in the order that they entered.
 *
 * Return: 0, or an error of gm_worker_park().
 */
int gm_cache_wait(struct gm_cache_io *io);

/** gm_cache_leave() - after the reply, since the kernel may keep pages locked until then. */
void gm_cache_leave(struct gm_cache_io *io);

/** gm_cache_prepare_fill() - before the file is read. Return: 0, -EDQUOT or -ENOMEM. */
int gm_cache_prepare_fill(struct gm_cache_io *io);

/** gm_cache_filled() - these are the bytes that the reply will carry. */
void gm_cache_filled(struct gm_cache_io *io, const struct iovec *iov, int count);

/**
 * gm_cache_written() - the first @size bytes of a write are in the file.
 * @data: those bytes, for GM_CACHE_WRITE_THROUGH
 *
 * Return: 0, or an error if a write-back might yet undo them.
 */
int gm_cache_written(struct gm_cache_io *io, const char *data, uint64_t size);

/**
 * gm_cache_next_dirty() - find the next bytes of a write-back that are to be stored.
 * @data: all of its bytes
 * @at: an offset in @data, which is moved on to the first of those bytes
 *
 * Return: how many there are in a row, or 0 at the end.
 */
size_t gm_cache_next_dirty(struct gm_cache_io *io, const char *data, size_t *at);

/** gm_cache_written_back() - all that gm_cache_next_dirty() found has been stored. */
void gm_cache_written_back(struct gm_cache_io *io, const char *data);

#endif
