/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The daemon's locks, and the order in which they are taken.
 *
 * Every lock has a rank. A thread may take a lock only if all that it holds have lower ranks, which
 * rules out deadlock among them. With --enable-debug, or a sanitizer, breaking that rule or failing
 * one of the assertions below aborts the program. Other builds make the plain pthread calls.
 */
#ifndef GM_COMMON_LOCK_H
#define GM_COMMON_LOCK_H

#include <assert.h>
#include <pthread.h>
#include <stdbool.h>

#include "common/clock.h"

/* The first is taken first. A thread holds at most one lock of each rank. */
enum gm_rank {
	GM_RANK_UNSET, /* of a lock that was never initialized */

	/* fs/: held while calling the core */
	GM_RANK_RECEIVING, /* gm_workers.receiving: keeps requests from overtaking a release */
	GM_RANK_SYS_FILE, /* gm_sys_handle.lock: the text of one open file in sys/ */
	GM_RANK_CHANGING, /* gm_fs.changing_lock: one write to sys/options */
	GM_RANK_CLIENT, /* gm_client.lock: a control descriptor's working sets and directories */
	GM_RANK_CONNECTIONS, /* gm_connections.lock: the attach socket's clients and threads */
	GM_RANK_REAPER, /* gm_reaper.working: one pass over the discarded temporaries */
	GM_RANK_SIGNALS, /* gm_signals.lock: the interrupted requests that go on waiting */
	GM_RANK_TREE, /* gm_tree.lock: every name, node and holder, and the list of open files */

	/* core/. Its gates, which are flags under the core's lock, come before all of these. */
	GM_RANK_OPEN, /* gm_device.open_lock: opening and closing a device's GPU */
	GM_RANK_CORE, /* gm_core.lock: nearly all of the core's state */
	GM_RANK_BUFFERS, /* gm_core.buffer_lock: the idle I/O buffers */

	/* cuda/ */
	GM_RANK_GPU, /* gm_gpu.lock: opening and closing the context */
	GM_RANK_REGISTRATIONS, /* gm_cuda.pin_lock: keeps host memory registered during a copy */
	GM_RANK_PIN, /* gm_pin.lock: registering one part of a host mapping */
	GM_RANK_STREAM, /* gm_stream.lock: queuing a copy together with its event */
	GM_RANK_PUMP, /* gm_pump.lock: the transfers that wait for the link */
	GM_RANK_FENCES, /* gm_gpu.pool_lock: the unused fences */
	GM_RANK_PINS, /* gm_gpu.pins_lock: the list of a context's registrations */
	GM_RANK_ERROR, /* gm_gpu.error_lock: the text of the last error */

	/* fs/: taken in the core's callbacks, or last of all */
	GM_RANK_PATHS, /* gm_tree.paths: changing a path, or reading one without the tree's lock */
	GM_RANK_EVENTS, /* gm_events.lock: the ring of events, and its readers' positions */
	GM_RANK_RECALLS, /* gm_recalls.lock: one client's recalls that are still to be sent */
	GM_RANK_REPORTER, /* gm_reporter.lock: the failures that are still to be logged */
	GM_RANK_WORKERS, /* gm_workers.lock: the lists of threads */
	GM_RANK_CACHES, /* gm_caches.lock: what is known of the kernel's page cache */
	GM_RANK_SETTINGS, /* gm_fs.settings_lock: the options in force */
	GM_RANK_REFUSALS, /* gm_refusals.lock: the latest refusals */
	GM_RANK_TICKETS, /* gm_tickets.lock: the tickets that have not been redeemed */
	GM_RANK_QUOTAS, /* gm_quotas.lock: what each user has taken of the daemon */
	GM_RANK_TASK, /* gm_task.lock: whether a background task is due */
	GM_RANK_KEEPER, /* gm_keeper.lock: the list of what the supervisor holds */
	GM_RANK_JOURNAL, /* gm_journal.lock: one transaction */

	GM_RANKS,
};

#ifdef GM_DEBUG
/* This thread's locks, by rank. It is weak so that all objects share one definition. */
__attribute__((weak)) _Thread_local const enum gm_rank *gm_locks_held[GM_RANKS];

