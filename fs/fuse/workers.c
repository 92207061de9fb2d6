// SPDX-License-Identifier: Apache-2.0
#include "fs/fuse/workers.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <sys/uio.h>
#include <unistd.h>

#include "common/thread.h"
#include "fs/fuse/poller.h"
#include "fs/fuse/replies.h"
#include "fs/fuse/signals.h"
#include "fs/fuse/slots.h"

#define PAYLOAD_OFFSET 4096u /* of a write's data in its buffer */
#define LARGE_REQUEST (256u << 10)
#define RETRY_MICROSECONDS 10000
#define PAUSE_MICROSECONDS 200
#define PAUSE_NS (2 * GM_NS_PER_SECOND) /* how long a pause waits for running requests */
#define SPARE_NS GM_NS_PER_SECOND /* how long a spare thread waits to be needed before it ends */

struct worker {
	struct gm_workers *workers;
	pthread_t thread;
	pthread_cond_t wake;
	bool active; /* another thread writes it only while this one is spare */
	uid_t parked_for; /* whose quota pays while it is parked */
	bool is_leader; /* see poller.h */
	bool spun; /* its request came while it was spinning */
	bool receiving; /* it holds gm_workers.receiving */
	struct gm_buffer *buffer;
	size_t last_size; /* of a request */
	fuse_req_t req;
	struct gm_op op;
	bool interruptible;
	struct gm_interrupted interrupted;
	struct gm_slot *slot; /* if the session has any */
	const char *request; /* while it has one that may have to be saved when it parks */
	LIST_ENTRY(worker) all, spare;
};

struct gm_workers {
	struct fuse_session *session;
	struct gm_core *core;
	struct gm_quotas *quotas;
	struct gm_journal *journal;
	struct gm_door *door;
	bool foreign_pids;
	struct gm_poller poller;
	struct gm_signals signals;
	int ended;
	atomic_int error;
	atomic_bool stopping, paused;
	atomic_uint running; /* threads that may have a request, and have not parked it */
	atomic_uint busy; /* threads that have a request, or are reading one */
	struct gm_rwlock receiving; /* shared while a request is being read */

	struct gm_mutex lock; /* guards the rest */
	LIST_HEAD(, worker) all, spare;
	struct worker *retired; /* the last spare thread to end, which is not joined yet */
	unsigned int threads, wanted;
};

static __thread struct worker *self;

static void end_session(struct gm_workers *workers, int err)
{
	if (err)
		workers->error = err;
	workers->stopping = true;
	eventfd_write(workers->ended, 1);
}

static void drop_buffer(void)
{
	if (self->buffer)
		gm_buffer_put(self->buffer);
	self->buffer = NULL;
}

static bool have_buffer(struct gm_workers *workers)
{
	/* Decide only now: the upload from the old buffer may have ended while we waited. */
	if (self->buffer && gm_buffer_busy(self->buffer))
		drop_buffer();
	if (!self->buffer)
		self->buffer = gm_buffer_new(workers->core, self->last_size);
	return self->buffer;
}

static void stop_leading(void)
{
	if (self->is_leader)
		gm_poller_rearm(&self->workers->poller);
	self->is_leader = false;
}

static void unlock_receiving(void)
{
	if (self->receiving)
		gm_rwlock_unlock(&self->workers->receiving);
	self->receiving = false;
}

static void await_receivers(struct gm_workers *workers)
{
	gm_rwlock_write(&workers->receiving);
	gm_rwlock_unlock(&workers->receiving);
}

static ssize_t receive(struct gm_workers *workers, char *request, size_t room)
{
	struct gm_door *door = workers->door;
	ssize_t size = door->backlog ? gm_door_take_backlog(door, &self->slot, request, room) : 0;

	if (!size)
		size = gm_slot_receive(self->slot, workers->poller.device, request, room);
	if (size > 0 && workers->foreign_pids)
		gm_compat_hide_caller(request);
	self->request = request;
	return size;
}

/*
 * close() does not wait for its release request, so a following unlink could overtake the release
 * on another worker, and the file's memory would not yet be free for the next file. So a release is
 * handled while @receiving is still held for reading, and other requests first take it for writing,
 * which waits for every such release. Reads and writes skip that: they would wait for each other's
 * data to be copied in.
 * A write-back keeps the lock until gm_worker_begin(), by when cache.c knows of it.
 *
 * Return: the size of the request, or a negative errno.
 */
