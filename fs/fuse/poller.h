/* SPDX-License-Identifier: Apache-2.0 */
/*
 * How workers wait for requests on /dev/fuse.
 *
 * One worker at a time is the leader. While there is one, the epoll watch is disarmed, so a new
 * request wakes nobody. gm_poller_wait() makes its caller the leader, which must call
 * gm_poller_rearm() before it does anything slow.
 */
#ifndef GM_FS_FUSE_POLLER_H
#define GM_FS_FUSE_POLLER_H

#include <stdatomic.h>
#include <stdbool.h>

struct gm_poller {
	int device, epoll;
	atomic_bool spinning;
	atomic_bool unwatched; /* the watch is deleted; a hint that saves calls which would fail */
	/* Written by whoever set @spinning. */
	unsigned int backoff; /* how many waits skip spinning after the next failed spin */
	unsigned int skips_left; /* how many waits are still to skip it */
};

/** gm_poller_init() - @ended is a descriptor that ends every wait once it is readable. */
int gm_poller_init(struct gm_poller *poller, int device, int ended);

/** gm_poller_destroy() - also after a failed gm_poller_init(). */
void gm_poller_destroy(struct gm_poller *poller);

/**
 * gm_poller_wait() - return as the leader, when there is probably a request to read.
 * @is_leader: the caller has not re-armed the watch since its last call
 *
 * Return: whether a request came without sleeping.
 */
bool gm_poller_wait(struct gm_poller *poller, bool is_leader);

/** gm_poller_rearm() - stop being the leader, so that the next request wakes another worker. */
void gm_poller_rearm(struct gm_poller *poller);

#endif
