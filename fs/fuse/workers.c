// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/workers.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <unistd.h>

#include "common/thread.h"
#include "fs/fuse/poller.h"

#define PAYLOAD_OFFSET 4096u /* of a write's data in its buffer */
#define LARGE_REQUEST (256u << 10)
#define RETRY_MICROSECONDS 10000

struct worker {
	struct gm_pool *pool;
	pthread_t thread;
	pthread_cond_t wake;
	bool placed; /* another thread writes it only while this one is spare */
	uid_t parked_for; /* whose request cost it its place */
	bool has_turn; /* at the intake */
	bool spun; /* its request came while it was spinning */
	bool receiving; /* it holds the lock of that name */
	struct gm_buffer *buffer;
	size_t last_size; /* of a request */
	fuse_req_t req;
	struct gm_op op;
	bool interruptible;
	SLIST_ENTRY(worker) all, spare;
};

struct gm_pool {
	struct fuse_session *session;
	struct gm_core *core;
	struct gm_quotas *quotas;
	struct gm_intake intake;
	int ended;
	atomic_int error;
	atomic_bool stopping;
	atomic_uint busy; /* threads that have a request, or are reading one */
	pthread_rwlock_t receiving; /* shared while a request is being read */

	pthread_mutex_t lock; /* guards the lists and @threads */
	SLIST_HEAD(, worker) all, spare;
	unsigned int threads, places;
};

static __thread struct worker *self;

static void end_session(struct gm_pool *pool, int err)
{
	if (err)
		pool->error = err;
	pool->stopping = true;
	eventfd_write(pool->ended, 1);
}

static void drop_buffer(void)
{
	if (self->buffer)
		gm_buffer_put(self->buffer);
	self->buffer = NULL;
}

static bool have_buffer(struct gm_pool *pool)
{
	/* A buffer is kept for as long as it can be: an upload may end while we wait for work. */
	if (self->buffer && gm_buffer_busy(self->buffer))
		drop_buffer();
	if (!self->buffer)
		self->buffer = gm_buffer_new(pool->core, self->last_size);
	return self->buffer;
}

static void pass_turn(void)
{
	if (self->has_turn)
		gm_intake_pass(&self->pool->intake);
	self->has_turn = false;
}

static void unlock_receiving(void)
{
	if (self->receiving)
		pthread_rwlock_unlock(&self->pool->receiving);
	self->receiving = false;
}

/*
 * close() does not wait for its release, so the unlink behind it could overtake it in another
 * thread, and the room would not be there for the next file. So a release is handled before
 * @receiving is dropped, and other requests wait for whoever held that when they arrived. Reads
 * and writes do not: they would be waiting for each other's data to be copied in.
 *
 * Return: the size of the request, or a negative errno.
 */
static ssize_t receive_and_handle(struct gm_pool *pool, char *request, size_t room)
{
	enum gm_request_kind kind;
	ssize_t size;

	/* Passing first wakes a thread in vain, which pays only if writers can then overlap. */
	if (pool->busy++ && self->last_size >= LARGE_REQUEST)
		pass_turn();
	pthread_rwlock_rdlock(&pool->receiving);
	self->receiving = true;
	size = read(pool->intake.device, request, room);
	if (size < 0)
		size = -errno;
	kind = size > 0 ? gm_compat_kind(request) : GM_REQUEST_DATA;
	if (kind == GM_REQUEST_RELEASE)
		gm_compat_process(pool->session, request, (size_t)size);
	unlock_receiving();
	/*
	 * Its caller's next request is close behind a release, and should not wake another thread.
	 * And while spinning pays, passing the turn and taking it back costs as much as a brief
	 * request.
	 */
	if (kind != GM_REQUEST_RELEASE && !(kind == GM_REQUEST_BRIEF && self->spun))
		pass_turn();

	if (kind == GM_REQUEST_BRIEF || kind == GM_REQUEST_OTHER) {
		pthread_rwlock_wrlock(&pool->receiving);
		pthread_rwlock_unlock(&pool->receiving);
	}
	if (size > 0 && kind != GM_REQUEST_RELEASE)
		gm_compat_process(pool->session, request, (size_t)size);
	if (!self->placed)
		gm_quota_give(pool->quotas, self->parked_for, GM_QUOTA_PARKED, 1);
	pool->busy--;
	return size;
}

static void serve_one(struct gm_pool *pool)
{
	size_t offset = PAYLOAD_OFFSET - gm_compat_write_header();
	ssize_t size;

	self->spun = gm_intake_wait(&pool->intake, self->has_turn);
	self->has_turn = true;
	if (pool->stopping)
		return;
	if (!have_buffer(pool)) {
		usleep(RETRY_MICROSECONDS);
		pass_turn();
		return;
	}

	size = receive_and_handle(pool, gm_buffer_data(self->buffer) + offset,
				  GM_BUFFER_SIZE - offset);
	if (size > 0)
		self->last_size = (size_t)size;
	else if (!size || size == -ENODEV || size == -ECONNABORTED)
		end_session(pool, 0);
	else if (size != -EAGAIN && size != -EINTR && size != -ENOENT)
		end_session(pool, (int)size);
}

/* Return: false if the pool stops first. */
static bool wait_as_spare(struct gm_pool *pool)
{
	drop_buffer();
	pthread_mutex_lock(&pool->lock);
	SLIST_INSERT_HEAD(&pool->spare, self, spare);
	while (!self->placed && !pool->stopping)
		pthread_cond_wait(&self->wake, &pool->lock);
	pthread_mutex_unlock(&pool->lock);
	return !pool->stopping;
}