static ssize_t receive_and_handle(struct gm_workers *workers, char *request, size_t room)
{
	enum gm_request_kind kind;
	bool is_ordered;
	ssize_t size;

	/* Re-arming before the read wakes a worker needlessly, but lets large writes overlap. */
	if (workers->busy++ && self->last_size >= LARGE_REQUEST)
		stop_leading();
	gm_rwlock_read(&workers->receiving);
	self->receiving = true;
	size = receive(workers, request, room);
	gm_replies_enter(request);
	kind = size > 0 ? gm_compat_kind(request) : GM_REQUEST_DATA;
	is_ordered = kind == GM_REQUEST_RELEASE || kind == GM_REQUEST_WRITE_BACK;
	if (is_ordered)
		gm_compat_process(workers->session, request, (size_t)size);
	unlock_receiving();
	/*
	 * Stay the leader after a release, since the same program's next request is close behind.
	 * Also stay for a brief request while spinning succeeds: re-arming would cost as much as
	 * serving it.
	 */
	if (kind != GM_REQUEST_RELEASE && !(kind == GM_REQUEST_BRIEF && self->spun))
		stop_leading();

	if (kind == GM_REQUEST_BRIEF || kind == GM_REQUEST_OTHER)
		await_receivers(workers);
	if (size > 0 && !is_ordered)
		gm_compat_process(workers->session, request, (size_t)size);
	if (!self->active)
		gm_quota_give(workers->quotas, self->parked_for, GM_QUOTA_PARKED, 1);
	workers->busy--;
	return size;
}

/* Return: false, after a while, if no request is to be read now. */
static bool begin_running(struct gm_workers *workers)
{
	workers->running++;
	if (!workers->paused)
		return true;
	workers->running--;
	stop_leading();
	usleep(RETRY_MICROSECONDS);
	return false;
}

static void serve_one(struct gm_workers *workers)
{
	size_t offset = PAYLOAD_OFFSET - gm_compat_write_header();
	ssize_t size;

	self->op.refusal.cause = GM_CAUSE_NONE;
	if (!workers->door->backlog) {
		self->spun = gm_poller_wait(&workers->poller, self->is_leader);
		self->is_leader = true;
	}
	if (workers->stopping)
		return;
	if (!have_buffer(workers)) {
		usleep(RETRY_MICROSECONDS);
		stop_leading();
		return;
	}

	if (!begin_running(workers))
		return;
	size = receive_and_handle(workers, gm_buffer_data(self->buffer) + offset,
				  GM_BUFFER_SIZE - offset);
	if (self->active)
		workers->running--;
	else if (self->slot)
		gm_slot_set_parked(workers->door->slots, self->slot, false);
	if (size > 0)
		self->last_size = (size_t)size;
	else if (!size || size == -ENODEV || size == -ECONNABORTED)
		end_session(workers, 0);
	else if (size != -EAGAIN && size != -EINTR && size != -ENOENT)
		end_session(workers, (int)size);
}

static void worker_free(struct worker *worker)
{
	pthread_cond_destroy(&worker->wake);
	free(worker);
}

static void join(struct worker *worker)
{
	if (!worker)
		return;
	pthread_join(worker->thread, NULL);
	worker_free(worker);
}

/* Return: false if this thread is to end, because the session has or because it was not needed. */
static bool wait_as_spare(struct gm_workers *workers)
{
	uint64_t until = gm_now_ns() + SPARE_NS;
	struct worker *previous = NULL;

	drop_buffer();
	gm_mutex_lock(&workers->lock);
	LIST_INSERT_HEAD(&workers->spare, self, spare);
	while (!self->active && !workers->stopping &&
	       gm_cond_wait_until(&self->wake, &workers->lock, until))
		;
	if (!self->active && !workers->stopping) {
		LIST_REMOVE(self, spare);
		LIST_REMOVE(self, all);
		workers->threads--;
		previous = workers->retired;
		workers->retired = self;
	}
	gm_mutex_unlock(&workers->lock);
	join(previous);
	return self->active && !workers->stopping;
}

static void *work(void *context)
{
	struct gm_workers *workers;

	self = context;
	workers = self->workers;
	if (workers->door->slots)
		self->slot = gm_slot_take(workers->door->slots);
	while (!workers->stopping && (self->active || wait_as_spare(workers)))
		serve_one(workers);
	gm_replies_leave(workers->journal);
	drop_buffer();
	if (self->slot)
		gm_door_give_slot(workers->door, self->slot);
	return NULL;
}

static int spawn(struct gm_workers *workers)
{
	struct worker *worker = malloc(sizeof(*worker));
	int err;

	if (!worker)
		return -ENOMEM;
	*worker = (struct worker){ .workers = workers,
				   .wake = PTHREAD_COND_INITIALIZER,
				   .active = true };
	err = gm_thread_start_lean(&worker->thread, work, worker);
	if (err) {
		free(worker);
		return err;
	}
	LIST_INSERT_HEAD(&workers->all, worker, all);
	workers->threads++;
	return 0;
}

static int activate_one(struct gm_workers *workers)
{
	struct worker *spare;
	int err = 0;

	gm_mutex_lock(&workers->lock);
	spare = LIST_FIRST(&workers->spare);
	if (workers->stopping) {
		err = -ESHUTDOWN;
	} else if (spare) {
		LIST_REMOVE(spare, spare);
		spare->active = true;
		pthread_cond_signal(&spare->wake);
	} else if (workers->threads < workers->wanted + GM_MAX_PARKED) {
		err = spawn(workers);
	} else {
		err = -EAGAIN;
	}
	gm_mutex_unlock(&workers->lock);
	return err;
}

