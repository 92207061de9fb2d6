// SPDX-License-Identifier: Apache-2.0
/*
 * Answering recalls. A session with leases has two threads, because waiting for the GPU can take
 * any time and an acknowledgement must not. The listener acknowledges each recall and marks its
 * lease. The drainer waits for the GPU, unmaps and releases. With no recall to answer, it maps the
 * leases that the daemon offers while a request of this process is being swapped in.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/thread.h"
#include "lib/lease.h"

#define RECORDS_SIZE (GM_WIRE_MAX_LEASES * sizeof(struct gm_wire_record))
#define MIN_PATIENCE_NS (5 * GM_TICK_NS)
/* By then the wait for the GPU has surely begun, and can no longer meet a new capture. */
#define MIN_DRAIN_NS GM_NS_PER_SECOND
#define EXIT_WAIT_NS GM_NS_PER_SECOND

/* How many drainers of the process with this epoch are in a step, and may be in the driver. */
static unsigned int working, working_epoch;
static bool exiting;

void gm_recall_drop_offer(struct gm_lease *lease)
{
	if (lease->offered)
		TAILQ_REMOVE(&lease->subscription->offers, lease, offer);
	lease->offered = false;
}

static void note(struct gm_subscription *subscription, const struct gm_wire_recall *recall)
{
	struct gm_lease *lease;

	LIST_FOREACH(lease, &subscription->leases[recall->id % GM_LEASE_BUCKETS], bucket) {
		if (lease->id == recall->id && !recall->serial && !lease->offered) {
			TAILQ_INSERT_TAIL(&subscription->offers, lease, offer);
			lease->offered = true;
			gm_process_wake();
		}
		if (lease->id != recall->id || recall->serial <= lease->released)
			continue;
		lease->patience_ns = MAX(recall->patience_ms * GM_NS_PER_MS, MIN_PATIENCE_NS);
		gm_gate_recall(lease, MAX(lease->recall, recall->serial));
	}
}

static void *listen_for_recalls(void *data)
{
	struct gm_subscription *subscription = data;
	const int fd = subscription->socket.number;
	struct gm_wire_recall recall;
	ssize_t size;

	pthread_setname_np(pthread_self(), "gpumem-recall");
	while ((size = TEMP_FAILURE_RETRY(recv(fd, &recall, sizeof(recall), MSG_TRUNC))) > 0) {
		if (size != sizeof(recall))
			continue;
		/* Close the gate first: once the daemon has the answer, no new use begins. */
		gm_process_lock();
		note(subscription, &recall);
		gm_process_unlock();
		TEMP_FAILURE_RETRY(send(fd, &recall, sizeof(recall), MSG_NOSIGNAL));
	}
	return NULL;
}

int gm_recall_release(struct gm_lease *lease, uint64_t serial)
{
	struct gpumem_buffer *buffer = lease->buffer;
	struct gm_call call = {
		.request = { .op = GM_WIRE_RELEASE, .id = lease->id, .first = (uint32_t)serial },
	};
	int err = gm_cuda_check(buffer->card->driver, buffer->name, "cuMemUnmap",
				gm_mapping_clear(buffer));

	if (err)
		return err;
	buffer->flags |= GPUMEM_BUFFER_UNMAPPED;
	if (serial > lease->released)
		err = gm_wire_call(buffer->session, &call);
	gm_process_lock();
	lease->released = serial;
	if (lease->recall && err == -EAGAIN)
		gm_gate_recall(lease, MAX(lease->recall, serial + 1));
	else if (lease->recall <= serial)
		gm_gate_recall(lease, 0);
	gm_process_unlock();
	return err == -EAGAIN ? 0 : gm_error(err, buffer->name);
}

/* This, take_offer() and drain() drop the lock. If the daemon has gone, the mapping is the only
 * copy. */
static void give_back(struct gm_lease *lease)
{
	struct gpumem_buffer *buffer = lease->buffer;
	const uint64_t serial = lease->serial;
	bool up;
	int err;

	buffer->claimed = true;
	gm_process_unlock();
	up = gm_wire_is_up(buffer->session);
	err = up ? gm_recall_release(lease, serial) : 0;
	gm_process_lock();
	if (!up)
		gm_gate_recall(lease, 0);
	if (err)
		lease->retry_ns = gm_now_ns() + lease->patience_ns;
	buffer->claimed = false;
}

