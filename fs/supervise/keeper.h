/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The keeper: the daemon's link to its supervisor, which holds descriptors for the next daemon.
 *
 * A descriptor is kept under a kind and a key. Keeping or dropping one takes a single message, and
 * holds from the moment that the call returns, wherever the daemon dies. Any thread may call these,
 * under any lock but the journal's. Without supervision the keeper is NULL, and they do nothing.
 *
 * A new daemon is on trial until gm_keeper_commit(), since its predecessor may only be paused. What
 * it keeps or drops meanwhile takes effect at the commit, or never.
 */
#ifndef GM_FS_SUPERVISE_KEEPER_H
#define GM_FS_SUPERVISE_KEEPER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* These numbers never change. docs/supervisor.md says what each kind's keys mean. */
enum gm_kept_kind {
	GM_KEPT_MOUNT = 1, /* the keys are enum gm_mount_key */
	GM_KEPT_GPU = 2, /* an open /dev/nvidiaN, by N */
	GM_KEPT_CORE = 3, /* extents and staging */
	GM_KEPT_CONNECTION = 5, /* a client of the attach socket */
	GM_KEPT_PROCESS = 6, /* a pidfd, by the slot of the record that refers to it */
	GM_KEPT_RECEIPTS = 7, /* see fs/attach/pending.h; the key is 0 */
	GM_KEPT_RECALLS = 8, /* a connection's socket for recalls, by the connection's key */
	GM_KEPT_USAGE = 9, /* likewise, its memfd of struct gm_wire_record */
};

/* Each of the two devices is followed by its gm_slots. */
enum gm_mount_key {
	GM_KEY_PRIVATE_SOCKET = 1,
	GM_KEY_SETUP = 2, /* see setup.h */
	GM_KEY_JOURNAL = 3,
	GM_KEY_PROGRAM = 4, /* the daemon's executable, to run again if it dies */
	GM_KEY_SOCKET = 5,
	GM_KEY_FUSE = 6,
	GM_KEY_CUSE = 8,
	GM_KEY_SWAP_DIR = 10,
};

struct gm_keeper;
struct gm_message;

/**
 * gm_keeper_keep() - have a duplicate of @fd kept, in place of any with this kind and key.
 *
 * Return: 0, -EMFILE if the supervisor has no room for it, or another negative errno.
 */
int gm_keeper_keep(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t key, int fd);

/** gm_keeper_drop() - have the duplicate closed soon, if there is one. */
void gm_keeper_drop(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t key);

/** gm_keeper_sync() - wait until all that has been dropped is closed. */
void gm_keeper_sync(struct gm_keeper *keeper);

/*
 * For a new daemon, before the commit. Whatever it has not taken by then is dropped, but for the
 * kinds GM_KEPT_MOUNT and GM_KEPT_GPU.
 */

/**
 * gm_keeper_take() - get what an earlier daemon had kept. It stays kept, and can be taken once.
 *
 * Return: a close-on-exec descriptor, which is the caller's, or -ENOENT.
 */
int gm_keeper_take(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t key);

/** gm_keeper_take_next() - the same for any one of @kind that is left, and set its @key. */
int gm_keeper_take_next(struct gm_keeper *keeper, enum gm_kept_kind kind, uint64_t *key);

/* Its life, in the main thread */

/** gm_keeper_new() - on trial, and speaking on @channel. Return: NULL if memory is short. */
struct gm_keeper *gm_keeper_new(int channel);
void gm_keeper_free(struct gm_keeper *keeper);

/**
 * gm_keeper_inherit() - receive descriptors until another @message comes.
 *
 * Return: as gm_message_receive(), or -ENOMEM.
 */
int gm_keeper_inherit(struct gm_keeper *keeper, struct gm_message *message);

/** gm_keeper_commit() - end the trial, once the supervisor has said so. */
int gm_keeper_commit(struct gm_keeper *keeper);

#endif