static void *work(void *context)
{
	struct gm_pool *pool;

	self = context;
	pool = self->pool;
	while (!pool->stopping && (self->placed || wait_as_spare(pool)))
		serve_one(pool);
	drop_buffer();
	return NULL;
}

static int spawn(struct gm_pool *pool)
{
	struct worker *worker = malloc(sizeof(*worker));
	int err;

	if (!worker)
		return -ENOMEM;
	*worker = (struct worker){ .pool = pool, .wake = PTHREAD_COND_INITIALIZER, .placed = true };
	err = gm_thread_start_lean(&worker->thread, work, worker);
	if (err) {
		free(worker);
		return err;
	}
	SLIST_INSERT_HEAD(&pool->all, worker, all);
	pool->threads++;
	return 0;
}

static int fill_place(struct gm_pool *pool)
{
	struct worker *spare;
	int err = 0;

	pthread_mutex_lock(&pool->lock);
	spare = SLIST_FIRST(&pool->spare);
	if (pool->stopping) {
		err = -ESHUTDOWN;
	} else if (spare) {
		SLIST_REMOVE_HEAD(&pool->spare, spare);
		spare->placed = true;
		pthread_cond_signal(&spare->wake);
	} else if (pool->threads < pool->places + GM_MAX_PARKED) {
		err = spawn(pool);
	} else {
		err = -EAGAIN;
	}
	pthread_mutex_unlock(&pool->lock);
	return err;
}

static void interrupt(fuse_req_t req, void *context)
{
	struct worker *worker = context;

	gm_op_cancel(worker->pool->core, &worker->op);
}

int gm_pool_step_aside(uid_t uid)
{
	struct gm_pool *pool = self->pool;
	int err;

	unlock_receiving();
	pass_turn();
	if (!self->placed)
		return 0;
	err = gm_quota_take(pool->quotas, uid, GM_QUOTA_PARKED, 1);
	if (err)
		return err;
	err = fill_place(pool);
	if (err) {
		gm_quota_give(pool->quotas, uid, GM_QUOTA_PARKED, 1);
		return err;
	}
	self->placed = false;
	self->parked_for = uid;
	return 0;
}

static bool park(struct gm_op *op)
{
	self->interruptible = true;
	fuse_req_interrupt_func(self->req, interrupt, self);
	return !gm_pool_step_aside(fuse_req_ctx(self->req)->uid);
}

struct gm_buffer *gm_pool_buffer(void)
{
	return self->buffer;
}

struct gm_op *gm_pool_begin_brief(fuse_req_t req)
{
	self->req = req;
	self->op = (struct gm_op){ .park = park };
	return &self->op;
}

struct gm_op *gm_pool_begin(fuse_req_t req)
{
	pass_turn();
	return gm_pool_begin_brief(req);
}

void gm_pool_end(void)
{
	/* This waits for an interrupt() that is running, so none can hit the next request. */
	if (self->interruptible)
		fuse_req_interrupt_func(self->req, NULL, NULL);
	self->interruptible = false;
}

static unsigned int default_places(void)
{
	cpu_set_t cpus;

	if (sched_getaffinity(0, sizeof(cpus), &cpus))
		return 16;
	return (unsigned int)MIN(MAX(CPU_COUNT(&cpus), 4), 16);
}

int gm_pool_start(struct fuse_session *session, struct gm_fs *fs, struct gm_pool **out)
{
	struct gm_pool *pool = calloc(1, sizeof(*pool));
	int err;

	if (!pool)
		return -ENOMEM;
	pool->session = session;
	pool->core = fs->core;
	pool->quotas = &fs->quotas;
	pool->places = fs->options->threads ?: default_places();
	pool->receiving = (pthread_rwlock_t)PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
	pthread_mutex_init(&pool->lock, NULL);

	pool->ended = eventfd(0, EFD_CLOEXEC);
	if (pool->ended < 0) {
		free(pool);
		return -errno;
	}
	err = gm_intake_init(&pool->intake, fuse_session_fd(session), pool->ended);
	for (unsigned int i = 0; !err && i < pool->places; i++)
		err = fill_place(pool);
	if (err == -ESHUTDOWN) /* the first workers have seen the session end already */
		err = 0;

	if (err)
		gm_pool_stop(pool);
	else
		*out = pool;
	return err;
}

int gm_pool_ended_fd(const struct gm_pool *pool)
{
	return pool->ended;
}

int gm_pool_stop(struct gm_pool *pool)
{
	struct worker *worker;
	int err;

	/* No thread is started after this, so the list can be walked without the lock. */
	pthread_mutex_lock(&pool->lock);
	end_session(pool, 0);
	SLIST_FOREACH(worker, &pool->spare, spare)
		pthread_cond_signal(&worker->wake);
	pthread_mutex_unlock(&pool->lock);

	SLIST_FOREACH(worker, &pool->all, all)
		pthread_join(worker->thread, NULL);
	while ((worker = SLIST_FIRST(&pool->all))) {
		SLIST_REMOVE_HEAD(&pool->all, all);
		pthread_cond_destroy(&worker->wake);
		free(worker);
	}

	gm_intake_destroy(&pool->intake);
	close(pool->ended);
	pthread_mutex_destroy(&pool->lock);
	err = pool->error;
	free(pool);
	return err;
}