/* After any failure, the thread that asked for the lease maps it, or reports why it cannot. */
static void take_offer(struct gm_lease *lease)
{
	struct gpumem_buffer *buffer = lease->buffer;
	struct gm_wire_wish item = { .id = lease->id };
	struct gm_call call = {
		.request = { .op = GM_WIRE_ACQUIRE, .flags = GM_WIRE_TAKE, .count = 1 },
		.items = &item,
	};
	int err;

	gm_recall_drop_offer(lease);
	if (exiting || !buffer->askers || buffer->claimed)
		return;
	buffer->claimed = lease->taking = true;
	gm_process_unlock();
	err = gm_wire_call(buffer->session, &call);
	if (!err)
		gm_lease_map(buffer);
	gm_process_lock();
	lease->serial += !err;
	buffer->claimed = lease->taking = false;
}

/* A context with a sticky error skips its queued work, so that counts as drained. */
static bool wait_for_gpus(const struct gm_cuda_state *cuda, uint64_t gpus)
{
	for (const struct gm_card *card = cuda->cards; card < cuda->cards + cuda->count; card++) {
		CUresult code;
		bool used;

		gm_process_lock();
		used = gpus & gm_gpu_bit(card->ordinal) && card->context;
		gm_process_unlock();
		code = used ? gm_card_wait(card) : CUDA_SUCCESS;
		if (code && !gm_driver_sticky(code))
			return false;
	}
	return true;
}

#define for_each_lease(lease, subscription)              \
	for (size_t at = 0; at < GM_LEASE_BUCKETS; at++) \
		LIST_FOREACH(lease, &(subscription)->leases[at], bucket)

/* One wait serves every lease that is not in use, so their own recalls will need none. */
static void drain(struct gm_subscription *subscription, uint64_t gpus, uint64_t patience_ns)
{
	struct gm_lease *lease;
	bool drained;

	for_each_lease(lease, subscription)
		if (lease->work && !lease->buffer->uses && !(lease->buffer->gpus & ~gpus))
			lease->work = GM_WORK_DRAINING;
	subscription->drain.gpus = gpus;
	subscription->drain.until_ns = gm_now_ns() + MAX(patience_ns, MIN_DRAIN_NS);
	gm_drain_begin(&subscription->drain);
	gm_process_unlock();
	drained = wait_for_gpus(subscription->cuda, gpus);
	gm_process_lock();
	for_each_lease(lease, subscription) {
		if (lease->work != GM_WORK_DRAINING)
			continue;
		lease->work = drained ? GM_WORK_NONE : GM_WORK_QUEUED;
		if (!drained)
			lease->retry_ns = gm_now_ns() + patience_ns;
	}
	gm_drain_end(&subscription->drain);
}

/* Return: the lease to work on, or NULL. One that needs no wait for the GPU goes first. */
static struct gm_lease *choose(const struct gm_subscription *subscription, bool *any)
{
	const uint64_t now = gm_now_ns();
	struct gm_lease *chosen = NULL;

	for (struct gm_lease *lease = gm_gate_next(NULL); lease; lease = gm_gate_next(lease)) {
		if (lease->subscription != subscription)
			continue;
		*any = true;
		if (!gm_gate_is_ready(lease, now))
			continue;
		if (lease->work == GM_WORK_NONE)
			return lease;
		chosen = chosen ?: lease;
	}
	return chosen;
}

static void *answer_recalls(void *data)
{
	struct gm_subscription *subscription = data;

	pthread_setname_np(pthread_self(), "gpumem-drain");
	gm_process_lock();
	while (!subscription->stopping) {
		bool any = false;
		struct gm_lease *lease = choose(subscription, &any);

		if (!lease && TAILQ_EMPTY(&subscription->offers)) {
			gm_process_sleep(any ? gm_now_ns() + GM_TICK_NS : GM_NEVER);
			continue;
		}
		if (working_epoch != gm_process_epoch())
			working = 0;
		working_epoch = gm_process_epoch();
		working++;
		if (!lease)
			take_offer(TAILQ_FIRST(&subscription->offers));
		else if (lease->work == GM_WORK_NONE)
			give_back(lease);
		else
			drain(subscription, lease->buffer->gpus, lease->patience_ns);
		working--;
		gm_process_wake();
	}
	gm_process_unlock();
	return NULL;
}

