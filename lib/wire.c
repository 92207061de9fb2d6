// SPDX-License-Identifier: Apache-2.0
/*
 * The client's end of the attach socket.
 *
 * Threads share one connection, and one may be waiting for memory that another is about to release.
 * So callers take turns to read: whoever reads hands each reply to its caller, and passes the job
 * on when its own has come. This needs no extra thread, and a single caller needs no context
 * switch.
 */
#include <poll.h>
#include <semaphore.h>
#include <string.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

#include "include/address.h"
#include "include/program.h"
#include "lib/internal.h"

#define GREETING_MS 10000
#define DIALS 4 /* a daemon that dies as it accepts us hangs up, and its successor may answer */

/*
 * It sleeps on a semaphore, because a signal does not interrupt a condition variable. The other
 * fields are under the lock.
 */
struct gm_waiter {
	sem_t wake;
	bool asleep, done;
};

static int dial(struct gm_fd *fd, const struct sockaddr_un *address)
{
	int err;

	gm_process_lock();
	err = gm_fd_adopt(fd, socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
	gm_process_unlock();
	while (!err && connect(fd->number, (const struct sockaddr *)address, sizeof(*address)))
		err = errno == EINTR ? 0 : -errno;
	return err;
}

static int await_greeting(int fd, uint64_t instance)
{
	struct pollfd ready = { .fd = fd, .events = POLLIN };
	uint64_t deadline = gm_deadline(GREETING_MS);
	struct gm_wire_reply greeting;
	ssize_t size;

	if (TEMP_FAILURE_RETRY(poll(&ready, 1, gm_deadline_left(deadline, GREETING_MS))) <= 0)
		return -ETIMEDOUT;
	size = recv(fd, &greeting, sizeof(greeting), 0);
	if (size <= 0)
		return -ECONNRESET;
	if (size != sizeof(greeting) || greeting.wire_version != GM_WIRE_VERSION ||
	    greeting.error > 0)
		return -EPROTO;
	return greeting.error ?: greeting.instance == instance ? 0 : -EXDEV;
}

int gm_wire_connect(struct gpumem *mount, struct gm_session *session)
{
	struct sockaddr_un address;
	struct gm_fd fd = GM_FD_CLOSED;
	char text[128];
	int err = -ECONNRESET;

	if (gm_session_has(&session->socket))
		return 0;
	for (int i = 0; i < DIALS && err == -ECONNRESET; i++) {
		gm_fd_close(&fd);
		err = gm_wire_address(session->info.socket, &address) ?: dial(&fd, &address);
		if (!err)
			err = await_greeting(fd.number, session->info.instance);
	}
	if (!err)
		gm_session_keep(&session->socket, &fd);
	gm_fd_close(&fd);

	if (!err || err == -EMFILE)
		return gm_error(err, address.sun_path);
	if (err == -EPROTO)
		return gm_error_say(
			err, address.sun_path,
			"the daemon speaks another protocol; if it predates an upgrade, "
			"restart it, which drops its files, or else upgrade libgpumem");
	if (err == -ENFILE || err == -EUSERS)
		return gm_error(err, mount->root);
	return gm_error_say(-ECONNREFUSED, mount->root,
			    "cannot use the attach socket %s: %s; in a container, bind the "
			    "socket's folder, and name it in GPUMEM_SOCKET if its path differs",
			    address.sun_path,
			    err == -EXDEV ? "another daemon answers there" :
					    strerror_r(-err, text, sizeof(text)));
}

bool gm_wire_is_up(const struct gm_session *session)
{
	struct pollfd state = { .fd = session->socket.number, .events = POLLRDHUP };

	return poll(&state, 1, 0) <= 0;
}

/* Call with the lock held. Fails every waiting call; the daemon then drops our attachments. */
static void hang_up(struct gm_session *session)
{
	struct gm_call *call;

	session->broken = true;
	shutdown(session->socket.number, SHUT_RDWR);
	LIST_FOREACH(call, &session->calls, link)
		sem_post(&call->waiter->wake);
}

static int send_request(int fd, const struct gm_wire_request *request,
			const struct gm_wire_wish *items)
{
	struct iovec parts[] = {
		{ (void *)request, sizeof(*request) },
		{ (void *)items, items ? request->count * sizeof(*items) : 0 },
	};
	const struct msghdr message = { .msg_iov = parts, .msg_iovlen = 2 };

	if (TEMP_FAILURE_RETRY(sendmsg(fd, &message, MSG_NOSIGNAL)) >= 0)
		return 0;
	return errno == EPIPE || errno == ECONNRESET ? -ENOTCONN : -errno;
}

/* Give @call, which may be NULL, as many of the received descriptors as it asked for. */
static void take_descriptors(struct msghdr *message, struct gm_call *call)
{
	unsigned int room = 0;

	if (call && call->fds)
		room = call->request.op == GM_WIRE_SUBSCRIBE ? 2 : call->request.count;
	for (struct cmsghdr *c = CMSG_FIRSTHDR(message); c; c = CMSG_NXTHDR(message, c)) {
		if (c->cmsg_level != SOL_SOCKET || c->cmsg_type != SCM_RIGHTS)
			continue;
		for (size_t at = 0; at < c->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
			int number;

			memcpy(&number, CMSG_DATA(c) + at, sizeof(number));
			if (room && call->fd_count < room)
				gm_fd_adopt(&call->fds[call->fd_count++], number);
			else
				close(number);
		}
	}
}

static struct gm_call *caller_of(struct gm_session *session, const struct gm_wire_reply *reply)
{
	struct gm_call *call;

	LIST_FOREACH(call, &session->calls, link)
		if (call->request.tag == reply->tag && !call->waiter->done)
			return reply->error <= 0 ? call : NULL;
	return NULL;
}

/* Call with the lock held, so that no fork comes between receiving a descriptor and listing it. */
static void receive(struct gm_session *session)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(GM_WIRE_MAX_FDS * sizeof(int))];
	struct gm_wire_reply reply;
	struct iovec part = { &reply, sizeof(reply) };
	struct msghdr message = {
		.msg_iov = &part,
		.msg_iovlen = 1,
		.msg_control = control,
		.msg_controllen = sizeof(control),
	};
	ssize_t got = recvmsg(session->socket.number, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
	struct gm_call *call = got == sizeof(reply) ? caller_of(session, &reply) : NULL;

	if (got < 0 && errno == EAGAIN)
		return;
	if (got > 0)
		take_descriptors(&message, call);
	if (!call) {
		hang_up(session);
		return;
	}
	call->reply = reply;
	if (message.msg_flags & MSG_CTRUNC)
		call->reply.error = -EMFILE;
	call->waiter->done = true;
	sem_post(&call->waiter->wake);
}

