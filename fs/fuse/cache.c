// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "common/thread.h"
#include "fs/daemon/hash.h"
#include "fs/fuse/workers.h"

#define WHOLE_FILE UINT64_MAX
#define SNAPSHOT_WAIT_NS (5000 * GM_NS_PER_MS)

struct gm_cache {
	uint64_t id; /* the kernel's number for the node */
	struct gm_caches *caches;
	struct gm_pages pages;
	TAILQ_HEAD(, gm_cache_io) requests; /* in the order that they entered */
	pthread_cond_t changed; /* one has left, or has been written */
	uint64_t last_write_through; /* when it ended */
	unsigned int refs, mappable, gpu_writers; /* @mappable: descriptors that are O_RDWR */
	UT_hash_handle hh;
};

/* A question for the kernel: does it cache anything but @expected at @offset? */
struct gm_retrieval {
	uintptr_t cookie;
	uint64_t offset;
	const char *expected;
	size_t size; /* once answered, of the bytes that are cached from @offset on without a gap */
	uint64_t stale_from, stale_to; /* each answer widens this */
	bool answered;
	LIST_ENTRY(gm_retrieval) link;
};

static void lock(struct gm_cache *cache)
{
	gm_mutex_lock(&cache->caches->lock);
}

static void unlock(struct gm_cache *cache)
{
	gm_mutex_unlock(&cache->caches->lock);
}

static uint64_t tick(struct gm_cache *cache)
{
	return ++cache->caches->clock;
}

static uint64_t page_size(const struct gm_cache *cache)
{
	return cache->caches->pool.page_size;
}

static uint64_t next_page(const struct gm_cache *cache, uint64_t offset)
{
	return roundup(offset + 1, page_size(cache));
}

/* Files */

static struct gm_cache *find(struct gm_caches *caches, const struct gm_node *node)
{
	uint64_t id = gm_node_id(node);
	struct gm_cache *cache;

	HASH_FIND(hh, caches->files, &id, sizeof(id), cache);
	return cache;
}

static struct gm_cache *add(struct gm_caches *caches, const struct gm_node *node)
{
	struct gm_cache *cache = malloc(sizeof(*cache));

	if (!cache)
		return NULL;
	*cache = (struct gm_cache){ .id = gm_node_id(node),
				    .caches = caches,
				    .pages = { &caches->pool, .node = gm_node_id(node) },
				    .changed = PTHREAD_COND_INITIALIZER };
	TAILQ_INIT(&cache->requests);
	if (GM_HASH_ADD(caches->files, id, cache))
		return cache;
	free(cache);
	return NULL;
}

static void put(struct gm_cache *cache)
{
	if (--cache->refs)
		return;
	HASH_DEL(cache->caches->files, cache);
	free(cache);
}

static bool is_mappable(int flags)
{
	return (flags & O_ACCMODE) == O_RDWR;
}

struct gm_cache *gm_cache_open(struct gm_caches *caches, const struct gm_node *node, int flags)
{
	struct gm_cache *cache;

	gm_mutex_lock(&caches->lock);
	cache = find(caches, node) ?: add(caches, node);
	if (cache) {
		cache->refs++;
		cache->mappable += is_mappable(flags);
	}
	gm_mutex_unlock(&caches->lock);
	return cache;
}

/* A write-back keeps its descriptor open, so none comes after the last release. */
void gm_cache_close(struct gm_cache *cache, int flags)
{
	struct gm_caches *caches = cache->caches;

	gm_mutex_lock(&caches->lock);
	if (is_mappable(flags) && !--cache->mappable)
		gm_pages_forget(&cache->pages, 0, WHOLE_FILE, tick(cache));
	put(cache);
	gm_mutex_unlock(&caches->lock);
}

void gm_cache_truncated(struct gm_caches *caches, const struct gm_node *node, uint64_t size)
{
	struct gm_cache *cache;

	gm_mutex_lock(&caches->lock);
	cache = find(caches, node);
	if (cache)
		gm_pages_forget(&cache->pages, roundup(size, page_size(cache)), WHOLE_FILE,
				tick(cache));
	gm_mutex_unlock(&caches->lock);
}

/* Waiting. A function whose name ends in _relock drops the lock for a while. */

static int park_relock(struct gm_cache *cache, uid_t uid)
{
	int err;

	unlock(cache);
	err = gm_worker_park(uid);
	lock(cache);
	return err;
}

