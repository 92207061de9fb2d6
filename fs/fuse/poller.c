// SPDX-License-Identifier: Apache-2.0
/*
 * A small request costs less than waking a thread for it, so waking is what this file saves.
 *
 * Threads that block in read() are woken in rotation, each with cold caches. Those that wait on
 * one epoll set are woken newest first: one thread serves a light load, and others join in only
 * while it is busy. A one-shot watch wakes no more than one.
 *
 * A caller that has just had its answer tends to be back within microseconds, so one thread spins
 * that long before it sleeps. This is of no use when callers are slow, or need the spinner's own
 * CPU, so each spin that finds nothing doubles the number of waits that go without.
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
#define MAX_PENALTY 1024u
#define RETRY_MICROSECONDS 10000

static int watch(struct gm_intake *intake, int operation)
{
	struct epoll_event event = { .events = EPOLLIN | EPOLLONESHOT };

	return epoll_ctl(intake->epoll, operation, intake->device, &event) ? -errno : 0;
}

void gm_intake_pass(struct gm_intake *intake)
{
	if (atomic_exchange(&intake->unwatched, false) && !watch(intake, EPOLL_CTL_ADD))
		return;
	if (!watch(intake, EPOLL_CTL_MOD))
		return;
	/* EEXIST: another thread has just done it. Anything else is a lack of memory. */
	while (watch(intake, EPOLL_CTL_ADD) && errno != EEXIST)
		usleep(RETRY_MICROSECONDS);
}

/* Return: whether a request came. Either way the caller has the turn. */
static bool spin(struct gm_intake *intake)
{
	struct pollfd device = { .fd = intake->device, .events = POLLIN };
	uint64_t deadline = gm_now_ns() + SPIN_NANOSECONDS;
	bool ready, late;

	do {
		ready = poll(&device, 1, 0) > 0;
		late = gm_now_ns() > deadline;
	} while (!ready && !late);

	/* Ready but late means that we lost the CPU, and kept the request from other threads. */
	intake->rest = late ? intake->penalty : 0;
	intake->penalty = late ? MIN(2 * intake->penalty + 1, MAX_PENALTY) : intake->penalty / 2;
	return ready;
}

bool gm_intake_wait(struct gm_intake *intake, bool has_turn)
{
	struct epoll_event event;
	bool ready = false;

	if (!atomic_exchange(&intake->spinning, true)) {
		if (intake->rest) {
			intake->rest--;
		} else {
			/* A watch with no events would still wake a sleeper to look. */
			if (!atomic_exchange(&intake->unwatched, true))
				watch(intake, EPOLL_CTL_DEL);
			has_turn = true;
			ready = spin(intake);
		}
		intake->spinning = false;
	}
	if (ready)
		return true;
	if (has_turn)
		gm_intake_pass(intake);
	epoll_wait(intake->epoll, &event, 1, -1);
	return false;
}

int gm_intake_init(struct gm_intake *intake, int device, int ended)
{
	struct epoll_event everyone = { .events = EPOLLIN };

	*intake = (struct gm_intake){ .device = device, .epoll = epoll_create1(EPOLL_CLOEXEC) };
	if (intake->epoll < 0 || fcntl(device, F_SETFL, O_NONBLOCK) ||
	    epoll_ctl(intake->epoll, EPOLL_CTL_ADD, ended, &everyone))
		return -errno;
	return watch(intake, EPOLL_CTL_ADD);
}

void gm_intake_destroy(struct gm_intake *intake)
{
	if (intake->epoll >= 0)
		close(intake->epoll);
}
