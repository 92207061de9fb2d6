/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The processes that are connected to the daemon. Each is known by a pidfd, so a signal can never
 * reach another process that has since been given its number. The functions that take the
 * struct gm_fs need the tree's lock.
 */
#ifndef GM_FS_DAEMON_PEER_H
#define GM_FS_DAEMON_PEER_H

#include "fs/daemon/fs.h"
#include "fs/daemon/hash.h"

/**
 * struct gm_peer - one process, however many connections it has.
 * @payer: whose GM_QUOTA_PEERS the descriptor counts against
 * @kill_requests: its control descriptors that have used GPUMEM_IOC_DELETE_KILLS
 * @endings: how many of its holds it is being ended for, or will be unless it answers a recall
 * @postponed: the ending whose SIGTERM waits for its remover, or NULL
 * @subscribers: its connections that can have leases, all of which are @paused or not
 * @terminated: it has been sent SIGTERM, and SIGKILL follows
 * @listed: it is in gm_fs.peers, which it leaves once it is found to be dead
 */
struct gm_peer {
	pid_t pid;
	int pidfd;
	uid_t payer;
	unsigned int refs, kill_requests, endings;
	struct gm_ending *postponed;
	LIST_HEAD(, gm_connection) subscribers;
	bool terminated, listed, paused;
	UT_hash_handle hh;
};

/**
 * gm_peer_get() - a reference to the process @pid, which has just made a request as @uid.
 * @peer: NULL if no pidfd can be had for it, as when it is outside our PID namespace
 *
 * Return: 0, -EDQUOT or -ENOMEM.
 */
int gm_peer_get(struct gm_fs *fs, pid_t pid, uid_t uid, struct gm_peer **peer);

/** gm_peer_put() - @peer may be NULL. */
void gm_peer_put(struct gm_fs *fs, struct gm_peer *peer);

/** gm_peer_find() - the living peer with this number, or NULL. It gains no reference. */
struct gm_peer *gm_peer_find(struct gm_fs *fs, pid_t pid);

/** gm_peer_keep() - have its pidfd outlive us, for the record in @slot. It fails as the keeper. */
int gm_peer_keep(struct gm_fs *fs, const struct gm_peer *peer, gm_slot slot);

/** gm_peer_drop() - undo that, before the slot is dropped. */
void gm_peer_drop(struct gm_fs *fs, gm_slot slot);

/** gm_peer_restore() - as gm_peer_get(), for the process that was kept for @slot, if any. */
int gm_peer_restore(struct gm_fs *fs, gm_slot slot, uid_t uid, struct gm_peer **peer);

bool gm_peer_is_alive(const struct gm_peer *peer);

/** gm_peer_signal() - Return: 0, -ESRCH or -EPERM. */
int gm_peer_signal(const struct gm_peer *peer, int number);

/**
 * gm_peer_may_end() - whether @caller, who is waiting for our reply, could signal @peer now, from a
 * PID namespace that contains it. False if that cannot be told.
 */
bool gm_peer_may_end(const struct gm_peer *peer, const struct gm_caller *caller);

#endif