/* Whether a request that entered @before is still reading or changing the range. */
static bool is_busy(const struct gm_cache *cache, unsigned int kinds, uint64_t from, uint64_t to,
		    uint64_t before)
{
	const struct gm_cache_io *io;

	TAILQ_FOREACH(io, &cache->requests, link)
		if (io->began < before && kinds >> io->kind & 1 && !io->written && io->from < to &&
		    from < io->to)
			return true;
	return false;
}

static void await_relock(struct gm_cache *cache, unsigned int kinds, uint64_t from, uint64_t to,
			 uint64_t before)
{
	while (is_busy(cache, kinds, from, to, before))
		gm_cond_wait(&cache->changed, &cache->caches->lock);
}

/* Notifications */

static int begin_notifying(struct gm_caches *caches)
{
	if (caches->stopping)
		return -ESHUTDOWN;
	caches->notifying++;
	gm_mutex_unlock(&caches->lock);
	gm_assert_none_from(GM_RANK_RECEIVING);
	return 0;
}

static int end_notifying(struct gm_caches *caches, int err)
{
	gm_mutex_lock(&caches->lock);
	if (!--caches->notifying && caches->stopping)
		pthread_cond_broadcast(&caches->changed);
	return err;
}

/* The answer is a request, which the kernel queues behind all that it has sent before. */
static int retrieve_relock(struct gm_cache *cache, struct gm_retrieval *retrieval)
{
	struct gm_caches *caches = cache->caches;
	size_t size = retrieval->size;
	int err;

	retrieval->cookie = (uintptr_t)tick(cache);
	retrieval->answered = false;
	LIST_INSERT_HEAD(&caches->retrievals, retrieval, link);
	err = begin_notifying(caches) ?:
					end_notifying(caches, fuse_lowlevel_notify_retrieve(
								      caches->session, cache->id, size,
								      (off_t)retrieval->offset,
								      /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
								      (void *)retrieval->cookie));
	while (!err && !retrieval->answered && !caches->stopping)
		gm_cond_wait(&caches->changed, &caches->lock);
	LIST_REMOVE(retrieval, link);
	return err || retrieval->answered ? err : -ESHUTDOWN;
}

static void add_stale(struct gm_retrieval *retrieval, uint64_t from, uint64_t to)
{
	if (!retrieval->stale_to)
		retrieval->stale_from = from;
	retrieval->stale_to = to;
}

static void compare(struct gm_retrieval *retrieval, const char *data)
{
	size_t from = 0, to = retrieval->size;

	if (!to || !memcmp(data, retrieval->expected, to))
		return;
	while (data[from] == retrieval->expected[from])
		from++;
	while (data[to - 1] == retrieval->expected[to - 1])
		to--;
	add_stale(retrieval, retrieval->offset + from, retrieval->offset + to);
}

void gm_caches_retrieved(struct gm_caches *caches, void *cookie, const char *data, size_t size)
{
	struct gm_retrieval *retrieval;

	gm_mutex_lock(&caches->lock);
	LIST_FOREACH(retrieval, &caches->retrievals, link) {
		if (retrieval->cookie != (uintptr_t)cookie)
			continue;
		retrieval->size = MIN(retrieval->size, size);
		compare(retrieval, data);
		retrieval->answered = true;
	}
	pthread_cond_broadcast(&caches->changed);
	gm_mutex_unlock(&caches->lock);
}

/*
 * Have the kernel write back and drop the pages of a range. Before Linux 6.16 a write-back is made
 * from a copy of the page, and so may still be on its way when the page has gone. An empty
 * retrieval is answered only after such requests have entered, and then they can be waited for.
 */
static int invalidate_relock(struct gm_cache *cache, uint64_t from, uint64_t to)
{
	off_t length = to == WHOLE_FILE ? 0 : (off_t)(to - from);
	struct gm_caches *caches = cache->caches;
	uint64_t began = tick(cache);
	bool has_all;
	int err;

	if (!caches->session)
		return 0;
	err = begin_notifying(caches);
	if (err)
		return err;
	err = fuse_lowlevel_notify_inval_inode(caches->session, cache->id, (off_t)from, length);
	has_all = gm_worker_is_caught_up();
	if (!end_notifying(caches, err) && !has_all &&
	    (cache->pages.groups || cache->pages.least_stamp))
		err = retrieve_relock(cache, &(struct gm_retrieval){ 0 });
	if (err && err != -ENOENT) /* which says that the kernel has forgotten the file */
		return err;
	await_relock(cache, 1u << GM_CACHE_WRITE_BACK, from - from % page_size(cache),
		     to == WHOLE_FILE ? to : roundup(to, page_size(cache)), tick(cache));
	gm_pages_forget(&cache->pages, from, to, began);
	pthread_cond_broadcast(&caches->changed);
	return 0;
}