/** gm_assert_none_from() - this thread holds no lock of @rank, or of a later one. */
static inline void gm_assert_none_from(enum gm_rank rank)
{
	for (; rank < GM_RANKS; rank++)
		assert(!gm_locks_held[rank] && "a lock is held out of order");
}

static inline void gm_rank_take(const enum gm_rank *rank)
{
	assert(*rank != GM_RANK_UNSET && "the lock was never initialized");
	gm_assert_none_from(*rank);
	gm_locks_held[*rank] = rank;
}

static inline void gm_rank_drop(const enum gm_rank *rank)
{
	assert(gm_locks_held[*rank] == rank && "the lock is not held");
	gm_locks_held[*rank] = NULL;
}

#define gm_assert(condition) assert(condition)

/** gm_assert_rank_held() - this thread holds some lock of @rank. */
#define gm_assert_rank_held(rank) assert(gm_locks_held[rank] && "the lock is not held")

/** gm_assert_held() - this thread holds @lock, a mutex or a read-write lock. */
#define gm_assert_held(lock) \
	assert(gm_locks_held[(lock)->rank] == &(lock)->rank && "the lock is not held")
#define gm_assert_not_held(lock) \
	assert(gm_locks_held[(lock)->rank] != &(lock)->rank && "the lock is held")
#else
#define gm_assert(condition) ((void)sizeof(condition))
#define gm_assert_none_from(rank) ((void)sizeof(rank))
#define gm_assert_rank_held(rank) ((void)sizeof(rank))
#define gm_rank_take(rank) ((void)sizeof(rank))
#define gm_rank_drop(rank) ((void)sizeof(rank))
#define gm_assert_held(lock) ((void)sizeof((lock)->rank))
#define gm_assert_not_held(lock) ((void)sizeof((lock)->rank))
#endif

/* Neither kind of lock needs to be destroyed. */
struct gm_mutex {
	pthread_mutex_t raw;
	enum gm_rank rank;
};

#define GM_MUTEX_INITIALIZER(rank)              \
	{                                       \
		PTHREAD_MUTEX_INITIALIZER, rank \
	}

static inline void gm_mutex_init(struct gm_mutex *mutex, enum gm_rank rank)
{
	*mutex = (struct gm_mutex)GM_MUTEX_INITIALIZER(rank);
}

static inline void gm_mutex_lock(struct gm_mutex *mutex)
{
	gm_rank_take(&mutex->rank);
	pthread_mutex_lock(&mutex->raw);
}

static inline void gm_mutex_unlock(struct gm_mutex *mutex)
{
	gm_rank_drop(&mutex->rank);
	pthread_mutex_unlock(&mutex->raw);
}

/* A wait takes its mutex again, so that must be the last lock that the thread holds. */
static inline void gm_cond_wait(pthread_cond_t *cond, struct gm_mutex *mutex)
{
	gm_rank_drop(&mutex->rank);
	gm_rank_take(&mutex->rank);
	pthread_cond_wait(cond, &mutex->raw);
}

/** gm_cond_wait_until() - wait until gm_now_ns() is @ns at most. Return: false if it timed out. */
static inline bool gm_cond_wait_until(pthread_cond_t *cond, struct gm_mutex *mutex, uint64_t ns)
{
	struct timespec until = gm_timespec(ns);

	gm_rank_drop(&mutex->rank);
	gm_rank_take(&mutex->rank);
	return !pthread_cond_clockwait(cond, &mutex->raw, CLOCK_MONOTONIC, &until);
}

/* A writer that waits keeps new readers out, so a thread must not take it twice to read either. */
struct gm_rwlock {
	pthread_rwlock_t raw;
	enum gm_rank rank;
};

static inline void gm_rwlock_init(struct gm_rwlock *lock, enum gm_rank rank)
{
	*lock = (struct gm_rwlock){ PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP, rank };
}

static inline void gm_rwlock_read(struct gm_rwlock *lock)
{
	gm_rank_take(&lock->rank);
	pthread_rwlock_rdlock(&lock->raw);
}

static inline void gm_rwlock_write(struct gm_rwlock *lock)
{
	gm_rank_take(&lock->rank);
	pthread_rwlock_wrlock(&lock->raw);
}

static inline void gm_rwlock_unlock(struct gm_rwlock *lock)
{
	gm_rank_drop(&lock->rank);
	pthread_rwlock_unlock(&lock->raw);
}

#endif