static void interrupt(fuse_req_t req, void *context)
{
	struct worker *worker = context;

	gm_signals_watch(&worker->workers->signals, &worker->interrupted);
}

int gm_worker_park(uid_t uid)
{
	struct gm_workers *workers = self->workers;
	int err;

	unlock_receiving();
	stop_leading();
	if (!self->active)
		return 0;
	err = gm_quota_take(workers->quotas, uid, GM_QUOTA_PARKED, 1);
	if (err)
		return err;
	err = activate_one(workers);
	if (err) {
		gm_quota_give(workers->quotas, uid, GM_QUOTA_PARKED, 1);
		return err;
	}
	self->active = false;
	self->parked_for = uid;
	if (self->slot)
		gm_door_park(workers->door, self->slot, self->request);
	workers->running--;
	return 0;
}

static bool park(struct gm_op *op)
{
	self->interruptible = true;
	self->interrupted =
		(struct gm_interrupted){ .op = op, .thread = fuse_req_ctx(self->req)->pid };
	fuse_req_interrupt_func(self->req, interrupt, self);
	return !gm_worker_park(fuse_req_ctx(self->req)->uid);
}

bool gm_worker_is_caught_up(void)
{
	if (!self || poll(&(struct pollfd){ self->workers->poller.device, POLLIN, 0 }, 1, 0))
		return false;
	await_receivers(self->workers);
	return true;
}

struct gm_buffer *gm_worker_buffer(void)
{
	return self->buffer;
}

const struct gm_op *gm_worker_op(void)
{
	return &self->op;
}

struct gm_op *gm_worker_begin_brief(fuse_req_t req)
{
	self->req = req;
	self->op = (struct gm_op){ .park = park, .uid = fuse_req_ctx(req)->uid };
	return &self->op;
}

struct gm_op *gm_worker_begin(fuse_req_t req)
{
	unlock_receiving();
	stop_leading();
	return gm_worker_begin_brief(req);
}

void gm_worker_end(void)
{
	/* This waits for an interrupt() that is running, so none can hit the next request. */
	if (self->interruptible)
		fuse_req_interrupt_func(self->req, NULL, NULL);
	gm_signals_unwatch(&self->workers->signals, &self->interrupted);
	self->interruptible = false;
}

int gm_workers_start(struct fuse_session *session, struct gm_door *door, struct gm_fs *fs,
		     struct gm_workers **out)
{
	struct gm_workers *workers = calloc(1, sizeof(*workers));
	int err;

	if (!workers)
		return -ENOMEM;
	workers->session = session;
	workers->core = fs->core;
	workers->quotas = &fs->quotas;
	workers->journal = fs->supervision.journal;
	workers->door = door;
	workers->foreign_pids = fs->supervision.foreign_pids;
	gm_signals_init(&workers->signals, fs->core);
	workers->wanted = fs->threads;
	gm_rwlock_init(&workers->receiving, GM_RANK_RECEIVING);
	gm_mutex_init(&workers->lock, GM_RANK_WORKERS);

	workers->ended = eventfd(0, EFD_CLOEXEC);
	if (workers->ended < 0) {
		free(workers);
		return -errno;
	}
	err = gm_poller_init(&workers->poller, fuse_session_fd(session), workers->ended);
	for (unsigned int i = 0; !err && i < workers->wanted; i++)
		err = activate_one(workers);
	if (err == -ESHUTDOWN) /* the first workers have seen the session end already */
		err = 0;

	if (err)
		gm_workers_stop(workers);
	else
		*out = workers;
	return err;
}

/* One that is still running then may be waiting for a request that is no longer read. */
void gm_workers_pause(struct gm_workers *workers, bool paused)
{
	uint64_t deadline = gm_now_ns() + PAUSE_NS;

	workers->paused = paused;
	while (paused && workers->running && gm_now_ns() < deadline)
		usleep(PAUSE_MICROSECONDS);
}

int gm_workers_ended_fd(const struct gm_workers *workers)
{
	return workers->ended;
}

int gm_workers_stop(struct gm_workers *workers)
{
	struct worker *worker;
	int err;

	/* No thread starts or retires after this, so the list can be walked without the lock. */
	gm_mutex_lock(&workers->lock);
	end_session(workers, 0);
	LIST_FOREACH(worker, &workers->spare, spare)
		pthread_cond_signal(&worker->wake);
	gm_mutex_unlock(&workers->lock);

	/* The spare list leads through them all, so none is freed while another still runs. */
	LIST_FOREACH(worker, &workers->all, all)
		pthread_join(worker->thread, NULL);
	while ((worker = LIST_FIRST(&workers->all))) {
		LIST_REMOVE(worker, all);
		worker_free(worker);
	}
	join(workers->retired);

	gm_signals_stop(&workers->signals);
	gm_poller_destroy(&workers->poller);
	close(workers->ended);
	err = workers->error;
	free(workers);
	return err;
}
