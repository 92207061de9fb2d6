/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The guard: a child process that lets a killed daemon die.
 *
 * An invalidation waits in the kernel, past any signal, for the lock of a directory or a page. Its
 * holder may be waiting for the daemon's reply. If the daemon is killed then, the one thread that
 * is left keeps /dev/fuse open, so the kernel never fails that request, and both wait for ever. The
 * guard sleeps until the daemon's main thread dies, and then fails requests until the rest has
 * gone.
 *
 * Under supervision it reports that death, which wait() would not, and fails nothing unless the
 * supervisor has died too.
 */
#ifndef GM_FS_FUSE_GUARD_H
#define GM_FS_FUSE_GUARD_H

#include "fs/fuse/slots.h"

struct gm_guard;

/**
 * gm_guard_start() - for a mounted /dev/fuse descriptor. Call it from the main thread.
 * @channel: to the supervisor, or -1. With one, no request is failed before gm_guard_arm().
 */
int gm_guard_start(int device, const struct gm_slots *slots, int channel, struct gm_guard **guard);
void gm_guard_arm(struct gm_guard *guard);
void gm_guard_stop(struct gm_guard *guard);

#endif