/* This and the next function drop the lock while they wait. Return: whether a signal came. */
static bool read_for_all(struct gm_session *session)
{
	struct pollfd ready = { .fd = session->socket.number, .events = POLLIN };
	bool interrupted;

	session->reading = true;
	gm_process_unlock();
	interrupted = poll(&ready, 1, -1) < 0 && errno == EINTR;
	gm_process_lock();
	session->reading = false;
	receive(session);
	return interrupted;
}

static bool sleep_until_woken(struct gm_waiter *waiter)
{
	/* With SA_RESTART, a signal interrupts the wait only if it has a deadline. */
	const struct timespec distant = { .tv_sec = time(NULL) + 86400 };
	bool interrupted;

	waiter->asleep = true;
	gm_process_unlock();
	interrupted = sem_timedwait(&waiter->wake, &distant) && errno == EINTR;
	gm_process_lock();
	waiter->asleep = false;
	return interrupted;
}

static void pass_on_reading(struct gm_session *session)
{
	struct gm_call *call;

	LIST_FOREACH(call, &session->calls, link) {
		if (!session->reading && call->waiter->asleep) {
			sem_post(&call->waiter->wake);
			return;
		}
	}
}

static void cancel(struct gm_session *session, const struct gm_call *call)
{
	const struct gm_wire_request request = {
		.version = GM_WIRE_VERSION,
		.op = GM_WIRE_CANCEL,
		.tag = call->request.tag,
	};

	pass_on_reading(session);
	gm_process_unlock();
	send_request(session->socket.number, &request, NULL);
	gm_process_lock();
}

static __thread const _Atomic bool *cancel_wanted;

void gpumem_private_cancel_if(const _Atomic bool *wanted)
{
	cancel_wanted = wanted;
}

static int await_reply(struct gm_session *session, struct gm_call *call)
{
	while (!call->waiter->done && !session->broken) {
		bool interrupted =
			session->reading ? sleep_until_woken(call->waiter) : read_for_all(session);

		if (interrupted && !call->waiter->done && call->request.op == GM_WIRE_ACQUIRE &&
		    (!cancel_wanted || *cancel_wanted))
			cancel(session, call);
	}
	return call->waiter->done ? call->reply.error : -ENOTCONN;
}

int gm_wire_call(struct gm_session *session, struct gm_call *call)
{
	const bool needs_room = call->request.op == GM_WIRE_ACQUIRE;
	struct gm_waiter waiter = { 0 };
	int err;

	if (needs_room)
		gm_use_pause();
	sem_init(&waiter.wake, 0, 0);
	call->waiter = &waiter;
	call->fd_count = 0;
	call->reply.failed = GM_WIRE_NOBODY;
	call->request.version = GM_WIRE_VERSION;
	gm_process_lock();
	call->request.tag = ++session->last_tag;
	LIST_INSERT_HEAD(&session->calls, call, link);
	gm_process_unlock();

	err = send_request(session->socket.number, &call->request, call->items);

	gm_process_lock();
	if (err == -ENOTCONN)
		hang_up(session);
	if (!err)
		err = await_reply(session, call);
	LIST_REMOVE(call, link);
	call->waiter = NULL;
	pass_on_reading(session);
	gm_process_unlock();
	sem_destroy(&waiter.wake);
	if (needs_room)
		gm_use_resume();
	return err;
}
