/* SPDX-License-Identifier: Apache-2.0 */
/*
 * How threads wait for requests on /dev/fuse.
 *
 * One thread at a time has the turn, and while it does a new request wakes nobody. It gets the
 * turn from gm_intake_wait(), and must pass it on before doing anything else that takes time.
 */
#ifndef GM_FS_FUSE_POLLER_H
#define GM_FS_FUSE_POLLER_H

#include <stdatomic.h>
#include <stdbool.h>

struct gm_intake {
	int device, epoll;
	atomic_bool spinning;
	atomic_bool unwatched; /* a hint, which saves calls that would fail */
	/* Written by whoever set @spinning. */
	unsigned int penalty; /* how many waits the next fruitless spin sits out */
	unsigned int rest; /* how many are still to be sat out */
};

/** gm_intake_init() - @ended is a descriptor that ends every wait once it is readable. */
int gm_intake_init(struct gm_intake *intake, int device, int ended);

/** gm_intake_destroy() - also after a failed gm_intake_init(). */
void gm_intake_destroy(struct gm_intake *intake);

/**
 * gm_intake_wait() - return with the turn, when there is probably a request to read.
 * @has_turn: the caller has not passed it on since the last call
 *
 * Return: whether one came without sleeping.
 */
bool gm_intake_wait(struct gm_intake *intake, bool has_turn);

/** gm_intake_pass() - let the next request wake another thread. */
void gm_intake_pass(struct gm_intake *intake);

#endif
