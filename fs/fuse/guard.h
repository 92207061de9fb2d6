/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The guard: a child process that lets a killed daemon die.
 *
 * An invalidation waits in the kernel, past any signal, for the lock of a directory or a page. Its
 * holder may be waiting for the daemon's reply. If the daemon is killed then, the one thread that
 * is left keeps /dev/fuse open, so the kernel never fails that request, and both wait for ever. The
 * guard sleeps until the daemon's main thread dies, and then fails requests until the rest has
 * gone.
 */
#ifndef GM_FS_FUSE_GUARD_H
#define GM_FS_FUSE_GUARD_H

#include "fs/fuse/compat.h"

struct gm_guard;

/** gm_guard_start() - for a mounted /dev/fuse descriptor. Call it from the main thread. */
int gm_guard_start(int device, struct gm_guard **guard);
void gm_guard_stop(struct gm_guard *guard);

/**
 * gm_guard_take_slot() - shared memory that one worker reads the beginning of each request into, so
 * that the guard knows of it at whatever moment the worker dies.
 *
 * Return: a slot, or NULL if there are more than the workers can need.
 */
struct gm_request_head *gm_guard_take_slot(struct gm_guard *guard);
void gm_guard_give_slot(struct gm_guard *guard, struct gm_request_head *slot);

#endif
