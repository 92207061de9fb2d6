// SPDX-License-Identifier: Apache-2.0
/*
 * Waking a thread costs more than serving a small request, so this file avoids wake-ups.
 *
 * Threads that block in read() are woken in rotation, each with cold caches. Threads that wait on
 * one epoll set are woken newest first: one serves a light load, and others join in only while it
 * is busy. EPOLLONESHOT wakes at most one.
 *
 * A program that has just had a reply often sends its next request within microseconds, so one
 * thread spins for 50 microseconds before it sleeps. That is wasted when programs are slow, or need
 * the spinner's CPU, so each spin that finds nothing doubles the number of waits that skip it.
 */
#include "fs/fuse/poller.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/epoll.h>
#include <sys/param.h>
#include <unistd.h>

#include "common/clock.h"

#define SPIN_NANOSECONDS 50000
#define MAX_BACKOFF 1024u
#define RETRY_MICROSECONDS 10000

static int watch(struct gm_poller *poller, int operation)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLONESHOT };

	return epoll_ctl(poller->epoll, operation, poller->device, &event) ? -errno : 0;
}

void gm_poller_rearm(struct gm_poller *poller)
{
	if (atomic_exchange(&poller->unwatched, false) && !watch(poller, EPOLL_CTL_ADD))
		return;
	if (!watch(poller, EPOLL_CTL_MOD))
		return;
	/* EEXIST: another thread has just done it. Anything else is a lack of memory. */
	while (watch(poller, EPOLL_CTL_ADD) && errno != EEXIST)
		usleep(RETRY_MICROSECONDS);
}

/* Return: whether a request came. Either way the caller is the leader. */
static bool spin(struct gm_poller *poller)
{
	struct pollfd device = { .fd = poller->device, .events = POLLIN };
	uint64_t deadline = gm_now_ns() + SPIN_NANOSECONDS;
	bool ready, late;

	do {
		ready = poll(&device, 1, 0) > 0;
		late = gm_now_ns() > deadline;
	} while (!ready && !late);

	/* Ready but late also counts as failure: we were preempted, and delayed the request. */
	poller->skips_left = late ? poller->backoff : 0;
	poller->backoff = late ? MIN(2 * poller->backoff + 1, MAX_BACKOFF) : poller->backoff / 2;
	return ready;
}

bool gm_poller_wait(struct gm_poller *poller, bool is_leader)
{
	struct epoll_event event;
	bool ready = false;

	if (!atomic_exchange(&poller->spinning, true)) {
		if (poller->skips_left) {
			poller->skips_left--;
		} else {
			/* Delete the watch: even a disarmed one wakes a sleeping thread. */
			if (!atomic_exchange(&poller->unwatched, true))
				watch(poller, EPOLL_CTL_DEL);
			is_leader = true;
			ready = spin(poller);
		}
		poller->spinning = false;
	}
	if (ready)
		return true;
	if (is_leader)
		gm_poller_rearm(poller);
	epoll_wait(poller->epoll, &event, 1, -1);
	return false;
}

int gm_poller_init(struct gm_poller *poller, int device, int ended)
{
	struct epoll_event everyone = { .events = EPOLLIN };

	*poller = (struct gm_poller){ .device = device, .epoll = epoll_create1(EPOLL_CLOEXEC) };
	if (poller->epoll < 0 || fcntl(device, F_SETFL, O_NONBLOCK) ||
	    epoll_ctl(poller->epoll, EPOLL_CTL_ADD, ended, &everyone))
		return -errno;
	return watch(poller, EPOLL_CTL_ADD);
}

void gm_poller_destroy(struct gm_poller *poller)
{
	if (poller->epoll >= 0)
		close(poller->epoll);
}