void gm_caches_init(struct gm_caches *caches, struct gm_quotas *quotas, struct gm_journal *journal)
{
	*caches = (struct gm_caches){ .lock = GM_MUTEX_INITIALIZER(GM_RANK_CACHES),
				      .changed = PTHREAD_COND_INITIALIZER,
				      .pool = { quotas, .page_size = (uint64_t)getpagesize(),
						.batch.journal = journal },
				      .clock = GM_STAMP_UNKNOWN };
	TAILQ_INIT(&caches->pool.snapshots);
}

void gm_caches_stop(struct gm_caches *caches)
{
	gm_mutex_lock(&caches->lock);
	caches->stopping = true;
	pthread_cond_broadcast(&caches->changed);
	while (caches->notifying)
		gm_cond_wait(&caches->changed, &caches->lock);
	gm_mutex_unlock(&caches->lock);
}

/* Restarts */

/* A close drops a file's snapshots before the journal forgets that it was open. */
static int restore_snapshot(void *context, struct gm_record record)
{
	uint64_t id = GM_RECORD_HEAD(gm_snapshot_record, record).node;
	struct gm_caches *caches = context;
	struct gm_cache *cache;

	HASH_FIND(hh, caches->files, &id, sizeof(id), cache);
	return cache && cache->mappable ? gm_pages_restore(&cache->pages, record) : -EUCLEAN;
}

int gm_caches_restore(struct gm_caches *caches)
{
	for (struct gm_cache *cache = caches->files; cache; cache = cache->hh.next)
		cache->pages.least_stamp = cache->mappable ? GM_STAMP_UNKNOWN : 0;
	caches->unknown = true;
	return gm_records_each(caches->pool.batch.journal, GM_RECORD_SNAPSHOT, restore_snapshot,
			       caches);
}

int gm_cache_restore_attach(struct gm_caches *caches, const struct gm_node *node, bool writable)
{
	struct gm_cache *cache = gm_cache_open(caches, node, O_RDONLY);

	if (!cache)
		return -ENOMEM;
	cache->gpu_writers += writable;
	return 0;
}

void gm_caches_refresh(struct gm_caches *caches)
{
	struct gm_cache *cache, *next;

	gm_mutex_lock(&caches->lock);
	for (cache = caches->unknown ? caches->files : NULL; cache; cache = next) {
		cache->refs++;
		if (cache->pages.least_stamp)
			invalidate_relock(cache, 0, WHOLE_FILE);
		next = cache->hh.next;
		put(cache);
	}
	caches->unknown = false;
	gm_mutex_unlock(&caches->lock);
}

/* Attaches */

int gm_cache_attach(struct gm_caches *caches, const struct gm_node *node, bool writable)
{
	struct gm_cache *cache = gm_cache_open(caches, node, O_RDONLY);
	int err;

	if (!cache)
		return -ENOMEM;
	gm_mutex_lock(&caches->lock);
	cache->gpu_writers += writable;
	err = invalidate_relock(cache, 0, WHOLE_FILE);
	/* The mount has gone, as after umount -l, and with it the cache. */
	if (err == -ENODEV || err == -ENOTCONN)
		err = 0;
	if (err) {
		cache->gpu_writers -= writable;
		put(cache);
	}
	gm_mutex_unlock(&caches->lock);
	return err;
}

void gm_cache_detach(struct gm_caches *caches, const struct gm_node *node, bool writable)
{
	struct gm_cache *cache;

	gm_mutex_lock(&caches->lock);
	cache = find(caches, node);
	cache->gpu_writers -= writable;
	/* If this fails the snapshots stay, and go on protecting what the GPU wrote. */
	if (writable)
		invalidate_relock(cache, 0, WHOLE_FILE);
	put(cache);
	gm_mutex_unlock(&caches->lock);
}

/* Requests */

void gm_cache_enter(struct gm_cache_io *io)
{
	struct gm_cache *cache = io->cache;

	lock(cache);
	cache->refs++;
	io->began = tick(cache);
	TAILQ_INSERT_TAIL(&cache->requests, io, link);
	unlock(cache);
}

int gm_cache_wait(struct gm_cache_io *io)
{
	unsigned int kinds = io->kind == GM_CACHE_WRITE_BACK ?
				     1u << GM_CACHE_WRITE | 1u << GM_CACHE_WRITE_THROUGH :
				     1u << GM_CACHE_WRITE_BACK;
	int err = 0;

	lock(io->cache);
	/* A write may be waiting for room, so a worker that cannot park must not wait for it. */
	if (is_busy(io->cache, kinds, io->from, io->to, io->began)) {
		err = park_relock(io->cache, io->uid);
		if (!err)
			await_relock(io->cache, kinds, io->from, io->to, io->began);
	}
	unlock(io->cache);
	return err;
}