/* The driver's own exit handlers run after this one, and must not find a thread of ours in it. */
static void at_exit(void)
{
	const uint64_t deadline = gm_now_ns() + EXIT_WAIT_NS;

	gm_process_lock();
	exiting = true;
	gm_gate_abandon();
	while (working && working_epoch == gm_process_epoch() && gm_now_ns() < deadline)
		gm_process_sleep(deadline);
	gm_process_unlock();
}

static void watch_exit(void)
{
	atexit(at_exit);
}

/* A file that could shrink would let the daemon crash us. The lock keeps a fork out. */
static int map_records(struct gm_subscription *subscription, int fd)
{
	const int seals = fcntl(fd, F_GET_SEALS);
	struct stat st;
	void *map;
	int err;

	if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstat(fd, &st) ||
	    st.st_size < (off_t)RECORDS_SIZE)
		return -EPROTO;
	gm_process_lock();
	map = mmap(NULL, RECORDS_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (map != MAP_FAILED)
		subscription->records = map;
	err = map == MAP_FAILED || madvise(map, RECORDS_SIZE, MADV_DONTFORK) ? -errno : 0;
	gm_process_unlock();
	return err;
}

static int ask(struct gm_subscription *subscription)
{
	struct gm_fd fds[2];
	struct gm_call call = { .request.op = GM_WIRE_SUBSCRIBE, .fds = fds };
	int err = gm_wire_call(subscription->session, &call);

	if (!err)
		err = call.fd_count == 2 ? map_records(subscription, fds[1].number) : -EPROTO;
	/* The listener blocks on it, however the daemon made it. */
	if (!err && fcntl(fds[0].number, F_SETFL, 0))
		err = -errno;
	if (!err)
		gm_session_keep(&subscription->socket, &fds[0]);
	for (unsigned int i = 0; i < call.fd_count; i++)
		gm_fd_close(&fds[i]);
	return err;
}

static void stop_listener(struct gm_subscription *subscription)
{
	shutdown(subscription->socket.number, SHUT_RDWR);
	pthread_join(subscription->listener, NULL);
}

static int start_threads(struct gm_subscription *subscription)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int err = gm_thread_start(&subscription->listener, listen_for_recalls, subscription);

	if (err)
		return err;
	pthread_once(&once, watch_exit);
	err = gm_thread_start(&subscription->drainer, answer_recalls, subscription);
	if (err)
		stop_listener(subscription);
	return err;
}

static void free_subscription(struct gm_subscription *subscription)
{
	if (subscription->records)
		munmap(subscription->records, RECORDS_SIZE);
	gm_fd_close(&subscription->socket);
	free(subscription);
}

static void unsubscribe(struct gm_subscription *subscription)
{
	/* A forked child has neither the threads nor the records. */
	if (subscription->session->epoch != gm_process_epoch()) {
		free(subscription);
		return;
	}
	gm_process_lock();
	subscription->stopping = true;
	gm_process_wake();
	gm_process_unlock();
	stop_listener(subscription);
	pthread_join(subscription->drainer, NULL);
	free_subscription(subscription);
}

static int subscribe(const struct gpumem_buffer *buffer, struct gm_subscription **result)
{
	struct gm_subscription *subscription = calloc(1, sizeof(*subscription));
	int err;

	if (!subscription)
		return -ENOMEM;
	subscription->session = buffer->session;
	subscription->cuda = buffer->mount->cuda;
	subscription->socket = GM_FD_CLOSED;
	TAILQ_INIT(&subscription->offers);
	err = ask(subscription) ?: start_threads(subscription);
	if (err)
		free_subscription(subscription);
	else
		*result = subscription;
	return err == -EAGAIN ? -ENOMEM : err;
}

int gm_recall_subscribe(const struct gpumem_buffer *buffer, struct gm_subscription **subscription)
{
	struct gm_session *session = buffer->session;
	int err = 0;

	gm_process_lock();
	while (session->subscribing)
		gm_process_wait();
	*subscription = session->subscription;
	if (!*subscription) {
		session->subscribing = true;
		gm_process_unlock();
		err = subscribe(buffer, subscription);
		gm_process_lock();
		session->subscribing = false;
		session->subscription = *subscription;
		session->unsubscribe = unsubscribe;
		gm_process_wake();
	}
	gm_process_unlock();
	if (err == -EOPNOTSUPP)
		return gm_error_say(
			err, buffer->name,
			"this daemon is too old for swappable buffers; upgrade gpumemfs "
			"and restart it, or attach without that option");
	return gm_error(err, buffer->name);
}
