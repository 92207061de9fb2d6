/* SPDX-License-Identifier: Apache-2.0 */
/*
 * The workers that serve one FUSE session.
 *
 * A workers has a fixed number of places, each with a thread in it that reads and handles requests.
 * A core call that is about to sleep parks: its thread hands its place to a spare one, finishes
 * its request in its own time, and then becomes a spare itself. A spare ends after an idle second.
 */
#ifndef GM_FS_FUSE_WORKERS_H
#define GM_FS_FUSE_WORKERS_H

#include "fs/daemon/fs.h"
#include "fs/fuse/compat.h"

struct gm_workers;

/** gm_workers_start() - serve a mounted session, with as many places as threads= says. */
int gm_workers_start(struct fuse_session *session, struct gm_fs *fs, struct gm_workers **workers);

/** gm_workers_ended_fd() - a descriptor that becomes readable once the session is over. */
int gm_workers_ended_fd(const struct gm_workers *workers);

/**
 * gm_workers_stop() - wait for the requests under way and free the workers. Call gm_core_stop()
 * first.
 *
 * Return: 0, or the error that ended the session. An unmount is not one.
 */
int gm_workers_stop(struct gm_workers *workers);

/* For handlers, which run in a workers's thread */

/** gm_worker_buffer() - the buffer that the request lies in. */
struct gm_buffer *gm_worker_buffer(void);

/**
 * gm_worker_park() - before long work for @uid that is not the core's.
 *
 * Return: 0, -EDQUOT if too many of that user's requests have done so, or why there is no thread.
 */
int gm_worker_park(uid_t uid);

/** gm_worker_begin() - an op for the request's core calls, which parks and can be interrupted. */
struct gm_op *gm_worker_begin(fuse_req_t req);

/** gm_worker_begin_brief() - the same for calls that never reach the driver, and seldom park. */
struct gm_op *gm_worker_begin_brief(fuse_req_t req);

/** gm_worker_end() - call it after those calls, and before the reply. */
void gm_worker_end(void);

#endif