/* Return: whether snapshots of @uid were given up, together with their pages. */
static bool shrink_relock(struct gm_caches *caches, uid_t uid)
{
	uint64_t from, to;
	struct gm_pages *pages = gm_page_pool_victim(&caches->pool, uid, &from, &to);
	struct gm_cache *cache;
	int err;

	if (!pages)
		return false;
	cache = (struct gm_cache *)((char *)pages - offsetof(struct gm_cache, pages));
	cache->refs++;
	err = park_relock(cache, uid) ?: invalidate_relock(cache, from, to);
	put(cache);
	return !err;
}

void gm_cache_leave(struct gm_cache_io *io)
{
	struct gm_caches *caches = io->cache->caches;

	if (io->extender.started)
		pthread_join(io->extender.thread, NULL);
	gm_mutex_lock(&caches->lock);
	TAILQ_REMOVE(&io->cache->requests, io, link);
	pthread_cond_broadcast(&io->cache->changed);
	put(io->cache);
	while (io->added_snapshots && shrink_relock(caches, io->uid))
		;
	gm_mutex_unlock(&caches->lock);
}

/*
 * The kernel is being given these whole pages. Past the user's quota, wait for earlier requests to
 * give up old snapshots; but not for ever, as they may need a page that this request has locked.
 */
static int track_relock(struct gm_cache_io *io, uint64_t from, uint64_t to)
{
	struct gm_cache *cache = io->cache;
	uint64_t deadline = 0;

	while (cache->mappable && from < to) {
		int err = gm_pages_stamp(&cache->pages, from, to, tick(cache));

		if (err)
			return err;
		if (!cache->gpu_writers) {
			gm_pages_drop_snapshots(&cache->pages, from, to);
			break;
		}
		io->added_snapshots = true;
		err = gm_pages_add_snapshots(&cache->pages, from, to, io->uid);
		if (err != -EDQUOT)
			return err;
		if (!deadline) {
			deadline = gm_now_ns() + SNAPSHOT_WAIT_NS;
			if (park_relock(cache, io->uid))
				return err;
		} else if (!gm_cond_wait_until(&cache->caches->changed, &cache->caches->lock,
					       deadline)) {
			return err;
		}
	}
	return 0;
}

int gm_cache_prepare_fill(struct gm_cache_io *io)
{
	int err;

	lock(io->cache);
	err = track_relock(io, io->from, io->to);
	unlock(io->cache);
	return err;
}

void gm_cache_filled(struct gm_cache_io *io, const struct iovec *iov, int count)
{
	uint64_t at = io->from;

	if (!io->added_snapshots)
		return;
	lock(io->cache);
	for (int i = 0; i < count; at += iov[i++].iov_len)
		gm_pages_remember(&io->cache->pages, at, iov[i].iov_base, iov[i].iov_len);
	gm_pages_remember(&io->cache->pages, at, NULL, io->to - at);
	unlock(io->cache);
}

static void *extend(void *data)
{
	struct gm_cache_io *io = data;

	gm_compat_extend(io->cache->caches->session, io->cache->id, io->extender.size);
	io->extender.done = true;
	return NULL;
}

/* Return: 1 if the kernel shows the byte at @offset, 0 if not, or an error. */
static int is_cached_relock(struct gm_cache *cache, uint64_t offset)
{
	struct gm_retrieval byte = { .offset = offset, .expected = "", .size = 1 };

	return retrieve_relock(cache, &byte) ?: (int)byte.size;
}

/*
 * A retrieval stops at what the kernel takes for the end of the file. If it has the page of @at,
 * tell it that the file now goes on there. That call does not return while the writer holds the
 * page locked, so another thread makes it. Return: 1 if the kernel has been told, 0 or an error.
 */
static int extend_relock(struct gm_cache_io *io, uint64_t at)
{
	int result = is_cached_relock(io->cache, at - at % page_size(io->cache));

	if (result <= 0)
		return result;
	io->extender.size = MIN(io->to, next_page(io->cache, at));
	result = gm_thread_start_lean(&io->extender.thread, extend, io);
	io->extender.started = !result;
	while (!result && !io->extender.done)
		result = is_cached_relock(io->cache, at);
	return result ?: 1;
}

