/* SPDX-License-Identifier: Apache-2.0 */
/*
 * How threads wait for requests on /dev/fuse.
 *
 * One thread at a time has the turn, and while it does a new request wakes nobody. It gets the
 * turn from gm_poller_wait(), and must pass it on before doing anything else that takes time.
 */
#ifndef GM_FS_FUSE_POLLER_H
#define GM_FS_FUSE_POLLER_H

#include <stdatomic.h>
#include <stdbool.h>

struct gm_poller {
	int device, epoll;
	atomic_bool spinning;
	atomic_bool unwatched; /* a hint, which saves calls that would fail */
	/* Written by whoever set @spinning. */
	unsigned int backoff; /* how many waits the next fruitless spin sits out */
	unsigned int skips_left; /* how many are still to be sat out */
};

/** gm_poller_init() - @ended is a descriptor that ends every wait once it is readable. */
int gm_poller_init(struct gm_poller *poller, int device, int ended);

/** gm_poller_destroy() - also after a failed gm_poller_init(). */
void gm_poller_destroy(struct gm_poller *poller);

/**
 * gm_poller_wait() - return with the turn, when there is probably a request to read.
 * @is_leader: the caller has not passed it on since the last call
 *
 * Return: whether one came without sleeping.
 */
bool gm_poller_wait(struct gm_poller *poller, bool is_leader);

/** gm_poller_rearm() - let the next request wake another thread. */
void gm_poller_rearm(struct gm_poller *poller);

#endif