/*
 * The kernel unlocks a page before it sends the bytes that it wrote there. In between, an open or a
 * change of mtime can drop the page, and a fault can read it again from a file that lacks them.
 * Only a page that was read since the last such write can be that stale one. It cannot just be
 * dropped, since the writer may hold the last page locked, so the kernel is first asked what it
 * has.
 *
 * A page that it does not show may have a write-back on its way. That is taken to be stale if the
 * page was read during the write, which also proves that the writer does not hold it.
 */
static int find_stale_relock(struct gm_cache_io *io, const char *data, struct gm_retrieval *found)
{
	struct gm_cache *cache = io->cache;
	uint64_t since = cache->last_write_through;
	uint64_t at = gm_pages_find(&cache->pages, io->from, io->to, since);
	int err;

	if (at == io->to)
		return 0;
	err = park_relock(cache, io->uid);
	if (!err)
		await_relock(cache, 1u << GM_CACHE_FILL, io->from, io->to, tick(cache));
	while (!err && at < io->to) {
		found->offset = at;
		found->expected = data + (at - io->from);
		found->size = io->to - at;
		err = retrieve_relock(cache, found);
		at += found->size;
		if (!err && at < io->to && !io->extender.size &&
		    gm_pages_stamp_at(&cache->pages, at) > since)
			err = extend_relock(io, at);
		if (err > 0) {
			err = 0;
			continue;
		}
		if (at < io->to && gm_pages_stamp_at(&cache->pages, at) > io->began)
			add_stale(found, at, MIN(io->to, next_page(cache, at)));
		at = gm_pages_find(&cache->pages, next_page(cache, at), io->to, since);
	}
	return err;
}

static int write_through_relock(struct gm_cache_io *io, const char *data)
{
	struct gm_cache *cache = io->cache;
	struct gm_retrieval found = { 0 };
	uint64_t page = page_size(cache);
	int err = find_stale_relock(io, data, &found);

	/* A page that was written whole is cached without having been read. */
	if (!err)
		err = track_relock(io, roundup(io->from, page), io->to - io->to % page);
	gm_pages_remember(&cache->pages, io->from, data, io->to - io->from);
	cache->last_write_through = tick(cache);
	io->from = found.stale_from;
	io->to = found.stale_to;
	return err;
}

int gm_cache_written(struct gm_cache_io *io, const char *data, uint64_t size)
{
	struct gm_cache *cache = io->cache;
	int err = 0;

	lock(cache);
	io->to = io->from + size;
	if (io->kind == GM_CACHE_WRITE_THROUGH)
		err = write_through_relock(io, data);
	io->written = tick(cache);
	pthread_cond_broadcast(&cache->changed);
	if (!err && gm_pages_find(&cache->pages, io->from, io->to, 0) < io->to)
		err = park_relock(cache, io->uid) ?: invalidate_relock(cache, io->from, io->to);
	unlock(cache);
	return err;
}

/*
 * Return: how many bytes of a write-back from @at on, up to @end in the same page, are alike in
 * whether they are @dirty. The rest are as the kernel got them, or have been written over since.
 */
static size_t classify(const struct gm_cache *cache, uint64_t at, uint64_t end, const char *data,
		       bool *dirty)
{
	const char *snapshot = gm_pages_snapshot(&cache->pages, at);
	uint64_t stamp = gm_pages_stamp_at(&cache->pages, at);
	const struct gm_cache_io *write;
	size_t size = 1;

	TAILQ_FOREACH(write, &cache->requests, link) {
		if (write->written <= stamp || write->to <= at)
			continue;
		if (write->from <= at) {
			*dirty = false;
			return MIN(end, write->to) - at;
		}
		end = MIN(end, write->from);
	}
	*dirty = !snapshot || *snapshot != *data;
	if (!snapshot)
		return end - at;
	while (size < end - at && (snapshot[size] != data[size]) == *dirty)
		size++;
	return size;
}

size_t gm_cache_next_dirty(struct gm_cache_io *io, const char *data, size_t *at)
{
	struct gm_cache *cache = io->cache;
	size_t run = 0;

	lock(cache);
	for (uint64_t offset = io->from + *at; offset < io->to; offset = io->from + *at + run) {
		bool dirty;
		size_t size = classify(cache, offset, MIN(io->to, next_page(cache, offset)),
				       data + *at + run, &dirty);

		if (dirty)
			run += size;
		else if (run)
			break;
		else
			*at += size;
	}
	unlock(cache);
	return run;
}

void gm_cache_written_back(struct gm_cache_io *io, const char *data)
{
	lock(io->cache);
	gm_pages_remember(&io->cache->pages, io->from, data, io->to - io->from);
	unlock(io->cache);
}
